//! `export --tflite`: convert, quantize, read back, check, and only then write.

use std::path::{Path, PathBuf, absolute};

use anyhow::{Context, Result, bail, ensure};

use super::compare::{Comparison, Judge};
use super::describe::Subject;
use super::finishing::Finishing;
use super::layer_names::written_name;
use super::options::{Quantization, TfliteOptions};
use super::quantizer::{quantize, try_int8};
use super::report::Report;
use super::runner::{Machine, Written};
use super::samples::Samples;
use crate::data::{Fitted, Set};
use crate::diagnostic::write_atomically;
use crate::engine::{self, Demand};
use crate::formats::tflite::{self, micro};

use crate::layers::Mode;
use crate::learner::Learner;
use crate::model::Model;
use crate::run::destination::check_destination;
use crate::run::measure::OutputScores;
use crate::run::network_file::calls_at_once;
use crate::run::wording::Worded;

pub struct Conversion<'a> {
    pub model: &'a Model,
    pub fitted: &'a Fitted,
    /// To check and calibrate on, in place of the model's own sets.
    pub samples: Option<&'a Set>,
    pub options: &'a TfliteOptions,
    pub limits: engine::Options,
}

/// What a model needs of a microcontroller as int8, and how it does there.
pub struct OnBoard {
    pub flash_bytes: u64,
    pub ram_bytes: u64,
    pub changed_answers: f64,
    pub scores: Vec<OutputScores>,
}

/// The float file, and how it compares with the model.
struct Checked<'a> {
    float: tflite::Model,
    written: Written,
    comparison: Comparison,
    judge: Judge<'a>,
    machine: Machine<'a>,
}

impl Conversion<'_> {
    /// `load` gives the learner its weights, once the model is known to fit.
    fn convert<'a>(
        &self,
        subject: &'a Subject,
        learner: &'a mut Learner,
        load: impl FnOnce(&mut Learner) -> Result<()>,
        samples: Samples<'a>,
    ) -> Result<Checked<'a>> {
        let Self { model, options, .. } = *self;
        let batch = options.batch.map_or(1, usize::from);
        let graph = subject.lower(batch)?;
        let calls = calls_at_once(&graph, batch, usize::MAX);
        let mut machine = Machine::new(learner, self.limits.threads, batch, calls);
        let inference = machine.compile_model(subject, Mode::Export)?;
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

        let mut judge = Judge {
            subject,
            samples,
            inference,
        };
        let written = Written::new(float.clone())?;
        let program = machine.compile_file(&written.file, &[])?;
        let comparison = judge.check_float(&mut machine, &program)?;
        if model.settings.is_quantize_aware() && options.quantize == Some(Quantization::Int8) {
            judge.inference = machine.compile_model(subject, Mode::Infer)?;
        }
        Ok(Checked {
            float,
            written,
            comparison,
            judge,
            machine,
        })
    }

    /// With a header, and the more that float or int8 ends need of each.
    pub fn on_board(
        self,
        learner: &mut Learner,
        load: impl FnOnce(&mut Learner) -> Result<()>,
    ) -> Result<OnBoard> {
        let subject = Subject::new(self.model, self.fitted, self.options)?;
        let samples = Samples::for_checking(self.model, self.fitted, self.samples);
        let Checked {
            float,
            judge,
            mut machine,
            ..
        } = self.convert(&subject, learner, load, samples)?;
        let (files, comparison) = try_int8(&float, &judge, self.options, &mut machine)?;
        let (finishing, mut most) = (
            Finishing::new(&subject, &float, self.options, true)?,
            [0; 2],
        );
        for written in files {
            let mut finishing = finishing.clone();
            let Written { bytes, file } = finishing.apply(written, None)?;
            let needs = micro::Needs::of(&file);
            let footprint = needs
                .footprint(bytes.len(), &finishing.beside)
                .with_context(|| needs.warning().unwrap_or_default())?;
            most = [0, 1].map(|it| most[it].max(footprint[it] as u64));
        }
        let ([flash_bytes, ram_bytes], (_, changed_answers)) = (most, comparison.most_changed());
        Ok(OnBoard {
            flash_bytes,
            ram_bytes,
            changed_answers,
            scores: comparison.scores.into_iter().map(|[_, own]| own).collect(),
        })
    }

    pub fn write(
        self,
        path: &Path,
        learner: &mut Learner,
        load: impl FnOnce(&mut Learner) -> Result<()>,
    ) -> Result<Worded> {
        let Self {
            model,
            fitted,
            options,
            ..
        } = self;
        ensure!(
            !options.int8_io || options.quantize == Some(Quantization::Int8),
            "--int8-io needs --quantize int8"
        );
        ensure!(
            !options.int8_io || !options.integer_inputs,
            "--int8-io and --integer-inputs each set the inputs' type; give one of them"
        );
        ensure!(
            (0.0..=100.0).contains(&options.tolerance),
            "--tolerance is a percentage, from 0 to 100"
        );
        let subject = Subject::new(model, fitted, options)?;
        let samples = Samples::for_checking(model, fitted, self.samples);
        let Checked {
            float,
            mut written,
            mut comparison,
            judge,
            mut machine,
        } = self.convert(&subject, learner, load, samples)?;
        // A misspelt name is reported before the slow work.
        let mut finishing = Finishing::new(&subject, &float, options, options.header.is_some())?;
        let (float_bytes, mut findings, mut threshold) = (written.bytes.len(), None, None);
        if let Some(mode) = options.quantize {
            let it = quantize(mode, &float, &judge, options, &mut machine)?;
            (written, comparison, findings, threshold) =
                (it.written, it.comparison, Some(it.findings), it.threshold);
        }
        let (Written { bytes, file }, beside) =
            (finishing.apply(written, threshold)?, finishing.beside);
        if let Some((findings, (layer, _))) = findings
            .as_mut()
            .zip(model.front_end().filter(|_| beside.front_end.is_some()))
        {
            findings.float_layers.retain(|(other, _)| other != layer);
        }
        // The whole file is built in memory, so no plan can lower this.
        Demand::default().check_limit(&self.limits)?;

        write_atomically(path, |out| Ok(out.write_all(&bytes)?))?;
        let mut example = None;
        if let Some(header) = &options.header {
            let stem = header.file_stem().unwrap_or_default().to_string_lossy();
            write_atomically(header, |out| {
                micro::write_header(out, &file, &bytes, &beside, &stem)
            })?;
            let is_file = header.symlink_metadata().is_ok_and(|it| it.is_file());
            let place = header.with_file_name(format!("{stem}_example.cc"));
            if let Some(text) = micro::example(&file, header)
                .filter(|_| is_file && place.symlink_metadata().is_err())
            {
                write_atomically(example.insert(place), |out| {
                    Ok(out.write_all(text.as_bytes())?)
                })?;
            }
        }
        write_ids(fitted, options)?;
        let split = judge.samples.set.as_ref().map(|&(split, _)| split);
        let report = Report {
            path,
            options,
            file: &file,
            bytes: bytes.len(),
            float_bytes,
            split,
            comparison,
            findings,
            beside,
            example,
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

pub fn write_ids(fitted: &Fitted, options: &TfliteOptions) -> Result<()> {
    match (&options.ids, &fitted.id_lists()) {
        (Some(path), Some(ids)) => {
            write_atomically(path, |out| Ok(out.write_all(ids.as_bytes())?))?
        }
        (None, Some(_)) => tracing::info!(
            "the export holds no list of ids; --ids FILE writes the one that an app and `predict` need"
        ),
        _ => {}
    }
    Ok(())
}
