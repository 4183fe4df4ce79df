//! The vector functions keep to the errors that they state.

use super::harness::instruction_sets;
use crate::compile::Options;
use crate::cpu::simd::Isa;
use crate::cpu::{Engine, Inference};
use crate::ir::{Builder, Graph, Unary, evaluate};
use crate::weights::Store;

fn graph(kind: Unary, size: usize) -> Graph {
    let mut b = Builder::new();
    let x = b.input(0, &[size]).unwrap();
    let y = b.unary(kind, x).unwrap();
    b.finish(vec![y], Vec::new())
}

fn apply(isa: Isa, kind: Unary, inputs: &[f32]) -> Vec<f32> {
    let graph = graph(kind, inputs.len());
    let inference = Inference::compile_for(&graph, &[], &Options::default(), isa).unwrap();
    let (mut engine, store) = (Engine::new(1).unwrap(), Store::initialize(&[], 0));
    let outputs = engine.infer(&inference, &store, &mut |_, slots| {
        slots[0].copy_from_slice(inputs);
        Ok(())
    });
    outputs.unwrap()[0].to_vec()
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
