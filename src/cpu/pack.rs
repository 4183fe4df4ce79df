//! Copies a block of a matrix into panels, `[panel][depth][width]`, which a tile reads in order.
#![allow(unsafe_code)]

use pulp::Simd;

use super::context::{Context, Place};
use super::offsets::pieces;
use super::simd::{Vector, runs_with_simd};

/// The most rows or columns in a block.
pub const MAX_SIDE: usize = 640;

/// Element `[k][j]` of the block is at `depth[k] + columns[j]`.
#[derive(Clone, Copy)]
pub struct Block<'a> {
    pub source: *const f32,
    pub depth: &'a [isize],
    pub columns: &'a [isize],
    /// A multiple of the lanes. The last panel is filled up with zeros to a whole vector.
    pub width: usize,
    pub out: *mut f32,
}

runs_with_simd!(Block<'_>);

fn is_run(offsets: &[isize], stride: isize) -> bool {
    offsets.windows(2).all(|pair| pair[1] - pair[0] == stride)
}

/// Packs a block of the buffer at `place`, whatever `block.source` says. A packed weight is first
/// expanded into `staging`, which must then have room for the block.
pub unsafe fn pack(context: &Context, place: Place, block: Block, staging: *mut f32) {
    let Some((matrix, width)) = context.packed(place.buffer) else {
        return Block {
            source: context.at(place),
            ..block
        }
        .run_on(context.isa);
    };
    // Whichever side of the block runs along the weight's rows does so in the staged copy too.
    let by_rows = is_run(block.columns, 1) && (block.columns.len() > 1 || !is_run(block.depth, 1));
    let (outer, inner) = if by_rows {
        (block.depth, block.columns)
    } else {
        (block.columns, block.depth)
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
    let [across, along] = [inner.len(), 1].map(super::offsets::evenly::<MAX_SIDE>);
    let (depth, columns) = if by_rows {
        (&across, &along)
    } else {
        (&along, &across)
    };
    Block {
        source: staging,
        depth: &depth[..block.depth.len()],
        columns: &columns[..block.columns.len()],
        ..block
    }
    .run_on(context.isa);
}

impl Block<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, simd: S) {
        let (lanes, count) = (S::F32_LANES, self.columns.len());
        let panel_size = self.depth.len() * self.width;
        unsafe {
            if is_run(self.columns, 1) {
                // Row by row, so that the source is read in order.
                for (k, &offset) in self.depth.iter().enumerate() {
                    let row = self.source.offset(offset + self.columns[0]);
                    let (mut column, mut out, mut room) =
                        (0, self.out.add(k * self.width), self.width);
                    while column < count {
                        Vector::load_some(simd, row.add(column), count - column).store(out);
                        (column, out, room) = (column + lanes, out.add(lanes), room - lanes);
                        if room == 0 {
                            (out, room) = (out.add(panel_size - self.width), self.width);
                        }
                    }
                }
                return;
            }
            let side = lanes.min(8);
            for group in pieces(0..count.next_multiple_of(lanes), side) {
                let out = self
                    .out
                    .add(group.start / self.width * panel_size + group.start % self.width);
                self.copy_columns(
                    &self.columns[group.start.min(count)..group.end.min(count)],
                    side,
                    out,
                );
            }
        }
    }

    /// Fills `side` columns of a panel, with zeros where `columns` ends.
    #[inline(always)]
    unsafe fn copy_columns(&self, columns: &[isize], side: usize, out: *mut f32) {
        let (whole, mut k) = (columns.len() == side, 0);
        let dense = whole && is_run(columns, 1);
        while k < self.depth.len() {
            unsafe {
                let (source, out) = (
                    self.source.wrapping_offset(self.depth[k]),
                    out.add(k * self.width),
                );
                if dense {
                    out.copy_from_nonoverlapping(source.wrapping_offset(columns[0]), side);
                } else if whole
                    && self
                        .depth
                        .get(k..k + side)
                        .is_some_and(|depth| is_run(depth, 1))
                {
                    transpose_square(source, columns, out, self.width);
                    k += side - 1;
                } else {
                    for j in 0..side {
                        *out.add(j) = columns
                            .get(j)
                            .map_or(0.0, |&column| *source.wrapping_offset(column));
                    }
                }
            }
            k += 1;
        }
    }
}

/// `out[k · stride + j] = source[rows[j] + k]` for a square of `rows.len()`, which is 8 or 4.
#[inline(always)]
unsafe fn transpose_square(source: *const f32, rows: &[isize], out: *mut f32, stride: usize) {
    #[cfg(target_arch = "x86_64")]
    if rows.len() == 8 && is_x86_feature_detected!("avx") {
        use std::arch::x86_64::*;
        for half in [0, 4] {
            unsafe {
                // Vector j has four values of row j, then four of row j + 4; each half transposes on its own.
                let mut pairs = [_mm256_setzero_ps(); 4];
                for (j, pair) in pairs.iter_mut().enumerate() {
                    *pair = _mm256_loadu2_m128(
                        source.wrapping_offset(rows[j + 4]).add(half),
                        source.wrapping_offset(rows[j]).add(half),
                    );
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
    for k in 0..rows.len() {
        for (j, &row) in rows.iter().enumerate() {
            unsafe { *out.add(k * stride + j) = *source.wrapping_offset(row).add(k) };
        }
    }
}
