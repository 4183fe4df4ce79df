//! A run that is stopped in any way goes on to the same bits as an unbroken one.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Stdio};
use std::time::Duration;

use serde_json::Value;

use crate::samples::{CLASSIFIER, class_of, classifier, labelled};
use crate::{Finished, Project, assert_close, json_lines, random_floats};

const ENDLESS: &[&str] = &[
    "train",
    "--resume",
    "--json",
    "--set",
    "Model.epochs=1000000",
];
const SAMPLES: usize = 48;

/// Starts training that never ends by itself, and returns once it has saved an epoch.
fn start_endless_run(project: &Project) -> Child {
    let mut command = project.command(ENDLESS);
    let mut child = command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut line = String::new();
    BufReader::new(child.stdout.as_mut().unwrap())
        .read_line(&mut line)
        .unwrap();
    if line.is_empty() {
        child
            .stderr
            .take()
            .unwrap()
            .read_to_string(&mut line)
            .unwrap();
        panic!("the run did not start: {line}");
    }
    child
}

/// Takes the run two epochs further, and compares it with one that was never stopped.
#[track_caller]
fn assert_ends_as_unbroken(project: &Project) {
    let begun = project
        .read_text("runs/model/metrics.jsonl")
        .lines()
        .count();
    let epochs = format!("Model.epochs={}", begun + 2);
    project.ok(&["train", "--resume", "--set", &epochs]);
    project.ok(&[
        "train",
        "--out",
        "unbroken",
        "--set",
        &epochs,
        "--set",
        "Model.save_every_steps=9999",
    ]);
    for file in ["last.safetensors", "best.safetensors"] {
        let [resumed, unbroken] =
            ["runs/model", "unbroken"].map(|run| project.read(&format!("{run}/{file}")));
        assert!(resumed == unbroken, "{file} differs");
    }
    let [resumed, unbroken] = ["runs/model", "unbroken"].map(|run| {
        let mut lines = json_lines(&project.read_text(&format!("{run}/metrics.jsonl")));
        lines
            .iter_mut()
            .for_each(|line| line["train_seconds"] = 0.into());
        lines
    });
    assert_eq!(resumed, unbroken);
    let files = |run| project.path(run).read_dir().unwrap().count();
    assert_eq!(
        files("runs/model"),
        files("unbroken"),
        "a kill left a file behind"
    );
}

/// With a save after every tiny step, most kills land inside one.
fn survives_kills(project: &Project, shape: &str, data_keys: &str) {
    let layers = CLASSIFIER.split_once("[hidden]").unwrap().1;
    let ini = format!(
        "[Model]\nloss = cross\nbatch_size = 8\nsave_every_steps = 1\n[Optimizer]\ntype = adam
         [train_set]\nvalidation_split = 0.25\ndrop_last = false\n{data_keys}
         [x]\ntype = input\ninput_shape = {shape}\nflatten = true\n[hidden]{layers}"
    );
    project.write("model.ini", ini);
    let mut random = fastrand::Rng::with_seed(data_keys.len() as u64);
    for _ in 0..4 {
        let mut child = start_endless_run(project);
        std::thread::sleep(Duration::from_micros(random.u64(..20_000)));
        child.kill().unwrap();
        child.wait().unwrap();
    }
    assert_ends_as_unbroken(project);
}

/// Four bytes each, and a class.
fn byte_samples() -> impl Iterator<Item = ([u8; 4], usize)> {
    (0..SAMPLES).map(|index| {
        let values = random_floats(index as u64, 4);
        (
            [0, 1, 2, 3].map(|i| (127.0 * (values[i] + 1.0)) as u8),
            class_of(&values),
        )
    })
}

fn bytes_and_classes() -> (Vec<u8>, Vec<u8>) {
    let classes = byte_samples().map(|(_, class)| class as u8);
    (
        byte_samples().flat_map(|(bytes, _)| bytes).collect(),
        classes.collect(),
    )
}

#[test]
fn kills_with_a_dat_file() {
    let project = Project::new();
    project.write_floats("train.dat", &labelled(1, SAMPLES));
    survives_kills(
        &project,
        "4",
        "type = file\npath = train.dat\nbuffer_size = 3",
    );
}

#[test]
fn kills_with_random_data() {
    survives_kills(&Project::new(), "4", "type = random\nnum_samples = 48");
}

#[test]
fn kills_with_a_table() {
    let project = Project::new();
    let row = |([a, b, c, d], class): ([u8; 4], usize)| format!("{a},{b},{c},{d},kind{class}\n");
    project.write(
        "data.csv",
        format!(
            "a,b,c,d,kind\n{}",
            String::from_iter(byte_samples().map(row))
        ),
    );
    survives_kills(
        &project,
        "4",
        "type = csv\npath = data.csv\nlabel = kind\nstandardize = true",
    );
}

#[test]
fn kills_with_idx_files() {
    let (project, (bytes, classes)) = (Project::new(), bytes_and_classes());
    let count = (SAMPLES as u32).to_be_bytes();
    project.write(
        "x.idx",
        [&[0, 0, 8, 2][..], &count, &[0, 0, 0, 4], &bytes].concat(),
    );
    project.write("y.idx", [&[0, 0, 8, 1][..], &count, &classes].concat());
    survives_kills(
        &project,
        "4",
        "type = idx\npath = x.idx\nlabel_path = y.idx\nscale = 0.01",
    );
}

#[test]
fn kills_with_npy_files() {
    let (project, (bytes, classes)) = (Project::new(), bytes_and_classes());
    for (name, shape, values) in [("x.npy", "4", bytes), ("y.npy", "", classes)] {
        let header =
            format!("{{'descr': '|u1', 'fortran_order': False, 'shape': ({SAMPLES}, {shape})}}");
        let header = format!("{header:117}\n");
        project.write(
            name,
            [b"\x93NUMPY\x01\x00\x76\x00", header.as_bytes(), &values].concat(),
        );
    }
    survives_kills(
        &project,
        "4",
        "type = npy\npath = x.npy\nlabel_path = y.npy\nscale = 0.01",
    );
}

#[test]
fn kills_with_augmented_images() {
    let project = Project::new();
    for (index, (bytes, class)) in byte_samples().enumerate() {
        let name = format!("images/{class}/{index}.png");
        project.write(&name, []);
        image::save_buffer(project.path(name), &bytes, 2, 2, image::ColorType::L8).unwrap();
    }
    survives_kills(
        &project,
        "1:2:2",
        "type = dir\npath = images\nscale = 0.01\nflip = both\nshift = 1",
    );
}

#[test]
fn kills_with_clips() {
    let project = Project::new();
    for (index, (bytes, class)) in byte_samples().enumerate() {
        let name = format!("clips/{class}/{index}.wav");
        let samples = bytes.iter().map(|&byte| f32::from(byte) / 320.0);
        project.write(&name, crate::media::wav(8000, samples));
    }
    survives_kills(&project, "4", "type = dir\npath = clips");
}

#[cfg(unix)]
#[test]
fn a_signal_saves_and_sets_the_exit_status() {
    // If the tests run under `nohup`, a child would inherit that. A handler is not inherited.
    let unread = std::sync::Arc::new(false.into());
    signal_hook::flag::register::<std::sync::Arc<_>>(signal_hook::consts::SIGHUP, unread).unwrap();
    for (signal, status) in [("INT", 130), ("TERM", 143), ("HUP", 129)] {
        let project = classifier();
        let child = start_endless_run(&project);
        project.shell(&format!("kill -{signal} {}", child.id()));
        let stopped = Finished::from(child.wait_with_output().unwrap());
        assert_eq!(stopped.code, Some(status));
        assert!(stopped.stderr.contains("Saved in"), "{}", stopped.stderr);
        assert_ends_as_unbroken(&project);
    }
}

#[cfg(unix)]
#[test]
fn a_run_under_nohup_outlives_a_hangup() {
    let stopped = classifier().shell(
        "nohup \"$0\" train -q --set Model.epochs=1000000 & run=$!
         until [ -e runs/model/last.safetensors ] || ! kill -0 $run; do sleep 0.01; done
         kill -HUP $run; sleep 0.3; kill -TERM $run; wait $run",
    );
    assert_eq!(stopped.code, Some(143), "{}", stopped.stderr);
}

#[test]
fn data_that_is_rewritten_ends_the_run_and_spoils_no_checkpoint() {
    for file in ["train.dat", "valid.dat"] {
        let project = classifier();
        let (child, original) = (start_endless_run(&project), project.read(file));
        let mut data = File::options()
            .write(true)
            .open(project.path(file))
            .unwrap();
        data.write_all(bytemuck::cast_slice(&labelled(9, 30)))
            .unwrap();
        let stopped = Finished::from(child.wait_with_output().unwrap());
        assert_eq!(stopped.code, Some(1));
        assert!(
            stopped.stderr.contains(&format!("{file} was rewritten")),
            "{}",
            stopped.stderr
        );
        project.write(file, original);
        assert_ends_as_unbroken(&project);
    }
}

#[test]
fn fresh_batch_statistics_resume() {
    let project = classifier();
    let norm = "[norm]\ntype = batch_normalization\n[drop]";
    project.write("model.ini", CLASSIFIER.replace("[drop]", norm));
    project.ok(&["train", "--max-steps", "8"]);
    assert_ends_as_unbroken(&project);
}

#[cfg(unix)]
#[test]
fn a_full_disk_keeps_the_previous_checkpoint() {
    let project = classifier();
    project.ok(&["train", "--set", "Model.epochs=1"]);
    let saved = project.read("runs/model/last.safetensors");
    // A limit on the size of files makes a write fail part-way, as a full disk does.
    let failed = project.shell("trap '' XFSZ; ulimit -f 4; exec \"$0\" train --resume");
    assert_eq!(failed.code, Some(1));
    assert!(
        failed
            .stderr
            .contains("cannot write runs/model/best.safetensors"),
        "{}",
        failed.stderr
    );
    assert!(project.read("runs/model/last.safetensors") == saved);
    assert_ends_as_unbroken(&project);
}

#[test]
fn the_step_limit_stops_inside_an_epoch() {
    let project = classifier();
    for limit in [2, 6, 8, 8] {
        let done = project
            .json(&["train", "--resume", "--max-steps", &limit.to_string()])
            .pop()
            .unwrap();
        assert_eq!(
            (&done["steps"], &done["ending"]),
            (&limit.into(), &"max_steps".into())
        );
    }
    assert_ends_as_unbroken(&project);
}

#[test]
fn the_loss_scale_survives() {
    let project = classifier();
    // So large that the first steps must lower it.
    let keys = "epochs = 4\nmodel_tensor_type = FP16-FP16\nloss_scale = 1e9";
    project.write("model.ini", CLASSIFIER.replace("epochs = 4", keys));
    project.ok(&["train", "--max-steps", "9"]);
    assert_ends_as_unbroken(&project);
}

#[test]
fn a_cached_frozen_front_changes_no_result() {
    let project = classifier();
    let front = "[wide]\ntype = fully_connected\nunit = 512\nactivation = relu\ntrainable = false
                 [narrow]\ntype = fully_connected\nunit = 8\ntrainable = false\n[hidden]";
    project.write("model.ini", CLASSIFIER.replace("[hidden]", front));
    let train = |setting| {
        let lines = project.json(&["train", "--profile", "--out", "other", "--set", setting]);
        let layers = lines[4]["layers"].as_array().unwrap();
        let runs_the_front = layers.iter().any(|row| row["name"] == "wide");
        (runs_the_front, lines[3]["valid_loss"].as_f64().unwrap())
    };
    let (cached, plain) = (
        train("Model.cache_frozen_layers=true"),
        train("Model.cache_frozen_layers=false"),
    );
    assert!(
        !cached.0 && plain.0 && (cached.1 - plain.1).abs() < 1e-4,
        "{cached:?} {plain:?}"
    );
    project.ok(&["train", "--max-steps", "9"]);
    assert_ends_as_unbroken(&project);
}

#[test]
fn a_run_directory_has_one_writer() {
    let project = classifier();
    let mut child = start_endless_run(&project);
    let second = project.run(&["train"]);
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(second.code, Some(1));
    assert!(
        second.stderr.contains("another run is using"),
        "{}",
        second.stderr
    );
}

#[test]
fn resuming_says_what_changed() {
    let project = classifier();
    project.ok(&["train", "--seed", "3"]);
    let changed = ["train", "--resume", "--set", "hidden.unit=9", "--seed", "4"];
    project.fails(
        &changed,
        &["[hidden] unit was 12, and is now 9", "seed was 3"],
    );
    project.write_floats("train.dat", &labelled(9, 100));
    project.fails(&["train", "--resume"], &["the training data was"]);

    project.write_floats("moved.dat", &labelled(1, 100));
    let lines = project.json(&["train", "--resume", "--set", "train_set.path=moved.dat"]);
    assert_eq!((lines.len(), &lines[0]["epoch"]), (1, &4.into()));
}

/// The file is `classifier()` after `--max-steps 9`.
#[test]
fn a_checkpoint_of_version_1_still_resumes() {
    let project = classifier();
    project.write(
        "runs/model/last.safetensors",
        include_bytes!("run_version_1.safetensors"),
    );
    let resumed = project.json(&["train", "--resume"]);
    let unbroken = project.json(&["train", "--out", "unbroken"]);
    assert_eq!(resumed[0]["epoch"], 2);
    // Another processor may have rounded the first steps differently.
    let losses = |lines: &[Value]| {
        [0, 1, 2].map(|epoch| lines[epoch]["train_loss"].as_f64().unwrap() as f32)
    };
    assert_close(&losses(&resumed), &losses(&unbroken[1..]), 1e-4);
}

#[test]
fn a_damaged_checkpoint_is_refused_and_left_in_place() {
    let (project, last) = (classifier(), "runs/model/last.safetensors");
    project.ok(&["train"]);
    let mut bytes = project.read(last);
    *bytes.last_mut().unwrap() ^= 1;
    project.write(last, &bytes);
    project.fails(&["train", "--resume"], &["last.safetensors", "damaged"]);
    assert!(project.read(last) == bytes);
}
