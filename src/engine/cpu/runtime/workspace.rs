//! The memory in which one team of threads runs programs. They all share its arena.
#![allow(unsafe_code)]

use std::fs::File;

use anyhow::{Context as _, Result, ensure};
use memmap2::MmapMut;

use super::executable::Compiled;
use super::steps::Surroundings;
use crate::engine::cpu::float_mode::FloatMode;
use crate::engine::cpu::kernels::{Context, Moment, ThreadScratch};
use crate::engine::cpu::threads::Team;
use crate::engine::cpu::tuning::LINE;
use crate::ir::{Knob, ParamRef, Part};
use crate::program::{Storage, View};
use crate::weights::{Store, Values};

/// Per weight, the sum of its gradient over one track's parts of a split batch.
pub type Sums = Vec<Vec<f32>>;

/// The weights, which only training may change.
pub enum Weights<'a> {
    Fixed(&'a Store),
    Training(&'a mut Store),
}

#[derive(Clone, Copy)]
pub struct Run<'a> {
    pub program: &'a Compiled,
    pub team: &'a Team,
    pub thread_scratch: ThreadScratch,
    pub moment: Moment,
    pub knobs: &'a (dyn Fn(Knob) -> f32 + Sync),
    pub swap_file: Option<&'a File>,
    pub profiling: bool,
}

pub struct Workspace {
    /// The arena, then the scratch memory that a step's tasks share.
    memory: Pages,
    starts: Vec<*mut f32>,
}

// The pointers are set anew by each run.
unsafe impl Send for Workspace {}

impl Workspace {
    pub fn new() -> Result<Self> {
        Ok(Self {
            memory: Pages::new()?,
            starts: Vec::new(),
        })
    }

    /// Has the inputs filled, and runs. Returns whether every check passed.
    pub fn run(
        &mut self,
        run: Run,
        mut weights: Weights,
        tracks: &mut [&mut Sums],
        fill: impl FnOnce(&mut [&mut [f32]]) -> Result<()>,
    ) -> Result<bool> {
        let Run {
            program,
            team,
            moment,
            ..
        } = run;
        // A product may read a vector past the end of a buffer.
        let arena = self
            .memory
            .reserve(program.steps.arena_size + program.steps.scratch.shared + LINE)?;
        self.starts.clear();
        for (storage, &size) in program.steps.storages.iter().zip(&program.steps.sizes) {
            let start = match storage {
                Storage::Arena { offset } => arena.wrapping_add(*offset),
                Storage::Const(values) => values.as_ptr().cast_mut(),
                Storage::Encoded(_) | Storage::Outside => std::ptr::null_mut(),
                &Storage::Param(param) => param_start(&mut weights, tracks, param, size)?,
            };
            self.starts.push(start);
        }

        // Inputs are buffers of their own that are alive together, so the slices are disjoint.
        let slice = |view: &View| unsafe {
            std::slice::from_raw_parts_mut(self.starts[view.buffer], view.size())
        };
        for (knob, view) in &program.ends.knobs {
            slice(view)[0] = (run.knobs)(*knob);
        }
        fill(&mut Vec::from_iter(program.ends.inputs.iter().map(slice)))?;

        let context = Context {
            isa: program.isa,
            library: &program.library,
            threads: team,
            moment,
            starts: &self.starts,
            storages: &program.steps.storages,
            store: match &weights {
                Weights::Fixed(store) => store,
                Weights::Training(store) => store,
            },
            scratch: arena.wrapping_add(program.steps.arena_size),
            thread_scratch: run.thread_scratch,
        };
        let _flush = FloatMode::flushing();
        let surroundings = Surroundings {
            layers: &program.layers,
            swap_file: run.swap_file,
            profiling: run.profiling,
        };
        unsafe { program.steps.run(&context, surroundings) }
    }

    /// Of the last run.
    pub fn loss(&self, program: &Compiled) -> f32 {
        program
            .ends
            .scoring
            .loss
            .as_ref()
            .map_or(0.0, |view| self.read(view)[0])
    }

    /// A reading of the last run.
    pub fn read(&self, view: &View) -> &[f32] {
        let start =
            (self.starts[view.buffer].addr() - self.memory.0.as_ptr().addr()) / 4 + view.offset;
        &bytemuck::cast_slice(&self.memory.0)[start..start + view.size()]
    }
}

/// Memory that only grows, and keeps no values when it does.
pub struct Pages(MmapMut);

impl Pages {
    pub fn new() -> Result<Self> {
        Ok(Self(MmapMut::map_anon(4 * LINE)?))
    }

    pub fn reserve(&mut self, floats: usize) -> Result<*mut f32> {
        let bytes = 4 * floats;
        if self.0.len() < bytes {
            // The new pages become resident only when touched, by when the old ones are gone.
            self.0 = MmapMut::map_anon(bytes)
                .with_context(|| format!("cannot get {} MB of memory", bytes >> 20))?;
            #[cfg(target_os = "linux")]
            if bytes >= crate::engine::cpu::tuning::HUGE_PAGES_FROM {
                // Only a hint: the kernel may have huge pages turned off.
                let _ = self.0.advise(memmap2::Advice::HugePage);
            }
        }
        #[cfg(test)]
        bytemuck::cast_slice_mut(&mut self.0).fill(f32::NAN);
        Ok(self.0.as_mut_ptr().cast())
    }
}

fn param_start(
    weights: &mut Weights,
    tracks: &mut [&mut Sums],
    param: ParamRef,
    size: usize,
) -> Result<*mut f32> {
    let found = match (weights, param.part) {
        (_, Part::GradientSum(track)) => tracks.get_mut(track).map(|sums| {
            sums.resize_with(sums.len().max(param.weight + 1), Vec::new);
            sums[param.weight].resize(size, 0.0);
            (sums[param.weight].as_mut_ptr(), size)
        }),
        (Weights::Training(store), part) => {
            store.weights.get_mut(param.weight).and_then(|weight| {
                let values = match (&mut weight.values, part) {
                    (Values::Float(values), Part::Values) if weight.spec.streams_from.is_some() => {
                        return Some((values.as_ptr().cast_mut(), values.len()));
                    }
                    (Values::Float(values), Part::Values) => &mut **values,
                    (_, Part::State(at)) => weight.state.get_mut(at)?,
                    _ => return None,
                };
                Some((values.as_mut_ptr(), values.len()))
            })
        }
        (Weights::Fixed(store), _) => {
            match store.weights.get(param.weight).map(|weight| &weight.values) {
                Some(Values::Float(values)) => Some((values.as_ptr().cast_mut(), values.len())),
                _ => None,
            }
        }
    };
    let (start, length) = found.unwrap_or((std::ptr::null_mut(), 0));
    ensure!(
        length == size,
        "internal error: stored tensor {param:?} has {length} values, not {size}"
    );
    Ok(start)
}
