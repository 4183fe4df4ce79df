//! `predict` on a `.tflite` file.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tracing::warn;

use super::PredictOptions;
use crate::data::{Fitted, Set};
use crate::engine::{Compiler, Inference, held_bytes};
use crate::formats::tflite::{self, Endpoint, Model, Port};
use crate::ir::{Binary, Graph};
use crate::model;
use crate::run::job::Job;
use crate::run::measure::Pass;
use crate::run::reading::{Meaning, OutputForm, Reading};
use crate::run::tflite_file::{calls_at_once, has_extension, open_tflite};

/// The file's program, the samples to predict from, and how both are read.
pub fn compile(
    engine: &dyn Compiler,
    job: &Job,
    wishes: &PredictOptions,
) -> Result<(Pass, Set, Reading)> {
    let (inputs, ids) = (&wishes.inputs, wishes.ids.as_deref());
    let ((file, graph), path) = (open_tflite(job)?, &job.model);
    let batch = batch_size(&graph);
    let mut reading =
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
    let is_foreign_image = file.metadata.own.is_none() && arrays == 0 && ports[0].channels_last;
    let normalization = is_foreign_image.then(|| normalization(&file)).flatten();

    let calls = calls_at_once(&graph, batch, set.len());
    drop(graph);
    let mut options = job.options.for_engine()?;
    options.reserved_bytes = held_bytes(&options);
    let graph = tflite::graph_fed_by(
        &file,
        &file.output_tensors(),
        calls,
        |builder, slot, shape| {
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
        },
    )?;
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
        ids_checksum: None,
        front_end: None,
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
            Meaning::Score { .. } if form.size != 1 => None,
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
