//! What a kernel needs while it runs.
#![allow(unsafe_code)]

use super::routine::Library;
use super::simd::Isa;
use super::threads::Threads;
use crate::compile::{Storage, View};
use crate::weights::{Packed, Store, Values};

/// The start of a view.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place {
    pub buffer: usize,
    pub offset: usize,
}

impl From<&View> for Place {
    fn from(view: &View) -> Self {
        Self {
            buffer: view.buffer,
            offset: view.offset,
        }
    }
}

/// Scratch memory, in floats.
#[derive(Clone, Copy, Default)]
pub struct Scratch {
    pub per_thread: usize,
    pub shared: usize,
}

/// What `Op::Random` depends on.
#[derive(Clone, Copy, Default)]
pub struct Moment {
    pub seed: u64,
    pub step: u64,
    /// Where in the batch this run's samples start.
    pub first_row: usize,
}

pub struct Context<'a> {
    pub isa: Isa,
    pub library: &'a Library,
    pub threads: &'a Threads,
    pub moment: Moment,
    /// The start of each buffer; null for a packed weight.
    pub starts: &'a [*mut f32],
    pub storages: &'a [Storage],
    pub store: &'a Store,
    /// The shared part, then each thread's.
    pub scratch: *mut f32,
    pub scratch_sizes: Scratch,
}

// Tasks use the pointers for disjoint writes only, and never the pool.
unsafe impl Sync for Context<'_> {}

impl Context<'_> {
    #[inline(always)]
    pub fn at(&self, place: impl Into<Place>) -> *mut f32 {
        let place = place.into();
        self.starts[place.buffer].wrapping_add(place.offset)
    }

    /// The matrix and its width, if the buffer is a packed weight.
    pub fn packed(&self, buffer: usize) -> Option<(&Packed, usize)> {
        let Storage::Packed(index) = self.storages[buffer] else {
            return None;
        };
        let weight = &self.store.weights[index];
        match &weight.values {
            Values::Packed(packed) => Some((packed, weight.spec.matrix_shape()[1])),
            Values::Float(_) => None,
        }
    }

    pub fn thread_scratch(&self, thread: usize) -> *mut f32 {
        self.scratch
            .wrapping_add(self.scratch_sizes.shared + thread * self.scratch_sizes.per_thread)
    }

    /// How many tasks to cut a step into, given its cost in rough units of one float operation.
    /// Large steps get several per thread, so that one slow thread does not hold up the rest.
    pub fn tasks_for(&self, cost: usize) -> usize {
        const WORTH_A_HANDOVER: usize = 100_000;
        const WORTH_BALANCING: usize = 4_000_000;
        let threads = self.threads.count();
        let rounds = if threads == 1 {
            1
        } else {
            (cost / (threads * WORTH_BALANCING)).clamp(1, 4)
        };
        (cost / WORTH_A_HANDOVER).clamp(1, threads * rounds)
    }
}
