//! The operations that every layer is a formula of.
//!
//! Every value is a row-major tensor. Ids and classes are `i32`, all else is `f32`, and truth is 1 or 0.
//! Images are NHWC.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::loops::SharedLoop;
use super::{Attention, Id};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// The value that the caller supplies in this slot.
    Input(usize),
    Knob(Knob),
    Param(ParamRef),
    Const(Constant),
    /// Uniform in [0, 1): a function of the seed, the step, this stream and the element's index.
    Random(u32),

    Unary(Unary),
    /// Operands broadcast as in NumPy.
    Binary(Binary),
    /// `(condition, a, b)`: `a` where the condition is not 0, else `b`. Operands broadcast.
    Select,

    Reshape,
    /// Output axis `i` is input axis `axes[i]`.
    Transpose(Vec<usize>),
    Broadcast,
    /// Every `step`-th index from `start`; the node's shape gives the count.
    Slice {
        axis: usize,
        start: usize,
        step: usize,
    },
    Concat {
        axis: usize,
    },
    /// `[before, after]` for each axis.
    Pad {
        amounts: Vec<[usize; 2]>,
        value: Scalar,
    },
    /// `(data, indices)` gives `data[..axis] + indices[batch_axes..] + data[axis + 1..]`. The first
    /// `batch_axes` axes of both are matched. An index out of range is an error.
    Gather {
        axis: usize,
        batch_axes: usize,
    },
    /// For each of a list of indices below `limit`, the position of the first that equals it.
    FirstEqual {
        limit: usize,
    },
    /// Resamples H and W to the node's shape.
    Resize(Resize),

    /// The reduced axes, which are sorted, stay with size 1.
    Reduce {
        kind: Reduction,
        axes: Vec<usize>,
    },
    /// Over the last axis.
    Softmax,
    /// Adds the same node's values on the other ranks, which hold the rest of the batch.
    SumOverRanks,

    /// `[.., M, K] × [.., K, N]` with equal leading axes, or `[.., K] × [K, N]`.
    MatMul,
    /// `([N, H, W, C], [kh, kw, C / groups, F])` gives `[N, H', W', F]`.
    Conv {
        window: Window,
        groups: usize,
    },
    /// The transpose of the `Conv` with this window and filter:
    /// `([N, H', W', F], [kh, kw, C / groups, F])` gives `[N, H, W, C]`.
    ConvTranspose {
        window: Window,
        groups: usize,
    },
    /// Padding takes no part in a maximum or an average.
    Pool {
        kind: Pooling,
        window: Window,
    },
    /// `(x, gamma, beta)`: `gamma · (x − mean) / √(variance + epsilon) + beta`, with the statistics
    /// of `x` over `axes`. `gamma` and `beta` broadcast.
    Norm {
        axes: Vec<usize>,
        epsilon: Scalar,
    },

    /// `(logits, labels)` gives `−Σ y · ln softmax(z)` over the last axis, which stays with size 1.
    /// A label of 0 adds nothing, even where its logit is −∞.
    SoftmaxCrossEntropy,
    /// `(queries [N, H, Q, D], keys [N, G, K, D], values [N, G, K, E])` gives `softmax(scale · q·kᵀ) · v`,
    /// `[N, H, Q, E]`. Each of the `G` groups serves `H / G` neighbouring heads. A fourth operand is added to
    /// the scores, and broadcasts.
    Attention(Attention),
    /// It has no value of its own; the next two read it.
    Loop(SharedLoop),
    /// This carried value of a loop, after its last turn.
    Last(usize),
    /// This node of a loop's body at each position, along a new leading axis.
    Stacked(Id),
    /// What changes from turn to turn while a loop is being built. No finished graph has one.
    Variable(usize),
    /// `(x [.., D], matrix [D, V], classes [.., 1])` gives `−ln softmax(x · matrix)` at each row's class,
    /// `[.., 1]`. No more than `block` of a row's logits exist at once.
    ProjectedCrossEntropy {
        block: usize,
    },
    /// `(x, output gradient)` of a `Conv` gives its filter's gradient.
    ConvFilterGrad {
        window: Window,
        groups: usize,
    },
    /// `(x, y, gradient)` gives the filter's gradient, where `y` is a `Conv` of `x` and `gradient`
    /// is that of its max `Pool`.
    PooledFilterGrad {
        window: Window,
        pool: Window,
    },
    /// `(x, output gradient)` of a `Pool` gives the gradient of `x`.
    PoolGrad {
        kind: Pooling,
        window: Window,
    },
    /// `(base, indices, updates)`: the transpose of `Gather`, added to `base`.
    ScatterAdd {
        axis: usize,
        batch_axes: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Element {
    Float,
    Integer,
}

/// A number that changes from one training step to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Knob {
    Rate,
    /// The rate with Adam's bias correction.
    CorrectedRate,
    Epsilon,
    LossScale,
}

/// A tensor that outlives a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ParamRef {
    pub weight: usize,
    pub part: Part,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Part {
    Values,
    /// An index into `Weight::state`.
    State(usize),
    /// Where this track of a split batch adds up the weight's gradient.
    GradientSum(usize),
}

impl ParamRef {
    pub fn values_of(weight: usize) -> Self {
        Self {
            weight,
            part: Part::Values,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unary {
    Neg,
    Abs,
    Floor,
    Exp,
    Log,
    Sqrt,
    Rsqrt,
    Sin,
    Cos,
    Tanh,
    Sigmoid,
    Relu,
    Relu6,
    /// The slope below 0.
    LeakyRelu(Scalar),
    Elu,
    HardSwish,
    Gelu,

    Erf,
    /// The nearest value that FP16 can hold. Gradients pass through unchanged.
    RoundToHalf,
    /// Truncates. What is below 0, or NaN, stays below 0, so that it picks no row.
    ToInteger,
    ToFloat,
}

/// At a tie, `Max` and `Min` pass the gradient to their first operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Max,
    Min,
    Pow,
    Less,
    Equal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    Sum,
    Mean,
    /// Ties share the gradient evenly.
    Max,
    /// Divided by the count, not the count less one.
    Variance,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pooling {
    /// The gradient goes to the first maximum in row order.
    Max,
    Average,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Resize {
    pub bilinear: bool,
    pub align_corners: bool,
    pub half_pixel: bool,
}

impl Resize {
    /// The two input positions that output position `index` blends, and the weight of the second.
    pub fn taps(self, index: usize, input: usize, output: usize) -> (usize, usize, f32) {
        let scale = if self.align_corners && output > 1 {
            (input - 1) as f64 / (output - 1) as f64
        } else {
            input as f64 / output as f64
        };
        let shift = if self.half_pixel { 0.5 } else { 0.0 };
        let position = (index as f64 + shift) * scale;
        let last = input - 1;
        if self.bilinear {
            let position = (position - shift).clamp(0.0, last as f64);
            let low = position as usize;
            (low, (low + 1).min(last), position.fract() as f32)
        } else {
            // The nudge keeps an exact multiple from being rounded to just below itself.
            let rounding = if self.align_corners { 0.5 } else { 0.0 } + 1e-9;
            let nearest = ((position + rounding) as usize).min(last);
            (nearest, nearest, 0.0)
        }
    }
}

/// A sliding window. Each pair is `[height, width]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    pub size: [usize; 2],
    pub stride: [usize; 2],
    pub dilation: [usize; 2],
    pub pad_before: [usize; 2],
    pub pad_after: [usize; 2],
}

impl Window {
    /// The distance from the first tap to the last, inclusive.
    pub fn span(&self, axis: usize) -> usize {
        (self.size[axis] - 1) * self.dilation[axis] + 1
    }

    /// `None` if the window does not fit.
    pub fn output_size(&self, axis: usize, input: usize) -> Option<usize> {
        let padded = input + self.pad_before[axis] + self.pad_after[axis];
        Some(padded.checked_sub(self.span(axis))? / self.stride[axis] + 1)
    }

    /// The `[before, after]` padding that gives `⌈input / stride⌉` outputs, the odd cell last.
    pub fn same_padding(&self, axis: usize, input: usize) -> [usize; 2] {
        let stride = self.stride[axis];
        let total = ((input.div_ceil(stride) - 1) * stride + self.span(axis)).saturating_sub(input);
        [total / 2, total - total / 2]
    }

    /// The input position under tap `tap` of output `output`; `None` in the padding.
    #[inline(always)]
    pub fn source(&self, axis: usize, output: usize, tap: usize, input: usize) -> Option<usize> {
        let padded = output * self.stride[axis] + tap * self.dilation[axis];
        let position = padded.wrapping_sub(self.pad_before[axis]);
        (position < input).then_some(position)
    }
}

/// A float that is compared by its bits, so that ops can be hashed.
#[derive(Clone, Copy, Debug)]
pub struct Scalar(pub f32);

impl PartialEq for Scalar {
    fn eq(&self, other: &Self) -> bool {
        self.0.to_bits() == other.0.to_bits()
    }
}

impl Eq for Scalar {}

impl Hash for Scalar {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.to_bits().hash(state);
    }
}

/// A constant's values, compared by their bits.
#[derive(Clone, Debug)]
pub struct Constant(pub Arc<[f32]>);

impl Constant {
    fn bits(&self) -> &[u32] {
        bytemuck::cast_slice(&self.0)
    }
}

impl PartialEq for Constant {
    fn eq(&self, other: &Self) -> bool {
        self.bits() == other.bits()
    }
}

impl Eq for Constant {}

impl Hash for Constant {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.bits().hash(state);
    }
}

impl Op {
    /// Whether it only rearranges its operand's elements, which can stay where they are.
    pub fn is_view(&self) -> bool {
        matches!(
            self,
            Op::Reshape | Op::Transpose(_) | Op::Broadcast | Op::Slice { .. }
        )
    }

    /// Whether its value is there before any step has run.
    pub fn is_source(&self) -> bool {
        matches!(
            self,
            Op::Input(_) | Op::Knob(_) | Op::Param(_) | Op::Const(_)
        )
    }

    /// What this operand must hold; `None` if either will do.
    pub fn takes(&self, operand: usize) -> Option<Element> {
        match (self, operand) {
            (Op::Gather { .. } | Op::ScatterAdd { .. }, 1)
            | (Op::Unary(Unary::ToFloat) | Op::FirstEqual { .. }, _) => Some(Element::Integer),
            _ => (!self.is_view()).then_some(Element::Float),
        }
    }

    /// `first` is what its first operand holds, or for a source what it is declared to.
    pub fn gives(&self, first: Element) -> Element {
        match self {
            Op::Unary(Unary::ToInteger) | Op::FirstEqual { .. } => Element::Integer,
            _ if self.is_view() || self.is_source() => first,
            _ => Element::Float,
        }
    }
}

/// The conversion of `Unary::ToInteger`.
pub fn to_integer(value: f32) -> i32 {
    if value >= 0.0 {
        value as i32
    } else {
        (value as i32).min(-1)
    }
}
