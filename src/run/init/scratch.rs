//! A small model that learns a table, pictures or sound from scratch.

use super::ini::Ini;
use crate::data::{Guess, Input, Task, VALIDATION_SHARE};

const BATCH_SIZE: u64 = 32;
/// Enough for a small model to settle, in seconds on a table and a minute or so on images.
const USUAL_STEPS: u64 = 1500;

pub fn model_file(guess: &Guess, data_path: &str) -> String {
    let steps_per_epoch =
        ((guess.samples as f64 * (1.0 - VALIDATION_SHARE)) as u64 / BATCH_SIZE).max(1);
    let epochs = (USUAL_STEPS / steps_per_epoch).clamp(5, 100);
    let mut ini = Ini::with_findings(&guess.notes);
    ini.comment("`trainer layers` lists the layer types and their keys.");

    ini.section("Model");
    let (loss, reason) = match guess.task {
        Task::Numbers(_) => (
            "mse",
            "mean squared error; `mae` and `huber` mind outliers less",
        ),
        _ => (
            "cross",
            "cross-entropy; with rare classes, add `class_weights = balanced`",
        ),
    };
    ini.explained("loss", loss, reason);
    ini.explained("epochs", epochs, "the best epoch's weights are kept");
    ini.key("batch_size", BATCH_SIZE);
    ini.section("Optimizer");
    ini.key("type", "adam");
    ini.section("LearningRateScheduler");
    ini.key("type", "linear");
    ini.key("max_learning_rate", 0.003);
    ini.key("min_learning_rate", 0.0001);
    ini.explained(
        "decay_steps",
        epochs * steps_per_epoch,
        "about the steps of all epochs",
    );

    ini.section("train_set");
    for (index, (key, value, reason)) in guess.keys.iter().enumerate() {
        ini.explained(key, value, reason);
        if index == 0 {
            ini.key("path", data_path);
        }
    }
    ini.explained(
        "validation_split",
        VALIDATION_SHARE,
        "held out, to measure the model on",
    );

    match guess.input {
        Input::Features(count) => table_layers(&mut ini, count),
        Input::Image(shape) => image_layers(&mut ini, shape),
        Input::Sound {
            length,
            sample_rate,
        } => sound_layers(&mut ini, length, sample_rate),
    }
    ini.layer("output", "fully_connected");
    let (Task::Classes(count) | Task::Flags(count) | Task::Numbers(count)) = guess.task;
    match guess.task {
        Task::Classes(_) => ini.explained("unit", count, "one per class"),
        _ => ini.explained("unit", count, "one per label column"),
    }
    match guess.task {
        Task::Classes(_) => ini.key("activation", "softmax"),
        Task::Flags(_) => ini.key("activation", "sigmoid"),
        Task::Numbers(_) => {}
    }
    ini.0
}

fn table_layers(ini: &mut Ini, features: usize) {
    ini.layer("features", "input");
    ini.explained(
        "input_shape",
        format!("1:1:{features}"),
        "one per column of numbers, and one per value of a text column",
    );
    for (name, units) in [("hidden1", 64), ("hidden2", 32)] {
        ini.layer(name, "fully_connected");
        ini.key("unit", units);
        ini.key("activation", "relu");
    }
}

fn image_layers(ini: &mut Ini, [channels, mut height, mut width]: [usize; 3]) {
    ini.layer("image", "input");
    ini.explained(
        "input_shape",
        format!("{channels}:{height}:{width}"),
        "channels:height:width; images are resized to it",
    );
    for (block, filters) in (1..).zip([16, 32, 64, 64]) {
        convolution_block(ini, block, "conv2d", filters, 3, 1);
        if height.min(width) < 6 {
            break;
        }
        ini.layer(&format!("pool{block}"), "pooling2d");
        ini.key("pooling", "max");
        ini.key("pool_size", 2);
        ini.key("stride", 2);
        (height, width) = (height / 2, width / 2);
    }
    flatten_and_drop(ini);
}

fn sound_layers(ini: &mut Ini, length: usize, sample_rate: usize) {
    ini.layer("sound", "input");
    ini.explained(
        "input_shape",
        format!("1:1:{length}"),
        "samples; clips are cut or padded to it",
    );
    ini.layer("spectrogram", "log_mel");
    ini.key("sample_rate", sample_rate);
    ini.explained("window", sample_rate / 200 * 5, "25 ms");
    ini.explained("hop", sample_rate / 200 * 2, "10 ms");
    ini.key("bands", if sample_rate < 16_000 { 24 } else { 40 });
    ini.key("bands_as_channels", true);
    ini.layer("levels", "batch_normalization");
    ini.key("momentum", 0.9);
    for (block, filters) in (1..).zip([32, 48, 64]) {
        convolution_block(ini, block, "conv1d", filters, 7, 2);
    }
    ini.layer("pool", "pooling2d");
    ini.explained("pooling", "global_max", "wherever in the clip the sound is");
    flatten_and_drop(ini);
}

fn convolution_block(
    ini: &mut Ini,
    block: usize,
    kind: &str,
    filters: usize,
    kernel: usize,
    stride: usize,
) {
    ini.layer(&format!("conv{block}"), kind);
    ini.key("filters", filters);
    ini.key("kernel_size", kernel);
    if stride > 1 {
        ini.key("stride", stride);
    }
    ini.key("padding", "same");
    ini.layer(&format!("norm{block}"), "batch_normalization");
    ini.key("momentum", 0.9);
    ini.key("activation", "relu");
}

fn flatten_and_drop(ini: &mut Ini) {
    ini.layer("flat", "flatten");
    ini.layer("drop", "dropout");
    ini.explained("dropout_rate", 0.3, "against learning the samples by heart");
}
