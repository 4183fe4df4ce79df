//! A `.tflite` or an `.onnx` file that a command is given, and how its inputs and outputs are shown.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::job::Job;
use super::wording::Table;
use crate::config::as_value;
use crate::formats::tflite::{self, Endpoint, Model};
use crate::formats::{End, Network, Operator, Size};
use crate::ir::Graph;
use crate::layers::spell;

/// The file, with its ops for one call.
pub struct Opened {
    pub file: Network,
    pub graph: Graph,
    pub operators: Vec<Operator>,
}

/// Gives a size that both the file and the user leave open, by its input and axis.
pub type Assume<'a> = &'a dyn Fn(&End, usize) -> Option<usize>;

pub fn open_network(job: &Job, assume: Assume) -> Result<Opened> {
    ensure!(
        job.options.overrides.is_empty(),
        "--set changes an INI file, not a .tflite or an .onnx"
    );
    let (mut file, _) = Network::read((&job.model).into())?;
    if let Network::Tflite(file) = &mut file {
        file.remove_unused_operators();
    }
    let run = input_shapes(&file, job, assume).and_then(|shapes| file.as_run(&shapes));
    let (graph, operators) = run.with_context(|| format!("cannot use {}", job.model.display()))?;
    Ok(Opened {
        file,
        graph,
        operators,
    })
}

/// For one call.
fn input_shapes(file: &Network, job: &Job, assume: Assume) -> Result<Vec<Vec<usize>>> {
    let (inputs, mut missing) = (file.inputs(), Vec::new());
    for (name, _) in &job.sizes {
        let is_open = inputs
            .iter()
            .flat_map(|it| &it.shape)
            .any(|it| *it == Size::Named(name.clone()));
        ensure!(
            is_open,
            "--size: its inputs have no open size `{name}`; `trainer inspect` shows them"
        );
    }
    let given = |name: &str| job.sizes.iter().rfind(|it| it.0 == name).map(|it| it.1);
    let mut shape = |input: &End| {
        let size = |size: &Size| match size {
            Size::Named(name) => given(name).map_or(size.clone(), Size::Fixed),
            fixed => fixed.clone(),
        };
        let (batch_axis, sized) = (
            input.batch_axis(),
            End {
                shape: input.shape.iter().map(size).collect(),
                ..input.clone()
            },
        );
        sized.shape_with(|axis, name| {
            let size = assume(input, axis).or((batch_axis == Some(axis)).then_some(1));
            let option = format!("--size {name}=N");
            if size.is_none() && !missing.contains(&option) {
                missing.push(option);
            }
            Ok(size.unwrap_or(1))
        })
    };
    let shapes = inputs.iter().map(&mut shape).collect();
    ensure!(
        missing.is_empty(),
        "it leaves sizes open\nhelp: add {}",
        missing.join(" ")
    );
    shapes
}

/// The text of a model file that runs the job's file and nothing else, so that it can be exported. Its
/// inputs and outputs are in the file's order, and the export gives them the file's names.
pub fn as_model_file(job: &Job, file: &Network) -> Result<String> {
    let (inputs, outputs) = (file.inputs(), file.outputs().len());
    let fed = Vec::from_iter((0..inputs.len()).map(|it| format!("input{it}"))).join(", ");
    let mut text = format!("[Model]\ninput_layers = {fed}\n");
    let shapes = input_shapes(file, job, &|_, _| None)?;
    for (index, (input, shape)) in inputs.iter().zip(shapes).enumerate() {
        let shape = file
            .layer_shape(&shape)
            .with_context(|| format!("the input `{}` is {shape:?}", input.name))?;
        text += &format!(
            "[input{index}]\ntype = input\ninput_shape = {}\n",
            spell(shape)
        );
    }
    let path = job.model.file_name().unwrap_or_default().to_string_lossy();
    text += &format!(
        "[network]\nbackbone = {}\ninput_layers = {fed}\n",
        as_value(&path)
    );
    for index in 0..outputs {
        text += &format!("[output{index}]\ntype = identity\ninput_layers = network({index})\n");
    }
    Ok(text)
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

pub fn ends_table(file: &Network) -> Table {
    if let Network::Tflite(file) = file {
        return tflite_ends_table(file);
    }
    let mut table = Table::new(&["", "name", "shape", "type"], 4);
    for (side, ends) in [("input", file.inputs()), ("output", file.outputs())] {
        for end in ends {
            table.row([
                side.to_owned(),
                end.name,
                format!("{:?}", end.shape),
                end.kind.to_owned(),
            ]);
        }
    }
    table
}

pub fn tflite_ends_table(file: &Model) -> Table {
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
