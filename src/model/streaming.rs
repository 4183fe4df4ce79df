//! A recurrent model as one time step, with its state passed in and out.

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};

use super::net::Node;
use super::{Model, Port};
use crate::diagnostic::Diagnostic;
use crate::ir::Graph;
use crate::layers::{BATCH, COMMON, INPUT, LAYER, Mode, Order, SEQUENCE, Tensor};

pub(super) const HEIGHT: usize = 1;
pub(super) const WIDTH: usize = 2;

/// The graph's inputs are `inputs` and then `states`; its outputs are `outputs` and then `states`.
pub struct Step {
    pub graph: Graph,
    /// The model's inputs, with one step of each that is a sequence.
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    /// Each starts as zeros.
    pub states: Vec<Port>,
}

pub(super) fn is_recurrent(node: &Node) -> bool {
    matches!(node.kind(), "rnn" | "gru" | "lstm") && !node.keys().get(COMMON.distribute)
}

impl Model {
    pub fn lower_streaming(&self, rows: usize) -> Result<Step> {
        ensure!(
            self.net.nodes.iter().any(is_recurrent),
            "only a model with an rnn, gru or lstm layer can be streamed; for a cell, export a model \
             that holds it once, whose state is then among the inputs and outputs"
        );
        let time_axes = self.input_time_axes();
        self.check_steps_are_independent(&time_axes)?;
        let mut inputs = self.inputs.clone();
        for (port, layer) in inputs.iter_mut().zip(&self.net.inputs) {
            if let Some(&axis) = time_axes.get(&**layer) {
                port.shape[axis] = 1;
            }
        }
        let mut lowering = self.lower_layers(Mode::Streaming, rows, &inputs, &[])?;
        let (outputs, mut results): (Vec<_>, Vec<_>) = lowering.outputs()?.into_iter().unzip();
        let mut states = Vec::new();
        for (name, id) in std::mem::take(&mut lowering.effects.states) {
            let state = Tensor::new(&lowering.ops, id, Order::PLANAR);
            results.push(state.view(&mut lowering.ops, Order::PLANAR, 3)?);
            states.push(Port {
                name,
                shape: state.shape,
            });
        }
        Ok(Step {
            graph: lowering.finish(Default::default(), results),
            inputs,
            outputs,
            states,
        })
    }

    /// The time axis of each input that leads to a recurrent layer: the height, or the width of ids.
    fn input_time_axes(&self) -> HashMap<&str, usize> {
        let mut wanted = HashMap::new();
        let mut axes = HashMap::new();
        for node in self.net.nodes.iter().rev() {
            let axis = match wanted.get(node.name()) {
                _ if is_recurrent(node) => HEIGHT,
                Some(_) if node.kind() == "embedding" => WIDTH,
                Some(&axis) => axis,
                None => continue,
            };
            wanted.extend(node.inputs.iter().map(|link| (&*link.from.layer, axis)));
            if node.is_model_input() && node.input_shapes()[0][axis] > 1 {
                axes.insert(node.name(), axis);
            }
        }
        axes
    }

    /// Only a recurrent layer may carry anything from one step to another.
    fn check_steps_are_independent(&self, input_axes: &HashMap<&str, usize>) -> Result<()> {
        let mut axes = HashMap::new();
        let positions = self.net.positions();
        for node in &self.net.nodes {
            let from_inputs = node
                .inputs
                .iter()
                .find_map(|link| axes.get(&*link.from.layer));
            let Some(&axis) = from_inputs.or(input_axes.get(node.name())) else {
                continue;
            };
            let source_shape =
                |layer: &str, index: usize| self.layers[positions[layer]].output_shapes[index];
            let has_untimed_rows = node.inputs.iter().any(|link| {
                !axes.contains_key(&*link.from.layer)
                    && source_shape(&link.from.layer, link.from.index)[axis] > 1
            });
            let channels = node
                .inputs
                .first()
                .map_or(1, |link| source_shape(&link.from.layer, link.from.index)[0]);
            if has_untimed_rows || !keeps_steps_apart(node, axis, channels) {
                let message = format!(
                    "[{}] needs the whole sequence at once, so the model cannot be streamed",
                    node.written_name()
                );
                bail!(Diagnostic::new(node.span(), message));
            }
            if !is_recurrent(node) || node.keys().get(SEQUENCE.return_sequences) {
                axes.insert(
                    node.name(),
                    if node.kind() == "embedding" {
                        HEIGHT
                    } else {
                        axis
                    },
                );
            }
        }
        Ok(())
    }
}

pub(super) fn keeps_steps_apart(node: &Node, time: usize, channels: usize) -> bool {
    let keys = node.keys();
    let avoids_time = |default: usize| keys.get(BATCH.axis).unwrap_or(default) != time + 1;
    match node.kind() {
        _ if keys.get(COMMON.distribute) => time == HEIGHT,
        "input" => !keys.get(INPUT.normalization) && !keys.get(INPUT.standardization),
        "activation" => time == HEIGHT || keys.get(COMMON.activation) != "softmax",
        "embedding" => time == WIDTH,
        "rnn" | "gru" | "lstm" | "fully_connected" | "gated_mlp" | "rms_norm" => time == HEIGHT,
        "layer_normalization" => !keys.get(LAYER.axis).contains(&(time + 1)),
        "batch_normalization" => avoids_time(if channels > 1 { 1 } else { 3 }),
        "concat" => avoids_time(if channels > 1 { 3 } else { 1 }),
        "split" | "slice" | "reduce_sum" | "reduce_mean" => avoids_time(time + 1),
        "identity"
        | "multiout"
        | "dropout"
        | "cast"
        | "preprocess_flip"
        | "preprocess_translate" => true,
        "addition" | "add" | "subtract" | "multiply" | "divide" | "swiglu" => true,
        "pow" | "sqrt" | "negative" | "sin" | "cos" | "tan" => true,
        _ => node.layer.kind.loss.is_some(),
    }
}
