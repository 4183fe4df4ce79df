//! Runs each layer's formula in turn. This is also the only shape inference.

use std::collections::{HashMap, HashSet};

use anyhow::{Context as _, Result, bail, ensure};

use super::net::{Link, Net, Node};
use super::roll::with_cells_as_loops;
use super::rounding::rounded_layers;
use super::{Model, Port};
use crate::config::Connection;
use crate::diagnostic::Diagnostic;
use crate::ir::{Builder, Graph, Id, Op, Scoring, Unary};
use crate::layers::{
    COMMON, Context, Declared, Effects, Mode, ModelOptions, Order, Shape, TENSOR_DTYPE, Tensor,
    round_output, spell,
};

const MOST_OPS: usize = 1_000_000;
/// FP16 holds every whole number from 0 to 2048.
pub const IDS_IN_FP16: usize = 2049;

impl Model {
    /// The ops for `rows` samples. Input slots hold the inputs and then the labels, each
    /// `[rows, C, H, W]`, which is also the outputs' form.
    pub fn lower(&self, mode: Mode, rows: usize) -> Result<Graph> {
        self.lower_with_classes(mode, rows, &[], None)
    }

    /// The same, where the labels that `classes` lists come as a class for each row, `[rows, C, H, 1]`.
    /// The class −1 stands for a row of zeros. `tokens` shortens the input of a model that takes any length.
    pub fn lower_with_classes(
        &self,
        mode: Mode,
        rows: usize,
        classes: &[usize],
        tokens: Option<usize>,
    ) -> Result<Graph> {
        let scored = matches!(mode, Mode::Eval | Mode::Train { .. });
        if scored && self.labels.is_empty() {
            let error = Diagnostic::new(&self.settings.keys.span, "this model has no loss");
            bail!(error.help(
                "write `loss = mse` or `loss = cross` here, or end the model with a loss layer"
            ));
        }
        let mut lowering = self.lower_layers(mode, rows, &self.inputs_of(tokens), classes)?;
        let mut scoring = if scored {
            lowering.losses()?
        } else {
            Scoring::default()
        };
        let mut outputs = Vec::new();
        if !matches!(mode, Mode::Train { .. }) {
            outputs.extend(lowering.outputs()?.into_iter().map(|(_, id)| id));
            scoring.objective = None;
            scoring.labels = lowering.ops.graph().inputs().split_off(self.inputs.len());
        }
        let graph = with_integer_inputs(lowering.finish(scoring, outputs))?;
        if matches!(mode, Mode::Train { .. }) {
            self.check_casts(&graph)?;
        }
        let mut graph = with_cells_as_loops(&self.net, graph)?;
        self.backbones.share_constants(&mut graph);
        Ok(graph)
    }

    fn check_casts(&self, graph: &Graph) -> Result<()> {
        for ((id, node), range) in graph.iter().zip(graph.index_ranges()) {
            if node.op == Op::Unary(Unary::RoundToHalf) && range > IDS_IN_FP16 {
                let cast = &self.net.nodes[self.net.positions()[graph.layer_name(id)]];
                let message = format!(
                    "this cast would round ids: they pick one of {range} rows, and FP16 is exact only up to 2048"
                );
                let error = cast.keys().error(TENSOR_DTYPE.tensor_dtype, message);
                bail!(error.help("pass the ids on without it"));
            }
        }
        Ok(())
    }

    pub(super) fn lower_layers(
        &self,
        mode: Mode,
        rows: usize,
        inputs: &[Port],
        classes: &[usize],
    ) -> Result<Lowering<'_>> {
        let mut lowering = Lowering::new(self, mode, rows, inputs);
        lowering.effects.class_labels = classes.to_vec();
        lowering.effects.weights = Declared::complete(&self.weights);
        for node in &self.net.nodes {
            lowering.add(node)?;
        }
        Ok(lowering)
    }
}

pub struct Lowering<'a> {
    pub ops: Builder,
    pub effects: Effects,
    /// The outputs of the layers so far.
    pub values: HashMap<&'a str, Vec<Tensor>>,
    net: &'a Net,
    options: ModelOptions<'a>,
    mode: Mode,
    rows: usize,
    inputs: HashMap<String, (usize, Shape)>,
    labels: HashMap<&'a str, usize>,
    rounded: HashSet<&'a str>,
}

impl<'a> Lowering<'a> {
    pub fn new(model: &'a Model, mode: Mode, rows: usize, inputs: &[Port]) -> Self {
        let slots = inputs
            .iter()
            .enumerate()
            .map(|(slot, port)| (slot, port.shape));
        Self {
            ops: Builder::new(),
            effects: Effects {
                first_extra_slot: inputs.len(),
                ..Effects::default()
            },
            values: HashMap::new(),
            net: &model.net,
            rounded: match model.settings.is_quantize_aware() {
                true => rounded_layers(&model.net),
                false => HashSet::new(),
            },
            options: model.settings.for_layers(&model.backbones),
            mode,
            rows,
            inputs: model.net.inputs.iter().cloned().zip(slots).collect(),
            labels: model
                .net
                .labels
                .iter()
                .map(String::as_str)
                .zip(0..)
                .collect(),
        }
    }

    /// Lowers a layer whose inputs have all been lowered.
    pub fn add(&mut self, node: &'a Node) -> Result<(), Diagnostic> {
        self.ops.set_layer(node.name());
        let inputs: Result<Vec<_>, _> = node.inputs.iter().map(|link| self.read(link)).collect();
        let mut inputs = inputs?;
        check_inputs(node, &inputs)?;
        let outputs = self
            .feed(node, &mut inputs)
            .and_then(|()| self.run(node, &inputs));
        let outputs = outputs.map_err(|error| {
            error
                .downcast()
                .unwrap_or_else(|error| at_layer(node, &inputs, error))
        })?;
        self.values.insert(node.name(), outputs);
        Ok(())
    }

    fn read(&self, Link { from, span }: &Link) -> Result<Tensor, Diagnostic> {
        let outputs = &self.values[&*from.layer];
        outputs.get(from.index).copied().ok_or_else(|| {
            let message = format!(
                "`{}` has {} output(s), counted from 0, so there is no `{from}`",
                from.layer,
                outputs.len()
            );
            Diagnostic::new(span, message)
        })
    }

    /// Supplies the sample to an input of the model.
    fn feed(&mut self, node: &Node, inputs: &mut Vec<Tensor>) -> Result<()> {
        if let Some(&(slot, [channels, height, width])) = self.inputs.get(node.name()) {
            let id = self
                .ops
                .input(slot, &[self.rows, channels, height, width])?;
            let sample = Tensor::new(&self.ops, id, Order::PLANAR);
            inputs.push(sample.with(sample.arranged(&mut self.ops, Order::PLANAR)?));
        }
        Ok(())
    }

    fn run(&mut self, node: &Node, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        // A loss already treats every row alike.
        let outputs = if node.keys().get(COMMON.distribute) && node.layer.kind.loss.is_none() {
            vec![self.distributed(node, inputs)?]
        } else {
            self.apply(node, inputs, 1)?
        };
        ensure!(
            self.ops.graph().nodes.len() <= MOST_OPS,
            "the model needs more than {MOST_OPS} ops, which is the limit"
        );
        Ok(outputs)
    }

    fn apply(
        &mut self,
        node: &Node,
        inputs: &[Tensor],
        rows_per_sample: usize,
    ) -> Result<Vec<Tensor>> {
        let first_use = self.effects.weights.uses.len();
        let mut cx = Context {
            ops: &mut self.ops,
            layer: &node.layer,
            keys: node.keys(),
            model: &self.options,
            mode: self.mode,
            rows: self.rows * rows_per_sample,
            rows_per_sample,
            label: self.labels.get(node.name()).copied(),
            effects: &mut self.effects,
        };
        let mut outputs = (node.layer.kind.formula)(&mut cx, inputs)?;
        cx.check_weight_type(first_use)?;
        if self.rounded.contains(node.name()) {
            outputs[0] = round_output(&mut cx, outputs[0])?;
        }
        Ok(outputs)
    }

    /// Applies a layer to each row of a sequence, by taking the rows as samples.
    fn distributed(&mut self, node: &Node, inputs: &[Tensor]) -> Result<Tensor> {
        let refuse = |reason: &str| {
            node.keys().error(
                COMMON.distribute,
                format!("a distributed layer must {reason}"),
            )
        };
        let &[
            x @ Tensor {
                shape: [1, steps, width],
                ..
            },
        ] = inputs
        else {
            bail!(refuse("have one input, of the shape 1:T:W"));
        };
        let sequence = x.view(&mut self.ops, Order::PLANAR, 2)?;
        // Batch statistics would mix the rows, so in training that layer takes them one by one.
        let apart = node.kind() == "batch_normalization" && matches!(self.mode, Mode::Train { .. });
        let together = if apart { 1 } else { steps };
        let mut parts = Vec::new();
        for start in (0..steps).step_by(together) {
            let rows = self.ops.slice(sequence, 1, start, together)?;
            let rows = self.ops.reshape(rows, &[self.rows * together, width])?;
            let rows = Tensor::new(&self.ops, rows, Order::PLANAR);
            let [
                y @ Tensor {
                    shape: [1, 1, new_width],
                    ..
                },
            ] = self.apply(node, &[rows], together)?[..]
            else {
                bail!(refuse("turn a row into one row"));
            };
            parts.push(self.ops.reshape(y.id, &[self.rows, together, new_width])?);
            ensure!(
                parts.len() <= MOST_OPS / 20,
                "it has too many rows to take one by one"
            );
        }
        let joined = self.ops.concat(&parts, 1)?;
        Ok(Tensor::new(&self.ops, joined, Order::PLANAR))
    }

    /// The reported loss, which counts the regularizers, and the objective, which does not.
    fn losses(&mut self) -> Result<Scoring<Id>> {
        self.ops.set_layer("loss");
        let share = match self.mode {
            Mode::Train { batch } => self.rows as f32 / batch as f32,
            _ => 1.0,
        };
        let mut reported = self.effects.reported_losses.clone();
        for (&weight, &constant) in &self.effects.penalties {
            let squares = self.ops.mul(weight, weight)?;
            let sum = self.ops.sum_all(squares)?;
            reported.push(self.ops.scale(sum, 0.5 * constant * share)?);
        }
        let zero = self.ops.scalar(0.0);
        let mut total = |terms: &[Id]| {
            terms
                .iter()
                .try_fold(zero, |sum, &term| self.ops.add(sum, term))
        };
        Ok(Scoring {
            loss: Some(total(&reported)?),
            objective: Some(total(&self.effects.objectives)?),
            ..Scoring::default()
        })
    }

    /// Every output of each layer that ends the graph.
    pub fn outputs(&mut self) -> Result<Vec<(Port, Id)>> {
        let positions = self.net.positions();
        let mut outputs = Vec::new();
        for layer in &self.net.outputs {
            let name = self.net.nodes[positions[&**layer]].written_name();
            self.ops.set_layer(layer);
            for (index, tensor) in self
                .values
                .get(&**layer)
                .context("an output was not lowered")?
                .iter()
                .enumerate()
            {
                let layer = name.to_owned();
                let name = Connection { layer, index }.to_string();
                outputs.push((
                    Port {
                        name,
                        shape: tensor.shape,
                    },
                    tensor.view(&mut self.ops, Order::PLANAR, 3)?,
                ));
            }
        }
        Ok(outputs)
    }

    pub fn finish(self, scoring: Scoring<Id>, outputs: Vec<Id>) -> Graph {
        let updates = self.effects.updates.into_iter().collect();
        self.ops.finish_as(Graph {
            scoring,
            outputs,
            updates,
            ..Graph::default()
        })
    }
}

/// An input that is only ever read as ids is fed as integers.
fn with_integer_inputs(graph: Graph) -> Result<Graph> {
    let mut is_float = vec![false; graph.nodes.len()];
    graph.results().for_each(|id| is_float[id.0] = true);
    for (id, node) in graph.iter().rev() {
        let passes_floats = if node.op.is_view() {
            is_float[id.0]
        } else {
            node.op != Op::Unary(Unary::ToInteger)
        };
        node.inputs
            .iter()
            .for_each(|input| is_float[input.0] |= passes_floats);
    }
    let ranges = graph.index_ranges();
    let is_ids = |id: &Id| !is_float[id.0] && ranges[id.0] > 0;
    if !graph.inputs().iter().any(is_ids) {
        return Ok(graph);
    }
    graph.rewrite(|ops, id, inputs| match graph[id].op {
        Op::Input(slot) if is_ids(&id) => ops.integer_input(slot, &graph[id].shape),
        _ => ops.copy(&graph[id], inputs),
    })
}

fn shapes(tensors: &[Tensor]) -> String {
    const MOST_SHOWN: usize = 8;
    let shown: Vec<_> = tensors
        .iter()
        .take(MOST_SHOWN)
        .map(|tensor| spell(tensor.shape))
        .collect();
    shown.join(", ")
        + if tensors.len() > MOST_SHOWN {
            ", ..."
        } else {
            ""
        }
}

fn at_layer(node: &Node, inputs: &[Tensor], error: anyhow::Error) -> Diagnostic {
    let error = Diagnostic::new(
        node.span(),
        format!(
            "in the {} layer [{}], {error:#}",
            node.kind(),
            node.keys().name
        ),
    );
    if inputs.is_empty() {
        error
    } else {
        error.help(format!("it is given {}", shapes(inputs)))
    }
}

fn check_inputs(node: &Node, inputs: &[Tensor]) -> Result<(), Diagnostic> {
    let (keys, kind, expected) = (node.keys(), node.layer.kind, node.input_shapes());
    if inputs.is_empty() && expected.len() > 1 {
        let error = keys.error(COMMON.input_shape, "an input of the model has one shape");
        return Err(
            error.help("for several, write an `input` layer each and list them in `input_layers`")
        );
    }
    let count = inputs.len().max(usize::from(node.is_model_input()));
    if !kind.inputs.contains(&count) {
        let message = format!(
            "a {} layer takes {}, but [{}] has {count}",
            kind.name,
            kind.describe_inputs(),
            keys.name
        );
        return Err(keys.error(COMMON.input_layers, message));
    }
    if !inputs.is_empty()
        && !expected.is_empty()
        && !inputs.iter().map(|input| input.shape).eq(expected)
    {
        return Err(keys.error(
            COMMON.input_shape,
            format!("[{}] is given {}, not this", keys.name, shapes(inputs)),
        ));
    }
    match node.steps {
        Some(steps) if inputs[0].shape[1] != steps => {
            let message = format!(
                "{steps} steps need an input with {steps} rows, but it is {}",
                shapes(inputs)
            );
            Err(Diagnostic::new(node.span(), message))
        }
        _ => Ok(()),
    }
}
