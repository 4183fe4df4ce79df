//! `predict` on a `.tflite` or an `.onnx` file.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tracing::warn;

use super::PredictOptions;
use crate::data::{Fitted, Set, array_shape};
use crate::diagnostic::has_extension;
use crate::engine::{Compiler, Inference, held_bytes};
use crate::formats::{End, Network, Port};
use crate::ir::{Binary, Graph};
use crate::model;
use crate::run::job::Job;
use crate::run::measure::Pass;
use crate::run::network_file::{Opened, calls_at_once, open_network};
use crate::run::reading::{Meaning, OutputForm, Reading};

/// The file's program, the samples to predict from, and how both are read.
pub fn compile(
    engine: &dyn Compiler,
    job: &Job,
    wishes: &PredictOptions,
) -> Result<(Pass, Set, Reading)> {
    let (inputs, ids) = (&wishes.inputs, wishes.ids.as_deref());
    // An array's own shape tells the sizes that the file leaves open.
    let stored = inputs
        .first()
        .filter(|it| has_extension(it, &["npy"]))
        .and_then(|it| array_shape(it).ok());
    let assume = |input: &End, axis: usize| {
        stored
            .as_ref()
            .filter(|it| it.len() == input.shape.len())
            .map(|it| it[axis])
    };
    let (Opened { file, graph, .. }, path) = (open_network(job, &assume)?, &job.model);
    let batch = batch_size(&graph);
    let mut reading =
        reading(&file, &graph, batch).with_context(|| format!("cannot use {}", path.display()))?;
    let is_array = |input: &&PathBuf| has_extension(input, &["dat", "npy"]);
    let arrays = inputs.iter().filter(is_array).count();
    ensure!(
        arrays == 0 || arrays == inputs.len(),
        "arrays are read in the file's own order, so they need a command of their own"
    );
    let mut ports = Vec::new();
    for (end, &(shape, channels_last)) in file.inputs().iter().zip(&reading.inputs) {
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
    let front_end = reading.front_end.take().filter(|_| arrays == 0);
    if let Some(mel) = &front_end {
        ports[0].shape = [1, 1, mel.samples];
    }
    reading.fitted.overlaps_windows = wishes.timeline;
    reading.fitted.read_tables_in(wishes.encoding.as_deref())?;
    reading.fitted.check_media(inputs, &ports[0])?;
    if arrays == 0 || ids.is_some() {
        restore_ids(&mut reading, path, ids)?;
    }
    let wanted = ports.iter().map(|port| model::Port {
        name: port.name.clone(),
        shape: port.shape,
    });
    let set = Set::for_prediction(
        job.options.memory_limit,
        &wanted.collect::<Vec<_>>(),
        inputs,
        &reading.fitted,
    )?;
    let is_foreign_image = file.own_description().is_none()
        && arrays == 0
        && graph[graph.inputs()[0]].shape.len() == 4;
    let normalization = match &file {
        Network::Tflite(file) if is_foreign_image => file.pixel_scaling(),
        _ => None,
    };
    if is_foreign_image && normalization.is_none() {
        warn!(
            "the file does not say how to scale pixels, so it gets them as 0 to 255; as a model's `backbone`, it takes `scale`, `mean` and `std`"
        );
    }

    let calls = calls_at_once(&graph, batch, set.len());
    drop(file);
    let mut options = job.options.for_engine()?;
    options.reserved_bytes = held_bytes(&options);
    let graph = graph.called(calls, |builder, slot, shape| {
        let [channels, height, width] = ports[slot].shape;
        let x = builder.input(slot, &[calls * batch, channels, height, width])?;
        let x = match &front_end {
            Some(mel) if slot == 0 => mel.apply(builder, x)?,
            _ => ports[slot].write_to_file(builder, x)?,
        };
        let mut x = builder.reshape(x, shape)?;
        for (kind, values) in [Binary::Sub, Binary::Div]
            .into_iter()
            .zip(normalization.iter().flatten())
            .filter(|_| slot == 0)
        {
            let by_channel = builder.constant(&values[..], &[values.len()])?;
            x = builder.binary(kind, x, by_channel)?;
        }
        Ok(x)
    })?;
    let full = Inference::compile(engine, &graph, &[], &options)?;
    full.demand.check(&options)?;
    Ok((Pass::of(full), set, reading))
}

/// A table's ids are not in the file, so they must come from the list that its export wrote.
fn restore_ids(reading: &mut Reading, model: &Path, list: Option<&Path>) -> Result<()> {
    let model = model.display();
    let (checksum, list) = match (reading.ids_checksum, list) {
        (None, None) => return Ok(()),
        (None, Some(_)) => bail!("{model} needs no list of ids; leave out --ids"),
        (Some(_), None) => bail!(
            "{model} takes ids, and holds no list of them\n\
             help: write the list with `trainer export --tflite --ids FILE`, and pass --ids FILE here"
        ),
        (Some(checksum), Some(list)) => (checksum, list),
    };
    let name = list.display();
    let text = fs::read_to_string(list).with_context(|| format!("cannot read {name}"))?;
    let wrong = || format!("{name} is not the list of ids that {model} was exported with");
    let given: serde_json::Value = serde_json::from_str(&text).with_context(wrong)?;
    // Written again, it is the same text whatever an editor did to its spacing.
    let text = format!("{given:#}\n");
    ensure!(crc32fast::hash(text.as_bytes()) == checksum, wrong());
    reading.fitted.restore_ids(&text)
}

/// The samples in one call: the length of the first axis, if all inputs and outputs share it.
fn batch_size(graph: &Graph) -> usize {
    let ends = graph
        .inputs()
        .into_iter()
        .chain(graph.outputs.iter().copied());
    let first_axes: Vec<_> = ends
        .map(|id| {
            (
                graph[id].shape.first().copied().unwrap_or(1),
                graph[id].shape.len(),
            )
        })
        .collect();
    let shared = first_axes
        .iter()
        .all(|&(size, rank)| size == first_axes[0].0 && rank > 1);
    if shared { first_axes[0].0 } else { 1 }
}

/// How `export` said that the file is to be read, or else what its shapes and labels show.
fn reading(file: &Network, graph: &Graph, batch: usize) -> Result<Reading> {
    ensure!(!graph.inputs().is_empty(), "it has no inputs");
    let inputs = graph
        .inputs()
        .into_iter()
        .map(|id| match graph[id].shape[..] {
            [rows, height, width, channels] if rows == batch && file.has_channels_last() => {
                ([channels, height, width], true)
            }
            [rows, channels, height, width] if rows == batch => ([channels, height, width], false),
            [rows, height, width] if rows == batch => ([1, height, width], false),
            _ => ([1, 1, graph[id].size() / batch], false),
        });
    let output = |(end, &id): (End, _)| {
        let (name, size) = (end.name, graph[id].size() / batch);
        let meaning = if end.labels.len() == size {
            Meaning::OneClassOf(end.labels)
        } else {
            Meaning::Plain
        };
        OutputForm {
            name,
            size,
            meaning,
        }
    };
    let shown = Reading {
        fitted: Fitted::default(),
        ids_checksum: None,
        front_end: None,
        inputs: inputs.collect(),
        outputs: file
            .outputs()
            .into_iter()
            .zip(&graph.outputs)
            .map(output)
            .collect(),
    };
    let Some(own) = file.own_description() else {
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
            Meaning::Score { .. } if form.size != 1 => None,
            Meaning::Mask { classes, sides }
                if crate::ir::element_count(&[sides[0], sides[1], classes.len()]).ok()
                    != Some(form.size) =>
            {
                None
            }
            _ => Some(form.size),
        });
        inputs.chain([None]).chain(outputs).collect()
    };
    ensure!(
        sizes(&stated) == sizes(&shown)
            && stated.front_end.as_ref().is_none_or(|mel| mel.is_sound()),
        DAMAGED
    );
    Ok(stated)
}
