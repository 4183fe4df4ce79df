//! What a model that has learnt nothing would score on the same samples.

use anyhow::Result;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::data::{Fitted, Set};
use crate::run::measure::{OutputScores, Target, Task};

#[derive(Serialize)]
pub struct Baseline {
    pub name: &'static str,
    #[serde(flatten)]
    pub figures: Map<String, Value>,
}

impl Baseline {
    /// The commonest class and the mean are those of this set, which no constant answer beats.
    pub fn of(
        target: &Target,
        scores: &OutputScores,
        set: &Set,
        fitted: &Fitted,
    ) -> Result<Option<Self>> {
        let counts = || scores.classes.iter().map(|class| class.samples as f64);
        let present = counts().filter(|&count| count > 0.0).count() as f64;
        let (name, mut figures) = match target.task {
            Task::Tokens => return Ok(None),
            Task::Regression { .. } => errors(target.label, set, fitted)?,
            Task::MultiLabel { width } => {
                let right = counts().map(|yes| yes.max(scores.rows as f64 - yes));
                (
                    "commonest answer",
                    vec![(
                        "accuracy",
                        right.sum::<f64>() / (scores.rows * width as u64) as f64,
                    )],
                )
            }
            _ => {
                let share = counts().fold(0.0, f64::max) / counts().sum::<f64>();
                (
                    "commonest class",
                    vec![
                        ("accuracy", share),
                        ("f1", 2.0 * share / (1.0 + share) / present),
                    ],
                )
            }
        };
        figures.extend(scores.iou.map(|_| ("iou", figures[0].1 / present)));
        figures.extend(scores.auc.map(|_| ("auc", 0.5)));
        let figures = figures
            .into_iter()
            .map(|(name, value)| (name.to_owned(), value.into()));
        Ok(Some(Self {
            name,
            figures: figures.collect(),
        }))
    }
}

fn errors(
    label: usize,
    set: &Set,
    fitted: &Fitted,
) -> Result<(&'static str, Vec<(&'static str, f64)>)> {
    let (places, mut means) = (fitted.last_values(), Vec::new());
    if places.is_none() {
        set.for_each_labelled(label, |_, values| {
            means.resize(values.len(), 0.0);
            means
                .iter_mut()
                .zip(values)
                .for_each(|(mean, &value)| *mean += f64::from(value) / set.len() as f64);
        })?;
    }
    let (mut absolute, mut squared, mut count) = (0.0, 0.0, 0.0);
    set.for_each_labelled(label, |inputs, values| {
        for (index, &value) in values.iter().enumerate() {
            let guess = places
                .as_ref()
                .map_or_else(|| means[index], |places| inputs[places[index]].into());
            let error: f64 = f64::from(value) - guess;
            (absolute, squared, count) =
                (absolute + error.abs(), squared + error * error, count + 1.0);
        }
    })?;
    let name = if places.is_some() {
        "last value"
    } else {
        "mean"
    };
    Ok((
        name,
        vec![
            ("mae", absolute / count),
            ("rmse", f64::sqrt(squared / count)),
        ],
    ))
}
