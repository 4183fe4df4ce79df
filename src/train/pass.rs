//! One run of a model over every sample of a set, in order, with no weight changed.

use std::ops::Range;

use anyhow::Result;

use super::memory::within_memory;
use super::{Event, Feed, Listener, Stage};
use crate::compile::Options;
use crate::cpu::{Demand, Engine, Inference};
use crate::ir::Graph;
use crate::weights::{Store, WeightSpec};

pub struct Pass {
    full: Inference,
    /// For the samples that do not fill a batch.
    remainder: Option<Inference>,
}

impl Pass {
    /// Takes `most_rows` at a time, or fewer if the memory limit needs it.
    pub fn compile(
        lower: &dyn Fn(usize) -> Result<Graph>,
        most_rows: usize,
        samples: usize,
        specs: &[WeightSpec],
        options: &Options,
    ) -> Result<Self> {
        let full = Inference::fitting(lower, most_rows.min(samples), specs, options)?;
        let remainder = match samples % full.rows() {
            0 => None,
            rows => Some(Inference::compile(&lower(rows)?, specs, options)?),
        };
        Ok(Self { full, remainder })
    }

    /// For a command that runs no other program. It refuses what the memory has no room for.
    pub fn alone(compile: impl Fn(&Options) -> Result<Self>, options: &Options) -> Result<Self> {
        within_memory(options, compile, |pass| pass.demands().collect())
    }

    pub(super) fn demands(&self) -> impl Iterator<Item = Demand> {
        [&self.full]
            .into_iter()
            .chain(&self.remainder)
            .map(Inference::demand)
    }

    /// Gives `visit` each batch's place in the set, and the graph's outputs for it.
    pub fn run(
        &self,
        engine: &mut Engine,
        store: &Store,
        feed: &Feed,
        stage: Stage,
        listener: Listener,
        mut visit: impl FnMut(Range<usize>, &[&[f32]]) -> Result<()>,
    ) -> Result<()> {
        let (mut done, samples) = (0, feed.set.len());
        listener(Event::Pass {
            stage,
            done,
            samples,
        })?;
        let mut loader = feed.set.in_order(self.full.rows());
        while let Some(rows) = loader.advance()? {
            let remainder = self.remainder.as_ref().filter(|_| rows < self.full.rows());
            let program = remainder.unwrap_or(&self.full);
            let outputs = engine
                .infer(program, store, &mut |rows, slots| {
                    feed.fill(&loader, rows, slots)
                })
                .map_err(|error| feed.name_sample(&loader, error))?;
            visit(done..done + rows, &outputs)?;
            done += rows;
            listener(Event::Progress { done, loss: None })?;
        }
        feed.set.check_unchanged()
    }
}
