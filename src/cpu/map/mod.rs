//! Runs a fused step: a small register program, tile by tile, where a register is a tile in the L1 cache.
#![allow(unsafe_code)]

mod instruction;
mod pattern;
mod plan;

use std::ops::Range;

use instruction::{BLOCK_VECTORS, Extent, Operation, Register, execute};
use pattern::Pattern;
use pulp::Simd;

use super::context::{Context, Place, Scratch};
use super::offsets::{Offsets, share};
use super::simd::runs_with_simd;
use crate::ir::Reduction;

pub struct Map {
    size: usize,
    tile_size: usize,
    /// The elements after which tiles start afresh; the last tile of such a line may be short.
    line_size: usize,
    tiles: usize,
    /// A task is a multiple of this many tiles.
    task_unit: usize,
    reducing_tasks: usize,
    register_size: usize,
    /// For each value, the register that it has unless it is used in place.
    registers: Vec<usize>,
    shared_size: usize,
    loads: Vec<Stream>,
    instructions: Vec<Instruction>,
    stores: Vec<Stream>,
    reducers: Vec<Reducer>,
}

/// A view, as tiles see it.
struct Stream {
    place: Place,
    tiles: Offsets,
    pattern: Pattern,
    /// The same for every tile.
    invariant: bool,
    value: usize,
}

struct Instruction {
    operation: Operation,
    operands: Box<[usize]>,
    result: usize,
    /// The store that it can do itself.
    store: Option<usize>,
}

struct Reducer {
    /// Into the partial result, which is in the shared scratch memory from `start`.
    stream: Stream,
    start: usize,
    per_task: bool,
    kind: Reduction,
    out: Place,
    kept: Offsets,
}

impl Reducer {
    fn room(&self) -> usize {
        self.kept.count().next_multiple_of(16)
    }

    fn partial(&self, context: &Context, task: usize) -> *mut f32 {
        context
            .scratch
            .wrapping_add(self.start + if self.per_task { task * self.room() } else { 0 })
    }

    unsafe fn clear(&self, context: &Context, task: usize) {
        let neutral = if self.kind == Reduction::Max {
            f32::NEG_INFINITY
        } else {
            0.0
        };
        unsafe { std::slice::from_raw_parts_mut(self.partial(context, task), self.kept.count()) }
            .fill(neutral);
    }

    unsafe fn finish(&self, context: &Context, tasks: usize, size: usize) {
        let count = self.kept.count();
        let total = unsafe { std::slice::from_raw_parts_mut(self.partial(context, 0), count) };
        for task in 1..if self.per_task { tasks } else { 1 } {
            let pairs = total
                .iter_mut()
                .zip(unsafe { std::slice::from_raw_parts(self.partial(context, task), count) });
            match self.kind {
                Reduction::Max => pairs.for_each(|(total, part)| *total = total.max(*part)),
                _ => pairs.for_each(|(total, part)| *total += part),
            }
        }
        if self.kind == Reduction::Mean {
            total
                .iter_mut()
                .for_each(|total| *total /= (size / count) as f32);
        }
        let out = context.at(self.out);
        if self.kept.even_stride() == Some(1) {
            return unsafe { out.copy_from_nonoverlapping(total.as_ptr(), count) };
        }
        for (index, &value) in total.iter().enumerate() {
            unsafe { *out.offset(self.kept.at(index)) = value };
        }
    }
}

impl Map {
    pub fn flops(&self) -> usize {
        self.size
            * (self.instructions.len()
                + self
                    .reducers
                    .iter()
                    .filter(|reducer| !reducer.stream.invariant)
                    .count())
    }

    /// The floats that the table of each value's `Register` takes, at the front of a thread's scratch memory.
    fn table_size(&self) -> usize {
        (self.registers.len() * size_of::<Register>() / 4).next_multiple_of(16)
    }

    pub fn scratch(&self) -> Scratch {
        let registers = self.registers.iter().max().map_or(0, |last| last + 1);
        Scratch {
            per_thread: self.table_size() + registers * self.register_size,
            shared: self.shared_size,
        }
    }

    pub unsafe fn run(&self, context: &Context) {
        // Measured against a product's multiply-adds, each pass over an element costs about this much.
        const PASS: usize = 6;
        let passes = self
            .instructions
            .iter()
            .map(|instruction| instruction.operation.cost())
            .sum::<usize>()
            + self.loads.len()
            + self.stores.len();
        let tasks = if self.reducers.is_empty() {
            context.tasks_for(self.size * passes * PASS).min(self.tiles)
        } else {
            self.reducing_tasks
        };
        for reducer in self.reducers.iter().filter(|reducer| !reducer.per_task) {
            unsafe { reducer.clear(context, 0) };
        }
        context.threads.run(tasks, &|task, thread| {
            let tiles = share(self.tiles, self.task_unit, tasks, task);
            Task {
                map: self,
                context,
                task,
                tiles,
                scratch: context.thread_scratch(thread),
            }
            .run_on(context.isa);
        });
        for reducer in &self.reducers {
            unsafe { reducer.finish(context, tasks, self.size) };
        }
    }
}

impl std::fmt::Display for Map {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let moving = self.loads.iter().filter(|load| !load.invariant).count();
        let (operations, stores, sums) = (
            self.instructions.len(),
            self.stores.len(),
            self.reducers.len(),
        );
        write!(
            f,
            "{} in tiles of {}: {moving} loads, {operations} operations, {stores} stores, {sums} reductions",
            self.size, self.tile_size
        )
    }
}

struct Task<'a> {
    map: &'a Map,
    context: &'a Context<'a>,
    task: usize,
    tiles: Range<usize>,
    scratch: *mut f32,
}

runs_with_simd!(Task<'_>);

impl Task<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, simd: S) {
        let Self { map, context, .. } = *self;
        let block = BLOCK_VECTORS * S::F32_LANES;
        let first_register = self.scratch.wrapping_add(map.table_size());
        let own =
            |value: usize| first_register.wrapping_add(map.registers[value] * map.register_size);
        let address = |stream: &Stream, tile: usize| {
            context
                .at(stream.place)
                .wrapping_offset(stream.tiles.at(tile))
        };
        unsafe {
            let values = std::slice::from_raw_parts_mut(
                self.scratch.cast::<Register>(),
                map.registers.len(),
            );
            for (value, register) in values.iter_mut().enumerate() {
                *register = Register {
                    start: own(value),
                    mask: usize::MAX,
                };
            }
            for load in map.loads.iter().filter(|load| load.invariant) {
                // What is stored or folded is read as a whole tile.
                if load.pattern.is_one_value() && !map.results().any(|value| value == load.value) {
                    std::slice::from_raw_parts_mut(own(load.value), block)
                        .fill(*context.at(load.place));
                    values[load.value].mask = 0;
                } else {
                    load.pattern
                        .load(simd, context.at(load.place), own(load.value), map.tile_size);
                }
            }
            for reducer in &map.reducers {
                if reducer.per_task {
                    reducer.clear(context, self.task);
                }
                if reducer.stream.invariant {
                    own(reducer.stream.value).write_bytes(0, map.tile_size);
                }
            }

            let per_line = map.line_size.div_ceil(map.tile_size);
            for tile in self.tiles.clone() {
                let within = tile % per_line * map.tile_size;
                let extent = Extent {
                    first: tile / per_line * map.line_size + within,
                    count: map.tile_size.min(map.line_size - within),
                };
                let in_place = extent.count.is_multiple_of(block);
                for load in map.loads.iter().filter(|load| !load.invariant) {
                    values[load.value].start = if in_place && load.pattern.is_contiguous() {
                        address(load, tile)
                    } else {
                        load.pattern
                            .load(simd, address(load, tile), own(load.value), extent.count);
                        own(load.value)
                    };
                }
                for instruction in &map.instructions {
                    let out = match instruction.store {
                        Some(store) if in_place => address(&map.stores[store], tile),
                        _ => own(instruction.result),
                    };
                    let mut operands = [Register {
                        start: out,
                        mask: 0,
                    }; 4];
                    for (operand, &value) in operands.iter_mut().zip(&instruction.operands) {
                        *operand = values[value];
                    }
                    execute(
                        simd,
                        instruction.operation,
                        operands,
                        out,
                        extent,
                        &context.moment,
                    );
                    values[instruction.result].start = out;
                }
                for reducer in map
                    .reducers
                    .iter()
                    .filter(|reducer| !reducer.stream.invariant)
                {
                    let (stream, value) = (&reducer.stream, values[reducer.stream.value].start);
                    let partial = reducer
                        .partial(context, self.task)
                        .offset(stream.tiles.at(tile));
                    match reducer.kind {
                        Reduction::Max => {
                            stream
                                .pattern
                                .fold::<S, true>(simd, value, partial, extent.count)
                        }
                        _ => stream
                            .pattern
                            .fold::<S, false>(simd, value, partial, extent.count),
                    }
                }
                for store in &map.stores {
                    let (value, out) = (values[store.value].start, address(store, tile));
                    if value != out {
                        store.pattern.store(simd, value, out, extent.count);
                    }
                }
            }

            for reducer in map
                .reducers
                .iter()
                .filter(|reducer| reducer.stream.invariant)
            {
                reducer.stream.pattern.fold::<S, false>(
                    simd,
                    own(reducer.stream.value),
                    reducer.partial(context, self.task),
                    map.tile_size,
                );
            }
        }
    }
}
