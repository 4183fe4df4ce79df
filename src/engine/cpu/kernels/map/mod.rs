//! Runs a fused step: a routine made for it, tile by tile.
#![allow(unsafe_code)]

mod plan;

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use pulp::Simd;

use super::context::{Context, Place, Scratch};
use super::offsets::{Offsets, share};
use super::tiling::Tiling;
use crate::engine::cpu::jit::Entry;
use crate::engine::cpu::simd::runs_with_simd;
use crate::engine::cpu::tuning::TERM_COST;
use crate::ir::{RandomStream, Reduction};

pub struct Map {
    tiling: Tiling,
    /// A task is a multiple of this many tiles.
    task_unit: usize,
    reducing_tasks: usize,
    /// Per element: the terms, and the operations of the graph that they stand for.
    work: usize,
    operations: usize,
    pointers: Vec<Pointer>,
    /// For a whole tile, and for a short one.
    entries: [Entry; 2],
    noises: Vec<Noise>,
    reducers: Vec<Reducer>,
    /// The floats of the partial results that all tasks share, and of those that each has.
    sums: [usize; 2],
}

#[derive(Clone, Copy, PartialEq)]
enum Space {
    Buffer(usize),
    /// In the shared scratch memory.
    Sums {
        per_task: bool,
    },
    /// A tile of random values, in the thread's scratch memory.
    Noise(usize),
}

struct Pointer {
    space: Space,
    offset: usize,
    tiles: Offsets,
}

struct Noise {
    stream: u32,
    per_sample: usize,
}

struct Reducer {
    /// Of its partial result, within its space.
    start: usize,
    per_task: bool,
    kind: Reduction,
    out: Place,
    kept: Offsets,
}

impl Map {
    pub fn flops(&self) -> u64 {
        self.tiling.total() as u64 * self.operations as u64
    }

    fn frame_size(&self) -> usize {
        self.entries[0].frame_size.max(self.entries[1].frame_size)
    }

    pub fn scratch(&self) -> Scratch {
        Scratch {
            per_thread: self.frame_size() + self.noises.len() * self.tiling.size(false),
            shared: self.sums[0] + self.reducing_tasks * self.sums[1],
        }
    }

    /// Safety: `context` is that of the run which this step belongs to.
    pub unsafe fn run(&self, context: &Context) {
        let tasks = match self.sums[1] {
            0 => context
                .tasks_for(self.tiling.total() as u64 * self.work as u64 * TERM_COST)
                .min(self.tiling.count() / self.task_unit),
            _ => self.reducing_tasks,
        };
        unsafe { self.clear_sums(context, None) };
        context.threads.run(tasks, &|task, thread| unsafe {
            self.clear_sums(context, Some(task));
            for tile in share(self.tiling.count(), self.task_unit, tasks, task) {
                self.run_tile(context, task, tile, context.thread_scratch(thread));
            }
        });
        for reducer in &self.reducers {
            unsafe { self.finish(context, reducer, tasks) };
        }
    }

    /// Safety: as for `run`, and `frame` is this thread's, and no other task has this tile.
    unsafe fn run_tile(&self, context: &Context, task: usize, tile: usize, frame: *mut f32) {
        let noise_tile =
            |index: usize| frame.wrapping_add(self.frame_size() + index * self.tiling.size(false));
        for (index, noise) in self.noises.iter().enumerate() {
            let moment = context.moment;
            let first = moment.first_row * noise.per_sample + self.tiling.first(tile);
            let stream = RandomStream::new(
                moment.seed,
                moment.steps,
                noise.stream.wrapping_add(moment.streams),
            );
            Draw {
                stream,
                indices: first..first + self.tiling.size(false),
                out: noise_tile(index),
            }
            .run_on(context.isa);
        }
        for (index, pointer) in self.pointers.iter().enumerate() {
            let within = |start: *mut f32| {
                start
                    .wrapping_add(pointer.offset)
                    .wrapping_offset(pointer.tiles.at(tile))
            };
            let address = match pointer.space {
                Space::Buffer(buffer) => within(context.starts[buffer]),
                Space::Sums { per_task } => within(self.sums_of(context, per_task.then_some(task))),
                Space::Noise(index) => noise_tile(index),
            };
            unsafe { *frame.cast::<*mut f32>().add(index) = address };
        }
        let entry = &self.entries[usize::from(self.tiling.is_short(tile))];
        unsafe { context.library.call(entry, frame) };
    }

    /// The partial results of that task, or those that all share.
    fn sums_of(&self, context: &Context, task: Option<usize>) -> *mut f32 {
        context
            .scratch
            .wrapping_add(task.map_or(0, |task| self.sums[0] + task * self.sums[1]))
    }

    /// Safety: as for `run`, and no task is adding to those sums.
    unsafe fn clear_sums(&self, context: &Context, task: Option<usize>) {
        for reducer in self
            .reducers
            .iter()
            .filter(|reducer| reducer.per_task == task.is_some())
        {
            let neutral = if reducer.kind == Reduction::Max {
                f32::NEG_INFINITY
            } else {
                0.0
            };
            unsafe {
                from_raw_parts_mut(
                    self.sums_of(context, task).add(reducer.start),
                    reducer.kept.count(),
                )
            }
            .fill(neutral);
        }
    }

    /// Safety: as for `run`, and every task has ended.
    unsafe fn finish(&self, context: &Context, reducer: &Reducer, tasks: usize) {
        let count = reducer.kept.count();
        let partial = |task| {
            self.sums_of(context, reducer.per_task.then_some(task))
                .wrapping_add(reducer.start)
        };
        let total = unsafe { from_raw_parts_mut(partial(0), count) };
        for task in 1..if reducer.per_task { tasks } else { 1 } {
            let pairs = total
                .iter_mut()
                .zip(unsafe { from_raw_parts(partial(task), count) });
            match reducer.kind {
                Reduction::Max => pairs.for_each(|(total, part)| *total = total.max(*part)),
                _ => pairs.for_each(|(total, part)| *total += part),
            }
        }
        if reducer.kind == Reduction::Mean {
            total
                .iter_mut()
                .for_each(|total| *total /= (self.tiling.total() / count) as f32);
        }
        let out = context.at(reducer.out);
        if reducer.kept.even_stride() == Some(1) {
            return unsafe { out.copy_from_nonoverlapping(total.as_ptr(), count) };
        }
        for (index, &value) in total.iter().enumerate() {
            unsafe { *out.offset(reducer.kept.at(index)) = value };
        }
    }
}

impl std::fmt::Display for Map {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let (pointers, sums) = (self.pointers.len(), self.reducers.len());
        write!(
            f,
            "{} in tiles of {}: {pointers} pointers, {} terms, {sums} reductions",
            self.tiling.total(),
            self.tiling.size(false),
            self.work
        )
    }
}

/// The random values at these indices.
struct Draw {
    stream: RandomStream,
    indices: Range<usize>,
    out: *mut f32,
}

runs_with_simd!(Draw);

impl Draw {
    /// Safety: `out` has room for a value for each index.
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, _: S) {
        let out = unsafe { from_raw_parts_mut(self.out, self.indices.len()) };
        for (out, index) in out.iter_mut().zip(self.indices.clone()) {
            *out = self.stream.at(index as u32);
        }
    }
}
