//! The steps of a program or a sweep, prepared and ready to run in order.
#![allow(unsafe_code)]

use std::fs::File;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::{Context as _, Result};

use crate::engine::cpu::jit::Routines;
use crate::engine::cpu::kernels::{
    Context, Map, Moment, Prepack, Product, Scratch, Thin, Winograd, add_patches, first_equal,
    gather, pool, transfer,
};
use crate::engine::cpu::rewrites::{self, Kernel, Order, Program};
use crate::engine::cpu::threads::Team;
use crate::engine::cpu::tuning::{FEWEST_UNEVEN_PIECES, LINE};
use crate::engine::interface::StepProfile;
use crate::ir::ParamRef;
use crate::program::{Storage, View, Work};
use crate::weights::WeightSpec;

pub struct Steps {
    pub storages: Vec<Storage>,
    pub sizes: Vec<usize>,
    pub arena_size: usize,
    pub scratch: Scratch,
    list: Vec<Step>,
}

#[derive(Clone, Copy)]
pub struct Surroundings<'a> {
    pub layers: &'a [String],
    pub swap_file: Option<&'a File>,
    pub profiling: bool,
}

struct Step {
    kernel: Prepared,
    kind: &'static str,
    layer: usize,
    /// The weights that it reads from files.
    streamed: Box<[usize]>,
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
    Thin(Box<Thin>),
    Pack(Box<Prepack>),
    Winograd(Box<Winograd>),
    Sweep(Box<Sweep>),
    /// A kernel that needs no preparation.
    Plain(Box<Kernel>),
}

impl Steps {
    /// The first `ports` buffers belong to other steps too.
    #[cfg_attr(not(test), allow(unused_mut, unused_variables))]
    pub fn new(
        mut program: Program,
        ports: usize,
        weights: &[WeightSpec],
        routines: &mut Routines,
    ) -> Self {
        #[cfg(test)]
        let lifetimes = program.lifetimes();
        let (buffers, steps, arena_size) = (program.buffers, program.steps, program.arena_size);
        let mut prepare = |kernel| match kernel {
            Kernel::Map(map) => Prepared::Map(Map::new(map, &buffers, routines).into()),
            Kernel::Product(product) => {
                let storage = &buffers[product.b.buffer].storage;
                let encoded = match *storage {
                    Storage::Encoded(weight) => Some(&weights[weight]),
                    _ => None,
                };
                match encoded.and_then(|spec| Thin::new(&product, spec)) {
                    Some(thin) => Prepared::Thin(thin.into()),
                    None => {
                        Prepared::Product(Product::new(product, storage, encoded, routines).into())
                    }
                }
            }
            Kernel::Pack { matrix, out } => {
                Prepared::Pack(Prepack::new(matrix, &out, routines.isa, &routines.dots).into())
            }
            Kernel::Winograd(winograd) => {
                let storage = &buffers[winograd.other.buffer].storage;
                Prepared::Winograd(Winograd::new(winograd, storage, routines).into())
            }
            Kernel::Sweep(sweep) => Prepared::Sweep(Sweep::new(*sweep, weights, routines).into()),
            plain => Prepared::Plain(plain.into()),
        };
        // A sweep lets go of them after all of its pieces.
        let streamed_by = |kernel: &mut Kernel| {
            let weight = |(view, _): (&mut View, _)| match buffers[view.buffer].storage {
                Storage::Param(ParamRef { weight, .. }) | Storage::Encoded(weight) => Some(weight),
                _ => None,
            };
            let read = kernel.views().into_iter().filter_map(weight);
            read.filter(|&it| ports == 0 && weights[it].streams_from.is_some())
                .collect()
        };
        let mut steps: Vec<_> = steps
            .into_iter()
            .map(|mut step| Step {
                streamed: streamed_by(&mut step.kernel),
                kind: step.kernel.name(),
                kernel: prepare(step.kernel),
                layer: step.layer,
                nanoseconds: 0.into(),
                runs: 0.into(),
                #[cfg(test)]
                last_use_of: Vec::new(),
            })
            .collect();
        steps.shrink_to_fit();
        #[cfg(test)]
        for (buffer, lifetime) in lifetimes.iter().enumerate().skip(ports) {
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
        Self {
            storages,
            sizes,
            arena_size,
            scratch,
            list: steps,
        }
    }

    /// Those that must run one after another. A sweep counts as one.
    pub fn serial_count(&self) -> usize {
        let each = |step: &Step| match &step.kernel {
            Prepared::Sweep(sweep) if sweep.order != Order::Any => {
                sweep.count * sweep.steps.serial_count()
            }
            _ => 1,
        };
        self.list.iter().map(each).sum()
    }

    pub fn count(&self) -> usize {
        let each = |step: &Step| match &step.kernel {
            Prepared::Sweep(sweep) => sweep.steps.count(),
            _ => 1,
        };
        self.list.iter().map(each).sum()
    }

    /// Returns whether it came to the end, and no check failed.
    /// Safety: the context must have live memory of the right size for every buffer, and for the scratch.
    pub unsafe fn run(&self, context: &Context, surroundings: Surroundings) -> Result<bool> {
        let Surroundings {
            layers,
            swap_file,
            profiling,
        } = surroundings;

        let mut clock = profiling.then(Instant::now);
        for step in &self.list {
            unsafe {
                match &step.kernel {
                    Prepared::Map(map) => map.run(context),
                    Prepared::Product(product) => product.run(context),
                    Prepared::Thin(thin) => thin.run(context),
                    Prepared::Pack(pack) => pack.run(context),
                    Prepared::Winograd(winograd) => winograd.run(context),
                    Prepared::Sweep(sweep) => sweep.run(context, surroundings),
                    Prepared::Plain(kernel) => match &**kernel {
                        Kernel::Check(value) if !(*context.at(value)).is_finite() => {
                            return Ok(false);
                        }
                        Kernel::Check(_) => {}
                        Kernel::Exchange(values) => context.moment.share.sum(
                            std::slice::from_raw_parts_mut(context.at(values), values.size()),
                        )?,
                        Kernel::PatchSums(step) => add_patches(step, context),
                        Kernel::Pool(step) => pool(step, context),
                        Kernel::Gather(rows) => gather(rows, context, &layers[step.layer])?,
                        Kernel::FirstEqual { indices, seen, out } => {
                            first_equal(context, [indices, seen, out])
                        }
                        Kernel::Stash(step) => transfer(step, context, swap_file)
                            .context("cannot use the swap file in fsu_path")?,
                        Kernel::Expand { encoded, out } => {
                            let (matrix, columns) = context
                                .encoded(encoded.buffer)
                                .context("a weight is not of its declared type")?;
                            matrix.expand(
                                0..encoded.shape[0],
                                0..columns,
                                std::slice::from_raw_parts_mut(context.at(out), out.size()),
                                columns,
                            );
                        }
                        Kernel::Map(_)
                        | Kernel::Product(_)
                        | Kernel::Pack { .. }
                        | Kernel::Winograd(_)
                        | Kernel::Sweep(_) => {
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
            for &weight in &step.streamed {
                context.store.weights[weight].release();
            }
            if let Some(clock) = &mut clock {
                let started = std::mem::replace(clock, Instant::now());
                step.nanoseconds
                    .fetch_add((*clock - started).as_nanos() as u64, Relaxed);
                step.runs.fetch_add(1, Relaxed);
            }
        }
        Ok(true)
    }

    /// With `-v`, it logs each step too. The clocks of threads that ran at once count by their `share`.
    pub fn profile(&self, layers: &[String], share: f64) -> Vec<StepProfile> {
        let mut profiles = Vec::new();
        for step in &self.list {
            let (seconds, runs) = (step.seconds() * share, step.runs.load(Relaxed));
            if let Prepared::Sweep(sweep) = &step.kernel {
                let on_all_threads: f64 = sweep.steps.list.iter().map(Step::seconds).sum();
                tracing::debug!(
                    "a sweep of {} steps in {:.1} µs:",
                    sweep.steps.count(),
                    seconds * 1e6 / runs.max(1) as f64
                );
                profiles.extend(
                    sweep
                        .steps
                        .profile(layers, seconds / on_all_threads.max(f64::MIN_POSITIVE)),
                );
                continue;
            }
            let (kind, flops, layer) = (step.kind, step.kernel.flops(), layers[step.layer].clone());
            let microseconds = step.seconds() * 1e6 / runs.max(1) as f64;
            let sizes = match &step.kernel {
                Prepared::Map(map) => map.to_string(),
                Prepared::Product(product) => product.to_string(),
                _ => String::new(),
            };
            tracing::debug!(
                "{microseconds:9.1} µs {:6.1} GFLOP/s {:9.3} ms  {layer} {kind} {sizes}",
                flops as f64 / microseconds / 1e3,
                seconds * 1e3
            );
            profiles.push(StepProfile {
                layer,
                kind,
                seconds,
                flops: flops * runs,
            });
        }
        profiles
    }
}

impl Step {
    fn seconds(&self) -> f64 {
        self.nanoseconds.load(Relaxed) as f64 * 1e-9
    }
}

impl Prepared {
    fn scratch(&self) -> Scratch {
        match self {
            Self::Map(map) => map.scratch(),
            Self::Product(product) => product.scratch(),
            Self::Thin(thin) => thin.scratch(),
            Self::Pack(pack) => pack.scratch(),
            Self::Winograd(winograd) => winograd.scratch(),
            Self::Sweep(sweep) => sweep.scratch(),
            Self::Plain(_) => Scratch::default(),
        }
    }

    fn flops(&self) -> u64 {
        match self {
            Self::Map(map) => map.flops(),
            Self::Product(product) => product.flops(),
            Self::Thin(thin) => thin.flops(),
            Self::Pack(_) => 0,
            Self::Winograd(winograd) => winograd.flops(),
            Self::Sweep(_) => unreachable!("its steps are counted one by one"),
            Self::Plain(kernel) => match &**kernel {
                Kernel::PatchSums(step) => step.flops(),
                Kernel::Pool(step) => step.flops(),
                _ => 0,
            },
        }
    }
}

/// Each task takes one piece through all the steps, alone. Or the team shares the steps of one piece after
/// another, if their order matters or they are too few.
struct Sweep {
    count: usize,
    order: Order,
    stream_step: u32,
    /// For each of the first buffers of its steps, the buffer outside and the distance between pieces.
    ports: Vec<(usize, isize)>,
    steps: Steps,
}

impl Sweep {
    fn new(sweep: rewrites::Sweep, weights: &[WeightSpec], routines: &mut Routines) -> Self {
        let ports: Vec<_> = sweep
            .ports
            .iter()
            .map(|port| (port.pieces.buffer, port.pieces.strides[0]))
            .collect();
        Self {
            count: sweep.count,
            order: sweep.order,
            stream_step: sweep.stream_step,
            steps: Steps::new(sweep.body, ports.len(), weights, routines),
            ports,
        }
    }

    /// In a thread's scratch memory, after its steps' own: where the scratch that they would share
    /// starts, then the table of buffers, then the arena, and the end.
    fn layout(&self) -> [usize; 4] {
        let Steps {
            scratch,
            ref storages,
            arena_size,
            ..
        } = self.steps;
        let table = scratch.per_thread + scratch.shared;
        let arena = table
            + (storages.len() * size_of::<*mut f32>())
                .div_ceil(4)
                .next_multiple_of(LINE);
        [scratch.per_thread, table, arena, arena + arena_size + LINE]
    }

    fn scratch(&self) -> Scratch {
        Scratch {
            per_thread: self.layout()[3],
            shared: 0,
        }
    }

    /// Safety: `context` is that of the run which this step belongs to.
    unsafe fn run(&self, context: &Context, surroundings: Surroundings) {
        let (count, team) = (self.count, context.threads);
        let is_even =
            count >= FEWEST_UNEVEN_PIECES * team.count() || count.is_multiple_of(team.count());
        let in_turn = |piece| unsafe { self.run_piece(context, piece, team, surroundings) };
        match self.order {
            Order::Any if is_even => team.run(count, &|piece, thread| unsafe {
                self.run_piece(context, piece, &Team::alone(thread), surroundings)
            }),
            Order::Any | Order::Forwards => (0..count).for_each(in_turn),
            Order::Backwards => (0..count).rev().for_each(in_turn),
        }
    }

    /// Its own buffers are in the scratch memory of the team's leader.
    /// Safety: as for `run`, and the team does nothing else meanwhile.
    unsafe fn run_piece(
        &self,
        context: &Context,
        piece: usize,
        team: &Team,
        surroundings: Surroundings,
    ) {
        let storages = &self.steps.storages;
        let own = context.thread_scratch(team.leader());
        let [scratch, table, arena, _] = self.layout().map(|at| own.wrapping_add(at));
        let starts = unsafe { std::slice::from_raw_parts_mut(table.cast(), storages.len()) };
        for (index, (start, storage)) in starts.iter_mut().zip(storages).enumerate() {
            *start = match (self.ports.get(index), storage) {
                (Some(&(buffer, stride)), _) => {
                    context.starts[buffer].wrapping_offset(piece as isize * stride)
                }
                (None, Storage::Arena { offset }) => arena.wrapping_add(*offset),
                (None, Storage::Const(values)) => values.as_ptr().cast_mut(),
                (None, _) => unreachable!("weights come through ports"),
            };
        }
        let further = self.stream_step.wrapping_mul(piece as u32);
        let context = Context {
            threads: team,
            moment: Moment {
                streams: context.moment.streams.wrapping_add(further),
                ..context.moment
            },
            starts,
            storages,
            scratch,
            ..*context
        };
        unsafe { self.steps.run(&context, surroundings) }
            .expect("only steps that cannot fail are repeated");
    }
}
