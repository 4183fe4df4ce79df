//! What any graph on its way from or to a file gains by: transposes move towards where they cancel.

use anyhow::Result;

use crate::ir::{Builder, Graph, Id, Node, Op, inverse};

pub fn simplify(graph: &Graph) -> Result<Graph> {
    graph.rewrite(|builder, id, inputs| simplified(builder, &graph[id], inputs))
}

/// One node of a pass that has more rules of its own.
pub fn simplified(builder: &mut Builder, node: &Node, inputs: &[Id]) -> Result<Id> {
    let simpler = match (&node.op, inputs) {
        // The first state of a recurrent layer.
        (Op::MatMul, &[x, _]) if is_zero(builder.graph(), x) => {
            Some(builder.filled(0.0, &node.shape)?)
        }
        (Op::MatMul, &[x, matrix]) if builder.graph().constant(matrix).is_some() => {
            product_without_transpose(builder, node, x, matrix)?
        }
        _ => before_transpose(builder, node, inputs)?,
    };
    simpler.map_or_else(|| builder.copy(node, inputs), Ok)
}

fn is_zero(graph: &Graph, id: Id) -> bool {
    let values = graph.constant(id);
    values.is_some_and(|values| values.iter().all(|&value| value == 0.0))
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
        builder.transpose(aligned, &inverse(&self.axes)).map(Some)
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
    let axes = [inverse(&reordering.axes), vec![reordering.axes.len()]].concat();
    let blocks = builder.transpose(blocks, &axes)?;
    let matrix = builder.reshape(blocks, &[rows, columns])?;
    let shape = builder.shape(x).to_vec();
    let flat = builder.reshape(source, &shape)?;
    builder.copy(node, &[flat, matrix]).map(Some)
}
