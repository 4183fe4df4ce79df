//! Merges a LoRA adapter into the matrix beside it.

use anyhow::Result;
use ndarray::{Array2, ArrayView2};

use crate::ir::{Binary, Builder, Graph, Id, Op};

/// For `x·W [+ bias]` and `x·A·B [· s]`, their sum as one product with `W + s·A·B`.
pub fn merged_adapter(builder: &mut Builder, base: Id, adapter: Id) -> Result<Option<Id>> {
    let biased = with_constant(builder.graph(), base, Binary::Add);
    let product = biased.map_or(base, |(product, _)| product);
    let Some((x, matrix)) = adapted_matrix(builder.graph(), product, adapter) else {
        return Ok(None);
    };
    let matrix = stored(builder, &matrix)?;
    let product = builder.matmul(x, matrix)?;
    Ok(Some(match biased {
        Some((_, bias)) => builder.add(product, bias)?,
        None => product,
    }))
}

/// `A·B` of an adapter that is added to a filter, so that their sum is a constant too.
pub fn product_of_constants(builder: &mut Builder, a: Id, b: Id) -> Result<Option<Id>> {
    let [Some(a), Some(b)] = [a, b].map(|id| constant_matrix(builder.graph(), id)) else {
        return Ok(None);
    };
    let product = a.dot(&b);
    stored(builder, &product).map(Some)
}

fn stored(builder: &mut Builder, matrix: &Array2<f32>) -> Result<Id> {
    builder.constant(Vec::from_iter(matrix.iter().copied()), matrix.shape())
}

fn adapted_matrix(graph: &Graph, product: Id, adapter: Id) -> Option<(Id, Array2<f32>)> {
    let (x, matrix) = constant_product(graph, product)?;
    let (adapter, factor) = match with_constant(graph, adapter, Binary::Mul) {
        Some((unscaled, factor)) => (unscaled, graph.scalar(factor)?),
        None => (adapter, 1.0),
    };
    let (reduced, up) = constant_product(graph, adapter)?;
    let (adapter_input, down) = constant_product(graph, reduced)?;
    let fits = adapter_input == x && up.ncols() == matrix.ncols();
    fits.then(|| (x, down.dot(&up) * factor + matrix))
}

/// `x` and `matrix`, if `id` is their product and the matrix is constant.
fn constant_product(graph: &Graph, id: Id) -> Option<(Id, ArrayView2<'_, f32>)> {
    let (Op::MatMul, &[x, matrix]) = (&graph[id].op, &*graph[id].inputs) else {
        return None;
    };
    Some((x, constant_matrix(graph, matrix)?))
}

fn constant_matrix(graph: &Graph, id: Id) -> Option<ArrayView2<'_, f32>> {
    let shape: [usize; 2] = graph[id].shape[..].try_into().ok()?;
    ArrayView2::from_shape(shape, graph.constant(id)?).ok()
}

/// The operands of `id` if it is `kind` with a constant second operand.
fn with_constant(graph: &Graph, id: Id, kind: Binary) -> Option<(Id, Id)> {
    match *graph[id].inputs {
        [x, constant] if graph[id].op == Op::Binary(kind) => {
            graph.constant(constant).map(|_| (x, constant))
        }
        _ => None,
    }
}
