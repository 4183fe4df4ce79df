//! The derivative of each op, written in ops.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use anyhow::{Result, bail};

use super::decompose::{is_constant_over, reciprocal};
use crate::ir::{Binary, Builder, Id, Node, Op, Projection, Reduction, Unary, inverse};

/// Whether the op passes no gradient to this operand.
pub fn is_flat(op: &Op, operand: usize) -> bool {
    matches!(
        (op, operand),
        (
            Op::Unary(Unary::Floor | Unary::ToInteger | Unary::ToFloat)
                | Op::Binary(Binary::Less | Binary::Equal),
            _
        ) | (Op::Select, 0)
            | (Op::Gather { .. }, 1)
            | (Op::ProjectedCrossEntropy { .. }, 2)
    )
}

/// The gradient of one operand of the node `y`, given the gradient `g` of `y`.
/// `Slice` and `Concat` are left to the caller, which joins their parts.
pub fn pull_back(b: &mut Builder, y: Id, node: &Node, operand: usize, g: Id) -> Result<Id> {
    let (inputs, x) = (&node.inputs, node.inputs[0]);
    let shape = b.shape(inputs[operand]).to_vec();
    let gradient = match (&node.op, operand) {
        (&Op::Unary(kind), _) => unary(b, kind, x, y, g)?,
        (&Op::Binary(kind), _) => binary(b, kind, [x, inputs[1]], operand, y, g)?,
        (Op::Select, _) => either(b, x, operand == 1, g)?,
        (Op::Reshape, _) => b.reshape(g, &shape)?,
        (Op::Transpose(axes), _) => b.transpose(g, &inverse(axes))?,
        (Op::Broadcast, _) => g,
        (Op::SumOverRanks, _) => b.sum_over_ranks(g)?,
        (Op::Pad { amounts, .. }, _) => (0..shape.len())
            .try_fold(g, |g, axis| b.slice(g, axis, amounts[axis][0], shape[axis]))?,
        (&Op::Gather { axis, batch_axes }, _) => {
            let zeros = b.filled(0.0, &shape)?;
            b.apply(
                Op::ScatterAdd { axis, batch_axes },
                &[zeros, inputs[1], g],
                &[],
            )?
        }
        (Op::Reduce { kind, axes }, _) => reduction(b, *kind, axes, x, y, g)?,
        (Op::Softmax, _) => {
            let weighted = b.mul(g, y)?;
            let expected = b.reduce(Reduction::Sum, weighted, &[shape.len() - 1])?;
            let excess = b.sub(g, expected)?;
            b.mul(excess, y)?
        }
        (Op::SoftmaxCrossEntropy, 0) => {
            let probabilities = b.softmax(x)?;
            let mass = b.reduce(Reduction::Sum, inputs[1], &[shape.len() - 1])?;
            let expected = b.mul(probabilities, mass)?;
            let error = b.sub(expected, inputs[1])?;
            b.mul(error, g)?
        }
        (&Op::ProjectedCrossEntropy { block }, _) => {
            let (matrix, classes) = (inputs[1], inputs[2]);
            projection(
                b,
                Projection {
                    x,
                    matrix,
                    classes,
                    block,
                },
                operand,
                g,
            )?
        }
        (Op::MatMul, 0) => {
            let transposed = b.transpose_matrix(inputs[1])?;
            b.matmul(g, transposed)?
        }
        (Op::MatMul, _) => {
            let (x, g) = if shape.len() == 2 {
                (as_matrix(b, x)?, as_matrix(b, g)?)
            } else {
                (x, g)
            };
            // The gradient of a transposed operand is made in the order that it is stored in.
            if matches!(&b.graph()[inputs[1]].op, Op::Transpose(axes) if axes[axes.len() - 2] == axes.len() - 1)
            {
                let transposed = b.transpose_matrix(g)?;
                let product = b.matmul(transposed, x)?;
                b.transpose_matrix(product)?
            } else {
                let transposed = b.transpose_matrix(x)?;
                b.matmul(transposed, g)?
            }
        }
        (&Op::Conv { window, groups }, 0) => {
            b.conv_transpose(g, inputs[1], window, groups, &shape)?
        }
        (&Op::Conv { window, groups }, _) => {
            b.apply(Op::ConvFilterGrad { window, groups }, &[x, g], &shape)?
        }
        (&Op::ConvTranspose { window, groups }, 0) => b.conv(g, inputs[1], window, groups)?,
        (&Op::ConvTranspose { window, groups }, _) => {
            b.apply(Op::ConvFilterGrad { window, groups }, &[g, x], &shape)?
        }
        (&Op::Pool { kind, window }, _) => b.apply(Op::PoolGrad { kind, window }, &[x, g], &[])?,
        (Op::Norm { axes, epsilon }, 0 | 1) => {
            norm(b, [x, inputs[1]], axes, epsilon.0, operand, g)?
        }
        (Op::Norm { .. }, _) => g,
        (op, _) => bail!("operand {operand} of {} has no derivative", op.name()),
    };
    unbroadcast(b, gradient, &shape)
}

/// Each block's logits are computed again, and become `g · (softmax − label)`.
fn projection(b: &mut Builder, forward: Projection, operand: usize, g: Id) -> Result<Id> {
    let [log_total, _] = forward.log_total_and_chosen(b)?;
    // On a copy, or the builder would reuse the logits that there are already, and so keep them all.
    let x = b.binary([Binary::Max, Binary::Min][operand], forward.x, forward.x)?;
    let classes = b.binary(
        [Binary::Max, Binary::Min][operand],
        forward.classes,
        forward.classes,
    )?;
    let (again, mut sum, mut parts) = (
        Projection {
            x,
            classes,
            ..forward
        },
        b.scalar(0.0),
        Vec::new(),
    );
    for columns in again.blocks(b) {
        let block = again.block(b, columns)?;
        let lowered = b.sub(block.logits, log_total)?;
        let probabilities = b.unary(Unary::Exp, lowered)?;
        let error = b.sub(probabilities, block.is_chosen)?;
        let error = b.mul(error, g)?;
        if operand == 0 {
            let transposed = b.transpose_matrix(block.matrix)?;
            let part = b.matmul(error, transposed)?;
            sum = b.add(sum, part)?;
        } else {
            let (x, error) = (as_matrix(b, x)?, as_matrix(b, error)?);
            let transposed = b.transpose_matrix(x)?;
            parts.push(b.matmul(transposed, error)?);
        }
    }
    if operand == 0 {
        Ok(sum)
    } else {
        b.concat(&parts, 1)
    }
}

/// Joins all axes but the last.
pub fn as_matrix(b: &mut Builder, x: Id) -> Result<Id> {
    let (size, columns) = (b.graph()[x].size(), b.shape(x).last().copied().unwrap_or(1));
    b.reshape(x, &[size / columns, columns])
}

/// Sums over the axes along which a value of `shape` was broadcast.
fn unbroadcast(b: &mut Builder, g: Id, shape: &[usize]) -> Result<Id> {
    let extra = b.shape(g).len() - shape.len();
    let axes: Vec<_> = (0..b.shape(g).len())
        .filter(|&axis| axis < extra || shape[axis - extra] == 1)
        .collect();
    let sum = sum_over(b, g, &axes)?;
    b.reshape(sum, shape)
}

/// Leaves out axes of size 1, so that equal sums become one node.
fn sum_over(b: &mut Builder, x: Id, axes: &[usize]) -> Result<Id> {
    let axes: Vec<_> = axes
        .iter()
        .copied()
        .filter(|&axis| b.shape(x)[axis] > 1)
        .collect();
    b.reduce(Reduction::Sum, x, &axes)
}

/// `g` where the condition is `wanted`, else 0.
fn either(b: &mut Builder, condition: Id, wanted: bool, g: Id) -> Result<Id> {
    let zero = b.scalar(0.0);
    if wanted {
        b.select(condition, g, zero)
    } else {
        b.select(condition, zero, g)
    }
}

/// `g` where `low < high`, else 0.
fn where_less(b: &mut Builder, low: Id, high: Id, g: Id) -> Result<Id> {
    let less = b.binary(Binary::Less, low, high)?;
    either(b, less, true, g)
}

/// `below` where `x < bound`, else `above`.
fn switch_at(b: &mut Builder, x: Id, bound: f32, below: Id, above: Id) -> Result<Id> {
    let bound = b.scalar(bound);
    let less = b.binary(Binary::Less, x, bound)?;
    b.select(less, below, above)
}

/// Slopes come from the output `y` where they can: the next layer keeps it anyway.
fn unary(b: &mut Builder, kind: Unary, x: Id, y: Id, g: Id) -> Result<Id> {
    let (zero, one) = (b.scalar(0.0), b.scalar(1.0));
    let slope = match kind {
        Unary::Neg => return b.unary(Unary::Neg, g),
        Unary::Log => return b.div(g, x),
        Unary::Relu => return where_less(b, zero, y, g),
        Unary::Relu6 => {
            let (six, rising) = (b.scalar(6.0), where_less(b, zero, y, g)?);
            return where_less(b, y, six, rising);
        }
        Unary::RoundToHalf => one,
        Unary::Floor | Unary::ToInteger | Unary::ToFloat => zero,
        Unary::Exp => y,
        Unary::Abs => {
            let (positive, negative) = (
                b.binary(Binary::Less, zero, x)?,
                b.binary(Binary::Less, x, zero)?,
            );
            b.sub(positive, negative)?
        }
        Unary::Sqrt => {
            let half = b.scalar(0.5);
            b.div(half, y)?
        }
        Unary::Rsqrt => {
            let ratio = b.div(y, x)?;
            b.scale(ratio, -0.5)?
        }
        Unary::Sin => b.unary(Unary::Cos, x)?,
        Unary::Cos => {
            let sine = b.unary(Unary::Sin, x)?;
            b.unary(Unary::Neg, sine)?
        }
        Unary::Tanh | Unary::Sigmoid => {
            let square = b.mul(y, y)?;
            b.sub(if kind == Unary::Tanh { one } else { y }, square)?
        }
        Unary::LeakyRelu(slope) => {
            let (sign_source, slope) = (if slope.0 > 0.0 { y } else { x }, b.scalar(slope.0));
            switch_at(b, sign_source, 0.0, slope, one)?
        }
        Unary::Elu => {
            let shifted = b.add(y, one)?;
            b.binary(Binary::Min, shifted, one)?
        }
        Unary::HardSwish => {
            let third = b.scale(x, 1.0 / 3.0)?;
            let middle = b.offset(third, 0.5)?;
            let (low, upper) = (b.scalar(-3.0), switch_at(b, x, 3.0, middle, one)?);
            where_less(b, low, x, upper)?
        }
        Unary::Erf => bell(b, x, -1.0, FRAC_2_SQRT_PI)?,
        Unary::Gelu => {
            // Φ(x) + x·φ(x). Φ is written unlike the forward pass's, which would otherwise be kept for it.
            let scaled = b.scale(x, -FRAC_1_SQRT_2)?;
            let erf = b.unary(Unary::Erf, scaled)?;
            let centred = b.scale(erf, -0.5)?;
            let cumulative = b.offset(centred, 0.5)?;
            let density = bell(b, x, -0.5, FRAC_2_SQRT_PI * FRAC_1_SQRT_2 / 2.0)?;
            let moment = b.mul(x, density)?;
            b.add(cumulative, moment)?
        }
    };
    b.mul(g, slope)
}

/// `height · exp(rate · x²)`.
fn bell(b: &mut Builder, x: Id, rate: f32, height: f32) -> Result<Id> {
    let square = b.mul(x, x)?;
    let exponent = b.scale(square, rate)?;
    let power = b.unary(Unary::Exp, exponent)?;
    b.scale(power, height)
}

fn binary(
    b: &mut Builder,
    kind: Binary,
    [left, right]: [Id; 2],
    operand: usize,
    y: Id,
    g: Id,
) -> Result<Id> {
    match (kind, operand) {
        (Binary::Add, _) | (Binary::Sub, 0) => Ok(g),
        (Binary::Sub, _) => b.unary(Unary::Neg, g),
        (Binary::Mul, 0) => b.mul(g, right),
        (Binary::Mul, _) => b.mul(g, left),
        (Binary::Div, 0) => b.div(g, right),
        (Binary::Div, _) => {
            let ratio = b.div(g, right)?;
            let product = b.mul(ratio, y)?;
            b.unary(Unary::Neg, product)
        }
        (Binary::Max | Binary::Min, _) => {
            let (low, high) = if kind == Binary::Max {
                (left, right)
            } else {
                (right, left)
            };
            let second_wins = b.binary(Binary::Less, low, high)?;
            either(b, second_wins, operand == 1, g)
        }
        (Binary::Pow, 0) if b.uniform(right) != Some(0.0) => {
            let lowered = b.offset(right, -1.0)?;
            let power = b.binary(Binary::Pow, left, lowered)?;
            let slope = b.mul(power, right)?;
            b.mul(g, slope)
        }
        (Binary::Pow, 1) => {
            let log = b.unary(Unary::Log, left)?;
            let slope = b.mul(y, log)?;
            b.mul(g, slope)
        }
        (Binary::Pow | Binary::Less | Binary::Equal, _) => b.scale(g, 0.0),
    }
}

fn reduction(b: &mut Builder, kind: Reduction, axes: &[usize], x: Id, y: Id, g: Id) -> Result<Id> {
    let shape = b.shape(x).to_vec();
    let count = (b.graph()[x].size() / b.graph()[y].size()) as f32;
    let gradient = match kind {
        Reduction::Sum => g,
        Reduction::Mean => b.scale(g, 1.0 / count)?,
        Reduction::Max => {
            // The maximum is found anew, on a copy: a recomputed or FP16 `x` may not equal `y` anywhere.
            let copy = b.binary(Binary::Max, x, x)?;
            let largest = b.reduce(Reduction::Max, copy, axes)?;
            let hits = b.binary(Binary::Equal, copy, largest)?;
            let ties = b.reduce(Reduction::Sum, hits, axes)?;
            let share = b.div(g, ties)?;
            b.mul(hits, share)?
        }
        Reduction::Variance => {
            let mean = b.reduce(Reduction::Mean, x, axes)?;
            let (centred, factor) = (b.sub(x, mean)?, b.scale(g, 2.0 / count)?);
            b.mul(centred, factor)?
        }
    };
    b.broadcast(gradient, &shape)
}

/// With `d = x − mean`, `r = 1/√(variance + ε)` and `u = g·gamma`:
/// `dx = r·(u − mean(u) − d·r²·mean(u·d))` and `dgamma = Σ g·d·r`.
/// A gamma that is constant over `axes` moves outside the sums, which then serve both.
fn norm(
    b: &mut Builder,
    [x, gamma]: [Id; 2],
    axes: &[usize],
    epsilon: f32,
    operand: usize,
    g: Id,
) -> Result<Id> {
    let mean = b.reduce(Reduction::Mean, x, axes)?;
    let variance = b.reduce(Reduction::Variance, x, axes)?;
    let deviation = reciprocal(b, variance, epsilon)?;
    let centred = b.sub(x, mean)?;
    let outside = is_constant_over(b, gamma, x, axes);
    if operand == 1 {
        let mut weighted = b.mul(g, centred)?;
        if outside {
            weighted = sum_over(b, weighted, axes)?;
        }
        return b.mul(weighted, deviation);
    }

    let u = if outside { g } else { b.mul(g, gamma)? };
    let weighted = b.mul(u, centred)?;
    let (sum, weighted_sum) = (sum_over(b, u, axes)?, sum_over(b, weighted, axes)?);
    let factor = if outside {
        b.mul(deviation, gamma)?
    } else {
        deviation
    };
    let count = b.graph()[x].size() / b.graph()[mean].size();
    let per_element = b.scale(factor, -1.0 / count as f32)?;
    let shift = b.mul(sum, per_element)?;
    let slope = [deviation, deviation, per_element]
        .into_iter()
        .try_fold(weighted_sum, |product, next| b.mul(product, next))?;
    let tilt = b.mul(centred, slope)?;
    let correction = b.add(tilt, shift)?;
    let direct = b.mul(u, factor)?;
    b.add(direct, correction)
}
