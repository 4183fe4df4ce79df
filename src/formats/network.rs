//! A `.tflite` or an `.onnx` file, as far as the two are alike.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::{End, Imported, Operator, onnx, tflite};
use crate::diagnostic::{Input, has_extension};
use crate::weights::file_digest;

pub enum Network {
    Tflite(tflite::Model),
    Onnx(onnx::Model),
}

pub fn is_network_file(path: &Path) -> bool {
    has_extension(path, &["tflite", "onnx"])
}

impl Network {
    /// The file, and a digest of it with its external data.
    pub fn read(input: Input) -> Result<(Self, String)> {
        let read = || {
            let bytes = input
                .bytes
                .map_or_else(|| fs::read(input.path), |it| Ok(it.to_vec()))?;
            let digest = |bytes: &[u8]| {
                file_digest(Input {
                    bytes: Some(bytes),
                    ..input
                })
            };
            let mut whole = digest(&bytes)?;
            if !has_extension(input.path, &["onnx"]) {
                return anyhow::Ok((Self::Tflite(tflite::Model::from_bytes(&bytes)?), whole));
            }
            let file =
                onnx::Model::read(bytes.into(), input.bytes.is_none().then_some(input.path))?;
            for data in file.external.values() {
                whole = digest((whole + &digest(data)?).as_bytes())?;
            }
            Ok((Self::Onnx(file), whole))
        };
        read().with_context(|| format!("cannot read {}", input.path.display()))
    }

    /// The files beside it that hold its weights.
    pub fn external_files(&self) -> Vec<PathBuf> {
        match self {
            Self::Tflite(_) => Vec::new(),
            Self::Onnx(file) => file.external.keys().cloned().collect(),
        }
    }

    pub fn inputs(&self) -> Vec<End> {
        match self {
            Self::Tflite(file) => file.ends(&file.inputs, &file.metadata.inputs),
            Self::Onnx(file) => file.inputs.clone(),
        }
    }

    pub fn outputs(&self) -> Vec<End> {
        match self {
            Self::Tflite(file) => file.ends(&file.outputs, &file.metadata.outputs),
            Self::Onnx(file) => file.outputs.clone(),
        }
    }

    /// What our own export has noted for `predict`.
    pub fn own_description(&self) -> Option<&str> {
        match self {
            Self::Tflite(file) => file.metadata.own.as_deref(),
            Self::Onnx(file) => file.metadata.get(onnx::OWN_KEY).map(String::as_str),
        }
    }

    pub fn has_channels_last(&self) -> bool {
        matches!(self, Self::Tflite(_))
    }

    /// The `input_shape` of a layer that feeds an input of this shape.
    pub fn layer_shape(&self, shape: &[usize]) -> Result<[usize; 3]> {
        Ok(match *shape {
            [_, height, width, channels] if self.has_channels_last() => [channels, height, width],
            [_, channels, height, width] => [channels, height, width],
            [steps, 1, width] | [_, steps, width] => [1, steps, width],
            [_, width] | [width] => [1, 1, width],
            _ => bail!("that is not a batch with one to three more axes"),
        })
    }

    /// The names at which it can be cut.
    pub fn tensors(&self) -> Vec<&str> {
        match self {
            Self::Tflite(file) => file.named_tensors().map(|it| it.0).collect(),
            Self::Onnx(file) => file.tensors().collect(),
        }
    }

    /// One call on inputs of these shapes, which gives the named `tensors` or, with none, its outputs. Without
    /// `learns`, its weights are constants.
    pub fn import(
        &self,
        shapes: &[Vec<usize>],
        tensors: &[&str],
        learns: bool,
    ) -> Result<Imported> {
        ensure!(
            !tensors.is_empty() || !self.outputs().is_empty(),
            "it has no outputs"
        );
        match self {
            Self::Tflite(file) => tflite::differentiable(file, tensors, learns),
            Self::Onnx(file) => Ok(onnx::import(file, shapes, tensors, learns)?.0),
        }
    }

    /// One call as a runtime computes it, and the operators that depend on the inputs.
    pub fn as_run(&self, shapes: &[Vec<usize>]) -> Result<(crate::ir::Graph, Vec<Operator>)> {
        ensure!(!self.outputs().is_empty(), "it has no outputs");
        match self {
            Self::Tflite(file) => {
                let graph = tflite::runnable_graph(file, &file.output_tensors())?;
                let operators = tflite::operators(file, &graph);
                Ok((graph, operators))
            }
            Self::Onnx(file) => onnx::import(file, shapes, &[], false)
                .map(|(imported, operators)| (imported.graph, operators)),
        }
    }
}
