//! How a run ended.

use std::fmt;

use anyhow::Result;
use serde_json::{Map, Value};

use crate::data::{Set, Split};
use crate::run::measure::{Evaluation, Mistake};
use crate::run::record::EpochRecord;
use crate::run::wording::{Worded, event_json, format_figure};

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Finished,
    EarlyStopping,
    MaxSteps,
    Interrupted,
    Diverged,
}

impl fmt::Display for Ending {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Finished => "Finished",
            Self::EarlyStopping => "Stopped early for want of a new best",
            Self::MaxSteps => "Reached the step limit",
            Self::Interrupted => "Interrupted",
            Self::Diverged => "Diverged",
        })
    }
}

pub struct Outcome {
    pub ending: Ending,
    /// Those finished.
    pub epochs: usize,
    pub steps: u64,
    pub last_record: Option<EpochRecord>,
    pub best_epoch: Option<usize>,
    /// Only of a run that came to its end.
    pub measured: Option<Measured>,
}

/// The weights that `eval` would take, on the set that it would take.
pub struct Measured {
    pub epoch: usize,
    pub split: Split,
    pub evaluation: Evaluation,
    /// The set, and the worst of its samples.
    #[cfg_attr(not(feature = "reports"), expect(dead_code))]
    pub mistakes: (Set, Vec<Mistake>),
}

impl Outcome {
    pub fn summary(&self) -> String {
        let plural = |count: u64| if count == 1 { "" } else { "s" };
        let Self {
            ending,
            epochs,
            steps,
            ..
        } = self;
        format!(
            "{ending} after {epochs} epoch{} and {steps} step{}",
            plural(*epochs as u64),
            plural(*steps)
        )
    }
}

impl Outcome {
    pub fn worded(&self) -> Result<Worded> {
        let line = |measured: &Measured| {
            let metrics = measured.evaluation.metrics();
            let metrics = Vec::from_iter(
                metrics.map(|(metric, value)| format!("{metric} {}", format_figure(value))),
            );
            let (epoch, split) = (measured.epoch, measured.split);
            let title = if self.best_epoch == Some(epoch) {
                "best"
            } else {
                "last"
            };
            format!(
                "{title} epoch {epoch} on the {split} set: {}",
                metrics.join("  ")
            )
        };
        Ok(Worded {
            text: self.measured.as_ref().map(line).unwrap_or_default(),
            json: event_json("done", &final_keys(self)?),
        })
    }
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
