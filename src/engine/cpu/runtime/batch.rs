//! Runs one batch: for its outputs, as a whole training step, or in parts and then the update.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;

use super::executable::Compiled;
use super::resources::Resources;
use super::workspace::{Run, Weights};
use crate::engine::cpu::kernels::{Moment, chunks, share};
use crate::engine::cpu::threads::Team;
use crate::engine::cpu::tuning::FEWEST_ROWS_PER_THREAD;
use crate::engine::interface::{Attempt, Batch, Executable, Fill, Plan, Readings, Split};
use crate::program::View;
use crate::weights::Store;

/// What a panic leaves in these is never read as a result, so poison means nothing.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn unshared<T>(mutex: &mut Mutex<T>) -> &mut T {
    mutex.get_mut().unwrap_or_else(PoisonError::into_inner)
}

pub fn infer<'a>(
    resources: &'a mut Resources,
    program: &Compiled,
    store: &Store,
    rows: usize,
    fill: Fill,
) -> Result<Readings<'a>> {
    let run = Run {
        program,
        thread_scratch: resources.prepare(&[program], None)?,
        team: &resources.threads,
        moment: Moment::default(),
        knobs: &|_| f32::NAN,
        swap_file: None,
        profiling: resources.profiling,
    };
    let workspace = unshared(&mut resources.workspaces[0]);
    workspace.run(run, Weights::Fixed(store), &mut [], |inputs| {
        fill(0..rows, inputs)
    })?;
    let read = |view: &View| workspace.read(view);
    Ok(Readings {
        scoring: program.ends.scoring.map(read),
        outputs: program.ends.outputs.iter().map(read).collect(),
    })
}

pub fn train(
    resources: &mut Resources,
    plan: &Plan,
    store: &mut Store,
    batch: &Batch,
) -> Result<Attempt> {
    let programs = Vec::from_iter(plan.programs().into_iter().map(Compiled::of));
    let split = match plan {
        Plan::Whole(_) => None,
        Plan::Split(split) => Some(split),
    };
    let run = Run {
        program: programs[0],
        thread_scratch: resources.prepare(&programs, split.map(|it| it.tracks))?,
        team: &resources.threads,
        moment: Moment {
            seed: batch.seed,
            steps: batch.steps,
            first_row: batch.share.first_row,
            streams: 0,
            share: batch.share,
        },
        knobs: batch.knobs,
        swap_file: resources.swap_file.as_ref(),
        profiling: resources.profiling,
    };
    let Some(split) = split else {
        let workspace = unshared(&mut resources.workspaces[0]);
        let fill = |inputs: &mut [&mut [f32]]| {
            fill_together(run.team, batch.fill, batch.share.range(), inputs)
        };
        let is_applied = workspace.run(run, Weights::Training(store), &mut [], fill)?;
        return Ok(Attempt {
            loss: workspace.loss(run.program),
            is_applied,
        });
    };
    let mut loss = sum_gradients(resources, run, split, store, batch)?;
    batch.share.sum(std::slice::from_mut(&mut loss))?;
    let mut sums: Vec<_> = resources.sums.iter_mut().map(unshared).collect();
    let (program, workspace) = (
        Compiled::of(&*split.update),
        unshared(&mut resources.workspaces[0]),
    );
    let is_applied = loss.is_finite()
        && workspace.run(
            Run { program, ..run },
            Weights::Training(store),
            &mut sums,
            |_| Ok(()),
        )?;
    Ok(Attempt { loss, is_applied })
}

/// Each track takes its share of the parts. Returns the loss.
fn sum_gradients(
    resources: &Resources,
    run: Run,
    split: &Split,
    store: &Store,
    batch: &Batch,
) -> Result<f32> {
    let (workspaces, all_sums) = (&resources.workspaces, &resources.sums);
    let run_track = |track: usize, workspace: usize, team: &Team| {
        let (mut workspace, mut sums) = (locked(&workspaces[workspace]), locked(&all_sums[track]));
        if split.adds {
            sums.iter_mut().for_each(|sum| sum.fill(0.0));
        }
        let mut loss = 0.0;
        let (own, first) = (
            share(batch.share.rows, split.rows, split.tracks, track),
            batch.share.first_row,
        );
        for part in chunks(first + own.start..first + own.end, split.rows) {
            let program = Compiled::of(split.part_of(part.len()));
            let moment = Moment {
                first_row: part.start,
                ..run.moment
            };
            let run = Run {
                program,
                team,
                moment,
                ..run
            };
            workspace.run(run, Weights::Fixed(store), &mut [&mut sums], |inputs| {
                fill_together(team, batch.fill, part, inputs)
            })?;
            loss += workspace.loss(program);
        }
        Ok(loss)
    };
    let losses: Vec<Mutex<Result<f32>>> = (0..split.tracks).map(|_| Ok(0.0).into()).collect();
    run.team.run_apart(split.tracks, &|track, workspace, team| {
        *locked(&losses[track]) = run_track(track, workspace, team)
    });
    losses
        .iter()
        .map(|loss| std::mem::replace(&mut *locked(loss), Ok(0.0)))
        .sum()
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
