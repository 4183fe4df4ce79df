//! What every export does to a graph: weights become constants, and big ops become formulas.

use std::sync::Arc;

use anyhow::Result;

use super::adapters::{merged_adapter, product_of_constants};
use super::simplify::simplified;
use crate::ir::{Binary, Builder, Graph, Id, Node, Op, Reduction, Unary, decomposed};

/// The values of a stored weight, by its index.
pub type Weights<'a> = &'a dyn Fn(usize) -> Arc<[f32]>;

/// Writes out the loops of at most so many turns, and gives each node to `rewrite`: `rewritten`, or a format's
/// own rules around it.
pub fn for_inference(
    graph: &Graph,
    weights: Weights,
    most_turns: usize,
    rewrite: fn(&mut Builder, &Node, &[Id]) -> Result<Id>,
) -> Result<Graph> {
    let graph = graph.unrolled(|it| it.turns.count <= most_turns)?;
    let graph = graph.rewrite(|builder, id, inputs| decomposed(builder, &graph[id], inputs))?;
    graph.rewrite(|builder, id, inputs| match graph[id].op {
        Op::Param(param) => builder.constant(weights(param.weight), &graph[id].shape),
        _ => rewrite(builder, &graph[id], inputs),
    })
}

pub fn rewritten(builder: &mut Builder, node: &Node, inputs: &[Id]) -> Result<Id> {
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
        (Op::MatMul, &[a, b]) => product_of_constants(builder, a, b)?,
        _ => None,
    };
    simpler.map_or_else(|| simplified(builder, node, inputs), Ok)
}

fn centred_and_variance(builder: &mut Builder, x: Id, axes: &[usize]) -> Result<(Id, Id)> {
    let mean = builder.reduce(Reduction::Mean, x, axes)?;
    let centred = builder.sub(x, mean)?;
    let squares = builder.mul(centred, centred)?;
    Ok((centred, builder.reduce(Reduction::Mean, squares, axes)?))
}
