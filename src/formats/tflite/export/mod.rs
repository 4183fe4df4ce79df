//! Turns an inference graph into a float `.tflite` model.

mod batch;
mod decision;
mod emit;
mod feeding;
mod fuse;
mod loops;
mod movement;
mod simplify;
mod windows;

use anyhow::Result;

use super::format::Model;
use crate::formats::Interface;
use crate::formats::inference::Weights;
use crate::ir::Graph;

pub use batch::with_free_batch;

/// The inputs and outputs of `graph` are `[N, C, H, W]`; `interface` says how the file shows them.
pub fn export(graph: &Graph, weights: Weights, interface: &Interface) -> Result<Model> {
    let graph = simplify::simplify(&interface.wrap(graph)?, weights)?;
    let mut model = emit::emit(&graph, interface)?;
    model.remove_unused_operators();
    fuse::fuse(&mut model)?;
    Ok(model)
}
