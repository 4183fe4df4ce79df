//! Turns one call of a `.tflite` model into ops.

mod loops;
mod movement;
mod operators;
mod pointwise;
mod values;
mod weighted;

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result, ensure};

use super::format::{Activation, Builtin, Model, Operator, Preparation, Tensor, Type};
use crate::formats::formulas::axis_of;
use crate::formats::simplify::simplify;
use crate::formats::{Imported, Learnable};
use crate::ir::{Binary, Builder, Graph, Id, Unary, element_count};
use crate::weights::Role;

pub use operators::operators;

/// These tensors as a runtime computes them, which rounds quantized activations. Each operator is a layer,
/// named by its position.
pub fn runnable_graph(model: &Model, results: &[usize]) -> Result<Graph> {
    simplify(&import(model, results, true, false)?.graph)
}

/// The named tensors, or else the outputs. With `learns`, each filter, bias and table is a weight.
pub fn differentiable(model: &Model, names: &[&str], learns: bool) -> Result<Imported> {
    let find = |name: &&str| {
        model
            .named_tensors()
            .find(|it| it.0 == *name)
            .map(|it| it.1)
            .with_context(|| format!("it has no tensor `{name}`"))
    };
    let results = match names {
        [] => model.output_tensors(),
        _ => names.iter().map(find).collect::<Result<_>>()?,
    };
    import(model, &results, false, learns)
}

fn import(model: &Model, results: &[usize], as_runtime: bool, learns: bool) -> Result<Imported> {
    let needed = model.operators_for(results);
    let operators = model.operators.iter().enumerate();
    let operators: Vec<_> = operators.filter(|&(index, _)| needed[index]).collect();
    check_supported(model, operators.iter().map(|&(_, operator)| operator))?;

    let mut importer = Importer {
        builder: Builder::new(),
        model,
        as_runtime,
        weights: learns.then(Vec::new),
        values: vec![None; model.tensors.len()],
        learned: HashMap::new(),
        position: 0,
        filters: HashMap::new(),
        looped_operators_left: loops::MOST_LOOPED_OPERATORS,
        constants_left: 8 * model.constant_bytes() + (1 << 22),
    };
    for (slot, input) in model.inputs.iter().enumerate() {
        let tensor = &model.tensors[input.tensor];
        let id = importer.builder.input(slot, &tensor.shape);
        let mut id = id.with_context(|| format!("in the input `{}`", input.name))?;
        if let Some(preparation) = model.metadata.preparations.get(&slot) {
            id = prepared(&mut importer.builder, id, tensor, preparation)?;
        }
        importer.define(input.tensor, id, true)?;
    }
    let mut rest = &operators[..];
    while let Some(enter) = rest.iter().position(|(_, it)| it.kind == Builtin::Enter) {
        let end = rest.iter().position(|(_, it)| it.kind == Builtin::While);
        let end = end
            .filter(|&end| end > enter)
            .context("the tensor lies within a loop, where it has no single value; take the result of a WHILE")?;
        importer.run_all(&rest[..enter])?;
        importer.looped(&rest[enter..=end], results)?;
        rest = &rest[end + 1..];
    }
    importer.run_all(rest)?;
    let outputs = results
        .iter()
        .map(|&tensor| importer.value(tensor))
        .collect::<Result<_>>()?;
    Ok(Imported {
        graph: importer.builder.finish(outputs, Vec::new()),
        weights: importer.weights.unwrap_or_default(),
    })
}

/// Does the app's share of the scaling, so that every file takes values in their own units.
fn prepared(builder: &mut Builder, x: Id, tensor: &Tensor, with: &Preparation) -> Result<Id> {
    let name = &tensor.name;
    ensure!(
        with.fits(tensor.size()),
        "the scaling of `{name}` is damaged"
    );
    let shape = [with.centres.len(), 1];
    let repeats = builder.graph()[x].size() / (shape[0] * with.run);
    let x = builder.reshape(x, &[repeats, shape[0], with.run])?;
    let centres = builder.constant(&with.centres[..], &shape)?;
    let factors = builder.constant(&with.factors[..], &shape)?;
    let centred = builder.sub(x, centres)?;
    let scaled = builder.mul(centred, factors)?;
    builder.reshape(scaled, &tensor.shape)
}

fn check_supported<'a>(model: &Model, operators: impl Iterator<Item = &'a Operator>) -> Result<()> {
    let unsupported = operators.filter(|operator| matches!(operator.kind, Builtin::Other(_)));
    let names: BTreeSet<_> = unsupported.map(|op| model.op_name(op.kind)).collect();
    ensure!(
        names.is_empty(),
        "the file uses ops that are not supported: {}",
        Vec::from_iter(names).join(", ")
    );
    Ok(())
}

struct Importer<'a> {
    builder: Builder,
    model: &'a Model,
    as_runtime: bool,
    /// `None` leaves the weights constants.
    weights: Option<Vec<Learnable>>,
    values: Vec<Option<Id>>,
    /// The weights declared so far, by the tensors that they stand for.
    learned: HashMap<Vec<usize>, Id>,
    /// The index of the operator at hand.
    position: usize,
    /// Each filter in our order, by the node and the transpose that gave it.
    filters: HashMap<(Id, Vec<usize>), Id>,
    /// How many more values of constants may be made. A small file must not fill the memory by
    /// sharing one buffer among many tensors, or by joining a constant to itself again and again.
    constants_left: usize,
    looped_operators_left: usize,
}

impl Importer<'_> {
    /// Each comes with its position in the file.
    fn run_all(&mut self, operators: &[(usize, &Operator)]) -> Result<()> {
        for &(position, operator) in operators {
            self.position = position;
            self.run(operator).with_context(|| {
                let name = operator.kind.name();
                format!("cannot import operator {position}, a {name}")
            })?;
        }
        Ok(())
    }

    fn run(&mut self, operator: &Operator) -> Result<()> {
        let first = operator.outputs.first().context("it has no output")?;
        let first = &self.model.tensors[*first];
        if self.as_runtime {
            self.builder.set_layer(&self.position.to_string());
        }
        self.charge_for_folding(operator)?;
        let moved = self.movement(operator)?;
        let computes = moved.is_none();
        let results = match moved {
            Some(results) => results,
            None => vec![match self.weighted(operator)? {
                Some(result) => result,
                None => self.pointwise(operator)?,
            }],
        };
        ensure!(
            results.len() == operator.outputs.len(),
            "it has {} outputs, not {}",
            operator.outputs.len(),
            results.len()
        );
        let mut activation = operator.options.activation()?;
        if !self.as_runtime && activation == Activation::None {
            activation = implied_activation(operator, first);
        }
        for (&tensor, result) in operator.outputs.iter().zip(results) {
            let (builder, x) = (&mut self.builder, result);
            let result = match activation {
                Activation::None => Ok(x),
                Activation::Relu => builder.unary(Unary::Relu, x),
                Activation::Relu6 => builder.unary(Unary::Relu6, x),
                Activation::ReluN1To1 => clamped(builder, x, [-1.0, 1.0]),
            }?;
            self.define(tensor, result, computes)?;
        }
        Ok(())
    }

    fn define(&mut self, index: usize, mut value: Id, needs_rounding: bool) -> Result<()> {
        let tensor = &self.model.tensors[index];
        let (name, shape) = (&tensor.name, &self.shape(value));
        ensure!(
            tensor.kind.width().is_some(),
            "the tensor `{name}` has the unsupported type {}",
            tensor.kind.name()
        );
        // A converter leaves the sizes that it cannot know at 1, or the whole shape out.
        let unknown = !tensor.free_axes.is_empty() || tensor.shape.is_empty();
        ensure!(
            unknown || tensor.shape == *shape,
            "the tensor `{name}` is declared as {:?}, but comes out as {shape:?}",
            tensor.shape
        );
        ensure!(
            element_count(shape)? <= Tensor::MOST_VALUES,
            "the tensor `{name}` of shape {shape:?} is too large for TFLite"
        );
        if let (true, Some((scale, levels))) = (self.as_runtime && needs_rounding, grid(tensor)) {
            let builder = &mut self.builder;
            let steps = builder.scale(value, scale.recip())?;
            let steps = builder.offset(steps, 0.5)?;
            let steps = builder.unary(Unary::Floor, steps)?;
            let steps = clamped(builder, steps, levels)?;
            value = builder.scale(steps, scale)?;
        }
        self.values[index] = Some(value);
        Ok(())
    }

    /// The node `id` as a weight, if it is a constant and the caller wants weights. `tensors`
    /// identify it, so that operators that share it in the file share the weight.
    fn learnable(&mut self, id: Id, tensors: &[usize], role: &str) -> Result<Id> {
        let (Some(weights), Some(values)) = (&mut self.weights, self.builder.graph().constant(id))
        else {
            return Ok(id);
        };
        if let Some(&weight) = self.learned.get(tensors) {
            return Ok(weight);
        }
        let shape = self.builder.shape(id).to_vec();
        weights.push(Learnable {
            name: format!("op{}_{role}", self.position),
            role: if role == "bias" {
                Role::Bias
            } else {
                Role::Kernel
            },
            shape: shape.clone(),
            values: values.into(),
        });
        let weight = self.builder.param(weights.len() - 1, &shape)?;
        self.learned.insert(tensors.to_vec(), weight);
        Ok(weight)
    }
}

/// A quantized activation's step, and its lowest and highest value in steps.
fn grid(tensor: &Tensor) -> Option<(f32, [f32; 2])> {
    let quantization = tensor.quantization.as_ref()?;
    let (&[scale], &[zero]) = (&*quantization.scales, &*quantization.zero_points) else {
        return None;
    };
    let levels = tensor.kind.levels()?.map(|level| level - zero as f32);
    (scale > 0.0).then_some((scale, levels))
}

/// Converters drop a ReLU that the output's quantized range already applies.
fn implied_activation(operator: &Operator, output: &Tensor) -> Activation {
    let can_fuse = operator.kind.weighted().is_some() || operator.kind == Builtin::Add;
    match grid(output) {
        Some((scale, [0.0, top])) if can_fuse && output.kind != Type::INT16 => {
            match (scale * top - 6.0).abs() < 1e-3 {
                true => Activation::Relu6,
                false => Activation::Relu,
            }
        }
        _ => Activation::None,
    }
}

fn clamped(builder: &mut Builder, x: Id, [low, high]: [f32; 2]) -> Result<Id> {
    let (low, high) = (builder.scalar(low), builder.scalar(high));
    let x = builder.binary(Binary::Max, x, low)?;
    builder.binary(Binary::Min, x, high)
}
