//! `export --quantize` on awkward data: it agrees with the model, or is refused.

use serde_json::json;

use crate::export::{export, table_model, table_project};
use crate::{Project, random_floats};

const CLASSIFIER: &str = "[hidden]\ntype = fully_connected\nunit = 16\nactivation = relu\n\
                          [kind]\ntype = fully_connected\nunit = 2\nactivation = softmax\n";
const INT8: [&str; 2] = ["--quantize", "int8"];
const INT8_IO: [&str; 3] = ["--quantize", "int8", "--int8-io"];

/// `width` values for each row of `data.csv`, from the model and from its export.
fn both_predictions(project: &Project, width: usize) -> Vec<[Vec<f32>; 2]> {
    let [model, file] = ["model.ini", "model.tflite"].map(|model| {
        project.ok(&["predict", model, "data.csv", "-o", "out.dat"]);
        project.read_floats("out.dat")
    });
    let pairs = model.chunks(width).zip(file.chunks(width));
    pairs.map(|(a, b)| [a.to_vec(), b.to_vec()]).collect()
}

fn agreement(project: &Project) -> f32 {
    let pairs = both_predictions(project, 2);
    let same = pairs.iter().filter(|[a, b]| (a[0] > a[1]) == (b[0] > b[1]));
    same.count() as f32 / pairs.len() as f32
}

fn side(value: f32) -> &'static str {
    if value > 0.0 { "up" } else { "down" }
}

#[test]
fn a_glitch_is_clipped_with_or_without_standardizing() {
    for keys in ["", "standardize = true"] {
        let model = table_model("cross", keys, "1:1:2", CLASSIFIER);
        let project = table_project(&model, "a,b,y", 600, |row, [a, b, _]| {
            let read = if row % 300 == 7 { -150.0 } else { a };
            format!("{read},{b},{}", side(a - b))
        });
        for options in [&INT8[..], &INT8_IO] {
            assert_eq!(export(&project, options)["clips_spikes"], true, "{keys}");
            assert!(agreement(&project) > 0.98, "{keys} {options:?}");
        }
    }
}

#[test]
fn a_heavy_tail_and_a_rare_category_keep_their_range() {
    let layers = "[amount]\ntype = fully_connected\nunit = 1\n";
    let model = table_model("mse", "", "1:1:3", layers).replace("0.02", "0.1");
    let project = table_project(&model, "size,plan,y", 800, |row, [a, b, c]| {
        let (size, is_rare) = ((a + b + c).exp(), row % 200 == 199);
        let plan = if is_rare { "fleet" } else { "basic" };
        format!("{size},{plan},{}", size + if is_rare { 30.0 } else { 0.0 })
    });
    // So few samples hold neither the rare category nor the end of the tail.
    export(
        &project,
        &[&INT8[..], &["--calibration-samples", "20"]].concat(),
    );
    let pairs = both_predictions(&project, 1);
    assert!(pairs[199][0][0] > 20.0, "the category was not learnt");
    for [expected, actual] in pairs {
        assert!((actual[0] - expected[0]).abs() < 0.3 + 0.35 * expected[0].abs());
    }
}

#[test]
fn unlike_columns_get_scales_of_their_own() {
    let normalizing = format!("[norm]\ntype = batch_normalization\n{CLASSIFIER}");
    for (keys, layers, offset) in [
        ("standardize = true", CLASSIFIER, 5000.0),
        ("", &normalizing, 100.0),
        ("", CLASSIFIER, 0.0),
    ] {
        let model = table_model("cross", keys, "1:1:2", layers);
        let project = table_project(&model, "volts,rpm,y", 400, |_, [a, b, _]| {
            format!("{a},{},{}", offset + 60.0 * b, side(a + 0.5 * b))
        });
        export(&project, &INT8);
        assert!(agreement(&project) > 0.98, "{model}");
        let report = export(&project, &INT8_IO);
        let input = &report["inputs"][0];
        assert_eq!(
            (&input["type"], &report["float_layers"]),
            (&json!("int8"), &json!([]))
        );
        let factor = |column: usize| input["preparation"]["factors"][column].as_f64().unwrap();
        assert!((40.0..90.0).contains(&(factor(0) / factor(1))), "{input}");
        assert!(agreement(&project) > 0.98, "{model}");
        let said = project.ok(&["inspect", "model.tflite"]).stdout;
        assert!(said.contains("(value - centre) * factor"), "{said}");
    }
}

#[test]
fn outputs_of_unlike_size_stay_float() {
    let layers = "[out]\ntype = fully_connected\nunit = 2\n";
    let model = table_model("mse", "standardize_labels = true", "1:1:2", layers);
    let model = model.replace("label = y", "label = pascals, volts");
    let project = table_project(&model, "a,b,pascals,volts", 300, |_, [a, b, _]| {
        format!("{a},{b},{},{}", 101_300.0 + 200.0 * a, 0.1 * b)
    });
    let report = export(&project, &INT8_IO);
    assert_eq!(report["inputs"][0]["type"], "int8");
    assert_eq!(report["outputs"][0]["type"], "float32");
    for [expected, actual] in both_predictions(&project, 2) {
        assert!((actual[0] - expected[0]).abs() < 4.0 && (actual[1] - expected[1]).abs() < 0.002);
    }
}

/// `wide` makes one value a thousand times the size of the other, and `narrow` drops it again.
/// So many layers that change nothing come first.
fn ruined_project(wide: &str, narrow: &str, harmless: usize) -> Project {
    let dense = |name: &str, units| format!("[{name}]\ntype = fully_connected\nunit = {units}\n");
    let before = String::from_iter((0..harmless).map(|index| dense(&format!("d{index}"), 2)));
    let project = Project::with_model(&format!(
        "[Model]\nloss = mse\n[train_set]\ntype = file\npath = train.dat\n\
         [x]\ntype = input\ninput_shape = 1:1:2\n{before}{}{}",
        dense(wide, 2),
        dense(narrow, 1)
    ));
    project.write_floats("train.dat", &random_floats(1, 3 * 64));
    let same = [1.0, 0.0, 0.0, 1.0, 0.0, 0.0].repeat(harmless);
    let rest = [1000.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0, 0.0];
    project.write_floats("weights.bin", &[&same[..], &rest].concat());
    project
}

#[test]
fn a_ruined_file_is_refused_and_the_advice_mends_it() {
    let int8 = ["--weights", "weights.bin", "--quantize", "int8"];
    let command = [&["export", "--tflite", "--header", "model.h"], &int8[..]].concat();
    for (wide, narrow, harmless) in [("wide", "narrow", 1), ("block/wide", "block/narrow", 40)] {
        let project = ruined_project(wide, narrow, harmless);
        let said = project.fails(&command, &["of the answers", "nothing was written"]);
        assert!(!project.path("model.tflite").exists() && !project.path("model.h").exists());
        let (_, advice) = said.split_once("--keep-float ").unwrap();
        let list = advice.lines().next().unwrap().trim_matches('\'');
        assert!(!list.contains("d0"), "{list}");
        let report = export(&project, &[&int8[..], &["--keep-float", list]].concat());
        assert!(
            report["largest_difference"].as_f64().unwrap() < 0.02,
            "{list}"
        );

        let report = export(&project, &[&int8[..], &["--tolerance", "100"]].concat());
        assert!(report["changed_answers"].as_f64().unwrap() > 0.5);
        let worst = report["layer_losses"][0]["layer"].as_str().unwrap();
        export(
            &project,
            &[&int8[..], &["--tolerance", "100", "--keep-float", worst]].concat(),
        );
    }
}

#[test]
fn keep_float_takes_wildcards_and_corrects_a_name() {
    let project = ruined_project("wide", "narrow", 1);
    let int8 = [
        "--weights",
        "weights.bin",
        "--quantize",
        "int8",
        "--keep-float",
    ];
    let report = export(&project, &[&int8[..], &["wide,narr*"]].concat());
    assert_eq!(report["float_layers"][1]["layer"], "narrow");
    let misspelt = [&["export", "--tflite"], &int8[..], &["wider"]].concat();
    project.fails(&misspelt, &["no layer `wider`", "did you mean `wide`"]);
}
