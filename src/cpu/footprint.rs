//! Predicts the process's peak resident memory, and holds it to a limit.

use anyhow::{Result, ensure};
use serde::Serialize;

use super::allocator::return_free_memory;
use super::executable::Executable;
use super::machine;
use crate::compile::{Options, Storage};
use crate::weights::WeightSpec;

/// The resident code, stacks and heap of a run with the smallest model.
const PROCESS_BYTES: u64 = 11 << 20;
/// The part of that which is heap by the time that the data has been read.
const USUAL_HEAP_BYTES: u64 = 1 << 20;
/// A prepared step, and what is left on the heap from compiling it.
const STEP_BYTES: u64 = 4 << 10;
/// A long recurrence has its peak while it is compiled: so much for each op of its graph, and for each
/// step of the like program that a shorter part or batch may have beside it.
const NODE_BYTES: u64 = 1 << 10;
const FINISHED_STEP_BYTES: u64 = 3 << 9;
/// The programs of a small model that wait for their turn fit within `PROCESS_BYTES`.
const USUAL_WAITING_BYTES: u64 = 1 << 20;
/// How far the peak differs between two runs of one small command.
const PEAK_SPREAD_BYTES: u64 = 1 << 20;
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
    fn check_machine(&self) -> Result<()> {
        let machine = machine::available_bytes();
        ensure!(
            self.total() <= machine,
            "the model is too large for this machine, which gives it {} MB: it needs at least {}; use smaller layers, inputs or batches",
            machine >> 20,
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

/// What a compiled program asks of the memory.
#[derive(Clone, Copy, Default)]
pub struct Demand {
    /// With the threads that plans are chosen for, which is what a limit must allow.
    planned: MemoryUse,
    /// With the threads that it will run on.
    pub actual: MemoryUse,
    /// Its steps, code and constants, which stay while another program runs.
    waiting: u64,
}

impl Demand {
    /// Of programs that take turns, and the most that one must leave for the others. They were planned with
    /// `reserved` bytes set aside for that.
    pub fn in_turn(programs: &[Self], reserved: u64) -> (Self, u64) {
        let waiting: u64 = programs.iter().map(|program| program.waiting).sum();
        let others =
            |program: &Self| (waiting - program.waiting).saturating_sub(USUAL_WAITING_BYTES);
        let largest = |memory: fn(&Self) -> MemoryUse| {
            let among_others = programs.iter().map(|program| MemoryUse {
                process: memory(program).process + others(program),
                data: memory(program).data - reserved,
                ..memory(program)
            });
            among_others
                .max_by_key(MemoryUse::total)
                .unwrap_or_default()
        };
        let (planned, actual) = (largest(|it| it.planned), largest(|it| it.actual));
        (
            Self {
                planned,
                actual,
                waiting,
            },
            programs.iter().map(others).max().unwrap_or(0),
        )
    }

    /// Whether it fits as it was planned, and with all of its threads.
    pub fn fits(&self, options: &Options) -> bool {
        self.planned.total().max(self.actual.total()) <= budget(options)
    }

    /// Refuses if this, the least that any plan needs, is over the user's limit, or if reading the
    /// data and compiling have been.
    pub fn check_limit(&self, memory_limit: Option<u64>) -> Result<()> {
        let Some(limit) = memory_limit else {
            return Ok(());
        };
        let (needed, peak) = (self.planned.total(), machine::peak_bytes());
        let least = match peak + PEAK_SPREAD_BYTES.max(peak / 12) {
            least if least > needed => format!(
                "{}MB (to read the files and compile the model)",
                least.div_ceil(1 << 20)
            ),
            // What large data holds is measured, and so differs a little from run to run.
            _ => MemoryUse {
                process: self.planned.process + self.planned.data.saturating_sub(1 << 20) / 4,
                ..self.planned
            }
            .describe(),
        };
        ensure!(
            needed.max(peak) <= limit,
            "the memory limit cannot be met; the smallest that can is {least}"
        );
        Ok(())
    }

    /// Also refuses what the machine has no room for.
    pub fn check(&self, options: &Options) -> Result<()> {
        self.check_limit(options.memory_limit)?;
        self.actual.check_machine()
    }
}

/// The memory of some programs that take turns on one engine.
#[derive(Clone, Copy)]
pub struct Footprint {
    without_threads: MemoryUse,
    per_thread: u64,
    waiting: u64,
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
                .sum::<usize>()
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
        let waiting = |program: &&Executable| {
            let bytes = program.library.size() + 4 * constants(program);
            program.steps.count() as u64 * FINISHED_STEP_BYTES + bytes as u64
        };
        let compiling = programs.iter().map(|program| {
            program.nodes as u64 * NODE_BYTES + program.steps.count() as u64 * FINISHED_STEP_BYTES
        });
        Self {
            without_threads,
            waiting: programs.iter().map(waiting).sum(),
            while_compiling: PROCESS_BYTES + options.reserved_bytes + compiling.max().unwrap_or(0),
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

    pub fn demand(&self, threads: usize) -> Demand {
        Demand {
            planned: self.planned(),
            actual: self.with_threads(threads),
            waiting: self.waiting,
        }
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
        .min(machine::available_bytes())
}

/// Under a limit, what one plan has left on the heap must not add to the next, or to the run.
pub fn tidy_heap(options: &Options) {
    if options.memory_limit.is_some() {
        return_free_memory();
    }
}

/// What the heap holds beyond a small model's needs: vocabularies, groups, names, a huge model file.
/// It is measured, since users' data decides it. A small run has none, so its plan repeats exactly.
pub fn held_bytes(memory_limit: Option<u64>) -> u64 {
    if memory_limit.is_some() {
        return_free_memory();
    }
    machine::heap_bytes().saturating_sub(USUAL_HEAP_BYTES)
}

/// Refuses if the process has already been over the limit.
pub fn check_peak(memory_limit: Option<u64>) -> Result<()> {
    Demand::default().check_limit(memory_limit)
}
