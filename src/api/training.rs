//! Training and measuring a model in an app.

use anyhow::ensure;

use super::error::{Listener, Result, guarded, stopping};
use super::samples::Samples;
use super::trainer::Trainer;
use crate::data::{Basis, Sets};
use crate::diagnostic::Failure;
use crate::layers::Mode;
use crate::model::ClassWeights;
use crate::run::{
    Evaluator, Feed, Lowering, Metric, Programs, Run, Settings, State, balanced_weights,
    refuse_statistics_of_one_value, require_optimizer,
};

/// How well a model does on some samples.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Scores {
    /// The mean of the model's own loss.
    pub loss: f64,
    /// For classes: the share that are right.
    pub accuracy: Option<f64>,
    /// For quantities: the mean absolute error, in the labels' units.
    pub mae: Option<f64>,
}

impl Trainer {
    /// Trains for so many more `epochs`, or else up to the model's own count, as the command line would
    /// on a file of these samples. With no samples, it reads the model's data sections.
    ///
    /// A call that is cancelled keeps its progress, and the next on the same samples goes on from there.
    pub fn fit(
        &mut self,
        samples: Option<&Samples>,
        epochs: Option<usize>,
        listener: Listener,
    ) -> Result<()> {
        guarded(|| {
            require_optimizer(&self.model)?;
            let State {
                metadata, learner, ..
            } = self.parts()?.1;
            let (scaling, before) = (
                (metadata.fitted.clone(), metadata.awaits_scaling),
                learner.steps,
            );
            let outcome = self.run_epochs(samples, epochs, listener);
            let state = self.parts()?.1;
            if state.learner.steps > before {
                self.is_trained = true;
            } else if outcome.is_err() {
                // Samples that taught it nothing must not decide the scaling of later ones.
                (state.metadata.fitted, state.metadata.awaits_scaling) = scaling;
            }
            outcome
        })
    }

    fn run_epochs(
        &mut self,
        samples: Option<&Samples>,
        epochs: Option<usize>,
        listener: Listener,
    ) -> anyhow::Result<()> {
        self.steps.clear();
        let (sets, bytes) = self.sets(samples)?;
        if self.is_balanced {
            self.model.settings.class_weights = ClassWeights::Given(balanced_weights(&sets.train)?);
        }
        let options = self.engine_options(bytes)?;
        let (model, state) = self.parts()?;
        let mut programs = Programs::compile(&*state.learner.engine, model, &sets, &options)?;
        // Half an epoch of other samples says nothing of which of these are done.
        if !state.recipe().changed_data(&sets).is_empty() {
            let done = state.metadata.epoch;
            ensure!(
                epochs.is_some() || done < model.settings.epochs,
                "the model's {done} epochs are done, so these new samples would teach it nothing\nhelp: ask for a number of further epochs"
            );
            (state.resume.batch, state.resume.loss_sum) = (0, 0.0);
            state.recipe().record_data(&sets);
        }
        let last_epoch = epochs.map_or(model.settings.epochs, |more| {
            state.metadata.epoch.saturating_add(more)
        });
        let settings = Settings {
            last_epoch,
            threads: options.threads,
            ..Settings::default()
        };
        let mut run = Run {
            model,
            state,
            programs: &mut programs,
            settings,
            directory: None,
            unsaved: false,
            full_steps: 0,
        };
        run.train(&mut stopping(listener)).map(drop)
    }

    /// With the bytes that they hold.
    fn sets(&mut self, samples: Option<&Samples>) -> anyhow::Result<(Sets, u64)> {
        if let Some(samples) = samples {
            let (train, bytes) = self.prepare(samples, true, true)?;
            return Ok((
                Sets {
                    train,
                    valid: None,
                    test: None,
                    fitted: Default::default(),
                },
                bytes,
            ));
        }
        let (
            model,
            State {
                metadata, resume, ..
            },
        ) = self.parts()?;
        let has_begun = resume.batch > 0 || resume.last_epoch.is_some();
        let basis = if has_begun {
            Basis::Same
        } else {
            Basis::Earlier
        };
        let sets = Sets::open_on(basis(metadata.fitted.clone()), model)?;
        self.settle(sets.fitted.clone())?;
        Ok((sets, 0))
    }

    /// One training step with these samples as its batch, whatever their number. Returns its loss.
    pub fn step(&mut self, batch: &Samples) -> Result<f32> {
        guarded(|| {
            let optimizer = require_optimizer(&self.model)?;
            ensure!(
                self.model.settings.class_weights != ClassWeights::Balanced,
                "`class_weights = balanced` counts a whole set\nhelp: train on one first, or write a number for each class"
            );
            let (set, bytes) = self.prepare(batch, true, false)?;
            let (feed, rows) = (Feed::new(&set), set.len());
            let classes = feed.set.class_labels.to_vec();
            let kept = self
                .steps
                .iter()
                .position(|(labels, it)| it.batch == rows && *labels == classes);
            let training = match kept {
                Some(index) => self.steps.remove(index).1,
                None => {
                    self.steps.drain(..self.steps.len().saturating_sub(1));
                    let options = self.engine_options(bytes)?;
                    let (model, State { learner, .. }) = self.parts()?;
                    refuse_statistics_of_one_value(model, rows)?;
                    let lowering = Lowering::whole(
                        &*learner.engine,
                        model,
                        Mode::Train { batch: rows },
                        &classes,
                    );
                    let training = lowering.training(rows, None, &optimizer, &options)?;
                    training.demand.check(&options).map(|()| training)?
                }
            };
            let (learner, mut loader) = (&mut self.parts()?.1.learner, feed.set.in_order(rows));
            learner.allocate_state(&optimizer);
            loader.advance()?;
            let loss = learner.train(&training, &optimizer, &|rows, slots| {
                feed.fill(&loader, rows, slots)
            });
            let loss = loss.and_then(|loss| learner.check_finite().map(|()| loss));
            self.steps.push((classes, training));
            self.is_trained |= loss.is_ok();
            loss.map_err(|error| feed.name_sample(&loader, error))
        })
    }

    /// Measures the model on labelled samples, and changes nothing.
    pub fn evaluate(&mut self, samples: &Samples) -> Result<Scores> {
        guarded(|| {
            self.require_trained()?;
            let (set, bytes) = self.prepare(samples, true, false)?;
            let options = self.inference_options(bytes)?;
            let (
                model,
                State {
                    learner, metadata, ..
                },
            ) = self.parts()?;
            let evaluator =
                Evaluator::alone(&*learner.engine, model, &metadata.fitted, &set, &options)?;
            let evaluation = evaluator.run(model, learner, &mut |_| Ok(()))?;
            let loss = evaluation.loss;
            ensure!(
                loss.is_finite(),
                Failure::Diverged(format!(
                    "the loss is {loss}: these weights overflow on these samples"
                ))
            );
            let figure = |wanted| {
                evaluation
                    .metrics()
                    .find(|(metric, _)| *metric == wanted)
                    .map(|it| it.1)
            };
            Ok(Scores {
                loss,
                accuracy: figure(Metric::Accuracy),
                mae: figure(Metric::Mae),
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use std::ops::ControlFlow;

    use super::super::{Purpose, Samples, Trainer, Values};
    use crate::diagnostic::Input;
    use crate::run::{Options, TfliteOptions};

    /// It needs no other program, so it also runs on emulated machines.
    #[test]
    fn a_model_is_trained_saved_reopened_and_exported() {
        let ini =
            "[Model]\nloss = cross\nbatch_size = 4\n[Optimizer]\ntype = adam\nlearning_rate = 0.05
            [ids]\ntype = embedding\ninput_shape = 4\nin_dim = 8\nout_dim = 4
            [conv]\ntype = conv2d\nfilters = 3\nkernel_size = 3\nactivation = tanh\nflatten = true
            [class]\ntype = fully_connected\nunit = 2\nactivation = softmax";
        let options = Options {
            threads: Some(2),
            ..Options::default()
        };
        let open = || Trainer::open(Input::in_memory("ids.ini", ini.as_bytes()), &options).unwrap();
        let ids = Vec::from_iter((0..32).map(|at| at / 4 % 2 * 4 + at * at / 5 % 4));
        let (inputs, labels) = (
            [Values::Integers(&ids)],
            [Values::Classes(&[0, 1, 0, 1, 0, 1, 0, 1])],
        );
        let (samples, folder) = (
            Samples::new(8, &inputs, &labels),
            tempfile::tempdir().unwrap(),
        );
        let (mut first, mut second, file) = (open(), open(), folder.path().join("ids.safetensors"));
        first
            .fit(Some(&samples), Some(15), &mut |_| ControlFlow::Continue(()))
            .unwrap();
        first.save(&file).unwrap();
        second.load(&file, Purpose::Resume).unwrap();
        assert_eq!(
            first.step(&samples).unwrap(),
            second.step(&samples).unwrap()
        );
        let scores = second.evaluate(&samples).unwrap();
        assert!(
            scores.accuracy == Some(1.0) && scores.loss < 0.05,
            "{scores:?}"
        );
        let file = folder.path().join("ids.tflite");
        second
            .export(file, &TfliteOptions::default(), Some(&samples))
            .unwrap();
    }
}
