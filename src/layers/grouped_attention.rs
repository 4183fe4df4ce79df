//! The attention of transformers, between projections that are layers of their own.

use anyhow::{Result, ensure};

use super::attention::{HIDDEN, PLAIN};
use super::{Context, LayerType, Mode, Order, Tensor};
use crate::config::keys;
use crate::ir::{Attention, Binary, Id, Op};

keys! { GROUPED:
    /// A head's width. The key and the value may have fewer heads than the query, each serving a group.
    head_dim: usize = Positive, required;
    /// Multiplies the scores. Left out, 1 over the root of head_dim.
    scale: Option<f32> = AboveZero;
    use PLAIN.causal_mask.property;
    /// With causal_mask, a token sees only so many: itself, and those just before it.
    sliding_window: Option<usize> = Positive;
}

pub const TYPE: LayerType = LayerType::new(
    "grouped_attention",
    "Attention by heads, with no weights. Inputs: query, key and value, each 1:T:heads·head_dim, and \
     optionally a padding_mask.",
    &[GROUPED.table],
    grouped_attention,
)
.inputs(3, 4);

fn grouped_attention(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (head_dim, [_, tokens, width]) = (cx.keys.get(GROUPED.head_dim), inputs[0].shape);
    let mut operands = Vec::new();
    for (x, role) in inputs.iter().zip(["query", "key", "value"]) {
        let (mut id, heads) = (cx.sequence(x, role)?, cx.heads_in(x.shape[2], head_dim)?);
        if let (Mode::Generate { room }, "key" | "value") = (cx.mode, role) {
            let slot = cx.effects.first_extra_slot + 1 + cx.effects.states.len();
            let earlier = cx.ops.input(slot, &[1, room, x.shape[2]])?;
            let (positions, (axis, batch_axes)) = (cx.positions(tokens)?, (1, 0));
            id = cx.ops.apply(
                Op::ScatterAdd { axis, batch_axes },
                &[earlier, positions, id],
                &[],
            )?;
            cx.effects
                .states
                .push((format!("{}/{role}", cx.layer.name), id));
        }
        let by_head = cx
            .ops
            .reshape(id, &[cx.rows, cx.ops.shape(id)[1], heads, head_dim])?;
        operands.push(cx.ops.transpose(by_head, &[0, 2, 1, 3])?);
    }

    let scale = cx
        .keys
        .get(GROUPED.scale)
        .unwrap_or((head_dim as f32).sqrt().recip());
    let (mut settings, mut seen) = (Attention::plain(scale), None);
    if cx.keys.get(PLAIN.causal_mask) {
        ensure!(
            inputs[1].shape[1] == tokens,
            "a causal mask needs as many keys as queries"
        );
        match cx.mode {
            Mode::Generate { room } => seen = Some(earlier_tokens(cx, room, tokens)?),
            _ => settings.sight = Some(cx.keys.get(GROUPED.sliding_window).unwrap_or(usize::MAX)),
        }
    } else {
        cx.refuse(&[GROUPED.sliding_window], "needs `causal_mask`")?;
    }
    if let Some(mask) = inputs.get(3) {
        ensure!(
            mask.shape == [1, 1, inputs[1].shape[1]],
            "its mask must be 1:1:T, with a value for each key"
        );
        let mask = mask.view(cx.ops, Order::PLANAR, 3)?;
        seen = Some(seen.map_or(Ok(mask), |seen| cx.ops.mul(seen, mask))?);
    }
    if let Some(seen) = seen {
        let unless_seen = cx.ops.offset(seen, -1.0)?;
        operands.push(cx.ops.scale(unless_seen, -HIDDEN)?);
    }

    let by_head = cx.ops.apply(Op::Attention(settings), &operands, &[])?;
    let by_token = cx.ops.transpose(by_head, &[0, 2, 1, 3])?;
    let y = cx.ops.reshape(by_token, &[cx.rows, tokens, width])?;
    cx.output(y, Order::PLANAR)
}

/// `[queries, keys]`: 1 where the key is not after the query, nor outside its window.
fn earlier_tokens(cx: &mut Context, room: usize, tokens: usize) -> Result<Id> {
    let own = cx.positions(tokens)?;
    let of_keys = cx.table([1, room], |_, place| place as f32)?;
    let of_queries = cx.ops.reshape(own, &[tokens, 1])?;
    let ahead = cx.ops.sub(of_keys, of_queries)?;
    let is_earlier = cx.with_scalar(Binary::Less, ahead, 1.0)?;
    let Some(window) = cx.keys.get(GROUPED.sliding_window) else {
        return Ok(is_earlier);
    };
    let edge = cx.ops.scalar(-(window as f32));
    let is_near = cx.ops.binary(Binary::Less, edge, ahead)?;
    cx.ops.mul(is_earlier, is_near)
}
