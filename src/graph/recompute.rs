//! Trades time for memory: the forward pass is cut into segments, only what crosses a cut is kept,
//! and the backward pass computes each segment again when it gets there.

use super::fuse::{is_cheap, is_product, roots};
use crate::ir::{Graph, Id, Node, Op};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Segments {
    pub count: usize,
    /// Keeps the results of products too, so that only cheap work is repeated.
    pub keep_products: bool,
}

/// The forward pass is the nodes up to the loss. With no segments, only cheap values of
/// `large` floats or more are computed again.
pub fn recompute(mut graph: Graph, segments: Option<Segments>, large: usize) -> Graph {
    let Some(loss) = graph.scoring.loss.filter(|_| !graph.updates.is_empty()) else {
        return graph;
    };
    let mut available = match segments {
        Some(segments) => kept(&graph, loss, segments),
        None => kept_unless_derived(&graph, loss, large),
    };
    let mut new: Vec<_> = (0..graph.nodes.len()).map(Id).collect();
    let backward = graph.nodes.split_off(loss.0 + 1);
    let mut append = |graph: &mut Graph, id: Id, mut node: Node| {
        for input in &mut node.inputs {
            *input = new[input.0];
        }
        new[id.0] = Id(graph.nodes.len());
        graph.nodes.push(node);
    };
    for (id, node) in (loss.0 + 1..).map(Id).zip(backward) {
        let (mut missing, mut stack) = (Vec::new(), node.inputs.clone());
        while let Some(input) = stack.pop() {
            if input <= loss && !std::mem::replace(&mut available[input.0], true) {
                missing.push(input);
                stack.extend(&graph[input].inputs);
            }
        }
        missing.sort();
        for id in missing {
            let again = graph[id].clone();
            append(&mut graph, id, again);
        }
        append(&mut graph, id, node);
    }
    let results = graph.renumbered(|id| if id > loss { new[id.0] } else { id });
    Graph {
        nodes: graph.nodes,
        ..results
    }
    .verified()
}

/// Which forward nodes the backward pass reads as they are.
fn kept(graph: &Graph, loss: Id, segments: Segments) -> Vec<bool> {
    let forward = &graph.nodes[..=loss.0];
    let roots = roots(graph);
    let bytes = |node: &Node| {
        if node.op.is_view() || node.op.is_source() {
            0
        } else {
            node.size()
        }
    };
    let mut last_reader: Vec<_> = (0..forward.len()).collect();
    for (index, node) in forward.iter().enumerate() {
        node.inputs
            .iter()
            .for_each(|input| last_reader[roots[input.0].0] = index);
    }

    // What a cut after each node would have to keep, and how much has been computed by then.
    let mut freed = vec![0; forward.len()];
    let (mut alive, mut made) = (0, 0);
    let mut positions = Vec::with_capacity(forward.len());
    for (index, node) in forward.iter().enumerate() {
        freed[last_reader[index]] += bytes(node);
        alive = alive + bytes(node) - freed[index];
        made += bytes(node);
        positions.push((alive, made));
    }

    // Each cut goes to the narrowest place near its even share.
    let share = made.div_ceil(segments.count).max(1);
    let mut cuts: Vec<Option<(usize, usize, usize)>> = vec![None; segments.count + 1];
    for (index, &(alive, made)) in positions.iter().enumerate() {
        let nearest = (made + share / 2) / share;
        let candidate = (alive, made.abs_diff(nearest * share), index);
        cuts[nearest] = Some(cuts[nearest].map_or(candidate, |best| best.min(candidate)));
    }
    let cuts: Vec<_> = cuts[1..segments.count]
        .iter()
        .flatten()
        .map(|&(_, _, index)| index)
        .collect();

    let segment = |index: usize| cuts.partition_point(|&cut| cut < index);
    let keep = |(index, node): (usize, &Node)| {
        let is_summary = matches!(node.op, Op::Reduce { .. } | Op::SumOverRanks);
        node.op.is_source()
            || is_summary
            || segments.keep_products && is_product(&node.op)
            || segment(index) == cuts.len()
            || segment(index) != segment(last_reader[index])
    };
    forward.iter().enumerate().map(keep).collect()
}

/// Keeps all but the large values that follow cheaply from one that is kept anyway, as a normalized
/// and activated tensor does. Those are computed sooner than they are read from memory.
fn kept_unless_derived(graph: &Graph, loss: Id, large: usize) -> Vec<bool> {
    let mut origins: Vec<Id> = Vec::new();
    for (id, node) in graph.iter().take(loss.0 + 1) {
        let mut sources = (node.inputs.iter())
            .filter(|input| graph[**input].size() >= large)
            .map(|input| origins[input.0]);
        let follows =
            (is_cheap(&node.op) || matches!(node.op, Op::Pad { .. })) && !node.inputs.is_empty();
        let origin = sources
            .next()
            .filter(|&first| follows && sources.all(|other| other == first));
        origins.push(origin.unwrap_or(id));
    }
    let mut needed: Vec<_> = graph.nodes[loss.0 + 1..]
        .iter()
        .flat_map(|node| &node.inputs)
        .filter(|id| **id <= loss && !matches!(graph[**id].op, Op::Pad { .. }))
        .collect();
    needed.sort();
    needed.dedup();
    let mut forms = vec![0; origins.len()];
    needed.iter().for_each(|id| forms[origins[id.0].0] += 1);
    (origins.iter().enumerate())
        .map(|(index, origin)| origin.0 == index || forms[origin.0] < 2)
        .collect()
}
