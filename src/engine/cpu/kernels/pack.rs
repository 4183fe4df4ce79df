//! Packs a block of any matrix as the words that a tile multiplies, through a staged copy where that is needed.
#![allow(unsafe_code)]

use super::bytes::InBytes;
use super::context::{Context, Place};
use super::offsets::chunks;
use super::panels::{Block, InPairs, first_run};
use crate::engine::cpu::dots::Dot;
use crate::engine::cpu::simd::Isa;
use crate::engine::cpu::tuning::{LINE, MAX_SIDE, NARROWED_COLUMNS};

fn narrowed_at_once(width: usize) -> usize {
    (NARROWED_COLUMNS / width).max(1) * width
}

/// What `pack_as` needs for a block of this depth and these columns.
pub fn staging_size(
    dot: Dot,
    [depth, columns]: [usize; 2],
    width: usize,
    is_encoded: bool,
) -> usize {
    let (copies, columns) = match dot {
        Dot::Floats => (0, columns),
        _ => (
            1,
            columns.min(narrowed_at_once(width)).next_multiple_of(LINE),
        ),
    };
    (copies + usize::from(is_encoded)) * depth * columns
}

/// Packs a block of the buffer at `place`, whatever `block.source` says, as the words that `dot` takes.
/// Safety: the block lies within the buffer at `place`, its `out` has room for its panels, and `staging` has
/// `staging_size`.
pub unsafe fn pack_as(dot: Dot, context: &Context, place: Place, block: Block, staging: *mut f32) {
    let is_direct = context.encoded(place.buffer).is_none() && lies_for(dot, &block);
    let at_once = match dot == Dot::Floats || is_direct {
        true => block.columns,
        false => narrowed_at_once(block.width),
    };
    for columns in chunks(0..block.columns, at_once) {
        let corner = place.plus(columns.start as isize * block.column_stride);
        let turned = staging_size(dot, [block.depth.len(), columns.len()], block.width, false);
        let part = Block {
            columns: columns.len(),
            out: block
                .out
                .wrapping_add(columns.start * dot.panel_rows(block.depth.len())),
            ..block
        };
        let copy = |floats: Block| as_words(context.isa, dot, floats, staging);
        unsafe { as_floats(context, corner, part, staging.wrapping_add(turned), copy) };
    }
}

/// Whether it can be copied as it lies. Else it is first transposed.
fn lies_for(dot: Dot, block: &Block) -> bool {
    match dot {
        _ if block.column_stride == 1 => true,
        Dot::Floats => true,
        Dot::Pairs => {
            let run = first_run(block.depth);
            run.is_multiple_of(2) || run == block.depth.len()
        }
        Dot::Bytes | Dot::SevenBits => false,
    }
}

fn as_words(isa: Isa, dot: Dot, block: Block, staging: *mut f32) {
    let copy = |block: Block| match dot {
        Dot::Floats => block.run_on(isa),
        Dot::Pairs => InPairs(block).run_on(isa),
        Dot::Bytes | Dot::SevenBits => InBytes(block, dot).run_on(isa),
    };
    if lies_for(dot, &block) {
        return copy(block);
    }
    let width = block.columns.next_multiple_of(isa.lanes());
    Block {
        width,
        out: staging,
        ..block
    }
    .run_on(isa);
    copy(Block {
        source: staging,
        depth: evenly(&mut [0; MAX_SIDE], width as isize, block.depth.len()),
        column_stride: 1,
        ..block
    });
}

pub fn evenly(room: &mut [isize; MAX_SIDE], stride: isize, count: usize) -> &[isize] {
    for (index, offset) in room[..count].iter_mut().enumerate() {
        *offset = index as isize * stride;
    }
    &room[..count]
}

/// Shows the block at `place`. An encoded weight is first expanded into `staging`.
/// Safety: as for `pack_as`.
unsafe fn as_floats(
    context: &Context,
    place: Place,
    block: Block,
    staging: *mut f32,
    show: impl FnOnce(Block),
) {
    let Some((matrix, width)) = context.encoded(place.buffer) else {
        return show(Block {
            source: context.at(place),
            ..block
        });
    };
    // Whichever side of the block runs along the weight's rows does so in the staged copy too.
    let by_rows = if block.columns > 1 {
        block.column_stride == 1
    } else {
        first_run(block.depth) < block.depth.len()
    };
    let mut room = [0; MAX_SIDE];
    let columns = evenly(&mut room, block.column_stride, block.columns);
    let (outer, inner) = if by_rows {
        (block.depth, columns)
    } else {
        (columns, block.depth)
    };
    let staged = unsafe { std::slice::from_raw_parts_mut(staging, outer.len() * inner.len()) };
    let mut row = 0;
    for rows in outer.chunk_by(|a, b| b - a == width as isize) {
        let mut column = 0;
        while column < inner.len() {
            let start = place.offset.wrapping_add_signed(rows[0] + inner[column]);
            let (first_row, first_column) = (start / width, start % width);
            let run = inner[column..]
                .chunk_by(|a, b| b - a == 1)
                .next()
                .map_or(1, <[_]>::len)
                .min(width - first_column);
            let out = &mut staged[row * inner.len() + column..];
            matrix.expand(
                first_row..first_row + rows.len(),
                first_column..first_column + run,
                out,
                inner.len(),
            );
            column += run;
        }
        row += rows.len();
    }
    let (depth_stride, column_stride) = if by_rows {
        (inner.len(), 1)
    } else {
        (1, inner.len() as isize)
    };
    show(Block {
        source: staging,
        depth: evenly(&mut room, depth_stride as isize, block.depth.len()),
        column_stride,
        ..block
    });
}
