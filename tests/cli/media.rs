//! Clips of other lengths and rates than the model's.

use crate::{Project, random_floats};

/// A mono file of 32-bit floats.
pub fn wav(sample_rate: u32, samples: impl IntoIterator<Item = f32>) -> Vec<u8> {
    let sound = Vec::from_iter(samples.into_iter().flat_map(f32::to_le_bytes));
    let [bytes, form, rest] = [
        &[36 + sound.len() as u32][..],
        &[16, 1 << 16 | 3, sample_rate, 4 * sample_rate, 32 << 16 | 4],
        &[sound.len() as u32],
    ]
    .map(bytemuck::cast_slice::<u32, u8>)
    .map(<[u8]>::to_vec);
    [
        &b"RIFF"[..],
        &bytes,
        b"WAVEfmt ",
        &form,
        b"data",
        &rest,
        &sound,
    ]
    .concat()
}

const LISTENER: &str = "[x]\ntype = input\ninput_shape = 800\n\
                        [mel]\ntype = log_mel\nsample_rate = 8000\nbands = 4\n";

#[test]
fn predict_answers_each_window_at_the_rate_of_the_layer() {
    let project = Project::with_model(&format!("[Model]\n{LISTENER}"));
    let sound = random_floats(1, 2000);
    project.write("long.wav", wav(8000, sound.clone()));
    project.write_floats("parts.dat", &[&sound[..1600], &sound[1200..]].concat());
    let printed = project.ok(&["predict", "model.ini", "long.wav"]).stdout;
    for window in ["0.0-0.1s", "0.1-0.2s", "0.15-0.25s"] {
        assert!(printed.contains(&format!("long.wav:{window}")), "{printed}");
    }
    project.ok(&["predict", "model.ini", "long.wav", "-o", "heard.dat"]);
    project.ok(&["predict", "model.ini", "parts.dat", "-o", "fed.dat"]);
    assert_eq!(project.read("heard.dat"), project.read("fed.dat"));
}

#[test]
fn training_takes_the_rate_of_the_layer_and_tells_what_it_cuts() {
    let project = Project::with_model(&format!(
        "[Model]\nloss = cross\n[Optimizer]\n[train_set]\ntype = dir\npath = d\n{LISTENER}\
         flatten = true\n[out]\ntype = fully_connected\nunit = 2\nactivation = softmax\n"
    ));
    project.write("d/a/fits.wav", wav(8000, random_floats(1, 800)));
    project.write("d/b/long.wav", wav(8000, random_floats(2, 2400)));
    let warning = project.ok(&["train"]).stderr;
    for fact in ["1 of 2 clips", "its 0.1 s", "leaves out 0.2 s", "long.wav"] {
        assert!(warning.contains(fact), "{warning}");
    }
    project.fails(
        &[
            "train",
            "--out",
            "r",
            "--set",
            "train_set.sample_rate=16000",
        ],
        &["16000 Hz", "`sample_rate` of [mel] is 8000"],
    );
}
