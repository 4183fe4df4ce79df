//! `export`: a `.tflite`, an `.onnx`, NNTrainer's `.bin`, the full INI file, an adapter, or a pretrained model for other programs.

mod agreement;
mod compare;
mod convert;
mod describe;
mod finishing;
mod layer_names;
mod onnx;
mod options;
mod pretrained;
mod quantizer;
mod report;
mod runner;
mod samples;

use std::path::{Path, absolute};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::destination::check_destination;
use super::job::Job;
use super::trained::Trained;
use super::wording::Worded;
use crate::diagnostic::{is_same_file, write_atomically};
use crate::engine::Cpu;
use crate::learner::Learner;
use crate::weights::{self, Format};

pub use convert::{Conversion, OnBoard, check_side_files};
pub use options::{GgufType, Layout, OnnxOptions, Quantization, TfliteOptions};

/// What to write.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Export {
    /// A TensorFlow Lite model.
    Tflite(TfliteOptions),
    /// An ONNX model.
    Onnx(OnnxOptions),
    /// The weights in NNTrainer's layout.
    Bin,
    /// The model file with every default spelt out.
    Ini,
    /// Only the weights that training changes.
    Adapter,
    /// A folder for `transformers`, with any LoRA pairs merged in.
    Hf,
    /// A folder for PEFT, with the LoRA pairs and any head.
    Peft,
    /// A language model for llama.cpp.
    Gguf(GgufType),
}

/// By default, the file is in the working directory and named after the model file. It is never one
/// that the command reads.
pub fn export(job: &Job, form: &Export, output: Option<&Path>) -> Result<Worded> {
    let extension = match form {
        Export::Tflite(_) => ".tflite",
        Export::Onnx(_) => ".onnx",
        Export::Bin => ".bin",
        Export::Ini => ".full.ini",
        Export::Adapter => ".adapter.safetensors",
        Export::Hf => "-hf",
        Export::Peft => "-peft",
        Export::Gguf(_) => ".gguf",
    };
    let mut name = job.model.file_stem().unwrap_or_default().to_owned();
    name.push(extension);
    let (path, mut trained) = (output.unwrap_or(name.as_ref()), job.open()?);
    // NNTrainer's users keep one .bin, and write the tuned weights back to it. A copy is kept.
    let base = (matches!(form, Export::Bin) && !trained.pretrained.is_empty())
        .then(|| trained.pretrained.remove(0));
    check_destination(path, "-o", &trained.sources())?;
    match form {
        Export::Tflite(options) => return write_tflite(job, trained, options, path),
        Export::Onnx(options) => return onnx::write(job, trained, options, path),
        Export::Hf | Export::Peft | Export::Gguf(_) => {
            return pretrained::export(job, trained, form, path);
        }
        Export::Ini => {
            let text = trained
                .model
                .to_ini(absolute(path)?.parent().context("-o names no file")?, true);
            write_atomically(path, |file| Ok(file.write_all(text.as_bytes())?))?;
        }
        Export::Bin | Export::Adapter => {
            let format = if matches!(form, Export::Bin) {
                Format::Bin
            } else {
                Format::Safetensors
            };
            ensure!(
                Format::of(path).ok().is_none_or(|named| named == format),
                "{} would be read back as another format; end its name in {extension}",
                path.display()
            );
            let (directory, mut learner) = (
                trained.directory.clone(),
                Learner::new(Box::new(Cpu::new(1)?)),
            );
            let (model, chosen) = trained.choose()?;
            chosen.load(&mut learner, &model)?;
            base.filter(|base| is_same_file(base, path))
                .map(|base| directory.keep_base(&base))
                .transpose()?;
            let (store, adam) = (
                learner.store()?,
                model.optimizer.is_some_and(|it| it.name() == "adam"),
            );
            match format {
                Format::Bin => {
                    weights::save_bin(path, store, Some(chosen.metadata.progress()), adam)?
                }
                Format::Safetensors => chosen.metadata.save_adapter(path, store)?,
            }
        }
    }
    let bytes = path.metadata()?.len();
    Ok(Worded {
        text: format!("Wrote {} ({bytes} bytes)", path.display()),
        json: json!({"file": path.to_string_lossy(), "bytes": bytes}),
    })
}

fn write_tflite(
    job: &Job,
    trained: Trained,
    options: &TfliteOptions,
    path: &Path,
) -> Result<Worded> {
    let (mut trained, mut learner) = (trained.frozen(), job.options.learner(None)?);
    trained.model.settings.memory_limit = None;
    check_side_files(path, options, &trained.sources())?;
    let (model, mut chosen) = trained.choose()?;
    chosen.metadata.fitted.assume_sound(&model);
    let conversion = Conversion {
        model: &model,
        fitted: &chosen.metadata.fitted,
        samples: None,
        options,
        limits: job.options.for_engine()?,
    };
    conversion.write(path, &mut learner, |learner| chosen.load(learner, &model))
}
