//! Layers for tables: ensembles whose members share all dense layers, and a bound on inputs.

use anyhow::{Result, ensure};

use super::{Context, LayerType, Order, Tensor, bins, spell};
use crate::config::keys;
use crate::ir::{Binary, Reduction};
use crate::weights::{Initializer, Role, WeightSpec};

keys! { ENSEMBLE:
    /// How many there are. Left out, the rows of its input.
    members: Option<usize> = Between(1, 1024);
    /// The factors start within this distance of 1.
    spread: f32 = NonNegative, default("0");
}

keys! { CLIP:
    /// The largest distance from 0.
    limit: f32 = AboveZero, required;
}

pub const TYPES: &[LayerType] = &[
    bins::TYPE,
    LayerType::new(
        "ensemble",
        "1:1:W or 1:members:W to 1:members:W: each member multiplies the values by learnt factors of \
         its own. Dense layers after it serve all members.",
        &[ENSEMBLE.table],
        ensemble,
    ),
    LayerType::new(
        "ensemble_mean",
        "1:members:W to their mean, 1:1:W. A loss that reads it trains each member on its own answer.",
        &[],
        ensemble_mean,
    ),
    LayerType::new(
        "clip",
        "Keeps each value within a distance of 0.",
        &[CLIP.table],
        clip,
    )
    .with_wide_values(),
];

fn ensemble(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (x, [_, rows, width]) = (cx.sequence(&inputs[0], "input")?, inputs[0].shape);
    let members = cx.keys.get(ENSEMBLE.members).unwrap_or(rows);
    ensure!(
        rows == 1 || rows == members,
        "its input must have 1 row or {members}, but is {}",
        spell(inputs[0].shape)
    );
    let spread = cx.keys.get(ENSEMBLE.spread);
    let mut random = fastrand::Rng::with_seed(crc32fast::hash(cx.layer.owner().as_bytes()).into());
    let first = (0..members * width).map(|_| 1.0 + spread * (2.0 * random.f32() - 1.0));
    ensure!(
        members * width <= 1 << 26,
        "it would have more than 2^26 factors"
    );
    let first = Initializer::Values(first.collect());
    let factors = cx.declare(WeightSpec::new(
        "factors",
        &[members, width],
        Role::Other,
        first,
    ))?;
    let y = cx.ops.mul(x, factors)?;
    cx.output(y, Order::PLANAR)
}

fn ensemble_mean(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let members = cx.sequence(&inputs[0], "input")?;
    let mean = cx.ops.reduce(Reduction::Mean, members, &[1])?;
    if cx.is_training() {
        cx.effects.members.insert(mean, members);
    }
    cx.output(mean, Order::PLANAR)
}

fn clip(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (x, limit) = (inputs[0], cx.keys.get(CLIP.limit));
    let raised = cx.with_scalar(Binary::Max, x.id, -limit)?;
    Ok(vec![x.with(cx.with_scalar(Binary::Min, raised, limit)?)])
}
