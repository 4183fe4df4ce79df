//! A model file as a graph of layers: reading it, the passes over it, and lowering it to ops.

mod backbone;
mod family;
mod geometry;
mod inputs;
mod load;
mod lower;
mod net;
mod passes;
mod roll;
mod rounding;
mod settings;
mod spelling;
mod streaming;
mod survey;
#[cfg(test)]
mod tests;
mod tokens;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::config::{Properties, Remembered};
use crate::formats::Backbones;
use crate::formats::tflite::micro::Mel;
use crate::layers::{ANOMALY, COMMON, FILE_BACKBONE, INPUT, Loss, Optimizer, Shape, mel_of};
use crate::weights::WeightSpec;
use net::Net;

pub use crate::layers::ClassWeights;
pub use backbone::{BACKBONE, OF_BLOCKS, UNROLL};
pub use family::{Base, FACTS, FAMILY, Family};
pub use geometry::{Grid, Relation};
pub use load::Extensions;
pub use passes::pass_names;
pub use settings::{MODEL, Settings};
pub use spelling::SpeltKey;
pub use survey::LayerSummary;
pub use tokens::Tokens;

/// An input, label or output of the model.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct Port {
    pub name: String,
    pub shape: Shape,
}

impl Port {
    /// Values per sample.
    pub fn size(&self) -> usize {
        self.shape.iter().product()
    }
}

#[derive(Clone, Debug)]
pub struct Label {
    /// Named like its output and, but for the next token, shaped like it.
    pub port: Port,
    pub loss: Loss,
    /// An index into `Model::outputs`.
    pub output: usize,
}

pub struct Model {
    pub path: PathBuf,
    /// The INI files that it includes, however deep.
    pub included: Vec<PathBuf>,
    pub backbones: Arc<Backbones>,
    /// What `pretrained` names.
    pub base: Option<Arc<Base>>,
    pub tokens: Option<Tokens>,
    pub overrides: Vec<Remembered>,
    pub settings: Settings,
    pub optimizer: Option<Optimizer>,
    /// The sections `train_set`, `valid_set` and `test_set` that it has.
    pub data: Vec<Properties>,
    /// How its family prepares pictures, as a data section of no files.
    pub preparation: Option<Properties>,
    /// In the order of a `.bin` file. `Op::Param` counts in this list in every lowering.
    pub weights: Vec<WeightSpec>,
    pub inputs: Vec<Port>,
    pub labels: Vec<Label>,
    pub outputs: Vec<Port>,
    /// In execution order, with the layers that the passes add.
    pub layers: Vec<LayerSummary>,
    /// After the last pass.
    net: Net,
    /// With backbones spliced and cells unrolled, but no layer added.
    written: Net,
}

impl Model {
    /// Each layer that runs a `.tflite` or an `.onnx` file, with that file.
    pub fn backbone_files(&self) -> impl Iterator<Item = (&str, &Path)> {
        let nodes = self.written.nodes.iter();
        nodes.filter_map(|node| Some((node.name(), node.keys().try_get(FILE_BACKBONE.model_path)?)))
    }

    /// The layers that stay float in an int8 export.
    pub fn layers_of_wide_values(&self) -> Vec<String> {
        let nodes = self
            .net
            .nodes
            .iter()
            .filter(|node| node.layer.kind.has_wide_values);
        nodes.map(|node| node.name().to_owned()).collect()
    }

    /// The `log_mel` layer that is all that reads the model's only input, if there is one, and its name.
    pub fn front_end(&self) -> Option<(&str, Mel)> {
        let mut nodes = self.net.nodes.iter();
        let is_plain = |node: &&net::Node| {
            node.kind() == "input"
                && ![INPUT.normalization, INPUT.standardization]
                    .iter()
                    .any(|key| node.keys().get(key))
        };
        let node = nodes
            .find(|node| !is_plain(node))
            .filter(|node| node.kind() == "log_mel")?;
        let [input] = &self.inputs[..] else {
            return None;
        };
        Some((node.name(), mel_of(node.keys(), input.size())))
    }

    /// Of the `anomaly_score` layer of this name.
    pub fn false_alarm_rate(&self, layer: &str) -> Option<f64> {
        let node = self.net.nodes.iter().find(|node| node.name() == layer)?;
        node.keys().try_get(ANOMALY.false_alarm_rate)
    }

    /// The first that has `engine = gpu`.
    pub fn layer_on_gpu(&self) -> Option<&str> {
        let is_on_gpu = |node: &&net::Node| node.keys().try_get(COMMON.engine) == Some("gpu");
        self.written
            .nodes
            .iter()
            .find(is_on_gpu)
            .map(|node| node.name())
    }

    /// Every stored value: statistics too, and shared weights once.
    pub fn parameters(&self) -> u64 {
        self.layers.iter().map(|layer| layer.parameters).sum()
    }

    pub fn trainable_parameters(&self) -> u64 {
        self.layers
            .iter()
            .map(|layer| layer.trainable_parameters)
            .sum()
    }
}
