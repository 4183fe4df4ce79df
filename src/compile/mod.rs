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
mod partial_sums;
mod piece;
mod placement;
mod pooled_gradient;
mod pooling;
mod program;
mod reassociate;
mod recompute;
mod stash;
mod strategy;
mod sweep;
mod update;
mod view;

use anyhow::Result;

use crate::ir::Graph;
use crate::weights::WeightSpec;

pub use frozen_front::FrozenFront;
pub use map::{Formula, Map, Operand};
pub use memory::LINE;
pub use program::{
    Buffer, Epilogue, Gather, Kernel, Medium, PatchSums, Pool, Port, Product, Program, Stash,
    Storage, Sweep, Winograd,
};
pub use strategy::{Options, Strategy};
pub use update::{GRADIENT_SLOT, Learner};
pub use view::View;

/// A program that computes the outputs of `graph` and then applies its updates.
pub fn compile(graph: &Graph, weights: &[WeightSpec], options: &Options) -> Result<Program> {
    let graph = decompose::to_kernel_ops(decompose::to_differentiable_ops(graph)?)?;
    let mut program = emit::emit(&graph, weights, false)?;
    plan(&mut program, options, None)?;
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
    graph = recompute::recompute(graph, strategy.recompute, options.smallest_swept);
    let mut program = emit::emit(&graph, weights, true)?;
    let medium = match options.swap_folder {
        Some(_) => Some(Medium::Disk),
        None => options.half_activations.then_some(Medium::Half),
    };
    plan(&mut program, options, medium)?;
    Ok(program)
}

/// The passes over steps. With a `medium`, what waits for the backward pass is put there.
fn plan(program: &mut Program, options: &Options, medium: Option<Medium>) -> Result<()> {
    if options.reuse_buffers {
        in_place::overwrite_dead_operands(program);
    }
    sweep::form_sweeps(program, options.smallest_swept);
    partial_sums::split_long_sums(program);
    // The order of every sum is settled by now, so swapping changes no bit.
    if let Some(medium) = medium {
        stash::stash(program, medium);
    }
    memory::verify_bounds(&mut program.steps, &program.buffers, &program.layers)?;
    memory::place(program, 0, options.reuse_buffers);
    Ok(())
}
