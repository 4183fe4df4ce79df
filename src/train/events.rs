//! What a run tells its caller as it goes.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Metric;
use crate::weights::Report;

pub enum Event<'a> {
    /// The starting weights came from a file that is not of exactly this model.
    Pretrained(&'a Report),
    /// A pass over a data set begins, `done` samples in.
    Pass {
        stage: Stage,
        done: usize,
        samples: usize,
    },
    /// The pass has come this far. `loss` is the mean so far, while training.
    Progress { done: usize, loss: Option<f64> },
    /// The epoch's files are saved. `best` tells whether it set a new record.
    Epoch { record: &'a EpochRecord, best: bool },
}

#[derive(Clone, Copy)]
pub enum Stage {
    CachingFrozenLayers,
    Training { epoch: usize },
    Evaluating,
    Predicting,
}

/// Takes a run's events. An error ends the run.
pub type Listener<'a> = &'a mut dyn FnMut(Event<'_>) -> anyhow::Result<()>;

/// The error with which a listener asks the run to save and stop.
#[derive(Debug)]
pub struct Interrupted;

impl fmt::Display for Interrupted {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("interrupted")
    }
}

impl std::error::Error for Interrupted {}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EpochRecord {
    /// From 1.
    pub epoch: usize,
    /// Since the start of the run.
    pub steps: u64,
    pub train_loss: f64,
    /// `valid_loss`, `valid_accuracy` and so on.
    #[serde(flatten)]
    pub validation: Map<String, Value>,
    /// None in a checkpoint, whose bytes must not depend on the clock.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub train_seconds: Option<f64>,
    /// Whether the step limit cut the epoch short.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub partial: bool,
}

impl EpochRecord {
    pub fn valid(&self, metric: Metric) -> Option<f64> {
        self.validation.get(&format!("valid_{metric}"))?.as_f64()
    }
}
