//! Keeps what one stage of compiling has made, for `inspect --after`.

use std::cell::OnceCell;

use crate::ir::Graph;

/// The stages that make the graph of a training step, before an engine takes it.
pub const GRAPH_STAGES: [&str; 3] = ["differentiable", "reassociate", "gradients"];

pub enum Listing {
    Ops(Graph),
    Lines(Vec<String>),
}

/// By default, it keeps nothing.
#[derive(Default)]
pub struct Watch<'a> {
    pub stage: &'a str,
    pub seen: OnceCell<Listing>,
}

impl Watch<'_> {
    pub fn graph(&self, stage: &str, graph: Graph) -> Graph {
        if stage == self.stage {
            self.seen.get_or_init(|| Listing::Ops(graph.clone()));
        }
        graph
    }

    pub fn lines(&self, stage: &str, lines: impl FnOnce() -> Vec<String>) {
        if stage == self.stage {
            self.seen.get_or_init(|| Listing::Lines(lines()));
        }
    }
}
