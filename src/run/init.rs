//! `init`: a commented model file that fits the user's data.

use std::fmt::Display;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tracing::subscriber::{NoSubscriber, with_default};

use super::destination::check_destination;
use super::job::{Job, ModelFile};
use super::wording::Worded;
use crate::config::{Entry, Properties, Property, Section};
use crate::data::{Guess, Input, READING_KEYS, Sets, Task, VALIDATION_SHARE, parse_section};
use crate::diagnostic::{Diagnostics, Span, write_atomically};

const BATCH_SIZE: u64 = 32;
/// Enough for a small model to settle, in seconds on a table and a minute or so on images.
const USUAL_STEPS: u64 = 1500;

/// What a new model file is made from.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct InitOptions {
    /// A CSV file, or a folder with a folder per class.
    pub data: PathBuf,
    /// The columns to predict. By default, one named like a label, else the last.
    pub label: Vec<String>,
    /// Take a label of a few whole numbers as a quantity, not as classes.
    pub regression: bool,
    /// Of a table's text; by default UTF-8.
    pub encoding: Option<String>,
    /// Further values that stand for a missing cell.
    pub missing_values: Option<String>,
    /// Replace the model file if there is one.
    pub force: bool,
}

/// Writes the job's model file.
pub fn init(job: &Job, args: &InitOptions) -> Result<Worded> {
    let output = job.model.display();
    check_destination(&job.model, "-o", std::slice::from_ref(&args.data))?;
    ensure!(
        args.force || !job.model.exists(),
        "{output} exists; --force replaces it, and -o names another file"
    );
    let (written, given) = given_keys(args, job)?;
    let guess = Guess::of(&args.data, &args.label, args.regression, &given);
    let mut guess = guess.map_err(with_way_to_set)?;
    for key in READING_KEYS.iter().map(|key| key.name) {
        let is_new = guess.keys.iter().all(|(other, ..)| *other != key);
        if let Some(entry) = written.get(key).filter(|_| is_new) {
            guess.keys.push((key, as_value(&entry.value), ""));
        }
    }
    let folder = path::absolute(&job.model)?.with_file_name("");
    let text = model_file(&guess, &data_path(&args.data, &folder)?);
    check(&text, &folder, job).map_err(with_way_to_set)?;
    write_atomically(&job.model, |file| Ok(file.write_all(text.as_bytes())?))?;

    let model = if job.model == Path::new("model.ini") {
        String::new()
    } else {
        format!(" {output}")
    };
    let text = format!(
        "{}\nWrote {output}. Next: trainer train{model}",
        guess.notes.join("\n")
    );
    Ok(Worded {
        text,
        json: json!({"file": output.to_string(), "notes": guess.notes}),
    })
}

/// What the options say of how to read a table, as written and as checked.
fn given_keys(args: &InitOptions, job: &Job) -> Result<(Section, Properties)> {
    let span = Span::on_command_line("trainer init");
    let mut sections = vec![Section::new("train_set", span.clone())];
    for (key, value) in [
        ("encoding", &args.encoding),
        ("missing_values", &args.missing_values),
    ] {
        if let Some(value) = value {
            let option = format!("--{} {value}", key.replace('_', "-"));
            sections[0].set_implied(key, value, &Span::on_command_line(&option));
        }
    }
    job.options
        .overrides
        .iter()
        .for_each(|set| set.apply(&mut sections));
    let is_for_reading = |entry: &Entry| READING_KEYS.iter().any(|key| key.name == entry.key);
    ensure!(
        sections.len() == 1 && sections[0].entries.iter().all(is_for_reading),
        "`init` takes --set only for these keys of train_set: {}; edit {}, or give --set to `train`",
        Vec::from_iter(READING_KEYS.iter().map(|key| key.name)).join(", "),
        job.model.display()
    );
    let mut section = sections.swap_remove(0);
    section.set_implied("type", "csv", &span);
    section.set_implied("path", ".", &span);
    let mut errors = Diagnostics::default();
    let keys = parse_section(&section, &mut errors);
    Ok((section, keys.ok_or(errors)?))
}

/// A fix that names a key is of no use before there is a model file to write it in.
fn with_way_to_set(error: anyhow::Error) -> anyhow::Error {
    let message = format!("{error:#}");
    let is_named = |key: &&&Property| {
        ["`", " ="]
            .iter()
            .any(|end| message.contains(&format!("`{key}{end}")))
    };
    match READING_KEYS.iter().find(is_named) {
        Some(key) => {
            tracing::info!("`init` takes the keys named below as `--set train_set.{key}=VALUE`");
            error
        }
        None => error,
    }
}

/// The data's path as a model file in `folder` spells it.
fn data_path(data: &Path, folder: &Path) -> Result<String> {
    let absolute = path::absolute(data)?;
    let relative = absolute.strip_prefix(folder).unwrap_or(&absolute);
    let text = relative
        .to_str()
        .filter(|text| !text.contains(['\n', '\r']));
    let text = text
        .with_context(|| format!("a model file cannot spell the path {relative:?}; rename it"))?;
    Ok(as_value(if text.is_empty() { "." } else { text }))
}

fn as_value(text: &str) -> String {
    match text {
        _ if text.contains('"') => format!("'{text}'"),
        _ if text.contains(['#', ';', '|', '\'', ' ']) => format!("\"{text}\""),
        _ => text.to_owned(),
    }
}

/// Reads the data as training will, so that a file that is written also trains.
fn check(text: &str, folder: &Path, job: &Job) -> Result<()> {
    let draft = ModelFile::new(
        &folder.join(job.model.file_name().unwrap_or_default()),
        &job.options,
    );
    let model = ModelFile {
        text: Some(text.into()),
        ..draft
    }
    .load(&[])?;
    // What reading has to say was said while guessing, or will be by `train`.
    with_default(NoSubscriber::new(), || Sets::open(&model).map(drop))
}

fn model_file(guess: &Guess, data_path: &str) -> String {
    let steps_per_epoch =
        ((guess.samples as f64 * (1.0 - VALIDATION_SHARE)) as u64 / BATCH_SIZE).max(1);
    let epochs = (USUAL_STEPS / steps_per_epoch).clamp(5, 100);
    let mut ini = Ini::default();
    ini.comment("Written by `trainer init`, which found:");
    guess
        .notes
        .iter()
        .for_each(|note| ini.comment(&format!("  {note}")));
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

#[derive(Default)]
struct Ini(String);

impl Ini {
    fn comment(&mut self, text: &str) {
        self.0 += &format!("# {}\n", text.replace(char::is_control, " "));
    }

    fn section(&mut self, name: &str) {
        self.0 += &format!("\n[{name}]\n");
    }

    fn layer(&mut self, name: &str, kind: &str) {
        self.section(name);
        self.key("type", kind);
    }

    fn key(&mut self, key: &str, value: impl Display) {
        self.explained(key, value, "");
    }

    fn explained(&mut self, key: &str, value: impl Display, reason: &str) {
        let line = format!("{key} = {value}");
        self.0 += &match reason {
            "" => format!("{line}\n"),
            _ => format!("{line:<26} # {reason}\n"),
        };
    }
}
