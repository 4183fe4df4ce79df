//! Inputs and outputs whose columns are of unlike size, or far from 0, and so do not fit one int8
//! scale. Their scaling stays float or, for an int8 input, is left to the app.

use anyhow::{Context, Result};
use ndarray::ArrayViewD;

use super::{Int8, Plan, Range};
use crate::formats::interface::SCALING;
use crate::formats::tflite::format::{Builtin, Field, Model, Operator, Preparation, Tensor, Type};

/// One scale for all columns may cost this factor of their resolution.
const MOST_LOSS: f32 = 4.0;

/// Rewrites the start of `model` where that helps, keeps `ranges` in step, and plans the rest.
pub fn arrange(
    model: &mut Model,
    ranges: &mut Vec<Range>,
    int8: Int8,
    kept: &dyn Fn(&str) -> bool,
) -> Result<Plan> {
    let mut lossy = Vec::new();
    for input in 0..model.inputs.len() - int8.calibration.states {
        let front = Front::of(model, input);
        let columns = int8.calibration.column_ranges(front.end(), int8.headroom);
        let product = front.product(model);
        let product = product.filter(|&(index, _)| !kept(&model.operators[index].layer));
        let is_equalized = match product {
            Some(product) => equalize(model, ranges, input, product, &columns)?,
            None => false,
        };
        let factors = front
            .scaling(model)?
            .into_iter()
            .map(|[scale, _]| scale as f32);
        if is_equalized || is_lossy(ranges[front.tensors[0]], factors, ranges[front.end()]) {
            lossy.push(input);
        }
    }
    let of_wide_layers = |model: &Model| {
        Vec::from_iter(
            (0..model.operators.len())
                .filter(|&index| int8.wide_layers.contains(&model.operators[index].layer)),
        )
    };
    if int8.ends {
        let plan = Plan::for_int8(model, ranges, &of_wide_layers(model), true, kept);
        for &input in &lossy {
            let front = Front::of(model, input);
            let mut steps = front.steps.iter();
            if steps.all(|&output| plan.quantized[producer(model, output)]) {
                front.leave_to_app(model, ranges, input)?;
            }
        }
        model.remove_unused_operators();
    }
    let fronts = lossy
        .iter()
        .flat_map(|&input| Front::of(model, input).steps);
    let unscaled = fronts.chain(lossy_output_scalings(model, ranges)?);
    let unscaled: Vec<_> = unscaled
        .map(|output| producer(model, output))
        .chain(of_wide_layers(model))
        .collect();
    Ok(Plan::for_int8(model, ranges, &unscaled, int8.ends, kept))
}

fn producer(model: &Model, tensor: usize) -> usize {
    let found = model.operators.iter().position(|op| op.outputs == [tensor]);
    found.expect("it is an operator's result")
}

/// Whether, after one of these factors, the steps of one range are far from those of the other.
fn is_lossy(before: Range, mut factors: impl Iterator<Item = f32>, after: Range) -> bool {
    factors.any(|factor| {
        let ratio = before.width() * factor.abs() / after.width();
        ratio.max(ratio.recip()) > MOST_LOSS
    })
}

/// The results of the changes to the labels' own units that int8 would spoil.
fn lossy_output_scalings(model: &Model, ranges: &[Range]) -> Result<Vec<usize>> {
    let fronts = (0..model.inputs.len()).flat_map(|input| Front::of(model, input).steps);
    let fronts: Vec<_> = fronts.collect();
    let mut lossy = Vec::new();
    for operators in model.operators.chunk_by(|a, b| a.layer == b.layer) {
        let (first, result) = (&operators[0], operators[operators.len() - 1].outputs[0]);
        if !first.layer.ends_with(SCALING) || fronts.contains(&result) {
            continue;
        }
        let product = operators.iter().find(|op| op.kind == Builtin::Mul);
        let factors = match product.and_then(|op| op.input(1)) {
            Some(factors) => model.tensors[factors].floats()?,
            None => vec![1.0],
        };
        let before = first.input(0).map_or(Range::default(), |x| ranges[x]);
        if is_lossy(before, factors.into_iter(), ranges[result]) {
            lossy.push(result);
        }
    }
    Ok(lossy)
}

/// The start of a model, where an input is only reshaped, and moved and scaled by constants.
pub struct Front {
    /// The input, and each result in turn.
    tensors: Vec<usize>,
    /// The results of the arithmetic among them.
    steps: Vec<usize>,
}

impl Front {
    pub fn of(model: &Model, input: usize) -> Self {
        let mut front = Self {
            tensors: vec![model.inputs[input].tensor],
            steps: Vec::new(),
        };
        while let Some(index) = front.only_reader(model) {
            let operator = &model.operators[index];
            let (result, is_step) = (operator.outputs[0], is_step(model, operator));
            if model.output_tensors().contains(&result)
                || !(is_step || operator.kind == Builtin::Reshape)
            {
                break;
            }
            front.tensors.push(result);
            front.steps.extend(is_step.then_some(result));
        }
        front
    }

    pub fn end(&self) -> usize {
        self.tensors[self.tensors.len() - 1]
    }

    /// The first tensor that holds the values in their final units.
    pub fn scaled(&self) -> usize {
        *self.steps.last().unwrap_or(&self.tensors[0])
    }

    fn only_reader(&self, model: &Model) -> Option<usize> {
        let reads =
            |op: &Operator| op.kind != Builtin::Shape && op.operands().any(|x| x == self.end());
        let mut readers = (0..).zip(&model.operators).filter(|(_, op)| reads(op));
        let (index, first) = readers.next()?;
        (readers.next().is_none() && first.input(0) == Some(self.end())).then_some(index)
    }

    /// The dense layer or convolution that follows and its filter, if nothing else uses that.
    pub fn product(&self, model: &Model) -> Option<(usize, usize)> {
        let index = self.only_reader(model)?;
        let (operator, tensors) = (&model.operators[index], &model.tensors);
        let filter = operator.input(1)?;
        let fits = matches!(operator.kind, Builtin::FullyConnected | Builtin::Conv2D)
            && tensors[filter].is_constant()
            && tensors[filter].shape.last() == tensors[self.end()].shape.last()
            && model.uses()[filter] == 1;
        fits.then_some((index, filter))
    }

    /// All steps as one scale and offset for each value.
    fn scaling(&self, model: &Model) -> Result<Vec<[f64; 2]>> {
        let mut pairs = vec![[1.0, 0.0]; model.tensors[self.end()].size()];
        for &result in &self.steps {
            let operator = &model.operators[producer(model, result)];
            let constant = &model.tensors[operator.input(1).context("no constant")?];
            let values = constant.floats()?;
            let values = ArrayViewD::from_shape(&*constant.shape, &values)?;
            let values = values.broadcast(&*model.tensors[result].shape);
            for (pair, &value) in pairs.iter_mut().zip(values.context("a bad broadcast")?) {
                match operator.kind {
                    Builtin::Mul => *pair = pair.map(|it| it * f64::from(value)),
                    Builtin::Add => pair[1] += f64::from(value),
                    _ => pair[1] -= f64::from(value),
                }
            }
        }
        Ok(pairs)
    }

    /// Makes the input take what the steps gave, and says so in the metadata.
    fn leave_to_app(&self, model: &mut Model, ranges: &mut [Range], input: usize) -> Result<()> {
        let pairs = self.scaling(model)?.into_iter();
        let pairs = pairs.map(|[scale, offset]| [(0.0 - offset / scale) as f32, scale as f32]);
        let preparation = Preparation::of_each(&Vec::from_iter(pairs));
        for &result in &self.steps {
            let source = model.operators[producer(model, result)].input(0);
            let operands = model.operators.iter_mut().flat_map(|op| &mut op.inputs);
            operands
                .filter(|x| **x == Some(result))
                .for_each(|x| *x = source);
        }
        let range = ranges[self.end()];
        self.tensors.iter().for_each(|&x| ranges[x] = range);
        if let Some(port) = model.metadata.inputs.get_mut(input) {
            port.description += &format!(" {preparation}");
            if let (Some(normalization), 1) = (&mut port.normalization, preparation.run) {
                let deviations = preparation.factors.iter().map(|it| it.recip());
                *normalization = [preparation.centres.clone(), deviations.collect()];
            }
        }
        model.metadata.preparations.insert(input, preparation);
        Ok(())
    }
}

/// Whether the operator moves or scales each value by a constant, in a way that can be undone.
fn is_step(model: &Model, operator: &Operator) -> bool {
    let (Builtin::Add | Builtin::Sub | Builtin::Mul, &[Some(x), Some(constant)]) =
        (operator.kind, &*operator.inputs)
    else {
        return false;
    };
    let can_be_undone = |value: &f32| match operator.kind {
        Builtin::Mul => value.is_normal(),
        _ => value.is_finite(),
    };
    let values = model.tensors[constant].floats();
    values.is_ok_and(|values| values.iter().all(can_be_undone))
        && !operator.options.flag(Field::Activation)
        && model.tensors[x].shape == model.tensors[operator.outputs[0]].shape
}

/// Brings the columns that a product reads to one size, and lets its filter make up for that, if
/// the rounding of the small ones would otherwise drown them. Returns whether it did.
fn equalize(
    model: &mut Model,
    ranges: &mut Vec<Range>,
    input: usize,
    (index, filter): (usize, usize),
    columns: &[Range],
) -> Result<bool> {
    let largest = columns.iter().map(|it| it.size()).fold(0.0, f32::max);
    // A column that was always 0 could be of any size.
    let size = |column: &Range| Some(column.size()).filter(|it| it.is_normal());
    let sizes = Vec::from_iter(columns.iter().map(|it| size(it).unwrap_or(largest)));
    let mut weights = model.tensors[filter].floats()?;
    let noise = |sizes: &[f32]| -> f64 {
        let terms = weights.iter().zip(sizes.iter().cycle());
        terms
            .map(|(weight, size)| f64::from(weight * size).powi(2))
            .sum()
    };
    if !largest.is_normal() || noise(&[largest / MOST_LOSS]) <= noise(&sizes) {
        return Ok(false);
    }
    for (weight, size) in weights.iter_mut().zip(sizes.iter().cycle()) {
        *weight *= size;
    }
    model.tensors[filter] = model.tensors[filter].clone().holding(&weights);

    let layer = format!("{}{SCALING}", model.inputs[input].name);
    let factors = Vec::from_iter(sizes.iter().map(|size| size.recip()));
    let scaled = columns.iter().zip(&factors).map(|(it, &by)| it.times(by));
    let range = scaled.fold(Range::default(), Range::union);
    let source = model.operators[index].input(0).context("no input")?;
    let constant = Tensor::new(&layer, Type::FLOAT32, &[factors.len()]);
    let constant = model.add(constant.holding(&factors));
    let result = model.add(Tensor {
        name: layer.clone(),
        ..model.tensors[source].clone()
    });
    ranges.extend([Range::default(), range]);
    model.operators[index].inputs[0] = Some(result);
    let step = Operator::new(Builtin::Mul, &[source, constant], result, &layer);
    model.operators.insert(index, step);
    Ok(true)
}
