//! Runs one batch: for its outputs, or as a training step that is one submission and is not waited for.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, bail};

use super::connection::{Connection, Submission};
use super::dispatch::{Dispatcher, Timing};
use super::memory::Memory;
use super::pipelines::Pipelines;
use super::recording::{Download, Recording};
use crate::engine::gpu::compile::Compiled;
use crate::engine::gpu::heaps::{Heap, status};
use crate::engine::gpu::limits::Limits;
use crate::engine::interface::{
    Attempt, Batch, Device, Executable, Fill, IndexOutOfRange, Plan, Readings, Split, Traffic,
};
use crate::ranks::{Ranks, Share};
use crate::weights::Store;

pub struct Runner {
    pub connection: Connection,
    memory: Memory,
    pipelines: Pipelines,
    started: VecDeque<Started>,
    /// Of the last inference, in the order of `Graph::readings`.
    readings: Vec<Vec<f32>>,
    traffic: Traffic,
    is_timed: bool,
    has_ruined_weight: bool,
}

/// A training step whose outcome has not been read.
struct Started {
    submission: Submission,
    status: Download,
    /// The loss is that much, and what these add.
    known_loss: f32,
    losses: Vec<Download>,
    timings: Vec<Timing>,
    layers: Arc<[String]>,
}

impl Runner {
    pub fn new(connection: Connection) -> Self {
        Self {
            connection,
            memory: Memory::default(),
            pipelines: Pipelines::default(),
            started: VecDeque::new(),
            readings: Vec::new(),
            traffic: Traffic::default(),
            is_timed: false,
            has_ruined_weight: false,
        }
    }

    pub fn limits(&self) -> &Limits {
        &self.connection.limits
    }

    /// A device without a clock gives no times.
    pub fn start_timing(&mut self) {
        self.is_timed = self
            .connection
            .device
            .features()
            .contains(wgpu::Features::TIMESTAMP_QUERY);
    }

    fn dispatcher(
        &mut self,
        programs: &[&Compiled],
        store: &Store,
        is_timed: bool,
    ) -> Result<Dispatcher<'_>> {
        for program in programs {
            self.memory.prepare(&self.connection, program, store)?;
        }
        Ok(Dispatcher {
            recording: Recording::new(&self.connection),
            memory: &self.memory,
            pipelines: &mut self.pipelines,
            timings: is_timed.then(Vec::new),
        })
    }

    pub fn infer(
        &mut self,
        program: &Compiled,
        store: &Store,
        rows: usize,
        fill: Fill,
    ) -> Result<Readings<'_>> {
        let mut dispatcher = self.dispatcher(&[program], store, false)?;
        let batch = Batch {
            share: Share::new(Ranks::default(), rows),
            fill,
            knobs: &|_| f32::NAN,
            seed: 0,
            steps: 0,
        };
        dispatcher.run(program, &batch, 0..rows)?;
        let ends = &program.ends;
        let downloads = ends
            .scoring
            .iter()
            .chain(&ends.outputs)
            .map(|words| dispatcher.download(Heap::Arena, words.clone()));
        let downloads = downloads.collect::<Result<Vec<_>>>()?;
        let status = dispatcher.download(Heap::Status, 0..status::SIZE)?;
        dispatcher.recording.complete()?;
        self.passed(status, &program.layers)?;
        self.readings = downloads
            .into_iter()
            .map(Download::read)
            .collect::<Result<_>>()?;
        let mut readings = self.readings.iter();
        let mut next = |_: &Range<usize>| &readings.next().expect("each was read")[..];
        Ok(Readings {
            scoring: ends.scoring.map(&mut next),
            outputs: ends.outputs.iter().map(next).collect(),
        })
    }

    /// Whether every check passed. If not, the steps that were started since have done nothing either, and
    /// the device is made ready for the next.
    fn passed(&mut self, status: Download, layers: &[String]) -> Result<bool> {
        let words = status.read::<u32>()?;
        self.has_ruined_weight |= words[status::RUINED] != 0;
        if words[status::STOPPED] != 0 {
            self.started.clear();
            self.connection.queue.write_buffer(
                &self.memory.heaps[&Heap::Status][0],
                4 * status::STOPPED as u64,
                &[0; 4],
            );
        }
        if words[status::STOPPED] == status::BAD_INDEX {
            let [layer, row, value, limit] = [0, 1, 2, 3].map(|at| words[status::CULPRIT + at]);
            bail!(IndexOutOfRange {
                layer: layers[layer as usize].clone(),
                row: row as usize,
                value: value as i32,
                limit: limit as usize
            });
        }
        Ok(words[status::STOPPED] == 0)
    }
}

impl Device for Runner {
    fn start(&mut self, plan: &Plan, store: &Store, batch: &Batch) -> Result<()> {
        let programs = Vec::from_iter(plan.programs().into_iter().map(Compiled::of));
        self.memory.is_ahead = true;
        let mut dispatcher = self.dispatcher(&programs, store, self.is_timed)?;
        let (known_loss, losses) = match plan {
            Plan::Whole(_) => (
                0.0,
                Vec::from_iter(run_for_loss(
                    &mut dispatcher,
                    programs[0],
                    batch,
                    batch.share.range(),
                )?),
            ),
            Plan::Split(split) => run_in_parts(&mut dispatcher, split, batch)?,
        };
        let status = dispatcher.download(Heap::Status, 0..status::SIZE)?;
        let submission = dispatcher.recording.submit()?;
        let (traffic, timings) = (
            dispatcher.recording.traffic,
            dispatcher.timings.unwrap_or_default(),
        );
        self.traffic.add(traffic);
        self.started.push_back(Started {
            submission,
            status,
            known_loss,
            losses,
            timings,
            layers: programs[0].layers.clone(),
        });
        Ok(())
    }

    fn finish(&mut self) -> Result<Attempt> {
        let step = self
            .started
            .pop_front()
            .context("internal error: no training step was started")?;
        self.connection.wait(step.submission)?;
        let tick = self.connection.queue.get_timestamp_period();
        step.timings
            .into_iter()
            .try_for_each(|timing| timing.add_up(tick))?;
        let loss = step.known_loss + sum(step.losses)?;
        Ok(Attempt {
            loss,
            is_applied: self.passed(step.status, &step.layers)? && loss.is_finite(),
        })
    }

    fn fetch(&mut self, store: &mut Store) -> Result<()> {
        self.memory.fetch(&self.connection, store)
    }

    fn forget(&mut self) {
        self.memory.forget();
        self.started.clear();
        self.has_ruined_weight = false;
    }

    fn has_ruined_weight(&self) -> bool {
        self.has_ruined_weight
    }

    fn traffic(&self) -> Traffic {
        self.traffic
    }
}

fn run_for_loss(
    dispatcher: &mut Dispatcher,
    program: &Compiled,
    batch: &Batch,
    rows: Range<usize>,
) -> Result<Option<Download>> {
    dispatcher.run(program, batch, rows)?;
    let loss = program.ends.scoring.loss.clone();
    loss.map(|words| dispatcher.download(Heap::Arena, words))
        .transpose()
}

/// Gives the loss so far as it is known, and the rest of it.
fn run_in_parts(
    dispatcher: &mut Dispatcher,
    split: &Split,
    batch: &Batch,
) -> Result<(f32, Vec<Download>)> {
    for page in dispatcher
        .memory
        .heaps
        .get(&Heap::Sums)
        .into_iter()
        .flatten()
    {
        dispatcher.recording.encoder.clear_buffer(page, 0, None);
    }
    let (own, mut losses, mut known_loss) = (batch.share.range(), Vec::new(), [0.0]);
    for start in own.clone().step_by(split.rows) {
        let rows = start..own.end.min(start + split.rows);
        let program = Compiled::of(split.part_of(rows.len()));
        losses.extend(run_for_loss(dispatcher, program, batch, rows)?);
    }
    if batch.share.has_others() {
        dispatcher.recording.complete()?;
        known_loss = [sum(std::mem::take(&mut losses))?];
        batch.share.sum(&mut known_loss)?;
        if !known_loss[0].is_finite() {
            return Ok((known_loss[0], losses));
        }
    }
    dispatcher.run(Compiled::of(&*split.update), batch, own)?;
    Ok((known_loss[0], losses))
}

fn sum(losses: Vec<Download>) -> Result<f32> {
    losses
        .into_iter()
        .map(|loss| Ok(loss.read::<f32>()?[0]))
        .sum()
}
