//! Sound features as ordinary ops, so that an exported model takes raw samples.

use std::f64::consts::TAU;

use anyhow::{Result, bail, ensure};

use super::{Context, LayerType, Order, Tensor, spell};
use crate::config::keys;
use crate::ir::{Id, Unary, Window};

keys! { pub LOG_MEL:
    /// Samples per second of the input.
    sample_rate: usize = Positive, default("16000");
    /// Samples in a frame, which is Hann-windowed.
    window: usize = Between(2, 8192), default("400");
    /// Samples from one frame to the next.
    hop: usize = Positive, default("160");
    /// Triangular filters, evenly spaced on the HTK mel scale.
    bands: usize = Between(1, 4096), default("40");
    /// Where the first band starts, in Hz.
    min_frequency: f64 = NonNegative, default("20");
    /// Where the last band ends, in Hz; by default half the sample rate.
    max_frequency: Option<f64> = AboveZero;
    /// Added to each band's power before the natural logarithm.
    epsilon: f32 = AboveZero, default("1e-3");
    /// Give bands:1:frames, for conv1d, and not 1:frames:bands.
    bands_as_channels: bool = Bool, default("false");
}

pub const TYPES: &[LayerType] = &[LayerType::new(
    "log_mel",
    "The log-mel spectrogram, 1:frames:bands, of sound, 1:1:samples. It has no weights.",
    &[LOG_MEL.table],
    log_mel,
)];

fn log_mel(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let sound = &inputs[0];
    let (size, found) = (sound.size(), spell(sound.shape));
    ensure!(
        sound.shape.contains(&size),
        "its input must be a row of samples, 1:1:N, but is {found}"
    );
    let window: usize = cx.keys.get(LOG_MEL.window);
    if window > size {
        bail!(cx.error(
            LOG_MEL.window,
            format!("a window of {window} samples is longer than the input, {found}")
        ));
    }
    let bands = Bands::of_keys(cx)?;
    let spectrum = spectrum(cx, sound, bands.bins)?;
    let squares = cx.ops.mul(spectrum, spectrum)?;
    // A bin's power is the sum of its two squares, so both take the bin's weight.
    let filters = cx.table([2 * bands.bins, bands.count()], |part, band| {
        bands.weight(band, part / 2)
    })?;
    let power = cx.ops.matmul(squares, filters)?;
    let power = cx.ops.offset(power, cx.keys.get(LOG_MEL.epsilon))?;
    let features = cx.ops.unary(Unary::Log, power)?;
    let as_channels = cx.keys.get(LOG_MEL.bands_as_channels);
    cx.output(
        features,
        if as_channels {
            Order::CHANNELS_LAST
        } else {
            Order::PLANAR
        },
    )
}

/// `[rows, 1, frames, 2 · bins]`: each frame's Fourier transform, as a convolution with the real and
/// imaginary part of each bin. TFLite has no Fourier transform that does not need complex tensors.
fn spectrum(cx: &mut Context, sound: &Tensor, bins: usize) -> Result<Id> {
    let [window, hop]: [usize; 2] = [LOG_MEL.window, LOG_MEL.hop].map(|key| cx.keys.get(key));
    let basis = cx.table([window, 2 * bins], |time, part| {
        let hann = 0.5 - 0.5 * (TAU * time as f64 / window as f64).cos();
        let angle = TAU * (time * (part / 2)) as f64 / window as f64;
        (hann
            * if part % 2 == 0 {
                angle.cos()
            } else {
                angle.sin()
            }) as f32
    })?;
    // Blocks of samples serve as channels, which convolution kernels handle best.
    let divides = |&block: &usize| window.is_multiple_of(block) && hop.is_multiple_of(block);
    let block = (1..=window).rfind(divides).unwrap_or(1);
    let used = window + (sound.size() - window) / hop * hop;
    let samples = cx.ops.reshape(sound.id, &[cx.rows, sound.size()])?;
    let samples = cx.ops.slice(samples, 1, 0, used)?;
    let blocks = cx
        .ops
        .reshape(samples, &[cx.rows, 1, used / block, block])?;
    let filter = cx
        .ops
        .reshape(basis, &[1, window / block, block, 2 * bins])?;
    let frames = Window {
        size: [1, window / block],
        stride: [1, hop.min(used) / block],
        dilation: [1; 2],
        pad_before: [0; 2],
        pad_after: [0; 2],
    };
    cx.ops.conv(blocks, filter, frames, 1)
}

/// Triangular filters, each rising from its lower neighbour's peak and falling to its upper one's.
struct Bands {
    /// In bins of the spectrum.
    peaks: Vec<f64>,
    /// The bins that some band reads.
    bins: usize,
}

impl Bands {
    fn of_keys(cx: &Context) -> Result<Self> {
        let [rate, window, count]: [usize; 3] =
            [LOG_MEL.sample_rate, LOG_MEL.window, LOG_MEL.bands].map(|key| cx.keys.get(key));
        let nyquist = rate as f64 / 2.0;
        let lowest: f64 = cx.keys.get(LOG_MEL.min_frequency);
        let highest = cx.keys.get(LOG_MEL.max_frequency).unwrap_or(nyquist);
        if highest > nyquist {
            bail!(cx.error(
                LOG_MEL.max_frequency,
                format!("sound at {rate} Hz holds nothing above {nyquist} Hz")
            ));
        }
        if lowest >= highest {
            bail!(cx.error(
                LOG_MEL.min_frequency,
                format!("it must be below the highest frequency, {highest} Hz")
            ));
        }
        // The mel scale is this logarithm times a constant, which even spacing does not depend on.
        let [low, high] = [lowest, highest].map(|hertz| (hertz / 700.0).ln_1p());
        let bin = |hertz: f64| hertz * window as f64 / rate as f64;
        let peak = |index: usize| {
            bin(700.0 * (low + (high - low) * index as f64 / (count + 1) as f64).exp_m1())
        };
        let bands = Self {
            peaks: (0..count + 2).map(peak).collect(),
            bins: bin(highest) as usize + 1,
        };
        let is_empty = |band| (0..bands.bins).all(|bin| bands.weight(band, bin) == 0.0);
        if (0..count).any(is_empty) {
            let message = format!(
                "of {count} bands, some fall between the frequencies that a window of \
                 {window} samples tells apart"
            );
            bail!(
                cx.keys
                    .error(LOG_MEL.bands, message)
                    .help("use fewer `bands` or a longer `window`")
            );
        }
        Ok(bands)
    }

    fn count(&self) -> usize {
        self.peaks.len() - 2
    }

    fn weight(&self, band: usize, bin: usize) -> f32 {
        let [below, peak, above] = [0, 1, 2].map(|offset| self.peaks[band + offset]);
        let (rising, falling) = (
            (bin as f64 - below) / (peak - below),
            (above - bin as f64) / (above - peak),
        );
        rising.min(falling).max(0.0) as f32
    }
}
