//! Sound features as ordinary ops, so that an exported model takes raw samples.

use anyhow::{Result, bail, ensure};

use super::{Context, LayerType, Order, Tensor, spectrum, spell};
use crate::config::{Properties, keys};
use crate::formats::tflite::micro::Mel;
use crate::ir::{Binary, Unary};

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

keys! { MASKS:
    /// The most frames in a row that are hidden.
    frames: usize = Count, default("0");
    /// The most neighbouring bands that are hidden.
    bands: usize = Count, default("0");
    /// Its input is bands:1:frames, and not 1:frames:bands.
    bands_as_channels: bool = Bool, default("false");
}

pub const TYPES: &[LayerType] = &[
    LayerType::new(
        "log_mel",
        "The log-mel spectrogram, 1:frames:bands, of sound, 1:1:samples. It has no weights.",
        &[LOG_MEL.table],
        log_mel,
    ),
    LayerType::new(
        "spectrogram_masks",
        "In training, sets a stretch of frames and a stretch of bands of each sample to 0.",
        &[MASKS.table],
        masks,
    ),
    spectrum::TYPE,
];

/// What a layer with these keys computes from so many samples.
pub fn mel_of(keys: &Properties, samples: usize) -> Mel {
    let sample_rate = keys.get(LOG_MEL.sample_rate);
    let highest = keys
        .get(LOG_MEL.max_frequency)
        .unwrap_or(sample_rate as f64 / 2.0);
    Mel {
        samples,
        sample_rate,
        window: keys.get(LOG_MEL.window),
        hop: keys.get(LOG_MEL.hop),
        bands: keys.get(LOG_MEL.bands),
        frequencies: [keys.get(LOG_MEL.min_frequency), highest],
        epsilon: keys.get(LOG_MEL.epsilon),
    }
}

fn log_mel(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let sound = &inputs[0];
    let (size, found) = (sound.size(), spell(sound.shape));
    ensure!(
        sound.shape.contains(&size),
        "its input must be a row of samples, 1:1:N, but is {found}"
    );
    let mel = mel_of(cx.keys, size);
    if mel.window > size {
        let message = format!(
            "a window of {} samples is longer than the input, {found}",
            mel.window
        );
        bail!(cx.error(LOG_MEL.window, message));
    }
    check_bands(cx, &mel)?;
    let features = mel.apply(cx.ops, sound.id)?;
    cx.output(features, order(cx.keys.get(LOG_MEL.bands_as_channels)))
}

/// That in which a spectrogram is `[rows, 1, frames, bands]`.
fn order(bands_as_channels: bool) -> Order {
    if bands_as_channels {
        Order::CHANNELS_LAST
    } else {
        Order::PLANAR
    }
}

fn check_bands(cx: &Context, mel: &Mel) -> Result<()> {
    let Mel {
        sample_rate: rate,
        window,
        bands,
        frequencies: [lowest, highest],
        ..
    } = *mel;
    let nyquist = rate as f64 / 2.0;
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
    let weight = mel.weights();
    if (0..bands).any(|band| (0..mel.bins()).all(|bin| weight(band, bin) == 0.0)) {
        let message = format!(
            "of {bands} bands, some fall between the frequencies that a window of \
             {window} samples tells apart"
        );
        bail!(
            cx.keys
                .error(LOG_MEL.bands, message)
                .help("use fewer `bands` or a longer `window`")
        );
    }
    Ok(())
}

fn masks(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    if !cx.is_training() {
        return Ok(vec![inputs[0]]);
    }
    let order = order(cx.keys.get(MASKS.bands_as_channels));
    let mut x = inputs[0].view(cx.ops, order, 3)?;
    for (axis, most) in [
        (2, cx.keys.get(MASKS.frames)),
        (3, cx.keys.get(MASKS.bands)),
    ] {
        let (size, mut shape) = (cx.ops.shape(x)[axis], [1; 4]);
        shape[axis] = size;
        let places = cx.table([1, size], |_, place| place as f32 + 0.5)?;
        let places = cx.ops.reshape(places, &shape)?;
        let (middle, reach) = (
            cx.random(&[cx.rows, 1, 1, 1])?,
            cx.random(&[cx.rows, 1, 1, 1])?,
        );
        let (middle, reach) = (
            cx.ops.scale(middle, size as f32)?,
            cx.ops.scale(reach, most as f32 / 2.0)?,
        );
        let distance = cx.ops.sub(places, middle)?;
        let distance = cx.ops.unary(Unary::Abs, distance)?;
        let (is_hidden, zero) = (
            cx.ops.binary(Binary::Less, distance, reach)?,
            cx.ops.scalar(0.0),
        );
        x = cx.ops.select(is_hidden, zero, x)?;
    }
    cx.output(x, order)
}
