//! Rewrites a graph for export, with formulas for the ops that TFLite lacks.

use anyhow::{Context, Result};
use ndarray::ArrayViewD;

use super::loops::MOST_UNROLLED_TURNS;
use crate::formats::formulas::approximate_erf;
use crate::formats::inference::{self, Weights, for_inference};
use crate::ir::{Builder, Graph, Id, Loop, Node, Op, Unary};

pub fn simplify(graph: &Graph, weights: Weights) -> Result<Graph> {
    for_inference(graph, weights, MOST_UNROLLED_TURNS, rewritten)
}

fn rewritten(builder: &mut Builder, node: &Node, inputs: &[Id]) -> Result<Id> {
    let id = match node.op {
        Op::Unary(Unary::Erf) => approximate_erf(builder, inputs[0])?,
        _ => inference::rewritten(builder, node, inputs)?,
    };
    spelt_out(builder, id)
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
