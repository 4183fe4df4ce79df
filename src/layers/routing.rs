//! Layers that pass values on.

use anyhow::Result;

use super::keys::{DROPOUT, PRINT, TENSOR_DTYPE};
use super::{Context, LayerType, Tensor};
use crate::ir::Unary;

pub const TYPES: &[LayerType] = &[
    LayerType::new("identity", "Output i is input i.", &[], |_, inputs| {
        Ok(inputs.to_vec())
    })
    .any_inputs(),
    LayerType::new(
        "multiout",
        "Copies its input to as many outputs as are read. `output` is another name for it.",
        &[],
        multiout,
    ),
    LayerType::new(
        "dropout",
        "Zeroes values at random, in training only. One output per input.",
        &[DROPOUT.table],
        dropout,
    )
    .any_inputs(),
    LayerType::new(
        "cast",
        "Rounds to an element type.",
        &[TENSOR_DTYPE.table, PRINT.table],
        cast,
    ),
];

fn multiout(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    Ok(vec![inputs[0]; cx.layer.outputs_read.max(1)])
}

fn dropout(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    inputs
        .iter()
        .map(|x| Ok(x.with(cx.dropout(x.id)?)))
        .collect()
}

fn cast(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let x = inputs[0];
    Ok(vec![match cx.keys.get(TENSOR_DTYPE.tensor_dtype) {
        "FP16" => x.with(cx.ops.unary(Unary::RoundToHalf, x.id)?),
        _ => x,
    }])
}
