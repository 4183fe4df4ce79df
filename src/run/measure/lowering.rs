//! A model's graphs for one mode and one set: whole, or cut after the frozen layers at its front.

use std::io::{BufWriter, Write};
use std::path::Path;
use std::sync::Mutex;

use anyhow::{Context, Result};

use super::feed::Feed;
use super::pass::Pass;
use crate::data;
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
            let front = FrozenFront::find(&|rows| self.graph(rows), &self.model.weights, cost)?;
            let bytes = |front: &FrozenFront| 4 * front.sample_sizes.iter().sum::<usize>() as u64;
            self.frozen_front =
                front.filter(|front| bytes(front) <= MOST_CACHE_BYTES / samples as u64);
        }
        Ok(self)
    }

    fn graph(&self, rows: usize) -> Result<Graph> {
        self.model.lower_with_classes(self.mode, rows, self.classes)
    }

    /// All that comes after the cut.
    pub fn rest(&self, rows: usize) -> Result<Graph> {
        let graph = self.graph(rows)?;
        match &self.frozen_front {
            Some(front) => Ok(front.split(&graph, rows)?.rest),
            None => Ok(graph),
        }
    }

    /// What gives `rest` its inputs for that many samples, if there is a cut.
    pub fn front(&self, samples: usize, options: &Options) -> Result<Option<Front>> {
        let Some(front) = &self.frozen_front else {
            return Ok(None);
        };
        let (batch, specs) = (self.model.settings.batch_size, &self.model.weights);
        let lower = |rows| Ok(front.split(&self.graph(rows)?, rows)?.front);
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
        optimizer: &Optimizer,
        options: &Options,
    ) -> Result<Training> {
        Planner::new(
            self.engine,
            &|rows| self.rest(rows),
            batch,
            optimizer,
            &self.model.weights,
            options,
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
        self.0.run(
            learner,
            feed,
            0..feed.set.len(),
            stage,
            listener,
            |samples, readings| {
                for row in 0..samples.len() {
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
