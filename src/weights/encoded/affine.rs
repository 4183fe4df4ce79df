//! Integer matrices: `value = scale · (code − zero)`.

use super::{Held, Tile};
use crate::weights::{TensorType, WeightSpec};

#[derive(Clone, Debug, PartialEq)]
pub struct Affine {
    pub dtype: TensorType,
    pub channels: Channels,
    /// Row-major and little-endian. Of two 4-bit codes, the first is the high nibble.
    pub codes: Held<u8>,
    pub scales: Vec<f32>,
    /// One for each scale; 0 for the signed types.
    pub zeros: Vec<u32>,
    columns: usize,
}

/// What has a scale of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channels {
    Whole,
    Rows,
    Columns,
}

impl Channels {
    /// Each type's channels lie on the axis that NNTrainer's files give them.
    pub fn of(dtype: TensorType, per_channel: bool) -> Self {
        match dtype {
            _ if !per_channel => Self::Whole,
            TensorType::Qint16 | TensorType::Uint4 => Self::Rows,
            _ => Self::Columns,
        }
    }

    /// The shape of the scales, which broadcasts against the matrix.
    pub fn shape(self, [rows, columns]: [usize; 2]) -> [usize; 2] {
        match self {
            Self::Whole => [1, 1],
            Self::Rows => [rows, 1],
            Self::Columns => [1, columns],
        }
    }

    #[inline(always)]
    fn index(self, row: usize, column: usize) -> usize {
        match self {
            Self::Whole => 0,
            Self::Rows => row,
            Self::Columns => column,
        }
    }
}

impl Affine {
    pub fn zeros(spec: &WeightSpec, dtype: TensorType, channels: Channels) -> Self {
        let count = channels.shape(spec.matrix_shape()).iter().product();
        Self {
            dtype,
            channels,
            codes: vec![0; (spec.size() * dtype.code_bits()).div_ceil(8)].into(),
            scales: vec![0.0; count],
            zeros: vec![0; count],
            columns: spec.matrix_shape()[1],
        }
    }

    pub fn is_signed(&self) -> bool {
        self.dtype.is_signed()
    }

    /// The size of the codes, the scales and, for an unsigned type, the zero points.
    pub fn bytes_for(spec: &WeightSpec, channels: Channels) -> usize {
        let [rows, columns] = channels.shape(spec.matrix_shape());
        let per_channel = if spec.dtype.is_signed() { 4 } else { 8 };
        (spec.size() * spec.dtype.code_bits()).div_ceil(8) + per_channel * rows * columns
    }

    pub(super) fn quantize<E>(
        spec: &WeightSpec,
        mut tiles: impl FnMut(&mut dyn FnMut(Tile)) -> Result<(), E>,
    ) -> Result<Self, E> {
        let channels = Channels::of(spec.dtype, spec.per_channel);
        let mut affine = Self::zeros(spec, spec.dtype, channels);
        // Every range holds 0, so that the zero point is a code.
        let mut ranges = vec![(0.0f32, 0.0f32); affine.scales.len()];
        tiles(&mut |tile| {
            for (row, line) in tile.lines() {
                for (column, &value) in tile.columns.clone().zip(line) {
                    let (low, high) = &mut ranges[channels.index(row, column)];
                    (*low, *high) = (low.min(value), high.max(value));
                }
            }
        })?;
        affine.fit_scales(&ranges);
        tiles(&mut |tile| affine.encode(&tile))?;
        Ok(affine)
    }

    fn fit_scales(&mut self, ranges: &[(f32, f32)]) {
        let steps = ((1u64 << self.dtype.code_bits()) - 1) as f64;
        let signed = self.is_signed();
        for (channel, &(low, high)) in ranges.iter().enumerate() {
            let (low, high) = (f64::from(low), f64::from(high));
            let span = if signed {
                2.0 * high.max(-low)
            } else {
                high - low
            };
            let scale = ((span / steps) as f32).max(f32::MIN_POSITIVE);
            self.scales[channel] = scale;
            if !signed {
                self.zeros[channel] = (-low / f64::from(scale)).round().min(steps) as u32;
            }
        }
    }

    fn encode(&mut self, tile: &Tile) {
        let bits = self.dtype.code_bits();
        let lowest = if self.is_signed() {
            -(1i64 << (bits - 1))
        } else {
            0
        };
        let highest = lowest + (1i64 << bits) - 1;
        for (row, line) in tile.lines() {
            for (column, &value) in tile.columns.clone().zip(line) {
                let channel = self.channels.index(row, column);
                let steps = (f64::from(value) / f64::from(self.scales[channel])).round();
                let code = ((steps + f64::from(self.zeros[channel])) as i64).clamp(lowest, highest);
                let index = row * self.columns + column;
                match bits {
                    4 => self.codes[index / 2] |= (code as u8 & 15) << nibble_shift(index),
                    8 => self.codes[index] = code as u8,
                    16 => self.codes.as_chunks_mut().0[index] = (code as u16).to_le_bytes(),
                    _ => self.codes.as_chunks_mut().0[index] = (code as u32).to_le_bytes(),
                }
            }
        }
    }

    #[inline(always)]
    pub(super) fn expand_row(&self, row: usize, first_column: usize, out: &mut [f32]) {
        let start = row * self.columns + first_column;
        let codes = &self.codes[start * self.dtype.code_bits() / 8..];
        match self.dtype {
            TensorType::Qint4 => {
                widen_nibbles(codes, start, out, |high| f32::from(high as i8 >> 4))
            }
            TensorType::Uint4 => widen_nibbles(codes, start, out, |high| f32::from(high >> 4)),
            TensorType::Qint8 => widen(codes, out, |bytes| i8::from_le_bytes(bytes).into()),
            TensorType::Uint8 => widen(codes, out, |bytes| u8::from_le_bytes(bytes).into()),
            TensorType::Qint16 => widen(codes, out, |bytes| i16::from_le_bytes(bytes).into()),
            TensorType::Uint16 => widen(codes, out, |bytes| u16::from_le_bytes(bytes).into()),
            _ => widen(codes, out, |bytes| u32::from_le_bytes(bytes) as f32),
        }
        let channel = self.channels.index(row, first_column);
        if self.channels == Channels::Columns {
            let channels = self.scales[channel..].iter().zip(&self.zeros[channel..]);
            for (value, (scale, &zero)) in out.iter_mut().zip(channels) {
                *value = scale * (*value - zero as f32);
            }
        } else {
            let (scale, zero) = (self.scales[channel], self.zeros[channel] as f32);
            for value in out {
                *value = scale * (*value - zero);
            }
        }
    }
}

fn nibble_shift(index: usize) -> usize {
    if index.is_multiple_of(2) { 4 } else { 0 }
}

#[inline(always)]
fn widen<const BYTES: usize>(codes: &[u8], out: &mut [f32], code: impl Fn([u8; BYTES]) -> f32) {
    for (value, &bytes) in out.iter_mut().zip(codes.as_chunks().0) {
        *value = code(bytes);
    }
}

/// `code` reads the high nibble of a byte. An odd `start` begins in the middle of the first byte.
#[inline(always)]
fn widen_nibbles(mut codes: &[u8], start: usize, mut out: &mut [f32], code: impl Fn(u8) -> f32) {
    if start % 2 == 1 && !out.is_empty() {
        out[0] = code(codes[0] << 4);
        (codes, out) = (&codes[1..], &mut out[1..]);
    }
    let (pairs, rest) = out.as_chunks_mut();
    for (pair, &byte) in pairs.iter_mut().zip(codes) {
        *pair = [code(byte), code(byte << 4)];
    }
    if let [last] = rest {
        *last = code(codes[pairs.len()]);
    }
}
