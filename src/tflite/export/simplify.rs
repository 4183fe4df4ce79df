//! Rewrites a graph for export: weights become constants, transposes move towards where they
//! cancel, and ops that TFLite lacks become formulas.

use anyhow::{Context, Result};
use ndarray::ArrayViewD;

use super::Weights;
use super::adapters::merged_adapter;
use crate::ir::{Binary, Builder, Graph, Id, Node, Op, Reduction, Unary};

pub fn simplify(graph: &Graph, weights: Weights) -> Result<Graph> {
    graph.rewrite(|builder, id, inputs| match graph[id].op {
        Op::Param(param) => builder.constant(weights(param.weight), &graph[id].shape),
        _ => rewritten(builder, &graph[id], inputs),
    })
}

fn rewritten(builder: &mut Builder, node: &Node, inputs: &[Id]) -> Result<Id> {
    let is_constant = |builder: &Builder, id| builder.graph().constant(id).is_some();
    let simpler = match (&node.op, inputs) {
        (Op::Unary(Unary::RoundToHalf), &[x]) if !is_constant(builder, x) => Some(x),
        (Op::Unary(Unary::Neg), &[x]) => Some(builder.scale(x, -1.0)?),
        (Op::Binary(Binary::Div), &[x, divisor]) if is_constant(builder, divisor) => {
            let one = builder.scalar(1.0);
            let factor = builder.div(one, divisor)?;
            Some(builder.mul(x, factor)?)
        }
        (Op::Binary(Binary::Pow), &[x, exponent]) => match builder.graph().scalar(exponent) {
            Some(2.0) => Some(builder.mul(x, x)?),
            _ => None,
        },
        (Op::Norm { axes, epsilon }, &[x, gamma, beta]) => {
            let (centred, variance) = centred_and_variance(builder, x, axes)?;
            let variance = builder.offset(variance, epsilon.0)?;
            let factor = builder.unary(Unary::Rsqrt, variance)?;
            let normalized = builder.mul(centred, factor)?;
            let scaled = builder.mul(normalized, gamma)?;
            Some(builder.add(scaled, beta)?)
        }
        (Op::Reduce { kind, axes }, &[x]) if *kind == Reduction::Variance => {
            Some(centred_and_variance(builder, x, axes)?.1)
        }
        (Op::Binary(Binary::Add), &[a, b]) => merged_adapter(builder, a, b)?,
        // The first state of a recurrent layer.
        (Op::MatMul, &[x, _]) if is_zero(builder.graph(), x) => {
            Some(builder.filled(0.0, &node.shape)?)
        }
        (Op::MatMul, &[x, matrix]) if is_constant(builder, matrix) => {
            product_without_transpose(builder, node, x, matrix)?
        }
        _ => None,
    };
    let id = match simpler {
        Some(id) => id,
        None => match before_transpose(builder, node, inputs)? {
            Some(id) => id,
            None => builder.copy(node, inputs)?,
        },
    };
    spelt_out(builder, id)
}

fn is_zero(graph: &Graph, id: Id) -> bool {
    let values = graph.constant(id);
    values.is_some_and(|values| values.iter().all(|&value| value == 0.0))
}

/// Stores a broadcast constant in full, so that whatever is computed from it is folded too.
fn spelt_out(builder: &mut Builder, id: Id) -> Result<Id> {
    let graph = builder.graph();
    let (Op::Broadcast, &[source]) = (&graph[id].op, &*graph[id].inputs) else {
        return Ok(id);
    };
    let Some(values) = graph.constant(source) else {
        return Ok(id);
    };
    let shape = graph[id].shape.clone();
    let values = ArrayViewD::from_shape(&*graph[source].shape, values)?;
    let values = values.broadcast(&*shape).context("a bad broadcast")?;
    let values: Vec<_> = values.iter().copied().collect();
    builder.constant(values, &shape)
}

fn centred_and_variance(builder: &mut Builder, x: Id, axes: &[usize]) -> Result<(Id, Id)> {
    let mean = builder.reduce(Reduction::Mean, x, axes)?;
    let centred = builder.sub(x, mean)?;
    let squares = builder.mul(centred, centred)?;
    Ok((centred, builder.reduce(Reduction::Mean, squares, axes)?))
}

/// A transpose that leaves the batch axis alone, perhaps followed by flattening each sample.
#[derive(PartialEq)]
struct Reordering {
    axes: Vec<usize>,
    /// The shape between the two.
    transposed: Vec<usize>,
    flattened: bool,
}

impl Reordering {
    /// The reordering that gives `id`, and its operand.
    fn of(graph: &Graph, id: Id) -> Option<(Self, Id)> {
        let node = &graph[id];
        let flattened = node.op == Op::Reshape;
        let transpose = if flattened {
            &graph[node.inputs[0]]
        } else {
            node
        };
        let Op::Transpose(axes) = &transpose.op else {
            return None;
        };
        let sample = transpose.size() / transpose.shape[0];
        let reordering = Self {
            axes: axes.clone(),
            transposed: transpose.shape.clone(),
            flattened,
        };
        let fits = axes[0] == 0 && (!flattened || node.shape.last() == Some(&sample));
        fits.then_some((reordering, transpose.inputs[0]))
    }

    fn inverse(&self) -> Vec<usize> {
        let mut inverse: Vec<_> = (0..self.axes.len()).collect();
        inverse.sort_by_key(|&axis| self.axes[axis]);
        inverse
    }

    /// An operand of a pointwise op in the order from before, if that takes no work at run time.
    fn undone(&self, builder: &mut Builder, id: Id) -> Result<Option<Id>> {
        let graph = builder.graph();
        if let Some((reordering, source)) = Self::of(graph, id) {
            return Ok((reordering == *self).then_some(source));
        }
        let (shape, size) = (&graph[id].shape, graph[id].size());
        let constant = graph.constant(id).is_some();
        let sample = &self.transposed[1..];
        let aligned = if constant && size == 1 {
            return Ok(Some(builder.reshape(id, &[])?));
        } else if !self.flattened && shape.len() <= self.axes.len() {
            [&vec![1; self.axes.len() - shape.len()], &shape[..]].concat()
        } else if self.flattened && shape.last() == Some(&size) && constant {
            [&[1], sample].concat()
        } else {
            return Ok(None);
        };
        if !constant && aligned[1..].iter().filter(|&&size| size > 1).count() > 1 {
            return Ok(None);
        }
        let aligned = builder.reshape(id, &aligned)?;
        builder.transpose(aligned, &self.inverse()).map(Some)
    }
}

/// Applies a pointwise op or a reduction before the transpose that feeds it.
fn before_transpose(builder: &mut Builder, node: &Node, inputs: &[Id]) -> Result<Option<Id>> {
    let graph = builder.graph();
    let reordered = |&id: &Id| Reordering::of(graph, id).map(|found| (id, found));
    let Some((operand, (reordering, source))) = inputs.iter().find_map(reordered) else {
        return Ok(None);
    };
    let result = match &node.op {
        Op::Reduce { kind, axes } if !reordering.flattened => {
            let axes: Vec<_> = axes.iter().map(|&axis| reordering.axes[axis]).collect();
            builder.reduce(*kind, source, &axes)?
        }
        Op::Unary(_) | Op::Binary(_) | Op::Select if graph[operand].shape == node.shape => {
            let undone = inputs.iter().map(|&id| reordering.undone(builder, id));
            let Some(operands) = undone.collect::<Result<Option<Vec<_>>>>()? else {
                return Ok(None);
            };
            builder.copy(node, &operands)?
        }
        _ => return Ok(None),
    };
    let transposed = builder.transpose(result, &reordering.axes)?;
    builder.reshape(transposed, &node.shape).map(Some)
}

/// A dense layer after a flatten reads the image as it lies, with its matrix's rows reordered.
fn product_without_transpose(
    builder: &mut Builder,
    node: &Node,
    x: Id,
    matrix: Id,
) -> Result<Option<Id>> {
    let found = Reordering::of(builder.graph(), x).filter(|(found, _)| found.flattened);
    let (Some((reordering, source)), &[rows, columns]) = (found, builder.shape(matrix)) else {
        return Ok(None);
    };
    let blocks = [&[1], &reordering.transposed[1..], &[columns]].concat();
    let blocks = builder.reshape(matrix, &blocks)?;
    let axes = [reordering.inverse(), vec![reordering.axes.len()]].concat();
    let blocks = builder.transpose(blocks, &axes)?;
    let matrix = builder.reshape(blocks, &[rows, columns])?;
    let shape = builder.shape(x).to_vec();
    let flat = builder.reshape(source, &shape)?;
    builder.copy(node, &[flat, matrix]).map(Some)
}
