//! How every command finds its model and its weights.

use std::cell::LazyCell;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use tracing::info;

use super::{Globals, destination};
use crate::config::{Override, Remembered, read_sections};
use crate::data;
use crate::diagnostic::{Diagnostics, is_same_file};
use crate::model::{Extensions, Model};
use crate::train::{self, Metadata, Origin, RunDirectory, WeightFiles};
use crate::weights::{Initializer, Store, WeightSpec};

pub const EXTENSIONS: Extensions = Extensions {
    model_keys: train::MODEL_KEYS,
    data_section: data::parse_section,
};

pub fn model(path: &Path, globals: &Globals) -> Result<Model> {
    with_overrides(path, &globals.set, globals)
}

fn with_overrides(path: &Path, overrides: &[Override], globals: &Globals) -> Result<Model> {
    let mut model = Model::load(path, overrides, &EXTENSIONS)?;
    let limit = &mut model.settings.memory_limit;
    *limit = globals.memory_limit.or(*limit);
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

    pub fn directory(&self, model_file: &Path) -> RunDirectory {
        RunDirectory::new(self.out.as_deref(), model_file)
    }

    /// Finds the weights, and loads the model file as they were trained in it.
    pub fn open(&self, path: &Path, globals: &Globals) -> Result<Trained> {
        let (directory, is_of_run) = self.run_directory(path)?;
        let origin = Origin::read(&directory)?;
        let other = origin.as_ref().filter(|it| it.is_of_another(path));
        let other_model = other
            .filter(|_| self.out.is_none())
            .map(|it| it.model.clone());
        let saved = |base: Option<PathBuf>| {
            Some(WeightFiles {
                base: base.filter(|it| it.exists())?,
                adapter: None,
            })
        };
        let mut files = self.given();
        if files.is_none() && other_model.is_none() {
            files = saved(Some(directory.best())).or(saved(Some(directory.last())));
        }
        let mut plain = None;
        if files.is_none() {
            files = saved(
                plain
                    .insert(model(path, globals)?)
                    .settings
                    .save_path
                    .clone(),
            );
        }
        let mut metadata = files
            .as_ref()
            .map(WeightFiles::metadata)
            .transpose()?
            .flatten();
        let of_files = origin.iter().filter(|_| is_of_run && other.is_none());
        let of_network = metadata.iter().flat_map(Metadata::overrides);
        let recalled = recall(
            of_network.chain(of_files.flat_map(|it| &it.overrides)),
            path,
            globals,
        )?;
        let model = match plain {
            Some(model) if recalled.is_empty() => model,
            _ => with_overrides(path, &[&recalled[..], &globals.set].concat(), globals)?,
        };
        let is_given = self.weights.is_some();
        if model.weights.is_empty() && !is_given {
            (files, metadata) = (None, None);
        }
        let replaced = origin
            .iter()
            .flat_map(|it| it.replaced_files(path))
            .collect();
        let pretrained = origin.map_or(Vec::new(), |origin| origin.pretrained);
        Ok(Trained {
            model,
            directory,
            pretrained,
            replaced,
            files,
            metadata,
            is_given,
            other_model,
        })
    }

    /// The model to train, in which the weights of its starting checkpoint compute what they did.
    pub fn open_to_train(&self, path: &Path, resume: bool, globals: &Globals) -> Result<Model> {
        let last = Some(self.directory(path).last()).filter(|last| resume && last.exists());
        let is_resumed = last.is_some();
        // A file that cannot be read is reported after the model's own mistakes.
        let start = last.or(self.weights.clone());
        let metadata = start.and_then(|file| Metadata::read(&file).ok().flatten());
        let shapes = |recalled: Option<Override>| {
            let overrides = [recalled.as_slice(), &globals.set].concat();
            let weights = with_overrides(path, &overrides, globals).ok()?.weights;
            Some(Vec::from_iter(weights.into_iter().map(|it| it.shape)))
        };
        let as_written = LazyCell::new(|| shapes(None));
        // Where the file gives a layer another size, it asks for a new head.
        let stays = |it: &&Remembered| {
            train::shapes_the_network(&it.section, &it.key)
                && (is_resumed || it.section == "model" || shapes(it.repeated()) == *as_written)
        };
        let remembered = metadata.iter().flat_map(Metadata::overrides);
        let recalled = recall(remembered.filter(stays), path, globals)?;
        with_overrides(path, &[&recalled[..], &globals.set].concat(), globals)
    }

    /// The run directory that goes with the weights, and whether they may be that run's own.
    fn run_directory(&self, model_file: &Path) -> Result<(RunDirectory, bool)> {
        let directory = self.directory(model_file);
        let Some(file) = &self.weights else {
            return Ok(match self.out {
                Some(_) => (directory, true),
                None => (directory.latest_run_of(model_file)?, true),
            });
        };
        let folder = RunDirectory {
            path: Path::new(".").join(file).with_file_name(""),
        };
        let is_own = [folder.best(), folder.last()]
            .iter()
            .any(|it| is_same_file(it, file));
        Ok((if is_own { folder } else { directory }, is_own))
    }
}

/// Those overrides of a run that neither an edit nor this command has replaced.
fn recall<'a>(
    remembered: impl Iterator<Item = &'a Remembered>,
    path: &Path,
    globals: &Globals,
) -> Result<Vec<Override>> {
    let file = read_sections(path, &mut Diagnostics::default())?;
    let recalled: Vec<_> = remembered
        .filter_map(|it| it.recall(&file, &globals.set))
        .collect();
    if !recalled.is_empty() {
        info!(
            "As in training: {}",
            Vec::from_iter(recalled.iter().map(Override::to_string)).join(" ")
        );
    }
    Ok(recalled)
}

/// A model, and where its weights are.
pub struct Trained {
    pub model: Model,
    pub directory: RunDirectory,
    /// The files that its run started from.
    pub pretrained: Vec<PathBuf>,
    /// What the model file names, where its run took other files.
    replaced: Vec<PathBuf>,
    files: Option<WeightFiles>,
    metadata: Option<Metadata>,
    /// Whether the user named the weights.
    is_given: bool,
    /// The model file of that name whose run is in the default directory, if it is not this one.
    other_model: Option<PathBuf>,
}

impl Trained {
    /// With nothing to train, 16-bit weights need no 32-bit master copy.
    pub fn frozen(mut self) -> Self {
        let weights = self.model.weights.iter_mut();
        weights.for_each(|weight| weight.trainable = false);
        self
    }

    /// The files that no output may replace.
    pub fn sources(&self) -> Vec<PathBuf> {
        let mut sources = destination::files_of(&self.model);
        if let Some(WeightFiles { base, adapter }) = &self.files {
            sources.extend([base].into_iter().chain(adapter).cloned());
        }
        [
            sources,
            self.directory.weight_files(),
            self.pretrained.clone(),
            self.replaced.clone(),
        ]
        .concat()
    }

    /// Says which weights are taken, and refuses those of another model. No tensor is read yet.
    pub fn choose(self) -> Result<(Model, Chosen)> {
        let Self {
            model,
            files,
            metadata,
            ..
        } = self;
        let Some(WeightFiles { base, adapter }) = &files else {
            // A .tflite backbone brings its values with it.
            let has_values = |it: &WeightSpec| matches!(it.initializer, Initializer::Values(_));
            let run = self
                .other_model
                .map(|other| format!("a run of {}", other.display()));
            let held = run.as_deref().unwrap_or("no checkpoint");
            let cause = format!("{} holds {held}", self.directory.path.display());
            ensure!(
                model.weights.iter().all(has_values),
                untrained(&model, &cause)
            );
            let metadata = Metadata::refit(&model)?;
            return Ok((model, Chosen { files, metadata }));
        };
        let mut path = base.display().to_string();
        if let Some(adapter) = adapter {
            path += &format!(" with the adapter {}", adapter.display());
        }
        let metadata = match metadata {
            Some(metadata) if metadata.untrained && !self.is_given => {
                bail!(untrained(
                    &model,
                    &format!("{path} was saved before the first step")
                ))
            }
            Some(mut metadata) => {
                metadata.restore_ids(base, &model)?;
                info!(
                    "Using {path} (epoch {}, step {})",
                    metadata.epoch, metadata.steps
                );
                metadata.without_resume()
            }
            None => {
                info!("Using {path}");
                Metadata::refit(&model)?
            }
        };
        let (changes, base) = (metadata.changed_inference(&model)?, base.clone());
        let chosen = Chosen { files, metadata };
        if changes.is_empty() {
            return Ok((model, chosen));
        }
        let (changes, file) = (changes.join("\n  "), model.path.display());
        let difference =
            format!("{file} is not the model that {path} was trained as:\n  {changes}");
        match chosen.misfit(&model) {
            Some(error) => bail!("{error:#}\n{difference}"),
            None => bail!(
                "{difference}\nhelp: undo that, or train the changed model with `trainer train {file} \
                 --weights {}`; adding `--max-steps 0` takes the weights as they are",
                base.display()
            ),
        }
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
        Ok(loaded.store)
    }

    /// Another model's checkpoint makes sound data look wrong, so its own error comes first.
    pub fn first_cause(&self, model: &Model, data_error: anyhow::Error) -> anyhow::Error {
        self.misfit(model).unwrap_or(data_error)
    }

    /// Why the weights do not load, if there is the memory to try.
    fn misfit(&self, model: &Model) -> Option<anyhow::Error> {
        let bytes: u64 = model.weights.iter().map(WeightSpec::stored_bytes).sum();
        let may_load = model
            .settings
            .memory_limit
            .is_none_or(|limit| bytes < limit);
        self.files.as_ref().filter(|_| may_load)?.load(model).err()
    }
}
