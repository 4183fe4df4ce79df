//! `inspect` on a `.tflite` file.

use std::fmt::Write;

use anyhow::Result;
use serde::Serialize;
use serde_json::{Value, json};

use super::dot::dot;
use crate::formats::tflite::micro::Needs;
use crate::formats::tflite::{self, Builtin, Model};
use crate::ir::Graph;
use crate::run::job::Job;
use crate::run::tflite_file::{describe_inputs, describe_outputs, ends_table, open_tflite};
use crate::run::wording::{Format, Table};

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
    let mut flops = vec![0u64; file.operators.len()];
    for (id, _) in graph.iter() {
        // The layers of an imported graph are named by their operators' positions.
        if let Ok(position) = graph.layer_name(id).parse::<usize>() {
            flops[position] = flops[position].saturating_add(graph.flops(id));
        }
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
    let (mut rows, uses) = (Vec::new(), file.uses());
    for (operator, &flops) in file.operators.iter().zip(&flops) {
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
        // A loop's counter is of no use, and its results are where a backbone may be cut.
        let groups = match operator.kind {
            Builtin::While => {
                Vec::from_iter(operator.outputs.chunks(1).filter(|it| uses[it[0]] > 0))
            }
            _ => vec![&operator.outputs[..]],
        };
        rows.extend(groups.into_iter().map(|outputs| Row {
            name: &file.tensors[outputs[0]].name,
            kind: match operator.kind {
                Builtin::Enter => "WHILE (start)",
                kind => file.op_name(kind),
            },
            inputs: inputs.clone(),
            output_shapes: outputs.iter().map(|&x| &*file.tensors[x].shape).collect(),
            output_type: file.tensors[outputs[0]].kind.name(),
            parameters,
            flops,
        }));
    }
    rows
}

pub fn inspect(job: &Job, format: Format) -> Result<String> {
    let (file, graph) = &open_tflite(job)?;
    let rows = &rows(file, graph);
    if format == Format::Dot {
        return Ok(dot(rows.iter().map(|row| {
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
        return Ok(keys.to_string());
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
    let mut text = format!("{table}\n\n{}\n\n", ends_table(file));
    for port in ports.filter(|port| !port.description.is_empty()) {
        writeln!(text, "{}: {}", port.name, port.description)?;
        if !port.labels.is_empty() {
            writeln!(text, "  {}", port.labels.join(", "))?;
        }
    }
    writeln!(text, "{parameters} parameters, {flops} FLOPs per call")?;
    writeln!(text, "Ops: {}", ops.join(", "))?;
    let arena = needs
        .arena_in_words()
        .map(|words| format!("TFLite Micro: {words}"));
    text.extend(
        arena
            .into_iter()
            .chain(needs.warning())
            .map(|line| line + "\n"),
    );
    Ok(text)
}
