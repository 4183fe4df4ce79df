//! Shapes that nobody chose, and tensors that outgrow a binding or a grid.

use anyhow::Result;

use super::{setups, within};
use crate::diagnostic::Failure;
use crate::engine::gpu::Limits;
use crate::engine::gpu::compile::Compiled;
use crate::engine::gpu::tuning::TILES;
use crate::engine::interface::Executable;
use crate::engine::strategy::Strategy;
use crate::engine::tests::harness::{Case, Net, assert_close, optimizer, widened, window};
use crate::engine::tests::math::check_errors;
use crate::engine::tests::networks::{graph_count, network};
use crate::engine::tests::ops::{convolution, indices};
use crate::ir::{Id, Unary};

const BATCH: usize = 3;

/// Pages of 4 KB, which small tensors outgrow as large ones do real pages.
fn cramped() -> Limits {
    Limits {
        page: 1024,
        groups_per_axis: 23,
        threads: 128,
        busy_threads: 32,
        ..Limits::default()
    }
}

#[test]
fn random_networks_match_the_reference() {
    let (mut setups, recomputations) = (setups(), Vec::from_iter(Strategy::recomputations(BATCH)));
    setups.extend(within(Limits {
        page: 4096,
        ..cramped()
    }));
    for (seed, setup) in setups.iter().cycle().take(graph_count(9)).enumerate() {
        let mut setup = setup.clone();
        match seed % 4 {
            0 => setup.options.reuse_buffers = false,
            1 => setup.strategy = Strategy::splits(BATCH).nth(1),
            2 => setup.strategy = Some(recomputations[seed % recomputations.len()]),
            _ => {}
        }
        Case::new(&format!("network {seed}"), seed as u64, BATCH, &network).check(&[setup]);
    }
}

fn embedded(net: &mut Net, words: usize) -> Result<Id> {
    let (table, ids) = (net.weight(&[words, 24])?, indices(net, &[19], words)?);
    let (rows, kernel) = (net.b.gather(table, ids, 0, 0)?, net.weight(&[24, 45])?);
    let (product, noise) = (
        net.b.matmul(rows, kernel)?,
        net.b.random(&[net.rows, 19, 45])?,
    );
    net.b.mul(product, noise)
}

#[test]
fn tensors_span_pages_and_steps_are_cut_to_fit_the_bindings() {
    let (Some(tight), Some(roomy)) = (within(cramped()), within(Limits::default())) else {
        return;
    };
    let (build, adam) = (
        |net: &mut Net| embedded(net, 120),
        optimizer(&[("type", "adam")]),
    );
    let case = Case::new("paged", 0, 2, &build);
    case.check(std::slice::from_ref(&tight));
    let dispatches = |setup| {
        Compiled::of(case.training(&adam, setup).unwrap().plan.programs()[0])
            .actions
            .len()
    };
    assert!(dispatches(&tight) > dispatches(&roomy));
    let [found, expected] = [&tight, &roomy].map(|setup| case.step(&adam, setup).unwrap().1);
    for (found, expected) in found.weights.iter().zip(&expected.weights) {
        assert_close(
            &widened(&found.to_floats()),
            &widened(&expected.to_floats()),
            1e-6,
            "a weight",
        );
        assert_close(
            &widened(&found.state[1]),
            &widened(&expected.state[1]),
            1e-6,
            "a moment",
        );
    }
}

#[test]
fn a_batch_beyond_the_bindings_is_split_and_a_weight_is_refused() {
    let Some(tight) = within(cramped()) else {
        return;
    };
    let (small, large) = (
        |net: &mut Net| embedded(net, 10),
        |net: &mut Net| embedded(net, 400),
    );
    let sgd = optimizer(&[("type", "sgd")]);
    assert!(
        Case::new("long", 0, 16, &small)
            .training(&sgd, &tight)
            .unwrap()
            .strategy
            .rows
            < 16
    );
    let error = Case::new("wide", 0, 2, &large)
        .training(&sgd, &tight)
        .err()
        .unwrap();
    assert!(
        Failure::is_memory(&error) && error.to_string().contains("8 buffers"),
        "{error}"
    );
}

#[test]
fn every_tile_is_chosen_for_some_shape_and_is_right() {
    let mut unused = TILES.to_vec();
    for (busy_threads, [rows, depth, columns]) in [
        (32, [250, 19, 125]),
        (32, [60, 19, 63]),
        (256, [60, 19, 63]),
        (32, [125, 19, 30]),
        (32, [30, 19, 125]),
        (32, [30, 1100, 31]),
        (32, [125, 19, 15]),
        (32, [15, 19, 125]),
        (32, [30, 19, 15]),
        (32, [15, 19, 30]),
    ] {
        let Some(setup) = within(Limits {
            busy_threads,
            ..Limits::default()
        }) else {
            return;
        };
        let build = |net: &mut Net| {
            let (x, kernel) = (net.input(&[rows, depth])?, net.weight(&[depth, columns])?);
            net.b.matmul(x, kernel)
        };
        let case = Case::new(&format!("{rows}×{depth}×{columns}"), 0, 1, &build);
        let training = case
            .training(&optimizer(&[("type", "sgd")]), &setup)
            .unwrap();
        for (text, _) in &Compiled::of(training.plan.programs()[0]).shaders {
            unused.retain(|tile| !text.contains(&format!("// {tile:?}")));
        }
        case.check(&[setup]);
    }
    assert_eq!(unused, []);
}

#[test]
fn long_sums_are_cut_into_parts() {
    let build = |net: &mut Net| {
        let y = convolution(
            net,
            [40, 41, 3],
            5,
            window([3, 3], [1, 1], [1, 1], [1; 4]),
            1,
        )?;
        let (gamma, beta) = (net.weight(&[5])?, net.weight(&[5])?);
        net.b.norm(y, gamma, beta, &[0, 1, 2], 1e-3)
    };
    Case::new("a normalized convolution", 0, 2, &build)
        .check(&Vec::from_iter(within(Limits::default())));
}

/// An exponential may be off by 3 + 2·|x| units in the last place, in Vulkan.
#[test]
fn functions_keep_close_to_the_exact_ones() {
    let cases = [
        (Unary::Exp, -80.0..80.0, 2e-5, 0.0),
        (Unary::Sigmoid, f32::MIN..f32::MAX, 0.0, 1e-6),
        (Unary::Tanh, f32::MIN..f32::MAX, 3e-6, 0.0),
        (Unary::Log, 0.0..f32::MAX, 1e-6, 0.0),
        (Unary::Erf, f32::MIN..f32::MAX, 0.0, 1e-6),
        (Unary::Sin, -1000.0..1000.0, 0.0, 1e-6),
        (Unary::Cos, -1000.0..1000.0, 0.0, 1e-6),
        (Unary::RoundToHalf, -65519.0..65519.0, 0.0, 0.0),
    ];
    check_errors(&Vec::from_iter(within(Limits::default())), cases);
}
