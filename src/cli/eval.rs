//! `trainer eval`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use serde_json::Value;

use super::Globals;
use super::load::WeightArgs;
use super::output::{Table, print_json, print_line};
use super::progress::Progress;
use crate::cpu::Engine;
use crate::data::{Fitted, Set, Split};
use crate::model::Model;
use crate::train::{self, Evaluation, Evaluator, OutputScores, format_figure};

pub const EXAMPLES: &str = "\
Examples:
  trainer eval                                 The best weights of ./model.ini
  trainer eval net.ini --weights net.bin --split valid
  trainer eval --set test_set.type=csv --set test_set.path=new.csv --json";

/// A larger confusion matrix does not fit a terminal; `--json` and the report have it.
const MOST_CLASSES_PRINTED: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    /// The model file
    #[arg(default_value = "model.ini")]
    model: PathBuf,
    #[command(flatten)]
    weights: WeightArgs,
    /// The set to measure on [default: test, else valid]
    #[arg(long)]
    split: Option<Split>,
}

pub fn run(args: Args, globals: &Globals) -> Result<()> {
    let (model, chosen) = args.weights.open(&args.model, globals)?.frozen().choose()?;
    let (split, set) = open_set(&model, &chosen.metadata.fitted, args.split)
        .map_err(|error| chosen.first_cause(&model, error))?;
    let options = train::options(&model, &chosen.metadata.fitted, globals.threads())?;
    let mut evaluator = Evaluator::new(&model, &chosen.metadata.fitted, set, &options)?;
    let store = chosen.load(&model)?;
    let mut engine = Engine::new(globals.threads())?;
    let evaluation = evaluator.run(
        &model,
        &mut engine,
        &store,
        &mut Progress::listener(globals),
    )?;
    if !evaluation.loss.is_finite() {
        bail!(
            "the loss on the {split} set is {}: these weights overflow on this data",
            evaluation.loss
        );
    }
    match globals.json {
        true => print_json(&as_json(split, &evaluation)?),
        false => print_text(split, &evaluation),
    }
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

fn print_text(split: Split, evaluation: &Evaluation) -> Result<()> {
    print_line(format_args!(
        "{} samples of the {split} set",
        evaluation.samples
    ))?;
    print_line(format_args!(
        "{:12}{}",
        "loss",
        format_figure(evaluation.loss)
    ))?;
    for scores in &evaluation.outputs {
        if evaluation.outputs.len() > 1 {
            print_line(format_args!("\n[{}]", scores.output))?;
        }
        let figures = [
            ("accuracy", scores.accuracy),
            ("exact_match", scores.exact_match),
            ("f1", scores.f1),
            ("mae", scores.mae),
            ("rmse", scores.rmse),
        ];
        for (name, value) in figures {
            if let Some(value) = value {
                print_line(format_args!("{name:12}{}", format_figure(value)))?;
            }
        }
        let tables = [
            class_table(scores),
            confusion_table(scores),
            column_table(scores),
        ];
        for table in tables.into_iter().flatten() {
            print_line(format_args!("\n{table}"))?;
        }
    }
    Ok(())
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
