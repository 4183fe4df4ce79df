//! How a model's outputs, and an exported file's inputs, are to be read.

use serde::{Deserialize, Serialize};

use crate::data::Fitted;
use crate::layers::Loss;
use crate::model::{Model, Port};

/// What `predict` needs to treat the file as it treats the model. It travels in the file.
#[derive(Serialize, Deserialize)]
pub struct Reading {
    pub fitted: Fitted,
    /// Each input's `[C, H, W]`, and whether the file wants its channels last.
    pub inputs: Vec<([usize; 3], bool)>,
    pub outputs: Vec<OutputForm>,
    /// Of the lists of ids, which `fitted` is without.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ids_checksum: Option<u32>,
}

/// How to read one of the model's outputs.
#[derive(Serialize, Deserialize)]
pub struct OutputForm {
    pub name: String,
    /// Values per sample.
    pub size: usize,
    pub meaning: Meaning,
}

#[derive(Serialize, Deserialize)]
pub enum Meaning {
    /// A probability for each of these classes, or one value: that of the second of two.
    OneClassOf(Vec<String>),
    /// One name for each value.
    Named(Vec<String>),
    Plain,
}

pub fn output_form(model: &Model, port: &Port, fitted: &Fitted) -> OutputForm {
    let (name, size) = (port.name.clone(), port.size());
    let label = model.labels.iter().find(|label| label.port.name == name);
    let is_choice = label.is_some_and(|label| matches!(label.loss, Loss::CrossSoftmax | Loss::Kld));
    let names = fitted
        .value_names(&name)
        .filter(|names| names.len() == size);
    let meaning = match (fitted.classes(&name), names) {
        // Several rows per sample, as in a sequence.
        _ if size != port.shape[2] => Meaning::Plain,
        (Some(classes), _) if classes.len() == size.max(2) => Meaning::OneClassOf(classes.to_vec()),
        (_, Some(names)) if is_choice => Meaning::OneClassOf(names.to_vec()),
        (_, Some(names)) => Meaning::Named(names.to_vec()),
        _ if is_choice => Meaning::OneClassOf((0..size).map(|class| class.to_string()).collect()),
        _ => Meaning::Plain,
    };
    OutputForm {
        name,
        size,
        meaning,
    }
}
