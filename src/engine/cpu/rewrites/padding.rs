//! Rewrites convolutions so that no product reads beyond its input.

use anyhow::Result;

use super::pooled_gradient::pooled_source;
use super::winograd::suits_winograd;
use crate::engine::cpu::tuning::{
    COSTED_LANES, MOST_SHARES_GROWTH, MOST_SHIFTED_TAPS, SHARE_MOVE_COST,
};
use crate::ir::{Builder, Graph, Id, Node, Op, Window};

/// Any other node of `graph` is copied.
pub fn without_overhang(b: &mut Builder, graph: &Graph, node: &Node, inputs: &[Id]) -> Result<Id> {
    match (&node.op, inputs) {
        _ if suits_winograd(graph, node) => b.copy(node, inputs),
        (&Op::ConvTranspose { window, groups: 1 }, &[x, filter])
            if is_cheaper_by_rows(&window, b.shape(x), &node.shape) =>
        {
            transposed_by_rows(b, node, window, x, filter)
        }
        (Op::Conv { .. } | Op::ConvTranspose { .. } | Op::ConvFilterGrad { .. }, &[x, other]) => {
            with_explicit_padding(b, node, x, other)
        }
        _ => b.copy(node, inputs),
    }
}

/// Pads the first operand so that every tap of the window lies on it. `placement` has its producer
/// write straight into the padded buffer, so this seldom costs a copy.
fn with_explicit_padding(b: &mut Builder, node: &Node, x: Id, other: Id) -> Result<Id> {
    let mut op = node.op.clone();
    let mut amounts = [[0, 0]; 4];
    for axis in 0..2 {
        amounts[axis + 1] = match &mut op {
            Op::ConvTranspose { window, .. } => {
                extend_transposed(window, axis, b.shape(x)[axis + 1], node.shape[axis + 1])
            }
            Op::Conv { window, .. } | Op::ConvFilterGrad { window, .. } => {
                [&mut window.pad_before[axis], &mut window.pad_after[axis]].map(std::mem::take)
            }
            _ => [0, 0],
        };
    }
    let padded = b.pad(x, &amounts, 0.0)?;
    match (pooled_source(b.graph(), node, [padded, other]), op) {
        (Some((pool, [y, gradient])), Op::ConvFilterGrad { window, .. }) => b.apply(
            Op::PooledFilterGrad { window, pool },
            &[padded, y, gradient],
            &node.shape,
        ),
        (_, op) => b.apply(op, &[padded, other], &node.shape),
    }
}

/// Whether few channels or wide margins leave a transposed convolution mostly multiplying zeros,
/// and the shares of its taps take little memory.
fn is_cheaper_by_rows(window: &Window, input: &[usize], output: &[usize]) -> bool {
    let vectors = |floats: usize| floats.div_ceil(COSTED_LANES);
    let (taps, channels, depth) = (
        window.size[1],
        output[3],
        window.size[0].div_ceil(window.stride[0]) * input[3],
    );
    let shares = output[2] * taps * vectors(channels);
    let stored = output[1] * (output[2] + window.span(1)) * taps * channels;
    let operands: usize = [input, output]
        .iter()
        .map(|shape| shape[1..].iter().product::<usize>())
        .sum();
    window.stride[1] == 1
        && window.size.iter().all(|&side| side <= MOST_SHIFTED_TAPS)
        && stored <= MOST_SHARES_GROWTH * operands
        && 5 * (input[2] * vectors(taps * channels) * depth + shares * SHARE_MOVE_COST)
            < 4 * shares * depth
}

/// A product gives each pixel's shares for a whole row of taps, which are then shifted and added.
fn transposed_by_rows(
    b: &mut Builder,
    node: &Node,
    window: Window,
    x: Id,
    filter: Id,
) -> Result<Id> {
    let ([height, taps], [width, channels]) = (window.size, [node.shape[2], node.shape[3]]);
    let column = Window {
        size: [height, 1],
        pad_before: [window.pad_before[0], 0],
        pad_after: [window.pad_after[0], 0],
        ..window
    };
    let filter = b.reshape(filter, &[height, 1, taps * channels, b.shape(x)[3]])?;
    // With no padding, each row near the top or the bottom is a product of its own, with fewer taps.
    let shares = b.conv_transpose(
        x,
        filter,
        column,
        1,
        &[node.shape[0], node.shape[1], b.shape(x)[2], taps * channels],
    )?;
    let mut moved = window;
    let margins = extend_transposed(&mut moved, 1, b.shape(x)[2], width);
    let shares = b.pad(shares, &[[0, 0], [0, 0], margins, [0, 0]], 0.0)?;
    let mut sum = b.scalar(0.0);
    for tap in 0..taps {
        let pixels = b.slice(
            shares,
            2,
            moved.pad_before[1] - tap * window.dilation[1],
            width,
        )?;
        let share = b.slice(pixels, 3, tap * channels, channels)?;
        sum = b.add(sum, share)?;
    }
    Ok(sum)
}

/// The zeros that a transposed convolution reads beyond its input; the window is moved to include them.
fn extend_transposed(window: &mut Window, axis: usize, input: usize, output: usize) -> [usize; 2] {
    let (stride, pad) = (window.stride[axis], window.pad_before[axis]);
    let before = (window.span(axis) - 1).saturating_sub(pad) / stride;
    let after = ((output - 1 + pad) / stride + 1).saturating_sub(input);
    window.pad_before[axis] += before * stride;
    window.pad_after[axis] += after * stride;
    [before, after]
}
