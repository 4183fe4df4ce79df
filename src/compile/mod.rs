//! From a graph of ops to a program of steps whose memory is all decided.

mod autodiff;
mod contraction;
mod convolution;
mod decompose;
mod depthwise;
mod derivatives;
mod emit;
mod frozen_front;
mod fuse;
mod in_place;
mod map;
mod memory;
mod padding;
mod placement;
mod pooling;
mod program;
mod recompute;
mod stash;
mod strategy;
mod update;
mod view;

use anyhow::Result;

use crate::ir::Graph;
use crate::weights::WeightSpec;

pub use frozen_front::FrozenFront;
pub use map::{Formula, Map, Operand};
pub use memory::LINE;
pub use program::{
    Buffer, Epilogue, Gather, Kernel, Medium, Pool, Product, Program, Stash, Storage, Winograd,
};
pub use strategy::{Options, Strategy};
pub use update::{GRADIENT_SLOT, Learner};
pub use view::View;

/// A program that computes the outputs of `graph` and then applies its updates.
pub fn compile(graph: &Graph, weights: &[WeightSpec], options: &Options) -> Result<Program> {
    let graph = decompose::to_kernel_ops(decompose::to_differentiable_ops(graph)?)?;
    let mut program = emit::emit(&graph, weights, false)?;
    memory::plan(&mut program, options.reuse_buffers)?;
    Ok(program)
}

/// A program for a graph from `Learner`. It stops, with no weight changed, at an output that is not finite.
pub fn compile_training(
    graph: Graph,
    weights: &[WeightSpec],
    options: &Options,
    strategy: Strategy,
) -> Result<Program> {
    let mut graph = decompose::to_kernel_ops(graph)?;
    // FP16 halves what waits, but not what is in use; recomputing the cheap values makes up for that.
    let implied = options
        .half_activations
        .then_some(recompute::Segments::CHEAP);
    if let Some(segments) = strategy.recompute.or(implied) {
        graph = recompute::recompute(&graph, segments);
    }
    let mut program = emit::emit(&graph, weights, true)?;
    if options.swap_folder.is_some() {
        stash::stash(&mut program, Medium::Disk);
    } else if options.half_activations {
        stash::stash(&mut program, Medium::Half);
    }
    memory::plan(&mut program, options.reuse_buffers)?;
    Ok(program)
}
