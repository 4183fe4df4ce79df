//! The values that a float model's tensors take, from which int8 gets its ranges.

use std::collections::{BTreeMap, HashMap};

use super::Range;
use super::ends::Front;
use crate::formats::tflite::format::{Model, Type};

/// Spikes are at most one value in so many, and typically this many times as large as any other.
const VALUES_PER_SPIKE: u64 = 50;
const SPIKE_GAP: f32 = 4.0;
/// Dropping so many bits of a float leaves its size to a quarter of an octave.
const DROPPED_BITS: u32 = 21;
const SIZES: usize = 1 << (31 - DROPPED_BITS);

pub struct Calibration {
    /// The tensors whose values `include` takes.
    pub watched: Vec<usize>,
    /// How many of the last inputs, and of the last outputs, are state.
    pub(super) states: usize,
    tensors: Vec<Histogram>,
    /// For each index along the last axis, of the tensors whose columns may get scales of their own.
    columns: HashMap<usize, Vec<Histogram>>,
}

impl Calibration {
    pub fn new(model: &Model, states: usize) -> Self {
        let inputs = model.inputs.iter().map(|input| input.tensor);
        let results = model.operators.iter().flat_map(|op| op.outputs.clone());
        let is_float = |&tensor: &usize| model.tensors[tensor].kind == Type::FLOAT32;
        let columns = |input| {
            let front = Front::of(model, input);
            let (_, filter) = front.product(model)?;
            let count = *model.tensors[filter].shape.last()?;
            Some((front.end(), vec![Histogram::default(); count]))
        };
        Self {
            watched: inputs.chain(results).filter(is_float).collect(),
            states,
            tensors: vec![Histogram::default(); model.tensors.len()],
            columns: (0..model.inputs.len() - states)
                .filter_map(columns)
                .collect(),
        }
    }

    /// Takes the values of some samples, for each watched tensor.
    pub fn include(&mut self, values: &[&[f32]]) {
        for (tensor, values) in self.watched.iter().zip(values) {
            self.tensors[*tensor].include(values);
            if let Some(columns) = self.columns.get_mut(tensor) {
                let count = columns.len();
                for (index, column) in columns.iter_mut().enumerate() {
                    let own = values.iter().skip(index).step_by(count);
                    column.include(&Vec::from_iter(own.copied()));
                }
            }
        }
    }

    pub fn has_spikes(&self) -> bool {
        let mut all = self.tensors.iter().chain(self.columns.values().flatten());
        all.any(|histogram| histogram.bound_without_spikes().is_some())
    }

    /// For each tensor.
    pub(super) fn ranges(&self, headroom: Option<f32>) -> Vec<Range> {
        let ranges = self.tensors.iter().map(|it| it.range(headroom));
        ranges.collect()
    }

    pub(super) fn column_ranges(&self, tensor: usize, headroom: Option<f32>) -> Vec<Range> {
        let columns = self.columns.get(&tensor).into_iter().flatten();
        columns.map(|it| it.range(headroom)).collect()
    }
}

#[derive(Clone, Default)]
struct Histogram {
    range: Range,
    /// How many values there were of each size, other than 0.
    counts: BTreeMap<u32, u64>,
    /// The first three different values. With only two, the rare one is a flag and no spike.
    kinds: Vec<f32>,
}

impl Histogram {
    fn include(&mut self, values: &[f32]) {
        self.range.include(values);
        let mut counts = [0u32; SIZES];
        for value in values {
            counts[(value.abs().to_bits() >> DROPPED_BITS) as usize] += 1;
            if self.kinds.len() < 3 && !self.kinds.contains(value) {
                self.kinds.push(*value);
            }
        }
        for (size, count) in (0..).zip(counts).skip(1).filter(|&(_, count)| count > 0) {
            *self.counts.entry(size).or_default() += u64::from(count);
        }
    }

    fn range(&self, headroom: Option<f32>) -> Range {
        let bound = headroom.and_then(|headroom| Some(headroom * self.bound_without_spikes()?));
        bound.map_or(self.range, |bound| self.range.within(bound))
    }

    /// Spikes stand apart from the rest. A heavy tail thins out by degrees, and has none.
    fn bound_without_spikes(&self) -> Option<f32> {
        if self.kinds.len() < 3 || !self.range.width().is_finite() {
            return None;
        }
        // Each size's upper end and the number of values above it, from the largest down.
        let mut above = 0;
        let steps = self.counts.iter().rev().map(|(size, count)| {
            above += count;
            (f32::from_bits((size + 1) << DROPPED_BITS), above - count)
        });
        let steps: Vec<_> = steps.collect();
        let stands_apart = |&&(end, larger): &&(f32, u64)| {
            let middle = steps.iter().rfind(|step| 2 * step.1 < larger);
            middle.is_some_and(|middle| middle.0 >= SPIKE_GAP * end)
        };
        let most = (above / VALUES_PER_SPIKE).max(1);
        let few = steps.iter().take_while(|step| step.1 <= most);
        let (end, _) = few.filter(stands_apart).last()?;
        // The largest of the ordinary values may have been counted among them.
        steps.iter().map(|step| step.0).find(|&it| it <= 2.0 * end)
    }
}

#[cfg(test)]
mod tests {
    use super::Histogram;

    fn bound(value: impl Fn(f32) -> f32, more: &[f32]) -> Option<f32> {
        let mut histogram = Histogram::default();
        let shares = (0..2000).map(|index| (index as f32 + 0.5) / 2000.0);
        histogram.include(&Vec::from_iter(shares.map(value)));
        histogram.include(more);
        histogram.bound_without_spikes()
    }

    #[test]
    fn spikes_of_any_size_and_sign_are_cut_just_above_the_rest() {
        for spikes in [&[9.0][..], &[-1e30], &[12.0, -30.0, 90.0, 250.0, 4000.0]] {
            assert_eq!(bound(|share| 2.0 * share - 1.0, spikes), Some(1.0));
        }
    }

    #[test]
    fn heavy_tails_flags_and_frequent_events_are_no_spikes() {
        assert_eq!(bound(|share| share.powf(-0.7), &[]), None);
        assert_eq!(bound(|_| -0.05, &[20.0; 5]), None);
        assert_eq!(bound(|_| 0.0, &[3.0, 4.0, 5.0]), None);
        assert_eq!(bound(|share| share, &[50.0; 100]), None);
    }
}
