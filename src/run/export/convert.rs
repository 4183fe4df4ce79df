//! `export --tflite`: convert, quantize, read back, check, and only then write.

use std::path::{Path, PathBuf, absolute};

use anyhow::{Result, bail, ensure};

use super::compare::{Comparison, Judge};
use super::describe::Subject;
use super::layer_names::written_name;
use super::options::{Quantization, TfliteOptions};
use super::quantizer::quantize;
use super::report::Report;
use super::runner::{Machine, Written};
use super::samples::Samples;
use crate::data::{Fitted, Set};
use crate::diagnostic::write_atomically;
use crate::engine::{self, Demand};
use crate::formats::tflite::{self, micro};
use crate::ir::{Op, Unary};
use crate::learner::Learner;
use crate::model::Model;
use crate::run::destination::check_destination;
use crate::run::tflite_file::calls_at_once;
use crate::run::wording::Worded;

/// A float file may differ from the model by this share of an output's largest value.
const FLOAT_TOLERANCE: f32 = 1e-3;
/// The same for a model that rounds its activations to FP16, which the file does not.
const HALF_TOLERANCE: f32 = 3e-2;
const FLOAT_CHECK_SAMPLES: usize = 64;
/// Fewer samples do where each has as many outputs as a language model gives.
const FLOAT_CHECK_VALUES: usize = 1 << 25;

pub struct Conversion<'a> {
    pub model: &'a Model,
    pub fitted: &'a Fitted,
    /// To check and calibrate on, in place of the model's own sets.
    pub samples: Option<&'a Set>,
    pub options: &'a TfliteOptions,
    pub limits: engine::Options,
}

impl Conversion<'_> {
    /// `load` gives the learner its weights, once the model is known to fit.
    pub fn write(
        self,
        path: &Path,
        learner: &mut Learner,
        load: impl FnOnce(&mut Learner) -> Result<()>,
    ) -> Result<Worded> {
        let Self {
            model,
            fitted,
            samples,
            options,
            limits,
        } = self;
        ensure!(
            !options.int8_io || options.quantize == Some(Quantization::Int8),
            "--int8-io needs --quantize int8"
        );
        ensure!(
            (0.0..=100.0).contains(&options.tolerance),
            "--tolerance is a percentage, from 0 to 100"
        );

        let subject = Subject::new(model, fitted, options)?;
        let ids = subject.fitted.id_lists();
        ensure!(
            options.ids.is_none() || ids.is_some(),
            "--ids: the model was trained on no column of ids"
        );
        let batch = options.batch.map_or(1, usize::from);
        let graph = subject.lower(batch)?;
        let calls = calls_at_once(&graph, batch, usize::MAX);
        let mut machine = Machine::new(learner, limits.threads, batch, calls);
        let inference = machine.compile_model(&subject)?;
        load(machine.learner)?;
        let store = machine.learner.store()?;
        let weights = |index: usize| store.weights[index].to_floats().into();
        let export = |graph: &_| tflite::export(graph, &weights, &subject.interface);
        let mut float = match options.batch {
            Some(_) => export(&graph)?,
            None => tflite::with_free_batch(|rows| export(&subject.lower(rows)?))?,
        };
        for tensor in &mut float.tensors {
            tensor.name = written_name(&tensor.name).to_owned();
        }
        float.metadata = subject.metadata()?;

        let judge = Judge {
            subject: &subject,
            samples: Samples::for_checking(model, fitted, samples),
            inference,
        };
        let mut written = Written::new(float.clone())?;
        let (samples, most) = (
            &judge.samples,
            (FLOAT_CHECK_VALUES / model.outputs[0].size()).clamp(2, FLOAT_CHECK_SAMPLES),
        );
        let mut comparison = judge.compare(&mut machine, &written.file, samples, most, None)?;
        let rounds = graph
            .nodes
            .iter()
            .any(|x| x.op == Op::Unary(Unary::RoundToHalf));
        check_match(
            model,
            &comparison,
            if rounds {
                HALF_TOLERANCE
            } else {
                FLOAT_TOLERANCE
            },
        )?;

        let (float_bytes, mut findings) = (written.bytes.len(), None);
        if let Some(mode) = options.quantize {
            let quantized = quantize(mode, &float, &judge, options, &mut machine)?;
            (written, comparison, findings) = (quantized.0, quantized.1, Some(quantized.2));
        }

        let Written { bytes, file } = written;
        // The whole file is built in memory, so no plan can lower this.
        Demand::default().check_limit(&limits)?;
        write_atomically(path, |out| Ok(out.write_all(&bytes)?))?;
        if let Some(header) = &options.header {
            let stem = header.file_stem().unwrap_or_default().to_string_lossy();
            write_atomically(header, |out| micro::write_header(out, &file, &bytes, &stem))?;
        }
        match (&options.ids, &ids) {
            (Some(path), Some(ids)) => {
                write_atomically(path, |out| Ok(out.write_all(ids.as_bytes())?))?
            }
            (None, Some(_)) => tracing::info!(
                "the export holds no list of ids; --ids FILE writes the one that an app and `predict` need"
            ),
            _ => {}
        }
        let report = Report {
            path,
            options,
            file: &file,
            bytes: bytes.len(),
            float_bytes,
            split: judge.samples.set.as_ref().map(|&(split, _)| split),
            comparison,
            findings,
        };
        report.worded()
    }
}

/// Refuses a header or a list of ids that would replace one of the `sources`, or the export.
pub fn check_side_files(path: &Path, options: &TfliteOptions, sources: &[PathBuf]) -> Result<()> {
    let mut taken = vec![("-o", absolute(path)?)];
    for (option, file) in [("--header", &options.header), ("--ids", &options.ids)] {
        let Some(file) = file else { continue };
        check_destination(file, option, sources)?;
        let file = absolute(file)?;
        if let Some((other, _)) = taken.iter().find(|(_, other)| *other == file) {
            bail!("{option} and {other} name the same file");
        }
        taken.push((option, file));
    }
    Ok(())
}

fn check_match(model: &Model, comparison: &Comparison, tolerance: f32) -> Result<()> {
    for (difference, port) in comparison.differences.iter().zip(&model.outputs) {
        if let Some(value) = difference.not_finite {
            bail!(
                "the trained model's `{}` gives {value}, so the export cannot be checked and \
                 nothing was written\nhelp: its weights are damaged, or a layer gets values \
                 outside its domain",
                port.name
            );
        }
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
