//! Copies a block of an operand as the words that a `Dot` multiplies. A line is a row of `a` or a column of `b`.
//! As integers, each line of a block has a scale of its own.
#![allow(unsafe_code)]

use std::slice::{from_raw_parts, from_raw_parts_mut};

use pulp::Simd;

use crate::engine::cpu::dots::Dot;
use crate::engine::cpu::simd::{Vector, runs_with_simd};

/// Adding this to a float leaves its rounded value in the low bits.
const ROUNDER: f32 = (3 << 22) as f32;
/// The lines whose scales are found together.
const STRIP: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Left,
    Right,
}

impl Side {
    /// The floats after a line's words: its scale, and on the left what the offset of `b` adds to its sums.
    pub fn trailer(self, dot: Dot) -> usize {
        match self {
            _ if !dot.is_integer() => 0,
            Side::Left => 2,
            Side::Right => 1,
        }
    }
}

/// Element `k` of line `j` is at `depth[k] + lines[j]`. Each list is runs of neighbours, all as long as its first.
pub struct Narrowing<'a> {
    pub dot: Dot,
    pub side: Side,
    pub source: *const f32,
    pub depth: &'a [isize],
    pub lines: &'a [isize],
    /// Whether `out` is `[line][word]`, and not `[word][line]`. Floats are only copied in the latter way.
    pub is_by_line: bool,
    pub out: *mut f32,
    pub stride: usize,
}

runs_with_simd!(Narrowing<'_>);

pub fn first_run(offsets: &[isize]) -> usize {
    1 + offsets
        .windows(2)
        .take_while(|pair| pair[1] - pair[0] == 1)
        .count()
}

/// To the nearest, with ties away from 0.
#[inline(always)]
pub fn brain_bits(value: f32) -> u32 {
    value.to_bits().saturating_add(0x8000) >> 16
}

/// As an integer, so that its maximum vectorizes and lets a NaN through.
#[inline(always)]
fn magnitude(value: f32) -> i32 {
    value.to_bits() as i32 & i32::MAX
}

impl Narrowing<'_> {
    /// Safety: every element is readable, and `out` has room for the words and the trailer of each line.
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, simd: S) {
        if self.is_by_line {
            let run = first_run(self.depth);
            for (index, &line) in self.lines.iter().enumerate() {
                unsafe {
                    self.line(
                        self.source.offset(line),
                        run,
                        self.out.add(index * self.stride),
                    )
                };
            }
            return;
        }
        let mut out = self.out;
        for run in self.lines.chunks(first_run(self.lines)) {
            for strip in run.chunks(if self.dot.is_integer() {
                STRIP
            } else {
                run.len()
            }) {
                let (source, count) = (self.source.wrapping_offset(strip[0]), strip.len());
                match self.dot {
                    Dot::Floats => unsafe { self.floats_across(simd, source, count, out) },
                    Dot::Pairs => unsafe { self.pairs_across(source, count, out) },
                    // A constant count lets the usual case stay in registers.
                    _ if count == STRIP => unsafe { self.bytes_across(source, STRIP, out) },
                    _ => unsafe { self.bytes_across(source, count, out) },
                }
                out = out.wrapping_add(count);
            }
        }
    }

    /// What multiplies a line's values, what is then added to them, and the line's scale.
    #[inline(always)]
    fn grid(&self, largest: i32) -> [f32; 3] {
        let [level, offset] = match self.side {
            Side::Left => [127.0, 0.0],
            Side::Right => self.dot.level_and_offset(),
        };
        let largest = f32::from_bits(largest as u32);
        [
            level / (largest + 1e-30),
            ROUNDER + offset,
            largest * level.recip(),
        ]
    }

    #[inline(always)]
    fn correction(&self, sum: i32) -> f32 {
        sum as f32 * self.dot.level_and_offset()[1]
    }

    /// Safety: as for `run`.
    #[inline(always)]
    unsafe fn line(&self, source: *const f32, run: usize, out: *mut f32) {
        let words = self.dot.words(self.depth.len());
        let runs = self.depth.chunks(run);
        let runs = runs.map(|run| unsafe { from_raw_parts(source.offset(run[0]), run.len()) });
        // The depth may end within the last word.
        unsafe { *out.add(words - 1) = 0.0 };
        if self.dot == Dot::Pairs {
            for (index, values) in runs.enumerate() {
                let halves =
                    unsafe { from_raw_parts_mut(out.cast::<u16>().add(index * run), values.len()) };
                for (half, &value) in halves.iter_mut().zip(values) {
                    *half = brain_bits(value) as u16;
                }
            }
            return;
        }
        let (mut largest, mut sum) = (0, 0);
        for values in runs.clone() {
            for &value in values {
                largest = largest.max(magnitude(value));
            }
        }
        let [factor, shift, scale] = self.grid(largest);
        for (index, values) in runs.enumerate() {
            let bytes =
                unsafe { from_raw_parts_mut(out.cast::<u8>().add(index * run), values.len()) };
            for (byte, &value) in bytes.iter_mut().zip(values) {
                let code = (value * factor + shift)
                    .to_bits()
                    .wrapping_sub(ROUNDER.to_bits());
                (*byte, sum) = (code as u8, code.wrapping_add(sum));
            }
        }
        unsafe { *out.add(words) = scale };
        if self.side == Side::Left {
            unsafe { *out.add(words + 1) = self.correction(sum as i32) };
        }
    }

    /// Safety: as for `run`, and the rows of `out` are whole vectors.
    #[inline(always)]
    unsafe fn floats_across<S: Simd>(
        &self,
        simd: S,
        source: *const f32,
        count: usize,
        out: *mut f32,
    ) {
        for (k, &offset) in self.depth.iter().enumerate() {
            let (from, to) = (
                source.wrapping_offset(offset),
                out.wrapping_add(k * self.stride),
            );
            for first in (0..count).step_by(S::F32_LANES) {
                let rest = count - first;
                unsafe {
                    Vector::load_some(simd, from.add(first), rest).store_some(to.add(first), rest)
                };
            }
        }
    }

    /// Safety: as for `run`.
    #[inline(always)]
    unsafe fn pairs_across(&self, source: *const f32, count: usize, out: *mut f32) {
        for (word, pair) in self.depth.chunks(2).enumerate() {
            let row = |k: usize| unsafe { from_raw_parts(source.offset(pair[k]), count) };
            let (low, high) = (row(0), row(pair.len() - 1));
            let kept = if pair.len() == 2 { u32::MAX } else { 0xffff };
            let words =
                unsafe { from_raw_parts_mut(out.add(word * self.stride).cast::<u32>(), count) };
            for (word, (&low, &high)) in words.iter_mut().zip(low.iter().zip(high)) {
                *word = (brain_bits(low) | brain_bits(high) << 16) & kept;
            }
        }
    }

    /// Safety: as for `run`.
    #[inline(always)]
    unsafe fn bytes_across(&self, source: *const f32, count: usize, out: *mut f32) {
        let row = |offset: isize| unsafe { from_raw_parts(source.offset(offset), count) };
        let out = |word: usize| unsafe {
            from_raw_parts_mut(out.add(word * self.stride).cast::<u32>(), count)
        };
        let (mut largest, mut factors) = ([0; STRIP], [0.0; STRIP]);
        for &offset in self.depth {
            for (largest, &value) in largest.iter_mut().zip(row(offset)) {
                *largest = magnitude(value).max(*largest);
            }
        }
        let (words, shift) = (self.dot.words(self.depth.len()), self.grid(0)[1]);
        for ((scale, factor), &largest) in out(words).iter_mut().zip(&mut factors).zip(&largest) {
            let grid = self.grid(largest);
            (*factor, *scale) = (grid[0], grid[2].to_bits());
        }
        for (word, four) in self.depth.chunks(4).enumerate() {
            let rows: [_; 4] = std::array::from_fn(|k| row(four[k.min(four.len() - 1)]));
            let (kept, out) = (u32::MAX >> (32 - 8 * four.len()), out(word));
            for line in 0..count {
                let byte =
                    |k: usize| ((rows[k][line] * factors[line] + shift).to_bits() & 255) << (8 * k);
                out[line] = (byte(0) | byte(1) | byte(2) | byte(3)) & kept;
            }
        }
        if self.side == Side::Left {
            let mut sums = [0; STRIP];
            for word in 0..words {
                for (sum, word) in sums.iter_mut().zip(out(word)) {
                    *sum += word
                        .to_le_bytes()
                        .map(|byte| i32::from(byte as i8))
                        .iter()
                        .sum::<i32>();
                }
            }
            for (correction, &sum) in out(words + 1).iter_mut().zip(&sums) {
                *correction = self.correction(sum).to_bits();
            }
        }
    }
}
