//! `tune`: searches for the model that does best as int8 within a board's flash and RAM.

mod space;
mod trial;

use std::fs::{self, File};
use std::io;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf, absolute};

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use tracing::subscriber::{NoSubscriber, with_default};
use tracing::{info, warn};
use xxhash_rust::xxh3::xxh3_64;

use super::destination::{check_destination, files_of};
use super::events::{Event, Listener};
use super::job::{Job, ModelFile};
use super::keys::RUN;
use super::measure::{Metric, Task, targets};
use super::record::{Origin, Recipe, RunDirectory};
use super::wording::{Table, Worded, event_json, format_figure};
use crate::data::Sets;
use crate::diagnostic::{Failure, write_atomically};
use crate::model::Model;
use space::{Space, overrides};
use trial::{Search, Trial};

/// What a search is for. Each field is the option of `trainer tune` with its name.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TuneOptions {
    /// In bytes.
    pub max_flash: Option<u64>,
    /// In bytes.
    pub max_ram: Option<u64>,
    /// By default 12.
    pub trials: NonZeroUsize,
    /// Each as `SECTION.KEY=A,B,C`.
    pub tries: Vec<String>,
    /// By default `tuned.ini`.
    pub output: PathBuf,
}

impl Default for TuneOptions {
    fn default() -> Self {
        Self {
            max_flash: None,
            max_ram: None,
            trials: const { NonZeroUsize::new(12).unwrap() },
            tries: Vec::new(),
            output: "tuned.ini".into(),
        }
    }
}

/// Each trial is an `Event::Trial`. The same call again goes on where one was stopped.
pub fn tune(job: &Job, wishes: &TuneOptions, listener: Listener) -> Result<Worded> {
    let (whole, output) = (job.file()?.load(&[])?, &*wishes.output);
    check_destination(output, "-o", &files_of(&whole))?;
    let beside_output = absolute(output)?.with_file_name("");
    ensure!(
        beside_output.is_dir() && !output.is_dir(),
        "cannot write {}: -o names a file in a folder that exists",
        output.display()
    );
    let file = job.for_trial(PathBuf::new()).file()?;
    let model = file.load(&[])?;
    let (space, sets) = (
        Space::of(&file, &model, &wishes.tries)?,
        Sets::open(&model)?,
    );
    let search = Search {
        job,
        limits: [wishes.max_flash, wishes.max_ram],
        metric: choose_metric(&model, &sets)?,
        output,
    };
    let directory = search_directory(job, wishes, &model, &sets)?.lock()?;
    drop(sets);
    info!(
        "Trials are ranked by their {} as int8 on the validation set, and kept in {}",
        search.metric,
        directory.path.display()
    );

    let mut trials = Vec::new();
    let folder = |trial: usize| directory.path.join(format!("trial-{trial}"));
    for index in 0..wishes.trials.get() {
        let (proposal, folder) = (
            space.proposal(index, job.options.seed.unwrap_or(0)),
            folder(index + 1),
        );
        let record = folder.join("trial.json");
        let outcome = match fs::read(&record)
            .ok()
            .and_then(|text| serde_json::from_slice(&text).ok())
        {
            Some(trial) => Ok(trial),
            None => with_default(NoSubscriber::new(), || {
                search.run(&proposal, index, &folder, &trials, listener)
            }),
        };
        let trial: Trial = match outcome {
            // What fails in the first trial is no matter of its settings.
            Err(error)
                if index == 0 && wishes.tries.is_empty() || Failure::is_interruption(&error) =>
            {
                return Err(error);
            }
            Err(error) => {
                warn!("trial {} has failed: {error:#}", index + 1);
                continue;
            }
            Ok(trial) => trial,
        };
        write_atomically(&record, |file| Ok(serde_json::to_writer(file, &trial)?))?;
        listener(Event::Trial(&Worded {
            text: line(&trial, wishes.trials.get()),
            json: event_json("trial", &trial),
        }))?;
        trials.push(trial);
    }

    trials.sort_by_key(|it| it.flash_bytes);
    let cost = |it: &Trial| search.metric.cost(it.value());
    let Some(best) = trials
        .iter()
        .filter(|it| it.fits)
        .min_by(|a, b| cost(a).total_cmp(&cost(b)))
    else {
        let agree = trials.iter().all(|it| {
            100.0 * it.changed_answers <= super::export::TfliteOptions::default().tolerance
        });
        let advice = if agree {
            "raise the limits, or --trials"
        } else {
            "add --set model.quantize_aware=true"
        };
        bail!(
            "no trial fits the limits with an int8 export that agrees with its model, so nothing was written\nhelp: {advice}"
        );
    };
    let tuned = job.file()?.load(&overrides(&best.settings)?)?;
    let changes = Vec::from_iter(
        best.settings
            .iter()
            .map(|(key, value)| format!("#   {key} = {value}\n")),
    );
    let text = format!(
        "# Written by `trainer tune`, which chose:\n{}\n{}",
        changes.concat(),
        tuned.to_ini(&beside_output, false)
    );
    write_atomically(output, |file| Ok(file.write_all(text.as_bytes())?))?;
    hand_over(
        &RunDirectory {
            path: folder(best.trial),
        },
        output,
    )?;
    let next = format!(
        "trainer export {} --tflite --quantize int8 --header model.h",
        output.display()
    );
    Ok(Worded {
        text: format!(
            "\n{}\n\nWrote {}, which is trial {} with its weights. Next: {next}",
            table(&trials, best, &search),
            output.display(),
            best.trial
        ),
        json: json!({"event": "done", "file": output.to_string_lossy(), "best": best}),
    })
}

/// The model's own `best_metric`, if a file can be measured by it.
fn choose_metric(model: &Model, sets: &Sets) -> Result<Metric> {
    let valid = sets.valid.as_ref().context(
        "a search needs a validation set\nhelp: add `validation_split = 0.2` to [train_set]",
    )?;
    let (targets, named) = (
        targets(model, &sets.fitted, valid)?,
        model.settings.keys.get(RUN.best_metric),
    );
    let Some(target) = targets
        .first()
        .filter(|it| !matches!(it.task, Task::Tokens))
    else {
        bail!("a search needs a model of classes, quantities or anomalies");
    };
    let counts = || {
        valid
            .class_counts(target.label)
            .map(|counts| Vec::from_iter(counts.into_iter().filter(|&it| it > 0)))
    };
    let usual = match target.task {
        Task::Regression { .. } => Metric::Rmse,
        Task::Anomaly { .. } if counts()?.len() < 2 => bail!(
            "a search for a model of anomalies needs some in the validation set, which `label` marks"
        ),
        Task::Anomaly { .. } => Metric::Auc,
        Task::MultiLabel { .. } => Metric::F1,
        _ if target.is_mask => Metric::Iou,
        _ => {
            let counts = counts()?;
            let is_rare = |&count: &u64| 2 * count * (counts.len() as u64) < counts.iter().sum();
            if counts.iter().any(is_rare) {
                Metric::F1
            } else {
                Metric::Accuracy
            }
        }
    };
    let own = Metric::ALL
        .into_iter()
        .find(|&it| it != Metric::Loss && Some(it.name()) == named);
    Ok(own.unwrap_or(usual))
}

/// Named after all that decides the trials, so that only the same search goes on in it.
fn search_directory(
    job: &Job,
    wishes: &TuneOptions,
    model: &Model,
    sets: &Sets,
) -> Result<RunDirectory> {
    let mut recipe = Recipe::new(model, job.given(model.base.as_deref())?.map(|it| it.base))?;
    recipe.record_data(sets);
    let TuneOptions {
        max_flash,
        max_ram,
        tries,
        output,
        ..
    } = wishes;
    let facts = (
        recipe.facts(),
        model.settings.epochs,
        job.options.seed.unwrap_or(0),
        max_flash,
        max_ram,
        tries,
        output.file_stem(),
    );
    let digest = xxh3_64(format!("{facts:?}").as_bytes()) as u32;
    Ok(RunDirectory {
        path: job.directory().path.join(format!("tune-{digest:08x}")),
    })
}

/// Makes a trial's run that of the model file which was written.
fn hand_over(trial: &RunDirectory, model_file: &Path) -> Result<()> {
    let directory = RunDirectory::new(None, model_file).lock()?;
    directory.set_aside_earlier_run()?;
    // `last` comes last, so that a kill leaves no half of a run to be resumed.
    for file in [
        RunDirectory::best,
        RunDirectory::metrics,
        RunDirectory::report,
        RunDirectory::last,
    ] {
        if file(trial).exists() {
            write_atomically(&file(&directory), |copy| {
                Ok(io::copy(&mut File::open(file(trial))?, copy).map(drop)?)
            })?;
        }
    }
    Origin::new(
        &ModelFile::new(model_file, &Default::default()).load(&[])?,
        None,
    )
    .write(&directory.path)
}

fn kilobytes(bytes: u64) -> String {
    format!("{:.1} KB", bytes as f64 / 1024.0)
}

fn remark(trial: &Trial) -> &'static str {
    match trial {
        Trial {
            fits: false,
            changed_answers,
            ..
        } if 100.0 * changed_answers > super::TfliteOptions::default().tolerance => {
            "int8 disagrees"
        }
        Trial { fits: false, .. } => "too large",
        Trial {
            stopped_early: true,
            ..
        } => "stopped early",
        _ => "",
    }
}

fn line(trial: &Trial, trials: usize) -> String {
    let settings = Vec::from_iter(trial.settings.iter().map(|(key, value)| {
        format!(
            "{}={value}",
            key.trim_start_matches("learningratescheduler.")
        )
    }));
    let [flash, ram] = [trial.flash_bytes, trial.ram_bytes].map(kilobytes);
    format!(
        "trial {}/{trials}  {} {}  flash {flash}  RAM {ram}  {}",
        trial.trial,
        trial.metric,
        format_figure(trial.value()),
        settings.join(" ")
    )
}

/// From the smallest to the largest.
fn table(trials: &[Trial], best: &Trial, search: &Search) -> Table {
    let mut table = Table::new(&["trial", "flash", "RAM", search.metric.name(), ""], 0);
    for trial in trials {
        let remark = if trial.trial == best.trial {
            "best"
        } else {
            remark(trial)
        };
        table.row([
            trial.trial.to_string(),
            kilobytes(trial.flash_bytes),
            kilobytes(trial.ram_bytes),
            format_figure(trial.value()),
            remark.to_owned(),
        ]);
    }
    table
}
