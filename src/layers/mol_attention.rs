//! Attention whose weights are a mixture of logistic distributions that only move forward.

use anyhow::{Result, ensure};

use super::keys::WEIGHTS;
use super::{Context, LayerType, Order, Tensor};
use crate::config::keys;
use crate::ir::{Binary, Id, Unary};

keys! { MIXTURE:
    /// The width of its hidden layer.
    unit: usize = Positive, required;
    /// The number of distributions.
    mol_k: usize = Positive, required;
}

pub const TYPE: LayerType = LayerType::new(
    "mol_attention",
    "Mixture-of-logistics attention. Inputs: query 1:1:D, value 1:T:D, state 1:1:mol_k, \
         and optionally a length 1:1:1. Output 1 is the next state.",
    &[MIXTURE.table, WEIGHTS.table],
    mol_attention,
)
.inputs(3, 4);

fn mol_attention(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (units, count): (usize, usize) = (cx.keys.get(MIXTURE.unit), cx.keys.get(MIXTURE.mol_k));
    let query = cx.vector(&inputs[0], "query")?;
    let value = cx.sequence(&inputs[1], "value")?;
    let state = cx.vector(&inputs[2], "state")?;
    let [_, steps, width] = inputs[1].shape;
    ensure!(
        inputs[0].shape[2] == width,
        "the query and the value must have the same width"
    );
    ensure!(
        inputs[2].shape[2] == count,
        "its state must be 1:1:{count}, as `mol_k` says"
    );

    let weight = cx.kernel("fc_w", &[width, units])?;
    let bias = cx.fixed_bias("fc_bias", units)?;
    let projection = cx.kernel("fc_proj_w", &[units, 3 * count])?;
    let hidden = cx.ops.matmul(query, weight)?;
    let hidden = cx.ops.add(hidden, bias)?;
    let hidden = cx.ops.unary(Unary::Tanh, hidden)?;
    let parts = cx.ops.matmul(hidden, projection)?;

    let [advance, spread, mixture] =
        [0, 1, 2].map(|part| cx.ops.slice(parts, 1, part * count, count));
    let advance = cx.ops.unary(Unary::Exp, advance?)?;
    let centre = cx.ops.add(state, advance)?;
    let spread = cx.ops.unary(Unary::Exp, spread?)?;
    let spread = cx.ops.offset(spread, 1e-8)?;
    let mixture = cx.ops.softmax(mixture?)?;

    let upper = cumulative(cx, centre, spread, steps, 0.5)?;
    let lower = cumulative(cx, centre, spread, steps, -0.5)?;
    let mass = cx.ops.sub(upper, lower)?;
    let mixture = cx.ops.reshape(mixture, &[cx.rows, 1, count])?;
    let mut scores = cx.ops.matmul(mixture, mass)?;
    if let Some(length) = inputs.get(3) {
        ensure!(length.size() == 1, "its length must be 1:1:1");
        let length = length.view(cx.ops, Order::PLANAR, 2)?;
        let positions = cx.table([1, steps], |_, step| step as f32 + 0.5)?;
        let within = cx.ops.binary(Binary::Less, positions, length)?;
        scores = cx.ops.mul(scores, within)?;
    }
    let y = cx.ops.matmul(scores, value)?;
    let outputs = [y, centre].into_iter().take(cx.layer.outputs_read.max(1));
    Ok(outputs
        .map(|id| Tensor::new(cx.ops, id, Order::PLANAR))
        .collect())
}

/// Each distribution's share below each position `1..=steps`, moved by `edge`: `[rows, K, steps]`.
fn cumulative(cx: &mut Context, centre: Id, spread: Id, steps: usize, edge: f32) -> Result<Id> {
    let column = [cx.rows, cx.keys.get(MIXTURE.mol_k), 1];
    let (centre, spread) = (
        cx.ops.reshape(centre, &column)?,
        cx.ops.reshape(spread, &column)?,
    );
    let positions = cx.table([1, steps], |_, step| (step + 1) as f32 + edge)?;
    let distance = cx.ops.sub(positions, centre)?;
    let scaled = cx.ops.div(distance, spread)?;
    cx.ops.unary(Unary::Sigmoid, scaled)
}
