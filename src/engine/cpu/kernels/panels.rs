//! Copies a block of floats into panels, `[panel][word][width]`, which a tile reads in order.
#![allow(unsafe_code)]

use pulp::Simd;

use crate::engine::cpu::lanes::{MOST_LANES, fetch, unrolled};
use crate::engine::cpu::simd::{Vector, runs_with_simd};
use crate::engine::cpu::tuning::{LINE, ROWS_FETCHED_AHEAD};

/// Element `[k][j]` of the block is at `depth[k] + j · column_stride`. The depth is runs of neighbours, all as long
/// as its first.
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

/// With two bfloat16 values in a word. Unless the columns are neighbours, both are of one run.
pub struct InPairs<'a>(pub Block<'a>);

runs_with_simd!(Block<'_>);
runs_with_simd!(InPairs<'_>);

pub fn first_run(offsets: &[isize]) -> usize {
    let neighbours = offsets.windows(2).take_while(|pair| pair[1] - pair[0] == 1);
    1 + neighbours.count()
}

/// The word of each column from `first` on, where `rows` are the offsets of its one or two values.
/// Safety: `count` floats are readable at each.
#[inline(always)]
pub unsafe fn words_across<S: Simd, const PER_WORD: usize>(
    simd: S,
    first: *const f32,
    rows: &[isize],
    count: usize,
) -> Vector<S> {
    let low = unsafe { Vector::load_some(simd, first.offset(rows[0]), count) };
    match *rows {
        _ if PER_WORD == 1 => low,
        [_, high] => low.paired_with(unsafe { Vector::load_some(simd, first.offset(high), count) }),
        _ => low.paired_with(low.of(0.0)),
    }
}

impl InPairs<'_> {
    /// Safety: as for a `Block`.
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, simd: S) {
        unsafe { self.0.copy::<S, 2>(simd) }
    }
}

impl Block<'_> {
    /// Safety: every offset and column from `source` is readable, and `out` has room for whole panels.
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, simd: S) {
        unsafe { self.copy::<S, 1>(simd) }
    }

    /// Safety: as for `run`.
    #[inline(always)]
    unsafe fn copy<S: Simd, const PER_WORD: usize>(&self, simd: S) {
        let (lanes, whole) = (S::F32_LANES, self.columns / self.width * self.width);
        let last = Block {
            source: self
                .source
                .wrapping_offset(whole as isize * self.column_stride),
            columns: self.columns - whole,
            width: (self.columns - whole).next_multiple_of(lanes),
            out: self
                .out
                .wrapping_add(whole * self.depth.len().div_ceil(PER_WORD)),
            ..*self
        };
        let first = Block {
            columns: whole,
            ..*self
        };
        for block in [first, last].iter().filter(|block| block.columns > 0) {
            unsafe {
                // The usual widths are spelt out, so that their loops unroll.
                match block.width / lanes {
                    _ if block.column_stride != 1 => block.transpose::<S, PER_WORD>(simd),
                    _ if block.columns < block.width => block.copy_short_rows::<S, PER_WORD>(simd),
                    2 => block.copy_rows::<S, PER_WORD>(simd, 2),
                    4 => block.copy_rows::<S, PER_WORD>(simd, 4),
                    vectors => block.copy_rows::<S, PER_WORD>(simd, vectors),
                }
            }
        }
    }

    /// Row by row, so that the source is read in order.
    /// Safety: as for `run`, and the columns are neighbours that fill whole panels.
    #[inline(always)]
    unsafe fn copy_rows<S: Simd, const PER_WORD: usize>(self, simd: S, vectors: usize) {
        let (lanes, width) = (S::F32_LANES, vectors * S::F32_LANES);
        let (words, panels) = (self.depth.len().div_ceil(PER_WORD), self.columns / width);
        // The processor's own guesses miss short rows that lie far apart.
        let ahead = self.depth[ROWS_FETCHED_AHEAD.min(self.depth.len() - 1)] - self.depth[0];
        for (word, rows) in self.depth.chunks(PER_WORD).enumerate() {
            for panel in 0..panels {
                for v in 0..vectors {
                    let from = self.source.wrapping_add(panel * width + v * lanes);
                    if (v * lanes).is_multiple_of(LINE) {
                        fetch(from.wrapping_offset(rows[0] + ahead));
                        if let [_, high] = *rows {
                            fetch(from.wrapping_offset(high + ahead));
                        }
                    }
                    let to = (panel * words + word) * width + v * lanes;
                    unsafe {
                        words_across::<S, PER_WORD>(simd, from, rows, lanes).store(self.out.add(to))
                    };
                }
            }
        }
    }

    /// Safety: as for `run`, and the columns are neighbours within one panel.
    #[inline(always)]
    unsafe fn copy_short_rows<S: Simd, const PER_WORD: usize>(self, simd: S) {
        for first in (0..self.columns).step_by(S::F32_LANES) {
            let (from, count) = (self.source.wrapping_add(first), self.columns - first);
            for (word, rows) in self.depth.chunks(PER_WORD).enumerate() {
                let to = self.out.wrapping_add(word * self.width + first);
                unsafe { words_across::<S, PER_WORD>(simd, from, rows, count).store(to) };
            }
        }
    }

    /// In squares, with zeros where the columns end.
    /// Safety: as for `run`.
    #[inline(always)]
    unsafe fn transpose<S: Simd, const PER_WORD: usize>(self, simd: S) {
        let (side, width, run) = (S::F32_LANES, self.width, first_run(self.depth));
        let (words, deep) = (self.depth.len().div_ceil(PER_WORD), side * PER_WORD);
        for first in (0..self.columns).step_by(side) {
            let lines = self
                .source
                .wrapping_offset(first as isize * self.column_stride);
            let (count, mut out) = (
                side.min(self.columns - first),
                self.out
                    .wrapping_add(first / width * words * width + first % width),
            );
            for run in self.depth.chunks(run) {
                for part in run.chunks(deep) {
                    let corner = lines.wrapping_offset(part[0]);
                    // Constant sizes spare the usual case its masks and branches.
                    match [count, part.len()] == [side, deep] {
                        true => unsafe {
                            self.square::<S, PER_WORD>(simd, corner, [side, deep], out)
                        },
                        false => unsafe {
                            self.square::<S, PER_WORD>(simd, corner, [count, part.len()], out)
                        },
                    }
                    out = out.wrapping_add(part.len().div_ceil(PER_WORD) * width);
                }
            }
        }
    }

    /// Safety: so many columns of that depth are readable from the corner, and their words writable.
    #[inline(always)]
    unsafe fn square<S: Simd, const PER_WORD: usize>(
        self,
        simd: S,
        corner: *const f32,
        [columns, depth]: [usize; 2],
        out: *mut f32,
    ) {
        let mut lines = [Vector::splat(simd, 0.0); MOST_LANES];
        unrolled!(column < columns.min(S::F32_LANES), {
            let line = corner.wrapping_offset(column as isize * self.column_stride);
            lines[column] = match PER_WORD {
                1 => unsafe { Vector::load_some(simd, line, depth) },
                _ => unsafe { Vector::load_as_pairs(simd, line, depth) },
            };
        });
        let rows = Vector::transposed(lines);
        unrolled!(word < depth.div_ceil(PER_WORD).min(S::F32_LANES), {
            unsafe { rows[word].store(out.add(word * self.width)) };
        });
    }
}
