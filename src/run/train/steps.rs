//! The training steps of one epoch. On a device, each is started before the one before it has ended.

use std::collections::VecDeque;

use anyhow::Result;

use super::programs::Programs;
use crate::data::{Epoch, Loader};
use crate::engine::Training;
use crate::learner::Learner;

/// One that runs, and one that waits behind it.
const MOST_STARTED: u64 = 2;

pub struct Steps {
    /// Its first batch is the first whose step has not ended.
    epoch: Epoch,
    loader: Loader,
    /// The rows of each step that has been started.
    started: VecDeque<usize>,
}

pub struct Taken {
    pub rows: usize,
    pub loss: f32,
}

/// The program for the loader's current batch, which has so many rows.
fn fitting<'a>(programs: &'a Programs, loader: &mut Loader, rows: usize) -> &'a Training {
    let Programs {
        training, lengths, ..
    } = programs;
    match rows == training[0].batch {
        true => &training[loader.fit(lengths)],
        false => &training[lengths.len() + loader.fit(&lengths[..1])],
    }
}

impl Steps {
    pub fn new(programs: &Programs, epoch: Epoch) -> Self {
        Self {
            loader: programs.feed.set.epoch(epoch),
            epoch,
            started: VecDeque::new(),
        }
    }

    pub fn tokens_in(&self, samples: usize) -> Option<u64> {
        self.loader.tokens_in(samples)
    }

    /// Ends the next step. No more than `allowed` are begun, that one included, so with 0 it only ends
    /// those that have been started.
    pub fn next(
        &mut self,
        learner: &mut Learner,
        programs: &Programs,
        allowed: u64,
    ) -> Result<Option<Taken>> {
        let Programs {
            feed, optimizer, ..
        } = programs;
        while learner.works_ahead(&programs.training[0])
            && (self.started.len() as u64) < allowed.min(MOST_STARTED)
            && let Some(rows) = self.loader.advance()?
        {
            let training = fitting(programs, &mut self.loader, rows);
            learner.start(training, optimizer, &|rows, slots| {
                feed.fill(&self.loader, rows, slots)
            })?;
            self.started.push_back(rows);
        }
        if let Some(rows) = self.started.pop_front() {
            if let Some(loss) = learner.finish()? {
                self.epoch.first_batch += 1;
                return Ok(Some(Taken { rows, loss }));
            }
            // Nothing has changed since before that batch, so it is read again.
            *self = Self::new(programs, self.epoch);
        }
        let Some(rows) = (allowed > 0)
            .then(|| self.loader.advance())
            .transpose()?
            .flatten()
        else {
            return Ok(None);
        };
        let training = fitting(programs, &mut self.loader, rows);
        let loss = learner.train(training, optimizer, &|rows, slots| {
            feed.fill(&self.loader, rows, slots)
        });
        let loss = loss.map_err(|error| feed.name_sample(&self.loader, error))?;
        self.epoch.first_batch += 1;
        Ok(Some(Taken { rows, loss }))
    }
}
