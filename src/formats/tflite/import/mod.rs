//! Turns a `.tflite` model into ops.
//!
//! A file fixes its batch size, usually at 1. To take more samples, the graph makes several *calls*
//! of the file at once: a tensor of shape `[a, b, ..]` is held as `[calls · a, b, ..]`. Most ops do
//! not notice. Those that work along the first axis get the calls as one more axis in front.

mod loops;
mod movement;
mod pointwise;
mod values;
mod weighted;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::format::{Activation, Builtin, Model, Operator, Preparation, Tensor, Type};
use crate::formats::simplify::simplify;
use crate::ir::{Binary, Builder, Graph, Id, Unary, element_count};
use values::{Value, stacked};

/// A constant of the file that training may change.
pub struct Learnable {
    /// Unique in the file.
    pub name: String,
    pub is_bias: bool,
    pub shape: Vec<usize>,
    pub values: Arc<[f32]>,
}

pub type Declare<'a> = Box<dyn FnMut(&mut Builder, Learnable) -> Result<Id> + 'a>;

pub struct Import<'a> {
    pub model: &'a Model,
    /// The tensors to compute.
    pub results: &'a [usize],
    pub calls: usize,
    /// Whether quantized activations are rounded as a runtime rounds them, and each operator is a
    /// layer of its own. If not, the ops join the builder's current layer, and are differentiable.
    pub as_runtime: bool,
    /// Makes a weight of each filter, bias and table. Without it they are constants.
    pub declare: Option<Declare<'a>>,
}

/// A graph that computes what a runtime would, for `calls` calls of the file.
pub fn runnable_graph(model: &Model, results: &[usize], calls: usize) -> Result<Graph> {
    graph_fed_by(model, results, calls, |builder, slot, shape| {
        builder.input(slot, shape)
    })
}

/// The same, where `feed` makes the node for each input of the file, given its slot and shape.
pub fn graph_fed_by(
    model: &Model,
    results: &[usize],
    calls: usize,
    feed: impl Fn(&mut Builder, usize, &[usize]) -> Result<Id>,
) -> Result<Graph> {
    let mut builder = Builder::new();
    let mut inputs = Vec::new();
    for (slot, input) in model.inputs.iter().enumerate() {
        let id = feed(
            &mut builder,
            slot,
            &stacked(&model.tensors[input.tensor].shape, calls),
        );
        inputs.push(id.with_context(|| format!("in the input `{}`", input.name))?);
    }
    let import = Import {
        model,
        results,
        calls,
        as_runtime: true,
        declare: None,
    };
    let outputs = import.build(&mut builder, &inputs)?;
    simplify(&builder.finish(outputs, Vec::new()))
}

impl Import<'_> {
    /// `inputs` hold the file's inputs for each call in turn, and so do the results.
    pub fn build(self, builder: &mut Builder, inputs: &[Id]) -> Result<Vec<Id>> {
        let model = self.model;
        let needed = model.operators_for(self.results);
        let operators = model.operators.iter().enumerate();
        let operators: Vec<_> = operators.filter(|&(index, _)| needed[index]).collect();
        check_supported(model, operators.iter().map(|&(_, operator)| operator))?;

        let mut importer = Importer {
            builder,
            model,
            calls: self.calls,
            as_runtime: self.as_runtime,
            declare: self.declare,
            values: vec![None; model.tensors.len()],
            learned: HashMap::new(),
            position: 0,
            filters: HashMap::new(),
            looped_operators_left: loops::MOST_LOOPED_OPERATORS,
            constants_left: 8 * model.constant_bytes() + (1 << 22),
        };
        for (index, (input, &id)) in model.inputs.iter().zip(inputs).enumerate() {
            let tensor = &model.tensors[input.tensor];
            let id = match model.metadata.preparations.get(&index) {
                Some(preparation) => prepared(importer.builder, id, tensor, preparation)?,
                None => id,
            };
            let value = importer.batched(id, &tensor.shape)?;
            importer.define(input.tensor, value, true)?;
        }
        let mut rest = &operators[..];
        while let Some(enter) = rest.iter().position(|(_, it)| it.kind == Builtin::Enter) {
            let end = rest.iter().position(|(_, it)| it.kind == Builtin::While);
            let end = end
                .filter(|&end| end > enter)
                .context("the tensor lies within a loop, where it has no single value; take the result of a WHILE")?;
            importer.run_all(&rest[..enter])?;
            importer.looped(&rest[enter..=end], self.results)?;
            rest = &rest[end + 1..];
        }
        importer.run_all(rest)?;
        let result = |&tensor: &usize| {
            let value = importer.value(tensor)?;
            let calls = importer.with_call_axis(&value)?;
            let shape = stacked(&value.shape, importer.calls);
            importer.builder.reshape(calls, &shape)
        };
        self.results.iter().map(result).collect()
    }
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
    builder.mul(centred, factors)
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
    builder: &'a mut Builder,
    model: &'a Model,
    calls: usize,
    as_runtime: bool,
    declare: Option<Declare<'a>>,
    values: Vec<Option<Value>>,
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
            let result = self.map(&result, |builder, x| match activation {
                Activation::None => Ok(x),
                Activation::Relu => builder.unary(Unary::Relu, x),
                Activation::Relu6 => builder.unary(Unary::Relu6, x),
                Activation::ReluN1To1 => clamped(builder, x, [-1.0, 1.0]),
            })?;
            self.define(tensor, result, computes)?;
        }
        Ok(())
    }

    fn define(&mut self, index: usize, mut value: Value, needs_rounding: bool) -> Result<()> {
        let tensor = &self.model.tensors[index];
        let (name, shape) = (&tensor.name, &value.shape);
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
            value = self.map(&value, |builder, x| {
                let steps = builder.scale(x, scale.recip())?;
                let steps = builder.offset(steps, 0.5)?;
                let steps = builder.unary(Unary::Floor, steps)?;
                let steps = clamped(builder, steps, levels)?;
                builder.scale(steps, scale)
            })?;
        }
        self.values[index] = Some(value);
        Ok(())
    }

    /// The node `id` as a weight, if it is a constant and the caller wants weights. `tensors`
    /// identify it, so that operators that share it in the file share the weight.
    fn learnable(&mut self, id: Id, tensors: &[usize], role: &str) -> Result<Id> {
        let (Some(declare), Some(values)) = (&mut self.declare, self.builder.graph().constant(id))
        else {
            return Ok(id);
        };
        if let Some(&weight) = self.learned.get(tensors) {
            return Ok(weight);
        }
        let learnable = Learnable {
            name: format!("op{}_{role}", self.position),
            is_bias: role == "bias",
            shape: self.builder.shape(id).to_vec(),
            values: values.into(),
        };
        let weight = declare(self.builder, learnable)?;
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

/// An axis that may count from the end.
fn axis_of(axis: i64, rank: usize) -> Result<usize> {
    let from_start = if axis < 0 { axis + rank as i64 } else { axis };
    let checked = usize::try_from(from_start).ok().filter(|&axis| axis < rank);
    checked.with_context(|| format!("a tensor of rank {rank} has no axis {axis}"))
}
