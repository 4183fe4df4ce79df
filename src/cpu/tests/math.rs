//! The vector functions keep to the errors that they state.

use pulp::{Simd, WithSimd};

use super::harness::instruction_sets;
use crate::cpu::simd::Vector;
use crate::ir::{Builder, Unary, evaluate};

struct Apply<'a>(Unary, &'a [f32]);

impl WithSimd for Apply<'_> {
    type Output = Vec<f32>;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> Vec<f32> {
        let mut results = Vec::new();
        for &x in self.1 {
            let x = Vector::splat(simd, x);
            let y = match self.0 {
                Unary::Exp => x.exp(),
                Unary::Log => x.ln(),
                Unary::Tanh => x.tanh(),
                Unary::Sigmoid => x.sigmoid(),
                _ => x.erf(),
            };
            results.push(simd.reduce_max_f32s(y.1));
        }
        results
    }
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
        let mut b = Builder::new();
        let x = b.input(0, &[inputs.len()]).unwrap();
        let y = b.unary(kind, x).unwrap();
        let exact = evaluate(b.graph(), &|_| super::harness::widened(&inputs))
            .unwrap()
            .swap_remove(y.0);
        for isa in instruction_sets() {
            for ((x, found), exact) in inputs.iter().zip(isa.run(Apply(kind, &inputs))).zip(&exact)
            {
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
            isa.run(Apply(Unary::Exp, &ends)),
            [0.0, 0.0, f32::INFINITY, f32::INFINITY]
        );
        assert_eq!(isa.run(Apply(Unary::Sigmoid, &ends)), [0.0, 0.0, 1.0, 1.0]);
        assert_eq!(isa.run(Apply(Unary::Tanh, &ends)), [-1.0, -1.0, 1.0, 1.0]);
        assert_eq!(
            isa.run(Apply(Unary::Log, &[0.0, f32::INFINITY])),
            [f32::NEG_INFINITY, f32::INFINITY]
        );
    }
}
