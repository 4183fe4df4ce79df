//! `eval`: how well trained weights do on a set.

mod baseline;
mod tables;
mod threshold;

use anyhow::{Context, Result, bail};
use serde_json::{Map, Value, json};

use super::events::Listener;
use super::job::Job;
use super::measure::{Evaluation, Evaluator, engine_options};
use super::wording::{Worded, format_figure};
use crate::data::{Fitted, Set, Split};
use crate::model::Model;
use baseline::Baseline;
use threshold::Threshold;

pub use threshold::Goal;

/// What to measure on, and what else to find.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EvalOptions {
    /// By default the test set, else the validation set.
    pub split: Option<Split>,
    /// Find the threshold that reaches this: on `split` if that is given, else on the validation set.
    pub goal: Option<Goal>,
    /// The class that the threshold is for.
    pub class: Option<String>,
}

pub fn evaluate(job: &Job, wishes: &EvalOptions, listener: Listener) -> Result<Worded> {
    let (model, chosen) = job.open()?.frozen().choose()?;
    let mut learner = job.options.learner(Some(&model))?;
    let fitted = &chosen.metadata.fitted;
    let (split, set) = open_set(&model, fitted, wishes.split)
        .map_err(|error| chosen.first_cause(&model, error))?;
    let mut measure = |set: &Set| {
        let options = engine_options(&model, fitted, job.options.for_engine()?)?;
        let mut evaluator = Evaluator::alone(&*learner.engine, &model, fitted, set, &options)?;
        evaluator
            .targets
            .iter_mut()
            .for_each(|target| target.in_full(fitted));
        chosen.load(&mut learner, &model)?;
        anyhow::Ok((
            evaluator.run(&model, &mut learner, listener)?,
            evaluator.targets,
        ))
    };
    let (evaluation, targets) = measure(&set)?;
    if !evaluation.loss.is_finite() {
        bail!(
            "the loss on the {split} set is {}: these weights overflow on this data",
            evaluation.loss
        );
    }
    let baselines = targets
        .iter()
        .zip(&evaluation.outputs)
        .map(|(target, scores)| Baseline::of(target, scores, &set, fitted));
    let baselines = baselines.collect::<Result<Vec<_>>>()?;
    let (mut text, mut json) = (
        as_text(split, &evaluation, &baselines),
        as_json(split, &evaluation, &baselines)?,
    );
    if let Some(goal) = wishes.goal {
        // Chosen on the test set, it would flatter its own figures there.
        let valid = match (wishes.split, split) {
            (None, Split::Test) => Set::open(&model, Split::Valid, fitted)?
                .map(|set| measure(&set))
                .transpose()?,
            _ => None,
        };
        let (on, chosen) = valid
            .as_ref()
            .map_or((split, &evaluation), |it| (Split::Valid, &it.0));
        let scores = chosen
            .outputs
            .first()
            .zip(evaluation.outputs.first())
            .context("this model gives no classes")?;
        let threshold = Threshold::find(goal, wishes.class.as_deref(), (on, scores.0), scores.1)?;
        text += &format!("\n\n{threshold}");
        json["decision"] = json!(threshold);
    }
    Ok(Worded { text, json })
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
fn as_json(split: Split, evaluation: &Evaluation, baselines: &[Option<Baseline>]) -> Result<Value> {
    let mut keys = evaluation.figures("");
    keys.insert("samples".into(), evaluation.samples.into());
    keys.insert("split".into(), split.to_string().into());
    let mut outputs = Vec::new();
    for (scores, baseline) in evaluation.outputs.iter().zip(baselines) {
        let mut own: Map<_, _> = serde_json::from_value(json!(scores))?;
        own.extend(baseline.iter().map(|it| ("baseline".to_owned(), json!(it))));
        outputs.push(own);
    }
    match outputs.len() {
        0 | 1 => keys.extend(outputs.into_iter().flatten()),
        _ => keys.extend([("outputs".into(), json!(outputs))]),
    }
    Ok(keys.into())
}

fn as_text(split: Split, evaluation: &Evaluation, baselines: &[Option<Baseline>]) -> String {
    let mut text = format!("{} samples of the {split} set", evaluation.samples);
    let loss = Some(evaluation.loss).filter(|_| evaluation.outputs.len() == 1);
    if loss.is_none() {
        text += &format!("\nloss  {}", format_figure(evaluation.loss));
    }
    for (scores, baseline) in evaluation.outputs.iter().zip(baselines) {
        if loss.is_none() {
            text += &format!("\n\n[{}]", scores.output);
        }
        text += &format!(
            "\n{}",
            tables::tables(loss, scores, baseline.as_ref()).join("\n\n")
        );
    }
    text
}
