//! The shipped sequence model, and the `log_mel` layer.

use std::f32::consts::TAU;

use crate::{Project, assert_close, repository};

#[test]
fn the_vowels_config_tells_the_speakers_apart() {
    let (project, config) = (Project::new(), repository("configs/japanese_vowels.ini"));
    project.ok(&["train", &config]);
    let measured = &project.json(&["eval", &config])[0];
    assert_eq!(measured["samples"], 370);
    assert!(measured["accuracy"].as_f64().unwrap() >= 0.93, "{measured}");
}

const SPECTROGRAM: &str = "[Model]
[sound]
type = input
input_shape = 1:1:230
[mel]
type = log_mel
sample_rate = 4000
window = 100
hop = 60
bands = 2
min_frequency = 0
max_frequency = 1200
epsilon = 0.5
";

#[test]
fn a_tone_s_power_is_shared_between_the_bands_around_it() {
    let project = Project::with_model(SPECTROGRAM);
    project.write_floats(
        "tone.dat",
        &Vec::from_iter((0..230).map(|time| (TAU * 0.12 * time as f32).sin())),
    );
    project.ok(&["predict", "model.ini", "tone.dat", "-o", "bands.dat"]);
    // Under a Hann window of 100, a tone of 480 Hz has the amplitudes 12.5, 25 and 12.5 at 440, 480 and 520 Hz.
    let [low, high] = [1.0, 2.0].map(|third| 700.0 * ((1900_f32 / 700.0).powf(third / 3.0) - 1.0));
    let rise = (480.0 - low) / (high - low);
    let frame = [1.0 - rise, rise].map(|share| (share * 937.5 + 0.5_f32).ln());
    assert_close(&project.read_floats("bands.dat"), &frame.repeat(3), 1e-4);

    project.fails(&["inspect", "--set", "mel.bands=60"], &["fewer `bands`"]);
    project.fails(
        &["inspect", "--set", "mel.window=231"],
        &["longer than the input"],
    );
}
