//! Layers that rearrange, cut or join values without changing them.

use anyhow::{Result, ensure};

use super::keys::{AXIS, PRINT, WEIGHTS};
use super::{Context, LayerType, Order, Shape, Tensor, spell};
use crate::config::{FromValue, Kind, Word, keys};

const MOST_PARTS: usize = 100_000;

keys! { pub REQUIRED_AXIS:
    /// 1 is the channels, 2 the height, 3 the width.
    axis: usize = AXIS, required;
}

keys! { FLATTEN:
    /// The first axis to merge.
    start_dimension: usize = AXIS, default("1");
    /// The last, which takes their product.
    end_dimension: usize = AXIS, default("3");
}

keys! { RESHAPE:
    /// A shape with as many values, or -1 to flatten.
    target_shape: Word = Text, required;
}

keys! { pub PERMUTE:
    /// The input's axes in their new order: 2,3,1 gives H:W:C.
    direction: Vec<usize> = List(&AXIS), required;
}

keys! { CONCAT:
    /// Left out, 3 if the first input has C > 1, else 1.
    axis: Option<usize> = AXIS;
}

keys! { SPLIT:
    /// The number of parts. Left out, the axis's size.
    split_number: Option<usize> = Positive;
}

keys! { SLICE:
    /// The first index kept, counted from 1.
    start_index: usize = Positive, required;
    /// One past the last index kept.
    end_index: usize = Positive, required;
}

keys! { SHUFFLE:
    /// The number of groups.
    split_number: usize = Positive, required;
}

pub const TYPES: &[LayerType] = &[
    LayerType::new(
        "flatten",
        "Merges axes, by default to 1:1:C·H·W.",
        &[FLATTEN.table],
        flatten,
    ),
    LayerType::new(
        "reshape",
        "The same values in the same order, in another shape.",
        &[RESHAPE.table],
        reshape,
    ),
    LayerType::new("permute", "Reorders the axes.", &[PERMUTE.table], permute),
    LayerType::new(
        "concat",
        "Joins its inputs along an axis.",
        &[CONCAT.table],
        concat,
    )
    .any_inputs(),
    LayerType::new(
        "split",
        "Cuts an axis into equal parts, one per output.",
        &[REQUIRED_AXIS.table, SPLIT.table],
        split,
    ),
    LayerType::new(
        "slice",
        "Keeps a range of an axis.",
        &[REQUIRED_AXIS.table, SLICE.table, PRINT.table],
        slice,
    ),
    LayerType::new(
        "gather",
        "Inputs: data and indices. Picks along an axis by indices that count from 0; their \
         other axes of size 1 broadcast.",
        &[REQUIRED_AXIS.table, PRINT.table],
        gather,
    )
    .inputs(2, 2),
    LayerType::new(
        "channel_shuffle",
        "Interleaves groups of channels.",
        &[SHUFFLE.table, WEIGHTS.table],
        channel_shuffle,
    ),
];

fn reshaped(cx: &mut Context, x: &Tensor, shape: Shape) -> Result<Vec<Tensor>> {
    if shape == x.shape {
        return Ok(vec![*x]);
    }
    let id = cx.planar(x)?;
    let y = Tensor {
        id,
        shape,
        order: Order::PLANAR,
    };
    Ok(vec![y.with(cx.planar(&y)?)])
}

fn flatten(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (first, last) = (
        cx.axis(FLATTEN.start_dimension),
        cx.axis(FLATTEN.end_dimension),
    );
    if first > last {
        return Err(cx.error(
            FLATTEN.start_dimension,
            "`start_dimension` cannot come after `end_dimension`",
        ));
    }
    let mut shape = inputs[0].shape;
    shape[last] = shape[first..=last].iter().product();
    shape[first..last].fill(1);
    reshaped(cx, &inputs[0], shape)
}

fn reshape(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let x = &inputs[0];
    let shape = match cx.keys.get(RESHAPE.target_shape) {
        "-1" => [1, 1, x.size()],
        text => Shape::from_value(&Kind::Shape.parse(text, cx.keys.span_of(RESHAPE.target_shape))?)
            .unwrap_or_default(),
    };
    let size = crate::ir::element_count(&shape)?;
    if size != x.size() {
        let message = format!(
            "the input, {}, has {} values, but {} has {size}",
            spell(x.shape),
            x.size(),
            spell(shape)
        );
        return Err(cx.error(RESHAPE.target_shape, message));
    }
    reshaped(cx, x, shape)
}

/// Moves nothing: only the names of the axes change.
fn permute(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let x = inputs[0];
    let direction = match cx.keys.get(PERMUTE.direction)[..] {
        [a, b, c] if a != b && b != c && a != c => Order([a - 1, b - 1, c - 1]),
        _ => {
            return Err(cx.error(
                PERMUTE.direction,
                "`direction` must hold each of 1, 2 and 3 once",
            ));
        }
    };
    let shape = direction.0.map(|axis| x.shape[axis]);
    let order = Order(x.order.0.map(|axis| direction.position(axis)));
    Ok(vec![Tensor {
        id: x.id,
        shape,
        order,
    }])
}

fn concat(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let first = inputs[0].shape;
    let default_axis = if first[0] > 1 { 3 } else { 1 };
    let axis = cx.keys.get(CONCAT.axis).unwrap_or(default_axis) - 1;
    let order = Order::shared_by(inputs);
    let (mut parts, mut position) = (Vec::new(), 0);
    for input in inputs {
        if (0..3).any(|other| other != axis && input.shape[other] != first[other]) {
            let message = format!(
                "{} and {} cannot be joined on axis {}",
                spell(first),
                spell(input.shape),
                axis + 1
            );
            return Err(cx
                .keys
                .error(CONCAT.axis, message)
                .help("the other two axes must match; `axis` picks 1, 2 or 3")
                .into());
        }
        let (part, at) = input.along(cx.ops, order, axis)?;
        parts.push(part);
        position = at;
    }
    let y = cx.ops.concat(&parts, position)?;
    cx.output(y, order)
}

fn range(cx: &mut Context, x: &Tensor, start: usize, count: usize) -> Result<Tensor> {
    let axis = cx.axis(REQUIRED_AXIS.axis);
    let (id, position) = x.along(cx.ops, x.order, axis)?;
    let part = cx.ops.slice(id, position, start, count)?;
    Ok(Tensor::new(cx.ops, part, x.order))
}

fn split(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let size = inputs[0].shape[cx.axis(REQUIRED_AXIS.axis)];
    let parts = cx.keys.get(SPLIT.split_number).unwrap_or(size);
    if !size.is_multiple_of(parts) {
        return Err(cx.error(
            SPLIT.split_number,
            format!("an axis of size {size} does not split into {parts} equal parts"),
        ));
    }
    ensure!(
        parts <= MOST_PARTS,
        "it would have {parts} outputs, and the limit is {MOST_PARTS}"
    );
    let length = size / parts;
    (0..parts)
        .map(|part| range(cx, &inputs[0], part * length, length))
        .collect()
}

fn slice(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let size = inputs[0].shape[cx.axis(REQUIRED_AXIS.axis)];
    let (start, end): (usize, usize) =
        (cx.keys.get(SLICE.start_index), cx.keys.get(SLICE.end_index));
    if start >= end || end > size + 1 {
        let error = cx.keys.error(
            SLICE.end_index,
            format!("the range from {start} to {end} is empty or leaves an axis of size {size}"),
        );
        return Err(error
            .help(format!(
                "indices count from 1 and the end is left out, so 1 to {} is the whole axis",
                size + 1
            ))
            .into());
    }
    Ok(vec![range(cx, &inputs[0], start - 1, end - start)?])
}

fn gather(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (data, indices, axis) = (&inputs[0], &inputs[1], cx.axis(REQUIRED_AXIS.axis));
    let mut shape = data.shape;
    shape[axis] = indices.shape[axis];
    ensure!(
        indices.broadcasts_to(shape),
        "off axis {}, the indices must have the data's sizes or 1",
        axis + 1
    );
    if indices.size() == shape[axis] {
        // One list for the whole sample.
        let (id, position) = data.along(cx.ops, data.order, axis)?;
        let list = cx.ops.reshape(indices.id, &[cx.rows, indices.size()])?;
        let y = cx.ops.gather(id, list, position, 1)?;
        return cx.output(y, data.order);
    }
    let order = Order::ending_with(axis);
    let (data, indices) = (
        data.view(cx.ops, order, 3)?,
        indices.view(cx.ops, order, 3)?,
    );
    let [a, b, c] = order.0.map(|axis| shape[axis]);
    let indices = cx.ops.broadcast(indices, &[cx.rows, a, b, c])?;
    let y = cx.ops.gather(data, indices, 3, 3)?;
    cx.output(y, order)
}

fn channel_shuffle(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let [channels, height, width] = inputs[0].shape;
    let groups: usize = cx.keys.get(SHUFFLE.split_number);
    if !channels.is_multiple_of(groups) || groups == 1 || groups == channels {
        let message = format!(
            "`split_number` must divide the {channels} channels, and be neither 1 nor {channels}"
        );
        return Err(cx.error(SHUFFLE.split_number, message));
    }
    let image = cx.image(&inputs[0])?;
    let grouped = cx
        .ops
        .reshape(image, &[cx.rows, height * width, groups, channels / groups])?;
    let shuffled = cx.ops.transpose_matrix(grouped)?;
    let y = cx
        .ops
        .reshape(shuffled, &[cx.rows, height, width, channels])?;
    cx.output(y, Order::CHANNELS_LAST)
}
