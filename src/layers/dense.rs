//! Matrices applied along the width, with or without LoRA, and embeddings.

use anyhow::{Result, bail};

use super::keys::WEIGHTS;
use super::{Context, LayerType, Order, Tensor, activation};
use crate::config::{Word, keys};
use crate::ir::{Builder, Id};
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

keys! { FILE_LAYOUT:
    /// In a PyTorch file its matrix has a row for each input, as GPT-2's Conv1D modules have.
    inputs_first: Option<bool> = Bool, added;
}

/// Of a gated MLP.
pub const PROJECTIONS: [&str; 3] = ["gate", "up", "down"];

keys! { pub GATED:
    /// The width between its projections.
    hidden_unit: usize = Positive, required;
    /// Applied to the gate.
    gate_activation: Word = activation::KIND, default("swish");
    /// The projections that get a LoRA pair. Left out, all three.
    lora_targets: Vec<Word> = List(&Choice(&PROJECTIONS));
}

keys! { pub EMBEDDING:
    /// The number of ids.
    in_dim: usize = Positive, required;
    /// The width of each id's row.
    out_dim: usize = Positive, required;
}

pub const TYPES: &[LayerType] = &[
    LayerType::new(
        "fully_connected",
        "C:H:W to C:H:unit: x·weight + bias along the width. Nothing is flattened.",
        &[UNIT.table, LORA.table, FILE_LAYOUT.table, WEIGHTS.table],
        fully_connected,
    )
    .following_model_type()
    .quantizable(),
    LayerType::new(
        "gated_mlp",
        "down(gate_activation(gate(x)) · up(x)) along the width, with three dense projections.",
        &[GATED.table, LORA.table, WEIGHTS.table],
        gated_mlp,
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

fn gated_mlp(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (x, hidden) = (cx.planar(&inputs[0])?, cx.keys.get(GATED.hidden_unit));
    let through = |cx: &mut Context, x, name, units| {
        project(cx, x, &format!("{name}_"), units, is_adapted(cx, name))
    };
    let gate = through(cx, x, "gate", hidden)?;
    let up = through(cx, x, "up", hidden)?;
    let gate = activation::apply(cx.ops, cx.keys.get(GATED.gate_activation), gate)?;
    let gated = cx.ops.mul(gate, up)?;
    let y = through(cx, gated, "down", inputs[0].shape[2])?;
    cx.output(y, Order::PLANAR)
}

pub fn is_adapted(cx: &Context, projection: &str) -> bool {
    let targets: Vec<&str> = cx.keys.get(TARGETS.lora_targets);
    targets.is_empty() || targets.contains(&projection)
}

fn is_tied_to_an_embedding(cx: &Context) -> bool {
    matches!(cx.layer.kind.name, "fully_connected" | "next_token")
        && !cx.model.shares_by_name
        && (cx.effects.weights).has(&format!("{}/{TABLE}", cx.layer.owner()))
}

/// Under `lora_rank`, a layer's own weights are frozen.
fn declare_base(cx: &mut Context, mut spec: WeightSpec) -> Result<Id> {
    spec.trainable = cx.keys.get(LORA.lora_rank).is_none();
    spec.pretrained.inputs_first = cx.keys.get(FILE_LAYOUT.inputs_first) == Some(true);
    cx.declare(spec)
}

/// `[width, units]`: the layer's own, or the table of the embedding that it shares from.
pub fn matrix(cx: &mut Context, stem: &str, width: usize, units: usize) -> Result<Id> {
    if !is_tied_to_an_embedding(cx) {
        return declare_base(
            cx,
            cx.weight_spec(&format!("{stem}weight"), &[width, units], Role::Kernel),
        );
    }
    let table = declare_base(cx, cx.weight_spec(TABLE, &[units, width], Role::Table))?;
    cx.ops.transpose_matrix(table)
}

/// `x·weight + bias` on the last axis, with weights whose names start with `stem`. Under `lora_rank`
/// those are frozen, and an `adapted` projection gains the pair of matrices.
pub fn project(cx: &mut Context, x: Id, stem: &str, units: usize, adapted: bool) -> Result<Id> {
    let width = cx.ops.shape(x).last().copied().unwrap_or(1);
    let weight = matrix(cx, stem, width, units)?;
    let mut y = cx.ops.matmul(x, weight)?;
    if !cx.keys.get(WEIGHTS.disable_bias) {
        let bias = declare_base(cx, cx.bias_spec(&format!("{stem}bias"), units))?;
        y = cx.ops.add(y, bias)?;
    }
    let Some(rank) = cx.keys.get(LORA.lora_rank) else {
        cx.refuse(
            &[LORA.lora_alpha, TARGETS.lora_targets],
            "needs `lora_rank`",
        )?;
        return Ok(y);
    };
    if !adapted {
        return Ok(y);
    }
    let pair = LoraPair::declare(cx, stem, [width, units], rank)?;
    pair.add_to(cx.ops, y, x)
}

pub struct LoraPair {
    pub matrices: [Id; 2],
    pub scale: f32,
}

impl LoraPair {
    pub fn declare(
        cx: &mut Context,
        stem: &str,
        [width, units]: [usize; 2],
        rank: usize,
    ) -> Result<Self> {
        let alpha = cx.keys.get(LORA.lora_alpha).unwrap_or(rank);
        let mut declare = |name, shape: [usize; 2], initializer| {
            let spec = WeightSpec::new(format!("{stem}{name}"), &shape, Role::Adapter, initializer);
            let mut spec = match cx.keys.try_get(WEIGHTS.weight_decay) {
                Some(_) => WeightSpec {
                    update: cx.weight_spec("", &shape, Role::Adapter).update,
                    ..spec
                },
                None => spec,
            };
            spec.pretrained.lora_alpha = alpha;
            cx.declare(spec)
        };
        let matrices = [
            declare("loraA", [width, rank], Initializer::Zeros)?,
            declare("loraB", [rank, units], Initializer::LecunNormal)?,
        ];
        Ok(Self {
            matrices,
            scale: alpha as f32 / rank as f32,
        })
    }

    /// `y + x·A·B · scale`.
    pub fn add_to(&self, ops: &mut Builder, y: Id, x: Id) -> Result<Id> {
        let change = self
            .matrices
            .iter()
            .try_fold(x, |x, &matrix| ops.matmul(x, matrix))?;
        let change = ops.scale(change, self.scale)?;
        ops.add(y, change)
    }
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
