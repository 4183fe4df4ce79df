//! `train`: its events, its files and its options.

use serde_json::Value;

use crate::samples::{CLASSIFIER, classifier, labelled};
use crate::{Project, json_lines, repository};

const LAST: &str = "runs/model/last.safetensors";

fn number(line: &Value, key: &str) -> f64 {
    line[key]
        .as_f64()
        .unwrap_or_else(|| panic!("no {key} in {line}"))
}

#[test]
fn the_digits_example_reaches_its_accuracy() {
    let (project, model) = (Project::new(), repository("configs/digits.ini"));
    let done = project.json(&["train", &model]).pop().unwrap();
    assert!(number(&done, "valid_accuracy") >= 0.97, "{done}");
    let scores = &project.json(&["eval", &model])[0];
    assert_eq!(scores["accuracy"], done["best_valid_accuracy"]);
}

#[test]
fn each_epoch_is_one_line_and_done_repeats_the_last() {
    let project = classifier();
    let mut lines = project.json(&["train"]);
    let done = lines.pop().unwrap();
    let steps: Vec<_> = lines.iter().map(|line| number(line, "steps")).collect();
    assert_eq!(steps, [6.0, 12.0, 18.0, 24.0]);
    assert!(number(&lines[3], "train_loss") < 0.7 * number(&lines[0], "train_loss"));
    assert_eq!(
        (&lines[3]["event"], &done["event"]),
        (&"epoch".into(), &"done".into())
    );
    for key in [
        "epoch",
        "steps",
        "train_loss",
        "valid_loss",
        "valid_accuracy",
        "train_seconds",
    ] {
        assert_eq!(number(&done, key), number(&lines[3], key));
    }
    assert_eq!(
        json_lines(&project.read_text("runs/model/metrics.jsonl")),
        lines
    );
}

#[test]
fn the_seed_decides_the_bits_and_the_threads_do_not() {
    let (project, model) = (Project::new(), repository("configs/digits.ini"));
    let train = |seed, threads| {
        let limits = ["--set", "Model.epochs=1", "--set", "Model.batch_size=96"];
        project.ok(&[
            &["train", &model, "--seed", seed, "--threads", threads],
            &limits[..],
        ]
        .concat());
        ["last", "best"].map(|name| project.read(&format!("runs/digits/{name}.safetensors")))
    };
    let expected = train("5", "1");
    assert!(train("5", "2") == expected && train("5", "7") == expected);
    assert!(train("6", "1") != expected);
}

#[test]
fn an_earlier_run_is_moved_aside_but_only_by_a_run_that_starts() {
    let project = classifier();
    project.ok(&["train"]);
    let first = project.read(LAST);
    project.fails(
        &["train", "--set", "train_set.path=gone.dat"],
        &["gone.dat"],
    );
    assert!(project.read(LAST) == first);
    project.ok(&["train", "--weights", LAST]);
    let second = project.read(LAST);
    project.ok(&["train"]);
    assert!(project.read("runs/model/1/last.safetensors") == first);
    assert!(project.read("runs/model/2/last.safetensors") == second);
    assert!(first != second && project.path("runs/model/2/report.html").exists());
}

#[test]
fn early_stopping_keeps_the_best_epoch() {
    let project = classifier();
    // With the classes rotated, learning the training set makes validation worse.
    let mut contrary = labelled(2, 37);
    contrary
        .chunks_mut(7)
        .for_each(|sample| sample[4..].rotate_left(1));
    project.write_floats("valid.dat", &contrary);
    let keys = "epochs = 50\nbest_metric = loss\nearly_stopping_patience = 3";
    project.write("model.ini", CLASSIFIER.replace("epochs = 4", keys));
    let lines = project.json(&["train"]);
    let done = lines.last().unwrap();
    assert_eq!(done["ending"], "early_stopping");
    assert_eq!(
        (number(done, "best_epoch"), number(done, "epoch")),
        (1.0, 4.0)
    );
    assert_eq!(project.json(&["eval"])[0]["loss"], lines[0]["valid_loss"]);
    assert_eq!(
        project.json(&["train", "--resume"]),
        std::slice::from_ref(done)
    );
}

#[test]
fn settings_that_cannot_work_are_refused_at_their_line() {
    let project = classifier();
    project.fails(
        &["train", "--set", "Model.best_metric=mae"],
        &["has no mae", "loss, accuracy, f1"],
    );
    project.fails(
        &["train", "--set", "Model.save_path=copy.txt"],
        &["copy.txt", ".safetensors or .bin"],
    );
    project.write("model.ini", CLASSIFIER.replace("[valid_set]", "[test_set]"));
    project.fails(
        &["train", "--set", "Model.early_stopping_patience=2"],
        &["needs a validation set"],
    );
    project.write("model.ini", CLASSIFIER.replace("loss = cross", ""));
    project.fails(&["train"], &["has no loss"]);
    assert!(!project.path("runs").exists());
}

#[test]
fn the_test_set_is_measured_with_the_best_weights() {
    let project = classifier();
    project.write_floats("test.dat", &labelled(3, 21));
    project.write(
        "model.ini",
        format!("{CLASSIFIER}[test_set]\ntype = file\npath = test.dat"),
    );
    let done = project.json(&["train"]).pop().unwrap();
    let scores = &project.json(&["eval"])[0];
    assert_eq!(
        (&scores["split"], &scores["samples"]),
        (&"test".into(), &21.into())
    );
    assert_eq!(scores["loss"], done["test_loss"]);
    assert_eq!(
        project.json(&["eval", "--split", "train"])[0]["samples"],
        100
    );
}

#[test]
fn a_last_partial_batch_trains_only_on_request() {
    let project = classifier();
    let steps = |setting| project.json(&["train", "--set", setting])[0]["steps"].clone();
    assert_eq!(steps("train_set.drop_last=true"), 6);
    assert_eq!(steps("train_set.drop_last=false"), 7);
    assert_eq!(steps("Model.batch_size=500"), 1);
}

#[test]
fn divergence_keeps_the_last_good_checkpoint() {
    let project = classifier();
    let ini = CLASSIFIER
        .replace("cross", "mse")
        .replace("softmax", "none")
        .replace("relu", "none");
    let ini = ini
        .replace("adam", "sgd")
        .replace("0.03", "8")
        .replace("epochs = 4", "epochs = 99");
    project.write("model.ini", ini);
    let causes = ["diverged", "last good checkpoint", "learning rate"];
    project.fails(&["train", "--set", "Model.save_every_steps=1"], &causes);
    // Loading refuses weights that are not finite.
    project.ok(&[
        "train",
        "--weights",
        LAST,
        "--out",
        "again",
        "--max-steps",
        "0",
    ]);
}

#[test]
fn continue_train_goes_on_from_a_bin_file() {
    let project = classifier();
    project.ok(&[
        "train",
        "--set",
        "Model.save_path=whole.bin",
        "--set",
        "Model.save_best_path=copies/best.bin",
    ]);
    let best = project.json(&["eval", "--weights", "copies/best.bin"]);
    assert_eq!(best, project.json(&["eval"]));

    project.ok(&[
        "train",
        "--set",
        "Model.save_path=half.bin",
        "--set",
        "Model.epochs=2",
    ]);
    let second_half = [
        "train",
        "--weights",
        "half.bin",
        "--set",
        "Model.save_path=joined.bin",
    ];
    let lines = project.json(&[&second_half[..], &["--set", "Model.continue_train=true"]].concat());
    assert_eq!(
        (number(&lines[0], "epoch"), number(&lines[0], "steps")),
        (3.0, 18.0)
    );
    assert!(project.read("joined.bin") == project.read("whole.bin"));
    assert_eq!(project.json(&second_half)[0]["steps"], 6);
}

#[test]
fn the_profile_shares_out_the_whole_step() {
    let lines = classifier().json(&["train", "--profile"]);
    let profile = lines
        .iter()
        .find(|line| line["event"] == "profile")
        .unwrap();
    for key in ["layers", "kinds"] {
        let rows = profile[key].as_array().unwrap();
        let share: f64 = rows.iter().map(|row| number(row, "share")).sum();
        assert!((share - 1.0).abs() < 1e-6, "{profile}");
    }
    let layers = profile["layers"].as_array().unwrap();
    let hidden = layers.iter().find(|row| row["name"] == "hidden").unwrap();
    assert!(number(hidden, "gflops_per_second") > 0.0);
}

#[test]
fn the_limit_that_a_refusal_names_is_enough_with_frozen_layers() {
    let project = Project::with_model(
        "[Model]\nloss = mse\nbatch_size = 2\n[Optimizer]\ntype = sgd
         [train_set]\ntype = random\nnum_samples = 2
         [trunk]\ntype = conv2d\ninput_shape = 1:256:256\nfilters = 16\nkernel_size = 3\ntrainable = false
         [pool]\ntype = pooling2d\npooling = global_max\nflatten = true
         [head]\ntype = fully_connected\nunit = 2",
    );
    let refusal = project.fails(&["train", "--memory-limit", "1MB"], &["smallest"]);
    let is_size = |word: &&str| word.ends_with("MB") && *word != "MB" && *word != "1MB";
    let smallest = refusal.split_whitespace().find(is_size).unwrap();
    let trained = project.ok(&["train", "--memory-limit", smallest]);
    assert!(trained.stderr.contains("keep their random values"));
}

#[test]
fn an_index_out_of_range_names_its_sample() {
    let project = Project::with_model(
        "[Model]\nloss = mse\nbatch_size = 2\n[Optimizer]\ntype = sgd
         [train_set]\ntype = csv\npath = ids.csv\nlabel = y
         [words]\ntype = embedding\ninput_shape = 1\nin_dim = 5\nout_dim = 1",
    );
    project.write("ids.csv", "id,y\n1,0.5\n2,0.5\n77,0.5\n3,0.5\n");
    project.fails(&["train"], &["ids.csv:4", "`words`", "77", "0 to 4"]);
}
