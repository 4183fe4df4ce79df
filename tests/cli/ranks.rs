//! Training under `mpirun`. `TRAINER_TEST_MPIRUN` lists the launchers to try, with colons between; without
//! it, the tests that need one pass unrun.

use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use crate::mixed_model::{assert_same_run, project, samples};
use crate::tiny_models::{chatting, json_lines_of, losses, losses_in};
use crate::{Finished, Project, assert_close, json_lines, words};

fn launchers() -> Vec<String> {
    let listed = std::env::var("TRAINER_TEST_MPIRUN").unwrap_or_default();
    listed
        .split(':')
        .filter(|it| !it.is_empty())
        .map(str::to_owned)
        .collect()
}

/// In `line`, `@` stands for the executable.
fn launch(project: &Project, launcher: &str, line: &str) -> Child {
    let arguments = words(line).into_iter().map(|word| {
        if word == "@" {
            env!("CARGO_BIN_EXE_trainer")
        } else {
            word
        }
    });
    // What Open MPI needs on a small machine with no network.
    let settings = [
        ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
        ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
        ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
        ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
        ("OMPI_MCA_btl", "self,vader"),
    ];
    let mut command = Command::new(launcher);
    command
        .args(arguments)
        .envs(settings)
        .current_dir(project.path(""));
    command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap()
}

fn run(project: &Project, launcher: &str, line: &str) -> Finished {
    launch(project, launcher, line)
        .wait_with_output()
        .unwrap()
        .into()
}

#[track_caller]
fn ok(project: &Project, launcher: &str, line: &str) -> Finished {
    let finished = run(project, launcher, line);
    assert_eq!(
        finished.code,
        Some(0),
        "{launcher} {line}: {}",
        finished.stderr
    );
    finished
}

#[track_caller]
fn fails(project: &Project, launcher: &str, line: &str, cause: &str) {
    let Finished { code, stderr, .. } = run(project, launcher, line);
    assert!(
        code != Some(0) && stderr.matches(cause).count() == 1,
        "{launcher} {line}: {stderr}"
    );
}

#[test]
fn any_number_of_ranks_gives_the_run_of_one() {
    for launcher in &launchers() {
        let project = project();
        let alone = project.json(&words("train --out alone"));
        for count in 1..=3 {
            let printed = ok(
                &project,
                launcher,
                &format!("-n {count} @ train --out {count} --json"),
            );
            assert_same_run(&project, &count.to_string(), "alone");
            let events = json_lines(&printed.stdout);
            assert_eq!(
                (events.len(), printed.stderr.matches("Finished").count()),
                (alone.len(), 1)
            );
            assert_eq!(
                events[4]["best_valid_accuracy"],
                alone[4]["best_valid_accuracy"]
            );
        }
        ok(
            &project,
            launcher,
            "-n 3 @ train --out resumed --max-steps 7",
        );
        ok(
            &project,
            launcher,
            "-n 2 @ train --out resumed --resume --max-steps 13",
        );
        project.ok(&words("train --out resumed --resume"));
        assert_same_run(&project, "resumed", "alone");
        if crate::gpu::has_gpu() {
            ok(
                &project,
                launcher,
                "-n 1 @ train --out mixed --engine gpu : -n 1 @ train --out mixed",
            );
            assert_same_run(&project, "mixed", "alone");
            let train = "@ train --set Optimizer.learning_rate=3e38";
            fails(
                &project,
                launcher,
                &format!("-n 1 {train} --engine gpu : -n 1 {train}"),
                "training diverged",
            );
        }
    }
}

const WIDE: &str = "[Model]\nloss = mse\nbatch_size = 9\nepochs = 2\n[Optimizer]\ntype = sgd
    [train_set]\ntype = random\nnum_samples = 18\nbuffer_size = 2
    [wide]\ntype = fully_connected\ninput_shape = 1:2000:2\nunit = 600\nactivation = tanh
    [noise]\ntype = dropout\ndropout_rate = 0.5\n[narrow]\ntype = fully_connected\nunit = 1";

#[test]
fn ranks_may_split_their_shares_differently() {
    for launcher in &launchers() {
        let project = Project::with_model(WIDE);
        project.ok(&words("train --out alone"));
        let limit = "--memory-limit 52MB";
        let [limited, free] = [[limit, ""], ["", limit]].map(|[first, second]| {
            let train = "-n 1 @ train -v --out split";
            let printed = ok(
                &project,
                launcher,
                &format!("{train} {first} : {train} {second}"),
            );
            assert_same_run(&project, "split", "alone");
            let plan = printed
                .stderr
                .lines()
                .find(|line| line.contains("Strategy"));
            plan.unwrap().to_owned()
        });
        assert_ne!(limited, free);
    }
}

#[test]
fn class_means_count_the_samples_of_every_rank() {
    let ini =
        "[Model]\nbatch_size = 16\n[train_set]\ntype = file\npath = train.dat\ndrop_last = false
        [nearest]\ntype = centroid_knn\ninput_shape = 72\nnum_class = 3";
    for launcher in &launchers() {
        let project = Project::with_model(ini);
        project.write_floats("train.dat", &samples(0, 33));
        project.write("wrapper.sh", "\"$@\"; exit $?");
        project.ok(&words("train --out alone"));
        ok(&project, launcher, "-n 2 sh wrapper.sh @ train --out two");
        assert_same_run(&project, "two", "alone");
    }
}

#[test]
fn ranks_that_differ_are_refused_once_and_change_nothing() {
    for launcher in &launchers() {
        let project = project();
        project.ok(&words("train --max-steps 1"));
        let before = project.read("runs/model/last.safetensors");
        project.write_floats("other.dat", &samples(1, 66));
        for (change, cause) in [
            (
                "--set train_set.path=other.dat",
                "rank 1 differs from rank 0 in the data",
            ),
            (
                "--set normal.activation=relu",
                "rank 1 differs from rank 0 in the model",
            ),
            ("--resume", "rank 1 differs from rank 0 in the weights"),
        ] {
            fails(
                &project,
                launcher,
                &format!("-n 1 @ train : -n 1 @ train {change}"),
                cause,
            );
        }
        fails(
            &project,
            launcher,
            "-n 2 @ train --set Model.batch_size=1",
            "cannot be shared among 2 ranks",
        );
        fails(
            &project,
            launcher,
            "-n 1 @ train : -n 1 @ train absent.ini",
            "on rank 1: ",
        );
        assert!(project.read("runs/model/last.safetensors") == before);
    }
}

/// The script stands for a busy launcher, which reads a rank's stderr late.
#[test]
#[cfg(target_os = "linux")]
fn a_failed_rank_ends_the_job_only_once_its_error_is_read() {
    for launcher in &launchers() {
        let project = project();
        project.write(
            "late.sh",
            "\"$@\" 2>&1 | { head -c 1 > first; sleep 0.5; touch read; cat; }",
        );
        let train = "@ train --quiet --set Model.batch_size=1";
        let line = format!("-n 1 sh late.sh {train} : -n 1 {train}");
        assert_ne!(run(&project, launcher, &line).code, Some(0));
        assert_eq!(project.read("first"), b"e");
        assert!(project.path("read").exists(), "{launcher}");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_signal_to_one_rank_ends_the_job_with_a_whole_checkpoint() {
    for launcher in &launchers() {
        for signal in ["KILL", "TERM"] {
            let project = project();
            project.write("rank.sh", "echo $$ > pid; exec \"$@\"");
            let train = "@ train --quiet --set Model.epochs=1000000";
            let job = launch(
                &project,
                launcher,
                &format!("-n 1 {train} : -n 1 sh rank.sh {train}"),
            );
            let deadline = Instant::now() + Duration::from_secs(60);
            while !project.path("runs/model/last.safetensors").exists() && Instant::now() < deadline
            {
                std::thread::sleep(Duration::from_millis(20));
            }
            assert_eq!(
                project.shell(&format!("kill -{signal} $(cat pid)")).code,
                Some(0)
            );
            let ended = Finished::from(job.wait_with_output().unwrap());
            assert!(
                ended.code != Some(0) && (signal == "KILL" || ended.code == Some(143)),
                "{:?}",
                ended.code
            );
            project.ok(&words("train --resume --set Model.epochs=1"));
        }
    }
}

#[test]
fn a_launcher_without_its_library_is_refused() {
    let project = project();
    let run = |library: &str| {
        let mut command = project.command(&["train"]);
        Finished::from(
            command
                .env("PMI_SIZE", "2")
                .env("TRAINER_MPI", library)
                .output()
                .unwrap(),
        )
    };
    let refused = run("./absent.so");
    assert!(refused.code == Some(1) && refused.stderr.contains("no MPI library loads"));
    assert!(!project.path("runs").exists());
    assert_eq!(run("none").code, Some(0));
}

/// A library that cannot talk to its launcher starts a job of one process, as it does with no launcher.
#[test]
#[cfg(target_os = "linux")]
fn a_library_that_sees_fewer_ranks_than_were_launched_is_refused() {
    for launcher in &launchers() {
        let (project, library) = (
            project(),
            std::path::Path::new(launcher).with_file_name("../lib/libmpi.so"),
        );
        let mut command = project.command(&["train"]);
        command
            .env("OMPI_COMM_WORLD_SIZE", "2")
            .env("TRAINER_MPI", library);
        let refused = Finished::from(command.output().unwrap());
        assert!(
            refused.code == Some(1) && refused.stderr.contains("each process would train alone"),
            "{}",
            refused.stderr
        );
        assert!(!project.path("runs").exists());
    }
}

#[test]
fn the_tokens_of_all_ranks_count_alike() {
    for launcher in launchers() {
        let project = chatting();
        project.write(
            "chats.jsonl",
            json_lines_of(
                |question, _| serde_json::json!({"prompt": "what", "completion": question}),
            ),
        );
        let together = ok(
            &project,
            &launcher,
            "-n 2 @ train --json --set Model.epochs=2 --set Model.precision=f32",
        );
        assert_close(
            &losses_in(&json_lines(&together.stdout)),
            &losses(
                &project,
                "alone",
                "--set Model.epochs=2 --set Model.precision=f32",
            ),
            1e-4,
        );
    }
}
