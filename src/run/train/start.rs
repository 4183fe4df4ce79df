//! Where training starts from: fresh weights, given ones, or its own last checkpoint.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use tracing::{info, warn};

use crate::diagnostic::Input;
use crate::layers::{Loss, Optimizer};
use crate::learner::{Learner, LossScale};
use crate::model::Model;
use crate::run::record::{Metadata, Recipe, Resume, WeightFiles};
use crate::weights::{self, Initializer, LoadOptions, Role};

/// All that changes as training goes.
pub struct State {
    pub learner: Learner,
    /// Its counts of steps are as of the latest save.
    pub metadata: Metadata,
    pub resume: Resume,
}

impl State {
    /// It has no weights yet. `base` is the file that they will come from.
    pub fn new(mut learner: Learner, model: &Model, base: Option<Input>) -> Result<Self> {
        learner.loss_scale = LossScale::new(model.settings.loss_scale);
        let has_centroids = model
            .labels
            .iter()
            .any(|label| label.loss == Loss::Centroid);
        if !model.weights.is_empty() && model.trainable_parameters() == 0 && !has_centroids {
            warn!(
                "every weight is frozen, so nothing will be learnt; check `trainable`, `freeze` and `train_only`"
            );
        }
        let metadata = Metadata {
            recipe: Some(Recipe::new(model, base)?),
            untrained: base.is_none(),
            ..Metadata::default()
        };
        Ok(Self {
            resume: Resume::new(learner.loss_scale),
            learner,
            metadata,
        })
    }

    pub fn initialize(&mut self, model: &Model) -> Result<()> {
        warn_of_frozen_noise(model);
        self.learner.initialize(&model.weights)?;
        self.start_statistics(|_| true)
    }

    /// Statistics that no file gave say nothing of the data, so the first batch replaces them.
    fn start_statistics(&mut self, is_new: impl Fn(&String) -> bool) -> Result<()> {
        let store = self.learner.store_mut()?;
        let specs = store.weights.iter().map(|weight| &weight.spec);
        let new = specs.filter(|spec| spec.role == Role::Statistic && is_new(&spec.name));
        let youth = new.map(|spec| (spec.name.clone(), 1.0)).collect();
        store.set_youth(&youth);
        Ok(())
    }

    /// With `allow_new`, weights that training will change may be missing. The report says which.
    pub fn load(
        &mut self,
        model: &Model,
        files: WeightFiles,
        allow_new: bool,
    ) -> Result<Option<weights::Report>> {
        let optimizer = model
            .optimizer
            .as_ref()
            .filter(|_| model.settings.continue_train);
        let state_names = optimizer.map_or(&[][..], Optimizer::state_names);
        let options = LoadOptions {
            allow_new,
            state_names,
            adapter: files.adapter,
            ..model.load_options()
        };
        let (loaded, path) = (
            self.learner.load(files.base, &model.weights, options)?,
            files.base.path.display(),
        );
        match model
            .base
            .as_ref()
            .filter(|it| it.folder.path == files.base.path)
        {
            Some(base) => info!("Starting from {}", base.folder.name),
            None => info!("Starting from the weights in {path}"),
        }
        let new = HashSet::<_>::from_iter(loaded.report.iter().flat_map(|report| &report.new));
        self.start_statistics(|name| new.contains(name))?;
        if !model.settings.continue_train {
            return Ok(loaded.report);
        }
        let ours = files.metadata()?.map(|metadata| metadata.progress());
        let Some(progress) = loaded.progress.or(ours) else {
            warn!(
                "{path} holds no epoch count for `continue_train`, so training starts at epoch 1"
            );
            return Ok(loaded.report);
        };
        (self.metadata.epoch, self.learner.steps) =
            (progress.epoch as usize, progress.steps.into());
        info!(
            "Continuing after epoch {} and step {}",
            progress.epoch, progress.steps
        );
        if !loaded.has_state && !state_names.is_empty() {
            warn!("{path} holds no optimizer state, so that starts from zero");
        }
        if self.metadata.epoch >= model.settings.epochs {
            warn!("`epochs` is a total, and that many are done; raise it to train further");
        }
        Ok(loaded.report)
    }

    /// The account that a checkpoint gives of its run, checked against the model file and any `seed`.
    /// It has no weights until `restore`.
    pub fn of_checkpoint(
        mut learner: Learner,
        model: &Model,
        checkpoint: Input,
        seed: Option<u64>,
    ) -> Result<Self> {
        let mut metadata = Metadata::read(checkpoint)?.unwrap_or_default();
        let Some((resume, recipe)) = metadata.resume.take().zip(metadata.recipe.as_ref()) else {
            bail!(
                "{} holds weights, but no run to resume\nhelp: start from them with --weights",
                checkpoint.path.display()
            );
        };
        let mut changes = recipe.changed_run(model)?;
        if let Some(seed) = seed.filter(|&seed| seed != metadata.seed) {
            changes.push(format!("the seed was {}, and is now {seed}", metadata.seed));
        }
        refuse_changes(checkpoint.path, &changes)?;
        (learner.seed, learner.steps, learner.loss_scale) =
            (metadata.seed, metadata.steps, resume.loss_scale);
        Ok(Self {
            learner,
            metadata,
            resume,
        })
    }

    pub fn restore(&mut self, model: &Model, checkpoint: Input) -> Result<()> {
        let state_names = model
            .optimizer
            .as_ref()
            .map_or(&[][..], Optimizer::state_names);
        let loaded = self.learner.load(
            checkpoint,
            &model.weights,
            LoadOptions {
                state_names,
                ..model.load_options()
            },
        )?;
        self.learner.store_mut()?.set_youth(&self.resume.youth);
        let path = checkpoint.path.display();
        ensure!(loaded.has_state, "{path} lacks the optimizer's state");
        info!("Resuming from {path} at step {}", self.learner.steps);
        Ok(())
    }

    pub fn recipe(&mut self) -> &mut Recipe {
        self.metadata.recipe.get_or_insert_default()
    }

    /// With `to_resume`, a `.safetensors` also gets all that training needs to go on.
    pub fn save(&mut self, path: &Path, optimizer: &Optimizer, to_resume: bool) -> Result<()> {
        let Self {
            learner,
            metadata,
            resume,
        } = self;
        (resume.loss_scale, resume.youth) = (learner.loss_scale, learner.store()?.youth());
        (metadata.seed, metadata.steps) = (learner.seed, learner.steps);
        metadata.untrained &= learner.steps == 0;
        metadata.resume = to_resume.then(|| resume.clone());
        metadata.save(path, learner, optimizer)
    }
}

pub fn refuse_changes(checkpoint: &Path, changes: &[String]) -> Result<()> {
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
