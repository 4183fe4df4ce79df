//! The programs of a training step, chosen for speed and to fit the memory.

use std::cell::Cell;

use anyhow::Result;

use super::footprint::{Demand, Footprint, budget, tidy_heap};
use super::inference::Lower;
use super::interface::{Compiler, Plan, Split};
use super::options::Options;
use super::strategy::Strategy;
use crate::diagnostic::Failure;
use crate::graph::{Descent, Watch, couples_samples};
use crate::layers::Optimizer;
use crate::ranks::Share;
use crate::weights::WeightSpec;

pub struct Training {
    pub plan: Plan,
    pub strategy: Strategy,
    pub batch: usize,
    pub share: Share,
    pub scales_loss: bool,
    pub integer_inputs: Vec<usize>,
    pub demand: Demand,
}

pub struct Planner<'a> {
    engine: &'a dyn Compiler,
    lower: Lower<'a>,
    batch: usize,
    share: Share,
    descent: Descent<'a>,
    options: &'a Options,
    /// The most memory that compiling has taken so far. A plan that is dropped has had its peak too.
    peak: Cell<u64>,
}

impl<'a> Planner<'a> {
    /// `lower` gives the forward graph for any part of the batch.
    pub fn new(
        engine: &'a dyn Compiler,
        lower: Lower<'a>,
        batch: usize,
        optimizer: &'a Optimizer,
        weights: &'a [WeightSpec],
        options: &'a Options,
    ) -> Self {
        let descent = Descent {
            optimizer,
            weights,
            loss_scaling: options.half_activations,
            thin_rows: engine.target().thin_rows,
            looping: engine.target().looping,
            over_ranks: !options.ranks.is_alone(),
        };
        Self {
            engine,
            lower,
            batch,
            share: Share::new(options.ranks, batch),
            descent,
            options,
            peak: Cell::new(0),
        }
    }

    /// `watch` sees the program that does most of the work.
    pub fn plan(&self, strategy: Strategy, watch: &Watch) -> Result<Training> {
        let (
            Strategy {
                rows,
                tracks,
                recompute,
            },
            unwatched,
        ) = (strategy, &Watch::default());
        let (batch, mut descent, options) = (self.share.rows, self.descent, self.options);
        if recompute.is_some() {
            descent.looping = descent.looping.forgetting();
        }
        let compile = |graph, watch| {
            self.engine
                .compile(graph, descent.weights, options, recompute, watch)
        };
        tidy_heap(options);
        let forward = (self.lower)(rows)?;
        let integer_inputs = forward.integer_inputs();
        let mut copies = descent.optimizer.state_names().len();
        let plan = if rows == batch {
            Plan::Whole(compile(descent.whole(forward, watch)?, watch)?)
        } else {
            let adds = tracks * rows < batch;
            let part = descent.part(forward, adds, watch)?;
            let shorter = |rows| {
                compile(
                    descent.part((self.lower)(rows)?, adds, unwatched)?,
                    unwatched,
                )
            };
            copies += tracks;
            Plan::Split(Split {
                rows,
                tracks,
                adds,
                update: compile(descent.apply_sums(&part, tracks)?, unwatched)?,
                remainder: (batch % rows > 0)
                    .then(|| shorter(batch % rows))
                    .transpose()?,
                part: compile(part, watch)?,
            })
        };
        let trained = descent.weights.iter().filter(|spec| spec.trainable);
        let optimizer = trained
            .map(|spec| 4 * spec.size() as u64 * copies as u64)
            .sum();
        let mut footprint = Footprint::new(
            &plan.programs(),
            descent.weights,
            optimizer,
            tracks,
            options,
        );
        footprint.add_in_transit(
            plan.programs()[0].cost().device.in_transit * (batch.div_ceil(rows) as u64 - 1),
        );
        self.peak
            .set(self.peak.get().max(footprint.while_compiling));
        footprint.while_compiling = self.peak.get();
        Ok(Training {
            plan,
            strategy,
            batch: self.batch,
            share: self.share,
            scales_loss: descent.loss_scaling,
            integer_inputs,
            demand: footprint.demand(options),
        })
    }

    /// If no plan fits the memory, this gives the smallest; check its `demand`.
    pub fn choose(&self) -> Result<Training> {
        let chosen = self.first_that_fits(budget(self.options))?;
        tidy_heap(self.options);
        tracing::debug!("of {} samples: {:?}", self.share.rows, chosen.strategy);
        Ok(chosen)
    }

    /// Side by side, as it is, split, recomputed, then both.
    fn first_that_fits(&self, budget: u64) -> Result<Training> {
        let (target, forward) = (self.engine.target(), (self.lower)(self.share.rows)?);
        let separable = !couples_samples(&forward) && self.share.rows > 1;
        // Tracks would write over each other in a swap file.
        let fastest = target
            .tracks
            .and_then(|tracks| Strategy::side_by_side(&forward, self.share.rows, &tracks))
            .filter(|_| separable && self.options.swap_folder.is_none());
        drop(forward);
        let plan = |strategy| self.plan(strategy, &Watch::default());
        let total = |training: &Training| training.demand.planned.total();
        if let Some(training) = fastest
            .map(plan)
            .transpose()?
            .filter(|it| total(it) <= budget)
        {
            return Ok(training);
        }
        // A long recurrence has large activations only because it has many small steps.
        let is_worth_splitting = |training: &Training| {
            let of_steps =
                target.comfortable_bytes_per_step * training.plan.programs()[0].cost().steps;
            training.demand.planned.activations > target.comfortable_bytes.max(of_steps)
        };
        let splits = Strategy::splits(self.share.rows).take(if separable { usize::MAX } else { 1 });
        let both = Strategy::recomputations(1).filter(|_| separable);
        let mut strategies = splits
            .chain(Strategy::recomputations(self.share.rows))
            .chain(both)
            .peekable();
        let mut smallest: Option<(Strategy, u64)> = None;
        while let Some(strategy) = strategies.next() {
            let mut best = match plan(strategy) {
                // A step is beyond a device's limits.
                Err(error)
                    if Failure::is_memory(&error)
                        && (strategies.peek().is_some() || smallest.is_some()) =>
                {
                    continue;
                }
                planned => planned?,
            };
            if total(&best) > budget {
                if smallest.is_none_or(|(_, least)| total(&best) < least) {
                    smallest = Some((strategy, total(&best)));
                }
                continue;
            }
            while is_worth_splitting(&best)
                && let Some(strategy) = strategies.next_if(|strategy| strategy.recompute.is_none())
            {
                // Each part reads all the weights again, so it must save a good share of the total.
                let finer = plan(strategy)?;
                if total(&finer) > total(&best) / 5 * 4 {
                    break;
                }
                best = finer;
            }
            return Ok(best);
        }
        plan(smallest.expect("a refusal has been returned otherwise").0)
    }
}
