//! How every command finds its model and its weights.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use tracing::{info, warn};

use super::destination::files_of;
use super::job::Job;
use super::network_file::as_model_file;
use super::record::{Metadata, Origin, RunDirectory, WeightFiles};
use crate::data::Fitted;
use crate::diagnostic::is_same_file;
use crate::engine::Cpu;
use crate::formats::is_network_file;
use crate::learner::Learner;
use crate::model::Model;
use crate::weights::{Initializer, WeightSpec};

impl Job {
    /// Finds the weights, and loads the model file as they were trained in it.
    pub(crate) fn open(&self) -> Result<Trained> {
        let (path, mut file) = (&*self.model, self.file()?);
        if is_network_file(path) {
            let network = &file.backbones.get(path.into())?.file;
            file.text = Some(as_model_file(self, network)?.into());
        }
        let (directory, is_of_run) = self.run_directory()?;
        let origin = Origin::read(&directory.path)?;
        let other = origin.as_ref().filter(|it| it.is_of_another(path));
        let other_model = other
            .filter(|_| self.out.is_none())
            .map(|it| it.model.clone());
        let mut base = self.weights.clone();
        if base.is_none() && other_model.is_none() && self.adapter.is_none() {
            base = [directory.best(), directory.last()]
                .into_iter()
                .find(|it| it.exists());
        }
        let mut plain = None;
        if base.is_none() {
            let model = plain.insert(file.load(&[])?);
            let copy = model
                .settings
                .save_path
                .clone()
                .filter(|it| it.exists() && self.adapter.is_none());
            base = copy.or(self
                .given(model.base.as_deref())?
                .map(|it| it.base.path.to_owned()));
        }
        let mut files = base.map(|base| Files {
            base,
            adapter: self.adapter.clone(),
        });
        let mut metadata = files
            .as_ref()
            .map(|it| it.borrowed().metadata())
            .transpose()?
            .flatten();
        let of_files = origin.iter().filter(|_| is_of_run && other.is_none());
        let of_network = metadata.iter().flat_map(Metadata::overrides);
        let recalled = file.recall(of_network.chain(of_files.flat_map(|it| &it.overrides)))?;
        let model = plain
            .filter(|_| recalled.is_empty())
            .map_or_else(|| file.load(&recalled), Ok)?;
        let is_given = self.weights.is_some() || self.adapter.is_some();
        if model.weights.is_empty() && !is_given {
            (files, metadata) = (None, None);
        }
        let replaced = origin
            .iter()
            .flat_map(|it| it.replaced_files(path))
            .collect();
        let pretrained = origin.map_or(Vec::new(), |origin| origin.pretrained);
        let beside = RunDirectory {
            path: path
                .with_file_name("")
                .join(RunDirectory::new(None, path).path),
        };
        let is_missed = self.out.is_none()
            && beside.last().exists()
            && !is_same_file(&beside.last(), &directory.last());
        let run_beside = is_missed.then_some(beside.path);
        Ok(Trained {
            model,
            directory,
            pretrained,
            replaced,
            files,
            metadata,
            is_given,
            run_beside,
            other_model,
        })
    }

    /// The run directory that goes with the weights, and whether they may be that run's own.
    fn run_directory(&self) -> Result<(RunDirectory, bool)> {
        let directory = self.directory();
        let Some(file) = &self.weights else {
            return Ok(match self.out {
                Some(_) => (directory, true),
                None => (directory.latest_run_of(&self.model)?, true),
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

struct Files {
    base: PathBuf,
    adapter: Option<PathBuf>,
}

impl Files {
    fn borrowed(&self) -> WeightFiles<'_> {
        WeightFiles {
            base: (&self.base).into(),
            adapter: self.adapter.as_deref(),
        }
    }
}

/// A model, and where its weights are.
pub struct Trained {
    pub model: Model,
    pub directory: RunDirectory,
    /// The files that its run started from.
    pub pretrained: Vec<PathBuf>,
    /// What the model file names, where its run took other files.
    replaced: Vec<PathBuf>,
    files: Option<Files>,
    metadata: Option<Metadata>,
    /// Whether the user named the weights.
    is_given: bool,
    /// The run that was started in the model file's folder, if this command was not.
    run_beside: Option<PathBuf>,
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
        let mut sources = files_of(&self.model);
        if let Some(Files { base, adapter }) = &self.files {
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
        let Some(Files { base, adapter }) = &files else {
            // A backbone brings its values with it.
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
                metadata.restore_ids(base.into(), &model)?;
                info!(
                    "Using {path} (epoch {}, step {})",
                    metadata.epoch, metadata.steps
                );
                metadata.without_resume()
            }
            None if base.is_dir() && !self.is_given => {
                if let Some(beside) = &self.run_beside {
                    let here = self.directory.path.display();
                    bail!(
                        "{here} holds no checkpoint of this model, but there is a run beside its file\nhelp: add `--out {}`",
                        beside.display()
                    );
                }
                let metadata = Metadata::refit(&model)?;
                let name = model.base.as_ref().map_or(&path, |it| &it.folder.name);
                ensure!(
                    has_own_head(&model, &metadata.fitted),
                    untrained(
                        &model,
                        &format!(
                            "{name} has no head for these classes, and {} holds no checkpoint",
                            self.directory.path.display()
                        )
                    )
                );
                warn!(
                    "using {name} as it is, since {} holds no checkpoint of this model",
                    self.directory.path.display()
                );
                metadata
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

/// Whether any classes are those of the pretrained model's head, by name or by number.
fn has_own_head(model: &Model, fitted: &Fitted) -> bool {
    let own = model
        .base
        .as_ref()
        .map_or(Vec::new(), |it| it.folder.labels());
    let is_same = |(place, (class, own)): (usize, (&String, &String))| {
        class.to_lowercase() == own.to_lowercase() || *class == place.to_string()
    };
    // Two classes without names are what a model's file says when it says nothing.
    let is_unnamed = |classes: &[String]| own.is_empty() && classes == ["0", "1"];
    let mut all = model
        .labels
        .iter()
        .filter_map(|label| fitted.classes(&label.port.name));
    all.all(|classes| {
        is_unnamed(classes)
            || classes.len() == own.len() && classes.iter().zip(&own).enumerate().all(is_same)
    })
}

fn untrained(model: &Model, cause: &str) -> anyhow::Error {
    anyhow::anyhow!(
        "the model has no trained weights: {cause}\n\
         help: run `trainer train {}` first, or name the weights with --weights FILE or --out DIR",
        model.path.display()
    )
}

pub struct Chosen {
    files: Option<Files>,
    pub metadata: Metadata,
}

impl Chosen {
    /// Call it after compiling, which refuses a model that does not fit in memory.
    pub fn load(&self, learner: &mut Learner, model: &Model) -> Result<()> {
        match &self.files {
            None => learner.initialize(&model.weights)?,
            Some(files) => files
                .borrowed()
                .load(learner, model)?
                .report
                .iter()
                .filter(|_| model.base.is_none())
                .for_each(|report| info!("{report}")),
        }
        Ok(())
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
        let files = self.files.as_ref().filter(|_| may_load)?;
        files
            .borrowed()
            .load(&mut Learner::new(Box::new(Cpu::new(1).ok()?)), model)
            .err()
    }
}
