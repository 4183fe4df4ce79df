//! Single functions, over all floats.

use std::ops::Range;

use super::every_setup;
use super::harness::{Setup, widened};
use crate::engine::inference::Inference;
use crate::engine::options::Options;
use crate::ir::{Binary, Builder, Graph, Unary, evaluate, to_integer};
use crate::weights::Store;

fn graph(kind: Unary, size: usize) -> Graph {
    let mut b = Builder::new();
    let x = b.input(0, &[size]).unwrap();
    let y = b.unary(kind, x).unwrap();
    b.finish(vec![y], Vec::new())
}

fn apply(setup: &Setup, kind: Unary, inputs: &[f32]) -> Vec<f32> {
    infer(setup, &graph(kind, inputs.len()), inputs)
}

fn infer(setup: &Setup, graph: &Graph, inputs: &[f32]) -> Vec<f32> {
    let (mut engine, store) = (setup.engine(), Store::default());
    let program = Inference::compile(&*engine, graph, &[], &Options::default())
        .unwrap()
        .program;
    let readings = engine.infer(&*program, &store, 1, &|_, slots| {
        slots[0].copy_from_slice(inputs);
        Ok(())
    });
    readings.unwrap().outputs[0].to_vec()
}

/// Each case has the inputs that it holds for, and a relative and an absolute error.
pub fn check_errors(
    setups: &[Setup],
    cases: impl IntoIterator<Item = (Unary, Range<f32>, f64, f64)>,
) {
    // Every 40,009th normal float, which visits all exponents.
    let sizes = (f32::MIN_POSITIVE.to_bits()..f32::MAX.to_bits())
        .step_by(40_009)
        .map(f32::from_bits);
    for (kind, range, relative, absolute) in cases {
        let inputs: Vec<_> = sizes
            .clone()
            .flat_map(|x| [x, -x])
            .filter(|x| range.contains(x))
            .collect();
        let graph = graph(kind, inputs.len());
        let exact = evaluate(&graph, &|_| widened(&inputs))
            .unwrap()
            .swap_remove(graph.outputs[0].0);
        for setup in setups {
            for ((x, found), exact) in inputs.iter().zip(apply(setup, kind, &inputs)).zip(&exact) {
                let error = (f64::from(found) - exact).abs();
                assert!(
                    error <= absolute + relative * exact.abs(),
                    "{kind:?} of {x} is {found}, not {exact}, with {setup:?}"
                );
            }
        }
    }
}

#[test]
fn extremes_saturate() {
    for setup in &every_setup() {
        let ends = [f32::NEG_INFINITY, -1e10, 1e10, f32::INFINITY];
        assert_eq!(
            apply(setup, Unary::Exp, &ends),
            [0.0, 0.0, f32::INFINITY, f32::INFINITY]
        );
        assert_eq!(apply(setup, Unary::Sigmoid, &ends), [0.0, 0.0, 1.0, 1.0]);
        assert_eq!(apply(setup, Unary::Tanh, &ends), [-1.0, -1.0, 1.0, 1.0]);
        assert_eq!(
            apply(setup, Unary::Log, &[0.0, f32::INFINITY]),
            [f32::NEG_INFINITY, f32::INFINITY]
        );
    }
}

#[test]
fn what_is_no_index_stays_out_of_range_as_an_integer() {
    let values = [0.0, -0.0, 2.9, 16_777_215.0, -0.5, -7.0, f32::NAN, 1e20];
    for setup in &every_setup() {
        // A graph's outputs are floats, so this converts both ways.
        let found = apply(setup, Unary::ToInteger, &values);
        assert_eq!(
            found[..7],
            [0.0, 0.0, 2.0, 16_777_215.0, -1.0, -7.0, -1.0],
            "{setup:?}"
        );
        assert_eq!(
            found[..7],
            values.map(|value| to_integer(value) as f32)[..7]
        );
        assert!(found[7] > 2e9);
    }
}

#[test]
fn a_nan_comes_through_a_relu() {
    for setup in &every_setup() {
        assert!(
            apply(setup, Unary::Relu, &[f32::NAN; 2])[0].is_nan(),
            "{setup:?}"
        );
    }
}

#[test]
fn a_nan_comes_through_a_clamp() {
    let mut b = Builder::new();
    let x = b.input(0, &[4]).unwrap();
    let [low, high] = [-1.0, 6.0].map(|limit| b.scalar(limit));
    let raised = b.binary(Binary::Max, x, low).unwrap();
    let clamped = b.binary(Binary::Min, raised, high).unwrap();
    let graph = b.finish(vec![clamped], Vec::new());
    for setup in &every_setup() {
        let found = infer(setup, &graph, &[-3.0, 2.0, 9.0, f32::NAN]);
        assert_eq!(found[..3], [-1.0, 2.0, 6.0], "{setup:?}");
        assert!(found[3].is_nan(), "{setup:?}");
    }
}
