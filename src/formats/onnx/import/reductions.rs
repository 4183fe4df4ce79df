//! Sums and extremes over axes, softmax, and normalizations.

use anyhow::{Result, ensure};

use super::{Call, Rules, axis_of, is_float, one};
use crate::formats::formulas::{log_softmax, smallest, truncated};
use crate::formats::onnx::proto;
use crate::ir::{Binary, Id, Reduction, Unary};
use crate::weights::Role;

pub const RULES: Rules = &[
    (
        "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSumExp",
        |c| one(reduce(c)?),
    ),
    ("GlobalAveragePool GlobalMaxPool", |c| {
        let (x, shape) = c.shaped(0)?;
        let kind = if c.op == "GlobalMaxPool" {
            Reduction::Max
        } else {
            Reduction::Mean
        };
        one(c.reduce(kind, x, &Vec::from_iter(2..shape.len()))?)
    }),
    ("ArgMax ArgMin", |c| one(position_of_extreme(c)?)),
    ("CumSum", |c| one(running_sum(c)?)),
    ("Softmax LogSoftmax", |c| one(softmax(c)?)),
    ("LayerNormalization RMSNormalization", |c| {
        one(layer_norm(c)?)
    }),
    ("BatchNormalization", |c| one(batch_norm(c)?)),
    ("InstanceNormalization GroupNormalization", |c| {
        one(group_norm(c)?)
    }),
];

fn reduce(c: &mut Call) -> Result<Id> {
    let (x, shape) = c.shaped(0)?;
    let mut axes = c.axes(1, shape.len())?.unwrap_or_default();
    if !c.flag("noop_with_empty_axes", false) && axes.is_empty() {
        axes.extend(0..shape.len());
    }
    let y = match c.op {
        "ReduceMean" => {
            let mean = c.reduce(Reduction::Mean, x, &axes)?;
            if is_float(c.kind) {
                mean
            } else {
                truncated(c, mean)?
            }
        }
        "ReduceMax" => c.reduce(Reduction::Max, x, &axes)?,
        "ReduceMin" => smallest(c, x, &axes)?,
        "ReduceProd" => axes.iter().try_fold(x, |x, &axis| product(c, x, axis))?,
        "ReduceLogSumExp" => {
            let largest = c.reduce(Reduction::Max, x, &axes)?;
            let shifted = c.sub(x, largest)?;
            let powers = c.unary(Unary::Exp, shifted)?;
            let sum = c.reduce(Reduction::Sum, powers, &axes)?;
            let log = c.unary(Unary::Log, sum)?;
            c.add(log, largest)?
        }
        op => {
            let terms = match op {
                "ReduceSum" => x,
                "ReduceL1" => c.unary(Unary::Abs, x)?,
                _ => c.mul(x, x)?,
            };
            let sum = c.reduce(Reduction::Sum, terms, &axes)?;
            if op == "ReduceL2" {
                c.unary(Unary::Sqrt, sum)?
            } else {
                sum
            }
        }
    };
    without_axes(c, y, &axes)
}

fn without_axes(c: &mut Call, y: Id, axes: &[usize]) -> Result<Id> {
    let keeps = c.flag("keepdims", true);
    let sizes = c
        .shape(y)
        .iter()
        .enumerate()
        .filter(|(axis, _)| keeps || !axes.contains(axis));
    let shape = Vec::from_iter(sizes.map(|it| *it.1));
    c.reshape(y, &shape)
}

/// It serves for the sizes of a shape.
fn product(c: &mut Call, x: Id, axis: usize) -> Result<Id> {
    const MOST_FACTORS: usize = 64;
    let count = c.shape(x)[axis];
    ensure!(
        count <= MOST_FACTORS,
        "it may multiply at most {MOST_FACTORS} values along an axis"
    );
    let unit = c.scalar(1.0);
    (0..count).try_fold(unit, |product, index| {
        let factor = c.slice(x, axis, index, 1)?;
        c.mul(product, factor)
    })
}

fn position_of_extreme(c: &mut Call) -> Result<Id> {
    let (x, shape) = c.shaped(0)?;
    let (axis, takes_last) = (c.axis(0, shape.len())?, c.flag("select_last_index", false));
    let extreme = if c.op == "ArgMax" {
        c.reduce(Reduction::Max, x, &[axis])?
    } else {
        smallest(c, x, &[axis])?
    };
    let is_extreme = c.binary(Binary::Equal, x, extreme)?;
    let line = [&[shape[axis]], &vec![1; shape.len() - axis - 1][..]].concat();
    let (positions, never) = (
        c.table(&line, |it| it as f32)?,
        c.scalar(if takes_last { 0.0 } else { shape[axis] as f32 }),
    );
    let found = c.select(is_extreme, positions, never)?;
    let y = if takes_last {
        c.reduce(Reduction::Max, found, &[axis])?
    } else {
        smallest(c, found, &[axis])?
    };
    c.kind = proto::INT64;
    without_axes(c, y, &[axis])
}

fn running_sum(c: &mut Call) -> Result<Id> {
    let (x, shape) = c.shaped(0)?;
    let axis = axis_of(c.integer_input(1)?, shape.len())?;
    let (count, skips_own, backwards) = (
        shape[axis],
        c.flag("exclusive", false),
        c.flag("reverse", false),
    );
    let counts = |from: usize, to: usize| {
        if from == to {
            !skips_own
        } else {
            (from < to) != backwards
        }
    };
    let triangle = c.table(&[count, count], |at| counts(at / count, at % count).into())?;
    c.along(x, axis, |c, x| {
        let shape = c.shape(x).to_vec();
        let rows = c.reshape(x, &[shape.iter().product::<usize>() / count, count])?;
        let sums = c.matmul(rows, triangle)?;
        c.reshape(sums, &shape)
    })
}

fn softmax(c: &mut Call) -> Result<Id> {
    let (mut x, shape) = c.shaped(0)?;
    let axis = c.axis(if c.opset < 13 { 1 } else { -1 }, shape.len())?;
    // Before opset 13, the axes from there on count as one.
    if c.opset < 13 {
        x = c.reshape(
            x,
            &[&shape[..axis], &[shape[axis..].iter().product()]].concat(),
        )?;
    }
    let y = match c.op {
        "Softmax" => c.along(x, axis, |c, x| c.softmax(x))?,
        _ => log_softmax(c, x, axis)?,
    };
    c.reshape(y, &shape)
}

fn epsilon(c: &mut Call) -> f32 {
    // We compute statistics in f32, whatever this asks.
    c.attribute("stash_type");
    c.float("epsilon", 1e-5)
}

fn layer_norm(c: &mut Call) -> Result<Id> {
    let (x, shape) = c.shaped(0)?;
    let (axes, epsilon) = (
        Vec::from_iter(c.axis(-1, shape.len())?..shape.len()),
        epsilon(c),
    );
    let gamma = c.learnable(c.input(1)?, (1, ""), Role::Norm)?;
    if c.op == "RMSNormalization" {
        let squares = c.mul(x, x)?;
        let mean = c.reduce(Reduction::Mean, squares, &axes)?;
        let mean = c.offset(mean, epsilon)?;
        let factor = c.unary(Unary::Rsqrt, mean)?;
        let scaled = c.mul(x, factor)?;
        return c.mul(scaled, gamma);
    }
    let beta = match c.optional(2) {
        Some(beta) => c.learnable(beta, (2, ""), Role::Bias)?,
        None => c.scalar(0.0),
    };
    c.norm(x, gamma, beta, &axes, epsilon)
}

/// The shape of a value for each channel, which broadcasts to `shape`.
fn by_channel(shape: &[usize]) -> Result<Vec<usize>> {
    ensure!(shape.len() >= 2, "{shape:?} has no channels");
    Ok([&[shape[1]], &vec![1; shape.len() - 2][..]].concat())
}

/// The statistics stay as they are, as in PyTorch's eval mode.
fn batch_norm(c: &mut Call) -> Result<Id> {
    ensure!(
        !c.flag("training_mode", false),
        "it is in training mode; call `model.eval()` before the export"
    );
    c.attribute("momentum");
    c.only("spatial", 1)?;
    let ((x, shape), epsilon) = (c.shaped(0)?, epsilon(c));
    let line = by_channel(&shape)?;
    let (gamma, beta) = (
        c.vector(1, &line[..1], Role::Norm)?,
        c.vector(2, &line[..1], Role::Bias)?,
    );
    let (mean, variance) = (c.input(3)?, c.input(4)?);
    let variance = c.offset(variance, epsilon)?;
    let spread = c.unary(Unary::Rsqrt, variance)?;
    let factor = c.mul(gamma, spread)?;
    let moved = c.mul(mean, factor)?;
    let shift = c.sub(beta, moved)?;
    scaled_and_shifted(c, x, [factor, shift], &line)
}

fn scaled_and_shifted(c: &mut Call, x: Id, [factor, shift]: [Id; 2], line: &[usize]) -> Result<Id> {
    let (factor, shift) = (c.reshape(factor, line)?, c.reshape(shift, line)?);
    let scaled = c.mul(x, factor)?;
    c.add(scaled, shift)
}

fn group_norm(c: &mut Call) -> Result<Id> {
    let ((x, shape), epsilon) = (c.shaped(0)?, epsilon(c));
    let line = by_channel(&shape)?;
    let groups = c.integer("num_groups", line[0] as i64) as usize;
    ensure!(
        groups > 0 && line[0].is_multiple_of(groups),
        "{} channels do not make {groups} groups",
        line[0]
    );
    let grouped = c.reshape(
        x,
        &[
            shape[0],
            groups,
            shape[1..].iter().product::<usize>() / groups,
        ],
    )?;
    let (unit, zero) = (c.scalar(1.0), c.scalar(0.0));
    let normal = c.norm(grouped, unit, zero, &[2], epsilon)?;
    let normal = c.reshape(normal, &shape)?;
    // PyTorch writes a group norm as an instance norm of ones and zeros, with the real weights after it.
    let is_all = |position, value| {
        c.graph()
            .constant(c.input(position).ok()?)
            .map(|it| it.iter().all(|&it| it == value))
    };
    if shape.len() == 3
        && c.graph()[x].op == crate::ir::Op::Reshape
        && (is_all(1, 1.0), is_all(2, 0.0)) == (Some(true), Some(true))
    {
        return Ok(normal);
    }
    let weights = [
        c.vector(1, &line[..1], Role::Norm)?,
        c.vector(2, &line[..1], Role::Bias)?,
    ];
    scaled_and_shifted(c, normal, weights, &line)
}
