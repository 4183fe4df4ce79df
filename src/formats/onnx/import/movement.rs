//! Ops that make constants and shapes, or only move values.

use anyhow::{Context, Result, bail, ensure};

use super::{Call, Rules, axis_of, one};
use crate::formats::onnx::proto;
use crate::ir::{Id, element_count};

pub const RULES: Rules = &[
    ("Constant", constant),
    ("ConstantOfShape", constant_of_shape),
    ("Range", range),
    ("Shape Size", shape),
    ("Reshape Flatten Squeeze Unsqueeze", |c| {
        let (x, shape) = c.shaped(0)?;
        let shape = new_shape(c, shape)?;
        one(c.reshape(x, &shape)?)
    }),
    ("Transpose", |c| {
        let (x, shape) = c.shaped(0)?;
        let axes = c
            .sizes("perm", 1)?
            .unwrap_or_else(|| (0..shape.len()).rev().collect());
        one(c.transpose(x, &axes)?)
    }),
    ("Concat", |c| {
        let (parts, axis) = (
            Vec::from_iter(c.inputs.iter().flatten().filter_map(|it| it.id)),
            c.integer("axis", 0),
        );
        let Some(&first) = parts.first() else {
            return Ok(vec![None]);
        };
        let axis = axis_of(axis, c.shape(first).len())?;
        one(c.concat(&parts, axis)?)
    }),
    ("Split", split),
    ("Expand", |c| one(expand(c)?)),
    ("Tile", |c| one(tile(c)?)),
    ("DepthToSpace SpaceToDepth", |c| one(shuffle_pixels(c)?)),
    ("Trilu", |c| one(triangle(c)?)),
];

fn constant(c: &mut Call) -> Result<Vec<Option<Id>>> {
    if let Some(tensor) = c.attribute("value").and_then(|it| it.t.as_deref()) {
        return Ok(vec![c.tensor(tensor)?]);
    }
    let mut tensor = proto::Tensor::default();
    for (name, kind) in [("value_float", proto::FLOAT), ("value_int", proto::INT64)] {
        if let Some(value) = c.attribute(name) {
            (tensor.data_type, tensor.float_data, tensor.int64_data) =
                (kind, vec![value.f()], vec![value.i()]);
        } else if let Some(list) = c.attribute(&format!("{name}s")) {
            tensor.dims = vec![list.floats.len().max(list.ints.len()) as i64];
            (tensor.data_type, tensor.float_data, tensor.int64_data) =
                (kind, list.floats.clone(), list.ints.clone());
        }
    }
    Ok(vec![c.tensor(&tensor)?])
}

fn constant_of_shape(c: &mut Call) -> Result<Vec<Option<Id>>> {
    let shape = c.sizes("", 0)?.context("it has no shape")?;
    c.kind = proto::FLOAT;
    let value = match c.attribute("value").and_then(|it| it.t.as_deref()) {
        Some(tensor) => c
            .tensor(tensor)?
            .and_then(|id| c.graph().scalar(id))
            .context("its value is not one number")?,
        None => 0.0,
    };
    Ok(vec![
        (!shape.contains(&0))
            .then(|| c.filled(value, &shape))
            .transpose()?,
    ])
}

fn range(c: &mut Call) -> Result<Vec<Option<Id>>> {
    c.attribute("stash_type");
    let [start, end, step] = [c.number_input(0)?, c.number_input(1)?, c.number_input(2)?];
    let count = ((end - start) / step).ceil() as usize;
    Ok(vec![
        (count > 0)
            .then(|| c.table(&[count], |index| start + index as f32 * step))
            .transpose()?,
    ])
}

fn shape(c: &mut Call) -> Result<Vec<Option<Id>>> {
    let (_, shape) = c.shaped(0)?;
    c.kind = proto::INT64;
    if c.op == "Size" {
        return one(c.scalar(element_count(&shape)? as f32));
    }
    let rank = shape.len() as i64;
    let [start, end] = [c.integer("start", 0), c.integer("end", rank)]
        .map(|it| if it < 0 { it + rank } else { it }.clamp(0, rank) as usize);
    Ok(vec![
        (start < end)
            .then(|| c.table(&[end - start], |index| shape[start + index] as f32))
            .transpose()?,
    ])
}

fn new_shape(c: &mut Call, mut shape: Vec<usize>) -> Result<Vec<usize>> {
    let rank = shape.len();
    Ok(match c.op {
        "Flatten" => {
            let axis = match c.integer("axis", 1) {
                axis if axis == rank as i64 => rank,
                axis => axis_of(axis, rank)?,
            };
            vec![
                shape[..axis].iter().product(),
                shape[axis..].iter().product(),
            ]
        }
        "Squeeze" => {
            let axes = c.axes(1, rank)?;
            let stays = |&(axis, size): &(usize, usize)| {
                axes.as_ref().map_or(size > 1, |axes| !axes.contains(&axis))
            };
            shape
                .into_iter()
                .enumerate()
                .filter(stays)
                .map(|it| it.1)
                .collect()
        }
        "Unsqueeze" => {
            let added = c.list("axes", 1)?.context("it has no axes")?.len();
            let mut axes = c.axes(1, rank + added)?.unwrap_or_default();
            axes.sort_unstable();
            ensure!(axes.is_sorted_by(|a, b| a < b), "it names an axis twice");
            axes.into_iter().for_each(|axis| shape.insert(axis, 1));
            shape
        }
        _ => {
            let (wanted, copies_zeros) = (
                c.list("", 1)?.context("it has no shape")?,
                !c.flag("allowzero", false),
            );
            let size = |(axis, &size): (usize, &i64)| match size {
                0 if copies_zeros => shape.get(axis).copied().unwrap_or(0),
                -1 => 1,
                _ => usize::try_from(size).unwrap_or(0),
            };
            let mut sizes = Vec::from_iter(wanted.iter().enumerate().map(size));
            if let Some(open) = wanted.iter().position(|&size| size == -1) {
                sizes[open] = (element_count(&shape)? / element_count(&sizes)?).max(1);
            }
            sizes
        }
    })
}

fn split(c: &mut Call) -> Result<Vec<Option<Id>>> {
    let (x, shape) = c.shaped(0)?;
    let (axis, count) = (c.axis(0, shape.len())?, c.outputs());
    c.only("num_outputs", count as i64)?;
    let each = shape[axis].div_ceil(count.max(1));
    let even = (0..count).map(|part| each.min(shape[axis].saturating_sub(part * each)));
    let sizes = c.sizes("split", 1)?.unwrap_or_else(|| even.collect());
    ensure!(
        sizes.len() == count,
        "it has {count} outputs for {} parts",
        sizes.len()
    );
    let mut end = 0usize;
    let part = |size: usize| {
        end = end.saturating_add(size);
        (size > 0)
            .then(|| c.slice(x, axis, end - size, size))
            .transpose()
    };
    sizes.into_iter().map(part).collect()
}

fn expand(c: &mut Call) -> Result<Id> {
    let ((x, shape), wanted) = (c.shaped(0)?, c.sizes("", 1)?.context("it has no shape")?);
    let mut sizes = [
        &vec![1; shape.len().saturating_sub(wanted.len())],
        &wanted[..],
    ]
    .concat();
    for (size, &own) in sizes
        .iter_mut()
        .rev()
        .zip(shape.iter().rev())
        .filter(|(size, _)| **size == 1)
    {
        *size = own;
    }
    c.broadcast(x, &sizes)
}

fn tile(c: &mut Call) -> Result<Id> {
    let (mut x, mut shape) = c.shaped(0)?;
    let repeats = c
        .sizes("", 1)?
        .filter(|it| it.len() == shape.len())
        .context("it needs a count for each axis")?;
    for (axis, times) in repeats.into_iter().enumerate().filter(|it| it.1 != 1) {
        let with = |size| [&shape[..axis], &[size], &shape[axis..]].concat();
        x = c.reshape(x, &with(1))?;
        x = c.broadcast(x, &with(times))?;
        shape[axis] *= times;
        x = c.reshape(x, &shape)?;
    }
    Ok(x)
}

fn shuffle_pixels(c: &mut Call) -> Result<Id> {
    let (x, shape) = c.shaped(0)?;
    let (&[rows, channels, height, width], side @ 1..=0x7fff) =
        (&shape[..], c.integer("blocksize", 0) as usize)
    else {
        bail!("it needs an image, and a block's size");
    };
    let (area, depth_first) = (side * side, c.choice("mode", &["DCR", "CRD"])? == "DCR");
    let (parted, axes, shape) = if c.op == "SpaceToDepth" {
        let axes = if depth_first {
            [0, 3, 5, 1, 2, 4]
        } else {
            [0, 1, 3, 5, 2, 4]
        };
        (
            [rows, channels, height / side, side, width / side, side],
            axes,
            [
                rows,
                channels.saturating_mul(area),
                height / side,
                width / side,
            ],
        )
    } else {
        let shape = [
            rows,
            channels / area,
            height.saturating_mul(side),
            width.saturating_mul(side),
        ];
        match depth_first {
            true => (
                [rows, side, side, channels / area, height, width],
                [0, 3, 4, 1, 5, 2],
                shape,
            ),
            false => (
                [rows, channels / area, side, side, height, width],
                [0, 1, 4, 2, 5, 3],
                shape,
            ),
        }
    };
    let x = c.reshape(x, &parted)?;
    let x = c.transpose(x, &axes)?;
    c.reshape(x, &shape)
}

fn triangle(c: &mut Call) -> Result<Id> {
    let (x, shape) = c.shaped(0)?;
    let [.., rows, columns] = shape[..] else {
        bail!("{shape:?} is no matrix")
    };
    let (diagonal, is_upper) = (
        if c.given(1).is_some() {
            c.integer_input(1)?
        } else {
            0
        },
        c.flag("upper", true),
    );
    let kept = c.table(&[rows, columns], |at| {
        let above = (at % columns) as i64 - (at / columns) as i64;
        (above == diagonal || (above > diagonal) == is_upper).into()
    })?;
    let zero = c.scalar(0.0);
    c.select(kept, x, zero)
}
