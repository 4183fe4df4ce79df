//! Rewrites a graph for export: weights become constants, and ops that TFLite lacks become formulas.

use anyhow::{Context, Result};
use ndarray::ArrayViewD;

use super::Weights;
use super::adapters::merged_adapter;
use super::loops::MOST_UNROLLED_TURNS;
use crate::formats::simplify::simplified;
use crate::ir::{Binary, Builder, Graph, Id, Loop, Node, Op, Reduction, Unary, decomposed};

pub fn simplify(graph: &Graph, weights: Weights) -> Result<Graph> {
    let graph = graph.unrolled(|it| it.turns.count <= MOST_UNROLLED_TURNS)?;
    let graph = graph.rewrite(|builder, id, inputs| decomposed(builder, &graph[id], inputs))?;
    graph.rewrite(|builder, id, inputs| match graph[id].op {
        Op::Param(param) => builder.constant(weights(param.weight), &graph[id].shape),
        _ => rewritten(builder, &graph[id], inputs),
    })
}

/// The body of a loop in a simplified graph, with these outputs. It holds the constants that every turn sees.
pub fn turn(graph: &Graph, handle: Id, looped: &Loop, outputs: Vec<Id>) -> Result<Graph> {
    let body = Graph {
        outputs,
        ..looped.body.clone()
    };
    body.rewrite(|builder, id, inputs| {
        let own = rewritten(builder, &body[id], inputs)?;
        match body[id].op {
            Op::Input(slot) if slot >= looped.carried() + looped.sequences => {
                let operand = &graph[graph[handle].inputs[slot]];
                match operand.op {
                    Op::Const(_) => builder.copy(operand, &[]),
                    _ => Ok(own),
                }
            }
            _ => Ok(own),
        }
    })
}

fn rewritten(builder: &mut Builder, node: &Node, inputs: &[Id]) -> Result<Id> {
    let is_constant = |builder: &Builder, id| builder.graph().constant(id).is_some();
    let simpler = match (&node.op, inputs) {
        (Op::Unary(Unary::RoundToHalf), &[x]) if !is_constant(builder, x) => Some(x),
        (Op::Unary(Unary::Neg), &[x]) => Some(builder.scale(x, -1.0)?),
        (Op::Binary(Binary::Div), &[x, divisor]) if is_constant(builder, divisor) => {
            let one = builder.scalar(1.0);
            let factor = builder.div(one, divisor)?;
            Some(builder.mul(x, factor)?)
        }
        (Op::Binary(Binary::Pow), &[x, exponent]) => match builder.graph().scalar(exponent) {
            Some(2.0) => Some(builder.mul(x, x)?),
            _ => None,
        },
        (Op::Norm { axes, epsilon }, &[x, gamma, beta]) => {
            let (centred, variance) = centred_and_variance(builder, x, axes)?;
            let variance = builder.offset(variance, epsilon.0)?;
            let factor = builder.unary(Unary::Rsqrt, variance)?;
            let normalized = builder.mul(centred, factor)?;
            let scaled = builder.mul(normalized, gamma)?;
            Some(builder.add(scaled, beta)?)
        }
        (Op::Reduce { kind, axes }, &[x]) if *kind == Reduction::Variance => {
            Some(centred_and_variance(builder, x, axes)?.1)
        }
        (Op::Binary(Binary::Add), &[a, b]) => merged_adapter(builder, a, b)?,
        _ => None,
    };
    let id = simpler.map_or_else(|| simplified(builder, node, inputs), Ok)?;
    spelt_out(builder, id)
}

/// Stores a broadcast constant in full, so that whatever is computed from it is folded too.
fn spelt_out(builder: &mut Builder, id: Id) -> Result<Id> {
    let graph = builder.graph();
    let (Op::Broadcast, &[source]) = (&graph[id].op, &*graph[id].inputs) else {
        return Ok(id);
    };
    let Some(values) = graph.constant(source) else {
        return Ok(id);
    };
    let shape = graph[id].shape.clone();
    let values = ArrayViewD::from_shape(&*graph[source].shape, values)?;
    let values = values.broadcast(&*shape).context("a bad broadcast")?;
    let values: Vec<_> = values.iter().copied().collect();
    builder.constant(values, &shape)
}

fn centred_and_variance(builder: &mut Builder, x: Id, axes: &[usize]) -> Result<(Id, Id)> {
    let mean = builder.reduce(Reduction::Mean, x, axes)?;
    let centred = builder.sub(x, mean)?;
    let squares = builder.mul(centred, centred)?;
    Ok((centred, builder.reduce(Reduction::Mean, squares, axes)?))
}
