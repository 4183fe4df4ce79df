//! What an exported model carries of that which was fitted.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use super::csv::holds_logs;
use super::media::{Listing, is_media};
use super::{Affine, Fitted};
use crate::formats::Port;

/// A shorter row is less than a quarter of a second at 16 kHz, and so no sound but features of it.
const FEWEST_SOUND_SAMPLES: usize = 4000;

impl Fitted {
    /// What an app must feed this input, before any scaling.
    pub fn describe_input(&self, input: usize, port: &Port) -> Option<String> {
        match (&self.table, &self.media) {
            (Some(_), _) => self.without_scaling().table?.describe_input(input, port),
            (_, Some(media)) => Some(media.describe(port)),
            _ => self.text.as_ref().map(|text| text.describe(port.size())),
        }
    }

    /// For an exported model, whose graph does the scaling.
    pub fn without_scaling(&self) -> Self {
        let mut fitted = self.clone();
        // Padding is 0 after scaling, so the table has to know what that is before it.
        if let Some(table) = &mut fitted.table {
            table.pad_for(&self.scaling);
        }
        (fitted.holdout, fitted.list) = (None, None);
        fitted.scaling.clear();
        fitted
            .outputs
            .values_mut()
            .for_each(|output| output.units = None);
        fitted
    }

    /// Ids are often personal data, such as addresses, and an exported model is shipped.
    pub fn without_ids(mut self) -> Self {
        self.table.iter_mut().for_each(|table| table.forget_ids());
        self
    }

    /// The text of a JSON file with the id of each value of each column of ids, if there is one.
    pub fn id_lists(&self) -> Option<String> {
        let lists = self.table.as_ref()?.id_lists();
        (!lists.is_empty()).then(|| format!("{:#}\n", serde_json::Value::Object(lists)))
    }

    /// Stands for `id_lists` in a file that is handed on without them.
    pub fn ids_checksum(&self) -> Option<u32> {
        self.id_lists().map(|text| crc32fast::hash(text.as_bytes()))
    }

    /// Takes back what `id_lists` gave.
    pub fn restore_ids(&mut self, text: &str) -> Result<()> {
        let table = self.table.as_mut().context("the model has no ids")?;
        table.restore_ids(serde_json::from_str(text)?)
    }

    /// Refuses pictures and clips where `port` takes a table's row, or features of a sound.
    pub fn check_media(&self, paths: &[PathBuf], port: &Port) -> Result<()> {
        let media = paths
            .iter()
            .filter(|path| path.is_dir() && !holds_logs(path) || is_media(path));
        let media = Vec::from_iter(media.cloned());
        if self.media.is_some() || media.is_empty() {
            return Ok(());
        }
        let listing = Listing::of_paths(&media)?;
        let (first, name, size) = (listing.path(0)?, &port.name, port.size());
        let takes_sound = port.shape.contains(&size) && size >= FEWEST_SOUND_SAMPLES;
        if self.table.is_some() {
            bail!(
                "{} is {}, and the model takes the features in a table's columns; give it a .csv",
                first.display(),
                if listing.are_clips {
                    "sound"
                } else {
                    "an image"
                }
            );
        } else if listing.are_clips && !takes_sound {
            bail!(
                "{} is sound, and the input `{name}` takes {size} features, such as a spectrogram \
                 or MFCCs\nhelp: compute them as the model's training did, and save them as .npy",
                first.display()
            );
        }
        Ok(())
    }
}

impl Affine {
    /// The same map in two steps, the first of which only moves values that are far from 0 to it.
    /// Scaled first, they would lose their last digits.
    pub fn without_cancellation(&self) -> [Self; 2] {
        /// Up to this offset, scaled values are rounded by less than 1e-5.
        const HARMLESS: f32 = 64.0;
        let (mut centring, mut rest) = (self.clone(), self.clone());
        centring.scale.fill(1.0);
        let places = centring.offset.iter_mut().zip(&mut rest.offset);
        for ((shift, offset), &scale) in places.zip(&self.scale) {
            let is_far = offset.abs() > HARMLESS && (*offset / scale).is_finite();
            *shift = if is_far { *offset / scale } else { 0.0 };
            *offset = (f64::from(*offset) - f64::from(*shift) * f64::from(scale)) as f32;
        }
        [centring, rest]
    }

    /// The opposite of `apply`. What a scale of 0 has erased becomes 0.
    pub fn undo(&self, values: &mut [f32]) {
        let mut inverse = self.inverse();
        let numbers = inverse.scale.iter_mut().chain(&mut inverse.offset);
        numbers
            .filter(|it| !it.is_finite())
            .for_each(|it| *it = 0.0);
        inverse.apply(values);
    }
}
