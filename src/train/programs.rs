//! Compiles what a run needs, before any weight is allocated.

use std::path::Path;

use anyhow::{Context, Result, bail};

use super::evaluate::require_loss;
use super::memory::{options, within_memory};
use super::{Evaluator, Feed, Pass, Request};
use crate::compile::{FrozenFront, Options};
use crate::cpu::{Demand, Inference, MemoryUse, Training};
use crate::data::{self, Fitted, Set, Sets};
use crate::ir::{Graph, Id, Node, Op};
use crate::layers::{Mode, Optimizer};
use crate::model::Model;
use crate::weights::Role;

/// Past this, recomputing the frozen layers is kinder than filling the disk.
const MOST_CACHE_BYTES: u64 = 8 << 30;

/// Plans with the frozen front cut off, where it may be. If the memory limit refuses one half, the
/// whole model is planned instead, so that the limit which the refusal names is enough for all of it.
fn cut_or_whole<T>(model: &Model, plan: impl Fn(bool) -> Result<T>) -> Result<T> {
    let may_cut = model.settings.keys.get::<bool>("cache_frozen_layers")
        && model
            .weights
            .iter()
            .any(|weight| !weight.trainable && weight.role != Role::Statistic);
    match plan(may_cut) {
        Err(_) if may_cut && model.settings.memory_limit.is_some() => plan(false),
        planned => planned,
    }
}

/// The peak memory of `train`, from the model alone.
pub fn memory_use(model: &Model, threads: usize) -> Result<MemoryUse> {
    cut_or_whole(model, |may_cut| peak_memory(model, threads, may_cut))
}

fn peak_memory(model: &Model, threads: usize, may_cut: bool) -> Result<MemoryUse> {
    let (batch, options) = (
        model.settings.batch_size,
        options(model, &Fitted::default(), threads)?,
    );
    let optimizer = model.optimizer.clone().unwrap_or_default();
    let lowering = Lowering::cut(model, Mode::Train { batch }, batch, may_cut)?;
    let training = lowering.training(batch, &optimizer, &options)?.demand();
    training.check_limit(options.memory_limit)?;
    let training = training.actual;
    let Some(front) = &lowering.frozen_front else {
        return Ok(training);
    };
    let lower = |rows| Ok(front.split(&lowering.graph(rows)?, rows)?.front);
    let front = Inference::fitting(&lower, batch, &model.weights, &beside(&training, &options))?;
    front.demand().check_limit(options.memory_limit)?;
    let caching = MemoryUse {
        optimizer: training.optimizer,
        data: training.data,
        ..front.demand().actual
    };
    Ok(std::cmp::max_by_key(training, caching, MemoryUse::total))
}

/// For programs that run while the optimizer's state is in memory.
fn beside(training: &MemoryUse, options: &Options) -> Options {
    Options {
        reserved_bytes: options.reserved_bytes + training.optimizer,
        ..options.clone()
    }
}

pub struct Programs {
    pub optimizer: Optimizer,
    /// For each size that an epoch's batches come in, largest first.
    pub training: Vec<(usize, Training)>,
    pub training_feed: Feed,
    pub validation: Option<Evaluator>,
    pub test: Option<Evaluator>,
}

impl Programs {
    pub fn compile(
        model: &Model,
        sets: &Sets,
        optimizer: Optimizer,
        request: &Request,
    ) -> Result<Self> {
        let (options, folder) = (
            options(model, &sets.fitted, request.threads)?,
            &request.directory.path,
        );
        cut_or_whole(model, |may_cut| {
            let plan =
                |options: &_| Self::plan(model, sets, optimizer.clone(), options, folder, may_cut);
            within_memory(&options, plan, Self::demands)
        })
    }

    fn demands(&self) -> Vec<Demand> {
        let training = self.training.iter().map(|(_, program)| program.demand());
        let measuring = self
            .validation
            .iter()
            .chain(&self.test)
            .flat_map(Evaluator::demands);
        training
            .chain(self.training_feed.demands())
            .chain(measuring)
            .collect()
    }

    fn plan(
        model: &Model,
        sets: &Sets,
        optimizer: Optimizer,
        options: &Options,
        folder: &Path,
        may_cut: bool,
    ) -> Result<Self> {
        let (batch, samples) = (model.settings.batch_size, sets.train.len());
        let mut lowering = Lowering::cut(model, Mode::Train { batch }, samples, may_cut)?;
        let mut training = Vec::new();
        for batch in sets.train.training_rows(batch) {
            lowering.mode = Mode::Train { batch };
            if batch == 1 {
                refuse_statistics_of_one_value(model)?;
            }
            training.push((batch, lowering.training(batch, &optimizer, options)?));
        }
        lowering.mode = Mode::Train { batch };
        let largest = &training[0].1;
        let options = beside(&largest.demand().actual, options);
        // With no more rows than training takes at once, measuring never sets the peak.
        let evaluator = |lowering: Lowering, set| {
            let feed = lowering.feed(set, &options, folder)?;
            Evaluator::with_lowering(&lowering, &sets.fitted, feed, largest.rows(), &options)
        };
        // The test set is read once, so a cache would gain nothing.
        let test = |set| evaluator(Lowering::whole(model, Mode::Eval), set);
        let validation = |set| {
            evaluator(
                Lowering::cut(model, Mode::Eval, Set::len(set), may_cut)?,
                set,
            )
        };
        Ok(Self {
            training_feed: lowering.feed(&sets.train, &options, folder)?,
            validation: sets.valid.as_ref().map(validation).transpose()?,
            test: sets.test.as_ref().map(test).transpose()?,
            optimizer,
            training,
        })
    }
}

/// One value is its own mean, so such a layer would pass on only its shift, and no gradient.
fn refuse_statistics_of_one_value(model: &Model) -> Result<()> {
    let graph = model.lower(Mode::Train { batch: 1 }, 1)?;
    let has_one_value = |(_, node): &(Id, &Node)| {
        matches!(&node.op, Op::Norm { axes, .. }
            if axes.contains(&0) && axes.iter().all(|&axis| node.shape[axis] == 1))
    };
    let Some((id, _)) = graph.iter().find(has_one_value) else {
        return Ok(());
    };
    let help = match model.settings.batch_size {
        1 => "raise `batch_size`, or use layer_normalization",
        _ => {
            "an epoch's last batch has one sample; write `drop_last = true`, or change `batch_size`"
        }
    };
    let message = format!(
        "in a batch of 1, the batch normalization [{}] has one value to normalize, and cannot train",
        graph.layer_name(id)
    );
    bail!(model.settings.keys.error("batch_size", message).help(help))
}

/// A model without trainable weights, such as a frozen one under `centroid_knn`, needs none.
pub fn require_optimizer(model: &Model) -> Result<Optimizer> {
    require_loss(model)?;
    let is_frozen = model.weights.iter().all(|weight| !weight.trainable);
    let optimizer = model
        .optimizer
        .clone()
        .or(is_frozen.then(Optimizer::default));
    optimizer.with_context(|| {
        format!(
            "{} has no optimizer\nhelp: add an [Optimizer] section with `type = adam`",
            model.path.display()
        )
    })
}

/// A model's graphs for one mode: whole, or cut after the frozen layers at its front.
pub struct Lowering<'a> {
    pub model: &'a Model,
    mode: Mode,
    frozen_front: Option<FrozenFront>,
}

impl<'a> Lowering<'a> {
    pub fn whole(model: &'a Model, mode: Mode) -> Self {
        Self {
            model,
            mode,
            frozen_front: None,
        }
    }

    /// Cut, if the front's outputs for a set of that many `samples` can be kept.
    fn cut(model: &'a Model, mode: Mode, samples: usize, may_cut: bool) -> Result<Self> {
        let mut lowering = Self::whole(model, mode);
        if may_cut && (matches!(mode, Mode::Eval) || data::repeats_exactly(model)) {
            let front = FrozenFront::find(&|rows| lowering.graph(rows), &model.weights)?;
            let bytes = |front: &FrozenFront| 4 * front.sample_sizes.iter().sum::<usize>() as u64;
            lowering.frozen_front =
                front.filter(|front| bytes(front) <= MOST_CACHE_BYTES / samples as u64);
        }
        Ok(lowering)
    }

    /// For `Mode::Eval`, the labels follow the outputs, so that they need no second copy.
    fn graph(&self, rows: usize) -> Result<Graph> {
        let mut graph = self.model.lower(self.mode, rows)?;
        if matches!(self.mode, Mode::Eval) {
            let labels = graph.inputs().split_off(self.model.inputs.len());
            graph.outputs.extend(labels);
        }
        Ok(graph)
    }

    /// All that comes after the cut.
    pub fn rest(&self, rows: usize) -> Result<Graph> {
        let graph = self.graph(rows)?;
        match &self.frozen_front {
            Some(front) => Ok(front.split(&graph, rows)?.rest),
            None => Ok(graph),
        }
    }

    /// What gives `rest` its inputs.
    fn feed(&self, set: &Set, options: &Options, folder: &Path) -> Result<Feed> {
        let feed = Feed::new(set.clone());
        let Some(front) = &self.frozen_front else {
            return Ok(feed);
        };
        let (batch, specs) = (self.model.settings.batch_size, &self.model.weights);
        let lower = |rows| Ok(front.split(&self.graph(rows)?, rows)?.front);
        let front = Pass::compile(&lower, batch, set.len(), specs, options)?;
        Ok(feed.through(front, folder.to_owned()))
    }

    fn training(&self, batch: usize, optimizer: &Optimizer, options: &Options) -> Result<Training> {
        let lower = |rows| self.rest(rows);
        Training::compile(&lower, batch, optimizer, &self.model.weights, options)
    }
}
