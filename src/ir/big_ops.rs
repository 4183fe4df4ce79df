//! What the big ops mean in smaller ones, for every engine and exporter that has no way of its own.

use std::ops::Range;

use anyhow::Result;

use super::{Binary, Builder, Id, Node, Op, Reduction, Unary};

/// Adds a node with these operands: a big op as small ones, and any other as it is.
pub fn decomposed(b: &mut Builder, node: &Node, inputs: &[Id]) -> Result<Id> {
    match (&node.op, inputs) {
        (Op::Attention(attention), _) => Ok(attention.whole(b, inputs)?[2]),
        (&Op::ProjectedCrossEntropy { block }, &[x, matrix, classes]) => {
            let [log_total, chosen] = Projection {
                x,
                matrix,
                classes,
                block,
            }
            .log_total_and_chosen(b)?;
            b.sub(log_total, chosen)
        }
        (Op::FirstEqual { .. }, &[indices]) => {
            let count = node.size();
            let column = b.reshape(indices, &[count, 1])?;
            let is_equal = b.binary(Binary::Equal, column, indices)?;
            let from_end = b.constant(
                Vec::from_iter((0..count).map(|at| (count - at) as f32)),
                &[count],
            )?;
            let matches = b.mul(is_equal, from_end)?;
            let (first, all) = (
                b.reduce(Reduction::Max, matches, &[1])?,
                b.scalar(count as f32),
            );
            let positions = b.sub(all, first)?;
            b.reshape(positions, &[count])
        }
        _ => b.copy(node, inputs),
    }
}

/// The operands of a `ProjectedCrossEntropy`.
#[derive(Clone, Copy)]
pub struct Projection {
    pub x: Id,
    pub matrix: Id,
    pub classes: Id,
    pub block: usize,
}

/// Some columns of a projection.
pub struct Block {
    pub matrix: Id,
    pub logits: Id,
    /// 1 at each row's class, if it is among these.
    pub is_chosen: Id,
}

impl Projection {
    pub fn blocks(self, b: &Builder) -> impl Iterator<Item = Range<usize>> + use<> {
        let count = b.shape(self.matrix)[1];
        (0..count)
            .step_by(self.block)
            .map(move |first| first..count.min(first + self.block))
    }

    pub fn block(self, b: &mut Builder, columns: Range<usize>) -> Result<Block> {
        let matrix = b.slice(self.matrix, 1, columns.start, columns.len())?;
        let within = b.offset(self.classes, -(columns.start as f32))?;
        Ok(Block {
            matrix,
            logits: b.matmul(self.x, matrix)?,
            is_chosen: b.one_hot(within, columns.len())?,
        })
    }

    /// For each row, `ln Σ exp(logit)` and the logit of its class.
    pub fn log_total_and_chosen(self, b: &mut Builder) -> Result<[Id; 2]> {
        let last = b.shape(self.x).len() - 1;
        let (mut logs, mut chosen) = (Vec::new(), b.scalar(0.0));
        for columns in self.blocks(b) {
            let Block {
                logits, is_chosen, ..
            } = self.block(b, columns)?;
            let own = b.mul(logits, is_chosen)?;
            let own = b.reduce(Reduction::Sum, own, &[last])?;
            logs.push(log_sum_exp(b, logits, last)?);
            chosen = b.add(chosen, own)?;
        }
        let logs = b.concat(&logs, last)?;
        Ok([log_sum_exp(b, logs, last)?, chosen])
    }
}

fn log_sum_exp(b: &mut Builder, x: Id, axis: usize) -> Result<Id> {
    let largest = b.reduce(Reduction::Max, x, &[axis])?;
    let lowered = b.sub(x, largest)?;
    let powers = b.unary(Unary::Exp, lowered)?;
    let total = b.reduce(Reduction::Sum, powers, &[axis])?;
    let log = b.unary(Unary::Log, total)?;
    b.add(largest, log)
}
