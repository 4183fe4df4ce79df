//! The threads and memory on which programs run.

use std::fs::File;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context as _, Result};

use super::context::ThreadScratch;
use super::threads::Threads;
use super::workspace::{Pages, Sums, Workspace};

pub struct Engine {
    pub(super) threads: Threads,
    thread_scratch: Pages,
    /// One for each team that can run at once.
    pub(super) workspaces: Vec<Mutex<Workspace>>,
    /// One for each lane of a split batch.
    pub(super) sums: Vec<Mutex<Sums>>,
    pub(super) swap_file: Option<File>,
    pub(super) profiling: bool,
}

/// A panic on any thread ends the process, so poison means nothing.
pub(super) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn unshared<T>(mutex: &mut Mutex<T>) -> &mut T {
    mutex.get_mut().unwrap_or_else(PoisonError::into_inner)
}

impl Engine {
    pub fn new(threads: usize) -> Result<Self> {
        Ok(Self {
            threads: Threads::new(threads)?,
            workspaces: Vec::new(),
            sums: Vec::new(),
            thread_scratch: Pages::new()?,
            swap_file: None,
            profiling: false,
        })
    }

    /// From now on, every step that runs is timed.
    pub fn start_profile(&mut self) {
        self.profiling = true;
    }

    /// Lets threads go if the memory limit has no room for their scratch memory.
    pub(super) fn limit_threads(&mut self, most: usize) -> Result<()> {
        if self.threads.count() > most {
            self.threads = Threads::new(most)?;
        }
        Ok(())
    }

    pub(super) fn open_swap_file(&mut self, folder: &Path) -> Result<()> {
        if self.swap_file.is_none() {
            let file = tempfile::tempfile_in(folder).with_context(|| {
                format!(
                    "cannot make a swap file in {}; check fsu_path",
                    folder.display()
                )
            })?;
            self.swap_file = Some(file);
        }
        Ok(())
    }

    /// Gives every thread so many floats.
    pub(super) fn reserve_scratch(&mut self, each: usize) -> Result<ThreadScratch> {
        Ok(ThreadScratch {
            start: self.thread_scratch.reserve(each * self.threads.count())?,
            each,
        })
    }

    /// A batch that is not split has no lanes. Each program is held to the memory limit alone, so
    /// what was set up for another number of lanes goes.
    pub(super) fn open_lanes(&mut self, lanes: usize) -> Result<()> {
        let teams = lanes.clamp(1, self.threads.count());
        if (self.sums.len(), self.workspaces.len()) != (lanes, teams) {
            self.sums = (0..lanes).map(|_| Mutex::default()).collect();
            self.workspaces = (0..teams)
                .map(|_| Ok(Workspace::new()?.into()))
                .collect::<Result<_>>()?;
        }
        Ok(())
    }
}
