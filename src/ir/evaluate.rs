//! The reference evaluator: slow, in `f64`, and the definition of every op.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use ndarray::{ArrayD, Axis, Dimension, IxDyn, Slice, Zip, indices};

use super::op::to_integer;
use super::{Binary, Node, Op, Pooling, Reduction, Resize, Unary, Window};

pub type Tensor = ArrayD<f64>;

/// The value of every node. `source` gives those of the `Input`, `Knob`, `Param` and `Random` nodes.
#[cfg(test)]
pub fn evaluate(graph: &super::Graph, source: &dyn Fn(&Node) -> Vec<f64>) -> Result<Vec<Tensor>> {
    let mut values: Vec<Tensor> = Vec::with_capacity(graph.nodes.len());
    let mut loops = std::collections::HashMap::new();
    for (id, node) in graph.iter() {
        let operands = Vec::from_iter(node.inputs.iter().map(|id| &values[id.0]));
        let value = match &node.op {
            Op::Input(_) | Op::Knob(_) | Op::Param(_) | Op::Random(_) => {
                Tensor::from_shape_vec(&*node.shape, source(node))?
            }
            Op::Loop(looped) => {
                loops.insert(id, every_turn(looped, &operands, source)?);
                Tensor::zeros(IxDyn(&[]))
            }
            &Op::Last(index) => loops[&node.inputs[0]].0[index].clone(),
            Op::Stacked(of) => {
                let turns = loops[&node.inputs[0]].1.iter();
                ndarray::stack(
                    Axis(0),
                    &Vec::from_iter(turns.map(|turn| turn[of.0].view())),
                )?
            }
            &Op::Attention(attention) => attend(attention, &operands, |stream, shape| {
                let (op, shape) = (Op::Random(stream), shape.to_vec());
                source(&Node {
                    op,
                    shape,
                    ..node.clone()
                })
            })?,
            _ => apply(node, &operands)?,
        };
        values.push(value);
    }
    Ok(values)
}

/// The last carried values, and the values of the body at each position.
#[cfg(test)]
fn every_turn(
    looped: &super::Loop,
    operands: &[&Tensor],
    source: &dyn Fn(&Node) -> Vec<f64>,
) -> Result<(Vec<Tensor>, Vec<Vec<Tensor>>)> {
    let mut carried = Vec::from_iter(operands[..looped.carried()].iter().copied().cloned());
    let mut turns = vec![Vec::new(); looped.turns.count];
    for position in looped.turns.positions() {
        turns[position] = evaluate(&looped.body, &|node| match node.op {
            Op::Input(slot) if looped.is_sequence(slot) => operands[slot]
                .index_axis(Axis(0), position)
                .flatten()
                .to_vec(),
            Op::Input(slot) => carried
                .get(slot)
                .unwrap_or(operands[slot])
                .flatten()
                .to_vec(),
            Op::Random(stream) => source(&Node {
                op: Op::Random(stream.wrapping_add(looped.streams_at(position))),
                ..node.clone()
            }),
            _ => source(node),
        })?;
        let next = looped.body.outputs.iter();
        carried = next.map(|id| turns[position][id.0].clone()).collect();
    }
    Ok((carried, turns))
}

/// `draw` gives a stream's values in a shape.
#[cfg(test)]
fn attend(
    attention: super::Attention,
    operands: &[&Tensor],
    draw: impl Fn(u32, &[usize]) -> Vec<f64>,
) -> Result<Tensor> {
    let [queries, keys, values] = [0, 1, 2].map(|operand| operands[operand]);
    let (heads, groups) = (queries.shape()[1], keys.shape()[1]);
    let group_of = Vec::from_iter((0..heads).map(|head| head / (heads / groups)));
    let keys = keys
        .select(Axis(1), &group_of)
        .permuted_axes(&[0, 1, 3, 2][..]);
    let shape = [&queries.shape()[..3], &keys.shape()[3..]].concat();
    let scores = matmul(queries, &keys)? * f64::from(attention.scale.0);
    let mut scores = scores.into_shape_with_order(&*shape)?;
    operands[3..].iter().for_each(|&mask| scores += mask);
    for (at, score) in scores.indexed_iter_mut() {
        *score = attention
            .floor
            .map_or(*score, |floor| score.max(floor.0.into()));
        if !attention.sees(at[2], at[3]) {
            *score = f64::NEG_INFINITY;
        }
    }
    let mut weights = softmax(&scores);
    if let Some(dropout) = attention.dropout {
        let (chance, boost) = dropout.chance_and_boost();
        for (weight, draw) in weights.iter_mut().zip(draw(dropout.stream, &shape)) {
            *weight *= if draw < chance.into() {
                boost.into()
            } else {
                0.0
            };
        }
    }
    let attended = matmul(&weights, &values.select(Axis(1), &group_of))?;
    Ok(attended.into_shape_with_order([&shape[..3], &values.shape()[3..]].concat())?)
}

/// The value of a node whose operands are all known, given as values and shape.
pub(super) fn fold(node: &Node, operands: &[(&[f32], &[usize])]) -> Result<Arc<[f32]>> {
    let operands = operands
        .iter()
        .map(|(values, shape)| widened(values, shape))
        .collect::<Result<Vec<_>>>()?;
    let result = apply(node, &operands.iter().collect::<Vec<_>>())?;
    Ok(result.iter().map(|&value| value as f32).collect())
}

fn widened(values: &[f32], shape: &[usize]) -> Result<Tensor> {
    Ok(Tensor::from_shape_vec(
        shape,
        values.iter().map(|&value| value.into()).collect(),
    )?)
}

fn apply(node: &Node, operands: &[&Tensor]) -> Result<Tensor> {
    let shape = IxDyn(&node.shape);
    let spread = |index: usize| {
        operands[index]
            .broadcast(shape.clone())
            .expect("the builder checked the shapes")
    };
    let mut result = Tensor::zeros(shape.clone());
    match (&node.op, operands) {
        (Op::Const(values), []) => result = widened(&values.0, &node.shape)?,
        (&Op::Unary(kind), [x]) => result = x.mapv(|x| unary(kind, x)),
        (&Op::Binary(kind), _) => {
            result = Zip::from(spread(0))
                .and(spread(1))
                .map_collect(|&a, &b| binary(kind, a, b))
        }
        (Op::Select, _) => {
            let operands = Zip::from(spread(0)).and(spread(1)).and(spread(2));
            result =
                operands.map_collect(|&condition, &a, &b| if condition != 0.0 { a } else { b });
        }
        (Op::Reshape, [x]) => result = x.to_shape(shape)?.into_owned(),
        (Op::Transpose(axes), [x]) => result.assign(&x.view().permuted_axes(&axes[..])),
        (Op::Broadcast | Op::SumOverRanks, [x]) => result.assign(x),
        (&Op::Slice { axis, start, step }, [x]) => {
            let end = start + (node.shape[axis] - 1) * step + 1;
            result
                .assign(&x.slice_axis(Axis(axis), Slice::from(start..end).step_by(step as isize)));
        }
        (&Op::Concat { axis }, _) => {
            result = ndarray::concatenate(
                Axis(axis),
                &operands.iter().map(|part| part.view()).collect::<Vec<_>>(),
            )?;
        }
        (Op::Pad { amounts, value }, [x]) => {
            result.fill(value.0.into());
            let inside =
                |axis: usize| Slice::from(amounts[axis][0]..amounts[axis][0] + x.shape()[axis]);
            result
                .slice_each_axis_mut(|axis| inside(axis.axis.0))
                .assign(x);
        }
        (&Op::Gather { axis, batch_axes }, [data, chosen]) => {
            for (at, value) in result.indexed_iter_mut() {
                *value = data[&*gather_source(at.slice(), data.shape(), chosen, axis, batch_axes)?];
            }
        }
        (&Op::ScatterAdd { axis, batch_axes }, [base, chosen, updates]) => {
            result.assign(base);
            for (at, update) in updates.indexed_iter() {
                result[&*gather_source(at.slice(), base.shape(), chosen, axis, batch_axes)?] +=
                    update;
            }
        }
        (Op::FirstEqual { .. }, [x]) => {
            result = x.map(|index| x.iter().take_while(|&other| other != index).count() as f64)
        }
        (&Op::Resize(resize), [x]) => {
            result = resized(
                &resized(x, resize, 1, node.shape[1]),
                resize,
                2,
                node.shape[2],
            )
        }
        (Op::Reduce { kind, axes }, [x]) => result = reduce(*kind, x, axes),
        (Op::Softmax, [x]) => result = softmax(x),
        (Op::SoftmaxCrossEntropy, [logits, labels]) => {
            let last = [logits.ndim() - 1];
            let lowered = *logits - &reduce(Reduction::Max, logits, &last);
            let total = reduce(Reduction::Sum, &lowered.mapv(f64::exp), &last);
            let surprise = total.mapv(f64::ln) - lowered.mapv(|z| z.max(f64::MIN));
            result = reduce(Reduction::Sum, &(surprise * *labels), &last);
        }
        (Op::ProjectedCrossEntropy { .. }, [x, matrix, classes]) => {
            let probabilities = softmax(&matmul(x, matrix)?.into_dyn());
            for ((loss, row), &class) in result.iter_mut().zip(probabilities.rows()).zip(*classes) {
                *loss = -row[class as usize].ln();
            }
        }
        (Op::MatMul, [a, b]) => result = matmul(a, b)?.into_shape_with_order(shape)?,
        (
            Op::Conv { window, groups }
            | Op::ConvTranspose { window, groups }
            | Op::ConvFilterGrad { window, groups },
            [a, b],
        ) => {
            let (a_shape, b_shape, own) = (a.shape(), b.shape(), &node.shape[..]);
            let (a, b) = (a.flatten().to_vec(), b.flatten().to_vec());
            let mut sums = vec![0.0; node.size()];
            match node.op {
                Op::Conv { .. } => {
                    for_each_product(window, *groups, [a_shape, b_shape, own], |i, f, o| {
                        sums[o] += a[i] * b[f]
                    })
                }
                Op::ConvTranspose { .. } => {
                    for_each_product(window, *groups, [own, b_shape, a_shape], |i, f, o| {
                        sums[i] += a[o] * b[f]
                    })
                }
                _ => for_each_product(window, *groups, [a_shape, own, b_shape], |i, f, o| {
                    sums[f] += a[i] * b[o]
                }),
            }
            result = Tensor::from_shape_vec(shape, sums)?;
        }
        (Op::Pool { kind, window }, [x]) => {
            for_each_share(*kind, window, x, &node.shape, |i, o, share| {
                result[o] += x[i] * share
            });
        }
        (Op::PoolGrad { kind, window }, [x, gradient]) => {
            for_each_share(*kind, window, x, gradient.shape(), |i, o, share| {
                result[i] += gradient[o] * share
            });
        }
        (Op::Norm { axes, epsilon }, [x, gamma, beta]) => {
            let deviation = (reduce(Reduction::Variance, x, axes) + f64::from(epsilon.0)).sqrt();
            result = (*x - &reduce(Reduction::Mean, x, axes)) / deviation * *gamma + *beta;
        }
        (op, _) => bail!("{} has no value of its own", op.name()),
    }
    Ok(result)
}

fn unary(kind: Unary, x: f64) -> f64 {
    match kind {
        Unary::Neg => -x,
        Unary::Abs => x.abs(),
        Unary::Floor => x.floor(),
        Unary::Exp => x.exp(),
        Unary::Log => x.ln(),
        Unary::Sqrt => x.sqrt(),
        Unary::Rsqrt => x.sqrt().recip(),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
        Unary::Tanh => x.tanh(),
        Unary::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Unary::Relu => x.max(0.0),
        Unary::Relu6 => x.clamp(0.0, 6.0),
        Unary::LeakyRelu(slope) if x < 0.0 => x * f64::from(slope.0),
        Unary::Elu if x < 0.0 => x.exp_m1(),
        Unary::LeakyRelu(_) | Unary::Elu => x,
        Unary::HardSwish => x * (x + 3.0).clamp(0.0, 6.0) / 6.0,
        Unary::Gelu => x / 2.0 * (1.0 + erf(x / std::f64::consts::SQRT_2)),
        Unary::Erf => erf(x),
        Unary::ToInteger => to_integer(x as f32).into(),
        Unary::ToFloat => x,
        Unary::RoundToHalf => half::f16::from_f64(x).into(),
    }
}

/// By the series `2/√π · e^(−x²) · Σ 2ⁿ·x^(2n+1) / (2n+1)!!`, whose terms never cancel.
fn erf(x: f64) -> f64 {
    if x.abs() > 6.0 {
        return x.signum();
    }
    let (mut term, mut sum) = (x, x);
    for n in 1..120 {
        term *= 2.0 * x * x / f64::from(2 * n + 1);
        sum += term;
    }
    std::f64::consts::FRAC_2_SQRT_PI * (-x * x).exp() * sum
}

fn binary(kind: Binary, a: f64, b: f64) -> f64 {
    match kind {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div => a / b,
        Binary::Max => a.max(b),
        Binary::Min => a.min(b),
        Binary::Pow => a.powf(b),
        Binary::Less => (a < b).into(),
        Binary::Equal => (a == b).into(),
    }
}

/// The place in the data that position `at` of a `Gather` reads.
fn gather_source(
    at: &[usize],
    data: &[usize],
    chosen: &Tensor,
    axis: usize,
    batch_axes: usize,
) -> Result<Vec<usize>> {
    let tail = axis + chosen.ndim() - batch_axes;
    let index = chosen[&*[&at[..batch_axes], &at[axis..tail]].concat()];
    ensure!(
        (0.0..data[axis] as f64).contains(&index),
        "the index {index} is not below {}",
        data[axis]
    );
    Ok([&at[..axis], &[index as usize], &at[tail..]].concat())
}

fn resized(x: &Tensor, resize: Resize, axis: usize, size: usize) -> Tensor {
    let mut shape = x.shape().to_vec();
    shape[axis] = size;
    let mut result = Tensor::zeros(shape);
    for (index, mut plane) in result.axis_iter_mut(Axis(axis)).enumerate() {
        let (low, high, weight) = resize.taps(index, x.shape()[axis], size);
        plane.scaled_add(1.0 - f64::from(weight), &x.index_axis(Axis(axis), low));
        plane.scaled_add(weight.into(), &x.index_axis(Axis(axis), high));
    }
    result
}

fn reduce(kind: Reduction, x: &Tensor, axes: &[usize]) -> Tensor {
    let fold = |start: f64, combine: fn(f64, f64) -> f64| {
        let along = |x: Tensor, &axis: &usize| {
            x.fold_axis(Axis(axis), start, |&a, &b| combine(a, b))
                .insert_axis(Axis(axis))
        };
        axes.iter().fold(x.clone(), along)
    };
    let count: usize = axes.iter().map(|&axis| x.shape()[axis]).product();
    match kind {
        Reduction::Sum => fold(0.0, |a, b| a + b),
        Reduction::Mean => reduce(Reduction::Sum, x, axes) / count as f64,
        Reduction::Max => fold(f64::NEG_INFINITY, f64::max),
        Reduction::Variance => reduce(
            Reduction::Mean,
            &(x - &reduce(Reduction::Mean, x, axes)).pow2(),
            axes,
        ),
    }
}

fn softmax(x: &Tensor) -> Tensor {
    let last = [x.ndim() - 1];
    let powers = (x - &reduce(Reduction::Max, x, &last)).exp();
    &powers / &reduce(Reduction::Sum, &powers, &last)
}

fn matmul(a: &Tensor, b: &Tensor) -> Result<ndarray::Array3<f64>> {
    let (depth, columns) = (b.shape()[b.ndim() - 2], b.shape()[b.ndim() - 1]);
    let count = b.len() / (depth * columns);
    let rows = a.len() / (count * depth);
    let (a, b) = (
        a.to_shape((count, rows, depth))?,
        b.to_shape((count, depth, columns))?,
    );
    let mut result = ndarray::Array3::zeros((count, rows, columns));
    for (index, mut matrix) in result.outer_iter_mut().enumerate() {
        matrix.assign(
            &a.index_axis(Axis(0), index)
                .dot(&b.index_axis(Axis(0), index)),
        );
    }
    Ok(result)
}

type Place = [usize; 4];

/// The taps of the window at output `[row, column]` that lie on the image, with their positions.
fn taps(
    window: &Window,
    image: &[usize],
    [row, column]: [usize; 2],
) -> Vec<([usize; 2], [usize; 2])> {
    let place = |(r, q)| {
        Some((
            [r, q],
            [
                window.source(0, row, r, image[1])?,
                window.source(1, column, q, image[2])?,
            ],
        ))
    };
    indices(window.size).into_iter().filter_map(place).collect()
}

/// Visits each multiplication of a convolution with its offsets in the input, filter and output.
fn for_each_product(
    window: &Window,
    groups: usize,
    [input, filter, output]: [&[usize]; 3],
    mut visit: impl FnMut(usize, usize, usize),
) {
    let start =
        |shape: &[usize], [a, b, c]: [usize; 3]| ((a * shape[1] + b) * shape[2] + c) * shape[3];
    let (channels, units) = (filter[2], filter[3]);
    for (sample, row, column) in indices((output[0], output[1], output[2])) {
        let sums = start(output, [sample, row, column]);
        for ([r, q], [y, x]) in taps(window, input, [row, column]) {
            let (pixel, tap) = (start(input, [sample, y, x]), start(filter, [r, q, 0]));
            for unit in 0..units {
                let group = pixel + unit / (units / groups) * channels;
                for channel in 0..channels {
                    visit(group + channel, tap + channel * units + unit, sums + unit);
                }
            }
        }
    }
}

/// Visits each input that takes part in a pooled output, with its share of that output.
fn for_each_share(
    kind: Pooling,
    window: &Window,
    x: &Tensor,
    output: &[usize],
    mut visit: impl FnMut(Place, Place, f64),
) {
    for (sample, row, column, channel) in indices((output[0], output[1], output[2], output[3])) {
        let taps = taps(window, x.shape(), [row, column]).into_iter();
        let mut places: Vec<_> = taps.map(|(_, [y, x])| [sample, y, x, channel]).collect();
        if kind == Pooling::Max {
            let first_maximum = places
                .into_iter()
                .reduce(|best, next| if x[next] > x[best] { next } else { best });
            places = Vec::from_iter(first_maximum);
        }
        for &place in &places {
            visit(
                place,
                [sample, row, column, channel],
                1.0 / places.len() as f64,
            );
        }
    }
}
