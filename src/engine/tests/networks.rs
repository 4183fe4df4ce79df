//! Seeded random networks, which try the passes and the memory plan on shapes that nobody chose.

use anyhow::Result;

use super::harness::{Net, window};
use crate::ir::{Binary, Id, Pooling, Reduction, Resize, Unary, Window};
use crate::weights::TensorType;

fn random_window(net: &mut Net, image: &[usize], dilates: bool) -> Window {
    loop {
        let mut pair = |most: usize| [0; 2].map(|_| net.rng.usize(1..=most));
        let (size, stride, dilation) = (pair(3), pair(2), pair(if dilates { 2 } else { 1 }));
        let window = window(
            size,
            stride,
            dilation,
            [0, 0, 1, 1].map(|axis| net.rng.usize(0..size[axis])),
        );
        if (0..2).all(|axis| window.output_size(axis, image[axis + 1]).is_some()) {
            return window;
        }
    }
}

/// A new weight, perhaps frozen, or an earlier one of that shape.
fn some_weight(net: &mut Net, shape: &[usize]) -> Result<Id> {
    match net.specs.iter().position(|spec| spec.shape == shape) {
        Some(earlier) if net.rng.bool() => net.b.param(earlier, shape),
        _ if net.rng.u8(..5) == 0 => net.frozen(shape, TensorType::Fp32),
        _ => net.weight(shape),
    }
}

/// One more image from the last of `images` or, for a branch, an earlier one. Samples stay independent.
fn grow(net: &mut Net, images: &[Id]) -> Result<Id> {
    let x = images[if net.rng.u8(..4) == 0 {
        net.rng.usize(..images.len())
    } else {
        images.len() - 1
    }];
    let shape = net.b.shape(x).to_vec();
    let alike: Vec<_> = images
        .iter()
        .copied()
        .filter(|&other| net.b.shape(other) == shape)
        .collect();
    let (other, axis) = (alike[net.rng.usize(..alike.len())], net.rng.usize(1..4));
    match net.rng.u8(..15) {
        0..=2 => {
            let window = random_window(net, &shape, true);
            let groups = [1, 1, shape[3]][net.rng.usize(..3)];
            let filters = if groups > 1 {
                groups
            } else {
                [shape[3], net.rng.usize(1..20)][net.rng.usize(..2)]
            };
            let filter = some_weight(
                net,
                &[window.size[0], window.size[1], shape[3] / groups, filters],
            )?;
            net.b.conv(x, filter, window, groups)
        }
        3 => {
            let (kind, window) = (
                [Pooling::Max, Pooling::Average][net.rng.usize(..2)],
                random_window(net, &shape, false),
            );
            net.b.pool(kind, x, window)
        }
        4 => {
            let weight = some_weight(net, &[shape[3], shape[3]])?;
            net.b.matmul(x, weight)
        }
        5 => {
            let bias = some_weight(net, &[shape[3]])?;
            net.b.add(x, bias)
        }
        6 => net.b.unary(
            [Unary::Relu, Unary::Tanh, Unary::Sigmoid, Unary::Gelu][net.rng.usize(..4)],
            x,
        ),
        7 | 8 => net.b.binary(
            [Binary::Add, Binary::Sub, Binary::Mul][net.rng.usize(..3)],
            x,
            other,
        ),
        9 => {
            let mut axes = [0, 1, 2, 3];
            net.rng.shuffle(&mut axes[1..]);
            let turned = net.b.transpose(x, &axes)?;
            if net.rng.bool() {
                Ok(turned)
            } else {
                net.b.reshape(turned, &shape)
            }
        }
        10 => {
            let start = net.rng.usize(..shape[axis]);
            let part = net
                .b
                .slice(x, axis, start, net.rng.usize(1..=shape[axis] - start))?;
            net.b.concat(&[other, part], axis)
        }
        11 => {
            let (gamma, beta) = (
                some_weight(net, &[shape[3]])?,
                some_weight(net, &[shape[3]])?,
            );
            net.b.norm(x, gamma, beta, &[axis, 3], 0.1)
        }
        12 => {
            let summary = net.b.reduce(
                [Reduction::Mean, Reduction::Max][net.rng.usize(..2)],
                x,
                &[axis],
            )?;
            let soft = net.b.softmax(other)?;
            net.b.mul(soft, summary)
        }
        13 => {
            let resize = Resize {
                bilinear: net.rng.bool(),
                align_corners: false,
                half_pixel: net.rng.bool(),
            };
            net.b.resize(x, resize, [8, shape[2]])
        }
        _ => {
            let noise = net.b.random(&shape)?;
            net.b.mul(x, noise)
        }
    }
}

pub fn network(net: &mut Net) -> Result<Id> {
    let shape = [
        net.rng.usize(1..9),
        net.rng.usize(2..9),
        net.rng.usize(1..12),
    ];
    let mut images = vec![net.probe(&shape)?];
    for _ in 0..net.rng.usize(4..14) {
        images.push(grow(net, &images)?);
    }
    let ends = [
        images[images.len() - 1],
        images[net.rng.usize(..images.len())],
    ];
    let flat = ends.map(|image| {
        net.b
            .reshape(image, &[net.rows, net.b.graph()[image].size() / net.rows])
    });
    net.b
        .concat(&flat.into_iter().collect::<Result<Vec<_>>>()?, 1)
}

pub fn graph_count(usual: usize) -> usize {
    std::env::var("TRAINER_TEST_GRAPHS").map_or(usual, |count| count.parse().unwrap())
}
