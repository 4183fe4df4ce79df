//! A computation: nodes in topological order, each with one result.

use std::ops::Index;

use anyhow::Result;

use super::{Builder, Op, ParamRef};

/// A node's position in its graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Id(pub usize);

#[derive(Clone, Debug)]
pub struct Node {
    pub op: Op,
    pub inputs: Vec<Id>,
    pub shape: Vec<usize>,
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
    pub outputs: Vec<Id>,
    /// New values for stored tensors. Every `Param` node reads the value from before them.
    pub updates: Vec<(ParamRef, Id)>,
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

    /// The outputs, then the values of the updates.
    pub fn results(&self) -> impl Iterator<Item = Id> {
        let updates = self.updates.iter().map(|&(_, value)| value);
        self.outputs.iter().copied().chain(updates)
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
        let outputs = self.outputs.iter().map(|id| new[id.0]).collect();
        let updates = self
            .updates
            .iter()
            .map(|&(param, id)| (param, new[id.0]))
            .collect();
        Ok(builder.finish(outputs, updates))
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
        let mut old: Vec<_> = self.nodes.into_iter().map(Some).collect();
        let mut nodes: Vec<_> = order.iter().filter_map(|id| old[id.0].take()).collect();
        for input in nodes.iter_mut().flat_map(|node| &mut node.inputs) {
            *input = new[input.0];
        }
        Graph {
            nodes,
            layers: self.layers,
            outputs: self.outputs.iter().map(|id| new[id.0]).collect(),
            updates: self
                .updates
                .iter()
                .map(|&(param, id)| (param, new[id.0]))
                .collect(),
        }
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
