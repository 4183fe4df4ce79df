//! `export --tflite`: convert, quantize, read back, check, and only then write.

use std::path::{PathBuf, absolute};

use anyhow::{Context, Result, ensure};

use super::compare::{Comparison, Judge};
use super::describe::Subject;
use super::quantizer::{Quantizer, written_name};
use super::report::Report;
use super::runner::Machine;
use super::samples::Samples;
use super::{Args, Batch, Quantization};
use crate::cli::{Globals, destination, load, tflite_model};
use crate::data::Split;
use crate::diagnostic::write_atomically;
use crate::ir::{Op, Unary};
use crate::model::Model;
use crate::tflite::{self, micro};

/// A float file may differ from the model by this share of an output's largest value.
const FLOAT_TOLERANCE: f32 = 1e-3;
/// The same for a model that rounds its activations to FP16, which the file does not.
const HALF_TOLERANCE: f32 = 3e-2;
const FLOAT_CHECK_SAMPLES: usize = 64;
/// Training samples that a quantized file is measured on when there is no other set.
const TRAINING_CHECK_SAMPLES: usize = 1000;

pub fn run(args: &Args, globals: &Globals) -> Result<()> {
    let options = &args.options;
    ensure!(
        !options.int8_io || options.quantize == Some(Quantization::Int8),
        "--int8-io needs --quantize int8"
    );
    if globals.memory_limit.is_some() {
        tracing::warn!(
            "--memory-limit does not apply to export, which holds the whole file in memory"
        );
    }
    let mut model = load::frozen_model(&args.model, globals)?;
    model.settings.memory_limit = None;
    let path = checked_destination(args, &model)?;
    let chosen = args.weights.choose(&model)?;
    let subject = Subject::new(&model, &chosen.metadata.fitted, options)?;
    let batch = match options.batch {
        Batch::Fixed(size) => size,
        Batch::Free => 1,
    };
    let graph = subject.lower(batch)?;
    let calls = tflite_model::calls_at_once(&graph, batch, usize::MAX);
    let mut machine = Machine::new(globals.threads(), batch, calls)?;
    let inference = machine.compile_model(&subject)?;
    let store = chosen.load(&model)?;

    let weights = |index: usize| store.weights[index].to_floats().into();
    let export = |graph: &_| tflite::export(graph, &weights, &subject.interface);
    let mut float = match options.batch {
        Batch::Fixed(_) => export(&graph)?,
        Batch::Free => tflite::with_free_batch(|rows| export(&subject.lower(rows)?))?,
    };
    for tensor in &mut float.tensors {
        tensor.name = written_name(&tensor.name).to_owned();
    }
    float.metadata = subject.metadata()?;
    let quantizer = options
        .quantize
        .map(|mode| Quantizer::new(mode, &float, &subject, options, &mut machine));
    let quantizer = quantizer.transpose()?;

    let judge = Judge {
        subject: &subject,
        samples: Samples::for_checking(&model, &chosen.metadata.fitted),
        inference,
        store: &store,
    };
    let (mut bytes, mut file) = written_and_read(float.clone())?;
    let mut comparison = judge.compare(&mut machine, &file, FLOAT_CHECK_SAMPLES, false)?;
    let rounds = graph
        .nodes
        .iter()
        .any(|x| x.op == Op::Unary(Unary::RoundToHalf));
    check_match(
        &model,
        &comparison,
        if rounds {
            HALF_TOLERANCE
        } else {
            FLOAT_TOLERANCE
        },
    )?;

    let float_bytes = bytes.len();
    let mut losses = Vec::new();
    if let Some(quantizer) = &quantizer {
        (bytes, file) = written_and_read(quantizer.whole()?)?;
        let most = match judge.samples.set {
            Some((Split::Train, _)) => TRAINING_CHECK_SAMPLES,
            _ => usize::MAX,
        };
        comparison = judge.compare(&mut machine, &file, most, true)?;
        losses = judge.layer_losses(&mut machine, quantizer)?;
    }

    write_atomically(&path, |out| Ok(out.write_all(&bytes)?))?;
    if let Some(header) = &options.header {
        let stem = header.file_stem().unwrap_or_default().to_string_lossy();
        write_atomically(header, |out| micro::write_header(out, &file, &bytes, &stem))?;
    }
    let report = Report {
        path: &path,
        options,
        file: &file,
        bytes: bytes.len(),
        float_bytes,
        split: judge.samples.set.as_ref().map(|&(split, _)| split),
        comparison,
        losses,
        float_layers: quantizer.map(|it| it.float_layers()).unwrap_or_default(),
    };
    report.print(globals)
}

fn checked_destination(args: &Args, model: &Model) -> Result<PathBuf> {
    let sources = args.weights.sources(model);
    let path = args.destination("tflite", &sources)?;
    if let Some(header) = &args.options.header {
        destination::check(header, "--header", &sources)?;
        ensure!(
            absolute(header)? != absolute(&path)?,
            "--header and -o name the same file"
        );
    }
    Ok(path)
}

/// A model's bytes, and the model that they read back as.
fn written_and_read(mut model: tflite::Model) -> Result<(Vec<u8>, tflite::Model)> {
    model.tidy();
    let bytes = model.to_bytes()?;
    let file = tflite::Model::from_bytes(&bytes).context("the export does not read back")?;
    Ok((bytes, file))
}

fn check_match(model: &Model, comparison: &Comparison, tolerance: f32) -> Result<()> {
    for (difference, port) in comparison.differences.iter().zip(&model.outputs) {
        ensure!(
            difference.largest <= tolerance * difference.scale.max(0.01),
            "the export does not match the trained model, so nothing was written: \
             `{}` differs by up to {:.3e}, where its values reach {:.3e}",
            port.name,
            difference.largest,
            difference.scale
        );
    }
    Ok(())
}
