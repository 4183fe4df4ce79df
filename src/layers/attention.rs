//! Dot-product attention, and the positions that it needs told.

use anyhow::{Result, ensure};

use super::dense::{LORA, TARGETS, is_adapted, project};
use super::keys::{DROPOUT, WEIGHTS};
use super::{Context, LayerType, Order, Tensor, grouped_attention, mol_attention, spell};
use crate::config::{Word, keys};
use crate::ir::{Attention, Binary, Graph, Id, Op, Reduction, Scalar};

keys! { pub PLAIN:
    /// Divide the scores by the root of the width.
    scaled_dot_product: bool = Bool, default("false");
    /// Hide each query's later keys.
    causal_mask: bool = Bool, default("false");
}

keys! { MULTI_HEAD:
    /// The number of heads.
    num_heads: usize = Positive, default("1");
    /// A head's query and key width. Left out, the query's width over num_heads.
    projected_key_dim: Option<usize> = Positive;
    /// A head's value width. Left out, projected_key_dim.
    projected_value_dim: Option<usize> = Positive;
    /// The output's width. Left out, the query's.
    output_shape: Option<usize> = Positive;
    /// Give the attention weights, before or after dropout, as output 1.
    return_attention_weight: Word = Choice(&["none", "before", "after"]), default("none");
    /// Average that output over the heads.
    average_attention_weight: bool = Bool, default("true");
    use PLAIN.causal_mask.property.added();
    use LORA.table[0].added();
    use LORA.table[1].added();
    use TARGETS.lora_targets.property;
}

keys! { POSITIONS:
    /// At least the input's height.
    max_timestep: usize = Positive, required;
}

pub const TYPES: &[LayerType] = &[
    LayerType::new(
        "attention",
        "softmax(q·kᵀ)·v, with no weights. Inputs: query, value and, if it differs from the \
         value, key.",
        &[PLAIN.table],
        attention,
    )
    .inputs(2, 3),
    LayerType::new(
        "multi_head_attention",
        "Inputs: query, key, value, and optionally a heads:Tq:Tk mask that is added to the \
         scores; its axes of size 1 broadcast.",
        &[MULTI_HEAD.table, DROPOUT.table, WEIGHTS.table],
        multi_head,
    )
    .inputs(3, 4)
    .following_model_type()
    .quantizable(),
    grouped_attention::TYPE,
    mol_attention::TYPE,
    LayerType::new(
        "positional_encoding",
        "Adds a fixed table of sines and cosines to each row.",
        &[POSITIONS.table],
        positional_encoding,
    ),
];

/// A mask counts as no lower than this, which is low enough for any score to be lost in it. So a
/// query whose keys are all hidden, by −∞ too, weighs them alike.
pub const HIDDEN: f32 = -1e9;

/// `scores + mask`.
fn masked(cx: &mut Context, scores: Id, mask: Id) -> Result<Id> {
    let hidden = cx.ops.scalar(HIDDEN);
    let mask = cx.ops.binary(Binary::Max, mask, hidden)?;
    let sum = cx.ops.add(scores, mask)?;
    match cx.is_training() {
        // A score that is lost has no effect, and must get no gradient.
        true => cx.ops.binary(Binary::Max, hidden, sum),
        false => Ok(sum),
    }
}

/// For a softmax that is written as a layer of its own: if `x` is scores plus a mask, which is a
/// value that no weight bears on, makes that sum as `multi_head_attention` does.
pub fn with_safe_mask(cx: &mut Context, x: Id) -> Result<Id> {
    let graph = cx.ops.graph();
    let (Op::Binary(Binary::Add), &[left, right]) = (&graph[x].op, &graph[x].inputs[..]) else {
        return Ok(x);
    };
    match [left, right].map(|operand| is_from_data_alone(graph, operand)) {
        [_, true] => masked(cx, left, right),
        [true, false] => masked(cx, right, left),
        [false, false] => Ok(x),
    }
}

fn is_from_data_alone(graph: &Graph, id: Id) -> bool {
    /// A longer computation makes no mask, and the search must stay short.
    const MOST_OPS: usize = 32;
    let mut pending = vec![id];
    for _ in 0..MOST_OPS {
        match pending.pop().map(|id| &graph[id]) {
            None => return true,
            Some(node) if matches!(node.op, Op::Param(_) | Op::MatMul) => return false,
            Some(node) => pending.extend(&node.inputs),
        }
    }
    false
}

/// With the future hidden under `causal_mask`. The operands are by head.
fn settings(cx: &Context, operands: &[Id], is_scaled: bool) -> Result<Attention> {
    let [queries, keys] = [0, 1].map(|operand| cx.ops.shape(operands[operand]));
    let is_causal: bool = cx.keys.get(PLAIN.causal_mask);
    if is_causal && queries[2] != keys[2] {
        let (queries, keys) = (queries[2], keys[2]);
        let message = format!(
            "a causal mask needs as many queries as keys, but there are {queries} and {keys}"
        );
        return Err(cx.error(PLAIN.causal_mask, message));
    }
    let width = if is_scaled { queries[3] } else { 1 };
    Ok(Attention {
        sight: is_causal.then_some(usize::MAX),
        ..Attention::plain(1.0 / (width as f32).sqrt())
    })
}

fn attention(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (query, value) = (&inputs[0], &inputs[1]);
    let key = inputs.get(2).unwrap_or(value);
    ensure!(
        key.shape == value.shape && query.shape[2] == key.shape[2],
        "the key and the value must have one shape, with the query's width"
    );
    let mut operands = Vec::new();
    for (x, role) in [(query, "query"), (key, "key"), (value, "value")] {
        let sequence = cx.sequence(x, role)?;
        operands.push(
            cx.ops
                .reshape(sequence, &[cx.rows, 1, x.shape[1], x.shape[2]])?,
        );
    }
    let settings = settings(cx, &operands, cx.keys.get(PLAIN.scaled_dot_product))?;
    let y = cx.ops.apply(Op::Attention(settings), &operands, &[])?;
    cx.output(y, Order::PLANAR)
}

/// Projects a sequence to `[rows, heads, T, width]`.
fn split_heads(cx: &mut Context, x: &Tensor, role: &str, width: usize) -> Result<Id> {
    let heads: usize = cx.keys.get(MULTI_HEAD.num_heads);
    let sequence = cx.sequence(x, role)?;
    let projected = project(
        cx,
        sequence,
        &format!("{role}_fc_"),
        heads * width,
        is_adapted(cx, role),
    )?;
    let by_head = cx
        .ops
        .reshape(projected, &[cx.rows, x.shape[1], heads, width])?;
    cx.ops.transpose(by_head, &[0, 2, 1, 3])
}

fn multi_head(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let heads: usize = cx.keys.get(MULTI_HEAD.num_heads);
    let ([_, queries, width], [_, keys, _]) = (inputs[0].shape, inputs[1].shape);
    ensure!(
        inputs[2].shape[1] == keys,
        "the key and the value must have the same height"
    );
    let key_width = match cx.keys.get(MULTI_HEAD.projected_key_dim) {
        Some(given) => given,
        None if width.is_multiple_of(heads) => width / heads,
        None => {
            let error = cx.keys.error(
                MULTI_HEAD.num_heads,
                format!("{heads} heads do not divide the query's width, {width}"),
            );
            return Err(error
                .help("choose a number that does, or set `projected_key_dim`")
                .into());
        }
    };
    let value_width = cx
        .keys
        .get(MULTI_HEAD.projected_value_dim)
        .unwrap_or(key_width);
    let mut operands = vec![
        split_heads(cx, &inputs[0], "query", key_width)?,
        split_heads(cx, &inputs[1], "key", key_width)?,
        split_heads(cx, &inputs[2], "value", value_width)?,
    ];
    let mut settings = settings(cx, &operands, true)?;
    settings.dropout = cx.next_dropout();
    if let Some(mask) = inputs.get(3) {
        let full = [heads, queries, keys];
        ensure!(
            mask.broadcasts_to(full),
            "its mask must be {}, but is {}",
            spell(full),
            spell(mask.shape)
        );
        let mask = mask.view(cx.ops, Order::PLANAR, 3)?;
        operands.push(cx.with_scalar(Binary::Max, mask, HIDDEN)?);
        // As in `masked`.
        settings.floor = cx.is_training().then_some(Scalar(HIDDEN));
    }
    let (weights, by_head) = match cx.keys.get(MULTI_HEAD.return_attention_weight) {
        "none" => (None, cx.ops.apply(Op::Attention(settings), &operands, &[])?),
        which => {
            let [before, after, by_head] = settings.whole(cx.ops, &operands)?;
            (
                Some(if which == "before" { before } else { after }),
                by_head,
            )
        }
    };
    let by_position = cx.ops.transpose(by_head, &[0, 2, 1, 3])?;
    let joined = cx
        .ops
        .reshape(by_position, &[cx.rows, queries, heads * value_width])?;
    let output_width = cx.keys.get(MULTI_HEAD.output_shape).unwrap_or(width);
    let y = project(cx, joined, "fc_", output_width, is_adapted(cx, "output"))?;

    let mut outputs = cx.output(y, Order::PLANAR)?;
    let Some(mut weights) = weights else {
        return Ok(outputs);
    };
    if cx.keys.get(MULTI_HEAD.average_attention_weight) {
        weights = cx.ops.reduce(Reduction::Mean, weights, &[1])?;
    }
    outputs.push(Tensor::new(cx.ops, weights, Order::PLANAR));
    Ok(outputs)
}

fn positional_encoding(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let [_, height, width] = inputs[0].shape;
    if cx.keys.get(POSITIONS.max_timestep) < height {
        return Err(cx.error(
            POSITIONS.max_timestep,
            format!("the input has {height} rows, more than `max_timestep`"),
        ));
    }
    let table = cx.table([height, width], |row, column| {
        let angle = row as f64 / 10_000f64.powf((column / 2 * 2) as f64 / width as f64);
        (if column % 2 == 0 {
            angle.sin()
        } else {
            angle.cos()
        }) as f32
    })?;
    let x = cx.planar(&inputs[0])?;
    let y = cx.ops.add(x, table)?;
    cx.output(y, Order::PLANAR)
}
