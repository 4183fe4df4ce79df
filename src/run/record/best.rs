//! Which epoch is the best.

use serde::{Deserialize, Serialize};

use super::epoch::EpochRecord;
use crate::run::measure::Metric;

impl Metric {
    /// Lower is better, and the loss breaks ties.
    fn rank(self, record: &EpochRecord) -> Option<(f64, f64)> {
        let loss = record.valid(Self::Loss)?;
        let rank = record
            .valid(self)
            .map_or(f64::MAX, |value| self.cost(value));
        Some((rank, loss))
    }
}

/// The epoch that `best.safetensors` holds.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Best {
    pub epoch: usize,
    rank: (f64, f64),
    /// Whether the run's first validation found a rare class.
    #[serde(default)]
    has_rare_class: bool,
}

impl Best {
    /// The new best, if `record` was validated and beats `best`. `chosen` is the user's metric.
    pub fn improved(
        best: Option<Self>,
        record: &EpochRecord,
        chosen: Option<Metric>,
        has_rare_class: bool,
    ) -> Option<Self> {
        let has_rare_class = best.map_or(has_rare_class, |best| best.has_rare_class);
        // Accuracy would favour an epoch that never names the rare class.
        let usual = if has_rare_class {
            Metric::F1
        } else {
            Metric::Accuracy
        };
        let usual = record.valid(usual).map_or(Metric::Loss, |_| usual);
        let (epoch, rank) = (record.epoch, chosen.unwrap_or(usual).rank(record)?);
        let beaten = best.is_none_or(|best| rank < best.rank);
        beaten.then_some(Self {
            epoch,
            rank,
            has_rare_class,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn best_epoch(metric: Metric, epochs: &[(f64, f64)]) -> usize {
        let mut best = None;
        for (index, (accuracy, loss)) in epochs.iter().enumerate() {
            let record = serde_json::json!({
                "epoch": index + 1, "steps": 1, "train_loss": 1.0,
                "valid_accuracy": accuracy, "valid_loss": loss,
            });
            let record = serde_json::from_value(record).unwrap();
            best = Best::improved(best, &record, Some(metric), false).or(best);
        }
        best.unwrap().epoch
    }

    #[test]
    fn the_metric_decides_and_the_loss_breaks_ties() {
        let epochs = [(0.5, 0.1), (0.9, 0.4), (0.9, 0.3), (0.9, 0.3), (0.8, 0.2)];
        assert_eq!(best_epoch(Metric::Accuracy, &epochs), 3);
        assert_eq!(best_epoch(Metric::Loss, &epochs), 1);
    }
}
