//! Graphs go out as bytes and come back, and the reference evaluator compares the two.

use anyhow::Result;

use super::format::{Builtin, Operator, Preparation, Type};
use super::quantize::{Calibration, Int8, Mode, Recipe};
use super::*;
use crate::formats::cases::*;
use crate::ir::{Builder, Op};

fn exported(case: Case, rows: usize) -> Result<Model> {
    let graph = graph_of(case, rows);
    export(
        &graph,
        &|_| unreachable!("the cases use constants"),
        &interface(&graph, rows),
    )
}

fn bytes_of(mut model: Model) -> Vec<u8> {
    model.tidy();
    model.to_bytes().unwrap()
}

fn read_back(model: Model) -> Model {
    Model::from_bytes(&bytes_of(model)).unwrap()
}

/// Runs `samples(rows)` through these tensors of a file of batch size `batch`.
fn run(file: &Model, results: &[usize], rows: usize, batch: usize) -> Vec<Vec<f32>> {
    let graph = runnable_graph(file, results)
        .unwrap()
        .called(rows / batch, Builder::input)
        .unwrap();
    outputs(&graph, &port("x", INPUT).to_file_order(&samples(rows)))
}

/// The largest error of a file, as a share of the case's largest output.
fn error(case: Case, file: &Model, rows: usize, batch: usize) -> f32 {
    let expected = &outputs(&graph_of(case, rows), &samples(rows))[0];
    let actual = &run(file, &file.output_tensors(), rows, batch)[0];
    assert_eq!(actual.len(), expected.len());
    assert!(actual.iter().all(|value| value.is_finite()));
    let errors = actual.iter().zip(expected).map(|(a, b)| (a - b).abs());
    errors.fold(0.0, f32::max) / expected.iter().fold(0.0, |most, x| x.abs().max(most))
}

fn quantized(float: &Model, mode: Mode) -> Model {
    Recipe::new(float, mode, false, &|_| false)
        .unwrap()
        .whole()
        .unwrap()
}

fn int8_of(float: &Model) -> Model {
    let mut calibration = Calibration::new(float, 0);
    let values = run(float, &calibration.watched, 2, 1);
    calibration.include(&Vec::from_iter(values.iter().map(Vec::as_slice)));
    let int8 = Int8 {
        calibration: &calibration,
        headroom: None,
        ends: false,
        wide_layers: &[],
    };
    quantized(float, Mode::Int8(int8))
}

fn kinds(file: &Model) -> Vec<Builtin> {
    file.operators
        .iter()
        .map(|operator| operator.kind)
        .collect()
}

#[test]
fn every_case_reads_back_at_any_batch_size() {
    for &(name, case) in CASES {
        for (batch, rows) in [(1, 1), (1, 3), (2, 4)] {
            let error = error(
                case,
                &read_back(exported(case, batch).unwrap()),
                rows,
                batch,
            );
            assert!(error < 1e-5, "{name}, {rows} rows by {batch}: {error}");
        }
    }
}

#[test]
fn a_free_batch_marks_its_axes_and_reads_back() {
    for &(name, case) in CASES {
        let file = read_back(with_free_batch(|rows| exported(case, rows)).expect(name));
        for end in file.inputs.iter().chain(&file.outputs) {
            let tensor = &file.tensors[end.tensor];
            assert_eq!(
                (tensor.shape[0], &tensor.free_axes[..]),
                (1, &[0][..]),
                "{name}"
            );
        }
        assert!(error(case, &file, 2, 1) < 1e-5, "{name}");
    }
}

#[test]
fn quantized_cases_stay_close() {
    for &(name, case) in CASES {
        let float = exported(case, 1).unwrap();
        let files = [
            (quantized(&float, Mode::Half), 0.005),
            (quantized(&float, Mode::Dynamic), 0.05),
            (int8_of(&float), 0.1),
        ];
        for (file, tolerance) in files {
            let error = error(case, &read_back(file), 2, 1);
            assert!(
                error < tolerance,
                "{name}: {error} is not below {tolerance}"
            );
        }
    }
}

#[test]
fn a_conv_net_is_fused_and_has_no_transpose() {
    use Builtin::*;
    let float = exported(conv_net, 1).unwrap();
    let expected = [Conv2D, MaxPool2D, Mul, Reshape, FullyConnected, Softmax];
    assert_eq!(kinds(&float), expected);
    assert_eq!(
        kinds(&int8_of(&float)),
        [&[Quantize], &expected[..], &[Dequantize]].concat()
    );
}

#[test]
fn an_adapter_is_merged_and_steps_share_their_matrix() {
    let products = |case| {
        let file = read_back(exported(case, 1).unwrap());
        let products = file
            .operators
            .iter()
            .filter(|op| op.kind == Builtin::FullyConnected);
        products
            .map(|operator| operator.input(1))
            .collect::<Vec<_>>()
    };
    assert_eq!(products(adapter).len(), 1);
    let steps = products(recurrence);
    assert_eq!(steps, [steps[0]; 13]);
}

#[test]
fn int8_steps_share_their_bias() {
    let file = read_back(int8_of(&exported(shared_layer, 1).unwrap()));
    let products = file
        .operators
        .iter()
        .filter(|op| op.kind == Builtin::FullyConnected);
    let weights: Vec<_> = products.map(|operator| &operator.inputs[1..]).collect();
    assert_eq!(weights, [weights[0]; 3]);
}

#[test]
fn constants_are_aligned_in_the_file() {
    let mut model = int8_of(&exported(conv_net, 1).unwrap());
    model.tidy();
    let bytes = model.to_bytes().unwrap();
    for data in model.tensors.iter().flat_map(|tensor| &tensor.data) {
        let mut starts = (0..bytes.len()).step_by(16);
        assert!(starts.any(|start| bytes[start..].starts_with(data)));
    }
}

fn with_metadata(mut model: Model) -> Model {
    let port = |name: &str| PortMetadata {
        name: name.to_owned(),
        description: "What it holds.".to_owned(),
        ..PortMetadata::default()
    };
    model.metadata = Metadata {
        name: "net".to_owned(),
        description: "A net.".to_owned(),
        inputs: vec![PortMetadata {
            content: Content::Image { colour: false },
            normalization: Some([vec![127.5], vec![64.0]]),
            ..port("x")
        }],
        outputs: vec![PortMetadata {
            labels: vec!["Adélie".to_owned(), "*/ \"".to_owned()],
            ..port("y")
        }],
        own: Some("{}".to_owned()),
        preparations: [(0, Preparation::of_each(&[[3.0, 0.5], [-1.0, 2.0]]))].into(),
    };
    model
}

#[test]
fn metadata_reads_back() {
    let model = with_metadata(exported(conv_net, 1).unwrap());
    assert_eq!(read_back(model.clone()).metadata, model.metadata);
}

#[test]
fn unsupported_ops_are_listed_together_unless_they_are_cut_off() {
    let mut model = exported(conv_net, 1).unwrap();
    model.other_ops = vec!["WHILE".to_owned(), "Warp (custom)".to_owned()];
    model.operators[2].kind = Builtin::Other(0);
    model.operators[4].kind = Builtin::Other(1);
    let error = runnable_graph(&model, &model.output_tensors()).unwrap_err();
    assert!(
        error.to_string().ends_with("WHILE, Warp (custom)"),
        "{error}"
    );
    let graph = runnable_graph(&model, &model.operators[1].outputs).unwrap();
    assert!(matches!(graph[graph.outputs[0]].op, Op::Pool { .. }));
}

#[test]
fn a_free_axis_does_not_excuse_an_impossible_shape() {
    let mut model = with_free_batch(|rows| exported(conv_net, rows)).unwrap();
    let first = model.operators[0].outputs[0];
    model.tensors[first].shape = vec![1, 12345, 12345, 1];
    let mut bytes = bytes_of(model);
    let sizes = [12345i32.to_le_bytes(); 2].concat();
    while let Some(at) = bytes.windows(8).position(|window| window == sizes) {
        bytes[at..][..8].copy_from_slice(&[i32::MAX.to_le_bytes(); 2].concat());
    }
    let error = Model::from_bytes(&bytes).unwrap_err();
    assert!(
        format!("{error:#}").contains("impossible shape"),
        "{error:#}"
    );
}

#[test]
fn a_constant_that_keeps_doubling_is_refused() {
    let mut model = Model::default();
    let mut tensor = model.add(Tensor::new("seed", Type::FLOAT32, &[1024]).holding(&[1f32; 1024]));
    for doublings in 1..20 {
        let doubled = model.add(Tensor::new("doubled", Type::FLOAT32, &[1024 << doublings]));
        model.operators.push(Operator::new(
            Builtin::Concatenation,
            &[tensor; 2],
            doubled,
            "",
        ));
        tensor = doubled;
    }
    let error = runnable_graph(&model, &[tensor]).unwrap_err();
    assert!(
        format!("{error:#}").contains("far larger than the file"),
        "{error:#}"
    );
}

/// Set `FUZZ_ROUNDS` for a longer run.
#[test]
fn damaged_files_give_errors_and_never_panic() {
    let rounds = std::env::var("FUZZ_ROUNDS").map_or(6000, |rounds| rounds.parse().unwrap());
    let mut files = vec![bytes_of(with_metadata(int8_of(
        &exported(conv_net, 1).unwrap(),
    )))];
    for &(_, case) in CASES {
        files.push(bytes_of(
            with_free_batch(|rows| exported(case, rows)).unwrap(),
        ));
    }
    let mut random = fastrand::Rng::with_seed(7);
    let mut refused = 0;
    for round in 0..rounds {
        let mut bytes = files[round % files.len()].clone();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..bytes.len() - 4);
            let word = random
                .choice([0, 1, 2, 5, -1, -2, 1 << 16, i32::MAX, i32::MIN])
                .unwrap();
            match random.u8(..8) {
                0 => bytes.truncate(at.max(8)),
                1..=3 => bytes[at] = random.u8(..),
                4 => bytes[at] ^= 1 << random.u8(..8),
                _ => bytes[at / 4 * 4..][..4].copy_from_slice(&word.to_le_bytes()),
            }
        }
        let used = Model::from_bytes(&bytes).and_then(|mut file| {
            file.remove_unused_operators();
            runnable_graph(&file, &file.output_tensors())?.called(1 + round % 2, Builder::input)?;
            Ok(micro::Needs::of(&file))
        });
        refused += usize::from(used.is_err());
    }
    assert!((rounds / 4..rounds).contains(&refused), "{refused} refused");
}
