//! Folds biases, batch norms, scalings and ReLUs into the operator beside them.

use std::collections::HashMap;

use anyhow::Result;

use crate::formats::interface::SCALING;
use crate::formats::tflite::format::{Activation, Builtin, Field, Model, Operator, Tensor};

pub fn fuse(model: &mut Model) -> Result<()> {
    let uses = model.uses();
    let mut fuser = Fuser {
        tensors: &mut model.tensors,
        uses,
    };
    let mut kept: Vec<Operator> = Vec::new();
    let mut producers = HashMap::new();
    for mut operator in std::mem::take(&mut model.operators) {
        let input = operator.input(operator.kind.weighted().map_or(0, |op| op.input));
        let producer = input
            .filter(|&tensor| fuser.uses[tensor] == 1)
            .and_then(|tensor| producers.get(&tensor).copied())
            .filter(|&index: &usize| !kept[index].options.flag(Field::Activation));
        if let Some(index) = producer {
            if fuser.absorb_next(&mut kept[index], &operator)? {
                kept[index].outputs = operator.outputs;
                producers.insert(kept[index].outputs[0], index);
                continue;
            }
            fuser.absorb_scaling(&kept[index], &mut operator)?;
        }
        producers.insert(operator.outputs[0], kept.len());
        kept.push(operator);
    }
    model.operators = kept;
    model.remove_unused_operators();
    Ok(())
}

struct Fuser<'a> {
    tensors: &'a mut [Tensor],
    uses: Vec<usize>,
}

impl Fuser<'_> {
    /// Makes `first` do the work of `next` too, if it can.
    fn absorb_next(&mut self, first: &mut Operator, next: &Operator) -> Result<bool> {
        use Builtin::*;
        if let (Conv2D | DepthwiseConv2D | FullyConnected | Add | Sub | Mul, Relu | Relu6) =
            (first.kind, next.kind)
        {
            let activation = match next.kind {
                Relu => Activation::Relu,
                _ => Activation::Relu6,
            };
            first.options.set(Field::Activation, activation as i32);
            return Ok(true);
        }
        let (Some(layout), Add | Sub | Mul) = (first.kind.weighted(), next.kind) else {
            return Ok(false);
        };
        // int8 may have to leave an output's change of units in float.
        if next.layer.ends_with(SCALING) {
            return Ok(false);
        }
        let (Some(bias), Some(values)) = (first.input(layout.bias), self.per_channel(next)?) else {
            return Ok(false);
        };
        let value = |channel: usize| values[channel % values.len()];
        if next.kind == Mul && !self.scale_filter(first, value)? {
            return Ok(false);
        }
        // Each operator still has a bias tensor of its own.
        self.update(bias, 0, |bias, channel| match next.kind {
            Add => bias + value(channel),
            Sub => bias - value(channel),
            _ => bias * value(channel),
        })?;
        Ok(true)
    }

    /// Moves a multiplication by one number into the filter of the operator that reads its result.
    fn absorb_scaling(&mut self, scaling: &Operator, next: &mut Operator) -> Result<()> {
        if let (Builtin::Mul, Some(layout)) = (scaling.kind, next.kind.weighted())
            && let Some(&[factor]) = self.per_channel(scaling)?.as_deref()
            && self.scale_filter(next, |_| factor)?
        {
            next.inputs[layout.input] = scaling.inputs[0];
        }
        Ok(())
    }

    /// The second operand, if it is a constant with one value, or one per index of the last axis.
    fn per_channel(&self, operator: &Operator) -> Result<Option<Vec<f32>>> {
        let (Some(x), Some(constant)) = (operator.input(0), operator.input(1)) else {
            return Ok(None);
        };
        let (x, constant) = (&self.tensors[x], &self.tensors[constant]);
        let fits = constant.shape.len() <= 1 && x.shape.ends_with(&constant.shape);
        (fits && constant.is_constant())
            .then(|| constant.floats())
            .transpose()
    }

    /// Scales each output channel's weights, unless they are computed or other operators share them.
    fn scale_filter(&mut self, op: &Operator, factor: impl Fn(usize) -> f32) -> Result<bool> {
        let (Some(layout), Some(filter)) = (op.kind.weighted(), op.input(1)) else {
            return Ok(false);
        };
        let own = self.uses[filter] == 1 && self.tensors[filter].is_constant();
        if own {
            let scaled = |weight, channel| weight * factor(channel);
            self.update(filter, layout.channel_axis, scaled)?;
        }
        Ok(own)
    }

    /// Replaces each value of a constant, given the value and its index along `axis`.
    fn update(&mut self, index: usize, axis: usize, new: impl Fn(f32, usize) -> f32) -> Result<()> {
        let tensor = &mut self.tensors[index];
        let mut values = tensor.floats()?;
        for (value, channel) in values.iter_mut().zip(tensor.indices_along(axis)) {
            *value = new(*value, channel);
        }
        *tensor = tensor.clone().holding(&values);
        Ok(())
    }
}
