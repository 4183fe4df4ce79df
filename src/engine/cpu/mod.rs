//! Runs programs on the CPU: it rewrites a graph as its own kernels, makes their code, and gives them threads.
//!
//! Kernels read and write through raw pointers, because threads share output buffers and steps may
//! work in place. The compiler has checked that every view lies within its buffer, and has ordered
//! the steps; within a step, tasks write disjoint elements.

mod dots;
mod float_mode;
mod jit;
mod kernels;
mod lanes;
mod rewrites;
mod runtime;
mod simd;
#[cfg(test)]
pub(super) mod tests;
mod threads;
mod tuning;

use anyhow::Result;

use super::interface::{
    Attempt, Batch, Compiler, Engine, Executable, Fill, Plan, Readings, StepProfile,
};
use super::options::Options;
use super::target::Target;
use crate::graph::{Segments, Watch};
use crate::ir::Graph;
use crate::weights::{Store, WeightSpec};
use dots::Dots;
use jit::Routines;
use runtime::{Compiled, Resources};
use simd::Isa;

pub use float_mode::FloatMode;

pub struct Cpu {
    isa: Isa,
    dots: Dots,
    target: Target,
    resources: Resources,
}

impl Cpu {
    /// Those of `compile` that a `Watch` can ask for.
    pub const STAGES: &[&str] = rewrites::STAGES;

    /// Its threads start when it first runs a program.
    pub fn new(threads: usize) -> Result<Self> {
        let isa = Isa::detect()?;
        Ok(Self {
            isa,
            dots: Dots::of(isa),
            target: tuning::TARGET,
            resources: Resources::new(threads)?,
        })
    }
}

impl Compiler for Cpu {
    fn target(&self) -> Target {
        self.target
    }

    fn multiplies_bfloat16(&self) -> bool {
        self.dots.has_pairs
    }

    fn compile(
        &self,
        graph: Graph,
        weights: &[WeightSpec],
        options: &Options,
        recompute: Option<Segments>,
        watch: &Watch,
    ) -> Result<Box<dyn Executable>> {
        let graph = rewrites::for_kernels(graph, self.target.large_tensor, recompute, watch)?;
        let program =
            rewrites::to_program(&graph, weights, options, self.target.large_tensor, watch)?;
        let dots = match options.narrow_products {
            true => self.dots,
            false => Dots::default(),
        };
        Ok(Box::new(Compiled::new(
            program,
            graph,
            weights,
            Routines::new(self.isa, dots),
            options,
        )?))
    }
}

impl Engine for Cpu {
    fn limit_threads(&mut self, most: usize) {
        self.resources.most_threads = self.resources.most_threads.min(most);
    }

    fn infer(
        &mut self,
        program: &dyn Executable,
        store: &Store,
        rows: usize,
        fill: Fill,
    ) -> Result<Readings<'_>> {
        runtime::infer(
            &mut self.resources,
            Compiled::of(program),
            store,
            rows,
            fill,
        )
    }

    fn train(&mut self, plan: &Plan, store: &mut Store, batch: &Batch) -> Result<Attempt> {
        runtime::train(&mut self.resources, plan, store, batch)
    }

    fn start_profile(&mut self) {
        self.resources.profiling = true;
    }

    fn profile(&self, plan: &Plan) -> Vec<StepProfile> {
        let profile = |program, at_once| Compiled::of(program).profile(at_once);
        let Plan::Split(split) = plan else {
            return profile(plan.programs()[0], 1);
        };
        // Tracks that run at once share their time.
        let at_once = split.tracks.min(self.resources.most_threads);
        let parts = [&split.part].into_iter().chain(&split.remainder);
        parts
            .flat_map(|part| profile(&**part, at_once))
            .chain(profile(&*split.update, 1))
            .collect()
    }
}
