//! A `.tflite` file that a command is given, and how its inputs and outputs are shown.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::job::Job;
use super::wording::Table;
use crate::formats::tflite::{self, Endpoint, Model};
use crate::ir::Graph;

pub fn is_tflite(path: &Path) -> bool {
    has_extension(path, "tflite")
}

pub fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension()
        .is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}

/// The file, and its ops for one call.
pub fn open_tflite(job: &Job) -> Result<(Model, Graph)> {
    let path = &job.model;
    ensure!(
        job.options.overrides.is_empty(),
        "--set changes an INI file, not a .tflite"
    );
    let mut file = Model::open(path)?;
    file.remove_unused_operators();
    let graph = tflite::runnable_graph(&file, &file.output_tensors(), 1);
    let graph = graph.with_context(|| format!("cannot use {}", path.display()))?;
    ensure!(
        !file.outputs.is_empty(),
        "{} has no outputs",
        path.display()
    );
    Ok((file, graph))
}

pub fn describe_inputs(file: &Model) -> Value {
    let mut inputs = describe_ends(file, &file.inputs);
    for (&index, preparation) in &file.metadata.preparations {
        if let Some(input) = inputs.get_mut(index) {
            input["preparation"] = json!(preparation);
        }
    }
    inputs
}

pub fn describe_outputs(file: &Model) -> Value {
    describe_ends(file, &file.outputs)
}

/// Names, types, shapes (−1 where free) and quantization, as JSON.
fn describe_ends(file: &Model, ends: &[Endpoint]) -> Value {
    let describe = |end: &Endpoint| {
        let tensor = &file.tensors[end.tensor];
        let mut keys =
            json!({"name": end.name, "type": tensor.kind.name(), "shape": signature(tensor)});
        if let Some(quantization) = &tensor.quantization {
            keys["scale"] = quantization.scales[0].into();
            keys["zero_point"] = quantization.zero_points[0].into();
        }
        keys
    };
    ends.iter().map(describe).collect()
}

fn signature(tensor: &tflite::Tensor) -> Vec<i64> {
    let size = |(axis, &size): (usize, &usize)| match tensor.free_axes.contains(&axis) {
        true => -1,
        false => size as i64,
    };
    tensor.shape.iter().enumerate().map(size).collect()
}

pub fn ends_table(file: &Model) -> Table {
    let mut table = Table::new(&["", "name", "shape", "type"], 4);
    for (side, ends) in [("input", &file.inputs), ("output", &file.outputs)] {
        for end in ends {
            let tensor = &file.tensors[end.tensor];
            let mut kind = tensor.kind.name().to_owned();
            if let Some(quantization) = &tensor.quantization {
                let (scale, zero) = (quantization.scales[0], quantization.zero_points[0]);
                kind += &format!(", scale {scale}, zero point {zero}");
            }
            table.row([
                side.to_owned(),
                end.name.clone(),
                format!("{:?}", signature(tensor)),
                kind,
            ]);
        }
    }
    table
}

/// How many calls to make at once, where `graph` is one call of `batch` samples.
pub fn calls_at_once(graph: &Graph, batch: usize, samples: usize) -> usize {
    // A file is run on this many samples at once, if their activations stay within so many values.
    const MOST_ROWS: usize = 32;
    const MOST_ACTIVATIONS: usize = 1 << 24;

    let computed = graph.nodes.iter().filter(|node| !node.inputs.is_empty());
    let activations = computed.fold(1usize, |sum, node| sum.saturating_add(node.size()));
    (MOST_ACTIVATIONS / activations)
        .min(MOST_ROWS.min(samples) / batch)
        .max(1)
}
