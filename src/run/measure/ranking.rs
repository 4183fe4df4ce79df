//! How well a score sets one class apart from the rest, at every threshold, in memory that does not grow with the samples.

/// Steps are even in a probability's logit, or a score's logarithm, up to this far from 0.
const REACH: f64 = 18.0;

#[derive(Clone, Debug)]
pub struct Ranking {
    pub class: usize,
    /// For each step, the samples of other classes and of this one.
    pub counts: Vec<[u64; 2]>,
    is_probability: bool,
}

/// What comes of saying yes from a threshold on.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct Cut {
    pub threshold: f32,
    pub precision: f64,
    pub recall: f64,
}

impl Ranking {
    pub fn new(class: usize, steps: usize, is_probability: bool) -> Self {
        Self {
            class,
            counts: vec![[0; 2]; steps],
            is_probability,
        }
    }

    pub fn add(&mut self, score: f32, is_of_class: bool) {
        let (score, steps) = (f64::from(score), self.counts.len());
        let odds = if self.is_probability {
            score / (1.0 - score).max(0.0)
        } else {
            score
        };
        let step = ((odds.ln() / REACH + 1.0) / 2.0 * steps as f64) as usize;
        self.counts[step.min(steps - 1)][usize::from(is_of_class)] += 1;
    }

    /// The least score in a step.
    fn start_of(&self, step: usize) -> f32 {
        let odds = ((2.0 * step as f64 / self.counts.len() as f64 - 1.0) * REACH).exp();
        match step {
            0 => 0.0,
            _ if self.is_probability => (odds / (1.0 + odds)) as f32,
            _ => odds as f32,
        }
    }

    fn totals(&self) -> [f64; 2] {
        [0, 1].map(|side| self.counts.iter().map(|it| it[side]).sum::<u64>() as f64)
    }

    /// From the top down, each step that has samples, and the counts in it and above.
    fn above(&self) -> impl Iterator<Item = (usize, [f64; 2])> {
        let filled = self
            .counts
            .iter()
            .enumerate()
            .rev()
            .filter(|(_, it)| **it != [0; 2]);
        filled.scan([0.0; 2], |sums, (step, counts)| {
            *sums = [0, 1].map(|side| sums[side] + counts[side] as f64);
            Some((step, *sums))
        })
    }

    /// The chance that a sample of the class scores higher than another, if there are both.
    pub fn auc(&self) -> Option<f64> {
        let [others, own] = self.totals();
        let wins = self.above().map(|(step, [_, above])| {
            let [others, own] = self.counts[step].map(|it| it as f64);
            others * (above - own / 2.0)
        });
        (others * own > 0.0).then(|| wins.sum::<f64>() / (others * own))
    }

    /// From the highest threshold to the lowest.
    pub fn cuts(&self) -> impl Iterator<Item = Cut> {
        let [_, own] = self.totals();
        self.above().map(move |(step, [false_alarms, found])| Cut {
            threshold: self.start_of(step),
            precision: found / (found + false_alarms),
            recall: found / own,
        })
    }

    /// The lowest threshold that at most this share of the other samples reach, if there are any.
    pub fn threshold_for(&self, false_alarm_rate: f64) -> Option<f32> {
        let allowed = false_alarm_rate * self.totals()[0];
        let (step, _) = self
            .above()
            .find(|(_, [false_alarms, _])| *false_alarms > allowed)?;
        Some(self.start_of(step + 1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_area_counts_pairs_and_thresholds_part_the_samples() {
        let mut ranking = Ranking::new(1, 1 << 14, true);
        for (score, is_of_class) in [
            (0.0, false),
            (0.4, false),
            (0.35, true),
            (0.4, true),
            (1.0, true),
        ] {
            ranking.add(score, is_of_class);
        }
        assert_eq!(ranking.auc(), Some(4.5 / 6.0));
        let cut = ranking.cuts().nth(2).unwrap();
        assert!(
            (0.349..=0.35).contains(&cut.threshold) && (cut.precision, cut.recall) == (0.75, 1.0)
        );
        assert!((0.4..0.401).contains(&ranking.threshold_for(0.1).unwrap()));
        assert!(ranking.threshold_for(0.5).unwrap() < 1e-6);
    }
}
