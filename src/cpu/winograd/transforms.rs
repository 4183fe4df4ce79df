//! The transforms of F(4×4, 3×3): `Y = Aᵀ[(G·g·Gᵀ) ⊙ (Bᵀ·d·B)]A`, a vector of channels at a time.
//!
//! They evaluate polynomials at 0, ±5/8, ±3/2 and infinity, which rounds less than the usual 0, ±1, ±2.
#![allow(unsafe_code)]
#![allow(clippy::needless_range_loop)] // Plain counted loops unroll, which keeps values in registers.

use std::ops::Range;

use pulp::Simd;

use crate::cpu::simd::{Vector, runs_with_simd};
use crate::cpu::tile::Finish;

const A: f32 = 0.625;
const B: f32 = 1.5;
const A2: f32 = A * A;
const B2: f32 = B * B;
/// For 0, ±A and ±B: one over the product of the distances to the other finite points.
const WEIGHTS: [f32; 3] = [
    1.0 / (A2 * B2),
    0.5 / (A2 * (A2 - B2)),
    0.5 / (B2 * (B2 - A2)),
];

/// The most channels in one call.
pub const CHANNEL_BLOCK: usize = 64;
static ZEROS: [f32; CHANNEL_BLOCK] = [0.0; CHANNEL_BLOCK];

/// A one-dimensional transform, applied to columns and then to rows.
trait Transform<const IN: usize, const OUT: usize> {
    fn line<S: Simd>(x: [Vector<S>; IN]) -> [Vector<S>; OUT];
}

/// Applies `$transform` to the square that `$load` reads, and hands each result to `$store`.
macro_rules! square {
    ($transform:ty, $simd:expr, $in:literal -> $out:literal, |$i:ident, $j:ident| $load:expr, |$value:ident| $store:expr) => {{
        let zero = Vector::splat($simd, 0.0);
        let mut half = [[zero; $in]; $out];
        for $j in 0..$in {
            let mut column = [zero; $in];
            for $i in 0..$in {
                column[$i] = $load;
            }
            let column = <$transform>::line(column);
            for row in 0..$out {
                half[row][$j] = column[row];
            }
        }
        for $i in 0..$out {
            let row = <$transform>::line(half[$i]);
            for $j in 0..$out {
                let $value = row[$j];
                $store;
            }
        }
    }};
}

/// `Bᵀ`
struct Input;
impl Transform<6, 6> for Input {
    #[inline(always)]
    fn line<S: Simd>(d: [Vector<S>; 6]) -> [Vector<S>; 6] {
        let (even_a, odd_a) = (d[2].scale_add(-B2, d[4]), d[1].scale_add(-B2, d[3]));
        let (even_b, odd_b) = (d[2].scale_add(-A2, d[4]), d[1].scale_add(-A2, d[3]));
        [
            d[2].scale_add(-A2, d[0].scale_add(A2 * B2, even_a)),
            odd_a.scale_add(A, even_a),
            odd_a.scale_add(-A, even_a),
            odd_b.scale_add(B, even_b),
            odd_b.scale_add(-B, even_b),
            odd_a.scale_add(-A2, d[3].scale_add(-B2, d[5])),
        ]
    }
}

/// `G`
struct Filter;
impl Transform<3, 6> for Filter {
    #[inline(always)]
    fn line<S: Simd>(g: [Vector<S>; 3]) -> [Vector<S>; 6] {
        let even_a = g[2].scale_add(A2 * WEIGHTS[1], g[0] * g[0].of(WEIGHTS[1]));
        let even_b = g[2].scale_add(B2 * WEIGHTS[2], g[0] * g[0].of(WEIGHTS[2]));
        [
            g[0] * g[0].of(WEIGHTS[0]),
            g[1].scale_add(A * WEIGHTS[1], even_a),
            g[1].scale_add(-A * WEIGHTS[1], even_a),
            g[1].scale_add(B * WEIGHTS[2], even_b),
            g[1].scale_add(-B * WEIGHTS[2], even_b),
            g[2],
        ]
    }
}

/// `Aᵀ`
struct Output;
impl Transform<6, 4> for Output {
    #[inline(always)]
    fn line<S: Simd>(m: [Vector<S>; 6]) -> [Vector<S>; 4] {
        let (even_a, odd_a, even_b, odd_b) = (m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]);
        [
            m[0] + even_a + even_b,
            odd_a.scale_add(A, odd_b * odd_b.of(B)),
            even_a.scale_add(A2, even_b * even_b.of(B2)),
            odd_a.scale_add(A * A2, odd_b.scale_add(B * B2, m[5])),
        ]
    }
}

/// `A`
struct OutputGradient;
impl Transform<4, 6> for OutputGradient {
    #[inline(always)]
    fn line<S: Simd>(y: [Vector<S>; 4]) -> [Vector<S>; 6] {
        let (even_a, odd_a) = (y[2].scale_add(A2, y[0]), y[3].scale_add(A2, y[1]));
        let (even_b, odd_b) = (y[2].scale_add(B2, y[0]), y[3].scale_add(B2, y[1]));
        [
            y[0],
            odd_a.scale_add(A, even_a),
            odd_a.scale_add(-A, even_a),
            odd_b.scale_add(B, even_b),
            odd_b.scale_add(-B, even_b),
            y[3],
        ]
    }
}

/// `Gᵀ`
struct FilterGradient;
impl Transform<6, 3> for FilterGradient {
    #[inline(always)]
    fn line<S: Simd>(u: [Vector<S>; 6]) -> [Vector<S>; 3] {
        let (even_a, odd_a, even_b, odd_b) = (u[1] + u[2], u[1] - u[2], u[3] + u[4], u[3] - u[4]);
        [
            even_a.scale_add(
                WEIGHTS[1],
                even_b.scale_add(WEIGHTS[2], u[0] * u[0].of(WEIGHTS[0])),
            ),
            odd_a.scale_add(A * WEIGHTS[1], odd_b * odd_b.of(B * WEIGHTS[2])),
            even_a.scale_add(A2 * WEIGHTS[1], even_b.scale_add(B2 * WEIGHTS[2], u[5])),
        ]
    }
}

/// 36 matrices, one for each element of a transformed tile.
#[derive(Clone, Copy)]
pub struct Planes {
    pub start: *mut f32,
    pub row_stride: usize,
    pub plane_stride: usize,
}

impl Planes {
    /// Planes are an odd number of cache lines apart, so that a tile's 36 values use different sets.
    pub fn new(start: *mut f32, rows: usize, row_stride: usize) -> Self {
        Self {
            start,
            row_stride,
            plane_stride: ((rows * row_stride).div_ceil(16) | 1) * 16,
        }
    }

    pub fn size(rows: usize, row_stride: usize) -> usize {
        36 * Self::new(std::ptr::null_mut(), rows, row_stride).plane_stride
    }

    #[inline(always)]
    pub fn at(&self, plane: usize, row: usize, column: usize) -> *mut f32 {
        self.start
            .wrapping_add(plane * self.plane_stride + row * self.row_stride + column)
    }
}

/// How 4×4 tiles cover a batch of output images.
#[derive(Clone, Copy)]
pub struct Tiling {
    pub down: usize,
    pub across: usize,
}

impl Tiling {
    /// The sample, and the row and column of the tile's corner.
    #[inline(always)]
    pub fn locate(self, tile: usize) -> [usize; 3] {
        let (row, column) = (tile / self.across, tile % self.across);
        [row / self.down, row % self.down * 4, column * 4]
    }
}

/// An NHWC image from some channel on.
#[derive(Clone, Copy)]
pub struct Image {
    pub start: *mut f32,
    pub size: [usize; 2],
    pub strides: [isize; 3],
}

#[inline(always)]
fn offset(strides: [isize; 3], place: [usize; 3]) -> isize {
    place[0] as isize * strides[0] + place[1] as isize * strides[1] + place[2] as isize * strides[2]
}

/// Transforms tiles of an image into rows of `out`: 6×6 inputs, or with `SIDE` 4 an output's gradient.
pub struct TilesIn<const SIDE: usize> {
    pub image: Image,
    pub pad_before: [usize; 2],
    pub tiling: Tiling,
    pub tiles: Range<usize>,
    pub channels: usize,
    pub out: Planes,
}

runs_with_simd!(TilesIn<6>);
runs_with_simd!(TilesIn<4>);

impl<const SIDE: usize> TilesIn<SIDE> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, simd: S) {
        let (image, lanes) = (self.image, S::F32_LANES);
        for (row, tile) in self.tiles.clone().enumerate() {
            let [sample, top, left] = self.tiling.locate(tile);
            let mut pixels = [[ZEROS.as_ptr(); SIDE]; SIDE];
            for i in 0..SIDE {
                let y = (top + i).wrapping_sub(self.pad_before[0]);
                for j in 0..SIDE {
                    let x = (left + j).wrapping_sub(self.pad_before[1]);
                    if y < image.size[0] && x < image.size[1] {
                        pixels[i][j] = image
                            .start
                            .wrapping_offset(offset(image.strides, [sample, y, x]));
                    }
                }
            }
            let whole = self.channels / lanes * lanes;
            for channel in (0..whole).step_by(lanes) {
                unsafe { self.transform(simd, &pixels, row, channel, lanes) };
            }
            if whole < self.channels {
                unsafe { self.transform(simd, &pixels, row, whole, self.channels % lanes) };
            }
        }
    }

    #[inline(always)]
    unsafe fn transform<S: Simd>(
        &self,
        simd: S,
        pixels: &[[*const f32; SIDE]; SIDE],
        row: usize,
        channel: usize,
        count: usize,
    ) {
        let out = self.out;
        unsafe {
            if SIDE == 6 {
                square!(Input, simd, 6 -> 6, |i, j| Vector::load_some(simd, pixels[i][j].add(channel), count), |value| value.store(out.at(6 * i + j, row, channel)));
            } else {
                square!(OutputGradient, simd, 4 -> 6, |i, j| Vector::load_some(simd, pixels[i][j].add(channel), count), |value| value.store(out.at(6 * i + j, row, channel)));
            }
        }
    }
}

/// Turns rows of `sums` into tiles of an image.
pub struct TilesOut {
    pub sums: Planes,
    pub tiling: Tiling,
    pub tiles: Range<usize>,
    pub channels: usize,
    pub image: Image,
    pub finish: Finish,
    pub addend_strides: [isize; 3],
}

runs_with_simd!(TilesOut);

impl TilesOut {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, simd: S) {
        let (image, sums, finish, lanes) = (self.image, self.sums, self.finish, S::F32_LANES);
        for (row, tile) in self.tiles.clone().enumerate() {
            let corner = self.tiling.locate(tile);
            let (height, width) = (image.size[0] - corner[1], image.size[1] - corner[2]);
            for channel in (0..self.channels).step_by(lanes) {
                let out = image
                    .start
                    .wrapping_offset(offset(image.strides, corner))
                    .wrapping_add(channel);
                let addend = offset(self.addend_strides, corner) + channel as isize;
                let count = self.channels - channel;
                unsafe {
                    if finish.is_plain() && count >= lanes && height >= 4 && width >= 4 {
                        square!(Output, simd, 6 -> 4, |i, j| Vector::load(simd, sums.at(6 * i + j, row, channel)), |value| value.store(out.offset(offset(image.strides, [0, i, j]))));
                    } else {
                        square!(Output, simd, 6 -> 4, |i, j| Vector::load(simd, sums.at(6 * i + j, row, channel)), |value| if i < height && j < width {
                            let place = [0, i, j];
                            finish.store(value, out.offset(offset(image.strides, place)), addend + offset(self.addend_strides, place), count);
                        });
                    }
                }
            }
        }
    }
}

/// Transforms packed filters, `[3][3][channels][row_stride of out]`.
pub struct FiltersIn {
    pub packed: *const f32,
    pub channels: usize,
    pub columns: usize,
    pub out: Planes,
}

runs_with_simd!(FiltersIn);

impl FiltersIn {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, simd: S) {
        let (out, tap_stride) = (self.out, self.channels * self.out.row_stride);
        for row in 0..self.channels {
            for column in (0..self.columns).step_by(S::F32_LANES) {
                unsafe {
                    let taps = self.packed.add(row * out.row_stride + column);
                    square!(Filter, simd, 3 -> 6, |i, j| Vector::load(simd, taps.add((3 * i + j) * tap_stride)), |value| value.store(out.at(6 * i + j, row, column)));
                }
            }
        }
    }
}

/// Turns `sums` into a block of a filter's gradient. Strides are those of tap row, tap column and channel.
pub struct FiltersOut {
    pub sums: Planes,
    pub channels: usize,
    pub columns: usize,
    pub out: *mut f32,
    pub strides: [isize; 3],
    pub finish: Finish,
    pub addend_strides: [isize; 3],
}

runs_with_simd!(FiltersOut);

impl FiltersOut {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, simd: S) {
        let (sums, finish) = (self.sums, self.finish);
        for row in 0..self.channels {
            for column in (0..self.columns).step_by(S::F32_LANES) {
                unsafe {
                    square!(FilterGradient, simd, 6 -> 3, |i, j| Vector::load(simd, sums.at(6 * i + j, row, column)), |value| {
                        let (out, addend) = (offset(self.strides, [i, j, row]), offset(self.addend_strides, [i, j, row]));
                        finish.store(value, self.out.offset(out).add(column), addend + column as isize, self.columns - column);
                    });
                }
            }
        }
    }
}
