//! The paths that only large tensors take, against the reference.

use super::check;
use crate::engine::cpu::rewrites::Kernel;
use crate::engine::tests::harness::{Net, window};
use crate::engine::tests::ops::convolution;
use crate::ir::{Resize, Unary};
use crate::weights::TensorType;

fn swept(kernels: &[Kernel]) -> impl Iterator<Item = &Kernel> {
    let bodies = kernels.iter().filter_map(|kernel| match kernel {
        Kernel::Sweep(sweep) => Some(&sweep.body.steps),
        _ => None,
    });
    bodies.flatten().map(|step| &step.kernel)
}

#[test]
fn convolutions_and_a_batch_norm_in_sweeps() {
    let kernels = check("a normalized block", 8, |net| {
        let taps = window([3, 3], [1, 1], [1, 1], [1; 4]);
        let (x, filter) = (net.probe(&[31, 30, 8])?, net.weight(&[3, 3, 8, 18])?);
        let y = net.b.conv(x, filter, taps, 1)?;
        // Far from zero, so that a variance which cancels would show.
        let shifted = net.b.offset(y, 10.0)?;
        let (gamma, beta) = (net.weight(&[18])?, net.weight(&[18])?);
        let normal = net.b.norm(shifted, gamma, beta, &[0, 1, 2], 1e-3)?;
        let (soft, mixer) = (net.b.unary(Unary::Tanh, normal)?, net.weight(&[18, 5])?);
        net.b.matmul(soft, mixer)
    });
    assert!(swept(&kernels).any(|kernel| matches!(kernel, Kernel::Winograd(_))));
    assert!(swept(&kernels).any(|kernel| matches!(kernel, Kernel::Product(_))));
}

#[test]
fn winograd_with_filters_that_all_blocks_share() {
    // 200 tiles, and two blocks each of channels and of filters.
    check("Winograd", 1, |net| {
        let taps = window([3, 3], [1, 1], [1, 1], [1; 4]);
        convolution(net, [1, 800, 65], 66, taps, 1)
    });
}

#[test]
fn a_narrow_linear_layer_is_folded_into_the_next() {
    let (steps, narrow, wide, next) = (40, 3, 32, 21);
    let kernels = check("two linear layers", 8, |net: &mut Net| {
        let (x, first) = (net.probe(&[steps, narrow])?, net.weight(&[narrow, wide])?);
        let mut y = net.b.matmul(x, first)?;
        for shape in [&[wide][..], &[steps, wide]] {
            let term = net.weight(shape)?;
            y = net.b.add(y, term)?;
        }
        let second = net.weight(&[wide, next])?;
        net.b.matmul(y, second)
    });
    let multiplications = kernels.iter().map(|kernel| match kernel {
        Kernel::Product(product) => product.a.size() * product.b.shape.last().unwrap(),
        _ => 0,
    });
    let second_alone = 3 * 8 * steps * wide * next;
    assert!(multiplications.sum::<usize>() < second_alone / 2);
}

#[test]
fn each_piece_reads_its_own_part_of_a_constant() {
    // With one sample, a piece can be one row, which has one weight of the interpolation.
    check("a resize", 1, |net| {
        let resize = Resize {
            bilinear: true,
            align_corners: false,
            half_pixel: true,
        };
        let (x, mixer) = (net.probe(&[16, 128, 128])?, net.weight(&[128, 2])?);
        let tall = net.b.resize(x, resize, [32, 128])?;
        net.b.matmul(tall, mixer)
    });
}

#[test]
fn each_piece_reads_its_own_part_of_a_packed_weight() {
    check("two long sums", 2, |net| {
        let x = net.probe(&[16384])?;
        let mut sums = Vec::new();
        for _ in 0..2 {
            let weight = net.frozen(&[16384, 8], TensorType::Fp16)?;
            sums.push(net.b.matmul(x, weight)?);
        }
        net.b.mul(sums[0], sums[1])
    });
}
