//! The vector functions keep to the errors that they state.

use super::harness::{Setup, instruction_sets};
use crate::engine::Engine;
use crate::engine::cpu::simd::Isa;
use crate::engine::inference::Inference;
use crate::engine::options::Options;
use crate::ir::{Builder, Graph, Unary, evaluate, to_integer};
use crate::weights::Store;

fn graph(kind: Unary, size: usize) -> Graph {
    let mut b = Builder::new();
    let x = b.input(0, &[size]).unwrap();
    let y = b.unary(kind, x).unwrap();
    b.finish(vec![y], Vec::new())
}

fn apply(isa: Isa, kind: Unary, inputs: &[f32]) -> Vec<f32> {
    let graph = graph(kind, inputs.len());
    let (mut engine, store) = (Setup::new(isa, 1).engine(), Store::default());
    let program = Inference::compile(&engine, &graph, &[], &Options::default())
        .unwrap()
        .program;
    let readings = engine.infer(&*program, &store, 1, &|_, slots| {
        slots[0].copy_from_slice(inputs);
        Ok(())
    });
    readings.unwrap().outputs[0].to_vec()
}

#[test]
fn errors_are_as_stated() {
    // Every 40,009th normal float, which visits all exponents.
    let sizes = (f32::MIN_POSITIVE.to_bits()..f32::MAX.to_bits())
        .step_by(40_009)
        .map(f32::from_bits);
    let cases = [
        (Unary::Exp, -87.0..88.0, 2e-7, 0.0),
        (Unary::Sigmoid, -87.0..f32::MAX, 3e-7, 0.0),
        (Unary::Tanh, f32::MIN..f32::MAX, 4e-7, 0.0),
        (Unary::Log, 0.0..f32::MAX, 3e-7, 0.0),
        (Unary::Erf, f32::MIN..f32::MAX, 0.0, 7e-7),
    ];
    for (kind, range, relative, absolute) in cases {
        let inputs: Vec<_> = sizes
            .clone()
            .flat_map(|x| [x, -x])
            .filter(|x| range.contains(x))
            .collect();
        let graph = graph(kind, inputs.len());
        let exact = evaluate(&graph, &|_| super::harness::widened(&inputs))
            .unwrap()
            .swap_remove(graph.outputs[0].0);
        for isa in instruction_sets() {
            for ((x, found), exact) in inputs.iter().zip(apply(isa, kind, &inputs)).zip(&exact) {
                let error = (f64::from(found) - exact).abs();
                assert!(
                    error <= absolute + relative * exact.abs(),
                    "{kind:?} of {x} is {found}, not {exact}, with {isa:?}"
                );
            }
        }
    }
}

#[test]
fn extremes_saturate() {
    for isa in instruction_sets() {
        let ends = [f32::NEG_INFINITY, -1e10, 1e10, f32::INFINITY];
        assert_eq!(
            apply(isa, Unary::Exp, &ends),
            [0.0, 0.0, f32::INFINITY, f32::INFINITY]
        );
        assert_eq!(apply(isa, Unary::Sigmoid, &ends), [0.0, 0.0, 1.0, 1.0]);
        assert_eq!(apply(isa, Unary::Tanh, &ends), [-1.0, -1.0, 1.0, 1.0]);
        assert_eq!(
            apply(isa, Unary::Log, &[0.0, f32::INFINITY]),
            [f32::NEG_INFINITY, f32::INFINITY]
        );
    }
}

#[test]
fn what_is_no_index_stays_out_of_range_as_an_integer() {
    let values = [0.0, -0.0, 2.9, 16_777_215.0, -0.5, -7.0, f32::NAN, 1e20];
    for isa in instruction_sets() {
        // A graph's outputs are floats, so this converts both ways.
        let found = apply(isa, Unary::ToInteger, &values);
        assert_eq!(
            found[..7],
            [0.0, 0.0, 2.0, 16_777_215.0, -1.0, -7.0, -1.0],
            "{isa:?}"
        );
        assert_eq!(
            found[..7],
            values.map(|value| to_integer(value) as f32)[..7]
        );
        assert!(found[7] > 2e9);
    }
}
