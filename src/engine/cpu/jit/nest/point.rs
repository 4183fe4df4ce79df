//! What a routine does at one point, in the primitives of a routine.

use std::cell::RefCell;
use std::ops::{Add, Div, Mul, Neg, Sub};

use crate::engine::cpu::jit::routine::{Primitive, ScalarFunction};
use crate::ir::{Binary, Unary};
use crate::program::{Formula, Map, Operand};

/// Streams are the views that the step reads and writes. Other numbers are those of earlier terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Term {
    Literal(u32),
    /// Of a product.
    Sum,
    Read {
        stream: usize,
    },
    Apply(Primitive, [usize; 3]),
    /// Combines the value with what is there, by `Add` or `Max`.
    Reduce {
        stream: usize,
        value: usize,
        by: Primitive,
    },
    Write {
        stream: usize,
        value: usize,
    },
}

#[derive(Default)]
pub struct Point(RefCell<Vec<Term>>);

impl Point {
    pub fn push(&self, term: Term) -> Number<'_> {
        let mut terms = self.0.borrow_mut();
        let known = terms.iter().rposition(|&known| known == term);
        let index = known.unwrap_or_else(|| {
            terms.push(term);
            terms.len() - 1
        });
        Number { point: self, index }
    }

    pub fn into_terms(self) -> Vec<Term> {
        self.0.into_inner()
    }
}

/// Arithmetic on it adds terms to its point.
#[derive(Clone, Copy)]
pub struct Number<'a> {
    point: &'a Point,
    pub index: usize,
}

impl Number<'_> {
    fn term(self) -> Term {
        self.point.0.borrow()[self.index]
    }

    /// The operands, if this is a result of that primitive.
    fn made_by(self, wanted: Primitive) -> Option<[Self; 3]> {
        match self.term() {
            Term::Apply(primitive, operands) if primitive == wanted => {
                Some(operands.map(|index| Self { index, ..self }))
            }
            _ => None,
        }
    }

    pub fn of_bits(self, bits: u32) -> Self {
        self.point.push(Term::Literal(bits))
    }

    pub fn of(self, value: f32) -> Self {
        self.of_bits(value.to_bits())
    }

    /// This is the first operand.
    pub fn apply(self, primitive: Primitive, others: &[Self]) -> Self {
        let other = |index: usize| others.get(index).unwrap_or(&self).index;
        self.point
            .push(Term::Apply(primitive, [self.index, other(0), other(1)]))
    }

    pub fn abs(self) -> Self {
        self.apply(Primitive::And, &[self.of_bits(u32::MAX >> 1)])
    }

    /// A NaN in `self` comes through, as it does in `at_most`.
    pub fn at_least(self, bound: Self) -> Self {
        bound.apply(Primitive::Max, &[self])
    }

    pub fn at_most(self, bound: Self) -> Self {
        bound.apply(Primitive::Min, &[self])
    }

    /// Of a mask.
    fn choose(self, then: Self, otherwise: Self) -> Self {
        match otherwise.term() {
            Term::Literal(0) => self.apply(Primitive::And, &[then]),
            _ => self.apply(Primitive::Blend, &[then, otherwise]),
        }
    }

    pub fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self {
        self.apply(Primitive::Less, &[other])
            .choose(then, otherwise)
    }

    pub fn if_equal(self, other: Self, then: Self, otherwise: Self) -> Self {
        self.apply(Primitive::Equal, &[other])
            .choose(then, otherwise)
    }

    /// A comparison's own mask serves, in place of its 1 or 0.
    fn select(self, then: Self, otherwise: Self) -> Self {
        let is_mask = |mask: Self| {
            matches!(
                mask.term(),
                Term::Apply(Primitive::Less | Primitive::Equal, _)
            )
        };
        match self.made_by(Primitive::And) {
            Some([mask, one, _]) if is_mask(mask) && one.index == self.of(1.0).index => {
                mask.choose(then, otherwise)
            }
            _ => self.if_equal(self.of(0.0), otherwise, then),
        }
    }
}

/// The values of a fused step.
pub struct Values<'a> {
    read: Vec<Number<'a>>,
    computed: Vec<Number<'a>>,
}

impl<'a> Values<'a> {
    /// `random` gives the values of a `Formula::Random`.
    pub fn new(
        map: &Map,
        read: Vec<Number<'a>>,
        mut random: impl FnMut(u32, usize) -> Number<'a>,
    ) -> Self {
        let mut values = Self {
            read,
            computed: Vec::new(),
        };
        for (formula, operands) in &map.formulas {
            let operands: Vec<_> = operands
                .iter()
                .map(|&operand| values.get(operand))
                .collect();
            values.computed.push(match *formula {
                Formula::Random { stream, per_sample } => random(stream, per_sample),
                formula => compute(formula, &operands),
            });
        }
        values
    }

    pub fn get(&self, operand: Operand) -> Number<'a> {
        match operand {
            Operand::Read(index) => self.read[index],
            Operand::Computed(index) => self.computed[index],
        }
    }
}

fn compute<'a>(formula: Formula, operands: &[Number<'a>]) -> Number<'a> {
    let (x, other) = (operands[0], operands[operands.len() - 1]);
    let scalar = |function| x.apply(Primitive::Scalar(function), &operands[1..]);
    match formula {
        Formula::Unary(Unary::Neg) => -x,
        Formula::Unary(Unary::Abs) => x.abs(),
        Formula::Unary(Unary::Relu) => x.at_least(x.of(0.0)),
        Formula::Unary(Unary::Sqrt) => x.apply(Primitive::Sqrt, &[]),
        Formula::Unary(Unary::Rsqrt) => x.of(1.0) / x.apply(Primitive::Sqrt, &[]),
        Formula::Unary(Unary::ToFloat) => x.apply(Primitive::ToFloat, &[]),
        Formula::Unary(Unary::ToInteger) => {
            // Processors differ in what they make of NaN, and of what no `i32` holds.
            let (largest, minus_one) = (x.of((i32::MAX as f32).next_down()), x.of(-1.0));
            let (above, below) = (x.at_most(largest), x.if_less(minus_one, x, minus_one));
            x.of(-f32::MIN_POSITIVE)
                .if_less(x, above, below)
                .apply(Primitive::ToInteger, &[])
        }
        Formula::Unary(Unary::Exp) => x.exp(),
        Formula::Unary(Unary::Log) => x.ln(),
        Formula::Unary(Unary::Tanh) => x.tanh(),
        Formula::Unary(Unary::Sigmoid) => x.sigmoid(),
        Formula::Unary(Unary::Erf) => x.erf(),
        Formula::Unary(Unary::Floor) => x.floor(),
        Formula::Unary(Unary::Sin) => scalar(ScalarFunction::Sin),
        Formula::Unary(Unary::Cos) => scalar(ScalarFunction::Cos),
        Formula::Unary(Unary::RoundToHalf) => scalar(ScalarFunction::RoundToHalf),
        Formula::Binary(Binary::Pow) => scalar(ScalarFunction::Pow),
        Formula::Binary(Binary::Add) => x + other,
        Formula::Binary(Binary::Sub) => x - other,
        Formula::Binary(Binary::Mul) => x * other,
        Formula::Binary(Binary::Div) => x / other,
        Formula::Binary(Binary::Max) => x.at_least(other),
        Formula::Binary(Binary::Min) => x.at_most(other),
        Formula::Binary(Binary::Less) => x.if_less(other, x.of(1.0), x.of(0.0)),
        Formula::Binary(Binary::Equal) => x.if_equal(other, x.of(1.0), x.of(0.0)),
        Formula::Select => x.select(operands[1], other),
        _ => unreachable!("the compiler rewrites {formula:?} as simpler ops"),
    }
}

/// A sum always takes in a product that feeds it, so a value rounds alike wherever it is computed.
impl Add for Number<'_> {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        match (self.made_by(Primitive::Mul), other.made_by(Primitive::Mul)) {
            (_, Some([a, b, _])) => a.apply(Primitive::MulAdd, &[b, self]),
            (Some([a, b, _]), _) => a.apply(Primitive::MulAdd, &[b, other]),
            _ => self.apply(Primitive::Add, &[other]),
        }
    }
}

impl Sub for Number<'_> {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        match other.made_by(Primitive::Mul) {
            Some([a, b, _]) => a.apply(Primitive::MulSubFrom, &[b, self]),
            None => self.apply(Primitive::Sub, &[other]),
        }
    }
}

impl Mul for Number<'_> {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        self.apply(Primitive::Mul, &[other])
    }
}

impl Div for Number<'_> {
    type Output = Self;

    fn div(self, other: Self) -> Self {
        self.apply(Primitive::Div, &[other])
    }
}

impl Neg for Number<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.apply(Primitive::Xor, &[self.of(-0.0)])
    }
}
