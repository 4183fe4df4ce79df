//! Measures a model on a labelled set.

use anyhow::{Result, ensure};
use serde_json::{Map, Value};

use super::memory::within_memory;
use super::programs::Lowering;
use super::{Feed, Listener, Metric, OutputScores, Pass, Scorer, Stage, Target, Task};
use crate::compile::Options;
use crate::cpu::{Demand, Engine};
use crate::data::{Affine, Fitted, Set};
use crate::layers::{Loss, Mode};
use crate::model::{Label, Model, Port};
use crate::weights::Store;

#[derive(Clone, Debug)]
pub struct Evaluation {
    pub loss: f64,
    pub samples: usize,
    /// In the order of the labels.
    pub outputs: Vec<OutputScores>,
}

impl Evaluation {
    /// The metrics that apply, each from the first output that has it.
    pub fn metrics(&self) -> impl Iterator<Item = (Metric, f64)> {
        let first = |score: fn(&OutputScores) -> Option<f64>| self.outputs.iter().find_map(score);
        Metric::ALL.into_iter().filter_map(move |metric| {
            let value = match metric {
                Metric::Loss => Some(self.loss),
                Metric::Accuracy => first(|scores| scores.accuracy),
                Metric::F1 => first(|scores| scores.f1),
                Metric::Mae => first(|scores| scores.mae),
                Metric::Rmse => first(|scores| scores.rmse),
            };
            Some((metric, value?))
        })
    }

    /// Of the output that the accuracy comes from.
    pub fn has_rare_class(&self) -> bool {
        let scores = self.outputs.iter().find(|scores| scores.accuracy.is_some());
        scores.is_some_and(|scores| scores.has_rare_class)
    }

    /// The metrics as JSON, with `prefix` before each name.
    pub fn figures(&self, prefix: &str) -> Map<String, Value> {
        let entry = |(metric, value): (Metric, f64)| (format!("{prefix}{metric}"), value.into());
        self.metrics().map(entry).collect()
    }
}

/// A set, and the program that measures a model on it.
pub struct Evaluator {
    feed: Feed,
    pub(super) targets: Vec<Target>,
    pass: Pass,
}

impl Evaluator {
    pub fn new(model: &Model, fitted: &Fitted, set: Set, options: &Options) -> Result<Self> {
        let lowering = Lowering::whole(model, Mode::Eval);
        let rows = model.settings.batch_size;
        let compile = |options: &_| {
            Self::with_lowering(&lowering, fitted, Feed::new(set.clone()), rows, options)
        };
        within_memory(options, compile, |evaluator| evaluator.demands().collect())
    }

    pub(super) fn demands(&self) -> impl Iterator<Item = Demand> {
        self.pass.demands().chain(self.feed.demands())
    }

    pub(super) fn with_lowering(
        lowering: &Lowering,
        fitted: &Fitted,
        feed: Feed,
        most_rows: usize,
        options: &Options,
    ) -> Result<Self> {
        let model = lowering.model;
        require_loss(model)?;
        let lower = |rows| lowering.rest(rows);
        Ok(Self {
            pass: Pass::compile(&lower, most_rows, feed.set.len(), &model.weights, options)?,
            targets: targets(model, fitted, &feed.set)?,
            feed,
        })
    }

    pub fn run(
        &mut self,
        model: &Model,
        engine: &mut Engine,
        store: &Store,
        listener: Listener,
    ) -> Result<Evaluation> {
        self.feed.prepare(engine, store, listener)?;
        let mut scorers: Vec<_> = self.targets.iter().map(Scorer::new).collect();
        let mut loss_sum = 0.0;
        self.pass.run(
            engine,
            store,
            &self.feed,
            Stage::Evaluating,
            listener,
            |samples, results| {
                loss_sum += f64::from(results[0][0]) * samples.len() as f64;
                let (outputs, labels) = results[1..].split_at(model.outputs.len());
                for (scorer, target) in scorers.iter_mut().zip(&self.targets) {
                    scorer.add(
                        outputs[model.labels[target.label].output],
                        labels[target.label],
                    );
                }
                Ok(())
            },
        )?;
        let samples = self.feed.set.len();
        Ok(Evaluation {
            loss: loss_sum / samples as f64,
            samples,
            outputs: scorers.into_iter().map(Scorer::finish).collect(),
        })
    }
}

pub fn require_loss(model: &Model) -> Result<()> {
    ensure!(
        !model.labels.is_empty(),
        "{} has no loss\nhelp: add `loss = cross` or `loss = mse` to [Model]",
        model.path.display()
    );
    Ok(())
}

/// What to measure of each output whose label means something.
pub fn targets(model: &Model, fitted: &Fitted, set: &Set) -> Result<Vec<Target>> {
    let mut targets = Vec::new();
    for (label, Label { port, loss, .. }) in model.labels.iter().enumerate() {
        let classes = fitted.classes(&port.name);
        let names = classes
            .or(fitted.value_names(&port.name))
            .unwrap_or_default();
        let (size, width) = (port.size(), port.shape[2]);
        let task = match loss {
            Loss::ConstantDerivative => continue,
            Loss::CrossSoftmax | Loss::Kld | Loss::Centroid => Task::Classes { width },
            _ if size == 1 && classes.is_some() => Task::Binary,
            // NNTrainer's users often put `mse` or a sigmoid on one-hot labels.
            _ if classes.is_some() || is_one_hot(model, set, label)? => Task::Classes { width },
            Loss::CrossSigmoid if width == 1 => Task::Binary,
            Loss::CrossSigmoid => Task::MultiLabel { width },
            Loss::Mse | Loss::Mae | Loss::Huber => {
                let units = units(port, fitted.output_affine(&port.name));
                Task::Regression { units }
            }
        };
        let (output, names) = (port.name.clone(), names.to_vec());
        targets.push(Target {
            label,
            output,
            task,
            names,
        });
    }
    Ok(targets)
}

/// Whether this label is, in every sample, one row with a single 1 among zeros.
fn is_one_hot(model: &Model, set: &Set, label: usize) -> Result<bool> {
    if !matches!(model.labels[label].port.shape, [1, 1, width] if width > 1) {
        return Ok(false);
    }
    let ports = model
        .inputs
        .iter()
        .chain(model.labels.iter().map(|label| &label.port));
    let mut sample: Vec<_> = ports.map(|port| vec![0.0; port.size()]).collect();
    let mut slots: Vec<_> = sample.iter_mut().map(Vec::as_mut_slice).collect();
    let mut loader = set.in_order(1);
    while loader.advance()?.is_some() {
        loader.fill(0..1, &mut slots)?;
        let values = slots[model.inputs.len() + label].iter();
        if !values.filter(|&&value| value != 0.0).eq(&[1.0]) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The scale of each column, as a row that repeats through the output.
fn units(port: &Port, affine: Option<&Affine>) -> Vec<f32> {
    let [_, height, width] = port.shape;
    match affine {
        None => vec![1.0; width],
        Some(affine) if affine.shape[2] == width && width > 1 => affine.scale.clone(),
        Some(affine) => {
            let run = if affine.shape[0] > affine.shape[1] {
                height * width
            } else {
                width
            };
            let scales = affine.scale.iter();
            scales
                .flat_map(|&scale| std::iter::repeat_n(scale, run))
                .collect()
        }
    }
}
