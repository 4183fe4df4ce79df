//! `export --onnx`: convert, read back, check, and only then write.

use std::cell::OnceCell;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::json;

use super::compare::Judge;
use super::convert::{check_side_files, write_ids};
use super::describe::Subject;
use super::options::{Layout, OnnxOptions, TfliteOptions};
use super::runner::Machine;
use super::samples::Samples;
use crate::diagnostic::write_atomically;
use crate::engine::Demand;
use crate::formats::{Network, Size, onnx};
use crate::layers::Mode;
use crate::run::job::Job;
use crate::run::network_file::{calls_at_once, ends_table};
use crate::run::trained::Trained;
use crate::run::wording::Worded;

pub fn write(job: &Job, trained: Trained, wishes: &OnnxOptions, path: &Path) -> Result<Worded> {
    let options = TfliteOptions {
        layout: Layout::Nchw,
        ids: wishes.ids.clone(),
        integer_inputs: wishes.integer_inputs,
        ..TfliteOptions::default()
    };
    let (mut trained, mut learner, limits) = (
        trained.frozen(),
        job.options.learner(None)?,
        job.options.for_engine()?,
    );
    trained.model.settings.memory_limit = None;
    check_side_files(path, &options, &trained.sources())?;
    let (model, mut chosen) = trained.choose()?;
    chosen.metadata.fitted.assume_sound(&model);
    let subject = Subject::new(&model, &chosen.metadata.fitted, &options)?;
    // Two samples or more show that the batch is free.
    let rows = calls_at_once(&subject.lower(1)?, 1, usize::MAX).max(2);
    let mut machine = Machine::new(&mut learner, limits.threads, rows, 1);
    let inference = machine.compile_model(&subject, Mode::Export)?;
    chosen.load(machine.learner, &model)?;

    let store = machine.learner.store()?;
    let floats = vec![OnceCell::<Arc<[f32]>>::new(); store.weights.len()];
    let weights = |index: usize| {
        floats[index]
            .get_or_init(|| store.weights[index].to_floats().into())
            .clone()
    };
    let bytes = onnx::export(
        &|rows| subject.lower(rows),
        &weights,
        &subject.interface,
        description(&subject)?,
    )?;
    drop(floats);
    let bytes = prost::bytes::Bytes::from(bytes);
    let file = onnx::Model::read(bytes.clone(), None).context("the export does not read back")?;
    let size = |size: &Size| {
        if let Size::Fixed(size) = size {
            *size
        } else {
            rows
        }
    };
    let shapes = Vec::from_iter(
        file.inputs
            .iter()
            .map(|it| it.shape.iter().map(size).collect()),
    );
    let (ops, file) = (
        Vec::from_iter(file.op_kinds().map(str::to_owned)),
        Network::Onnx(file),
    );
    let (graph, _) = file
        .as_run(&shapes)
        .context("the export does not read back")?;
    let program = machine.compile_graph(&graph, graph.outputs.len())?;
    let judge = Judge {
        subject: &subject,
        samples: Samples::for_checking(&model, subject.fitted, None),
        inference,
    };
    let comparison = judge.check_float(&mut machine, &program)?;
    Demand::default().check_limit(&limits)?;

    write_atomically(path, |out| Ok(out.write_all(&bytes)?))?;
    write_ids(subject.fitted, &options)?;
    let split = judge.samples.set.as_ref().map(|&(split, _)| split);
    let json = json!({
        "file": path.to_string_lossy(),
        "bytes": bytes.len(),
        "inputs": file.inputs(),
        "outputs": file.outputs(),
        "ops": ops,
        "split": split.map_or("random".to_owned(), |it| it.to_string()),
        "samples": comparison.samples,
        "largest_difference": comparison.largest_difference(),
    });
    let text = format!(
        "Wrote {} ({} bytes)\n\n{}\n\nOps: {}\n{}",
        path.display(),
        bytes.len(),
        ends_table(&file),
        ops.join(", "),
        comparison.in_words(split)
    );
    Ok(Worded { text, json })
}

fn description(subject: &Subject) -> Result<onnx::Description> {
    let described = subject.metadata()?;
    let labelled = described
        .outputs
        .iter()
        .filter(|port| !port.labels.is_empty());
    let labels =
        labelled.map(|port| (onnx::labels_key(&port.name), json!(port.labels).to_string()));
    Ok(onnx::Description {
        metadata: labels
            .chain(described.own.map(|own| (onnx::OWN_KEY.to_owned(), own)))
            .collect(),
        ends: described
            .inputs
            .into_iter()
            .chain(described.outputs)
            .map(|port| port.description)
            .collect(),
        feeding: subject.feeding.clone(),
        name: described.name,
    })
}
