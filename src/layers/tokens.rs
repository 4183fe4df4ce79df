//! The ends of a model of text: which tokens are padding, a text as one vector, and the next token.

use anyhow::{Result, ensure};

use super::attention::HIDDEN;
use super::dense::matrix;
use super::keys::WEIGHTS;
use super::loss::add_loss;
use super::{Context, LayerType, Loss, Mode, Order, Tensor};
use crate::config::{Word, keys};
use crate::ir::{Binary, Op, Reduction};

/// The logits that exist at once for each token. With a few hundred tokens, they stay in the cache.
const LOGITS_AT_ONCE: usize = 1024;

keys! { pub PADDING:
    /// The id that fills a text up to the input's length.
    pad_id: usize = Count, default("0");
}

keys! { POOLING:
    /// What to take of the tokens.
    pooling: Word = Choice(&["mean", "max", "first"]), required;
}

keys! { VOCABULARY:
    /// The number of ids.
    unit: usize = Positive, required;
}

pub const TYPES: &[LayerType] = &[
    LayerType::new("padding_mask", "Of 1:1:T ids, 1 for each token and 0 for padding.", &[PADDING.table], padding_mask),
    LayerType::new("token_pooling", "1:T:W to 1:1:W, without the padding. Inputs: the tokens, and their padding_mask.", &[POOLING.table], token_pooling).inputs(2, 2),
    LayerType::new(
        "next_token",
        "1:T:W to the logits of the token after each, 1:T:unit, with no bias, and their mean cross entropy. Its label \
         is 1:2:T: those tokens, then 1 for each that counts and 0 for the others. shared_from may name an embedding.",
        &[VOCABULARY.table, WEIGHTS.table],
        next_token,
    )
    .with_loss(Loss::NextToken)
    .following_model_type()
    .quantizable(),
];

fn padding_mask(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let ids = cx.vector(&inputs[0], "input")?;
    // Ids are whole numbers, so the square is 0 or at least 1.
    let distance = cx.ops.offset(ids, -(cx.keys.get(PADDING.pad_id) as f32))?;
    let square = cx.ops.mul(distance, distance)?;
    let y = cx.with_scalar(Binary::Min, square, 1.0)?;
    cx.output(y, Order::PLANAR)
}

fn token_pooling(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (x, tokens) = (cx.sequence(&inputs[0], "first input")?, inputs[0].shape[1]);
    ensure!(
        inputs[1].shape == [1, 1, tokens],
        "its mask must be 1:1:{tokens}"
    );
    let mask = cx.ops.reshape(inputs[1].id, &[cx.rows, tokens, 1])?;
    let y = match cx.keys.get(POOLING.pooling) {
        "first" => cx.ops.slice(x, 1, 0, 1)?,
        "max" => {
            let unless_token = cx.ops.offset(mask, -1.0)?;
            let penalty = cx.ops.scale(unless_token, -HIDDEN)?;
            let of_tokens = cx.ops.add(x, penalty)?;
            cx.ops.reduce(Reduction::Max, of_tokens, &[1])?
        }
        _ => {
            let (kept, count) = (
                cx.ops.mul(x, mask)?,
                cx.ops.reduce(Reduction::Sum, mask, &[1])?,
            );
            let (sum, count) = (
                cx.ops.reduce(Reduction::Sum, kept, &[1])?,
                cx.with_scalar(Binary::Max, count, 1.0)?,
            );
            cx.ops.div(sum, count)?
        }
    };
    cx.output(y, Order::PLANAR)
}

fn next_token(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (mut x, [_, tokens, width]) = (cx.sequence(&inputs[0], "input")?, inputs[0].shape);
    let matrix = matrix(cx, "", width, cx.keys.get(VOCABULARY.unit))?;
    let Some(label) = cx.label([1, 2, tokens])? else {
        if let Mode::Generate { .. } = cx.mode {
            x = cx.ops.slice(x, 1, tokens - 1, 1)?;
        }
        let logits = cx.ops.matmul(x, matrix)?;
        return cx.output(logits, Order::PLANAR);
    };
    let (label, mut columns) = (
        cx.ops.reshape(label.id, &[cx.rows, 2, tokens, 1])?,
        Vec::new(),
    );
    for row in 0..2 {
        let values = cx.ops.slice(label, 1, row, 1)?;
        columns.push(cx.ops.reshape(values, &[cx.rows, tokens, 1])?);
    }
    let op = Op::ProjectedCrossEntropy {
        block: LOGITS_AT_ONCE,
    };
    let losses = cx.ops.apply(op, &[x, matrix, columns[0]], &[])?;
    // Loaders scale the weights so that this is the mean over a whole batch's tokens.
    let terms = cx.ops.mul(losses, columns[1])?;
    add_loss(cx, terms, 1)?;
    // Where there are labels, each token's loss stands in for the logits.
    cx.output(losses, Order::PLANAR)
}
