//! A first lowering, for one sample, which finds a model's shapes, weights and remaining mistakes.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use anyhow::Result;
use serde::Serialize;

use super::lower::{IDS_IN_FP16, Lowering};
use super::net::{Net, Node};
use super::{ClassWeights, Label, Model, Port};
use crate::diagnostic::{Diagnostic, Diagnostics};
use crate::ir::{Graph, Id, Op};
use crate::layers::{COMMON, Declared, Loss, Mode, OF_MODEL, Shape};
use crate::weights::{TensorType, WeightSpec};

/// Over a trillion values, far above any machine that we train on.
const MOST_PARAMETERS: u64 = 1 << 40;

#[derive(Clone, Debug, Serialize)]
pub struct LayerSummary {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: &'static str,
    /// `name` or `name(index)`.
    pub inputs: Vec<String>,
    pub output_shapes: Vec<Shape>,
    /// A shared weight counts for the first layer that uses it.
    pub parameters: u64,
    pub trainable_parameters: u64,
    /// For one sample's forward pass.
    pub flops: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shared_from: Option<String>,
}

impl LayerSummary {
    /// What is known before lowering.
    pub(super) fn outline(node: &Node) -> Self {
        Self {
            name: node.name().to_owned(),
            kind: node.kind(),
            inputs: node
                .inputs
                .iter()
                .map(|link| link.from.to_string())
                .collect(),
            output_shapes: Vec::new(),
            parameters: 0,
            trainable_parameters: 0,
            flops: 0,
            shared_from: node
                .layer
                .shared_from
                .clone()
                .filter(|owner| owner != node.name()),
        }
    }
}

/// Fills in the model's ports, weights and summary, or fails with all the mistakes found.
pub fn complete(model: &mut Model, errors: &mut Diagnostics) -> Result<()> {
    let (net, positions) = (&model.net, model.net.positions());
    let node = |name: &String| &net.nodes[positions[&**name]];
    let port = |name| Port {
        name: node(name).written_name().to_owned(),
        shape: node(name).input_shapes()[0],
    };
    let inputs: Vec<_> = net.inputs.iter().map(port).collect();
    if inputs.is_empty() && errors.is_empty() {
        errors.push(Diagnostic::new(
            net.nodes[0].span(),
            "the model has no input: no layer has an `input_shape` of its own",
        ));
    }

    let mut lowering = Lowering::new(model, Mode::Infer, 1, &inputs);
    let (layers, uses) = lower_what_is_sound(net, &mut lowering, errors);
    let first_loss = net
        .labels
        .first()
        .and_then(|name| node(name).layer.kind.loss);
    if model.settings.class_weights != ClassWeights::Equal
        && errors.is_empty()
        && !first_loss.is_some_and(|loss| loss.takes_class_weights())
    {
        errors.push(model.settings.keys.error(
            OF_MODEL.class_weights,
            "`class_weights` needs a cross entropy or kld loss",
        ));
    }
    if errors.is_empty() && !model.settings.shares_by_name() {
        check_sharing(net, &lowering.effects.weights, &uses, errors);
    }
    errors.finish()?;
    keep_ids_exact(lowering.ops.graph(), &mut lowering.effects.weights.specs);

    let outputs: Vec<_> = lowering
        .outputs()?
        .into_iter()
        .map(|(port, _)| port)
        .collect();
    let output_of: HashMap<_, _> = outputs
        .iter()
        .map(|port| port.name.as_str())
        .zip(0..)
        .collect();
    let label = |name| {
        let output: usize = *output_of.get(node(name).written_name())?;
        let (mut port, loss) = (outputs[output].clone(), node(name).layer.kind.loss?);
        if loss == Loss::NextToken {
            port.shape = [1, 2, port.shape[1]];
        }
        Some(Label { port, loss, output })
    };
    let labels = net.labels.iter().filter_map(label).collect();
    model.weights = in_file_order(net, lowering.effects.weights, &uses);
    (model.inputs, model.labels, model.outputs) = (inputs, labels, outputs);
    model.layers = layers;
    Ok(())
}

/// Skips only what follows a mistake. Also gives each layer's range of `Declared::uses`.
fn lower_what_is_sound<'a>(
    net: &'a Net,
    lowering: &mut Lowering<'a>,
    errors: &mut Diagnostics,
) -> (Vec<LayerSummary>, Vec<Range<usize>>) {
    let (mut layers, mut uses, mut total) = (Vec::new(), Vec::new(), 0);
    for node in &net.nodes {
        let ready = node
            .inputs
            .iter()
            .all(|link| lowering.values.contains_key(&*link.from.layer));
        let weights = &lowering.effects.weights;
        let (first_op, first_spec, first_use) = (
            lowering.ops.graph().nodes.len(),
            weights.specs.len(),
            weights.uses.len(),
        );
        if node.broken || !ready || errors.is_full() || errors.check(lowering.add(node)).is_none() {
            continue;
        }
        let (graph, weights) = (lowering.ops.graph(), &lowering.effects.weights);
        let declared = || weights.specs[first_spec..].iter();
        let size = |spec: &WeightSpec| spec.size() as u64;
        let parameters = declared().map(size).sum();
        total += parameters;
        if total > MOST_PARAMETERS {
            errors.push(Diagnostic::new(
                node.span(),
                "the model is too large: the limit is 2^40 parameters",
            ));
            break;
        }
        layers.push(LayerSummary {
            output_shapes: lowering.values[node.name()]
                .iter()
                .map(|tensor| tensor.shape)
                .collect(),
            parameters,
            trainable_parameters: declared().filter(|spec| spec.trainable).map(size).sum(),
            flops: (first_op..graph.nodes.len())
                .map(|op| graph.flops(Id(op)))
                .fold(0, u64::saturating_add),
            ..LayerSummary::outline(node)
        });
        uses.push(first_use..weights.uses.len());
    }
    (layers, uses)
}

/// Refuses a `shared_from` that leaves a layer with a first weight that the other does not use.
fn check_sharing(net: &Net, declared: &Declared, uses: &[Range<usize>], errors: &mut Diagnostics) {
    let weights_of = |layer: usize| &declared.uses[uses[layer].clone()];
    let mut users = vec![0; declared.specs.len()];
    declared.uses.iter().for_each(|&weight| users[weight] += 1);
    let positions = net.positions();
    // The steps of an unrolled cell repeat one mistake.
    let mut reported = HashSet::new();
    for (layer, node) in net.nodes.iter().enumerate() {
        let (keys, owner) = (node.keys(), positions.get(node.layer.owner()));
        let is_shared = |weight: &usize| match owner {
            Some(&owner) => weights_of(owner).contains(weight),
            None => users[*weight] > 1,
        };
        if weights_of(layer).first().is_none_or(is_shared)
            || !reported.insert(keys.span_of(COMMON.shared_from))
        {
            continue;
        }
        let (name, kind) = (node.layer.owner(), node.kind());
        let error = keys.error(
            COMMON.shared_from,
            format!("`shared_from` shares nothing: `{name}` has no weight for a {kind} layer"),
        );
        let advice = match owner.map(|&owner| &net.nodes[owner]) {
            Some(owner) if owner.layer.owner() != name => {
                format!(
                    "[{name}] borrows its own; write `shared_from = {}`",
                    owner.layer.owner()
                )
            }
            _ => "name a layer of the same type, or for a fully_connected an embedding before it"
                .to_owned(),
        };
        errors.push(error.help(advice).help(
            "to load weights that were trained with separate copies, write `share_by_name = true` in [Model]",
        ));
    }
}

/// A weight that ids are computed from, such as a table of other ids, is not stored as FP16.
fn keep_ids_exact(graph: &Graph, specs: &mut [WeightSpec]) {
    for ((_, node), range) in graph.iter().zip(graph.index_ranges()) {
        if let Op::Param(param) = node.op
            && range > IDS_IN_FP16
            && specs[param.weight].dtype == TensorType::Fp16
        {
            specs[param.weight].dtype = TensorType::Fp32;
        }
    }
}

/// A `.bin` holds a shared weight once: with its last user if it is trained, else with its first.
fn in_file_order(net: &Net, declared: Declared, uses_by_layer: &[Range<usize>]) -> Vec<WeightSpec> {
    let Declared {
        mut specs, uses, ..
    } = declared;
    let readers = net.readers();
    let mut feeds_weights = vec![false; readers.len()];
    for layer in (0..readers.len()).rev() {
        let weighted = |&reader: &usize| feeds_weights[reader] || !uses_by_layer[reader].is_empty();
        feeds_weights[layer] = readers[layer].iter().any(weighted);
    }
    let mut user_counts = vec![0; specs.len()];
    for (layer, range) in uses_by_layer.iter().enumerate() {
        for position in range.clone() {
            let (spec, users) = (&mut specs[uses[position]], &mut user_counts[uses[position]]);
            if *users == 0 || spec.bin.moments {
                spec.bin.position = position;
            }
            spec.pretrained.in_head =
                (*users == 0 || spec.pretrained.in_head) && !feeds_weights[layer];
            *users += 1;
        }
    }
    for (spec, users) in specs.iter_mut().zip(user_counts) {
        spec.bin.moments &= users == 1;
    }
    specs.sort_by_key(|spec| spec.bin.position);
    specs
}
