//! Thresholds and baselines in `eval`, `train --folds`, `compare` and `tune`.

use serde_json::Value;

use crate::{Project, random_floats, words};

const MODEL: &str = "[Model]\nloss = cross\nepochs = 6\nbatch_size = 32\nsave_path = copy.bin\n[Optimizer]\ntype = adam\nlearning_rate = 0.01
    [train_set]\ntype = csv\npath = t.csv\nlabel = y\nignore = who\nvalidation_split = 0.25
    [hidden]\ntype = fully_connected\ninput_shape = 2\nunit = 96\nactivation = relu
    [deep]\ntype = fully_connected\nunit = 96\nactivation = relu
    [out]\ntype = fully_connected\nunit = 2\nactivation = softmax";

/// A fifth of the rows are `fraud`, with some doubt. There are eight people, with unlike numbers of rows.
fn project() -> Project {
    let (project, values) = (Project::with_model(MODEL), random_floats(1, 2400));
    let row = |(row, it): (usize, &[f32])| {
        format!(
            "{},{},{},{}\n",
            it[0],
            it[1],
            row.isqrt() % 8,
            ["fair", "fraud"][usize::from(it[0] + 0.5 * it[2] > 0.6)]
        )
    };
    project.write(
        "t.csv",
        format!(
            "a,b,who,y\n{}",
            String::from_iter(values.chunks(3).enumerate().map(row))
        ),
    );
    project
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value}"))
}

#[test]
fn a_threshold_reaches_its_goal_and_an_export_builds_it_in() {
    let project = project();
    project.ok(&["train"]);
    let text = project.read_text("t.csv");
    let truth = Vec::from_iter(text.lines().skip(1).map(|line| line.ends_with("fraud")));
    let scores = Vec::from_iter(
        project
            .json(&words("predict model.ini t.csv"))
            .iter()
            .map(|it| number(&it["values"][1])),
    );
    let of = |wanted: bool| {
        scores
            .iter()
            .zip(&truth)
            .filter(move |it| *it.1 == wanted)
            .map(|it| *it.0)
    };
    let wins = of(true)
        .map(|own| of(false).filter(|&other| other < own).count())
        .sum::<usize>();
    let [frauds, others] = [true, false].map(|it| of(it).count() as f64);

    let found = project
        .json(&words(
            "eval --set test_set.path=t.csv --split test --recall 0.95",
        ))
        .remove(0);
    assert!(
        (number(&found["auc"]) - wins as f64 / frauds / others).abs() < 1e-3,
        "{found}"
    );
    assert_eq!(number(&found["baseline"]["accuracy"]), others / 800.0);
    let threshold = number(&found["decision"]["threshold"]);
    let recall = of(true).filter(|&it| it >= threshold).count() as f64 / frauds;
    assert!(
        (0.95..0.97).contains(&recall) && number(&found["decision"]["recall"]) == recall,
        "{found}"
    );
    let precise = project
        .json(&words("eval --set test_set.path=t.csv --precision 0.9"))
        .remove(0);
    assert!(
        precise["decision"]["chosen_on"] == "valid"
            && number(&precise["decision"]["threshold"]) > threshold
    );
    project.fails(&words("eval --recall 0.9 --class frod"), &["fair, fraud"]);

    for (options, slack) in [
        ("", 1e-5),
        ("--batch free", 1e-5),
        ("--quantize int8 --int8-io", 0.05),
    ] {
        project.ok(&words(&format!(
            "export --tflite --threshold fraud={threshold} {options}"
        )));
        for (line, score) in project
            .json(&words("predict model.tflite t.csv"))
            .iter()
            .zip(&scores)
        {
            let decision = number(&line["outputs"]["decision"]["values"][0]);
            assert!(
                decision == f64::from(*score >= threshold) || (score - threshold).abs() < slack,
                "{options}: {line}"
            );
        }
    }
}

#[test]
fn eval_stays_a_screen_long() {
    let project = Project::with_model(
        "[Model]\nloss = cross\n[Optimizer]\ntype = adam\n[train_set]\ntype = random\n[out]\ntype = fully_connected\ninput_shape = 3\nunit = 77\nactivation = softmax",
    );
    project.ok(&["train"]);
    let printed = project.ok(&words("eval --split train")).stdout;
    assert!(
        printed.lines().count() < 32
            && printed.contains("worst of 77 classes")
            && printed.contains("commonest class"),
        "{printed}"
    );
}

#[test]
fn folds_hold_out_each_sample_once_and_each_group_whole() {
    let project = project();
    for (group, is_even) in [("", true), ("--set train_set.group=who", false)] {
        let mut lines = project.json(&words(&format!(
            "train --folds 4 --set model.epochs=1 {group}"
        )));
        let done = lines.pop().unwrap();
        let mean = lines
            .iter()
            .map(|it| number(&it["valid_accuracy"]))
            .sum::<f64>()
            / 4.0;
        assert!(
            (number(&done["valid_accuracy_mean"]) - mean).abs() < 1e-12
                && number(&done["valid_accuracy_std"]) > 0.0,
            "{done}"
        );
        let sizes = [1, 2, 3, 4].map(|fold| {
            project.json(&words(&format!("eval --out runs/model/fold-{fold}")))[0]["samples"]
                .as_u64()
                .unwrap()
        });
        assert_eq!(
            (sizes.iter().sum::<u64>(), sizes == [200; 4]),
            (800, is_even)
        );
        let rows_of = |person: usize| {
            (0..800_usize)
                .filter(|row| row.isqrt() % 8 == person)
                .count() as u64
        };
        assert!(
            is_even
                || sizes
                    .iter()
                    .all(|&size| (0..64).any(|pair| rows_of(pair / 8) + rows_of(pair % 8) == size)),
            "{sizes:?}"
        );
    }
    assert!(
        !project.path("copy.bin").exists() && !project.path("runs/model/last.safetensors").exists()
    );
    project.fails(
        &words("train --folds 9 --set train_set.group=who"),
        &["of 9", "none of the 800 samples"],
    );
}

#[test]
fn compare_shows_what_differs() {
    let project = project();
    let first = project.json(&words("train --out a")).pop().unwrap();
    project.ok(&words(
        "train --set deep.unit=8 --set train_set.split_seed=3",
    ));
    let found = project.json(&words("compare a model.ini")).remove(0);
    assert_eq!(
        found["runs"][0]["valid_accuracy"],
        first["best_valid_accuracy"]
    );
    assert_eq!(
        found["differences"]["deep.unit"],
        serde_json::json!(["96", "8"])
    );
    assert_eq!(
        found["differences"].as_object().unwrap().len(),
        4,
        "{found}"
    );
    assert!(
        project
            .ok(&words("compare a runs/model"))
            .stdout
            .contains("measured on different samples")
    );
    project.fails(&words("compare a nowhere"), &["nowhere holds no run"]);
}

#[test]
fn a_search_keeps_its_limits_ignores_the_test_set_and_resumes() {
    let project = project();
    project.write(
        "model.ini",
        format!("{MODEL}\n[test_set]\npath = absent.csv"),
    );
    let search =
        words("tune --max-flash 6KB --max-ram 12KB --trials 5 --try hidden.activation=relu,relu6");
    let lines = project.json(&search);
    let (done, trials) = lines.split_last().unwrap();
    assert!(
        trials.len() == 5
            && trials
                .iter()
                .all(|it| it["valid_f1"].is_f64() && it["ram_bytes"].as_u64() <= Some(12 << 10)),
        "{trials:?}"
    );
    assert_eq!(trials[1]["settings"]["hidden.activation"], "relu6");
    assert!(
        trials.iter().all(|it| it["fits"] == false
            || number(&it["valid_f1"]) <= number(&done["best"]["valid_f1"]))
    );
    let tuned = project.read_text("tuned.ini");
    assert!(tuned.contains("absent.csv") && !project.path("copy.bin").exists());

    // As after a kill in the fourth trial.
    let folders = std::fs::read_dir(project.path("runs/model")).unwrap();
    let folder = folders.map(|it| it.unwrap().path()).next().unwrap();
    std::fs::remove_file(folder.join("trial-4/trial.json")).unwrap();
    std::fs::remove_dir_all(folder.join("trial-5")).unwrap();
    std::fs::remove_file(folder.join(format!(
        "trial-{}/last.safetensors",
        1 + usize::from(done["best"]["trial"] == 1)
    )))
    .unwrap();
    assert_eq!(project.json(&search), lines);

    project.write("absent.csv", project.read("t.csv"));
    let export = words("export tuned.ini --tflite --quantize int8");
    let bytes = project.json(&export)[0]["bytes"].as_u64().unwrap();
    assert!(
        (5 << 10..=done["best"]["flash_bytes"].as_u64().unwrap()).contains(&bytes)
            && bytes <= 6 << 10,
        "{bytes}"
    );
    let handed_over = project.read("tuned.tflite");
    project.ok(&words("train tuned.ini"));
    project.ok(&export);
    assert!(project.read("tuned.tflite") == handed_over);

    project.fails(&words("tune --max-flash 1KB"), &["even at its smallest"]);
    project.fails(
        &words("tune --try deep.unit=4,many"),
        &["deep.unit cannot be many"],
    );
    project.fails(&words("tune -o t.csv"), &["would be lost"]);
}
