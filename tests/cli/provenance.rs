//! A run knows the model, the files and the data that it was made from.

use std::fs;

use crate::samples::{CLASSIFIER, classifier, labelled};
use crate::{Project, assert_close, random_floats, words};

const BEST: &str = "runs/model/best.safetensors";

#[track_caller]
fn predict(project: &Project, arguments: &str) -> Vec<f32> {
    project.ok(&words(&format!("predict {arguments} -o out.dat")));
    project.read_floats("out.dat")
}

fn with_inputs() -> Project {
    let project = classifier();
    project.write_floats("in.dat", &random_floats(5, 12));
    project
}

#[test]
fn later_commands_repeat_the_overrides_of_training() {
    let project = with_inputs();
    project.write_floats("other.dat", &labelled(7, 21));
    let network = "--set hidden.unit=5 --set hidden.activation= --set drop.activation=tanh";
    project.ok(&words(&format!(
        "train {network} --set valid_set.path=other.dat"
    )));
    let expected = predict(&project, &format!("model.ini in.dat {network}"));
    assert_eq!(predict(&project, "model.ini in.dat"), expected);
    project.write("copy.safetensors", project.read(BEST));
    assert_eq!(
        predict(&project, "model.ini in.dat --weights copy.safetensors"),
        expected
    );
    for command in ["export --tflite", "export --bin", "export --ini"] {
        project.ok(&words(command));
    }
    assert_close(&predict(&project, "model.tflite in.dat"), &expected, 1e-5);
    assert_eq!(
        predict(&project, "model.full.ini in.dat --weights model.bin"),
        expected
    );
    assert_eq!(
        predict(&project, &format!("model.full.ini in.dat --weights {BEST}")),
        expected
    );

    project.ok(&words(&format!(
        "train --weights {BEST} --set hidden.unit=5 --max-steps 0 --out on"
    )));
    assert_eq!(predict(&project, "model.ini in.dat --out on"), expected);

    // The files are found from another folder too, until the model file names others.
    project.write("elsewhere/empty", "");
    let mut eval = project.command(&words("eval ../model.ini --out ../runs/model"));
    let printed = eval
        .current_dir(project.path("elsewhere"))
        .output()
        .unwrap()
        .stdout;
    assert!(printed.starts_with(b"21 samples"));
    project.write("model.ini", CLASSIFIER.replace("valid.dat", "train.dat"));
    assert_eq!(project.json(&["eval"])[0]["samples"], 100);
}

#[test]
fn an_edit_that_changes_the_results_is_refused_and_shown() {
    let project = with_inputs();
    project.ok(&["train"]);
    let before = predict(&project, "model.ini in.dat");
    let harmless = CLASSIFIER
        .replace("0.1", "0.5")
        .replace("0.03", "1")
        .replace("= 16", "= 3");
    project.write("model.ini", harmless);
    assert_close(&predict(&project, "model.ini in.dat"), &before, 1e-6);

    project.write("model.ini", CLASSIFIER.replace("relu", "tanh"));
    let last = "eval --weights runs/model/last.safetensors";
    for command in [
        "eval",
        last,
        "predict model.ini in.dat",
        "export --tflite",
        "export --bin",
    ] {
        project.fails(
            &words(command),
            &["[hidden] activation was relu, and is now tanh"],
        );
    }
    project.ok(&words(&format!("train --weights {BEST} --max-steps 0")));
    assert_ne!(predict(&project, "model.ini in.dat"), before);
}

#[test]
fn another_model_s_checkpoint_is_blamed_and_not_the_data() {
    let (other, project) = (with_table(), classifier());
    other.ok(&words("train --max-steps 1"));
    project.write(
        "other.safetensors",
        other.read("runs/model/last.safetensors"),
    );
    project.fails(
        &words("eval --weights other.safetensors"),
        &["weights of another model"],
    );
}

#[test]
fn models_of_one_name_do_not_take_each_other_s_weights() {
    let project = with_inputs();
    for folder in ["a", "b", "c"] {
        project.write(
            &format!("{folder}/model.ini"),
            CLASSIFIER.replace("path = ", "path = ../"),
        );
    }
    project.ok(&words("train a/model.ini --seed 1"));
    let first = predict(&project, "a/model.ini in.dat");
    project.ok(&words("train b/model.ini --seed 2"));
    assert_eq!(predict(&project, "a/model.ini in.dat"), first);
    assert_ne!(predict(&project, "b/model.ini in.dat"), first);
    project.fails(&words("eval c/model.ini"), &["a run of b/model.ini"]);
    fs::rename(project.path("b"), project.path("moved")).unwrap();
    project.ok(&words("eval moved/model.ini"));
}

fn with_two_bases() -> Project {
    let project = with_inputs();
    project.ok(&words("train --seed 1 --out first"));
    project.ok(&words("train --seed 2 --out second"));
    project
}

#[test]
fn a_replaced_backbone_is_refused() {
    let project = with_two_bases();
    let (front, _) = CLASSIFIER.split_once("[hidden]").unwrap();
    let (_, head) = CLASSIFIER.split_once("[drop]").unwrap();
    project.write(
        "head.ini",
        format!("{front}[base]\nbackbone = model.tflite\n[drop]{head}"),
    );
    project.ok(&words("export --tflite --out first"));
    project.ok(&words("train head.ini"));
    project.write("moved.tflite", project.read("model.tflite"));
    project.ok(&words("export --tflite --out second"));
    for command in ["eval head.ini", "train head.ini --resume"] {
        project.fails(&words(command), &["model.tflite is another file"]);
        project.ok(&words(&format!(
            "{command} --set base.backbone=moved.tflite"
        )));
    }
}

#[test]
fn an_adapter_takes_its_own_base_in_any_form_and_no_other() {
    let project = with_two_bases();
    let lora = "--set Model.lora=hidden --set Model.lora_rank=2 --set Model.lora_alpha=4";
    project.ok(&words(&format!(
        "train {lora} --weights first/last.safetensors"
    )));
    project.ok(&words("export --adapter-only -o adapter.safetensors"));
    let tuned = predict(&project, "model.ini in.dat");
    let over = |base| format!("model.ini in.dat --weights {base} --adapter adapter.safetensors");
    for base in ["first/last.safetensors", BEST] {
        assert_eq!(predict(&project, &over(base)), tuned);
    }
    let quantized = over("first/last.safetensors") + " --set hidden.weight_dtype=QINT8";
    assert_close(&predict(&project, &quantized), &tuned, 0.05);
    let other = format!("predict {}", over("second/last.safetensors"));
    project.fails(&words(&other), &["another base"]);
}

#[test]
fn an_adapter_holds_no_ids_and_takes_them_from_its_base_or_its_data() {
    let project = Project::with_model(
        "[Model]\nloss = mse\n[Optimizer]\ntype = sgd\nlearning_rate = 0.1
         [train_set]\ntype = csv\npath = t.csv\nlabel = y\nids = user
         [table]\ntype = embedding\ninput_shape = 1\nin_dim = 3\nout_dim = 2
         [head]\ntype = fully_connected\nunit = 1",
    );
    project.write("t.csv", "user,y\nsecret_a,1\nsecret_b,2\n");
    project.write("new.csv", "user\nsecret_b\n");
    project.ok(&words("train --out base --set Model.save_path=base.bin"));
    project.ok(&words(
        "train --weights base/last.safetensors --set table.trainable=false",
    ));
    project.ok(&words("export --adapter-only -o a.safetensors"));
    assert!(!String::from_utf8_lossy(&project.read("a.safetensors")).contains("secret"));
    let over = |base| format!("model.ini new.csv --weights {base} --adapter a.safetensors");
    let tuned = predict(&project, "model.ini new.csv");
    assert_eq!(predict(&project, &over("base.bin")), tuned);
    project.write("t.csv", "user,y\nother,1\nsecret_b,2\n");
    assert_eq!(predict(&project, &over("base/last.safetensors")), tuned);
    project.fails(
        &words(&format!("predict {}", over("base.bin"))),
        &["no list of ids"],
    );
}

/// Rows of a size from `offset` on, a site, and a kind that follows from the size.
fn table(rows: std::ops::Range<usize>, offset: usize) -> String {
    let row = |row: usize| {
        let size = row * 37 % 90;
        let (site, kind) = (
            ["north", "south", "west"][row % 3],
            ["small", "middle", "large"][size / 30],
        );
        format!("{}.{row},{site},{kind}\n", offset + size)
    };
    format!("size,site,kind\n{}", String::from_iter(rows.map(row)))
}

fn with_table() -> Project {
    let project = Project::with_model(
        "[Model]\nloss = cross\nepochs = 4\nbatch_size = 8\n[Optimizer]\ntype = adam\nlearning_rate = 0.02
         [train_set]\ntype = csv\npath = t.csv\nlabel = kind\nstandardize = true\nvalidation_split = 0.25
         [wide]\ntype = fully_connected\ninput_shape = 4\nunit = 6
         [norm]\ntype = batch_normalization\nactivation = relu
         [head]\ntype = fully_connected\nunit = 3\nactivation = softmax",
    );
    project.write("t.csv", table(0..60, 0));
    project
}

#[test]
fn training_on_keeps_the_scaling_the_columns_and_the_classes() {
    let project = with_table();
    project.ok(&words("train --out first"));
    let expected = predict(&project, "model.ini t.csv --out first");
    // Larger sizes, in other columns, from two of the sites and of two of the kinds.
    let rows = table(100..200, 500);
    let rows = rows
        .lines()
        .filter(|row| !row.contains("north") && !row.contains("large"));
    let reversed = rows.map(|row| Vec::from_iter(row.rsplit(',')).join(",") + "\n");
    project.write("new.csv", String::from_iter(reversed));
    let still =
        "--set optimizer.learning_rate=0 --set norm.trainable=false --set train_set.path=new.csv";
    for scaling in ["true", ""] {
        let start =
            format!("--weights first/best.safetensors --set train_set.standardize={scaling}");
        project.ok(&words(&format!("train {start} {still}")));
        assert_eq!(predict(&project, "model.ini t.csv"), expected);
    }

    // A new class takes the place that another has left, and a new head takes any.
    let classes = |options: &str, content: String| {
        project.write("new.csv", content);
        project.ok(&words(&format!(
            "train --weights first/best.safetensors {still} {options}"
        )));
        let classes = project.json(&["eval"])[0]["classes"]
            .as_array()
            .unwrap()
            .clone();
        Vec::from_iter(classes.iter().map(|it| it["name"].as_str().unwrap())).join(" ")
    };
    assert_eq!(
        classes("", table(0..60, 0).replace("large", "vast")),
        "vast middle small"
    );
    assert_eq!(
        classes(
            "--set head.unit=2",
            table(0..60, 0).replace("large", "small")
        ),
        "middle small"
    );
}

#[test]
fn training_on_keeps_the_scaling_and_classes_of_pictures() {
    let project = Project::with_model(
        "[Model]\nloss = cross\n[Optimizer]\ntype = sgd\nlearning_rate = 0
         [train_set]\ntype = dir\npath = all\nstandardize = true
         [x]\ntype = input\ninput_shape = 1:1:2\n[head]\ntype = fully_connected\nunit = 3\nactivation = softmax",
    );
    for (name, level) in [("all/a", 0), ("all/b", 50), ("all/c", 100), ("some/c", 200)] {
        let name = format!("{name}/picture.png");
        project.write(&name, []);
        image::save_buffer(project.path(name), &[level, 9], 2, 1, image::ColorType::L8).unwrap();
    }
    project.ok(&words("train --out first"));
    project.ok(&words(
        "train --weights first/last.safetensors --set train_set.path=some",
    ));
    assert_eq!(
        predict(&project, "model.ini all"),
        predict(&project, "model.ini all --out first")
    );
    assert_eq!(
        project.json(&words("eval --split train"))[0]["classes"][2]["samples"],
        1
    );
}

/// The file is this model after one step. In its release the head had a matrix of its own.
#[test]
fn a_head_that_format_1_did_not_tie_stays_untied() {
    let project = Project::with_model(
        "[Model]\nloss = mse\nepochs = 2\n[Optimizer]\ntype = sgd\n[train_set]\ntype = random\nnum_samples = 2
         [table]\ntype = embedding\ninput_shape = 1\nin_dim = 3\nout_dim = 2
         [head]\ntype = fully_connected\nunit = 3\ndisable_bias = true\nshared_from = table",
    );
    project.write(
        "runs/model/last.safetensors",
        include_bytes!("untied_version_1.safetensors"),
    );
    project.write_floats("in.dat", &[2.0]);
    assert_close(
        &predict(&project, "model.ini in.dat"),
        &[0.529250, 0.979424, -0.465939],
        1e-5,
    );
    for command in [
        "train --resume --max-steps 2",
        "train --resume",
        "eval --split train",
    ] {
        project.ok(&words(command));
    }
}

/// The file is `with_table()` after `--max-steps 7`, and the figures are those that its release gave.
#[test]
fn a_run_of_format_1_predicts_the_same_and_resumes_on_its_own_split() {
    let project = with_table();
    project.write(
        "runs/model/last.safetensors",
        include_bytes!("table_version_1.safetensors"),
    );
    project.write("one.csv", "size,site\n40,west\n");
    assert_close(
        &predict(&project, "model.ini one.csv"),
        &[0.233768, 0.377451, 0.388780],
        1e-5,
    );
    let loss = |line: &serde_json::Value, key: &str| line[key].as_f64().unwrap() as f32;
    assert_close(
        &[loss(&project.json(&["eval"])[0], "loss")],
        &[0.91653],
        1e-4,
    );
    project.ok(&words("train --resume --max-steps 12"));
    let done = project.json(&words("train --resume")).pop().unwrap();
    assert_close(
        &[loss(&done, "train_loss"), loss(&done, "valid_loss")],
        &[0.58144, 0.63445],
        1e-4,
    );
}
