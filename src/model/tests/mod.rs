//! Small models, lowered and run by the reference evaluator.

mod damaged;
mod formulas;
mod random;
mod structure;
mod training;

use std::path::Path;

use super::{Extensions, Model};
use crate::config::Properties;
use crate::ir::{Graph, Node, Op, Part, RandomStream, evaluate};
use crate::layers::Mode;
use crate::weights::Store;

fn load(path: &Path) -> anyhow::Result<Model> {
    let extensions = Extensions {
        model_keys: &[],
        data_section: |section, errors| Properties::parse(section, &[], errors),
    };
    Model::load(path.into(), &[], &extensions, Default::default())
}

/// In these files, `;` ends a line. The first is the model.
fn model_of(files: &[(&str, &str)]) -> Model {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        std::fs::write(folder.path().join(name), text.replace(';', "\n")).unwrap();
    }
    load(&folder.path().join(files[0].0)).unwrap_or_else(|error| panic!("{error:#}"))
}

fn model(text: &str) -> Model {
    model_of(&[("model.ini", text)])
}

/// The graph's outputs, then its updates.
fn run(graph: &Graph, store: &Store, inputs: &[&[f32]]) -> Vec<Vec<f32>> {
    let source = |node: &Node| -> Vec<f64> {
        let values = match node.op {
            Op::Input(slot) => inputs[slot].to_vec(),
            Op::Param(param) if param.part != Part::Values => {
                vec![0.0; store.weights[param.weight].spec.size()]
            }
            Op::Param(param) => store.weights[param.weight].to_floats().into_owned(),
            Op::Random(stream) => (0..node.size() as u32)
                .map(|index| RandomStream::new(1, 0, stream).at(index))
                .collect(),
            _ => unreachable!("only sources are asked for"),
        };
        values.into_iter().map(f64::from).collect()
    };
    let values = evaluate(graph, &source).unwrap();
    graph
        .results()
        .map(|id| values[id.0].iter().map(|&value| value as f32).collect())
        .collect()
}

/// What the last layers give in this mode, with freshly initialized weights.
fn outputs(model: &Model, mode: Mode, inputs: &[&[f32]]) -> Vec<Vec<f32>> {
    let rows = inputs[0].len() / model.inputs[0].size();
    let mut lowering = model.lower_layers(mode, rows, &model.inputs, &[]).unwrap();
    let results = lowering
        .outputs()
        .unwrap()
        .into_iter()
        .map(|(_, id)| id)
        .collect();
    run(
        &lowering.finish(Default::default(), results),
        &Store::initialize(&model.weights, 0).unwrap(),
        inputs,
    )
}

fn random_values(count: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(count as u64);
    (0..count).map(|_| 2.0 * random.f32() - 1.0).collect()
}

#[track_caller]
fn assert_near(actual: &[f32], expected: &[f32], tolerance: f32) {
    let near = actual
        .iter()
        .zip(expected)
        .all(|(a, b)| (a - b).abs() <= tolerance);
    assert!(
        near && actual.len() == expected.len(),
        "{actual:?} is not {expected:?}"
    );
}
