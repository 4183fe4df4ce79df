//! What an exported file tells an app, what it keeps to itself, and which inputs it refuses.

use serde_json::{Value, json};

use crate::export::{export, table_model, table_project};
use crate::{Project, assert_close, repository};

const HEAD: &str = "[flat]\ntype = flatten\n\
                    [kind]\ntype = fully_connected\nunit = 2\nactivation = softmax\n";

fn description(project: &Project) -> String {
    let inspected = project.json(&["inspect", "model.tflite"]);
    let text = inspected[0]["metadata"][0]["description"].as_str();
    text.unwrap().to_owned()
}

fn predicted(project: &Project, words: &[&str]) -> Vec<f32> {
    project.ok(&[&["predict"], words, &["data.csv", "-o", "out.dat"]].concat());
    project.read_floats("out.dat")
}

#[test]
fn the_axes_are_named_as_the_file_has_them() {
    for (shape, layout, wanted) in [
        ("3:1:5", "nhwc", "[batch, 1, 5 time steps, 3 features]"),
        ("3:1:5", "nchw", "[batch, 3 features, 1, 5 time steps]"),
        ("1:5:3", "nhwc", "[batch, 5 time steps, 3 features, 1]"),
        (
            "1:1:15",
            "nhwc",
            "All features of the first step come first.",
        ),
    ] {
        let model = table_model("cross", "window = 5", shape, HEAD);
        let project = table_project(&model, "a,b,c,y", 60, |row, [a, b, c]| {
            format!("{a},{b},{c},{}", ["on", "off"][row / 30])
        });
        export(&project, &["--layout", layout]);
        assert!(
            description(&project).contains(wanted),
            "{}",
            description(&project)
        );
    }
}

#[test]
fn fill_values_are_stated() {
    let model = table_model("cross", "missing = fill", "1:1:3", HEAD);
    let project = table_project(&model, "depth,soil,y", 40, |row, _| {
        let cells = ["1,clay", "4,sand", ",sand", "2.5,"][row % 4];
        format!("{cells},{}", ["wet", "dry"][row % 2])
    });
    export(&project, &[]);
    assert_eq!(
        description(&project),
        "depth (if missing, fill in 2.5), \
         soil one-hot (clay, sand; any other is all zeros) (if missing, fill in sand)."
    );
}

#[test]
fn ids_are_only_in_the_list_that_is_asked_for() {
    let layers = format!("[table]\ntype = embedding\nin_dim = 8\nout_dim = 2\n{HEAD}");
    let model = table_model("cross", "ids = badge\nmissing = fill", "1:1:1", &layers);
    let project = table_project(&model, "badge,y", 70, |row, _| {
        format!("\"staff,{}\",{}", row % 7, ["in", "out"][row % 7 % 2])
    });
    let command = ["export", "--tflite", "--header", "model.h"];
    let said = project.ok(&command);
    let inspected = project.ok(&["inspect", "model.tflite"]).stdout;
    let file = String::from_utf8_lossy(&project.read("model.tflite")).into_owned();
    for text in [
        said.stdout,
        said.stderr,
        inspected,
        file,
        project.read_text("model.h"),
    ] {
        assert!(!text.contains("staff"), "{text}");
    }
    project.fails(&["predict", "model.tflite", "data.csv"], &["--ids"]);

    export(&project, &["--ids", "ids.json"]);
    let mut ids: Value = serde_json::from_slice(&project.read("ids.json")).unwrap();
    assert_eq!(ids["badge"]["staff,2"], 3);
    project.write("ids.json", ids.to_string());
    let actual = predicted(&project, &["model.tflite", "--ids", "ids.json"]);
    assert_close(&actual, &predicted(&project, &["model.ini"]), 1e-6);

    ids["badge"]["staff,9"] = json!(8);
    project.write("ids.json", ids.to_string());
    let other = ["predict", "model.tflite", "data.csv", "--ids", "ids.json"];
    project.fails(&other, &["is not the list of ids"]);
}

#[test]
fn columns_far_from_zero_lose_nothing_in_the_file() {
    let model = table_model("cross", "standardize = true", "1:1:2", HEAD);
    let project = table_project(&model, "north,east,y", 300, |_, [a, b, _]| {
        let place = |centre: f64, by: f32| centre + 0.002 * f64::from(by);
        format!("{},{},{}", place(59.9139, a), place(10.7522, b), a > 0.0)
    });
    let report = export(&project, &[]);
    assert!(
        report["largest_difference"].as_f64().unwrap() < 1e-5,
        "{report}"
    );
    // One step of a float32 is a three-hundredth of this column's deviation.
    let expected = predicted(&project, &["model.ini"]);
    assert_close(&predicted(&project, &["model.tflite"]), &expected, 0.02);
}

#[test]
fn a_model_that_gives_nan_is_not_exported() {
    let project = Project::with_model(
        "[Model]\n[root]\ntype = pow\nexponent = 0.5\ninput_shape = 1:1:1\n\
                             [test_set]\ntype = file\npath = test.dat\n",
    );
    project.write_floats("test.dat", &[4.0, -1.0]);
    project.fails(&["export", "--tflite"], &["`root` gives NaN"]);
    assert!(!project.path("model.tflite").exists());
}

#[test]
fn a_clip_is_refused_where_features_are_wanted() {
    let project = Project::new();
    project.write("clips/word.wav", crate::media::wav(16_000, [0.25; 16_000]));
    for (shape, fits) in [("1:49:40", false), ("1:1:1960", false), ("1:1:16000", true)] {
        let model = format!("[Model]\n[sound]\ntype = flatten\ninput_shape = {shape}\n");
        project.write("model.ini", model);
        export(&project, &[]);
        for input in ["clips/word.wav", "clips"] {
            let command = ["predict", "model.tflite", input];
            match fits {
                true => drop(project.ok(&command)),
                false => drop(project.fails(&command, &["word.wav", "1960 features"])),
            }
        }
    }
}

/// An int8 file that holds its list of ids, and has a scale for each unit.
#[test]
fn a_file_of_version_0_1_predicts_as_it_did() {
    let project = Project::new();
    project.write("data.csv", "badge\nb1\nb4\nnobody\n");
    let file = repository("tests/cli/export_version_0_1.tflite");
    let expected = [47.0, 209.0, 242.0, 14.0, 99.0, 157.0].map(|steps| steps / 256.0);
    assert_eq!(predicted(&project, &[&file]), expected);
    let said = project.ok(&["inspect", &file]).stdout;
    assert!(said.contains("before September 2024 cannot run"), "{said}");
}
