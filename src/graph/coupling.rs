//! Whether a sample's values depend on the other samples of its batch.

use crate::ir::{Graph, Node, Op};

/// What a node holds of the batch's samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Samples {
    Absent,
    /// One sample in each equal part of the leading axis.
    Leading,
    /// In any other way: with time as the outer axis, say, or summed up as a loss.
    Elsewhere,
    /// It normalizes each sample by the others.
    Coupled,
}

/// By node.
pub fn samples_in(graph: &Graph) -> Vec<Samples> {
    let rows = graph.rows();
    let mut found: Vec<Samples> = Vec::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        let inherited = node.inputs.iter().map(|input| found[input.0]).max();
        found.push(match (&node.op, inherited.unwrap_or(Samples::Absent)) {
            (Op::Input(_), _) => Samples::Leading,
            (Op::Norm { axes, .. }, _) if axes.contains(&0) => Samples::Coupled,
            (Op::SumOverRanks, _) => Samples::Coupled,
            (_, Samples::Absent) => Samples::Absent,
            (_, Samples::Leading) if keeps_samples_leading(graph, node, &found, rows) => {
                Samples::Leading
            }
            _ => Samples::Elsewhere,
        });
    }
    found
}

/// Whether the batch of a forward graph must stay whole. A statistic is of all its samples too.
pub fn couples_samples(forward: &Graph) -> bool {
    !forward.updates.is_empty() || samples_in(forward).contains(&Samples::Coupled)
}

fn keeps_samples_leading(graph: &Graph, node: &Node, found: &[Samples], rows: usize) -> bool {
    let per_sample = |operand: usize| found[node.inputs[operand].0] == Samples::Leading;
    let rank = |operand: usize| graph[node.inputs[operand]].shape.len();
    let leading_axes_meet = || {
        (0..node.inputs.len())
            .all(|operand| !per_sample(operand) || rank(operand) == node.shape.len())
    };
    let apart = match &node.op {
        Op::Unary(_) | Op::Reshape | Op::Resize(_) | Op::Pool { .. } => true,
        Op::Binary(_) | Op::Select | Op::Broadcast | Op::Attention(_) => leading_axes_meet(),
        Op::Transpose(axes) => axes[0] == 0,
        Op::Slice { axis, .. } | Op::Concat { axis } => *axis > 0,
        Op::Pad { amounts, .. } => amounts[0] == [0, 0],
        Op::Gather { axis, batch_axes } => {
            *batch_axes > 0
                || if per_sample(0) {
                    *axis > 0 && !per_sample(1)
                } else {
                    *axis == 0
                }
        }
        Op::Reduce { axes, .. } | Op::Norm { axes, .. } => !axes.contains(&0),
        Op::Softmax => rank(0) > 1,
        Op::MatMul => rank(0) > 1 && (rank(1) > 2 || !per_sample(1)),
        Op::Conv { .. } | Op::ConvTranspose { .. } => !per_sample(1),
        _ => false,
    };
    apart && node.shape.first().is_some_and(|size| size % rows == 0)
}
