//! How a run ended.

use std::fmt;

use super::{EpochRecord, Evaluation};
use crate::cpu::StepProfile;
use crate::data::Split;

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
    /// Totals, and the number of steps that they cover.
    pub profile: Option<(Vec<StepProfile>, u64)>,
}

/// The weights that `eval` would take, on the set that it would take.
pub struct Measured {
    pub epoch: usize,
    pub split: Split,
    pub evaluation: Evaluation,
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
