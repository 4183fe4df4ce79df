//! The samples that an export is calibrated and checked on.

use anyhow::{Context, Result};
use tracing::warn;

use super::runner::Values;
use crate::data::{Fitted, Set, Split};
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
    /// Whether a part of the set is followed by the samples that lie far outside that part.
    adds_extremes: bool,
    /// Whether the set stands in for all of the model's own.
    is_given: bool,
}

impl<'a> Samples<'a> {
    /// The first of these sets that the model has.
    fn open(model: &Model, fitted: &Fitted, splits: [Split; 3]) -> Result<Option<(Split, Set)>> {
        let open = |split| {
            let set = Set::open(model, split, fitted).transpose()?;
            Some(set.map(|set| (split, set)))
        };
        splits.into_iter().find_map(open).transpose()
    }

    pub fn for_calibration(&self) -> Result<Self> {
        let Self {
            model,
            fitted,
            is_given,
            ..
        } = *self;
        const ADVICE: &str = "--quantize int8 needs training data to calibrate on \
                              (--quantize dynamic needs none)";
        let splits = [Split::Train, Split::Valid, Split::Test];
        let set = if is_given {
            self.set.clone()
        } else {
            Self::open(model, fitted, splits).context(ADVICE)?
        };
        anyhow::ensure!(set.is_some(), "{ADVICE}: add a [train_set] section");
        Ok(Self {
            model,
            fitted,
            set,
            adds_extremes: true,
            is_given,
        })
    }

    /// The validation set, if the model has one and this is another.
    pub fn for_thresholds(&self) -> Result<Option<Self>> {
        let is_test = matches!(self.set, Some((Split::Test, _)));
        let set = is_test
            .then(|| Set::open(self.model, Split::Valid, self.fitted))
            .transpose()?
            .flatten();
        Ok(set.map(|set| Self {
            set: Some((Split::Valid, set)),
            ..*self
        }))
    }

    /// The set that `eval` takes. An export does not depend on it, so it may be missing.
    pub fn for_checking(model: &'a Model, fitted: &'a Fitted, given: Option<&Set>) -> Self {
        let opened = match given {
            Some(set) => Ok(Some((Split::Train, set.clone()))),
            None => Self::open(model, fitted, [Split::Test, Split::Valid, Split::Train]),
        };
        let set = opened.unwrap_or_else(|error| {
            let training = Set::open(model, Split::Train, fitted).ok().flatten();
            let instead = training
                .as_ref()
                .map_or("random inputs", |_| "the training set");
            warn!("checking on {instead}, as data cannot be read: {error:#}");
            training.map(|set| (Split::Train, set))
        });
        Self {
            model,
            fitted,
            set,
            adds_extremes: false,
            is_given: given.is_some(),
        }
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
        let inputs = &self.model.inputs;
        let seeks_extremes = self.adds_extremes && most < set.len();
        let mut bounds: Vec<_> = inputs.iter().map(|x| Bounds::new(x.size())).collect();
        self.load(set, rows, most, |count, values| {
            for (bounds, values) in bounds.iter_mut().zip(&values).filter(|_| seeks_extremes) {
                bounds.include(values);
            }
            visit(&self.batch(rows, count, values))
        })?;
        if !seeks_extremes {
            return Ok(());
        }
        // A rare category or event that the draw missed would otherwise be clipped.
        let mut left = most;
        self.load(set, rows, usize::MAX, |count, values| {
            let (mut extremes, mut found) = (vec![Vec::new(); values.len()], 0);
            for row in 0..count {
                let sample = values
                    .iter()
                    .map(|x| &x[row * (x.len() / count)..][..x.len() / count]);
                let mut parts = bounds.iter().zip(sample.clone());
                if left > 0 && parts.any(|(bounds, part)| bounds.is_far_outside(part)) {
                    (left, found) = (left - 1, found + 1);
                    bounds
                        .iter_mut()
                        .zip(sample.clone())
                        .for_each(|(it, x)| it.include(x));
                    extremes
                        .iter_mut()
                        .zip(sample)
                        .for_each(|(it, x)| it.extend(x));
                }
            }
            match found {
                0 => Ok(()),
                _ => visit(&self.batch(rows, found, extremes)),
            }
        })
    }

    /// `visit` gets the number of samples, and their values for each input and then each label.
    fn load(
        &self,
        set: &Set,
        rows: usize,
        most: usize,
        mut visit: impl FnMut(usize, Values) -> Result<()>,
    ) -> Result<()> {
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
            visit(count, values)?;
        }
        Ok(())
    }

    /// Values from 0 to 1, which suit every layer: as ids they are all 0.
    fn random(&self, rows: usize) -> Batch {
        let mut random = fastrand::Rng::with_seed(0);
        let values = |port: &Port| (0..rows * port.size()).map(|_| random.f32()).collect();
        self.batch(rows, rows, self.model.inputs.iter().map(values).collect())
    }

    /// `scaled` holds `count` samples as a loader gives them.
    fn batch(&self, rows: usize, count: usize, mut scaled: Values) -> Batch {
        let mut labels = scaled.split_off(self.model.inputs.len());
        for (values, label) in labels.iter_mut().zip(&self.model.labels) {
            if let Some(units) = self.fitted.output_affine(&label.port.name) {
                units.apply(values);
            }
        }
        let mut raw = Vec::new();
        for (index, (values, port)) in scaled.iter_mut().zip(&self.model.inputs).enumerate() {
            (count..rows).for_each(|_| values.extend_from_within(..port.size()));
            let Some(affine) = self.fitted.input_affine(index) else {
                raw.push(values.clone());
                continue;
            };
            // Raw values far from 0 are coarser, and both sides must see the same ones.
            let steps = affine.without_cancellation();
            steps.iter().rev().for_each(|step| step.undo(values));
            raw.push(values.clone());
            steps.iter().for_each(|step| step.apply(values));
        }
        Batch {
            count,
            scaled,
            raw,
            labels,
        }
    }
}

/// The lowest and highest value so far, at each place of an input.
struct Bounds(Vec<[f32; 2]>);

impl Bounds {
    fn new(size: usize) -> Self {
        Self(vec![[f32::INFINITY, f32::NEG_INFINITY]; size])
    }

    fn include(&mut self, samples: &[f32]) {
        for sample in samples.chunks(self.0.len()) {
            for ([low, high], &value) in self.0.iter_mut().zip(sample) {
                (*low, *high) = (low.min(value), high.max(value));
            }
        }
    }

    /// Whether a value lies outside by more than half the width.
    fn is_far_outside(&self, sample: &[f32]) -> bool {
        let mut places = self.0.iter().zip(sample);
        places.any(|([low, high], value)| (2.0 * value - low - high).abs() > 2.0 * (high - low))
    }
}
