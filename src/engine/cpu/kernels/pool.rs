//! Pooling and its gradient, a vector of channels at a time.
#![allow(unsafe_code)]

use std::ops::Range;

use pulp::Simd;

use super::context::Context;
use super::offsets::share;
use crate::engine::cpu::rewrites::Pool;
use crate::engine::cpu::simd::{Vector, runs_with_simd};
use crate::engine::cpu::tuning::MOVE_COST;
use crate::ir::Pooling;
use crate::program::View;

/// Safety: `context` is that of the run which this step belongs to.
pub unsafe fn pool(step: &Pool, context: &Context) {
    let samples = step.image.shape[0];
    let tasks = context.tasks_for(MOVE_COST * step.flops()).min(samples);
    context.threads.run(tasks, &|task, _| {
        Task {
            step,
            context,
            samples: share(samples, 1, tasks, task),
        }
        .run_on(context.isa)
    });
}

struct Task<'a> {
    step: &'a Pool,
    context: &'a Context<'a>,
    samples: Range<usize>,
}

runs_with_simd!(Task<'_>);

/// One sample of a view.
#[derive(Clone, Copy)]
struct Plane(*mut f32, isize, isize);

impl Plane {
    #[inline(always)]
    fn from(self, y: usize, x: usize) -> Self {
        Self(
            self.0
                .wrapping_offset(y as isize * self.1 + x as isize * self.2),
            self.1,
            self.2,
        )
    }
}

/// The pixels under one window, and where its result or gradient is.
#[derive(Clone, Copy)]
struct Patch {
    source: Plane,
    /// The patch's own part of the image's gradient; or, going forward, the result.
    target: Plane,
    incoming: *const f32,
    size: [usize; 2],
    /// Whether its gradient is added to what is there.
    overlaps: bool,
}

impl Task<'_> {
    /// Safety: its views are those of a step, and no other task has its samples.
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, simd: S) {
        unsafe {
            match (self.step.kind, self.step.gradient.is_some()) {
                (Pooling::Max, false) => self.windows::<S, true, false>(simd),
                (Pooling::Max, true) => self.windows::<S, true, true>(simd),
                (Pooling::Average, false) => self.windows::<S, false, false>(simd),
                (Pooling::Average, true) => self.windows::<S, false, true>(simd),
            }
        }
    }

    /// Safety: as for `run`.
    #[inline(always)]
    unsafe fn windows<S: Simd, const MAX: bool, const BACKWARD: bool>(&self, simd: S) {
        let Pool {
            window,
            ref image,
            ref out,
            ..
        } = *self.step;
        let (shape, channels) = (&self.step.pooled().shape, image.shape[3]);
        let size = [image.shape[1], image.shape[2]];
        let covered = |axis: usize, output: usize| {
            let start = output * window.stride[axis];
            let end = start + window.size[axis] - window.pad_before[axis];
            start.saturating_sub(window.pad_before[axis])..end.min(size[axis])
        };
        // Where windows tile the image exactly, each gradient is written once and needs no clearing.
        let overlaps = (0..2).any(|axis| {
            window.stride[axis] != window.size[axis]
                || covered(axis, shape[axis + 1] - 1).end != size[axis]
        });
        for sample in self.samples.clone() {
            let plane = |view: &View| {
                Plane(
                    self.context
                        .at(view)
                        .wrapping_offset(sample as isize * view.strides[0]),
                    view.strides[1],
                    view.strides[2],
                )
            };
            let (source, target, pooled) = (plane(image), plane(out), plane(self.step.pooled()));
            if BACKWARD && overlaps {
                for y in 0..size[0] {
                    (0..size[1])
                        .for_each(|x| unsafe { target.from(y, x).0.write_bytes(0, channels) });
                }
            }
            for row in 0..shape[1] {
                let rows = covered(0, row);
                for column in 0..shape[2] {
                    let columns = covered(1, column);
                    let patch = Patch {
                        source: source.from(rows.start, columns.start),
                        target: if BACKWARD {
                            target.from(rows.start, columns.start)
                        } else {
                            target.from(row, column)
                        },
                        incoming: pooled.from(row, column).0,
                        size: [rows.len(), columns.len()],
                        overlaps,
                    };
                    unsafe { patch.channels::<S, MAX, BACKWARD>(simd, channels) };
                }
            }
        }
    }
}

impl Patch {
    /// Safety: each of its planes holds these channels at every place of the window.
    #[inline(always)]
    unsafe fn channels<S: Simd, const MAX: bool, const BACKWARD: bool>(
        self,
        simd: S,
        channels: usize,
    ) {
        let (zero, [height, width]) = (Vector::splat(simd, 0.0), self.size);
        let fraction = zero.of(1.0 / (height * width) as f32);
        for channel in (0..channels).step_by(S::F32_LANES) {
            let count = channels - channel;
            let at = |plane: Plane, y: usize, x: usize| plane.from(y, x).0.wrapping_add(channel);
            let mut result = if MAX {
                zero.of(f32::NEG_INFINITY)
            } else {
                zero
            };
            unsafe {
                for y in 0..height {
                    for x in 0..width {
                        let value = Vector::load_some(simd, at(self.source, y, x), count);
                        result = if MAX {
                            value.at_least(result)
                        } else {
                            result + value
                        };
                    }
                }
                if !BACKWARD {
                    if MAX { result } else { result * fraction }
                        .store_some(at(self.target, 0, 0), count);
                    continue;
                }
                let mut unclaimed = Vector::load_some(simd, self.incoming.add(channel), count);
                for y in 0..height {
                    for x in 0..width {
                        let mut part = unclaimed * fraction;
                        if MAX {
                            let value = Vector::load_some(simd, at(self.source, y, x), count);
                            (part, unclaimed) = (
                                value.if_equal(result, unclaimed, zero),
                                value.if_equal(result, zero, unclaimed),
                            );
                        }
                        let place = at(self.target, y, x);
                        if self.overlaps {
                            part + Vector::load_some(simd, place, count)
                        } else {
                            part
                        }
                        .store_some(place, count);
                    }
                }
            }
        }
    }
}
