//! Copies a block of `a` as the words that a `Dot` multiplies.
#![allow(unsafe_code)]

use pulp::Simd;

use super::bytes::{largest_in_row, row_of_bytes};
use super::panels::{first_run, words_across};
use crate::engine::cpu::dots::Dot;
use crate::engine::cpu::lanes::fetch;
use crate::engine::cpu::simd::{Vector, runs_with_simd};
use crate::engine::cpu::tuning::{LINE, ROWS_FETCHED_AHEAD};

/// Element `k` of row `i` is at `depth[k] + rows[i]`. Each list is runs of neighbours, all as long as its first.
pub struct Narrowing<'a> {
    pub dot: Dot,
    pub source: *const f32,
    pub depth: &'a [isize],
    pub rows: &'a [isize],
    /// Whether `out` is `[row][word]`, as for integers, and not `[word][row]`, as for floats.
    pub is_by_row: bool,
    pub out: *mut f32,
    pub stride: usize,
}

runs_with_simd!(Narrowing<'_>);

impl Narrowing<'_> {
    /// Whole vectors are stored in order, so the next one mends what one has written too much.
    /// Safety: every element is readable, and `out` has room for the words and trailers, and one more vector.
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, simd: S) {
        match (self.dot, self.is_by_row) {
            (Dot::Floats, _) => unsafe { self.across::<S, 1>(simd) },
            (Dot::Pairs, false) => unsafe { self.across::<S, 2>(simd) },
            _ => unsafe { self.by_row(simd) },
        }
    }

    /// A few rows at a time, so that none waits for its own scale.
    /// Safety: as for `run`.
    #[inline(always)]
    unsafe fn by_row<S: Simd>(&self, simd: S) {
        const TOGETHER: usize = 4;
        let (runs, mut out) = ((self.depth, first_run(self.depth)), self.out);
        let start = |row: isize| self.source.wrapping_offset(row);
        for (index, rows) in self.rows.chunks(TOGETHER).enumerate() {
            let mut largest = [0.0; TOGETHER];
            if self.dot.is_integer() {
                for (largest, &row) in largest.iter_mut().zip(rows) {
                    *largest = unsafe { largest_in_row(simd, start(row), runs) };
                }
            }
            for (place, &row) in rows.iter().enumerate() {
                if let Some(&later) = self.rows.get((index + 1) * TOGETHER + place) {
                    for line in self.depth.chunks(LINE) {
                        fetch(start(later + line[0]));
                    }
                }
                match self.dot {
                    Dot::Pairs => unsafe {
                        self.row_of_pairs(simd, start(row), runs.1, out.cast())
                    },
                    dot => unsafe {
                        row_of_bytes(simd, dot, (start(row), largest[place]), runs, out)
                    },
                }
                out = out.wrapping_add(self.stride);
            }
        }
    }

    /// Safety: as for `run`.
    #[inline(always)]
    unsafe fn across<S: Simd, const PER_WORD: usize>(&self, simd: S) {
        let (lanes, run) = (S::F32_LANES, first_run(self.rows));
        let ahead = self.depth[ROWS_FETCHED_AHEAD.min(self.depth.len() - 1)] - self.depth[0];
        for (word, depth) in self.depth.chunks(PER_WORD).enumerate() {
            let (mut first, out) = (0, self.out.wrapping_add(word * self.stride));
            while first < self.rows.len() {
                let end = self.rows.len().min(first + run);
                let mut from = self.source.wrapping_offset(self.rows[first]);
                while first < end {
                    depth
                        .iter()
                        .for_each(|k| fetch(from.wrapping_offset(k + ahead)));
                    unsafe {
                        words_across::<S, PER_WORD>(simd, from, depth, end - first)
                            .store(out.add(first))
                    };
                    (first, from) = (end.min(first + lanes), from.wrapping_add(lanes));
                }
            }
        }
    }

    /// Safety: as for `run`.
    #[inline(always)]
    unsafe fn row_of_pairs<S: Simd>(&self, simd: S, row: *const f32, run: usize, out: *mut u16) {
        let (deep, mut first) = (2 * S::F32_LANES, 0);
        while first < self.depth.len() {
            let end = self.depth.len().min(first + run);
            let mut from = row.wrapping_offset(self.depth[first]);
            while first + deep <= end {
                unsafe { Vector::load_as_pairs(simd, from, deep).store(out.add(first).cast()) };
                (first, from) = (first + deep, from.wrapping_add(deep));
            }
            if first < end {
                unsafe {
                    Vector::load_as_pairs(simd, from, end - first).store(out.add(first).cast())
                };
            }
            first = end;
        }
    }
}
