//! `(x·A + c)·B` as `x·(A·B) + c·B`, where that is less work: after a narrow linear layer, such as
//! the one that embeds a sequence for attention or a recurrence.

use anyhow::Result;

use super::derivatives::as_matrix;
use crate::ir::{Binary, Builder, Graph, Id, Op};

/// `x·A` plus any terms, with any reshapes between that keep the last axis.
struct Affine {
    x: Id,
    matrix: Id,
    /// Each with the shape of the sum that it is added to.
    terms: Vec<(Id, Vec<usize>)>,
}

pub fn through_linear_layers(graph: &Graph) -> Result<Graph> {
    graph.rewrite(|b, id, inputs| {
        let node = &graph[id];
        match (&node.op, inputs) {
            (Op::MatMul, &[y, second]) if b.shape(second).len() == 2 => {
                match affine(b.graph(), y).filter(|affine| affine.pays(b.graph(), y)) {
                    Some(affine) => affine.times(b, second, &node.shape),
                    None => b.copy(node, inputs),
                }
            }
            _ => b.copy(node, inputs),
        }
    })
}

fn affine(graph: &Graph, mut id: Id) -> Option<Affine> {
    // It bounds the search along a long chain of sums.
    const MOST_STEPS: usize = 8;
    let (mut terms, columns) = (Vec::new(), graph[id].shape.last());
    for _ in 0..MOST_STEPS {
        let node = &graph[id];
        id = match (&node.op, &node.inputs[..]) {
            _ if node.shape.last() != columns => return None,
            (Op::MatMul, &[x, matrix]) if graph[matrix].shape.len() == 2 => {
                return Some(Affine { x, matrix, terms });
            }
            (Op::Reshape, &[source]) => source,
            (Op::Binary(Binary::Add), &[sum, term])
                if graph[sum].shape == node.shape && graph[term].shape.last() == columns =>
            {
                terms.push((term, node.shape.clone()));
                sum
            }
            _ => return None,
        };
    }
    None
}

impl Affine {
    /// Per column of the result. The saving must be clear, since small products run slower.
    fn pays(&self, graph: &Graph, y: Id) -> bool {
        let (matrix, y) = (&graph[self.matrix], graph[y].size());
        let terms: usize = self.terms.iter().map(|&(term, _)| graph[term].size()).sum();
        3 * (graph[self.x].size() + matrix.size() + terms) <= 2 * y
    }

    /// One product takes the matrix and all the terms through `second`.
    fn times(self, b: &mut Builder, second: Id, shape: &[usize]) -> Result<Id> {
        let columns = b.shape(second)[1];
        let widened = |shape: &[usize]| [&shape[..shape.len() - 1], &[columns]].concat();
        let mut parts = vec![self.matrix];
        for &(term, _) in self.terms.iter().rev() {
            parts.push(as_matrix(b, term)?);
        }
        let stacked = b.concat(&parts, 0)?;
        let (products, mut taken) = (b.matmul(stacked, second)?, 0);
        let mut next = |b: &mut Builder, like: Id| {
            let (shape, rows) = (
                widened(b.shape(like)),
                b.graph()[like].size() / b.shape(second)[0],
            );
            taken += rows;
            let own = b.slice(products, 0, taken - rows, rows)?;
            b.reshape(own, &shape)
        };
        let joined = next(b, self.matrix)?;
        let mut sum = b.matmul(self.x, joined)?;
        for (term, shape) in self.terms.into_iter().rev() {
            let (term, so_far) = (next(b, term)?, b.reshape(sum, &widened(&shape))?);
            sum = b.add(so_far, term)?;
        }
        b.reshape(sum, shape)
    }
}
