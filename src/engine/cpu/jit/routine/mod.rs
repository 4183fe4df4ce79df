//! Small vector programs with every size and stride built in. They become machine code where the
//! instruction set has an assembler here, and are interpreted elsewhere.

#[cfg(all(
    target_arch = "aarch64",
    any(target_os = "linux", target_os = "android", target_os = "macos")
))]
mod arm;
mod code_memory;
#[cfg(all(
    test,
    target_os = "linux",
    any(target_arch = "x86_64", target_arch = "aarch64")
))]
mod encodings;
mod interpret;
mod library;
#[cfg_attr(
    not(any(
        target_arch = "x86_64",
        all(
            target_arch = "aarch64",
            any(target_os = "linux", target_os = "android", target_os = "macos")
        )
    )),
    allow(dead_code)
)]
mod translate;
#[cfg(target_arch = "x86_64")]
mod x86;

use crate::engine::cpu::dots::Dot;

pub use interpret::ROWS as INTERPRETED_ROWS;
pub use library::{Entry, Library, Processor, Writer};

/// The position of an instruction in its block.
pub type Value = usize;

pub struct Routine {
    /// The caller puts this many pointers at the front of the frame.
    pub pointers: usize,
    pub statements: Vec<Statement>,
}

pub enum Statement {
    /// No value outlives its block, and only the first `lanes` of each matter.
    Block {
        instructions: Vec<Instruction>,
        lanes: usize,
    },
    /// Only a hint, so any address will do.
    Prefetch(Vec<Lanes>, Cache),
    ClearSums(usize),
    /// Adds each scalar times each vector to its sum, `steps` times, with the scalars and the vectors
    /// `strides` further each time. Sums are numbered scalar by scalar, and last through the next block.
    Multiply {
        dot: Dot,
        scalars: Vec<Lanes>,
        vectors: Vec<Lanes>,
        steps: usize,
        strides: [isize; 2],
    },
    /// Moves each pointer by so many floats.
    Advance(Vec<isize>),
    Repeat(usize, Vec<Statement>),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Cache {
    First,
    Second,
}

/// Where a vector's lanes are, in floats from a pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lanes {
    pub pointer: usize,
    pub offset: isize,
    pub stride: isize,
    pub count: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Instruction {
    Constant(Constant),
    Sum(usize),
    /// It may be put off until any use of its value, and repeated.
    Load(Lanes),
    Store(Lanes, Value),
    /// Operands that the primitive does not take repeat the first.
    Apply(Primitive, [Value; 3]),
}

impl Instruction {
    pub fn operands(&self) -> &[Value] {
        match self {
            Self::Constant(_) | Self::Sum(_) | Self::Load(_) => &[],
            Self::Store(_, value) => std::slice::from_ref(value),
            Self::Apply(primitive, operands) => &operands[..primitive.arity()],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Constant {
    /// These bits in every lane.
    Splat(u32),
    /// A mask that is true in so many lanes.
    FirstLanes(usize),
}

impl Constant {
    fn lane(self, lane: usize) -> u32 {
        match self {
            Self::Splat(bits) => bits,
            Self::FirstLanes(count) if lane < count => u32::MAX,
            Self::FirstLanes(_) => 0,
        }
    }
}

/// The operands are `a`, `b` and `c`. A mask has all bits set where it is true.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Primitive {
    Add,
    Sub,
    Mul,
    Div,
    /// A NaN in `b` comes through, as it does in `Min`.
    Max,
    Min,
    Sqrt,
    /// `a · b + c`
    MulAdd,
    /// `c − a · b`
    MulSubFrom,
    And,
    Or,
    Xor,
    Less,
    Equal,
    /// `b` where the mask `a` is true, else `c`.
    Blend,
    /// Shifts the bits left by the width of the mantissa.
    IntoExponent,
    FromExponent,
    /// Truncates a float that an `i32` can hold.
    ToInteger,
    ToFloat,
    /// Combines all lanes in the first.
    SumOfLanes,
    MaxOfLanes,
    /// A routine that has one is interpreted.
    Scalar(ScalarFunction),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ScalarFunction {
    Sin,
    Cos,
    RoundToHalf,
    Pow,
}

const MANTISSA_BITS: u32 = 23;

impl Primitive {
    pub fn arity(self) -> usize {
        use Primitive::*;
        match self {
            MulAdd | MulSubFrom | Blend => 3,
            Scalar(ScalarFunction::Pow) => 2,
            Sqrt | ToInteger | ToFloat | IntoExponent | FromExponent | SumOfLanes | MaxOfLanes
            | Scalar(_) => 1,
            Add | Sub | Mul | Div | Max | Min | And | Or | Xor | Less | Equal => 2,
        }
    }
}

/// Calls `visit` on every statement, with how often it runs and in how many loops it lies.
fn walk(statements: &[Statement], visit: &mut impl FnMut(&Statement, usize, usize)) {
    let mut pending = vec![(statements, 1, 0)];
    while let Some((statements, runs, depth)) = pending.pop() {
        for statement in statements {
            visit(statement, runs, depth);
            if let Statement::Repeat(count, body) = statement {
                pending.push((body, runs * count, depth + 1));
            }
        }
    }
}
