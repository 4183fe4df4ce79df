//! The boundary: an engine takes a graph, and gives back something that runs and says what it needs.

use std::any::Any;
use std::fmt;
use std::ops::Range;

use anyhow::Result;

use super::options::Options;
use super::target::Target;
use crate::graph::{Segments, Watch};
use crate::ir::{Graph, Knob, Scoring};
use crate::ranks::Share;
use crate::weights::{Store, WeightSpec};

/// The part of an engine that needs no device.
pub trait Compiler: Send {
    fn target(&self) -> Target;

    fn multiplies_bfloat16(&self) -> bool {
        false
    }

    /// `recompute` says what the backward pass computes again.
    fn compile(
        &self,
        graph: Graph,
        weights: &[WeightSpec],
        options: &Options,
        recompute: Option<Segments>,
        watch: &Watch,
    ) -> Result<Box<dyn Executable>>;
}

pub trait Engine: Compiler {
    /// From now on it uses no more threads than this, for want of memory for theirs.
    fn limit_threads(&mut self, _most: usize) {}

    /// Runs a program that has no updates, on so many rows.
    fn infer(
        &mut self,
        program: &dyn Executable,
        store: &Store,
        rows: usize,
        fill: Fill,
    ) -> Result<Readings<'_>>;

    fn train(&mut self, plan: &Plan, store: &mut Store, batch: &Batch) -> Result<Attempt>;

    /// From now on, every step that runs is timed.
    fn start_profile(&mut self);

    /// Each step's totals since then.
    fn profile(&self, plan: &Plan) -> Vec<StepProfile>;

    /// `None` if it works on the store itself.
    fn device(&mut self) -> Option<&mut dyn Device> {
        None
    }
}

/// An engine that takes its own copy of the store when it first needs one, and works while the caller goes on.
pub trait Device {
    /// The first half of `Engine::train`. Several steps may be started.
    fn start(&mut self, plan: &Plan, store: &Store, batch: &Batch) -> Result<()>;

    /// Waits for the earliest. If that is not applied, those after it have changed nothing, and are dropped.
    fn finish(&mut self) -> Result<Attempt>;

    /// Writes what training has changed into the store.
    fn fetch(&mut self, store: &mut Store) -> Result<()>;

    /// Drops its copy, because the store has changed.
    fn forget(&mut self);

    /// Whether a finished step has written a value that is not finite.
    fn has_ruined_weight(&self) -> bool;

    /// Of all training steps so far.
    fn traffic(&self) -> Traffic;
}

/// What training asks of a device. Unlike time, it is much the same on any.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub submissions: u64,
    pub dispatches: u64,
    /// Each dispatch's operands and results, once each.
    pub bytes_moved: u64,
    pub bytes_uploaded: u64,
    pub bytes_read_back: u64,
}

impl Traffic {
    #[cfg(feature = "gpu")]
    pub fn add(&mut self, other: Self) {
        self.submissions += other.submissions;
        self.dispatches += other.dispatches;
        self.bytes_moved += other.bytes_moved;
        self.bytes_uploaded += other.bytes_uploaded;
        self.bytes_read_back += other.bytes_read_back;
    }
}

/// Only the engine that made it can run it.
pub trait Executable: Any + Send + Sync {
    fn cost(&self) -> Cost;

    /// Whether this output is still in that input's place when the program is run again at once.
    fn hands_on(&self, _output: usize, _input: usize) -> bool {
        false
    }

    fn of(executable: &dyn Executable) -> &Self
    where
        Self: Sized,
    {
        (executable as &dyn Any)
            .downcast_ref()
            .expect("an engine runs only what it has compiled")
    }
}

/// The memory of one executable, in bytes.
#[derive(Clone, Copy)]
pub struct Cost {
    pub activations: u64,
    pub constants: u64,
    pub shared_scratch: u64,
    pub per_thread: u64,
    /// Of its code and its lists of steps: as it runs, as it waits for its turn, and as it is made.
    pub running: u64,
    pub waiting: u64,
    pub compiling: u64,
    /// How many steps follow each other. It is no size.
    pub steps: u64,
    /// If it reads weights from their files, the largest of those.
    pub streamed: Option<u64>,
    pub device: DeviceCost,
}

/// What a `Device` takes beyond that.
#[derive(Clone, Copy, Default)]
pub struct DeviceCost {
    /// Its copies of the weights, and of the optimizer's state.
    pub weights: u64,
    pub state: u64,
    /// The inputs and readings of one run, on their way.
    pub in_transit: u64,
    pub driver: u64,
}

/// The programs of a training step.
pub enum Plan {
    Whole(Box<dyn Executable>),
    Split(Split),
}

pub struct Split {
    /// The samples in a part.
    pub rows: usize,
    pub tracks: usize,
    /// Whether a track can have several parts, which then add to its sums.
    pub adds: bool,
    pub part: Box<dyn Executable>,
    /// The last part, if it is shorter.
    pub remainder: Option<Box<dyn Executable>>,
    pub update: Box<dyn Executable>,
}

impl Split {
    /// The program for a part of so many rows.
    pub fn part_of(&self, rows: usize) -> &dyn Executable {
        let remainder = self.remainder.as_deref().filter(|_| rows < self.rows);
        remainder.unwrap_or(&*self.part)
    }
}

impl Plan {
    /// The one that does most of the work comes first.
    pub fn programs(&self) -> Vec<&dyn Executable> {
        match self {
            Self::Whole(program) => vec![&**program],
            Self::Split(Split {
                part,
                remainder,
                update,
                ..
            }) => [part]
                .into_iter()
                .chain(remainder)
                .chain([update])
                .map(|it| &**it)
                .collect(),
        }
    }
}

/// Writes those rows of the batch into the program's inputs, one slice per input. An integer input
/// takes the bits of `i32` values.
pub type Fill<'a> = &'a (dyn Fn(Range<usize>, &mut [&mut [f32]]) -> Result<()> + Sync);

/// What one training step is given.
pub struct Batch<'a> {
    pub share: Share,
    pub fill: Fill<'a>,
    pub knobs: &'a (dyn Fn(Knob) -> f32 + Sync),
    /// `Op::Random` depends on these two: the run's seed, and its training steps so far.
    pub seed: u64,
    pub steps: u64,
}

pub struct Attempt {
    pub loss: f32,
    /// If not, the loss or a scaled gradient was not finite, and no weight has changed.
    pub is_applied: bool,
}

pub struct Readings<'a> {
    pub scoring: Scoring<&'a [f32]>,
    pub outputs: Vec<&'a [f32]>,
}

/// One step's totals since profiling began.
#[derive(Clone, Debug)]
pub struct StepProfile {
    pub layer: String,
    pub kind: &'static str,
    pub seconds: f64,
    pub flops: u64,
}

#[derive(Debug)]
pub struct IndexOutOfRange {
    pub layer: String,
    /// The sample's place in its batch.
    pub row: usize,
    pub value: i32,
    pub limit: usize,
}

impl fmt::Display for IndexOutOfRange {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self {
            layer,
            row,
            value,
            limit,
        } = self;
        write!(
            f,
            "layer `{layer}` got the index {value} in sample {} of a batch; it takes 0 to {}",
            row + 1,
            limit - 1
        )
    }
}

impl std::error::Error for IndexOutOfRange {}
