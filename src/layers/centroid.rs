//! Classifies by the nearest class mean, with no optimizer.

use anyhow::Result;

use super::preprocess::length;
use super::{Context, LayerType, Loss, Order, Tensor};
use crate::config::keys;
use crate::ir::{Binary, ParamRef, Reduction};
use crate::weights::{Initializer, Role, WeightSpec};

/// The score of a class with no samples: below any distance, yet finite.
const UNSEEN: f32 = -1e30;

keys! { CENTROID_KNN:
    /// The number of classes.
    num_class: usize = Positive, required;
}

pub const TYPES: &[LayerType] = &[LayerType::new(
    "centroid_knn",
    "1:1:F to minus the distance to each class's mean. Training only averages the \
         samples, by their one-hot labels.",
    &[CENTROID_KNN.table],
    centroid_knn,
)
.with_loss(Loss::Centroid)];

fn centroid_knn(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (classes, features): (usize, usize) =
        (cx.keys.get(CENTROID_KNN.num_class), inputs[0].shape[2]);
    let x = cx.vector(&inputs[0], "input")?;
    let statistic =
        |name, shape: &[usize]| WeightSpec::new(name, shape, Role::Statistic, Initializer::Zeros);
    let (means_index, means) = cx.declare_indexed(statistic("map", &[classes, features]))?;
    let (counts_index, counts) = cx.declare_indexed(statistic("num_samples", &[classes]))?;

    if let Some(label) = cx.label([1, 1, classes])?
        && cx.is_training()
    {
        let label = cx.planar(&label)?;
        let members = cx.ops.transpose_matrix(label)?;
        let before = cx.ops.reshape(counts, &[classes, 1])?;
        let mut added = cx.ops.reduce(Reduction::Sum, members, &[1])?;
        let mut new_sums = cx.ops.matmul(members, x)?;
        if cx.is_part_of_batch() {
            (added, new_sums) = (
                cx.ops.sum_over_ranks(added)?,
                cx.ops.sum_over_ranks(new_sums)?,
            );
        }
        let after = cx.ops.add(before, added)?;
        let old_sums = cx.ops.mul(means, before)?;
        let sums = cx.ops.add(old_sums, new_sums)?;
        let divisor = cx.with_scalar(Binary::Max, after, f32::MIN_POSITIVE)?;
        cx.effects
            .updates
            .insert(ParamRef::values_of(means_index), cx.ops.div(sums, divisor)?);
        cx.effects.updates.insert(
            ParamRef::values_of(counts_index),
            cx.ops.reshape(after, &[classes])?,
        );
    }

    let x = cx.ops.reshape(x, &[cx.rows, 1, features])?;
    let offsets = cx.ops.sub(x, means)?;
    let distances = length(cx, offsets, &[2])?;
    let distances = cx.ops.reshape(distances, &[cx.rows, classes])?;
    let unseen = cx.with_scalar(Binary::Equal, counts, 0.0)?;
    let best_possible = cx.ops.scale(unseen, UNSEEN)?;
    let scores = cx.ops.sub(best_possible, distances)?;
    cx.output(scores, Order::PLANAR)
}
