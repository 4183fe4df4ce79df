//! Runs a product: cuts it into tasks, and takes each through its blocks.
#![allow(unsafe_code)]

mod plan;

use std::ops::Range;
use std::ptr::null;

use super::context::{Context, Place, Scratch};
use super::offsets::{Offsets, chunks, share};
use super::pack::{Block, pack};
use super::tile::{REGIONS, Tile};
use super::tiling::Tiling;
use crate::engine::cpu::jit::{Processor, panel_width};
use crate::engine::cpu::tuning::{
    FEWEST_BLOCK_ROWS, FEWEST_PACKING_ROWS, FEWEST_TASK_PANELS, MAX_DEPTH, MOST_GROUP_BLOCKS,
    MOVE_COST,
};
use crate::program::View;

pub struct Product {
    a: Operand,
    /// Where each block of depth starts in `a`.
    a_depth: Offsets,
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

/// How a tile gets at `b`.
enum Right {
    InPlace,
    /// With the columns that its last panel lacks.
    Prepacked {
        narrower_by: usize,
    },
    /// With the offsets of a block's rows.
    Packed {
        offsets: Box<[isize]>,
        quantized: bool,
    },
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

    fn panel_size(&self) -> usize {
        self.depth.size(false) * self.width
    }

    pub fn scratch(&self) -> Scratch {
        let copies = match self.right {
            Right::Packed { quantized, .. } => 1 + usize::from(quantized),
            _ => 0,
        };
        Scratch {
            per_thread: self.frame_size + copies * self.block_panels * self.panel_size(),
            shared: 0,
        }
    }

    /// Safety: `context` is that of the run which this step belongs to.
    pub unsafe fn run(&self, context: &Context) {
        let (items, blocks, panels) = (
            self.out.items.count(),
            self.rows.count(),
            self.columns.div_ceil(self.width),
        );
        let tasks = context.tasks_for(
            self.flops() + MOVE_COST * (items * self.rows.total() * self.columns) as u64,
        );

        let fewest_rows = if matches!(self.right, Right::Packed { .. }) {
            FEWEST_PACKING_ROWS
        } else {
            FEWEST_BLOCK_ROWS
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
        let batch = self.a.items.count();
        let (part, within) = (task.item / batch, task.item % batch);
        let depth = share(self.depth.count(), 1, self.out.items.count() / batch, part);
        let (out, factor) = (
            context.at(self.out.item(task.item)),
            self.factor.map_or(null(), |factor| context.at(factor)),
        );
        for block in depth.clone() {
            let (first, last, short_depth) = (
                block == depth.start,
                block + 1 == depth.end,
                self.depth.is_short(block),
            );
            let a = context
                .at(self.a.item(within))
                .wrapping_offset(self.a_depth.at(block));
            let addend = if first { &self.addend } else { &self.out };
            let starts = [
                (a, &self.a),
                (out, &self.out),
                (context.at(addend.item(task.item)), addend),
            ];

            for panels in chunks(task.panels.clone(), self.block_panels) {
                let columns = panels.start * self.width..self.columns.min(panels.end * self.width);
                let (b, panel_step, to_narrow) =
                    unsafe { self.right_block(context, task, within, block, &columns) };
                for group in chunks(task.rows.clone(), self.group_blocks) {
                    let mut rows = [([null(); 3], false); MOST_GROUP_BLOCKS];
                    for (entry, row) in rows.iter_mut().zip(group.clone()) {
                        let pointers = starts.map(|(start, operand)| {
                            start.wrapping_offset(operand.blocks.at(row)).cast_const()
                        });
                        *entry = (pointers, self.rows.is_short(row));
                    }
                    for (index, column) in columns.clone().step_by(self.width).enumerate() {
                        let narrow = column + self.width > self.columns;
                        let b = b.wrapping_add(index * panel_step).wrapping_sub(if narrow {
                            to_narrow
                        } else {
                            0
                        });
                        for &([a, out, addend], short_rows) in &rows[..group.len()] {
                            let variant = Variant {
                                first,
                                last,
                                short_depth,
                                short_rows,
                                narrow,
                            };
                            let tile = &self.tiles[usize::from(self.tile_of[variant.index()])];
                            let (out, addend) =
                                (out.wrapping_add(column), addend.wrapping_add(column));
                            let operands = [a, b, out, addend, factor];
                            unsafe { tile.run(context, task.scratch, operands, [null(); REGIONS]) };
                        }
                    }
                }
            }
        }
    }

    /// Makes these columns of a block of `b` ready. Returns where their first panel is, how far
    /// apart panels are, and how much earlier than that a narrow panel starts.
    /// Safety: as for `multiply`.
    unsafe fn right_block(
        &self,
        context: &Context,
        task: &Task,
        item: usize,
        block: usize,
        columns: &Range<usize>,
    ) -> (*const f32, usize, usize) {
        let start = self.b.item(item);
        let corner =
            start.plus(self.b.blocks.at(block) + columns.start as isize * self.column_stride);
        match &self.right {
            Right::InPlace => (context.at(corner), self.width, 0),
            Right::Prepacked { narrower_by } => {
                let (depth, above) = (self.depth.total(), self.depth.first(block));
                (
                    context
                        .at(start)
                        .wrapping_add(columns.start * depth + above * self.width),
                    depth * self.width,
                    above * narrower_by,
                )
            }
            Right::Packed { offsets, .. } => {
                let (depth, out) = (
                    &offsets[..self.depth.size(self.depth.is_short(block))],
                    task.scratch.wrapping_add(self.frame_size),
                );
                let block = Block {
                    source: null(),
                    depth,
                    columns: columns.len(),
                    column_stride: self.column_stride,
                    width: self.width,
                    out,
                };
                unsafe {
                    pack(
                        context,
                        corner,
                        block,
                        out.wrapping_add(self.block_panels * self.panel_size()),
                    )
                };
                (out, depth.len() * self.width, 0)
            }
        }
    }
}

/// Packs all of a `[depth, columns]` matrix for the products that share it.
/// Safety: `context` is that of the run which this step belongs to.
pub unsafe fn prepack(context: &Context, matrix: &View, out: &View) {
    let [(depth, depth_stride), (columns, column_stride)] = [0, 1].map(|axis| matrix.axis(axis));
    let width = panel_width(columns, Processor::widest(context.isa));
    let offsets: [isize; MAX_DEPTH] = std::array::from_fn(|row| row as isize * depth_stride);
    let tasks = context.tasks_for(MOVE_COST * (depth * columns) as u64);
    context.threads.run(tasks, &|task, _| {
        for panel in chunks(share(columns, width, tasks, task), width) {
            let width = panel.len().next_multiple_of(context.isa.lanes());
            for part in chunks(0..depth, MAX_DEPTH) {
                let corner =
                    part.start as isize * depth_stride + panel.start as isize * column_stride;
                Block {
                    source: context.at(matrix).wrapping_offset(corner),
                    depth: &offsets[..part.len()],
                    columns: panel.len(),
                    column_stride,
                    width,
                    out: context
                        .at(out)
                        .wrapping_add(panel.start * depth + part.start * width),
                }
                .run_on(context.isa);
            }
        }
    });
}

impl std::fmt::Display for Product {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let [batch, rows, depth, columns] = self.sizes();
        write!(f, "{batch} of {rows}×{depth}×{columns}")
    }
}
