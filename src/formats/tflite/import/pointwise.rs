//! Imports arithmetic, activations and reductions.

use anyhow::{Result, bail, ensure};

use super::{Importer, Value, axis_of, clamped};
use crate::formats::tflite::format::{Builtin, Field, Operator, Type};
use crate::ir::{Binary, Builder, Id, Reduction, Scalar, Unary};

impl Importer<'_> {
    pub fn pointwise(&mut self, operator: &Operator) -> Result<Value> {
        let options = &operator.options;
        let x = &self.operand(operator, 0)?;
        let output = self.model.tensors[operator.outputs[0]].kind;
        let to_integer = matches!(output, Type::INT32 | Type::INT64);
        if let Some(kind) = unary_of(operator) {
            return self.map(x, |builder, x| builder.unary(kind, x));
        }
        match operator.kind {
            Builtin::Cast if output == Type::BOOL => self.map(x, |builder, x| {
                let zero = builder.scalar(0.0);
                binary(builder, Builtin::NotEqual, x, zero)
            }),
            Builtin::Cast if to_integer => self.map(x, truncated),
            Builtin::Cast | Builtin::Quantize => Ok(x.clone()),
            Builtin::Square => self.map(x, |builder, x| builder.mul(x, x)),
            Builtin::ReluN1To1 => self.map(x, |builder, x| clamped(builder, x, [-1.0, 1.0])),
            Builtin::Gelu => self.map(x, approximate_gelu),
            Builtin::Softmax | Builtin::LogSoftmax | Builtin::L2Normalization => {
                let last = axis_of(-1, x.shape.len())?;
                self.per_call([x], last == 0, |builder, [x], offset| match operator.kind {
                    Builtin::LogSoftmax => log_softmax(builder, x, last + offset),
                    Builtin::L2Normalization => unit_length(builder, x, last + offset),
                    _ => {
                        let logits = builder.scale(x, options.float(Field::Beta))?;
                        builder.softmax(logits)
                    }
                })
            }
            Builtin::Mean | Builtin::Sum | Builtin::ReduceMax | Builtin::ReduceMin => {
                self.reduction(operator, x)
            }
            Builtin::SelectV2 => {
                let (a, b) = (self.operand(operator, 1)?, self.operand(operator, 2)?);
                self.broadcasting([x, &a, &b], |builder, [x, a, b]| builder.select(x, a, b))
            }
            Builtin::AddN => {
                let mut sum = x.clone();
                for term in &self.operands(operator)?[1..] {
                    sum = self.broadcasting([&sum, term], |builder, [a, b]| builder.add(a, b))?;
                }
                Ok(sum)
            }
            kind => {
                let mut y = self.operand(operator, 1)?;
                if kind == Builtin::Prelu {
                    y.id = self.learnable(y.id, &operator.outputs, "slope")?;
                }
                self.broadcasting([x, &y], |builder, [a, b]| {
                    let result = binary(builder, kind, a, b)?;
                    match kind == Builtin::Div && to_integer {
                        true => truncated(builder, result),
                        false => Ok(result),
                    }
                })
            }
        }
    }

    pub fn broadcasting<const N: usize>(
        &mut self,
        operands: [&Value; N],
        op: impl FnOnce(&mut Builder, [Id; N]) -> Result<Id>,
    ) -> Result<Value> {
        let rank = operands.iter().map(|x| x.shape.len()).max().unwrap_or(0);
        let mut aligned = operands.map(Value::clone);
        for operand in &mut aligned {
            *operand = self.with_rank(operand, rank)?;
        }
        let rows = |x: &Value| x.shape.first().copied().unwrap_or(1);
        let most = aligned.iter().map(rows).max().unwrap_or(1);
        let lines_up = |x: &Value| rows(x) == if x.batched { most } else { 1 };
        let mixes_rows = !aligned.iter().all(lines_up);
        self.per_call(aligned.each_ref(), mixes_rows, |builder, ids, _| {
            op(builder, ids)
        })
    }

    fn reduction(&mut self, operator: &Operator, x: &Value) -> Result<Value> {
        let axes = self.integers(operator, 1)?.into_iter();
        let axes = axes.map(|axis| axis_of(axis, x.shape.len()));
        let axes = axes.collect::<Result<Vec<_>>>()?;
        ensure!(!axes.is_empty(), "it reduces no axis");
        let reduced = self.per_call([x], axes.contains(&0), |builder, [x], offset| {
            let axes: Vec<_> = axes.iter().map(|axis| axis + offset).collect();
            match operator.kind {
                Builtin::Mean => builder.reduce(Reduction::Mean, x, &axes),
                Builtin::Sum => builder.reduce(Reduction::Sum, x, &axes),
                Builtin::ReduceMax => builder.reduce(Reduction::Max, x, &axes),
                _ => {
                    let negated = builder.unary(Unary::Neg, x)?;
                    let largest = builder.reduce(Reduction::Max, negated, &axes)?;
                    builder.unary(Unary::Neg, largest)
                }
            }
        })?;
        if operator.options.flag(Field::KeepDims) {
            return Ok(reduced);
        }
        let kept = (0..x.shape.len()).filter(|axis| !axes.contains(axis));
        self.reshaped(
            &reduced,
            &kept.map(|axis| x.shape[axis]).collect::<Vec<_>>(),
        )
    }
}

fn unary_of(operator: &Operator) -> Option<Unary> {
    Some(match operator.kind {
        Builtin::Abs => Unary::Abs,
        Builtin::Cos => Unary::Cos,
        Builtin::Elu => Unary::Elu,
        Builtin::Exp => Unary::Exp,
        Builtin::Floor => Unary::Floor,
        Builtin::Gelu if !operator.options.flag(Field::Approximate) => Unary::Gelu,
        Builtin::HardSwish => Unary::HardSwish,
        Builtin::LeakyRelu => Unary::LeakyRelu(Scalar(operator.options.float(Field::Alpha))),
        Builtin::Log => Unary::Log,
        Builtin::Logistic => Unary::Sigmoid,
        Builtin::Neg => Unary::Neg,
        Builtin::Relu => Unary::Relu,
        Builtin::Relu6 => Unary::Relu6,
        Builtin::Rsqrt => Unary::Rsqrt,
        Builtin::Sin => Unary::Sin,
        Builtin::Sqrt => Unary::Sqrt,
        Builtin::Tanh => Unary::Tanh,
        _ => return None,
    })
}

fn binary(builder: &mut Builder, kind: Builtin, a: Id, b: Id) -> Result<Id> {
    let unless = |builder: &mut Builder, opposite| {
        let (one, truth) = (builder.scalar(1.0), binary(builder, opposite, a, b)?);
        builder.sub(one, truth)
    };
    match kind {
        Builtin::Add => builder.add(a, b),
        Builtin::Sub => builder.sub(a, b),
        Builtin::Mul => builder.mul(a, b),
        Builtin::Div => builder.div(a, b),
        Builtin::Maximum => builder.binary(Binary::Max, a, b),
        Builtin::Minimum => builder.binary(Binary::Min, a, b),
        Builtin::Pow => builder.binary(Binary::Pow, a, b),
        Builtin::Less => builder.binary(Binary::Less, a, b),
        Builtin::Greater => builder.binary(Binary::Less, b, a),
        Builtin::Equal => builder.binary(Binary::Equal, a, b),
        Builtin::GreaterEqual => unless(builder, Builtin::Less),
        Builtin::LessEqual => unless(builder, Builtin::Greater),
        Builtin::NotEqual => unless(builder, Builtin::Equal),
        Builtin::SquaredDifference => {
            let difference = builder.sub(a, b)?;
            builder.mul(difference, difference)
        }
        Builtin::Prelu => {
            let positive = builder.unary(Unary::Relu, a)?;
            let negative = builder.sub(a, positive)?;
            let sloped = builder.mul(negative, b)?;
            builder.add(positive, sloped)
        }
        _ => bail!("{} is not supported", kind.name()),
    }
}

/// Rounds towards zero.
fn truncated(builder: &mut Builder, x: Id) -> Result<Id> {
    let size = builder.unary(Unary::Abs, x)?;
    let size = builder.unary(Unary::Floor, size)?;
    let (zero, negated) = (builder.scalar(0.0), builder.unary(Unary::Neg, size)?);
    let is_negative = builder.binary(Binary::Less, x, zero)?;
    builder.select(is_negative, negated, size)
}

/// `x · σ(2·√(2/π) · (x + 0.044715·x³))`, which equals the usual form with tanh.
fn approximate_gelu(builder: &mut Builder, x: Id) -> Result<Id> {
    let square = builder.mul(x, x)?;
    let factor = builder.scale(square, 0.044715)?;
    let factor = builder.offset(factor, 1.0)?;
    let cubic = builder.mul(x, factor)?;
    let logit = builder.scale(cubic, 2.0 * std::f32::consts::FRAC_2_PI.sqrt())?;
    let gate = builder.unary(Unary::Sigmoid, logit)?;
    builder.mul(x, gate)
}

fn log_softmax(builder: &mut Builder, x: Id, axis: usize) -> Result<Id> {
    let largest = builder.reduce(Reduction::Max, x, &[axis])?;
    let shifted = builder.sub(x, largest)?;
    let powers = builder.unary(Unary::Exp, shifted)?;
    let total = builder.reduce(Reduction::Sum, powers, &[axis])?;
    let log_total = builder.unary(Unary::Log, total)?;
    builder.sub(shifted, log_total)
}

fn unit_length(builder: &mut Builder, x: Id, axis: usize) -> Result<Id> {
    let squares = builder.mul(x, x)?;
    let total = builder.reduce(Reduction::Sum, squares, &[axis])?;
    // The runtime takes a length below 1e-6 as 1e-6.
    let floor = builder.scalar(1e-12);
    let total = builder.binary(Binary::Max, total, floor)?;
    let factor = builder.unary(Unary::Rsqrt, total)?;
    builder.mul(x, factor)
}
