//! Ops of other formats that are formulas of ours.

use anyhow::{Context, Result};

use crate::ir::{Binary, Builder, Id, Reduction, Unary};

pub fn smallest(builder: &mut Builder, x: Id, axes: &[usize]) -> Result<Id> {
    let negated = builder.unary(Unary::Neg, x)?;
    let largest = builder.reduce(Reduction::Max, negated, axes)?;
    builder.unary(Unary::Neg, largest)
}

/// Rounds towards zero.
pub fn truncated(builder: &mut Builder, x: Id) -> Result<Id> {
    let size = builder.unary(Unary::Abs, x)?;
    let size = builder.unary(Unary::Floor, size)?;
    let (zero, negated) = (builder.scalar(0.0), builder.unary(Unary::Neg, size)?);
    let is_negative = builder.binary(Binary::Less, x, zero)?;
    builder.select(is_negative, negated, size)
}

/// `x · σ(2·√(2/π) · (x + 0.044715·x³))`, which equals the usual form with tanh.
pub fn approximate_gelu(builder: &mut Builder, x: Id) -> Result<Id> {
    let square = builder.mul(x, x)?;
    let factor = builder.scale(square, 0.044715)?;
    let factor = builder.offset(factor, 1.0)?;
    let cubic = builder.mul(x, factor)?;
    let logit = builder.scale(cubic, 2.0 * std::f32::consts::FRAC_2_PI.sqrt())?;
    let gate = builder.unary(Unary::Sigmoid, logit)?;
    builder.mul(x, gate)
}

pub fn log_softmax(builder: &mut Builder, x: Id, axis: usize) -> Result<Id> {
    let largest = builder.reduce(Reduction::Max, x, &[axis])?;
    let shifted = builder.sub(x, largest)?;
    let powers = builder.unary(Unary::Exp, shifted)?;
    let total = builder.reduce(Reduction::Sum, powers, &[axis])?;
    let log_total = builder.unary(Unary::Log, total)?;
    builder.sub(shifted, log_total)
}

/// A product of matrices whose leading axes broadcast.
pub fn broadcast_product(builder: &mut Builder, a: Id, b: Id) -> Result<Id> {
    let shapes = [a, b].map(|it| builder.shape(it).to_vec());
    if shapes[1].len() == 2 {
        return builder.matmul(a, b);
    }
    let rank = shapes[0].len().max(shapes[1].len());
    let [left, right] = shapes.map(|it| [vec![1; rank - it.len()], it].concat());
    let leading = Vec::from_iter((0..rank - 2).map(|axis| left[axis].max(right[axis])));
    let a = builder.broadcast(a, &[&leading, &left[rank - 2..]].concat())?;
    let b = builder.broadcast(b, &[&leading, &right[rank - 2..]].concat())?;
    builder.matmul(a, b)
}

/// An axis that may count from the end.
pub fn axis_of(axis: i64, rank: usize) -> Result<usize> {
    let from_start = if axis < 0 { axis + rank as i64 } else { axis };
    let checked = usize::try_from(from_start).ok().filter(|&axis| axis < rank);
    checked.with_context(|| format!("a tensor of rank {rank} has no axis {axis}"))
}

/// Of Abramowitz and Stegun, 7.1.26: within 1.5e-7.
pub fn approximate_erf(builder: &mut Builder, x: Id) -> Result<Id> {
    let (size, unit, zero) = (
        builder.unary(Unary::Abs, x)?,
        builder.scalar(1.0),
        builder.scalar(0.0),
    );
    let scaled = builder.scale(size, 0.327_591_1)?;
    let divisor = builder.add(scaled, unit)?;
    let (step, mut series) = (builder.div(unit, divisor)?, zero);
    for factor in [
        1.061_405_4,
        -1.453_152,
        1.421_413_8,
        -0.284_496_72,
        0.254_829_6,
    ] {
        series = builder.offset(series, factor)?;
        series = builder.mul(series, step)?;
    }
    let square = builder.mul(x, x)?;
    let exponent = builder.scale(square, -1.0)?;
    let bell = builder.unary(Unary::Exp, exponent)?;
    let tail = builder.mul(series, bell)?;
    let (above, below) = (builder.sub(unit, tail)?, builder.sub(tail, unit)?);
    let is_below = builder.binary(Binary::Less, x, zero)?;
    builder.select(is_below, below, above)
}
