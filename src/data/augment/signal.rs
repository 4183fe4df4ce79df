//! What differs from one recording of a thing to the next: loudness, noise, and how a sensor is worn.

use std::sync::Arc;

use anyhow::{Result, bail};
use fastrand::Rng;

use crate::config::{Properties, Property};
use crate::data::fitted::Fitted;
use crate::data::keys::TRAINING_SET;
use crate::data::media::{Media, is_silence, read_backgrounds};
use crate::data::ports::{Ports, write_class};
use crate::data::scaling::Affine;
use crate::data::storage::Storage;

const OF_SOUND: [&Property; 2] = [&TRAINING_SET.noise.property, &TRAINING_SET.silence.property];
const OF_SENSORS: [&Property; 2] = [&TRAINING_SET.gain.property, &TRAINING_SET.tilt.property];
/// The share of clips that get noise.
const NOISY_SHARE: f32 = 0.7;
/// The noise of a silent clip, in decibels below full scale.
const SILENT_LEVELS: [f32; 2] = [-90.0, -15.0];

/// It acts on the first input. Ranges are in decibels.
pub struct Disturbance {
    gain: Option<[f32; 2]>,
    noise: Option<[f32; 2]>,
    backgrounds: Option<Storage>,
    /// Its class and its share.
    pub silence: Option<(usize, f32)>,
    /// In radians.
    tilt: f32,
    /// Of a log, the places of each column's values. Sound has none.
    columns: Vec<Vec<usize>>,
    /// The first of each three columns that are a sensor's x, y and z.
    sensors: Vec<usize>,
}

/// The first of each three names that differ only in an `x`, a `y` and a `z`.
pub fn axes_of_sensors(names: &[&str]) -> Vec<usize> {
    let names = Vec::from_iter(names.iter().map(|name| name.to_lowercase()));
    let are_axes = |&first: &usize| {
        let x = &names[first];
        let with = |at: usize, axis| format!("{}{axis}{}", &x[..at], &x[at + 1..]);
        x.match_indices('x')
            .any(|(at, _)| [with(at, 'y'), with(at, 'z')] == names[first + 1..first + 3])
    };
    (0..names.len().saturating_sub(2))
        .filter(are_axes)
        .collect()
}

impl Disturbance {
    pub fn is_asked_for(keys: &Properties) -> bool {
        OF_SOUND
            .iter()
            .chain(&OF_SENSORS)
            .any(|key| keys.is_set(key))
    }

    /// For the training set. `None` if its section asks for none.
    pub fn new(keys: &Properties, ports: &Ports, fitted: &Fitted) -> Result<Option<Arc<Self>>> {
        if !Self::is_asked_for(keys) {
            return Ok(None);
        }
        let rate = match fitted.media {
            Some(Media::Clips { sample_rate }) => Some(sample_rate),
            _ => ports.sample_rates.first().map(|(_, rate)| *rate),
        };
        let log = fitted
            .table
            .as_ref()
            .filter(|it| rate.is_none() && it.is_series() && !it.has_codes(0));
        let (names, columns): (Vec<_>, Vec<_>) =
            log.map_or(Vec::new(), |it| it.series()).into_iter().unzip();
        let sensors = axes_of_sensors(&names);
        let classes = ports
            .label_ports()
            .next()
            .and_then(|port| fitted.classes(&port.name));
        let silent_class = classes.and_then(|names| names.iter().position(|name| is_silence(name)));
        for (key, applies, needed) in [
            (OF_SOUND[0], rate.is_some(), "sound"),
            (
                OF_SOUND[1],
                rate.is_some() && silent_class.is_some(),
                "sound in class folders, or weights that have a class for it",
            ),
            (
                OF_SENSORS[0],
                rate.is_some() || log.is_some(),
                "sound, or windows or recordings of numbers",
            ),
            (
                OF_SENSORS[1],
                !sensors.is_empty(),
                "windows or recordings of numbers, with three columns in a row such as ax, ay and az",
            ),
        ] {
            if keys.is_set(key) && !applies {
                bail!(keys.error(key, format!("`{key}` needs {needed}")));
            }
        }
        let path = keys.get(TRAINING_SET.noise_path).zip(rate);
        Ok(Some(Arc::new(Self {
            gain: keys.get(TRAINING_SET.gain).try_into().ok(),
            noise: keys.get(TRAINING_SET.noise).try_into().ok(),
            backgrounds: path
                .map(|(path, rate)| read_backgrounds(path, rate, ports.inputs[0].size()))
                .transpose()?,
            silence: silent_class.zip(keys.get(TRAINING_SET.silence)),
            tilt: keys.get(TRAINING_SET.tilt).unwrap_or(0.0).to_radians(),
            columns,
            sensors,
        })))
    }

    pub fn draw(&self, seed: u64) -> Draw<'_> {
        let mut random = Rng::with_seed(seed);
        let silent_class = self
            .silence
            .filter(|&(_, share)| random.f32() < share)
            .map(|it| it.0);
        Draw {
            of: self,
            random,
            silent_class,
        }
    }
}

/// What happens to one sample.
pub struct Draw<'a> {
    of: &'a Disturbance,
    random: Rng,
    silent_class: Option<usize>,
}

impl Draw<'_> {
    /// On the whole sample, as its source gives it.
    pub fn before_moving(&mut self, sample: &mut [f32], input_size: usize) {
        if let Some(class) = self.silent_class {
            let (input, label) = sample.split_at_mut(input_size);
            input.fill(0.0);
            write_class(class, label);
        }
        if self.of.tilt > 0.0 {
            self.tilt(sample);
        }
    }

    /// Turns all sensors alike, about each axis in turn. Most samples turn only a little, since some classes
    /// differ in nothing but an angle.
    fn tilt(&mut self, values: &mut [f32]) {
        let most = self.of.tilt * self.random.f32();
        for axis in 0..3 {
            let (sine, cosine) = (most * (2.0 * self.random.f32() - 1.0)).sin_cos();
            for first in &self.of.sensors {
                let [along, across] = [axis, (axis + 1) % 3].map(|it| &self.of.columns[first + it]);
                for (&a, &b) in along.iter().zip(across) {
                    (values[a], values[b]) = (
                        cosine * values[a] - sine * values[b],
                        sine * values[a] + cosine * values[b],
                    );
                }
            }
        }
    }

    /// Disturbs the first input, and gives it its scaling.
    pub fn scale(
        &mut self,
        values: &mut [f32],
        affine: Option<&Affine>,
        scratch: &mut Vec<f32>,
    ) -> Result<()> {
        if self.of.columns.is_empty() {
            self.disturb_sound(values, scratch)?;
        }
        affine.inspect(|it| it.apply(values));
        // A standardized column swings about its mean, however far from 0 that is.
        for places in &self.of.columns {
            let gain = self.factor(self.of.gain);
            places.iter().for_each(|&place| values[place] *= gain);
        }
        Ok(())
    }

    fn factor(&mut self, decibels: Option<[f32; 2]>) -> f32 {
        decibels.map_or(1.0, |[low, high]| {
            10_f32.powf((low + (high - low) * self.random.f32()) / 20.0)
        })
    }

    fn disturb_sound(&mut self, values: &mut [f32], noise: &mut Vec<f32>) -> Result<()> {
        let gain = self.factor(self.of.gain);
        values.iter_mut().for_each(|value| *value *= gain);
        // A short clip is padded with one value, and so is what a shift moves in.
        let (first, last) = (values[0], values[values.len() - 1]);
        let start = values.iter().position(|&it| it != first).unwrap_or(0);
        let end = values
            .iter()
            .rposition(|&it| it != last)
            .map_or(0, |it| it + 1);
        let (level, heard) = match self.silent_class {
            _ if self.random.f32() > NOISY_SHARE => return Ok(()),
            Some(_) => (
                self.factor(Some(SILENT_LEVELS)),
                0..self.random.usize(1..=values.len()),
            ),
            None if self.of.noise.is_none() || start >= end => return Ok(()),
            None => (
                loudness(&values[start..end]) / self.factor(self.of.noise),
                start..end,
            ),
        };
        // A microphone's noise goes on after the sound, while a file's ends with it.
        let noisy = if self.random.bool() {
            &mut values[heard]
        } else {
            values
        };
        noise.resize(noisy.len(), 0.0);
        self.fill_with_noise(noise)?;
        let factor = level / loudness(noise).max(1e-9);
        for (value, noise) in noisy.iter_mut().zip(noise) {
            *value = (*value + factor * *noise).clamp(-1.0, 1.0);
        }
        Ok(())
    }

    /// Some of the backgrounds, or anything from a hiss to a rumble.
    fn fill_with_noise(&mut self, noise: &mut [f32]) -> Result<()> {
        if let Some(backgrounds) = self.of.backgrounds.as_ref().filter(|_| self.random.bool()) {
            let start = self
                .random
                .u64(..=backgrounds.len() / 4 - noise.len() as u64);
            return backgrounds.read(4 * start, noise);
        }
        let (memory, mut last) = ((2.0 * self.random.f32() - 1.0).clamp(0.0, 0.98).sqrt(), 0.0);
        for value in noise {
            last = memory * last + self.random.f32() - 0.5;
            *value = last;
        }
        Ok(())
    }
}

/// The root of the mean square.
fn loudness(values: &[f32]) -> f32 {
    (values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32).sqrt()
}
