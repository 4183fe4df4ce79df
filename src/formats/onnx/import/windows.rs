//! Convolutions and pools. Ours take the channels last, so each stands between two transposes, which
//! the simplifier then cancels.

use anyhow::{Result, bail, ensure};

use super::{Call, Rules, one};
use crate::ir::{Id, Pooling, Window};
use crate::weights::Role;

pub const RULES: Rules = &[
    ("Conv ConvTranspose", |c| one(convolution(c)?)),
    ("MaxPool AveragePool", |c| one(pool(c)?)),
];

/// Far above any real setting, and low enough that no product of two overflows.
const MOST_SETTING: usize = 1 << 15;

/// Applies `op` to the first operand as `[N, H, W, C]`. A sequence is an image of one row.
pub fn on_image(
    c: &mut Call,
    op: impl FnOnce(&mut Call, Id, [usize; 2]) -> Result<Id>,
) -> Result<Id> {
    let (x, shape) = c.shaped(0)?;
    let sides = match shape[..] {
        [_, _, width] => [1, width],
        [_, _, height, width] => [height, width],
        _ => bail!("it takes sequences and images, and not {shape:?}"),
    };
    c.along(x, 1, |c, x| {
        let x = c.reshape(x, &[shape[0], sides[0], sides[1], shape[1]])?;
        let y = op(c, x, sides)?;
        let mut sizes = c.shape(y).to_vec();
        if shape.len() == 3 {
            sizes.remove(1);
        }
        c.reshape(y, &sizes)
    })
}

/// An attribute of `N` lists, each with a value for every axis of the image.
fn pairs<const N: usize>(c: &mut Call, name: &str, default: usize) -> Result<[[usize; 2]; N]> {
    let axes = c.shaped(0)?.1.len() - 2;
    let values = c
        .sizes(name, usize::MAX)?
        .unwrap_or_else(|| vec![default; N * axes]);
    ensure!(
        values.len() == N * axes
            && values
                .iter()
                .all(|it| (default..=MOST_SETTING).contains(it)),
        "`{name} = {values:?}` does not fit its input"
    );
    Ok(std::array::from_fn(|list| {
        match values[list * axes..][..axes] {
            [height, width] => [height, width],
            ref only => [default, only[0]],
        }
    }))
}

/// Also gives `auto_pad`, which is not applied yet.
fn window(c: &mut Call, size: [usize; 2]) -> Result<(Window, &'static str)> {
    let ([stride], [dilation], [pad_before, pad_after]) = (
        pairs(c, "strides", 1)?,
        pairs(c, "dilations", 1)?,
        pairs(c, "pads", 0)?,
    );
    Ok((
        Window {
            size,
            stride,
            dilation,
            pad_before,
            pad_after,
        },
        c.choice("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])?,
    ))
}

fn pad_same(window: &mut Window, auto_pad: &str, sides: [usize; 2]) {
    for axis in (0..2).filter(|_| auto_pad.starts_with("SAME")) {
        let [less, more] = window.same_padding(axis, sides[axis]);
        [window.pad_before[axis], window.pad_after[axis]] = if auto_pad == "SAME_UPPER" {
            [less, more]
        } else {
            [more, less]
        };
    }
}

fn convolution(c: &mut Call) -> Result<Id> {
    on_image(c, |c, x, sides| {
        let (filter, mut shape) = c.shaped(1)?;
        ensure!(
            shape.len() == c.shaped(0)?.1.len(),
            "a filter of {shape:?} does not fit its input"
        );
        if shape.len() == 3 {
            shape.insert(2, 1);
        }
        let filter = c.reshape(filter, &shape)?;
        let filter = c.transpose(filter, &[2, 3, 1, 0])?;
        let filter = c.learnable(filter, (1, ""), Role::Kernel)?;
        c.attribute("kernel_shape");
        let ((mut window, auto_pad), groups) = (
            window(c, [shape[2], shape[3]])?,
            c.integer("group", 1) as usize,
        );
        let y = if c.op == "Conv" {
            pad_same(&mut window, auto_pad, sides);
            c.conv(x, filter, window, groups)?
        } else {
            let [extra] = pairs(c, "output_padding", 0)?;
            let reach = |axis: usize| {
                (sides[axis] - 1) * window.stride[axis] + window.span(axis) + extra[axis]
            };
            let mut wanted = [0, 1].map(|axis| {
                reach(axis).saturating_sub(window.pad_before[axis] + window.pad_after[axis])
            });
            if auto_pad.starts_with("SAME") {
                wanted = [0, 1].map(|axis| sides[axis] * window.stride[axis]);
                pad_same(&mut window, auto_pad, wanted);
            }
            let shape = [
                c.shape(x)[0],
                wanted[0],
                wanted[1],
                shape[1].saturating_mul(groups),
            ];
            c.conv_transpose(x, filter, window, groups, &shape)?
        };
        if c.optional(2).is_none() {
            return Ok(y);
        }
        let channels = c.shape(y)[3];
        let bias = c.vector(2, &[channels], Role::Bias)?;
        c.add(y, bias)
    })
}

fn pool(c: &mut Call) -> Result<Id> {
    on_image(c, |c, mut x, sides| {
        // It bears only on the positions of the maxima, which we do not give.
        c.attribute("storage_order");
        let [size] = pairs(c, "kernel_shape", 1)?;
        let (mut window, auto_pad) = window(c, size)?;
        pad_same(&mut window, auto_pad, sides);
        let mut beyond = [0; 2];
        for axis in (0..2).filter(|_| auto_pad == "NOTSET") {
            let count = window.output_size(axis, sides[axis]).unwrap_or(0);
            let (start, end) = (
                count * window.stride[axis],
                sides[axis] + window.pad_before[axis],
            );
            let missing = (start + window.span(axis)).saturating_sub(end + window.pad_after[axis]);
            // A last window that starts within the input may reach past its padding.
            beyond[axis] = if missing < window.stride[axis] && start < end {
                missing
            } else {
                0
            };
        }
        if c.flag("count_include_pad", false) {
            let [rows, columns] =
                [0, 1].map(|axis| [window.pad_before[axis], window.pad_after[axis]]);
            x = c.pad(x, &[[0; 2], rows, columns, [0; 2]], 0.0)?;
            (window.pad_before, window.pad_after) = Default::default();
        }
        if c.flag("ceil_mode", false) {
            window.pad_after = [0, 1].map(|axis| window.pad_after[axis] + beyond[axis]);
        }
        let kind = if c.op == "MaxPool" {
            Pooling::Max
        } else {
            Pooling::Average
        };
        c.pool(kind, x, window)
    })
}
