//! Reverse-mode differentiation, as one more pass. It visits only the nodes between a trainable
//! weight and the objective, so a frozen layer needs no special path.

mod loops;

use std::collections::BTreeMap;
use std::mem::take;

use anyhow::Result;

use super::derivatives::{self, as_matrix, is_flat};
use crate::ir::{Builder, Graph, Id, Node, Op};
use crate::weights::WeightSpec;

/// What the readers of one value have passed back so far.
#[derive(Default)]
struct Pending {
    sum: Option<Id>,
    /// Gradients of slices, by axis, start and length. Padding each to full size would cost T² for T slices.
    slices: BTreeMap<(usize, usize, usize), Id>,
    /// The left operand and output gradient of each thin product that shares this matrix.
    products: Vec<(Id, Id)>,
    /// Of a loop: each of its results, with its gradient.
    results: Vec<(Op, Id)>,
}

/// The backward pass over a graph, as far as it has come.
pub struct Backward {
    /// For the nodes that are still to visit.
    pending: BTreeMap<Id, Pending>,
    varies: Vec<bool>,
    product_readers: Vec<usize>,
    thin_rows: usize,
    /// Within a loop, the nodes before this one are the same in every turn.
    turn_start: Id,
}

impl Backward {
    /// It starts from the gradient `seed` of `objective`.
    pub fn new(
        graph: &Graph,
        objective: Id,
        seed: Id,
        weights: &[WeightSpec],
        thin_rows: usize,
    ) -> Self {
        let mut backward = Self {
            pending: BTreeMap::new(),
            varies: Vec::new(),
            product_readers: vec![0; graph.nodes.len()],
            thin_rows,
            turn_start: Id(0),
        };
        for (id, node) in graph.iter() {
            let is_trained = matches!(node.op, Op::Param(param) if weights[param.weight].trainable);
            let varies = is_trained || backward.follows_varying(node);
            backward.varies.push(varies);
            if is_trained {
                backward.pending_of(id);
            }
            if node.op == Op::MatMul {
                backward.product_readers[node.inputs[1].0] += 1;
            }
        }
        backward.pending_of(objective).sum = Some(seed);
        backward
    }

    fn follows_varying(&self, node: &Node) -> bool {
        let mut inputs = node.inputs.iter().enumerate();
        inputs.any(|(operand, input)| self.varies[input.0] && !is_flat(&node.op, operand))
    }

    /// Appends to `b` until a trainable weight's gradient is complete, which is after the weight's last
    /// use. Gives its index, node and gradient.
    pub fn next_weight(&mut self, b: &mut Builder) -> Result<Option<(usize, Id, Id)>> {
        while let Some((id, own)) = self.pending.pop_last() {
            let node = &b.graph()[id];
            let (Op::Param(param), true) = (&node.op, self.varies[id.0]) else {
                self.visit(b, id, own)?;
                continue;
            };
            let (weight, shape) = (param.weight, node.shape.clone());
            b.resume_layer(node.layer);
            let gradient = own.total(b, &shape)?;
            let gradient = gradient.map_or_else(|| b.filled(0.0, &shape), Ok)?;
            return Ok(Some((weight, id, gradient)));
        }
        Ok(None)
    }

    /// Passes a node's gradient on to its operands.
    fn visit(&mut self, b: &mut Builder, id: Id, own: Pending) -> Result<()> {
        if !self.varies[id.0] {
            return Ok(());
        }
        let node = b.graph()[id].clone();
        b.resume_layer(node.layer);
        if let Op::Loop(looped) = &node.op {
            return self.through_loop(b, (id, looped), own.results);
        }
        let Some(gradient) = own.total(b, &node.shape)? else {
            return Ok(());
        };
        let mut start = 0;
        for (operand, &input) in node.inputs.iter().enumerate() {
            let part_start = start;
            if let Op::Concat { axis } = node.op {
                start += b.shape(input)[axis];
            }
            if !self.varies[input.0] || is_flat(&node.op, operand) {
                continue;
            }
            let is_shared_matrix = (&node.op, operand) == (&Op::MatMul, 1)
                && (input < self.turn_start
                    || self
                        .product_readers
                        .get(input.0)
                        .is_some_and(|&readers| readers > 1)
                        && b.shape(input).len() == 2
                        && node.size() < self.thin_rows * b.shape(input)[1]);
            let target = self.pending_of(input);
            match node.op {
                Op::Slice { axis, start, step } => {
                    target.add_slice(b, gradient, axis, start, step)?
                }
                Op::Concat { axis } => {
                    let part = b.slice(gradient, axis, part_start, start - part_start)?;
                    target.add(b, part)?;
                }
                Op::Last(_) | Op::Stacked(_) => target.results.push((node.op.clone(), gradient)),
                _ if is_shared_matrix => target.products.push((node.inputs[0], gradient)),
                _ => {
                    let part = derivatives::pull_back(b, id, &node, operand, gradient)?;
                    target.add(b, part)?;
                }
            }
        }
        Ok(())
    }
}

impl Pending {
    fn add(&mut self, b: &mut Builder, part: Id) -> Result<()> {
        self.sum = Some(self.sum.map_or(Ok(part), |sum| b.add(sum, part))?);
        Ok(())
    }

    fn add_slice(
        &mut self,
        b: &mut Builder,
        gradient: Id,
        axis: usize,
        start: usize,
        step: usize,
    ) -> Result<()> {
        let mut part = spread_out(b, gradient, axis, step)?;
        let key = (axis, start, b.shape(part)[axis]);
        if let Some(&earlier) = self.slices.get(&key) {
            part = b.add(earlier, part)?;
        }
        self.slices.insert(key, part);
        Ok(())
    }

    fn total(mut self, b: &mut Builder, shape: &[usize]) -> Result<Option<Id>> {
        // Slices that do not overlap share one Concat.
        let mut rows: Vec<(usize, usize, Vec<Id>)> = Vec::new();
        for ((axis, start, length), part) in take(&mut self.slices) {
            let free = rows
                .iter()
                .position(|&(row_axis, end, _)| row_axis == axis && end <= start);
            let index = free.unwrap_or_else(|| {
                rows.push((axis, 0, Vec::new()));
                rows.len() - 1
            });
            let (_, end, parts) = &mut rows[index];
            parts.extend(gap(b, shape, axis, start - *end)?);
            parts.push(part);
            *end = start + length;
        }
        for (axis, end, mut parts) in rows {
            parts.extend(gap(b, shape, axis, shape[axis] - end)?);
            let whole = b.concat(&parts, axis)?;
            self.add(b, whole)?;
        }

        let (mut lefts, mut gradients) = (Vec::new(), Vec::new());
        for (left, gradient) in take(&mut self.products).into_iter().rev() {
            if shape.len() > 2 {
                let transposed = b.transpose_matrix(left)?;
                let part = b.matmul(transposed, gradient)?;
                self.add(b, part)?;
            } else if b.uniform(left) != Some(0.0) {
                lefts.push(as_matrix(b, left)?);
                gradients.push(as_matrix(b, gradient)?);
            }
        }
        if !lefts.is_empty() {
            let (lefts, gradients) = (b.concat(&lefts, 0)?, b.concat(&gradients, 0)?);
            let transposed = b.transpose_matrix(lefts)?;
            let joined = b.matmul(transposed, gradients)?;
            self.add(b, joined)?;
        }
        Ok(self.sum)
    }
}

fn gap(b: &mut Builder, shape: &[usize], axis: usize, length: usize) -> Result<Option<Id>> {
    let mut shape = shape.to_vec();
    shape[axis] = length;
    (length > 0).then(|| b.filled(0.0, &shape)).transpose()
}

/// Puts `step − 1` zeros between neighbours on `axis`.
fn spread_out(b: &mut Builder, x: Id, axis: usize, step: usize) -> Result<Id> {
    let mut shape = b.shape(x).to_vec();
    let count = shape[axis];
    let column = b.reshape(
        x,
        &[
            shape[..=axis].iter().product(),
            1,
            shape[axis + 1..].iter().product(),
        ],
    )?;
    let padded = b.pad(column, &[[0, 0], [0, step - 1], [0, 0]], 0.0)?;
    shape[axis] = count * step;
    let spread = b.reshape(padded, &shape)?;
    b.slice(spread, axis, 0, (count - 1) * step + 1)
}

/// Moves whatever depends on no input to just before its first reader. Going backwards, a weight is
/// then reached right after its last use, so its gradient is short-lived.
pub fn with_late_weights(graph: Graph) -> Graph {
    let mut from_input = vec![false; graph.nodes.len()];
    for (id, node) in graph.iter() {
        from_input[id.0] =
            matches!(node.op, Op::Input(_)) || node.inputs.iter().any(|input| from_input[input.0]);
    }
    let mut placed = vec![false; graph.nodes.len()];
    let mut order = Vec::with_capacity(placed.len());
    let anchors = graph
        .iter()
        .map(|(id, _)| id)
        .filter(|id| from_input[id.0])
        .chain(graph.results());
    for anchor in anchors {
        let mut stack = vec![(anchor, false)];
        while let Some((id, operands_placed)) = stack.pop() {
            if placed[id.0] {
                continue;
            }
            if operands_placed {
                placed[id.0] = true;
                order.push(id);
            } else {
                stack.push((id, true));
                stack.extend(graph[id].inputs.iter().rev().map(|&input| (input, false)));
            }
        }
    }
    graph.reordered(&order)
}
