//! A computation: nodes in topological order, each with one result.

use std::ops::Index;

use anyhow::Result;

use super::op::Element;
use super::{Builder, Op, ParamRef};

/// A node's position in its graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Id(pub usize);

#[derive(Clone, Debug)]
pub struct Node {
    pub op: Op,
    pub inputs: Vec<Id>,
    pub shape: Vec<usize>,
    pub element: Element,
    /// An index into `Graph::layers`.
    pub layer: usize,
}

impl Node {
    pub fn size(&self) -> usize {
        self.shape.iter().product()
    }
}

#[derive(Clone, Debug, Default)]
pub struct Graph {
    pub nodes: Vec<Node>,
    /// The names of the layers that the nodes came from.
    pub layers: Vec<String>,
    pub scoring: Scoring<Id>,
    pub outputs: Vec<Id>,
    /// New values for stored tensors. Every `Param` node reads the value from before them.
    pub updates: Vec<(ParamRef, Id)>,
}

/// The results that only a graph with labels has.
#[derive(Clone, Debug)]
pub struct Scoring<T> {
    /// As it is reported. If it is not finite, no update is made.
    pub loss: Option<T>,
    /// What training differentiates: the loss without the regularizers.
    pub objective: Option<T>,
    /// Not finite if a scaled gradient would overflow FP16, and then no update is made either.
    pub overflow: Option<T>,
    /// The labels that were fed, for metrics.
    pub labels: Vec<T>,
}

impl<T> Default for Scoring<T> {
    fn default() -> Self {
        Self {
            loss: None,
            objective: None,
            overflow: None,
            labels: Vec::new(),
        }
    }
}

impl<T> Scoring<T> {
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        [&self.loss, &self.objective, &self.overflow]
            .into_iter()
            .flatten()
            .chain(&self.labels)
    }

    pub fn map<U>(&self, mut convert: impl FnMut(&T) -> U) -> Scoring<U> {
        Scoring {
            loss: self.loss.as_ref().map(&mut convert),
            objective: self.objective.as_ref().map(&mut convert),
            overflow: self.overflow.as_ref().map(&mut convert),
            labels: self.labels.iter().map(convert).collect(),
        }
    }
}

impl Index<Id> for Graph {
    type Output = Node;

    fn index(&self, id: Id) -> &Node {
        &self.nodes[id.0]
    }
}

impl Graph {
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (Id, &Node)> {
        self.nodes
            .iter()
            .enumerate()
            .map(|(index, node)| (Id(index), node))
    }

    pub fn layer_name(&self, id: Id) -> &str {
        &self.layers[self[id].layer]
    }

    /// The `Input` nodes in slot order. A graph keeps them even if nothing reads them.
    pub fn inputs(&self) -> Vec<Id> {
        let slot = |(id, node): (Id, &Node)| match node.op {
            Op::Input(slot) => Some((slot, id)),
            _ => None,
        };
        let mut inputs: Vec<_> = self.iter().filter_map(slot).collect();
        inputs.sort();
        inputs.into_iter().map(|(_, id)| id).collect()
    }

    /// The length of the first input's leading axis.
    pub fn rows(&self) -> usize {
        self.inputs().first().map_or(1, |&id| self[id].shape[0])
    }

    /// The slots that take integers.
    pub fn integer_inputs(&self) -> Vec<usize> {
        let slots = self.inputs().into_iter().enumerate();
        slots
            .filter_map(|(slot, id)| (self[id].element == Element::Integer).then_some(slot))
            .collect()
    }

    /// All that running it gives, besides the updates.
    pub fn readings(&self) -> impl Iterator<Item = Id> {
        self.scoring.iter().chain(&self.outputs).copied()
    }

    /// The readings, then the values of the updates.
    pub fn results(&self) -> impl Iterator<Item = Id> {
        self.readings()
            .chain(self.updates.iter().map(|&(_, value)| value))
    }

    /// The same layers and results, with no nodes yet. `new` gives each result's id among those to come.
    pub fn renumbered(&self, mut new: impl FnMut(Id) -> Id) -> Graph {
        Graph {
            nodes: Vec::new(),
            layers: self.layers.clone(),
            scoring: self.scoring.map(|&id| new(id)),
            outputs: self.outputs.iter().map(|&id| new(id)).collect(),
            updates: self
                .updates
                .iter()
                .map(|&(param, id)| (param, new(id)))
                .collect(),
        }
    }

    /// For each node, the nodes that read it, in order and once per operand.
    pub fn readers(&self) -> Vec<Vec<Id>> {
        let mut readers = vec![Vec::new(); self.nodes.len()];
        for (id, node) in self.iter() {
            for input in &node.inputs {
                readers[input.0].push(id);
            }
        }
        readers
    }

    /// A pass. `replace` gets each node in turn with its operands in the new graph, and returns the
    /// node that stands for it there; `Builder::copy` leaves a node as it is.
    pub fn rewrite(
        &self,
        mut replace: impl FnMut(&mut Builder, Id, &[Id]) -> Result<Id>,
    ) -> Result<Graph> {
        let mut builder = Builder::like(self);
        let mut new: Vec<Id> = Vec::with_capacity(self.nodes.len());
        for (id, node) in self.iter() {
            builder.resume_layer(node.layer);
            let inputs: Vec<_> = node.inputs.iter().map(|input| new[input.0]).collect();
            new.push(replace(&mut builder, id, &inputs)?);
        }
        Ok(builder.finish_as(self.renumbered(|id| new[id.0])))
    }

    /// Without the nodes that no result needs. Inputs always stay.
    pub fn pruned(self) -> Graph {
        let mut needed = vec![false; self.nodes.len()];
        for id in self.results().chain(self.inputs()) {
            needed[id.0] = true;
        }
        for (id, node) in self.iter().rev() {
            if needed[id.0] {
                node.inputs.iter().for_each(|input| needed[input.0] = true);
            }
        }
        let order: Vec<_> = (0..needed.len())
            .filter(|&index| needed[index])
            .map(Id)
            .collect();
        self.reordered(&order)
    }

    /// Keeps the nodes in `order`, which must list each after its operands.
    pub fn reordered(self, order: &[Id]) -> Graph {
        let mut new = vec![Id(usize::MAX); self.nodes.len()];
        for (index, id) in order.iter().enumerate() {
            new[id.0] = Id(index);
        }
        let results = self.renumbered(|id| new[id.0]);
        let mut old: Vec<_> = self.nodes.into_iter().map(Some).collect();
        let mut nodes: Vec<_> = order.iter().filter_map(|id| old[id.0].take()).collect();
        for input in nodes.iter_mut().flat_map(|node| &mut node.inputs) {
            *input = new[input.0];
        }
        Graph { nodes, ..results }.verified()
    }

    /// For each node, the most rows of any `Gather` whose indices are computed from it, else 0.
    pub fn index_ranges(&self) -> Vec<usize> {
        let mut ranges = vec![0; self.nodes.len()];
        for (id, node) in self.iter().rev() {
            for input in &node.inputs {
                ranges[input.0] = ranges[input.0].max(ranges[id.0]);
            }
            if let (Op::Gather { axis, .. }, &[data, indices]) = (&node.op, &node.inputs[..]) {
                ranges[indices.0] = ranges[indices.0].max(self[data].shape[*axis]);
            }
        }
        ranges
    }

    /// A constant node's values.
    pub fn constant(&self, id: Id) -> Option<&[f32]> {
        match &self[id].op {
            Op::Const(values) => Some(&values.0),
            _ => None,
        }
    }

    /// The value of a constant node that has only one.
    pub fn scalar(&self, id: Id) -> Option<f32> {
        match self.constant(id)? {
            &[value] => Some(value),
            _ => None,
        }
    }

    /// Floating-point operations, with a multiply-add as two and any pointwise function as one.
    pub fn flops(&self, id: Id) -> u64 {
        let node = &self[id];
        let operand = |index: usize| &self[node.inputs[index]];
        let taps = |filter: &Node| filter.shape[..3].iter().product::<usize>();
        let (elements, each) = match &node.op {
            Op::MatMul => (node.size(), 2 * operand(0).shape.last().unwrap_or(&1)),
            Op::Attention(_) => (operand(0).size() + node.size(), 2 * operand(1).shape[2]),
            Op::Loop(looped) => {
                let turn = looped.body.iter().map(|(id, _)| looped.body.flops(id));
                return turn
                    .fold(0, u64::saturating_add)
                    .saturating_mul(looped.turns.count as u64);
            }
            Op::ProjectedCrossEntropy { .. } => (node.size(), operand(1).size().saturating_mul(2)),
            Op::Conv { .. } => (node.size(), 2 * taps(operand(1))),
            Op::ConvTranspose { .. } => (operand(0).size(), 2 * taps(operand(1))),
            Op::ConvFilterGrad { .. } => (operand(1).size(), 2 * taps(node)),
            Op::Pool { window, .. } => (node.size(), window.size[0] * window.size[1]),
            Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Resize(_) => (node.size(), 1),
            Op::Reduce { .. } | Op::PoolGrad { .. } => (operand(0).size(), 1),
            Op::ScatterAdd { .. } => (operand(2).size(), 1),
            Op::Softmax | Op::SoftmaxCrossEntropy => (operand(0).size(), 4),
            Op::Norm { .. } => (node.size(), 7),
            _ => (0, 0),
        };
        (elements as u64).saturating_mul(each as u64)
    }
}
