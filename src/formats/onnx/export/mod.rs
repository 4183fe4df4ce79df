//! Turns an inference graph into an `.onnx` file with a free batch axis.
//!
//! The model is lowered at two batch sizes, and whatever differs between the two depends on the batch.

mod emit;
mod tensors;
mod windows;

use anyhow::{Context, Result, ensure};
use prost::Message;

use super::proto::{self, Dimension, Entry, ValueInfo};
use crate::formats::inference::{Weights, for_inference, rewritten};
use crate::formats::{Feeding, Interface};
use crate::ir::Graph;
use tensors::Emitter;

const OPSET: i64 = 18;
/// The oldest that has that opset, so that the most runtimes take the file.
const IR_VERSION: i64 = 8;
/// Protocol buffers end there.
const MOST_BYTES: usize = i32::MAX as usize;
/// Too large for a broadcast to be folded. Later pairs serve a model with an axis of such a size.
const BATCHES: [[usize; 2]; 3] = [[67, 71], [73, 79], [83, 89]];

/// What a file says beside its graph.
pub struct Description {
    pub name: String,
    /// Of each input, and then of each output.
    pub ends: Vec<String>,
    /// Of each input.
    pub feeding: Vec<Feeding>,
    pub metadata: Vec<(String, String)>,
}

/// `lower` gives the model for so many samples, with inputs and outputs of `[N, C, H, W]`.
pub fn export(
    lower: &dyn Fn(usize) -> Result<Graph>,
    weights: Weights,
    interface: &Interface,
    description: Description,
) -> Result<Vec<u8>> {
    ensure!(
        cfg!(feature = "onnx"),
        "this build writes no ONNX; it needs the feature `onnx`"
    );
    let simplified = |rows| {
        for_inference(
            &interface.wrap(&lower(rows)?)?,
            weights,
            usize::MAX,
            rewritten,
        )
    };
    let mut found = None;
    for batches in BATCHES {
        let graphs = [simplified(batches[0])?, simplified(batches[1])?];
        let [small, large] = graphs.each_ref().map(|it| {
            it.nodes.iter().map(|node| {
                (
                    std::mem::discriminant(&node.op),
                    &node.inputs,
                    node.shape.len(),
                )
            })
        });
        if small.eq(large) {
            found = Some((graphs, batches));
            break;
        }
    }
    let (graphs, batches) = found.context("this model cannot have a free batch axis")?;
    let (graph, ports) = (&graphs[0], || {
        interface.inputs.iter().chain(&interface.outputs)
    });
    let mut emitter = Emitter::new(&graphs, batches);
    // An output may be named like an input, and ONNX has one space of names.
    let names = Vec::from_iter(ports().map(|port| emitter.unique(&port.name)));
    let (input_names, output_names) = names.split_at(interface.inputs.len());
    emitter.first_input.clone_from(&names[0]);
    let kinds = Vec::from_iter((0..names.len()).map(|end| {
        match description.feeding.get(end).unwrap_or(&Feeding::Floats) {
            Feeding::Floats => proto::FLOAT,
            Feeding::Bytes => proto::UINT8,
            Feeding::Integers => proto::INT32,
        }
    }));
    for ((id, name), &kind) in graph.inputs().into_iter().zip(input_names).zip(&kinds) {
        emitter.input(id, name, kind);
    }
    for (id, _) in graph.iter() {
        emitter.layer = graph.layer_name(id);
        emitter
            .node(id)
            .with_context(|| format!("cannot export the layer `{}`", graph.layer_name(id)))?;
    }
    for (&id, name) in graph.outputs.iter().zip(output_names) {
        let value = emitter.plain(id)?;
        emitter.op("Identity", &[value], Vec::new());
        emitter.nodes.last_mut().expect("just added").output = vec![name.clone()];
    }
    let ids = graph
        .inputs()
        .into_iter()
        .chain(graph.outputs.iter().copied());
    let ends = ids.zip(names).zip(kinds).zip(description.ends);
    let mut input = Vec::from_iter(
        ends.map(|(((id, name), kind), text)| end(name, kind, &graph[id].shape, text)),
    );
    let file = proto::Model {
        ir_version: IR_VERSION,
        producer_name: env!("CARGO_PKG_NAME").to_owned(),
        producer_version: env!("CARGO_PKG_VERSION").to_owned(),
        graph: Some(proto::Graph {
            node: emitter.nodes,
            name: description.name,
            initializer: emitter.initializers,
            output: input.split_off(interface.inputs.len()),
            input,
        }),
        opset_import: vec![proto::OperatorSet {
            domain: String::new(),
            version: OPSET,
        }],
        metadata_props: description
            .metadata
            .into_iter()
            .map(|(key, value)| Entry { key, value })
            .collect(),
    };
    ensure!(
        file.encoded_len() <= MOST_BYTES,
        "an .onnx file holds at most 2 GB; export a model this large with --hf or --gguf"
    );
    Ok(file.encode_to_vec())
}

fn end(name: String, elem_type: i32, shape: &[usize], doc_string: String) -> ValueInfo {
    let batch = Dimension {
        dim_value: None,
        dim_param: Some("batch".to_owned()),
    };
    let sizes = shape[1..].iter().map(|&size| Dimension {
        dim_value: Some(size as i64),
        dim_param: None,
    });
    let shape = Some(proto::Shape {
        dim: [batch].into_iter().chain(sizes).collect(),
    });
    ValueInfo {
        name,
        kind: Some(proto::Type {
            tensor_type: Some(proto::TensorType { elem_type, shape }),
        }),
        doc_string,
    }
}
