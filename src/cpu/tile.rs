//! The one inner loop of dense, recurrent and convolutional layers: a tile of sums held in registers.
//!
//! The left operand is reached through two tables of offsets, so it can be a matrix in any order or
//! the patches of an image.
#![allow(unsafe_code)]

use pulp::Simd;

use super::prefetch::Lookahead;
use super::simd::{Isa, Vector, runs_with_simd};

/// AVX-512 and NEON have 32 vector registers; the others get by with 16.
const fn tile_vectors(lanes: usize) -> usize {
    if lanes == 16 || cfg!(target_arch = "aarch64") {
        4
    } else {
        2
    }
}

/// The most columns in a strip.
pub fn panel_width(isa: Isa) -> usize {
    isa.lanes() * tile_vectors(isa.lanes())
}

/// Roughly how many tiles cover these rows of one panel.
pub fn tiles_in(rows: usize) -> usize {
    rows.div_ceil(8)
}

/// What happens to a sum on its way out: `relu(factor · sum + addend)`.
#[derive(Clone, Copy)]
pub struct Finish {
    pub factor: f32,
    /// Null if there is none.
    pub addend: *const f32,
    pub relu: bool,
}

impl Finish {
    pub const PLAIN: Finish = Finish {
        factor: 1.0,
        addend: std::ptr::null(),
        relu: false,
    };

    /// Adds to what is at `out`.
    pub fn onto(out: *const f32) -> Self {
        Self {
            addend: out,
            ..Self::PLAIN
        }
    }

    #[inline(always)]
    pub fn is_plain(self) -> bool {
        self.factor == 1.0 && self.addend.is_null() && !self.relu
    }

    /// With its addend starting further on.
    pub fn advanced(self, offset: isize) -> Self {
        Self {
            addend: if self.addend.is_null() {
                self.addend
            } else {
                self.addend.wrapping_offset(offset)
            },
            ..self
        }
    }

    #[inline(always)]
    pub unsafe fn store<S: Simd>(
        self,
        sum: Vector<S>,
        out: *mut f32,
        addend_offset: isize,
        count: usize,
    ) {
        unsafe {
            let zero = sum.of(0.0);
            let addend = if self.addend.is_null() {
                zero
            } else {
                Vector::load_some(sum.0, self.addend.offset(addend_offset), count)
            };
            let value = sum * sum.of(self.factor) + addend;
            if self.relu {
                value.at_least(zero)
            } else {
                value
            }
            .store_some(out, count);
        }
    }
}

/// `out[row][column] = finish(Σ a[a_rows[row] + a_depth[k]] · b[k][column])` for one panel of columns.
#[derive(Clone, Copy)]
pub struct Strip<'a> {
    pub a: *const f32,
    pub a_rows: &'a [isize],
    pub a_depth: &'a [isize],
    /// Its rows are `b_stride` apart and readable up to a whole vector.
    pub b: *const f32,
    pub b_stride: isize,
    pub columns: usize,
    pub out: *mut f32,
    pub out_rows: &'a [isize],
    pub addend_rows: &'a [isize],
    pub finish: Finish,
    pub lookahead: &'a Lookahead,
}

runs_with_simd!(Strip<'_>);

impl Strip<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, simd: S) {
        let (lanes, wide) = (S::F32_LANES, const { tile_vectors(S::F32_LANES) == 4 });
        unsafe {
            match self.columns.div_ceil(lanes) {
                1 => self.rows::<S, 8, 1>(simd),
                2 if wide => self.rows::<S, 8, 2>(simd),
                3 if wide => self.rows::<S, 8, 3>(simd),
                _ if wide => self.rows::<S, 6, 4>(simd),
                _ => self.rows::<S, 6, 2>(simd),
            };
        }
    }

    #[inline(always)]
    unsafe fn rows<S: Simd, const ROWS: usize, const VECTORS: usize>(&self, simd: S) {
        let (mut row, count) = (0, self.a_rows.len());
        unsafe {
            // Two tiles of four beat a full tile and a half-empty one.
            while count - row >= ROWS && (count - row != 8 || ROWS == 8 || ROWS == 4) {
                self.tile::<S, ROWS, VECTORS>(simd, row);
                row += ROWS;
            }
            while count - row >= 4 {
                self.tile::<S, 4, VECTORS>(simd, row);
                row += 4;
            }
            while row < count {
                self.tile::<S, 1, VECTORS>(simd, row);
                row += 1;
            }
        }
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop)] // Plain counted loops unroll, which keeps the sums in registers.
    unsafe fn tile<S: Simd, const ROWS: usize, const VECTORS: usize>(&self, simd: S, row: usize) {
        let (lanes, columns) = (S::F32_LANES, self.columns);
        let zero = Vector::splat(simd, 0.0);
        self.lookahead.turn();
        unsafe {
            let mut a_rows = [self.a; ROWS];
            for r in 0..ROWS {
                a_rows[r] = self.a.wrapping_offset(*self.a_rows.get_unchecked(row + r));
            }
            let mut sums = [[zero; VECTORS]; ROWS];
            let mut b_row = self.b;
            for &offset in self.a_depth {
                let mut b = [zero; VECTORS];
                for v in 0..VECTORS {
                    b[v] = Vector::load(simd, b_row.add(v * lanes));
                }
                for r in 0..ROWS {
                    let a = a_rows[r].wrapping_offset(offset);
                    for v in 0..VECTORS {
                        let a = zero.of(*a);
                        sums[r][v] = a.mul_add(b[v], sums[r][v]);
                    }
                }
                b_row = b_row.wrapping_offset(self.b_stride);
            }

            let finish = self.finish;
            let out_row = |r: usize| self.out.offset(*self.out_rows.get_unchecked(row + r));
            let addend_row = |r: usize| *self.addend_rows.get_unchecked(row + r);
            let last_width = (columns - (VECTORS - 1) * lanes).min(lanes);
            let width = |v: usize| if v + 1 == VECTORS { last_width } else { lanes };
            if finish.factor != 1.0 {
                for r in 0..ROWS {
                    for v in 0..VECTORS {
                        sums[r][v] = sums[r][v] * zero.of(finish.factor);
                    }
                }
            }
            if !finish.addend.is_null() {
                for r in 0..ROWS {
                    let addend = finish.addend.offset(addend_row(r));
                    for v in 0..VECTORS {
                        sums[r][v] =
                            sums[r][v] + Vector::load_some(simd, addend.add(v * lanes), width(v));
                    }
                }
            }
            if finish.relu {
                for r in 0..ROWS {
                    for v in 0..VECTORS {
                        sums[r][v] = sums[r][v].at_least(zero);
                    }
                }
            }
            let mut out = out_row(0);
            for r in 0..ROWS {
                let next = if r + 1 < ROWS { out_row(r + 1) } else { out };
                // Spare lanes may spill into the next row if that follows at once: it is written after this one.
                let whole = last_width == lanes
                    || next == out.wrapping_add(columns) && VECTORS * lanes <= 2 * columns;
                for v in 0..VECTORS {
                    sums[r][v].store_some(out.add(v * lanes), if whole { lanes } else { width(v) });
                }
                out = next;
            }
        }
    }
}
