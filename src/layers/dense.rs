//! Matrices applied along the width, with or without LoRA, and embeddings.

use anyhow::{Result, bail};

use super::keys::WEIGHTS;
use super::{Context, LayerType, Order, Tensor};
use crate::config::{Word, keys};
use crate::ir::Id;
use crate::weights::{Initializer, Role, WeightSpec};

/// The name of an embedding's weight.
const TABLE: &str = "Embedding";
const MOST_IDS: usize = 1 << f32::MANTISSA_DIGITS;

keys! { pub UNIT:
    /// The output's width.
    unit: usize = Positive, required;
}

keys! { pub LORA:
    /// Freeze the layer's own weights, and train a pair of matrices of this rank beside them.
    lora_rank: Option<usize> = Positive;
    /// Scale that pair by lora_alpha / lora_rank.
    lora_alpha: Option<usize> = Positive;
}

// Of attention, whose projections are made here.
keys! { pub TARGETS:
    /// The projections that get a LoRA pair. Left out, all four.
    lora_targets: Vec<Word> = List(&Choice(&["query", "key", "value", "output"])), added;
}
keys! { EMBEDDING:
    /// The number of ids.
    in_dim: usize = Positive, required;
    /// The width of each id's row.
    out_dim: usize = Positive, required;
}

pub const TYPES: &[LayerType] = &[
    LayerType::new(
        "fully_connected",
        "C:H:W to C:H:unit: x·weight + bias along the width. Nothing is flattened.",
        &[UNIT.table, LORA.table, WEIGHTS.table],
        fully_connected,
    )
    .following_model_type()
    .quantizable(),
    LayerType::new(
        "embedding",
        "1:1:T ids, counted from 0, to their rows, 1:T:out_dim.",
        &[EMBEDDING.table, WEIGHTS.table],
        embedding,
    )
    .following_model_type()
    .quantizable(),
];

fn fully_connected(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let x = cx.planar(&inputs[0])?;
    let y = project(cx, x, "", cx.keys.get(UNIT.unit), true)?;
    cx.output(y, Order::PLANAR)
}

fn is_tied_to_an_embedding(cx: &Context) -> bool {
    cx.layer.kind.name == "fully_connected"
        && !cx.model.shares_by_name
        && (cx.effects.weights).has(&format!("{}/{TABLE}", cx.layer.owner()))
}

/// `x·weight + bias` on the last axis, with weights whose names start with `stem`. Under `lora_rank`
/// those are frozen, and an `adapted` projection gains the pair of matrices.
pub fn project(cx: &mut Context, x: Id, stem: &str, units: usize, adapted: bool) -> Result<Id> {
    let width = cx.ops.shape(x).last().copied().unwrap_or(1);
    let rank: Option<usize> = cx.keys.get(LORA.lora_rank);
    let base = |spec| WeightSpec {
        trainable: rank.is_none(),
        ..spec
    };
    let weight = if is_tied_to_an_embedding(cx) {
        let table = cx.declare(base(cx.weight_spec(TABLE, &[units, width], Role::Table)))?;
        cx.ops.transpose_matrix(table)?
    } else {
        let name = format!("{stem}weight");
        cx.declare(base(cx.weight_spec(&name, &[width, units], Role::Kernel)))?
    };
    let mut y = cx.ops.matmul(x, weight)?;
    if !cx.keys.get(WEIGHTS.disable_bias) {
        let bias = cx.declare(base(cx.bias_spec(&format!("{stem}bias"), units)))?;
        y = cx.ops.add(y, bias)?;
    }
    let Some(rank) = rank else {
        cx.refuse(
            &[LORA.lora_alpha, TARGETS.lora_targets],
            "needs `lora_rank`",
        )?;
        return Ok(y);
    };
    if !adapted {
        return Ok(y);
    }
    let mut change = x;
    for (name, shape, initializer) in [
        ("loraA", [width, rank], Initializer::Zeros),
        ("loraB", [rank, units], Initializer::LecunNormal),
    ] {
        let spec = cx.weight_spec(&format!("{stem}{name}"), &shape, Role::Adapter);
        let matrix = cx.declare(WeightSpec {
            initializer,
            ..spec
        })?;
        change = cx.ops.matmul(change, matrix)?;
    }
    let alpha = cx.keys.get(LORA.lora_alpha).unwrap_or(rank);
    let change = cx.ops.scale(change, alpha as f32 / rank as f32)?;
    cx.ops.add(y, change)
}

fn embedding(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let ids = cx.vector(&inputs[0], "input")?;
    let shape = [
        cx.keys.get(EMBEDDING.in_dim),
        cx.keys.get(EMBEDDING.out_dim),
    ];
    if shape[0] > MOST_IDS {
        let message = format!(
            "ids are float32, which cannot hold whole numbers above {MOST_IDS} exactly, \
             so neighbouring ids would share a row"
        );
        let error = cx.keys.error(EMBEDDING.in_dim, message);
        bail!(error.help("number the ids that occur from 0, without gaps"));
    }
    let table = cx.declare(cx.weight_spec(TABLE, &shape, Role::Table))?;
    let rows = cx.ops.gather(table, ids, 0, 0)?;
    cx.output(rows, Order::PLANAR)
}
