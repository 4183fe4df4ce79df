//! The memory plan, and that meeting a limit changes results by rounding at most.

use crate::{Project, assert_close, random_floats};

const MEGABYTE: u64 = 1 << 20;

/// Eight convolutions on eight large images, with or without the batch norms that couple the samples.
fn project(normalized: bool) -> Project {
    let mut ini = "[Model]\nloss = mse\nbatch_size = 8\nsave_path = out.bin\n\
                   [Optimizer]\ntype = sgd\nlearning_rate = 0.1\n\
                   [train_set]\ntype = file\npath = train.dat\n\
                   [x]\ntype = input\ninput_shape = 2:128:128\n"
        .to_owned();
    for block in 0..8 {
        ini += &format!(
            "[conv{block}]\ntype = conv2d\nfilters = 8\nkernel_size = 2,2\npadding = same\nactivation = tanh\n"
        );
        ini += &if normalized {
            format!("[norm{block}]\ntype = batch_normalization\n")
        } else {
            format!("[drop{block}]\ntype = dropout\ndropout_rate = 0.1\n")
        };
    }
    ini += "[pool]\ntype = pooling2d\npooling = global_average\n";
    let project = Project::with_model(&ini);
    project.write_floats("train.dat", &random_floats(0, 16 * (2 * 128 * 128 + 8)));
    project
}

fn planned(project: &Project, settings: &[&str]) -> u64 {
    project.json(&[&["inspect"], settings].concat())[0]["training_memory_bytes"]
        .as_u64()
        .unwrap()
}

/// Without the epoch and step counts at the file's end.
fn trained_weights(project: &Project, settings: &[&str]) -> Vec<f32> {
    project.ok(&[&["train"], settings].concat());
    let mut weights = project.read_floats("out.bin");
    weights.truncate(weights.len() - 2);
    weights
}

#[test]
fn the_smallest_limit_that_a_refusal_names_is_met_with_the_same_result() {
    for normalized in [false, true] {
        let project = project(normalized);
        let refusal = project.fails(
            &["train", "--memory-limit", "2MB"],
            &["the smallest that can is "],
        );
        let smallest = refusal
            .split("that can is ")
            .nth(1)
            .unwrap()
            .split("MB")
            .next()
            .unwrap();
        let limit = format!("model.memory_limit={smallest}MB");
        // With no limit, memory grows with the threads, so their number is fixed.
        let (free, limited) = (
            planned(&project, &["--threads", "4"]),
            planned(&project, &["--threads", "4", "--set", &limit]),
        );
        assert!(limited <= smallest.parse::<u64>().unwrap() * MEGABYTE);
        assert!(limited + 4 * MEGABYTE < free, "{limited} against {free}");
        assert_close(
            &trained_weights(&project, &["--set", &limit]),
            &trained_weights(&project, &[]),
            1e-5,
        );
    }
}

#[test]
fn swapping_saves_memory_and_changes_no_bit() {
    let (project, swap) = (project(true), ["--set", "model.fsu=true"]);
    assert!(planned(&project, &swap) + 8 * MEGABYTE < planned(&project, &[]));
    assert!(trained_weights(&project, &swap) == trained_weights(&project, &[]));
}

#[test]
fn streaming_frozen_weights_saves_their_memory_and_changes_no_bit() {
    for types in ["FP32-FP32", "QINT8-FP32"] {
        let frozen =
            |index| format!("[base{index}]\ntype = fully_connected\nunit = 512\nlora_rank = 2\n");
        let project = Project::with_model(&format!(
            "[Model]\nloss = mse\nbatch_size = 4\nmodel_tensor_type = {types}\n[Optimizer]\ntype = adam\n\
             [train_set]\ntype = random\nnum_samples = 8\n[x]\ntype = input\ninput_shape = 1:1:512\n{}",
            String::from_iter((0..12).map(frozen))
        ));
        let swap = ["--set", "model.fsu=true"];
        assert!(planned(&project, &swap) + 2 * MEGABYTE < planned(&project, &[]));
        project.write_floats("in.dat", &random_floats(0, 512));
        let [streamed, held] = [&swap[..], &[]].map(|settings| {
            project.ok(&[&["train"], settings].concat());
            project.ok(&[
                &["predict", "model.ini", "in.dat", "-o", "out.dat"],
                settings,
            ]
            .concat());
            project.read("out.dat")
        });
        assert!(streamed == held);
    }
}

#[test]
fn a_model_with_fsu_opens_where_its_folder_is_missing() {
    let project = Project::with_model(
        "[Model]\nloss = mse\nfsu = true\n[train_set]\ntype = random\nnum_samples = 2\n[Optimizer]\ntype = sgd\n\
         [base]\ntype = fully_connected\ninput_shape = 256\nunit = 256\nlora_rank = 2\n",
    );
    project.ok(&["train"]);
    project.ok(&["export", "--tflite", "--set", "model.fsu_path=missing"]);
}

#[test]
fn a_recurrence_keeps_only_its_states_under_a_limit() {
    let project = Project::with_model(
        "[Model]\nloss = mse\nbatch_size = 64\nsave_path = out.bin\n[train_set]\ntype = random\nnum_samples = 128\n\
         [Optimizer]\ntype = sgd\nlearning_rate = 0.1\n[steps]\ntype = gru\ninput_shape = 1:200:40\nunit = 64\n\
         dropout_rate = 0.1\n[norm]\ntype = batch_normalization\n",
    );
    let limit = format!(
        "model.memory_limit={}MB",
        planned(&project, &[]) / MEGABYTE - 22
    );
    assert_close(
        &trained_weights(&project, &["--set", &limit]),
        &trained_weights(&project, &[]),
        1e-4,
    );
}

#[test]
fn frozen_layers_keep_nothing_for_the_backward_pass() {
    let project = project(true);
    let frozen = [
        "--set",
        "model.freeze=conv*,norm0,norm1,norm2,norm3,norm4,norm5,norm6",
    ];
    assert!(planned(&project, &frozen) + 10 * MEGABYTE < planned(&project, &[]));
}

#[test]
fn a_model_too_large_for_the_machine_is_refused() {
    let project = project(false);
    let settings = ["conv0.filters=400000", "conv1.filters=400000"];
    project.fails(
        &["train", "--set", settings[0], "--set", settings[1]],
        &["too large for this machine"],
    );
}
