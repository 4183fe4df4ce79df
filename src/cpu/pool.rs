//! Pooling and its gradient, a vector of channels at a time.
#![allow(unsafe_code)]

use std::ops::Range;

use pulp::Simd;

use super::context::Context;
use super::offsets::share;
use super::simd::{Vector, runs_with_simd};
use crate::compile::{Pool, View};
use crate::ir::Pooling;

fn pooled(step: &Pool) -> &View {
    step.gradient.as_ref().unwrap_or(&step.out)
}

pub fn flops(step: &Pool) -> usize {
    pooled(step).size() * step.window.size[0] * step.window.size[1]
}

pub unsafe fn run(step: &Pool, context: &Context) {
    let samples = step.image.shape[0];
    let tasks = context.tasks_for(16 * flops(step)).min(samples);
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
    fn at(self, y: usize, x: usize, channel: usize) -> *mut f32 {
        self.0
            .wrapping_offset(y as isize * self.1 + x as isize * self.2 + channel as isize)
    }
}

impl Task<'_> {
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, simd: S) {
        let Pool {
            kind,
            window,
            ref image,
            ref gradient,
            ref out,
        } = *self.step;
        let (shape, channels, zero) = (
            &pooled(self.step).shape,
            image.shape[3],
            Vector::splat(simd, 0.0),
        );
        let covered = |axis: usize, output: usize| {
            let start = output * window.stride[axis];
            let end = start + window.size[axis] - window.pad_before[axis];
            start.saturating_sub(window.pad_before[axis])..end.min(image.shape[axis + 1])
        };
        // Where windows tile the image exactly, each gradient is written once and needs no clearing.
        let tiled = (0..2).all(|axis| {
            window.stride[axis] == window.size[axis]
                && covered(axis, shape[axis + 1] - 1).end == image.shape[axis + 1]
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
            let (source, target, incoming) =
                (plane(image), plane(out), gradient.as_ref().map(plane));
            if incoming.is_some() && !tiled {
                for y in 0..image.shape[1] {
                    (0..image.shape[2])
                        .for_each(|x| unsafe { target.at(y, x, 0).write_bytes(0, channels) });
                }
            }
            for row in 0..shape[1] {
                let rows = covered(0, row);
                for column in 0..shape[2] {
                    let columns = covered(1, column);
                    let fraction = zero.of(1.0 / (rows.len() * columns.len()) as f32);
                    for channel in (0..channels).step_by(S::F32_LANES) {
                        let count = channels - channel;
                        let mut result = if kind == Pooling::Max {
                            zero.of(f32::NEG_INFINITY)
                        } else {
                            zero
                        };
                        if kind == Pooling::Max || incoming.is_none() {
                            for y in rows.clone() {
                                for x in columns.clone() {
                                    let value = unsafe {
                                        Vector::load_some(simd, source.at(y, x, channel), count)
                                    };
                                    result = if kind == Pooling::Max {
                                        value.at_least(result)
                                    } else {
                                        result + value
                                    };
                                }
                            }
                        }
                        let Some(incoming) = incoming else {
                            let result = if kind == Pooling::Max {
                                result
                            } else {
                                result * fraction
                            };
                            unsafe { result.store_some(target.at(row, column, channel), count) };
                            continue;
                        };
                        let mut unclaimed = unsafe {
                            Vector::load_some(simd, incoming.at(row, column, channel), count)
                        };
                        for y in rows.clone() {
                            for x in columns.clone() {
                                unsafe {
                                    let mut part = unclaimed * fraction;
                                    if kind == Pooling::Max {
                                        let value = Vector::load_some(
                                            simd,
                                            source.at(y, x, channel),
                                            count,
                                        );
                                        (part, unclaimed) = (
                                            value.if_equal(result, unclaimed, zero),
                                            value.if_equal(result, zero, unclaimed),
                                        );
                                    }
                                    let place = target.at(y, x, channel);
                                    if tiled {
                                        part
                                    } else {
                                        part + Vector::load_some(simd, place, count)
                                    }
                                    .store_some(place, count);
                                }
                            }
                        }
                    }
                }
            }
        }
    }
}
