//! A program with its kernels prepared for one instruction set.
#![allow(unsafe_code)]

use std::fs::File;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use anyhow::{Context as _, Result};

use super::cold::cold_buffers;
use super::context::{Context, Scratch};
use super::map::Map;
use super::nest::Routines;
use super::product::{self, Product};
use super::routine::Library;
use super::simd::Isa;
use super::winograd::Winograd;
use super::{gather, pool, stash};
use crate::compile::{Kernel, Program, Storage, View};

pub struct Executable {
    pub isa: Isa,
    pub library: Library,
    pub storages: Vec<Storage>,
    pub sizes: Vec<usize>,
    pub inputs: Vec<View>,
    pub outputs: Vec<View>,
    pub arena_size: usize,
    pub scratch: Scratch,
    steps: Vec<Step>,
    layers: Vec<String>,
}

struct Step {
    kernel: Prepared,
    layer: usize,
    /// Totals while profiling.
    nanoseconds: AtomicU64,
    runs: AtomicU64,
    /// Buffers that are dead after it, which tests fill with NaN.
    #[cfg(test)]
    last_use_of: Vec<usize>,
}

enum Prepared {
    Map(Box<Map>),
    Product(Box<Product>),
    Winograd(Box<Winograd>),
    /// A kernel that needs no preparation.
    Plain(Box<Kernel>),
}

/// One step's totals since profiling began.
#[derive(Clone, Debug)]
pub struct StepProfile {
    pub layer: String,
    pub kind: &'static str,
    pub seconds: f64,
    pub flops: u64,
}

impl Executable {
    pub fn new(mut program: Program, isa: Isa) -> Result<Self> {
        let cold = cold_buffers(&mut program);
        #[cfg(test)]
        let lifetimes = program.lifetimes();
        let Program {
            buffers,
            steps,
            inputs,
            outputs,
            layers,
            arena_size,
        } = program;
        let mut routines = Routines::new(isa);
        let mut prepare = |kernel, cold: Vec<View>| match kernel {
            Kernel::Map(map) => Prepared::Map(Map::new(map, &buffers, &mut routines).into()),
            Kernel::Product(product) => {
                let storage = &buffers[product.b.buffer].storage;
                Prepared::Product(Product::new(product, storage, &cold, &mut routines).into())
            }
            Kernel::Winograd(winograd) => {
                let storage = &buffers[winograd.other.buffer].storage;
                Prepared::Winograd(Winograd::new(winograd, storage, &mut routines).into())
            }
            plain => Prepared::Plain(plain.into()),
        };
        #[allow(unused_mut)]
        let mut steps: Vec<_> = (steps.into_iter().zip(cold))
            .map(|(step, cold)| Step {
                kernel: prepare(step.kernel, cold),
                layer: step.layer,
                nanoseconds: 0.into(),
                runs: 0.into(),
                #[cfg(test)]
                last_use_of: Vec::new(),
            })
            .collect();
        steps.shrink_to_fit();
        #[cfg(test)]
        for (buffer, lifetime) in lifetimes.iter().enumerate() {
            if let (Some(step), Storage::Arena { .. }) = (
                lifetime.and_then(|[_, last]| steps.get_mut(last)),
                &buffers[buffer].storage,
            ) {
                step.last_use_of.push(buffer);
            }
        }
        let largest = |part: fn(Scratch) -> usize| {
            steps
                .iter()
                .map(|step| part(step.kernel.scratch()))
                .max()
                .unwrap_or(0)
                .next_multiple_of(32)
        };
        let scratch = Scratch {
            per_thread: largest(|scratch| scratch.per_thread),
            shared: largest(|scratch| scratch.shared),
        };
        let (storages, sizes) = buffers
            .into_iter()
            .map(|buffer| (buffer.storage, buffer.size))
            .unzip();
        Ok(Self {
            isa,
            library: routines.writer.finish()?,
            storages,
            sizes,
            inputs,
            outputs,
            arena_size,
            scratch,
            steps,
            layers,
        })
    }

    pub fn step_count(&self) -> usize {
        self.steps.len()
    }

    /// Returns how many checks passed before the end, or before one failed.
    ///
    /// # Safety
    /// The context must have live memory of the right size for every buffer, and for the scratch.
    pub unsafe fn run(
        &self,
        context: &Context,
        swap_file: Option<&File>,
        profiling: bool,
    ) -> Result<usize> {
        let mut checks = 0;
        let mut clock = profiling.then(Instant::now);
        for step in &self.steps {
            unsafe {
                match &step.kernel {
                    Prepared::Map(map) => map.run(context),
                    Prepared::Product(product) => product.run(context),
                    Prepared::Winograd(winograd) => winograd.run(context),
                    Prepared::Plain(kernel) => match &**kernel {
                        Kernel::Check(value) if !(*context.at(value)).is_finite() => break,
                        Kernel::Check(_) => checks += 1,
                        Kernel::Pack { matrix, out } => product::prepack(context, matrix, out),
                        Kernel::Pool(step) => pool::run(step, context),
                        Kernel::Gather(gather) => {
                            gather::run(gather, context, &self.layers[step.layer])?
                        }
                        Kernel::Stash(step) => stash::run(step, context, swap_file)
                            .context("cannot use the swap file in fsu_path")?,
                        Kernel::Expand { packed, out } => {
                            let (matrix, columns) = context
                                .packed(packed.buffer)
                                .context("a weight is not of its declared type")?;
                            matrix.expand(
                                0..packed.shape[0],
                                0..columns,
                                std::slice::from_raw_parts_mut(context.at(out), out.size()),
                                columns,
                            );
                        }
                        Kernel::Map(_) | Kernel::Product(_) | Kernel::Winograd(_) => {
                            unreachable!("these are prepared")
                        }
                    },
                }
                #[cfg(test)]
                for &buffer in &step.last_use_of {
                    std::slice::from_raw_parts_mut(context.starts[buffer], self.sizes[buffer])
                        .fill(f32::NAN);
                }
            }
            if let Some(clock) = &mut clock {
                let started = std::mem::replace(clock, Instant::now());
                step.nanoseconds
                    .fetch_add((*clock - started).as_nanos() as u64, Relaxed);
                step.runs.fetch_add(1, Relaxed);
            }
        }
        Ok(checks)
    }

    /// With `-v`, it logs each step too.
    pub fn profile(&self) -> impl Iterator<Item = StepProfile> {
        self.steps.iter().map(|step| {
            let (kind, flops) = step.kernel.describe();
            let microseconds =
                step.nanoseconds.load(Relaxed) as f64 / 1e3 / step.runs.load(Relaxed).max(1) as f64;
            let sizes = match &step.kernel {
                Prepared::Map(map) => map.to_string(),
                Prepared::Product(product) => product.to_string(),
                _ => String::new(),
            };
            tracing::debug!(
                "{microseconds:9.1} µs {:6.1} GFLOP/s  {} {kind} {sizes}",
                flops as f64 / microseconds / 1e3,
                self.layers[step.layer]
            );
            StepProfile {
                layer: self.layers[step.layer].clone(),
                kind,
                seconds: step.nanoseconds.load(Relaxed) as f64 * 1e-9,
                flops: flops as u64 * step.runs.load(Relaxed),
            }
        })
    }
}

impl Prepared {
    fn scratch(&self) -> Scratch {
        match self {
            Self::Map(map) => map.scratch(),
            Self::Product(product) => product.scratch(),
            Self::Winograd(winograd) => winograd.scratch(),
            Self::Plain(_) => Scratch::default(),
        }
    }

    /// Its kind and its floating-point operations.
    fn describe(&self) -> (&'static str, usize) {
        match self {
            Self::Map(map) if map.flops() == 0 => ("copy", 0),
            Self::Map(map) => ("pointwise", map.flops()),
            Self::Product(product) => ("product", product.flops()),
            Self::Winograd(winograd) => ("winograd", winograd.flops()),
            Self::Plain(kernel) => match &**kernel {
                Kernel::Pool(step) => ("pool", pool::flops(step)),
                Kernel::Gather(_) => ("gather", 0),
                Kernel::Stash(_) => ("stash", 0),
                _ => ("copy", 0),
            },
        }
    }
}
