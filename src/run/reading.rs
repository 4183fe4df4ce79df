//! How a model's outputs, and an exported file's inputs, are to be read.

use serde::{Deserialize, Serialize};

use super::measure::largest;
use crate::data::Fitted;
use crate::formats::tflite::micro::Mel;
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
    /// What makes the input of sound, if that is not in the file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub front_end: Option<Mel>,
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
    /// For each pixel, a probability for each of these classes.
    Mask {
        classes: Vec<String>,
        sides: [usize; 2],
    },
    /// One name for each value.
    Named(Vec<String>),
    /// How unusual the sample is, and the least score of an anomaly.
    Score {
        threshold: Option<f32>,
    },
    Plain,
}

impl Meaning {
    /// The number of the class that these values stand for, if they stand for one. An anomaly is 1.
    pub fn answer(&self, values: &[f32]) -> Option<usize> {
        match (self, values) {
            (Self::OneClassOf(classes), &[second]) if classes.len() == 2 => {
                Some((second > 0.5).into())
            }
            (Self::OneClassOf(_), _) => Some(largest(values)),
            (
                &Self::Score {
                    threshold: Some(threshold),
                },
                &[score],
            ) => Some((score >= threshold).into()),
            _ => None,
        }
    }
}

pub fn output_form(model: &Model, port: &Port, fitted: &Fitted) -> OutputForm {
    let (name, size) = (port.name.clone(), port.size());
    let label = model.labels.iter().find(|label| label.port.name == name);
    let is_choice = label.is_some_and(|label| matches!(label.loss, Loss::CrossSoftmax | Loss::Kld));
    let names = fitted
        .value_names(&name)
        .filter(|names| names.len() == size);
    let meaning = match (fitted.classes(&name), names) {
        _ if label.is_some_and(|label| label.loss == Loss::Anomaly) => Meaning::Score {
            threshold: fitted.threshold(&name),
        },
        (Some(classes), _) if fitted.masks().is_some() => Meaning::Mask {
            classes: classes.to_vec(),
            sides: [port.shape[0], port.shape[1]],
        },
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
