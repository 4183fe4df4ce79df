//! One row times an encoded weight, as in generating text. Memory bounds it, so the weight is read once, in the
//! order in which it lies, and never expanded.
#![allow(unsafe_code)]

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use pulp::Simd;

use super::context::{Context, Place, Scratch};
use super::offsets::{chunks, share};
use super::tile::Ending;
use crate::engine::cpu::lanes::{self, unrolled};
use crate::engine::cpu::rewrites::Product;
use crate::engine::cpu::simd::{Vector, runs_with_simd};
use crate::engine::cpu::tuning::{MOVE_COST, THIN_FETCH_BYTES};
use crate::weights::{Codes, Role, TensorType, WeightSpec};

/// Of Q4_0: the values of a block, and its bytes, of which the first two are the scale.
const BLOCK: usize = TensorType::Q4_0.block_length();
const BLOCK_BYTES: usize = TensorType::Q4_0.block_bytes();
/// Every side is a multiple of this many values, which is two of the widest vectors.
const UNIT: usize = 32;
/// The factors that `blocks_along` prepares for each byte of a row.
const TERMS_PER_PAIR: usize = 3;

pub struct Thin {
    a: Place,
    weight: usize,
    /// Whether a column of the product is a row of the weight.
    is_transposed: bool,
    depth: usize,
    columns: usize,
    /// With the count of the parts of the depth, and their distance.
    out: (Place, (usize, isize)),
    ending: Ending,
    factor: Option<Place>,
    addend: Option<Place>,
}

impl Thin {
    /// `None` unless `b` is all of a weight that this has a loop for.
    pub fn new(step: &Product, spec: &WeightSpec) -> Option<Self> {
        let Product {
            a,
            b,
            out,
            epilogue,
            ..
        } = step;
        let (b, [rows, width]) = (b.squeezed(), spec.matrix_shape());
        let &[depth, columns] = &b.shape[..] else {
            return None;
        };
        let is_transposed = b.strides == [1, depth as isize];
        let has_loop = match spec.dtype {
            TensorType::Q4_0 => is_transposed == (spec.role == Role::Table),
            dtype => matches!(dtype, TensorType::Fp16 | TensorType::Qint8),
        };
        let is_whole = match is_transposed {
            true => [columns, depth] == [rows, width],
            false => {
                [depth, columns] == [rows, width] && b.is_contiguous() && width.is_multiple_of(UNIT)
            }
        };
        let is_one_row =
            a.size() == depth && a.is_contiguous() && out.size() == out.shape[0] * columns;
        (has_loop && is_whole && is_one_row && depth.is_multiple_of(UNIT)).then(|| Self {
            a: a.into(),
            weight: b.buffer,
            is_transposed,
            depth,
            columns,
            out: (out.into(), out.axis(0)),
            ending: Ending::of(epilogue),
            factor: epilogue.factor.as_ref().map(Into::into),
            addend: epilogue.addend.as_ref().map(Into::into),
        })
    }

    pub fn flops(&self) -> u64 {
        2 * self.depth as u64 * self.columns as u64
    }

    pub fn scratch(&self) -> Scratch {
        Scratch {
            per_thread: (1 + TERMS_PER_PAIR) * self.depth + self.columns,
            shared: 0,
        }
    }

    /// Safety: `context` is that of the run which this step belongs to.
    pub unsafe fn run(&self, context: &Context) {
        let encoded = context.encoded(self.weight).and_then(|(it, _)| it.codes());
        let (codes, scales) = encoded.expect("a weight is held in its declared type");
        let (out, (parts, distance)) = self.out;
        let wanted = context.tasks_for(MOVE_COST / 4 * self.flops());
        let each = wanted.min(context.threads.count()).div_ceil(parts);
        context.threads.run(parts * each, &|task, thread| unsafe {
            let (depth, columns) = (
                share(self.depth, UNIT, parts, task / each),
                share(self.columns, UNIT, each, task % each),
            );
            let (x, sums) =
                from_raw_parts_mut(context.thread_scratch(thread), depth.len() + columns.len())
                    .split_at_mut(depth.len());
            // A scale belongs to a row of the weight, or to a column.
            let [of_depth, of_columns] =
                if self.is_transposed { [1, 0] } else { [0, 1] }.map(|axis| scales[axis]);
            x.copy_from_slice(from_raw_parts(
                context.at(self.a).add(depth.start),
                depth.len(),
            ));
            scale(x, of_depth, depth.start);
            sums.fill(0.0);
            Sums {
                step: self,
                codes,
                x,
                first: depth.start,
                columns: columns.clone(),
                out: sums.as_mut_ptr(),
            }
            .run_on(context.isa);

            let sign = if self.ending.negate { -1.0 } else { 1.0 };
            let factor = sign * self.factor.map_or(1.0, |it| *context.at(it));
            let out = context.at(out.plus((task / each) as isize * distance));
            scale(sums, of_columns, columns.start);
            scale(sums, &[factor], 0);
            if let Some(addend) = self.addend {
                let addend = from_raw_parts(context.at(addend).add(columns.start), sums.len());
                sums.iter_mut()
                    .zip(addend)
                    .for_each(|(sum, addend)| *sum += addend);
            }
            if self.ending.relu {
                sums.iter_mut()
                    .filter(|sum| **sum < 0.0)
                    .for_each(|sum| *sum = 0.0);
            }
            from_raw_parts_mut(out.add(columns.start), sums.len()).copy_from_slice(sums);
        });
    }
}

/// One scale may stand for all.
fn scale(values: &mut [f32], scales: &[f32], first: usize) {
    match *scales {
        [1.0] => {}
        [scale] => values.iter_mut().for_each(|value| *value *= scale),
        _ => values
            .iter_mut()
            .zip(&scales[first..])
            .for_each(|(value, scale)| *value *= scale),
    }
}

/// Adds `x` times some columns of the weight, from depth `first` on, to `out`.
struct Sums<'a> {
    step: &'a Thin,
    codes: Codes<'a>,
    x: &'a [f32],
    first: usize,
    columns: Range<usize>,
    out: *mut f32,
}

runs_with_simd!(Sums<'_>);

impl Sums<'_> {
    /// Safety: the codes are those of the step's weight, and `out` has a float for each column, and then the
    /// rest of the scratch memory.
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, simd: S) {
        unsafe {
            match (self.codes, self.step.is_transposed) {
                (Codes::Halves(all), false) => self.down(
                    simd,
                    all,
                    #[inline(always)]
                    |at| Vector::of_halves(simd, at),
                ),
                (Codes::Halves(all), true) => self.along(
                    simd,
                    all,
                    #[inline(always)]
                    |at| Vector::of_halves(simd, at),
                ),
                (Codes::Bytes(all), false) => self.down(
                    simd,
                    all,
                    #[inline(always)]
                    |at| Vector::of_signed_bytes(simd, at),
                ),
                (Codes::Bytes(all), true) => self.along(
                    simd,
                    all,
                    #[inline(always)]
                    |at| Vector::of_signed_bytes(simd, at),
                ),
                (Codes::Nibbles(all), false) => self.blocks_down(simd, all),
                (Codes::Nibbles(all), true) => self.blocks_along(simd, all),
            }
        }
    }

    /// Safety: as for `run`.
    #[inline(always)]
    unsafe fn down<S: Simd, T>(&self, simd: S, all: &[T], load: impl Fn(*const T) -> Vector<S>) {
        const ROWS: usize = 4;
        let width = self.step.columns;
        for (index, x) in self.x.as_chunks::<ROWS>().0.iter().enumerate() {
            let (rows, x) = (all[(self.first + index * ROWS) * width..].as_ptr(), *x);
            for unit in self.columns.clone().step_by(UNIT) {
                fetch(
                    rows.wrapping_add(ROWS * unit).cast(),
                    ROWS * UNIT * size_of::<T>(),
                    ROWS * width * size_of::<T>(),
                );
                for turn in 0..UNIT / S::F32_LANES {
                    let column = unit + turn * S::F32_LANES;
                    let out = self.out.wrapping_add(column - self.columns.start);
                    let mut sum = unsafe { Vector::load(simd, out) };
                    for (row, &x) in x.iter().enumerate() {
                        sum = load(rows.wrapping_add(row * width + column)).mul_add(sum.of(x), sum);
                    }
                    unsafe { sum.store(out) };
                }
            }
        }
    }

    /// Safety: as for `run`.
    #[inline(always)]
    unsafe fn along<S: Simd, T>(&self, simd: S, all: &[T], load: impl Fn(*const T) -> Vector<S>) {
        for (index, column) in self.columns.clone().enumerate() {
            let (row, mut sums) = (
                all[column * self.step.depth + self.first..].as_ptr(),
                [Vector::splat(simd, 0.0); 2],
            );
            for unit in (0..self.x.len()).step_by(UNIT) {
                fetch(row.wrapping_add(unit).cast(), UNIT * size_of::<T>(), 0);
                for turn in 0..UNIT / S::F32_LANES {
                    let k = unit + turn * S::F32_LANES;
                    let x = unsafe { Vector::load(simd, self.x.as_ptr().add(k)) };
                    sums[turn % 2] = load(row.wrapping_add(k)).mul_add(x, sums[turn % 2]);
                }
            }
            unsafe { *self.out.add(index) = (sums[0] + sums[1]).total() };
        }
    }

    /// Each byte of a block has a row of its own, with a byte for every column. As the byte is `low + 16 · high`,
    /// only `high` needs taking out of it.
    /// Safety: as for `run`.
    #[inline(always)]
    unsafe fn blocks_down<S: Simd>(&self, simd: S, all: &[u8]) {
        let (width, lanes) = (self.step.columns, S::F32_LANES);
        for (index, x) in self.x.as_chunks::<BLOCK>().0.iter().enumerate() {
            let block = all[(self.first / BLOCK + index) * BLOCK_BYTES * width..].as_ptr();
            let of_high: [f32; 16] = std::array::from_fn(|k| x[k + 16] - 16.0 * x[k]);
            let centre = Vector::splat(simd, -8.0 * x.iter().sum::<f32>());
            for unit in chunks(self.columns.clone(), UNIT) {
                fetch(
                    block.wrapping_add(BLOCK_BYTES * unit.start),
                    BLOCK_BYTES * UNIT,
                    BLOCK_BYTES * width,
                );
                for column in unit.step_by(lanes) {
                    let (bytes, mut sums) = (block.wrapping_add(column), [centre.of(0.0); 4]);
                    unrolled!(k < 16, {
                        let [byte, high] =
                            unsafe { bytes_and_highs(simd, bytes.add((2 + k) * width)) };
                        sums[k % 2] = byte.mul_add(centre.of(x[k]), sums[k % 2]);
                        sums[2 + k % 2] = high.mul_add(centre.of(of_high[k]), sums[2 + k % 2]);
                    });
                    let sum = (sums[0] + sums[1]) + (sums[2] + sums[3]) + centre;
                    let out = self.out.wrapping_add(column - self.columns.start);
                    unsafe {
                        let scales = Vector::of_split_halves(simd, bytes, bytes.add(width));
                        sum.mul_add(scales, Vector::load(simd, out)).store(out);
                    }
                }
            }
        }
    }

    /// Safety: as for `run`.
    #[inline(always)]
    unsafe fn blocks_along<S: Simd>(&self, simd: S, all: &[u8]) {
        // Byte `k` of a block takes `x[k]`, its high nibble `x[k + 16] − 16 · x[k]`, and the centre of both the rest.
        let prepared = self.x.as_chunks::<BLOCK>().0.iter().map(|x| {
            let of = |term: fn(f32, f32) -> f32| std::array::from_fn(|k| term(x[k], x[k + 16]));
            [
                of(|low, _| low),
                of(|low, high| high - 16.0 * low),
                of(|low, high| -8.0 * (low + high)),
            ]
        });
        let room = unsafe { self.out.add(self.columns.len()) }.cast();
        let room: &mut [[[f32; 16]; TERMS_PER_PAIR]] =
            unsafe { from_raw_parts_mut(room, prepared.len()) };
        room.iter_mut()
            .zip(prepared)
            .for_each(|(room, terms)| *room = terms);
        let prepared = &*room;
        for (index, column) in self.columns.clone().enumerate() {
            let row = all[(column * self.step.depth + self.first) / BLOCK * BLOCK_BYTES..].as_ptr();
            fetch(row, prepared.len() * BLOCK_BYTES, 0);
            let mut total = Vector::splat(simd, 0.0);
            for (number, x) in prepared.iter().enumerate() {
                let (block, mut sum) = (row.wrapping_add(number * BLOCK_BYTES), total.of(0.0));
                for k in (0..16).step_by(S::F32_LANES) {
                    let [byte, high] = unsafe { bytes_and_highs(simd, block.add(2 + k)) };
                    let (of_byte, of_high, centre) = unsafe {
                        (
                            Vector::load(simd, x[0].as_ptr().add(k)),
                            Vector::load(simd, x[1].as_ptr().add(k)),
                            Vector::load(simd, x[2].as_ptr().add(k)),
                        )
                    };
                    let own = high.mul_add(of_high, byte.mul_add(of_byte, centre));
                    sum = if k == 0 { own } else { sum + own };
                }
                let scale = [unsafe { u16::from_le(block.cast::<u16>().read_unaligned()) }; 16];
                total = sum.mul_add(unsafe { Vector::of_halves(simd, scale.as_ptr()) }, total);
            }
            unsafe { *self.out.add(index) = total.total() };
        }
    }
}

/// Each byte, and its high nibble.
/// Safety: a byte is readable there for each lane.
#[inline(always)]
unsafe fn bytes_and_highs<S: Simd>(simd: S, from: *const u8) -> [Vector<S>; 2] {
    unsafe {
        [
            Vector::of_bytes(simd, from, 0),
            Vector::of_bytes(simd, from, 4),
        ]
    }
}

/// Asks for the bytes that lie some way after these, and `least` at least.
#[inline(always)]
fn fetch(start: *const u8, bytes: usize, least: usize) {
    for offset in (0..bytes).step_by(64) {
        lanes::fetch(start.wrapping_add(offset + least.max(THIN_FETCH_BYTES)));
    }
}
