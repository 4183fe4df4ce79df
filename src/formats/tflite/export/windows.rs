//! Convolutions and pools, whose padding in TFLite is only SAME or VALID.

use anyhow::{Context, Result};
use ndarray::{Array4, ArrayView4};

use super::emit::Emitter;
use crate::formats::tflite::format::{Builtin, Field, Options, Padding};
use crate::ir::{Id, Pooling, Window};

/// The padding that puts the windows where `window` does, between images of these shapes.
fn named_padding(window: &Window, input: &[usize], output: &[usize]) -> Option<Padding> {
    let is_valid = |axis: usize| {
        let reach = (output[axis + 1] - 1) * window.stride[axis] + window.span(axis);
        window.pad_before[axis] == 0 && reach <= input[axis + 1]
    };
    let is_same = |axis: usize| {
        window.pad_before[axis] == window.same_padding(axis, input[axis + 1])[0]
            && output[axis + 1] == input[axis + 1].div_ceil(window.stride[axis])
    };
    if (0..2).all(is_valid) {
        Some(Padding::Valid)
    } else {
        (0..2).all(is_same).then_some(Padding::Same)
    }
}

fn window_options(window: &Window, padding: Padding) -> Options {
    Options::default()
        .with(Field::Padding, padding as i32)
        .with(Field::StrideHeight, window.stride[0] as i32)
        .with(Field::StrideWidth, window.stride[1] as i32)
}

impl Emitter<'_> {
    /// The image for an op to slide over, padded with `value` unless the op can do that itself.
    fn padded(&mut self, x: Id, window: &Window, output: &[usize], value: f32) -> (usize, Options) {
        let image = self.exact(x);
        if let Some(padding) = named_padding(window, &self.graph[x].shape, output) {
            return (image, window_options(window, padding));
        }
        let [rows, columns] = [0, 1].map(|axis| [window.pad_before[axis], window.pad_after[axis]]);
        let image = self.pad(image, &[[0, 0], rows, columns, [0, 0]], value);
        (image, window_options(window, Padding::Valid))
    }

    pub fn conv(
        &mut self,
        x: Id,
        filter: Id,
        window: &Window,
        groups: usize,
        shape: &[usize],
    ) -> Result<usize> {
        let (image, options) = self.padded(x, window, shape, 0.0);
        let mut options = options
            .with(Field::DilationHeight, window.dilation[0] as i32)
            .with(Field::DilationWidth, window.dilation[1] as i32);
        let filter_shape = &self.graph[filter].shape;
        let (kind, axes) = if groups > 1 && filter_shape[2] == 1 {
            options.set(Field::DepthMultiplier, (shape[3] / groups) as i32);
            (Builtin::DepthwiseConv2D, [2, 0, 1, 3])
        } else {
            (Builtin::Conv2D, [3, 0, 1, 2])
        };
        let filter = self.filter(filter, filter_shape, &axes)?;
        let bias = self.zero_bias(shape[3]);
        Ok(self.op(kind, &[image, filter, bias], shape, options))
    }

    pub fn conv_transpose(
        &mut self,
        x: Id,
        filter: Id,
        window: &Window,
        groups: usize,
        shape: &[usize],
    ) -> Result<usize> {
        let input = &self.graph[x].shape;
        let filter = self.scattering_filter(filter, window, groups)?;
        let named = named_padding(window, shape, input);
        // Without a padding that fits: every position that a tap reaches, and then a part of that.
        let mut scattered = shape.to_vec();
        if named.is_none() {
            for axis in 0..2 {
                scattered[axis + 1] =
                    (input[axis + 1] - 1) * window.stride[axis] + window.span(axis);
            }
        }
        let target = self.integers(&scattered);
        let inputs = [target, filter, self.exact(x), self.zero_bias(shape[3])];
        let options = window_options(window, named.unwrap_or(Padding::Valid));
        let image = self.op(Builtin::TransposeConv, &inputs, &scattered, options);
        if named.is_some() {
            return Ok(image);
        }
        let begin = [0, window.pad_before[0], window.pad_before[1], 0];
        let beyond = |axis: usize| {
            [
                0,
                (begin[axis] + shape[axis]).saturating_sub(scattered[axis]),
            ]
        };
        let image = self.pad(image, &[0, 1, 2, 3].map(beyond), 0.0);
        Ok(self.slice(image, &begin, shape))
    }

    /// TRANSPOSE_CONV has no dilation or groups, so zeros in its filter stand for them.
    fn scattering_filter(&mut self, filter: Id, window: &Window, groups: usize) -> Result<usize> {
        let shape = &self.graph[filter].shape;
        if groups == 1 && window.dilation == [1, 1] {
            return self.filter(filter, shape, &[2, 0, 1, 3]);
        }
        let values = self.graph.constant(filter);
        let values = values.context("a dilated or grouped filter must be constant")?;
        let values = ArrayView4::from_shape([shape[0], shape[1], shape[2], shape[3]], values)?;
        let mut dense =
            Array4::zeros([groups * shape[2], window.span(0), window.span(1), shape[3]]);
        for ((row, column, output, input), &value) in values.indexed_iter() {
            let group = input / (shape[3] / groups);
            let (row, column) = (row * window.dilation[0], column * window.dilation[1]);
            dense[[group * shape[2] + output, row, column, input]] = value;
        }
        let values: Vec<_> = dense.iter().copied().collect();
        Ok(self.floats("weight", &values, dense.shape()))
    }

    pub fn pool(&mut self, kind: Pooling, x: Id, window: &Window, shape: &[usize]) -> usize {
        let (builtin, filler) = match kind {
            Pooling::Max => (Builtin::MaxPool2D, f32::MIN),
            Pooling::Average => (Builtin::AveragePool2D, 0.0),
        };
        let (image, options) = self.padded(x, window, shape, filler);
        let options = options
            .with(Field::FilterHeight, window.size[0] as i32)
            .with(Field::FilterWidth, window.size[1] as i32);
        let pooled = self.op(builtin, &[image], shape, options);
        let input = &self.graph[x].shape;
        if kind == Pooling::Max || self.shape(image) == *input {
            return pooled;
        }
        // The padding's zeros were counted as cells.
        let correction = |axis: usize, position| {
            let taps = 0..window.size[axis];
            let real = taps.filter_map(|tap| window.source(axis, position, tap, input[axis + 1]));
            window.size[axis] as f32 / real.count() as f32
        };
        let factors: Vec<_> = (0..shape[1] * shape[2])
            .map(|cell| correction(0, cell / shape[2]) * correction(1, cell % shape[2]))
            .collect();
        let factors = self.floats("cells", &factors, &[1, shape[1], shape[2], 1]);
        self.plain_op(Builtin::Mul, &[pooled, factors], shape)
    }
}
