//! `train --folds`: a run for each part of the data that is held out, and their mean and spread.

use anyhow::{Context, Error, Result, ensure};
use serde_json::{Map, Value};
use tracing::info;

use super::events::{Event, Listener};
use super::job::Job;
use super::measure::Metric;
use super::train::{TrainOptions, train};
use super::wording::{Table, Worded, event_json, format_figure};

/// The figures of the last epoch, and of the best, which its own fold has picked.
const EPOCHS: [(&str, &str); 2] = [("last epoch", "valid_"), ("best epoch", "best_valid_")];

/// Trains with only its progress shown, and gives the keys of its `done` event.
pub fn train_quietly(
    job: &Job,
    wishes: &TrainOptions,
    listener: Listener,
) -> Result<Map<String, Value>> {
    let mut done = String::new();
    train(job, wishes, &mut |event| match event {
        Event::Pass { .. } | Event::Progress { .. } => listener(event),
        Event::Done(report) => {
            done = report.to_json();
            Ok(())
        }
        _ => Ok(()),
    })?;
    Ok(serde_json::from_str(&done)?)
}

/// Each fold's run is in a folder of its own in the run directory.
pub fn cross_validate(
    job: &Job,
    wishes: &TrainOptions,
    folds: usize,
    listener: Listener,
) -> Result<()> {
    ensure!(wishes.ranks.is_alone(), "--folds runs in one process");
    let mut results = Vec::new();
    for fold in 1..=folds {
        let mut job = job.for_trial(job.directory().path.join(format!("fold-{fold}")));
        for key in [
            format!("train_set.folds={folds}"),
            format!("train_set.fold={fold}"),
        ] {
            job.options.overrides.push(key.parse().map_err(Error::msg)?);
        }
        let done = train_quietly(&job, wishes, listener)
            .with_context(|| format!("in fold {fold} of {folds}"))?;
        let (mut keys, mut text) = (
            Map::from_iter([("fold".to_owned(), fold.into())]),
            format!("fold {fold}/{folds}"),
        );
        keys.extend(done.into_iter().filter(|(key, _)| key != "event"));
        for metric in Metric::ALL {
            if let Some(value) = keys.get(&format!("valid_{metric}")).and_then(Value::as_f64) {
                text += &format!("  {metric} {}", format_figure(value));
            }
        }
        listener(Event::Trial(&Worded {
            text,
            json: event_json("fold", &keys),
        }))?;
        results.push(keys);
    }
    listener(Event::Done(&summary(&results)))?;
    info!("These runs only measure the model; `trainer train` makes the one to export.");
    Ok(())
}

fn summary(results: &[Map<String, Value>]) -> Worded {
    let mut keys = Map::from_iter([("folds".to_owned(), results.len().into())]);
    let mut table = Table::new(
        &[
            &format!("{} folds", results.len()),
            EPOCHS[0].0,
            EPOCHS[1].0,
        ],
        1,
    );
    for metric in Metric::ALL {
        let cells = EPOCHS.map(|(_, prefix)| {
            let key = format!("{prefix}{metric}");
            let values: Vec<_> = results
                .iter()
                .map(|it| it.get(&key)?.as_f64())
                .collect::<Option<_>>()?;
            let count = values.len() as f64;
            let mean = values.iter().sum::<f64>() / count;
            let deviation =
                (values.iter().map(|it| (it - mean).powi(2)).sum::<f64>() / (count - 1.0)).sqrt();
            keys.extend([
                (format!("{key}_mean"), mean.into()),
                (format!("{key}_std"), deviation.into()),
            ]);
            Some(format!(
                "{} ± {}",
                format_figure(mean),
                format_figure(deviation)
            ))
        });
        if cells[0].is_some() {
            table.row(
                [metric.to_string()]
                    .into_iter()
                    .chain(cells.into_iter().flatten()),
            );
        }
    }
    let text =
        format!("\n{table}\nEach fold picks its best epoch itself, which flatters that column.");
    Worded {
        text,
        json: event_json("done", &keys),
    }
}
