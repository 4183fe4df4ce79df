//! One run of a model over samples of a set, with no weight changed.

use anyhow::Result;

use super::feed::Feed;
use crate::data::{Length, Loader};
use crate::engine::{Compiler, Demand, Inference, Options, Readings};
use crate::ir::Graph;
use crate::learner::Learner;
use crate::run::events::{Event, Listener, Stage};
use crate::weights::WeightSpec;

pub struct Pass {
    /// The longest first.
    lengths: Vec<Length>,
    /// One for each of those, all with the same rows.
    full: Vec<Inference>,
    /// For the samples that do not fill a batch. Without it, zeros fill theirs.
    remainder: Option<Inference>,
}

impl Pass {
    pub fn of(program: Inference) -> Self {
        Self {
            lengths: vec![None],
            full: vec![program],
            remainder: None,
        }
    }

    /// Takes `most_rows` at a time, or fewer if the memory limit needs it.
    pub fn compile(
        engine: &dyn Compiler,
        lower: &dyn Fn(usize, Length) -> Result<Graph>,
        most_rows: usize,
        (samples, lengths): (usize, Vec<Length>),
        specs: &[WeightSpec],
        options: &Options,
    ) -> Result<Self> {
        let longest = Inference::fitting(
            engine,
            &|rows| lower(rows, lengths[0]),
            most_rows.min(samples),
            specs,
            options,
        )?;
        let compile =
            |rows, length| Inference::compile(engine, &lower(rows, length)?, specs, options);
        let (rows, mut full) = (longest.rows, vec![longest]);
        for &length in &lengths[1..] {
            full.push(compile(rows, length)?);
        }
        let remainder = (samples % rows > 0)
            .then(|| compile(samples % rows, lengths[0]))
            .transpose()?;
        Ok(Self {
            lengths,
            full,
            remainder,
        })
    }

    pub fn rows(&self) -> usize {
        self.full[0].rows
    }

    /// The largest comes first.
    pub fn demands(&self) -> Vec<Demand> {
        self.full
            .iter()
            .chain(&self.remainder)
            .map(|it| it.demand)
            .collect()
    }

    /// Gives `visit` the indices of each batch's samples, and the graph's readings for it. The `loader` is
    /// of the feed's set, in batches of `rows`.
    pub fn run(
        &self,
        learner: &mut Learner,
        (feed, mut loader): (&Feed, Loader),
        stage: Stage,
        listener: Listener,
        mut visit: impl FnMut(&[usize], &Readings) -> Result<()>,
    ) -> Result<()> {
        let (mut done, samples) = (0, loader.samples_left());
        listener(Event::Pass {
            stage,
            done,
            samples,
        })?;
        while let Some(rows) = loader.advance()? {
            let remainder = self.remainder.as_ref().filter(|_| rows < self.rows());
            let chosen = loader.fit(if remainder.is_some() {
                &self.lengths[..1]
            } else {
                &self.lengths
            });
            let program = remainder.unwrap_or(&self.full[chosen]);
            let readings = learner.infer(program, &|_, slots| {
                if rows < program.rows {
                    slots.iter_mut().for_each(|slot| slot.fill(0.0));
                }
                feed.fill(&loader, 0..rows, slots)
            });
            let indices = Vec::from_iter((0..rows).map(|row| loader.sample_index(row)));
            visit(
                &indices,
                &readings.map_err(|error| feed.name_sample(&loader, error))?,
            )?;
            done += rows;
            listener(Event::Progress { done, loss: None })?;
        }
        feed.set.check_unchanged()
    }
}
