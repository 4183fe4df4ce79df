//! What a whole training step promises, on any engine.

use anyhow::Result;

use super::harness::{Case, Net, Setup, assert_close, optimizer, widened, window};
use super::ops::indices;
use crate::engine::interface::IndexOutOfRange;
use crate::engine::strategy::Strategy;
use crate::ir::{Id, Unary};
use crate::layers::Optimizer;
use crate::weights::Store;

/// Large enough that every kind of step is shared among threads.
pub fn residual_net(net: &mut Net) -> Result<Id> {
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
pub fn momentum() -> Optimizer {
    optimizer(&[("type", "sgd"), ("momentum", "0.9")])
}

pub fn assert_same_gradients(found: &Store, expected: &Store, tolerance: f64) {
    for (found, expected) in found.weights.iter().zip(&expected.weights) {
        assert_close(
            &widened(&found.state[0]),
            &widened(&expected.state[0]),
            tolerance,
            &found.spec.name,
        );
    }
}

fn each_engine() -> Vec<Setup> {
    let setups = std::iter::once(crate::engine::cpu::tests::best_setup(2));
    #[cfg(feature = "gpu")]
    let setups = setups.chain(crate::engine::gpu::tests::setups().pop());
    setups.collect()
}

#[test]
fn half_activations_save_memory_and_an_overflow_changes_nothing() {
    let case = Case::new("net", 0, 16, &residual_net);
    for plain in each_engine() {
        let (_, exact) = case.step(&momentum(), &plain).unwrap();
        let (mut half, mut scale) = (plain.clone(), 65536.0);
        half.options.half_activations = true;
        let mut engine = half.engine();
        let rounded = loop {
            let (attempt, store) = case
                .attempt(&mut *engine, &momentum(), &half, scale)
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
        assert!(activations(&half) < activations(&plain));
    }
}

/// With the batch whole, and sample by sample.
fn whole_and_split() -> impl Iterator<Item = Setup> {
    each_engine().into_iter().flat_map(|whole| {
        let mut split = whole.clone();
        split.strategy = Strategy::splits(4).last();
        [whole, split]
    })
}

#[test]
fn a_loss_that_is_not_finite_changes_nothing() {
    let build = |net: &mut Net| {
        let x = net.probe(&[50])?;
        net.b.unary(Unary::Log, x)
    };
    let case = Case::new("log", 0, 4, &build);
    for setup in whole_and_split() {
        let (loss, store) = case.step(&momentum(), &setup).unwrap();
        assert!(loss.is_nan());
        assert_eq!(store, case.store(&momentum()));
    }
}

#[test]
fn an_index_out_of_range_is_an_error_that_names_its_row() {
    let build = |net: &mut Net| {
        let (table, ids) = (net.weight(&[50, 4])?, indices(net, &[8], 53)?);
        net.b.gather(table, ids, 0, 0)
    };
    let with_late_culprit = |seed| {
        let (case, mut drawn) = (Case::new("gather", seed, 4, &build), [0.0; 32]);
        case.fill()(0..4, &mut [&mut drawn]).unwrap();
        let ids = drawn.map(|x| (x.abs() * 52.99) as i32);
        let first = ids.iter().position(|&id| id >= 50).filter(|&at| at >= 8)?;
        Some((case, ids, first))
    };
    let (case, ids, first) = (0..).find_map(with_late_culprit).unwrap();
    for setup in whole_and_split() {
        let error = case.step(&momentum(), &setup).unwrap_err();
        let error = error.downcast::<IndexOutOfRange>().unwrap();
        assert_eq!(
            (error.row, error.value, error.limit),
            (first / 8, ids[first], 50)
        );
    }
}
