//! How a tile lies in a view, and moving it between there and a register.
#![allow(unsafe_code)]

use pulp::Simd;

use crate::cpu::offsets::Offsets;
use crate::cpu::simd::Vector;

/// Runs of `length` elements that are `stride` apart; that is 0 or 1.
pub struct Pattern {
    starts: Box<[isize]>,
    length: usize,
    stride: usize,
}

impl Pattern {
    pub fn new(tile: &Offsets, lanes: usize) -> Self {
        let (length, stride) = match tile.run() {
            (length, stride @ (0 | 1)) if length >= lanes || length == tile.count() => {
                (length, stride as usize)
            }
            _ => (1, 1),
        };
        let starts = (0..tile.count())
            .step_by(length)
            .map(|index| tile.at(index))
            .collect();
        Self {
            starts,
            length,
            stride,
        }
    }

    /// Where each block of the tile starts, if every block is contiguous in memory.
    pub fn blocks(&self, block: usize) -> Option<Box<[isize]>> {
        let whole =
            self.stride == 1 && (self.starts.len() == 1 || self.length.is_multiple_of(block));
        let within = |&start: &isize| {
            (0..self.length)
                .step_by(block)
                .map(move |at| start + at as isize)
        };
        whole.then(|| self.starts.iter().flat_map(within).collect())
    }

    pub fn is_contiguous(&self) -> bool {
        self.starts.len() == 1 && self.stride == 1
    }

    /// Whether most of the tile is in the tile's worth of memory from its start.
    pub fn is_nearly_contiguous(&self) -> bool {
        let span = self.starts.last().map_or(0, |last| last.unsigned_abs());
        self.stride == 1 && self.length > 1 && span <= (self.starts.len() - 1) * self.length * 3 / 2
    }

    /// Whether every block of the tile covers the same memory.
    pub fn repeats_every(&self, block: usize) -> bool {
        let is_periodic = |period: usize| {
            self.starts
                .iter()
                .zip(self.starts.iter().skip(period))
                .all(|(a, b)| a == b)
        };
        if self.stride == 0 {
            is_periodic(1)
        } else {
            block.is_multiple_of(self.length) && is_periodic(block / self.length)
        }
    }

    /// For the first `count` elements: each run's offset in memory and in the register, and its length.
    #[inline(always)]
    fn runs(&self, count: usize) -> impl Iterator<Item = (isize, usize, usize)> {
        let length = self.length;
        self.starts
            .iter()
            .zip((0..count).step_by(length))
            .map(move |(&start, at)| (start, at, length.min(count - at)))
    }

    #[inline(always)]
    pub unsafe fn load<S: Simd>(
        &self,
        simd: S,
        memory: *const f32,
        register: *mut f32,
        count: usize,
    ) {
        unsafe {
            if self.length == 1 {
                for (at, &start) in self.starts[..count].iter().enumerate() {
                    *register.add(at) = *memory.offset(start);
                }
            } else if self.stride == 1 {
                for (start, at, length) in self.runs(count) {
                    copy(simd, memory.offset(start), register.add(at), length);
                }
            } else {
                // A register has room past its end, and the next run overwrites any excess.
                for (start, at, length) in self.runs(count) {
                    let value = Vector::splat(simd, *memory.offset(start));
                    for lane in (0..length).step_by(S::F32_LANES) {
                        value.store(register.add(at + lane));
                    }
                }
            }
        }
    }

    #[inline(always)]
    pub unsafe fn store<S: Simd>(
        &self,
        simd: S,
        register: *const f32,
        memory: *mut f32,
        count: usize,
    ) {
        unsafe {
            if self.length == 1 {
                for (at, &start) in self.starts[..count].iter().enumerate() {
                    *memory.offset(start) = *register.add(at);
                }
            } else {
                for (start, at, length) in self.runs(count) {
                    copy(simd, register.add(at), memory.offset(start), length);
                }
            }
        }
    }

    /// Adds the register to memory, or with `MAX` keeps the larger values.
    #[inline(always)]
    pub unsafe fn fold<S: Simd, const MAX: bool>(
        &self,
        simd: S,
        register: *const f32,
        memory: *mut f32,
        count: usize,
    ) {
        let lanes = S::F32_LANES;
        for (start, at, length) in self.runs(count) {
            let whole = length / lanes * lanes;
            unsafe {
                let (from, to) = (register.add(at), memory.offset(start));
                if self.stride == 1 {
                    for lane in (0..whole).step_by(lanes) {
                        combine::<S, MAX>(
                            Vector::load(simd, from.add(lane)),
                            Vector::load(simd, to.add(lane)),
                        )
                        .store(to.add(lane));
                    }
                } else if whole > 0 {
                    let mut total = Vector::load(simd, from);
                    for lane in (lanes..whole).step_by(lanes) {
                        total = combine::<S, MAX>(Vector::load(simd, from.add(lane)), total);
                    }
                    *to = if MAX {
                        simd.reduce_max_f32s(total.1).max(*to)
                    } else {
                        simd.reduce_sum_f32s(total.1) + *to
                    };
                }
                for lane in whole..length {
                    let (value, to) = (*from.add(lane), to.add(lane * self.stride));
                    *to = if MAX { value.max(*to) } else { value + *to };
                }
            }
        }
    }
}

#[inline(always)]
fn combine<S: Simd, const MAX: bool>(a: Vector<S>, b: Vector<S>) -> Vector<S> {
    if MAX { a.at_least(b) } else { a + b }
}

/// Cheaper than `memcpy` on the short runs of a tile. The last vector overlaps the one before.
#[inline(always)]
unsafe fn copy<S: Simd>(simd: S, from: *const f32, to: *mut f32, length: usize) {
    let lanes = S::F32_LANES;
    unsafe {
        if length < lanes {
            return Vector::load_some(simd, from, length).store_some(to, length);
        }
        let mut at = 0;
        while at + 2 * lanes <= length {
            let pair = (
                Vector::load(simd, from.add(at)),
                Vector::load(simd, from.add(at + lanes)),
            );
            pair.0.store(to.add(at));
            pair.1.store(to.add(at + lanes));
            at += 2 * lanes;
        }
        if at + lanes < length {
            Vector::load(simd, from.add(at)).store(to.add(at));
        }
        if at < length {
            Vector::load(simd, from.add(length - lanes)).store(to.add(length - lanes));
        }
    }
}
