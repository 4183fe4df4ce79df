//! The loop over epochs and steps, and when it saves.

use std::fmt;
use std::path::Path;
use std::time::Instant;

use anyhow::{Result, anyhow, bail};
use serde_json::Map;
use tracing::info;

use super::best::Best;
use super::checkpoint::Resume;
use super::outcome::Measured;
use super::programs::{Programs, require_optimizer};
use super::run_directory::LockedRun;
use super::settings::{Settings, prepare_copies};
use super::start::{Earlier, State};
use super::{
    Ending, EpochRecord, Event, Interrupted, Listener, Metadata, Origin, Outcome, Request, Stage,
    WeightFiles, report,
};
use crate::cpu::Engine;
use crate::data::{Epoch, Loader, Set, Sets, Split};
use crate::diagnostic::{is_same_file, write_atomically};
use crate::model::{ClassWeights, Model};
use crate::weights::{Store, Values};

/// Trains the model, and writes the run directory. Nothing there changes until every check has passed.
pub fn fit(mut model: Model, request: &Request, listener: Listener) -> Result<Outcome> {
    let optimizer = require_optimizer(&model)?;
    // A folder that exists is claimed before it is read; a new one is made only for a run that starts.
    let lock = || request.directory.clone().lock();
    let claimed = request.directory.path.exists().then(lock).transpose()?;
    let mut earlier = Earlier::find(&model, request)?;
    let sets = match &mut earlier {
        Some(earlier) => earlier.open_sets(&model, &request.directory)?,
        None => request.open_sets(&model)?,
    };
    if matches!(model.settings.class_weights, ClassWeights::Balanced) {
        model.settings.class_weights = ClassWeights::Given(balanced_weights(&sets.train)?);
    }
    let programs = Programs::compile(&model, &sets, optimizer, request)?;
    let validated = programs
        .validation
        .as_ref()
        .map(|evaluator| &*evaluator.targets);
    let settings = Settings::read(&model, validated)?;
    prepare_copies(&model)?;
    let directory = claimed.map_or_else(lock, Ok)?;

    let mut origin = Origin::new(&model, request.weights.as_ref());
    let mut state = match earlier {
        Some(earlier) => {
            if let Some(first) = Origin::read(&directory)? {
                origin.pretrained = first.pretrained;
            }
            earlier.restore(&model, &programs.optimizer, &directory)?
        }
        None => {
            let state = State::fresh(&model, &sets, &programs.optimizer, request, listener)?;
            if let Some(folder) = directory.set_aside_earlier_run()? {
                info!("Moved the earlier run to {}", folder.display());
                origin.follow(&folder);
            }
            state
        }
    };
    let copies = [&model.settings.save_path, &model.settings.save_best_path];
    if let Some(base) = origin.pretrained.first()
        && copies
            .into_iter()
            .flatten()
            .any(|copy| is_same_file(copy, base))
    {
        directory.keep_base(base)?;
    }
    origin.write(&directory)?;
    state
        .store
        .allocate_state(programs.optimizer.state_names().len());
    describe_sets(&sets, model.settings.batch_size);
    let run = Run {
        model: &model,
        engine: Engine::new(request.threads)?,
        metadata: Metadata {
            fitted: sets.fitted,
            recipe: Some(std::mem::take(&mut state.recipe)),
            ..Metadata::default()
        },
        unsaved: !directory.last().exists(),
        full_steps: 0,
        request,
        directory,
        settings,
        programs,
        state,
        listener,
    };
    run.complete()
}

/// Each class that occurs gets the same total weight, and the mean over samples is 1.
fn balanced_weights(set: &Set) -> Result<Vec<f32>> {
    let counts = set.class_counts(0)?;
    let present = counts.iter().filter(|&&count| count > 0).count();
    let even_share = counts.iter().sum::<u64>() as f64 / present as f64;
    let weight = |&count: &u64| (even_share / count.max(1) as f64) as f32;
    Ok(counts.iter().map(weight).collect())
}

fn describe_sets(sets: &Sets, batch: usize) {
    let mut text = format!("Training on {} samples", sets.train.len());
    let dropped = sets
        .train
        .len()
        .saturating_sub(sets.train.training_batches(batch) * batch);
    if dropped > 0 {
        text += &format!(" (each epoch leaves out the {dropped} that do not fill a batch)");
    }
    match &sets.valid {
        Some(valid) => info!("{text}, validating on {}", valid.len()),
        None => info!("{text}"),
    }
}

/// What stopped being a finite number.
#[derive(Debug)]
struct Diverged(String);

impl fmt::Display for Diverged {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

struct Run<'a> {
    model: &'a Model,
    request: &'a Request,
    directory: LockedRun,
    settings: Settings,
    programs: Programs,
    engine: Engine,
    /// As of the latest checkpoint.
    metadata: Metadata,
    state: State,
    /// Whether `state` is ahead of the last checkpoint.
    unsaved: bool,
    /// Steps that this process took on a batch of full size, which the profile covers.
    full_steps: u64,
    listener: Listener<'a>,
}

impl Run<'_> {
    fn complete(mut self) -> Result<Outcome> {
        if self.request.profile {
            self.engine.start_profile();
        }
        let trained = self
            .train()
            .or_else(|error| match error.is::<Interrupted>() {
                true => Ok(Ending::Interrupted),
                false => Err(error),
            });
        match trained.and_then(|ending| self.save_last().map(|()| ending)) {
            Ok(ending) => self.conclude(ending),
            Err(error) => {
                // Rewritten data is the cause of whatever went wrong in reading it.
                self.programs.training_feed.set.check_unchanged()?;
                let cause = error.downcast::<Diverged>()?;
                self.conclude(Ending::Diverged)?;
                Err(self.divergence(&cause))
            }
        }
    }

    fn train(&mut self) -> Result<Ending> {
        loop {
            let State { epochs, resume, .. } = &self.state;
            let waited = resume.best.map(|best| epochs - best.epoch);
            if *epochs >= self.model.settings.epochs {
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
            let record = self.train_epoch()?;
            if record.partial {
                self.record(&record, false)?;
                return Ok(Ending::MaxSteps);
            }
            self.finish_epoch(record)?;
        }
    }

    fn is_at_step_limit(&self) -> bool {
        self.request
            .max_steps
            .is_some_and(|limit| self.state.step.step >= limit)
    }

    /// Takes the steps that the current epoch has left, up to the step limit.
    fn train_epoch(&mut self) -> Result<EpochRecord> {
        let mut started = Instant::now();
        let feed = &mut self.programs.training_feed;
        feed.prepare(&mut self.engine, &self.state.store, self.listener)?;
        let (batch, epoch) = (self.model.settings.batch_size, self.state.epochs + 1);
        let batches = feed.set.training_batches(batch);
        let samples = feed.set.len().min(batches * batch);
        let mut done = samples.min(self.state.resume.batch * batch);
        let stage = Stage::Training { epoch };
        (self.listener)(Event::Pass {
            stage,
            done,
            samples,
        })?;
        let mut loader = feed.set.epoch(Epoch {
            batch,
            seed: self.state.step.seed,
            number: self.state.epochs as u64,
            first_batch: self.state.resume.batch,
            threads: self.request.threads,
        });
        while !self.is_at_step_limit()
            && let Some(rows) = loader.advance()?
        {
            self.step(&loader, rows)?;
            done += rows;
            let loss = Some(self.mean_loss());
            (self.listener)(Event::Progress { done, loss })?;
            let is_due = |every| self.state.step.step.is_multiple_of(every as u64);
            if done < samples && self.settings.save_every_steps.is_some_and(is_due) {
                let saving = Instant::now();
                self.save_last()?;
                started += saving.elapsed();
            }
        }
        Ok(EpochRecord {
            epoch,
            steps: self.state.step.step,
            train_loss: self.mean_loss(),
            validation: Map::new(),
            train_seconds: Some(started.elapsed().as_secs_f64()),
            partial: self.state.resume.batch < batches,
        })
    }

    fn step(&mut self, loader: &Loader, rows: usize) -> Result<()> {
        let (state, feed) = (&mut self.state, &self.programs.training_feed);
        let is_full = rows == self.programs.training[0].0;
        let (_, program) = &self.programs.training[usize::from(!is_full)];
        let fill = &|rows, slots: &mut [&mut [f32]]| feed.fill(loader, rows, slots);
        let loss = self
            .engine
            .train(program, &mut state.store, &mut state.step, fill);
        let loss = loss.map_err(|error| feed.name_sample(loader, error))?;
        if !loss.is_finite() {
            let step = state.step.step + 1;
            bail!(Diverged(format!("the loss is {loss} at step {step}")));
        }
        state.resume.batch += 1;
        state.resume.loss_sum += f64::from(loss);
        self.full_steps += u64::from(is_full);
        self.unsaved = true;
        Ok(())
    }

    fn mean_loss(&self) -> f64 {
        self.state.resume.loss_sum / self.state.resume.batch as f64
    }

    fn finish_epoch(&mut self, mut record: EpochRecord) -> Result<()> {
        self.check_progress()?;
        let mut has_rare_class = false;
        if let Some(validation) = &mut self.programs.validation {
            let store = &self.state.store;
            let evaluation = validation.run(self.model, &mut self.engine, store, self.listener)?;
            let loss = evaluation.loss;
            if !loss.is_finite() {
                bail!(Diverged(format!("the validation loss is {loss}")));
            }
            record.validation = evaluation.figures("valid_");
            has_rare_class = evaluation.has_rare_class();
        }
        let State { resume, epochs, .. } = &mut self.state;
        let improved = Best::improved(
            resume.best,
            &record,
            self.settings.best_metric,
            has_rare_class,
        );
        *epochs += 1;
        (resume.batch, resume.loss_sum) = (0, 0.0);
        resume.best = improved.or(resume.best);
        resume.last_epoch = Some(EpochRecord {
            train_seconds: None,
            ..record.clone()
        });
        self.unsaved = true;
        if improved.is_some() {
            let copy = self.model.settings.save_best_path.as_deref();
            self.save(&self.directory.best(), copy, None)?;
        }
        self.record(&record, improved.is_some())
    }

    /// `last` is written last: a kill before that redoes the epoch, and writes the same again.
    fn record(&mut self, record: &EpochRecord, best: bool) -> Result<()> {
        self.directory.append_epoch(record)?;
        self.save_last()?;
        (self.listener)(Event::Epoch { record, best })
    }

    fn save_last(&mut self) -> Result<()> {
        if self.unsaved {
            self.check_progress()?;
            self.state.resume.loss_scale = self.state.step.loss_scale;
            self.state.resume.youth = self.state.store.youth();
            let copy = self.model.settings.save_path.as_deref();
            self.save(
                &self.directory.last(),
                copy,
                Some(self.state.resume.clone()),
            )?;
            self.unsaved = false;
        }
        Ok(())
    }

    fn save(&mut self, path: &Path, copy: Option<&Path>, resume: Option<Resume>) -> Result<()> {
        let (State { store, step, .. }, metadata) = (&self.state, &mut self.metadata);
        (metadata.seed, metadata.steps) = (step.seed, step.step);
        metadata.epoch = self.state.epochs;
        metadata.untrained = step.step == 0 && !self.state.pretrained;
        metadata.resume = resume;
        let mut paths = copy.into_iter().chain([path]);
        paths.try_for_each(|path| metadata.save(path, store, &self.programs.optimizer))
    }

    /// Refuses steps that were taken on other data, or whose gradients were not finite though the loss was.
    fn check_progress(&self) -> Result<()> {
        self.programs.training_feed.set.check_unchanged()?;
        // A fold, unlike `all`, is vectorized.
        let is_finite = |values: &Vec<f32>| {
            values
                .iter()
                .fold(true, |all, value| all & value.is_finite())
        };
        for weight in &self.state.store.weights {
            if let Values::Float(values) = &weight.values
                && !weight.state.iter().chain([values]).all(is_finite)
            {
                let (name, step) = (&weight.spec.name, self.state.step.step);
                bail!(Diverged(format!(
                    "`{name}` is not finite after step {step}"
                )));
            }
        }
        Ok(())
    }

    fn divergence(&self, cause: &Diverged) -> anyhow::Error {
        let last = self.directory.last();
        let kept = match last.exists() {
            true => format!("the last good checkpoint is {}", last.display()),
            false => "nothing had been saved yet".to_owned(),
        };
        anyhow!(
            "training diverged: {cause}; {kept}\n\
             help: lower the learning rate, scale the inputs, or set `clip_grad_by_norm` in [Model]"
        )
    }

    fn conclude(&mut self, ending: Ending) -> Result<Outcome> {
        let history = self.directory.history()?;
        let resume = &self.state.resume;
        let profiled = self.request.profile && self.full_steps > 0;
        let mut outcome = Outcome {
            ending,
            epochs: self.state.epochs,
            steps: self.state.step.step,
            last_record: history
                .epochs
                .last()
                .or(resume.last_epoch.as_ref())
                .cloned(),
            best_epoch: resume.best.map(|best| best.epoch),
            measured: None,
            profile: profiled.then(|| {
                (
                    self.engine.profile(&self.programs.training[0].1),
                    self.full_steps,
                )
            }),
        };
        if matches!(ending, Ending::Finished | Ending::EarlyStopping) {
            match self.measure() {
                Err(error) if error.is::<Interrupted>() => outcome.ending = Ending::Interrupted,
                measured => outcome.measured = measured?,
            }
        }
        let html = report::render(self.model, self.state.step.seed, &history, &outcome)?;
        write_atomically(&self.directory.report(), |file| {
            Ok(file.write_all(html.as_bytes())?)
        })?;
        Ok(outcome)
    }

    /// Measures the best weights, which replace the run's own, on the test or validation set.
    fn measure(&mut self) -> Result<Option<Measured>> {
        let (split, evaluator) = match (&mut self.programs.test, &mut self.programs.validation) {
            (Some(test), _) => (Split::Test, test),
            (None, Some(validation)) => (Split::Valid, validation),
            (None, None) => return Ok(None),
        };
        let mut epoch = self.state.epochs;
        let State { store, resume, .. } = &mut self.state;
        let files = WeightFiles {
            base: self.directory.best(),
            adapter: None,
        };
        if let Some(best) = resume
            .best
            .filter(|best| best.epoch < epoch && files.base.exists())
        {
            // The memory limit has no room for two copies.
            *store = Store::default();
            *store = files.load(self.model)?.store;
            epoch = best.epoch;
        }
        let evaluation = evaluator.run(self.model, &mut self.engine, store, self.listener)?;
        Ok(Some(Measured {
            epoch,
            split,
            evaluation,
        }))
    }
}
