//! What every command is told: the model file, its weights, and what it may use.

use std::cell::LazyCell;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use tracing::info;

use super::keys::RUN;
use super::record::{Metadata, RunDirectory, WeightFiles, shapes_the_network};
use crate::config::{Override, Remembered, read_sections};
use crate::data::{TRAINING_SET, parse_section};
use crate::diagnostic::{Diagnostics, Input};
use crate::engine::Options as Limits;
use crate::formats::Backbones;
use crate::formats::huggingface::peft::Lora;
use crate::model::{Base, Extensions, Model};
use crate::weights::peft_folder;

const MOST_THREADS: usize = 1024;

/// What a model runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum Engine {
    /// The processor's cores
    Cpu,
    /// A device of Vulkan or Metal
    Gpu,
}

/// What a model may use, and changes to its file.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// As `--set`, in order.
    pub overrides: Vec<Override>,
    /// By default, one per core. Results do not depend on it.
    pub threads: Option<usize>,
    /// In bytes. It replaces the model file's `memory_limit`.
    pub memory_limit: Option<u64>,
    /// Of first weights, shuffling, augmentation and dropout; by default 0.
    pub seed: Option<u64>,
    /// It replaces the model file's `engine`.
    pub engine: Option<Engine>,
    /// Which GPU, by its place in `commands::devices`. It implies that engine.
    pub device: Option<usize>,
    /// For a program that does nothing else: the limit then holds for all that the process is measured
    /// to take. The function is called to return the heap's free memory to the system.
    pub whole_process: Option<fn()>,
    /// A fold or a trial reads no test set, and writes nothing outside its own folder.
    pub(crate) is_trial: bool,
}

impl Options {
    /// Without what a model's settings and data add.
    pub(crate) fn for_engine(&self) -> Result<Limits> {
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let threads = self.threads.unwrap_or_else(|| cores().min(MOST_THREADS));
        ensure!(
            (1..=MOST_THREADS).contains(&threads),
            "the threads are from 1 to {MOST_THREADS}, not {threads}"
        );
        let (memory_limit, whole_process) = (self.memory_limit, self.whole_process);
        Ok(Limits {
            threads,
            memory_limit,
            whole_process,
            ..Default::default()
        })
    }
}

/// A model file, and where its weights are.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Job {
    /// An INI file or, to predict with, inspect or convert, a `.tflite` or an `.onnx`.
    pub model: PathBuf,
    /// A `.safetensors` or `.bin` file. By default, the run directory's best.
    pub weights: Option<PathBuf>,
    /// Loaded over `weights`, or over the model's `pretrained`: one of ours, or a folder of PEFT's.
    pub adapter: Option<PathBuf>,
    /// The run directory. By default, `runs/` and the model file's stem.
    pub out: Option<PathBuf>,
    /// What it may use.
    pub options: Options,
    /// The sizes that an `.onnx` file leaves open, by their names.
    pub sizes: Vec<(String, usize)>,
}

impl Job {
    /// A PEFT adapter brings its own choice of layers, rank and scale.
    pub(crate) fn file(&self) -> Result<ModelFile> {
        let mut file = ModelFile::new(&self.model, &self.options);
        if let Some(folder) = self.adapter.as_deref().and_then(peft_folder) {
            let Lora {
                rank,
                alpha,
                targets,
            } = Lora::read(folder)?;
            let patterns = Vec::from_iter(targets.iter().map(|it| {
                if it.contains('.') {
                    format!("*{it}")
                } else {
                    format!("*.{it}")
                }
            }));
            for (key, value) in [
                ("lora", patterns.join(", ")),
                ("lora_rank", rank.to_string()),
                ("lora_alpha", alpha.to_string()),
            ] {
                file.options.overrides.push(
                    format!("model.{key}={value}")
                        .parse()
                        .map_err(anyhow::Error::msg)?,
                );
            }
        }
        Ok(file)
    }

    /// The weights that the user has named: on the command line, or else as the model's `base`.
    pub(crate) fn given<'a>(&'a self, base: Option<&'a Base>) -> Result<Option<WeightFiles<'a>>> {
        let (path, adapter) = (
            self.weights.as_ref().or(base.map(|it| &it.folder.path)),
            self.adapter.as_deref(),
        );
        ensure!(
            path.is_some() || adapter.is_none(),
            "an adapter needs its base: give --weights, or `pretrained` in [Model]"
        );
        Ok(path.map(|path| WeightFiles {
            base: path.into(),
            adapter,
        }))
    }

    pub(crate) fn for_trial(&self, folder: PathBuf) -> Self {
        let options = Options {
            is_trial: true,
            ..self.options.clone()
        };
        Self {
            out: Some(folder),
            options,
            ..self.clone()
        }
    }

    pub(crate) fn directory(&self) -> RunDirectory {
        RunDirectory::new(self.out.as_deref(), &self.model)
    }
}

pub const EXTENSIONS: Extensions = Extensions {
    model_keys: RUN.table,
    data_section: parse_section,
};

/// A model file, which may have to be loaded again with what a checkpoint remembers.
#[derive(Clone)]
pub struct ModelFile {
    pub path: PathBuf,
    /// Stands in for the file.
    pub text: Option<Vec<u8>>,
    pub options: Options,
    pub backbones: Arc<Backbones>,
}

impl ModelFile {
    pub fn new(path: &Path, options: &Options) -> Self {
        Self {
            path: path.to_owned(),
            text: None,
            options: options.clone(),
            backbones: Arc::default(),
        }
    }

    fn input(&self) -> Input<'_> {
        Input {
            path: &self.path,
            bytes: self.text.as_deref(),
        }
    }

    /// The options' own overrides come after these.
    pub fn load(&self, overrides: &[Override]) -> Result<Model> {
        let overrides = [overrides, &self.options.overrides].concat();
        let mut model = Model::load(
            self.input(),
            &overrides,
            &EXTENSIONS,
            self.backbones.clone(),
        )?;
        let limit = &mut model.settings.memory_limit;
        *limit = self.options.memory_limit.or(*limit);
        if self.options.is_trial {
            let is_fold = model.data.iter().any(|keys| keys.is_set(TRAINING_SET.fold));
            model
                .data
                .retain(|keys| keys.name == "train_set" || keys.name == "valid_set" && !is_fold);
            (model.settings.save_path, model.settings.save_best_path) = (None, None);
        }
        Ok(model)
    }

    /// Those overrides of a run that neither an edit nor this command has replaced.
    pub fn recall<'a>(
        &self,
        remembered: impl Iterator<Item = &'a Remembered>,
    ) -> Result<Vec<Override>> {
        let file = read_sections(self.input(), &mut Diagnostics::default())?;
        let recalled =
            Vec::from_iter(remembered.filter_map(|it| it.recall(&file, &self.options.overrides)));
        if !recalled.is_empty() {
            info!(
                "As in training: {}",
                Vec::from_iter(recalled.iter().map(Override::to_string)).join(" ")
            );
        }
        Ok(recalled)
    }

    /// The model to train, in which the weights of its starting checkpoint compute what they did.
    pub fn load_to_train(&self, start: Option<&Metadata>, is_resumed: bool) -> Result<Model> {
        let shapes = |recalled: Option<Override>| {
            let weights = self.load(recalled.as_slice()).ok()?.weights;
            Some(Vec::from_iter(weights.into_iter().map(|it| it.shape)))
        };
        let as_written = LazyCell::new(|| shapes(None));
        // Where the file gives a layer another size, it asks for a new head.
        let stays = |it: &&Remembered| {
            shapes_the_network(&it.section, &it.key)
                && (is_resumed || it.section == "model" || shapes(it.repeated()) == *as_written)
        };
        self.load(
            &self.recall(
                start
                    .into_iter()
                    .flat_map(Metadata::overrides)
                    .filter(stays),
            )?,
        )
    }
}
