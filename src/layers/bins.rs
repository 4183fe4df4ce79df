//! A table's numbers as ramps between their quantiles, so that a network can bend wherever the data is dense.

use anyhow::{Result, ensure};

use super::{Context, LayerType, Order, Tensor};
use crate::config::keys;
use crate::ir::{Binary, Op};
use crate::weights::{Initializer, Role, WeightSpec};

/// The layer's weights, each with a value for every ramp.
const WEIGHTS: [&str; 5] = ["columns", "slopes", "offsets", "lows", "highs"];
/// A ramp that half of the samples have climbed then varies as much as a standardized value.
const HEIGHT: f32 = 2.0;

keys! { pub BINS:
    /// The ramps in all. Columns get even shares, but fewer than they have different values.
    unit: usize = Between(1, 1_000_000), required;
}

pub const BINS_TYPE: &str = "bins";

pub const TYPE: LayerType = LayerType::new(BINS_TYPE,
    "The model's first input, 1:1:F, to 1:1:unit. Each output rises from one quantile of a column to \
     the next, and is flat elsewhere. The quantiles are taken from the training set before the first step.",
    &[BINS.table],
    bins,
)
.with_wide_values();

fn bins(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (x, width) = (cx.vector(&inputs[0], "input")?, inputs[0].shape[2]);
    let graph = cx.ops.graph();
    ensure!(
        graph[*graph[x].inputs.first().unwrap_or(&x)].op == Op::Input(0) && graph[x].op.is_view(),
        "it must read the model's first input as it is, since its quantiles are taken from the data"
    );
    let count = cx.keys.get(BINS.unit);
    if count < width {
        let message = format!("each of the {width} columns needs at least one ramp");
        return Err(cx.error(BINS.unit, message));
    }
    // Until there is data, they suit standardized columns.
    let steps = count.div_ceil(width);
    let even = Vec::from_iter((0..=steps).map(|step| 6.0 * step as f32 / steps as f32 - 3.0));
    let mut weights = Vec::new();
    for (name, values) in WEIGHTS.iter().zip(ramps(&vec![even; width], count)) {
        let values = Initializer::Values(values.into());
        weights.push(cx.declare(WeightSpec::new(*name, &[count], Role::Statistic, values))?);
    }
    let mut y = cx.ops.gather(x, weights[0], 1, 0)?;
    let steps = [Binary::Mul, Binary::Add, Binary::Max, Binary::Min];
    for (kind, &weight) in steps.into_iter().zip(&weights[1..]) {
        y = cx.ops.binary(kind, y, weight)?;
    }
    cx.output(y, Order::PLANAR)
}

/// The layer's weights for so many ramps, from sorted samples of each column. Spare ramps give 0.
pub fn ramps(columns: &[Vec<f32>], count: usize) -> [Vec<f32>; WEIGHTS.len()] {
    let runs = |column| Vec::from_iter(<[f32]>::chunk_by(column, |a, b| a == b));
    let runs = Vec::from_iter(columns.iter().map(|column| runs(column)));
    let mut poorest_first = Vec::from_iter(0..columns.len());
    poorest_first.sort_by_key(|&column| runs[column].len());
    let (mut shares, mut left) = (vec![0; columns.len()], count);
    for (served, column) in poorest_first.into_iter().enumerate() {
        shares[column] = (left / (columns.len() - served)).min(runs[column].len() - 1);
        left -= shares[column];
    }
    let mut weights = WEIGHTS.map(|_| Vec::with_capacity(count));
    for (column, (values, share)) in columns.iter().zip(shares).enumerate() {
        for pair in edges(&runs[column], share).windows(2) {
            let (start, slope) = (pair[0], HEIGHT / (pair[1] - pair[0]).max(1e-6));
            let risen = values
                .iter()
                .map(|it| ((it - start) * slope).clamp(0.0, HEIGHT));
            let mean = risen.sum::<f32>() / values.len() as f32;
            let ramp = [
                column as f32,
                slope,
                -start * slope - mean,
                -mean,
                HEIGHT - mean,
            ];
            weights
                .iter_mut()
                .zip(ramp)
                .for_each(|(weight, value)| weight.push(value));
        }
    }
    weights.iter_mut().for_each(|it| it.resize(count, 0.0));
    weights
}

/// The `ramps + 1` different values that part these runs of equal values most evenly.
fn edges(runs: &[&[f32]], ramps: usize) -> Vec<f32> {
    // By its plain count, a column's usual value would leave the others one ramp.
    let mut total = 0.0;
    let masses = Vec::from_iter(runs.iter().map(|run| {
        total += (run.len() as f64).sqrt();
        total
    }));
    let mut next = 0;
    let edge = |edge: usize| {
        let due = masses.partition_point(|&mass| mass < total * edge as f64 / ramps.max(1) as f64);
        let place = due.clamp(next, runs.len() - 1 - (ramps - edge));
        next = place + 1;
        runs[place][0]
    };
    (0..=ramps).map(edge).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ramps_go_to_the_columns_that_can_use_them_and_span_their_values() {
        let skewed = Vec::from_iter((0..100).map(|it| (it as f32 / 10.0).exp()));
        let columns = [vec![0.0, 0.0, 0.0, 1.0], skewed.clone(), vec![7.0; 4]];
        let [owners, slopes, offsets, lows, highs] = ramps(&columns, 5);
        assert_eq!(owners, [0.0, 1.0, 1.0, 1.0, 1.0]);
        assert_eq!([lows[0], highs[0]], [-0.5, 1.5]);
        let reaches = |ramp: usize, level: &[f32]| (level[ramp] - offsets[ramp]) / slopes[ramp];
        for (found, place) in [
            (reaches(1, &lows), 0),
            (reaches(2, &highs), 49),
            (reaches(4, &highs), 99),
        ] {
            assert!((found / skewed[place] - 1.0).abs() < 1e-3, "{found}");
        }
        assert_eq!(ramps(&columns[..1], 3)[1], [2.0, 0.0, 0.0]);
    }
}
