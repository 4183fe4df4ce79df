//! Frozen matrices that stay in a small type in memory, and are expanded a tile at a time.

mod affine;
mod blocks;
mod ggml;
#[cfg(test)]
mod tests;
#[cfg(feature = "gpu")]
mod words;

use std::convert::Infallible;
use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;

pub(super) use affine::{Affine, Channels};
pub(super) use blocks::Blocks;
pub use ggml::{from_half, q4_0_block, q4_0_values};
pub(super) use ggml::{pack_six_bit_pairs, six_bit_pair};

use super::held::{Held, Streams};
use super::{TensorType, Values, WeightSpec};

/// A matrix of `WeightSpec::matrix_shape`.
#[derive(Clone, Debug, PartialEq)]
pub struct Encoded {
    pub(super) encoding: Encoding,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Encoding {
    Half { values: Held<f16>, columns: usize },
    Affine(Affine),
    Blocks(Blocks),
}

/// A matrix as it is held, for a kernel that decodes it itself.
#[derive(Clone, Copy)]
pub enum Codes<'a> {
    /// The bits of FP16.
    Halves(&'a [u16]),
    Bytes(&'a [i8]),
    /// Blocks of Q4_0, laid out as `Blocks` says.
    Nibbles(&'a [u8]),
}

/// A rectangle of a float matrix, row by row.
pub(super) struct Tile<'a> {
    rows: Range<usize>,
    columns: Range<usize>,
    values: &'a [f32],
}

impl<'a> Tile<'a> {
    pub fn new(rows: Range<usize>, columns: Range<usize>, values: &'a [f32]) -> Self {
        Self {
            rows,
            columns,
            values,
        }
    }

    /// Each row's number in the matrix, and its values.
    fn lines(&self) -> impl Iterator<Item = (usize, &'a [f32])> {
        self.rows
            .clone()
            .zip(self.values.chunks(self.columns.len()))
    }
}

/// How many lines of that length to convert at once: about 512 KB of floats, and whole blocks.
pub(super) fn band_length(line_length: usize, dtype: TensorType) -> usize {
    ((1 << 17) / line_length)
        .max(4)
        .next_multiple_of(dtype.block_length().max(2))
}

impl Encoded {
    /// Writes a rectangle as floats, with its rows `out_stride` apart. It allocates nothing.
    pub fn expand(
        &self,
        rows: Range<usize>,
        columns: Range<usize>,
        out: &mut [f32],
        out_stride: usize,
    ) {
        let target = Target {
            rows,
            columns,
            out,
            stride: out_stride,
        };
        // The loops are plain ones, which the compiler vectorizes for the instructions found here.
        pulp::Arch::new().dispatch(Expansion {
            encoding: &self.encoding,
            target,
        });
    }

    /// With the scales of the rows and those of the columns, where one may stand for all.
    pub fn codes(&self) -> Option<(Codes<'_>, [&[f32]; 2])> {
        let mut scales = [&[1.0][..]; 2];
        let codes = match &self.encoding {
            Encoding::Half { values, .. } => Codes::Halves(bytemuck::cast_slice(values)),
            Encoding::Blocks(blocks) if blocks.dtype == TensorType::Q4_0 => {
                Codes::Nibbles(&blocks.bytes)
            }
            Encoding::Affine(affine) if affine.dtype == TensorType::Qint8 => {
                scales[usize::from(affine.channels == Channels::Columns)] = &affine.scales;
                Codes::Bytes(bytemuck::cast_slice(&affine.codes))
            }
            _ => return None,
        };
        Some((codes, scales))
    }

    pub(super) fn held(&self) -> &dyn Streams {
        match &self.encoding {
            Encoding::Half { values, .. } => values,
            Encoding::Affine(affine) => &affine.codes,
            Encoding::Blocks(blocks) => &blocks.bytes,
        }
    }

    pub(super) fn held_mut(&mut self) -> &mut dyn Streams {
        match &mut self.encoding {
            Encoding::Half { values, .. } => values,
            Encoding::Affine(affine) => &mut affine.codes,
            Encoding::Blocks(blocks) => &mut blocks.bytes,
        }
    }

    pub(super) fn bytes_for(spec: &WeightSpec) -> u64 {
        let bytes = match spec.dtype {
            TensorType::Fp16 => 2 * spec.size(),
            dtype if dtype.block_length() > 1 => {
                spec.size() / dtype.block_length() * dtype.block_bytes()
            }
            _ => Affine::bytes_for(spec, Channels::of(spec.dtype, spec.per_channel)),
        };
        bytes as u64
    }

    /// Encodes a matrix that never exists whole. `tiles` shows all of it, cut at whole blocks, and
    /// may be called twice.
    pub(super) fn quantize<E>(
        spec: &WeightSpec,
        mut tiles: impl FnMut(&mut dyn FnMut(Tile)) -> Result<(), E>,
    ) -> Result<Self, E> {
        let encoding = if spec.dtype == TensorType::Fp16 {
            let [_, columns] = spec.matrix_shape();
            let mut values = vec![f16::ZERO; spec.size()];
            tiles(&mut |tile| {
                for (row, line) in tile.lines() {
                    values[row * columns..][tile.columns.clone()].convert_from_f32_slice(line);
                }
            })?;
            Encoding::Half {
                values: values.into(),
                columns,
            }
        } else if spec.dtype.block_length() > 1 {
            let mut blocks = Blocks::zeros(spec, spec.dtype);
            tiles(&mut |tile| blocks.encode(&tile))?;
            Encoding::Blocks(blocks)
        } else {
            Encoding::Affine(Affine::quantize(spec, tiles)?)
        };
        Ok(Self { encoding })
    }

    /// These values as `spec` wants them held, which may be in another type.
    pub(super) fn into_values(self, spec: &WeightSpec) -> Values {
        let [rows, columns] = spec.matrix_shape();
        if !spec.is_encoded() {
            let mut values = vec![0.0; spec.size()];
            self.expand(0..rows, 0..columns, &mut values, columns);
            return Values::Float(values.into());
        }
        if self.dtype() == spec.dtype {
            return Values::Encoded(self);
        }
        Values::Encoded(Self::from_rows(spec, |rows, out| {
            self.expand(rows, 0..columns, out, columns)
        }))
    }

    /// Encodes the rows that `fill` writes. It is asked for them in order, once or twice.
    pub(super) fn from_rows(
        spec: &WeightSpec,
        mut fill: impl FnMut(Range<usize>, &mut [f32]),
    ) -> Self {
        let [rows, columns] = spec.matrix_shape();
        let band = band_length(columns, spec.dtype);
        let mut values = Vec::new();
        let Ok(encoded) = Self::quantize::<Infallible>(spec, |visit| {
            for start in (0..rows).step_by(band) {
                let rows = start..rows.min(start + band);
                values.resize(rows.len() * columns, 0.0);
                fill(rows.clone(), &mut values);
                visit(Tile::new(rows, 0..columns, &values));
            }
            Ok(())
        });
        encoded
    }

    fn dtype(&self) -> TensorType {
        match &self.encoding {
            Encoding::Half { .. } => TensorType::Fp16,
            Encoding::Affine(affine) => affine.dtype,
            Encoding::Blocks(blocks) => blocks.dtype,
        }
    }
}

/// The rectangle to expand, and where it goes.
struct Target<'a> {
    rows: Range<usize>,
    columns: Range<usize>,
    out: &'a mut [f32],
    stride: usize,
}

impl Target<'_> {
    #[inline(always)]
    fn line(&mut self, row: usize) -> &mut [f32] {
        &mut self.out[(row - self.rows.start) * self.stride..][..self.columns.len()]
    }
}

struct Expansion<'a> {
    encoding: &'a Encoding,
    target: Target<'a>,
}

impl pulp::WithSimd for Expansion<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: pulp::Simd>(self, _: S) {
        let Self {
            encoding,
            mut target,
        } = self;
        let Range { start, end } = target.columns;
        match encoding {
            Encoding::Half { values, columns } => {
                for row in target.rows.clone() {
                    values[row * columns..][start..end].convert_to_f32_slice(target.line(row));
                }
            }
            Encoding::Affine(affine) => {
                for row in target.rows.clone() {
                    affine.expand_row(row, start, target.line(row));
                }
            }
            Encoding::Blocks(blocks) => blocks.expand(target),
        }
    }
}
