//! Later files against the training file, the shipped sequence model, and the `log_mel` layer.

use std::f32::consts::TAU;

use crate::{Project, assert_close, repository};

/// A model with no weights, trained on `csv`, whose outputs are the two inputs as they were read.
fn echo(csv: &str, keys: &str) -> Project {
    let project = Project::with_model(&format!(
        "[Model]\nloss = mse\nepochs = 1\nbatch_size = 2\n[Optimizer]\ntype = sgd\nlearning_rate = 0.1\n\
         [train_set]\ntype = csv\npath = t.csv\n{keys}\n[x]\ntype = input\ninput_shape = 2\n\
         [out]\ntype = identity\n"
    ));
    project.write("t.csv", csv);
    project.ok(&["train"]);
    project
}

const PREDICT: &[&str] = &[
    "predict",
    "model.ini",
    "new.csv",
    "--weights",
    "runs/model/last.safetensors",
    "-o",
    "read.dat",
];

#[track_caller]
fn read_as(project: &Project, csv: &str) -> Vec<f32> {
    project.write("new.csv", csv);
    project.ok(PREDICT);
    project.read_floats("read.dat")
}

#[test]
fn the_training_file_settles_an_open_decimal_mark() {
    let project = echo("a;b;p;q\n27.491;3,5;1;2\n1.200;2;3;4\n", "label = p, q");
    assert_eq!(read_as(&project, "a;b\n50.000;3\n"), [50_000., 3.]);
    assert_eq!(read_as(&project, "a,b\n50.000,3.5\n"), [50., 3.5]);
    project.write("new.csv", "a,b\n50.000,3\n");
    project.fails(PREDICT, &["`50.000`", "another delimiter"]);
}

#[test]
fn columns_without_a_header_keep_their_places() {
    let project = echo("1,5,6,7,8\n2,6,7,8,9\n", "label = 1, 4\nignore = 5");
    assert_eq!(read_as(&project, "9,10,20,9,30\n"), [10., 20.]);
    assert_eq!(read_as(&project, "10,20,30\n"), [10., 20.]);
    project.write("new.csv", "10,20,30,40\n");
    project.fails(PREDICT, &["4 columns", "the 5 of the training file, or 3"]);
}

#[test]
fn rows_do_not_vanish_unnoticed() {
    let csv = "kind,p,q\nTotal,1,2\nPart,3,4\nkind,p,q\nTotal,5,6\n";
    let project = echo(csv, "label = p, q");
    assert_eq!(read_as(&project, "kind\nTotal\nPart\n"), [0., 1., 1., 0.]);
    let said = project.ok(&["train"]).stderr;
    assert!(said.contains("repeats of the header: 1;"), "{said}");
}

#[test]
fn a_label_of_two_words_says_which_is_1() {
    let project = echo("a,b,v,w\n1,2,well,no\n3,4,ill,yes\n", "label = v, w");
    project.write("new.csv", "a,b\n7,8\n");
    let line = &project.json(&PREDICT[..5])[0];
    assert_eq!(
        line["columns"],
        serde_json::json!({"v=well": 7.0, "w=yes": 8.0})
    );
}

#[test]
fn an_image_too_large_for_the_memory_limit_is_named() {
    let project = Project::with_model(
        "[Model]\n[x]\ntype = input\ninput_shape = 1:2:2\n[out]\ntype = identity\n",
    );
    image::GrayImage::new(2000, 1500)
        .save(project.path("large.png"))
        .unwrap();
    let predict = |limit| ["predict", "model.ini", "large.png", "--memory-limit", limit];
    project.fails(&predict("16MB"), &["large.png needs at least 28MB"]);
    project.ok(&predict("28MB"));
}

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
