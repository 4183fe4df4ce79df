//! `trainer train`.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use serde::Serialize;
use serde_json::{Map, Value};
use tracing::info;

use super::load::WeightArgs;
use super::output::{print_json, print_line};
use super::progress::Progress;
use super::{Globals, destination, profile, signals};
use crate::data::Split;
use crate::train::{
    self, Ending, EpochRecord, Event, Interrupted, Metric, Outcome, Request, format_figure,
};

pub const EXAMPLES: &str = "\
Examples:
  trainer train                                  Train ./model.ini into runs/model/
  trainer train --resume --set Model.epochs=50   Go on from the last checkpoint, for longer
  trainer train net.ini --weights base.safetensors --memory-limit 200MB
  trainer train net.ini --max-steps 20 --profile";

#[derive(clap::Args)]
pub struct Args {
    /// The model file
    #[arg(default_value = "model.ini")]
    model: PathBuf,
    #[command(flatten)]
    weights: WeightArgs,
    /// Go on from the run directory's last checkpoint
    #[arg(long)]
    resume: bool,
    /// Save and stop once the run has taken this many steps in all
    #[arg(long, value_name = "N")]
    max_steps: Option<u64>,
    /// Print the time of a step by layer and by kind of work
    #[arg(long)]
    profile: bool,
}

pub fn run(args: Args, globals: &Globals) -> Result<()> {
    signals::listen()?;
    let model = args
        .weights
        .open_to_train(&args.model, args.resume, globals)?;
    let mut sources = destination::files_of(&model);
    sources.extend(args.weights.adapter.clone());
    for (key, copy) in [
        ("`save_path`", &model.settings.save_path),
        ("`save_best_path`", &model.settings.save_best_path),
    ] {
        if let Some(copy) = copy {
            destination::check(copy, key, &sources)?;
        }
    }
    let epochs = model.settings.epochs;
    let request = Request {
        directory: args.weights.directory(&args.model),
        weights: args.weights.given(),
        resume: args.resume,
        seed: globals.seed,
        max_steps: args.max_steps,
        threads: globals.threads(),
        profile: args.profile,
    };
    let mut progress = Progress::new(globals, epochs);
    let outcome = train::fit(model, &request, &mut |event| {
        progress.update(&event);
        match event {
            Event::Pass { .. } => signals::defer(),
            Event::Progress { .. } if signals::exit_status().is_some() => bail!(Interrupted),
            // The run directory gets every line too, so losing stdout is no reason to lose the run.
            _ => drop(show(event, epochs, globals)),
        }
        Ok(())
    })?;
    drop(progress);
    let concluded = conclude(&outcome, &request, globals);
    ensure!(outcome.ending != Ending::Interrupted, Interrupted);
    concluded
}

fn show(event: Event, epochs: usize, globals: &Globals) -> Result<()> {
    match event {
        Event::Pretrained(report) if globals.json => print_event("pretrained", report)?,
        Event::Pretrained(report) => info!("{report}"),
        Event::Epoch { record, .. } if globals.json => print_event("epoch", record)?,
        Event::Epoch { .. } if globals.quiet => {}
        Event::Epoch { record, best } => print_line(epoch_line(record, epochs, best))?,
        Event::Pass { .. } | Event::Progress { .. } => {}
    }
    Ok(())
}

fn print_event(event: &str, keys: &impl Serialize) -> Result<()> {
    #[derive(Serialize)]
    struct Line<'a, T> {
        event: &'a str,
        #[serde(flatten)]
        keys: T,
    }
    print_json(&Line { event, keys })
}

fn epoch_line(record: &EpochRecord, epochs: usize, best: bool) -> String {
    let (epoch, width) = (record.epoch, epochs.to_string().len());
    let mut line = format!(
        "epoch {epoch:width$}/{epochs}  loss {}",
        format_figure(record.train_loss)
    );
    for metric in Metric::ALL {
        if let Some(value) = record.valid(metric) {
            let title = if metric == Metric::Loss {
                "valid loss"
            } else {
                metric.name()
            };
            line += &format!("  {title} {}", format_figure(value));
        }
    }
    line += &format!("  {:.2} s", record.train_seconds.unwrap_or_default());
    match (best, record.partial) {
        (true, _) => line + "  best",
        (_, true) => line + "  unfinished",
        _ => line,
    }
}

fn conclude(outcome: &Outcome, request: &Request, globals: &Globals) -> Result<()> {
    if let Some((profile, steps)) = &outcome.profile {
        profile::print(profile, *steps, globals.json)?;
    }
    let folder = request.directory.path.display();
    if outcome.ending == Ending::Interrupted {
        info!(
            "{}. Saved in {folder}; --resume goes on from there.",
            outcome.summary()
        );
        return Ok(());
    }
    if globals.json {
        return print_event("done", &final_keys(outcome)?);
    }
    if let Some(measured) = outcome.measured.as_ref().filter(|_| !globals.quiet) {
        let metrics = measured.evaluation.metrics();
        let metrics: Vec<_> = metrics
            .map(|(metric, value)| format!("{metric} {}", format_figure(value)))
            .collect();
        let title = if outcome.best_epoch == Some(measured.epoch) {
            "best"
        } else {
            "last"
        };
        print_line(format_args!(
            "{title} epoch {} on the {} set: {}",
            measured.epoch,
            measured.split,
            metrics.join("  ")
        ))?;
    }
    info!(
        "{}. The weights and report.html are in {folder}.",
        outcome.summary()
    );
    Ok(())
}

fn final_keys(outcome: &Outcome) -> Result<Map<String, Value>> {
    let mut keys = match serde_json::to_value(&outcome.last_record)? {
        Value::Object(keys) => keys,
        _ => Map::from_iter([("steps".to_owned(), outcome.steps.into())]),
    };
    keys.insert("ending".into(), serde_json::to_value(outcome.ending)?);
    keys.extend(
        outcome
            .best_epoch
            .map(|epoch| ("best_epoch".into(), epoch.into())),
    );
    if let Some(measured) = &outcome.measured {
        let prefix = if measured.split == Split::Test {
            "test_"
        } else {
            "best_valid_"
        };
        keys.extend(measured.evaluation.figures(prefix));
    }
    Ok(keys)
}
