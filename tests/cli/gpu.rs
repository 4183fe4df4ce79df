//! `--engine gpu`. Without a GPU the tests that need one pass unrun, unless `TRAINER_TEST_GPU` is set.

use std::sync::LazyLock;

use serde_json::Value;
use trainer::{Engine, Input, Options, Samples, Trainer, Values};

use crate::mixed_model::{assert_same_run, project};
use crate::tiny_models::{chatting, losses};
use crate::{Finished, Project, assert_close, words};

pub fn has_gpu() -> bool {
    static FOUND: LazyLock<bool> = LazyLock::new(|| {
        project()
            .run(&words("train --engine gpu --max-steps 0"))
            .code
            == Some(0)
    });
    assert!(
        *FOUND || std::env::var_os("TRAINER_TEST_GPU").is_none(),
        "there is no GPU"
    );
    *FOUND
}

#[test]
fn it_trains_as_the_cpu_does_repeats_its_bits_and_resumes_on_the_other_engine() {
    if !has_gpu() {
        return;
    }
    let project = project();
    project.ok(&words("train --out cpu"));
    project.ok(&words("train --out gpu --engine gpu"));
    assert_same_run(&project, "gpu", "cpu");

    project.ok(&words(
        "train --out again --device 0 --max-steps 7 --set Model.save_every_steps=3",
    ));
    project.ok(&words("train --out again --resume --set Model.engine=gpu"));
    assert!(project.read("again/last.safetensors") == project.read("gpu/last.safetensors"));

    project.ok(&words("train --out mixed --max-steps 7"));
    let moved = project.ok(&words(
        "train --out mixed --resume --max-steps 13 --set noise.engine=gpu",
    ));
    assert!(
        moved
            .stderr
            .contains("[noise] has `engine = gpu`, so the whole model runs on the GPU")
    );
    project.ok(&words("train --out mixed --resume"));
    assert_same_run(&project, "mixed", "cpu");

    project.write_floats("new.dat", &crate::random_floats(7, 3 * 72));
    let [on_cpu, on_gpu] = ["cpu", "gpu"].map(|engine| {
        project.ok(&words(&format!(
            "predict model.ini new.dat --out cpu -o new.out.dat --engine {engine}"
        )));
        let scores = project.json(&words(&format!("eval --out cpu --engine {engine}")));
        [
            project.read_floats("new.out.dat"),
            vec![scores[0]["loss"].as_f64().unwrap() as f32],
        ]
        .concat()
    });
    assert_close(&on_gpu, &on_cpu, 1e-5);
}

const EMBEDDING: &str = "[Model]\nloss = mse\nbatch_size = 2\nsave_every_steps = 4
    [Optimizer]\ntype = sgd\nlearning_rate = 0.1
    [train_set]\ntype = file\npath = train.dat\nshuffle = false
    [table]\ntype = embedding\ninput_shape = 1\nin_dim = 4\nout_dim = 1";

/// Each bad step has a good one started behind it.
#[test]
fn a_bad_step_gives_the_error_of_the_cpu_and_leaves_the_last_checkpoint() {
    if !has_gpu() {
        return;
    }
    for (sample, cause) in [
        ([9.0, 1.0], "got the index 9"),
        ([1.0, 1e30], "the loss is inf at step 6"),
    ] {
        let (project, mut samples) = (Project::with_model(EMBEDDING), [[2.0, 1.0]; 16]);
        samples[11] = sample;
        project.write_floats("train.dat", samples.as_flattened());
        let [on_cpu, on_gpu] = ["cpu", "gpu"].map(|engine| {
            let _ = std::fs::remove_dir_all(project.path("runs"));
            let message = project.fails(&["train", "--quiet", "--engine", engine], &[cause]);
            project.ok(&words("export --bin"));
            (message, project.read_floats("model.bin"))
        });
        assert_eq!(on_gpu.0, on_cpu.0);
        assert_close(&on_gpu.1, &on_cpu.1, 1e-6);
    }
}

#[test]
fn a_step_that_overflows_fp16_is_taken_again() {
    if !has_gpu() {
        return;
    }
    let project = Project::with_model(EMBEDDING);
    let samples = Vec::from_iter((0..16).flat_map(|row| [(row % 4) as f32, (row * row) as f32]));
    project.write_floats("train.dat", &samples);
    for engine in ["cpu", "gpu"] {
        project.ok(&words(&format!(
            "train --out {engine} --engine {engine} --set Model.model_tensor_type=FP32-FP16"
        )));
    }
    let [on_cpu, on_gpu] = ["cpu", "gpu"].map(|run| {
        project.ok(&words(&format!("export --bin --out {run}")));
        project.read_floats("model.bin")
    });
    assert_close(&on_gpu, &on_cpu, 1e-4);
    let header = String::from_utf8_lossy(&project.read("gpu/last.safetensors")).replace('\\', "");
    assert!(header.contains("\"scale\":") && !header.contains("\"scale\":65536"));
}

#[test]
fn a_step_is_one_submission_and_a_recurrence_takes_few_dispatches_and_shaders() {
    let lstm = "[Model]\nloss = mse\nbatch_size = 2\n[Optimizer]\ntype = adam
        [train_set]\ntype = random\nnum_samples = 4\n[steps]\ntype = lstm\ninput_shape = 1:100:3\nunit = 8";
    let project = Project::with_model(lstm);
    let listing = project
        .ok(&words("inspect --engine gpu --after shaders"))
        .stdout;
    assert!((400..=600).contains(&listing.matches(" by shader ").count()));
    assert!(listing.matches("fn main").count() < 30);
    if has_gpu() {
        let events = project.json(&words("train --engine gpu --profile"));
        let profile: &Value = events.iter().find(|it| it["event"] == "profile").unwrap();
        assert_eq!(
            (&profile["submissions"], &profile["bytes_read_back"]),
            (&1.into(), &32.into())
        );
        assert!(profile["dispatches"].as_u64().unwrap() <= 600);
    }
}

#[test]
fn an_app_can_read_and_replace_weights_between_steps() {
    if !has_gpu() {
        return;
    }
    let weights = [Engine::Cpu, Engine::Gpu].map(|engine| {
        let mut options = Options::default();
        options.engine = Some(engine);
        let mut model = Trainer::open(
            Input::in_memory("table.ini", EMBEDDING.as_bytes()),
            &options,
        )
        .unwrap();
        let (ids, labels) = ([Values::Integers(&[0, 2])], [Values::Floats(&[1.0, -1.0])]);
        let (samples, mut seen) = (Samples::new(2, &ids, &labels), [[0.0; 4]; 3]);
        model.step(&samples).unwrap();
        model.get_weight("table/Embedding", &mut seen[0]).unwrap();
        model.set_weight("table/Embedding", &[5.0; 4]).unwrap();
        model.step(&samples).unwrap();
        model.predict(&samples, &mut seen[1][..2]).unwrap();
        model.get_weight("table/Embedding", &mut seen[2]).unwrap();
        seen
    });
    assert_close(weights[1].as_flattened(), weights[0].as_flattened(), 1e-6);
}

#[test]
#[cfg(target_os = "linux")]
fn without_a_driver_only_the_gpu_fails() {
    let project = project();
    let run = |line: &str| {
        let mut command = project.command(&words(line));
        // Older loaders know only the second name.
        command
            .env("VK_DRIVER_FILES", "none.json")
            .env("VK_ICD_FILENAMES", "none.json");
        Finished::from(command.output().unwrap())
    };
    let refused = run("train --engine gpu");
    assert!(
        refused.code == Some(1) && refused.stderr.contains("no GPU was found"),
        "{}",
        refused.stderr
    );
    assert!(!project.path("runs").exists());
    assert!(run("devices").stdout.contains("No GPU was found"));
    for line in ["train --engine cpu", "inspect", "export --tflite"] {
        assert_eq!(
            run(&format!("{line} --set class.engine=gpu")).code,
            Some(0),
            "{line}"
        );
    }
    let loaded = project
        .shell("LD_DEBUG=files \"$0\" train --max-steps 1")
        .stderr;
    assert!(!loaded.contains("vulkan") && !loaded.contains("libmpi"));
}

#[test]
fn a_choice_that_cannot_be_met_is_refused() {
    let project = project();
    project.fails(&words("train --set class.engine=qnn"), &["qnn", "cpu, gpu"]);
    project.fails(
        &words("train --engine cpu --device 0"),
        &["the engine is the CPU"],
    );
    if has_gpu() {
        assert_eq!(project.json(&["devices"])[0]["devices"][0]["device"], 0);
        project.fails(
            &words("train --device 99"),
            &["there is no device 99", "trainer devices"],
        );
    }
}

#[test]
fn a_weight_of_several_buffers_is_planned_within_the_default_limits() {
    let ini = "[Model]\nloss = mse\nbatch_size = 4\nclip_grad_by_norm = 1\n[Optimizer]\ntype = adam
        [wide]\ntype = fully_connected\ninput_shape = 11000\nunit = 11000";
    let project = Project::with_model(ini);
    project.ok(&words("inspect --engine gpu"));
    project.fails(
        &words("inspect --engine gpu --set wide.unit=30000"),
        &["`wide` is too large for this GPU"],
    );
}

#[test]
fn a_language_model_trains_and_writes_as_on_the_cpu() {
    if !has_gpu() {
        return;
    }
    let (project, options) = (
        chatting(),
        "--set Model.epochs=1 --set Model.batch_size=48 --set Model.model_tensor_type=Q4_0-FP32 --set Model.precision=f32",
    );
    assert_close(
        &losses(&project, "gpu", &format!("{options} --engine gpu")),
        &losses(&project, "cpu", options),
        1e-4,
    );
    let write = |engine| {
        project
            .ok(&words(&format!(
                "generate --out gpu --prompt sky --raw --max-tokens 9 --engine {engine}"
            )))
            .stdout
    };
    assert_eq!(write("gpu"), write("cpu"));
}
