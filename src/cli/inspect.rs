//! `trainer inspect`: a model's layers and memory, or its graph after any pass.

use std::path::PathBuf;

use anyhow::Result;
use clap::builder::PossibleValuesParser;
use indicatif::HumanCount;
use serde_json::{Value, json};

use super::output::{Table, print_json, print_line};
use super::{Globals, load, tflite_model};
use crate::cpu::MemoryUse;
use crate::ir::{Graph, Id, Node, Op};
use crate::layers::{Mode, spell};
use crate::model::{LayerSummary, Model, pass_names};

pub const EXAMPLES: &str = "\
Examples:
  trainer inspect                          Layers, shapes, parameters and planned memory
  trainer inspect --after recurrent        The layers once the cells are unrolled
  trainer inspect --after lower            The ops
  trainer inspect --format dot | dot -Tsvg > model.svg
  trainer inspect model.tflite";

const LOWER: &str = "lower";

#[derive(clap::Args)]
pub struct Args {
    /// An INI or .tflite file
    #[arg(default_value = "model.ini")]
    model: PathBuf,
    /// Show the graph as it stands after this pass
    #[arg(long, value_name = "PASS", value_parser = PossibleValuesParser::new(pass_names().chain([LOWER])))]
    after: Option<String>,
    /// The form of the output
    #[arg(long, value_enum, default_value_t = Format::Text)]
    format: Format,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
    Dot,
}

pub fn run(args: Args, globals: &Globals) -> Result<()> {
    let format = if globals.json {
        Format::Json
    } else {
        args.format
    };
    match args.after.as_deref() {
        after if tflite_model::is_tflite(&args.model) => {
            anyhow::ensure!(
                after.is_none(),
                "--after shows the passes of an INI file, not of a .tflite"
            );
            tflite_model::inspect(&args.model, format, globals)
        }
        None => show_model(&args, format, globals),
        Some(LOWER) => {
            let model = load::model(&args.model, globals)?;
            show_ops(
                &model,
                &model.lower(Mode::Infer, model.settings.batch_size)?,
                format,
            )
        }
        Some(pass) => {
            let layers = Model::layers_after(pass, &args.model, &globals.set, &load::EXTENSIONS)?;
            show_outline(pass, &layers, format)
        }
    }
}

fn show_model(args: &Args, format: Format, globals: &Globals) -> Result<()> {
    let model = load::model(&args.model, globals)?;
    if format == Format::Dot {
        return print_line(layers_as_dot(&model.layers));
    }
    let flops = model
        .layers
        .iter()
        .map(|layer| layer.flops)
        .fold(0, u64::saturating_add);
    if format == Format::Json {
        let memory = training_memory(&model, globals)?;
        let parts = memory_parts(&memory).map(|(key, _, bytes)| (key.to_owned(), bytes.into()));
        return print_json(&json!({
            "layers": model.layers,
            "inputs": model.inputs,
            "outputs": model.outputs,
            "parameters": model.parameters(),
            "trainable_parameters": model.trainable_parameters(),
            "flops": flops,
            "batch_size": model.settings.batch_size,
            "training_memory_bytes": memory.total(),
            "memory_bytes": serde_json::Map::from_iter(parts),
        }));
    }
    let mut table = Table::new(
        &["Layer", "Type", "Inputs", "Output", "Parameters", "FLOPs"],
        4,
    );
    for layer in &model.layers {
        let shapes: Vec<_> = layer
            .output_shapes
            .iter()
            .map(|&shape| spell(shape))
            .collect();
        let [parameters, flops] =
            [layer.parameters, layer.flops].map(|count| HumanCount(count).to_string());
        table.row([
            layer.name.clone(),
            layer.kind.to_owned(),
            shortened(&layer.inputs),
            shortened(&shapes),
            parameters,
            flops,
        ]);
    }
    let [parameters, trainable, flops] =
        [model.parameters(), model.trainable_parameters(), flops].map(HumanCount);
    print_line(format!(
        "{table}\n\nParameters: {parameters} ({trainable} trainable)\nFLOPs: {flops} per sample, forward\n"
    ))?;

    let memory = training_memory(&model, globals)?;
    let mut table = Table::new(
        &[
            &format!("Training memory, batch of {}", model.settings.batch_size),
            "MB",
        ],
        1,
    );
    for (_, name, bytes) in memory_parts(&memory)
        .into_iter()
        .chain([("", "total", memory.total())])
    {
        table.row([
            name.to_owned(),
            format!("{:.1}", bytes as f64 / f64::from(1 << 20)),
        ]);
    }
    print_line(table)
}

/// A model without a loss is planned as if it had `mse`.
fn training_memory(model: &Model, globals: &Globals) -> Result<MemoryUse> {
    if !model.labels.is_empty() {
        return crate::train::memory_use(model, globals.threads());
    }
    let mut set = globals.set.clone();
    set.extend("model.loss=mse".parse());
    let with_loss = load::model(&model.path, &Globals { set, ..*globals })?;
    crate::train::memory_use(&with_loss, globals.threads())
}

/// Each part's key in JSON, its name in text, and its bytes.
fn memory_parts(memory: &MemoryUse) -> [(&'static str, &'static str, u64); 6] {
    [
        ("weights", "weights", memory.weights),
        ("optimizer", "optimizer state", memory.optimizer),
        ("activations", "activations", memory.activations),
        ("scratch", "scratch", memory.scratch),
        ("data", "data", memory.data),
        ("process", "the program itself", memory.process),
    ]
}

/// A list short enough for a table's cell.
fn shortened(items: &[String]) -> String {
    match items {
        [first, _, _, _, .., last] => format!("{first}, ... {last} ({} in all)", items.len()),
        _ => items.join(", "),
    }
}

fn show_outline(pass: &str, layers: &[LayerSummary], format: Format) -> Result<()> {
    match format {
        Format::Dot => print_line(layers_as_dot(layers)),
        Format::Json => {
            let outline = |layer: &LayerSummary| json!({"name": layer.name, "type": layer.kind, "inputs": layer.inputs, "shared_from": layer.shared_from});
            print_json(
                &json!({"after": pass, "layers": Vec::from_iter(layers.iter().map(outline))}),
            )
        }
        Format::Text => layers.iter().try_for_each(|layer| {
            let shared = layer
                .shared_from
                .as_ref()
                .map_or(String::new(), |owner| format!(" shared_from {owner}"));
            print_line(format!(
                "{} = {}({}){shared}",
                layer.name,
                layer.kind,
                layer.inputs.join(", ")
            ))
        }),
    }
}

fn show_ops(model: &Model, graph: &Graph, format: Format) -> Result<()> {
    let describe = |node: &Node| match node.op {
        Op::Param(param) => format!("Param {}", model.weights[param.weight].name),
        _ => node.op.to_string(),
    };
    match format {
        Format::Text => print_line(graph.to_string().trim_end()),
        Format::Json => {
            let numbers = |ids: &[Id]| Vec::from_iter(ids.iter().map(|id| id.0));
            let op = |(id, node): (Id, &Node)| json!({"id": id.0, "op": node.op.name(), "text": describe(node), "inputs": numbers(&node.inputs), "shape": node.shape, "layer": graph.layer_name(id)});
            let ops: Vec<Value> = graph.iter().map(op).collect();
            print_json(
                &json!({"after": LOWER, "layers": model.layers, "ops": ops, "outputs": numbers(&graph.outputs)}),
            )
        }
        Format::Dot => print_line(dot(graph.iter().map(|(id, node)| {
            let label = format!(
                "{}\n{:?}\n{}",
                describe(node),
                node.shape,
                graph.layer_name(id)
            );
            (
                id.to_string(),
                label,
                node.inputs.iter().map(Id::to_string).collect(),
            )
        }))),
    }
}

fn layers_as_dot(layers: &[LayerSummary]) -> String {
    dot(layers.iter().map(|layer| {
        let shapes: Vec<_> = layer
            .output_shapes
            .iter()
            .map(|&shape| spell(shape))
            .collect();
        let label = format!("{}\n{} {}", layer.name, layer.kind, shortened(&shapes));
        let source = |input: &String| input.split('(').next().unwrap_or(input).to_owned();
        (
            layer.name.clone(),
            label.trim_end().to_owned(),
            layer.inputs.iter().map(source).collect(),
        )
    }))
}

/// A Graphviz graph of nodes, each a name, a label and the names that it reads.
pub fn dot(nodes: impl Iterator<Item = (String, String, Vec<String>)>) -> String {
    let quoted = |text: &str| {
        let escaped = text
            .replace('\\', "\\\\")
            .replace('"', "\\\"")
            .replace('&', "&amp;");
        format!("\"{}\"", escaped.replace('\n', "\\n"))
    };
    let mut lines = vec![
        "digraph model {".to_owned(),
        "  node [shape=box];".to_owned(),
    ];
    for (name, label, sources) in nodes {
        lines.push(format!("  {} [label={}];", quoted(&name), quoted(&label)));
        lines.extend(
            sources
                .iter()
                .map(|source| format!("  {} -> {};", quoted(source), quoted(&name))),
        );
    }
    lines.join("\n") + "\n}"
}
