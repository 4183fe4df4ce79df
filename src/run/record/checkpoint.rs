//! What a checkpoint says beside its tensors.
//!
//! None of it depends on the clock, on paths or on `epochs`, so equal runs write equal bytes.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::best::Best;
use super::epoch::EpochRecord;
use super::recipe::Recipe;
use crate::config::Remembered;
use crate::data::Fitted;
use crate::diagnostic::Input;
use crate::layers::Optimizer;
use crate::learner::{Learner, LossScale};
use crate::model::Model;
use crate::weights::{self, LoadOptions, Loaded, Progress, Store};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Metadata {
    pub seed: u64,
    /// Epochs finished.
    pub epoch: usize,
    pub steps: u64,
    /// Whether the weights are still as their initializers left them.
    pub untrained: bool,
    pub fitted: Fitted,
    /// Whether `fitted` is still to be measured on an app's first samples.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub awaits_scaling: bool,
    /// In an adapter, which is handed on, this stands in place of the lists of ids.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ids_checksum: Option<u32>,
    /// What the weights were made from. A best checkpoint of version 1 has only its layers.
    #[serde(alias = "forward_pass", skip_serializing_if = "Option::is_none")]
    pub recipe: Option<Recipe>,
    /// Only `last.safetensors` and its copy have this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resume: Option<Resume>,
}

/// The rest of what a run needs to go on as if it had never stopped.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Resume {
    /// Batches done in the unfinished epoch.
    pub batch: usize,
    /// Of those batches.
    pub loss_sum: f64,
    pub loss_scale: LossScale,
    pub best: Option<Best>,
    pub last_epoch: Option<EpochRecord>,
    /// See `Store::youth`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub youth: BTreeMap<String, f32>,
    /// Where version 1 has it.
    #[serde(default, skip_serializing)]
    recipe: Option<Recipe>,
}

impl Resume {
    pub fn new(loss_scale: LossScale) -> Self {
        Self {
            batch: 0,
            loss_sum: 0.0,
            loss_scale,
            best: None,
            last_epoch: None,
            youth: BTreeMap::new(),
            recipe: None,
        }
    }
}

impl Metadata {
    /// None for a weight file that `train` did not write.
    pub fn read(input: Input) -> Result<Option<Self>> {
        let Some((version, mut metadata)) = weights::read_metadata::<Self>(input)? else {
            return Ok(None);
        };
        if version == 1 {
            let resumed = metadata.resume.as_mut().and_then(|it| it.recipe.take());
            metadata.recipe = resumed.or(metadata.recipe);
            metadata
                .recipe
                .iter_mut()
                .for_each(Recipe::assume_sharing_by_name);
            metadata.fitted.assume_split_by_position();
        }
        Ok(Some(metadata))
    }

    /// For weights that bring none.
    pub fn refit(model: &Model) -> Result<Self> {
        let fitted = Fitted::refit(model)?;
        Ok(Self {
            fitted,
            ..Self::default()
        })
    }

    pub fn without_resume(self) -> Self {
        Self {
            resume: None,
            ..self
        }
    }

    /// One line for each edit since training that changes what the weights compute.
    pub fn changed_inference(&self, model: &Model) -> Result<Vec<String>> {
        let changes = self.recipe.as_ref().map(|it| it.changed_inference(model));
        changes.unwrap_or(Ok(Vec::new()))
    }

    /// The `--set` values that shaped the network.
    pub fn overrides(&self) -> &[Remembered] {
        self.recipe.as_ref().map_or(&[], |recipe| &recipe.overrides)
    }

    pub fn save_adapter(mut self, path: &Path, store: &Store) -> Result<()> {
        self.ids_checksum = self.fitted.ids_checksum();
        self.fitted = self.fitted.without_ids();
        let base = self
            .recipe
            .as_ref()
            .and_then(|recipe| recipe.base.as_deref());
        weights::save_adapter(path, store, base, &self)
    }

    /// Gives an adapter its ids back: those of its base or else of the model's data, if they are the same.
    pub fn restore_ids(&mut self, base: Input, model: &Model) -> Result<()> {
        let Some(wanted) = self.ids_checksum.take() else {
            return Ok(());
        };
        let lists = |Self { fitted, .. }| {
            let is_same = fitted.ids_checksum() == Some(wanted);
            is_same.then(|| fitted.id_lists())?
        };
        let of_data = || Self::refit(model).ok().and_then(lists);
        let lists = Self::read(base)?.and_then(lists).or_else(of_data).context(
            "an adapter holds no list of ids, and neither its base nor the training data has the ones \
             that it was trained on\nhelp: give --weights a checkpoint of the run that made it",
        )?;
        self.fitted.restore_ids(&lists)
    }

    /// The count that a `.bin` file ends with.
    pub fn progress(&self) -> Progress {
        Progress {
            epoch: self.epoch.try_into().unwrap_or(u32::MAX),
            steps: self.steps.try_into().unwrap_or(u32::MAX),
        }
    }

    /// A `.safetensors` gets the optimizer's state only if it can be resumed from.
    pub fn save(&self, path: &Path, learner: &mut Learner, optimizer: &Optimizer) -> Result<()> {
        learner.save(
            path,
            optimizer,
            self.resume.is_some(),
            self.progress(),
            self,
        )
    }
}

#[derive(Clone, Copy)]
pub struct WeightFiles<'a> {
    pub base: Input<'a>,
    /// Replaces some of the base's weights.
    pub adapter: Option<&'a Path>,
}

impl<'a> WeightFiles<'a> {
    pub fn metadata(self) -> Result<Option<Metadata>> {
        let Some(folder) = self.adapter.and_then(weights::peft_folder) else {
            return Metadata::read(self.adapter.map_or(self.base, Input::from));
        };
        let path = folder.join(weights::PEFT_WEIGHTS);
        let read = || match weights::note_of_export(&path)? {
            Some(note) => Ok(serde_json::from_str(&note)?),
            None => Metadata::read(self.base),
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    /// Every weight of the model, without optimizer state.
    pub fn load(self, learner: &mut Learner, model: &Model) -> Result<Loaded> {
        learner.load(
            self.base,
            &model.weights,
            LoadOptions {
                adapter: self.adapter,
                ..model.load_options()
            },
        )
    }
}
