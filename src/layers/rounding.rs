//! Quantization-aware training: weights and activations take the values that int8 will give them.

use anyhow::Result;

use super::normalization::{kept_share, move_statistic};
use super::{Context, Mode, Tensor};
use crate::formats::tflite::quantize::TRAINED_RANGE;
use crate::ir::{Binary, Builder, Id, Reduction, Unary};
use crate::weights::{Initializer, Role, WeightSpec};

/// The types whose weights are rounded.
pub const PRODUCTS: [&str; 4] = ["fully_connected", "conv1d", "conv2d", "depthwiseconv2d"];
/// The share of a range that each step keeps.
const MOMENTUM: f32 = 0.99;
const SMALLEST_STEP: f32 = 1e-8;

/// The same value, with no gradient. Scaled up, it has no fraction for `Floor` to take.
fn detached(ops: &mut Builder, x: Id) -> Result<Id> {
    const LARGE: f32 = (1_u64 << 48) as f32;
    let whole = ops.scale(x, LARGE)?;
    let whole = ops.unary(Unary::Floor, whole)?;
    ops.scale(whole, 1.0 / LARGE)
}

fn nearest_whole(ops: &mut Builder, x: Id) -> Result<Id> {
    let raised = ops.offset(x, 0.5)?;
    ops.unary(Unary::Floor, raised)
}

/// The nearest multiple of `step`. Gradients pass as if nothing were rounded.
fn rounded(cx: &mut Context, x: Id, step: Id) -> Result<Id> {
    let steps = cx.ops.div(x, step)?;
    let mut whole = nearest_whole(cx.ops, steps)?;
    if cx.is_training() {
        let change = cx.ops.sub(whole, steps)?;
        let change = detached(cx.ops, change)?;
        whole = cx.ops.add(steps, change)?;
    }
    cx.ops.mul(whole, step)
}

/// A filter has a step for each channel, and a dense matrix one in all, as in the export.
pub fn round_weight(cx: &mut Context, weight: Id) -> Result<Id> {
    let rank = cx.ops.shape(weight).len();
    let axes = Vec::from_iter(0..rank - usize::from(rank > 2));
    let sizes = cx.ops.unary(Unary::Abs, weight)?;
    let largest = cx.ops.reduce(Reduction::Max, sizes, &axes)?;
    let step = cx.ops.scale(largest, 1.0 / 127.0)?;
    let step = cx.with_scalar(Binary::Max, step, SMALLEST_STEP)?;
    let step = detached(cx.ops, step)?;
    rounded(cx, weight, step)
}

/// Clips a layer's output to its range, and rounds it to the 256 levels there. In a graph for an export it is
/// only clipped, under a name by which the quantizer finds the range.
pub fn round_output(cx: &mut Context, x: Tensor) -> Result<Tensor> {
    let is_for_export = matches!(cx.mode, Mode::Export | Mode::Streaming);
    if is_for_export {
        cx.ops
            .set_layer(&format!("{}{TRAINED_RANGE}", cx.layer.name));
    }
    let negated = cx.ops.unary(Unary::Neg, x.id)?;
    let (below, above) = (
        reach(cx, "int8/below", negated)?,
        reach(cx, "int8/above", x.id)?,
    );
    let width = cx.ops.add(below, above)?;
    let step = cx.ops.scale(width, 1.0 / 255.0)?;
    let step = cx.with_scalar(Binary::Max, step, SMALLEST_STEP)?;
    // 0 is one of the levels.
    let levels_below = cx.ops.div(below, step)?;
    let levels_below = nearest_whole(cx.ops, levels_below)?;
    let lowest = cx.ops.unary(Unary::Neg, levels_below)?;
    let (highest, mut y) = (cx.ops.offset(lowest, 255.0)?, x.id);
    for (kind, level) in [(Binary::Max, lowest), (Binary::Min, highest)] {
        let bound = cx.ops.mul(level, step)?;
        y = cx.ops.binary(kind, y, bound)?;
    }
    Ok(x.with(if is_for_export {
        y
    } else {
        rounded(cx, y, step)?
    }))
}

/// The moving mean of each batch's largest value, or 0.
fn reach(cx: &mut Context, name: &str, x: Id) -> Result<Id> {
    let spec = WeightSpec::new(name, &[1], Role::Statistic, Initializer::Ones);
    let (index, mut value) = cx.declare_indexed(spec)?;
    if cx.is_training() {
        let axes = Vec::from_iter(0..cx.ops.shape(x).len());
        let largest = cx.ops.reduce(Reduction::Max, x, &axes)?;
        let largest = cx.with_scalar(Binary::Max, largest, 0.0)?;
        let mut largest = detached(cx.ops, largest)?;
        if cx.is_part_of_batch() {
            let share = (cx.rows / cx.rows_per_sample) as f32 / cx.batch() as f32;
            largest = cx.ops.scale(largest, share)?;
            largest = cx.ops.sum_over_ranks(largest)?;
        }
        let kept = kept_share(cx, index, &[1], MOMENTUM)?;
        value = move_statistic(cx, (index, value), largest, kept)?;
    }
    Ok(value)
}
