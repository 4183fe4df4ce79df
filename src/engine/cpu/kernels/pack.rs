//! Copies a block of a matrix into panels, `[panel][depth][width]`, which a tile reads in order.
#![allow(unsafe_code)]

use pulp::Simd;

use super::context::{Context, Place};
use super::narrow::{Narrowing, Side};
use super::offsets::chunks;
use crate::engine::cpu::dots::Dot;
use crate::engine::cpu::simd::{Vector, runs_with_simd};
use crate::engine::cpu::tuning::{LINE, MAX_SIDE, NARROWED_COLUMNS};

/// Element `[k][j]` of the block is at `depth[k] + j · column_stride`.
#[derive(Clone, Copy)]
pub struct Block<'a> {
    pub source: *const f32,
    pub depth: &'a [isize],
    pub columns: usize,
    pub column_stride: isize,
    /// A multiple of the lanes. The last panel is only as wide as it needs, filled up with zeros to a whole vector.
    pub width: usize,
    pub out: *mut f32,
}

runs_with_simd!(Block<'_>);

fn is_run(offsets: &[isize]) -> bool {
    offsets.windows(2).all(|pair| pair[1] - pair[0] == 1)
}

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
    let (columns, words) = match dot {
        Dot::Floats => (columns, 0),
        _ => (
            columns.min(narrowed_at_once(width)),
            dot.words(depth) + Side::Right.trailer(dot),
        ),
    };
    (words * columns).next_multiple_of(LINE) + if is_encoded { depth * columns } else { 0 }
}

/// Packs a block of the buffer at `place`, whatever `block.source` says, as the words that `dot` takes.
/// Safety: the block lies within the buffer at `place`, its `out` has room for its panels, and `staging` has
/// `staging_size`.
pub unsafe fn pack_as(dot: Dot, context: &Context, place: Place, block: Block, staging: *mut f32) {
    if dot == Dot::Floats {
        return unsafe { as_floats(context, place, block, staging, |it| it.run_on(context.isa)) };
    }
    let words = dot.words(block.depth.len()) + Side::Right.trailer(dot);
    for columns in chunks(0..block.columns, narrowed_at_once(block.width)) {
        let narrow = |floats: Block| {
            let is_by_line = floats.column_stride != 1;
            let [stride, word_step, column_stride] = match is_by_line {
                true => [words, 1, words],
                false => [floats.columns, floats.columns, 1],
            };
            Narrowing {
                dot,
                side: Side::Right,
                source: floats.source,
                depth: floats.depth,
                lines: &evenly(floats.column_stride)[..floats.columns],
                is_by_line,
                out: staging,
                stride,
            }
            .run_on(context.isa);
            Block {
                source: staging,
                depth: &evenly(word_step as isize)[..words],
                column_stride: column_stride as isize,
                out: block.out.wrapping_add(columns.start * words),
                ..floats
            }
            .run_on(context.isa);
        };
        let corner = place.plus(columns.start as isize * block.column_stride);
        let expanded = staging.wrapping_add((words * columns.len()).next_multiple_of(LINE));
        let part = Block {
            columns: columns.len(),
            ..block
        };
        unsafe { as_floats(context, corner, part, expanded, narrow) };
    }
}

fn evenly(stride: isize) -> [isize; MAX_SIDE] {
    std::array::from_fn(|index| index as isize * stride)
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
        !is_run(block.depth)
    };
    let columns = evenly(block.column_stride);
    let (outer, inner) = if by_rows {
        (block.depth, &columns[..block.columns])
    } else {
        (&columns[..block.columns], block.depth)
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
        depth: &evenly(depth_stride as isize)[..block.depth.len()],
        column_stride,
        ..block
    });
}

impl Block<'_> {
    /// Safety: every offset and column from `source` is readable, and `out` has room for whole panels.
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, simd: S) {
        let (lanes, whole) = (S::F32_LANES, self.columns / self.width * self.width);
        let last = Block {
            source: self
                .source
                .wrapping_offset(whole as isize * self.column_stride),
            columns: self.columns - whole,
            width: (self.columns - whole).next_multiple_of(lanes),
            out: self.out.wrapping_add(whole * self.depth.len()),
            ..*self
        };
        for block in [
            Block {
                columns: whole,
                ..*self
            },
            last,
        ]
        .iter()
        .filter(|block| block.columns > 0)
        {
            unsafe {
                // The usual widths are spelt out, so that their loops unroll.
                match block.width / lanes {
                    _ if block.column_stride != 1 => block.gather_columns(lanes),
                    2 => block.copy_rows(simd, 2),
                    3 => block.copy_rows(simd, 3),
                    4 => block.copy_rows(simd, 4),
                    vectors => block.copy_rows(simd, vectors),
                }
            }
        }
    }

    /// Row by row, so that the source is read in order.
    /// Safety: as for `run`, and the columns are neighbours.
    #[inline(always)]
    unsafe fn copy_rows<S: Simd>(self, simd: S, vectors: usize) {
        let (lanes, width) = (S::F32_LANES, vectors * S::F32_LANES);
        let rows = self.depth.iter().enumerate();
        let rows = rows.map(|(k, &offset)| {
            (
                self.source.wrapping_offset(offset),
                self.out.wrapping_add(k * width),
            )
        });
        if self.columns <= width {
            let last = self.columns - (width - lanes);
            for (row, out) in rows {
                for v in 0..vectors {
                    let count = if v + 1 == vectors { last } else { lanes };
                    unsafe {
                        Vector::load_some(simd, row.add(v * lanes), count).store(out.add(v * lanes))
                    };
                }
            }
            return;
        }
        for (row, out) in rows {
            for panel in 0..self.columns / width {
                for v in 0..vectors {
                    let (from, to) = (
                        panel * width + v * lanes,
                        panel * width * self.depth.len() + v * lanes,
                    );
                    unsafe { Vector::load(simd, row.add(from)).store(out.add(to)) };
                }
            }
        }
    }

    /// In squares, with zeros where the columns end.
    /// Safety: as for `run`.
    #[inline(always)]
    unsafe fn gather_columns(self, lanes: usize) {
        let (side, width, stride) = (lanes.min(8), self.width, self.column_stride);
        let mut lies_along_depth = [false; MAX_SIDE / 4];
        for (flag, depth) in lies_along_depth
            .iter_mut()
            .zip(self.depth.chunks_exact(side))
        {
            *flag = is_run(depth);
        }
        for first in (0..self.columns.next_multiple_of(lanes)).step_by(side) {
            let (source, count) = (
                self.source.wrapping_offset(first as isize * stride),
                self.columns.saturating_sub(first).min(side),
            );
            let mut out = self
                .out
                .wrapping_add(first / width * self.depth.len() * width + first % width);
            for (depth, &is_square) in self.depth.chunks(side).zip(&lies_along_depth) {
                if is_square && count == side {
                    unsafe {
                        transpose_square(source.wrapping_offset(depth[0]), stride, side, out, width)
                    };
                } else {
                    for (k, &offset) in depth.iter().enumerate() {
                        unsafe { out.add(k * width).write_bytes(0, side) };
                        for j in 0..count {
                            unsafe {
                                *out.add(k * width + j) =
                                    *source.offset(offset + j as isize * stride)
                            };
                        }
                    }
                }
                out = out.wrapping_add(side * width);
            }
        }
    }
}

/// `out[k · stride + j] = source[j · source_stride + k]` for a square whose side is 8 or 4.
/// Safety: each of the runs is readable from the source, and each row of the square is writable.
#[inline(always)]
unsafe fn transpose_square(
    source: *const f32,
    source_stride: isize,
    side: usize,
    out: *mut f32,
    stride: usize,
) {
    let row = |j: usize| source.wrapping_offset(j as isize * source_stride);
    #[cfg(target_arch = "x86_64")]
    if side == 8 && is_x86_feature_detected!("avx") {
        use std::arch::x86_64::*;
        for half in [0, 4] {
            unsafe {
                // Vector j has four values of row j, then four of row j + 4; each half transposes on its own.
                let mut pairs = [_mm256_setzero_ps(); 4];
                for (j, pair) in pairs.iter_mut().enumerate() {
                    *pair = _mm256_loadu2_m128(row(j + 4).add(half), row(j).add(half));
                }
                let (low, high) = (
                    _mm256_unpacklo_ps(pairs[0], pairs[1]),
                    _mm256_unpackhi_ps(pairs[0], pairs[1]),
                );
                let (other_low, other_high) = (
                    _mm256_unpacklo_ps(pairs[2], pairs[3]),
                    _mm256_unpackhi_ps(pairs[2], pairs[3]),
                );
                let out = out.add(half * stride);
                _mm256_storeu_ps(out, _mm256_shuffle_ps::<0x44>(low, other_low));
                _mm256_storeu_ps(out.add(stride), _mm256_shuffle_ps::<0xee>(low, other_low));
                _mm256_storeu_ps(
                    out.add(2 * stride),
                    _mm256_shuffle_ps::<0x44>(high, other_high),
                );
                _mm256_storeu_ps(
                    out.add(3 * stride),
                    _mm256_shuffle_ps::<0xee>(high, other_high),
                );
            }
        }
        return;
    }
    for k in 0..side {
        for j in 0..side {
            unsafe { *out.add(k * stride + j) = *row(j).add(k) };
        }
    }
}
