//! Turns a float model into one with fp16 weights, int8 weights, or int8 throughout.

mod int8;
mod plan;
mod values;
mod weights;

pub use int8::{Int8Ends, int8};
pub use plan::Plan;
pub use values::Range;
pub use weights::{dynamic, half};

use super::format::{Model, Type};

/// The tensors whose ranges int8 needs.
pub fn activations(model: &Model) -> Vec<usize> {
    let inputs = model.inputs.iter().map(|input| input.tensor);
    let results = model.operators.iter().flat_map(|op| op.outputs.clone());
    let is_float = |&tensor: &usize| model.tensors[tensor].kind == Type::FLOAT32;
    inputs.chain(results).filter(is_float).collect()
}
