//! Rewrites the operators of a plan to run in int8, with conversions wherever they meet float ones.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};

use super::plan::shares_grid;
use super::values::{Grid, Range, filter_scales, per_channel};
use super::{Plan, Recipe};
use crate::formats::tflite::format::{Builtin, Model, Operator, Type};

/// Kernels rescale their result by less than 256, and HARD_SWISH by less than 128.
const LARGEST_RESCALE: f32 = 120.0;
/// Leaves half of an int32 for the sum of products.
const LARGEST_BIAS: f32 = (1 << 30) as f32;

/// The last `states` inputs and outputs are state. As int8, each pair gets one scale and zero point.
pub fn int8(recipe: &Recipe, plan: &Plan, states: usize) -> Result<Model> {
    let (float, ranges) = (&recipe.float, &recipe.ranges);
    let mut quantizer = Quantizer {
        model: float.clone(),
        ranges: ranges.to_vec(),
        twins: vec![Vec::new(); float.tensors.len()],
        is_int8: vec![false; float.tensors.len()],
        filters: HashMap::new(),
        dense_per_channel: recipe.dense_per_channel,
        layer: "",
    };
    quantizer.model.operators.clear();
    let pairs = float.outputs.iter().rev().zip(float.inputs.iter().rev());
    let pairs = pairs.take(if plan.int8_inputs { states } else { 0 });
    let state_inputs: HashMap<_, _> = pairs.map(|(a, b)| (a.tensor, b.tensor)).collect();
    for (&output, &input) in &state_inputs {
        quantizer.ranges[input] = ranges[input].union(ranges[output]);
    }
    quantizer.narrow_clipped_ranges(float, plan);
    quantizer.widen_step_ranges(float);
    quantizer.widen_carried_ranges(float);
    quantizer.widen_joined_ranges(float, plan);
    if plan.int8_inputs {
        quantizer.take_int8_inputs(float, plan)?;
    }
    let int8_inputs = quantizer.is_int8.clone();

    // Within a loop that carries int8, the float tensors that its body sees.
    let mut entered = None;
    for (operator, &quantized) in float.operators.iter().zip(&plan.quantized) {
        quantizer.layer = &operator.layer;
        let mut operator = operator.clone();
        match (operator.kind, quantized) {
            (Builtin::Enter, true) => {
                let seen = entered.insert(operator.outputs.clone());
                quantizer.quantize_carried(&mut operator, seen)?
            }
            (Builtin::While, _) => match entered.take() {
                Some(seen) => quantizer.quantize_carried(&mut operator, &seen)?,
                None => quantizer.keep_float(&mut operator),
            },
            (_, true) => quantizer.quantize(&mut operator)?,
            (_, false) => quantizer.keep_float(&mut operator),
        }
        quantizer.model.operators.push(operator);
    }

    for (index, output) in float.outputs.iter().enumerate() {
        let state = state_inputs.get(&output.tensor).copied();
        if !plan.int8_outputs[index] || state.is_some_and(|input| !int8_inputs[input]) {
            quantizer.provide_float(output.tensor);
        } else {
            let grid = quantizer.grid_of(state.unwrap_or(output.tensor))?;
            quantizer.model.outputs[index].tensor = quantizer.on_grid(output.tensor, grid)?;
        }
    }
    Ok(quantizer.model)
}

struct Quantizer<'a> {
    /// Starts with the float model's tensors, whose indices the other fields use.
    model: Model,
    ranges: Vec<Range>,
    /// The int8 forms of each float tensor. If it is computed in int8, that form is first.
    twins: Vec<Vec<(Grid, usize)>>,
    /// Whether a tensor exists only as int8 so far.
    is_int8: Vec<bool>,
    /// Each float filter's finest scales, and its int8 form with those.
    filters: HashMap<usize, (Vec<f32>, usize)>,
    dense_per_channel: bool,
    layer: &'a str,
}

impl Quantizer<'_> {
    /// What a ReLU or a maximum is about to drop needs no room in the tensor that it reads.
    fn narrow_clipped_ranges(&mut self, float: &Model, plan: &Plan) {
        use Builtin::*;
        let mut uses = float.uses();
        float.inputs.iter().for_each(|it| uses[it.tensor] += 1);
        for (operator, &quantized) in float.operators.iter().zip(&plan.quantized).rev() {
            if let (Relu | Relu6 | MaxPool2D | Reshape | Transpose, Some(input)) =
                (operator.kind, operator.input(0))
                && quantized
                && uses[input] == 1
            {
                self.ranges[input] = self.ranges[operator.outputs[0]];
            }
        }
    }

    /// Gives one range to all inputs of a shared filter, so that time steps share their bias too.
    fn widen_step_ranges(&mut self, float: &Model) {
        let filter_and_input = |operator: &Operator| {
            let input = operator.input(operator.kind.weighted()?.input)?;
            Some((operator.input(1)?, input))
        };
        let pairs = float.operators.iter().filter_map(filter_and_input);
        let mut joint: HashMap<usize, Range> = HashMap::new();
        for (filter, input) in pairs.clone() {
            let range = joint.entry(filter).or_default();
            *range = range.union(self.ranges[input]);
        }
        for (filter, input) in pairs {
            self.ranges[input] = self.ranges[input].union(joint[&filter]);
        }
    }

    /// A loop's body sees each value in the range that it also leaves it in.
    fn widen_carried_ranges(&mut self, float: &Model) {
        for range in float.loops() {
            let [enter, end] = [range.start(), range.end()].map(|&at| &float.operators[at]);
            for (&seen, next) in enter.outputs.iter().zip(end.operands()) {
                let both = self.ranges[seen].union(self.ranges[next]);
                (self.ranges[seen], self.ranges[next]) = (both, both);
            }
        }
    }

    /// For either end of a loop. Each value has the grid that the body has `seen` it on.
    fn quantize_carried(&mut self, operator: &mut Operator, seen: &[usize]) -> Result<()> {
        let pairs = operator
            .inputs
            .iter_mut()
            .flatten()
            .zip(&mut operator.outputs);
        for ((input, output), &seen) in pairs.zip(seen) {
            if self.model.tensors[seen].kind == Type::FLOAT32 {
                let grid = self.grid_of(seen)?;
                self.is_int8[*output] = true;
                (*input, *output) = (self.on_grid(*input, grid)?, self.add_twin(*output, grid)?);
            }
        }
        Ok(())
    }

    /// Gives the parts of a concatenation its range, so that they need no rescaling.
    fn widen_joined_ranges(&mut self, float: &Model, plan: &Plan) {
        let uses = float.uses();
        for (operator, &quantized) in float.operators.iter().zip(&plan.quantized).rev() {
            if quantized && operator.kind == Builtin::Concatenation {
                for part in operator.operands().filter(|&part| uses[part] == 1) {
                    self.ranges[part] = self.ranges[part].union(self.ranges[operator.outputs[0]]);
                }
            }
        }
    }

    /// An input that stays partly in float, as ids and masks do, is left as it is.
    fn take_int8_inputs(&mut self, float: &Model, plan: &Plan) -> Result<()> {
        let mut read_as_float = vec![false; float.tensors.len()];
        for (operator, &quantized) in float.operators.iter().zip(&plan.quantized) {
            if !quantized && operator.kind != Builtin::Shape {
                operator.operands().for_each(|x| read_as_float[x] = true);
            }
        }
        for (index, input) in float.inputs.iter().enumerate() {
            if !read_as_float[input.tensor] {
                let grid = self.grid_of(input.tensor)?;
                self.model.inputs[index].tensor = self.add_twin(input.tensor, grid)?;
                self.is_int8[input.tensor] = true;
            }
        }
        Ok(())
    }

    fn add_twin(&mut self, float: usize, grid: Grid) -> Result<usize> {
        let twin = self.model.add(grid.tensor(&self.model.tensors[float])?);
        self.twins[float].push((grid, twin));
        Ok(twin)
    }

    fn provide_float(&mut self, tensor: usize) {
        if std::mem::take(&mut self.is_int8[tensor]) {
            let (_, twin) = self.twins[tensor][0];
            let operator = Operator::new(Builtin::Dequantize, &[twin], tensor, self.layer);
            self.model.operators.push(operator);
        }
    }

    fn keep_float(&mut self, operator: &mut Operator) {
        for input in operator.inputs.iter_mut().flatten() {
            match self.twins[*input].first() {
                Some(&(_, twin)) if operator.kind == Builtin::Shape => *input = twin,
                _ => self.provide_float(*input),
            }
        }
    }

    /// The grid that a tensor already has, or else the one that fits it best.
    fn grid_of(&self, float: usize) -> Result<Grid> {
        let tensor = &self.model.tensors[float];
        Ok(match self.twins[float].first() {
            _ if tensor.is_constant() => Range::of(&tensor.floats()?).grid(0.0),
            Some(&(grid, _)) => grid,
            None => self.ranges[float].grid(0.0),
        })
    }

    /// The int8 form of a tensor with this grid.
    fn on_grid(&mut self, float: usize, grid: Grid) -> Result<usize> {
        let twins = &self.twins[float];
        if let Some(&(_, twin)) = twins.iter().find(|(other, _)| *other == grid) {
            return Ok(twin);
        }
        let source = if self.is_int8[float] {
            twins[0].1
        } else {
            float
        };
        let twin = self.add_twin(float, grid)?;
        if !self.model.tensors[float].is_constant() {
            let operator = Operator::new(Builtin::Quantize, &[source], twin, self.layer);
            self.model.operators.push(operator);
        }
        Ok(twin)
    }

    fn quantize(&mut self, operator: &mut Operator) -> Result<()> {
        let output = operator.outputs[0];
        let grid = match operator.kind.weighted() {
            Some(_) => self.quantize_weighted(operator)?,
            None => self.quantize_operands(operator)?,
        };
        operator.outputs[0] = self.add_twin(output, grid)?;
        self.is_int8[output] = true;
        Ok(())
    }

    /// Replaces the operands with int8 ones, and returns the grid of the result.
    fn quantize_operands(&mut self, operator: &mut Operator) -> Result<Grid> {
        let is_float = |&tensor: &usize| self.model.tensors[tensor].kind == Type::FLOAT32;
        let operands = operator.operands().filter(is_float);
        let grids = operands.map(|operand| self.grid_of(operand));
        let grids = grids.collect::<Result<Vec<_>>>()?;
        let scales = grids.iter().map(|grid| grid.scale);
        let range = self.ranges[operator.outputs[0]];
        let fixed = |scale, zero| Grid { scale, zero };
        let result = match operator.kind {
            Builtin::Softmax | Builtin::Logistic => fixed(1.0 / 256.0, -128),
            Builtin::Tanh => fixed(1.0 / 128.0, 0),
            Builtin::Mul => range.grid(scales.product::<f32>() / LARGEST_RESCALE),
            Builtin::Concatenation | Builtin::Maximum | Builtin::Minimum => {
                // Whatever lies outside the result's range is clipped to it without harm.
                let agree = grids.iter().all(|&grid| grid == grids[0]);
                if agree { grids[0] } else { range.grid(0.0) }
            }
            kind if shares_grid(kind) => grids[0],
            _ => range.grid(scales.fold(0.0, f32::max) / LARGEST_RESCALE),
        };
        let mut own_grids = grids.into_iter();
        for input in operator.inputs.iter_mut().flatten() {
            if self.model.tensors[*input].kind == Type::FLOAT32 {
                let own = own_grids.next().filter(|_| !shares_grid(operator.kind));
                *input = self.on_grid(*input, own.unwrap_or(result))?;
            }
        }
        Ok(result)
    }

    /// As `quantize_operands`, for an input, a filter and a bias.
    fn quantize_weighted(&mut self, operator: &mut Operator) -> Result<Grid> {
        let layout = operator.kind.weighted().context("the op has no weights")?;
        let positions = [layout.input, 1, layout.bias];
        let [Some(input), Some(filter), Some(bias)] = positions.map(|at| operator.input(at)) else {
            bail!("a {} lacks an operand", operator.kind.name());
        };
        let grid = self.grid_of(input)?;
        let (weights, axis) = (self.model.tensors[filter].clone(), layout.channel_axis);
        let add_filter = |model: &mut Model, scales: &[f32]| -> Result<usize> {
            Ok(model.add(per_channel(&weights, Type::INT8, scales.to_vec(), axis)?))
        };
        if !self.filters.contains_key(&filter) {
            let scales = filter_scales(operator.kind, &weights, self.dense_per_channel)?;
            let twin = add_filter(&mut self.model, &scales)?;
            self.filters.insert(filter, (scales, twin));
        }
        let (finest, mut filter) = self.filters[&filter].clone();

        // A large bias over tiny weights would overflow its int32, so it coarsens their scale.
        let biases = self.model.tensors[bias].floats()?;
        let mut scales = finest.clone();
        for (channel, bias) in biases.iter().enumerate() {
            let scale = &mut scales[channel % finest.len()];
            *scale = scale.max(bias.abs() / grid.scale / LARGEST_BIAS);
        }
        if scales != finest {
            filter = add_filter(&mut self.model, &scales)?;
        }
        let products: Vec<_> = scales.iter().map(|scale| scale * grid.scale).collect();
        let largest = products.iter().copied().fold(0.0, f32::max);
        let bias = per_channel(&self.model.tensors[bias], Type::INT32, products, 0)?;

        let twins = [self.on_grid(input, grid)?, filter, self.model.add(bias)];
        for (position, twin) in positions.into_iter().zip(twins) {
            operator.inputs[position] = Some(twin);
        }
        Ok(self.ranges[operator.outputs[0]].grid(largest / LARGEST_RESCALE))
    }
}
