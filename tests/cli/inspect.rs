//! `trainer inspect` and `trainer layers`.

use serde_json::json;

use crate::passes::project;
use crate::{Project, repository};

/// It has no loss, optimizer or data.
const MODEL: &str = "[Model];batch_size=8;[conv];type=conv2d;input_shape=3:6:6;filters=4;kernel_size=3;\
    [norm];type=batch_normalization;flatten=true;[a];type=fully_connected;unit=64;[b];type=fully_connected;unit=64;shared_from=a";

#[test]
fn json_counts_statistics_and_counts_shared_weights_once() {
    let report = &project(MODEL, &[]).json(&["inspect"])[0];
    assert_eq!(report["parameters"], 112 + 16 + 4160);
    assert_eq!(report["trainable_parameters"], 112 + 8 + 4160);
    let norm = &report["layers"][1];
    let expected = [
        json!("norm"),
        json!("batch_normalization"),
        json!(["conv"]),
        json!([[4, 4, 4]]),
        json!(16),
    ];
    assert_eq!(
        ["name", "type", "inputs", "output_shapes", "parameters"].map(|key| norm[key].clone()),
        expected
    );
    assert_eq!(report["layers"][0]["flops"], 64 * (2 * 27 + 1));
    let parts = report["memory_bytes"].as_object().unwrap().values();
    assert_eq!(
        report["training_memory_bytes"],
        parts.map(|bytes| bytes.as_u64().unwrap()).sum::<u64>()
    );
}

#[test]
fn text_dot_and_ops_show_the_graph() {
    let project = project(MODEL, &[]);
    for (arguments, expected) in [
        (&[][..], "Parameters: 4,288 (4,280 trainable)"),
        (&["--format", "dot"], "\"conv\" -> \"norm\";"),
        (
            &["--after", "flatten", "--format", "dot"],
            "\"norm/flatten_realized\" -> \"a\";",
        ),
        (&["--after", "lower"], "[8, 4, 4, 4]  # conv"),
        (
            &["--after", "lower", "--format", "json"],
            "\"text\":\"Param conv/filter\"",
        ),
    ] {
        let shown = project.ok(&[&["inspect"], arguments].concat()).stdout;
        assert!(shown.contains(expected), "no {expected} in {shown}");
    }
    assert_eq!(project.run(&["inspect", "--after", "lunch"]).code, Some(2));
}

#[test]
fn layers_shows_keys_and_defaults() {
    let project = Project::new();
    assert!(
        project
            .ok(&["layers"])
            .stdout
            .contains("multi_head_attention")
    );
    let keys = &project.json(&["layers", "Pooling2D"])[0]["keys"];
    assert_eq!(
        [&keys[0]["required"], &keys[2]["name"], &keys[2]["default"]],
        [&json!(true), &json!("stride"), &json!("1,1")]
    );
    project.fails(&["layers", "conv2"], &["did you mean `conv2d`"]);
}

#[test]
fn the_layer_reference_is_current() {
    let current = Project::new().ok(&["layers", "--markdown"]).stdout;
    let written = std::fs::read_to_string(repository("docs/layers.md")).unwrap();
    assert!(
        current == written,
        "run `cargo run -- layers --markdown > docs/layers.md`"
    );
}

const WORDS: &str = "[Model]\nloss = cross\nbatch_size = 32\n[Optimizer]\ntype = adam
[words]\ntype = embedding\ninput_shape = 64\nin_dim = 50000\nout_dim = 8
[next]\ntype = fully_connected\nunit = 50000\nactivation = softmax\n";

#[test]
fn every_stage_prints_as_text_and_as_json() {
    let (project, model) = (Project::new(), crate::repository("configs/digits.ini"));
    let after = |stage| project.ok(&["inspect", &model, "--after", stage]).stdout;
    for stage in trainer::commands::stages() {
        assert!(after(stage).lines().count() > 5, "{stage}");
        assert_eq!(
            project.json(&["inspect", &model, "--after", stage])[0]["after"],
            stage
        );
    }
    assert!(after("gradients").contains("ConvFilterGrad") && after("gradients").contains("Knob"));
    assert!(after("gradients").contains("Softmax") && !after("decompose").contains("Softmax"));
    assert!(after("emit").contains("= check (") && after("arena").contains("arena at 0,"));
    project.fails(
        &["inspect", &model, "--after", "emit", "--format", "dot"],
        &["not a graph"],
    );
}

#[test]
fn ids_and_classes_are_integers_and_take_no_rows() {
    let project = Project::with_model(WORDS);
    let ops = project
        .json(&["inspect", "--after", "differentiable"])
        .remove(0);
    let inputs = ops["ops"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|op| op["op"] == "Input");
    let inputs = Vec::from_iter(inputs.map(|op| (op["integer"] == true, op["shape"][3].as_u64())));
    assert_eq!(inputs, [(true, Some(64)), (true, Some(1))]);
    let activations = |more: &[&str]| {
        let memory = &project.json(&[&["inspect", "--set", "model.batch_size=1"], more].concat())
            [0]["memory_bytes"];
        memory["activations"].as_u64().unwrap()
    };
    let in_rows = activations(&[
        "--set",
        "train_set.type=file",
        "--set",
        "train_set.path=rows.dat",
    ]);
    // The scores are one tensor of 64 by 50,000, and a label in rows is another.
    let scores = 4 * 64 * 50_000;
    assert!(in_rows >= 2 * scores && activations(&[]) < scores + scores / 4);
}
