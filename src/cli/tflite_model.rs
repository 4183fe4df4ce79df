//! `inspect` and `predict` on a `.tflite` file.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde_json::{Value, json};
use tracing::warn;

use super::Globals;
use super::export::Reading;
use super::inspect::{Format, dot};
use super::output::{Table, print_json, print_line};
use super::predictions::{self, Meaning, OutputForm};
use crate::compile::Options;
use crate::cpu::{Engine, Inference};
use crate::data::{Fitted, Set};
use crate::ir::Graph;
use crate::model;
use crate::tflite::{self, Endpoint, Model, Port, micro};
use crate::weights::Store;

/// A file is run on this many samples at once, if their activations stay within so many values.
const MOST_ROWS: usize = 32;
const MOST_ACTIVATIONS: usize = 1 << 24;

pub fn is_tflite(path: &Path) -> bool {
    has_extension(path, "tflite")
}

fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension()
        .is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}

/// The file, and its ops for one call.
fn open(path: &Path, globals: &Globals) -> Result<(Model, Graph)> {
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

/// Names, types, shapes (−1 where free) and quantization, as JSON.
pub fn describe_ends(file: &Model, ends: &[Endpoint]) -> Value {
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
    let obstacles = micro::obstacles(file);
    let arena = obstacles.is_empty().then(|| micro::arena_bytes(file));
    let ops: Vec<_> = file
        .op_kinds()
        .into_iter()
        .map(|kind| file.op_name(kind))
        .collect();
    let metadata = &file.metadata;
    let ports = metadata.inputs.iter().chain(&metadata.outputs);
    if format == Format::Json {
        let describe = |port: &tflite::PortMetadata| json!({"name": port.name, "description": port.description, "labels": port.labels});
        return print_json(&json!({
            "layers": rows,
            "inputs": describe_ends(file, &file.inputs),
            "outputs": describe_ends(file, &file.outputs),
            "metadata": ports.map(describe).collect::<Value>(),
            "parameters": parameters,
            "flops": flops,
            "ops": ops,
            "micro_obstacles": obstacles,
            "arena_bytes": arena,
        }));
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
    print_line(match arena {
        Some(bytes) => format!("TFLite Micro: an arena of {bytes} bytes is enough"),
        None => format!("TFLite Micro cannot run it: {}", obstacles.join("; ")),
    })
}

pub fn predict(
    path: &Path,
    inputs: &[PathBuf],
    output: Option<&Path>,
    globals: &Globals,
) -> Result<()> {
    let (file, graph) = open(path, globals)?;
    let batch = batch_size(&graph);
    let reading =
        reading(&file, &graph, batch).with_context(|| format!("cannot use {}", path.display()))?;
    let is_array = |input: &&PathBuf| has_extension(input, "dat") || has_extension(input, "npy");
    let arrays = inputs.iter().filter(is_array).count();
    ensure!(
        arrays == 0 || arrays == inputs.len(),
        "arrays are read in the .tflite file's own order, so they need a command of their own"
    );
    let mut ports = Vec::new();
    for (end, &(shape, channels_last)) in file.inputs.iter().zip(&reading.inputs) {
        let [channels, height, width] = shape;
        let as_stored = channels_last && arrays > 0 && channels > 1;
        ports.push(Port {
            name: end.name.clone(),
            shape: if as_stored {
                [height, width, channels]
            } else {
                shape
            },
            channels_last: channels_last && !as_stored,
            affine: None,
        });
    }
    let wanted = ports.iter().map(|port| model::Port {
        name: port.name.clone(),
        shape: port.shape,
    });
    let set = Set::for_prediction(
        globals.memory_limit,
        &wanted.collect::<Vec<_>>(),
        inputs,
        &reading.fitted,
    )?;
    let is_foreign_image = file.metadata.own.is_none() && arrays == 0 && ports[0].channels_last;
    let normalization = is_foreign_image.then(|| normalization(&file)).flatten();

    let calls = calls_at_once(&graph, batch, set.len());
    let options = Options {
        threads: globals.threads(),
        memory_limit: globals.memory_limit,
        ..Options::default()
    };
    let graph = tflite::runnable_graph(&file, &file.output_tensors(), calls)?;
    let inference = Inference::compile(&graph, &[], &options)?;
    inference.memory().check_machine()?;
    let (mut engine, no_weights) = (Engine::new(options.threads)?, Store::initialize(&[], 0));

    predictions::deliver(&reading.outputs, output, globals.json, |emit| {
        let mut loader = set.in_order(calls * batch);
        while let Some(count) = loader.advance()? {
            let outputs = engine.infer(&inference, &no_weights, &mut |_, slots| {
                let sized = slots.iter_mut().zip(&ports);
                let mut used: Vec<_> = sized
                    .map(|(slot, port)| &mut slot[..count * port.size()])
                    .collect();
                loader.fill(0..count, &mut used)?;
                for (slot, port) in slots.iter_mut().zip(&ports) {
                    let (used, spare) = slot.split_at_mut(count * port.size());
                    used.copy_from_slice(&port.to_file_order(used));
                    spare.fill(0.0);
                }
                if let Some([means, deviations]) = &normalization {
                    let channels = means.iter().cycle().zip(deviations.iter().cycle());
                    for (value, (mean, deviation)) in slots[0].iter_mut().zip(channels) {
                        *value = (*value - mean) / deviation;
                    }
                }
                Ok(())
            })?;
            for row in 0..count {
                let sized = outputs.iter().zip(&reading.outputs);
                let sample = sized.map(|(values, form)| &values[row * form.size..][..form.size]);
                emit(
                    &set.name(loader.sample_index(row))?,
                    &sample.collect::<Vec<_>>(),
                )?;
            }
        }
        Ok(())
    })
}

/// How many calls to make at once, where `graph` is one call of `batch` samples.
pub fn calls_at_once(graph: &Graph, batch: usize, samples: usize) -> usize {
    let computed = graph.nodes.iter().filter(|node| !node.inputs.is_empty());
    let activations = computed.fold(1usize, |sum, node| sum.saturating_add(node.size()));
    (MOST_ACTIVATIONS / activations)
        .min(MOST_ROWS.min(samples) / batch)
        .max(1)
}

/// The samples in one call: the length of the first axis, if all inputs and outputs share it.
fn batch_size(graph: &Graph) -> usize {
    let ends = graph
        .inputs()
        .into_iter()
        .chain(graph.outputs.iter().copied());
    let first_axes: Vec<_> = ends
        .map(|id| (graph[id].shape[0], graph[id].shape.len()))
        .collect();
    let shared = first_axes
        .iter()
        .all(|&(size, rank)| size == first_axes[0].0 && rank > 1);
    if shared { first_axes[0].0 } else { 1 }
}

/// How `export` said that the file is to be read, or else what its shapes and labels show.
fn reading(file: &Model, graph: &Graph, batch: usize) -> Result<Reading> {
    ensure!(!file.inputs.is_empty(), "it has no inputs");
    let inputs = graph
        .inputs()
        .into_iter()
        .map(|id| match graph[id].shape[..] {
            [rows, height, width, channels] if rows == batch => ([channels, height, width], true),
            [rows, height, width] if rows == batch => ([1, height, width], false),
            _ => ([1, 1, graph[id].size() / batch], false),
        });
    let output = |(index, (end, &id)): (usize, (&Endpoint, _))| {
        let (name, size) = (end.name.clone(), graph[id].size() / batch);
        let meaning = match file.metadata.outputs.get(index) {
            Some(port) if port.labels.len() == size => Meaning::OneClassOf(port.labels.clone()),
            _ => Meaning::Plain,
        };
        OutputForm {
            name,
            size,
            meaning,
        }
    };
    let shown = Reading {
        fitted: Fitted::default(),
        inputs: inputs.collect(),
        outputs: file
            .outputs
            .iter()
            .zip(&graph.outputs)
            .enumerate()
            .map(output)
            .collect(),
    };
    let Some(own) = &file.metadata.own else {
        return Ok(shown);
    };
    const DAMAGED: &str = "its description of the inputs and outputs is damaged";
    let stated: Reading = serde_json::from_str(own).context(DAMAGED)?;
    let sizes = |reading: &Reading| -> Vec<_> {
        let inputs = reading
            .inputs
            .iter()
            .map(|(shape, _)| crate::ir::element_count(shape).ok());
        let outputs = reading.outputs.iter().map(|form| match &form.meaning {
            Meaning::OneClassOf(classes)
                if ![form.size, form.size.max(2)].contains(&classes.len()) =>
            {
                None
            }
            _ => Some(form.size),
        });
        inputs.chain([None]).chain(outputs).collect()
    };
    ensure!(sizes(&stated) == sizes(&shown), DAMAGED);
    Ok(stated)
}

/// The means and deviations that turn pixels into what another tool's file takes.
fn normalization(file: &Model) -> Option<[Vec<f32>; 2]> {
    let stated = file
        .metadata
        .inputs
        .first()
        .and_then(|port| port.normalization.clone());
    // A quantized image input takes the pixels themselves as its stored values.
    let tensor = &file.tensors[file.inputs[0].tensor];
    let stored = tensor.quantization.as_ref().zip(tensor.kind.levels());
    let stored = stored.map(|(q, [lowest, _])| {
        [
            vec![q.zero_points[0] as f32 - lowest],
            vec![q.scales[0].recip()],
        ]
    });
    let normalization = stated.or(stored);
    if normalization.is_none() {
        warn!("the file does not say how to scale pixels, so it gets them as 0 to 255");
    }
    normalization
}
