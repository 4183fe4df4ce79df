//! One file of sound as mono samples from -1 to 1, at the model's rate and length.

use std::f64::consts::PI;
use std::ops::Range;
use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use xxhash_rust::xxh3::Xxh3;

use super::RATES;
use super::sound::Sound;

/// The zero crossings on each side of the resampling filter.
const LOBES: f64 = 8.0;

/// The clip's length in seconds, and its sample rate.
pub fn clip_length(path: &Path) -> Result<(f64, u32)> {
    let sound = Sound::open(path)?;
    Ok((sound.frames as f64 / f64::from(sound.rate), sound.rate))
}

/// Reads a clip from its start, and holds little more of it than one window.
pub struct Clip {
    sound: Sound,
    rate: u32,
    /// The samples given so far.
    position: usize,
    /// The file's own samples, from number `origin` on.
    held: Vec<f32>,
    origin: usize,
    hash: Xxh3,
}

impl Clip {
    pub fn open(path: &Path, rate: u32) -> Result<Self> {
        ensure!(RATES.contains(&rate), "it cannot be resampled to {rate} Hz");
        let sound = Sound::open(path)?;
        Ok(Self {
            hash: Xxh3::with_seed(sound.rate.into()),
            sound,
            rate,
            position: 0,
            held: Vec::new(),
            origin: 0,
        })
    }

    /// Its samples at the model's rate: at least 1.
    pub fn len(&self) -> u64 {
        let scaled = u128::from(self.sound.frames) * u128::from(self.rate);
        ((scaled / u128::from(self.sound.rate)) as u64).max(1)
    }

    /// The next `length` samples, with zeros after the clip's end.
    pub fn next_window(&mut self, length: usize) -> Result<Vec<f32>> {
        let step = f64::from(self.sound.rate) / f64::from(self.rate);
        let reach = LOBES * step.max(1.0);
        let (start, end) = (self.position, self.position + length);
        let spent = ((start as f64 * step - reach) as usize - self.origin).min(self.held.len());
        self.held.drain(..spent);
        (self.origin, self.position) = (self.origin + spent, end);
        let needed = (end as f64 * step + reach) as usize + 1;
        while self.origin + self.held.len() < needed && self.read_more()? {}
        let wanted = start..end.min((self.sound.frames as f64 / step).ceil() as usize);
        let mut window = match self.sound.rate == self.rate {
            true => Vec::from_iter(wanted.map(|index| self.held[index - self.origin])),
            false => resample(&self.held, self.origin, step, wanted),
        };
        window.resize(length, 0.0);
        Ok(window)
    }

    /// A hash of all its samples at its own rate.
    pub fn identity(mut self) -> Result<u64> {
        while self.read_more()? {
            self.held.clear();
        }
        Ok(self.hash.digest())
    }

    fn read_more(&mut self) -> Result<bool> {
        let before = self.held.len();
        let more = self.sound.read_into(&mut self.held)?;
        self.hash.update(bytemuck::cast_slice(&self.held[before..]));
        Ok(more)
    }
}

/// Reads a signal at these multiples of `step`, through a Hann-windowed sinc that cuts off at the
/// lower of the two Nyquist frequencies. `from` starts at its sample number `origin`.
fn resample(from: &[f32], origin: usize, step: f64, multiples: Range<usize>) -> Vec<f32> {
    /// Table entries per zero crossing.
    const FINENESS: f64 = 512.0;
    static TABLE: LazyLock<Vec<f32>> = LazyLock::new(|| {
        let filter = |entry: usize| {
            let angle = (PI * entry as f64 / FINENESS).max(1e-9);
            (angle.sin() / angle * (0.5 + 0.5 * (angle / LOBES).cos())) as f32
        };
        (0..=(LOBES * FINENESS) as usize + 1).map(filter).collect()
    });
    let (table, stretch) = (&*TABLE, step.max(1.0));
    let value = |index: usize| {
        let centre = index as f64 * step;
        let first = (centre - LOBES * stretch).ceil().max(0.0) as usize;
        let last = ((centre + LOBES * stretch) as usize).min(origin + from.len() - 1);
        let tap = |at: usize| {
            let distance = (at as f64 - centre).abs();
            from[at - origin] * table[(distance * (FINENESS / stretch) + 0.5) as usize]
        };
        (first..=last).map(tap).sum::<f32>() / stretch as f32
    };
    multiples.map(value).collect()
}

#[cfg(test)]
mod tests {
    use super::{PI, resample};

    fn tone(hertz: f64, rate: f64, length: usize) -> Vec<f32> {
        (0..length)
            .map(|index| (2.0 * PI * hertz * index as f64 / rate).sin() as f32)
            .collect()
    }

    #[test]
    fn resampling_keeps_a_low_tone_and_removes_one_that_would_alias() {
        for rate in [8000.0, 22_050.0, 44_100.0] {
            let result = resample(&tone(440.0, rate, 4000), 0, rate / 16_000.0, 0..1000);
            let errors = result.iter().zip(tone(440.0, 16_000.0, 1000)).skip(50);
            assert!(
                errors
                    .map(|(got, want)| (got - want).abs())
                    .all(|error| error < 0.005)
            );
        }
        let result = resample(
            &tone(13_000.0, 44_100.0, 4000),
            0,
            44_100.0 / 16_000.0,
            0..1000,
        );
        assert!(result[50..].iter().all(|value| value.abs() < 0.005));
    }
}
