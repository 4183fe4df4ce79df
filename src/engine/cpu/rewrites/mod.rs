//! From a graph to a program of the CPU's kernels.

mod contraction;
mod convolution;
mod depthwise;
mod emit;
mod kernel;
mod looping;
mod padding;
mod partial_sums;
mod piece;
mod pooled_gradient;
mod pooling;
mod sweep;
mod winograd;

use anyhow::Result;

use super::tuning::{FUSION, LARGE_TENSORS_TO_NARROW, LINE};
use crate::engine::options::Options;
use crate::graph::{Segments, Watch, fuse, recompute, to_kernel_ops};
use crate::ir::Graph;
use crate::program::{
    Medium, emit, overwrite_dead_operands, place, stash, verify_bounds, waiting_floats,
};
use crate::weights::WeightSpec;

pub use kernel::{Kernel, Order, PatchSums, Pool, Product, Program, Sweep, Winograd};

pub const STAGES: &[&str] = &[
    "decompose",
    "recompute",
    "fuse",
    "emit",
    "in_place",
    "sweep",
    "partial_sums",
    "stash",
    "arena",
];

/// The passes over ops. `large` is `Target::large_tensor`.
pub fn for_kernels(
    graph: Graph,
    large: usize,
    segments: Option<Segments>,
    watch: &Watch,
) -> Result<Graph> {
    let graph = watch.graph(
        "decompose",
        to_kernel_ops(graph, large, padding::without_overhang)?,
    );
    Ok(watch.graph("recompute", recompute(graph, segments, large)))
}

/// Fusion, and the passes over steps.
pub fn to_program(
    graph: &Graph,
    weights: &[WeightSpec],
    options: &Options,
    large: usize,
    watch: &Watch,
) -> Result<Program> {
    let fusion = fuse(graph, FUSION);
    watch.lines("fuse", || fusion.list(graph));
    let mut program = emit(graph, &fusion, weights, emit::Choice::new(graph))?;
    // A long recurrence has its peak of memory while it is compiled.
    drop(fusion);
    let show =
        |stage, program: &mut Program| watch.lines(stage, || program.list_steps(&graph.layers));
    show("emit", &mut program);
    if options.reuse_buffers {
        overwrite_dead_operands(&mut program);
    }
    show("in_place", &mut program);
    // Within a sweep, a piece is rounded while it is still in the cache, and its floats never exist whole.
    if options.narrow_products
        && !options.half_activations
        && waiting_floats(&mut program) > LARGE_TENSORS_TO_NARROW * large
    {
        stash(&mut program, Medium::Brain(large));
    }
    sweep::form_sweeps(&mut program, large);
    show("sweep", &mut program);
    partial_sums::split_long_sums(&mut program);
    show("partial_sums", &mut program);
    // The order of every sum is settled by now, so swapping changes no bit.
    match options.swap_folder {
        Some(_) => stash(&mut program, Medium::Disk),
        None if options.half_activations => stash(&mut program, Medium::Half),
        None => {}
    }
    show("stash", &mut program);
    verify_bounds(&mut program, &graph.layers)?;
    place(&mut program, 0, options.reuse_buffers, LINE);
    watch.lines("arena", || program.list_buffers());
    Ok(program)
}
