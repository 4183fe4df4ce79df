//! Opens a `.tflite` file, and `inspect`s it.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde_json::{Value, json};

use super::Globals;
use super::inspect::{Format, dot};
use super::output::{Table, print_json, print_line};
use crate::ir::Graph;
use crate::tflite::{self, Endpoint, Model, micro::Needs};

pub fn is_tflite(path: &Path) -> bool {
    has_extension(path, "tflite")
}

pub fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension()
        .is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}

/// The file, and its ops for one call.
pub fn open(path: &Path, globals: &Globals) -> Result<(Model, Graph)> {
    ensure!(
        globals.set.is_empty(),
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

/// An operator, under the name of its first output.
#[derive(Serialize)]
struct Row<'a> {
    name: &'a str,
    #[serde(rename = "type")]
    kind: &'a str,
    inputs: Vec<&'a str>,
    output_shapes: Vec<&'a [usize]>,
    output_type: &'a str,
    parameters: usize,
    flops: u64,
}

/// The operators that read more than constants. Each weight counts for the first that uses it.
fn rows<'a>(file: &'a Model, graph: &Graph) -> Vec<Row<'a>> {
    let mut flops = vec![0u64; file.operators.len() + 1];
    for (id, node) in graph.iter() {
        flops[node.layer] = flops[node.layer].saturating_add(graph.flops(id));
    }
    let mut known: Vec<_> = file
        .tensors
        .iter()
        .map(tflite::Tensor::is_constant)
        .collect();
    let is_weight =
        |x: &tflite::Tensor| x.quantization.is_some() || x.kind.name().starts_with("float");
    let weights = file.tensors.iter().map(|x| {
        if x.is_constant() && is_weight(x) {
            x.size()
        } else {
            0
        }
    });
    let mut uncounted: Vec<_> = weights.collect();
    let mut rows = Vec::new();
    for (operator, &flops) in file.operators.iter().zip(&flops[1..]) {
        let parameters = operator
            .operands()
            .map(|x| std::mem::take(&mut uncounted[x]))
            .sum();
        let (computed, first) = (
            operator.operands().filter(|&x| !known[x]),
            operator.outputs[0],
        );
        let inputs: Vec<_> = computed.map(|x| &*file.tensors[x].name).collect();
        if inputs.is_empty() {
            (known[first], uncounted[first]) = (true, parameters);
            continue;
        }
        rows.push(Row {
            name: &file.tensors[first].name,
            kind: file.op_name(operator.kind),
            inputs,
            output_shapes: operator
                .outputs
                .iter()
                .map(|&x| &*file.tensors[x].shape)
                .collect(),
            output_type: file.tensors[first].kind.name(),
            parameters,
            flops,
        });
    }
    rows
}

pub fn inspect(path: &Path, format: Format, globals: &Globals) -> Result<()> {
    let (file, graph) = &open(path, globals)?;
    let rows = &rows(file, graph);
    if format == Format::Dot {
        return print_line(dot(rows.iter().map(|row| {
            let label = format!("{}\n{} {:?}", row.name, row.kind, row.output_shapes[0]);
            (
                row.name.to_owned(),
                label,
                row.inputs.iter().map(|&name| name.to_owned()).collect(),
            )
        })));
    }
    let parameters: usize = rows.iter().map(|row| row.parameters).sum();
    let flops = rows
        .iter()
        .map(|row| row.flops)
        .fold(0, u64::saturating_add);
    let needs = Needs::of(file);
    let ops: Vec<_> = file
        .op_kinds()
        .into_iter()
        .map(|kind| file.op_name(kind))
        .collect();
    let metadata = &file.metadata;
    let ports = metadata.inputs.iter().chain(&metadata.outputs);
    if format == Format::Json {
        let describe = |port: &tflite::PortMetadata| json!({"name": port.name, "description": port.description, "labels": port.labels});
        let mut keys = json!({
            "layers": rows,
            "inputs": describe_inputs(file),
            "outputs": describe_outputs(file),
            "metadata": ports.map(describe).collect::<Value>(),
            "parameters": parameters,
            "flops": flops,
            "ops": ops,
        });
        needs.add_to(&mut keys);
        return print_json(&keys);
    }
    let mut table = Table::new(&["tensor", "op", "shape", "type", "parameters", "FLOPs"], 4);
    for row in rows {
        // Google's converter joins the names of all the ops that it fused.
        let name = row.name.split(';').next().unwrap_or_default();
        let text = [
            name,
            row.kind,
            &format!("{:?}", row.output_shapes[0]),
            row.output_type,
        ];
        let numbers = [row.parameters.to_string(), row.flops.to_string()];
        table.row(text.map(str::to_owned).into_iter().chain(numbers));
    }
    print_line(format_args!("{table}\n\n{}\n", ends_table(file)))?;
    for port in ports.filter(|port| !port.description.is_empty()) {
        print_line(format_args!("{}: {}", port.name, port.description))?;
        if !port.labels.is_empty() {
            print_line(format_args!("  {}", port.labels.join(", ")))?;
        }
    }
    print_line(format_args!(
        "{parameters} parameters, {flops} FLOPs per call"
    ))?;
    print_line(format_args!("Ops: {}", ops.join(", ")))?;
    let arena = needs
        .arena_in_words()
        .map(|words| format!("TFLite Micro: {words}"));
    arena
        .into_iter()
        .chain(needs.warning())
        .try_for_each(print_line)
}
