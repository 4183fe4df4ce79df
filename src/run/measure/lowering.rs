//! A model's graphs for one mode and one set: whole, or cut after the frozen layers at its front.

use std::io::{BufWriter, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::Mutex;

use anyhow::{Context, Result};

use super::feed::Feed;
use super::memory::with_precision;
use super::pass::Pass;
use crate::data::{self, Length, Set};
use crate::engine::{Compiler, Options, Planner, Training};
use crate::graph::FrozenFront;
use crate::ir::Graph;
use crate::layers::{Mode, Optimizer};
use crate::learner::Learner;
use crate::model::Model;
use crate::run::events::{Listener, Stage};

/// Past this, recomputing the frozen layers is kinder than filling the disk.
const MOST_CACHE_BYTES: u64 = 8 << 30;

pub struct Lowering<'a> {
    pub engine: &'a dyn Compiler,
    pub model: &'a Model,
    pub mode: Mode,
    /// The labels that come as classes.
    classes: &'a [usize],
    frozen_front: Option<FrozenFront>,
}

impl<'a> Lowering<'a> {
    pub fn whole(
        engine: &'a dyn Compiler,
        model: &'a Model,
        mode: Mode,
        classes: &'a [usize],
    ) -> Self {
        Self {
            engine,
            model,
            mode,
            classes,
            frozen_front: None,
        }
    }

    /// Cut, if the front's outputs for a set of that many `samples` can be kept.
    pub fn cut(mut self, samples: usize, may_cut: bool) -> Result<Self> {
        if may_cut && (self.mode == Mode::Eval || data::repeats_exactly(self.model)) {
            let cost = self.engine.target().flops_per_cached_value;
            let find = |length| {
                FrozenFront::find(&|rows| self.graph(rows, length), &self.model.weights, cost)
            };
            let mut front = find(None)?;
            // Texts of any length must leave values of one size.
            if let Some(tokens) = self
                .model
                .tokens
                .filter(|it| it.takes_any_length && front.is_some())
            {
                let of_shorter = find(Some(tokens.length.div_ceil(2)))?.map(|it| it.sample_sizes);
                front = front.filter(|it| Some(&it.sample_sizes) == of_shorter.as_ref());
            }
            let bytes = |front: &FrozenFront| 4 * front.sample_sizes.iter().sum::<usize>() as u64;
            self.frozen_front =
                front.filter(|front| bytes(front) <= MOST_CACHE_BYTES / samples as u64);
        }
        Ok(self)
    }

    fn graph(&self, rows: usize, length: Length) -> Result<Graph> {
        self.model
            .lower_with_classes(self.mode, rows, self.classes, length)
    }

    /// Those that `rest` needs for this set.
    pub fn lengths(&self, set: &Set) -> Vec<Length> {
        match self.frozen_front {
            Some(_) => vec![None],
            None => set.buckets(self.model.settings.batch_size),
        }
    }

    /// All that comes after the cut.
    pub fn rest(&self, rows: usize, length: Length) -> Result<Graph> {
        let graph = self.graph(rows, length)?;
        match &self.frozen_front {
            Some(front) => Ok(front.split(&graph, rows)?.rest),
            None => Ok(graph),
        }
    }

    /// What gives `rest` its inputs for a set, or else for one batch, if there is a cut.
    pub fn front(&self, set: Option<&Set>, options: &Options) -> Result<Option<Front>> {
        let Some(front) = &self.frozen_front else {
            return Ok(None);
        };
        let (batch, specs) = (self.model.settings.batch_size, &self.model.weights);
        let lower = |rows, length| Ok(front.split(&self.graph(rows, length)?, rows)?.front);
        let samples = set.map_or((batch, vec![None]), |set| (set.len(), set.buckets(batch)));
        let options = &match self.mode {
            Mode::Train { .. } => with_precision(self.model, options),
            _ => options.clone(),
        };
        Ok(Some(Front(Pass::compile(
            self.engine,
            &lower,
            batch,
            samples,
            specs,
            options,
        )?)))
    }

    pub fn training(
        &self,
        batch: usize,
        length: Length,
        optimizer: &Optimizer,
        options: &Options,
    ) -> Result<Training> {
        Planner::new(
            self.engine,
            &|rows| self.rest(rows, length),
            batch,
            optimizer,
            &self.model.weights,
            &with_precision(self.model, options),
        )
        .choose()
    }
}

/// The frozen layers.
pub struct Front(pub Pass);

impl Front {
    /// Runs them over the feed's set, and has it give their outputs from then on, from a file in
    /// `folder`. The order is fixed, so that a resumed run computes the same bits.
    pub fn cache(
        self,
        feed: &mut Feed,
        folder: &Path,
        learner: &mut Learner,
        listener: Listener,
    ) -> Result<()> {
        let failure = || {
            format!(
                "cannot keep the frozen layers' outputs in {} \
                 (`cache_frozen_layers = false` in [Model] does without)",
                folder.display()
            )
        };
        let mut file = BufWriter::new(tempfile::tempfile_in(folder).with_context(failure)?);
        let stage = Stage::CachingFrozenLayers;
        let (loader, mut next) = (
            feed.set.some_in_any_order(0..feed.set.len(), self.0.rows()),
            0,
        );
        self.0.run(
            learner,
            (feed, loader),
            stage,
            listener,
            |samples, readings| {
                let sample_bytes = readings
                    .outputs
                    .iter()
                    .map(|it| size_of_val(*it) / samples.len())
                    .sum::<usize>() as u64;
                for (row, &index) in samples.iter().enumerate() {
                    if std::mem::replace(&mut next, index + 1) != index {
                        file.seek(SeekFrom::Start(index as u64 * sample_bytes))
                            .with_context(failure)?;
                    }
                    for output in &readings.outputs {
                        let size = output.len() / samples.len();
                        let values = bytemuck::cast_slice(&output[row * size..][..size]);
                        file.write_all(values).with_context(failure)?;
                    }
                }
                Ok(())
            },
        )?;
        feed.cache = Some(Mutex::new(file.into_inner().with_context(failure)?));
        Ok(())
    }
}
