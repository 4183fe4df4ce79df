//! What only the CPU does, against the reference evaluator. `engine/tests` has the cases of every engine.

mod attention;
mod filters;
mod large;
mod math;
mod narrow;
mod random_graphs;
mod steps;

use anyhow::Result;

use super::Cpu;
use super::dots::Dots;
use super::rewrites::{Kernel, for_kernels, to_program};
use super::simd::Isa;
use super::tuning::TARGET;
use crate::engine::options::Options;
use crate::engine::target::Target;
use crate::engine::tests::harness::{Case, Net, Setup, is_emulated, optimizer};
use crate::graph::Watch;
use crate::ir::Id;

fn instruction_sets() -> Vec<Isa> {
    if is_emulated() {
        return vec![Isa::detect().unwrap()];
    }
    Isa::available()
        .into_iter()
        .map(|(_, isa)| isa)
        .chain([Isa::PortableWide])
        .collect()
}

pub fn best_setup(threads: usize) -> Setup {
    setup(Isa::detect().unwrap(), threads)
}

pub fn setups(threads: usize) -> Vec<Setup> {
    instruction_sets()
        .into_iter()
        .map(|isa| setup(isa, threads))
        .collect()
}

fn setup(isa: Isa, threads: usize) -> Setup {
    setup_with(isa, threads, TARGET.large_tensor)
}

fn setup_with(isa: Isa, threads: usize, large_tensor: usize) -> Setup {
    setup_for(
        isa,
        threads,
        Target {
            large_tensor,
            ..TARGET
        },
    )
}

fn setup_for(isa: Isa, threads: usize, target: Target) -> Setup {
    setup_with_dots(isa, Dots::of(isa), threads, target)
}

fn setup_with_dots(isa: Isa, dots: Dots, threads: usize, target: Target) -> Setup {
    let mut setup = Setup::new(
        format!("{isa:?}, large from {}", target.large_tensor),
        move |options| {
            Box::new(Cpu {
                isa,
                dots,
                target,
                ..Cpu::new(options.threads).unwrap()
            })
        },
    );
    setup.options.threads = threads;
    setup
}

/// The kernels of a step over the whole batch, each sweep before those inside it.
fn kernels(case: &Case, large: usize) -> Vec<Kernel> {
    let (graph, watch) = (
        case.whole_step(&optimizer(&[("type", "sgd")])),
        &Watch::default(),
    );
    let graph = for_kernels(graph, large, None, watch).unwrap();
    let program = to_program(&graph, &case.specs, &Options::default(), large, watch).unwrap();
    let mut kernels = Vec::new();
    for step in program.steps {
        kernels.push(step.kernel.clone());
        if let Kernel::Sweep(sweep) = step.kernel {
            kernels.extend(sweep.body.steps.into_iter().map(|step| step.kernel));
        }
    }
    kernels
}

/// Returns the kernels of its training step.
fn check(name: &str, batch: usize, build: impl Fn(&mut Net) -> Result<Id>) -> Vec<Kernel> {
    let case = Case::new(name, 1, batch, &build);
    case.check(&setups(3));
    kernels(&case, TARGET.large_tensor)
}
