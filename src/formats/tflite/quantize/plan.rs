//! Decides which operators are quantized, and says why the others are not.

use std::collections::{HashMap, HashSet};

use super::Range;
use super::weights::weight_of;
use crate::formats::tflite::format::{Builtin, Model, Operator, Type};

/// Micro's int8 SOFTMAX aborts when this many classes are about equally likely.
const MANY_CLASSES: usize = 512;

#[derive(Clone)]
pub struct Plan {
    /// For each operator.
    pub(super) quantized: Vec<bool>,
    pub(super) int8_inputs: bool,
    /// For each output.
    pub(super) int8_outputs: Vec<bool>,
    /// The layers that keep float operators, each with the reason.
    pub float_layers: Vec<(String, String)>,
}

/// Why a layer's operators stay float.
struct Hold {
    reason: String,
    /// Whether its convolutions and dense products stay float too.
    whole: bool,
}

type Holds<'a> = HashMap<&'a str, Hold>;

impl Plan {
    /// For fp16 weights, or with `as_int8`, for dynamic-range quantization.
    pub fn for_weights(model: &Model, as_int8: bool, kept: &dyn Fn(&str) -> bool) -> Self {
        let mut holds = whole_holds(model, kept, as_int8);
        let has_weight = |operator| weight_of(model, operator).is_some();
        for operator in &model.operators {
            if as_int8 && operator.kind == Builtin::TransposeConv {
                let reason = "not every runtime has a dynamic-range TRANSPOSE_CONV";
                hold(&mut holds, operator, reason, true);
            }
        }
        let operators = model.operators.iter();
        let quantized = operators.map(|op| has_weight(op) && !holds.contains_key(&*op.layer));
        Self::new(model, quantized.collect(), &holds, has_weight)
    }

    /// `ranges` holds one for each tensor. `unscaled` are the operators that read or give values
    /// that do not fit one int8 scale. With `int8_ends`, the other inputs and outputs are int8.
    pub fn for_int8(
        model: &Model,
        ranges: &[Range],
        unscaled: &[usize],
        int8_ends: bool,
        kept: &dyn Fn(&str) -> bool,
    ) -> Self {
        let mut holds = whole_holds(model, kept, true);
        for &index in unscaled {
            let reason = "the unscaled values do not fit one int8 scale";
            hold(&mut holds, &model.operators[index], reason, false);
        }
        let exact = feeds_integers(model);
        let on_floats = |operator: &Operator| {
            let is_float = |tensor: usize| model.tensors[tensor].kind == Type::FLOAT32;
            operator.kind != Builtin::Shape && operator.operands().any(is_float)
        };
        for (operator, &exact) in model.operators.iter().zip(&exact) {
            let mut tensors = operator.operands().chain(operator.outputs.iter().copied());
            if exact && on_floats(operator) {
                hold(
                    &mut holds,
                    operator,
                    "it handles ids, which must stay exact",
                    false,
                );
            } else if !has_int8_kernel(model, operator) && on_floats(operator) {
                let reason = format!("{} is not done in int8", operator.kind.name());
                hold(&mut holds, operator, &reason, false);
            } else if tensors.any(|tensor| !ranges[tensor].width().is_finite()) {
                hold(&mut holds, operator, "its values are not all finite", true);
            }
        }
        let able = model.operators.iter().zip(exact).map(|(operator, exact)| {
            let held = holds.get(&*operator.layer);
            let held = held.is_some_and(|hold| hold.whole || weight_of(model, operator).is_none());
            on_floats(operator) && !exact && !held
        });
        let able: Vec<_> = able.collect();
        let is_unscaled = |output| unscaled.iter().any(|&it| only_moves(model, it, output));
        let outputs = model.output_tensors().into_iter();
        let int8_outputs: Vec<_> = outputs.map(|y| int8_ends && !is_unscaled(y)).collect();
        let float_outputs = int8_outputs.iter().map(|int8| !int8 && !holds.is_empty());
        let quantized = worthwhile(model, &able, &Vec::from_iter(float_outputs));
        Self {
            int8_inputs: int8_ends,
            int8_outputs,
            ..Self::new(model, quantized, &holds, on_floats)
        }
    }

    fn new<'a>(
        model: &'a Model,
        quantized: Vec<bool>,
        holds: &Holds,
        matters: impl Fn(&'a Operator) -> bool,
    ) -> Self {
        let mut listed = HashSet::new();
        let mut float_layers = Vec::new();
        for (operator, &quantized) in model.operators.iter().zip(&quantized) {
            if !quantized && matters(operator) && listed.insert(&operator.layer) {
                let hold = holds.get(&*operator.layer);
                let reason = hold.map_or("the layers around it are float", |hold| &hold.reason);
                float_layers.push((operator.layer.clone(), reason.to_owned()));
            }
        }
        Self {
            quantized,
            int8_inputs: false,
            int8_outputs: vec![false; model.outputs.len()],
            float_layers,
        }
    }

    /// This plan for the chosen layers only, and with float inputs and outputs.
    pub fn only(&self, model: &Model, chosen: impl Fn(&str) -> bool) -> Self {
        let mut plan = self.clone();
        plan.int8_inputs = false;
        plan.int8_outputs.fill(false);
        for (quantized, operator) in plan.quantized.iter_mut().zip(&model.operators) {
            *quantized &= chosen(&operator.layer);
        }
        plan
    }
}

fn hold<'a>(holds: &mut Holds<'a>, operator: &'a Operator, reason: &str, whole: bool) {
    let entry = holds.entry(&operator.layer).or_insert_with(|| Hold {
        reason: reason.to_owned(),
        whole,
    });
    entry.whole |= whole;
}

fn whole_holds<'a>(model: &'a Model, kept: &dyn Fn(&str) -> bool, as_int8: bool) -> Holds<'a> {
    let mut holds = Holds::new();
    for operator in &model.operators {
        if kept(&operator.layer) {
            hold(&mut holds, operator, "--keep-float names it", true);
        } else if as_int8 && operator.kind == Builtin::Log {
            hold(
                &mut holds,
                operator,
                "its LOG would magnify small errors",
                true,
            );
        }
    }
    holds
}

/// Whether `tensor` is the result of this operator, at most in another order.
fn only_moves(model: &Model, operator: usize, mut tensor: usize) -> bool {
    for later in model.operators[operator + 1..].iter().rev() {
        if later.outputs == [tensor] && matches!(later.kind, Builtin::Reshape | Builtin::Transpose)
        {
            tensor = later.input(0).unwrap_or(tensor);
        }
    }
    model.operators[operator].outputs == [tensor]
}

/// For each operator, whether its result becomes integers, as an embedding's ids do.
fn feeds_integers(model: &Model) -> Vec<bool> {
    let casts = model.operators.iter().filter(|op| op.kind == Builtin::Cast);
    let results = casts.map(|cast| cast.outputs[0]);
    let integers = results.filter(|&tensor| model.tensors[tensor].kind == Type::INT32);
    model.operators_for(&integers.collect::<Vec<_>>())
}

/// Whether both LiteRT and TFLite Micro run the operator well in int8. Micro has no GELU at all.
fn has_int8_kernel(model: &Model, operator: &Operator) -> bool {
    use Builtin::*;
    match operator.kind {
        Conv2D | DepthwiseConv2D | FullyConnected | TransposeConv => {
            weight_of(model, operator).is_some()
        }
        Softmax => model.tensors[operator.outputs[0]].shape.last() < Some(&MANY_CLASSES),
        Add | Sub | Mul | Mean | Sum | Relu | LeakyRelu | Elu | HardSwish | Gelu | Logistic
        | Tanh | Enter | While => true,
        kind => shares_grid(kind),
    }
}

/// Whether the op's int8 kernel needs one scale and zero point for its inputs and output. RELU6
/// does so in Micro only.
pub(super) fn shares_grid(kind: Builtin) -> bool {
    use Builtin::*;
    matches!(
        kind,
        AveragePool2D
            | BroadcastTo
            | Concatenation
            | Gather
            | MaxPool2D
            | Maximum
            | Minimum
            | Pad
            | PadV2
            | ReduceMax
            | Relu6
            | Reshape
            | ResizeBilinear
            | ResizeNearestNeighbor
            | Slice
            | StridedSlice
            | Transpose
    )
}

/// Of the operators that are `able` to run in int8: those with weights, those that only lead to
/// int8 operators, and those that continue from one. Rounding any other would gain nothing.
fn worthwhile(model: &Model, able: &[bool], float_outputs: &[bool]) -> Vec<bool> {
    let mut quantized = vec![false; able.len()];
    let mut read_as_float = vec![false; model.tensors.len()];
    for (output, &is_float) in model.outputs.iter().zip(float_outputs) {
        read_as_float[output.tensor] = is_float;
    }
    for (index, operator) in model.operators.iter().enumerate().rev() {
        let has_weight = weight_of(model, operator).is_some();
        quantized[index] = able[index] && (has_weight || !read_as_float[operator.outputs[0]]);
        if !quantized[index] && operator.kind != Builtin::Shape {
            operator.operands().for_each(|x| read_as_float[x] = true);
        }
    }
    let mut is_int8 = vec![false; model.tensors.len()];
    for (index, operator) in model.operators.iter().enumerate() {
        quantized[index] |= able[index] && operator.operands().any(|x| is_int8[x]);
        is_int8[operator.outputs[0]] = quantized[index];
    }
    quantized
}
