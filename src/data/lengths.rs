//! How long a set's texts are, so that short ones run in short programs and each token counts alike.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use super::permutation::{Permutation, mix};
use super::ports::Ports;
use super::source::Source;
use crate::model::Tokens;

/// The tokens that a program takes of each sample. `None` is the model's own input, whatever that holds.
pub type Length = Option<usize>;

/// Each is a program to compile and to keep.
const MOST_LENGTHS: usize = 4;
const LENGTH_STEP: usize = 8;

pub struct Lengths {
    model: Tokens,
    /// By sample.
    pub tokens: Vec<u32>,
    /// By sample, those that count in a decoder's loss. Empty for any other model.
    counted: Vec<f32>,
}

impl Lengths {
    pub fn new(model: Tokens) -> Self {
        Self {
            model,
            tokens: Vec::new(),
            counted: Vec::new(),
        }
    }

    /// Takes the samples in order.
    pub fn add(&mut self, source: &dyn Source, ports: &Ports, sample: &[f32]) -> Result<()> {
        let (
            index,
            Tokens {
                length,
                vocabulary,
                is_decoder,
                ..
            },
        ) = (self.tokens.len(), self.model);
        self.tokens
            .push(source.tokens(index)?.unwrap_or(length) as u32);
        if let Some((next, weights)) = ports
            .cut(sample)
            .nth(1)
            .filter(|_| is_decoder)
            .map(|label| label.split_at(length))
        {
            let is_id = |id: &f32| (0.0..vocabulary as f32).contains(id) && id.fract() == 0.0;
            ensure!(
                next.iter().all(is_id)
                    && weights.iter().all(|&weight| weight == 0.0 || weight == 1.0),
                "{}: the label must be {length} ids below {vocabulary}, and then {length} values of 0 or 1",
                source.name(index)?
            );
            self.counted.push(weights.iter().sum());
        }
        Ok(())
    }

    /// What makes the mean over these samples a mean over their tokens. `None` unless the label is tokens.
    pub fn weight(&self, samples: impl ExactSizeIterator<Item = usize>) -> Option<f32> {
        let count = samples.len() as f64;
        let counted: Option<f64> = samples
            .map(|index| self.counted.get(index).copied().map(f64::from))
            .sum();
        Some((count / counted?.max(1.0)) as f32)
    }

    /// The few lengths that leave the least padding, the longest first.
    pub fn buckets(&self, batch: usize) -> Vec<Length> {
        if !self.model.takes_any_length {
            return vec![None];
        }
        let mut counts = BTreeMap::new();
        for &tokens in &self.tokens {
            *counts
                .entry(
                    (tokens.max(1) as usize)
                        .next_multiple_of(LENGTH_STEP)
                        .min(self.model.length),
                )
                .or_insert(0u64) += 1;
        }
        let (lengths, mut up_to) = (
            Vec::from_iter(counts.keys().copied()),
            Vec::from_iter(counts.into_values()),
        );
        (1..up_to.len()).for_each(|place| up_to[place] += up_to[place - 1]);
        // For each length as the longest: the padded tokens of the samples up to it, and the lengths that give those.
        let alone = |top: usize| (up_to[top] * lengths[top] as u64, vec![Some(lengths[top])]);
        let mut best = Vec::from_iter((0..lengths.len()).map(alone));
        for _ in 1..MOST_LENGTHS.min(self.tokens.len().div_ceil(batch)) {
            let with_one_more = |top: usize| {
                let cost = |below: usize| {
                    (
                        best[below].0 + (up_to[top] - up_to[below]) * lengths[top] as u64,
                        below,
                    )
                };
                let cheapest = (0..top).map(cost).min();
                cheapest.map_or_else(
                    || alone(top),
                    |(cost, below)| (cost, [&[Some(lengths[top])], &best[below].1[..]].concat()),
                )
            };
            let finer = Vec::from_iter((0..lengths.len()).map(with_one_more));
            // Another program must save a twentieth.
            if finer[lengths.len() - 1].0 * 20 > best[lengths.len() - 1].0 * 19 {
                break;
            }
            best = finer;
        }
        best.pop().map_or(vec![None], |(_, lengths)| lengths)
    }

    /// Rearranges a random `order`, so that each whole batch has texts of one bucket, and the batches come at random.
    pub fn group(&self, order: &mut [usize], batch: usize, seed: u64) {
        let (buckets, whole) = (self.buckets(batch), order.len() / batch);
        let mut sorted = order[..whole * batch].to_vec();
        sorted.sort_by_key(|&index| shortest_for(&buckets, self.tokens[index] as usize));
        let batches = Permutation::new(whole, mix(&[seed, 1]));
        for (place, samples) in order.chunks_exact_mut(batch).enumerate() {
            samples.copy_from_slice(&sorted[batches.at(place) * batch..][..batch]);
        }
    }
}

/// Its place among `lengths`, which has the longest first.
pub fn shortest_for(lengths: &[Length], tokens: usize) -> usize {
    lengths
        .iter()
        .rposition(|length| length.is_none_or(|it| it >= tokens))
        .unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lengths(tokens: Vec<u32>) -> Lengths {
        let model = Tokens {
            vocabulary: 9,
            pad_id: 0,
            length: 500,
            longest: 500,
            is_decoder: false,
            takes_any_length: true,
        };
        Lengths {
            tokens,
            ..Lengths::new(model)
        }
    }

    #[test]
    fn one_long_text_does_not_lengthen_the_others() {
        let set = lengths([vec![7; 90], vec![30; 9], vec![499]].concat());
        assert_eq!(set.buckets(4), [Some(500), Some(32), Some(8)]);
        assert_eq!(set.buckets(100), [Some(500)]);
        assert_eq!(
            lengths([vec![100; 50], vec![110; 50]].concat()).buckets(4),
            [Some(112)]
        );
    }

    #[test]
    fn grouping_keeps_every_sample_and_mixes_few_batches() {
        let set = lengths((0..103).map(|index| [5, 50, 400][index % 3]).collect());
        let mut order = Vec::from_iter(0..103);
        set.group(&mut order, 4, 7);
        let is_mixed = |batch: &&[usize]| batch.iter().any(|index| index % 3 != batch[0] % 3);
        assert!(order.chunks_exact(4).filter(is_mixed).count() <= 2);
        assert!(!order[..100].is_sorted_by_key(|index| 2 - index % 3));
        order.sort();
        assert_eq!(order, Vec::from_iter(0..103));
    }
}
