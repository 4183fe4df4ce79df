//! One run of a model over samples of a set, in order, with no weight changed.

use std::ops::Range;

use anyhow::Result;

use super::feed::Feed;
use crate::engine::{Compiler, Demand, Inference, Lower, Options, Readings};
use crate::learner::Learner;
use crate::run::events::{Event, Listener, Stage};
use crate::weights::WeightSpec;

pub struct Pass {
    pub full: Inference,
    /// For the samples that do not fill a batch. Without it, zeros fill theirs.
    pub remainder: Option<Inference>,
}

impl Pass {
    /// Takes `most_rows` at a time, or fewer if the memory limit needs it.
    pub fn compile(
        engine: &dyn Compiler,
        lower: Lower,
        most_rows: usize,
        samples: usize,
        specs: &[WeightSpec],
        options: &Options,
    ) -> Result<Self> {
        let full = Inference::fitting(engine, lower, most_rows.min(samples), specs, options)?;
        let remainder = match samples % full.rows {
            0 => None,
            rows => Some(Inference::compile(engine, &lower(rows)?, specs, options)?),
        };
        Ok(Self { full, remainder })
    }

    pub fn demands(&self) -> Vec<Demand> {
        [&self.full]
            .into_iter()
            .chain(&self.remainder)
            .map(|it| it.demand)
            .collect()
    }

    /// Gives `visit` each batch's place among those samples, and the graph's readings for it.
    pub fn run(
        &self,
        learner: &mut Learner,
        feed: &Feed,
        own: Range<usize>,
        stage: Stage,
        listener: Listener,
        mut visit: impl FnMut(Range<usize>, &Readings) -> Result<()>,
    ) -> Result<()> {
        let (mut done, samples) = (0, own.len());
        listener(Event::Pass {
            stage,
            done,
            samples,
        })?;
        let mut loader = feed.set.some_in_order(own, self.full.rows);
        while let Some(rows) = loader.advance()? {
            let remainder = self.remainder.as_ref().filter(|_| rows < self.full.rows);
            let program = remainder.unwrap_or(&self.full);
            let readings = learner.infer(program, &|_, slots| {
                if rows < program.rows {
                    slots.iter_mut().for_each(|slot| slot.fill(0.0));
                }
                feed.fill(&loader, 0..rows, slots)
            });
            visit(
                done..done + rows,
                &readings.map_err(|error| feed.name_sample(&loader, error))?,
            )?;
            done += rows;
            listener(Event::Progress { done, loss: None })?;
        }
        feed.set.check_unchanged()
    }
}
