//! The list of layer types.

use std::ops::RangeInclusive;

use anyhow::Result;

use super::keys::COMMON;
use super::*;
use crate::config::Table;

/// Turns a layer's inputs into its outputs, declaring its weights on the way.
pub type Formula = fn(&mut Context, &[Tensor]) -> Result<Vec<Tensor>>;

pub struct LayerType {
    pub name: &'static str,
    pub help: &'static str,
    /// Beside the keys of every layer, which these override.
    pub keys: &'static [Table],
    pub formula: Formula,
    pub inputs: RangeInclusive<usize>,
    /// Set for the types that take a label and end the graph.
    pub loss: Option<Loss>,
    /// Whether its weights take the type that `model_tensor_type` names.
    pub follows_model_type: bool,
    pub quantizable: bool,
    /// Whether it reads or gives values that no int8 scale holds, and so stays float in an export.
    pub has_wide_values: bool,
}

impl LayerType {
    /// A type with one input.
    pub const fn new(
        name: &'static str,
        help: &'static str,
        keys: &'static [Table],
        formula: Formula,
    ) -> Self {
        Self {
            name,
            help,
            keys,
            formula,
            inputs: 1..=1,
            loss: None,
            follows_model_type: false,
            quantizable: false,
            has_wide_values: false,
        }
    }

    pub const fn inputs(mut self, fewest: usize, most: usize) -> Self {
        self.inputs = fewest..=most;
        self
    }

    pub const fn any_inputs(self) -> Self {
        self.inputs(1, usize::MAX)
    }

    pub const fn with_loss(mut self, loss: Loss) -> Self {
        self.loss = Some(loss);
        self
    }

    pub const fn following_model_type(mut self) -> Self {
        self.follows_model_type = true;
        self
    }

    pub const fn quantizable(mut self) -> Self {
        self.quantizable = true;
        self
    }

    pub const fn with_wide_values(mut self) -> Self {
        self.has_wide_values = true;
        self
    }

    /// Every key that a section of this type takes.
    pub fn tables(&self) -> Vec<Table> {
        [self.keys, &[COMMON.table]].concat()
    }

    /// How many inputs it takes, in words.
    pub fn describe_inputs(&self) -> String {
        match (*self.inputs.start(), *self.inputs.end()) {
            (1, 1) => "1 input".to_owned(),
            (_, usize::MAX) => "any number of inputs".to_owned(),
            (fewest, most) if fewest == most => format!("{most} inputs"),
            (fewest, most) => format!("{fewest} or {most} inputs"),
        }
    }
}

/// The types by family, in the order of the reference.
pub static TYPES: &[(&str, &[LayerType])] = &[
    ("Sources", source::TYPES),
    ("Dense", dense::TYPES),
    ("Convolution", convolution::TYPES),
    ("Pooling and resizing", pooling::TYPES),
    ("Activation", activation::TYPES),
    ("Normalization", normalization::TYPES),
    ("Recurrent", recurrent::TYPES),
    ("Attention", attention::TYPES),
    ("Positions", positions::TYPES),
    ("Tokens", tokens::TYPES),
    ("Shape", shape::TYPES),
    ("Routing", routing::TYPES),
    ("Arithmetic", arithmetic::TYPES),
    ("Preprocessing", preprocess::TYPES),
    ("Tables", tabular::TYPES),
    ("Sound and signals", log_mel::TYPES),
    ("Backbones", backbone::TYPES),
    ("Losses", loss::TYPES),
    ("Few-shot learning", centroid::TYPES),
];

impl LayerType {
    pub fn all() -> impl Iterator<Item = &'static LayerType> {
        TYPES.iter().flat_map(|(_, types)| types.iter())
    }
}

pub fn find_type(name: &str) -> Option<&'static LayerType> {
    let name = name.to_lowercase();
    // NNTrainer's older files call `multiout` this.
    let name = if name == "output" { "multiout" } else { &name };
    LayerType::all().find(|kind| kind.name == name)
}
