//! What a checkpoint says beside its tensors.
//!
//! None of it depends on the clock, on paths or on `epochs`, so equal runs write equal bytes.

use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::EpochRecord;
use super::best::Best;
use super::recipe::Recipe;
use crate::cpu::LossScale;
use crate::data::Fitted;
use crate::layers::Optimizer;
use crate::model::Model;
use crate::weights::{self, Format, Progress, Store};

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
    /// The layers that the weights were trained in, unless `resume` has them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) forward_pass: Option<Recipe>,
    /// Only `last.safetensors` and its copy have this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) resume: Option<Resume>,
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
    pub recipe: Recipe,
}

impl Metadata {
    /// None for a weight file that `train` did not write.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        let metadata = weights::read_metadata(path)?.filter(|value| !value.is_null());
        let metadata = metadata.map(serde_json::from_value).transpose();
        metadata.with_context(|| format!("cannot read what {} says about its run", path.display()))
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
        let resumed = self.resume.map(|resume| resume.recipe.forward_pass());
        Self {
            forward_pass: resumed.or(self.forward_pass),
            resume: None,
            ..self
        }
    }

    /// One line for each edit since training that changes what the weights compute.
    pub fn changed_layers(&self, model: &Model) -> Vec<String> {
        let changes = |saved| {
            Recipe::of_settings(model)
                .forward_pass()
                .changed_settings(saved)
        };
        self.forward_pass.as_ref().map(changes).unwrap_or_default()
    }

    /// The count that a `.bin` file ends with.
    pub fn progress(&self) -> Progress {
        Progress {
            epoch: self.epoch.try_into().unwrap_or(u32::MAX),
            steps: self.steps.try_into().unwrap_or(u32::MAX),
        }
    }

    /// Writes the format that the extension names. A `.safetensors` gets the optimizer's state
    /// only if it can be resumed from.
    pub(super) fn save(&self, path: &Path, store: &Store, optimizer: &Optimizer) -> Result<()> {
        match Format::of(path)? {
            Format::Bin => weights::save_bin(
                path,
                store,
                Some(self.progress()),
                optimizer.name() == "adam",
            ),
            Format::Safetensors => {
                let state = if self.resume.is_some() {
                    optimizer.state_names()
                } else {
                    &[]
                };
                weights::save_checkpoint(path, store, state, &serde_json::to_value(self)?)
            }
        }
    }
}
