//! `eval`: how well trained weights do on a set.

use std::fmt::Write;

use anyhow::{Result, bail};
use serde_json::Value;

use super::events::Listener;
use super::job::Job;
use super::measure::{Evaluation, Evaluator, OutputScores, engine_options};
use super::wording::{Table, Worded, format_figure};
use crate::data::{Fitted, Set, Split};
use crate::model::Model;

/// A larger confusion matrix does not fit a terminal; `--json` and the report have it.
const MOST_CLASSES_PRINTED: usize = 20;

/// By default on the test set, else on the validation set.
pub fn evaluate(job: &Job, split: Option<Split>, listener: Listener) -> Result<Worded> {
    let (model, chosen) = job.open()?.frozen().choose()?;
    let mut learner = job.options.learner(Some(&model))?;
    let fitted = &chosen.metadata.fitted;
    let (split, set) =
        open_set(&model, fitted, split).map_err(|error| chosen.first_cause(&model, error))?;
    let options = engine_options(&model, fitted, job.options.for_engine()?)?;
    let evaluator = Evaluator::alone(&*learner.engine, &model, fitted, &set, &options)?;
    chosen.load(&mut learner, &model)?;
    let evaluation = evaluator.run(&model, &mut learner, listener)?;
    if !evaluation.loss.is_finite() {
        bail!(
            "the loss on the {split} set is {}: these weights overflow on this data",
            evaluation.loss
        );
    }
    Ok(Worded {
        text: as_text(split, &evaluation)?,
        json: as_json(split, &evaluation)?,
    })
}

fn open_set(model: &Model, fitted: &Fitted, wanted: Option<Split>) -> Result<(Split, Set)> {
    let splits = wanted.map_or(vec![Split::Test, Split::Valid], |split| vec![split]);
    for split in splits {
        if let Some(set) = Set::open(model, split, fitted)? {
            return Ok((split, set));
        }
    }
    let path = model.path.display();
    match wanted {
        Some(split) => bail!("{path} has no [{split}_set] section"),
        None => bail!(
            "{path} has no test or validation set\n\
             help: add a [test_set] or [valid_set] section, or use --split train"
        ),
    }
}

/// A single output's scores join the totals; those of several go under `outputs`.
fn as_json(split: Split, evaluation: &Evaluation) -> Result<Value> {
    let mut keys = evaluation.figures("");
    keys.insert("samples".into(), evaluation.samples.into());
    keys.insert("split".into(), split.to_string().into());
    match &evaluation.outputs[..] {
        [] => {}
        [only] => keys.extend(serde_json::from_value::<serde_json::Map<_, _>>(
            serde_json::to_value(only)?,
        )?),
        several => keys.extend([("outputs".into(), serde_json::to_value(several)?)]),
    }
    Ok(keys.into())
}

fn as_text(split: Split, evaluation: &Evaluation) -> Result<String> {
    let mut text = String::new();
    writeln!(text, "{} samples of the {split} set", evaluation.samples)?;
    writeln!(text, "{:12}{}", "loss", format_figure(evaluation.loss))?;
    for scores in &evaluation.outputs {
        if evaluation.outputs.len() > 1 {
            writeln!(text, "\n[{}]", scores.output)?;
        }
        let figures = [
            ("accuracy", scores.accuracy),
            ("exact_match", scores.exact_match),
            ("f1", scores.f1),
            ("mae", scores.mae),
            ("rmse", scores.rmse),
            ("perplexity", scores.perplexity),
        ];
        for (name, value) in figures {
            if let Some(value) = value {
                writeln!(text, "{name:12}{}", format_figure(value))?;
            }
        }
        let tables = [
            class_table(scores),
            confusion_table(scores),
            column_table(scores),
        ];
        for table in tables.into_iter().flatten() {
            writeln!(text, "\n{table}")?;
        }
    }
    Ok(text)
}

fn class_table(scores: &OutputScores) -> Option<Table> {
    let figure = |value: Option<f64>| value.map_or("-".to_owned(), format_figure);
    let mut table = Table::new(&["class", "precision", "recall", "samples"], 1);
    for class in &scores.classes {
        table.row([
            class.name.clone(),
            figure(class.precision),
            figure(class.recall),
            class.samples.to_string(),
        ]);
    }
    (!scores.classes.is_empty()).then_some(table)
}

fn confusion_table(scores: &OutputScores) -> Option<Table> {
    let names = || scores.classes.iter().map(|class| class.name.as_str());
    let header: Vec<_> = ["true \\ predicted"].into_iter().chain(names()).collect();
    let mut table = Table::new(&header, 1);
    for (name, counts) in names().zip(&scores.confusion) {
        table.row(
            [name.to_owned()]
                .into_iter()
                .chain(counts.iter().map(u64::to_string)),
        );
    }
    (1..=MOST_CLASSES_PRINTED)
        .contains(&scores.confusion.len())
        .then_some(table)
}

fn column_table(scores: &OutputScores) -> Option<Table> {
    let mut table = Table::new(&["column", "mae", "rmse"], 1);
    for column in &scores.columns {
        table.row([
            column.name.clone(),
            format_figure(column.mae),
            format_figure(column.rmse),
        ]);
    }
    (!scores.columns.is_empty()).then_some(table)
}
