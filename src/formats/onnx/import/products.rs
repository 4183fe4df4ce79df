//! Matrix products and attention.

use anyhow::{Result, bail, ensure};

use super::{Call, Rules, one};
use crate::formats::formulas::broadcast_product;
use crate::formats::onnx::proto;
use crate::ir::Id;
use crate::weights::Role;

pub const RULES: Rules = &[
    ("MatMul", |c| one(matmul(c)?)),
    ("Gemm", |c| one(gemm(c)?)),
    ("Attention", |c| one(attention(c)?)),
];

fn matmul(c: &mut Call) -> Result<Id> {
    let ((a, left), (b, right)) = (c.shaped(0)?, c.shaped(1)?);
    ensure!(
        !left.is_empty() && !right.is_empty(),
        "it cannot multiply scalars"
    );
    let a = if left.len() == 1 {
        c.reshape(a, &[1, left[0]])?
    } else {
        a
    };
    let mut b = if right.len() == 1 {
        c.reshape(b, &[right[0], 1])?
    } else {
        b
    };
    if right.len() <= 2 && c.given(0).is_some_and(|it| it.varies) {
        b = c.learnable(b, (1, ""), Role::Kernel)?;
    }
    let y = broadcast_product(c, a, b)?;
    let mut shape = c.shape(y).to_vec();
    if left.len() == 1 {
        shape.remove(shape.len() - 2);
    }
    shape.truncate(shape.len() - usize::from(right.len() == 1));
    c.reshape(y, &shape)
}

fn gemm(c: &mut Call) -> Result<Id> {
    let mut operands = [c.input(0)?, c.input(1)?];
    for (operand, flag) in operands.iter_mut().zip(["transA", "transB"]) {
        if c.flag(flag, false) {
            *operand = c.transpose_matrix(*operand)?;
        }
    }
    let (alpha, beta) = (c.float("alpha", 1.0), c.float("beta", 1.0));
    let matrix = c.learnable(operands[1], (1, ""), Role::Kernel)?;
    let y = c.matmul(operands[0], matrix)?;
    let y = c.scale(y, alpha)?;
    let Some(bias) = c.optional(2) else {
        return Ok(y);
    };
    let bias = c.learnable(bias, (2, ""), Role::Bias)?;
    let bias = c.scale(bias, beta)?;
    c.add(y, bias)
}

/// What PyTorch writes from opset 23 on: heads as an axis, and no cache.
fn attention(c: &mut Call) -> Result<Id> {
    ensure!(
        c.inputs.iter().skip(4).all(Option::is_none),
        "a cache of keys and values is not supported"
    );
    c.only("qk_matmul_output_mode", 0)?;
    ensure!(c.float("softcap", 0.0) == 0.0, "`softcap` is not supported");
    let ((queries, asking), (keys, asked)) = (c.shaped(0)?, c.shaped(1)?);
    let (&[rows, heads, steps, width], &[_, groups, known, _]) = (&asking[..], &asked[..]) else {
        bail!("it needs the heads as an axis of their own");
    };
    let scale = c.float("scale", (width as f32).sqrt().recip());
    let by_group = |c: &mut Call, x: Id| {
        let width = c.shape(x).last().copied().unwrap_or(1);
        c.reshape(x, &[rows, groups, heads / groups * steps, width])
    };
    let (queries, keys) = (by_group(c, queries)?, c.transpose_matrix(keys)?);
    let scores = c.matmul(queries, keys)?;
    let scores = c.reshape(scores, &[rows, heads, steps, known])?;
    let (mut scores, hidden) = (c.scale(scores, scale)?, c.scalar(f32::NEG_INFINITY));
    if let Some(mask) = c.optional(3) {
        ensure!(
            c.shape(mask).last() == Some(&known),
            "its mask is shorter than its keys"
        );
        scores = match c.given(3).is_some_and(|it| it.kind == proto::BOOL) {
            true => c.select(mask, scores, hidden)?,
            false => c.add(scores, mask)?,
        };
    }
    if c.flag("is_causal", false) {
        let sees = c.table(&[steps, known], |at| (at % known <= at / known).into())?;
        scores = c.select(sees, scores, hidden)?;
    }
    let mut weights = c.softmax(scores)?;
    if c.optional(3).is_some() {
        // A query that sees no key gives zeros.
        let (is_number, zero) = (
            c.binary(crate::ir::Binary::Equal, weights, weights)?,
            c.scalar(0.0),
        );
        weights = c.select(is_number, weights, zero)?;
    }
    let (weights, values) = (by_group(c, weights)?, c.input(2)?);
    let y = c.matmul(weights, values)?;
    let width = c.shape(y)[3];
    c.reshape(y, &[rows, heads, steps, width])
}
