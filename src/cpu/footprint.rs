//! Predicts the process's peak resident memory, and holds it to a limit.

use anyhow::{Result, ensure};
use serde::Serialize;

use super::allocator::return_free_memory;
use super::executable::Executable;
use crate::compile::{Options, Storage};
use crate::weights::WeightSpec;

/// The resident code, stacks and heap of a run with the smallest model.
const PROCESS_BYTES: u64 = 10 << 20;
/// A prepared step, and what is left on the heap from compiling it.
const STEP_BYTES: u64 = 4 << 10;
/// A long recurrence has its peak while it is compiled: so much for each op of its graph, and for each
/// step of the like program that a shorter part or batch may have beside it.
const NODE_BYTES: u64 = 1 << 10;
const FINISHED_STEP_BYTES: u64 = 3 << 9;
const THREAD_BYTES: u64 = 64 << 10;
/// Plans are chosen for this many threads whatever the real number, so that results do not depend on it.
const PLANNED_THREADS: usize = 2;

/// In bytes.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct MemoryUse {
    pub weights: u64,
    /// Its state, and the summed gradients of a split batch.
    pub optimizer: u64,
    /// With the batch itself and the gradients in flight.
    pub activations: u64,
    pub scratch: u64,
    pub data: u64,
    pub process: u64,
}

impl MemoryUse {
    pub fn total(&self) -> u64 {
        self.weights + self.optimizer + self.activations + self.scratch + self.data + self.process
    }

    /// Refuses what the kernel would kill. Compiling leaves this out, so that any model can be inspected.
    pub fn check_machine(&self) -> Result<()> {
        let machine = machine_memory();
        ensure!(
            self.total() <= machine,
            "the model is too large for this machine, which has {} MB: it needs at least {}; use smaller layers, inputs or batches",
            machine >> 20,
            self.describe()
        );
        Ok(())
    }

    /// Refuses if this, the least that any plan needs, is over the user's limit.
    pub(super) fn check_limit(&self, options: &Options) -> Result<()> {
        let fits = options
            .memory_limit
            .is_none_or(|limit| self.total() <= limit);
        ensure!(
            fits,
            "the memory limit cannot be met; the smallest that can is {}",
            self.describe()
        );
        Ok(())
    }

    fn describe(&self) -> String {
        let [total, weights, optimizer, activations] =
            [self.total(), self.weights, self.optimizer, self.activations]
                .map(|bytes| bytes.div_ceil(1 << 20));
        format!(
            "{total}MB (weights {weights} MB, optimizer {optimizer} MB, activations {activations} MB)"
        )
    }
}

/// The memory of some programs that take turns on one engine.
#[derive(Clone, Copy)]
pub struct Footprint {
    without_threads: MemoryUse,
    per_thread: u64,
    /// The peak before the first step.
    pub while_compiling: u64,
    /// So many teams of threads can each have an arena.
    lanes: usize,
}

impl Footprint {
    pub fn new(
        programs: &[&Executable],
        weights: &[WeightSpec],
        optimizer: u64,
        lanes: usize,
        options: &Options,
    ) -> Self {
        let largest = |floats: fn(&Executable) -> usize| {
            programs
                .iter()
                .map(|program| 4 * floats(program) as u64)
                .max()
                .unwrap_or(0)
        };
        let constants = |program: &Executable| {
            let buffers = program.steps.storages.iter().zip(&program.steps.sizes);
            buffers
                .filter(|(storage, _)| matches!(storage, Storage::Const(_)))
                .map(|(_, size)| size)
                .sum()
        };
        let without_threads = MemoryUse {
            weights: weights.iter().map(WeightSpec::stored_bytes).sum::<u64>() + largest(constants),
            optimizer,
            activations: largest(|program| program.steps.arena_size),
            scratch: largest(|program| program.steps.scratch.shared),
            data: options.reserved_bytes,
            process: PROCESS_BYTES
                + programs
                    .iter()
                    .map(|program| {
                        program.steps.count() as u64 * STEP_BYTES + program.library.size() as u64
                    })
                    .sum::<u64>(),
        };
        let compiling = programs.iter().map(|program| {
            program.nodes as u64 * NODE_BYTES + program.steps.count() as u64 * FINISHED_STEP_BYTES
        });
        Self {
            without_threads,
            while_compiling: PROCESS_BYTES + compiling.max().unwrap_or(0),
            lanes,
            per_thread: largest(|program| program.steps.scratch.per_thread) + THREAD_BYTES,
        }
    }

    pub fn with_threads(&self, threads: usize) -> MemoryUse {
        let (one, arenas) = (self.without_threads, self.lanes.min(threads) as u64);
        let running = MemoryUse {
            activations: one.activations * arenas,
            scratch: one.scratch * arenas + self.per_thread * threads as u64,
            ..one
        };
        MemoryUse {
            process: one.process + self.while_compiling.saturating_sub(running.total()),
            ..running
        }
    }

    pub fn planned(&self) -> MemoryUse {
        self.with_threads(PLANNED_THREADS)
    }

    /// The most threads that fit.
    pub fn threads_within(&self, budget: u64) -> usize {
        const MOST_THREADS: usize = 1 << 12;
        (2..=MOST_THREADS)
            .take_while(|&threads| self.with_threads(threads).total() <= budget)
            .last()
            .unwrap_or(1)
    }
}

/// What a plan should fit: the user's limit, or the machine's memory if that is less.
pub fn budget(options: &Options) -> u64 {
    options
        .memory_limit
        .unwrap_or(u64::MAX)
        .min(machine_memory())
}

/// Under a limit, what one plan has left on the heap must not add to the next, or to the run.
pub fn tidy_heap(options: &Options) {
    if options.memory_limit.is_some() {
        return_free_memory();
    }
}

fn machine_memory() -> u64 {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let bytes = system
        .cgroup_limits()
        .map_or(system.total_memory(), |limits| limits.total_memory);
    if bytes == 0 { u64::MAX } else { bytes }
}
