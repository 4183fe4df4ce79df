//! `init`: a commented model file that fits the user's data.

mod backbone;
mod convolutions;
mod dense;
mod ini;
mod places;
mod pretrained;
mod scratch;
mod segment;

use std::num::NonZeroUsize;
use std::path::{self, Path, PathBuf};

use anyhow::{Result, ensure};
use serde_json::json;
use tracing::subscriber::{NoSubscriber, with_default};

use super::destination::check_destination;
use super::job::{Job, ModelFile};
use super::wording::Worded;
use crate::config::{Entry, Properties, Property, Section, as_value};
use crate::data::{Guess, Kind, READING_KEYS, Request, Sets, Split, parse_section};
use crate::diagnostic::{Diagnostics, Span, write_atomically};
use crate::formats::is_network_file;
use crate::model::Model;
use crate::weights::{self, LoadOptions};
use backbone::Backbone;
use places::{Places, data_path};

/// What a new model file is made from.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct InitOptions {
    /// A table, or a folder: of logs, of classes, of images and masks, or of such sets. With `from`, also JSON Lines or plain text.
    pub data: PathBuf,
    /// The model to start from: a `.tflite` or an `.onnx`, a Hugging Face folder, or a name in the user's cache.
    pub from: Option<String>,
    /// With `from`, a family file for a type of model that is not built in.
    pub family: Option<PathBuf>,
    /// With `from`, the column or field that holds the text.
    pub text: Option<String>,
    /// The columns to predict. By default, one named like a label, else the last.
    pub label: Vec<String>,
    /// Take a label of a few whole numbers as a quantity, not as classes.
    pub regression: bool,
    /// By default, the label tells.
    pub task: Option<Kind>,
    /// For a forecast, the rows to predict.
    pub horizon: Option<NonZeroUsize>,
    /// The rows of a log in each sample; 1 takes them one by one.
    pub window: Option<NonZeroUsize>,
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
    let folder = path::absolute(&job.model)?.with_file_name("");
    let mut places = Places::of(&args.data, &folder)?;
    let draft = |places: &Places| {
        let (text, notes) = match args
            .from
            .as_ref()
            .filter(|it| !is_network_file(it.as_ref()))
        {
            Some(name) => pretrained::model_file(name, args, written.clone(), job, places),
            None => from_scratch(args, &written, &given, places),
        }?;
        check_draft(&text, &folder, job).map(|()| (text, notes))
    };
    let mut drafted = draft(&places);
    // A test set often comes without its labels.
    if let Err(error) = &drafted
        && places.sets.pop_if(|it| it.0 == Split::Test).is_some()
    {
        let cause = format!("{error:#}");
        drafted = draft(&places).inspect(|_| {
            tracing::warn!("the test set is left out, as it cannot be measured on: {cause}")
        });
    }
    let (text, notes) = drafted.map_err(with_way_to_set)?;
    write_atomically(&job.model, |file| Ok(file.write_all(text.as_bytes())?))?;

    let model = if job.model == Path::new("model.ini") {
        String::new()
    } else {
        format!(" {output}")
    };
    let text = format!(
        "{}\nWrote {output}. Next: trainer train{model}",
        notes.join("\n")
    );
    Ok(Worded {
        text,
        json: json!({"file": output.to_string(), "notes": notes}),
    })
}

/// A file that is written also trains. What reading has to say was said while guessing, or will be by `train`.
fn check_draft(text: &str, folder: &Path, job: &Job) -> Result<()> {
    let model = load_draft(text, folder, job)?;
    if let Some(base) = &model.base {
        let options = LoadOptions {
            allow_new: true,
            is_trial: true,
            ..model.load_options()
        };
        weights::load((&base.folder.path).into(), &model.weights, &options)?;
    }
    with_default(NoSubscriber::new(), || Sets::open(&model)).map(drop)
}

/// The file's text, and what was found.
fn from_scratch(
    args: &InitOptions,
    written: &Section,
    given: &Properties,
    places: &Places,
) -> Result<(String, Vec<String>)> {
    let is_text = args
        .data
        .extension()
        .is_some_and(|it| it.eq_ignore_ascii_case("jsonl"));
    ensure!(
        !is_text,
        "{} is JSON Lines, which is read as text for a pretrained model; name one with --from, or save a table as CSV",
        args.data.display()
    );
    ensure!(
        args.text.is_none() && args.family.is_none(),
        "--text and --family need a Hugging Face model; name one with --from"
    );
    ensure!(
        !args.regression || matches!(args.task, None | Some(Kind::Regress)),
        "--regression is --task regress; give one of them"
    );
    ensure!(
        args.horizon.is_some() == (args.task == Some(Kind::Forecast)),
        "--task forecast and --horizon N, the number of rows to predict, go together"
    );
    let request = Request {
        labels: &args.label,
        kind: args.task.or(args.regression.then_some(Kind::Regress)),
        window: args.window.map(usize::from),
        horizon: args.horizon.map(usize::from),
    };
    let mut guess = Guess::of(places.training(), &request, given)?;
    for key in READING_KEYS.iter().map(|key| key.name) {
        let is_new = guess.keys.iter().all(|(other, ..)| *other != key);
        if let Some(entry) = written.get(key).filter(|_| is_new) {
            guess.keys.push((key, as_value(&entry.value), ""));
        }
    }
    guess.notes.splice(..0, places.note());
    let backbone = args
        .from
        .as_ref()
        .map(|file| {
            Backbone::fitted(
                file.as_ref(),
                data_path(file.as_ref(), places.folder)?,
                &mut guess,
            )
        })
        .transpose()?;
    Ok((
        scratch::model_file(&guess, places, backbone.as_ref()),
        guess.notes,
    ))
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

/// The model that a file in `folder` would be with this text.
fn load_draft(text: &str, folder: &Path, job: &Job) -> Result<Model> {
    let mut draft = ModelFile::new(
        &folder.join(job.model.file_name().unwrap_or_default()),
        &job.options,
    );
    draft.text = Some(text.into());
    // The text has whatever --set said.
    draft.options.overrides.clear();
    draft.load(&[])
}
