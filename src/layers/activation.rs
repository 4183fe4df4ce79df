//! Activation functions.

use std::f32::consts::FRAC_2_PI;

use anyhow::{Result, bail};

use super::attention::with_safe_mask;
use super::{Context, LayerType, Order, Tensor};
use crate::config::{Kind, Word, keys};
use crate::ir::{Binary, Builder, Id, Scalar, Unary};

pub const KIND: Kind = Kind::Choice(&[
    "none",
    "relu",
    "relu6",
    "leaky_relu",
    "sigmoid",
    "hard_sigmoid",
    "tanh",
    "softmax",
    "swish",
    "hard_swish",
    "gelu",
    "tanh_gelu",
    "sigmoid_gelu",
    "softplus",
    "elu",
    "selu",
    "mish",
]);

keys! { ACTIVATION:
    /// The function.
    activation: Word = KIND, required;
}

pub const TYPES: &[LayerType] = &[LayerType::new(
    "activation",
    "Applies a function to each value; softmax works along the width.",
    &[ACTIVATION.table],
    activation,
)];

fn activation(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (x, name) = (inputs[0], cx.keys.get(ACTIVATION.activation));
    let (id, order) = match name {
        "softmax" => {
            let scores = cx.planar(&x)?;
            (with_safe_mask(cx, scores)?, Order::PLANAR)
        }
        _ => (x.id, x.order),
    };
    let y = apply(cx.ops, name, id)?;
    cx.output(y, order)
}

pub fn apply(ops: &mut Builder, name: &str, x: Id) -> Result<Id> {
    match name {
        "none" => Ok(x),
        "relu" => ops.unary(Unary::Relu, x),
        "relu6" => ops.unary(Unary::Relu6, x),
        "leaky_relu" => ops.unary(Unary::LeakyRelu(Scalar(0.01)), x),
        "sigmoid" => ops.unary(Unary::Sigmoid, x),
        "tanh" => ops.unary(Unary::Tanh, x),
        "hard_swish" => ops.unary(Unary::HardSwish, x),
        "gelu" => ops.unary(Unary::Gelu, x),
        "elu" => ops.unary(Unary::Elu, x),
        "softmax" => ops.softmax(x),
        "softplus" => softplus(ops, x),
        "swish" => gated(ops, x, x),
        "hard_sigmoid" => {
            let shifted = ops.offset(x, 3.0)?;
            let clamped = ops.unary(Unary::Relu6, shifted)?;
            ops.scale(clamped, 1.0 / 6.0)
        }
        "sigmoid_gelu" => {
            let gate = ops.scale(x, 1.702)?;
            gated(ops, x, gate)
        }
        "tanh_gelu" => {
            // (1 + tanh u) / 2 is the sigmoid of 2u.
            let slope = 2.0 * FRAC_2_PI.sqrt();
            let square = ops.mul(x, x)?;
            let factor = ops.scale(square, slope * 0.044715)?;
            let factor = ops.offset(factor, slope)?;
            let gate = ops.mul(x, factor)?;
            gated(ops, x, gate)
        }
        "selu" => {
            const LAMBDA: f32 = 1.050_701;
            const ALPHA: f32 = 1.673_263_2;
            let (elu, relu) = (ops.unary(Unary::Elu, x)?, ops.unary(Unary::Relu, x)?);
            let both_sides = ops.scale(elu, LAMBDA * ALPHA)?;
            let excess = ops.scale(relu, LAMBDA * (ALPHA - 1.0))?;
            ops.sub(both_sides, excess)
        }
        "mish" => {
            let soft = softplus(ops, x)?;
            let gate = ops.unary(Unary::Tanh, soft)?;
            ops.mul(x, gate)
        }
        _ => bail!("there is no activation `{name}`"),
    }
}

/// `x · σ(gate)`.
fn gated(ops: &mut Builder, x: Id, gate: Id) -> Result<Id> {
    let gate = ops.unary(Unary::Sigmoid, gate)?;
    ops.mul(x, gate)
}

/// `max(x, 0) + ln(1 + exp(−|x|))`, which cannot overflow. `Max` and `Min` break their ties so that
/// the slope at 0 is ½, where `Relu` and `Abs` would give 0.
pub fn softplus(ops: &mut Builder, x: Id) -> Result<Id> {
    let (zero, negated) = (ops.scalar(0.0), ops.unary(Unary::Neg, x)?);
    let positive = ops.binary(Binary::Max, x, zero)?;
    let negative = ops.binary(Binary::Min, negated, x)?;
    let small = ops.unary(Unary::Exp, negative)?;
    let near_one = ops.offset(small, 1.0)?;
    let tail = ops.unary(Unary::Log, near_one)?;
    ops.add(positive, tail)
}
