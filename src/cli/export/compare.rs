//! Measures how far an exported file is from the trained model, and which layers are to blame.

use anyhow::Result;
use serde::Serialize;

use super::describe::Subject;
use super::quantizer::Quantizer;
use super::runner::{Machine, Values};
use super::samples::Samples;
use crate::cpu::Inference;
use crate::tflite;
use crate::train::{self, OutputScores, Scorer};
use crate::weights::Store;

/// Each layer's loss takes a run of the model, so past this many, neighbours are measured together.
const MOST_GROUPS: usize = 32;
/// A large model is run on fewer samples, to keep each run within this much work.
const SAMPLES_PER_GROUP: u64 = 64;
const FLOPS_PER_GROUP: u64 = 10_000_000_000;
/// Values this large stand for "never", as a masked score does, and say nothing about scale.
const SENTINEL: f32 = 1e30;

/// The difference between two series of values.
#[derive(Clone, Copy, Default)]
pub struct Difference {
    pub largest: f32,
    /// The size of the largest expected value.
    pub scale: f32,
    squared_error: f64,
    squared_signal: f64,
}

impl Difference {
    fn add(&mut self, actual: &[f32], expected: &[f32]) {
        for (&actual, &expected) in actual.iter().zip(expected) {
            let both_nan = actual.is_nan() && expected.is_nan();
            if both_nan || (expected.abs() >= SENTINEL && actual / expected.signum() >= SENTINEL) {
                continue;
            }
            let error = (actual - expected).abs();
            let error = if error.is_nan() { f32::INFINITY } else { error };
            self.largest = self.largest.max(error);
            self.squared_error += f64::from(error).powi(2);
            if expected.abs() < SENTINEL {
                self.scale = self.scale.max(expected.abs());
                self.squared_signal += f64::from(expected).powi(2);
            }
        }
    }

    /// The root mean square of the error, as a share of that of the expected values.
    fn relative(self) -> f64 {
        (self.squared_error / self.squared_signal.max(f64::MIN_POSITIVE)).sqrt()
    }
}

pub struct Comparison {
    pub samples: usize,
    /// For each of the model's outputs.
    pub differences: Vec<Difference>,
    /// For each label: the trained model's, then the file's.
    pub scores: Vec<[OutputScores; 2]>,
}

/// The change in the outputs when only these layers are quantized.
#[derive(Serialize)]
pub struct LayerLoss {
    pub layer: String,
    pub output_error: f64,
}

/// The trained model, ready to be compared with.
pub struct Judge<'a> {
    pub subject: &'a Subject<'a>,
    pub samples: Samples<'a>,
    pub inference: Inference,
    pub store: &'a Store,
}

impl Judge<'_> {
    pub fn compare(
        &self,
        machine: &mut Machine,
        file: &tflite::Model,
        most_samples: usize,
        with_scores: bool,
    ) -> Result<Comparison> {
        let (subject, model) = (self.subject, self.subject.model);
        let program = machine.compile_file(file, &[])?;
        let targets = match &self.samples.set {
            Some((_, set)) if with_scores => {
                train::targets(model, &subject.fitted.without_scaling(), set)?
            }
            _ => Vec::new(),
        };
        let mut scorers: Vec<_> = targets.iter().map(|x| [x, x].map(Scorer::new)).collect();
        let mut differences = vec![Difference::default(); model.outputs.len()];
        let mut samples = 0;
        self.samples.each(machine.rows, most_samples, |batch| {
            let expected =
                machine.run_model(subject, &self.inference, self.store, &batch.scaled)?;
            let actual = machine.run_file(subject, &program, &batch.raw, &mut |_| {})?;
            let used = |output: usize| ..batch.count * model.outputs[output].size();
            for (output, difference) in differences.iter_mut().enumerate() {
                difference.add(&actual[output][used(output)], &expected[output]);
            }
            for (scorers, target) in scorers.iter_mut().zip(&targets) {
                let output = model.labels[target.label].output;
                for (scorer, outputs) in scorers.iter_mut().zip([&expected, &actual]) {
                    scorer.add(&outputs[output][used(output)], &batch.labels[target.label]);
                }
            }
            samples += batch.count;
            Ok(())
        })?;
        Ok(Comparison {
            samples,
            differences,
            scores: scorers.into_iter().map(|x| x.map(Scorer::finish)).collect(),
        })
    }

    /// The worst first.
    pub fn layer_losses(
        &self,
        machine: &mut Machine,
        quantizer: &Quantizer,
    ) -> Result<Vec<LayerLoss>> {
        let layers = quantizer.layers();
        let flops = self.subject.model.layers.iter().map(|layer| layer.flops);
        let affordable = FLOPS_PER_GROUP / flops.fold(1, u64::saturating_add);
        let samples = affordable.clamp(2, SAMPLES_PER_GROUP) as usize;
        let mut batches: Vec<(usize, Values, Values)> = Vec::new();
        self.samples.each(machine.rows, samples, |batch| {
            let expected =
                machine.run_model(self.subject, &self.inference, self.store, &batch.scaled)?;
            batches.push((batch.count, batch.raw.clone(), expected));
            Ok(())
        })?;
        let mut losses = Vec::new();
        for group in layers.chunks(layers.len().div_ceil(MOST_GROUPS).max(1)) {
            let program = machine.compile_file(&quantizer.only(group)?, &[])?;
            let mut differences = vec![Difference::default(); self.subject.model.outputs.len()];
            for (count, inputs, expected) in &batches {
                let actual = machine.run_file(self.subject, &program, inputs, &mut |_| {})?;
                for ((difference, actual), expected) in
                    differences.iter_mut().zip(actual).zip(expected)
                {
                    difference.add(&actual[..actual.len() / machine.rows * count], expected);
                }
            }
            losses.push(LayerLoss {
                layer: match group {
                    [first, .., last] => format!("{first} to {last}"),
                    _ => group.concat(),
                },
                output_error: differences
                    .iter()
                    .map(|it| it.relative())
                    .fold(0.0, f64::max),
            });
        }
        losses.sort_by(|a, b| b.output_error.total_cmp(&a.output_error));
        Ok(losses)
    }
}
