//! Convolutions. Ops take filters as `[kh, kw, C / groups, F]`; files hold `[F, C / groups, kh, kw]`.

use anyhow::{Result, ensure};

use super::keys::WEIGHTS;
use super::padding::{PADDING_1D, PADDING_2D, pad, window};
use super::{Context, LayerType, Order, Tensor, spell};
use crate::config::keys;
use crate::ir::{Id, Window};
use crate::weights::Role;

keys! { GROUPS:
    /// Split the channels and the filters into this many separate blocks.
    groups: usize = Positive, default("1"), added;
}

keys! { CONV_2D:
    /// The output's channels.
    filters: usize = Positive, required;
    /// The filter's height and width.
    kernel_size: [usize; 2] = Pair, required;
    /// The step between outputs.
    stride: [usize; 2] = Pair, default("1,1");
    /// The step between the filter's taps.
    dilation: [usize; 2] = Pair, default("1,1");
    use PADDING_2D.padding.property;
}

keys! { CONV_1D:
    use CONV_2D.filters.property;
    /// The filter's width.
    kernel_size: usize = Positive, required;
    /// The step between outputs.
    stride: usize = Positive, default("1");
    /// The step between the filter's taps.
    dilation: usize = Positive, default("1");
    use PADDING_1D.padding.property;
}

pub const TYPES: &[LayerType] = &[
    LayerType::new(
        "conv2d",
        "C:H:W to filters:H':W', by cross-correlation.",
        &[CONV_2D.table, GROUPS.table, WEIGHTS.table],
        conv2d,
    )
    .following_model_type()
    .quantizable(),
    LayerType::new(
        "depthwiseconv2d",
        "A conv2d with a group for each channel; filters is a multiple of C.",
        &[CONV_2D.table, WEIGHTS.table],
        conv2d,
    )
    .following_model_type()
    .quantizable(),
    LayerType::new(
        "conv1d",
        "C:1:W to filters:1:W'. It has a bias even under disable_bias.",
        &[CONV_1D.table, GROUPS.table, WEIGHTS.table],
        conv1d,
    )
    .following_model_type()
    .quantizable(),
    LayerType::new(
        "conv2dtranspose",
        "The transpose of a conv2d. With padding = same, the size grows by the stride.",
        &[CONV_2D.table, GROUPS.table, WEIGHTS.table],
        conv2d_transpose,
    )
    .quantizable(),
];

fn window_2d(cx: &Context) -> Window {
    window(
        cx.keys.get(CONV_2D.kernel_size),
        cx.keys.get(CONV_2D.stride),
        cx.keys.get(CONV_2D.dilation),
    )
}

/// The number of groups, which is the number of channels for a type that has no such key.
fn groups(cx: &Context, channels: usize) -> Result<usize> {
    let filters: usize = cx.keys.get(CONV_2D.filters);
    let written: Option<usize> = cx.keys.try_get(GROUPS.groups);
    let groups = written.unwrap_or(channels);
    if channels.is_multiple_of(groups) && filters.is_multiple_of(groups) {
        return Ok(groups);
    }
    Err(match written {
        Some(_) => cx.error(
            GROUPS.groups,
            format!("{groups} groups do not divide both {channels} channels and {filters} filters"),
        ),
        None => cx.error(
            CONV_2D.filters,
            format!("{filters} filters are not a multiple of the input's {channels} channels"),
        ),
    })
}

/// Without the bias.
fn convolve(cx: &mut Context, x: &Tensor, window: Window) -> Result<Id> {
    let channels = x.shape[0];
    let window = pad(cx, window, |axis| {
        window.same_padding(axis, x.shape[1 + axis])
    })?;
    let groups = groups(cx, channels)?;
    let shape = [
        window.size[0],
        window.size[1],
        channels / groups,
        cx.keys.get(CONV_2D.filters),
    ];
    let filter = cx.declare(
        cx.weight_spec("filter", &shape, Role::Kernel)
            .with_file_axes(&[3, 2, 0, 1]),
    )?;
    let image = cx.image(x)?;
    cx.ops.conv(image, filter, window, groups)
}

fn with_bias(cx: &mut Context, y: Id) -> Result<Vec<Tensor>> {
    let bias = cx.bias("bias", cx.keys.get(CONV_2D.filters))?;
    let y = cx.add_some(y, bias)?;
    cx.output(y, Order::CHANNELS_LAST)
}

fn conv2d(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let y = convolve(cx, &inputs[0], window_2d(cx))?;
    with_bias(cx, y)
}

fn conv1d(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let x = &inputs[0];
    ensure!(
        x.shape[1] == 1,
        "its input must be channels:1:length, but is {}; a `permute` layer with `direction \
         = 3,1,2` turns a 1:T:F sequence into that",
        spell(x.shape)
    );
    let [size, stride, dilation] =
        [CONV_1D.kernel_size, CONV_1D.stride, CONV_1D.dilation].map(|key| [1, cx.keys.get(key)]);
    let y = convolve(cx, x, window(size, stride, dilation))?;
    let bias = cx.fixed_bias("bias", cx.keys.get(CONV_2D.filters))?;
    let y = cx.ops.add(y, bias)?;
    cx.output(y, Order::CHANNELS_LAST)
}

fn conv2d_transpose(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let x = &inputs[0];
    let (channels, filters) = (x.shape[0], cx.keys.get(CONV_2D.filters));
    let bare = window_2d(cx);
    let window = pad(cx, bare, |axis| {
        let total = bare.span(axis).saturating_sub(bare.stride[axis]);
        [total / 2, total - total / 2]
    })?;
    let same = cx.keys.get(PADDING_2D.padding).eq_ignore_ascii_case("same");
    let [height, width] = [0, 1].map(|axis| {
        let steps = (x.shape[1 + axis] - 1).saturating_mul(window.stride[axis]);
        let last = if same {
            window.stride[axis]
        } else {
            window.span(axis)
        };
        let trimmed = if same {
            0
        } else {
            window.pad_before[axis] + window.pad_after[axis]
        };
        steps.saturating_add(last).saturating_sub(trimmed)
    });
    if height == 0 || width == 0 {
        return Err(cx.error(
            PADDING_2D.padding,
            "this padding trims away the whole output",
        ));
    }
    let output = [cx.rows, height, width, filters];
    crate::ir::element_count(&output)?;

    let groups = groups(cx, channels)?;
    let [kh, kw] = window.size;
    let spec = cx.weight_spec(
        "filter",
        &[kh, kw, filters, channels / groups],
        Role::Kernel,
    );
    let filter = cx.declare(spec.with_file_axes(&[2, 3, 0, 1]))?;
    // The op's filter is that of the convolution in the other direction, whose groups split
    // the last axis.
    let filter = cx.ops.reshape(
        filter,
        &[kh * kw, groups, filters / groups, channels / groups],
    )?;
    let filter = cx.ops.transpose(filter, &[0, 2, 1, 3])?;
    let filter = cx
        .ops
        .reshape(filter, &[kh, kw, filters / groups, channels])?;
    let image = cx.image(x)?;
    let y = cx
        .ops
        .conv_transpose(image, filter, window, groups, &output)?;
    with_bias(cx, y)
}
