//! Runs the trained model, or a file made from it, on whole samples.

use anyhow::{Context, Result};

use super::describe::Subject;
use crate::engine::{Inference, Options};
use crate::formats::tflite;
use crate::ir::{Builder, Graph};
use crate::layers::Mode;
use crate::learner::Learner;

/// One list of values per input or output.
pub type Values = Vec<Vec<f32>>;

pub struct Machine<'a> {
    pub learner: &'a mut Learner,
    options: Options,
    /// The samples in every batch: `calls` times the file's batch size.
    pub rows: usize,
    calls: usize,
}

/// A compiled file.
pub struct Program {
    inference: Inference,
    outputs: usize,
}

impl<'a> Machine<'a> {
    pub fn new(learner: &'a mut Learner, threads: usize, batch: usize, calls: usize) -> Self {
        Self {
            learner,
            options: Options {
                threads,
                ..Options::default()
            },
            rows: batch * calls,
            calls,
        }
    }

    pub fn compile_model(&self, subject: &Subject, mode: Mode) -> Result<Inference> {
        let graph = subject.model.lower(mode, self.rows)?;
        let inference = Inference::compile(
            &*self.learner.engine,
            &graph,
            &subject.model.weights,
            &self.options,
        )?;
        inference.demand.check(&self.options)?;
        Ok(inference)
    }

    /// `watched` are more tensors for `run_file` to show.
    pub fn compile_file(&self, file: &tflite::Model, watched: &[usize]) -> Result<Program> {
        let results = [&file.output_tensors(), watched].concat();
        let graph = tflite::runnable_graph(file, &results)?;
        self.compile_graph(
            &graph.called(self.calls, Builder::input)?,
            file.outputs.len(),
        )
    }

    /// The graph's results past so many `outputs` are watched.
    pub fn compile_graph(&self, graph: &Graph, outputs: usize) -> Result<Program> {
        Ok(Program {
            inference: Inference::compile(&*self.learner.engine, graph, &[], &self.options)?,
            outputs,
        })
    }

    /// The trained model's outputs, in their own units.
    pub fn run_model(
        &mut self,
        subject: &Subject,
        inference: &Inference,
        inputs: &Values,
    ) -> Result<Values> {
        let outputs = infer(self.learner, inference, inputs)?;
        let mut outputs: Values = outputs.into_iter().map(<[f32]>::to_vec).collect();
        for (values, port) in outputs.iter_mut().zip(&subject.model.outputs) {
            if let Some(units) = subject.fitted.output_affine(&port.name) {
                units.apply(values);
            }
        }
        Ok(outputs)
    }

    /// The file's outputs in `[C, H, W]` order. A streaming file is called once per time step, and
    /// `watch` sees the watched tensors of every call.
    pub fn run_file(
        &mut self,
        subject: &Subject,
        program: &Program,
        inputs: &Values,
        watch: &mut dyn FnMut(&[&[f32]]),
    ) -> Result<Values> {
        let (model, ports) = (subject.model, &subject.interface);
        let lengths = model.inputs.iter().zip(&ports.inputs);
        let steps = lengths
            .map(|(whole, step)| whole.size() / step.size())
            .max();
        let states = ports.inputs[inputs.len()..].iter();
        let mut states: Values = states.map(|x| vec![0.0; self.rows * x.size()]).collect();
        let whole_outputs = model.outputs.iter();
        let mut outputs: Values = whole_outputs
            .map(|y| vec![0.0; self.rows * y.size()])
            .collect();

        for step in 0..steps.unwrap_or(1) {
            let mut fed = Vec::new();
            for (values, port) in inputs.iter().zip(&ports.inputs) {
                let samples = values.chunks_exact(values.len() / self.rows);
                let parts = samples.flat_map(|sample| &sample[part(sample, port.size(), step)]);
                fed.push(port.to_file_order(&parts.copied().collect::<Vec<_>>()));
            }
            fed.append(&mut states);
            let results = infer(self.learner, &program.inference, &fed)?;
            for ((whole, port), result) in outputs.iter_mut().zip(&ports.outputs).zip(&results) {
                let (length, parts) = (whole.len() / self.rows, port.to_model_order(result));
                for (sample, values) in whole.chunks_mut(length).zip(parts.chunks(port.size())) {
                    let place = part(sample, port.size(), step);
                    sample[place].copy_from_slice(values);
                }
            }
            let new_states = &results[outputs.len()..program.outputs];
            states.extend(new_states.iter().map(|state| state.to_vec()));
            watch(&results[program.outputs..]);
        }
        Ok(outputs)
    }
}

/// Where a step's values lie in a sample: at its place in a sequence, or else everywhere.
fn part(sample: &[f32], size: usize, step: usize) -> std::ops::Range<usize> {
    let start = step * size % sample.len();
    start..start + size
}

fn infer<'a>(
    learner: &'a mut Learner,
    inference: &Inference,
    inputs: &Values,
) -> Result<Vec<&'a [f32]>> {
    let readings = learner.infer(inference, &|_, slots| {
        slots
            .iter_mut()
            .zip(inputs)
            .for_each(|(slot, values)| slot.copy_from_slice(values));
        Ok(())
    });
    Ok(readings?.outputs)
}

/// A model's bytes, and the model that they read back as.
pub struct Written {
    pub bytes: Vec<u8>,
    pub file: tflite::Model,
}

impl Written {
    pub fn new(mut model: tflite::Model) -> Result<Self> {
        model.tidy();
        let bytes = model.to_bytes()?;
        let file = tflite::Model::from_bytes(&bytes).context("the export does not read back")?;
        Ok(Self { bytes, file })
    }
}
