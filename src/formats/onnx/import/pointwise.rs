//! Arithmetic, comparisons, activations and casts.

use std::f32::consts::FRAC_1_SQRT_2;

use anyhow::{Context, Result, ensure};

use super::{Call, Rules, is_float, one};
use crate::formats::formulas::{approximate_gelu, truncated};
use crate::formats::onnx::proto::{self, type_name};
use crate::ir::{Binary, Graph, Id, Op, Scalar, Unary};
use crate::weights::Role;

pub const RULES: Rules = &[
    (
        "Abs Ceil Celu Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish LeakyRelu Log Mish Neg Not Reciprocal Relu \
      Selu Sigmoid Sign Sin Softplus Softsign Sqrt Swish Tanh",
        |c| one(unary(c)?),
    ),
    ("Add Sub Mul Div Pow Mod PRelu", |c| one(arithmetic(c)?)),
    (
        "Equal Less LessOrEqual Greater GreaterOrEqual And Or Xor IsNaN",
        |c| one(truth(c)?),
    ),
    ("Max Min Sum Mean", |c| one(variadic(c)?)),
    ("Clip", |c| one(clip(c)?)),
    ("Cast CastLike", cast),
    ("Where", |c| {
        let (condition, a, b) = (c.input(0)?, c.input(1)?, c.input(2)?);
        c.kind = c.given(1).map_or(0, |it| it.kind);
        one(c.select(condition, a, b)?)
    }),
    ("Identity", |c| Ok(vec![c.optional(0)])),
    ("Dropout", dropout),
];

fn dropout(c: &mut Call) -> Result<Vec<Option<Id>>> {
    let _ = (c.attribute("ratio"), c.attribute("seed"));
    ensure!(
        c.given(2).is_none() || c.integer_input(2)? == 0,
        "it is in training mode; call `model.eval()` before the export"
    );
    let (x, shape) = c.shaped(0)?;
    Ok(vec![Some(x), Some(c.filled(1.0, &shape)?)])
}

fn unary(c: &mut Call) -> Result<Id> {
    let x = c.input(0)?;
    let kind = match c.op {
        "Abs" => Unary::Abs,
        "Cos" => Unary::Cos,
        "Erf" => Unary::Erf,
        "Exp" => Unary::Exp,
        "Floor" => Unary::Floor,
        "HardSwish" => Unary::HardSwish,
        "LeakyRelu" => Unary::LeakyRelu(Scalar(c.float("alpha", 0.01))),
        "Log" => Unary::Log,
        "Neg" => Unary::Neg,
        "Relu" => Unary::Relu,
        "Sigmoid" => Unary::Sigmoid,
        "Sin" => Unary::Sin,
        "Sqrt" => Unary::Sqrt,
        "Tanh" => Unary::Tanh,
        "Gelu" => match c.choice("approximate", &["none", "tanh"])? {
            "none" => Unary::Gelu,
            _ => return formula(c, x),
        },
        _ => return formula(c, x),
    };
    c.unary(kind, x)
}

fn formula(c: &mut Call, x: Id) -> Result<Id> {
    let (zero, unit) = (c.scalar(0.0), c.scalar(1.0));
    match c.op {
        "Gelu" => approximate_gelu(c, x),
        "Not" => c.sub(unit, x),
        "Reciprocal" => c.div(unit, x),
        "Ceil" => {
            let negated = c.unary(Unary::Neg, x)?;
            let floor = c.unary(Unary::Floor, negated)?;
            c.unary(Unary::Neg, floor)
        }
        "Sign" => {
            let (above, below) = (
                c.binary(Binary::Less, zero, x)?,
                c.binary(Binary::Less, x, zero)?,
            );
            c.sub(above, below)
        }
        "Elu" | "Selu" | "Celu" => {
            let is_selu = c.op == "Selu";
            let alpha = c.float("alpha", if is_selu { 1.673_263_2 } else { 1.0 });
            let gamma = if is_selu {
                c.float("gamma", 1.050_701)
            } else {
                1.0
            };
            let inner = if c.op == "Celu" {
                c.scale(x, alpha.recip())?
            } else {
                x
            };
            let mut y = c.unary(Unary::Elu, inner)?;
            if alpha != 1.0 {
                let (is_below, below) = (c.binary(Binary::Less, x, zero)?, c.scale(y, alpha)?);
                y = c.select(is_below, below, x)?;
            }
            c.scale(y, gamma)
        }
        "HardSigmoid" => {
            let (alpha, beta) = (c.float("alpha", 0.2), c.float("beta", 0.5));
            let y = c.scale(x, 6.0 * alpha)?;
            let y = c.offset(y, 6.0 * beta)?;
            let y = c.unary(Unary::Relu6, y)?;
            c.scale(y, 1.0 / 6.0)
        }
        "Softsign" => {
            let size = c.unary(Unary::Abs, x)?;
            let divisor = c.offset(size, 1.0)?;
            c.div(x, divisor)
        }
        "Swish" => {
            let alpha = c.float("alpha", 1.0);
            let logit = c.scale(x, alpha)?;
            let gate = c.unary(Unary::Sigmoid, logit)?;
            c.mul(x, gate)
        }
        _ => {
            // `max(x, 0) − ln σ(|x|)`, which cannot overflow. The two kinks at 0 cancel.
            let is_below = c.binary(Binary::Less, x, zero)?;
            let above = c.select(is_below, zero, x)?;
            let below = c.select(is_below, x, zero)?;
            let size = c.sub(above, below)?;
            let gate = c.unary(Unary::Sigmoid, size)?;
            let log = c.unary(Unary::Log, gate)?;
            let softplus = c.sub(above, log)?;
            if c.op == "Softplus" {
                return Ok(softplus);
            }
            let gate = c.unary(Unary::Tanh, softplus)?;
            c.mul(x, gate)
        }
    }
}

fn arithmetic(c: &mut Call) -> Result<Id> {
    let [a, b] = [term(c, 0)?, term(c, 1)?];
    let is_whole = !is_float(c.kind);
    match c.op {
        "Add" => c.add(a, b),
        "Sub" => c.sub(a, b),
        "Mul" => match (
            gelu_operand(c.graph(), a, b),
            hard_swish_operand(c.graph(), a, b),
        ) {
            (Some(x), _) => c.unary(Unary::Gelu, x),
            (_, Some(x)) => c.unary(Unary::HardSwish, x),
            _ => c.mul(a, b),
        },
        "Pow" if c.graph().scalar(b) == Some(2.0) => c.mul(a, a),
        "Pow" if c.graph().scalar(b) == Some(3.0) => {
            let square = c.mul(a, a)?;
            c.mul(square, a)
        }
        "Div" | "Pow" => {
            let kind = if c.op == "Div" {
                Binary::Div
            } else {
                Binary::Pow
            };
            let y = c.binary(kind, a, b)?;
            if is_whole { truncated(c, y) } else { Ok(y) }
        }
        "Mod" => {
            ensure!(is_whole, "it is supported only on integers");
            let quotient = c.div(a, b)?;
            let times = if c.flag("fmod", false) {
                truncated(c, quotient)?
            } else {
                c.unary(Unary::Floor, quotient)?
            };
            let whole = c.mul(times, b)?;
            c.sub(a, whole)
        }
        _ => {
            let above = c.unary(Unary::Relu, a)?;
            let below = c.sub(a, above)?;
            let sloped = c.mul(below, b)?;
            c.add(above, sloped)
        }
    }
}

/// A stored vector that is added to the activations, or scales them, is a weight. A mask is none.
fn term(c: &mut Call, position: usize) -> Result<Id> {
    const MASKED: f32 = 1e4;
    let (id, shape) = c.shaped(position)?;
    let is_stored = c
        .given(position)
        .is_some_and(|it| it.stored.is_some() && it.is_float());
    let is_plain = c
        .graph()
        .constant(id)
        .is_some_and(|it| it.iter().all(|it| it.abs() < MASKED));
    let is_vector = shape.iter().filter(|&&size| size > 1).count() == 1;
    let role = match c.op {
        _ if !is_stored || !c.given(1 - position).is_some_and(|it| it.varies) => return Ok(id),
        "Add" if is_vector && is_plain => Role::Bias,
        "Mul" if is_vector && is_plain => Role::Norm,
        "PRelu" => Role::Other,
        _ => return Ok(id),
    };
    c.learnable(id, (position, ""), role)
}

fn operands(graph: &Graph, id: Id, kind: Binary) -> Option<[Id; 2]> {
    (graph[id].op == Op::Binary(kind)).then(|| [0, 1].map(|it| graph[id].inputs[it]))
}

/// The other operand, if `id` is `kind` with this number.
fn beside(graph: &Graph, id: Id, kind: Binary, value: f32) -> Option<Id> {
    let [a, b] = operands(graph, id, kind)?;
    let is_value = |id| graph.scalar(id).is_some_and(|it| (it - value).abs() < 1e-6);
    is_value(b)
        .then_some(a)
        .or((is_value(a) && kind != Binary::Div).then_some(b))
}

/// `x`, if `a · b` is `x · relu6(x + 3) · ⅙`, as hard swish is written before opset 14.
fn hard_swish_operand(graph: &Graph, a: Id, b: Id) -> Option<Id> {
    [[a, b], [b, a]].into_iter().find_map(|[x, gate]| {
        let clipped = &graph[beside(graph, gate, Binary::Mul, 1.0 / 6.0)?];
        let sum = (clipped.op == Op::Unary(Unary::Relu6)).then(|| clipped.inputs[0])?;
        beside(graph, sum, Binary::Add, 3.0).filter(|&it| it == x)
    })
}

/// `x`, if `a · b` is `x · ½ · (1 + erf(x / √2))` in any order, as GELU is written before opset 20.
fn gelu_operand(graph: &Graph, a: Id, b: Id) -> Option<Id> {
    let beside = |id, kind, value| beside(graph, id, kind, value);
    let of_gate = |gate: Id| {
        let erf = &graph[beside(gate, Binary::Add, 1.0)?];
        let scaled = *erf
            .inputs
            .first()
            .filter(|_| erf.op == Op::Unary(Unary::Erf))?;
        beside(scaled, Binary::Div, FRAC_1_SQRT_2.recip()).or(beside(
            scaled,
            Binary::Mul,
            FRAC_1_SQRT_2,
        ))
    };
    let factors = [[a, b], [b, a]]
        .map(|[outer, inner]| operands(graph, inner, Binary::Mul).map(|[a, b]| [outer, a, b]));
    factors.into_iter().flatten().find_map(|factors| {
        let x = factors.into_iter().find_map(of_gate)?;
        (factors.contains(&x) && factors.iter().any(|&it| graph.scalar(it) == Some(0.5)))
            .then_some(x)
    })
}

fn truth(c: &mut Call) -> Result<Id> {
    let a = c.input(0)?;
    let b = if c.op == "IsNaN" { a } else { c.input(1)? };
    c.kind = proto::BOOL;
    let (kind, [a, b]) = match c.op {
        "And" => (Binary::Min, [a, b]),
        "Or" => (Binary::Max, [a, b]),
        "Less" | "GreaterOrEqual" => (Binary::Less, [a, b]),
        "Greater" | "LessOrEqual" => (Binary::Less, [b, a]),
        _ => (Binary::Equal, [a, b]),
    };
    let (y, unit) = (c.binary(kind, a, b)?, c.scalar(1.0));
    match c.op {
        "GreaterOrEqual" | "LessOrEqual" | "Xor" | "IsNaN" => c.sub(unit, y),
        _ => Ok(y),
    }
}

fn variadic(c: &mut Call) -> Result<Id> {
    let kind = match c.op {
        "Max" => Binary::Max,
        "Min" => Binary::Min,
        _ => Binary::Add,
    };
    let (count, mut y) = (c.inputs.len(), c.input(0)?);
    for position in 1..count {
        let other = c.input(position)?;
        y = c.binary(kind, y, other)?;
    }
    if c.op == "Mean" {
        c.scale(y, 1.0 / count as f32)
    } else {
        Ok(y)
    }
}

fn clip(c: &mut Call) -> Result<Id> {
    let mut x = c.input(0)?;
    let bounds = [("min", 1), ("max", 2)].map(|(name, position)| {
        let written = c.attribute(name).map(|it| it.f());
        written.map(|it| c.scalar(it)).or(c.optional(position))
    });
    if bounds.map(|it| c.graph().scalar(it?)) == [Some(0.0), Some(6.0)] {
        return c.unary(Unary::Relu6, x);
    }
    for (kind, bound) in [Binary::Max, Binary::Min].into_iter().zip(bounds) {
        x = bound.map_or(Ok(x), |bound| c.binary(kind, x, bound))?;
    }
    Ok(x)
}

fn cast(c: &mut Call) -> Result<Vec<Option<Id>>> {
    // These bear only on 8-bit floats.
    let _ = (c.attribute("saturate"), c.attribute("round_mode"));
    let from = c.kind;
    c.kind = match c.op {
        "Cast" => c.integer("to", 0) as i32,
        _ => c.given(1).context("its input 1 is missing")?.kind,
    };
    let Some(x) = c.optional(0).filter(|_| c.kind != from) else {
        return Ok(vec![c.optional(0)]);
    };
    one(match c.kind {
        proto::FLOAT | proto::DOUBLE => x,
        proto::FLOAT16 => c.unary(Unary::RoundToHalf, x)?,
        proto::INT32 | proto::INT64 if is_float(from) => truncated(c, x)?,
        proto::INT32 | proto::INT64 => x,
        proto::BOOL => {
            let (is_zero, unit) = (c.with_scalar(Binary::Equal, x, 0.0)?, c.scalar(1.0));
            c.sub(unit, is_zero)?
        }
        other => anyhow::bail!("a cast to {} is not supported", type_name(other)),
    })
}
