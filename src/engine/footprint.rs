//! Predicts the process's peak resident memory together with a device's, and holds it to a limit.

use anyhow::{Result, ensure};
use serde::Serialize;

use super::interface::{Cost, Executable};
use super::machine;
use super::options::Options;
use crate::diagnostic::Failure;
use crate::weights::WeightSpec;

/// The resident code, stacks and heap of a run with the smallest model.
pub const PROCESS_BYTES: u64 = 12 << 20;
/// The part of that which is heap by the time that the data has been read.
const USUAL_HEAP_BYTES: u64 = 1 << 20;
/// The programs of a small model that wait for their turn fit within `PROCESS_BYTES`.
const USUAL_WAITING_BYTES: u64 = 1 << 20;
/// How far the peak differs between two runs of one small command.
const PEAK_SPREAD_BYTES: u64 = 1 << 20;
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
        let refusal = format!(
            "the model is too large for this machine, which gives it {} MB: it needs at least {}; use smaller layers, inputs or batches",
            machine >> 20,
            self.describe()
        );
        ensure!(self.total() <= machine, Failure::Memory(refusal));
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
    pub planned: MemoryUse,
    /// With the threads that it will run on.
    pub actual: MemoryUse,
    /// Its steps, code and constants, which stay while another program runs.
    waiting: u64,
    /// The most threads that have room.
    pub most_threads: usize,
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
                ..Self::default()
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
    pub fn check_limit(&self, options: &Options) -> Result<()> {
        let Some(limit) = options.memory_limit else {
            return Ok(());
        };
        let (needed, peak) = (
            self.planned.total(),
            options.whole_process.map_or(0, |_| machine::peak_bytes()),
        );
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
        let refusal = format!("the memory limit cannot be met; the smallest that can is {least}");
        ensure!(needed.max(peak) <= limit, Failure::Memory(refusal));
        Ok(())
    }

    /// Also refuses what the machine has no room for.
    pub fn check(&self, options: &Options) -> Result<()> {
        self.check_limit(options)?;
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
    tracks: usize,
}

impl Footprint {
    pub fn new(
        programs: &[&dyn Executable],
        weights: &[WeightSpec],
        optimizer: u64,
        tracks: usize,
        options: &Options,
    ) -> Self {
        let each = |part: fn(Cost) -> u64| programs.iter().map(move |it| part(it.cost()));
        let largest = |part| each(part).max().unwrap_or(0);
        // One streamed weight is whole in memory as it loads, and at most as much while a step reads it.
        let streamed = programs.first().and_then(|it| it.cost().streamed);
        let stays = weights
            .iter()
            .filter(|it| streamed.is_none() || it.streams_from.is_none());
        let weights = stays.map(WeightSpec::stored_bytes).sum::<u64>()
            + streamed.unwrap_or(0) * tracks as u64;
        Self {
            without_threads: MemoryUse {
                weights: weights + largest(|it| it.constants + it.device.weights),
                optimizer: optimizer + largest(|it| it.device.state),
                activations: largest(|it| it.activations),
                scratch: largest(|it| it.shared_scratch + it.device.in_transit),
                data: options.reserved_bytes,
                process: PROCESS_BYTES
                    + largest(|it| it.device.driver)
                    + each(|it| it.running).sum::<u64>(),
            },
            waiting: each(|it| it.waiting + it.constants).sum(),
            while_compiling: PROCESS_BYTES + options.reserved_bytes + largest(|it| it.compiling),
            tracks,
            per_thread: largest(|it| it.per_thread),
        }
    }

    /// For a split batch, all of whose parts go to a device together.
    pub fn add_in_transit(&mut self, bytes: u64) {
        self.without_threads.scratch += bytes;
    }

    fn with_threads(&self, threads: usize) -> MemoryUse {
        let (one, arenas) = (self.without_threads, self.tracks.min(threads) as u64);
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

    pub fn demand(&self, options: &Options) -> Demand {
        let budget = budget(options);
        let fits = |&threads: &usize| self.with_threads(threads).total() <= budget;
        let most_threads = (2..=options.threads).take_while(fits).last().unwrap_or(1);
        Demand {
            planned: self.with_threads(PLANNED_THREADS),
            actual: self.with_threads(most_threads),
            waiting: self.waiting,
            most_threads,
        }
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
    if let Some((_, release)) = options.memory_limit.zip(options.whole_process) {
        release();
    }
}

/// What the heap holds beyond a small model's needs: vocabularies, groups, names, a huge model file.
/// It is measured, since users' data decides it. A small run has none, so its plan repeats exactly.
pub fn held_bytes(options: &Options) -> u64 {
    tidy_heap(options);
    options.whole_process.map_or(0, |_| {
        machine::heap_bytes().saturating_sub(USUAL_HEAP_BYTES)
    })
}

/// Compiles programs that take turns. If each fits only without the others, it compiles them again
/// with room set aside for those.
pub fn within_memory<T>(
    options: &Options,
    compile: impl Fn(&Options) -> Result<T>,
    demands: impl Fn(&T) -> Vec<Demand>,
) -> Result<T> {
    let mut set_aside = 0;
    loop {
        let narrowed = Options {
            reserved_bytes: options.reserved_bytes + set_aside,
            ..options.clone()
        };
        let programs = compile(&narrowed)?;
        let each = demands(&programs);
        let (together, waiting) = Demand::in_turn(&each, set_aside);
        let may_shrink = each.iter().any(|demand| demand.fits(&narrowed)) && waiting > set_aside;
        if together.fits(options) || !may_shrink {
            return together.check(options).map(|()| programs);
        }
        set_aside = waiting;
    }
}
