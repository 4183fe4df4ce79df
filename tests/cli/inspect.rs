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
