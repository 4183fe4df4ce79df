//! Graphs go out as bytes and come back, and the reference evaluator compares the two.

use anyhow::Result;

use super::format::{Builtin, Operator, Preparation, Type};
use super::quantize::{Calibration, Int8, Mode, Recipe};
use super::*;
use crate::ir::{
    Binary, Builder, Graph, Id, Node, Op, OpenLoop, Pooling, Reduction, Resize, Scalar, Turns,
    Unary, Window, evaluate,
};

/// `[C, H, W]` of every case's input.
const INPUT: [usize; 3] = [4, 7, 6];

/// A formula of an `[N, H, W, C]` image.
type Case = fn(&mut Builder, Id) -> Result<Id>;

fn random(seed: u64, count: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| 2.0 * random.f32() - 1.0).collect()
}

fn weight(builder: &mut Builder, shape: &[usize]) -> Result<Id> {
    let count = shape.iter().product();
    builder.constant(random(count as u64, count), shape)
}

fn window(size: [usize; 2], stride: [usize; 2], pads: [[usize; 2]; 2]) -> Window {
    Window {
        size,
        stride,
        dilation: [1, 1],
        pad_before: pads[0],
        pad_after: pads[1],
    }
}

fn conv(builder: &mut Builder, x: Id, window: Window, groups: usize) -> Result<Id> {
    let [height, width] = window.size;
    let filter = weight(builder, &[height, width, INPUT[0] / groups, 8])?;
    builder.conv(x, filter, window, groups)
}

fn conv_net(builder: &mut Builder, x: Id) -> Result<Id> {
    let x = builder.scale(x, 0.5)?;
    let x = conv(builder, x, window([3, 3], [1, 1], [[1, 1], [1, 1]]), 1)?;
    let (scale, shift) = (weight(builder, &[8])?, weight(builder, &[1, 1, 1, 8])?);
    let x = builder.mul(x, scale)?;
    let x = builder.sub(x, shift)?;
    let x = builder.unary(Unary::Relu, x)?;
    let x = builder.pool(Pooling::Max, x, window([2, 2], [2, 2], [[0; 2]; 2]))?;
    let x = builder.transpose(x, &[0, 3, 1, 2])?;
    let x = builder.reshape(x, &[builder.shape(x)[0], 72])?;
    let per_feature = weight(builder, &[72])?;
    let x = builder.mul(x, per_feature)?;
    let matrix = weight(builder, &[72, 5])?;
    let x = builder.matmul(x, matrix)?;
    let x = builder.scale(x, 0.1)?;
    builder.softmax(x)
}

fn conv_transpose(builder: &mut Builder, x: Id, window: Window, size: [usize; 2]) -> Result<Id> {
    let filter = weight(builder, &[window.size[0], window.size[1], 3, INPUT[0]])?;
    let shape = [builder.shape(x)[0], size[0], size[1], 6];
    builder.conv_transpose(x, filter, window, 2, &shape)
}

fn adapter(builder: &mut Builder, x: Id) -> Result<Id> {
    let [matrix, bias, down, up] =
        [&[4, 9][..], &[9], &[4, 2], &[2, 9]].map(|it| weight(builder, it));
    let base = builder.matmul(x, matrix?)?;
    let base = builder.add(base, bias?)?;
    let change = builder.matmul(x, down?)?;
    let change = builder.matmul(change, up?)?;
    let change = builder.scale(change, 0.5)?;
    builder.add(base, change)
}

fn recurrence(builder: &mut Builder, x: Id) -> Result<Id> {
    let matrix = weight(builder, &[4, 4])?;
    let mut state = builder.filled(0.0, &[builder.shape(x)[0], 1, 6, 4])?;
    let mut states = vec![state];
    for step in 0..14 {
        let (input, carried) = (
            builder.slice(x, 1, step % 7, 1)?,
            builder.matmul(state, matrix)?,
        );
        let sum = builder.add(input, carried)?;
        state = builder.unary(Unary::Tanh, sum)?;
        states.push(state);
    }
    builder.concat(&states, 1)
}

fn long_loop(builder: &mut Builder, x: Id) -> Result<Id> {
    let (rows, matrix) = (builder.shape(x)[0], weight(builder, &[4, 4])?);
    let (x, zeros) = (
        builder.reshape(x, &[rows, 42, 4])?,
        builder.filled(0.0, &[rows, 4])?,
    );
    let (x, matrix) = (
        builder.transpose(x, &[1, 0, 2])?,
        builder.scale(matrix, 0.3)?,
    );
    let turns = Turns {
        count: 42,
        backwards: true,
        forgets: false,
    };
    let mut open = OpenLoop::new(builder, turns);
    let (state, input) = (open.carry(builder, zeros)?, open.each(builder, x)?);
    let carried = builder.matmul(state, matrix)?;
    let sum = builder.add(input, carried)?;
    let state = builder.unary(Unary::Tanh, sum)?;
    let states = open.close(builder, &[state], &[state])?.stacked[0];
    let states = builder.transpose(states, &[1, 0, 2])?;
    builder.reshape(states, &[rows, 7, 6, 4])
}

fn shared_layer(builder: &mut Builder, mut x: Id) -> Result<Id> {
    let (matrix, bias) = (weight(builder, &[4, 4])?, weight(builder, &[4])?);
    for _ in 0..3 {
        x = builder.matmul(x, matrix)?;
        x = builder.add(x, bias)?;
    }
    Ok(x)
}

const CASES: &[(&str, Case)] = &[
    ("conv net", conv_net),
    ("adapter", adapter),
    ("shared layer", shared_layer),
    ("recurrence", recurrence),
    ("loop", long_loop),
    ("identity", |_, x| Ok(x)),
    ("uneven padding", |b, x| {
        conv(b, x, window([3, 2], [2, 1], [[2, 0], [0, 1]]), 1)
    }),
    ("grouped", |b, x| {
        conv(b, x, window([1, 3], [1, 2], [[0; 2]; 2]), 2)
    }),
    ("dilated depthwise", |b, x| {
        let window = window([2, 2], [1, 1], [[1, 1], [1, 2]]);
        conv(
            b,
            x,
            Window {
                dilation: [2, 3],
                ..window
            },
            4,
        )
    }),
    ("transposed", |b, x| {
        conv_transpose(b, x, window([3, 3], [2, 2], [[0, 0], [1, 1]]), [14, 12])
    }),
    ("cropped transposed", |b, x| {
        let window = window([2, 3], [3, 2], [[1, 2], [0, 0]]);
        conv_transpose(
            b,
            x,
            Window {
                dilation: [2, 1],
                ..window
            },
            [22, 11],
        )
    }),
    ("padded maximum", |b, x| {
        b.pool(Pooling::Max, x, window([3, 3], [2, 2], [[2, 1], [1, 2]]))
    }),
    ("padded average", |b, x| {
        b.pool(
            Pooling::Average,
            x,
            window([3, 2], [2, 1], [[2, 1], [0, 0]]),
        )
    }),
    ("resize", |b, x| {
        let resize = Resize {
            bilinear: true,
            align_corners: false,
            half_pixel: true,
        };
        b.resize(x, resize, [14, 18])
    }),
    ("norm", |b, x| {
        let (gamma, beta) = (weight(b, &[6, 4])?, weight(b, &[6, 1])?);
        b.norm(x, gamma, beta, &[2, 3], 1e-3)
    }),
    ("attention", |b, x| {
        let keys = b.transpose_matrix(x)?;
        let scores = b.matmul(x, keys)?;
        let shares = b.softmax(scores)?;
        b.matmul(shares, x)
    }),
    ("select", |b, x| {
        let largest = b.reduce(Reduction::Max, x, &[1])?;
        let below = b.binary(Binary::Less, x, largest)?;
        let sloped = b.unary(Unary::LeakyRelu(Scalar(0.25)), x)?;
        let mean = b.reduce(Reduction::Mean, x, &[2, 3])?;
        b.select(below, sloped, mean)
    }),
    ("strided", |b, x| b.strided_slice(x, 2, 1, 2, 3)),
    ("embedding", |b, x| {
        let ids = b.slice(x, 3, 0, 1)?;
        let ids = b.reshape(ids, &[b.shape(x)[0], 7, 6])?;
        let ids = b.offset(ids, 1.0)?;
        let table = weight(b, &[2, 5])?;
        b.gather(table, ids, 0, 0)
    }),
    ("broadcast", |b, x| {
        let sum = b.reduce(Reduction::Sum, x, &[1])?;
        let spread = b.broadcast(sum, &[b.shape(x)[0], 2, 6, 4])?;
        b.concat(&[x, spread], 1)
    }),
];

fn graph_of(case: Case, rows: usize) -> Graph {
    let mut builder = Builder::new();
    let x = builder.input(0, &[&[rows], &INPUT[..]].concat()).unwrap();
    let image = builder.transpose(x, &[0, 2, 3, 1]).unwrap();
    let y = case(&mut builder, image).unwrap();
    let size = builder.graph()[y].size() / rows;
    let y = builder.reshape(y, &[rows, 1, 1, size]).unwrap();
    builder.finish(vec![y], Vec::new())
}

fn port(name: &str, shape: [usize; 3]) -> Port {
    Port {
        name: name.to_owned(),
        shape,
        channels_last: true,
        affine: None,
    }
}

fn exported(case: Case, rows: usize) -> Result<Model> {
    let graph = graph_of(case, rows);
    let interface = Interface {
        inputs: vec![port("x", INPUT)],
        outputs: vec![port("y", [1, 1, graph[graph.outputs[0]].size() / rows])],
    };
    export(
        &graph,
        &|_| unreachable!("the cases use constants"),
        &interface,
    )
}

fn bytes_of(mut model: Model) -> Vec<u8> {
    model.tidy();
    model.to_bytes().unwrap()
}

fn read_back(model: Model) -> Model {
    Model::from_bytes(&bytes_of(model)).unwrap()
}

fn outputs(graph: &Graph, input: &[f32]) -> Vec<Vec<f32>> {
    let source = |_: &Node| input.iter().map(|&value| value.into()).collect();
    let values = evaluate(graph, &source).unwrap();
    let output = |id: &Id| values[id.0].iter().map(|&value| value as f32).collect();
    graph.outputs.iter().map(output).collect()
}

fn samples(rows: usize) -> Vec<f32> {
    random(1, rows * INPUT.iter().product::<usize>())
}

/// Runs `samples(rows)` through these tensors of a file of batch size `batch`.
fn run(file: &Model, results: &[usize], rows: usize, batch: usize) -> Vec<Vec<f32>> {
    let graph = runnable_graph(file, results, rows / batch).unwrap();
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
    let error = runnable_graph(&model, &model.output_tensors(), 1).unwrap_err();
    assert!(
        error.to_string().ends_with("WHILE, Warp (custom)"),
        "{error}"
    );
    let graph = runnable_graph(&model, &model.operators[1].outputs, 1).unwrap();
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
    let error = runnable_graph(&model, &[tensor], 1).unwrap_err();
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
            runnable_graph(&file, &file.output_tensors(), 1 + round % 2)?;
            Ok(micro::Needs::of(&file))
        });
        refused += usize::from(used.is_err());
    }
    assert!((rounds / 4..rounds).contains(&refused), "{refused} refused");
}
