//! Runs a fused step: a small program, block by block, over tiles that stay in the L1 cache.
#![allow(unsafe_code)]

mod instruction;
mod pattern;
mod plan;
mod select;

use std::ops::Range;
use std::ptr::null;
use std::slice::from_raw_parts_mut;

use instruction::{BLOCK_VECTORS, Instruction, execute};
use pattern::Pattern;
use pulp::Simd;

use super::context::{Context, Place, Scratch};
use super::offsets::{Offsets, share};
use super::prefetch::{LINE, prefetch};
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
    /// The values of which a whole tile is kept; of the others, only the current block.
    whole_tiles: Vec<usize>,
}

/// A view, as tiles see it.
struct Stream {
    place: Place,
    tiles: Offsets,
    pattern: Pattern,
    /// The offsets of a tile's blocks, if they can be used where they are.
    blocks: Option<Box<[isize]>>,
    /// The same for every tile.
    invariant: bool,
    value: usize,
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
        unsafe { from_raw_parts_mut(self.partial(context, task), self.kept.count()) }.fill(neutral);
    }

    unsafe fn finish(&self, context: &Context, tasks: usize, size: usize) {
        let count = self.kept.count();
        let total = unsafe { from_raw_parts_mut(self.partial(context, 0), count) };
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

    /// The floats that the tables of each value's current block and `Cursor` take, at the front of a thread's scratch memory.
    fn table_size(&self) -> usize {
        (self.registers.len() * (size_of::<*mut f32>() + size_of::<Cursor>()) / 4)
            .next_multiple_of(16)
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
        const PASS: usize = 4;
        let passes = self
            .instructions
            .iter()
            .map(|instruction| instruction.cost())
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

/// How one value moves through the current tile.
#[derive(Clone, Copy)]
struct Cursor {
    start: *mut f32,
    /// The offset of each block, or null if they follow one another.
    blocks: *const isize,
    /// Where the next tile is in memory, or null if that is not worth fetching.
    ahead: *const f32,
}

impl Task<'_> {
    fn own(&self, value: usize) -> *mut f32 {
        self.scratch.wrapping_add(
            self.map.table_size() + self.map.registers[value] * self.map.register_size,
        )
    }

    fn address(&self, stream: &Stream, tile: usize) -> *mut f32 {
        self.context
            .at(stream.place)
            .wrapping_offset(stream.tiles.at(tile))
    }

    /// The stream in place if it can be, else its value's own register.
    #[inline(always)]
    fn cursor(&self, stream: &Stream, tile: usize, whole_blocks: bool) -> Cursor {
        let (ahead, own) = (
            self.address(stream, tile + 1).cast_const(),
            self.own(stream.value),
        );
        match &stream.blocks {
            Some(blocks) if whole_blocks => Cursor {
                start: self.address(stream, tile),
                blocks: blocks.as_ptr(),
                ahead,
            },
            _ => Cursor {
                start: own,
                blocks: null(),
                ahead: if stream.pattern.is_nearly_contiguous() {
                    ahead
                } else {
                    null()
                },
            },
        }
    }

    #[inline(always)]
    unsafe fn run<S: Simd>(&self, simd: S) {
        let Self { map, context, .. } = *self;
        let block = BLOCK_VECTORS * S::F32_LANES;
        let totals = || {
            map.reducers
                .iter()
                .filter(|reducer| reducer.stream.invariant)
        };
        unsafe {
            let blocks = from_raw_parts_mut(self.scratch.cast::<*mut f32>(), map.registers.len());
            let cursors = from_raw_parts_mut(
                blocks.as_mut_ptr_range().end.cast::<Cursor>(),
                map.registers.len(),
            );
            for value in 0..blocks.len() {
                blocks[value] = self.own(value);
                cursors[value] = Cursor {
                    start: blocks[value],
                    blocks: null(),
                    ahead: null(),
                };
            }
            let kept = |value: usize| {
                if map.whole_tiles.contains(&value) {
                    map.tile_size
                } else {
                    map.tile_size.min(block)
                }
            };
            for load in map.loads.iter().filter(|load| load.invariant) {
                load.pattern.load(
                    simd,
                    context.at(load.place),
                    self.own(load.value),
                    kept(load.value),
                );
            }
            map.reducers
                .iter()
                .filter(|reducer| reducer.per_task)
                .for_each(|reducer| reducer.clear(context, self.task));
            totals().for_each(|total| {
                self.own(total.stream.value)
                    .write_bytes(0, kept(total.stream.value))
            });

            let per_line = map.line_size.div_ceil(map.tile_size);
            for tile in self.tiles.clone() {
                let within = tile % per_line * map.tile_size;
                let (first, count) = (
                    tile / per_line * map.line_size + within,
                    map.tile_size.min(map.line_size - within),
                );
                let excess = count.next_multiple_of(block) - count;
                for load in map.loads.iter().filter(|load| !load.invariant) {
                    cursors[load.value] = self.cursor(load, tile, excess == 0);
                    if cursors[load.value].blocks.is_null() {
                        load.pattern.load(
                            simd,
                            self.address(load, tile),
                            self.own(load.value),
                            count,
                        );
                    }
                }
                for store in map
                    .stores
                    .iter()
                    .filter(|store| store.value >= map.loads.len())
                {
                    cursors[store.value] = self.cursor(store, tile, excess == 0);
                }

                let turns = if map.instructions.is_empty() {
                    0
                } else {
                    count.div_ceil(block)
                };
                for index in 0..turns {
                    for &value in &map.whole_tiles {
                        let cursor = cursors.get_unchecked(value);
                        let offset = if cursor.blocks.is_null() {
                            (index * block) as isize
                        } else {
                            *cursor.blocks.add(index)
                        };
                        *blocks.get_unchecked_mut(value) = cursor.start.offset(offset);
                        if !cursor.ahead.is_null() {
                            (0..block).step_by(LINE).for_each(|line| {
                                prefetch(cursor.ahead.wrapping_offset(offset).wrapping_add(line))
                            });
                        }
                    }
                    // A block that runs past the tile would add rubbish to the totals there.
                    let runs_over = excess > 0 && index + 1 == turns;
                    let spare = |total: &Reducer| {
                        let value = total.stream.value;
                        [
                            blocks[value].add(block - excess),
                            self.own(value).add(map.register_size - block),
                        ]
                    };
                    if runs_over {
                        totals()
                            .map(spare)
                            .for_each(|[beyond, saved]| saved.copy_from(beyond, excess));
                    }
                    execute(
                        simd,
                        &map.instructions,
                        blocks.as_ptr(),
                        first + index * block,
                        &context.moment,
                    );
                    if runs_over {
                        totals()
                            .map(spare)
                            .for_each(|[beyond, saved]| beyond.copy_from(saved, excess));
                    }
                }

                for reducer in map
                    .reducers
                    .iter()
                    .filter(|reducer| !reducer.stream.invariant)
                {
                    let (stream, value) = (&reducer.stream, cursors[reducer.stream.value].start);
                    let partial = reducer
                        .partial(context, self.task)
                        .offset(stream.tiles.at(tile));
                    match reducer.kind {
                        Reduction::Max => {
                            stream.pattern.fold::<S, true>(simd, value, partial, count)
                        }
                        _ => stream.pattern.fold::<S, false>(simd, value, partial, count),
                    }
                }
                for store in map
                    .stores
                    .iter()
                    .filter(|store| store.blocks.is_none() || excess > 0)
                {
                    store.pattern.store(
                        simd,
                        cursors[store.value].start,
                        self.address(store, tile),
                        count,
                    );
                }
            }

            for total in totals() {
                total.stream.pattern.fold::<S, false>(
                    simd,
                    self.own(total.stream.value),
                    total.partial(context, self.task),
                    kept(total.stream.value),
                );
            }
        }
    }
}
