//! What a model takes, gives and holds.

use super::trainer::Trainer;
use crate::formats;

/// One of a model's lists of tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum List {
    /// In the order in which samples give them.
    Inputs,
    /// The same.
    Labels,
    /// In the order in which they are predicted.
    Outputs,
    /// With the statistics of normalizations.
    Weights,
}

/// One sample's input, label or output, or a weight.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Tensor {
    /// As the model file has it; for a weight, `layer/weight`.
    pub name: String,
    /// Channels, rows and columns; for a weight, as a checkpoint has it.
    pub shape: Vec<usize>,
    /// For an input that was trained on a table, pictures or sound: what its values must be, in words.
    pub description: String,
    /// For a label or an output: the names of its classes or columns, if training had any.
    pub classes: Vec<String>,
}

impl Trainer {
    /// The length of a list.
    pub fn count(&self, list: List) -> usize {
        match list {
            List::Inputs => self.model.inputs.len(),
            List::Labels => self.model.labels.len(),
            List::Outputs => self.model.outputs.len(),
            List::Weights => self.model.weights.len(),
        }
    }

    /// `None` past the end of the list.
    pub fn describe(&self, list: List, index: usize) -> Option<Tensor> {
        let (model, fitted) = (&self.model, self.fitted());
        let port = match list {
            List::Inputs => model.inputs.get(index)?,
            List::Labels => &model.labels.get(index)?.port,
            List::Outputs => model.outputs.get(index)?,
            List::Weights => {
                let spec = model.weights.get(index)?;
                return Some(Tensor {
                    name: spec.name.clone(),
                    shape: spec.file.shape.clone(),
                    ..Tensor::default()
                });
            }
        };
        let mut tensor = Tensor {
            name: port.name.clone(),
            shape: port.shape.into(),
            ..Tensor::default()
        };
        if list == List::Inputs {
            let as_fed = formats::Port {
                name: port.name.clone(),
                shape: port.shape,
                channels_last: false,
                affine: None,
            };
            tensor.description = fitted.describe_input(index, &as_fed).unwrap_or_default();
        } else {
            tensor.classes = fitted
                .classes(&port.name)
                .or(fitted.value_names(&port.name))
                .unwrap_or_default()
                .into();
        }
        Some(tensor)
    }
}
