//! A training, validation or test set: samples, and how they are prepared for the model.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, bail, ensure};

use super::augment::{Augmentation, Disturbance};
use super::fitted::Fitted;
use super::keys::EVERY_SET;
use super::lengths::{Length, Lengths};
use super::ports::{Ports, class_number, class_of, describe};
use super::scaling::Affine;
use super::source::Source;
use super::stretch::Stretch;
use super::watch::Watch;
use crate::config::Properties;

#[derive(Clone)]
pub struct Set {
    pub(super) source: Arc<dyn Source>,
    pub(super) ports: Arc<Ports>,
    /// By port, from the source's values to the model's.
    pub(super) scaling: Arc<[Option<Affine>]>,
    pub(super) augmentation: Option<Augmentation>,
    pub(super) disturbance: Option<Arc<Disturbance>>,
    pub(super) shuffle: bool,
    pub(super) drop_last: bool,
    /// 0 for samples that are in memory already.
    pub(super) buffer_size: usize,
    pub(super) checksum: u32,
    /// The labels whose every row is one class, or padding.
    pub(super) one_hot: Arc<[usize]>,
    /// Those of them that loaders give as a number for each row, with −1 for padding.
    pub class_labels: Arc<[usize]>,
    pub(super) watch: Arc<Mutex<Watch>>,
    /// For a model of text.
    pub(super) lengths: Option<Arc<Lengths>>,
}

impl Set {
    /// Reads every sample, so that bad data is met now and not an hour into training.
    pub(super) fn checked(source: Arc<dyn Source>, ports: &Ports, fitted: &Fitted) -> Result<Self> {
        let inputs = (0..ports.inputs.len()).map(|input| fitted.input_affine(input).cloned());
        let units = ports
            .label_ports()
            .map(|port| fitted.output_affine(&port.name));
        let scaling: Arc<[_]> = inputs
            .chain(units.map(|units| units.map(Affine::inverse)))
            .collect();
        for (port, affine) in ports.all().zip(&*scaling) {
            if affine.as_ref().is_some_and(|affine| !affine.fits(port)) {
                bail!(
                    "the weights were trained on data of another shape than {}",
                    describe(port)
                );
            }
        }
        let mut checksum = crc32fast::Hasher::new();
        let (mut one_hot, mut lengths) = (
            Vec::from_iter(ports.class_labels()),
            ports.tokens.map(Lengths::new),
        );
        for_each_sample(&*source, ports, |index, sample| {
            lengths
                .iter_mut()
                .try_for_each(|it| it.add(&*source, ports, sample))?;
            one_hot.retain(|&label| {
                ports
                    .label_rows(sample, label)
                    .all(|row| class_number(row).is_some())
            });
            checksum.update(bytemuck::cast_slice(sample));
            check_finite(&*source, ports, &scaling, index, sample)
        })?;
        Ok(Self {
            source,
            ports: Arc::new(ports.clone()),
            scaling,
            augmentation: None,
            disturbance: None,
            shuffle: false,
            drop_last: false,
            buffer_size: 1,
            checksum: checksum.finalize(),
            one_hot: one_hot.into(),
            class_labels: Arc::default(),
            watch: Arc::default(),
            lengths: lengths.map(Arc::new),
        })
    }

    pub(super) fn with_keys(self, keys: &Properties, watch: Watch) -> Self {
        Self {
            watch: Arc::new(watch.into()),
            shuffle: keys.get(EVERY_SET.shuffle),
            drop_last: keys.get(EVERY_SET.drop_last),
            buffer_size: keys.get(EVERY_SET.buffer_size),
            ..self
        }
    }

    /// Gives its loaders `class_labels`. One that augmentation moves may be blended, and stays in rows.
    pub fn with_class_numbers(&self) -> Self {
        let port = |label: usize| self.ports.inputs.len() + label;
        let stays = |&label: &usize| {
            !self
                .augmentation
                .as_ref()
                .is_some_and(|it| it.moves(port(label)))
        };
        Self {
            class_labels: self.one_hot.iter().copied().filter(stays).collect(),
            ..self.clone()
        }
    }

    /// For each port, the values that a loader gives of one sample, and of how many it makes each.
    pub(super) fn slots(&self) -> impl Iterator<Item = [usize; 2]> {
        self.ports.all().enumerate().map(|(slot, port)| {
            let label = slot.checked_sub(self.ports.inputs.len());
            let width = label
                .filter(|it| self.class_labels.contains(it))
                .map_or(1, |_| port.shape[2]);
            [port.size() / width, width]
        })
    }

    /// The lengths to compile programs for, the longest first.
    pub fn buckets(&self, batch: usize) -> Vec<Length> {
        self.lengths
            .as_ref()
            .map_or(vec![None], |it| it.buckets(batch))
    }

    /// At least 1.
    pub fn len(&self) -> usize {
        self.source.len()
    }

    /// Where the sample came from, such as `photo.jpg` or `new.csv:12`.
    pub fn name(&self, index: usize) -> Result<String> {
        self.source.name(index)
    }

    /// For each input and then each label, its values in their own units.
    #[cfg_attr(not(feature = "reports"), allow(dead_code))]
    pub fn sample(&self, index: usize) -> Result<Vec<Vec<f32>>> {
        let mut sample = vec![0.0; self.ports.sample_size()];
        self.source.read(index, &mut sample, &mut Vec::new())?;
        Ok(self.ports.cut(&sample).map(<[f32]>::to_vec).collect())
    }

    pub fn stretch(&self, index: usize) -> Result<Option<Stretch>> {
        self.source.stretch(index)
    }

    /// Visits each sample's inputs and one of its labels, in their own units.
    pub fn for_each_labelled(
        &self,
        label: usize,
        mut visit: impl FnMut(&[f32], &[f32]),
    ) -> Result<()> {
        for_each_sample(&*self.source, &self.ports, |_, sample| {
            let values = self.ports.cut(sample).nth(self.ports.inputs.len() + label);
            visit(
                &sample[..self.ports.input_size()],
                values.unwrap_or_default(),
            );
            Ok(())
        })
    }

    /// Text that changes if any sample does.
    pub fn fingerprint(&self) -> String {
        format!("{} samples, checksum {:08x}", self.len(), self.checksum)
    }

    /// Refuses if the samples are no longer those that were checked at the start.
    pub fn check_unchanged(&self) -> Result<()> {
        let mut watch = self.watch.lock().unwrap_or_else(PoisonError::into_inner);
        let mut now = watch.clone();
        let touched = now.touched();
        if touched.is_empty() {
            return Ok(());
        }
        self.source.drop_read_ahead();
        let mut checksum = crc32fast::Hasher::new();
        let read = for_each_sample(&*self.source, &self.ports, |_, sample| {
            checksum.update(bytemuck::cast_slice(sample));
            Ok(())
        });
        ensure!(
            read.is_ok() && checksum.finalize() == self.checksum,
            "{} was rewritten while it was being read, so nothing that came of it since is kept\n\
             help: restore it and use --resume, or start again on the new data",
            touched.join(" or ")
        );
        *watch = now;
        Ok(())
    }

    /// How often each class is the answer, over the rows of this label. A label of one value has
    /// two classes, no and yes.
    pub fn class_counts(&self, label: usize) -> Result<Vec<u64>> {
        let classes = self.ports.labels[label].0.shape[2];
        let mut counts = vec![0; classes.max(2)];
        for_each_sample(&*self.source, &self.ports, |_, sample| {
            self.ports
                .label_rows(sample, label)
                // A row of zeros is padding.
                .filter(|row| classes == 1 || row.iter().any(|&value| value != 0.0))
                .for_each(|row| counts[class_of(row)] += 1);
            Ok(())
        })?;
        if let Some((class, share)) = self
            .disturbance
            .as_ref()
            .and_then(|it| it.silence)
            .filter(|_| label == 0)
        {
            counts[class] += (share * self.len() as f32) as u64;
        }
        Ok(counts)
    }

    /// The samples that one epoch trains on.
    pub(super) fn training_len(&self, batch: usize) -> usize {
        match self.drop_last && self.len() > batch {
            true => self.len() - self.len() % batch,
            false => self.len(),
        }
    }

    pub fn training_batches(&self, batch: usize) -> usize {
        self.training_len(batch).div_ceil(batch)
    }

    /// The sizes that an epoch's batches come in, largest first.
    pub fn training_rows(&self, batch: usize) -> Vec<usize> {
        let len = self.training_len(batch);
        let sizes = [if len >= batch { batch } else { 0 }, len % batch];
        sizes.into_iter().filter(|&rows| rows > 0).collect()
    }
}

/// Visits the samples in order, as the source holds them.
pub fn for_each_sample(
    source: &dyn Source,
    ports: &Ports,
    mut visit: impl FnMut(usize, &[f32]) -> Result<()>,
) -> Result<()> {
    let (mut sample, mut scratch) = (vec![0.0; ports.sample_size()], Vec::new());
    (0..source.len()).try_for_each(|index| {
        source.read(index, &mut sample, &mut scratch)?;
        visit(index, &sample)
    })
}

fn check_finite(
    source: &dyn Source,
    ports: &Ports,
    scaling: &[Option<Affine>],
    index: usize,
    sample: &[f32],
) -> Result<()> {
    // A fold, unlike `all`, is vectorized.
    if sample
        .iter()
        .fold(true, |finite, value| finite & value.is_finite())
    {
        return Ok(());
    }
    let inputs = ports.inputs.len();
    for (slot, (port, values)) in ports.all().zip(ports.cut(sample)).enumerate() {
        // An attention mask, which is an input beside others, hides a position with minus infinity.
        let may_be_mask = inputs > 1 && slot < inputs && scaling[slot].is_none();
        let is_bad = |value: &f32| match *value {
            f32::NEG_INFINITY => !may_be_mask,
            value => value.is_infinite() || value.is_nan() && !source.is_padded(),
        };

        if let Some(place) = values.iter().position(is_bad) {
            bail!(
                "{}: value {} of {} is {}; data must be finite numbers",
                source.name(index)?,
                place + 1,
                describe(port),
                values[place]
            );
        }
    }
    Ok(())
}
