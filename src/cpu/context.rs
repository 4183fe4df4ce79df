//! What a kernel needs while it runs.
#![allow(unsafe_code)]

use super::routine::{Entry, Library};
use super::simd::Isa;
use super::threads::Team;
use crate::compile::{Storage, View};
use crate::weights::{Packed, Store, Values};

/// The start of a view.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place {
    pub buffer: usize,
    pub offset: usize,
}

impl Place {
    #[inline]
    pub fn plus(self, floats: isize) -> Self {
        Self {
            offset: self.offset.wrapping_add_signed(floats),
            ..self
        }
    }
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

/// Where the scratch memory of every thread is.
#[derive(Clone, Copy)]
pub struct ThreadScratch {
    pub start: *mut f32,
    pub each: usize,
}

// A thread uses only its own part.
unsafe impl Sync for ThreadScratch {}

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
    pub threads: &'a Team,
    pub moment: Moment,
    /// The start of each buffer; null for a packed weight.
    pub starts: &'a [*mut f32],
    pub storages: &'a [Storage],
    pub store: &'a Store,
    /// What the tasks of a step share.
    pub scratch: *mut f32,
    pub thread_scratch: ThreadScratch,
}

// Tasks use the pointers for disjoint writes only, and never the pool.
unsafe impl Sync for Context<'_> {}

impl Context<'_> {
    #[inline(always)]
    pub fn at(&self, place: impl Into<Place>) -> *mut f32 {
        let place = place.into();
        self.starts[place.buffer].wrapping_add(place.offset)
    }

    /// `frame` is the start of the thread's scratch memory.
    #[inline(always)]
    pub unsafe fn call<const N: usize>(
        &self,
        entry: &Entry,
        frame: *mut f32,
        pointers: [*const f32; N],
    ) {
        unsafe {
            frame.cast::<[*const f32; N]>().write(pointers);
            self.library.call(entry, frame);
        }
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
        self.thread_scratch
            .start
            .wrapping_add(thread * self.thread_scratch.each)
    }

    /// How many tasks to cut a step into, given its cost in rough units of one float operation.
    /// Large steps get several per thread, so that one slow thread does not hold up the rest.
    pub fn tasks_for(&self, cost: usize) -> usize {
        const WORTH_A_HANDOVER: usize = 100_000;
        const WORTH_BALANCING: usize = 1_500_000;
        let threads = self.threads.count();
        let rounds = if threads == 1 {
            1
        } else {
            (cost / (threads * WORTH_BALANCING)).clamp(1, 8)
        };
        (cost / WORTH_A_HANDOVER).clamp(1, threads * rounds)
    }
}
