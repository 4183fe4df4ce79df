//! Runs a product: cuts it into tasks, and takes each through its blocks.
#![allow(unsafe_code)]

mod operands;
mod plan;
mod slabs;

use std::ops::Range;
use std::ptr::null;

use super::context::{Context, Place, Scratch};
use super::offsets::{Offsets, chunks, even_chunks, share};
use super::tile::{REGIONS, Tile};
use super::tiling::Tiling;
use crate::engine::cpu::dots::Dot;
use crate::engine::cpu::tuning::{
    FEWEST_BLOCK_ROWS, FEWEST_PACKING_ROWS, FEWEST_TASK_PANELS, MOST_GROUP_BLOCKS, MOVE_COST,
};
use operands::{Left, Right};

pub struct Product {
    a: Operand,
    /// Where each block of depth starts in `a`.
    a_depth: Offsets,
    /// Without it, `a` is read in place.
    left: Option<Box<Left>>,
    dot: Dot,
    b: Operand,
    right: Right,
    /// Its items start with the parts of the depth.
    out: Operand,
    addend: Operand,
    factor: Option<Place>,
    rows: Tiling,
    depth: Tiling,
    columns: usize,
    column_stride: isize,
    /// The columns of a panel.
    width: usize,
    /// So many panels are packed at once.
    block_panels: usize,
    /// The blocks of rows that go by one panel before the next.
    group_blocks: usize,
    tiles: Box<[Tile]>,
    /// By `Variant::index`.
    tile_of: [u8; Variant::COUNT],
    frame_size: usize,
}

struct Operand {
    place: Place,
    items: Offsets,
    /// Where each block of its rows starts.
    blocks: Offsets,
}

impl Operand {
    #[inline]
    fn item(&self, item: usize) -> Place {
        self.place.plus(self.items.at(item))
    }
}

/// What tells one block's routine from another's.
#[derive(Clone, Copy)]
struct Variant {
    /// Of the blocks that add to the same results.
    first: bool,
    last: bool,
    short_depth: bool,
    short_rows: bool,
    narrow: bool,
}

impl Variant {
    const COUNT: usize = 1 << 5;

    #[inline]
    fn index(self) -> usize {
        let flags = [
            self.first,
            self.last,
            self.short_depth,
            self.short_rows,
            self.narrow,
        ];
        flags
            .into_iter()
            .fold(0, |index, flag| 2 * index + usize::from(flag))
    }
}

/// Blocks of rows and panels of columns, of one item.
struct Task {
    item: usize,
    rows: Range<usize>,
    panels: Range<usize>,
    scratch: *mut f32,
}

/// One block of depth, for some of a task's rows and columns.
struct Part {
    rows: Range<usize>,
    columns: Range<usize>,
    block: usize,
    /// All the blocks that add to the same results.
    depth: Range<usize>,
    /// Where its rows of `a` are copied to, and whether they are there already.
    copy: *mut f32,
    is_copied: bool,
}

impl Product {
    /// Of the batch, the rows, the depth and the columns.
    fn sizes(&self) -> [usize; 4] {
        [
            self.a.items.count(),
            self.rows.total(),
            self.depth.total(),
            self.columns,
        ]
    }

    pub fn flops(&self) -> u64 {
        self.sizes().iter().fold(2, |all, &size| all * size as u64)
    }

    pub fn scratch(&self) -> Scratch {
        Scratch {
            per_thread: self.layout()[3],
            shared: self
                .shared_left()
                .map_or(0, |left| left.blocks * self.depth.count() * left.block_size),
        }
    }

    /// Safety: `context` is that of the run which this step belongs to.
    pub unsafe fn run(&self, context: &Context) {
        if let Some(left) = self.shared_left() {
            return unsafe { self.run_in_slabs(context, left) };
        }
        let (items, blocks, panels) = (
            self.out.items.count(),
            self.rows.count(),
            self.columns.div_ceil(self.width),
        );
        let tasks = context.tasks_for(
            self.flops() + MOVE_COST * (items * self.rows.total() * self.columns) as u64,
        );

        let fewest_rows = match self.right {
            Right::Packed { .. } => FEWEST_PACKING_ROWS,
            _ => FEWEST_BLOCK_ROWS,
        };
        let wanted = tasks.div_ceil(items);
        let needed = wanted.min(context.threads.count());
        let row_parts = wanted.min(1 << (self.rows.total() / fewest_rows).clamp(1, blocks).ilog2());
        let column_parts = needed
            .div_ceil(row_parts)
            .max((wanted / row_parts).min(panels / FEWEST_TASK_PANELS))
            .min(panels);
        let row_parts = row_parts.max(needed.div_ceil(column_parts).min(blocks));
        let each = row_parts * column_parts;
        let task = |task: usize, thread: usize| {
            let task = Task {
                item: task / each,
                rows: share(blocks, 1, row_parts, task % each / column_parts),
                panels: share(panels, 1, column_parts, task % column_parts),
                scratch: context.thread_scratch(thread),
            };
            unsafe { self.multiply(context, &task) }
        };
        if tasks == 1 {
            (0..items).for_each(|item| task(item, context.threads.leader()));
        } else {
            context.threads.run(items * each, &task);
        }
    }

    /// Safety: as for `run`, and the task's scratch memory and results are this thread's alone.
    unsafe fn multiply(&self, context: &Context, task: &Task) {
        let depth = self.depth_of(task.item);
        let most = self.left.as_ref().map_or(usize::MAX, |left| left.blocks);
        for block in depth.clone() {
            for rows in even_chunks(task.rows.clone(), most) {
                for panels in chunks(task.panels.clone(), self.block_panels) {
                    let part = Part {
                        rows: rows.clone(),
                        is_copied: panels.start > task.panels.start,
                        columns: self.columns_of(panels),
                        block,
                        depth: depth.clone(),
                        copy: task.scratch.wrapping_add(self.frame_size),
                    };
                    unsafe { self.add_part(context, task, &part) };
                }
            }
        }
    }

    /// The blocks that one of the result's items sums over.
    fn depth_of(&self, item: usize) -> Range<usize> {
        let batch = self.a.items.count();
        share(
            self.depth.count(),
            1,
            self.out.items.count() / batch,
            item / batch,
        )
    }

    fn columns_of(&self, panels: Range<usize>) -> Range<usize> {
        panels.start * self.width..self.columns.min(panels.end * self.width)
    }

    /// Safety: as for `multiply`.
    #[inline(always)]
    unsafe fn add_part(&self, context: &Context, task: &Task, part: &Part) {
        let (block, columns) = (part.block, &part.columns);
        let (first, last) = (block == part.depth.start, block + 1 == part.depth.end);
        let within = task.item % self.a.items.count();
        let factor = self.factor.map_or(null(), |factor| context.at(factor));
        let addend = if first { &self.addend } else { &self.out };
        let starts = [
            (
                context.at(self.a.item(within).plus(self.a_depth.at(block))),
                &self.a,
            ),
            (context.at(self.out.item(task.item)), &self.out),
            (context.at(addend.item(task.item)), addend),
        ];
        let short_depth = self.depth.is_short(block);
        let panels = unsafe { self.right_block(context, task, within, block, columns) };
        for group in chunks(part.rows.clone(), self.group_blocks) {
            let mut rows = [([null(); 3], false); MOST_GROUP_BLOCKS];
            for (entry, row) in rows.iter_mut().zip(group.clone()) {
                let mut pointers = starts.map(|(start, operand)| {
                    start.wrapping_offset(operand.blocks.at(row)).cast_const()
                });
                if let Some(left) = &self.left {
                    let copy = part
                        .copy
                        .wrapping_add((row - part.rows.start) * left.block_size);
                    if !part.is_copied {
                        unsafe { self.copy_left(context, left, [row, block], pointers[0], copy) };
                    }
                    pointers[0] = copy;
                }
                *entry = (pointers, self.rows.is_short(row));
            }
            for (index, column) in columns.clone().step_by(self.width).enumerate() {
                let narrow = column + self.width > self.columns;
                let earlier = if narrow { panels.to_narrow } else { 0 };
                let b = panels
                    .first
                    .wrapping_add(index * panels.step)
                    .wrapping_sub(earlier);
                for &([a, out, addend], short_rows) in &rows[..group.len()] {
                    let variant = Variant {
                        first,
                        last,
                        short_depth,
                        short_rows,
                        narrow,
                    };
                    let tile = &self.tiles[usize::from(self.tile_of[variant.index()])];
                    let (out, addend) = (out.wrapping_add(column), addend.wrapping_add(column));
                    let operands = [a, b, out, addend, factor];
                    unsafe { tile.run(context, task.scratch, operands, [null(); REGIONS]) };
                }
            }
        }
    }
}

impl std::fmt::Display for Product {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let [batch, rows, depth, columns] = self.sizes();
        write!(f, "{batch} of {rows}×{depth}×{columns} as {:?}", self.dot)
    }
}
