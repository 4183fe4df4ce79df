//! From a graph to a program of the GPU's kernels.

mod emit;
mod kernel;
mod partial_sums;
mod product;
mod random;
mod sums;

use anyhow::Result;

use super::limits::Limits;
use super::tuning::LINE;
use crate::engine::options::Options;
use crate::graph::{FusionLimits, Watch, fuse};
use crate::ir::Graph;
use crate::program::{Medium, emit, overwrite_dead_operands, place, stash, verify_bounds};
use crate::weights::WeightSpec;

pub use kernel::{Indices, Kernel, Pool, Program, Spread};
pub use product::{Factor, Group, Linear, Product};
pub use random::Streams;
pub use sums::Sums;

/// Fusion, and the passes over steps.
pub fn to_program(
    graph: &Graph,
    weights: &[WeightSpec],
    options: &Options,
    (limits, fusion): (&Limits, FusionLimits),
    watch: &Watch,
) -> Result<(Program, Streams)> {
    let fusion = fuse(graph, fusion);
    watch.lines("fuse", || fusion.list(graph));
    let mut program = emit(graph, &fusion, weights, emit::Choice)?;
    // A long recurrence has its peak of memory while it is compiled.
    drop(fusion);
    let streams = Streams::feed(&mut program);
    partial_sums::separate_sums(&mut program);
    let show =
        |stage, program: &mut Program| watch.lines(stage, || program.list_steps(&graph.layers));
    show("emit", &mut program);
    if options.reuse_buffers {
        overwrite_dead_operands(&mut program);
    }
    show("in_place", &mut program);
    partial_sums::fill_the_device(&mut program, limits);
    show("partial_sums", &mut program);
    if options.half_activations {
        stash(&mut program, Medium::Half);
    }
    show("stash", &mut program);
    verify_bounds(&mut program, &graph.layers)?;
    place(&mut program, 0, options.reuse_buffers, LINE);
    watch.lines("arena", || program.list_buffers());
    Ok((program, streams))
}
