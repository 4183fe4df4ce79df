//! `export`, and `.tflite` files as inputs.

use serde_json::{Value, json};

use crate::{Project, assert_close, random_floats, repository};

const COLOUR_NET: &str = "
[Model]
loss = cross
batch_size = 4
[Optimizer]
type = adam
[train_set]
type = file
path = train.dat
[image]
type = input
input_shape = 3:6:5
[conv]
type = conv2d
filters = 4
kernel_size = 3
[norm]
type = batch_normalization
activation = relu
[flat]
type = flatten
[kind]
type = fully_connected
unit = 2
activation = softmax
";
const PIXELS: usize = 3 * 6 * 5;

/// A trained project with five samples in `inputs.dat`.
fn colour_project() -> Project {
    let project = Project::with_model(COLOUR_NET);
    let sample = |index: usize| {
        let label = [[1.0, 0.0], [0.0, 1.0]][index % 2];
        [&random_floats(index as u64, PIXELS)[..], &label].concat()
    };
    project.write_floats("train.dat", &Vec::from_iter((0..16).flat_map(sample)));
    project.write_floats("inputs.dat", &random_floats(99, 5 * PIXELS));
    project.ok(&["train"]);
    project
}

/// A model of `data.csv`, whose label is `y`. `keys` are more of its `[train_set]`.
pub fn table_model(loss: &str, keys: &str, shape: &str, layers: &str) -> String {
    format!(
        "[Model]\nloss = {loss}\nepochs = 20\nbatch_size = 20\n\
         [Optimizer]\ntype = adam\nlearning_rate = 0.02\n\
         [train_set]\ntype = csv\npath = data.csv\nlabel = y\n{keys}\n\
         [x]\ntype = input\ninput_shape = {shape}\n{layers}"
    )
}

/// A trained project. `line` makes each row of its table from its index and three random values.
pub fn table_project(
    model: &str,
    header: &str,
    rows: usize,
    line: impl Fn(usize, [f32; 3]) -> String,
) -> Project {
    let project = Project::with_model(model);
    let random = random_floats(5, 3 * rows);
    let lines = random.as_chunks().0.iter().enumerate();
    let lines = Vec::from_iter(lines.map(|(row, &values)| line(row, values)));
    project.write("data.csv", format!("{header}\n{}\n", lines.join("\n")));
    project.ok(&["train"]);
    project
}

pub fn export(project: &Project, options: &[&str]) -> Value {
    project
        .json(&[&["export", "--tflite"], options].concat())
        .remove(0)
}

fn predicted(project: &Project, model: &str, options: &[&str]) -> Vec<f32> {
    project.ok(&[&["predict", model, "inputs.dat", "-o", "out.dat"], options].concat());
    project.read_floats("out.dat")
}

/// Rewrites `inputs.dat` in `[H, W, C]` order.
fn put_channels_last(project: &Project) {
    let planar = project.read_floats("inputs.dat");
    let source = |index: usize| index / PIXELS * PIXELS + index % 3 * 30 + index % PIXELS / 3;
    let turned: Vec<_> = (0..planar.len())
        .map(|index| planar[source(index)])
        .collect();
    project.write_floats("inputs.dat", &turned);
}

#[test]
fn both_layouts_and_any_batch_predict_as_the_model_does() {
    let project = colour_project();
    let expected = predicted(&project, "model.ini", &[]);
    for batch in ["1", "3", "free"] {
        export(&project, &["--layout", "nchw", "--batch", batch]);
        assert_close(&predicted(&project, "model.tflite", &[]), &expected, 1e-5);
    }

    let report = export(&project, &[]);
    let input = json!([{"name": "image", "type": "float32", "shape": [1, 6, 5, 3]}]);
    assert_eq!(report["inputs"], input);
    assert_eq!(
        report["ops"],
        json!(["CONV_2D", "FULLY_CONNECTED", "RESHAPE", "SOFTMAX"])
    );
    assert_eq!(
        (&report["split"], &report["samples"]),
        (&json!("train"), &json!(16))
    );
    put_channels_last(&project);
    assert_close(&predicted(&project, "model.tflite", &[]), &expected, 1e-5);

    let inspected = &project.json(&["inspect", "model.tflite"])[0];
    assert_eq!(inspected["parameters"], 4 * 27 + 4 + 48 * 2 + 2);
    assert_eq!(
        inspected["layers"][0]["output_shapes"],
        json!([[1, 4, 3, 4]])
    );
    let dot = project
        .ok(&["inspect", "model.tflite", "--format", "dot"])
        .stdout;
    assert!(
        dot.starts_with("digraph") && dot.contains("CONV_2D"),
        "{dot}"
    );
}

#[test]
fn a_quantized_export_reports_its_cost() {
    let project = Project::new();
    let model = repository("configs/digits.ini");
    project.ok(&["train", &model, "--set", "model.epochs=2"]);
    let measured = &project.json(&["eval", &model])[0];
    for (mode, most) in [("fp16", 0.6), ("dynamic", 0.4), ("int8", 0.45)] {
        let report = export(&project, &[&model, "--quantize", mode]);
        let number = |key: &str| report[key].as_f64().unwrap();
        assert_eq!(report["bytes"], project.read("digits.tflite").len());
        assert!(number("bytes") < most * number("float_bytes"), "{report}");
        assert_eq!(report["float_accuracy"], measured["accuracy"]);
        assert!(
            (number("accuracy") - number("float_accuracy")).abs() < 0.02,
            "{report}"
        );
        assert!(report["layer_losses"][0]["output_error"].as_f64().unwrap() > 0.0);
        assert_eq!(report["float_layers"], json!([]));
    }
}

#[test]
fn only_int8_needs_the_data() {
    let project = colour_project();
    std::fs::remove_file(project.path("train.dat")).unwrap();
    let int8 = ["export", "--tflite", "--quantize", "int8"];
    project.fails(&int8, &["calibrate", "train.dat"]);
    assert!(!project.path("model.tflite").exists());
    assert_eq!(
        export(&project, &["--quantize", "dynamic"])["split"],
        "random"
    );
}

#[test]
fn an_export_that_does_not_match_is_not_written() {
    let project = Project::with_model(
        "[Model]\n[dense]\ntype = fully_connected\ninput_shape = 1:1:1\nunit = 1\n\
         [norm]\ntype = batch_normalization\nepsilon = 1e-12\n",
    );
    // The model adds 1e8 and takes it away again, which rounds its input away; the folded file does not.
    project.write_floats("weights.bin", &[1.0, 1e8, 1e8, 1.0, 1.0, 0.0]);
    let command = ["export", "--tflite", "--weights", "weights.bin"];
    project.fails(&command, &["does not match the trained model", "`norm`"]);
    assert!(!project.path("model.tflite").exists());
}

#[test]
fn ops_that_micro_lacks_get_a_warning() {
    let project = Project::with_model(
        "[Model]\n[smooth]\ntype = activation\nactivation = gelu\ninput_shape = 1:1:3\n",
    );
    let stderr = project
        .ok(&["export", "--tflite", "--header", "model.h"])
        .stderr;
    assert!(
        stderr.contains("TFLite Micro cannot run this file: it has no GELU"),
        "{stderr}"
    );
    assert!(!project.read_text("model.h").contains("ARENA"));

    let dynamic = ["export", "--tflite", "--quantize", "dynamic"];
    let stderr = colour_project().ok(&dynamic).stderr;
    assert!(stderr.contains("Micro cannot run this file"), "{stderr}");
}

#[test]
fn bin_and_ini_give_the_same_model_again() {
    let project = colour_project();
    let expected = predicted(&project, "model.ini", &[]);
    project.ok(&["export", "--bin"]);
    project.ok(&["export", "--ini"]);
    let again = predicted(&project, "model.full.ini", &["--weights", "model.bin"]);
    assert_eq!(again, expected);
    project.fails(
        &["export", "--ini", "-o", "./model.ini"],
        &["would be lost"],
    );
    assert_eq!(project.read_text("model.ini"), COLOUR_NET);
    project.fails(
        &["export", "--bin", "-o", "w.safetensors"],
        &["end its name in .bin"],
    );
    assert_eq!(
        project.run(&["export", "--bin", "--quantize", "int8"]).code,
        Some(2)
    );
    assert_eq!(project.run(&["export"]).code, Some(2));
}

fn backbone_model(shape: &str, rest: &str) -> String {
    format!(
        "[Model]\nbatch_size = 4\n[base]\nbackbone = model.tflite\ninput_shape = {shape}\n{rest}"
    )
}

#[test]
fn a_backbone_takes_either_order_and_any_batch() {
    let project = colour_project();
    let expected = predicted(&project, "model.ini", &[]);
    project.write("planar.ini", backbone_model("3:6:5", ""));
    for batch in ["3", "1"] {
        export(&project, &["--batch", batch]);
        assert_close(&predicted(&project, "planar.ini", &[]), &expected, 1e-5);
    }
    put_channels_last(&project);
    project.write("turned.ini", backbone_model("6:5:3", ""));
    assert_close(&predicted(&project, "turned.ini", &[]), &expected, 1e-5);
    let report = export(&project, &["turned.ini"]);
    assert_eq!(report["inputs"][0]["shape"], json!([1, 6, 5, 3]));
    assert_close(&predicted(&project, "turned.tflite", &[]), &expected, 1e-5);

    project.write("wrong.ini", backbone_model("3:5:5", ""));
    project.fails(
        &["inspect", "wrong.ini"],
        &["takes 3:6:5 (or 6:5:3", "gets 3:5:5"],
    );
    let over_itself = ["export", "planar.ini", "--tflite", "-o", "model.tflite"];
    project.fails(&over_itself, &["backbone), and would be lost"]);
}

#[test]
fn a_backbone_is_cut_and_trained_under_a_new_head() {
    let project = colour_project();
    export(&project, &["--quantize", "int8"]);
    let head = "output_tensor = norm\n[flat]\ntype = flatten\n\
                [head]\ntype = fully_connected\nunit = 2\nactivation = softmax\n\
                [Optimizer]\ntype = adam\nlearning_rate = 0.01\n\
                [train_set]\ntype = file\npath = train.dat\n";
    project.write(
        "new.ini",
        backbone_model("3:6:5", head).replace("[base]", "loss = cross\nepochs = 5\n[base]"),
    );
    let [frozen, unfrozen] = ["false", "true"].map(|trainable| {
        let set = format!("--set=base.trainable={trainable}");
        let count = project.json(&["inspect", "new.ini", &set])[0]["trainable_parameters"].clone();
        let done = project.json(&["train", "new.ini", &set]).pop().unwrap();
        export(&project, &["new.ini", "--layout", "nchw", &set]);
        let expected = predicted(&project, "new.ini", &[&set]);
        assert_close(&predicted(&project, "new.tflite", &[]), &expected, 1e-5);
        (count, done["train_loss"].as_f64().unwrap())
    });
    assert_eq!((frozen.0, unfrozen.0), (json!(98), json!(98 + 4 * 27 + 4)));
    assert!(unfrozen.1 < frozen.1);
    let misspelt = ["inspect", "new.ini", "--set", "base.output_tensor=nrom"];
    project.fails(&misspelt, &["no tensor `nrom`", "did you mean `norm`"]);
}

#[test]
fn a_damaged_file_is_named() {
    let project = colour_project();
    export(&project, &[]);
    let bytes = project.read("model.tflite");
    project.write("cut.tflite", &bytes[..bytes.len() / 2]);
    project.fails(
        &["inspect", "cut.tflite"],
        &["cut.tflite", "truncated or damaged"],
    );
    project.write("short.tflite", &bytes[..bytes.len() - 1]);
    project.fails(
        &["inspect", "short.tflite"],
        &["truncated or damaged", "label files"],
    );
    project.write("text.tflite", COLOUR_NET);
    project.fails(
        &["predict", "text.tflite", "inputs.dat"],
        &["not a .tflite file"],
    );
}
