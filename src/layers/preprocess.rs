//! Augmentation and feature scaling inside the model.

use anyhow::Result;

use super::{Context, LayerType, Order, Tensor};
use crate::config::{Word, keys};
use crate::ir::{Binary, Id, Reduction, Unary};

keys! { pub FLIP:
    /// The flips allowed; horizontal reverses the width.
    flip_direction: Word =
        Choice(&["horizontal", "vertical", "horizontal_and_vertical"]), default("horizontal_and_vertical");
}

keys! { pub TRANSLATE:
    /// The largest shift, as a share of the height and of the width.
    random_translate: f32 = Number, required;
}

keys! { L2NORM:
    /// Added to the norm.
    epsilon: f32 = NonNegative, default("0.001");
}

pub const TYPES: &[LayerType] = &[
    LayerType::new(
        "preprocess_flip",
        "In training, flips each sample each allowed way with probability ½.",
        &[FLIP.table],
        flip,
    ),
    LayerType::new(
        "preprocess_translate",
        "In training, shifts each sample at random, mirroring at the borders.",
        &[TRANSLATE.table],
        translate,
    ),
    LayerType::new(
        "preprocess_l2norm",
        "Divides a 1:1:W sample by its norm.",
        &[L2NORM.table],
        l2norm,
    ),
];

/// Each sample's own choice of positions, `[rows, size]`, along an axis.
fn pick(cx: &mut Context, x: &Tensor, axis: usize, positions: Id) -> Result<Id> {
    let id = x.view(cx.ops, x.order, 3)?;
    cx.ops.gather(id, positions, 1 + x.order.position(axis), 1)
}

fn flip(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let mut x = inputs[0];
    let allowed: &str = cx.keys.get(FLIP.flip_direction);
    for (axis, direction) in [(1, "vertical"), (2, "horizontal")] {
        if cx.is_training() && allowed.contains(direction) {
            let size = x.shape[axis];
            let forwards = cx.table([1, size], |_, index| index as f32)?;
            let backwards = cx.table([1, size], |_, index| (size - 1 - index) as f32)?;
            let flipped = cx.chance(0.5, &[cx.rows, 1])?;
            let positions = cx.ops.select(flipped, backwards, forwards)?;
            x.id = pick(cx, &x, axis, positions)?;
        }
    }
    Ok(vec![x])
}

fn translate(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let mut x = inputs[0];
    let share = cx.keys.get(TRANSLATE.random_translate).abs();
    if share > 1000.0 {
        return Err(cx.error(
            TRANSLATE.random_translate,
            "this is a share of the image, such as 0.1",
        ));
    }
    if !cx.is_training() || share <= 1e-5 {
        return Ok(vec![x]);
    }
    for axis in [1, 2] {
        let size = x.shape[axis];
        let reach = share * size as f32;
        let draw = cx.random(&[cx.rows, 1])?;
        let shift = cx.ops.scale(draw, 2.0 * reach)?;
        let shift = cx.ops.offset(shift, -reach)?;
        let whole = cx.ops.unary(Unary::Floor, shift)?;
        let fraction = cx.ops.sub(shift, whole)?;
        let fraction = cx.ops.reshape(fraction, &[cx.rows, 1, 1, 1])?;
        let [low, high] = [0, 1].map(|neighbour| {
            let positions = cx.table([1, size], |_, index| (index + neighbour) as f32)?;
            let positions = cx.ops.add(positions, whole)?;
            let positions = mirror(cx, positions, size)?;
            pick(cx, &x, axis, positions)
        });
        x.id = cx.blend(fraction, high?, low?)?;
    }
    Ok(vec![x])
}

/// Folds whole positions into `0..size`, as in `cba|abc|cba`.
fn mirror(cx: &mut Context, positions: Id, size: usize) -> Result<Id> {
    let period = 2.0 * size as f32;
    // The half keeps the quotient clear of whole numbers, where rounding could tip it.
    let centres = cx.ops.offset(positions, 0.5)?;
    let turns = cx.ops.scale(centres, 1.0 / period)?;
    let turns = cx.ops.unary(Unary::Floor, turns)?;
    let start = cx.ops.scale(turns, period)?;
    let forwards = cx.ops.sub(positions, start)?;
    let last = cx.ops.scalar(period - 1.0);
    let backwards = cx.ops.sub(last, forwards)?;
    cx.ops.binary(Binary::Min, forwards, backwards)
}

/// The Euclidean length over `axes`. It is never quite 0, where its slope would be infinite.
pub fn length(cx: &mut Context, x: Id, axes: &[usize]) -> Result<Id> {
    let square = cx.ops.mul(x, x)?;
    let sum = cx.ops.reduce(Reduction::Sum, square, axes)?;
    let sum = cx.with_scalar(Binary::Max, sum, 1e-30)?;
    cx.ops.unary(Unary::Sqrt, sum)
}

fn l2norm(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let x = cx.vector(&inputs[0], "input")?;
    let length = length(cx, x, &[1])?;
    let padded = cx.ops.offset(length, cx.keys.get(L2NORM.epsilon))?;
    let y = cx.ops.div(x, padded)?;
    cx.output(y, Order::PLANAR)
}
