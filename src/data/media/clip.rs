//! One WAV file as mono samples from -1 to 1, at the model's rate and length.

use std::f64::consts::PI;
use std::fs::File;
use std::io::{BufReader, Seek};
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use hound::{SampleFormat, WavReader, WavSpec};

/// The zero crossings on each side of the resampling filter.
const LOBES: f64 = 8.0;
const RATES: std::ops::RangeInclusive<u32> = 100..=768_000;
/// A recorder that writes to a pipe cannot go back to the header, and leaves this many bytes or more.
const UNKNOWN_LENGTH: u64 = 0x7fff_0000;

fn explain(error: hound::Error) -> anyhow::Error {
    match error {
        hound::Error::IoError(error) if error.raw_os_error().is_none() => {
            anyhow!("it is truncated")
        }
        hound::Error::Unsupported => anyhow!("it is compressed; save it as PCM or 32-bit float"),
        other => other.into(),
    }
}

/// The reader, and the number of values in all channels.
fn open(path: &Path) -> Result<(WavReader<BufReader<File>>, usize)> {
    let reader = WavReader::open(path).map_err(explain)?;
    let rate = reader.spec().sample_rate;
    ensure!(
        RATES.contains(&rate),
        "its sample rate is {rate} Hz, outside {RATES:?}"
    );
    let width = u64::from(reader.spec().bits_per_sample.div_ceil(8));
    let mut count = u64::from(reader.len());
    if count * width >= UNKNOWN_LENGTH {
        let mut file = WavReader::open(path)?.into_inner();
        count = count.min(
            path.metadata()?
                .len()
                .saturating_sub(file.stream_position()?)
                / width,
        );
    }
    ensure!(count > 0, "it holds no sound");
    Ok((reader, count as usize))
}

/// The clip's length in seconds, and its sample rate.
pub fn clip_length(path: &Path) -> Result<(f64, u32)> {
    let (reader, count) = open(path)?;
    let WavSpec {
        sample_rate,
        channels,
        ..
    } = reader.spec();
    Ok((
        count as f64 / f64::from(channels) / f64::from(sample_rate),
        sample_rate,
    ))
}

pub fn decode(path: &Path, rate: u32, length: usize) -> Result<Vec<f32>> {
    ensure!(RATES.contains(&rate), "it cannot be resampled to {rate} Hz");
    let (mut reader, count) = open(path)?;
    let spec = reader.spec();
    let (channels, step) = (
        usize::from(spec.channels),
        f64::from(spec.sample_rate) / f64::from(rate),
    );
    let needed = (length as f64 * step + LOBES * step.max(1.0)) as usize + 1;
    let full_scale = 2_f32.powi(i32::from(spec.bits_per_sample) - 1);
    let values: Box<dyn Iterator<Item = hound::Result<f32>>> = match spec.sample_format {
        SampleFormat::Float => Box::new(reader.samples()),
        SampleFormat::Int => Box::new(
            reader
                .samples::<i32>()
                .map(|value| Ok(value? as f32 / full_scale)),
        ),
    };
    let mut mono = Vec::new();
    for (index, value) in values
        .take(count.min(needed.saturating_mul(channels)))
        .enumerate()
    {
        let value = value.map_err(explain)?;
        ensure!(value.is_finite(), "it holds the value {value}");
        mono.resize(index / channels + 1, 0.0);
        mono[index / channels] += value / channels as f32;
    }
    if spec.sample_rate != rate {
        mono = resample(&mono, step, length);
    }
    mono.resize(length, 0.0);
    Ok(mono)
}

/// Reads `from` every `step` samples, at most `length` times, through a Hann-windowed sinc that
/// cuts off at the lower of the two Nyquist frequencies.
fn resample(from: &[f32], step: f64, length: usize) -> Vec<f32> {
    /// Table entries per zero crossing.
    const FINENESS: f64 = 512.0;
    let filter = |entry: usize| {
        let angle = (PI * entry as f64 / FINENESS).max(1e-9);
        (angle.sin() / angle * (0.5 + 0.5 * (angle / LOBES).cos())) as f32
    };
    let table: Vec<_> = (0..=(LOBES * FINENESS) as usize + 1).map(filter).collect();
    let stretch = step.max(1.0);
    let value = |index: usize| {
        let centre = index as f64 * step;
        let first = (centre - LOBES * stretch).ceil().max(0.0) as usize;
        let last = ((centre + LOBES * stretch) as usize).min(from.len() - 1);
        let tap = |at: usize| {
            from[at] * table[((at as f64 - centre).abs() * (FINENESS / stretch) + 0.5) as usize]
        };
        (first..=last).map(tap).sum::<f32>() / stretch as f32
    };
    let available = (from.len() as f64 / step).ceil() as usize;
    (0..length.min(available)).map(value).collect()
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
            let result = resample(&tone(440.0, rate, 4000), rate / 16_000.0, 1000);
            let errors = result.iter().zip(tone(440.0, 16_000.0, 1000)).skip(50);
            assert!(
                errors
                    .map(|(got, want)| (got - want).abs())
                    .all(|error| error < 0.005)
            );
        }
        let result = resample(&tone(13_000.0, 44_100.0, 4000), 44_100.0 / 16_000.0, 1000);
        assert!(result[50..].iter().all(|value| value.abs() < 0.005));
    }
}
