//! A model file that fine-tunes a pretrained model: by a new head, by LoRA, or by both.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::ini::Ini;
use super::places::{Places, data_path};
use super::{InitOptions, load_draft};
use crate::config::Section;
use crate::config::as_value;
use crate::data::{
    Guess, Input, Kind, Place, Request, Task, TextKind, VALIDATION_SHARE, describe_classes,
    parse_section, survey_texts,
};
use crate::diagnostic::Diagnostics;
use crate::formats::huggingface::{Folder, built_in_family};
use crate::model::{FACTS, Model};
use crate::run::job::Job;

/// Attention's time grows with the square of this.
const MOST_TOKENS: usize = 512;
const DOCUMENT_TOKENS: usize = 256;
/// More would only make each epoch's validation slow.
const MOST_HELD_OUT: f64 = 2000.0;
const FEWEST_TO_SPLIT: usize = 20;

/// What the data asks of the model.
struct Needs {
    samples: usize,
    /// A decoder has none.
    task: Option<Task>,
    tokens: Option<usize>,
    note: String,
}

/// Gives the text and what was found. `data` has the keys of reading that the user has set.
pub fn model_file(
    name: &str,
    args: &InitOptions,
    mut data: Section,
    job: &Job,
    places: &Places,
) -> Result<(String, Vec<String>)> {
    let (beside, place) = (places.folder, places.training());
    ensure!(
        args.horizon.or(args.window).is_none(),
        "--from makes a classifier or a language model, so it takes no --horizon or --window"
    );
    let folder = Folder::find(name, Path::new(""))?;
    let source = if Path::new(name).is_dir() {
        data_path(Path::new(name), beside)?
    } else {
        as_value(name)
    };
    let family = match &args.family {
        Some(file) => data_path(file, beside)?,
        None => built_in_family(&folder)?.to_owned(),
    };
    let bare = load_draft(
        &format!("[Model]\npretrained = {source}\n[base]\nfamily = {family}\nclasses = 0"),
        beside,
        job,
    )?;
    let facts = &bare
        .family()
        .context("internal error: the model has no family")?
        .facts;
    data.remove("path");
    args.data
        .metadata()
        .with_context(|| format!("cannot open {}", args.data.display()))?;
    let needs = match bare.tokens {
        Some(_) => text_needs(args, &place.path, &mut data, &bare)?,
        None => picture_needs(args, place, &mut data)?,
    };

    let (lora, is_decoder) = (facts.get(FACTS.lora), needs.task.is_none());
    let usual_share = if needs.tokens.is_some() {
        0.1
    } else {
        VALIDATION_SHARE
    };
    let share = (MOST_HELD_OUT / needs.samples as f64).min(usual_share);
    let share = if is_decoder && needs.samples < FEWEST_TO_SPLIT {
        0.0
    } else {
        (share * 1e4).ceil() / 1e4
    };
    let trained = (needs.samples as f64 * (1.0 - places.share(share))) as usize;
    // The batch, the steps that it takes to settle, and the fewest and the most epochs.
    let (batch, usual_steps, epochs) = match (is_decoder, lora.is_empty()) {
        (true, _) => (
            (trained / 500).clamp(4, 16).next_power_of_two(),
            80,
            [1, 10],
        ),
        (false, false) => (16, 600, [2, 20]),
        (false, true) => (
            (trained / 100).clamp(16, 64).next_power_of_two(),
            2500,
            [20, 50],
        ),
    };
    let per_epoch = trained.div_ceil(batch).max(1);
    let epochs = usize::div_ceil(usual_steps, per_epoch).clamp(epochs[0], epochs[1]);
    let what = match (is_decoder, lora.is_empty()) {
        (true, _) => "LoRA pairs",
        (false, false) => "LoRA pairs and a head",
        (false, true) => "a head",
    };
    let mut notes = vec![
        needs.note,
        format!(
            "{name} has {:.1} million parameters. They stay as they are, under {what}.",
            bare.parameters() as f64 / 1e6
        ),
    ];

    notes.splice(..0, places.note());
    let mut ini = Ini::with_findings(&notes);
    ini.section("Model");
    ini.key("pretrained", source);
    ini.explained("epochs", epochs, "the best epoch's weights are kept");
    ini.key("batch_size", batch);
    ini.explained(
        "precision",
        "bf16",
        "trains faster where the processor has it",
    );
    ini.explained(
        "train_only",
        "adapters",
        "and any head; the pretrained weights stay frozen",
    );
    if !lora.is_empty() {
        ini.key("lora", lora.join(", "));
        ini.key("lora_rank", 8);
        ini.key("lora_alpha", 16);
        ini.key("clip_grad_by_norm", 1);
    }
    ini.section("Optimizer");
    ini.key("type", "adam");
    ini.section("LearningRateScheduler");
    ini.key("type", "linear");
    ini.key("max_learning_rate", facts.get(FACTS.learning_rate));
    ini.key("min_learning_rate", facts.get(FACTS.learning_rate) / 100.0);
    ini.key("warmup_steps", epochs * per_epoch / 20);
    ini.explained(
        "decay_steps",
        epochs * per_epoch,
        "about the steps of all epochs; change it with `epochs`",
    );
    data.entries.sort_by_key(|entry| entry.key != "type");
    let mut keys = Vec::from_iter(
        data.entries
            .iter()
            .map(|entry| (&*entry.key, as_value(&entry.value), "")),
    );
    keys.push(("drop_last", false.to_string(), ""));
    places.write(&mut ini, &keys, None, share);
    ini.section("base");
    ini.key("family", family);
    if let Some(tokens) = needs.tokens {
        ini.explained("input_shape", tokens, "the most tokens of a sample");
    }
    if let Some(Task::Classes(count)) = needs.task {
        ini.key("classes", count);
    }
    Ok((ini.0, notes))
}

fn picture_needs(args: &InitOptions, place: &Place, data: &mut Section) -> Result<Needs> {
    let (name, span, mut errors) = (
        place.path.display(),
        data.span.clone(),
        Diagnostics::default(),
    );
    ensure!(
        args.text.is_none(),
        "this model takes pictures, so it takes no --text"
    );
    let mut section = data.clone();
    section.set_implied("path", ".", &span);
    let request = Request {
        labels: &args.label,
        kind: args.task.or(args.regression.then_some(Kind::Regress)),
        window: None,
        horizon: None,
    };
    let guess = Guess::of(
        place,
        &request,
        &parse_section(&section, &mut errors).ok_or(errors)?,
    );
    let guess = guess.with_context(|| format!("this model takes pictures, so {name} needs a folder of them for each class, or to list them"))?;
    match (guess.input, guess.task) {
        (Input::Image(_), Task::Classes(_)) => {}
        (Input::Image(_), _) => bail!(
            "a Hugging Face model gets a head of classes; for other labels, start from an .onnx or a .tflite of it"
        ),
        (Input::Sound { .. }, _) => bail!("{name} holds sound, and this model takes pictures"),
        _ => bail!(
            "this model takes pictures, and {name} is no folder with a folder of them for each class, nor a list of them"
        ),
    }
    for (key, value, _) in guess
        .keys
        .iter()
        .filter(|it| ["type", "file", "label", "group"].contains(&it.0))
    {
        data.set_implied(key, value, &span);
    }
    let notes = Vec::from_iter(
        guess
            .notes
            .into_iter()
            .filter(|it| !it.contains("; the model sees")),
    );
    Ok(Needs {
        note: notes.join(" "),
        samples: guess.samples as usize,
        task: Some(guess.task),
        tokens: None,
    })
}

fn text_needs(args: &InitOptions, path: &Path, data: &mut Section, bare: &Model) -> Result<Needs> {
    ensure!(
        !args.regression && args.task.is_none(),
        "a model of text learns classes or answers, so it takes no --regression or --task"
    );
    let (span, name, label) = (data.span.clone(), path.display(), args.label.join(", "));
    data.set_implied("type", "text", &span);
    let mut section = data.clone();
    for (key, value) in [
        ("path", path.to_str()),
        ("text", args.text.as_deref()),
        ("label", Some(&*label).filter(|it| !it.is_empty())),
    ] {
        value.inspect(|value| section.set_implied(key, value, &span));
    }
    let mut errors = Diagnostics::default();
    let survey = survey_texts(
        &parse_section(&section, &mut errors).ok_or(errors)?,
        bare,
        MOST_TOKENS,
    )?;
    for (key, column) in ["text", "label"].into_iter().zip(&survey.columns) {
        column
            .as_ref()
            .inspect(|column| data.set_implied(key, column, &span));
    }
    let (lengths, longest) = (
        &survey.lengths,
        bare.tokens
            .map_or(MOST_TOKENS, |it| it.longest.min(MOST_TOKENS)),
    );
    let (mut samples, most, total) = (
        lengths.len(),
        lengths[lengths.len() - 1],
        lengths.iter().sum::<usize>(),
    );
    let sizes = format!("of {} tokens on average", total / samples);
    let (tokens, note) = match survey.kind {
        TextKind::Chats => (
            most.next_multiple_of(64),
            match &survey.columns {
                [Some(text), Some(label)] => format!(
                    "{name} has {samples} texts in `{text}`, {sizes}. Only their `{label}` is learnt, as an answer; with --text and no --label, the texts are."
                ),
                _ => format!("{name} has {samples} chats, {sizes}. Only the answers are learnt."),
            },
        ),
        TextKind::Documents => {
            samples = lengths.iter().map(|it| it.div_ceil(DOCUMENT_TOKENS)).sum();
            (
                most.next_multiple_of(64).min(DOCUMENT_TOKENS),
                format!("{name} has about {total} tokens of plain text."),
            )
        }
        TextKind::Classes => {
            let [text, label] = survey.columns.map(Option::unwrap_or_default);
            let count = survey.classes.len();
            ensure!(
                count > 1 && 2 * count <= samples.max(4),
                "the label `{label}` has {count} different values in {samples} samples, so it holds no classes; pick another with --label or, to learn answers, start from a language model"
            );
            let classes = describe_classes(&survey.classes);
            (
                most.next_power_of_two().max(64),
                format!(
                    "{name} has {samples} texts in `{text}`, {sizes}. The label `{label}` has {classes}."
                ),
            )
        }
    };
    Ok(Needs {
        samples,
        task: (!survey.classes.is_empty()).then_some(Task::Classes(survey.classes.len())),
        tokens: Some(tokens.min(longest)),
        note,
    })
}
