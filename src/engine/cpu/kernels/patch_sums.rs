//! For each filter, adds up one patch from every pooling window, weighted by that window's gradient.
#![allow(unsafe_code)]

use std::ops::Range;

use pulp::Simd;

use super::context::Context;
use super::offsets::{chunks, share};
use crate::engine::cpu::rewrites::PatchSums;
use crate::engine::cpu::simd::{Vector, runs_with_simd};
use crate::engine::cpu::tuning::CACHED_WINDOWS;

/// Each vector of sums also needs a general register, for its place in the patch.
const MOST_VECTORS: usize = 10;

/// Safety: `context` is that of the run which this step belongs to.
pub unsafe fn add_patches(step: &PatchSums, context: &Context) {
    let filters = step.out.shape[0];
    let tasks = context
        .tasks_for(2 * step.flops())
        .min(filters)
        .min(context.threads.count());
    context.threads.run(tasks, &|task, _| {
        Task {
            step,
            context,
            filters: share(filters, 1, tasks, task),
        }
        .run_on(context.isa)
    });
}

struct Task<'a> {
    step: &'a PatchSums,
    context: &'a Context<'a>,
    filters: Range<usize>,
}

runs_with_simd!(Task<'_>);

/// Some windows, and some vectors of their patches.
struct Block {
    windows: Range<usize>,
    /// Each vector's offset in a patch, and in a filter's sums.
    places: [(isize, isize); MOST_VECTORS],
}

impl Task<'_> {
    /// Safety: its pointers are those of a step, and no other task has its filters.
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, simd: S) {
        let PatchSums {
            patch,
            gradient,
            out,
            ..
        } = self.step;
        let per_row = patch.shape[1].div_ceil(S::F32_LANES);
        let vectors = patch.shape[0] * per_row;
        for windows in chunks(0..gradient.size() / out.shape[0], CACHED_WINDOWS) {
            for vectors in chunks(0..vectors, vectors.div_ceil(vectors.div_ceil(MOST_VECTORS))) {
                let places = std::array::from_fn(|index| {
                    let vector = vectors.start + index;
                    let (row, column) = (
                        (vector / per_row) as isize,
                        (vector % per_row * S::F32_LANES) as isize,
                    );
                    (
                        row * patch.strides[0] + column,
                        row * out.strides[1] + column,
                    )
                });
                let block = Block {
                    windows: windows.clone(),
                    places,
                };
                macro_rules! by_count {
                    ($($count:literal)*) => {
                        match vectors.len() {
                            $($count => unsafe { self.add::<S, $count>(simd, &block) },)*
                            _ => unsafe { self.add::<S, MOST_VECTORS>(simd, &block) },
                        }
                    };
                }
                by_count!(1 2 3 4 5 6 7 8 9);
            }
        }
    }

    /// It reads and writes whole vectors; nothing uses the lanes beyond a patch's row.
    /// Safety: as for `run`, and `VECTORS` whole vectors of each patch of the block are readable.
    #[inline(always)]
    #[expect(
        clippy::needless_range_loop,
        reason = "plain indices keep the sums in registers"
    )]
    unsafe fn add<S: Simd, const VECTORS: usize>(&self, simd: S, block: &Block) {
        let PatchSums {
            patch,
            starts,
            gradient,
            out,
            ..
        } = self.step;
        let (filters, [starts, gradient]) = (
            out.shape[0],
            [starts, gradient].map(|view| self.context.at(view)),
        );
        let origin = self
            .context
            .at(patch)
            .wrapping_sub(PatchSums::ORIGIN.to_bits() as usize);
        let origins: [_; VECTORS] =
            std::array::from_fn(|index| origin.wrapping_offset(block.places[index].0));
        for filter in self.filters.clone() {
            let own = self
                .context
                .at(out)
                .wrapping_offset(filter as isize * out.strides[0]);
            let mut sums = [Vector::splat(simd, 0.0); VECTORS];
            let mut index = block.windows.start * filters + filter;
            while index < block.windows.end * filters {
                unsafe {
                    let (start, weight) = (
                        (*starts.add(index)).to_bits() as usize,
                        Vector::splat(simd, *gradient.add(index)),
                    );
                    for vector in 0..VECTORS {
                        sums[vector] = weight.mul_add(
                            Vector::load(simd, origins[vector].wrapping_add(start)),
                            sums[vector],
                        );
                    }
                }
                index += filters;
            }
            for vector in 0..VECTORS {
                let (mut sum, (_, offset)) = (sums[vector], block.places[vector]);
                unsafe {
                    if block.windows.start > 0 {
                        sum = sum + Vector::load(simd, own.offset(offset));
                    }
                    sum.store(own.offset(offset));
                }
            }
        }
    }
}
