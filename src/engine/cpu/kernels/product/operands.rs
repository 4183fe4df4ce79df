//! How a tile gets at each operand: in place, or through a copy in its task's scratch memory.

use std::ops::Range;
use std::ptr::null;

use super::{Product, Task};
use crate::engine::cpu::dots::Dot;
use crate::engine::cpu::kernels::context::Context;
use crate::engine::cpu::kernels::narrow::Narrowing;
use crate::engine::cpu::kernels::pack::pack_as;
use crate::engine::cpu::kernels::panels::{Block, first_run};
use crate::engine::cpu::tuning::{LEFT_COPY, LINE};

/// A copy of `a`, in blocks of rows and depth.
pub struct Left {
    /// The offsets within a whole block.
    pub rows: Box<[isize]>,
    pub depth: Box<[isize]>,
    /// As in `Narrowing`.
    pub is_by_row: bool,
    pub stride: usize,
    pub block_size: usize,
    /// So many blocks of rows have room at once.
    pub blocks: usize,
    /// Whether those are a slab, with all of its depth, in the scratch memory that tasks share.
    pub is_shared: bool,
}

pub enum Right {
    InPlace,
    /// With the columns that its last panel lacks.
    Prepacked {
        narrower_by: usize,
    },
    /// With the offsets of a block's rows, and the floats that packing needs on the way.
    Packed {
        offsets: Box<[isize]>,
        staging: usize,
    },
}

/// Where the first panel of some columns is, how far apart panels are, and how much earlier than that a
/// narrow one starts.
pub struct Panels {
    pub first: *const f32,
    pub step: usize,
    pub to_narrow: usize,
}

impl Product {
    /// In a thread's scratch memory, after the frame: the copy of `a`, that of `b`, the staging, and the end.
    pub(super) fn layout(&self) -> [usize; 4] {
        let left = self.left.as_ref().filter(|left| !left.is_shared);
        let right = self.frame_size + left.map_or(0, |it| it.block_size * it.blocks);
        let (panels, staging) = match self.right {
            Right::Packed { staging, .. } => (self.block_panels, staging),
            _ => (0, 0),
        };
        let staged = right + panels * self.dot.panel_rows(self.depth.size(false)) * self.width;
        [self.frame_size, right, staged, staged + staging]
    }

    /// Safety: as for `multiply`; `source` is a block of `a` and `out` has room for one.
    pub(super) unsafe fn copy_left(
        &self,
        context: &Context,
        left: &Left,
        [row, block]: [usize; 2],
        source: *const f32,
        out: *mut f32,
    ) {
        Narrowing {
            dot: self.dot,
            source,
            depth: &left.depth[..self.depth.size(self.depth.is_short(block))],
            rows: &left.rows[..self.rows.size(self.rows.is_short(row))],
            is_by_row: left.is_by_row,
            out,
            stride: left.stride,
        }
        .run_on(context.isa)
    }

    /// Makes these columns of a block of `b` ready.
    /// Safety: as for `multiply`.
    pub(super) unsafe fn right_block(
        &self,
        context: &Context,
        task: &Task,
        item: usize,
        block: usize,
        columns: &Range<usize>,
    ) -> Panels {
        let start = self.b.item(item);
        let corner =
            start.plus(self.b.blocks.at(block) + columns.start as isize * self.column_stride);
        let (first, step, to_narrow) = match &self.right {
            Right::InPlace => (context.at(corner), self.width, 0),
            Right::Prepacked { narrower_by } => {
                let [depth, above] =
                    [self.depth.total(), self.depth.first(block)].map(|it| self.dot.words(it));
                let first = context
                    .at(start)
                    .wrapping_add(columns.start * depth + above * self.width);
                (first, depth * self.width, above * narrower_by)
            }
            Right::Packed { offsets, .. } => {
                let [_, out, staging, _] = self.layout().map(|at| task.scratch.wrapping_add(at));
                let block = Block {
                    source: null(),
                    depth: &offsets[..self.depth.size(self.depth.is_short(block))],
                    columns: columns.len(),
                    column_stride: self.column_stride,
                    width: self.width,
                    out,
                };
                unsafe { pack_as(self.dot, context, corner, block, staging) };
                (out, self.dot.panel_rows(block.depth.len()) * self.width, 0)
            }
        };
        Panels {
            first,
            step,
            to_narrow,
        }
    }
}

impl Left {
    /// Along its rows, and along its depth.
    pub fn strides(&self) -> [usize; 2] {
        match self.is_by_row {
            true => [self.stride, 1],
            false => [1, self.stride],
        }
    }

    pub fn new(dot: Dot, [rows, depth]: [Box<[isize]>; 2]) -> Self {
        let words = dot.words(depth.len()) + 2 * usize::from(dot.is_integer());
        let is_by_row =
            dot.is_integer() || dot == Dot::Pairs && first_run(&depth) >= first_run(&rows);
        let [inner, outer] = if is_by_row {
            [words, rows.len()]
        } else {
            [rows.len(), words]
        };
        let stride = inner.next_multiple_of(LINE / 2);
        // The last vector that is stored may reach past the block.
        let block_size = (stride * outer + LINE).next_multiple_of(LINE);
        Self {
            rows,
            depth,
            is_by_row,
            stride,
            block_size,
            blocks: (LEFT_COPY / block_size).max(1),
            is_shared: false,
        }
    }
}
