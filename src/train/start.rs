//! Where a run starts from: fresh weights, given ones, or its own last checkpoint.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tracing::{info, warn};

use super::checkpoint::{Metadata, Resume};
use super::recipe::Recipe;
use super::run_directory::LockedRun;
use super::{Event, Listener, RunDirectory};
use crate::cpu::{LossScale, StepState};
use crate::data::{Basis, Sets};
use crate::layers::{Loss, Optimizer};
use crate::model::Model;
use crate::weights::{self, Initializer, LoadOptions, Loaded, Role, Store};

/// What the command line asks of a run.
pub struct Request {
    pub directory: RunDirectory,
    pub weights: Option<WeightFiles>,
    pub resume: bool,
    pub seed: Option<u64>,
    /// Counted from the start of the run.
    pub max_steps: Option<u64>,
    pub threads: usize,
    pub profile: bool,
}

pub struct WeightFiles {
    pub base: PathBuf,
    /// Replaces some of the base's weights.
    pub adapter: Option<PathBuf>,
}

impl Request {
    /// The data of a fresh run, prepared as its starting weights expect.
    pub(super) fn open_sets(&self, model: &Model) -> Result<Sets> {
        let mut basis = Basis::Nothing;
        if let Some(files) = &self.weights
            && let Some(mut saved) = files.metadata()?
        {
            saved.restore_ids(&files.base, model)?;
            basis = Basis::Earlier(saved.fitted);
        }
        Sets::open_on(basis, model)
    }
}

impl WeightFiles {
    pub fn metadata(&self) -> Result<Option<Metadata>> {
        Metadata::read(self.adapter.as_ref().unwrap_or(&self.base))
    }

    /// Every weight of the model, without optimizer state.
    pub fn load(&self, model: &Model) -> Result<Loaded> {
        self.load_with(model, LoadOptions::default())
    }

    fn load_with(&self, model: &Model, options: LoadOptions) -> Result<Loaded> {
        let adapter = self.adapter.as_deref();
        weights::load(
            &self.base,
            &model.weights,
            &LoadOptions { adapter, ..options },
        )
    }
}

/// All that changes as a run goes.
pub struct State {
    pub store: Store,
    pub step: StepState,
    /// Those finished.
    pub epochs: usize,
    /// Whether training began from weights that a file gave.
    pub pretrained: bool,
    pub recipe: Recipe,
    pub resume: Resume,
}

/// The last checkpoint's account of its run, checked against the model file.
pub struct Earlier {
    metadata: Metadata,
    resume: Resume,
    recipe: Recipe,
}

impl Earlier {
    /// None if the run is to start afresh.
    pub fn find(model: &Model, request: &Request) -> Result<Option<Self>> {
        let path = request.directory.last();
        if !request.resume {
            return Ok(None);
        }
        if !path.exists() {
            warn!(
                "there is no {} to resume from, so the run starts afresh",
                path.display()
            );
            return Ok(None);
        }
        let mut metadata = Metadata::read(&path)?.unwrap_or_default();
        let Some((resume, recipe)) = metadata.resume.take().zip(metadata.recipe.take()) else {
            bail!(
                "{} holds weights, but no run to resume\nhelp: start from them with --weights",
                path.display()
            );
        };
        let mut changes = recipe.changed_run(model)?;
        if let Some(seed) = request.seed.filter(|&seed| seed != metadata.seed) {
            changes.push(format!("the seed was {}, and is now {seed}", metadata.seed));
        }
        refuse_changes(&path, &changes)?;
        Ok(Some(Self {
            metadata,
            resume,
            recipe,
        }))
    }

    /// The run's data, read as it was at the start.
    pub fn open_sets(&mut self, model: &Model, run: &RunDirectory) -> Result<Sets> {
        let sets = Sets::open_on(
            Basis::Same(std::mem::take(&mut self.metadata.fitted)),
            model,
        )
        .with_context(|| format!("cannot resume from {}", run.last().display()))?;
        refuse_changes(&run.last(), &self.recipe.changed_data(&sets))?;
        Ok(sets)
    }

    pub fn restore(self, model: &Model, optimizer: &Optimizer, run: &LockedRun) -> Result<State> {
        let Self {
            metadata,
            resume,
            recipe,
        } = self;
        let path = run.last();
        let state_names = optimizer.state_names();
        let options = LoadOptions {
            state_names,
            ..LoadOptions::default()
        };
        let mut loaded = weights::load(&path, &model.weights, &options)?;
        loaded.store.set_youth(&resume.youth);
        ensure!(
            loaded.has_state,
            "{} lacks the optimizer's state",
            path.display()
        );
        run.keep_epochs(metadata.epoch)?;
        info!(
            "Resuming from {} at step {}",
            path.display(),
            metadata.steps
        );
        Ok(State {
            store: loaded.store,
            step: StepState {
                seed: metadata.seed,
                step: metadata.steps,
                loss_scale: resume.loss_scale,
            },
            epochs: metadata.epoch,
            pretrained: !metadata.untrained,
            recipe,
            resume,
        })
    }
}

fn refuse_changes(checkpoint: &Path, changes: &[String]) -> Result<()> {
    ensure!(
        changes.is_empty(),
        "cannot resume from {path}, because the run has changed:\n  {}\n\
         help: undo that, or start a new run from its weights with --weights {path}",
        changes.join("\n  "),
        path = checkpoint.display()
    );
    Ok(())
}

fn warn_of_frozen_noise(model: &Model) {
    let mut noise = model.weights.iter().filter(|weight| {
        let is_fixed = matches!(
            weight.initializer,
            Initializer::Values(_) | Initializer::Zeros | Initializer::Ones
        );
        !weight.trainable && !is_fixed && matches!(weight.role, Role::Kernel | Role::Table)
    });
    if let Some(first) = noise.next() {
        warn!(
            "frozen or quantized weights keep their random values ({} in all, such as `{}`); \
             --weights FILE gives them trained ones",
            1 + noise.count(),
            first.name
        );
    }
}

impl State {
    pub fn fresh(
        model: &Model,
        sets: &Sets,
        optimizer: &Optimizer,
        request: &Request,
        listener: Listener,
    ) -> Result<Self> {
        let seed = request.seed.unwrap_or(0);
        let loss_scale = LossScale::new(model.settings.loss_scale);
        let mut state = Self {
            store: Store::default(),
            step: StepState {
                seed,
                step: 0,
                loss_scale,
            },
            epochs: 0,
            pretrained: request.weights.is_some(),
            recipe: Recipe::new(model, sets, request.weights.as_ref().map(|it| &*it.base))?,
            resume: Resume::new(loss_scale),
        };
        let has_centroids = model
            .labels
            .iter()
            .any(|label| label.loss == Loss::Centroid);
        if !model.weights.is_empty() && model.trainable_parameters() == 0 && !has_centroids {
            warn!(
                "every weight is frozen, so nothing will be learnt; check `trainable`, `freeze` and `train_only`"
            );
        }
        match &request.weights {
            Some(files) => state.load(model, optimizer, files, listener)?,
            None => {
                warn_of_frozen_noise(model);
                state.store = Store::initialize(&model.weights, seed);
                state.start_statistics(|_| true);
            }
        }
        Ok(state)
    }

    /// Statistics that no file gave say nothing of the data, so the first batch replaces them.
    fn start_statistics(&mut self, is_new: impl Fn(&String) -> bool) {
        let specs = self.store.weights.iter().map(|weight| &weight.spec);
        let new = specs.filter(|spec| spec.role == Role::Statistic && is_new(&spec.name));
        let youth = new.map(|spec| (spec.name.clone(), 1.0)).collect();
        self.store.set_youth(&youth);
    }

    fn load(
        &mut self,
        model: &Model,
        optimizer: &Optimizer,
        files: &WeightFiles,
        listener: Listener,
    ) -> Result<()> {
        let continues = model.settings.continue_train;
        let options = LoadOptions {
            seed: self.step.seed,
            allow_new: true,
            state_names: if continues {
                optimizer.state_names()
            } else {
                &[]
            },
            adapter: None,
        };
        let loaded = files.load_with(model, options)?;
        let path = files.base.display();
        info!("Starting from the weights in {path}");
        if let Some(report) = &loaded.report {
            listener(Event::Pretrained(report))?;
        }
        self.store = loaded.store;
        let new = HashSet::<_>::from_iter(loaded.report.iter().flat_map(|report| &report.new));
        self.start_statistics(|name| new.contains(name));
        if !continues {
            return Ok(());
        }
        let ours = files.metadata()?.map(|metadata| metadata.progress());
        let Some(progress) = loaded.progress.or(ours) else {
            warn!(
                "{path} holds no epoch count for `continue_train`, so training starts at epoch 1"
            );
            return Ok(());
        };
        (self.epochs, self.step.step) = (progress.epoch as usize, progress.steps.into());
        info!(
            "Continuing after epoch {} and step {}",
            self.epochs, self.step.step
        );
        if !loaded.has_state && !optimizer.state_names().is_empty() {
            warn!("{path} holds no optimizer state, so that starts from zero");
        }
        if self.epochs >= model.settings.epochs {
            warn!("`epochs` is a total, and that many are done; raise it to train further");
        }
        Ok(())
    }
}
