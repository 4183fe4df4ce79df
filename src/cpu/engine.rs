//! The threads and memory on which programs run. All programs share one arena, and once it has
//! grown to fit them a run allocates nothing.
#![allow(unsafe_code)]

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use memmap2::MmapMut;

use super::context::{Context, Moment};
use super::executable::Executable;
use super::simd::FlushSubnormals;
use super::threads::Threads;
use crate::compile::{GRADIENT_SLOT, Storage, View};
use crate::ir::ParamRef;
use crate::weights::{Store, Values};

/// Writes those rows of the batch into the program's inputs, one slice per input.
pub type Fill<'a> = &'a mut dyn FnMut(Range<usize>, &mut [&mut [f32]]) -> Result<()>;

/// From this size on, memory is asked for in huge pages, whose rounding then hardly counts.
const HUGE_PAGES_FROM: usize = 8 << 20;

pub struct Engine {
    threads: Threads,
    /// The arena, then the scratch memory.
    memory: MmapMut,
    /// Per weight, the sum over the parts of a split batch.
    pub(super) gradients: Vec<Vec<f32>>,
    swap_file: Option<File>,
    starts: Vec<*mut f32>,
    /// Empty between runs; only its allocation is kept.
    input_slices: Vec<&'static mut [f32]>,
    profiling: bool,
}

/// The weights, which only training may change.
pub(super) enum Weights<'a> {
    Fixed(&'a Store),
    Training(&'a mut Store),
}

impl Engine {
    pub fn new(threads: usize) -> Result<Self> {
        Ok(Self {
            threads: Threads::new(threads)?,
            memory: MmapMut::map_anon(64)?,
            gradients: Vec::new(),
            swap_file: None,
            starts: Vec::new(),
            input_slices: Vec::new(),
            profiling: false,
        })
    }

    /// From now on, every step that runs is timed.
    pub fn start_profile(&mut self) {
        self.profiling = true;
    }

    /// Lets threads go if the memory limit has no room for their scratch memory.
    pub(super) fn limit_threads(&mut self, most: usize) -> Result<()> {
        if self.threads.count() > most {
            self.threads = Threads::new(most)?;
        }
        Ok(())
    }

    pub(super) fn open_swap_file(&mut self, folder: &Path) -> Result<()> {
        if self.swap_file.is_none() {
            let file = tempfile::tempfile_in(folder).with_context(|| {
                format!(
                    "cannot make a swap file in {}; check fsu_path",
                    folder.display()
                )
            })?;
            self.swap_file = Some(file);
        }
        Ok(())
    }

    /// Fills the inputs, the last of them with `scalars`, and runs. Returns how many checks passed.
    pub(super) fn run(
        &mut self,
        program: &Executable,
        mut weights: Weights,
        moment: Moment,
        scalars: &[f32],
        fill: impl FnOnce(&mut [&mut [f32]]) -> Result<()>,
    ) -> Result<usize> {
        let arena = self.reserve(program)?;
        self.starts.clear();
        for (storage, &size) in program.storages.iter().zip(&program.sizes) {
            let start = match storage {
                Storage::Arena { offset } => arena.wrapping_add(*offset),
                Storage::Const(values) => values.as_ptr().cast_mut(),
                Storage::Packed(_) => std::ptr::null_mut(),
                &Storage::Param(param) => self.param(&mut weights, param, size)?,
            };
            self.starts.push(start);
        }

        // Inputs are buffers of their own that are alive together, so the slices are disjoint.
        let slice = |view: &View| unsafe {
            std::slice::from_raw_parts_mut(self.starts[view.buffer], view.size())
        };
        self.input_slices.extend(program.inputs.iter().map(slice));
        let (data, scalar_slots) = self
            .input_slices
            .split_at_mut(program.inputs.len() - scalars.len());
        scalar_slots
            .iter_mut()
            .zip(scalars)
            .for_each(|(slot, &value)| slot[0] = value);
        let filled = fill(data);
        self.input_slices.clear();
        filled?;

        let context = Context {
            isa: program.isa,
            library: &program.library,
            threads: &self.threads,
            moment,
            starts: &self.starts,
            storages: &program.storages,
            store: match &weights {
                Weights::Fixed(store) => store,
                Weights::Training(store) => store,
            },
            scratch: arena.wrapping_add(program.arena_size),
            scratch_sizes: program.scratch,
        };
        let _flush = FlushSubnormals::new();
        unsafe { program.run(&context, self.swap_file.as_ref(), self.profiling) }
    }

    /// An output of the last run.
    pub(super) fn output(&self, program: &Executable, index: usize) -> &[f32] {
        let view = &program.outputs[index];
        let start =
            (self.starts[view.buffer].addr() - self.memory.as_ptr().addr()) / 4 + view.offset;
        &bytemuck::cast_slice(&self.memory)[start..start + view.size()]
    }

    fn reserve(&mut self, program: &Executable) -> Result<*mut f32> {
        let bytes = 4
            * (program.arena_size
                + program.scratch.shared
                + program.scratch.per_thread * self.threads.count());
        if self.memory.len() < bytes {
            // The new pages become resident only when touched, by when the old ones are gone.
            self.memory = MmapMut::map_anon(bytes)
                .with_context(|| format!("cannot get {} MB of memory", bytes >> 20))?;
            #[cfg(target_os = "linux")]
            if bytes >= HUGE_PAGES_FROM {
                // Only a hint: the kernel may have huge pages turned off.
                let _ = self.memory.advise(memmap2::Advice::HugePage);
            }
        }
        #[cfg(test)]
        bytemuck::cast_slice_mut(&mut self.memory).fill(f32::NAN);
        Ok(self.memory.as_mut_ptr().cast())
    }

    fn param(&mut self, weights: &mut Weights, param: ParamRef, size: usize) -> Result<*mut f32> {
        let found = match (weights, param.slot) {
            (_, GRADIENT_SLOT) => {
                self.gradients
                    .resize_with(self.gradients.len().max(param.weight + 1), Vec::new);
                let sum = &mut self.gradients[param.weight];
                sum.resize(size, 0.0);
                Some((sum.as_mut_ptr(), size))
            }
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
}
