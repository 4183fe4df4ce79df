//! Measures a model on a labelled set.

use anyhow::{Result, ensure};
use serde_json::{Map, Value};

use super::feed::Feed;
use super::lowering::{Front, Lowering};
use super::metrics::{Metric, OutputScores, Scorer, Target, Task};
use super::mistakes::Mistakes;
use super::pass::Pass;
use crate::data::{Affine, Fitted, Set};
use crate::engine::{Compiler, Demand, Options, Readings, within_memory};
use crate::layers::{Loss, Mode};
use crate::learner::Learner;
use crate::model::{Label, Model, Port};
use crate::ranks::{Ranks, Share};
use crate::run::events::{Listener, Stage};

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
        Metric::ALL.into_iter().filter_map(move |metric| {
            let value = match metric {
                Metric::Loss => Some(self.loss),
                _ => self.outputs.iter().find_map(|scores| metric.of(scores)),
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
    pub feed: Feed,
    /// Until it has run.
    pub front: Option<Front>,
    pub targets: Vec<Target>,
    pass: Pass,
    /// Each measures its share of the set, and all get the same result.
    ranks: Ranks,
}

impl Evaluator {
    /// For a command that runs no other program. It refuses what the memory has no room for.
    pub fn alone(
        engine: &dyn Compiler,
        model: &Model,
        fitted: &Fitted,
        set: &Set,
        options: &Options,
    ) -> Result<Self> {
        let compile = |options: &_| {
            Self::new(
                engine,
                model,
                fitted,
                set,
                model.settings.batch_size,
                false,
                options,
            )
        };
        within_memory(options, compile, Self::demands)
    }

    pub fn new(
        engine: &dyn Compiler,
        model: &Model,
        fitted: &Fitted,
        set: &Set,
        most_rows: usize,
        may_cut: bool,
        options: &Options,
    ) -> Result<Self> {
        require_loss(model)?;
        let feed = Feed::new(set);
        let lowering = Lowering::whole(engine, model, Mode::Eval, &feed.set.class_labels)
            .cut(set.len(), may_cut)?;
        Ok(Self {
            front: lowering.front(Some(set), options)?,
            pass: Pass::compile(
                engine,
                &|rows, length| lowering.rest(rows, length),
                most_rows,
                (
                    Share::new(options.ranks, set.len()).rows,
                    lowering.lengths(set),
                ),
                &model.weights,
                options,
            )?,
            targets: targets(model, fitted, set)?,
            ranks: options.ranks,
            feed,
        })
    }

    pub fn demands(&self) -> Vec<Demand> {
        let passes = [&self.pass]
            .into_iter()
            .chain(self.front.as_ref().map(|it| &it.0));
        passes.flat_map(Pass::demands).collect()
    }

    /// Any `front` has been cached.
    pub fn run(
        &self,
        model: &Model,
        learner: &mut Learner,
        listener: Listener,
    ) -> Result<Evaluation> {
        self.run_noting(model, learner, &mut Mistakes::new(0), listener)
    }

    /// The same, with the `mistakes` in the first label.
    pub fn run_noting(
        &self,
        model: &Model,
        learner: &mut Learner,
        mistakes: &mut Mistakes,
        listener: Listener,
    ) -> Result<Evaluation> {
        let (ranks, samples) = (self.ranks, self.feed.set.len());
        let mut scorers: Vec<_> = self.targets.iter().map(Scorer::new).collect();
        let mut loss_sum = 0.0;
        let loader = self
            .feed
            .set
            .some_in_any_order(Share::new(ranks, samples).counted(), self.pass.rows());
        self.pass.run(
            learner,
            (&self.feed, loader),
            Stage::Evaluating,
            listener,
            |samples, Readings { scoring, outputs }| {
                loss_sum +=
                    scoring.loss.map_or(0.0, |loss| f64::from(loss[0])) * samples.len() as f64;
                for (scorer, target) in scorers.iter_mut().zip(&self.targets) {
                    scorer.add(
                        samples.len(),
                        outputs[model.labels[target.label].output],
                        scoring.labels[target.label],
                    );
                    if target.label == 0 {
                        mistakes.add(
                            target,
                            samples,
                            outputs[model.labels[0].output],
                            scoring.labels[0],
                        );
                    }
                }
                Ok(())
            },
        )?;
        ranks.sum(std::slice::from_mut(&mut loss_sum))?;
        scorers
            .iter_mut()
            .try_for_each(|scorer| scorer.add_others(ranks))?;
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
            Loss::NextToken => Task::Tokens,
            Loss::Anomaly => Task::Anomaly {
                false_alarm_rate: model.false_alarm_rate(&port.name).unwrap_or_default(),
                threshold: None,
            },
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
        let names = match task {
            Task::Anomaly { .. } => ["normal", "anomaly"].map(str::to_owned).into(),
            _ => names.to_vec(),
        };
        // Many classes are ranked only for a final figure.
        let is_mask = fitted.masks().is_some();
        let ranked = match (&task, loss) {
            _ if is_mask => None,
            (Task::Anomaly { .. }, _)
            | (
                Task::Binary | Task::Classes { width: 2 },
                Loss::CrossSoftmax | Loss::CrossSigmoid,
            ) => Some(1..2),
            (_, Loss::CrossSoftmax | Loss::CrossSigmoid) => Some(0..0),
            _ => None,
        };
        let output = port.name.clone();
        targets.push(Target {
            label,
            output,
            task,
            names,
            ranked,
            is_mask,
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
