//! The machine that runs a fused step. It has one accumulator: a block of vectors that stays in the
//! processor's registers from one instruction to the next.
#![allow(unsafe_code)]

use pulp::Simd;

use crate::cpu::context::Moment;
use crate::cpu::simd::Vector;
use crate::ir::{Binary, RandomStream, Unary};

/// Enough to hide the cost of choosing an instruction.
pub const BLOCK_VECTORS: usize = 8;

/// `x` is the accumulator, and `a`, `b` and `c` are the operands after the first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    Neg,
    Relu,
    Add,
    Mul,
    /// `x − a`
    Sub,
    /// `a − x`
    SubFrom,
    /// `x · a + b`
    MulAdd,
    /// `x · a − b`
    MulSub,
    /// `b − x · a`
    MulSubFrom,
    /// `x + a · b`
    AddProduct,
    /// `x − a · b`
    SubProduct,
    /// `x` where `a < b`, else `c`.
    KeepIfLess,
    /// Adds `x` to the result, and keeps `x`.
    Total,
    /// Adds `x · a` to the result, and keeps `x`.
    TotalProduct,
    /// The block is loaded from the result afterwards, if at all.
    InMemory,
}

/// An operation that is too slow or too rare to gain from the accumulator.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Function {
    Unary(Unary),
    Binary(Binary),
    Select,
    Random { stream: u32, per_sample: usize },
}

pub struct Instruction {
    pub operation: Operation,
    /// For `Operation::InMemory`.
    pub function: Option<Function>,
    /// The first is `x`. Spare ones repeat it.
    pub operands: [usize; 4],
    pub result: usize,
    /// Whether `x` is not in the accumulator yet, and whether the result is needed outside it.
    pub loads: bool,
    pub writes: bool,
}

impl Instruction {
    /// Roughly, in additions.
    pub fn cost(&self) -> usize {
        match self.function {
            Some(
                Function::Unary(Unary::Sin | Unary::Cos | Unary::RoundToHalf)
                | Function::Binary(Binary::Pow),
            ) => 100,
            Some(Function::Unary(_) | Function::Random { .. } | Function::Binary(Binary::Div)) => 8,
            _ => 1,
        }
    }
}

/// Runs the instructions on one block, whose first element is number `first` of the step.
/// `blocks` says where each value's block is.
#[inline(always)]
#[allow(clippy::needless_range_loop)] // Plain counted loops unroll, which keeps the block in registers.
pub unsafe fn execute<S: Simd>(
    simd: S,
    instructions: &[Instruction],
    blocks: *const *mut f32,
    first: usize,
    moment: &Moment,
) {
    let zero = Vector::splat(simd, 0.0);
    let mut block = [zero; BLOCK_VECTORS];
    for instruction in instructions {
        let operand = |slot: usize| unsafe { *blocks.add(instruction.operands[slot]) };
        let result = || unsafe { *blocks.add(instruction.result) };
        macro_rules! each {
            (|$x:ident $(, $name:ident $slot:literal)*| $value:expr) => {{
                $(let $name = operand($slot);)*
                for v in 0..BLOCK_VECTORS {
                    let $x = block[v];
                    $(let $name = unsafe { Vector::load(simd, $name.add(v * S::F32_LANES)) };)*
                    block[v] = $value;
                }
            }};
        }
        macro_rules! total {
            (|$x:ident, $sum:ident $(, $a:ident)?| $value:expr) => {{
                let sums = result();
                $(let $a = operand(1);)?
                for v in 0..BLOCK_VECTORS {
                    unsafe {
                        let at = v * S::F32_LANES;
                        let ($x, $sum) = (block[v], Vector::load(simd, sums.add(at)));
                        $(let $a = Vector::load(simd, $a.add(at));)?
                        $value.store(sums.add(at));
                    }
                }
            }};
        }
        if instruction.loads {
            each!(|_x, first 0| first);
        }
        match instruction.operation {
            Operation::Neg => each!(|x| x.negated()),
            Operation::Relu => each!(|x| x.at_least(zero)),
            Operation::Add => each!(|x, a 1| x + a),
            Operation::Mul => each!(|x, a 1| x * a),
            Operation::Sub => each!(|x, a 1| x - a),
            Operation::SubFrom => each!(|x, a 1| a - x),
            Operation::MulAdd => each!(|x, a 1, b 2| x.mul_add(a, b)),
            Operation::MulSub => each!(|x, a 1, b 2| x.mul_add(a, b.negated())),
            Operation::MulSubFrom => each!(|x, a 1, b 2| x.negated().mul_add(a, b)),
            Operation::AddProduct => each!(|x, a 1, b 2| a.mul_add(b, x)),
            Operation::SubProduct => each!(|x, a 1, b 2| a.negated().mul_add(b, x)),
            Operation::KeepIfLess => each!(|x, a 1, b 2, c 3| a.if_less(b, x, c)),
            Operation::Total => total!(|x, sum| x + sum),
            Operation::TotalProduct => total!(|x, sum, a| x.mul_add(a, sum)),
            Operation::InMemory => {
                unsafe {
                    apply(
                        simd,
                        instruction.function,
                        [operand(0), operand(1), operand(2)],
                        result(),
                        first,
                        moment,
                    )
                };
                // Nothing reads the old block, and saying so frees its registers meanwhile.
                block = [zero; BLOCK_VECTORS];
            }
        }
        if instruction.writes {
            let out = result();
            for v in 0..BLOCK_VECTORS {
                unsafe { block[v].store(out.add(v * S::F32_LANES)) };
            }
        }
    }
}

#[inline(always)]
unsafe fn apply<S: Simd>(
    simd: S,
    function: Option<Function>,
    operands: [*mut f32; 3],
    out: *mut f32,
    first: usize,
    moment: &Moment,
) {
    let (lanes, zero, one) = (
        S::F32_LANES,
        Vector::splat(simd, 0.0),
        Vector::splat(simd, 1.0),
    );
    macro_rules! each {
        // Four at a time, so that their long chains of dependent operations overlap.
        (|$($name:ident $slot:literal),*| $value:expr) => {
            for start in [0, 4 * lanes] {
                let mut results = [zero; 4];
                for (v, result) in results.iter_mut().enumerate() {
                    $(let $name = unsafe { Vector::load(simd, operands[$slot].add(start + v * lanes)) };)*
                    *result = $value;
                }
                for (v, result) in results.iter().enumerate() {
                    unsafe { result.store(out.add(start + v * lanes)) };
                }
            }
        };
    }
    match function {
        Some(Function::Unary(Unary::Abs)) => each!(|x 0| x.abs()),
        Some(Function::Unary(Unary::Sqrt)) => each!(|x 0| x.sqrt()),
        Some(Function::Unary(Unary::Rsqrt)) => each!(|x 0| one / x.sqrt()),
        Some(Function::Unary(Unary::Exp)) => each!(|x 0| x.exp()),
        Some(Function::Unary(Unary::Log)) => each!(|x 0| x.ln()),
        Some(Function::Unary(Unary::Tanh)) => each!(|x 0| x.tanh()),
        Some(Function::Unary(Unary::Sigmoid)) => each!(|x 0| x.sigmoid()),
        Some(Function::Unary(Unary::Erf)) => each!(|x 0| x.erf()),
        Some(Function::Binary(Binary::Div)) => each!(|a 0, b 1| a / b),
        Some(Function::Binary(Binary::Max)) => each!(|a 0, b 1| a.at_least(b)),
        Some(Function::Binary(Binary::Min)) => each!(|a 0, b 1| a.at_most(b)),
        Some(Function::Binary(Binary::Less)) => each!(|a 0, b 1| a.if_less(b, one, zero)),
        Some(Function::Binary(Binary::Equal)) => each!(|a 0, b 1| a.if_equal(b, one, zero)),
        Some(Function::Select) => each!(|condition 0, a 1, b 2| condition.if_equal(zero, b, a)),
        Some(Function::Random { stream, per_sample }) => {
            let stream = RandomStream::new(moment.seed, moment.step, stream);
            let first = (moment.first_row * per_sample + first) as u32;
            for index in 0..BLOCK_VECTORS * lanes {
                unsafe { *out.add(index) = stream.at(first.wrapping_add(index as u32)) };
            }
        }
        _ => unsafe { apply_to_each(function, operands, out, BLOCK_VECTORS * lanes) },
    }
}

/// The functions that have no vector form.
#[inline(never)]
unsafe fn apply_to_each(
    function: Option<Function>,
    operands: [*mut f32; 3],
    out: *mut f32,
    count: usize,
) {
    let function: fn(f32, f32) -> f32 = match function {
        Some(Function::Unary(Unary::Floor)) => |x, _| x.floor(),
        Some(Function::Unary(Unary::Sin)) => |x, _| x.sin(),
        Some(Function::Unary(Unary::Cos)) => |x, _| x.cos(),
        Some(Function::Unary(Unary::RoundToHalf)) => |x, _| half::f16::from_f32(x).to_f32(),
        Some(Function::Binary(Binary::Pow)) => f32::powf,
        _ => unreachable!("the compiler rewrites {function:?} as simpler ops"),
    };
    for index in 0..count {
        unsafe { *out.add(index) = function(*operands[0].add(index), *operands[1].add(index)) };
    }
}
