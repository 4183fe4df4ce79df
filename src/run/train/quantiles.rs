//! Gives the `bins` layers their edges, from the training set.

use anyhow::Result;

use crate::data::Set;
use crate::layers::{BINS_TYPE, ramps};
use crate::weights::{Store, Values, Weight};

/// Quantiles are of so many samples, or of fewer if those have more values than this.
const MOST_SAMPLES: usize = 8192;
const MOST_VALUES: usize = 1 << 18;

pub fn is_of_bins(weight: &Weight) -> bool {
    weight.spec.pretrained.layer_type == BINS_TYPE && !weight.spec.name.contains("/int8/")
}

/// `width` is that of the model's first input.
pub fn fit_bins(store: &mut Store, set: &Set, width: usize) -> Result<()> {
    if !store.weights.iter().any(is_of_bins) {
        return Ok(());
    }
    let columns = sorted_columns(set, width)?;
    let mut weights = store
        .weights
        .iter_mut()
        .filter(|it| is_of_bins(it))
        .peekable();
    while let Some(first) = weights.peek() {
        for (values, weight) in ramps(&columns, first.spec.size())
            .into_iter()
            .zip(&mut weights)
        {
            if let Values::Float(stored) = &mut weight.values {
                stored.copy_from_slice(&values);
            }
        }
    }
    Ok(())
}

/// Some samples of each column, with its least and its largest value.
fn sorted_columns(set: &Set, width: usize) -> Result<Vec<Vec<f32>>> {
    let wanted = (MOST_VALUES / width).clamp(64, MOST_SAMPLES);
    let (mut columns, mut sample) = (
        vec![vec![f32::INFINITY, f32::NEG_INFINITY]; width],
        vec![0.0; width],
    );
    let (mut loader, mut random) = (set.in_order(1), fastrand::Rng::with_seed(0));
    while loader.advance()?.is_some() {
        loader.fill(0..1, &mut [&mut sample])?;
        let is_taken = random.u64(..set.len() as u64) < wanted as u64;
        for (column, &value) in columns.iter_mut().zip(&sample) {
            (column[0], column[1]) = (column[0].min(value), column[1].max(value));
            column.extend(is_taken.then_some(value));
        }
    }
    columns
        .iter_mut()
        .for_each(|column| column.sort_by(f32::total_cmp));
    Ok(columns)
}
