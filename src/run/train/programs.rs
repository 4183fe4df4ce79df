//! Compiles what a run needs, before any weight is allocated.

use anyhow::{Context, Result, bail};

use crate::data::{self, Length, Set, Sets, Split};
use crate::engine::{Compiler, Demand, MemoryUse, Options, Training, within_memory};
use crate::graph::{Samples, samples_in};
use crate::ir::{Id, Node, Op};
use crate::layers::{Mode, OF_MODEL, Optimizer};
use crate::model::Model;
use crate::ranks::Ranks;
use crate::run::keys::RUN;
use crate::run::measure::{Evaluator, Feed, Front, Lowering, require_loss};
use crate::weights::Role;

/// Plans with the frozen front cut off, where it may be. If the memory limit refuses one half, the
/// whole model is planned instead, so that the limit which the refusal names is enough for all of it.
fn cut_or_whole<T>(model: &Model, plan: impl Fn(bool) -> Result<T>) -> Result<T> {
    let may_cut = model.settings.keys.get(RUN.cache_frozen_layers)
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
pub fn memory_use(engine: &dyn Compiler, model: &Model, options: &Options) -> Result<MemoryUse> {
    cut_or_whole(model, |may_cut| {
        peak_memory(engine, model, options, may_cut)
    })
}

fn peak_memory(
    engine: &dyn Compiler,
    model: &Model,
    options: &Options,
    may_cut: bool,
) -> Result<MemoryUse> {
    let (batch, classes) = (model.settings.batch_size, data::usual_class_labels(model));
    let optimizer = model.optimizer.clone().unwrap_or_default();
    let lowering =
        Lowering::whole(engine, model, Mode::Train { batch }, &classes).cut(batch, may_cut)?;
    let training = lowering.training(batch, None, &optimizer, options)?.demand;
    training.check_limit(options)?;
    let training = training.actual;
    let Some(Front(front)) = lowering.front(None, &beside(training.optimizer, options))? else {
        return Ok(training);
    };
    let front = front.demands()[0];
    front.check_limit(options)?;
    let caching = MemoryUse {
        optimizer: training.optimizer,
        data: training.data,
        ..front.actual
    };
    Ok(std::cmp::max_by_key(training, caching, MemoryUse::total))
}

/// For programs that run while the optimizer's state is in memory.
pub fn beside(optimizer_bytes: u64, options: &Options) -> Options {
    Options {
        reserved_bytes: options.reserved_bytes + optimizer_bytes,
        ..options.clone()
    }
}

pub struct Programs {
    pub optimizer: Optimizer,
    /// For a whole batch at each of `lengths`, and then for any shorter batch.
    pub training: Vec<Training>,
    pub lengths: Vec<Length>,
    pub feed: Feed,
    /// Until it has run.
    pub front: Option<Front>,
    pub validation: Option<Evaluator>,
    /// For the best weights, on the first rank alone. Without it, `validation` measures them.
    pub last: Option<(Split, Evaluator)>,
}

impl Programs {
    pub fn compile(
        engine: &dyn Compiler,
        model: &Model,
        sets: &Sets,
        options: &Options,
    ) -> Result<Self> {
        cut_or_whole(model, |may_cut| {
            // Any sample may come to any rank, so each would have to cache them all.
            let may_cut = may_cut && options.ranks.is_alone();
            within_memory(
                options,
                |options| Self::plan(engine, model, sets, options, may_cut),
                Self::demands,
            )
        })
    }

    fn demands(&self) -> Vec<Demand> {
        let measuring = self
            .validation
            .iter()
            .chain(self.last.iter().map(|(_, it)| it))
            .flat_map(Evaluator::demands);
        let caching = self.front.iter().flat_map(|front| front.0.demands());
        self.training
            .iter()
            .map(|it| it.demand)
            .chain(caching)
            .chain(measuring)
            .collect()
    }

    fn plan(
        engine: &dyn Compiler,
        model: &Model,
        sets: &Sets,
        options: &Options,
        may_cut: bool,
    ) -> Result<Self> {
        let (batch, samples) = (model.settings.batch_size, sets.train.len());
        let (optimizer, feed) = (require_optimizer(model)?, Feed::new(&sets.train));
        let mut lowering =
            Lowering::whole(engine, model, Mode::Train { batch }, &feed.set.class_labels)
                .cut(samples, may_cut)?;
        let (mut training, lengths) = (Vec::new(), lowering.lengths(&sets.train));
        for batch in sets.train.training_rows(batch) {
            lowering.mode = Mode::Train { batch };
            refuse_statistics_of_one_value(model, batch)?;
            for &length in if training.is_empty() {
                &lengths
            } else {
                &lengths[..1]
            } {
                training.push(lowering.training(batch, length, &optimizer, options)?);
            }
        }
        lowering.mode = Mode::Train { batch };
        let options = beside(training[0].demand.actual.optimizer, options);
        // With no more rows than training takes at once, measuring never sets the peak.
        let rows = training[0].strategy.rows;
        let evaluator = |set: &Set, may_cut, ranks| {
            let options = Options {
                ranks,
                ..options.clone()
            };
            Evaluator::new(engine, model, &sets.fitted, set, rows, may_cut, &options)
        };
        let shared = sets.valid.as_ref().filter(|_| !options.ranks.is_alone());
        let last = sets
            .test
            .as_ref()
            .map(|set| (Split::Test, set))
            .or(shared.map(|set| (Split::Valid, set)));
        Ok(Self {
            front: lowering.front(Some(&sets.train), &options)?,
            validation: sets
                .valid
                .as_ref()
                .map(|set| evaluator(set, may_cut, options.ranks))
                .transpose()?,
            // That set is read once, so a cache would gain nothing.
            last: last
                .map(|(split, set)| evaluator(set, false, Ranks::default()).map(|it| (split, it)))
                .transpose()?,
            optimizer,
            training,
            lengths,
            feed,
        })
    }
}

/// One value is its own mean, so such a layer would pass on only its shift, and no gradient.
pub fn refuse_statistics_of_one_value(model: &Model, batch: usize) -> Result<()> {
    if batch > 1 {
        return Ok(());
    }
    let graph = model.lower(Mode::Train { batch }, batch)?;
    let has_one_value = |((_, node), samples): &((Id, &Node), Samples)| matches!((&node.op, samples), (Op::Norm { axes, .. }, Samples::Coupled) if axes.iter().all(|&axis| node.shape[axis] == 1));
    let Some(((id, _), _)) = graph.iter().zip(samples_in(&graph)).find(has_one_value) else {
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
    bail!(
        model
            .settings
            .keys
            .error(OF_MODEL.batch_size, message)
            .help(help)
    )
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
