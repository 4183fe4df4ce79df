//! Scales, zero points and stored values.

use anyhow::Result;

use crate::formats::tflite::format::{Builtin, Quantization, Tensor, Type};

/// Runtimes multiply scales together, and the products must stay normal floats.
const SMALLEST_SCALE: f32 = 1e-9;

/// The values that a tensor was seen to take, and 0.
#[derive(Clone, Copy, Debug, Default)]
pub struct Range {
    low: f32,
    high: f32,
}

impl Range {
    pub fn of(values: &[f32]) -> Self {
        let mut range = Self::default();
        range.include(values);
        range
    }

    pub fn include(&mut self, values: &[f32]) {
        for &value in values {
            self.low = self.low.min(value);
            self.high = self.high.max(value);
        }
    }

    pub fn union(mut self, other: Self) -> Self {
        self.include(&[other.low, other.high]);
        self
    }

    pub fn width(self) -> f32 {
        self.high - self.low
    }

    /// The largest distance from 0.
    pub fn size(self) -> f32 {
        self.high.max(-self.low)
    }

    pub fn within(self, bound: f32) -> Self {
        Self::of(&[self.low.max(-bound), self.high.min(bound)])
    }

    pub fn times(self, factor: f32) -> Self {
        Self::of(&[self.low * factor, self.high * factor])
    }

    /// The grid that covers this range in steps no finer than `finest`.
    pub(super) fn grid(self, finest: f32) -> Grid {
        // A tensor that was always 0 still needs a usable step.
        let width = if self.width() > 0.0 {
            self.width()
        } else {
            1.0
        };
        let scale = (width / 255.0).max(finest).max(SMALLEST_SCALE);
        let zero = (-128.0 - self.low / scale).round() as i8;
        Grid { scale, zero }
    }
}

/// `real = scale · (stored − zero)` for a whole tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Grid {
    pub scale: f32,
    pub zero: i8,
}

impl Grid {
    /// An int8 twin of a float tensor.
    pub fn tensor(self, float: &Tensor) -> Result<Tensor> {
        let tensor = Tensor {
            kind: Type::INT8,
            quantization: Some(Quantization {
                scales: vec![self.scale],
                zero_points: vec![self.zero.into()],
                axis: 0,
            }),
            ..float.clone()
        };
        if !float.is_constant() {
            return Ok(tensor);
        }
        let stored = |&value: &f32| ((value / self.scale).round() + f32::from(self.zero)) as i8;
        Ok(tensor.holding(&float.floats()?.iter().map(stored).collect::<Vec<_>>()))
    }
}

/// For each output channel, the scale that maps its largest weight to 127. A dense layer has one for
/// all, unless `dense_per_channel`.
pub fn filter_scales(kind: Builtin, filter: &Tensor, dense_per_channel: bool) -> Result<Vec<f32>> {
    let axis = kind.weighted().map_or(0, |layout| layout.channel_axis);
    let mut scales = vec![0f32; filter.shape[axis]];
    for (value, channel) in filter.floats()?.into_iter().zip(filter.indices_along(axis)) {
        scales[channel] = scales[channel].max(value.abs() / 127.0);
    }
    // A dead channel's scale stays within reach of the others', as the kernels' multipliers need.
    let largest = scales.iter().copied().fold(0.0, f32::max);
    let floor = if largest > 0.0 { largest * 1e-4 } else { 1e-3 };
    if kind == Builtin::FullyConnected && !dense_per_channel {
        scales = vec![largest];
    }
    Ok(scales
        .iter()
        .map(|scale| scale.max(floor).max(SMALLEST_SCALE))
        .collect())
}

/// A filter in int8, or a bias in int32, with zero points of 0 and one scale, or one per index
/// along `axis`.
pub fn per_channel(float: &Tensor, kind: Type, scales: Vec<f32>, axis: usize) -> Result<Tensor> {
    let values = float.floats()?.into_iter().zip(float.indices_along(axis));
    let steps = values.map(|(value, channel)| (value / scales[channel % scales.len()]).round());
    let tensor = match kind {
        Type::INT8 => float
            .clone()
            .holding(&Vec::from_iter(steps.map(|n| n as i8))),
        _ => float
            .clone()
            .holding(&Vec::from_iter(steps.map(|n| n as i32))),
    };
    let quantization = Some(Quantization {
        zero_points: vec![0; scales.len()],
        scales,
        axis,
    });
    Ok(Tensor {
        kind,
        quantization,
        ..tensor
    })
}
