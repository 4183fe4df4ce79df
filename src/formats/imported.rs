//! What a model file of any format becomes.

use std::fmt;
use std::sync::Arc;

use anyhow::Result;
use serde::Serialize;

use crate::ir::Graph;
use crate::weights::Role;

/// A constant of the file that training may change.
pub struct Learnable {
    /// Unique in the file.
    pub name: String,
    pub role: Role,
    pub shape: Vec<usize>,
    pub values: Arc<[f32]>,
}

/// One call of a file.
pub struct Imported {
    pub graph: Graph,
    /// What the graph's `Op::Param` counts in.
    pub weights: Vec<Learnable>,
}

/// An operator whose results depend on the model's inputs, under the name of the first.
#[derive(Serialize)]
pub struct Operator {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: String,
    /// Those that are no constants.
    pub inputs: Vec<String>,
    pub output_shapes: Vec<Vec<usize>>,
    pub output_type: &'static str,
    /// Each weight counts for the first that uses it.
    pub parameters: usize,
    pub flops: u64,
}

/// An input or an output.
#[derive(Clone, Serialize)]
pub struct End {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: &'static str,
    pub shape: Vec<Size>,
    #[serde(skip)]
    pub description: String,
    /// A name for each index of its last axis.
    #[serde(skip)]
    pub labels: Vec<String>,
}

#[derive(Clone, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Size {
    Fixed(usize),
    /// One that the file leaves open.
    Named(String),
}

impl fmt::Debug for Size {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => write!(formatter, "{size}"),
            Self::Named(name) => formatter.write_str(name),
        }
    }
}

impl End {
    /// The open axis that counts samples: one that is named so, else the first of several.
    pub fn batch_axis(&self) -> Option<usize> {
        let is_batch = |size: &Size| matches!(size, Size::Named(name) if name.to_lowercase().contains("batch") || name.eq_ignore_ascii_case("n"));
        let is_first = matches!(self.shape[..], [Size::Named(_), _, ..]);
        self.shape
            .iter()
            .position(is_batch)
            .or(is_first.then_some(0))
    }

    /// Its shape for one sample. `size` gives the other open sizes, by their axis and name.
    pub fn shape_with(
        &self,
        mut size: impl FnMut(usize, &str) -> Result<usize>,
    ) -> Result<Vec<usize>> {
        let sizes = self.shape.iter().enumerate().map(|(axis, own)| match own {
            Size::Fixed(size) => Ok(*size),
            Size::Named(_) if self.batch_axis() == Some(axis) => Ok(1),
            Size::Named(name) => size(axis, name),
        });
        sizes.collect()
    }
}
