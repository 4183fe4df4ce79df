//! One operation over a whole tile.
#![allow(unsafe_code)]

use pulp::Simd;

use crate::cpu::context::Moment;
use crate::cpu::simd::Vector;
use crate::ir::{Binary, RandomStream, Unary};

/// Vectors per turn of a loop. Tiles are computed in whole blocks of this many.
pub const BLOCK_VECTORS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    Unary(Unary),
    Binary(Binary),
    Select,
    Random {
        stream: u32,
        per_sample: usize,
    },
    /// `a · b + c`
    MulAdd,
    /// `a · b − c`
    MulSub,
    /// `c − a · b`
    SubMul,
    /// `c` where `a < b`, else `d`.
    IfLess,
    /// Adds `a`, or `a · b`, to the result, for exactly the tile's elements.
    Accumulate {
        product: bool,
    },
}

impl Operation {
    /// Roughly, in additions.
    pub fn cost(self) -> usize {
        match self {
            Self::Unary(Unary::Sin | Unary::Cos | Unary::RoundToHalf)
            | Self::Binary(Binary::Pow) => 100,
            Self::Unary(Unary::Neg | Unary::Abs | Unary::Relu) => 1,
            Self::Unary(_) | Self::Random { .. } => 8,
            Self::Binary(Binary::Div) => 3,
            _ => 1,
        }
    }
}

/// Where a value of the current tile is.
#[derive(Clone, Copy)]
pub struct Register {
    pub start: *mut f32,
    /// All ones, or 0 for a value that is one block repeated.
    pub mask: usize,
}

impl Register {
    #[inline(always)]
    fn block(self, index: usize) -> *mut f32 {
        self.start.wrapping_add(index & self.mask)
    }
}

/// The part of the step that a tile covers.
#[derive(Clone, Copy)]
pub struct Extent {
    pub first: usize,
    pub count: usize,
}

#[inline(always)]
pub unsafe fn execute<S: Simd>(
    simd: S,
    operation: Operation,
    operands: [Register; 4],
    out: *mut f32,
    extent: Extent,
    moment: &Moment,
) {
    let (lanes, count) = (S::F32_LANES, extent.count);
    let block = BLOCK_VECTORS * lanes;
    let (zero, one) = (Vector::splat(simd, 0.0), Vector::splat(simd, 1.0));
    macro_rules! each {
        (|$($name:ident $slot:literal),*| $value:expr) => {
            for start in (0..count).step_by(block) {
                $(let $name = operands[$slot].block(start);)*
                let mut results = [zero; BLOCK_VECTORS];
                for (vector, result) in results.iter_mut().enumerate() {
                    $(let $name = unsafe { Vector::load(simd, $name.add(vector * lanes)) };)*
                    *result = $value;
                }
                for (vector, result) in results.iter().enumerate() {
                    unsafe { result.store(out.add(start + vector * lanes)) };
                }
            }
        };
    }
    match operation {
        Operation::Unary(Unary::Neg) => each!(|x 0| x.negated()),
        Operation::Unary(Unary::Abs) => each!(|x 0| x.abs()),
        Operation::Unary(Unary::Relu) => each!(|x 0| x.at_least(zero)),
        Operation::Unary(Unary::Sqrt) => each!(|x 0| x.sqrt()),
        Operation::Unary(Unary::Rsqrt) => each!(|x 0| one / x.sqrt()),
        Operation::Unary(Unary::Exp) => each!(|x 0| x.exp()),
        Operation::Unary(Unary::Log) => each!(|x 0| x.ln()),
        Operation::Unary(Unary::Tanh) => each!(|x 0| x.tanh()),
        Operation::Unary(Unary::Sigmoid) => each!(|x 0| x.sigmoid()),
        Operation::Unary(Unary::Erf) => each!(|x 0| x.erf()),
        Operation::Unary(Unary::Floor) => each!(|x 0| x.map_lanes(|_, x| x.floor())),
        Operation::Unary(kind) => {
            let function = scalar_function(kind);
            each!(|x 0| x.map_lanes(|_, x| function(x)))
        }
        Operation::Binary(Binary::Add) => each!(|a 0, b 1| a + b),
        Operation::Binary(Binary::Sub) => each!(|a 0, b 1| a - b),
        Operation::Binary(Binary::Mul) => each!(|a 0, b 1| a * b),
        Operation::Binary(Binary::Div) => each!(|a 0, b 1| a / b),
        Operation::Binary(Binary::Max) => each!(|a 0, b 1| a.at_least(b)),
        Operation::Binary(Binary::Min) => each!(|a 0, b 1| a.at_most(b)),
        Operation::Binary(Binary::Pow) => {
            each!(|a 0, b 1| a.map_lanes(|lane, a| a.powf(b.lane(lane))))
        }
        Operation::Binary(Binary::Less) => each!(|a 0, b 1| a.if_less(b, one, zero)),
        Operation::Binary(Binary::Equal) => each!(|a 0, b 1| a.if_equal(b, one, zero)),
        Operation::Select => each!(|condition 0, a 1, b 2| condition.if_equal(zero, b, a)),
        Operation::MulAdd => each!(|a 0, b 1, c 2| a.mul_add(b, c)),
        Operation::MulSub => each!(|a 0, b 1, c 2| a.mul_add(b, c.negated())),
        Operation::SubMul => each!(|a 0, b 1, c 2| a.negated().mul_add(b, c)),
        Operation::IfLess => each!(|a 0, b 1, c 2, d 3| a.if_less(b, c, d)),
        Operation::Random { stream, per_sample } => {
            let stream = RandomStream::new(moment.seed, moment.step, stream);
            let first = (moment.first_row * per_sample + extent.first) as u32;
            for index in 0..count {
                unsafe { *out.add(index) = stream.at(first.wrapping_add(index as u32)) };
            }
        }
        Operation::Accumulate { product } => {
            let operands = [
                operands[0],
                operands[1],
                Register {
                    start: out,
                    mask: usize::MAX,
                },
            ];
            let (all, count) = (count, count / block * block);
            for start in (0..count).step_by(block) {
                let [a, b, sum] = [
                    operands[0].block(start),
                    operands[1].block(start),
                    operands[2].block(start),
                ];
                for at in (0..block).step_by(lanes) {
                    unsafe {
                        let (a, earlier) = (
                            Vector::load(simd, a.add(at)),
                            Vector::load(simd, sum.add(at)),
                        );
                        if product {
                            a.mul_add(Vector::load(simd, b.add(at)), earlier)
                        } else {
                            a + earlier
                        }
                        .store(sum.add(at));
                    }
                }
            }
            for at in 0..all - count {
                unsafe {
                    let factor = if product {
                        *operands[1].block(count).add(at)
                    } else {
                        1.0
                    };
                    *out.add(count + at) += *operands[0].block(count).add(at) * factor;
                }
            }
        }
    }
}

/// The functions that have no vector form.
fn scalar_function(kind: Unary) -> fn(f32) -> f32 {
    match kind {
        Unary::Sin => f32::sin,
        Unary::Cos => f32::cos,
        Unary::RoundToHalf => |x| half::f16::from_f32(x).to_f32(),
        _ => unreachable!("the compiler rewrites {kind:?} as simpler ops"),
    }
}
