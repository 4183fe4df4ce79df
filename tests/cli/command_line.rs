//! Streams, exit codes, and which weights a command takes.

use std::fs;

use crate::samples::classifier;
use crate::{Finished, Project, random_floats};

#[test]
fn wrong_usage_exits_with_2() {
    let project = Project::new();
    let mistakes: [&[&str]; 6] = [
        &[],
        &["trian"],
        &["predict", "model.ini"],
        &["train", "--set", "epochs"],
        &["train", "--threads", "0"],
        &["train", "--memory-limit", "plenty"],
    ];
    for arguments in mistakes {
        let Finished {
            code,
            stdout,
            stderr,
        } = project.run(arguments);
        assert_eq!((code, &*stdout), (Some(2), ""), "{arguments:?}: {stderr}");
    }
    project.fails(&["train"], &["model.ini"]);
}

#[test]
fn help_and_completions_know_the_options() {
    let project = Project::new();
    assert!(project.ok(&["--help"]).stdout.contains("Examples:"));
    for shell in ["bash", "zsh", "fish"] {
        assert!(
            project
                .ok(&["completions", shell])
                .stdout
                .contains("max-steps")
        );
    }
}

#[test]
fn results_go_to_stdout_and_logs_to_stderr() {
    let project = classifier();
    let Finished { stdout, stderr, .. } = project.ok(&["train"]);
    assert!(stdout.starts_with("epoch 1/4  loss "), "{stdout}");
    assert!(
        stderr.contains("Training on 100 samples") && !stderr.contains('\x1b'),
        "{stderr}"
    );

    let quiet = project.ok(&["train", "-q"]);
    assert_eq!((&*quiet.stdout, &*quiet.stderr), ("", ""));
    let quiet = project.ok(&["eval", "-q"]);
    assert!(quiet.stdout.contains("accuracy") && quiet.stderr.is_empty());
}

#[test]
fn set_counts_on_both_sides_of_the_command() {
    let lines = classifier().json(&[
        "--set",
        "Model.epochs=1",
        "train",
        "--set",
        "Model.batch_size=50",
    ]);
    assert_eq!((lines.len(), &lines[0]["steps"]), (2, &2.into()));
}

#[test]
fn a_closed_stdout_ends_a_command_quietly_and_training_goes_on() {
    let project = classifier();
    for arguments in [
        &["train", "--json"][..],
        &["eval"],
        &["completions", "bash"],
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = project
            .command(arguments)
            .arg("-q")
            .stdout(writer)
            .output()
            .unwrap();
        let Finished { code, stderr, .. } = output.into();
        assert_eq!((code, &*stderr), (Some(0), ""), "{arguments:?}");
    }
    let epochs = project.read_text("runs/model/metrics.jsonl");
    assert_eq!(epochs.lines().count(), 4);
}

#[test]
fn the_weights_are_the_given_then_best_then_last_then_save_path() {
    let project = classifier();
    let eval = ["eval", "--set", "Model.save_path=copy.bin"];
    project.fails(&eval, &["no trained weights", "trainer train"]);
    project.ok(&["train", "--max-steps", "0"]);
    project.fails(&eval, &["before the first step"]);

    project.ok(&["train", "--set", "Model.save_path=copy.bin"]);
    let given = project.ok(&["eval", "--weights", "copy.bin"]);
    assert!(given.stderr.contains("Using copy.bin"));
    for file in [
        "runs/model/best.safetensors",
        "runs/model/last.safetensors",
        "copy.bin",
    ] {
        assert!(project.ok(&eval).stderr.contains(&format!("Using {file}")));
        fs::remove_file(project.path(file)).unwrap();
    }
}

#[test]
fn a_model_without_weights_needs_none() {
    let project =
        Project::with_model("[Model]\n[x]\ntype = input\ninput_shape = 2\nactivation = relu");
    project.write_floats("inputs.dat", &[-1.0, 2.0, 3.0, -4.0]);
    project.ok(&["predict", "model.ini", "inputs.dat", "-o", "outputs.dat"]);
    assert_eq!(project.read_floats("outputs.dat"), [0.0, 2.0, 3.0, 0.0]);
}

#[test]
fn a_prediction_that_is_not_finite_gets_a_warning() {
    let project =
        Project::with_model("[Model]\n[square]\ntype = pow\nexponent = 2\ninput_shape = 1");
    project.write_floats("inputs.dat", &[1.0, 1e30]);
    let predicted = project.ok(&["predict", "model.ini", "inputs.dat", "-o", "outputs.dat"]);
    assert!(
        predicted.stderr.contains("warning: the model gives inf"),
        "{}",
        predicted.stderr
    );
}

#[test]
fn every_command_refuses_a_memory_limit_that_it_cannot_meet() {
    let project = classifier();
    project.ok(&["train"]);
    project.write_floats("inputs.dat", &random_floats(1, 4));
    for command in [
        &["train"][..],
        &["eval"],
        &["predict", "model.ini", "inputs.dat"],
    ] {
        project.fails(
            &[command, &["--memory-limit", "1MB"]].concat(),
            &["limit", "MB"],
        );
    }
}
