//! The threads and memory on which programs run.

use std::fs::File;
use std::sync::Mutex;

use anyhow::{Context as _, Result};

use super::executable::Compiled;
use super::workspace::{Pages, Sums, Workspace};
use crate::engine::cpu::kernels::ThreadScratch;
use crate::engine::cpu::threads::Threads;

pub struct Resources {
    pub threads: Threads,
    pub most_threads: usize,
    thread_scratch: Pages,
    /// One for each team that can run at once.
    pub workspaces: Vec<Mutex<Workspace>>,
    /// One for each track of a split batch.
    pub sums: Vec<Mutex<Sums>>,
    pub swap_file: Option<File>,
    pub profiling: bool,
}

impl Resources {
    pub fn new(most_threads: usize) -> Result<Self> {
        Ok(Self {
            threads: Threads::new(1)?,
            most_threads,
            workspaces: Vec::new(),
            sums: Vec::new(),
            thread_scratch: Pages::new()?,
            swap_file: None,
            profiling: false,
        })
    }

    /// Gets ready for these programs. `tracks` is given for a split batch. Each plan is held to the
    /// memory limit alone, so what was set up for another number of tracks goes.
    pub fn prepare(
        &mut self,
        programs: &[&Compiled],
        tracks: Option<usize>,
    ) -> Result<ThreadScratch> {
        if self.threads.count() != self.most_threads {
            self.threads = Threads::new(self.most_threads)?;
        }
        let (sums, teams) = tracks.map_or((0, 1), |tracks| (tracks, tracks.min(self.most_threads)));
        if (self.sums.len(), self.workspaces.len()) != (sums, teams) {
            self.sums = (0..sums).map(|_| Mutex::default()).collect();
            self.workspaces = (0..teams)
                .map(|_| Ok(Workspace::new()?.into()))
                .collect::<Result<_>>()?;
        }
        if let (Some(folder), None) = (&programs[0].swap_folder, &self.swap_file) {
            let failure = || {
                format!(
                    "cannot make a swap file in {}; check fsu_path",
                    folder.display()
                )
            };
            self.swap_file = Some(tempfile::tempfile_in(folder).with_context(failure)?);
        }
        let each = programs
            .iter()
            .map(|it| it.steps.scratch.per_thread)
            .fold(0, usize::max);
        let start = self.thread_scratch.reserve(each * self.most_threads)?;
        Ok(ThreadScratch { start, each })
    }
}
