//! A thread pool for steps that last microseconds.
//!
//! Each thread starts on its own share of a step's tasks, the same share at every step, so data
//! stays in its cache; then it helps the others. A thread that the system has put aside delays a
//! step only if it holds a task.
#![allow(unsafe_code)]

use std::any::Any;
use std::cell::UnsafeCell;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{self, JoinHandle, Thread};

use anyhow::{Context, Result};

use super::float_mode::FloatMode;
use super::tuning::{SPINS, YIELDS};

/// Takes the task's number and the thread's.
type Work<'a> = dyn Fn(usize, usize) + Sync + 'a;

#[derive(Default)]
#[repr(align(128))]
struct Alone<T>(T);

type Panic = Box<dyn Any + Send>;

/// Threads that share each step. The first of them leads.
pub struct Team {
    /// Only read by a thread that holds an unfinished task, and only written when there is none.
    work: Alone<UnsafeCell<*const Work<'static>>>,
    /// For each thread, its next task in the high half and the end of its share in the low half.
    shares: Vec<Alone<AtomicU64>>,
    /// The tasks that the other threads have ever finished.
    finished: Alone<AtomicU64>,
    /// Each thread, once it has gone to sleep, and whether it sleeps now.
    sleepers: Vec<Alone<(OnceLock<Thread>, AtomicBool)>>,
    closing: Alone<AtomicBool>,
    /// What a task has panicked with, for the leader to go on with once no task runs.
    panic: Alone<(AtomicBool, Mutex<Option<Panic>>)>,
    /// The threads that have joined so far.
    members: Alone<AtomicUsize>,
    /// The number of the thread that leads.
    leader: usize,
}

unsafe impl Send for Team {}
unsafe impl Sync for Team {}

pub struct Threads {
    team: Arc<Team>,
    helpers: Vec<JoinHandle<()>>,
}

impl Threads {
    /// The caller is one of the `count`.
    pub fn new(count: usize) -> Result<Self> {
        let mut threads = Self {
            team: Team::new(count.max(1), count.max(1), 0).into(),
            helpers: Vec::new(),
        };
        for index in 1..count {
            let team = threads.team.clone();
            let helper = thread::Builder::new().spawn(move || team.serve(index, index));
            threads.helpers.push(
                helper.with_context(|| format!("cannot start {count} threads; lower --threads"))?,
            );
        }
        Ok(threads)
    }
}

impl Deref for Threads {
    type Target = Team;

    fn deref(&self) -> &Team {
        &self.team
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.team.close();
        for helper in self.helpers.drain(..) {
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

impl Team {
    fn new(room: usize, members: usize, leader: usize) -> Self {
        let nothing: &Work = &|_, _| {};
        Self {
            work: Alone(UnsafeCell::new(nothing)),
            shares: (0..room).map(|_| Alone::default()).collect(),
            finished: Alone::default(),
            sleepers: (0..room).map(|_| Alone::default()).collect(),
            closing: Alone::default(),
            panic: Alone::default(),
            members: Alone(members.into()),
            leader,
        }
    }

    /// That thread and no other.
    pub fn alone(thread: usize) -> Self {
        Self::new(0, 1, thread)
    }

    /// It can grow between two calls.
    pub fn count(&self) -> usize {
        self.members.0.load(Relaxed)
    }

    pub fn leader(&self) -> usize {
        self.leader
    }

    /// Calls `work` once for each task, and returns when all are done. It must not be nested.
    pub fn run(&self, tasks: usize, work: &Work) {
        let members = self.count();
        if tasks <= 1 || members == 1 {
            return (0..tasks).for_each(|task| work(task, self.leader));
        }
        let before = self.finished.0.load(Acquire);
        unsafe { *self.work.0.get() = std::mem::transmute::<&Work, *const Work<'static>>(work) };
        let bound = |thread: usize| (tasks * thread).div_ceil(members) as u64;
        for (thread, share) in self.shares[..members].iter().enumerate().rev() {
            share
                .0
                .store((bound(thread) << 32) | bound(thread + 1), SeqCst);
        }
        self.wake();
        let others = tasks as u64 - self.take_tasks(0, self.leader);
        let mut waited = 0;
        while self.finished.0.load(Acquire) - before < others {
            pause(&mut waited);
        }
        let Alone((has_panicked, payload)) = &self.panic;
        if has_panicked.load(Acquire)
            && let Some(payload) = payload.lock().ok().and_then(|mut it| it.take())
        {
            resume_unwind(payload);
        }
    }

    /// Gives each job to a team of its own, which threads with no job left join. `work` also gets a
    /// number below both the jobs and the threads, which no other running job has.
    pub fn run_apart(&self, jobs: usize, work: &(dyn Fn(usize, usize, &Team) + Sync)) {
        if jobs == 1 {
            return work(0, 0, self);
        }
        let threads = self.count();
        let claimed: Vec<_> = (0..jobs).map(|_| AtomicBool::new(false)).collect();
        let teams: Vec<_> = (0..jobs).map(|_| OnceLock::new()).collect();
        self.run(threads, &|task, thread| {
            let mut outcome = Ok(());
            // A thread takes the same jobs at every step, if it can.
            let first = (jobs * task).div_ceil(threads);
            for job in (first..first + jobs)
                .map(|job| job % jobs)
                .filter(|&job| !claimed[job].swap(true, Relaxed))
            {
                let team = teams[job].get_or_init(|| Team::new(threads, 1, thread));
                // Other threads wait for every job to start and to end, so a panic must wait too.
                let own = if threads <= jobs { task } else { job };
                outcome = outcome.and(catch_unwind(AssertUnwindSafe(|| work(job, own, team))));
                team.close();
            }
            let open = || {
                teams
                    .iter()
                    .map(OnceLock::wait)
                    .filter(|team| !team.closing.0.load(Acquire))
            };
            while let Some(team) = open().min_by_key(|team| team.count()) {
                team.serve(team.members.0.fetch_add(1, Relaxed), thread);
            }
            outcome.unwrap_or_else(|payload| resume_unwind(payload));
        });
    }

    fn wake(&self) {
        for Alone((thread, sleeps)) in &self.sleepers {
            if sleeps.load(SeqCst)
                && let Some(thread) = thread.get()
            {
                thread.unpark();
            }
        }
    }

    fn close(&self) {
        self.closing.0.store(true, SeqCst);
        self.wake();
    }

    /// Returns how many it ran.
    fn take_tasks(&self, member: usize, thread: usize) -> u64 {
        let mut done = 0;
        let (earlier, later) = self.shares.split_at(member);
        for (index, share) in later.iter().chain(earlier).enumerate() {
            // Help goes to the end of a share, so that its owner keeps the same data as at the last step.
            let take = |share: u64| {
                if index == 0 {
                    share + (1 << 32)
                } else {
                    share - 1
                }
            };
            while let Ok(taken) = share.0.fetch_update(AcqRel, Acquire, |share| {
                has_task(share).then(|| take(share))
            }) {
                let work = unsafe { &**self.work.0.get() };
                let task = if index == 0 {
                    taken >> 32
                } else {
                    (taken - 1) & u64::from(u32::MAX)
                };
                // Unwinding would leave the other threads waiting, or working on a dead stack frame.
                if let Err(payload) = catch_unwind(AssertUnwindSafe(|| work(task as usize, thread)))
                {
                    *self
                        .panic
                        .0
                        .1
                        .lock()
                        .unwrap_or_else(PoisonError::into_inner) = Some(payload);
                    self.panic.0.0.store(true, Release);
                }
                done += 1;
            }
        }
        done
    }

    fn serve(&self, member: usize, thread: usize) {
        let _flush = FloatMode::flushing();
        let called = || has_task(self.shares[member].0.load(SeqCst));
        let closing = || self.closing.0.load(SeqCst);
        let mut waited = 0;
        while !closing() {
            if called() {
                self.finished
                    .0
                    .fetch_add(self.take_tasks(member, thread), Release);
                waited = 0;
            } else if waited < SPINS + YIELDS {
                pause(&mut waited);
            } else {
                let Alone((handle, sleeps)) = &self.sleepers[member];
                handle.get_or_init(thread::current);
                sleeps.store(true, SeqCst);
                if !called() && !closing() {
                    thread::park();
                }
                sleeps.store(false, SeqCst);
                waited = 0;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_in_any_task_reaches_the_caller_and_leaves_the_team_working() {
        let team = Threads::new(3).unwrap();
        for bad in 0..6 {
            let fail = |task| assert_ne!(task, bad);
            let plain = || team.run(6, &|task, _| fail(task));
            let nested = || {
                team.run_apart(2, &|job, _, team| {
                    team.run(3, &|task, _| fail(3 * job + task))
                })
            };
            assert!(catch_unwind(AssertUnwindSafe(plain)).is_err());
            assert!(catch_unwind(AssertUnwindSafe(nested)).is_err());
            let done = AtomicUsize::new(0);
            team.run(9, &|_, _| _ = done.fetch_add(1, Relaxed));
            assert_eq!(done.into_inner(), 9);
        }
    }
}
