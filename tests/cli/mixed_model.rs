//! A small model with all that ranks and engines must get right: batch statistics, dropout, clipping, a
//! short last batch and a validation set.

use std::collections::BTreeMap;

use safetensors::SafeTensors;

use crate::{Project, assert_close, random_floats};

const INI: &str = "
[Model]
loss = cross
batch_size = 16
epochs = 4
clip_grad_by_norm = 0.5
[Optimizer]
type = sgd
learning_rate = 0.1
momentum = 0.9
[train_set]
type = file
path = train.dat
drop_last = false
[valid_set]
type = file
path = valid.dat
[filters]
type = conv2d
input_shape = 2:6:6
filters = 5
kernel_size = 3,3
weight_regularizer = l2norm
weight_regularizer_constant = 0.01
[normal]
type = batch_normalization
activation = tanh
flatten = true
[noise]
type = dropout
dropout_rate = 0.3
[class]
type = fully_connected
unit = 3
activation = softmax
";

pub fn samples(seed: u64, count: usize) -> Vec<f32> {
    let sample = |index: usize| {
        let class = (0..3).map(|class| f32::from(class == index % 3));
        Vec::from_iter(
            random_floats(seed + index as u64, 72)
                .into_iter()
                .chain(class),
        )
    };
    (0..count).flat_map(sample).collect()
}

/// An epoch is five steps, the last of two samples.
pub fn project() -> Project {
    let project = Project::with_model(INI);
    project.write_floats("train.dat", &samples(0, 66));
    project.write_floats("valid.dat", &samples(100, 23));
    project
}

fn tensors(project: &Project, run: &str) -> BTreeMap<String, Vec<f32>> {
    let bytes = project.read(&format!("{run}/last.safetensors"));
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    let floats = |(name, view): (String, safetensors::tensor::TensorView)| {
        (name, bytemuck::pod_collect_to_vec(view.data()))
    };
    tensors.into_iter().map(floats).collect()
}

/// The weights and the optimizer's state of two run directories, and every figure of their epochs.
#[track_caller]
pub fn assert_same_run(project: &Project, found: &str, expected: &str) {
    let [found_tensors, expected_tensors] = [found, expected].map(|run| tensors(project, run));
    assert!(found_tensors.keys().eq(expected_tensors.keys()));
    for (found, expected) in found_tensors.values().zip(expected_tensors.values()) {
        assert_close(found, expected, 1e-5);
    }
    let figures = |run: &str| {
        let epochs = crate::json_lines(&project.read_text(&format!("{run}/metrics.jsonl")));
        let whole = epochs.into_iter().filter(|epoch| epoch["partial"] != true);
        let keys = whole.flat_map(|epoch| epoch.as_object().unwrap().clone());
        Vec::from_iter(
            keys.filter(|(key, _)| key != "train_seconds")
                .filter_map(|(_, value)| Some(value.as_f64()? as f32)),
        )
    };
    assert_close(&figures(found), &figures(expected), 1e-5);
}
