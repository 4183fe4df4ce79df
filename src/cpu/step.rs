//! Runs one training step: the whole batch, or its parts and then the update.

use std::ops::Range;
use std::sync::Mutex;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::context::Moment;
use super::engine::{Engine, locked, unshared};
use super::offsets::{pieces, share};
use super::steps::StepProfile;
use super::threads::Team;
use super::training::{Plan, Training};
use super::workspace::{Run, Weights};
use crate::weights::Store;

/// Writes those rows of the batch into the program's inputs, one slice per input.
pub type Fill<'a> = &'a (dyn Fn(Range<usize>, &mut [&mut [f32]]) -> Result<()> + Sync);

/// Fewer samples are read sooner than they are handed to another thread.
const FEWEST_ROWS_PER_THREAD: usize = 4;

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
        self.open_lanes(training.plan.lanes)?;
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
            lanes,
            adds,
            ref main,
            ref remainder,
            ref update,
        } = training.plan;
        let mut scalars = training.optimizer.scalars(state.step);
        scalars.push(state.loss_scale.scale);
        let most_scratch = training
            .plan
            .programs()
            .map(|program| program.steps.scratch.per_thread)
            .max();
        let run = Run {
            program: main,
            thread_scratch: self.reserve_scratch(most_scratch.unwrap_or(0))?,
            team: &self.threads,
            moment: Moment {
                seed: state.seed,
                step: state.step,
                first_row: 0,
            },
            scalars: &scalars,
            swap_file: self.swap_file.as_ref(),
            profiling: self.profiling,
        };
        let Some(update) = update else {
            let workspace = unshared(&mut self.workspaces[0]);
            let checks = workspace.run(run, Weights::Training(store), &mut [], |inputs| {
                fill_together(run.team, fill, 0..rows, inputs)
            })?;
            return Ok((workspace.output(main, 0)[0], checks == main.outputs.len()));
        };

        let run_lane = |lane: usize, workspace: usize, team: &Team| {
            let (mut workspace, mut sums) = (
                locked(&self.workspaces[workspace]),
                locked(&self.sums[lane]),
            );
            if adds {
                sums.iter_mut().for_each(|sum| sum.fill(0.0));
            }
            let mut loss = 0.0;
            for part in pieces(share(training.batch, rows, lanes, lane), rows) {
                let program = remainder
                    .as_ref()
                    .filter(|_| part.len() < rows)
                    .unwrap_or(main);
                let run = Run {
                    program,
                    team,
                    moment: Moment {
                        first_row: part.start,
                        ..run.moment
                    },
                    ..run
                };
                workspace.run(run, Weights::Fixed(store), &mut [&mut sums], |inputs| {
                    fill_together(team, fill, part, inputs)
                })?;
                loss += workspace.output(program, 0)[0];
            }
            Ok(loss)
        };
        let mut losses: Vec<Mutex<Result<f32>>> = (0..lanes).map(|_| Ok(0.0).into()).collect();
        run.team.run_apart(lanes, &|lane, workspace, team| {
            *locked(&losses[lane]) = run_lane(lane, workspace, team)
        });
        let loss = losses
            .iter_mut()
            .map(|loss| std::mem::replace(unshared(loss), Ok(0.0)))
            .sum::<Result<f32>>()?;
        if !loss.is_finite() {
            return Ok((loss, false));
        }
        let mut sums: Vec<_> = self.sums.iter_mut().map(unshared).collect();
        let run = Run {
            program: update,
            ..run
        };
        let checks = unshared(&mut self.workspaces[0]).run(
            run,
            Weights::Training(store),
            &mut sums,
            |_| Ok(()),
        )?;
        Ok((loss, checks == update.outputs.len()))
    }

    /// Each step's totals since `start_profile`. Lanes that run at once share their time.
    pub fn profile(&self, training: &Training) -> Vec<StepProfile> {
        let Plan {
            lanes,
            main,
            remainder,
            update,
            ..
        } = &training.plan;
        let at_once = (*lanes).clamp(1, self.threads.count());
        let parts = [main]
            .into_iter()
            .chain(remainder)
            .flat_map(|part| part.profile(at_once));
        parts
            .chain(update.iter().flat_map(|update| update.profile(1)))
            .collect()
    }
}

/// Each thread of the team reads its share of the rows.
fn fill_together(
    team: &Team,
    fill: Fill,
    rows: Range<usize>,
    inputs: &mut [&mut [f32]],
) -> Result<()> {
    let tasks = team.count().min(rows.len() / FEWEST_ROWS_PER_THREAD).max(1);
    let mut shares: Vec<_> = (0..tasks)
        .map(|_| Mutex::new((Vec::new(), Ok(()))))
        .collect();
    for input in inputs {
        let (size, mut rest) = (input.len(), &mut **input);
        for (task, own) in shares.iter_mut().enumerate() {
            unshared(own).0.extend(
                rest.split_off_mut(..share(rows.len(), 1, tasks, task).len() * size / rows.len()),
            );
        }
    }
    team.run(tasks, &|task, _| {
        let (own, (slots, outcome)) = (
            share(rows.len(), 1, tasks, task),
            &mut *locked(&shares[task]),
        );
        *outcome = fill(rows.start + own.start..rows.start + own.end, slots);
    });
    shares
        .iter_mut()
        .try_for_each(|own| std::mem::replace(&mut unshared(own).1, Ok(())))
}
