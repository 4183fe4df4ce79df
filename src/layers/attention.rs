//! Dot-product attention, and the positions that it needs told.

use anyhow::{Result, ensure};

use super::dense::{LORA, project};
use super::keys::{DROPOUT, WEIGHT_KEYS};
use super::{Context, LayerType, Order, Tensor, mol_attention, spell};
use crate::config::{Kind, Property, Table};
use crate::ir::{Binary, Graph, Id, Op, Reduction};

const CAUSAL: Property =
    Property::new("causal_mask", Kind::Bool, "Hide each query's later keys.").default("false");

const PLAIN: Table = &[
    Property::new(
        "scaled_dot_product",
        Kind::Bool,
        "Divide the scores by the root of the width.",
    )
    .default("false"),
    CAUSAL,
];

const MULTI_HEAD: Table = &[
    Property::new("num_heads", Kind::Positive, "The number of heads.").default("1"),
    Property::new(
        "projected_key_dim",
        Kind::Positive,
        "A head's query and key width. Left out, the query's width over num_heads.",
    ),
    Property::new(
        "projected_value_dim",
        Kind::Positive,
        "A head's value width. Left out, projected_key_dim.",
    ),
    Property::new(
        "output_shape",
        Kind::Positive,
        "The output's width. Left out, the query's.",
    ),
    Property::new(
        "return_attention_weight",
        Kind::Choice(&["none", "before", "after"]),
        "Give the attention weights, before or after dropout, as output 1.",
    )
    .default("none"),
    Property::new(
        "average_attention_weight",
        Kind::Bool,
        "Average that output over the heads.",
    )
    .default("true"),
    CAUSAL.added(),
    LORA[0].added(),
    LORA[1].added(),
    Property::new(
        "lora_targets",
        Kind::List(&Kind::Choice(&["query", "key", "value", "output"])),
        "The projections that get a LoRA pair. Left out, all four.",
    )
    .added(),
];

const POSITIONS: Table = &[Property::new(
    "max_timestep",
    Kind::Positive,
    "At least the input's height.",
)
.required()];

pub const TYPES: &[LayerType] = &[
    LayerType::new(
        "attention",
        "softmax(q·kᵀ)·v, with no weights. Inputs: query, value and, if it differs from the \
         value, key.",
        &[PLAIN],
        attention,
    )
    .inputs(2, 3),
    LayerType::new(
        "multi_head_attention",
        "Inputs: query, key, value, and optionally a heads:Tq:Tk mask that is added to the \
         scores; its axes of size 1 broadcast.",
        &[MULTI_HEAD, DROPOUT, WEIGHT_KEYS],
        multi_head,
    )
    .inputs(3, 4)
    .following_model_type()
    .quantizable(),
    mol_attention::TYPE,
    LayerType::new(
        "positional_encoding",
        "Adds a fixed table of sines and cosines to each row.",
        &[POSITIONS],
        positional_encoding,
    ),
];

/// A mask counts as no lower than this, which is low enough for any score to be lost in it. So a
/// query whose keys are all hidden, by −∞ too, weighs them alike.
const HIDDEN: f32 = -1e9;
/// Lower still, so that such a query cannot see the future either.
const FUTURE: f32 = -1e10;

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

/// `q·kᵀ + mask`, with the future hidden under `causal_mask`.
fn scores(cx: &mut Context, query: Id, key: Id, scaled: bool, mask: Option<Id>) -> Result<Id> {
    let key = cx.ops.transpose_matrix(key)?;
    let mut scores = cx.ops.matmul(query, key)?;
    let last = cx.ops.shape(scores).len() - 1;
    if scaled {
        scores = cx
            .ops
            .scale(scores, 1.0 / (cx.ops.shape(query)[last] as f32).sqrt())?;
    }
    if let Some(mask) = mask {
        scores = masked(cx, scores, mask)?;
    }
    if !cx.keys.get::<bool>("causal_mask") {
        return Ok(scores);
    }
    let (queries, keys) = (cx.ops.shape(scores)[last - 1], cx.ops.shape(scores)[last]);
    if queries != keys {
        let message = format!(
            "a causal mask needs as many queries as keys, but there are {queries} and {keys}"
        );
        return Err(cx.error("causal_mask", message));
    }
    let mask = cx.table(
        [queries, keys],
        |query, key| if key > query { FUTURE } else { 0.0 },
    )?;
    cx.ops.add(scores, mask)
}

fn attention(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (query, value) = (&inputs[0], &inputs[1]);
    let key = inputs.get(2).unwrap_or(value);
    ensure!(
        key.shape == value.shape && query.shape[2] == key.shape[2],
        "the key and the value must have one shape, with the query's width"
    );
    let (query, key, value) = (
        cx.sequence(query, "query")?,
        cx.sequence(key, "key")?,
        cx.sequence(value, "value")?,
    );
    let scores = scores(cx, query, key, cx.keys.get("scaled_dot_product"), None)?;
    let weights = cx.ops.softmax(scores)?;
    let y = cx.ops.matmul(weights, value)?;
    cx.output(y, Order::PLANAR)
}

fn is_adapted(cx: &Context, projection: &str) -> bool {
    let targets: Vec<&str> = cx.keys.get("lora_targets");
    targets.is_empty() || targets.contains(&projection)
}

/// Projects a sequence to `[rows, heads, T, width]`.
fn split_heads(cx: &mut Context, x: &Tensor, role: &str, width: usize) -> Result<Id> {
    let heads: usize = cx.keys.get("num_heads");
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
    let heads: usize = cx.keys.get("num_heads");
    let ([_, queries, width], [_, keys, _]) = (inputs[0].shape, inputs[1].shape);
    ensure!(
        inputs[2].shape[1] == keys,
        "the key and the value must have the same height"
    );
    let key_width = match cx.keys.get::<Option<usize>>("projected_key_dim") {
        Some(given) => given,
        None if width.is_multiple_of(heads) => width / heads,
        None => {
            let error = cx.keys.error(
                "num_heads",
                format!("{heads} heads do not divide the query's width, {width}"),
            );
            return Err(error
                .help("choose a number that does, or set `projected_key_dim`")
                .into());
        }
    };
    let value_width = cx
        .keys
        .get::<Option<usize>>("projected_value_dim")
        .unwrap_or(key_width);
    let query = split_heads(cx, &inputs[0], "query", key_width)?;
    let key = split_heads(cx, &inputs[1], "key", key_width)?;
    let value = split_heads(cx, &inputs[2], "value", value_width)?;

    let mask = inputs.get(3).map(|mask| {
        let full = [heads, queries, keys];
        ensure!(
            mask.broadcasts_to(full),
            "its mask must be {}, but is {}",
            spell(full),
            spell(mask.shape)
        );
        mask.view(cx.ops, Order::PLANAR, 3)
    });
    let mask = mask.transpose()?;
    let scores = scores(cx, query, key, true, mask)?;
    let before = cx.ops.softmax(scores)?;
    let after = cx.dropout(before)?;
    let by_head = cx.ops.matmul(after, value)?;
    let by_position = cx.ops.transpose(by_head, &[0, 2, 1, 3])?;
    let joined = cx
        .ops
        .reshape(by_position, &[cx.rows, queries, heads * value_width])?;
    let output_width = cx
        .keys
        .get::<Option<usize>>("output_shape")
        .unwrap_or(width);
    let y = project(cx, joined, "fc_", output_width, is_adapted(cx, "output"))?;

    let mut outputs = cx.output(y, Order::PLANAR)?;
    let mut weights = match cx.keys.get("return_attention_weight") {
        "before" => before,
        "after" => after,
        _ => return Ok(outputs),
    };
    if cx.keys.get("average_attention_weight") {
        weights = cx.ops.reduce(Reduction::Mean, weights, &[1])?;
    }
    outputs.push(Tensor::new(cx.ops, weights, Order::PLANAR));
    Ok(outputs)
}

fn positional_encoding(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let [_, height, width] = inputs[0].shape;
    if cx.keys.get::<usize>("max_timestep") < height {
        return Err(cx.error(
            "max_timestep",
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
