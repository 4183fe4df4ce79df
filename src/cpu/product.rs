//! Cuts a product into tasks, and a task into blocks that fit the caches.
#![allow(unsafe_code)]

use std::ops::Range;

use super::context::{Context, Place, Scratch};
use super::offsets::{Offsets, evenly, pieces, share};
use super::pack::{Block, MAX_SIDE, pack};
use super::prefetch::{LINE, Lookahead, Region, Side};
use super::tile::{Finish, Strip, panel_width, tiles_in};
use crate::compile::{self, Epilogue, Storage, View};

/// A panel of this depth stays in the L1 cache.
const MAX_DEPTH: usize = 288;
/// Rows that go by one panel before the next.
const ROW_BLOCK: usize = 48;
/// Floats of `b` that are packed at a time; they stay in the L2 cache.
const PACKED_BLOCK: usize = 36 * 1024;

/// The offsets of one operand's batch axes, and of its rows.
struct Matrix {
    place: Place,
    batch: Offsets,
    rows: Offsets,
}

impl Matrix {
    fn new(view: &View, batch_axes: usize, row_axes: usize) -> Self {
        let (batch, rows) = (
            Offsets::new(view.axes().take(batch_axes)),
            Offsets::new(view.axes().skip(batch_axes).take(row_axes)),
        );
        Self {
            place: view.into(),
            batch,
            rows,
        }
    }

    fn place(&self, item: usize) -> Place {
        Place {
            offset: self
                .place
                .offset
                .wrapping_add_signed(self.batch.at(item % self.batch.count())),
            ..self.place
        }
    }
}

pub struct Product {
    a: Matrix,
    a_depth: Offsets,
    b: Matrix,
    b_columns: Offsets,
    /// Its batch starts with the parts of the depth.
    out: Matrix,
    addend: Option<Matrix>,
    epilogue: Epilogue,
    prepacked: bool,
    quantized: bool,
}

/// The epilogue with its operands looked up.
pub unsafe fn finish(context: &Context, epilogue: &Epilogue) -> Finish {
    let factor = epilogue
        .factor
        .as_ref()
        .map_or(1.0, |factor| unsafe { *context.at(factor) });
    Finish {
        factor: if epilogue.negate { -factor } else { factor },
        addend: epilogue
            .addend
            .as_ref()
            .map_or(std::ptr::null(), |addend| context.at(addend)),
        relu: epilogue.relu,
    }
}

impl Product {
    pub fn new(step: compile::Product, quantized: bool) -> Self {
        let compile::Product {
            a,
            b,
            out,
            batch_axes,
            row_axes,
            prepacked,
            epilogue,
        } = step;
        let depth_axes = b.shape.len() - batch_axes - 1;
        Self {
            a_depth: Offsets::new(a.axes().skip(batch_axes + row_axes)),
            a: Matrix::new(&a, batch_axes, row_axes),
            b_columns: Offsets::new(b.axes().next_back()),
            b: Matrix::new(&b, batch_axes, depth_axes),
            out: Matrix::new(&out, batch_axes + 1, row_axes),
            addend: epilogue
                .addend
                .as_ref()
                .map(|addend| Matrix::new(addend, batch_axes + 1, row_axes)),
            epilogue,
            prepacked,
            quantized,
        }
    }

    pub fn flops(&self) -> usize {
        2 * self.a.batch.count()
            * self.a.rows.count()
            * self.a_depth.count()
            * self.b_columns.count()
    }

    /// Whether its operands are likely to be outside the L2 cache.
    fn is_large(&self) -> bool {
        let [batch, rows, depth, columns] =
            [&self.a.batch, &self.a.rows, &self.a_depth, &self.b_columns].map(Offsets::count);
        batch * (rows * columns + rows * depth + depth * columns) > 2 * PACKED_BLOCK
    }

    pub fn scratch(&self) -> Scratch {
        Scratch {
            per_thread: TABLE_FLOATS
                + ROW_BLOCK * MAX_DEPTH
                + PACKED_BLOCK * if self.quantized { 2 } else { 1 },
            shared: 0,
        }
    }

    pub unsafe fn run(&self, context: &Context) {
        let (rows, columns, items) = (
            self.a.rows.count(),
            self.b_columns.count(),
            self.out.batch.count(),
        );
        let width = panel_width(context.isa);
        let tasks = context.tasks_for(self.flops() + 16 * items * rows * columns);
        // Tasks that share columns each pack them, which only many rows repay.
        let wanted = tasks.div_ceil(items);
        let fewest_rows = if self.prepacked { 8 } else { 192 };
        let row_parts = wanted.min(1 << (rows / fewest_rows).max(1).ilog2());
        let column_parts = wanted
            .min(context.threads.count())
            .div_ceil(row_parts)
            .min(columns.div_ceil(width));
        let row_parts = row_parts.max(
            wanted
                .min(context.threads.count())
                .div_ceil(column_parts)
                .min(rows.div_ceil(4)),
        );
        let each = row_parts * column_parts;
        let task = |task: usize, thread: usize| {
            let rows = share(rows, 4, row_parts, task % each / column_parts);
            let columns = share(columns, width, column_parts, task % column_parts);
            unsafe {
                self.multiply(
                    context,
                    task / each,
                    rows,
                    columns,
                    context.thread_scratch(thread),
                )
            }
        };
        if tasks == 1 {
            (0..items).for_each(|item| task(item, 0));
        } else {
            context.threads.run(items * each, &task);
        }
    }

    /// The blocks of one item's columns, in the order in which they are multiplied.
    fn blocks(
        &self,
        item: usize,
        columns: Range<usize>,
        width: usize,
    ) -> impl Iterator<Item = Stage> {
        let batch = self.a.batch.count();
        let whole = share(
            self.a_depth.count(),
            1,
            self.out.batch.count() / batch,
            item / batch,
        );
        let count = whole.len().div_ceil(MAX_DEPTH).max(1);
        (0..count).flat_map(move |index| {
            let part = share(whole.len(), 8, count, index);
            let depth = whole.start + part.start..whole.start + part.end;
            let most = (PACKED_BLOCK / depth.len().max(1)).min(MAX_SIDE) / width * width;
            pieces(columns.clone(), most).map(move |columns| Stage {
                item,
                depth: depth.clone(),
                columns,
                first: index == 0,
                last: index + 1 == count,
            })
        })
    }

    unsafe fn multiply(
        &self,
        context: &Context,
        item: usize,
        rows: Range<usize>,
        columns: Range<usize>,
        scratch: *mut f32,
    ) {
        let width = panel_width(context.isa);
        // The same thread most likely takes the next item too.
        let following = (item + 1..self.out.batch.count())
            .take(1)
            .flat_map(|item| self.blocks(item, columns.clone(), width).take(1));
        let mut stages = self
            .blocks(item, columns.clone(), width)
            .chain(following)
            .peekable();
        while let Some(stage) = stages.next_if(|stage| stage.item == item) {
            unsafe { self.multiply_block(context, &stage, stages.peek(), rows.clone(), scratch) };
        }
    }

    unsafe fn multiply_block(
        &self,
        context: &Context,
        stage: &Stage,
        next: Option<&Stage>,
        rows: Range<usize>,
        scratch: *mut f32,
    ) {
        let Stage {
            item,
            depth,
            columns,
            ..
        } = stage;
        let width = panel_width(context.isa);
        let (a, out) = (
            context.at(self.a.place(*item)),
            context.at(self.out.place(*item)),
        );
        let epilogue = unsafe { finish(context, &self.epilogue) }.advanced(
            self.addend
                .as_ref()
                .map_or(0, |addend| addend.batch.at(*item)),
        );
        let finish = Finish {
            addend: if stage.first { epilogue.addend } else { out },
            relu: epilogue.relu && stage.last,
            ..epilogue
        };
        let Tables {
            a_depth,
            b_depth,
            b_columns,
            a_rows,
            out_rows,
            addend_rows,
        } = unsafe { &mut *scratch.cast::<Tables>() };
        let packed_a = scratch.wrapping_add(TABLE_FLOATS);
        let packed_b = packed_a.wrapping_add(ROW_BLOCK * MAX_DEPTH);
        let a_depth = &*self.a_depth.list(depth.clone(), a_depth);
        let b_depth = &*self.b.rows.list(depth.clone(), b_depth);

        // Where the first panel starts, and the strides of columns and rows.
        let b_place = self.b.place(*item);
        let from = |offset: isize| context.at(b_place).wrapping_offset(offset);
        let (b, column_stride, b_stride) = if self.prepacked {
            (
                from((columns.start * self.a_depth.count() + depth.start * width) as isize),
                self.a_depth.count(),
                width as isize,
            )
        } else if let Some(stride) = self.stride_in_place(context, rows.len(), columns.len()) {
            (
                from(depth.start as isize * stride + columns.start as isize),
                1,
                stride,
            )
        } else {
            let columns = self.b_columns.list(columns.clone(), b_columns);
            let block = Block {
                source: std::ptr::null(),
                depth: b_depth,
                columns,
                width,
                out: packed_b,
            };
            unsafe { pack(context, b_place, block, packed_b.wrapping_add(PACKED_BLOCK)) };
            (packed_b, depth.len(), width as isize)
        };

        let is_large = self.is_large();
        let (lookahead, panels) = (Lookahead::default(), columns.len().div_ceil(width));
        if let Some(next) = next.filter(|_| is_large && !self.prepacked && !self.quantized) {
            let sides = [
                self.b.rows.side(&next.depth),
                self.b_columns.side(&next.columns),
            ];
            lookahead.set(
                0,
                Region::new(
                    context.at(self.b.place(next.item)),
                    sides,
                    panels * tiles_in(rows.len()),
                ),
            );
        }
        // Far-apart steps in depth compete for a few cache sets.
        let packs_a = self.a_depth.run().1.abs() >= 128 && panels >= 4;
        for block in pieces(rows.clone(), ROW_BLOCK) {
            let coming = if block.end < rows.end {
                Some((stage, block.end))
            } else {
                next.map(|next| (next, rows.start))
            };
            if let Some((stage, start)) = coming.filter(|_| is_large) {
                self.look_ahead(
                    context,
                    stage,
                    start..rows.end.min(start + ROW_BLOCK),
                    &lookahead,
                    panels * tiles_in(block.len()),
                );
            }
            let out_rows = &*self.out.rows.list(block.clone(), out_rows);
            let addend_rows = match &self.addend {
                Some(addend) if stage.first => addend.rows.list(block.clone(), addend_rows),
                _ => out_rows,
            };
            let a_rows = self.a.rows.list(block, a_rows);
            if packs_a {
                Block {
                    source: a,
                    depth: a_depth,
                    columns: a_rows,
                    width: LINE,
                    out: packed_a,
                }
                .run_on(context.isa);
                for (row, offset) in a_rows.iter_mut().enumerate() {
                    *offset = (row / LINE * LINE * depth.len() + row % LINE) as isize;
                }
            }
            let (a, a_depth) = if packs_a {
                (packed_a, &PACKED_DEPTH[..depth.len()])
            } else {
                (a, a_depth)
            };
            for panel in pieces(columns.clone(), width) {
                Strip {
                    a,
                    a_rows,
                    a_depth,
                    b: b.wrapping_add((panel.start - columns.start) * column_stride),
                    b_stride,

                    columns: panel.len(),
                    out: out.wrapping_add(panel.start),
                    out_rows,
                    addend_rows,
                    finish: finish.advanced(panel.start as isize),
                    lookahead: &lookahead,
                }
                .run_on(context.isa);
            }
        }
    }

    /// The stride of the rows of `b`, if reading it in place is as good as a panel or happens only once.
    fn stride_in_place(&self, context: &Context, rows: usize, columns: usize) -> Option<isize> {
        // Reading a whole vector past the last column is safe in the arena, which scratch memory follows.
        let readable = columns.is_multiple_of(context.isa.lanes())
            || matches!(context.storages[self.b.place.buffer], Storage::Arena { .. });
        let dense = self.b_columns.run().1 == 1 && readable && !self.quantized;
        self.b.rows.even_stride().filter(|stride| {
            dense && (stride.unsigned_abs() <= 2 * panel_width(context.isa) || rows <= 12)
        })
    }

    /// Has the coming rows of `a`, of the result and of the addend fetched.
    fn look_ahead(
        &self,
        context: &Context,
        stage: &Stage,
        rows: Range<usize>,
        lookahead: &Lookahead,
        turns: usize,
    ) {
        let (depth, columns) = (
            self.a_depth.side(&stage.depth),
            Side::even(stage.columns.start as isize, 1, stage.columns.len()),
        );
        let addend = self
            .addend
            .as_ref()
            .filter(|_| stage.first)
            .map(|addend| (addend, columns));
        for (index, (matrix, side)) in (1..).zip(
            [(&self.a, depth), (&self.out, columns)]
                .into_iter()
                .chain(addend),
        ) {
            lookahead.set(
                index,
                Region::new(
                    context.at(matrix.place(stage.item)),
                    [matrix.rows.side(&rows), side],
                    turns,
                ),
            );
        }
    }
}

/// One block of `b`, and whether it is the first and the last to add to its columns of the result.
struct Stage {
    item: usize,
    depth: Range<usize>,
    columns: Range<usize>,
    first: bool,
    last: bool,
}

/// Rows of `a` are packed in groups of a cache line.
static PACKED_DEPTH: [isize; MAX_DEPTH] = evenly(LINE);

const TABLE_FLOATS: usize = size_of::<Tables>().div_ceil(4 * LINE) * LINE;

/// The offsets of one block. They lie at the front of a thread's scratch memory.
struct Tables {
    a_depth: [isize; MAX_DEPTH],
    b_depth: [isize; MAX_DEPTH],
    b_columns: [isize; MAX_SIDE],
    a_rows: [isize; ROW_BLOCK],
    out_rows: [isize; ROW_BLOCK],
    addend_rows: [isize; ROW_BLOCK],
}

/// Packs all of a `[depth, columns]` matrix for the products that share it.
pub unsafe fn prepack(context: &Context, matrix: &View, out: &View) {
    let [(depth, depth_stride), (columns, column_stride)] = [0, 1].map(|axis| matrix.axis(axis));
    let width = panel_width(context.isa);
    let tasks = context.tasks_for(16 * depth * columns);
    context.threads.run(tasks, &|task, _| {
        for panel in pieces(share(columns, width, tasks, task), width) {
            let columns: [isize; 64] =
                std::array::from_fn(|column| (panel.start + column) as isize * column_stride);
            for part in pieces(0..depth, MAX_DEPTH) {
                let rows: [isize; MAX_DEPTH] =
                    std::array::from_fn(|row| (part.start + row) as isize * depth_stride);
                let out = context
                    .at(out)
                    .wrapping_add(panel.start * depth + part.start * width);
                Block {
                    source: context.at(matrix),
                    depth: &rows[..part.len()],
                    columns: &columns[..panel.len()],
                    width,
                    out,
                }
                .run_on(context.isa);
            }
        }
    });
}

impl std::fmt::Display for Product {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let [batch, rows, depth, columns] =
            [&self.a.batch, &self.a.rows, &self.a_depth, &self.b_columns].map(Offsets::count);
        write!(f, "{batch} of {rows}×{depth}×{columns}")
    }
}
