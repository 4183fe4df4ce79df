//! Small models with data, for the tests of training.

use crate::{Project, random_floats};

/// Four inputs and three classes; `train.dat` gives 6 steps an epoch.
pub const CLASSIFIER: &str = "
[Model]
loss = cross
epochs = 4
batch_size = 16

[Optimizer]
type = adam
learning_rate = 0.03

[train_set]
type = file
path = train.dat

[valid_set]
type = file
path = valid.dat

[x]
type = input
input_shape = 4

[hidden]
type = fully_connected
unit = 12
activation = relu

[drop]
type = dropout
dropout_rate = 0.1

[out]
type = fully_connected
unit = 3
activation = softmax
";

/// A sample's class is the place of the largest of its first three inputs.
pub fn class_of(inputs: &[f32]) -> usize {
    (0..3)
        .max_by(|&a, &b| inputs[a].total_cmp(&inputs[b]))
        .unwrap()
}

/// As a `.dat` file holds them.
pub fn labelled(seed: u64, count: usize) -> Vec<f32> {
    let sample = |inputs: &[f32]| {
        let one_hot = [0, 1, 2].map(|class| f32::from(class == class_of(inputs)));
        [inputs, &one_hot].concat()
    };
    random_floats(seed, 4 * count)
        .chunks(4)
        .flat_map(sample)
        .collect()
}

pub fn classifier() -> Project {
    let project = Project::with_model(CLASSIFIER);
    project.write_floats("train.dat", &labelled(1, 100));
    project.write_floats("valid.dat", &labelled(2, 37));
    project
}

/// One dense layer on the columns `a` and `b` of `data.csv`, which is also the validation set.
pub fn linear(loss: &str, label: &str, layer_keys: &str, csv: &str) -> Project {
    let project = Project::with_model(&format!(
        "[Model]\nloss = {loss}\nepochs = 12\nbatch_size = 10
         [Optimizer]\ntype = adam\nlearning_rate = 0.1
         [train_set]\ntype = csv\npath = data.csv\nlabel = {label}
         [valid_set]\ntype = csv\npath = data.csv\nlabel = {label}
         [x]\ntype = input\ninput_shape = 2
         [out]\ntype = fully_connected\n{layer_keys}"
    ));
    project.write("data.csv", csv);
    project
}

/// 200 rows of two random columns, and what `labels` makes of them.
pub fn table(header: &str, labels: impl Fn(f32, f32) -> String) -> String {
    let row = |row: &[f32]| format!("{},{},{}\n", row[0], row[1], labels(row[0], row[1]));
    let rows: String = random_floats(3, 400).chunks(2).map(row).collect();
    format!("a,b,{header}\n{rows}")
}
