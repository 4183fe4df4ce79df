//! Imports arithmetic, activations and reductions.

use anyhow::{Result, bail, ensure};

use super::{Importer, axis_of, clamped};
use crate::formats::formulas::{approximate_gelu, log_softmax, smallest, truncated};
use crate::formats::tflite::format::{Builtin, Field, Operator, Type};
use crate::ir::{Binary, Builder, Id, Reduction, Scalar, Unary};

impl Importer<'_> {
    pub fn pointwise(&mut self, operator: &Operator) -> Result<Id> {
        let x = self.operand(operator, 0)?;
        let output = self.model.tensors[operator.outputs[0]].kind;
        let to_integer = matches!(output, Type::INT32 | Type::INT64);
        let (last, builder) = (axis_of(-1, self.shape(x).len()), &mut self.builder);
        if let Some(kind) = unary_of(operator) {
            return builder.unary(kind, x);
        }
        match operator.kind {
            Builtin::Cast if output == Type::BOOL => {
                let zero = builder.scalar(0.0);
                binary(builder, Builtin::NotEqual, x, zero)
            }
            Builtin::Cast if to_integer => truncated(builder, x),
            Builtin::Cast | Builtin::Quantize => Ok(x),
            Builtin::Square => builder.mul(x, x),
            Builtin::ReluN1To1 => clamped(builder, x, [-1.0, 1.0]),
            Builtin::Gelu => approximate_gelu(builder, x),
            Builtin::LogSoftmax => log_softmax(builder, x, last?),
            Builtin::L2Normalization => unit_length(builder, x, last?),
            Builtin::Softmax => {
                let logits = builder.scale(x, operator.options.float(Field::Beta))?;
                builder.softmax(logits)
            }
            Builtin::Mean | Builtin::Sum | Builtin::ReduceMax | Builtin::ReduceMin => {
                self.reduction(operator, x)
            }
            Builtin::SelectV2 => {
                let (a, b) = (self.operand(operator, 1)?, self.operand(operator, 2)?);
                self.builder.select(x, a, b)
            }
            Builtin::AddN => self.operands(operator)?[1..]
                .iter()
                .try_fold(x, |sum, &term| self.builder.add(sum, term)),
            kind => {
                let mut y = self.operand(operator, 1)?;
                if kind == Builtin::Prelu {
                    y = self.learnable(y, &operator.outputs, "slope")?;
                }
                let result = binary(&mut self.builder, kind, x, y)?;
                match kind == Builtin::Div && to_integer {
                    true => truncated(&mut self.builder, result),
                    false => Ok(result),
                }
            }
        }
    }

    fn reduction(&mut self, operator: &Operator, x: Id) -> Result<Id> {
        let (axes, shape) = (self.integers(operator, 1)?.into_iter(), self.shape(x));
        let axes = axes.map(|axis| axis_of(axis, shape.len()));
        let axes = axes.collect::<Result<Vec<_>>>()?;
        ensure!(!axes.is_empty(), "it reduces no axis");
        let builder = &mut self.builder;
        let reduced = match operator.kind {
            Builtin::Mean => builder.reduce(Reduction::Mean, x, &axes),
            Builtin::Sum => builder.reduce(Reduction::Sum, x, &axes),
            Builtin::ReduceMax => builder.reduce(Reduction::Max, x, &axes),
            _ => smallest(builder, x, &axes),
        }?;
        if operator.options.flag(Field::KeepDims) {
            return Ok(reduced);
        }
        let kept = (0..shape.len()).filter(|axis| !axes.contains(axis));
        builder.reshape(reduced, &Vec::from_iter(kept.map(|axis| shape[axis])))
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

fn unit_length(builder: &mut Builder, x: Id, axis: usize) -> Result<Id> {
    let squares = builder.mul(x, x)?;
    let total = builder.reduce(Reduction::Sum, squares, &[axis])?;
    // The runtime takes a length below 1e-6 as 1e-6.
    let floor = builder.scalar(1e-12);
    let total = builder.binary(Binary::Max, total, floor)?;
    let factor = builder.unary(Unary::Rsqrt, total)?;
    builder.mul(x, factor)
}
