//! A thread pool for steps that last microseconds.
//!
//! Each thread starts on its own share of a step's tasks, the same share at every step, so data
//! stays in its cache; then it helps the others. A thread that the system has put aside delays a
//! step only if it holds a task.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};

use super::simd::FlushSubnormals;

/// A waiting thread spins this often, then yields this often, then sleeps.
const SPINS: u32 = 2_000;
const YIELDS: u32 = 2_000;

/// Takes the task's number and the thread's.
type Work<'a> = dyn Fn(usize, usize) + Sync + 'a;

#[derive(Default)]
#[repr(align(128))]
struct Alone<T>(T);

struct Shared {
    /// Only read by a thread that holds an unfinished task, and only written when there is none.
    work: Alone<UnsafeCell<*const Work<'static>>>,
    /// For each thread, its next task in the high half and the end of its share in the low half.
    shares: Vec<Alone<AtomicU64>>,
    /// The tasks that the other threads have ever finished.
    finished: Alone<AtomicU64>,
    sleeping: Vec<Alone<AtomicBool>>,
    closing: Alone<AtomicBool>,
}

unsafe impl Send for Shared {}
unsafe impl Sync for Shared {}

pub struct Threads {
    shared: Arc<Shared>,
    helpers: Vec<JoinHandle<()>>,
}

impl Threads {
    /// The caller is one of the `count`.
    pub fn new(count: usize) -> Result<Self> {
        let nothing: &Work = &|_, _| {};
        let shared = Arc::new(Shared {
            work: Alone(UnsafeCell::new(nothing)),
            shares: (0..count.max(1)).map(|_| Alone::default()).collect(),
            finished: Alone::default(),
            sleeping: (0..count).map(|_| Alone::default()).collect(),
            closing: Alone::default(),
        });
        let mut threads = Self {
            shared,
            helpers: Vec::new(),
        };
        for index in 1..count {
            let shared = threads.shared.clone();
            let helper = thread::Builder::new().spawn(move || shared.serve(index));
            threads.helpers.push(
                helper.with_context(|| format!("cannot start {count} threads; lower --threads"))?,
            );
        }
        Ok(threads)
    }

    pub fn count(&self) -> usize {
        self.helpers.len() + 1
    }

    /// Calls `work` once for each task, and returns when all are done. It must not be nested.
    pub fn run(&self, tasks: usize, work: &Work) {
        if tasks <= 1 || self.helpers.is_empty() {
            return (0..tasks).for_each(|task| work(task, 0));
        }
        let shared = &*self.shared;
        let before = shared.finished.0.load(Acquire);
        unsafe { *shared.work.0.get() = std::mem::transmute::<&Work, *const Work<'static>>(work) };
        let bound = |thread: usize| (tasks * thread).div_ceil(self.count()) as u64;
        for (thread, share) in shared.shares.iter().enumerate().rev() {
            share
                .0
                .store((bound(thread) << 32) | bound(thread + 1), SeqCst);
        }
        for (helper, sleeping) in self.helpers.iter().zip(&shared.sleeping[1..]) {
            if sleeping.0.load(SeqCst) {
                helper.thread().unpark();
            }
        }
        let others = tasks as u64 - shared.take_tasks(0);
        let mut waited = 0;
        while shared.finished.0.load(Acquire) - before < others {
            pause(&mut waited);
        }
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.shared.closing.0.store(true, SeqCst);
        for helper in self.helpers.drain(..) {
            helper.thread().unpark();
            let _ = helper.join();
        }
    }
}

fn has_task(share: u64) -> bool {
    share >> 32 < share & u64::from(u32::MAX)
}

fn pause(waited: &mut u32) {
    *waited = waited.saturating_add(1);
    if *waited < SPINS {
        std::hint::spin_loop()
    } else {
        thread::yield_now()
    }
}

impl Shared {
    /// Returns how many it ran.
    fn take_tasks(&self, thread: usize) -> u64 {
        let mut done = 0;
        let (earlier, later) = self.shares.split_at(thread);
        for share in later.iter().chain(earlier) {
            while let Ok(taken) = share.0.fetch_update(AcqRel, Acquire, |share| {
                has_task(share).then_some(share + (1 << 32))
            }) {
                let work = unsafe { &**self.work.0.get() };
                // Unwinding would leave the other threads waiting, or working on a dead stack frame.
                if catch_unwind(AssertUnwindSafe(|| work((taken >> 32) as usize, thread))).is_err()
                {
                    std::process::abort();
                }
                done += 1;
            }
        }
        done
    }

    fn serve(&self, thread: usize) {
        let _flush = FlushSubnormals::new();
        let called = || has_task(self.shares[thread].0.load(SeqCst));
        let mut waited = 0;
        while !self.closing.0.load(Acquire) {
            if called() {
                self.finished.0.fetch_add(self.take_tasks(thread), Release);
                waited = 0;
            } else if waited < SPINS + YIELDS {
                pause(&mut waited);
            } else {
                self.sleeping[thread].0.store(true, SeqCst);
                if !called() {
                    thread::park();
                }
                self.sleeping[thread].0.store(false, SeqCst);
                waited = 0;
            }
        }
    }
}
