//! Runs programs on a GPU, through wgpu: it rewrites a graph as its own kernels, writes a shader for each,
//! and keeps the weights on the device.

mod compile;
mod heaps;
mod kernels;
mod limits;
mod probe;
mod rewrites;
mod runtime;
#[cfg(test)]
pub(super) mod tests;
mod tuning;

use anyhow::Result;

use super::interface::{
    Attempt, Batch, Compiler, Device, Engine, Executable, Fill, Plan, Readings, StepProfile,
};
use super::options::Options;
use super::target::Target;
use crate::graph::{Segments, Watch};
use crate::ir::Graph;
use crate::weights::{Store, WeightSpec};
use compile::Compiled;
use runtime::{Connection, Runner};

pub use limits::Limits;
pub use runtime::{Description, descriptions};

pub struct Gpu {
    runner: Runner,
}

impl Gpu {
    /// The device with that place among the `descriptions`. Left out, processes that share a machine take
    /// its best devices in `turn`.
    pub fn open(number: Option<usize>, turn: usize) -> Result<(Self, Description)> {
        let (connection, description) = Connection::open(number, turn)?;
        let mut runner = Runner::new(connection);
        if description.is_software() {
            probe::check_long_loops(&mut runner, &description.driver)?;
        }
        Ok((Self { runner }, description))
    }
}

impl Compiler for Gpu {
    fn target(&self) -> Target {
        self.runner.limits().target()
    }

    fn compile(
        &self,
        graph: Graph,
        weights: &[WeightSpec],
        options: &Options,
        recompute: Option<Segments>,
        watch: &Watch,
    ) -> Result<Box<dyn Executable>> {
        self.runner
            .limits()
            .compile(graph, weights, options, recompute, watch)
    }
}

impl Engine for Gpu {
    fn infer(
        &mut self,
        program: &dyn Executable,
        store: &Store,
        rows: usize,
        fill: Fill,
    ) -> Result<Readings<'_>> {
        self.runner.infer(Compiled::of(program), store, rows, fill)
    }

    fn train(&mut self, plan: &Plan, store: &mut Store, batch: &Batch) -> Result<Attempt> {
        self.runner.start(plan, store, batch)?;
        self.runner.finish()
    }

    fn start_profile(&mut self) {
        self.runner.start_timing();
    }

    fn profile(&self, plan: &Plan) -> Vec<StepProfile> {
        plan.programs()
            .into_iter()
            .flat_map(|program| Compiled::of(program).profile())
            .collect()
    }

    fn device(&mut self) -> Option<&mut dyn Device> {
        Some(&mut self.runner)
    }
}
