//! Small graphs with every kind of op, which the tests of each format write and read back.

use anyhow::Result;

use super::{Interface, Port};
use crate::ir::{
    Binary, Builder, Graph, Id, Node, OpenLoop, Pooling, Reduction, Resize, Scalar, Turns, Unary,
    Window, evaluate,
};

/// `[C, H, W]` of every case's input.
pub const INPUT: [usize; 3] = [4, 7, 6];

/// A formula of an `[N, H, W, C]` image.
pub type Case = fn(&mut Builder, Id) -> Result<Id>;

pub fn random(seed: u64, count: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| 2.0 * random.f32() - 1.0).collect()
}

pub fn weight(builder: &mut Builder, shape: &[usize]) -> Result<Id> {
    let count = shape.iter().product();
    builder.constant(random(count as u64, count), shape)
}

pub fn window(size: [usize; 2], stride: [usize; 2], pads: [[usize; 2]; 2]) -> Window {
    Window {
        size,
        stride,
        dilation: [1, 1],
        pad_before: pads[0],
        pad_after: pads[1],
    }
}

pub fn conv(builder: &mut Builder, x: Id, window: Window, groups: usize) -> Result<Id> {
    let [height, width] = window.size;
    let filter = weight(builder, &[height, width, INPUT[0] / groups, 8])?;
    builder.conv(x, filter, window, groups)
}

pub fn conv_net(builder: &mut Builder, x: Id) -> Result<Id> {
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

pub fn conv_transpose(
    builder: &mut Builder,
    x: Id,
    window: Window,
    size: [usize; 2],
) -> Result<Id> {
    let filter = weight(builder, &[window.size[0], window.size[1], 3, INPUT[0]])?;
    let shape = [builder.shape(x)[0], size[0], size[1], 6];
    builder.conv_transpose(x, filter, window, 2, &shape)
}

pub fn adapter(builder: &mut Builder, x: Id) -> Result<Id> {
    let [matrix, bias, down, up] =
        [&[4, 9][..], &[9], &[4, 2], &[2, 9]].map(|it| weight(builder, it));
    let base = builder.matmul(x, matrix?)?;
    let base = builder.add(base, bias?)?;
    let change = builder.matmul(x, down?)?;
    let change = builder.matmul(change, up?)?;
    let change = builder.scale(change, 0.5)?;
    builder.add(base, change)
}

pub fn recurrence(builder: &mut Builder, x: Id) -> Result<Id> {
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

pub fn long_loop(builder: &mut Builder, x: Id) -> Result<Id> {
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

pub fn shared_layer(builder: &mut Builder, mut x: Id) -> Result<Id> {
    let (matrix, bias) = (weight(builder, &[4, 4])?, weight(builder, &[4])?);
    for _ in 0..3 {
        x = builder.matmul(x, matrix)?;
        x = builder.add(x, bias)?;
    }
    Ok(x)
}

pub const CASES: &[(&str, Case)] = &[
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

pub fn graph_of(case: Case, rows: usize) -> Graph {
    let mut builder = Builder::new();
    let x = builder.input(0, &[&[rows], &INPUT[..]].concat()).unwrap();
    let image = builder.transpose(x, &[0, 2, 3, 1]).unwrap();
    let y = case(&mut builder, image).unwrap();
    let size = builder.graph()[y].size() / rows;
    let y = builder.reshape(y, &[rows, 1, 1, size]).unwrap();
    builder.finish(vec![y], Vec::new())
}

pub fn port(name: &str, shape: [usize; 3]) -> Port {
    Port {
        name: name.to_owned(),
        shape,
        channels_last: true,
        affine: None,
    }
}

pub fn outputs(graph: &Graph, input: &[f32]) -> Vec<Vec<f32>> {
    let source = |_: &Node| input.iter().map(|&value| value.into()).collect();
    let values = evaluate(graph, &source).unwrap();
    let output = |id: &Id| values[id.0].iter().map(|&value| value as f32).collect();
    graph.outputs.iter().map(output).collect()
}

pub fn samples(rows: usize) -> Vec<f32> {
    random(1, rows * INPUT.iter().product::<usize>())
}

pub fn interface(graph: &Graph, rows: usize) -> Interface {
    Interface {
        inputs: vec![port("x", INPUT)],
        outputs: vec![port("y", [1, 1, graph[graph.outputs[0]].size() / rows])],
    }
}
