//! Rounds a block of each operand to bytes. Each row of `a` and each column of `b` has a scale of its own, which
//! follows its words. After a row's comes what the offset of `b` adds to its sums.
#![allow(unsafe_code)]

use pulp::Simd;

use super::offsets::chunks;
use super::panels::Block;
use crate::engine::cpu::dots::Dot;
use crate::engine::cpu::simd::{Vector, runs_with_simd};

/// Adding this to a float leaves its rounded value in the low bits.
const ROUNDER: f32 = (3 << 22) as f32;
/// It stands in for the largest value of a line of zeros.
const TINY: f32 = 1e-30;
const LEVEL_OF_ROWS: f32 = 127.0;

/// `depth` is in runs of that length.
/// Safety: each element is readable.
#[inline(always)]
pub unsafe fn largest_in_row<S: Simd>(
    simd: S,
    row: *const f32,
    (depth, run): (&[isize], usize),
) -> f32 {
    let mut largest = Vector::splat(simd, TINY);
    for run in depth.chunks(run) {
        let (mut from, mut rest) = (row.wrapping_offset(run[0]), run.len());
        while rest > 0 {
            largest = unsafe { Vector::load_some(simd, from, rest) }
                .magnitude()
                .at_least(largest);
            (from, rest) = (
                from.wrapping_add(S::F32_LANES),
                rest.saturating_sub(S::F32_LANES),
            );
        }
    }
    simd.reduce_max_f32s(largest.1)
}

/// Safety: the same, and `out` has room for the words, the trailer and one more vector.
#[inline(always)]
pub unsafe fn row_of_bytes<S: Simd>(
    simd: S,
    dot: Dot,
    (row, largest): (*const f32, f32),
    (depth, run): (&[isize], usize),
    out: *mut f32,
) {
    let (lanes, words, mut sum) = (
        S::F32_LANES,
        depth.len().div_ceil(4),
        Vector::splat(simd, 0.0),
    );
    let (factor, mut bytes) = (sum.of(LEVEL_OF_ROWS / largest), out.cast::<u8>());
    // The depth may end within the last word.
    unsafe { *out.add(words - 1) = 0.0 };
    for run in depth.chunks(run) {
        let (mut from, mut rest) = (row.wrapping_offset(run[0]), run.len());
        while rest > 0 {
            let codes =
                unsafe { Vector::load_some(simd, from, rest) }.mul_add(factor, sum.of(ROUNDER));
            unsafe { codes.store_low_bytes(bytes) };
            // A value that is not finite shows in this sum, and so in the result.
            sum = sum + (codes + sum.of(-ROUNDER));
            (from, bytes, rest) = (
                from.wrapping_add(lanes),
                bytes.wrapping_add(rest.min(lanes)),
                rest.saturating_sub(lanes),
            );
        }
    }
    unsafe {
        *out.add(words) = largest * LEVEL_OF_ROWS.recip();
        *out.add(words + 1) = sum.total() * dot.level_and_offset()[1];
    }
}

/// A block whose columns are neighbours, as panels of bytes.
pub struct InBytes<'a>(pub Block<'a>, pub Dot);

runs_with_simd!(InBytes<'_>);

impl InBytes<'_> {
    /// Safety: as for a `Block`, with a row of scales after each panel's words.
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, simd: S) {
        let (Self(block, dot), lanes) = (self, S::F32_LANES);
        for panel in chunks(0..block.columns, block.width) {
            let out = block
                .out
                .wrapping_add(panel.start * dot.panel_rows(block.depth.len()));
            let width = panel.len().next_multiple_of(lanes);
            for columns in chunks(panel.clone(), lanes) {
                let (from, out) = (
                    block.source.wrapping_add(columns.start),
                    out.wrapping_add(columns.start - panel.start),
                );
                // A constant count spares the usual case its masks.
                match columns.len() == lanes {
                    true => unsafe { self.columns(simd, from, lanes, out, width) },
                    false => unsafe { self.columns(simd, from, columns.len(), out, width) },
                }
            }
        }
    }

    /// Safety: as for `run`.
    #[inline(always)]
    unsafe fn columns<S: Simd>(
        &self,
        simd: S,
        from: *const f32,
        count: usize,
        out: *mut f32,
        width: usize,
    ) {
        let (depth, [level, offset]) = (self.0.depth, self.1.level_and_offset());
        let mut largest = Vector::splat(simd, TINY);
        for four in depth.chunks(4) {
            let mut own = largest.of(0.0);
            for &k in four {
                own = unsafe { Vector::load_some(simd, from.offset(k), count) }
                    .magnitude()
                    .at_least(own);
            }
            largest = own.at_least(largest);
        }
        let (factor, shift) = (largest.of(level) / largest, largest.of(ROUNDER + offset));
        for (index, four) in depth.chunks(4).enumerate() {
            let mut word = simd.splat_u32s(0);
            for place in 0..4 {
                // Past the depth, `a` has zeros.
                let row = from.wrapping_offset(four[place.min(four.len() - 1)]);
                let codes = unsafe { Vector::load_some(simd, row, count) }.mul_add(factor, shift);
                let byte = simd.and_u32s(simd.transmute_u32s_f32s(codes.1), simd.splat_u32s(255));
                word = simd.or_u32s(
                    word,
                    simd.wrapping_dyn_shl_u32s(byte, simd.splat_u32s(8 * place as u32)),
                );
            }
            unsafe { Vector(simd, simd.transmute_f32s_u32s(word)).store(out.add(index * width)) };
        }
        unsafe {
            (largest * largest.of(level.recip())).store(out.add(depth.len().div_ceil(4) * width))
        };
    }
}
