//! Products in bfloat16 and in bytes, and one row times an encoded weight.

use anyhow::Result;

use super::{instruction_sets, setup_with, setup_with_dots, setups};
use crate::engine::cpu::dots::{Dot, Dots};
use crate::engine::cpu::simd::Isa;
use crate::engine::cpu::tuning::TARGET;
use crate::engine::tests::harness::{Case, Net, Setup, optimizer, window};
use crate::ir::{Id, OpenLoop, Turns, Unary};
use crate::weights::{Role, TensorType};

/// Of the largest result. Each operand is off by up to 2⁻⁹ of itself, or 2⁻⁷ of the largest in its line.
const OF_PAIRS: f64 = 8e-3;
const OF_BYTES: f64 = 2e-2;

fn narrow(threads: usize, has: impl Fn(Dots) -> bool, tolerance: f64) -> Vec<Setup> {
    let mut all = Vec::from_iter(
        instruction_sets()
            .into_iter()
            .map(|isa| (isa, Dots::of(isa))),
    );
    // Whatever has VNNI also has the way without it.
    for (isa, mut dots) in all.clone() {
        if cfg!(target_arch = "x86_64") && dots.of_integers == Some(Dot::Bytes) {
            (dots.has_pairs, dots.of_integers) = (false, Some(Dot::SevenBits));
            all.push((isa, dots));
        }
    }
    let able = all.into_iter().filter(|&(_, dots)| has(dots));
    let mut setups =
        Vec::from_iter(able.map(|(isa, dots)| setup_with_dots(isa, dots, threads, TARGET)));
    assert!(!setups.is_empty() || cfg!(target_arch = "arm"));
    for setup in &mut setups {
        (setup.options.narrow_products, setup.rounding) = (true, tolerance);
    }
    setups
}

/// It also checks that the narrow way was taken, and that threads change no bit of it.
fn check(name: &str, batch: usize, of_bytes: bool, build: impl Fn(&mut Net) -> Result<Id>) {
    let (case, sgd) = (
        Case::new(name, 1, batch, &build),
        optimizer(&[("type", "sgd"), ("learning_rate", "1")]),
    );
    let [alone, together] = [1, 3].map(|threads| match of_bytes {
        true => narrow(threads, |dots| dots.of_integers.is_some(), OF_BYTES),
        false => narrow(threads, |dots| dots.has_pairs, OF_PAIRS),
    });
    case.check(&together);
    for (mut alone, together) in alone.into_iter().zip(together) {
        let step = |setup: &Setup| case.step(&sgd, setup).unwrap();
        assert!(step(&alone) == step(&together), "{name} with {alone:?}");
        alone.options.narrow_products = false;
        assert!(step(&alone) != step(&together), "{name} with {alone:?}");
    }
}

#[test]
fn dense_layers_in_pairs() {
    for [rows, depth, columns] in [[33, 35, 37], [64, 531, 48], [530, 32, 150], [200, 33, 330]] {
        check(&format!("{rows}×{depth}×{columns}"), rows, false, |net| {
            let (x, matrix, bias) = (
                net.probe(&[depth])?,
                net.weight(&[depth, columns])?,
                net.weight(&[columns])?,
            );
            let y = net.b.matmul(x, matrix)?;
            net.b.add(y, bias)
        });
    }
}

#[test]
fn convolutions_in_pairs() {
    for (size, stride, channels) in [(1, 1, 33), (3, 2, 35), (2, 1, 32)] {
        check(&format!("{size}×{size} by {stride}"), 2, false, |net| {
            let (x, filter) = (
                net.probe(&[7, 6, channels])?,
                net.weight(&[size, size, channels, 34])?,
            );
            net.b
                .conv(x, filter, window([size; 2], [stride; 2], [1, 1], [0; 4]), 1)
        });
    }
}

#[test]
fn a_loops_packed_matrix_in_pairs() {
    check("recurrence", 3, false, |net| {
        let (x, matrix) = (net.probe(&[261])?, net.weight(&[261, 261])?);
        let mut open = OpenLoop::new(
            &net.b,
            Turns {
                count: 2,
                ..Turns::default()
            },
        );
        let h = open.carry(&mut net.b, x)?;
        let sums = net.b.matmul(h, matrix)?;
        let h = net.b.unary(Unary::Tanh, sums)?;
        Ok(open.close(&mut net.b, &[h], &[])?.last[0])
    });
}

#[test]
fn many_activations_wait_in_bfloat16_whatever_the_processor() {
    let build = |net: &mut Net| {
        let mut x = net.probe(&[8, 16])?;
        for _ in 0..12 {
            let matrix = net.weight(&[16, 16])?;
            let sums = net.b.matmul(x, matrix)?;
            x = net.b.unary(Unary::Tanh, sums)?;
        }
        Ok(x)
    };
    let (case, sgd) = (
        Case::new("deep", 1, 32, &build),
        optimizer(&[("type", "sgd")]),
    );
    let [exact, alone, together] = [(false, 1), (true, 1), (true, 3)].map(|(narrows, threads)| {
        let mut setup = setup_with(Isa::detect().unwrap(), threads, 256);
        (setup.options.narrow_products, setup.rounding) = (narrows, 2.0 * OF_PAIRS);
        setup
    });
    let memory = |setup| {
        case.training(&sgd, setup)
            .unwrap()
            .demand
            .actual
            .activations
    };
    assert!(memory(&alone) < memory(&exact) * 4 / 5);
    assert!(case.step(&sgd, &alone).unwrap() == case.step(&sgd, &together).unwrap());
    case.check(&[together]);
}

/// `[depth, columns]`, as a kernel or as a table that is tied to one.
fn frozen(
    net: &mut Net,
    [depth, columns]: [usize; 2],
    dtype: TensorType,
    is_tied: bool,
) -> Result<Id> {
    if !is_tied {
        return net.frozen(&[depth, columns], dtype);
    }
    let table = net.frozen(&[columns, depth], dtype)?;
    net.specs.last_mut().unwrap().role = Role::Table;
    net.b.transpose_matrix(table)
}

#[test]
fn quantized_weights_in_bytes() {
    use TensorType::*;
    for (dtype, rows, sizes, is_tied) in [
        (Q4_0, 13, [160, 149], false),
        (Q4_0, 9, [64, 70], true),
        (Qint8, 50, [1101, 33], false),
        (Q4_0, 1200, [32, 200], false),
        (Q6K, 8, [256, 40], false),
    ] {
        check(&format!("{dtype} of {sizes:?}"), rows, true, |net| {
            let (x, matrix) = (net.probe(&sizes[..1])?, frozen(net, sizes, dtype, is_tied)?);
            net.b.matmul(x, matrix)
        });
    }
    check("a transposed left side", 70, true, |net| {
        let (x, matrix) = (net.probe(&[70])?, net.frozen(&[70, 40], Qint8)?);
        let x = net.b.transpose_matrix(x)?;
        net.b.matmul(x, matrix)
    });
}

#[test]
fn one_row_reads_an_encoded_weight_as_it_lies() {
    for dtype in [TensorType::Fp16, TensorType::Qint8, TensorType::Q4_0] {
        for (sizes, is_tied) in [([96, 64], false), ([288, 256], false), ([64, 75], true)] {
            let build = |net: &mut Net| {
                let (x, matrix) = (net.probe(&sizes[..1])?, frozen(net, sizes, dtype, is_tied)?);
                let (y, bias) = (net.b.matmul(x, matrix)?, net.weight(&sizes[1..])?);
                let y = net.b.add(y, bias)?;
                net.b.unary(Unary::Relu, y)
            };
            Case::new(&format!("{dtype} of {sizes:?}"), 1, 1, &build).check(&setups(3));
        }
    }
}

#[test]
fn a_scattered_left_side_is_copied() {
    let build = |net: &mut Net| {
        let (x, matrix) = (net.probe(&[301])?, net.weight(&[301, 50])?);
        net.b.matmul(x, matrix)
    };
    Case::new("a wide layer's gradient", 1, 270, &build).check(&setups(3));
}
