//! The two quantizations that shrink only the weights, and so need no samples.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::Result;
use half::f16;

use super::Plan;
use super::values::{Range, filter_scales, per_channel};
use crate::formats::tflite::format::{Builtin, Field, Model, Operator, Tensor, Type};

/// The operator's filter or embedding table, if it has a constant one: its position and tensor.
pub(super) fn weight_of(model: &Model, operator: &Operator) -> Option<(usize, usize)> {
    let position = match operator.kind {
        Builtin::Gather => 0,
        kind => kind.weighted().map(|_| 1)?,
    };
    let index = operator.input(position)?;
    model.tensors[index]
        .is_constant()
        .then_some((position, index))
}

/// Stores weights as fp16, each with a DEQUANTIZE that runtimes do once, on loading.
pub fn half(float: &Model, plan: &Plan) -> Result<Model> {
    let mut model = float.clone();
    model.operators.clear();
    for (operator, &chosen) in float.operators.iter().zip(&plan.quantized) {
        // A shared weight is no constant any more once its first user has been here.
        let (true, Some((_, index))) = (chosen, weight_of(&model, operator)) else {
            continue;
        };
        let weight = &float.tensors[index];
        let values: Vec<_> = weight.floats()?.into_iter().map(f16::from_f32).collect();
        if values.iter().all(|value| value.is_finite()) {
            let stored = Tensor::new(&weight.name, Type::FLOAT16, &weight.shape);
            let stored = model.add(stored.holding(&values));
            model.tensors[index].data = None;
            let widen = Operator::new(Builtin::Dequantize, &[stored], index, &operator.layer);
            model.operators.push(widen);
        }
    }
    model.operators.extend_from_slice(&float.operators);
    Ok(model)
}

/// Stores weights as int8, which the kernels read directly. Activations stay float.
pub fn dynamic(float: &Model, plan: &Plan, dense_per_channel: bool) -> Result<Model> {
    let mut model = float.clone();
    model.operators.clear();
    let mut twins = HashMap::new();
    for (operator, &chosen) in float.operators.iter().zip(&plan.quantized) {
        let mut operator = operator.clone();
        let (true, Some((position, index))) = (chosen, weight_of(float, &operator)) else {
            model.operators.push(operator);
            continue;
        };
        let weight = &float.tensors[index];
        let axis = operator.kind.weighted().map(|layout| layout.channel_axis);
        let twin = match twins.entry(index) {
            Entry::Occupied(entry) => *entry.get(),
            Entry::Vacant(entry) => *entry.insert(model.add(match axis {
                Some(axis) => {
                    let mut scales = filter_scales(operator.kind, weight, dense_per_channel)?;
                    // TensorFlow Lite 2.14 takes equal scales for one, which it then reads as 0.
                    if scales.len() > 1 && scales.iter().all(|&scale| scale == scales[0]) {
                        scales[0] = scales[0].next_up();
                    }
                    per_channel(weight, Type::INT8, scales, axis)?
                }
                None => Range::of(&weight.floats()?).grid(0.0).tensor(weight)?,
            })),
        };
        operator.inputs[position] = Some(twin);
        if axis.is_some() {
            operator.options.set(Field::AsymmetricInputs, 1);
            model.operators.push(operator);
            continue;
        }
        // The rows come out of the table as int8.
        let output = operator.outputs[0];
        operator.outputs[0] = model.add(Tensor {
            kind: Type::INT8,
            quantization: model.tensors[twin].quantization.clone(),
            ..float.tensors[output].clone()
        });
        let widen = Operator::new(
            Builtin::Dequantize,
            &operator.outputs,
            output,
            &operator.layer,
        );
        model.operators.extend([operator, widen]);
    }
    Ok(model)
}
