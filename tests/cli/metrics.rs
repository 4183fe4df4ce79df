//! `eval` and `predict` speak in the terms of the task.

use serde_json::Value;

use crate::samples::{class_of, classifier, labelled, linear, table};
use crate::{Project, random_floats};

fn trained_scores(project: &Project, options: &[&str]) -> Value {
    project.ok(&[&["train"], options].concat());
    project.json(&[&["eval"], options].concat()).remove(0)
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[test]
fn eval_agrees_with_the_predictions_on_every_sample() {
    let project = classifier();
    let scores = trained_scores(&project, &[]);
    let inputs = random_floats(2, 4 * 37);
    project.write_floats("inputs.dat", &inputs);
    project.ok(&["predict", "model.ini", "inputs.dat", "-o", "outputs.dat"]);

    let (mut confusion, mut loss) = ([[0; 3]; 3], 0.0);
    for (input, output) in inputs
        .chunks(4)
        .zip(project.read_floats("outputs.dat").chunks(3))
    {
        confusion[class_of(input)][class_of(output)] += 1;
        loss -= f64::from(output[class_of(input)]).ln() / 37.0;
    }
    let right = confusion[0][0] + confusion[1][1] + confusion[2][2];
    assert_eq!(scores["confusion"], serde_json::json!(confusion));
    assert_eq!(scores["accuracy"], f64::from(right) / 37.0);
    assert!(
        (number(&scores["loss"]) - loss).abs() < 1e-5,
        "{scores} {loss}"
    );
}

#[test]
fn eval_reports_the_same_loss_as_validation_with_a_regularizer() {
    let project = classifier();
    let regularized = [
        "--set",
        "hidden.weight_regularizer=l2norm",
        "--set",
        "hidden.weight_regularizer_constant=0.01",
    ];
    let done = project
        .json(&[&["train"], &regularized[..]].concat())
        .pop()
        .unwrap();
    let scores = project
        .json(&[&["eval"], &regularized[..]].concat())
        .remove(0);
    assert_eq!(scores["loss"], done["best_valid_loss"]);
}

#[test]
fn one_hot_labels_have_an_accuracy_under_any_loss() {
    let project = classifier();
    let scores = trained_scores(&project, &["--set", "Model.loss=mse"]);
    assert!(
        number(&scores["accuracy"]) > 0.6 && scores.get("mae").is_none(),
        "{scores}"
    );

    let halved: Vec<_> = labelled(2, 37).iter().map(|value| value / 2.0).collect();
    project.write_floats("valid.dat", &halved);
    let scores = trained_scores(&project, &["--set", "Model.loss=mse"]);
    assert!(
        number(&scores["mae"]) > 0.0 && scores.get("accuracy").is_none(),
        "{scores}"
    );
}

#[test]
fn regression_is_in_the_units_of_the_label() {
    let price = |a: f32, b: f32| 5000.0 + 1000.0 * a + 200.0 * b * b;
    let project = linear(
        "mse",
        "price",
        "unit = 1",
        &table("price", |a, b| price(a, b).to_string()),
    );
    let scores = trained_scores(&project, &["--set", "train_set.standardize_labels=true"]);
    let predictions = project.json(&["predict", "model.ini", "data.csv"]);
    let error = |(row, line): (&[f32], &Value)| {
        (number(&line["columns"]["price"]) - f64::from(price(row[0], row[1]))).abs()
    };
    let mae = random_floats(3, 400)
        .chunks(2)
        .zip(&predictions)
        .map(error)
        .sum::<f64>()
        / 200.0;
    assert!(
        mae < 100.0 && (number(&scores["mae"]) - mae).abs() < 0.01,
        "{scores} {mae}"
    );
}

#[test]
fn several_yes_or_no_labels_are_scored_one_by_one() {
    let csv = table("right,up", |a, b| {
        format!("{},{}", u8::from(a > 0.0), u8::from(b > 0.0))
    });
    let project = linear("cross", "right, up", "unit = 2\nactivation = sigmoid", &csv);
    let scores = trained_scores(&project, &[]);
    assert!(number(&scores["exact_match"]) > 0.9, "{scores}");
    assert_eq!(scores["classes"][1]["name"], "up");
}

#[test]
fn balanced_class_weights_find_the_rare_class() {
    // The noise keeps the classes overlapping, so that ignoring the rare one pays.
    let csv = table("kind", |a, b| {
        if a + 1.5 * (b * 999.0).sin() > 1.7 {
            "rare"
        } else {
            "common"
        }
        .into()
    });
    let project = linear("cross", "kind", "unit = 1\nactivation = sigmoid", &csv);
    let recall = |options| {
        let rare = &trained_scores(&project, options)["classes"][1];
        assert_eq!(rare["name"], "rare");
        number(&rare["recall"])
    };
    let balanced = [
        "--set",
        "Model.class_weights=balanced",
        "--set",
        "Model.epochs=5",
    ];
    assert!(recall(&balanced[..]) > recall(&balanced[2..]) + 0.3);
}

#[test]
fn predictions_name_their_classes_and_those_stay_text() {
    let csv = table("side", |a, _| {
        if a > 0.0 { "=1+1" } else { "\"left, far\"" }.into()
    });
    let project = linear("cross", "side", "unit = 2\nactivation = softmax", &csv);
    project.ok(&["train"]);
    project.write("new.csv", "b,a\n0,-0.9\n0,0.9\n");
    let predict = ["predict", "model.ini", "new.csv"];

    assert!(
        project
            .ok(&predict)
            .stdout
            .starts_with("new.csv:2: left, far (")
    );
    let lines = project.json(&predict);
    assert_eq!(
        (&lines[0]["class"], &lines[1]["class"]),
        (&"left, far".into(), &"=1+1".into())
    );
    assert!(number(&lines[1]["probabilities"]["=1+1"]) > 0.9);
    project.ok(&[&predict[..], &["-o", "answers.csv"]].concat());
    let answers = project.read_text("answers.csv");
    assert!(
        answers.starts_with("input,class,'=1+1,\"left, far\"\nnew.csv:2,\"left, far\","),
        "{answers}"
    );
    project.fails(
        &[&predict[..], &["-o", "answers.xls"]].concat(),
        &[".dat or .csv"],
    );
}
