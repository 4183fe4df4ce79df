//! Every engine against the reference evaluator, and gradients against finite differences.

pub mod harness;
mod loops;
pub mod math;
pub mod networks;
pub mod ops;
pub mod promises;

use harness::Setup;

/// Each instruction set of this machine, and each way to use its GPU.
fn every_setup() -> Vec<Setup> {
    setups_with_gpus(usize::MAX)
}

#[cfg_attr(not(feature = "gpu"), allow(unused_variables))]
fn setups_with_gpus(most: usize) -> Vec<Setup> {
    let setups = super::cpu::tests::setups(3).into_iter();
    #[cfg(feature = "gpu")]
    let setups = setups.chain(super::gpu::tests::setups().into_iter().take(most));
    setups.collect()
}
