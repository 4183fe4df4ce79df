//! What a kernel needs while it runs.
#![allow(unsafe_code)]

use crate::engine::cpu::jit::{Entry, Library};
use crate::engine::cpu::simd::Isa;
use crate::engine::cpu::threads::Team;
use crate::engine::cpu::tuning::{WORTH_A_HANDOVER, WORTH_BALANCING};
use crate::program::{Storage, View};
use crate::ranks::Share;
use crate::weights::{Encoded, Store, Values};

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
    pub steps: u64,
    /// Where in the batch this run's samples start.
    pub first_row: usize,
    /// What the turns of the loops around a step add to its streams.
    pub streams: u32,
    pub share: Share,
}

/// The context of a run: each start leads to a live buffer of its size, both kinds of scratch memory
/// are as large as the steps ask, and nothing but that run uses any of it. The bounds of every view
/// were verified when the program was made, so a step that is given this stays within them.
pub struct Context<'a> {
    pub isa: Isa,
    pub library: &'a Library,
    pub threads: &'a Team,
    pub moment: Moment,
    /// The start of each buffer; null for an encoded weight.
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
    /// Safety: `entry` is of this program, and every access that its routine makes through `pointers` is in
    /// bounds.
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

    /// The matrix and its width, if the buffer is an encoded weight.
    pub fn encoded(&self, buffer: usize) -> Option<(&Encoded, usize)> {
        let Storage::Encoded(index) = self.storages[buffer] else {
            return None;
        };
        let weight = &self.store.weights[index];
        match &weight.values {
            Values::Encoded(encoded) => Some((encoded, weight.spec.matrix_shape()[1])),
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
    pub fn tasks_for(&self, cost: u64) -> usize {
        let cost = usize::try_from(cost).unwrap_or(usize::MAX);
        let threads = self.threads.count();
        let rounds = if threads == 1 {
            1
        } else {
            (cost / (threads * WORTH_BALANCING)).clamp(1, 8)
        };
        (cost / WORTH_A_HANDOVER).clamp(1, threads * rounds)
    }
}
