//! `init --task anomaly`: thresholds, labels, and scores in int8.

use crate::logs::swings;
use crate::{Project, random_floats, words};

/// Three readings that follow one cause, or in an anomaly so far apart.
fn readings(seed: u64, count: usize, apart: f32, label: &str) -> String {
    let values = random_floats(seed, 3 * count);
    let row = |it: &[f32]| {
        format!(
            "{},{},{}{label}\n",
            500.0 + 40.0 * it[0],
            it[0] + 0.02 * it[1] + apart,
            0.02 * it[2] - it[0]
        )
    };
    String::from_iter(values.chunks(3).map(row))
}

fn scores(project: &Project, line: &str) -> Vec<f64> {
    project
        .json(&words(line))
        .iter()
        .map(|it| it["score"].as_f64().unwrap())
        .collect()
}

#[test]
fn the_threshold_keeps_its_rate_and_int8_does_not_saturate() {
    let project = Project::new();
    project.write(
        "pump.csv",
        format!("speed,flow,head\n{}", readings(1, 3000, 0.0, "")),
    );
    project.ok(&words("init pump.csv --task anomaly"));
    project.ok(&words(
        "train --set model.epochs=15 --set score.false_alarm_rate=0.05",
    ));
    assert_eq!(
        project.json(&["eval"])[0]["false_alarm_rate"]
            .as_f64()
            .map(|it| (100.0 * it).round()),
        Some(5.0)
    );

    let marked = readings(2, 2000, 0.0, ",ok") + &readings(3, 50, 0.7, ",leak");
    project.write("test.csv", format!("speed,flow,head,state\n{marked}"));
    let found = project
        .json(&words(
            "eval --set test_set.path=test.csv --set test_set.label=state",
        ))
        .remove(0);
    assert!(
        found["auc"].as_f64() > Some(0.995) && found["classes"][1]["recall"] == 1.0,
        "{found}"
    );
    assert!(
        (0.02..0.09).contains(&found["false_alarm_rate"].as_f64().unwrap()),
        "{found}"
    );

    project.write(
        "new.csv",
        format!(
            "speed,flow,head\n{}",
            String::from_iter([0.7, 5.0, 50.0, 5000.0].map(|apart| readings(4, 1, apart, "")))
        ),
    );
    let report = project
        .json(&words(
            "export --tflite --quantize int8 --int8-io --header m.h",
        ))
        .remove(0);
    assert!(
        report["threshold"].is_f64() && project.read_text("m.h").contains("#define M_THRESHOLD")
    );
    let [float, int8] = ["model.ini", "model.tflite"]
        .map(|model| scores(&project, &format!("predict {model} new.csv")));
    for (float, int8) in float.iter().zip(&int8) {
        assert!((int8 / float - 1.0).abs() < 0.1, "{int8} for {float}");
    }
    assert!(
        int8[3] > 50.0 * int8[2]
            && project
                .ok(&words("predict model.tflite new.csv"))
                .stdout
                .starts_with("new.csv:2: anomaly (score")
    );
}

#[test]
fn known_anomalies_are_neither_inputs_nor_trained_on() {
    let project = Project::new();
    let rows = readings(1, 1000, 0.0, ",0") + &readings(2, 200, 1e4, ",1");
    project.write("t.csv", format!("speed,flow,head,anomaly\n{rows}"));
    project.ok(&words("init t.csv --task anomaly"));
    let said = project.ok(&words("train --set model.epochs=2")).stderr;
    assert!(
        said.contains("left out of training: 160") && said.contains("Training on 800 samples"),
        "{said}"
    );
    // Scaled with them, one step of the flow would be nothing.
    project.write("new.csv", "speed,flow,head\n500,20,0\n");
    assert!(scores(&project, "predict model.ini new.csv")[0] > 10.0);
}

#[test]
fn a_vibration_that_changes_or_stops_is_found_in_windows() {
    let project = Project::new();
    let log = |rows: Vec<String>| format!("x,y,z\n{}\n", rows.join("\n"));
    project.write("fan.csv", log(swings(0.11, 9000, 1)));
    assert!(
        project
            .ok(&words("init fan.csv --task anomaly"))
            .stdout
            .contains("a window of 256 rows")
    );
    project.ok(&words("train --set model.epochs=30"));
    let parts = [
        swings(0.11, 1000, 2),
        swings(0.14, 1000, 3),
        swings(0.11, 1000, 4),
        swings(0.0, 1000, 5),
    ];
    project.write("later.csv", log(parts.concat()));
    let windows = project.json(&words("predict model.ini later.csv"));
    let alarms = |part: u64| {
        let within = windows.iter().filter(|it| {
            [&it["start"], &it["end"]]
                .iter()
                .all(|line| (line.as_u64().unwrap() - 2) / 1000 == part)
        });
        let alarms = Vec::from_iter(within.map(|it| it["class"] == "anomaly"));
        alarms.iter().filter(|&&it| it).count() as f32 / alarms.len() as f32
    };
    assert!(
        alarms(0) + alarms(2) < 0.3 && [alarms(1), alarms(3)] == [1.0; 2],
        "{:?}",
        [0, 1, 2, 3].map(alarms)
    );
}
