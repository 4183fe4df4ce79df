//! Records one run of a program: what it is given, its dispatches, and any exchange between them.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;

use super::memory::Memory;
use super::pipelines::Pipelines;
use super::recording::{Download, Recording};
use crate::engine::gpu::compile::{Action, Compiled, Dispatch};
use crate::engine::gpu::heaps::{Heap, status};
use crate::engine::interface::Batch;

pub struct Dispatcher<'a> {
    pub recording: Recording<'a>,
    pub memory: &'a Memory,
    pub pipelines: &'a mut Pipelines,
    /// Given while dispatches are timed.
    pub timings: Option<Vec<Timing>>,
}

/// The device's clock before and after some actions of a program, from `first` on.
pub struct Timing {
    ticks: Download,
    first: usize,
    totals: Arc<Mutex<Vec<(f64, u64)>>>,
}

impl Timing {
    pub fn add_up(self, nanoseconds_per_tick: f32) -> Result<()> {
        let (ticks, mut totals) = (
            self.ticks.read::<u64>()?,
            self.totals.lock().unwrap_or_else(PoisonError::into_inner),
        );
        for (&[start, end], (seconds, runs)) in
            ticks.as_chunks().0.iter().zip(&mut totals[self.first..])
        {
            *seconds += end.saturating_sub(start) as f64 * f64::from(nanoseconds_per_tick) * 1e-9;
            *runs += 1;
        }
        Ok(())
    }
}

impl Dispatcher<'_> {
    fn upload<T: bytemuck::Pod>(&mut self, heap: Heap, start: usize, values: &[T]) -> Result<()> {
        self.recording.upload(
            &self.memory.heaps[&heap],
            start,
            bytemuck::cast_slice(values),
        )
    }

    pub fn download(&mut self, heap: Heap, words: Range<usize>) -> Result<Download> {
        self.recording.download(&self.memory.heaps[&heap], words)
    }

    /// On these rows of the batch.
    pub fn run(&mut self, program: &Compiled, batch: &Batch, rows: Range<usize>) -> Result<()> {
        self.give(program, batch, rows)?;
        let loaded = self.pipelines.load(self.recording.connection, program)?;
        let bind = |pages: &Vec<(Heap, usize)>| {
            let page = |&(heap, index): &(Heap, usize)| match heap {
                Heap::Constants => &loaded.constants[index],
                _ => &self.memory.heaps[&heap][index],
            };
            self.pipelines.bind(
                &self.recording.connection.device,
                &loaded.tables,
                &Vec::from_iter(pages.iter().map(page)),
            )
        };
        let bindings = Vec::from_iter(program.page_lists.iter().map(bind));
        let record = |pass: &mut wgpu::ComputePass, dispatch: &Dispatch| {
            pass.set_pipeline(&loaded.pipelines[dispatch.shader]);
            pass.set_bind_group(0, &bindings[dispatch.pages], &[4 * dispatch.table as u32]);
            pass.dispatch_workgroups(dispatch.groups[0], dispatch.groups[1], 1);
        };
        let (mut first, mut pending) = (0, Vec::new());
        for (index, action) in program.actions.iter().enumerate() {
            match action {
                Action::Dispatch(dispatch) => pending.push(dispatch),
                Action::Exchange(heap, words) => {
                    self.dispatch(program, first, &std::mem::take(&mut pending), &record)?;
                    first = index + 1;
                    let download = self.download(*heap, words.clone())?;
                    let stopped =
                        self.download(Heap::Status, status::STOPPED..status::STOPPED + 1)?;
                    self.recording.complete()?;
                    // The other ranks have stopped at the same loss, or will be ended by this one's error.
                    if stopped.read::<u32>()?[0] != 0 {
                        return Ok(());
                    }
                    let mut values = download.read()?;
                    batch.share.sum(&mut values)?;
                    self.upload(*heap, words.start, &values)?;
                }
            }
        }
        self.dispatch(program, first, &pending, &record)
    }

    fn give(&mut self, program: &Compiled, batch: &Batch, rows: Range<usize>) -> Result<()> {
        let ends = &program.ends;
        if !ends.inputs.is_empty() {
            let mut inputs = Vec::from_iter(ends.inputs.iter().map(|words| vec![0.0; words.len()]));
            (batch.fill)(
                rows.clone(),
                &mut Vec::from_iter(inputs.iter_mut().map(|input| &mut input[..])),
            )?;
            for (words, values) in ends.inputs.iter().zip(inputs) {
                self.upload(Heap::Arena, words.start, &values)?;
            }
            self.upload(Heap::Status, status::FIRST_ROW, &[rows.start as u32])?;
        }
        for &(knob, word) in &ends.knobs {
            self.upload(Heap::Arena, word, &[(batch.knobs)(knob)])?;
        }
        match &ends.streams {
            Some((streams, start)) => self.upload(
                Heap::Arena,
                *start,
                &streams.words(batch.seed, batch.steps, rows.start),
            ),
            None => Ok(()),
        }
    }

    /// `first` is the place of the first among the program's actions.
    fn dispatch(
        &mut self,
        program: &Compiled,
        first: usize,
        dispatches: &[&Dispatch],
        record: &dyn Fn(&mut wgpu::ComputePass, &Dispatch),
    ) -> Result<()> {
        let recording = &mut self.recording;
        recording.traffic.dispatches += dispatches.len() as u64;
        recording.traffic.bytes_moved += dispatches.iter().map(|it| it.bytes_moved).sum::<u64>();
        let Some(timings) = &mut self.timings else {
            let mut pass = recording.encoder.begin_compute_pass(&Default::default());
            dispatches
                .iter()
                .for_each(|dispatch| record(&mut pass, dispatch));
            return Ok(());
        };
        // Not every device can read its clock within a pass.
        const MOST: usize = wgpu::QUERY_SET_MAX_QUERIES as usize / 2;
        for (number, dispatches) in dispatches.chunks(MOST).enumerate() {
            let count = 2 * dispatches.len() as u32;
            let times = recording
                .connection
                .device
                .create_query_set(&wgpu::QuerySetDescriptor {
                    label: None,
                    ty: wgpu::QueryType::Timestamp,
                    count,
                });
            for (dispatch, start) in dispatches.iter().zip((0..).step_by(2)) {
                let timestamp_writes = Some(wgpu::ComputePassTimestampWrites {
                    query_set: &times,
                    beginning_of_pass_write_index: Some(start),
                    end_of_pass_write_index: Some(start + 1),
                });
                record(
                    &mut recording
                        .encoder
                        .begin_compute_pass(&wgpu::ComputePassDescriptor {
                            label: None,
                            timestamp_writes,
                        }),
                    dispatch,
                );
            }
            timings.push(Timing {
                ticks: recording.download_times(&times, count)?,
                first: first + number * MOST,
                totals: program.times.clone(),
            });
        }
        Ok(())
    }
}
