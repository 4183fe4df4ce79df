//! The ways in which transformers tell where a token stands.

use anyhow::{Result, ensure};

use super::keys::WEIGHTS;
use super::{Context, LayerType, Mode, Order, Tensor};
use crate::config::keys;
use crate::ir::{Id, Unary};
use crate::weights::Role;

keys! { ROTARY:
    /// A head's width. Value i of a head turns together with value i + head_dim / 2.
    head_dim: usize = Positive, required;
    /// Pair i turns by theta^(−2i / head_dim) from one token to the next.
    theta: f64 = AboveZero, default("10000");
    /// Slows the turning, for a longer context: one factor, or one for each pair.
    stretch: Vec<f64> = List(&AboveZero);
    /// Multiplies the result.
    gain: f32 = AboveZero, default("1");
}

keys! { pub LEARNT:
    /// The rows of its table.
    in_dim: usize = Positive, required;
    /// The row of the first token.
    first_position: usize = Count, default("0");
    /// For a picture's patches, in so many rows and columns after one class token. The table's own square of
    /// patches is resampled to that, bicubically.
    grid: Option<[usize; 2]> = Pair;
}

pub const TYPES: &[LayerType] = &[
    LayerType::new(
        "rotary",
        "Turns each head of 1:T:heads·head_dim by angles that grow with the position.",
        &[ROTARY.table],
        rotary,
    ),
    LayerType::new(
        "position_embedding",
        "Adds a learnt row for each position to 1:T:W.",
        &[LEARNT.table, WEIGHTS.table],
        position_embedding,
    ),
];

fn rotary(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (head_dim, [_, tokens, width]) = (cx.keys.get(ROTARY.head_dim), inputs[0].shape);
    let (pairs, theta, stretch) = (
        head_dim / 2,
        cx.keys.get(ROTARY.theta),
        cx.keys.get(ROTARY.stretch),
    );
    ensure!(head_dim.is_multiple_of(2), "`head_dim` must be even");
    if ![0, 1, pairs].contains(&stretch.len()) {
        return Err(cx.error(
            ROTARY.stretch,
            format!("`stretch` takes one factor, or {pairs}"),
        ));
    }
    let (x, heads) = (
        cx.sequence(&inputs[0], "input")?,
        cx.heads_in(width, head_dim)?,
    );
    let speeds = cx.table([1, pairs], |_, pair| {
        let slower = stretch.get(pair).or(stretch.first()).unwrap_or(&1.0);
        (theta.powf(-(pair as f64) / pairs as f64) / slower) as f32
    })?;
    let positions = cx.positions(tokens)?;
    let positions = cx.ops.reshape(positions, &[tokens, 1, 1])?;
    let (angles, gain) = (cx.ops.mul(positions, speeds)?, cx.keys.get(ROTARY.gain));
    let b = &mut *cx.ops;
    let [cosine, sine] =
        [Unary::Cos, Unary::Sin].map(|wave| b.unary(wave, angles).and_then(|it| b.scale(it, gain)));
    let (cosine, sine) = (cosine?, sine?);

    let x = b.reshape(x, &[cx.rows, tokens, heads, head_dim])?;
    let (real, imaginary) = (b.slice(x, 3, 0, pairs)?, b.slice(x, 3, pairs, pairs)?);
    let (kept, lost) = (b.mul(real, cosine)?, b.mul(imaginary, sine)?);
    let first = b.sub(kept, lost)?;
    let (kept, gained) = (b.mul(imaginary, cosine)?, b.mul(real, sine)?);
    let second = b.add(kept, gained)?;
    let turned = b.concat(&[first, second], 3)?;
    let y = b.reshape(turned, &[cx.rows, tokens, width])?;
    cx.output(y, Order::PLANAR)
}

fn position_embedding(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (x, [_, tokens, width]) = (cx.sequence(&inputs[0], "input")?, inputs[0].shape);
    let (count, first) = (
        cx.keys.get(LEARNT.in_dim),
        cx.keys.get(LEARNT.first_position),
    );
    let table = cx.declare(cx.weight_spec("table", &[count, width], Role::Other))?;
    let rows = match (cx.keys.get(LEARNT.grid), cx.mode) {
        (Some(grid), _) => {
            cx.refuse(&[LEARNT.first_position], "has no effect beside `grid`")?;
            ensure!(
                tokens == 1 + grid[0] * grid[1],
                "its input must have a row for the class token and for each patch"
            );
            resampled(cx, table, grid)?
        }
        (None, Mode::Generate { .. }) => {
            let positions = cx.positions(tokens)?;
            let rows = cx.ops.offset(positions, first as f32)?;
            cx.ops.gather(table, rows, 0, 0)?
        }
        (None, _) => {
            let most = count.saturating_sub(first);
            ensure!(
                tokens <= most,
                "there are {tokens} tokens, and the model knows {most} positions"
            );
            cx.ops.slice(table, 0, first, tokens)?
        }
    };
    let y = cx.ops.add(x, rows)?;
    cx.output(y, Order::PLANAR)
}

fn resampled(cx: &mut Context, table: Id, [rows, columns]: [usize; 2]) -> Result<Id> {
    let (patches, width) = (cx.ops.shape(table)[0] - 1, cx.ops.shape(table)[1]);
    let side = patches.isqrt();
    ensure!(
        side > 0 && side * side == patches,
        "with `grid`, `in_dim` is 1 more than a square"
    );
    if [rows, columns] == [side; 2] {
        return Ok(table);
    }
    let (class, mut grid) = (
        cx.ops.slice(table, 0, 0, 1)?,
        cx.ops.slice(table, 0, 1, patches)?,
    );
    // Each turn resamples the leading axis, and then brings the other to the front.
    for (size, across) in [(rows, side), (columns, rows)] {
        let blend = cx.table([size, side], |to, from| cubic_share(to, size, from, side))?;
        let lines = cx.ops.reshape(grid, &[side, across * width])?;
        let blended = cx.ops.matmul(blend, lines)?;
        let blended = cx.ops.reshape(blended, &[size, across, width])?;
        grid = cx.ops.transpose(blended, &[1, 0, 2])?;
    }
    let grid = cx.ops.reshape(grid, &[rows * columns, width])?;
    cx.ops.concat(&[class, grid], 0)
}

/// What place `to` of `size` takes of place `from` of `side`: Keys' cubic with a = −¾, and the edges repeated.
fn cubic_share(to: usize, size: usize, from: usize, side: usize) -> f32 {
    const A: f64 = -0.75;
    let centre = (to as f64 + 0.5) * side as f64 / size as f64 - 0.5;
    let taps = [-1.0, 0.0, 1.0, 2.0].map(|offset| centre.floor() + offset);
    let own = taps
        .into_iter()
        .filter(|tap| tap.clamp(0.0, side as f64 - 1.0) == from as f64);
    let share = |tap: f64| match (tap - centre).abs() {
        near @ ..=1.0 => ((A + 2.0) * near - A - 3.0) * near * near + 1.0,
        far => A * (((far - 5.0) * far + 8.0) * far - 4.0),
    };
    own.map(share).sum::<f64>() as f32
}
