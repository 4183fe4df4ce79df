//! The programs of a training step, chosen for speed and to fit the memory.

use std::cell::Cell;
use std::path::PathBuf;

use anyhow::Result;

use super::executable::Executable;
use super::footprint::{Demand, Footprint, MemoryUse, budget, tidy_heap};
use super::simd::Isa;
use crate::compile::{Learner, Options, Strategy, compile_training};
use crate::ir::{Graph, Node, Op};
use crate::layers::Optimizer;
use crate::weights::WeightSpec;

/// Past this, a batch is split even with no limit: its parts are still large enough to be efficient.
const COMFORTABLE_ACTIVATIONS: u64 = 32 << 20;

pub struct Training {
    pub(super) plan: Plan,
    pub(super) batch: usize,
    pub(super) optimizer: Optimizer,
    pub(super) scales_loss: bool,
    pub(super) swap_folder: Option<PathBuf>,
    pub(super) most_threads: usize,
    demand: Demand,
}

pub(super) struct Plan {
    pub rows: usize,
    /// 0 if the batch is not split.
    pub lanes: usize,
    /// Whether a lane can have several parts, which then add to its sums.
    pub adds: bool,
    /// The whole step, or one part of a split batch.
    pub main: Executable,
    /// The last part, if it is shorter.
    pub remainder: Option<Executable>,
    /// The update that ends a split batch.
    pub update: Option<Executable>,
}

impl Plan {
    pub fn programs(&self) -> impl Iterator<Item = &Executable> {
        [&self.main]
            .into_iter()
            .chain(&self.remainder)
            .chain(&self.update)
    }
}

struct Planner<'a> {
    lower: &'a dyn Fn(usize) -> Result<Graph>,
    batch: usize,
    learner: Learner<'a>,
    options: &'a Options,
    isa: Isa,
    /// The most memory that compiling has taken so far. A plan that is dropped has had its peak too.
    peak: Cell<u64>,
}

/// Whether the activations are large, and not just because a long recurrence has many small steps.
fn is_worth_splitting((plan, footprint): &(Plan, Footprint)) -> bool {
    const SMALLEST_AVERAGE_STEP: u64 = 128 << 10;
    footprint.planned().activations
        > COMFORTABLE_ACTIVATIONS.max(SMALLEST_AVERAGE_STEP * plan.main.steps.outer_count() as u64)
}

impl Planner<'_> {
    fn plan(&self, strategy: Strategy) -> Result<(Plan, Footprint)> {
        let Self {
            lower,
            batch,
            ref learner,
            options,
            isa,
            ref peak,
        } = *self;
        let build = |graph: Graph| {
            Executable::new(
                compile_training(graph, learner.weights, options, strategy)?,
                isa,
            )
        };
        tidy_heap(options);
        let rows = strategy.rows;
        let plan = if rows == batch {
            Plan {
                rows,
                lanes: 0,
                adds: false,
                main: build(learner.step(lower(rows)?)?)?,
                remainder: None,
                update: None,
            }
        } else {
            let lanes = strategy.lanes;
            let adds = lanes * rows < batch;
            let part = learner.part(lower(rows)?, adds)?;
            let update = Some(build(learner.apply_sums(&part, lanes)?)?);
            let remainder = (batch % rows > 0)
                .then(|| build(learner.part(lower(batch % rows)?, adds)?))
                .transpose()?;
            Plan {
                rows,
                lanes,
                adds,
                main: build(part)?,
                remainder,
                update,
            }
        };
        let trained: u64 = learner
            .weights
            .iter()
            .filter(|spec| spec.trainable)
            .map(|spec| 4 * spec.size() as u64)
            .sum();
        let copies = learner.optimizer.state_names().len() + plan.lanes;
        let mut footprint = Footprint::new(
            &plan.programs().collect::<Vec<_>>(),
            learner.weights,
            trained * copies as u64,
            strategy.lanes,
            options,
        );
        peak.set(peak.get().max(footprint.while_compiling));
        footprint.while_compiling = peak.get();
        Ok((plan, footprint))
    }

    /// The first way that fits: side by side, as it is, split, recomputed, then both. Failing that, the smallest.
    fn choose(&self, budget: u64) -> Result<(Plan, Footprint)> {
        // What changes stored values in the forward pass, such as batch statistics, couples the samples.
        let forward = (self.lower)(self.batch)?;
        let spans_samples =
            |node: &Node| matches!(&node.op, Op::Norm { axes, .. } if axes.contains(&0));
        let separable = forward.updates.is_empty()
            && !forward.nodes.iter().any(spans_samples)
            && self.batch > 1;
        // Lanes would write over each other in a swap file.
        let fastest = Strategy::side_by_side(&forward, self.batch)
            .filter(|_| separable && self.options.swap_folder.is_none());
        drop(forward);
        if let Some(strategy) = fastest
            && let planned = self.plan(strategy)?
            && planned.1.planned().total() <= budget
        {
            return Ok(planned);
        }
        let splits = Strategy::splits(self.batch).take(if separable { usize::MAX } else { 1 });
        let both = Strategy::recomputations(1).filter(|_| separable);
        let mut strategies = splits
            .chain(Strategy::recomputations(self.batch))
            .chain(both)
            .peekable();
        let mut smallest: Option<(Strategy, MemoryUse)> = None;
        while let Some(strategy) = strategies.next() {
            let mut best = self.plan(strategy)?;
            let total = |(_, footprint): &(Plan, Footprint)| footprint.planned().total();
            if total(&best) > budget {
                if smallest.is_none_or(|(_, memory)| total(&best) < memory.total()) {
                    smallest = Some((strategy, best.1.planned()));
                }
                continue;
            }
            while is_worth_splitting(&best)
                && let Some(strategy) = strategies.next_if(|strategy| strategy.recompute.is_none())
            {
                // Each part reads all the weights again, so it must save a good share of the total.
                let finer = self.plan(strategy)?;
                if total(&finer) > total(&best) / 5 * 4 {
                    break;
                }
                best = finer;
            }
            return Ok(best);
        }
        let (strategy, _) = smallest.expect("the whole batch is always tried");
        self.plan(strategy)
    }
}

impl Training {
    /// `lower` gives the forward graph for that many rows of the batch. If no plan fits the memory,
    /// this gives the smallest; check its `demand`.
    pub fn compile(
        lower: &dyn Fn(usize) -> Result<Graph>,
        batch: usize,
        optimizer: &Optimizer,
        weights: &[WeightSpec],
        options: &Options,
    ) -> Result<Self> {
        Self::compile_as(
            lower,
            batch,
            optimizer,
            weights,
            options,
            Isa::detect()?,
            None,
        )
    }

    /// With a given instruction set, and perhaps a given strategy.
    pub(super) fn compile_as(
        lower: &dyn Fn(usize) -> Result<Graph>,
        batch: usize,
        optimizer: &Optimizer,
        weights: &[WeightSpec],
        options: &Options,
        isa: Isa,
        strategy: Option<Strategy>,
    ) -> Result<Self> {
        let learner = Learner {
            optimizer,
            weights,
            loss_scaling: options.half_activations,
        };
        let (planner, budget) = (
            Planner {
                lower,
                batch,
                learner,
                options,
                isa,
                peak: Cell::new(0),
            },
            budget(options),
        );
        let (plan, footprint) =
            strategy.map_or_else(|| planner.choose(budget), |strategy| planner.plan(strategy))?;
        tidy_heap(options);
        let most_threads = footprint.threads_within(budget);
        tracing::debug!(
            "{} of {batch} samples at a time, in {} steps from {} ops, with {isa:?}",
            plan.rows,
            plan.main.steps.count(),
            plan.main.nodes
        );
        Ok(Self {
            plan,
            batch,
            optimizer: optimizer.clone(),
            scales_loss: options.half_activations,
            swap_folder: options.swap_folder.clone(),
            most_threads,
            demand: footprint.demand(options.threads.min(most_threads)),
        })
    }

    /// The most samples in one part of the batch.
    pub fn rows(&self) -> usize {
        self.plan.rows
    }

    pub fn demand(&self) -> Demand {
        self.demand
    }
}
