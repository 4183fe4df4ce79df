//! `predict`: a trained model or an exported file, on new inputs.

mod masks;
mod network;
mod predictions;
mod timeline;

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::destination::check_destination;
use super::events::{Listener, Stage};
use super::job::Job;
use super::measure::{Feed, Pass, engine_options};
use super::reading::output_form;
use super::wording::Worded;
use crate::data::{Fitted, Set};
use crate::engine::{Compiler, Options, within_memory};
use crate::formats::is_network_file;
use crate::layers::Mode;
use crate::learner::Learner;
use crate::model::Model;
use predictions::Sample;
use timeline::Timeline;

/// What to predict from, and where the answers go.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PredictOptions {
    /// Tables, arrays, images, clips, or folders of images or clips.
    pub inputs: Vec<PathBuf>,
    /// Texts to classify, after those.
    pub texts: Vec<String>,
    /// For an exported file that takes ids: the list that its export wrote.
    pub ids: Option<PathBuf>,
    /// Of the tables' text; by default, the training file's.
    pub encoding: Option<String>,
    /// A `.dat` or `.csv` file or, for masks, a folder. Without it, each answer is an `Event::Prediction`.
    pub output: Option<PathBuf>,
    /// Join the neighbouring windows of a log or a clip that have one answer.
    pub timeline: bool,
}

/// The report is of the file that was written, if one was.
pub fn predict(job: &Job, wishes: &PredictOptions, listener: Listener) -> Result<Option<Worded>> {
    let check_output = |model_files: &[PathBuf]| {
        let sources = [model_files, &wishes.inputs, wishes.ids.as_slice()].concat();
        wishes
            .output
            .as_ref()
            .map_or(Ok(()), |path| check_destination(path, "-o", &sources))
    };
    let mut learner;

    let (pass, set, forms, fitted) = if is_network_file(&job.model) {
        ensure!(
            job.weights.is_none() && job.out.is_none(),
            "this file holds its own weights; leave out --weights and --out"
        );
        ensure!(
            wishes.texts.is_empty(),
            "this file takes ids, and holds no tokenizer; give --text to the model's INI file"
        );
        check_output(std::slice::from_ref(&job.model))?;
        learner = job.options.learner(None)?;
        let (pass, set, reading) = network::compile(&*learner.engine, job, wishes)?;
        (pass, set, reading.outputs, reading.fitted)
    } else {
        ensure!(
            wishes.ids.is_none(),
            "the weights hold their own ids; --ids is for an exported file"
        );
        let trained = job.open()?.frozen();
        check_output(&trained.sources())?;
        let (model, mut chosen) = trained.choose()?;
        learner = job.options.learner(Some(&model))?;
        let mut fitted = std::mem::take(&mut chosen.metadata.fitted);
        fitted.assume_sound(&model);
        fitted.read_tables_in(wishes.encoding.as_deref())?;
        fitted.overlaps_windows = wishes.timeline;
        let set = Set::for_model(&model, &wishes.inputs, &wishes.texts, &fitted);
        let set = set.map_err(|error| chosen.first_cause(&model, error))?;
        let options = engine_options(&model, &fitted, job.options.for_engine()?)?;
        let pass = predicting_pass(&*learner.engine, &model, &set, &options)?;
        chosen.load(&mut learner, &model)?;
        let forms = model
            .outputs
            .iter()
            .map(|port| output_form(&model, port, &fitted))
            .collect();
        (pass, set, forms, fitted)
    };
    let outputs = Vec::from_iter(forms.iter().map(|form| (&*form.name, form.size)));
    if let ([form], Some(folder)) = (&forms[..], &wishes.output)
        && let Some(mut writer) = masks::Writer::new(form, &fitted, folder, &set)?
    {
        predict_each(
            &pass,
            &mut learner,
            &set,
            &outputs,
            &fitted,
            listener,
            |index, values| writer.write(index, values[0]),
        )?;
        return Ok(Some(writer.report()));
    }
    let mut timeline = wishes
        .timeline
        .then(|| Timeline::new(&forms[0]))
        .transpose()?;
    predictions::deliver(
        &forms,
        wishes.output.as_deref(),
        wishes.timeline,
        listener,
        |listener, emit| {
            predict_each(
                &pass,
                &mut learner,
                &set,
                &outputs,
                &fitted,
                listener,
                |index, values| {
                    let sample = Sample {
                        name: set.name(index)?,
                        stretch: set.stretch(index)?,
                    };
                    match &mut timeline {
                        Some(timeline) => timeline.add(&sample, values, emit),
                        None => emit(&sample, values),
                    }
                },
            )?;
            timeline.map_or(Ok(()), |mut timeline| timeline.finish(emit))
        },
    )
}

/// It refuses what the memory has no room for.
pub fn predicting_pass(
    engine: &dyn Compiler,
    model: &Model,
    set: &Set,
    options: &Options,
) -> Result<Pass> {
    let (lower, rows) = (
        |rows, length| model.lower_with_classes(Mode::Infer, rows, &[], length),
        model.settings.batch_size,
    );
    within_memory(
        options,
        |options| {
            Pass::compile(
                engine,
                &lower,
                rows,
                (set.len(), set.buckets(rows)),
                &model.weights,
                options,
            )
        },
        Pass::demands,
    )
}

/// Gives `emit` each sample's index, and its values in their own units for each of the `outputs`,
/// which are names and sizes.
pub fn predict_each(
    pass: &Pass,
    learner: &mut Learner,
    set: &Set,
    outputs: &[(&str, usize)],
    fitted: &Fitted,
    listener: Listener,
    mut emit: impl FnMut(usize, &[&[f32]]) -> Result<()>,
) -> Result<()> {
    let mut sample = Vec::from_iter(outputs.iter().map(|&(_, size)| vec![0.0; size]));
    pass.run(
        learner,
        (&Feed::new(set), set.in_order(pass.rows())),
        Stage::Predicting,
        listener,
        |samples, readings| {
            for (row, &index) in samples.iter().enumerate() {
                for ((values, batch), &(name, size)) in
                    sample.iter_mut().zip(&readings.outputs).zip(outputs)
                {
                    values.copy_from_slice(&batch[row * size..][..size]);
                    fitted
                        .output_affine(name)
                        .inspect(|units| units.apply(values));
                }
                emit(index, &Vec::from_iter(sample.iter().map(Vec::as_slice)))?;
            }
            Ok(())
        },
    )
}
