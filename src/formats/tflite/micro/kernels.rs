//! Which operators Micro has a right kernel for. `tests/python/test_micro_ops.py` tries each op and
//! type in a current release and in one of February 2024.

use crate::formats::tflite::format::{Builtin, Field, Model, Operator, Tensor, Type};

/// Micro joins at most this many tensors at once.
pub const MOST_JOINED: usize = 10;
/// Older releases write past the end of an array when they reduce more axes at once.
pub const MOST_REDUCED_AXES: usize = 2;

/// What stops every release, and what stops only the older ones.
pub fn obstacles(model: &Model) -> [Vec<String>; 2] {
    let mut lists = [Vec::new(), Vec::new()];
    for operator in &model.operators {
        let found = [false, true].map(|older| obstacle(model, operator, older));
        let mut pairs = found.into_iter().zip(&mut lists);
        if let Some((obstacle, list)) = pairs.find_map(|(found, list)| Some((found?, list)))
            && !list.contains(&obstacle)
        {
            list.push(obstacle);
        }
    }
    lists
}

fn obstacle(model: &Model, operator: &Operator, older: bool) -> Option<String> {
    use Builtin::*;
    let (kind, name) = (operator.kind, model.op_name(operator.kind));
    let operand = |position| operator.input(position).map(|index| &model.tensors[index]);
    let input = operand(match kind {
        Split | EmbeddingLookup | Fill | SelectV2 => 1,
        _ => kind.weighted().map_or(0, |layout| layout.input),
    })?;
    let (second, output) = (operand(1), &model.tensors[*operator.outputs.first()?]);
    let (types, int8) = (input_types(kind, older), input.kind == Type::INT8);
    let scales = |x: &Tensor| x.quantization.as_ref().map_or(0, |it| it.scales.len());
    let has_activation = operator.options.flag(Field::Activation);
    let lacks = |what: &str| format!("it has no {name}{what}");
    Some(match kind {
        Shape => "it needs fixed shapes".to_owned(),
        _ if types.is_empty() => lacks(""),
        _ if input.kind == Type::FLOAT16 => "it has no fp16 weights".to_owned(),
        _ if !types.contains(&input.kind) => format!("it has no {} {name}", input.kind.name()),
        Cast | Quantize if !converts(kind, input.kind, output.kind) => lacks(&format!(
            " from {} to {}",
            input.kind.name(),
            output.kind.name()
        )),
        Conv2D | DepthwiseConv2D | FullyConnected | TransposeConv | BatchMatMul
            if input.kind == Type::FLOAT32 && second?.kind != Type::FLOAT32 =>
        {
            "it has no dynamic-range kernels".to_owned()
        }
        _ if input.shape.len().max(output.shape.len()) > most_axes(kind, older) => {
            lacks(&format!(" of more than {} axes", most_axes(kind, older)))
        }
        Gather if second?.kind != Type::INT32 => lacks(" with indices other than int32"),
        Concatenation if has_activation => lacks(" with an activation"),
        Concatenation if operator.inputs.len() > MOST_JOINED => {
            lacks(&format!(" of more than {MOST_JOINED} tensors"))
        }
        Relu6 | AveragePool2D | MaxPool2D | Concatenation
            if input.kind != Type::FLOAT32 && input.quantization != output.quantization =>
        {
            format!("its {name} cannot change the scale")
        }
        _ if !older => return None,
        FullyConnected if scales(second?) > 1 => format!("its {name} reads one scale per tensor"),
        Div if int8 && input.quantization != output.quantization => {
            format!("its {name} cannot change the scale")
        }
        TransposeConv if int8 && has_activation => format!("its {name} ignores an activation"),
        ResizeNearestNeighbor if operator.options.flag(Field::HalfPixel) => {
            format!("its {name} ignores half_pixel_centers")
        }
        Mean | Sum | ReduceMax if second?.size() > MOST_REDUCED_AXES => {
            format!("its {name} reduces at most {MOST_REDUCED_AXES} axes")
        }
        _ => return None,
    })
}

/// The types of the values that the op works on.
fn input_types(kind: Builtin, older: bool) -> Vec<Type> {
    use Builtin::*;
    const F32: Type = Type::FLOAT32;
    const I8: Type = Type::INT8;
    const I16: Type = Type::INT16;
    const I32: Type = Type::INT32;
    let (always, lately): (&[Type], &[Type]) = match kind {
        Gelu | Pow | ReluN1To1 | Other(_) => (&[], &[]),
        Lstm => (&[F32, I8, I16], &[]),
        Reverse => (&[], &[F32, I8, I16, I32, Type::UINT8]),
        ReduceMin => (&[], &[F32, I8]),
        Cos | Exp | Floor | Log | Neg | Sin | Sqrt | Square => (&[F32], &[]),
        AddN | Elu | EmbeddingLookup | Gather | HardSwish | L2Normalization | LogSoftmax
        | Prelu | ReduceMax | ResizeBilinear => (&[F32, I8], &[]),
        ExpandDims | Relu | Relu6 | Transpose => (&[F32, I8], &[I16]),
        Abs
        | AveragePool2D
        | BatchMatMul
        | Conv2D
        | DepthwiseConv2D
        | FullyConnected
        | LeakyRelu
        | Logistic
        | MaxPool2D
        | Mean
        | ResizeNearestNeighbor
        | Rsqrt
        | SelectV2
        | Softmax
        | Sum
        | Tanh
        | TransposeConv => (&[F32, I8, I16], &[]),
        Sub => (&[F32, I8, I16], &[I32]),
        Div | Fill | Greater | GreaterEqual | Less | LessEqual => (&[F32, I8, I32], &[]),
        Equal | NotEqual => (&[F32, I8, I32, Type::BOOL], &[]),
        Maximum | Minimum | Pack | Unpack => (&[F32, I8, I32], &[I16]),
        Add | Mul | Pad | PadV2 | Split | SplitV | SquaredDifference => (&[F32, I8, I16, I32], &[]),
        Cast | Concatenation | Slice | StridedSlice => (&[F32, I8, I16, I32, Type::BOOL], &[]),
        Dequantize => (&[I8, I16, Type::UINT8], &[]),
        Quantize => (&[F32, I8, I16, I32, Type::UINT8], &[]),
        BroadcastTo | Enter | Reshape | Shape | Squeeze | While => {
            (&[F32, I8, I16, I32, Type::UINT8, Type::BOOL], &[])
        }
    };
    [always, if older { &[] } else { lately }].concat()
}

fn converts(kind: Builtin, from: Type, to: Type) -> bool {
    match (kind, to) {
        (_, Type::INT8) | (Builtin::Cast, Type::FLOAT32 | Type::INT16 | Type::INT32) => true,
        (Builtin::Quantize, Type::INT16) => from != Type::UINT8,
        (Builtin::Quantize, Type::UINT8) => from == Type::INT8,
        _ => false,
    }
}

fn most_axes(kind: Builtin, older: bool) -> usize {
    use Builtin::*;
    match kind {
        StridedSlice => 4,
        BatchMatMul | BroadcastTo | Pad | PadV2 | Slice | Transpose => 5,
        Equal | Greater | GreaterEqual | Less | LessEqual | NotEqual | SquaredDifference
            if older =>
        {
            4
        }
        Div | Maximum | Mean | Minimum | ReduceMax | SelectV2 | Sum if older => 5,
        _ => 6,
    }
}
