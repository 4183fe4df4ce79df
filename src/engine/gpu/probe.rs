//! Refuses a software device that would give wrong answers without a word.

use anyhow::{Result, ensure};

use super::compile::Compiled;
use super::limits::Limits;
use super::runtime::Runner;
use crate::diagnostic::Failure;
use crate::engine::inference::Inference;
use crate::engine::interface::Executable;
use crate::engine::options::Options;
use crate::ir::Builder;
use crate::weights::Store;

/// Older builds of lavapipe end a shader's loops after 65,535 turns.
const TURNS: usize = 70_000;

/// Has one thread add up that many ones.
pub fn check_long_loops(runner: &mut Runner, driver: &str) -> Result<()> {
    let mut b = Builder::new();
    let (row, column) = (b.filled(1.0, &[1, TURNS])?, b.filled(1.0, &[TURNS, 1])?);
    let sum = b.matmul(row, column)?;
    let one_thread = Limits {
        busy_threads: 1,
        ..*runner.limits()
    };
    let probe = Inference::compile(
        &one_thread,
        &b.finish(vec![sum], Vec::new()),
        &[],
        &Options::default(),
    )?;
    let readings = runner.infer(
        Compiled::of(&*probe.program),
        &Store::default(),
        1,
        &|_, _| Ok(()),
    )?;
    ensure!(
        readings.outputs[0] == [TURNS as f32],
        Failure::Device(format!(
            "the driver {driver} ends long loops early, and would give wrong results\nhelp: use the lavapipe of Mesa 26, or --engine cpu"
        ))
    );
    Ok(())
}
