//! A program with its kernels prepared for one instruction set.

use std::path::PathBuf;

use anyhow::Result;

use super::steps::Steps;
use crate::engine::cpu::jit::{Library, Routines};
use crate::engine::cpu::rewrites::Program;
use crate::engine::cpu::simd::Isa;
use crate::engine::cpu::tuning::{FINISHED_STEP_BYTES, NODE_BYTES, STEP_BYTES, THREAD_BYTES};
use crate::engine::interface::{Cost, Executable, StepProfile};
use crate::engine::options::Options;
use crate::ir::Graph;
use crate::program::{Ends, Storage};
use crate::weights::WeightSpec;

pub struct Compiled {
    pub isa: Isa,
    pub library: Library,
    pub ends: Ends,
    pub layers: Vec<String>,
    pub steps: Steps,
    pub swap_folder: Option<PathBuf>,
    /// Of the graph that it was made from.
    nodes: usize,
    largest_streamed: Option<u64>,
}

impl Compiled {
    pub fn new(
        program: Program,
        graph: Graph,
        weights: &[WeightSpec],
        mut routines: Routines,
        options: &Options,
    ) -> Result<Self> {
        // Only training swaps.
        let swap_folder = options
            .swap_folder
            .clone()
            .filter(|_| !graph.updates.is_empty());
        let (nodes, layers) = (graph.nodes.len(), { graph }.layers);
        Ok(Self {
            isa: routines.isa,
            largest_streamed: weights
                .iter()
                .filter(|it| it.streams_from.is_some())
                .map(WeightSpec::stored_bytes)
                .max(),
            ends: program.ends.clone(),
            layers,
            nodes,
            swap_folder,
            steps: Steps::new(program, 0, weights, &mut routines),
            library: routines.writer.finish()?,
        })
    }

    /// So many copies of the program ran `at_once`.
    pub fn profile(&self, at_once: usize) -> Vec<StepProfile> {
        self.steps.profile(&self.layers, 1.0 / at_once as f64)
    }
}

impl Executable for Compiled {
    fn hands_on(&self, output: usize, input: usize) -> bool {
        let (given, taken) = (&self.ends.outputs[output], &self.ends.inputs[input]);
        (given.buffer, given.size()) == (taken.buffer, taken.size())
    }

    fn cost(&self) -> Cost {
        let (steps, bytes) = (&self.steps, |floats: usize| 4 * floats as u64);
        let (count, code) = (steps.count() as u64, self.library.size() as u64);
        let buffers = steps.storages.iter().zip(&steps.sizes);
        let constants = buffers.filter(|(storage, _)| matches!(storage, Storage::Const(_)));
        Cost {
            activations: bytes(steps.arena_size),
            constants: constants.map(|(_, &size)| bytes(size)).sum(),
            shared_scratch: bytes(steps.scratch.shared),
            per_thread: bytes(steps.scratch.per_thread) + THREAD_BYTES,
            running: count * STEP_BYTES + code,
            waiting: count * FINISHED_STEP_BYTES + code,
            compiling: count * FINISHED_STEP_BYTES + self.nodes as u64 * NODE_BYTES,
            steps: steps.serial_count() as u64,
            streamed: self.largest_streamed,
            device: Default::default(),
        }
    }
}
