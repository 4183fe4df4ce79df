//! Turns the ops of each long unrolled cell back into a loop.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;

use super::net::{Net, Turn};
use crate::ir::Graph;

/// Fewer are not worth a loop beside the first and the last step. Those stay written out, since they differ in
/// what they read and in what is read of them.
const FEWEST_STEPS: usize = 20;

pub fn with_cells_as_loops(net: &Net, mut graph: Graph) -> Result<Graph> {
    let written = net
        .nodes
        .iter()
        .filter_map(|node| Some((node.name(), node.turn.as_ref()?)));
    let written: HashMap<&str, &Turn> = written.collect();
    let turns = net
        .nodes
        .iter()
        .filter_map(|node| Some((node.name(), *written.get(node.written_name())?)));
    let turns: HashMap<&str, &Turn> = turns.collect();
    let long = turns.values().filter(|turn| turn.steps >= FEWEST_STEPS);
    for (section, steps) in BTreeSet::from_iter(long.map(|turn| (turn.section, turn.steps))) {
        let mut nodes = vec![Vec::new(); steps];
        for (id, _) in graph.iter() {
            if let Some(turn) = turns
                .get(graph.layer_name(id))
                .filter(|it| it.section == section)
            {
                nodes[turn.step].push((turn.member, id));
            }
        }
        let in_order = nodes[1..steps - 1].iter_mut().map(|ids| {
            ids.sort();
            Vec::from_iter(ids.iter().map(|&(_, id)| id))
        });
        graph = graph.rolled(&Vec::from_iter(in_order))?.unwrap_or(graph);
    }
    Ok(graph)
}
