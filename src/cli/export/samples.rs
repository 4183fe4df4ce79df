//! The samples that an export is calibrated and checked on.

use anyhow::{Context, Result};
use tracing::warn;

use crate::data::{Affine, Fitted, Set, Split};
use crate::model::{Model, Port};

/// Samples in `[C, H, W]` order. Rows past `count` repeat the first, to fill the batch.
pub struct Batch {
    pub count: usize,
    /// As the trained model takes them.
    pub scaled: Vec<Vec<f32>>,
    /// As the exported file takes them.
    pub raw: Vec<Vec<f32>>,
    /// In their own units. Random samples have none.
    pub labels: Vec<Vec<f32>>,
}

pub struct Samples<'a> {
    model: &'a Model,
    fitted: &'a Fitted,
    /// `None` gives random values.
    pub set: Option<(Split, Set)>,
}

impl<'a> Samples<'a> {
    /// The first of these sets that the model has.
    fn open(model: &'a Model, fitted: &'a Fitted, splits: [Split; 3]) -> Result<Self> {
        let open = |split| {
            Some(
                Set::open(model, split, fitted)
                    .transpose()?
                    .map(|set| (split, set)),
            )
        };
        let set = splits.into_iter().find_map(open).transpose()?;
        Ok(Self { model, fitted, set })
    }

    pub fn for_calibration(model: &'a Model, fitted: &'a Fitted) -> Result<Self> {
        const ADVICE: &str = "--quantize int8 needs training data to calibrate on \
                              (--quantize dynamic needs none)";
        let splits = [Split::Train, Split::Valid, Split::Test];
        let samples = Self::open(model, fitted, splits).context(ADVICE)?;
        anyhow::ensure!(samples.set.is_some(), "{ADVICE}: add a [train_set] section");
        Ok(samples)
    }

    /// The set that `eval` takes. An export does not depend on it, so it may be missing.
    pub fn for_checking(model: &'a Model, fitted: &'a Fitted) -> Self {
        let opened = Self::open(model, fitted, [Split::Test, Split::Valid, Split::Train]);
        opened.unwrap_or_else(|error| {
            warn!("checking on random inputs, as the data cannot be read: {error:#}");
            let set = None;
            Self { model, fitted, set }
        })
    }

    /// Visits up to `most` samples, drawn from all over the set, in batches of `rows`.
    pub fn each(
        &self,
        rows: usize,
        most: usize,
        mut visit: impl FnMut(&Batch) -> Result<()>,
    ) -> Result<()> {
        let Some((_, set)) = &self.set else {
            return visit(&self.random(rows));
        };
        let labels = self.model.labels.iter().map(|label| &label.port);
        let ports: Vec<_> = self.model.inputs.iter().chain(labels).collect();
        let mut loader = match most < set.len() {
            true => set.shuffled(rows, 0),
            false => set.in_order(rows),
        };
        let mut left = most;
        while left > 0
            && let Some(count) = loader.advance()?
        {
            let count = count.min(left);
            left -= count;
            let mut values: Vec<_> = ports.iter().map(|x| vec![0.0; count * x.size()]).collect();
            loader.fill(
                0..count,
                &mut Vec::from_iter(values.iter_mut().map(Vec::as_mut_slice)),
            )?;
            let mut labels = values.split_off(self.model.inputs.len());
            for (values, label) in labels.iter_mut().zip(&self.model.labels) {
                if let Some(units) = self.fitted.output_affine(&label.port.name) {
                    units.apply(values);
                }
            }
            for (values, port) in values.iter_mut().zip(&ports) {
                (count..rows).for_each(|_| values.extend_from_within(..port.size()));
            }
            visit(&self.batch(count, values, labels))?;
        }
        Ok(())
    }

    /// Values from 0 to 1, which suit every layer: as ids they are all 0.
    fn random(&self, rows: usize) -> Batch {
        let mut random = fastrand::Rng::with_seed(0);
        let values = |port: &Port| (0..rows * port.size()).map(|_| random.f32()).collect();
        self.batch(
            rows,
            self.model.inputs.iter().map(values).collect(),
            Vec::new(),
        )
    }

    fn batch(&self, count: usize, scaled: Vec<Vec<f32>>, labels: Vec<Vec<f32>>) -> Batch {
        let mut raw = scaled.clone();
        for (index, values) in raw.iter_mut().enumerate() {
            if let Some(affine) = self.fitted.input_affine(index) {
                inverse(affine).apply(values);
            }
        }
        Batch {
            count,
            scaled,
            raw,
            labels,
        }
    }
}

fn inverse(affine: &Affine) -> Affine {
    let mut inverse = affine.clone();
    for (scale, offset) in inverse.scale.iter_mut().zip(&mut inverse.offset) {
        *scale = if *scale == 0.0 { 0.0 } else { scale.recip() };
        *offset *= -*scale;
    }
    inverse
}
