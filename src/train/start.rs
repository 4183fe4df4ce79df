//! Where a run starts from: fresh weights, given ones, or its own last checkpoint.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use tracing::{info, warn};

use super::checkpoint::{Metadata, Resume};
use super::recipe::Recipe;
use super::run_directory::LockedRun;
use super::{Event, Listener, RunDirectory};
use crate::cpu::{LossScale, StepState};
use crate::data::Sets;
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
    pub resume: Resume,
}

/// The last checkpoint's account of its run, checked against the model file.
pub struct Earlier {
    metadata: Metadata,
    resume: Resume,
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
        let Some(resume) = metadata.resume.take() else {
            bail!(
                "{} holds weights, but no run to resume\nhelp: start from them with --weights",
                path.display()
            );
        };
        let mut changes = Recipe::of_settings(model).changed_settings(&resume.recipe);
        if let Some(seed) = request.seed.filter(|&seed| seed != metadata.seed) {
            changes.push(format!("the seed was {}, and is now {seed}", metadata.seed));
        }
        refuse_changes(&path, &changes)?;
        Ok(Some(Self { metadata, resume }))
    }

    pub fn restore(
        self,
        model: &Model,
        sets: &Sets,
        optimizer: &Optimizer,
        run: &LockedRun,
    ) -> Result<State> {
        let Self { metadata, resume } = self;
        let path = run.last();
        let mut changes = Recipe::new(model, sets).changed_data(&resume.recipe);
        let refitted = sets.fitted.changes_since(&metadata.fitted);
        if changes.is_empty() && !refitted.is_empty() {
            changes.push("the data has other class names, columns or categories".to_owned());
            changes.extend(refitted);
        }
        refuse_changes(&path, &changes)?;
        let state_names = optimizer.state_names();
        let options = LoadOptions {
            state_names,
            ..LoadOptions::default()
        };
        let loaded = weights::load(&path, &model.weights, &options)?;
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

/// The weights fit by their shapes alone, whatever each input and output stood for.
fn warn_of_other_meanings(sets: &Sets, files: &WeightFiles) -> Result<()> {
    let saved = files.metadata()?.unwrap_or_default();
    let changes = sets.fitted.changes_since(&saved.fitted);
    if !changes.is_empty() {
        warn!(
            "{} was trained on other columns or classes, so what it learnt of them is misplaced:\n  {}\n\
             help: if the task is the same, restore the earlier names and order (`columns` sets the order)",
            files.base.display(),
            changes.join("\n  ")
        );
    }
    Ok(())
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
            resume: Resume {
                batch: 0,
                loss_sum: 0.0,
                loss_scale,
                best: None,
                last_epoch: None,
                recipe: Recipe::new(model, sets),
            },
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
            Some(files) => {
                state.load(model, optimizer, files, listener)?;
                warn_of_other_meanings(sets, files)?;
            }
            None => {
                warn_of_frozen_noise(model);
                state.store = Store::initialize(&model.weights, seed);
            }
        }
        Ok(state)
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
