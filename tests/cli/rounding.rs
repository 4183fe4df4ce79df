//! Quantization-aware training.

use safetensors::SafeTensors;

use crate::{Project, repository, words};

#[test]
fn an_int8_export_has_the_ranges_and_the_answers_that_it_trained_with() {
    let project = Project::new();
    let (model, data) = (
        repository("configs/digits.ini"),
        repository("datasets/digits.csv"),
    );
    let with_model =
        |command: &str, rest: &str| project.json(&[&[command, &model], &words(rest)[..]].concat());
    with_model("train", "--set model.epochs=3 --out float");
    let done = with_model(
        "train",
        "--weights float/best.safetensors --set model.quantize_aware=true --set model.epochs=2",
    )
    .pop()
    .unwrap();
    assert!(done["valid_accuracy"].as_f64() > Some(0.95), "{done}");

    with_model("export", "--tflite -o float.tflite");
    // Two samples would give other ranges than training has.
    let report = with_model(
        "export",
        "--tflite --quantize int8 --int8-io --calibration-samples 2",
    )
    .remove(0);
    assert!(
        report["changed_answers"] == 0.0 && report["float_layers"] == serde_json::json!([]),
        "{report}"
    );
    assert!(!report["ops"].to_string().contains("MINIMUM"), "{report}");
    let checkpoint = project.read("runs/digits/best.safetensors");
    let tensors = SafeTensors::deserialize(&checkpoint).unwrap();
    assert!(
        tensors
            .names()
            .iter()
            .any(|name| name.ends_with("/int8/above"))
    );

    let answers = |model: &str| {
        project.ok(&["predict", model, &data, "-o", "out.dat"]);
        project.read_floats("out.dat")
    };
    let (trained, int8, unrounded) = (
        answers(&model),
        answers("digits.tflite"),
        answers("float.tflite"),
    );
    let distance = |other: &[f32]| {
        int8.iter()
            .zip(other)
            .map(|(a, b)| (a - (256.0 * b).round().min(255.0) / 256.0).abs())
            .sum::<f32>()
    };
    assert!(
        distance(&trained) < 0.8 * distance(&unrounded),
        "{} and {}",
        distance(&trained),
        distance(&unrounded)
    );
}

#[test]
fn rounding_passes_gradients_and_a_range_follows_the_batches() {
    let project = Project::with_model(
        "[Model]\nloss = mse\nbatch_size = 2\nquantize_aware = true\n[Optimizer]\ntype = sgd\nlearning_rate = 0.125
        [train_set]\ntype = file\npath = t.dat\n[x]\ntype = input\ninput_shape = 1
        [y]\ntype = fully_connected\nunit = 1\nweight_initializer = ones\ndisable_bias = true",
    );
    project.write_floats("t.dat", &[-1.0, 0.0, 4.1, 4.1]);
    project.ok(&["train"]);
    let checkpoint = project.read("runs/model/last.safetensors");
    let tensors = SafeTensors::deserialize(&checkpoint).unwrap();
    let value = |name| bytemuck::pod_read_unaligned::<f32>(tensors.tensor(name).unwrap().data());
    crate::assert_close(
        &["x/int8/below", "x/int8/above", "y/int8/above"].map(value),
        &[1.0, 4.1, 4.1],
        1e-5,
    );
    // Only the first sample is wrong: its gradient is 2 · (−1) · (−1) / 2.
    crate::assert_close(&[value("y/weight")], &[0.875], 1e-3);
}
