//! The builtin ops that we read or write: their codes and their option tables.

use anyhow::{Result, bail};

/// Declares each op as `Variant = code`, then its options' union type and fields in id order.
macro_rules! builtins {
    ($($variant:ident = $code:literal $(: $union:literal [$($field:ident),*])?,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Builtin {
            $($variant,)*
            /// The start of a `While`; see `loops.rs`.
            Enter,
            /// An op that we cannot run: an index into `Model::other_ops`.
            Other(usize),
        }

        impl Builtin {
            pub fn from_code(code: i32) -> Option<Self> {
                match code {
                    $($code => Some(Self::$variant),)*
                    _ => None,
                }
            }

            pub fn code(self) -> i32 {
                match self {
                    $(Self::$variant => $code,)*
                    Self::Enter => Self::While.code(),
                    Self::Other(_) => CUSTOM,
                }
            }

            /// The type of the op's table in the `BuiltinOptions` union, and the table's fields.
            pub fn option_table(self) -> Option<(u8, &'static [Field])> {
                match self {
                    $($(Self::$variant => Some(($union, &[$(Field::$field),*])),)?)*
                    _ => None,
                }
            }
        }
    };
}

builtins! {
    Add = 0: 11 [Activation],
    AveragePool2D = 1: 5 [Padding, StrideWidth, StrideHeight, FilterWidth, FilterHeight, Activation],
    Concatenation = 2: 10 [Axis, Activation],
    Conv2D = 3: 1 [Padding, StrideWidth, StrideHeight, Activation, DilationWidth, DilationHeight],
    DepthwiseConv2D = 4: 2 [
        Padding, StrideWidth, StrideHeight, DepthMultiplier, Activation, DilationWidth, DilationHeight
    ],
    Dequantize = 6,
    EmbeddingLookup = 7,
    Floor = 8,
    FullyConnected = 9: 8 [Activation, ShuffledWeights, KeepDims, AsymmetricInputs],
    L2Normalization = 11: 12 [Activation],
    Logistic = 14,
    MaxPool2D = 17: 5 [Padding, StrideWidth, StrideHeight, FilterWidth, FilterHeight, Activation],
    Mul = 18: 21 [Activation],
    Relu = 19,
    ReluN1To1 = 20,
    Relu6 = 21,
    Reshape = 22,
    ResizeBilinear = 23: 15 [Deprecated, Deprecated, AlignCorners, HalfPixel],
    Softmax = 25: 9 [Beta],
    Tanh = 28,
    Pad = 34,
    Gather = 36: 23 [Axis, BatchDims],
    Transpose = 39,
    Mean = 40: 27 [KeepDims],
    Sub = 41: 28 [Activation],
    Div = 42: 29 [Activation],
    Squeeze = 43,
    Lstm = 44: 71 [Squash, CellClip, ProjectionClip, TimeMajor, AsymmetricInputs, Diagonal],
    StridedSlice = 45: 32 [BeginMask, EndMask, EllipsisMask, NewAxisMask, ShrinkMask, RelativeEnd],
    Exp = 47,
    Split = 49,
    LogSoftmax = 50,
    Cast = 53,
    Prelu = 54,
    Maximum = 55,
    Minimum = 57,
    Less = 58,
    Neg = 59,
    PadV2 = 60,
    Greater = 61,
    GreaterEqual = 62,
    LessEqual = 63,
    Slice = 65,
    Sin = 66,
    TransposeConv = 67: 49 [Padding, StrideWidth, StrideHeight, Activation],
    ExpandDims = 70,
    Equal = 71,
    NotEqual = 72,
    Log = 73,
    Sum = 74: 27 [KeepDims],
    Sqrt = 75,
    Rsqrt = 76,
    Shape = 77: 55 [OutputType],
    Pow = 78,
    ReduceMax = 82: 27 [KeepDims],
    Pack = 83: 59 [Count, Axis],
    Unpack = 88: 64 [Count, Axis],
    ReduceMin = 89: 27 [KeepDims],
    Square = 92,
    Fill = 94,
    ResizeNearestNeighbor = 97: 74 [AlignCorners, HalfPixel],
    LeakyRelu = 98: 75 [Alpha],
    SquaredDifference = 99,
    Abs = 101,
    SplitV = 102,
    Reverse = 105,
    AddN = 106,
    Cos = 108,
    Elu = 111,
    Quantize = 114,
    HardSwish = 117,
    While = 119: 93 [Condition, Body],
    SelectV2 = 123,
    BatchMatMul = 126: 101 [TransposeFirst, TransposeSecond],
    BroadcastTo = 130,
    Gelu = 150: 116 [Approximate],
}

pub const CUSTOM: i32 = 32;

/// The name of every op, in the order of their codes.
const NAMES: &str = "\
ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE \
EMBEDDING_LOOKUP FLOOR FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D \
LOCAL_RESPONSE_NORMALIZATION LOGISTIC LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1 RELU6 \
RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH SVDF TANH CONCAT_EMBEDDINGS SKIP_GRAM CALL \
CUSTOM EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN GATHER BATCH_TO_SPACE_ND \
SPACE_TO_BATCH_ND TRANSPOSE MEAN SUB DIV SQUEEZE UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE \
BIDIRECTIONAL_SEQUENCE_RNN EXP TOPK_V2 SPLIT LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM \
CAST PRELU MAXIMUM ARG_MAX MINIMUM LESS NEG PADV2 GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE \
SIN TRANSPOSE_CONV SPARSE_TO_DENSE TILE EXPAND_DIMS EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW \
ARG_MIN FAKE_QUANT REDUCE_PROD REDUCE_MAX PACK LOGICAL_OR ONE_HOT LOGICAL_AND LOGICAL_NOT UNPACK \
REDUCE_MIN FLOOR_DIV REDUCE_ANY SQUARE ZEROS_LIKE FILL FLOOR_MOD RANGE RESIZE_NEAREST_NEIGHBOR \
LEAKY_RELU SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL REVERSE_V2 ADD_N GATHER_ND COS \
WHERE RANK ELU REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND HARD_SWISH IF WHILE \
NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM \
BATCH_MATMUL PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D CONV_3D IMAG \
REAL COMPLEX_ABS HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL \
CONV_3D_TRANSPOSE VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE BROADCAST_ARGS RANDOM_STANDARD_NORMAL \
BUCKETIZE RANDOM_UNIFORM MULTINOMIAL GELU DYNAMIC_UPDATE_SLICE RELU_0_TO_1 UNSORTED_SEGMENT_PROD \
UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM ATAN2 UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR \
RIGHT_SHIFT";

pub fn name_of_code(code: i32) -> Option<&'static str> {
    NAMES.split(' ').nth(usize::try_from(code).ok()?)
}

impl Builtin {
    pub fn name(self) -> &'static str {
        name_of_code(self.code()).expect("every declared code has a name")
    }

    /// For the ops that have a filter and a bias: which operand is their input, which their bias,
    /// and which axis of the filter (always operand 1) counts output channels.
    pub fn weighted(self) -> Option<Weighted> {
        let (input, bias, channel_axis) = match self {
            Self::Conv2D | Self::FullyConnected => (0, 2, 0),
            Self::DepthwiseConv2D => (0, 2, 3),
            Self::TransposeConv => (2, 3, 0),
            _ => return None,
        };
        Some(Weighted {
            input,
            bias,
            channel_axis,
        })
    }
}

#[derive(Clone, Copy)]
pub struct Weighted {
    pub input: usize,
    pub bias: usize,
    pub channel_axis: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    Activation,
    AlignCorners,
    Alpha,
    Approximate,
    AsymmetricInputs,
    Axis,
    BatchDims,
    BeginMask,
    Beta,
    Body,
    CellClip,
    Condition,
    Count,
    Deprecated,
    DepthMultiplier,
    Diagonal,
    DilationHeight,
    DilationWidth,
    EllipsisMask,
    EndMask,
    FilterHeight,
    FilterWidth,
    HalfPixel,
    KeepDims,
    NewAxisMask,
    OutputType,
    Padding,
    ProjectionClip,
    RelativeEnd,
    ShrinkMask,
    ShuffledWeights,
    /// An LSTM's activation, which is not applied to its result.
    Squash,
    StrideHeight,
    StrideWidth,
    TimeMajor,
    TransposeFirst,
    TransposeSecond,
}

impl Field {
    /// Flags and enums take one byte; numbers take four.
    pub fn is_byte(self) -> bool {
        matches!(
            self,
            Self::Activation
                | Self::AlignCorners
                | Self::Approximate
                | Self::AsymmetricInputs
                | Self::Diagonal
                | Self::HalfPixel
                | Self::KeepDims
                | Self::OutputType
                | Self::Padding
                | Self::RelativeEnd
                | Self::ShuffledWeights
                | Self::Squash
                | Self::TimeMajor
                | Self::TransposeFirst
                | Self::TransposeSecond
        )
    }

    pub fn default(self) -> i32 {
        matches!(self, Self::DilationHeight | Self::DilationWidth).into()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Padding {
    Same = 0,
    Valid = 1,
}

/// The fused activations that every runtime honours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    None = 0,
    Relu = 1,
    ReluN1To1 = 2,
    Relu6 = 3,
}

/// The fields of an option table that differ from their defaults. Floats are held as their bits.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Options(Vec<(Field, i32)>);

impl Options {
    pub fn set(&mut self, field: Field, value: i32) {
        self.0.retain(|&(other, _)| other != field);
        if value != field.default() {
            self.0.push((field, value));
        }
    }

    pub fn with(mut self, field: Field, value: i32) -> Self {
        self.set(field, value);
        self
    }

    pub fn with_float(self, field: Field, value: f32) -> Self {
        self.with(field, value.to_bits() as i32)
    }

    pub fn get(&self, field: Field) -> i32 {
        let found = self.0.iter().find(|&&(other, _)| other == field);
        found.map_or(field.default(), |&(_, value)| value)
    }

    pub fn flag(&self, field: Field) -> bool {
        self.get(field) != 0
    }

    pub fn float(&self, field: Field) -> f32 {
        f32::from_bits(self.get(field) as u32)
    }

    pub fn activation(&self) -> Result<Activation> {
        Ok(match self.get(Field::Activation) {
            0 => Activation::None,
            1 => Activation::Relu,
            2 => Activation::ReluN1To1,
            3 => Activation::Relu6,
            code => bail!("the fused activation {code} is not supported"),
        })
    }
}
