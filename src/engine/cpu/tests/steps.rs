//! What a whole training step promises.

use anyhow::Result;

use super::harness::{Case, Net, Setup, assert_close, optimizer, widened, window};
use super::ops::indices;
use crate::engine::cpu::simd::Isa;
use crate::engine::interface::IndexOutOfRange;
use crate::engine::strategy::Strategy;
use crate::ir::{Id, Unary};
use crate::layers::Optimizer;
use crate::weights::Store;

/// Large enough that every kind of step is shared among threads.
fn residual_net(net: &mut Net) -> Result<Id> {
    let mut x = net.input(&[16, 16, 24])?;
    for size in [3, 1, 3, 2, 3, 1] {
        let (filter, gamma, beta) = (
            net.weight(&[size, size, 24, 24])?,
            net.weight(&[24])?,
            net.weight(&[24])?,
        );
        let y = net.b.conv(
            x,
            filter,
            window(
                [size; 2],
                [1, 1],
                [1, 1],
                [(size - 1) / 2, size / 2, (size - 1) / 2, size / 2],
            ),
            1,
        )?;
        let normal = net.b.norm(y, gamma, beta, &[0, 1, 2], 1e-3)?;
        let sum = net.b.add(normal, x)?;
        x = net.b.unary(Unary::Tanh, sum)?;
    }
    let (flat, weight) = (
        net.b.reshape(x, &[net.rows, 16 * 16 * 24])?,
        net.weight(&[16 * 16 * 24, 37])?,
    );
    net.b.matmul(flat, weight)
}

/// After its first step, the velocity is the gradient.
fn momentum() -> Optimizer {
    optimizer(&[("type", "sgd"), ("momentum", "0.9")])
}

fn setup(threads: usize) -> Setup {
    Setup::new(Isa::detect().unwrap(), threads)
}

fn assert_same_gradients(found: &Store, expected: &Store, tolerance: f64) {
    for (found, expected) in found.weights.iter().zip(&expected.weights) {
        assert_close(
            &widened(&found.state[0]),
            &widened(&expected.state[0]),
            tolerance,
            &found.spec.name,
        );
    }
}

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
        let whole = Setup {
            strategy: Strategy::splits(batch).next(),
            ..setup(2)
        };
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
    let mut engine = setup(2).engine();
    for (strategy, held) in [(None, (2, 2)), (Strategy::splits(4).next(), (0, 1))] {
        case.attempt(
            &mut engine,
            &momentum(),
            &Setup {
                strategy,
                ..setup(2)
            },
            1.0,
        )
        .unwrap();
        assert_eq!(
            (
                engine.resources.sums.len(),
                engine.resources.workspaces.len()
            ),
            held
        );
    }
}

#[test]
fn half_activations_save_memory_and_an_overflow_changes_nothing() {
    let case = Case::new("net", 0, 16, &residual_net);
    let (_, exact) = case.step(&momentum(), &setup(2)).unwrap();
    let (mut half, mut scale) = (setup(2), 65536.0);
    half.options.half_activations = true;
    let rounded = loop {
        let (attempt, store) = case
            .attempt(&mut half.engine(), &momentum(), &half, scale)
            .unwrap();
        if attempt.is_applied {
            break store;
        }
        assert!(store == case.store(&momentum()));
        scale /= 2.0;
    };
    assert_same_gradients(&rounded, &exact, 5e-3);

    let largest = exact
        .weights
        .iter()
        .flat_map(|weight| &weight.state[0])
        .fold(0.0, |largest, slope| slope.abs().max(largest));
    assert!(
        (32752.0..=65504.0).contains(&(largest * scale)),
        "{largest} with {scale}"
    );

    let activations = |setup: &Setup| {
        case.training(&momentum(), setup)
            .unwrap()
            .demand
            .actual
            .activations
    };
    assert!(activations(&half) < activations(&setup(2)));
}

#[test]
fn a_loss_that_is_not_finite_changes_nothing() {
    let build = |net: &mut Net| {
        let x = net.probe(&[50])?;
        net.b.unary(Unary::Log, x)
    };
    let case = Case::new("log", 0, 4, &build);
    let (loss, store) = case.step(&momentum(), &setup(1)).unwrap();
    assert!(loss.is_nan());
    assert_eq!(store, case.store(&momentum()));
}

#[test]
fn an_index_out_of_range_is_an_error() {
    let build = |net: &mut Net| {
        let (table, ids) = (net.weight(&[5, 4])?, indices(net, &[20], 6)?);
        net.b.gather(table, ids, 0, 0)
    };
    let error = Case::new("gather", 0, 4, &build)
        .step(&momentum(), &setup(1))
        .unwrap_err();
    let error = error.downcast::<IndexOutOfRange>().unwrap();
    assert_eq!((error.value, error.limit), (5, 5));
}
