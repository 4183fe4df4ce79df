//! Programs that only compute outputs.

use anyhow::{Result, ensure};

use super::context::Moment;
use super::engine::{Engine, Fill, Weights};
use super::executable::Executable;
use super::footprint::{Budget, Footprint, MemoryUse};
use super::simd::Isa;
use crate::compile::{Options, compile};
use crate::ir::Graph;
use crate::weights::{Store, WeightSpec};

pub struct Inference {
    program: Executable,
    rows: usize,
    most_threads: usize,
    memory: MemoryUse,
}

impl Inference {
    pub fn compile(graph: &Graph, weights: &[WeightSpec], options: &Options) -> Result<Self> {
        let rows = graph.inputs().first().and_then(|&input| graph[input].shape.first().copied());
        Self::first_that_fits([Ok((graph.clone(), rows.unwrap_or(1)))], weights, options, Isa::detect()?)
    }

    /// For `most_rows` samples at a time, or for fewer if the memory limit needs that.
    pub fn fitting(lower: &dyn Fn(usize) -> Result<Graph>, most_rows: usize, weights: &[WeightSpec], options: &Options) -> Result<Self> {
        let graphs = crate::compile::Strategy::splits(most_rows).map(|split| Ok((lower(split.rows)?, split.rows)));
        Self::first_that_fits(graphs, weights, options, Isa::detect()?)
    }

    pub(super) fn first_that_fits(graphs: impl IntoIterator<Item = Result<(Graph, usize)>>, weights: &[WeightSpec], options: &Options, isa: Isa) -> Result<Self> {
        let budget = Budget::new(options);
        let mut smallest = MemoryUse::default();
        for candidate in graphs {
            let (graph, rows) = candidate?;
            ensure!(graph.updates.is_empty(), "internal error: inference cannot change weights");
            let program = Executable::new(compile(&graph, weights, options)?, isa);
            let footprint = Footprint::new(&[&program], weights, 0, options);
            smallest = footprint.planned();
            if smallest.total() <= budget.bytes {
                let most_threads = footprint.threads_within(&budget);
                return Ok(Self { program, rows, most_threads, memory: footprint.with_threads(options.threads.min(most_threads)) });
            }
        }
        Err(budget.refusal(smallest))
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn memory(&self) -> MemoryUse {
        self.memory
    }
}

impl Engine {
    pub fn infer(&mut self, inference: &Inference, store: &Store, fill: Fill) -> Result<Vec<&[f32]>> {
        let program = &inference.program;
        self.limit_threads(inference.most_threads)?;
        self.run(program, Weights::Fixed(store), Moment::default(), &[], |inputs| fill(0..inference.rows, inputs))?;
        Ok((0..program.outputs.len()).map(|index| self.output(program, index)).collect())
    }
}
