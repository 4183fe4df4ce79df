//! The programs of a training step, chosen to fit the memory, and running one step.

use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::context::Moment;
use super::engine::{Engine, Fill, Weights};
use super::executable::{Executable, StepProfile};
use super::footprint::{Footprint, MemoryUse, budget};
use super::simd::Isa;
use crate::compile::{Learner, Options, Strategy, compile_training};
use crate::ir::Graph;
use crate::layers::Optimizer;
use crate::weights::{Store, WeightSpec};

/// Past this, a batch is split even with no limit: its parts are still large enough to be efficient.
const COMFORTABLE_ACTIVATIONS: u64 = 32 << 20;
/// The loss scale doubles after this many steps, as in NNTrainer.
const GROWTH_INTERVAL: u32 = 2001;
const MAX_LOSS_SCALE: f32 = (1 << 24) as f32;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LossScale {
    pub scale: f32,
    pub good_steps: u32,
}

impl LossScale {
    pub fn new(scale: f32) -> Self {
        Self {
            scale,
            good_steps: 0,
        }
    }

    /// Returns false if it can go no lower.
    fn back_off(&mut self) -> bool {
        let lowered = self.scale > 1.0;
        self.scale = if self.scale <= 1.5 {
            1.0
        } else {
            self.scale / 2.0
        };
        lowered
    }

    fn count_good_step(&mut self) {
        self.good_steps += 1;
        if self.good_steps >= GROWTH_INTERVAL {
            *self = Self::new((self.scale * 2.0).min(MAX_LOSS_SCALE));
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct StepState {
    pub seed: u64,
    /// Steps done so far.
    pub step: u64,
    pub loss_scale: LossScale,
}

pub struct Training {
    plan: Plan,
    batch: usize,
    optimizer: Optimizer,
    scales_loss: bool,
    swap_folder: Option<PathBuf>,
    most_threads: usize,
    memory: MemoryUse,
}

struct Plan {
    rows: usize,
    /// The whole step, or one part of a split batch.
    main: Executable,
    /// The last part, if it is shorter.
    remainder: Option<Executable>,
    /// The update that ends a split batch.
    update: Option<Executable>,
}

impl Plan {
    fn programs(&self) -> impl Iterator<Item = &Executable> {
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
}

/// Whether the activations are large, and not just because a long recurrence has many small steps.
fn is_worth_splitting((plan, footprint): &(Plan, Footprint)) -> bool {
    const SMALLEST_AVERAGE_STEP: u64 = 128 << 10;
    footprint.planned().activations
        > COMFORTABLE_ACTIVATIONS.max(SMALLEST_AVERAGE_STEP * plan.main.step_count() as u64)
}

impl Planner<'_> {
    fn plan(&self, strategy: Strategy) -> Result<(Plan, Footprint)> {
        let Self {
            lower,
            batch,
            ref learner,
            options,
            isa,
        } = *self;
        let build = |graph: Graph| {
            Executable::new(
                compile_training(graph, learner.weights, options, strategy)?,
                isa,
            )
        };
        let rows = strategy.rows;
        let plan = if rows == batch {
            Plan {
                rows,
                main: build(learner.step(lower(rows)?)?)?,
                remainder: None,
                update: None,
            }
        } else {
            let part = learner.part(lower(rows)?)?;
            let update = Some(build(learner.apply_sums(&part)?)?);
            let remainder = (batch % rows > 0)
                .then(|| build(learner.part(lower(batch % rows)?)?))
                .transpose()?;
            Plan {
                rows,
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
        let copies = learner.optimizer.state_names().len() + usize::from(rows < batch);
        let footprint = Footprint::new(
            &plan.programs().collect::<Vec<_>>(),
            learner.weights,
            trained * copies as u64,
            options,
        );
        Ok((plan, footprint))
    }

    /// The first way that fits: as it is, split, recomputed, then both. Failing that, the smallest.
    fn choose(&self, budget: u64) -> Result<(Plan, Footprint)> {
        // What changes stored values in the forward pass, such as batch statistics, couples the samples.
        let separable = (self.lower)(self.batch)?.updates.is_empty() && self.batch > 1;
        let splits = Strategy::splits(self.batch).take(if separable { usize::MAX } else { 1 });
        let both = Strategy::recomputations(1).filter(|_| separable);
        let mut strategies = splits
            .chain(Strategy::recomputations(self.batch))
            .chain(both)
            .peekable();
        let mut smallest = (
            u64::MAX,
            Strategy {
                rows: self.batch,
                recompute: None,
            },
        );
        while let Some(strategy) = strategies.next() {
            let mut best = self.plan(strategy)?;
            let total = |(_, footprint): &(Plan, Footprint)| footprint.planned().total();
            if total(&best) > budget {
                smallest =
                    std::cmp::min_by_key(smallest, (total(&best), strategy), |&(total, _)| total);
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
        let (plan, footprint) = self.plan(smallest.1)?;
        footprint.planned().check_limit(self.options)?;
        Ok((plan, footprint))
    }
}

impl Training {
    /// `lower` gives the forward graph for that many rows of the batch.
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
            },
            budget(options),
        );
        let (plan, footprint) =
            strategy.map_or_else(|| planner.choose(budget), |strategy| planner.plan(strategy))?;
        let most_threads = footprint.threads_within(budget);
        tracing::debug!(
            "{} of {batch} samples at a time, in {} steps, with {isa:?}",
            plan.rows,
            plan.main.step_count()
        );
        Ok(Self {
            plan,
            batch,
            optimizer: optimizer.clone(),
            scales_loss: options.half_activations,
            swap_folder: options.swap_folder.clone(),
            most_threads,
            memory: footprint.with_threads(options.threads.min(most_threads)),
        })
    }

    /// The most samples that run at once.
    pub fn rows(&self) -> usize {
        self.plan.rows
    }

    pub fn memory(&self) -> MemoryUse {
        self.memory
    }
}

impl Engine {
    /// One step; returns its loss. If that is not finite, no weight has changed and the step is not counted.
    pub fn train(
        &mut self,
        training: &Training,
        store: &mut Store,
        state: &mut StepState,
        fill: Fill,
    ) -> Result<f32> {
        self.limit_threads(training.most_threads)?;
        if let Some(folder) = &training.swap_folder {
            self.open_swap_file(folder)?;
        }
        loop {
            let (loss, updated) = self.attempt(training, store, state, fill)?;
            if updated {
                state.step += 1;
                if training.scales_loss {
                    state.loss_scale.count_good_step();
                }
                return Ok(loss);
            }
            if !loss.is_finite() {
                return Ok(loss);
            }
            anyhow::ensure!(
                state.loss_scale.back_off(),
                "the gradients overflow FP16 even with a loss scale of 1; lower the learning rate, scale the inputs, or train in FP32"
            );
        }
    }

    /// The loss, and whether every check passed.
    fn attempt(
        &mut self,
        training: &Training,
        store: &mut Store,
        state: &StepState,
        fill: Fill,
    ) -> Result<(f32, bool)> {
        let Plan {
            rows,
            main,
            remainder,
            update,
        } = &training.plan;
        let mut scalars = training.optimizer.scalars(state.step);
        scalars.push(state.loss_scale.scale);
        if update.is_some() {
            self.gradients.iter_mut().for_each(|sum| sum.fill(0.0));
        }
        let mut loss = 0.0;
        for part in super::offsets::pieces(0..training.batch, *rows) {
            let program = remainder
                .as_ref()
                .filter(|_| part.len() < *rows)
                .unwrap_or(main);
            let moment = Moment {
                seed: state.seed,
                step: state.step,
                first_row: part.start,
            };
            let checks = self.run(
                program,
                Weights::Training(store),
                moment,
                &scalars,
                |inputs| fill(part, inputs),
            )?;
            loss += self.output(program, 0)[0];
            if checks < program.outputs.len() || !loss.is_finite() {
                return Ok((loss, false));
            }
        }
        let Some(update) = update else {
            return Ok((loss, true));
        };
        let checks = self.run(
            update,
            Weights::Training(store),
            Moment::default(),
            &scalars,
            |_| Ok(()),
        )?;
        Ok((loss, checks == update.outputs.len()))
    }

    /// Each step's totals since `start_profile`.
    pub fn profile(&self, training: &Training) -> Vec<StepProfile> {
        training
            .plan
            .programs()
            .flat_map(Executable::profile)
            .collect()
    }
}
