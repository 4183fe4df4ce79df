//! Every op, and every path through a kernel, on each engine and instruction set of this machine.

use anyhow::Result;

use super::harness::{Case, Net, window};
use super::{every_setup, setups_with_gpus};
use crate::ir::{Attention, Binary, Id, Op, Pooling, Reduction, Resize, Scalar, Unary, Window};
use crate::weights::{Role, TensorType};

fn check(name: &str, batch: usize, build: impl Fn(&mut Net) -> Result<Id>) {
    Case::new(name, 1, batch, &build).check(&every_setup());
}

/// For an op that has one kernel on a GPU, however busy that is.
fn check_pointwise(name: &str, batch: usize, build: impl Fn(&mut Net) -> Result<Id>) {
    Case::new(name, 1, batch, &build).check(&setups_with_gpus(1));
}

fn positive(net: &mut Net, shape: &[usize]) -> Result<Id> {
    let x = net.probe(shape)?;
    net.b.offset(x, 2.0)
}

#[test]
fn unary_ops() {
    use Unary::*;
    for kind in [
        Neg,
        Abs,
        Floor,
        Exp,
        Sin,
        Cos,
        Tanh,
        Sigmoid,
        Relu,
        Relu6,
        LeakyRelu(Scalar(0.1)),
        Elu,
        HardSwish,
        Gelu,
        Erf,
    ] {
        check_pointwise(&format!("{kind:?}"), 3, |net| {
            let x = net.probe(&[67])?;
            let wide = net.b.scale(x, 5.0)?;
            net.b.unary(kind, wide)
        });
    }
    for kind in [Log, Sqrt, Rsqrt] {
        check_pointwise(&format!("{kind:?}"), 3, |net| {
            let x = positive(net, &[67])?;
            net.b.unary(kind, x)
        });
    }
    // A staircase has no finite difference, so the weight comes after it.
    check_pointwise("RoundToHalf", 3, |net| {
        let (x, weight) = (net.input(&[67])?, net.weight(&[67])?);
        let rounded = net.b.unary(RoundToHalf, x)?;
        net.b.mul(rounded, weight)
    });
}

#[test]
fn binary_ops_broadcast() {
    use Binary::*;
    for kind in [Add, Sub, Mul, Div, Max, Min, Pow, Less, Equal] {
        for (left, right) in [
            ([5, 19], [5, 19]),
            ([40, 33], [1, 33]),
            ([40, 1], [40, 32]),
            ([1, 3], [7, 1]),
        ] {
            check_pointwise(&format!("{kind:?} of {left:?} and {right:?}"), 2, |net| {
                let (a, b) = (positive(net, &left)?, positive(net, &right)?);
                net.b.binary(kind, a, b)
            });
        }
    }
    for exponent in [0.0, 0.5, -0.5, 2.0, 3.0, 1.7] {
        check_pointwise(&format!("the power {exponent}"), 2, |net| {
            let (x, exponent) = (positive(net, &[9])?, net.b.scalar(exponent));
            net.b.binary(Pow, x, exponent)
        });
    }
}

#[test]
fn a_fused_step_with_more_values_and_pointers_than_registers() {
    check("a long formula", 2, |net| {
        let x = net.probe(&[5, 27])?;
        let mut terms = Vec::new();
        for _ in 0..17 {
            let other = net.input(&[5, 27])?;
            terms.push(net.b.add(x, other)?);
        }
        terms
            .into_iter()
            .rev()
            .try_fold(x, |product, term| net.b.mul(product, term))
    });
}

#[test]
fn a_sum_sees_the_values_that_its_step_overwrites() {
    for width in [12, 16, 40] {
        check("a sum beside a long formula", 2, |net| {
            let (input, weight) = (net.input(&[3, 5])?, net.weight(&[5, width])?);
            let x = net.b.matmul(input, weight)?;
            let sum = net.b.reduce(Reduction::Sum, x, &[2])?;
            let power = net.b.unary(Unary::Exp, x)?;
            let raised = net.b.offset(power, 1.0)?;
            let soft = [Unary::Log, Unary::Tanh]
                .into_iter()
                .try_fold(raised, |y, kind| net.b.unary(kind, y))?;
            let gated = net.b.mul(x, soft)?;
            let y = net.b.unary(Unary::Gelu, gated)?;
            net.b.add(y, sum)
        });
    }
}

#[test]
fn select_and_random() {
    check("a random choice", 4, |net| {
        let (a, b) = (net.probe(&[3, 700])?, net.probe(&[1, 700])?);
        let (chance, half) = (net.b.random(&[net.rows, 3, 700])?, net.b.scalar(0.5));
        let less = net.b.binary(Binary::Less, chance, half)?;
        let chosen = net.b.select(less, a, b)?;
        let doubled = net.b.scale(chance, 2.0)?;
        let whole = net.b.unary(Unary::Floor, doubled)?;
        net.b.select(whole, chosen, a)
    });
}

#[test]
fn movement() {
    check("slices that overlap, stride and leave gaps", 2, |net| {
        let x = net.probe(&[11, 6])?;
        let parts = [
            net.b.slice(x, 1, 1, 4)?,
            net.b.slice(x, 1, 3, 2)?,
            net.b.strided_slice(x, 1, 2, 3, 3)?,
            net.b.slice(x, 1, 1, 4)?,
        ];
        net.b.concat(&parts, 1)
    });
    check("a padded, reshaped transpose", 2, |net| {
        let x = net.probe(&[3, 5, 17])?;
        let turned = net.b.transpose(x, &[0, 2, 1, 3])?;
        let flat = net.b.reshape(turned, &[net.rows, 15, 17])?;
        let moved = net.b.transpose(flat, &[0, 2, 1])?;
        net.b.pad(moved, &[[0, 0], [2, 1], [0, 3]], -1.5)
    });
    check("a broadcast", 2, |net| {
        let x = net.probe(&[1, 5, 1])?;
        net.b.broadcast(x, &[net.rows, 3, 5, 9])
    });
    for (bilinear, align_corners, half_pixel) in [
        (false, false, false),
        (false, true, false),
        (true, false, true),
        (true, true, false),
    ] {
        check("a resize", 2, |net| {
            let x = net.probe(&[3, 4, 5])?;
            net.b.resize(
                x,
                Resize {
                    bilinear,
                    align_corners,
                    half_pixel,
                },
                [7, 8],
            )
        });
    }
}

/// Whole numbers below `limit`.
pub fn indices(net: &mut Net, shape: &[usize], limit: usize) -> Result<Id> {
    let x = net.input(shape)?;
    let size = net.b.unary(Unary::Abs, x)?;
    let scaled = net.b.scale(size, limit as f32 - 0.01)?;
    net.b.unary(Unary::Floor, scaled)
}

#[test]
fn gathers() {
    check("an embedding", 3, |net| {
        let (table, ids) = (net.weight(&[7, 10])?, indices(net, &[9], 7)?);
        net.b.gather(table, ids, 0, 0)
    });
    check("a few rows of a table, some of them twice", 3, |net| {
        let table = net.weight(&[200, 10])?;
        net.specs[0].role = Role::Table;
        let (ids, more) = (indices(net, &[9], 12)?, indices(net, &[9], 200)?);
        let (rows, others) = (
            net.b.gather(table, ids, 0, 0)?,
            net.b.gather(table, more, 0, 0)?,
        );
        net.b.mul(rows, others)
    });
    check("a cross entropy of classes", 3, |net| {
        let (logits, classes) = (net.probe(&[4, 19])?, indices(net, &[4, 1], 19)?);
        let classes = net.b.unary(Unary::ToInteger, classes)?;
        let labels = net.b.one_hot(classes, 19)?;
        net.b.softmax_cross_entropy(logits, labels)
    });
    check("a gather per sample", 3, |net| {
        let (data, ids) = (net.probe(&[2, 5, 3])?, indices(net, &[4], 5)?);
        net.b.gather(data, ids, 2, 1)
    });
}

#[test]
fn reductions() {
    for kind in [
        Reduction::Sum,
        Reduction::Mean,
        Reduction::Max,
        Reduction::Variance,
    ] {
        for (shape, axes) in [
            ([3, 4, 5], &[2][..]),
            ([3, 4, 5], &[1, 3]),
            ([9, 20, 16], &[0, 1, 2]),
            ([2, 41, 37], &[3]),
            ([1, 3, 1500], &[0, 2]),
            ([5, 3, 300], &[1, 2, 3]),
        ] {
            check(&format!("{kind:?} of {shape:?} over {axes:?}"), 6, |net| {
                let x = net.probe(&shape)?;
                net.b.reduce(kind, x, axes)
            });
        }
    }
}

#[test]
fn softmax_and_its_loss() {
    check("softmax", 3, |net| {
        let x = net.probe(&[4, 21])?;
        net.b.softmax(x)
    });
    check("cross entropy", 3, |net| {
        let (logits, labels) = (net.probe(&[4, 21])?, net.input(&[4, 21])?);
        let labels = net.b.unary(Unary::Relu, labels)?;
        net.b.softmax_cross_entropy(logits, labels)
    });
}

#[test]
fn attention() {
    for (groups, is_masked) in [(6, false), (2, true), (1, true)] {
        check(&format!("attention in {groups} groups"), 2, |net| {
            let mut operands = vec![
                net.probe(&[6, 3, 4])?,
                net.probe(&[groups, 5, 4])?,
                net.probe(&[groups, 5, 7])?,
            ];
            operands.extend(is_masked.then(|| net.input(&[1, 3, 5])).transpose()?);
            net.b
                .apply(Op::Attention(Attention::plain(0.7)), &operands, &[])
        });
    }
}

#[test]
fn a_projection_with_its_cross_entropy() {
    for (block, tied_to) in [
        (50, None),
        (8, None),
        (16, Some(TensorType::Fp32)),
        (16, Some(TensorType::Q4_0)),
    ] {
        check(
            &format!("blocks of {block}, tied to {tied_to:?}"),
            2,
            |net| {
                let (x, classes) = (net.probe(&[3, 32])?, indices(net, &[3, 1], 37)?);
                let classes = net.b.unary(Unary::ToInteger, classes)?;
                let matrix = match tied_to {
                    None => net.weight(&[32, 37])?,
                    Some(dtype) => {
                        let table = if dtype.is_quantized() {
                            net.frozen(&[37, 32], dtype)?
                        } else {
                            net.weight(&[37, 32])?
                        };
                        net.specs.last_mut().unwrap().role = Role::Table;
                        net.b.transpose_matrix(table)?
                    }
                };
                net.b.apply(
                    Op::ProjectedCrossEntropy { block },
                    &[x, matrix, classes],
                    &[],
                )
            },
        );
    }
}

#[test]
fn normalizations() {
    for (axes, scales) in [
        (&[0, 1, 2][..], &[19][..]),
        (&[3], &[19]),
        (&[1, 3], &[5, 1, 19]),
        (&[0, 1, 3], &[6, 1]),
    ] {
        check(&format!("a norm over {axes:?}"), 4, |net| {
            let (x, gamma, beta) = (
                positive(net, &[5, 6, 19])?,
                net.weight(scales)?,
                net.weight(scales)?,
            );
            net.b.norm(x, gamma, beta, axes, 1e-3)
        });
    }
}

#[test]
fn matrix_products() {
    for [rows, depth, columns] in [
        [1, 1, 1],
        [7, 5, 3],
        [50, 300, 131],
        [2, 2100, 24],
        [1100, 9, 40],
        [13, 130, 700],
    ] {
        check(
            &format!("a dense layer of {rows}×{depth}×{columns}"),
            2,
            |net| {
                let (x, weight, bias) = (
                    net.probe(&[rows, depth])?,
                    net.weight(&[depth, columns])?,
                    net.weight(&[columns])?,
                );
                let product = net.b.matmul(x, weight)?;
                let shifted = net.b.add(product, bias)?;
                net.b.unary(Unary::Relu, shifted)
            },
        );
    }
    check("products per head", 2, |net| {
        let x = net.probe(&[9, 3, 16])?;
        let (queries, keys) = (
            net.b.transpose(x, &[0, 2, 1, 3])?,
            net.b.transpose(x, &[0, 2, 3, 1])?,
        );
        let scores = net.b.matmul(queries, keys)?;
        let scaled = net.b.scale(scores, 0.25)?;
        let mixed = net.b.matmul(scaled, queries)?;
        let joined = net.b.transpose(mixed, &[0, 2, 1, 3])?;
        net.b.reshape(joined, &[net.rows, 9, 48])
    });
    for units in [21, 300] {
        check("a recurrence", 5, |net| {
            let (x, weight) = (net.probe(&[4, units])?, net.weight(&[units, units])?);
            let mut state = net.b.filled(0.0, &[net.rows, 1, units])?;
            let mut states = Vec::new();
            for time in 0..4 {
                let (carried, fresh) = (net.b.matmul(state, weight)?, net.b.slice(x, 1, time, 1)?);
                let sum = net.b.add(carried, fresh)?;
                state = net.b.unary(Unary::Tanh, sum)?;
                states.push(state);
            }
            net.b.concat(&states, 1)
        });
    }
}

pub fn convolution(
    net: &mut Net,
    image: [usize; 3],
    filters: usize,
    window: Window,
    groups: usize,
) -> Result<Id> {
    let x = net.probe(&image)?;
    let (filter, bias) = (
        net.weight(&[window.size[0], window.size[1], image[2] / groups, filters])?,
        net.weight(&[filters])?,
    );
    let y = net.b.conv(x, filter, window, groups)?;
    net.b.add(y, bias)
}

#[test]
fn convolutions() {
    let cases = [
        (
            [7, 6, 3],
            5,
            window([3, 2], [1, 1], [1, 1], [1, 0, 0, 2]),
            1,
        ),
        (
            [9, 9, 4],
            18,
            window([3, 3], [2, 3], [2, 1], [2, 1, 1, 1]),
            2,
        ),
        ([8, 8, 17], 9, window([1, 1], [2, 2], [1, 1], [0; 4]), 1),
        (
            [1, 30, 2],
            3,
            window([1, 4], [1, 4], [1, 2], [0, 0, 7, 0]),
            1,
        ),
        ([6, 7, 43], 43, window([3, 3], [1, 2], [1, 1], [1; 4]), 43),
        ([5, 5, 3], 9, window([2, 2], [1, 1], [2, 2], [0; 4]), 3),
        // Few channels under a wide filter, whose input gradient goes row by row.
        ([9, 12, 5], 16, window([4, 5], [1, 1], [1, 1], [0; 4]), 1),
        (
            [9, 11, 2],
            24,
            window([5, 4], [2, 1], [1, 2], [2, 1, 3, 1]),
            1,
        ),
        // Depthwise: with outputs that no tap reaches, and with too many taps to unroll.
        ([7, 8, 10], 10, window([2, 1], [3, 2], [1, 1], [0; 4]), 10),
        ([1, 140, 3], 3, window([1, 131], [1, 1], [1, 1], [0; 4]), 3),
        // A stride and a dilation with a common factor, and with none.
        (
            [11, 13, 2],
            5,
            window([3, 3], [4, 3], [2, 2], [3, 1, 0, 2]),
            1,
        ),
        ([36, 36, 1], 2, window([2, 2], [1, 1], [1, 1], [0; 4]), 1),
    ];
    for (image, filters, window, groups) in cases {
        check(&format!("{window} in {groups} groups"), 2, |net| {
            convolution(net, image, filters, window, groups)
        });
    }
    check("a transposed convolution", 2, |net| {
        let (x, filter) = (net.probe(&[3, 4, 6])?, net.weight(&[3, 2, 5, 6])?);
        net.b.conv_transpose(
            x,
            filter,
            window([3, 2], [2, 3], [1, 1], [1, 0, 0, 0]),
            1,
            &[net.rows, 6, 12, 5],
        )
    });
}

#[test]
fn pooling() {
    for kind in [Pooling::Max, Pooling::Average] {
        for window in [
            window([2, 2], [2, 2], [1, 1], [0; 4]),
            window([3, 2], [2, 1], [1, 1], [1, 2, 0, 1]),
            window([3, 3], [3, 3], [1, 1], [0; 4]),
        ] {
            check(&format!("{kind:?} over {window}"), 2, |net| {
                let x = net.probe(&[6, 8, 21])?;
                net.b.pool(kind, x, window)
            });
        }
    }
    check("a bias under padding that grows an axis", 2, |net| {
        let (x, bias) = (net.probe(&[1, 9, 4])?, net.weight(&[4])?);
        let sum = net.b.add(x, bias)?;
        net.b.pool(
            Pooling::Average,
            sum,
            window([2, 2], [1, 1], [1, 1], [1; 4]),
        )
    });
    check("a maximum after a bias and a ReLU", 2, |net| {
        let (x, bias) = (net.probe(&[7, 9, 6])?, net.weight(&[6])?);
        let sum = net.b.add(x, bias)?;
        let positive = net.b.unary(Unary::Relu, sum)?;
        net.b.pool(
            Pooling::Max,
            positive,
            window([2, 2], [2, 2], [1, 1], [0; 4]),
        )
    });
}

#[test]
fn gradients_flow_through_encoded_weights() {
    for dtype in [TensorType::Fp16, TensorType::Q4_0, TensorType::Qint8] {
        check(&format!("a dense layer of {dtype:?}"), 2, |net| {
            let (x, weight) = (net.probe(&[9, 320])?, net.frozen(&[320, 37], dtype)?);
            net.b.matmul(x, weight)
        });
        check(&format!("a convolution of {dtype:?}"), 2, |net| {
            let (x, filter) = (net.probe(&[5, 5, 16])?, net.frozen(&[2, 2, 8, 6], dtype)?);
            net.b
                .conv(x, filter, window([2, 2], [2, 1], [1, 1], [1; 4]), 2)
        });
        check(&format!("rows and sums of {dtype:?}"), 2, |net| {
            let (table, ids) = (net.frozen(&[32, 32], dtype)?, indices(net, &[32], 32)?);
            let (rows, x) = (net.b.gather(table, ids, 0, 0)?, net.probe(&[32, 32])?);
            let product = net.b.mul(x, table)?;
            net.b.add(product, rows)
        });
    }
}

#[test]
fn every_tensor_type_is_read_as_a_kernel_and_as_a_table() {
    for (number, dtype) in TensorType::ALL.into_iter().enumerate().skip(1) {
        check(&format!("a kernel and a table of {dtype}"), 2, |net| {
            let (table, ids) = (net.frozen(&[3, 512], dtype)?, indices(net, &[4], 3)?);
            net.specs[0].role = Role::Table;
            let kernel = net.frozen(&[512, 5], dtype)?;
            net.specs[1].per_channel = number % 3 > 0;
            let (rows, scale) = (net.b.gather(table, ids, 0, 0)?, net.weight(&[512])?);
            let scaled = net.b.mul(rows, scale)?;
            net.b.matmul(scaled, kernel)
        });
    }
}
