//! The log-mel spectrogram of sound: as ops, and as the tables that its C form needs.

use std::f64::consts::TAU;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::ir::{Builder, Id, Unary, Window};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mel {
    /// The length of the input.
    pub samples: usize,
    pub sample_rate: usize,
    pub window: usize,
    pub hop: usize,
    pub bands: usize,
    /// Where the first band starts and the last ends, in Hz.
    pub frequencies: [f64; 2],
    pub epsilon: f32,
}

impl Mel {
    pub fn frames(&self) -> usize {
        (self.samples - self.window) / self.hop + 1
    }

    /// The bins of the spectrum that some band reads.
    pub fn bins(&self) -> usize {
        self.bin_of(self.frequencies[1]) as usize + 1
    }

    fn bin_of(&self, hertz: f64) -> f64 {
        hertz * self.window as f64 / self.sample_rate as f64
    }

    /// In bins. Each band is a triangle, which rises from the peak before its own and falls to the one after.
    pub fn peaks(&self) -> Vec<f64> {
        // The mel scale is this logarithm times a constant, which even spacing does not depend on.
        let [low, high] = self.frequencies.map(|hertz| (hertz / 700.0).ln_1p());
        let mel = |index: usize| low + (high - low) * index as f64 / (self.bands + 1) as f64;
        let peaks = (0..self.bands + 2).map(|index| self.bin_of(700.0 * mel(index).exp_m1()));
        peaks.collect()
    }

    /// Each band's weight for each bin.
    pub fn weights(&self) -> impl Fn(usize, usize) -> f32 + use<> {
        let peaks = self.peaks();
        move |band, bin| {
            let [below, peak, above] = [0, 1, 2].map(|offset| peaks[band + offset]);
            let rising = (bin as f64 - below) / (peak - below);
            rising.min((above - bin as f64) / (above - peak)).max(0.0) as f32
        }
    }

    /// Whether it can be computed. One that comes from a file may be damaged.
    pub fn is_sound(&self) -> bool {
        (2..=self.samples.min(8192)).contains(&self.window)
            && self.samples <= i32::MAX as usize
            && self.hop > 0
            && (1..=4096).contains(&self.bands)
            && self.sample_rate > 0
            && (0.0..=self.sample_rate as f64 / 2.0).contains(&self.frequencies[1])
    }

    /// From `[rows, samples]`, in any shape, to `[rows, 1, frames, bands]`.
    pub fn apply(&self, ops: &mut Builder, sound: Id) -> Result<Id> {
        let (bins, weight) = (self.bins(), self.weights());
        ensure!(
            2 * bins * self.window.max(self.bands) <= 1 << 26,
            "a window of {} samples needs a table of more than 2^26 values",
            self.window
        );
        let spectrum = self.spectrum(ops, sound)?;
        let squares = ops.mul(spectrum, spectrum)?;
        // A bin's power is the sum of its two squares, so both take the bin's weight.
        let filters =
            (0..2 * bins * self.bands).map(|at| weight(at % self.bands, at / self.bands / 2));
        let filters = ops.constant(Vec::from_iter(filters), &[2 * bins, self.bands])?;
        let power = ops.matmul(squares, filters)?;
        let power = ops.offset(power, self.epsilon)?;
        ops.unary(Unary::Log, power)
    }

    /// `[rows, 1, frames, 2 · bins]`: each frame's Fourier transform, as a convolution with the real and
    /// imaginary part of each bin. TFLite has no Fourier transform that does not need complex tensors.
    fn spectrum(&self, ops: &mut Builder, sound: Id) -> Result<Id> {
        let (rows, parts, &Self { window, hop, .. }) = (ops.shape(sound)[0], 2 * self.bins(), self);
        let basis = (0..window * parts).map(|at| {
            let (time, part) = (at / parts, at % parts);
            let hann = 0.5 - 0.5 * (TAU * time as f64 / window as f64).cos();
            let angle = TAU * (time * (part / 2)) as f64 / window as f64;
            (hann
                * if part % 2 == 0 {
                    angle.cos()
                } else {
                    angle.sin()
                }) as f32
        });
        // Blocks of samples serve as channels, which convolution kernels handle best.
        let divides = |&block: &usize| window.is_multiple_of(block) && hop.is_multiple_of(block);
        let block = (1..=window).rfind(divides).unwrap_or(1);
        let used = window + (self.frames() - 1) * hop;
        let filter = ops.constant(Vec::from_iter(basis), &[1, window / block, block, parts])?;
        let samples = ops.reshape(sound, &[rows, self.samples])?;
        let samples = ops.slice(samples, 1, 0, used)?;
        let blocks = ops.reshape(samples, &[rows, 1, used / block, block])?;
        let frames = Window {
            size: [1, window / block],
            stride: [1, hop.min(used) / block],
            dilation: [1; 2],
            pad_before: [0; 2],
            pad_after: [0; 2],
        };
        ops.conv(blocks, filter, frames, 1)
    }
}
