//! Lets a value be computed straight into the `Concat`, `Pad` or reshaped transpose that would
//! otherwise copy it.

use std::cmp::Reverse;

use super::steps::{Program, Work};
use super::view::View;
use crate::ir::{Graph, Id, Node, Op, inverse};

/// For some nodes, where they should be written. That is only a wish: a reader copies whatever it
/// finds elsewhere. The `wanted` places come first.
pub fn homes(
    graph: &Graph,
    program: &mut Program<impl Work>,
    wanted: &[(Id, View)],
) -> Vec<Option<View>> {
    let mut copiers: Vec<_> = graph
        .iter()
        .filter(|(_, node)| copies(graph, node))
        .collect();
    // Outer ones come first, so that what is nested in them lands in its final place.
    copiers.sort_by_key(|&(id, node)| Reverse((node.size(), id)));
    let mut homes: Vec<Option<View>> = vec![None; graph.nodes.len()];
    for (id, place) in wanted {
        if let Some((producer, home)) = producer_home(graph, *id, place.clone()) {
            homes[producer.0].get_or_insert(home);
        }
    }
    for (id, node) in copiers {
        let whole = homes[id.0]
            .get_or_insert_with(|| program.allocate(&node.shape))
            .clone();
        for (&part, place) in node.inputs.iter().zip(places(graph, node, &whole)) {
            if let Some((producer, home)) = producer_home(graph, part, place) {
                homes[producer.0].get_or_insert(home);
            }
        }
    }
    homes
}

fn copies(graph: &Graph, node: &Node) -> bool {
    match node.op {
        Op::Concat { .. } | Op::Pad { .. } => true,
        Op::Reshape => {
            let source = &graph[node.inputs[0]];
            let Op::Transpose(axes) = &source.op else {
                return false;
            };
            View::whole(0, &graph[source.inputs[0]].shape)
                .permuted(axes)
                .reshaped(&node.shape)
                .is_none()
        }
        _ => false,
    }
}

/// Where each operand of a copying node belongs within its result. A reshape's result is contiguous.
pub fn places(graph: &Graph, node: &Node, whole: &View) -> Vec<View> {
    let shapes = node.inputs.iter().map(|&input| &graph[input].shape);
    let mut end = 0;
    let place = |shape: &Vec<usize>| match &node.op {
        &Op::Concat { axis } => {
            end += shape[axis];
            whole.sliced(axis, end - shape[axis], 1, shape[axis])
        }
        Op::Pad { amounts, .. } => (0..shape.len()).fold(whole.clone(), |view, axis| {
            view.sliced(axis, amounts[axis][0], 1, shape[axis])
        }),
        _ => View {
            offset: whole.offset,
            ..View::whole(whole.buffer, shape)
        },
    };
    shapes.map(place).collect()
}

/// The node that computes `id`, and where it must write for `id` to be at `place`.
fn producer_home(graph: &Graph, mut id: Id, mut place: View) -> Option<(Id, View)> {
    loop {
        let node = &graph[id];
        place = match &node.op {
            Op::Reshape if copies(graph, node) => {
                return place.is_contiguous().then_some((id, place));
            }
            Op::Gather { .. } | Op::ScatterAdd { .. } | Op::FirstEqual { .. } => {
                return place.is_contiguous().then_some((id, place));
            }
            Op::Reshape => place.reshaped(&graph[node.inputs[0]].shape)?,
            Op::Transpose(axes) => place.permuted(&inverse(axes)),
            op if op.is_source() || op.is_view() => return None,
            _ => return place.has_dense_rows().then_some((id, place)),
        };
        id = node.inputs[0];
    }
}
