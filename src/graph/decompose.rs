//! Rewrites ops as others, so that few of them need a derivative or a kernel.

use std::collections::{HashMap, HashSet};

use anyhow::Result;

use super::attention_tiles::Tiles;
use crate::ir::{
    Binary, Builder, Graph, Id, Node, Op, Pooling, Reduction, Resize, Unary, decomposed,
};

/// What an engine does with loops.
#[derive(Clone, Copy, Debug)]
pub enum Looping {
    #[cfg_attr(not(feature = "gpu"), allow(dead_code, reason = "only the GPU does"))]
    Unrolls,
    /// So long attention becomes loops too.
    Runs {
        tiles: Tiles,
        /// As in `Graph::with_loops_arranged`.
        hoisted_depth: Option<usize>,
    },
}

impl Looping {
    /// For the least memory.
    pub fn forgetting(mut self) -> Self {
        if let Looping::Runs { hoisted_depth, .. } = &mut self {
            *hoisted_depth = None;
        }
        self
    }
}

/// Removes `Attention`, `Resize`, and the channel multiplier of depthwise convolutions. A ReLU moves past a
/// maximum, where it has fewer elements.
pub fn to_differentiable_ops(graph: &Graph, looping: Looping) -> Result<Graph> {
    let graph = match looping {
        _ if !graph
            .nodes
            .iter()
            .any(|node| matches!(node.op, Op::Loop(_))) =>
        {
            graph
        }
        Looping::Unrolls => &graph.unrolled(|_| true)?,
        Looping::Runs { hoisted_depth, .. } => &graph.with_loops_arranged(hoisted_depth)?,
    };
    let readers = graph.readers();
    graph.rewrite(|b, id, inputs| {
        let node = &graph[id];
        match node.op {
            Op::Attention(attention) => match looping {
                Looping::Runs { tiles, .. }
                    if tiles.suit(b.shape(inputs[0]), b.shape(inputs[1])) =>
                {
                    tiles.attend(b, attention, inputs)
                }
                _ => decomposed(b, node, inputs),
            },
            Op::Resize(resize) => [2, 1].into_iter().try_fold(inputs[0], |x, axis| {
                resized(b, x, resize, axis, node.shape[axis])
            }),
            Op::Pool {
                kind: Pooling::Max, ..
            } if b.graph()[inputs[0]].op == Op::Unary(Unary::Relu)
                && readers[node.inputs[0].0].len() == 1 =>
            {
                let largest = b.copy(node, &[b.graph()[inputs[0]].inputs[0]])?;
                b.unary(Unary::Relu, largest)
            }
            Op::Conv { window, groups } if groups > 1 && groups == b.shape(inputs[0])[3] => {
                let (pixels, filters) = (b.shape(inputs[0])[..3].to_vec(), node.shape[3]);
                let column = b.reshape(inputs[0], &[&pixels[..], &[groups, 1]].concat())?;
                let repeated =
                    b.broadcast(column, &[&pixels[..], &[groups, filters / groups]].concat())?;
                let channels = b.reshape(repeated, &[&pixels[..], &[filters]].concat())?;
                b.conv(channels, inputs[1], window, filters)
            }
            _ => b.copy(node, inputs),
        }
    })
}

fn resized(b: &mut Builder, x: Id, resize: Resize, axis: usize, size: usize) -> Result<Id> {
    let taps: Vec<_> = (0..size)
        .map(|index| resize.taps(index, b.shape(x)[axis], size))
        .collect();
    let mut pick = |position: fn(&(usize, usize, f32)) -> usize| {
        let indices = b.constant(
            taps.iter()
                .map(|tap| position(tap) as f32)
                .collect::<Vec<_>>(),
            &[size],
        )?;
        b.gather(x, indices, axis, 0)
    };
    let low = pick(|tap| tap.0)?;
    if !resize.bilinear {
        return Ok(low);
    }
    let high = pick(|tap| tap.1)?;
    let weights = b.constant(
        taps.iter().map(|tap| tap.2).collect::<Vec<_>>(),
        &[size, 1, 1][..4 - axis],
    )?;
    let rise = b.sub(high, low)?;
    let part = b.mul(rise, weights)?;
    b.add(low, part)
}

/// Normalizations and softmax become pointwise ops and sums, which fuse with their neighbours. Every
/// node that this has no rule for goes to `own`, the engine's. Tensors of `large` floats are summed
/// sample by sample.
pub fn to_kernel_ops(
    graph: Graph,
    large: usize,
    own: fn(&mut Builder, &Graph, &Node, &[Id]) -> Result<Id>,
) -> Result<Graph> {
    let with_variance: HashSet<_> = (graph.nodes.iter())
        .filter_map(|node| match &node.op {
            Op::Norm { axes, .. }
            | Op::Reduce {
                kind: Reduction::Variance,
                axes,
            } => Some((node.inputs[0], axes)),
            _ => None,
        })
        .collect();
    let mut logits_of = HashMap::new();
    graph.rewrite(|b, id, inputs| {
        let node = &graph[id];
        match (&node.op, inputs) {
            (&Op::Unary(kind), &[x]) => activation(b, kind, x),
            (Op::Binary(Binary::Pow), &[x, exponent]) if b.shape(x) == node.shape => {
                power(b, x, exponent)
            }
            (&Op::Binary(kind @ (Binary::Add | Binary::Sub)), &[left, right]) => {
                match sparse_sum(b, kind, left, right)? {
                    Some(sum) => Ok(sum),
                    None => b.copy(node, inputs),
                }
            }
            (
                Op::Reduce {
                    kind: Reduction::Variance,
                    axes,
                },
                &[x],
            ) => Ok(moments(b, x, axes, large)?.1),
            (
                Op::Reduce {
                    kind: Reduction::Mean,
                    axes,
                },
                &[x],
            ) if with_variance.contains(&(node.inputs[0], axes)) => {
                Ok(moments(b, x, axes, large)?.0)
            }
            // Pooling only spreads a gradient over the pixels.
            (
                Op::Reduce {
                    kind: Reduction::Sum,
                    axes,
                },
                &[x],
            ) if matches!(b.graph()[x].op, Op::PoolGrad { .. }) && node.shape[1..3] == [1, 1] => {
                let axes: Vec<_> = (0..4)
                    .filter(|axis| (1..3).contains(axis) || axes.contains(axis))
                    .collect();
                b.reduce(Reduction::Sum, b.graph()[x].inputs[1], &axes)
            }
            (Op::Norm { axes, epsilon }, &[x, gamma, beta]) => {
                norm(b, [x, gamma, beta], axes, epsilon.0, large)
            }
            (Op::Softmax, &[x]) => {
                logits_of.insert(id, x);
                let one = b.scalar(1.0);
                Softmax::of(b, x)?.times(b, one)
            }
            // A factor for each row joins the division, at no cost for each element.
            (Op::Binary(Binary::Mul), &[_, factor])
                if graph[node.inputs[0]].op == Op::Softmax && b.shape(factor).ends_with(&[1]) =>
            {
                let logits = logits_of[&node.inputs[0]];
                Softmax::of(b, logits)?.times(b, factor)
            }
            (Op::SoftmaxCrossEntropy, &[logits, labels]) => {
                Softmax::of(b, logits)?.cross_entropy(b, labels)
            }
            (Op::ProjectedCrossEntropy { .. }, _) => decomposed(b, node, inputs),
            _ => own(b, &graph, node, inputs),
        }
    })
}

fn activation(b: &mut Builder, kind: Unary, x: Id) -> Result<Id> {
    let zero = b.scalar(0.0);
    let relu6 = |b: &mut Builder, x| {
        let (six, positive) = (b.scalar(6.0), b.unary(Unary::Relu, x)?);
        b.binary(Binary::Min, six, positive)
    };
    let below_zero = match kind {
        Unary::Relu6 => return relu6(b, x),
        Unary::HardSwish => {
            let shifted = b.offset(x, 3.0)?;
            let (gate, sixth) = (relu6(b, shifted)?, b.scale(x, 1.0 / 6.0)?);
            return b.mul(sixth, gate);
        }
        Unary::Gelu => {
            let scaled = b.scale(x, std::f32::consts::FRAC_1_SQRT_2)?;
            let (erf, half) = (b.unary(Unary::Erf, scaled)?, b.scale(x, 0.5)?);
            let odd = b.mul(half, erf)?;
            return b.add(odd, half);
        }
        Unary::LeakyRelu(slope) => b.scale(x, slope.0)?,
        Unary::Elu => {
            let power = b.unary(Unary::Exp, x)?;
            b.offset(power, -1.0)?
        }
        _ => return b.unary(kind, x),
    };
    let negative = b.binary(Binary::Less, x, zero)?;
    b.select(negative, below_zero, x)
}

/// The general power has no vector form, so the usual exponents avoid it.
fn power(b: &mut Builder, x: Id, exponent: Id) -> Result<Id> {
    match b.uniform(exponent) {
        Some(0.5) => b.unary(Unary::Sqrt, x),
        Some(-0.5) => b.unary(Unary::Rsqrt, x),
        Some(whole @ (2.0 | 3.0 | 4.0)) => {
            (1..whole as usize).try_fold(x, |product, _| b.mul(product, x))
        }
        _ => b.binary(Binary::Pow, x, exponent),
    }
}

/// `base ± factor · scatter(0, rows)` as one scatter into `base`, so that an embedding's update
/// touches only the rows that the batch used.
fn sparse_sum(b: &mut Builder, kind: Binary, base: Id, term: Id) -> Result<Option<Id>> {
    let graph = b.graph();
    let (scatter, factor) = match (&graph[term].op, &graph[term].inputs[..]) {
        (Op::Binary(Binary::Mul), &[factor, other] | &[other, factor])
            if graph[factor].shape.is_empty() =>
        {
            (other, Some(factor))
        }
        _ => (term, None),
    };
    let scatter = graph[scatter].clone();
    if !matches!(scatter.op, Op::ScatterAdd { .. })
        || scatter.shape != graph[base].shape
        || b.uniform(scatter.inputs[0]) != Some(0.0)
    {
        return Ok(None);
    }
    let mut rows = factor.map_or(Ok(scatter.inputs[2]), |factor| {
        b.mul(scatter.inputs[2], factor)
    })?;
    if kind == Binary::Sub {
        rows = b.unary(Unary::Neg, rows)?;
    }
    b.copy(&scatter, &[base, scatter.inputs[1], rows]).map(Some)
}

/// Mean and variance in one pass. Measuring from the first element keeps the squares from cancelling.
fn moments(b: &mut Builder, x: Id, axes: &[usize], large: usize) -> Result<(Id, Id)> {
    const FEWEST_PER_SAMPLE: usize = 32;
    // A large tensor is first summed within each sample, which needs nothing of the other samples.
    if let [0, others @ ..] = axes
        && b.graph()[x].size() >= large
        && others
            .iter()
            .map(|&axis| b.shape(x)[axis])
            .product::<usize>()
            >= FEWEST_PER_SAMPLE
    {
        let (means, variances) = moments(b, x, others, large)?;
        let (mean, between) = moments(b, means, &[0], large)?;
        let within = b.reduce(Reduction::Mean, variances, &[0])?;
        return Ok((mean, b.add(within, between)?));
    }
    let origin = axes.iter().try_fold(x, |x, &axis| b.slice(x, axis, 0, 1))?;
    let distance = b.sub(x, origin)?;
    let square = b.mul(distance, distance)?;
    let drift = b.reduce(Reduction::Mean, distance, axes)?;
    let mean_square = b.reduce(Reduction::Mean, square, axes)?;
    let mean = b.add(origin, drift)?;
    let drift_square = b.mul(drift, drift)?;
    let variance = b.sub(mean_square, drift_square)?;
    Ok((mean, b.unary(Unary::Relu, variance)?))
}

/// `1 / √(variance + epsilon)`.
pub fn reciprocal(b: &mut Builder, variance: Id, epsilon: f32) -> Result<Id> {
    let padded = b.offset(variance, epsilon)?;
    b.unary(Unary::Rsqrt, padded)
}

/// Whether `value`, broadcast to the shape of `x`, is the same all along `axes`.
pub fn is_constant_over(b: &Builder, value: Id, x: Id, axes: &[usize]) -> bool {
    let extra = b.shape(x).len() - b.shape(value).len();
    axes.iter()
        .all(|&axis| axis < extra || b.shape(value)[axis - extra] == 1)
}

fn norm(
    b: &mut Builder,
    [x, gamma, beta]: [Id; 3],
    axes: &[usize],
    epsilon: f32,
    large: usize,
) -> Result<Id> {
    let (mean, variance) = moments(b, x, axes, large)?;
    let deviation = reciprocal(b, variance, epsilon)?;
    let factors = if is_constant_over(b, gamma, x, axes) {
        vec![b.mul(deviation, gamma)?]
    } else {
        vec![deviation, gamma]
    };
    let centred = b.sub(x, mean)?;
    let scaled = factors
        .into_iter()
        .try_fold(centred, |product, factor| b.mul(product, factor))?;
    b.add(scaled, beta)
}

/// The parts of a softmax over the last axis.
struct Softmax {
    last: [usize; 1],
    /// The logits less their largest.
    lowered: Id,
    powers: Id,
    total: Id,
}

impl Softmax {
    fn of(b: &mut Builder, x: Id) -> Result<Self> {
        let last = [b.shape(x).len() - 1];
        let largest = b.reduce(Reduction::Max, x, &last)?;
        let lowered = b.sub(x, largest)?;
        let powers = b.unary(Unary::Exp, lowered)?;
        Ok(Self {
            last,
            lowered,
            powers,
            total: b.reduce(Reduction::Sum, powers, &last)?,
        })
    }

    /// `factor` is the same along a row.
    fn times(&self, b: &mut Builder, factor: Id) -> Result<Id> {
        let share = b.div(factor, self.total)?;
        b.mul(self.powers, share)
    }

    /// `Σy · ln total − Σ y · lowered`, which holds no probability that could underflow. Its sums
    /// share a loop with that of the total.
    fn cross_entropy(&self, b: &mut Builder, labels: Id) -> Result<Id> {
        let lowest = b.scalar(f32::MIN);
        let finite = b.binary(Binary::Max, self.lowered, lowest)?;
        let terms = b.mul(finite, labels)?;
        let matched = b.reduce(Reduction::Sum, terms, &self.last)?;
        let mass = b.reduce(Reduction::Sum, labels, &self.last)?;
        let log = b.unary(Unary::Log, self.total)?;
        let spread = b.mul(mass, log)?;
        b.sub(spread, matched)
    }
}
