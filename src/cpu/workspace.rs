//! The memory in which one team of threads runs programs. They all share its arena.
#![allow(unsafe_code)]

use std::fs::File;

use anyhow::{Context as _, Result, ensure};
use memmap2::MmapMut;

use super::context::{Context, Moment, ThreadScratch};
use super::executable::Executable;
use super::simd::FlushSubnormals;
use super::steps::Surroundings;
use super::threads::Team;
use crate::compile::{GRADIENT_SLOT, LINE, Storage, View};
use crate::ir::ParamRef;
use crate::weights::{Store, Values};

/// From this size on, memory is asked for in huge pages, whose rounding then hardly counts.
const HUGE_PAGES_FROM: usize = 8 << 20;

/// Per weight, the sum of its gradient over one lane's parts of a split batch.
pub type Sums = Vec<Vec<f32>>;

/// The weights, which only training may change.
pub enum Weights<'a> {
    Fixed(&'a Store),
    Training(&'a mut Store),
}

#[derive(Clone, Copy)]
pub struct Run<'a> {
    pub program: &'a Executable,
    pub team: &'a Team,
    pub thread_scratch: ThreadScratch,
    pub moment: Moment,
    /// The values of the last inputs.
    pub scalars: &'a [f32],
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

    /// Has the inputs filled, and runs. Returns how many checks passed.
    pub fn run(
        &mut self,
        run: Run,
        mut weights: Weights,
        lanes: &mut [&mut Sums],
        fill: impl FnOnce(&mut [&mut [f32]]) -> Result<()>,
    ) -> Result<usize> {
        let Run {
            program,
            team,
            moment,
            scalars,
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
                Storage::Packed(_) => std::ptr::null_mut(),
                &Storage::Param(param) => param_start(&mut weights, lanes, param, size)?,
            };
            self.starts.push(start);
        }

        // Inputs are buffers of their own that are alive together, so the slices are disjoint.
        let slice = |view: &View| unsafe {
            std::slice::from_raw_parts_mut(self.starts[view.buffer], view.size())
        };
        let mut inputs: Vec<_> = program.inputs.iter().map(slice).collect();
        let (data, scalar_slots) = inputs.split_at_mut(program.inputs.len() - scalars.len());
        scalar_slots
            .iter_mut()
            .zip(scalars)
            .for_each(|(slot, &value)| slot[0] = value);
        fill(data)?;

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
        let _flush = FlushSubnormals::new();
        let surroundings = Surroundings {
            layers: &program.layers,
            swap_file: run.swap_file,
            profiling: run.profiling,
        };
        unsafe { program.steps.run(&context, surroundings) }
    }

    /// An output of the last run.
    pub fn output(&self, program: &Executable, index: usize) -> &[f32] {
        let view = &program.outputs[index];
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
            if bytes >= HUGE_PAGES_FROM {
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
    lanes: &mut [&mut Sums],
    param: ParamRef,
    size: usize,
) -> Result<*mut f32> {
    let found = match (weights, param.slot) {
        (_, slot @ GRADIENT_SLOT..) => lanes.get_mut(slot - GRADIENT_SLOT).map(|sums| {
            sums.resize_with(sums.len().max(param.weight + 1), Vec::new);
            sums[param.weight].resize(size, 0.0);
            (sums[param.weight].as_mut_ptr(), size)
        }),
        (Weights::Training(store), slot) => {
            store.weights.get_mut(param.weight).and_then(|weight| {
                let values = match &mut weight.values {
                    Values::Float(values) if slot == 0 => values,
                    _ => weight.state.get_mut(slot.checked_sub(1)?)?,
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
