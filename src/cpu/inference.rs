//! Programs that only compute outputs.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::context::Moment;
use super::engine::{Engine, unshared};
use super::executable::Executable;
use super::footprint::{Demand, Footprint, budget, tidy_heap};
use super::simd::Isa;
use super::workspace::{Run, Weights};
use crate::compile::{Options, Strategy, compile};
use crate::ir::Graph;
use crate::weights::{Store, WeightSpec};

pub struct Inference {
    program: Executable,
    rows: usize,
    most_threads: usize,
    demand: Demand,
}

impl Inference {
    pub fn compile(graph: &Graph, weights: &[WeightSpec], options: &Options) -> Result<Self> {
        Self::compile_for(graph, weights, options, Isa::detect()?)
    }

    /// For `most_rows` samples at a time, or for fewer if the memory needs that.
    pub fn fitting(
        lower: &dyn Fn(usize) -> Result<Graph>,
        most_rows: usize,
        weights: &[WeightSpec],
        options: &Options,
    ) -> Result<Self> {
        for split in Strategy::splits(most_rows).take_while(|split| split.rows > 1) {
            let inference = Self::compile(&lower(split.rows)?, weights, options)?;
            if inference.demand.fits(options) {
                return Ok(inference);
            }
        }
        Self::compile(&lower(1)?, weights, options)
    }

    pub(super) fn compile_for(
        graph: &Graph,
        weights: &[WeightSpec],
        options: &Options,
        isa: Isa,
    ) -> Result<Self> {
        ensure!(
            graph.updates.is_empty(),
            "internal error: inference cannot change weights"
        );
        let rows = graph
            .inputs()
            .first()
            .and_then(|&input| graph[input].shape.first().copied())
            .unwrap_or(1);
        tidy_heap(options);
        let program = Executable::new(compile(graph, weights, options)?, isa)?;
        let footprint = Footprint::new(&[&program], weights, 0, 1, options);
        tidy_heap(options);
        let most_threads = footprint.threads_within(budget(options));
        Ok(Self {
            program,
            rows,
            most_threads,
            demand: footprint.demand(options.threads.min(most_threads)),
        })
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn demand(&self) -> Demand {
        self.demand
    }
}

impl Engine {
    /// `fill` writes those rows of the batch into the program's inputs, one slice per input.
    pub fn infer(
        &mut self,
        inference: &Inference,
        store: &Store,
        fill: &mut impl FnMut(Range<usize>, &mut [&mut [f32]]) -> Result<()>,
    ) -> Result<Vec<&[f32]>> {
        let program = &inference.program;
        self.limit_threads(inference.most_threads)?;
        self.open_lanes(0)?;
        let run = Run {
            program,
            thread_scratch: self.reserve_scratch(program.steps.scratch.per_thread)?,
            team: &self.threads,
            moment: Moment::default(),
            scalars: &[],
            swap_file: None,
            profiling: self.profiling,
        };
        let workspace = unshared(&mut self.workspaces[0]);
        workspace.run(run, Weights::Fixed(store), &mut [], |inputs| {
            fill(0..inference.rows, inputs)
        })?;
        Ok((0..program.outputs.len())
            .map(|index| workspace.output(program, index))
            .collect())
    }
}
