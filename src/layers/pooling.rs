//! Layers that change an image's height and width.

use anyhow::Result;

use super::padding::{PADDING_2D, pad, window};
use super::{Context, LayerType, Order, Tensor};
use crate::config::{Kind, Property, Table};
use crate::ir::{Pooling, Reduction, Resize};

const POOLING: Table = &[
    Property::new(
        "pooling",
        Kind::Choice(&["max", "average", "global_max", "global_average"]),
        "What to take of each window; the global kinds give C:1:1.",
    )
    .required(),
    Property::new(
        "pool_size",
        Kind::Pair,
        "The window's height and width; needed unless the kind is global.",
    ),
    Property::new(
        "stride",
        Kind::Pair,
        "The step between windows. It does not follow pool_size.",
    )
    .default("1,1"),
    PADDING_2D,
];

const UPSAMPLE: Table = &[
    Property::new(
        "upsample",
        Kind::Choice(&["nearest", "bilinear"]),
        "How to fill in.",
    )
    .required(),
    Property::new(
        "kernel_size",
        Kind::Pair,
        "The factors for height and width.",
    )
    .required(),
];

pub const TYPES: &[LayerType] = &[
    LayerType::new(
        "pooling2d",
        "The maximum or mean of each window. Padding takes no part in either.",
        &[POOLING],
        pooling2d,
    ),
    LayerType::new(
        "upsample2d",
        "Enlarges an image by whole factors.",
        &[UPSAMPLE],
        upsample2d,
    ),
];

fn pooling2d(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let x = &inputs[0];
    let kind: &str = cx.keys.get("pooling");
    let global = kind.starts_with("global");
    let size = match cx.keys.get::<Option<_>>("pool_size") {
        Some(size) if !global => size,
        None if !global => {
            return Err(cx.error("pooling", format!("{kind} pooling needs `pool_size`")));
        }
        _ => [x.shape[1], x.shape[2]],
    };
    let bare = window(size, cx.keys.get("stride"), [1, 1]);
    let window = pad(cx, bare, |axis| bare.same_padding(axis, x.shape[1 + axis]))?;
    if global && window.stride != [1, 1] {
        return Err(cx.error(
            "stride",
            "global pooling has one window, so it takes no stride",
        ));
    }
    if global && window != bare {
        return Err(cx.error("padding", "global pooling takes no padding"));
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
    let bilinear = cx.keys.get::<&str>("upsample") == "bilinear";
    let resize = Resize {
        bilinear,
        align_corners: false,
        half_pixel: bilinear,
    };
    let factors: [usize; 2] = cx.keys.get("kernel_size");
    let size = [0, 1].map(|axis| x.shape[1 + axis].saturating_mul(factors[axis]));
    let image = cx.image(x)?;
    let y = cx.ops.resize(image, resize, size)?;
    cx.output(y, Order::CHANNELS_LAST)
}
