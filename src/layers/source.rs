//! Layers that start a graph.

use anyhow::Result;

use super::keys::{TENSOR_DTYPE, WEIGHTS};
use super::{Context, LayerType, Order, Shape, Tensor};
use crate::config::{Word, keys};
use crate::ir::{Binary, Id, Reduction, Unary};
use crate::weights::{Role, TensorType};

keys! { pub INPUT:
    /// Stretch each sample to run from 0 to 1.
    normalization: bool = Bool, default("false");
    /// Then centre each sample of N values, and scale it to a norm of N.
    standardization: bool = Bool, default("false");
}

keys! { WEIGHT:
    /// The weight's shape.
    dim: [usize; 3] = Shape, required;
    /// The weight's name.
    weight_name: Word = Text, required;
}

pub const TYPES: &[LayerType] = &[
    LayerType::new(
        "input",
        "An input of the model, of the shape input_shape.",
        &[INPUT.table],
        input,
    ),
    LayerType::new(
        "weight",
        "Gives one learnt tensor, the same for every sample.",
        &[WEIGHT.table, TENSOR_DTYPE.table, WEIGHTS.table],
        weight,
    )
    .inputs(0, 1),
];

fn input(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let x = inputs[0];
    let (stretch, centre): (bool, bool) = (
        cx.keys.get(INPUT.normalization),
        cx.keys.get(INPUT.standardization),
    );
    if !stretch && !centre {
        return Ok(vec![x]);
    }
    // An image is on its way to a convolution, and an export takes it channels last.
    let order = if x.rank(Order::PLANAR) > 1 && x.shape[0] > 1 {
        Order::CHANNELS_LAST
    } else {
        Order::PLANAR
    };
    let mut id = x.arranged(cx.ops, order)?;
    let axes = Vec::from_iter(1..cx.ops.shape(id).len());
    if stretch {
        let negated = cx.ops.unary(Unary::Neg, id)?;
        let minus_lowest = cx.ops.reduce(Reduction::Max, negated, &axes)?;
        let from_zero = cx.ops.add(id, minus_lowest)?;
        let range = cx.ops.reduce(Reduction::Max, from_zero, &axes)?;
        id = divide_unless_flat(cx, from_zero, range)?;
    }
    if centre {
        let mean = cx.ops.reduce(Reduction::Mean, id, &axes)?;
        let centred = cx.ops.sub(id, mean)?;
        let length = super::preprocess::length(cx, centred, &axes)?;
        let spread = cx.ops.scale(length, 1.0 / x.size() as f32)?;
        id = divide_unless_flat(cx, centred, spread)?;
    }
    cx.output(id, order)
}

/// A sample whose values are all equal gives zeros.
fn divide_unless_flat(cx: &mut Context, x: Id, spread: Id) -> Result<Id> {
    let spread = cx.with_scalar(Binary::Max, spread, f32::MIN_POSITIVE)?;
    cx.ops.div(x, spread)
}

fn weight(cx: &mut Context, _ignored: &[Tensor]) -> Result<Vec<Tensor>> {
    let [channels, height, width]: Shape = cx.keys.get(WEIGHT.dim);
    let sizes: Vec<_> = cx.keys.span_of(WEIGHT.dim).text().split(':').collect();
    if matches!(sizes[..], [batch, _, _, _] if batch.trim_matches([' ', '"', '\'']) != "1") {
        return Err(cx.error(
            WEIGHT.dim,
            "a weight is the same for every sample, so its batch size must be 1",
        ));
    }
    let name: &str = cx.keys.get(WEIGHT.weight_name);
    if name.contains('/') {
        return Err(cx.error(WEIGHT.weight_name, "a weight's name cannot hold a `/`"));
    }
    let mut spec = cx.weight_spec(name, &[1, channels, height, width], Role::Other);
    if cx.keys.get(TENSOR_DTYPE.tensor_dtype) == "FP16" {
        spec.dtype = TensorType::Fp16;
    }
    let value = cx.declare(spec)?;
    let for_all = cx
        .ops
        .broadcast(value, &[cx.rows, channels, height, width])?;
    cx.output(for_all, Order::PLANAR)
}
