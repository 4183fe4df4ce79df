//! Training from given weights: frozen, quantized, with adapters, and in 16 bits.

use std::collections::BTreeMap;

use safetensors::SafeTensors;

use crate::samples::{CLASSIFIER, classifier};
use crate::{Project, assert_close, random_floats};

const LAST: &str = "runs/model/last.safetensors";

/// Each kind of layer that can be quantized. `early` trains only if gradients pass through them.
const EVERY_MATRIX: &str = "
[Model]
loss = mse
epochs = 2
batch_size = 4
freeze = words, attention, conv, dense

[Optimizer]
type = sgd
learning_rate = 0.002

[train_set]
type = file
path = train.dat

[words]
type = embedding
input_shape = 5
in_dim = 7
out_dim = 256

[early]
type = layer_normalization
axis = 3

[attention]
type = multi_head_attention
input_layers = early, early, early
num_heads = 4
output_shape = 128

[channels_first]
type = permute
direction = 3, 1, 2

[conv]
type = conv1d
filters = 64
kernel_size = 2
flatten = true

[dense]
type = fully_connected
unit = 3
";

fn every_matrix() -> Project {
    let project = Project::with_model(EVERY_MATRIX);
    let mut samples = random_floats(1, 12 * 8);
    for sample in samples.chunks_mut(8) {
        sample[..5]
            .iter_mut()
            .for_each(|id| *id = (7.0 * id.abs()).floor());
    }
    project.write_floats("train.dat", &samples);
    project.write_floats("in.dat", &[0.0, 6.0, 2.0, 3.0, 3.0]);
    project
}

/// Runs a command whose arguments are separated by spaces, and returns all that it printed.
#[track_caller]
fn run(project: &Project, line: &str) -> String {
    let finished = project.ok(&Vec::from_iter(line.split_whitespace()));
    finished.stdout + &finished.stderr
}

fn predict(project: &Project, options: &str) -> Vec<f32> {
    run(
        project,
        &format!("predict model.ini in.dat -o out.dat {options}"),
    );
    project.read_floats("out.dat")
}

/// The bytes of each weight, without scales and optimizer state.
fn weights(project: &Project, file: &str) -> BTreeMap<String, Vec<u8>> {
    let bytes = project.read(file);
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    let weights = tensors.into_iter().filter(|(name, _)| !name.contains(':'));
    weights
        .map(|(name, view)| (name, view.data().to_vec()))
        .collect()
}

fn floats(bytes: &[u8]) -> Vec<f32> {
    bytemuck::pod_collect_to_vec(bytes)
}

/// Trains one step, and keeps the result as `start.safetensors`.
fn start(project: &Project, options: &str) {
    run(project, &format!("train --max-steps 1 {options}"));
    project.write("start.safetensors", project.read(LAST));
}

/// The names of the weights that training from `start.safetensors` changes or adds.
fn changed_by(project: &Project, options: &str) -> Vec<String> {
    run(
        project,
        &format!("train --weights start.safetensors {options}"),
    );
    let (before, mut after) = (
        weights(project, "start.safetensors"),
        weights(project, LAST),
    );
    after.retain(|name, bytes| before.get(name) != Some(bytes));
    after.into_keys().collect()
}

#[test]
fn a_quantized_model_trains_like_its_expanded_copy() {
    let project = every_matrix();
    for dtype in "FP16 QINT4 QINT8 QINT16 UINT4 UINT8 UINT16 UINT32 Q4_0 Q4_K Q6_K".split(' ') {
        let typed = ["words", "attention", "conv", "dense"]
            .map(|layer| format!("--set {layer}.weight_dtype={dtype}"));
        let typed = typed.join(" ");
        start(&project, &typed);
        assert_eq!(
            changed_by(&project, &typed),
            ["early/beta", "early/gamma"],
            "{dtype}"
        );
        let (quantized, outputs) = (weights(&project, LAST), predict(&project, &typed));
        run(&project, "train --weights start.safetensors");
        let expanded = weights(&project, LAST);
        assert_close(
            &floats(&quantized["early/beta"]),
            &floats(&expanded["early/beta"]),
            1e-7,
        );
        assert_close(&outputs, &predict(&project, ""), 1e-5);
        for name in [
            "words/Embedding",
            "attention/key_fc_weight",
            "conv/filter",
            "dense/weight",
        ] {
            assert!(
                quantized[name].len() < expanded[name].len() || dtype == "UINT32",
                "{name}"
            );
        }
    }
}

#[test]
fn a_type_that_does_not_fit_is_an_error_at_its_line() {
    let with_type =
        |dtype| CLASSIFIER.replace("unit = 12", &format!("unit = 12\nweight_dtype = {dtype}"));
    Project::with_model(&with_type("Q4_0"))
        .fails(&["inspect"], &["weight_dtype = Q4_0", "32", "QINT8"]);
    Project::with_model(&with_type("BCQ")).fails(&["inspect"], &["weight_dtype = BCQ", "Q6_K"]);
    let too_long = ["inspect", "--set", "Model.model_tensor_type=Q6_K-FP32"];
    classifier().fails(&too_long, &["no weight of this model can be Q6_K", "QINT8"]);
    let integers = ["inspect", "--set", "Model.model_tensor_type=QINT8-UINT16"];
    classifier().fails(&integers, &["UINT16 activations"]);

    let project = classifier();
    project.write("model.ini", with_type("QINT4"));
    project.fails(
        &["train", "--set", "Model.save_path=model.bin"],
        &["QINT4", ".safetensors"],
    );
    assert!(!project.path(LAST).exists());
}

#[test]
fn only_the_chosen_weights_train() {
    let project = classifier();
    start(&project, "");
    assert_eq!(
        changed_by(&project, "--set Model.freeze=hid*"),
        ["out/bias", "out/weight"]
    );
    assert_eq!(
        changed_by(&project, "--set Model.train_only=biases"),
        ["hidden/bias", "out/bias"]
    );

    let step = |factor| {
        changed_by(
            &project,
            &format!("--max-steps 1 --set out.learning_rate_factor={factor}"),
        );
        let [before, after] =
            ["start.safetensors", LAST].map(|file| floats(&weights(&project, file)["out/bias"]));
        Vec::from_iter(
            after
                .iter()
                .zip(before)
                .map(|(after, before)| (after - before) / factor),
        )
    };
    assert_close(&step(0.25), &step(1.0), 1e-6);
}

#[test]
fn an_adapter_over_its_base_is_the_tuned_model() {
    let project = every_matrix();
    project.write(
        "model.ini",
        EVERY_MATRIX.replace("words, attention, conv, dense", "words, early, conv"),
    );
    start(&project, "");
    let lora = "--set Model.lora=attention,dense --set Model.lora_rank=2 \
                --set attention.lora_targets=value --set Model.model_tensor_type=Q4_0-FP32";
    let pairs = [
        "attention/value_fc_loraA",
        "attention/value_fc_loraB",
        "dense/loraA",
        "dense/loraB",
    ];
    let untuned = predict(&project, &format!("{lora} --weights start.safetensors"));
    run(
        &project,
        &format!("train {lora} --weights start.safetensors"),
    );
    let tuned = predict(&project, lora);
    assert_ne!(tuned, untuned);

    run(
        &project,
        &format!("export {lora} --adapter-only -o adapter.safetensors"),
    );
    assert_eq!(
        Vec::from_iter(weights(&project, "adapter.safetensors").into_keys()),
        pairs
    );
    let files = "--weights start.safetensors --adapter adapter.safetensors";
    assert_eq!(predict(&project, &format!("{lora} {files}")), tuned);

    run(
        &project,
        &format!("export {lora} {files} --tflite -o merged.tflite"),
    );
    run(&project, "predict merged.tflite in.dat -o merged.dat");
    assert_close(&project.read_floats("merged.dat"), &tuned, 1e-4);
}

#[test]
fn a_new_head_is_reported_and_another_trunk_is_refused() {
    let project = classifier();
    run(
        &project,
        "train --set out.unit=5 --set train_set.ignore_trailing_bytes=true --set valid_set.ignore_trailing_bytes=true --max-steps 1",
    );
    project.write("five.safetensors", project.read(LAST));
    let printed = run(&project, "train --weights five.safetensors");
    assert!(
        printed.contains("2: hidden/weight, hidden/bias"),
        "{printed}"
    );
    assert!(printed.contains("2: out/weight, out/bias"), "{printed}");
    project.fails(
        &[
            "eval",
            "--weights",
            "five.safetensors",
            "--set",
            "out.unit=3",
        ],
        &["[12, 5]", "[12, 3]"],
    );
    let wider = [
        "train",
        "--weights",
        "five.safetensors",
        "--set",
        "hidden.unit=13",
    ];
    project.fails(&wider, &["[4, 12]", "[4, 13]", "another model"]);
}

#[test]
fn caching_the_frozen_front_changes_no_result() {
    let project = every_matrix();
    let head =
        "\n[drop]\ntype = dropout\ndropout_rate = 0.2\n[head]\ntype = fully_connected\nunit = 3";
    project.write(
        "model.ini",
        EVERY_MATRIX.replace("freeze = ", "freeze = early, ") + head,
    );
    // The last batch has one row, at which the graph simplifies differently.
    let options = "--set Model.batch_size=11 --set train_set.drop_last=false --profile";
    let [cached, plain] = [true, false].map(|cache| {
        let printed = run(
            &project,
            &format!("train {options} --set Model.cache_frozen_layers={cache}"),
        );
        assert_eq!(printed.contains("attention"), !cache, "{printed}");
        floats(&weights(&project, LAST)["head/weight"])
    });
    assert_close(&cached, &plain, 1e-6);
}

#[test]
fn mixed_precision_backs_off_and_resumes_with_the_same_bits() {
    let project = classifier();
    // This scale overflows FP16 at once.
    let half = "--set Model.model_tensor_type=FP16-FP16 --set Model.loss_scale=1e9";
    run(&project, &format!("train {half} --out whole"));
    run(&project, &format!("train {half} --max-steps 8"));
    run(&project, &format!("train {half} --resume"));
    let resumed = weights(&project, LAST);
    assert!(resumed == weights(&project, "whole/last.safetensors"));

    run(&project, "train");
    let [half, full] = [resumed, weights(&project, LAST)].map(|run| floats(&run["out/weight"]));
    assert_ne!(half, full);
    assert_close(&half, &full, 0.02);
}

#[test]
fn training_with_nothing_to_train_warns() {
    let finished = classifier().ok(&["train", "--set", "Model.train_only=adapters"]);
    assert!(finished.stderr.contains("nothing will be learnt"));
}
