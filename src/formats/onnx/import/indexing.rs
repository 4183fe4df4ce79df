//! Slices, gathers and padding.

use anyhow::{Context, Result, ensure};

use super::{Call, Rules, is_float, one};
use crate::ir::{Binary, Id, Reduction};
use crate::weights::Role;

pub const RULES: Rules = &[
    ("Slice", slice),
    ("Gather", |c| one(gather(c)?)),
    ("GatherElements", |c| one(gather_elements(c)?)),
    ("GatherND", |c| one(gather_points(c)?)),
    ("Pad", |c| one(pad(c)?)),
];

/// `count` places along an axis, each of which repeats the place of `x` that `source` gives.
pub fn picked(
    c: &mut Call,
    x: Id,
    axis: usize,
    count: usize,
    source: impl Fn(usize) -> usize,
) -> Result<Id> {
    let places = c.table(&[count], |place| source(place) as f32)?;
    c.gather(x, places, axis, 0)
}

fn slice(c: &mut Call) -> Result<Vec<Option<Id>>> {
    let (mut x, shape) = c.shaped(0)?;
    let (starts, ends) = c
        .list("starts", 1)?
        .zip(c.list("ends", 2)?)
        .context("it has no bounds")?;
    let axes = c
        .axes(3, shape.len())?
        .unwrap_or_else(|| (0..shape.len().min(starts.len())).collect());
    let steps = c.list("steps", 4)?.unwrap_or_else(|| vec![1; starts.len()]);
    ensure!(
        [ends.len(), axes.len(), steps.len()] == [starts.len(); 3] && !steps.contains(&0),
        "its bounds, axes and steps do not fit each other"
    );
    for (index, (axis, step)) in axes.into_iter().zip(steps).enumerate() {
        let size = shape[axis] as i64;
        let [start, end] =
            [starts[index], ends[index]].map(|it| if it < 0 { it + size } else { it });
        let (start, end) = match step > 0 {
            true => (start.clamp(0, size), end.clamp(0, size)),
            false => (start.clamp(0, size - 1), end.clamp(-1, size - 1)),
        };
        let count = (((end - start) * step.signum()).max(0) as usize)
            .div_ceil(step.unsigned_abs() as usize);
        x = match (count, step) {
            (0, _) => return Ok(vec![None]),
            (_, 1..) => c.strided_slice(x, axis, start as usize, step as usize, count)?,
            _ => picked(c, x, axis, count, |place| {
                (start + place as i64 * step) as usize
            })?,
        };
    }
    one(x)
}

/// Counts negative indices from the end. `sizes` broadcasts to them.
fn from_start(c: &mut Call, indices: Id, sizes: Id) -> Result<Id> {
    let (is_negative, wrapped) = (
        c.with_scalar(Binary::Less, indices, 0.0)?,
        c.add(indices, sizes)?,
    );
    c.select(is_negative, wrapped, indices)
}

fn gather(c: &mut Call) -> Result<Id> {
    let ((mut data, shape), (mut indices, each)) = (c.shaped(0)?, c.shaped(1)?);
    let axis = c.axis(0, shape.len())?;
    if is_float(c.kind)
        && (axis, shape.len()) == (0, 2)
        && !each.is_empty()
        && c.given(0).is_some_and(|it| it.stored.is_some())
    {
        data = c.learnable(data, (0, ""), Role::Table)?;
    }
    // An id below 0 in the data is a mistake, and stays an error.
    if c.graph().constant(indices).is_some() {
        let size = c.scalar(shape[axis] as f32);
        indices = from_start(c, indices, size)?;
    }
    match c.graph().scalar(indices) {
        Some(index @ 0.0..) => {
            let part = c.slice(data, axis, index as usize, 1)?;
            c.reshape(part, &[&shape[..axis], &each, &shape[axis + 1..]].concat())
        }
        _ => c.gather(data, indices, axis, 0),
    }
}

fn gather_elements(c: &mut Call) -> Result<Id> {
    let ((mut data, shape), (indices, each)) = (c.shaped(0)?, c.shaped(1)?);
    let (axis, rank) = (c.axis(0, shape.len())?, shape.len());
    ensure!(
        each.len() == rank,
        "indices of {each:?} do not fit data of {shape:?}"
    );
    for other in (0..rank).filter(|&it| it != axis) {
        data = c.slice(data, other, 0, each[other])?;
    }
    let size = c.scalar(shape[axis] as f32);
    let indices = from_start(c, indices, size)?;
    let order = Vec::from_iter((0..rank).filter(|&it| it != axis).chain([axis]));
    let data = c.transpose(data, &order)?;
    c.along(indices, axis, |c, indices| {
        c.gather(data, indices, rank - 1, rank - 1)
    })
}

fn gather_points(c: &mut Call) -> Result<Id> {
    c.only("batch_dims", 0)?;
    let ((data, shape), (indices, each)) = (c.shaped(0)?, c.shaped(1)?);
    let (&depth, points) = each
        .split_last()
        .filter(|it| *it.0 <= shape.len())
        .context("its indices do not fit its data")?;
    let places: usize = shape[..depth].iter().product();
    ensure!(
        places <= 1 << f32::MANTISSA_DIGITS,
        "it picks among more than 2^24 places"
    );
    let sizes = c.table(&[depth], |axis| shape[axis] as f32)?;
    let strides = c.table(&[depth], |axis| {
        shape[axis + 1..depth].iter().product::<usize>() as f32
    })?;
    let indices = from_start(c, indices, sizes)?;
    let terms = c.mul(indices, strides)?;
    let flat = c.reduce(Reduction::Sum, terms, &[points.len()])?;
    let (flat, data) = (
        c.reshape(flat, points)?,
        c.reshape(data, &[&[places], &shape[depth..]].concat())?,
    );
    c.gather(data, flat, 0, 0)
}

fn pad(c: &mut Call) -> Result<Id> {
    let (mut x, shape) = c.shaped(0)?;
    let axes = c
        .axes(3, shape.len())?
        .unwrap_or_else(|| (0..shape.len()).collect());
    let pads = c
        .list("pads", 1)?
        .filter(|it| it.len() == 2 * axes.len())
        .context("it needs two amounts for each axis")?;
    let value = if c.optional(2).is_some() {
        c.number_input(2)?
    } else {
        c.float("value", 0.0)
    };
    let (mode, mut amounts) = (
        c.choice("mode", &["constant", "reflect", "edge", "wrap"])?,
        vec![[0; 2]; shape.len()],
    );
    for (index, &axis) in axes.iter().enumerate() {
        let ends = [pads[index], pads[axes.len() + index]];
        let ([cut, trimmed], [before, after]) = (
            ends.map(|it| (-it).max(0) as usize),
            ends.map(|it| it.max(0) as usize),
        );
        let size = shape[axis].saturating_sub(cut.saturating_add(trimmed));
        x = c.slice(x, axis, cut, size)?;
        if mode == "constant" || [before, after] == [0; 2] {
            amounts[axis] = [before, after];
            continue;
        }
        let (last, count) = (
            size as i64 - 1,
            size.saturating_add(before).saturating_add(after),
        );
        x = picked(c, x, axis, count, |place| {
            let place = place as i64 - before as i64;
            (match mode {
                "edge" => place.clamp(0, last),
                "wrap" => place.rem_euclid(last + 1),
                _ => last - (place.rem_euclid((2 * last).max(1)) - last).abs(),
            }) as usize
        })?;
    }
    c.pad(x, &amounts, value)
}
