//! Measures how far an exported file is from the trained model, and which layers are to blame.

use std::collections::HashSet;

use anyhow::{Result, bail, ensure};
use serde::Serialize;

use super::agreement::{Rule, Tally};
use super::describe::Subject;
use super::layer_names::{as_list, written_name};
use super::runner::{Machine, Program, Values};
use super::samples::Samples;
use crate::data::Split;
use crate::engine::Inference;
use crate::formats::tflite;
use crate::formats::tflite::quantize::Recipe;
use crate::ir::{Op, Unary};
use crate::model::Model;
use crate::run::measure::{OutputScores, Scorer, Target, targets};

/// A float file may differ from the model by this share of an output's largest value.
const FLOAT_TOLERANCE: f32 = 1e-3;
/// The same for a model that rounds its activations to FP16, which the file does not.
const HALF_TOLERANCE: f32 = 3e-2;
const FLOAT_CHECK_SAMPLES: usize = 64;
/// Fewer samples do where each has as many outputs as a language model gives.
const FLOAT_CHECK_VALUES: usize = 1 << 25;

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
    /// An expected value that is NaN or infinite, with which nothing can be compared.
    pub not_finite: Option<f32>,
    squared_error: f64,
    squared_signal: f64,
}

impl Difference {
    fn add(&mut self, actual: &[f32], expected: &[f32]) {
        for (&actual, &expected) in actual.iter().zip(expected) {
            if expected.is_nan() || expected == f32::INFINITY {
                self.not_finite = Some(expected);
            }
            if expected.abs() >= SENTINEL && actual / expected.signum() >= SENTINEL {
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
    /// For each output of a quantized file, the share of its answers that have changed.
    changed: Vec<f64>,
}

impl Comparison {
    pub fn largest_difference(&self) -> f32 {
        self.differences
            .iter()
            .map(|it| it.largest)
            .fold(0.0, f32::max)
    }

    /// `split` is the set that was compared on; `None` for random inputs.
    pub fn in_words(&self, split: Option<Split>) -> String {
        let source = split.map_or("random inputs".to_owned(), |it| {
            format!("samples of the {it} set")
        });
        format!(
            "Read back and run on {} {source}: the largest difference from the trained model is {:.2e}",
            self.samples,
            self.largest_difference()
        )
    }

    /// The output with the largest share of changed answers, and that share.
    pub fn most_changed(&self) -> (usize, f64) {
        let shares = self.changed.iter().copied().enumerate();
        shares
            .max_by(|a, b| a.1.total_cmp(&b.1))
            .unwrap_or_default()
    }
}

/// What quantized files are measured against.
pub struct Reference {
    targets: Vec<Target>,
    /// For each output.
    rules: Vec<Rule>,
    /// A few batches: their inputs, and the trained model's outputs.
    batches: Vec<(Values, Values)>,
}

/// The change in the outputs when only these layers are quantized.
#[derive(Serialize)]
pub struct LayerLoss {
    /// As `--keep-float` takes them.
    pub layer: String,
    pub output_error: f64,
}

/// The trained model, ready to be compared with.
pub struct Judge<'a> {
    pub subject: &'a Subject<'a>,
    pub samples: Samples<'a>,
    pub inference: Inference,
}

impl Judge<'_> {
    pub fn reference(&self, machine: &mut Machine) -> Result<Reference> {
        let (subject, model) = (self.subject, self.subject.model);
        // A decoder's perplexity comes of its losses, and the file gives logits.
        let is_decoder = model.tokens.is_some_and(|it| it.is_decoder);
        let mut targets = match self.samples.set.as_ref().filter(|_| !is_decoder) {
            Some((_, set)) => targets(model, &subject.fitted.without_scaling(), set)?,
            None => Vec::new(),
        };
        targets
            .iter_mut()
            .for_each(|target| target.in_full(subject.fitted));
        let flops = model.layers.iter().map(|layer| layer.flops);
        let affordable = FLOPS_PER_GROUP / flops.fold(1, u64::saturating_add);
        let samples = affordable.clamp(2, SAMPLES_PER_GROUP) as usize;
        let (mut batches, mut labels) = (Vec::new(), vec![Vec::new(); model.outputs.len()]);
        self.samples.each(machine.rows, samples, |batch| {
            let mut expected = machine.run_model(subject, &self.inference, &batch.scaled)?;
            for (values, port) in expected.iter_mut().zip(&model.outputs) {
                values.truncate(batch.count * port.size());
            }
            for (values, label) in batch.labels.iter().zip(&model.labels) {
                labels[label.output].extend(values);
            }
            batches.push((batch.raw.clone(), expected));
            Ok(())
        })?;
        let rule = |(output, labels): (usize, &Vec<f32>)| {
            let target = targets
                .iter()
                .find(|it| model.labels[it.label].output == output);
            let values = Vec::from_iter(batches.iter().flat_map(|it| it.1[output].clone()));
            let size = model.outputs[output].size();
            Rule::new(target.map(|it| &it.task), size, &values, labels)
        };
        Ok(Reference {
            rules: labels.iter().enumerate().map(rule).collect(),
            targets,
            batches,
        })
    }

    /// Refuses a float file that does not compute what the model does.
    pub fn check_float(&self, machine: &mut Machine, program: &Program) -> Result<Comparison> {
        let model = self.subject.model;
        let most = (FLOAT_CHECK_VALUES / model.outputs[0].size()).clamp(2, FLOAT_CHECK_SAMPLES);
        let comparison = self.compare_program(machine, program, &self.samples, most, None)?;
        let rounds = self
            .subject
            .lower(1)?
            .nodes
            .iter()
            .any(|x| x.op == Op::Unary(Unary::RoundToHalf));
        check_match(
            model,
            &comparison,
            if rounds {
                HALF_TOLERANCE
            } else {
                FLOAT_TOLERANCE
            },
        )?;
        Ok(comparison)
    }

    /// With a `reference`, it also scores the outputs and counts the changed answers.
    pub fn compare(
        &self,
        machine: &mut Machine,
        file: &tflite::Model,
        on: &Samples,
        most_samples: usize,
        reference: Option<&Reference>,
    ) -> Result<Comparison> {
        let program = machine.compile_file(file, &[])?;
        self.compare_program(machine, &program, on, most_samples, reference)
    }

    fn compare_program(
        &self,
        machine: &mut Machine,
        program: &Program,
        on: &Samples,
        most_samples: usize,
        reference: Option<&Reference>,
    ) -> Result<Comparison> {
        let (subject, model) = (self.subject, self.subject.model);
        let targets = reference.map_or(&[][..], |it| &it.targets);
        let rules = reference.into_iter().flat_map(|it| &it.rules);
        let mut tallies: Vec<_> = rules.map(Tally::new).collect();
        let mut scorers: Vec<_> = targets.iter().map(|x| [x, x].map(Scorer::new)).collect();
        let mut differences = vec![Difference::default(); model.outputs.len()];
        let mut samples = 0;
        on.each(machine.rows, most_samples, |batch| {
            let expected = machine.run_model(subject, &self.inference, &batch.scaled)?;
            let actual = machine.run_file(subject, program, &batch.raw, &mut |_| {})?;
            let used = |output: usize| ..batch.count * model.outputs[output].size();
            for (output, difference) in differences.iter_mut().enumerate() {
                difference.add(&actual[output][used(output)], &expected[output]);
            }
            for (output, tally) in tallies.iter_mut().enumerate() {
                tally.add(&actual[output][used(output)], &expected[output]);
            }
            for (scorers, target) in scorers.iter_mut().zip(targets) {
                let output = model.labels[target.label].output;
                for (scorer, outputs) in scorers.iter_mut().zip([&expected, &actual]) {
                    scorer.add(
                        batch.count,
                        &outputs[output][used(output)],
                        &batch.labels[target.label],
                    );
                }
            }
            samples += batch.count;
            Ok(())
        })?;
        Ok(Comparison {
            samples,
            differences,
            scores: scorers.into_iter().map(|x| x.map(Scorer::finish)).collect(),
            changed: tallies.iter().map(Tally::share).collect(),
        })
    }

    /// The worst first.
    pub fn layer_losses(
        &self,
        machine: &mut Machine,
        reference: &Reference,
        recipe: &Recipe,
    ) -> Result<Vec<LayerLoss>> {
        let mut seen = HashSet::new();
        let layers = recipe.layers().map(written_name);
        let layers: Vec<_> = layers.filter(|&layer| seen.insert(layer)).collect();
        let mut losses = Vec::new();
        for group in layers.chunks(layers.len().div_ceil(MOST_GROUPS).max(1)) {
            let file = recipe.only(|layer| group.contains(&written_name(layer)))?;
            let program = machine.compile_file(&file, &[])?;
            let mut differences = vec![Difference::default(); self.subject.model.outputs.len()];
            for (inputs, expected) in &reference.batches {
                let actual = machine.run_file(self.subject, &program, inputs, &mut |_| {})?;
                for ((difference, actual), expected) in
                    differences.iter_mut().zip(actual).zip(expected)
                {
                    difference.add(&actual, expected);
                }
            }
            losses.push(LayerLoss {
                layer: as_list(group),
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

fn check_match(model: &Model, comparison: &Comparison, tolerance: f32) -> Result<()> {
    for (difference, port) in comparison.differences.iter().zip(&model.outputs) {
        if let Some(value) = difference.not_finite {
            bail!(
                "the trained model's `{}` gives {value}, so the export cannot be checked and \
                 nothing was written\nhelp: its weights are damaged, or a layer gets values \
                 outside its domain",
                port.name
            );
        }
        ensure!(
            difference.largest <= tolerance * difference.scale.max(0.01),
            "the export does not match the trained model, so nothing was written: \
             `{}` differs by up to {:.3e}, where its values reach {:.3e}",
            port.name,
            difference.largest,
            difference.scale
        );
    }
    Ok(())
}
