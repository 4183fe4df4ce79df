//! Arithmetic on one or more inputs.

use anyhow::{Result, ensure};

use super::keys::PRINT;
use super::shape::REQUIRED_AXIS;
use super::{Context, LayerType, Order, Tensor, activation, spell};
use crate::config::{Table, Word, keys};
use crate::ir::{Binary, Reduction, Unary};

keys! { HINTS:
    /// No effect: memory is always reused.
    inplace: Option<bool> = Bool;
    use PRINT.print.property;
}

keys! { DIRECTION:
    /// No effect.
    inplace_direction: Option<Word> = Choice(&["left", "right", "none"]);
}
const PAIR: &[Table] = &[HINTS.table, DIRECTION.table];

keys! { POW:
    /// The power.
    exponent: f32 = Number, default("1");
}

keys! { MEAN:
    /// The axis to average. Left out, the whole sample.
    axis: Option<usize> = super::keys::AXIS;
}

pub const TYPES: &[LayerType] = &[
    LayerType::new(
        "addition",
        "The sum, in the first input's shape. Later inputs broadcast on their axes of size 1.",
        &[PRINT.table],
        |cx, x| combine(cx, x, Binary::Add),
    )
    .any_inputs(),
    LayerType::new("add", "a + b, where b may broadcast.", PAIR, |cx, x| {
        combine(cx, x, Binary::Add)
    })
    .inputs(2, 2),
    LayerType::new(
        "subtract",
        "a − b, where b may broadcast.",
        PAIR,
        |cx, x| combine(cx, x, Binary::Sub),
    )
    .inputs(2, 2),
    LayerType::new(
        "multiply",
        "a · b, where b may broadcast.",
        PAIR,
        |cx, x| combine(cx, x, Binary::Mul),
    )
    .inputs(2, 2),
    LayerType::new("divide", "a / b, where b may broadcast.", PAIR, |cx, x| {
        combine(cx, x, Binary::Div)
    })
    .inputs(2, 2),
    LayerType::new("swiglu", "swish(a) · b.", &[], swiglu).inputs(2, 2),
    LayerType::new(
        "matmul",
        "C:M:K times C:K:N gives C:M:N.",
        &[HINTS.table],
        matmul,
    )
    .inputs(2, 2),
    LayerType::new("pow", "x to a fixed power.", &[POW.table, HINTS.table], pow),
    LayerType::new("sqrt", "The square root.", &[HINTS.table], |cx, x| {
        map(cx, x, Unary::Sqrt)
    }),
    LayerType::new("negative", "−x.", &[HINTS.table], |cx, x| {
        map(cx, x, Unary::Neg)
    }),
    LayerType::new("sin", "The sine.", &[HINTS.table], |cx, x| {
        map(cx, x, Unary::Sin)
    }),
    LayerType::new("cos", "The cosine.", &[HINTS.table], |cx, x| {
        map(cx, x, Unary::Cos)
    }),
    LayerType::new("tan", "The tangent.", &[HINTS.table], tan),
    LayerType::new(
        "reduce_sum",
        "Sums an axis down to size 1.",
        &[REQUIRED_AXIS.table],
        |cx, x| reduce(cx, x, Reduction::Sum),
    ),
    LayerType::new(
        "reduce_mean",
        "Averages an axis down to size 1.",
        &[MEAN.table],
        |cx, x| reduce(cx, x, Reduction::Mean),
    ),
];

fn combine(cx: &mut Context, inputs: &[Tensor], kind: Binary) -> Result<Vec<Tensor>> {
    let (first, order) = (&inputs[0], Order::shared_by(inputs));
    let rank = first.rank(order);
    let mut y = first.view(cx.ops, order, rank)?;
    for other in &inputs[1..] {
        ensure!(
            other.broadcasts_to(first.shape),
            "{} does not fit the first input, {}: each axis must match or be 1",
            spell(other.shape),
            spell(first.shape)
        );
        let other = other.view(cx.ops, order, rank)?;
        y = cx.ops.binary(kind, y, other)?;
    }
    cx.output(y, order)
}

fn map(cx: &mut Context, inputs: &[Tensor], kind: Unary) -> Result<Vec<Tensor>> {
    Ok(vec![inputs[0].with(cx.ops.unary(kind, inputs[0].id)?)])
}

fn swiglu(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    ensure!(
        inputs[0].shape == inputs[1].shape,
        "its two inputs must have one shape"
    );
    let gate = inputs[0].with(activation::apply(cx.ops, "swish", inputs[0].id)?);
    combine(cx, &[gate, inputs[1]], Binary::Mul)
}

fn matmul(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (a, b) = (&inputs[0], &inputs[1]);
    ensure!(
        a.shape[0] == b.shape[0] && a.shape[2] == b.shape[1],
        "its inputs must be C:M:K and C:K:N"
    );
    let rank = a.rank(Order::PLANAR).max(2);
    let (a, b) = (
        a.view(cx.ops, Order::PLANAR, rank)?,
        b.view(cx.ops, Order::PLANAR, rank)?,
    );
    let y = cx.ops.matmul(a, b)?;
    cx.output(y, Order::PLANAR)
}

fn pow(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (x, exponent) = (inputs[0], cx.keys.get(POW.exponent));
    // Products are exact and quick, and TFLite Micro has no power op.
    let y = if exponent.fract() == 0.0 && (1.0..=8.0).contains(&exponent) {
        (1..exponent as usize).try_fold(x.id, |power, _| cx.ops.mul(power, x.id))?
    } else {
        cx.with_scalar(Binary::Pow, x.id, exponent)?
    };
    Ok(vec![x.with(y)])
}

fn tan(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let x = inputs[0];
    let (sine, cosine) = (
        cx.ops.unary(Unary::Sin, x.id)?,
        cx.ops.unary(Unary::Cos, x.id)?,
    );
    Ok(vec![x.with(cx.ops.div(sine, cosine)?)])
}

fn reduce(cx: &mut Context, inputs: &[Tensor], kind: Reduction) -> Result<Vec<Tensor>> {
    let x = &inputs[0];
    let (id, axes) = match cx.keys.get(MEAN.axis) {
        Some(axis) => x
            .along(cx.ops, x.order, axis - 1)
            .map(|(id, at)| (id, vec![at]))?,
        None => (x.id, Vec::from_iter(1..cx.ops.shape(x.id).len())),
    };
    let y = cx.ops.reduce(kind, id, &axes)?;
    cx.output(y, x.order)
}
