//! What every pass may rely on, and must leave true.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};

use super::op::Element;
use super::shape::infer;
use super::{Graph, Id, Node, Op};

impl Graph {
    /// In a debug build, panics at a graph that a pass has broken.
    pub fn verified(self) -> Self {
        if cfg!(debug_assertions) {
            self.verify().expect("a pass has broken the graph");
        }
        self
    }

    fn verify(&self) -> Result<()> {
        for (id, node) in self.iter() {
            self.verify_node(id, node)
                .with_context(|| format!("at {id} = {}", node.op))?;
        }
        for (slot, id) in self.inputs().into_iter().enumerate() {
            ensure!(
                self[id].op == Op::Input(slot),
                "input {slot} is missing, or the one before it is there twice"
            );
        }
        for id in self.results() {
            let element = self.nodes.get(id.0).map(|node| node.element);
            ensure!(
                element == Some(Element::Float),
                "the result {id} is no tensor of floats"
            );
        }
        let updated: HashSet<_> = self.updates.iter().map(|(param, _)| param).collect();
        ensure!(
            updated.len() == self.updates.len(),
            "a tensor is updated twice"
        );
        Ok(())
    }

    fn verify_node(&self, id: Id, node: &Node) -> Result<()> {
        ensure!(node.layer < self.layers.len(), "it is in no layer");
        for (operand, &input) in node.inputs.iter().enumerate() {
            ensure!(input < id, "it reads {input}, which comes later");
            let element = self[input].element;
            ensure!(
                node.op
                    .takes(operand)
                    .is_none_or(|wanted| wanted == element),
                "it cannot read the {element:?} {input}"
            );
        }
        let operands = Vec::from_iter(node.inputs.iter().map(|&input| &*self[input].shape));
        let first = node.inputs.first().map_or(node, |&first| &self[first]);
        let (shape, element) = (
            infer(&node.op, &operands, &node.shape)?,
            node.op.gives(first.element),
        );
        ensure!(
            (&shape, element) == (&node.shape, node.element),
            "its operands give {element:?} {shape:?}"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use crate::ir::{Builder, Element, Graph, Id, Op};

    #[test]
    fn each_kind_of_damage_is_found() {
        let mut b = Builder::new();
        let (ids, table) = (b.input(0, &[2]).unwrap(), b.param(0, &[5, 3]).unwrap());
        let rows = b.gather(table, ids, 0, 0).unwrap();
        let sound = b.finish(vec![rows], Vec::new());
        let found = |damage: fn(&mut Graph)| {
            let mut graph = sound.clone();
            damage(&mut graph);
            format!("{:#}", graph.verify().unwrap_err())
        };
        assert!(found(|it| it.nodes[2].inputs[0] = Id(3)).contains("comes later"));
        assert!(found(|it| it.nodes[3].inputs[1] = Id(0)).contains("cannot read the Float"));
        assert!(found(|it| it.nodes[3].shape[1] = 4).contains("give Float [2, 3]"));
        assert!(found(|it| it.nodes[3].element = Element::Integer).contains("give Float"));
        assert!(found(|it| it.nodes[0].op = Op::Input(1)).contains("input 0 is missing"));
        assert!(found(|it| it.outputs[0] = Id(2)).contains("no tensor of floats"));
    }
}
