//! Batch, layer and RMS normalization.

use anyhow::Result;

use super::keys::{AXIS, INITIALIZER, WEIGHTS};
use super::{Context, LayerType, Order, Tensor};
use crate::config::{Key, Word, keys};
use crate::ir::{Binary, Id, Op, ParamRef, Part, Reduction, Unary};
use crate::weights::{Role, WeightSpec};

keys! { GAMMA:
    /// Added to the variance.
    epsilon: f32 = AboveZero, default("0.001");
    /// The scale's first values.
    gamma_initializer: Word = INITIALIZER, default("ones");
}

keys! { BETA:
    /// The shift's first values.
    beta_initializer: Word = INITIALIZER, default("zeros");
    use WEIGHTS.weight_decay.property;
    use WEIGHTS.bias_decay.property;
}

keys! { pub BATCH:
    /// The axis that has statistics of its own. Left out, 1 if C > 1, else 3.
    axis: Option<usize> = AXIS;
    /// The share of the moving statistics that each step keeps; less at first, unless they were loaded.
    momentum: f32 = Fraction, default("0.99");
    /// The moving mean's first values.
    moving_mean_initializer: Word = INITIALIZER, default("zeros");
    /// The moving variance's first values.
    moving_variance_initializer: Word = INITIALIZER, default("ones");
}

keys! { pub LAYER:
    /// The axes to normalize over.
    axis: Vec<usize> = List(&AXIS), required;
}

keys! { RMS:
    /// Normalize each run of this many values apart, all with one scale. Left out, the whole width.
    head_dim: Option<usize> = Positive, added;
}

pub const TYPES: &[LayerType] = &[
    LayerType::new(
        "batch_normalization",
        "Normalizes by the batch's statistics in training; by moving ones at inference and \
         when frozen.",
        &[BATCH.table, GAMMA.table, BETA.table],
        batch_normalization,
    )
    .following_model_type(),
    LayerType::new(
        "layer_normalization",
        "Normalizes each sample over some of its axes.",
        &[LAYER.table, GAMMA.table, BETA.table],
        layer_normalization,
    )
    .following_model_type(),
    LayerType::new(
        "rms_norm",
        "Divides by the root mean square along the width, then scales.",
        &[GAMMA.table, RMS.table],
        rms_norm,
    ),
];

/// The key is the weight's name, then `_initializer`.
fn spec(cx: &Context, key: &Key<Word>, shape: &[usize], role: Role) -> WeightSpec {
    WeightSpec::new(
        key.name.trim_end_matches("_initializer"),
        shape,
        role,
        cx.initializer(key),
    )
}

fn gamma_and_beta(cx: &Context, shape: &[usize]) -> [WeightSpec; 2] {
    [
        (GAMMA.gamma_initializer, WEIGHTS.weight_decay),
        (BETA.beta_initializer, WEIGHTS.bias_decay),
    ]
    .map(|(key, decay)| {
        let mut spec = spec(cx, key, shape, Role::Norm);
        spec.update.decay = cx.keys.get(decay);
        spec
    })
}

/// `1 / √(variance + epsilon)`.
fn inverse_deviation(cx: &mut Context, variance: Id) -> Result<Id> {
    let padded = cx.ops.offset(variance, cx.keys.get(GAMMA.epsilon))?;
    cx.ops.unary(Unary::Rsqrt, padded)
}

/// The share of the moving statistics that this update keeps: `momentum`, or less while they are young.
///
/// After `t` updates, statistics that started fresh have the youth `k / (t + k)`, and take at least
/// that share from the batch. So the first update replaces their initial values, and later ones
/// average over about the last `t / k`. Loaded statistics have the youth 0, which stays 0.
pub fn kept_share(cx: &mut Context, mean: usize, size: &[usize], momentum: f32) -> Result<Id> {
    const K: f32 = 9.0;
    let slot = ParamRef {
        weight: mean,
        part: Part::State(0),
    };
    let youth = match cx.effects.updates.get(&slot) {
        Some(&latest) => latest,
        None => cx.ops.apply(Op::Param(slot), &[], size)?,
    };
    let one = cx.ops.scalar(1.0);
    let ageing = cx.ops.scale(youth, 1.0 / K)?;
    let ageing = cx.ops.add(one, ageing)?;
    cx.effects.updates.insert(slot, cx.ops.div(youth, ageing)?);
    let most = cx.ops.sub(one, youth)?;
    cx.with_scalar(Binary::Min, most, momentum)
}

/// Moves a declared statistic towards the batch's value, and gives where it then is.
pub fn move_statistic(
    cx: &mut Context,
    (index, stored): (usize, Id),
    current: Id,
    kept_share: Id,
) -> Result<Id> {
    // A shared layer moves the statistics once per use.
    let statistic = ParamRef::values_of(index);
    let moving = cx
        .effects
        .updates
        .get(&statistic)
        .copied()
        .unwrap_or(stored);
    let (size, one) = (cx.ops.shape(stored).to_vec(), cx.ops.scalar(1.0));
    let (current, taken_share) = (
        cx.ops.reshape(current, &size)?,
        cx.ops.sub(one, kept_share)?,
    );
    let (kept, taken) = (
        cx.ops.mul(moving, kept_share)?,
        cx.ops.mul(current, taken_share)?,
    );
    let moved = cx.ops.add(kept, taken)?;
    cx.effects.updates.insert(statistic, moved);
    Ok(moved)
}

fn batch_normalization(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let shape = inputs[0].shape;
    let momentum: f32 = cx.keys.get(BATCH.momentum);
    if momentum == 0.0 {
        return Err(cx.error(BATCH.momentum, "`momentum` must be above 0 and below 1"));
    }
    let default_axis = if shape[0] > 1 { 1 } else { 3 };
    let axis = cx.keys.get(BATCH.axis).unwrap_or(default_axis) - 1;
    let (order, size) = (Order::ending_with(axis), [shape[axis]]);
    let x = inputs[0].arranged(cx.ops, order)?;

    let mean = cx.declare_indexed(spec(
        cx,
        BATCH.moving_mean_initializer,
        &size,
        Role::Statistic,
    ))?;
    let variance = cx.declare_indexed(spec(
        cx,
        BATCH.moving_variance_initializer,
        &size,
        Role::Statistic,
    ))?;
    let [gamma, beta] = gamma_and_beta(cx, &size);
    let learning = cx.is_training() && (cx.trains(&gamma) || cx.trains(&beta));
    let (gamma, beta) = (cx.declare(gamma)?, cx.declare(beta)?);

    if !learning {
        let inverse = inverse_deviation(cx, variance.1)?;
        let scale = cx.ops.mul(gamma, inverse)?;
        let scaled_mean = cx.ops.mul(mean.1, scale)?;
        let shift = cx.ops.sub(beta, scaled_mean)?;
        let scaled = cx.ops.mul(x, scale)?;
        let y = cx.ops.add(scaled, shift)?;
        return cx.output(y, order);
    }
    let axes = Vec::from_iter(0..cx.ops.shape(x).len() - 1);
    let kept_share = kept_share(cx, mean.0, &size, momentum)?;

    let moments = batch_moments(cx, x, &axes)?;
    for (statistic, current) in [mean, variance].into_iter().zip(moments) {
        move_statistic(cx, statistic, current, kept_share)?;
    }
    if !cx.is_part_of_batch() {
        let y = cx
            .ops
            .norm(x, gamma, beta, &axes, cx.keys.get(GAMMA.epsilon))?;
        return cx.output(y, order);
    }
    let (centred, inverse) = (
        cx.ops.sub(x, moments[0])?,
        inverse_deviation(cx, moments[1])?,
    );
    let scale = cx.ops.mul(inverse, gamma)?;
    let scaled = cx.ops.mul(centred, scale)?;
    let y = cx.ops.add(scaled, beta)?;
    cx.output(y, order)
}

/// The mean and the variance of the whole batch. Over ranks, the variance is that within each rank's rows
/// and that between their means, which unlike a sum of squares cannot cancel.
fn batch_moments(cx: &mut Context, x: Id, axes: &[usize]) -> Result<[Id; 2]> {
    let own_mean = cx.ops.reduce(Reduction::Mean, x, axes)?;
    let within = cx.ops.reduce(Reduction::Variance, x, axes)?;
    if !cx.is_part_of_batch() {
        return Ok([own_mean, within]);
    }
    let share = cx.rows as f32 / cx.batch() as f32;
    let weighted = cx.ops.scale(own_mean, share)?;
    let mean = cx.ops.sum_over_ranks(weighted)?;
    let distance = cx.ops.sub(own_mean, mean)?;
    let between = cx.ops.mul(distance, distance)?;
    let spread = cx.ops.add(within, between)?;
    let weighted = cx.ops.scale(spread, share)?;
    Ok([mean, cx.ops.sum_over_ranks(weighted)?])
}

fn layer_normalization(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let mut axes: Vec<usize> = cx.keys.get(LAYER.axis);
    axes.sort_unstable();
    axes.dedup();
    let axes: Vec<_> = axes.iter().map(|axis| axis - 1).collect();
    let order = match axes[..] {
        [only] => Order::ending_with(only),
        _ => Order::PLANAR,
    };
    let (x, first) = inputs[0].along(cx.ops, order, axes[0])?;
    let positions: Vec<_> = axes.iter().map(|axis| first + axis - axes[0]).collect();
    let sizes = cx.ops.shape(x).iter().enumerate().skip(first);
    let shape: Vec<_> = sizes
        .map(|(at, &size)| if positions.contains(&at) { size } else { 1 })
        .collect();
    let [gamma, beta] = gamma_and_beta(cx, &shape);
    let (gamma, beta) = (cx.declare(gamma)?, cx.declare(beta)?);
    let y = cx
        .ops
        .norm(x, gamma, beta, &positions, cx.keys.get(GAMMA.epsilon))?;
    cx.output(y, order)
}

fn rms_norm(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (mut x, mut width) = inputs[0].along(cx.ops, Order::PLANAR, 2)?;
    let (shape, mut size) = (cx.ops.shape(x).to_vec(), inputs[0].shape[2]);
    if let Some(run) = cx.keys.get(RMS.head_dim) {
        x = cx.ops.reshape(
            x,
            &[&shape[..width], &[cx.heads_in(size, run)?, run]].concat(),
        )?;
        (width, size) = (width + 1, run);
    }
    let gamma = cx.declare(spec(cx, GAMMA.gamma_initializer, &[size], Role::Norm))?;
    let square = cx.ops.mul(x, x)?;
    let mean_square = cx.ops.reduce(Reduction::Mean, square, &[width])?;
    let inverse = inverse_deviation(cx, mean_square)?;
    let normalized = cx.ops.mul(x, inverse)?;
    let y = cx.ops.mul(normalized, gamma)?;
    let y = cx.ops.reshape(y, &shape)?;
    cx.output(y, Order::PLANAR)
}
