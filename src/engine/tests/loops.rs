//! Loops, which one engine runs and another writes out.

use anyhow::Result;

use super::harness::{Case, Net};
use super::setups_with_gpus;
use crate::ir::{Id, OpenLoop, Turns, Unary};

/// A gated recurrence with noise, and a running total that only its end reads.
fn recurrence(net: &mut Net, turns: Turns, gives_all: bool) -> Result<Id> {
    let (x, first) = (net.probe(&[turns.count, 18])?, net.probe(&[9])?);
    let (matrix, bias) = (net.weight(&[9, 18])?, net.weight(&[9])?);
    let b = &mut net.b;
    let x = b.transpose(x, &[1, 0, 2])?;
    let mut open = OpenLoop::new(b, turns);
    let (h, total, step) = (
        open.carry(b, first)?,
        open.carry(b, first)?,
        open.each(b, x)?,
    );
    let product = b.matmul(h, matrix)?;
    let sums = b.add(step, product)?;
    let (gate, candidate) = (b.slice(sums, 1, 0, 9)?, b.slice(sums, 1, 9, 9)?);
    let (gate, candidate) = (b.unary(Unary::Sigmoid, gate)?, b.add(candidate, bias)?);
    let (h, noise) = (b.mul(gate, candidate)?, b.random(&[net.rows, 9])?);
    let h = b.mul(h, noise)?;
    let shown = b.unary(Unary::Tanh, h)?;
    let total = b.add(total, shown)?;
    let results = open.close(b, &[h, total], &[shown])?;
    let last = b.mul(results.last[0], results.last[1])?;
    if !gives_all {
        return Ok(last);
    }
    let all = b.add(results.stacked[0], last)?;
    b.transpose(all, &[1, 0, 2])
}

#[test]
fn a_loop_carries_stacks_and_draws_in_either_direction() {
    for (count, backwards, forgets, gives_all) in [
        (4, false, false, true),
        (3, true, false, false),
        (3, true, true, true),
        (1, false, false, true),
    ] {
        let turns = Turns {
            count,
            backwards,
            forgets,
        };
        let build = |net: &mut Net| recurrence(net, turns, gives_all);
        Case::new(
            &format!("{count} turns, backwards {backwards}, forgetting {forgets}"),
            1,
            3,
            &build,
        )
        .check(&setups_with_gpus(1));
    }
}

#[test]
fn carried_values_may_change_places() {
    let build = |net: &mut Net| {
        let (x, y) = (net.probe(&[20])?, net.probe(&[20])?);
        let b = &mut net.b;
        let mut open = OpenLoop::new(
            b,
            Turns {
                count: 3,
                ..Turns::default()
            },
        );
        let (older, newer) = (open.carry(b, x)?, open.carry(b, y)?);
        let sum = b.add(older, newer)?;
        let last = open.close(b, &[newer, sum], &[])?.last;
        b.concat(&last, 1)
    };
    Case::new("Fibonacci", 1, 2, &build).check(&setups_with_gpus(1));
}
