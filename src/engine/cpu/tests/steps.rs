//! What a whole training step promises.

use anyhow::Result;

use super::best_setup as setup;
use crate::engine::cpu::Cpu;
use crate::engine::strategy::Strategy;
use crate::engine::tests::harness::{Case, Net, Setup, optimizer, window};
use crate::engine::tests::promises::{assert_same_gradients, momentum, residual_net};
use crate::ir::{Id, Unary};

#[test]
fn the_bits_do_not_depend_on_threads_or_swapping() {
    let (case, adam) = (
        Case::new("net", 0, 16, &residual_net),
        optimizer(&[("type", "adam")]),
    );
    let alone = case.step(&adam, &setup(1)).unwrap();
    let (folder, mut swapping) = (tempfile::tempdir().unwrap(), setup(2));
    swapping.options.swap_folder = Some(folder.path().to_owned());
    for setup in [&setup(2), &setup(7), &swapping] {
        assert!(case.step(&adam, setup).unwrap() == alone, "{setup:?}");
    }
    let activations = |setup: &Setup| {
        case.training(&adam, setup)
            .unwrap()
            .demand
            .actual
            .activations
    };
    assert!(activations(&swapping) < activations(&setup(2)) / 2);
}

/// No layer couples its samples, and it does much with few weights.
fn separable_net(net: &mut Net) -> Result<Id> {
    let mut x = net.input(&[40, 40, 24])?;
    for size in [3, 2, 1] {
        let filter = net.weight(&[size, size, 24, 24])?;
        let y = net
            .b
            .conv(x, filter, window([size; 2], [1, 1], [1, 1], [0; 4]), 1)?;
        let shape = net.b.shape(y).to_vec();
        let noise = net.b.random(&shape)?;
        let noisy = net.b.mul(y, noise)?;
        x = net.b.unary(Unary::Tanh, noisy)?;
    }
    Ok(x)
}

#[test]
fn parts_that_run_side_by_side_give_the_same_bits_on_any_threads() {
    // One part for each track, then two for most, with a short one last.
    for (batch, rows) in [(4, 2), (13, 2)] {
        let case = Case::new("net", 0, batch, &separable_net);
        assert_eq!(
            case.training(&momentum(), &setup(2)).unwrap().strategy.rows,
            rows
        );
        let step = |setup: &Setup| case.step(&momentum(), setup).unwrap();
        let alone = step(&setup(1));
        for threads in [2, 3, 7] {
            assert!(step(&setup(threads)) == alone, "{threads} threads");
        }
        let mut whole = setup(2);
        whole.strategy = Strategy::splits(batch).next();
        assert_same_gradients(&alone.1, &step(&whole).1, 1e-5);
    }
}

#[test]
fn the_gradient_through_a_long_filter_takes_little_memory() {
    let build = |net: &mut Net| {
        let (x, filter) = (net.probe(&[1, 4000, 1])?, net.weight(&[1, 251, 1, 32])?);
        net.b.conv(
            x,
            filter,
            window([1, 251], [1, 1], [1, 1], [0, 0, 125, 125]),
            1,
        )
    };
    let training = Case::new("long", 0, 1, &build)
        .training(&momentum(), &setup(1))
        .unwrap();
    let result_bytes = 4 * 4000 * 32;
    assert!(training.demand.actual.activations < 4 * result_bytes);
}

#[test]
fn tracks_leave_no_memory_behind_for_a_batch_that_is_not_split() {
    let case = Case::new("net", 0, 4, &separable_net);
    let mut engine = Cpu::new(2).unwrap();
    for (strategy, held) in [(None, (2, 2)), (Strategy::splits(4).next(), (0, 1))] {
        let mut setup = setup(2);
        setup.strategy = strategy;
        case.attempt(&mut engine, &momentum(), &setup, 1.0).unwrap();
        assert_eq!(
            (
                engine.resources.sums.len(),
                engine.resources.workspaces.len()
            ),
            held
        );
    }
}
