//! Programs that only compute outputs.

use anyhow::{Result, ensure};

use super::footprint::{Demand, Footprint, tidy_heap};
use super::interface::{Compiler, Executable};
use super::options::Options;
use super::strategy::Strategy;
use crate::diagnostic::Failure;
use crate::graph::{Watch, to_differentiable_ops};
use crate::ir::Graph;
use crate::weights::WeightSpec;

/// Gives the graph for that many rows.
pub type Lower<'a> = &'a dyn Fn(usize) -> Result<Graph>;

pub struct Inference {
    pub program: Box<dyn Executable>,
    pub rows: usize,
    pub integer_inputs: Vec<usize>,
    pub demand: Demand,
}

impl Inference {
    pub fn compile(
        engine: &dyn Compiler,
        graph: &Graph,
        weights: &[WeightSpec],
        options: &Options,
    ) -> Result<Self> {
        ensure!(
            graph.updates.is_empty(),
            "internal error: inference cannot change weights"
        );
        tidy_heap(options);
        let program = engine.compile(
            to_differentiable_ops(graph, engine.target().looping)?,
            weights,
            options,
            None,
            &Watch::default(),
        )?;
        tidy_heap(options);
        Ok(Self {
            rows: graph.rows(),
            integer_inputs: graph.integer_inputs(),
            demand: Footprint::new(&[&*program], weights, 0, 1, options).demand(options),
            program,
        })
    }

    /// For `most_rows` samples at a time, or for fewer if the memory needs that.
    pub fn fitting(
        engine: &dyn Compiler,
        lower: Lower,
        most_rows: usize,
        weights: &[WeightSpec],
        options: &Options,
    ) -> Result<Self> {
        for split in Strategy::splits(most_rows).take_while(|split| split.rows > 1) {
            match Self::compile(engine, &lower(split.rows)?, weights, options) {
                Ok(inference) if !inference.demand.fits(options) => {}
                Err(error) if Failure::is_memory(&error) => {}
                outcome => return outcome,
            }
        }
        Self::compile(engine, &lower(1)?, weights, options)
    }
}
