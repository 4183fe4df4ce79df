//! Layers that change an image's height and width.

use anyhow::Result;

use super::padding::{PADDING_2D, pad, window};
use super::{Context, LayerType, Order, Tensor};
use crate::config::{Word, keys};
use crate::ir::{Pooling, Reduction, Resize};

keys! { POOLING:
    /// What to take of each window; the global kinds give C:1:1.
    pooling: Word = Choice(&["max", "average", "global_max", "global_average"]), required;
    /// The window's height and width; needed unless the kind is global.
    pool_size: Option<[usize; 2]> = Pair;
    /// The step between windows. It does not follow pool_size.
    stride: [usize; 2] = Pair, default("1,1");
    use PADDING_2D.padding.property;
}

keys! { UPSAMPLE:
    /// How to fill in.
    upsample: Word = Choice(&["nearest", "bilinear"]), required;
    /// The factors for height and width.
    kernel_size: [usize; 2] = Pair, required;
}

pub const TYPES: &[LayerType] = &[
    LayerType::new(
        "pooling2d",
        "The maximum or mean of each window. Padding takes no part in either.",
        &[POOLING.table],
        pooling2d,
    ),
    LayerType::new(
        "upsample2d",
        "Enlarges an image by whole factors.",
        &[UPSAMPLE.table],
        upsample2d,
    ),
];

fn pooling2d(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let x = &inputs[0];
    let kind: &str = cx.keys.get(POOLING.pooling);
    let global = kind.starts_with("global");
    let size = match cx.keys.get(POOLING.pool_size) {
        Some(size) if !global => size,
        None if !global => {
            return Err(cx.error(POOLING.pooling, format!("{kind} pooling needs `pool_size`")));
        }
        _ => [x.shape[1], x.shape[2]],
    };
    let bare = window(size, cx.keys.get(POOLING.stride), [1, 1]);
    let window = pad(cx, bare, |axis| bare.same_padding(axis, x.shape[1 + axis]))?;
    if global && window.stride != [1, 1] {
        return Err(cx.error(
            POOLING.stride,
            "global pooling has one window, so it takes no stride",
        ));
    }
    if global && window != bare {
        return Err(cx.error(PADDING_2D.padding, "global pooling takes no padding"));
    }
    let image = cx.image(x)?;
    let y = match kind {
        "max" => cx.ops.pool(Pooling::Max, image, window),
        "average" => cx.ops.pool(Pooling::Average, image, window),
        "global_max" => cx.ops.reduce(Reduction::Max, image, &[1, 2]),
        _ => cx.ops.reduce(Reduction::Mean, image, &[1, 2]),
    }?;
    cx.output(y, Order::CHANNELS_LAST)
}

fn upsample2d(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let x = &inputs[0];
    let bilinear = cx.keys.get(UPSAMPLE.upsample) == "bilinear";
    let resize = Resize {
        bilinear,
        align_corners: false,
        half_pixel: bilinear,
    };
    let factors: [usize; 2] = cx.keys.get(UPSAMPLE.kernel_size);
    let size = [0, 1].map(|axis| x.shape[1 + axis].saturating_mul(factors[axis]));
    let image = cx.image(x)?;
    let y = cx.ops.resize(image, resize, size)?;
    cx.output(y, Order::CHANNELS_LAST)
}
