//! The shape that each op gives, or the reason why its operands do not fit.

use anyhow::{Context, Result, bail, ensure};

use super::{Op, Window};

/// The most elements in one tensor: 4 TiB of floats, far above any machine that we train on, or what
/// 32-bit offsets can reach with room to spare.
const ELEMENT_BITS: u32 = if usize::BITS < 64 { 28 } else { 40 };
const MAX_ELEMENTS: usize = 1 << ELEMENT_BITS;
const MAX_RANK: usize = 8;

pub fn element_count(shape: &[usize]) -> Result<usize> {
    ensure!(
        shape.len() <= MAX_RANK,
        "{shape:?} has more than {MAX_RANK} axes"
    );
    let count = shape
        .iter()
        .try_fold(1usize, |count, &size| count.checked_mul(size));
    match count {
        Some(0) => bail!("the shape {shape:?} is empty"),
        Some(count @ ..=MAX_ELEMENTS) => Ok(count),
        _ => bail!(
            "a tensor of shape {shape:?} is too large: the limit is 2^{ELEMENT_BITS} elements"
        ),
    }
}

fn broadcast(shapes: &[&[usize]]) -> Result<Vec<usize>> {
    let rank = shapes.iter().map(|shape| shape.len()).max().unwrap_or(0);
    let mut result = vec![1; rank];
    for shape in shapes {
        for (joint, &size) in result[rank - shape.len()..].iter_mut().zip(*shape) {
            ensure!(
                size == *joint || size == 1 || *joint == 1,
                "the shapes {shapes:?} do not broadcast"
            );
            *joint = size.max(*joint);
        }
    }
    Ok(result)
}

/// `given` is the wanted shape, for the ops whose operands do not decide it.
pub fn infer(op: &Op, operands: &[&[usize]], given: &[usize]) -> Result<Vec<usize>> {
    let shape = match (op, operands) {
        (Op::Input(_) | Op::Knob(_) | Op::Param(_) | Op::Random(_) | Op::Variable(_), [])
        | (Op::Last(_) | Op::Stacked(_), [[]]) => given.to_vec(),
        (Op::Loop(looped), _) => {
            let (body, inputs) = (&looped.body, looped.body.inputs());
            let wanted = inputs.iter().enumerate().map(|(slot, &id)| {
                let turns = looped.is_sequence(slot).then_some(looped.turns.count);
                [turns.as_slice(), &body[id].shape].concat()
            });
            let mut next = body.outputs.iter().zip(operands);
            ensure!(
                wanted.eq(operands.iter().copied())
                    && next.all(|(&id, first)| body[id].shape == *first),
                "a loop's body does not fit operands of {operands:?}"
            );
            Vec::new()
        }
        (Op::Const(values), []) => {
            let count = values.0.len();
            ensure!(
                element_count(given)? == count,
                "{count} values do not fill {given:?}"
            );
            given.to_vec()
        }
        (Op::Unary(_) | Op::SumOverRanks, [x]) | (Op::FirstEqual { .. }, [x @ [_]]) => x.to_vec(),
        (Op::Binary(_), [_, _]) | (Op::Select, [_, _, _]) => broadcast(operands)?,
        (Op::Reshape, [x]) => {
            ensure!(
                element_count(given)? == element_count(x)?,
                "{x:?} cannot be reshaped to {given:?}"
            );
            given.to_vec()
        }
        (Op::Transpose(axes), [x]) => {
            let complete = axes.len() == x.len() && (0..x.len()).all(|axis| axes.contains(&axis));
            ensure!(complete, "{axes:?} is not an order of the axes of {x:?}");
            axes.iter().map(|&axis| x[axis]).collect()
        }
        (Op::Broadcast, [x]) => {
            ensure!(
                broadcast(&[x, given])? == given,
                "{x:?} does not broadcast to {given:?}"
            );
            given.to_vec()
        }
        (&Op::Slice { axis, start, step }, [x]) => {
            let count = *given.get(axis).context("a slice's axis is out of range")?;
            let last = count
                .saturating_sub(1)
                .saturating_mul(step)
                .saturating_add(start);
            let fits = step > 0 && last < size_on(x, axis)?;
            ensure!(
                fits,
                "{count} indices from {start} do not fit axis {axis} of {x:?}"
            );
            with_size(x, axis, count)
        }
        (&Op::Concat { axis }, [first, ..]) => {
            size_on(first, axis)?;
            let mut total = 0usize;
            for part in operands {
                total = total.saturating_add(size_on(part, axis)?);
                let fits = with_size(part, axis, 0) == with_size(first, axis, 0);
                ensure!(
                    fits,
                    "{first:?} and {part:?} cannot be joined on axis {axis}"
                );
            }
            with_size(first, axis, total)
        }
        (Op::Pad { amounts, .. }, [x]) => {
            ensure!(
                amounts.len() == x.len(),
                "the padding {amounts:?} does not fit {x:?}"
            );
            let padded = |(size, [before, after]): (&usize, &[usize; 2])| {
                size.saturating_add(*before).saturating_add(*after)
            };
            x.iter().zip(amounts).map(padded).collect()
        }
        (&Op::Gather { axis, batch_axes }, [data, indices]) => {
            gathered(data, indices, axis, batch_axes)?
        }
        (&Op::ScatterAdd { axis, batch_axes }, [base, indices, updates]) => {
            let fits = gathered(base, indices, axis, batch_axes)? == *updates;
            ensure!(fits, "{updates:?} cannot be scattered into {base:?}");
            base.to_vec()
        }
        (Op::Resize(_), [x]) => {
            let ([batch, _, _, channels], [_, height, width, _]) = (image(x)?, image(given)?);
            vec![batch, height, width, channels]
        }
        (Op::Reduce { axes, .. }, [x]) => reduced(x, axes)?,
        (Op::Softmax, [x @ [_, ..]]) => x.to_vec(),
        (Op::SoftmaxCrossEntropy, [logits @ [_, ..], labels]) => {
            ensure!(
                logits == labels,
                "labels of {labels:?} do not fit outputs of {logits:?}"
            );
            with_size(logits, logits.len() - 1, 1)
        }
        (Op::Attention(attention), [queries, keys, values, mask @ ..]) if mask.len() < 2 => {
            let shape = attended(queries, keys, values, mask.first().copied())?;
            ensure!(
                attention.sight.is_none() || queries[2] == keys[2],
                "a causal mask needs as many keys as queries"
            );
            shape
        }
        (Op::ProjectedCrossEntropy { block: 1.. }, [x, matrix @ [_, _], classes]) => {
            let rows = with_size(&product(x, matrix)?, x.len() - 1, 1);
            ensure!(
                rows == *classes,
                "classes of {classes:?} do not fit rows of {x:?}"
            );
            rows
        }
        (Op::MatMul, [a, b]) => product(a, b)?,
        (Op::Conv { window, groups }, [x, filter]) => convolved(x, filter, window, *groups)?,
        (Op::ConvTranspose { window, groups }, [x, filter]) => {
            let fits = convolved(given, filter, window, *groups)? == *x;
            ensure!(
                fits,
                "a transposed convolution cannot turn {x:?} into {given:?}"
            );
            given.to_vec()
        }
        (Op::ConvFilterGrad { window, groups }, [x, gradient]) => {
            let fits = convolved(x, given, window, *groups)? == *gradient;
            ensure!(
                fits,
                "a filter of {given:?} does not turn {x:?} into {gradient:?}"
            );
            given.to_vec()
        }
        (Op::PooledFilterGrad { window, pool }, [x, y, gradient]) => {
            let fits = convolved(x, given, window, 1)? == *y && pooled(y, pool)? == *gradient;
            ensure!(
                fits,
                "a filter of {given:?} and pooling do not turn {x:?} into {gradient:?}"
            );
            given.to_vec()
        }
        (Op::Pool { window, .. }, [x]) => pooled(x, window)?,
        (Op::PoolGrad { window, .. }, [x, gradient]) => {
            ensure!(
                pooled(x, window)? == *gradient,
                "pooling does not turn {x:?} into {gradient:?}"
            );
            x.to_vec()
        }
        (Op::Norm { axes, .. }, [x, ..]) if operands.len() == 3 => {
            reduced(x, axes)?;
            ensure!(
                broadcast(operands)? == *x,
                "the scale and shift do not fit {x:?}"
            );
            x.to_vec()
        }
        _ => bail!("{} cannot take operands of {operands:?}", op.name()),
    };
    Ok(shape)
}

fn size_on(shape: &[usize], axis: usize) -> Result<usize> {
    shape
        .get(axis)
        .copied()
        .with_context(|| format!("{shape:?} has no axis {axis}"))
}

fn with_size(shape: &[usize], axis: usize, size: usize) -> Vec<usize> {
    let mut shape = shape.to_vec();
    shape[axis] = size;
    shape
}

fn image(shape: &[usize]) -> Result<[usize; 4]> {
    shape
        .try_into()
        .ok()
        .with_context(|| format!("expected four axes, found {shape:?}"))
}

fn reduced(x: &[usize], axes: &[usize]) -> Result<Vec<usize>> {
    let mut shape = x.to_vec();
    for &axis in axes {
        size_on(x, axis)?;
        shape[axis] = 1;
    }
    Ok(shape)
}

fn gathered(
    data: &[usize],
    indices: &[usize],
    axis: usize,
    batch_axes: usize,
) -> Result<Vec<usize>> {
    size_on(data, axis)?;
    let matched = batch_axes <= axis && indices.get(..batch_axes) == data.get(..batch_axes);
    ensure!(
        matched,
        "indices of {indices:?} do not fit data of {data:?}"
    );
    Ok([&data[..axis], &indices[batch_axes..], &data[axis + 1..]].concat())
}

fn product(a: &[usize], b: &[usize]) -> Result<Vec<usize>> {
    if let ([rows @ .., _, depth], [batch @ .., b_depth, columns]) = (a, b)
        && depth == b_depth
        && (batch.is_empty() || batch == rows)
    {
        return Ok(with_size(a, a.len() - 1, *columns));
    }
    bail!("the matrices {a:?} and {b:?} cannot be multiplied")
}

fn attended(
    queries: &[usize],
    keys: &[usize],
    values: &[usize],
    mask: Option<&[usize]>,
) -> Result<Vec<usize>> {
    let ([rows, heads, asking, width], [_, groups, asked, _]) = (image(queries)?, image(keys)?);
    let scores = [rows, heads, asking, asked];
    ensure!(
        heads.is_multiple_of(groups)
            && keys == [rows, groups, asked, width]
            && image(values)?[..3] == keys[..3],
        "queries of {queries:?} cannot attend to keys of {keys:?} and values of {values:?}"
    );
    ensure!(
        broadcast(&[&scores, mask.unwrap_or(&[])])? == scores,
        "the mask does not fit scores of {scores:?}"
    );
    Ok(with_size(queries, 3, values[3]))
}

fn slid(x: &[usize], window: &Window) -> Result<Vec<usize>> {
    // Keeps the window's own arithmetic far from overflow.
    const MAX_SETTING: usize = 1 << 24;
    let [batch, height, width, channels] = image(x)?;
    let steps = [window.size, window.stride, window.dilation].concat();
    let pads = [window.pad_before, window.pad_after].concat();
    ensure!(
        !steps.contains(&0)
            && steps
                .iter()
                .chain(&pads)
                .all(|&setting| setting <= MAX_SETTING),
        "a window's size, stride and dilation run from 1, and with its padding up to {MAX_SETTING}"
    );
    match (window.output_size(0, height), window.output_size(1, width)) {
        (Some(height), Some(width)) => Ok(vec![batch, height, width, channels]),
        _ => bail!(
            "a window spanning {}x{} does not fit an input of {height}x{width} with its padding",
            window.span(0),
            window.span(1)
        ),
    }
}

fn pooled(x: &[usize], window: &Window) -> Result<Vec<usize>> {
    let shape = slid(x, window)?;
    ensure!(window.dilation == [1, 1], "pooling has no dilation");
    for axis in 0..2 {
        let last_start = (shape[axis + 1] - 1) * window.stride[axis];
        let touches = window.pad_before[axis] < window.size[axis]
            && last_start < x[axis + 1] + window.pad_before[axis];
        ensure!(
            touches,
            "a pooling window would hold only padding; make the padding smaller than the window"
        );
    }
    Ok(shape)
}

fn convolved(x: &[usize], filter: &[usize], window: &Window, groups: usize) -> Result<Vec<usize>> {
    let shape = slid(x, window)?;
    let [height, width, group_channels, filters] = image(filter)?;
    let fits = [height, width] == window.size
        && groups > 0
        && filters.is_multiple_of(groups)
        && group_channels.checked_mul(groups) == Some(x[3]);
    ensure!(
        fits,
        "a filter of {filter:?} in {groups} group(s) does not fit an input of {x:?}"
    );
    Ok(with_size(&shape, 3, filters))
}

/// The order of axes that undoes a transpose.
pub fn inverse(axes: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; axes.len()];
    for (position, &axis) in axes.iter().enumerate() {
        inverse[axis] = position;
    }
    inverse
}
