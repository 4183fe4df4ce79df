//! `inspect`: a model's layers and memory, or what any stage of compiling makes of it.

mod dot;
mod network;

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use super::job::{EXTENSIONS, Engine, Job, ModelFile};
use super::measure::{engine_options, with_precision};
use super::train::memory_use;
use super::wording::{Format, Table, with_commas};
use crate::data::{Fitted, usual_class_labels};
use crate::engine::{Cpu, MemoryUse, Planner};
use crate::formats::is_network_file;
use crate::graph::{GRAPH_STAGES, Listing, Watch};
use crate::ir::{Element, Graph, Id, Node, Op, Part};
use crate::layers::{Mode, spell};
use crate::model::{LayerSummary, Model, pass_names};
use dot::dot;

const LOWER: &str = "lower";
/// Only the GPU has this stage, so asking for it chooses that engine.
const SHADERS: &str = "shaders";

/// What `inspect` can stop after, in order.
pub fn stages() -> Vec<&'static str> {
    pass_names()
        .chain([LOWER])
        .chain(GRAPH_STAGES)
        .chain(Cpu::STAGES.iter().copied())
        .chain([SHADERS])
        .collect()
}

pub fn inspect(job: &Job, after: Option<&str>, format: Format) -> Result<String> {
    if is_network_file(&job.model) {
        ensure!(
            after.is_none(),
            "--after shows the passes of an INI file, not of a .tflite or an .onnx"
        );
        return network::inspect(job, format);
    }
    let file = job.file()?;
    match after {
        None => show_model(&file, format),
        Some(LOWER) => {
            let model = file.load(&[])?;
            Ok(show_ops(
                LOWER,
                &model,
                &model.lower(Mode::Infer, model.settings.batch_size)?,
                format,
            ))
        }
        Some(pass) if pass_names().any(|name| name == pass) => {
            let layers = Model::layers_after(
                pass,
                (&job.model).into(),
                &job.options.overrides,
                &EXTENSIONS,
            )?;
            Ok(show_outline(pass, &layers, format))
        }
        Some(stage) => show_stage(&file, stage, format),
    }
}

/// Of the training step that `train` would choose.
fn show_stage(file: &ModelFile, stage: &str, format: Format) -> Result<String> {
    let (model, mut wishes) = (file.load(&[])?, file.options.clone());
    if stage == SHADERS {
        wishes.engine.get_or_insert(Engine::Gpu);
    }
    let compiler = wishes.compiler(&model)?;
    let model = with_loss(file, &model)?.unwrap_or(model);
    let (batch, classes) = (model.settings.batch_size, usual_class_labels(&model));
    let lower = |rows| model.lower_with_classes(Mode::Train { batch }, rows, &classes, None);
    let options = engine_options(&model, &Fitted::default(), file.options.for_engine()?)?;
    let options = with_precision(&model, &options);
    let optimizer = model.optimizer.clone().unwrap_or_default();
    let planner = Planner::new(
        &*compiler,
        &lower,
        batch,
        &optimizer,
        &model.weights,
        &options,
    );
    let watch = Watch {
        stage,
        ..Watch::default()
    };
    planner.plan(planner.choose()?.strategy, &watch)?;
    match (watch.seen.into_inner(), format) {
        (None, _) if stages().contains(&stage) => bail!(
            "this engine has no stage `{stage}`: `sweep` is the CPU's, and `shaders` the GPU's"
        ),
        (None, _) => bail!(
            "there is no stage `{stage}`; they are {}",
            stages().join(", ")
        ),
        (Some(Listing::Ops(graph)), _) => Ok(show_ops(stage, &model, &graph, format)),
        (_, Format::Dot) => {
            bail!("after `{stage}` there are steps, not a graph; leave out --format dot")
        }
        (Some(Listing::Lines(lines)), Format::Json) => {
            Ok(json!({"after": stage, "lines": lines}).to_string())
        }
        (Some(Listing::Lines(lines)), _) => Ok(lines.join("\n")),
    }
}

fn show_model(file: &ModelFile, format: Format) -> Result<String> {
    let model = file.load(&[])?;
    if format == Format::Dot {
        return Ok(layers_as_dot(&model.layers));
    }
    let flops = model
        .layers
        .iter()
        .map(|layer| layer.flops)
        .fold(0, u64::saturating_add);
    if format == Format::Json {
        let memory = training_memory(file, &model)?;
        let parts = memory_parts(&memory).map(|(key, _, bytes)| (key.to_owned(), bytes.into()));
        let keys = json!({ "layers": model.layers, "inputs": model.inputs,
            "outputs": model.outputs,
            "parameters": model.parameters(),
            "trainable_parameters": model.trainable_parameters(),
            "flops": flops,
            "batch_size": model.settings.batch_size,
            "training_memory_bytes": memory.total(),
            "memory_bytes": serde_json::Map::from_iter(parts),
        });
        return Ok(keys.to_string());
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
        let [parameters, flops] = [layer.parameters, layer.flops].map(with_commas);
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
        [model.parameters(), model.trainable_parameters(), flops].map(with_commas);
    let layers = format!(
        "{table}\n\nParameters: {parameters} ({trainable} trainable)\nFLOPs: {flops} per sample, forward\n"
    );

    let memory = training_memory(file, &model)?;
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
    Ok(format!("{layers}\n{table}"))
}

/// A model without a loss is planned as if it had `mse`.
fn with_loss(file: &ModelFile, model: &Model) -> Result<Option<Model>> {
    let loss = Vec::from_iter("model.loss=mse".parse());
    model
        .labels
        .is_empty()
        .then(|| file.load(&loss))
        .transpose()
}

fn training_memory(file: &ModelFile, model: &Model) -> Result<MemoryUse> {
    let with_loss = with_loss(file, model)?;
    let model = with_loss.as_ref().unwrap_or(model);
    let options = engine_options(model, &Fitted::default(), file.options.for_engine()?)?;
    memory_use(&*file.options.compiler(model)?, model, &options)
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

fn show_outline(pass: &str, layers: &[LayerSummary], format: Format) -> String {
    let outline = |layer: &LayerSummary| {
        json!({"name": layer.name, "type": layer.kind, "inputs": layer.inputs,
            "shared_from": layer.shared_from})
    };
    let line = |layer: &LayerSummary| {
        let shared = layer
            .shared_from
            .as_ref()
            .map(|owner| format!(" shared_from {owner}"));
        format!(
            "{} = {}({}){}",
            layer.name,
            layer.kind,
            layer.inputs.join(", "),
            shared.unwrap_or_default()
        )
    };
    match format {
        Format::Dot => layers_as_dot(layers),
        Format::Json => {
            json!({"after": pass, "layers": Vec::from_iter(layers.iter().map(outline))}).to_string()
        }
        _ => Vec::from_iter(layers.iter().map(line)).join("\n"),
    }
}

fn show_ops(stage: &str, model: &Model, graph: &Graph, format: Format) -> String {
    let describe = |node: &Node| match node.op {
        Op::Param(param) if param.part == Part::Values => {
            format!("Param {}", model.weights[param.weight].name)
        }
        _ => node.op.to_string(),
    };
    match format {
        Format::Text | Format::Markdown => graph.to_string(),
        Format::Json => {
            let numbers = |ids: &[Id]| Vec::from_iter(ids.iter().map(|id| id.0));
            let op = |(id, node): (Id, &Node)| {
                json!({"id": id.0, "op": node.op.name(), "text": describe(node),
                    "inputs": numbers(&node.inputs), "shape": node.shape,
                    "integer": node.element == Element::Integer, "layer": graph.layer_name(id)})
            };
            let ops: Vec<Value> = graph.iter().map(op).collect();
            json!({"after": stage, "layers": model.layers, "ops": ops, "outputs": numbers(&graph.outputs)}).to_string()
        }
        Format::Dot => dot(graph.iter().map(|(id, node)| {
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
        })),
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
