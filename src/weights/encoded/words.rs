//! An encoded matrix as one run of 32-bit words, for a device that decodes it itself.

use super::{Channels, Encoded, Encoding};
use crate::weights::{TensorType, WeightSpec};

/// Of an integer type: how far the next row's channel is, and the next column's, and where the codes start.
const HEAD: usize = 3;

impl Encoded {
    /// A file may have given it other channels than `spec` asks for.
    pub fn most_words(spec: &WeightSpec) -> usize {
        if spec.dtype == TensorType::Fp16 || spec.dtype.block_length() > 1 {
            return Self::bytes_for(spec).div_ceil(4) as usize;
        }
        let [rows, columns] = spec.matrix_shape();
        HEAD + 2 * rows.max(columns) + spec.size().div_ceil(32 / spec.dtype.code_bits())
    }

    /// Its first words, and the bytes that follow them as they are held. Only an integer type has the
    /// former: the head, then each channel's scale and zero.
    pub fn words(&self) -> (Vec<u32>, &[u8]) {
        match &self.encoding {
            Encoding::Half { values, .. } => (Vec::new(), bytemuck::cast_slice(values)),
            Encoding::Blocks(blocks) => (Vec::new(), &blocks.bytes),
            Encoding::Affine(affine) => {
                let [row, column] =
                    [Channels::Rows, Channels::Columns].map(|it| u32::from(affine.channels == it));
                let head = [row, column, (HEAD + 2 * affine.scales.len()) as u32];
                let channels = affine
                    .scales
                    .iter()
                    .zip(&affine.zeros)
                    .flat_map(|(scale, &zero)| [scale.to_bits(), zero]);
                (head.into_iter().chain(channels).collect(), &affine.codes)
            }
        }
    }
}
