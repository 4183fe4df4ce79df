//! Matrices of ggml blocks.
//!
//! A line is a run of blocks: a row of an embedding, or a column (one unit) of a kernel. A kernel's
//! lines are interleaved byte by byte, so that a row of a tile expands from consecutive bytes.

use super::ggml::{Format, Q4_0, Q4K, Q6K};
use super::{Held, Target, Tile};
use crate::weights::{Role, TensorType, WeightSpec};

/// The columns of a kernel whose scales are worked out together.
const STRIP: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub struct Blocks {
    pub dtype: TensorType,
    pub lines: usize,
    pub line_bytes: usize,
    interleaved: bool,
    pub(super) bytes: Held<u8>,
}

impl Blocks {
    pub fn zeros(spec: &WeightSpec, dtype: TensorType) -> Self {
        let [rows, columns] = spec.matrix_shape();
        let interleaved = spec.role != Role::Table;
        let (lines, length) = if interleaved {
            (columns, rows)
        } else {
            (rows, columns)
        };
        let line_bytes = length / dtype.block_length() * dtype.block_bytes();
        Self {
            dtype,
            lines,
            line_bytes,
            interleaved,
            bytes: vec![0; lines * line_bytes].into(),
        }
    }

    /// A line as ggml stores it.
    pub fn line(&self, line: usize) -> Vec<u8> {
        let (start, step) = self.locate(line, 0);
        self.bytes[start..]
            .iter()
            .step_by(step)
            .take(self.line_bytes)
            .copied()
            .collect()
    }

    /// Replaces a line's bytes from `offset` on.
    pub fn set_line(&mut self, line: usize, offset: usize, bytes: &[u8]) {
        let (start, step) = self.locate(line, offset);
        for (byte, stored) in bytes
            .iter()
            .zip(self.bytes[start..].iter_mut().step_by(step))
        {
            *stored = *byte;
        }
    }

    /// Where that byte of a line lies, and the distance to its next.
    fn locate(&self, line: usize, offset: usize) -> (usize, usize) {
        if self.interleaved {
            (offset * self.lines + line, self.lines)
        } else {
            (line * self.line_bytes + offset, 1)
        }
    }

    pub(super) fn encode(&mut self, tile: &Tile) {
        match self.dtype {
            TensorType::Q4_0 => self.encode_as::<Q4_0>(tile),
            TensorType::Q4K => self.encode_as::<Q4K>(tile),
            _ => self.encode_as::<Q6K>(tile),
        }
    }

    fn encode_as<F: Format>(&mut self, tile: &Tile) {
        let width = tile.columns.len();
        let (lines, line_step, along, step) = if self.interleaved {
            (&tile.columns, 1, &tile.rows, width)
        } else {
            (&tile.rows, width, &tile.columns, 1)
        };
        let (mut values, mut block) = (vec![0.0; F::LENGTH], vec![0; F::BYTES]);
        for position in along.clone().step_by(F::LENGTH) {
            for line in lines.clone() {
                let first = (line - lines.start) * line_step + (position - along.start) * step;
                for (index, value) in values.iter_mut().enumerate() {
                    *value = tile.values[first + index * step];
                }
                block.fill(0);
                F::encode(&values, &mut block);
                self.set_line(line, position / F::LENGTH * F::BYTES, &block);
            }
        }
    }

    #[inline(always)]
    pub(super) fn expand(&self, target: Target) {
        match (self.dtype, self.interleaved) {
            (TensorType::Q4_0, true) => self.expand_kernel::<Q4_0>(target),
            (TensorType::Q4_0, false) => self.expand_table::<Q4_0>(target),
            (TensorType::Q4K, true) => self.expand_kernel::<Q4K>(target),
            (TensorType::Q4K, false) => self.expand_table::<Q4K>(target),
            (_, true) => self.expand_kernel::<Q6K>(target),
            (_, false) => self.expand_table::<Q6K>(target),
        }
    }

    #[inline(always)]
    fn expand_kernel<F: Format>(&self, mut target: Target) {
        let (rows, columns) = (target.rows.clone(), target.columns.clone());
        for group in rows.start / F::GROUP..rows.end.div_ceil(F::GROUP) {
            for strip in columns.clone().step_by(STRIP) {
                // A constant width lets the usual cases stay in registers.
                match columns.end - strip {
                    STRIP.. => self.expand_strip::<F>(&mut target, group, strip, STRIP),
                    32 => self.expand_strip::<F>(&mut target, group, strip, 32),
                    width => self.expand_strip::<F>(&mut target, group, strip, width),
                }
            }
        }
    }

    #[inline(always)]
    fn expand_strip<F: Format>(
        &self,
        target: &mut Target,
        group: usize,
        strip: usize,
        width: usize,
    ) {
        let (first_row, first_column) = (group * F::GROUP, strip - target.columns.start);
        let blocks = &self.bytes[first_row / F::LENGTH * F::BYTES * self.lines..];
        let plane = |byte: usize| &blocks[byte * self.lines + strip..][..width];
        let (mut scales, mut minimums, mut values) = ([0.0; STRIP], [0.0; STRIP], [0.0; STRIP]);
        for lane in 0..width {
            (scales[lane], minimums[lane]) =
                F::scale_and_minimum(|byte| plane(byte)[lane], first_row % F::LENGTH / F::GROUP);
        }
        for row in first_row.max(target.rows.start)..target.rows.end.min(first_row + F::GROUP) {
            let scale = |lane: usize| (scales[lane], minimums[lane]);
            decode::<F>(row % F::LENGTH, plane, scale, &mut values[..width]);
            target.line(row)[first_column..][..width].copy_from_slice(&values[..width]);
        }
    }

    #[inline(always)]
    fn expand_table<F: Format>(&self, mut target: Target) {
        const RUN: usize = 16;
        let (columns, bytes) = (target.columns.clone(), &*self.bytes);
        for row in target.rows.clone() {
            let out = target.line(row);
            for run in columns.start / RUN..columns.end.div_ceil(RUN) {
                let first = run * RUN;
                let block =
                    &bytes[row * self.line_bytes + first / F::LENGTH * F::BYTES..][..F::BYTES];
                let element = first % F::LENGTH;
                let scale = F::scale_and_minimum(|byte| block[byte], element / F::GROUP);
                let mut values = [0.0; RUN];
                decode::<F>(element, |byte| &block[byte..], |_| scale, &mut values);
                let (start, end) = (first.max(columns.start), columns.end.min(first + RUN));
                let out = &mut out[start - columns.start..end - columns.start];
                match <&mut [f32; RUN]>::try_from(&mut *out) {
                    Ok(whole) => *whole = values,
                    Err(_) => out.copy_from_slice(&values[start - first..end - first]),
                }
            }
        }
    }
}

/// Fills `out` with values whose bits lie like those of `element`, in the consecutive bytes that
/// `bytes_from` gives for a byte of its block.
#[inline(always)]
fn decode<'a, F: Format>(
    element: usize,
    bytes_from: impl Fn(usize) -> &'a [u8],
    scale_and_minimum: impl Fn(usize) -> (f32, f32),
    out: &mut [f32],
) {
    let (low_byte, low_shift) = F::low_bits(element);
    let low = &bytes_from(low_byte)[..out.len()];
    let high = F::high_bits(element).map(|(byte, shift)| (&bytes_from(byte)[..out.len()], shift));
    for (lane, value) in out.iter_mut().enumerate() {
        let mut code = i32::from(low[lane]) >> low_shift & 15;
        if let Some((high, shift)) = high {
            code |= (i32::from(high[lane]) >> shift & 3) << 4;
        }
        let (scale, minimum) = scale_and_minimum(lane);
        *value = scale * (code - F::CENTER) as f32 - minimum;
    }
}
