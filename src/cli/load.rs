//! How every command finds its model and its weights.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use tracing::{info, warn};

use super::{Globals, destination};
use crate::data;
use crate::model::{Extensions, Model};
use crate::train::{self, Metadata, RunDirectory, WeightFiles};
use crate::weights::{Initializer, Store, WeightSpec};

pub const EXTENSIONS: Extensions = Extensions {
    model_keys: train::MODEL_KEYS,
    data_section: data::parse_section,
};

pub fn model(path: &Path, globals: &Globals) -> Result<Model> {
    let mut model = Model::load(path, &globals.set, &EXTENSIONS)?;
    let limit = &mut model.settings.memory_limit;
    *limit = globals.memory_limit.or(*limit);
    Ok(model)
}

/// With nothing to train, 16-bit weights need no 32-bit master copy.
pub fn frozen_model(path: &Path, globals: &Globals) -> Result<Model> {
    let mut model = model(path, globals)?;
    model
        .weights
        .iter_mut()
        .for_each(|weight| weight.trainable = false);
    Ok(model)
}

#[derive(clap::Args)]
pub struct WeightArgs {
    /// A .safetensors or .bin file to take the weights from
    #[arg(long, value_name = "FILE")]
    pub weights: Option<PathBuf>,
    /// An adapter to load over --weights
    #[arg(long, value_name = "FILE", requires = "weights")]
    pub adapter: Option<PathBuf>,
    /// The run directory [default: runs/<the model file's stem>]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
}

impl WeightArgs {
    pub fn given(&self) -> Option<WeightFiles> {
        let (base, adapter) = (self.weights.clone()?, self.adapter.clone());
        Some(WeightFiles { base, adapter })
    }

    pub fn directory(&self, model: &Model) -> RunDirectory {
        RunDirectory::new(self.out.as_deref(), &model.path)
    }

    /// The weights that were given, else those that training saved.
    fn find(&self, model: &Model) -> Option<WeightFiles> {
        let directory = self.directory(model);
        let saved = [
            Some(directory.best()),
            Some(directory.last()),
            model.settings.save_path.clone(),
        ];
        let mut saved = saved.into_iter().flatten();
        let found = saved.find(|path| !model.weights.is_empty() && path.exists());
        self.given().or(found.map(|base| WeightFiles {
            base,
            adapter: None,
        }))
    }

    /// The model's files and the weights that `choose` takes.
    pub fn sources(&self, model: &Model) -> Vec<PathBuf> {
        let mut sources = destination::files_of(model);
        sources.extend(self.find(model).map(|files| files.base));
        sources.extend(self.adapter.clone());
        let directory = self.directory(model);
        sources.extend([directory.best(), directory.last()]);
        sources
    }

    /// Picks the trained weights, and says which. Only their description is read yet.
    pub fn choose(&self, model: &Model) -> Result<Chosen> {
        let directory = self.directory(model);
        let Some(files) = self.find(model) else {
            // A .tflite backbone brings its values with it.
            if !model
                .weights
                .iter()
                .all(|weight| matches!(weight.initializer, Initializer::Values(_)))
            {
                return Err(untrained(
                    model,
                    &format!("{} holds no checkpoint", directory.path.display()),
                ));
            }
            let metadata = Metadata::refit(model)?;
            return Ok(Chosen {
                files: None,
                metadata,
            });
        };
        let mut path = files.base.display().to_string();
        if let Some(adapter) = &self.adapter {
            path += &format!(" with the adapter {}", adapter.display());
        }
        let metadata = match files.metadata()? {
            Some(metadata) if metadata.untrained && self.weights.is_none() => {
                bail!(untrained(
                    model,
                    &format!("{path} was saved before the first step")
                ))
            }
            Some(metadata) => {
                info!(
                    "Using {path} (epoch {}, step {})",
                    metadata.epoch, metadata.steps
                );
                metadata.without_resume()
            }
            None => {
                info!("Using {path}");
                Metadata::refit(model)?
            }
        };
        Ok(Chosen {
            files: Some(files),
            metadata,
        })
    }
}

fn untrained(model: &Model, cause: &str) -> anyhow::Error {
    anyhow::anyhow!(
        "the model has no trained weights: {cause}\n\
         help: run `trainer train {}` first, or name the weights with --weights FILE or --out DIR",
        model.path.display()
    )
}

pub struct Chosen {
    files: Option<WeightFiles>,
    pub metadata: Metadata,
}

impl Chosen {
    /// Call it after compiling, which refuses a model that does not fit in memory.
    pub fn load(&self, model: &Model) -> Result<Store> {
        let Some(files) = &self.files else {
            return Ok(Store::initialize(&model.weights, 0));
        };
        let loaded = files.load(model)?;
        if let Some(report) = loaded.report {
            info!("{report}");
        }
        let changes = self.metadata.changed_layers(model);
        if !changes.is_empty() {
            warn!(
                "the layers have changed since these weights were trained, \
                 so the results may be wrong:\n  {}",
                changes.join("\n  ")
            );
        }
        Ok(loaded.store)
    }

    /// Another model's checkpoint makes sound data look wrong, so its own error comes first.
    pub fn first_cause(&self, model: &Model, data_error: anyhow::Error) -> anyhow::Error {
        let bytes: u64 = model.weights.iter().map(WeightSpec::stored_bytes).sum();
        let may_load = model
            .settings
            .memory_limit
            .is_none_or(|limit| bytes < limit);
        let files = self.files.as_ref().filter(|_| may_load);
        files
            .and_then(|files| files.load(model).err())
            .unwrap_or(data_error)
    }
}
