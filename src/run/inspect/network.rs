//! `inspect` on a `.tflite` or an `.onnx` file.

use std::fmt::Write;

use anyhow::Result;
use serde_json::{Value, json};

use super::dot::dot;
use crate::formats::tflite::micro::Needs;
use crate::formats::{End, Network};
use crate::run::job::Job;
use crate::run::network_file::{
    Opened, describe_inputs, describe_outputs, ends_table, open_network,
};
use crate::run::wording::{Format, Table};

/// Shown for the sizes that nobody has given.
const USUAL_SIDE: usize = 224;
const USUAL_LENGTH: usize = 32;

pub fn inspect(job: &Job, format: Format) -> Result<String> {
    let assume = |input: &End, axis: usize| {
        let size = match (input.shape.len(), axis) {
            (4, 1) => 3,
            (4, _) => USUAL_SIDE,
            _ => USUAL_LENGTH,
        };
        tracing::info!(
            "`{}` is shown with {:?} = {size}; --size NAME=N sets that",
            input.name,
            input.shape[axis]
        );
        Some(size)
    };
    let Opened {
        file, operators, ..
    } = &open_network(job, &assume)?;
    if format == Format::Dot {
        return Ok(dot(operators.iter().map(|row| {
            (
                row.name.clone(),
                format!("{}\n{} {:?}", row.name, row.kind, row.output_shapes[0]),
                row.inputs.clone(),
            )
        })));
    }
    let parameters: usize = operators.iter().map(|row| row.parameters).sum();
    let flops = operators
        .iter()
        .map(|row| row.flops)
        .fold(0, u64::saturating_add);
    let (ops, needs, ends): (Vec<_>, _, _) = match file {
        Network::Tflite(file) => (
            file.op_kinds()
                .into_iter()
                .map(|kind| file.op_name(kind))
                .collect(),
            Some(Needs::of(file)),
            [describe_inputs(file), describe_outputs(file)],
        ),
        Network::Onnx(file) => (
            file.op_kinds().collect(),
            None,
            [json!(file.inputs), json!(file.outputs)],
        ),
    };
    let mut described = [file.inputs(), file.outputs()].concat();
    described.retain(|end| !end.description.is_empty() || !end.labels.is_empty());
    if format == Format::Json {
        let describe = |end: &End| json!({"name": end.name, "description": end.description, "labels": end.labels});
        let mut keys = json!({
            "layers": operators,
            "inputs": ends[0],
            "outputs": ends[1],
            "metadata": described.iter().map(describe).collect::<Value>(),
            "parameters": parameters,
            "flops": flops,
            "ops": ops,
        });
        needs.inspect(|needs| needs.add_to(&mut keys));
        return Ok(keys.to_string());
    }
    let mut table = Table::new(&["tensor", "op", "shape", "type", "parameters", "FLOPs"], 4);
    for row in operators {
        // Google's converter joins the names of all the ops that it fused.
        let name = row.name.split(';').next().unwrap_or_default();
        let text = [
            name,
            &row.kind,
            &format!("{:?}", row.output_shapes[0]),
            row.output_type,
        ];
        let numbers = [row.parameters.to_string(), row.flops.to_string()];
        table.row(text.map(str::to_owned).into_iter().chain(numbers));
    }
    let mut text = format!("{table}\n\n{}\n\n", ends_table(file));
    for end in described {
        writeln!(text, "{}: {}", end.name, end.description)?;
        if !end.labels.is_empty() {
            writeln!(text, "  {}", end.labels.join(", "))?;
        }
    }
    writeln!(text, "{parameters} parameters, {flops} FLOPs per call")?;
    writeln!(text, "Ops: {}", ops.join(", "))?;
    if let Some(needs) = needs {
        let arena = needs
            .arena_in_words()
            .map(|words| format!("TFLite Micro: {words}"));
        text.extend(
            arena
                .into_iter()
                .chain(needs.warning())
                .map(|line| line + "\n"),
        );
    }
    Ok(text)
}
