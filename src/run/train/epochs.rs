//! The loop over epochs and batches, and when it saves.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::Map;

use super::outcome::Ending;
use super::programs::Programs;
use super::quantiles::{fit_bins, is_of_bins};
use super::settings::Settings;
use super::start::State;
use super::steps::{Steps, Taken};
use crate::data::Epoch;
use crate::diagnostic::Failure;
use crate::model::Model;
use crate::run::events::{Event, Listener, Stage};
use crate::run::measure::Metric;
use crate::run::record::{Best, EpochRecord, LockedRun};
use crate::run::wording::{Worded, event_json, format_figure};

pub struct Run<'a> {
    pub model: &'a Model,
    pub state: &'a mut State,
    pub programs: &'a mut Programs,
    pub settings: Settings,
    /// Without it, nothing is saved.
    pub directory: Option<&'a LockedRun>,
    /// Whether `state` is ahead of the last checkpoint.
    pub unsaved: bool,
    /// Training steps that this run took on a batch of full size, which the profile covers.
    pub full_steps: u64,
}

impl Run<'_> {
    pub fn train(&mut self, listener: Listener) -> Result<Ending> {
        let State {
            learner, metadata, ..
        } = self.state;
        if metadata.untrained
            && learner.steps == 0
            && learner.store()?.weights.iter().any(is_of_bins)
        {
            fit_bins(
                learner.store_mut()?,
                &self.programs.feed.set,
                self.model.inputs[0].size(),
            )?;
        }
        learner.allocate_state(&self.programs.optimizer);
        loop {
            let (epochs, resume) = (self.state.metadata.epoch, &self.state.resume);
            let waited = resume.best.map(|best| epochs - best.epoch);
            if epochs >= self.settings.last_epoch {
                return Ok(Ending::Finished);
            }
            if self
                .settings
                .patience
                .is_some_and(|patience| waited >= Some(patience))
            {
                return Ok(Ending::EarlyStopping);
            }
            if self.is_at_step_limit() && resume.batch == 0 {
                return Ok(Ending::MaxSteps);
            }
            let record = self.train_epoch(listener)?;
            if record.partial {
                self.record(&record, false, listener)?;
                return Ok(Ending::MaxSteps);
            }
            self.finish_epoch(record, listener)?;
        }
    }

    fn is_at_step_limit(&self) -> bool {
        self.settings
            .max_steps
            .is_some_and(|limit| self.state.learner.steps >= limit)
    }

    /// Runs the frozen layers over the sets, if they have yet to.
    pub fn cache_fronts(&mut self, listener: Listener) -> Result<()> {
        let folder = self
            .directory
            .map_or_else(std::env::temp_dir, |it| it.path.clone());
        let Programs {
            front,
            feed,
            validation,
            ..
        } = self.programs;
        for (front, feed) in [(front, feed)]
            .into_iter()
            .chain(validation.as_mut().map(|it| (&mut it.front, &mut it.feed)))
        {
            if let Some(front) = front.take() {
                front.cache(feed, &folder, &mut self.state.learner, listener)?;
            }
        }
        Ok(())
    }

    /// Takes the batches that the current epoch has left, up to the step limit.
    fn train_epoch(&mut self, listener: Listener) -> Result<EpochRecord> {
        let started = Instant::now();
        self.cache_fronts(listener)?;
        let (
            set,
            State {
                learner,
                metadata,
                resume,
            },
        ) = (&self.programs.feed.set, &*self.state);
        let (batch, epoch) = (self.model.settings.batch_size, metadata.epoch + 1);
        let batches = set.training_batches(batch);
        let samples = set.len().min(batches * batch);
        let done = samples.min(resume.batch * batch);
        let stage = Stage::Training {
            epoch,
            last_epoch: self.settings.last_epoch,
        };
        listener(Event::Pass {
            stage,
            done,
            samples,
        })?;
        let mut steps = Steps::new(
            self.programs,
            Epoch {
                batch,
                seed: learner.seed,
                number: metadata.epoch as u64,
                first_batch: resume.batch,
                threads: self.settings.threads,
                ranks: self.settings.ranks,
            },
        );
        let saving = self.take_steps(&mut steps, done..samples, listener);
        // After an interruption or an error, a device may still be changing the weights.
        let mut settle = || {
            while self.take_step(&mut steps, 0)?.is_some() {}
            anyhow::Ok(())
        };
        let (settled, saving) = (settle(), saving?);
        settled?;
        Ok(EpochRecord {
            epoch,
            steps: self.state.learner.steps,
            train_loss: self.mean_loss(),
            tokens: steps.tokens_in(samples.min(self.state.resume.batch * batch)),
            validation: Map::new(),
            train_seconds: Some((started.elapsed() - saving).as_secs_f64()),
            partial: self.state.resume.batch < batches,
        })
    }

    /// Goes through these samples of the epoch, and gives the time that saving took.
    fn take_steps(
        &mut self,
        steps: &mut Steps,
        mut samples: Range<usize>,
        listener: Listener,
    ) -> Result<Duration> {
        let (mut saving, every) = (
            Duration::ZERO,
            self.settings
                .save_every_steps
                .map_or(u64::MAX, |it| it as u64),
        );
        let mut last_save = Instant::now();
        loop {
            let taken = self.state.learner.steps;
            let to_limit = self
                .settings
                .max_steps
                .map_or(u64::MAX, |limit| limit.saturating_sub(taken));
            // A save waits for the steps that a device has begun.
            let is_overdue = self
                .settings
                .save_every
                .is_some_and(|it| last_save.elapsed() >= it);
            let allowed = if is_overdue {
                0
            } else {
                to_limit.min(every - taken % every)
            };
            match self.take_step(steps, allowed)? {
                Some(rows) => {
                    samples.start += rows;
                    listener(Event::Progress {
                        done: samples.start,
                        loss: Some(self.mean_loss()),
                    })?;
                    if samples.is_empty() || !self.state.learner.steps.is_multiple_of(every) {
                        continue;
                    }
                }
                None if is_overdue && !samples.is_empty() => {}
                None => return Ok(saving),
            }
            let started = Instant::now();
            self.save_last()?;
            (saving, last_save) = (saving + started.elapsed(), Instant::now());
        }
    }

    /// Gives its rows. `allowed` is as for `Steps::next`.
    fn take_step(&mut self, steps: &mut Steps, allowed: u64) -> Result<Option<usize>> {
        let Some(Taken { rows, loss }) =
            steps.next(&mut self.state.learner, self.programs, allowed)?
        else {
            return Ok(None);
        };
        self.state.resume.loss_sum += f64::from(loss);
        self.state.resume.batch += 1;
        self.full_steps += u64::from(rows == self.programs.training[0].batch);
        self.unsaved = true;
        Ok(Some(rows))
    }

    fn mean_loss(&self) -> f64 {
        self.state.resume.loss_sum / self.state.resume.batch as f64
    }

    fn finish_epoch(&mut self, mut record: EpochRecord, listener: Listener) -> Result<()> {
        self.check_progress()?;
        let mut has_rare_class = false;
        if let Some(validation) = &self.programs.validation {
            let evaluation = validation.run(self.model, &mut self.state.learner, listener)?;
            let loss = evaluation.loss;
            ensure!(
                loss.is_finite(),
                Failure::Diverged(format!("the validation loss is {loss}"))
            );
            record.validation = evaluation.figures("valid_");
            has_rare_class = evaluation.has_rare_class();
            for scores in &evaluation.outputs {
                if let Some(threshold) = scores.found_threshold {
                    self.state
                        .metadata
                        .fitted
                        .set_threshold(&scores.output, threshold);
                    record
                        .validation
                        .insert("threshold".to_owned(), threshold.into());
                }
            }
        }
        let State {
            resume, metadata, ..
        } = self.state;
        let improved = Best::improved(
            resume.best,
            &record,
            self.settings.best_metric,
            has_rare_class,
        );
        metadata.epoch += 1;
        (resume.batch, resume.loss_sum) = (0, 0.0);
        resume.best = improved.or(resume.best);
        resume.last_epoch = Some(EpochRecord {
            train_seconds: None,
            ..record.clone()
        });
        self.unsaved = true;
        if let Some(directory) = self.directory.filter(|_| improved.is_some()) {
            self.save(
                &directory.best(),
                &self.model.settings.save_best_path,
                false,
            )?;
        }
        self.record(&record, improved.is_some(), listener)
    }

    /// `last` is written last: a kill before that redoes the epoch, and writes the same again.
    fn record(&mut self, record: &EpochRecord, best: bool, listener: Listener) -> Result<()> {
        self.directory
            .map(|it| it.append_epoch(record))
            .transpose()?;
        self.save_last()?;
        let (text, json) = (
            epoch_line(record, self.settings.last_epoch, best),
            event_json("epoch", record),
        );
        listener(Event::Epoch {
            loss: record.train_loss,
            report: &Worded { text, json },
        })
    }

    pub fn save_last(&mut self) -> Result<()> {
        if let Some(directory) = self.directory.filter(|_| self.unsaved) {
            self.check_progress()?;
            self.save(&directory.last(), &self.model.settings.save_path, true)?;
            self.unsaved = false;
        }
        Ok(())
    }

    fn save(&mut self, path: &Path, copy: &Option<PathBuf>, to_resume: bool) -> Result<()> {
        let mut paths = copy.as_deref().into_iter().chain([path]);
        paths.try_for_each(|path| self.state.save(path, &self.programs.optimizer, to_resume))
    }

    /// Refuses training steps that were taken on other data, or that have ruined a weight.
    fn check_progress(&mut self) -> Result<()> {
        self.programs.feed.set.check_unchanged()?;
        self.state.learner.check_finite()
    }
}

fn epoch_line(record: &EpochRecord, epochs: usize, best: bool) -> String {
    let (epoch, width) = (record.epoch, epochs.to_string().len());
    let mut line = format!(
        "epoch {epoch:width$}/{epochs}  loss {}",
        format_figure(record.train_loss)
    );
    for metric in Metric::ALL {
        if let Some(value) = record.valid(metric) {
            let title = if metric == Metric::Loss {
                "valid loss"
            } else {
                metric.name()
            };
            line += &format!("  {title} {}", format_figure(value));
        }
    }
    line += &format!("  {:.2} s", record.train_seconds.unwrap_or_default());
    match (best, record.partial) {
        (true, _) => line + "  best",
        (_, true) => line + "  unfinished",
        _ => line,
    }
}
