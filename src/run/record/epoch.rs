//! What is measured of one epoch.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::run::measure::Metric;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EpochRecord {
    /// From 1.
    pub epoch: usize,
    /// Since the start of the run.
    pub steps: u64,
    pub train_loss: f64,
    /// Of texts, without padding.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens: Option<u64>,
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
