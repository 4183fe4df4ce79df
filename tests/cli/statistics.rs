//! Batch normalization's moving statistics, and which epoch is the best.

use safetensors::SafeTensors;

use crate::samples::{CLASSIFIER, classifier, linear, table};
use crate::{Project, assert_close, words};

/// The moving mean and variance after some steps on the batches `[10, 14]` and `[20, 28]`.
fn statistics(project: &Project, options: &str) -> [f32; 2] {
    project.ok(&words(&format!("train {options}")));
    let bytes = project.read("runs/model/last.safetensors");
    let tensors = SafeTensors::deserialize(&bytes).unwrap();
    ["norm/moving_mean", "norm/moving_variance"]
        .map(|name| bytemuck::pod_read_unaligned(tensors.tensor(name).unwrap().data()))
}

#[test]
fn fresh_statistics_come_from_the_data_and_loaded_ones_move_by_momentum() {
    let project = Project::with_model(
        "[Model]\nloss = mse\nbatch_size = 2\n[Optimizer]\ntype = sgd
         [train_set]\ntype = file\npath = train.dat\nshuffle = false
         [norm]\ntype = batch_normalization\ninput_shape = 1",
    );
    project.write_floats("train.dat", &[10.0, 0.0, 14.0, 0.0, 20.0, 0.0, 28.0, 0.0]);
    assert_close(&statistics(&project, ""), &[22.8, 14.8], 1e-4);
    assert_close(&statistics(&project, "--max-steps 1"), &[12.0, 4.0], 1e-5);

    project.write_floats("start.bin", &[0.0, 1.0, 1.0, 0.0]);
    let loaded = statistics(&project, "--weights start.bin --max-steps 1");
    assert_close(&loaded, &[0.12, 1.03], 1e-5);
}

#[test]
fn a_norm_that_the_starting_weights_lack_is_fresh() {
    let project = classifier();
    project.ok(&words("train --out base"));
    let norm = "[shifted]\ntype = activation\nactivation = sigmoid\n[norm]\ntype = batch_normalization\n[out]";
    project.write("model.ini", CLASSIFIER.replace("[out]", norm));
    project.ok(&words(
        "train --weights base/last.safetensors --max-steps 1",
    ));
    let bytes = project.read("runs/model/last.safetensors");
    let tensors = SafeTensors::deserialize(&bytes).unwrap();
    let means: Vec<f32> =
        bytemuck::pod_collect_to_vec(tensors.tensor("norm/moving_mean").unwrap().data());
    assert!(means.iter().all(|&mean| mean > 0.499), "{means:?}");
}

#[test]
fn batch_norm_over_one_value_is_refused() {
    let project = classifier();
    let norm = "[norm]\ntype = batch_normalization\n[drop]";
    project.write("model.ini", CLASSIFIER.replace("[drop]", norm));
    project.fails(
        &words("train --set Model.batch_size=1"),
        &["[norm]", "raise `batch_size`"],
    );
    let last_of_one = "train --set Model.batch_size=33 --set train_set.drop_last=false";
    project.fails(&words(last_of_one), &["[norm]", "last batch"]);
    for harmless in ["norm.trainable=false", "norm.axis=1"] {
        project.ok(&words(&format!(
            "train --max-steps 2 --set Model.batch_size=1 --set {harmless}"
        )));
    }
}

#[test]
fn the_best_epoch_does_not_ignore_a_rare_class() {
    // Every third row of a corner is rare, so naming that class anywhere lowers the accuracy.
    let rows = std::cell::Cell::new(0);
    let csv = table("kind", |a, _| {
        rows.set(rows.get() + i32::from(a > 0.6));
        if a > 0.6 && rows.get() % 3 == 0 {
            "rare"
        } else {
            "usual"
        }
        .to_owned()
    });
    let project = linear("cross", "kind", "unit = 2\nactivation = softmax", &csv);
    let lines = project.json(&words(
        "train --set Model.class_weights=2,1 --set Model.epochs=30",
    ));
    let (done, epochs) = lines.split_last().unwrap();
    let highest = |key: &str| {
        epochs
            .iter()
            .map(|line| line[key].as_f64().unwrap())
            .fold(0.0, f64::max)
    };
    assert_eq!(done["best_valid_f1"], highest("valid_f1"));
    assert!(done["best_valid_accuracy"].as_f64().unwrap() < highest("valid_accuracy"));
}
