//! Which kernel takes each product.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, bail};

use super::contraction::{Factors, pack};
use super::emitter::Emitter;
use super::winograd::suits_winograd;
use crate::graph::Chain;
use crate::ir::{Graph, Id, Op};
use crate::program::{Epilogue, View};

/// The matrices that enough products read to be worth packing once.
pub fn shared_matrices(graph: &Graph) -> HashSet<Id> {
    let mut readers = HashMap::new();
    for node in graph
        .nodes
        .iter()
        .filter(|node| node.op == Op::MatMul && graph[node.inputs[1]].shape.len() == 2)
    {
        *readers.entry(node.inputs[1]).or_insert(0) += 1;
    }
    readers
        .into_iter()
        .filter(|&(_, count)| count > 2)
        .map(|(id, _)| id)
        .collect()
}

impl Emitter<'_> {
    pub fn product(&mut self, chain: &Chain, shared_matrices: &HashSet<Id>) -> Result<()> {
        let node = &self.graph[chain.product];
        let (first, second) = (node.inputs[0], node.inputs[1]);
        self.layer = node.layer;
        let epilogue = Epilogue {
            factor: chain.factor.map(|factor| self.view(factor).squeezed()),
            negate: chain.negate,
            addend: chain.addend.map(|addend| {
                self.view_that(addend, View::has_dense_rows)
                    .broadcast(&node.shape)
            }),
            relu: chain.relu,
        };
        let out = self.destination(chain.result);
        match node.op {
            Op::MatMul => {
                let (a, mut b) = (self.view(first), self.raw_view(second));
                let prepacked =
                    shared_matrices.contains(&second) && self.encoded_weight(&b).is_none();
                if prepacked {
                    b = self.pack_once(second, b);
                }
                let factors = Factors {
                    batch_axes: b.shape.len() - 2,
                    a,
                    b,
                    prepacked,
                };
                self.contract(factors, &out, epilogue);
            }
            Op::Conv { window, .. }
            | Op::ConvTranspose { window, .. }
            | Op::ConvFilterGrad { window, .. }
                if suits_winograd(self.graph, node) =>
            {
                self.winograd(node, window, &out, &epilogue);
            }
            Op::Conv { window, groups }
            | Op::ConvTranspose { window, groups }
            | Op::ConvFilterGrad { window, groups } => {
                self.convolve(node, window, groups, &out, epilogue);
            }
            Op::PooledFilterGrad { window, pool } => {
                self.pooled_filter_gradient(node, [window, pool], &out, &epilogue)
            }
            _ => bail!("{} is not a product", node.op.name()),
        }
        Ok(())
    }

    fn pack_once(&mut self, id: Id, matrix: View) -> View {
        if !self.packs.contains_key(&id) {
            let (packing, packed) = pack(&mut self.program, matrix);
            self.packs.insert(id, packed);
            self.push(packing);
        }
        self.packs[&id].clone()
    }
}
