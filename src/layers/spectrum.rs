//! What a sensor's window holds at each frequency, whatever its phase.

use std::f64::consts::TAU;

use anyhow::{Result, ensure};

use super::{Context, LayerType, Order, Tensor, spell};
use crate::config::keys;
use crate::ir::{Reduction, Unary};

keys! { SPECTRUM:
    /// Steps in a frame, which is Hann-windowed. The frames' powers are averaged.
    frame: usize = Between(4, 1024), required;
    /// Added to each power before the logarithm.
    epsilon: f32 = AboveZero, default("1e-4");
}

pub const TYPE: LayerType = LayerType::new(
    "spectrum",
    "C:1:T to 1:1:C·(frame/2 + 1): for each channel the logarithm of its amplitude at each \
     frequency above 0, then its mean. It has no weights.",
    &[SPECTRUM.table],
    spectrum,
)
.with_wide_values();

fn spectrum(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let ([channels, height, steps], frame) = (inputs[0].shape, cx.keys.get(SPECTRUM.frame));
    ensure!(
        height == 1 && steps.is_multiple_of(frame),
        "its input must be channels:1:steps, with whole frames of {frame} steps, but is {}",
        spell(inputs[0].shape)
    );
    let (bins, frames) = (frame / 2, steps / frame);
    let x = cx.planar(&inputs[0])?;
    let x = cx.ops.reshape(x, &[cx.rows, channels, steps])?;
    let mean = cx.ops.reduce(Reduction::Mean, x, &[2])?;
    let centred = cx.ops.sub(x, mean)?;
    let framed = cx
        .ops
        .reshape(centred, &[cx.rows, channels * frames, frame])?;
    // Scaled so that white noise of deviation 1 has a power of about 1 in each bin.
    let basis = cx.table([frame, 2 * bins], |time, part| {
        let hann = 0.5 - 0.5 * (TAU * (time as f64 + 0.5) / frame as f64).cos();
        let angle = TAU * (time * (part % bins + 1)) as f64 / frame as f64;
        let wave = if part < bins {
            angle.cos()
        } else {
            angle.sin()
        };
        (hann * wave * (16.0 / 3.0 / frame as f64).sqrt()) as f32
    })?;
    let parts = cx.ops.matmul(framed, basis)?;
    let squares = cx.ops.mul(parts, parts)?;
    let squares = cx
        .ops
        .reshape(squares, &[cx.rows, channels, 2 * frames, bins])?;
    let power = cx.ops.reduce(Reduction::Mean, squares, &[2])?;
    let power = cx.ops.reshape(power, &[cx.rows, channels, bins])?;
    let power = cx.ops.offset(power, cx.keys.get(SPECTRUM.epsilon))?;
    let logarithm = cx.ops.unary(Unary::Log, power)?;
    let amplitude = cx.ops.scale(logarithm, 0.5)?;
    let features = cx.ops.concat(&[amplitude, mean], 2)?;
    let features = cx
        .ops
        .reshape(features, &[cx.rows, channels * (bins + 1)])?;
    cx.output(features, Order::PLANAR)
}
