//! The types in which a tensor is written.
#![cfg_attr(not(feature = "pretrained"), allow(dead_code))]

use half::f16;

use crate::weights::{q4_0_block, q4_0_values};

const BLOCK: usize = 32;

/// Numbered as ggml numbers them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Encoding {
    F32 = 0,
    F16 = 1,
    Q4_0 = 2,
    Q8_0 = 8,
}

impl Encoding {
    /// Itself, or F16 for rows that are not whole blocks.
    pub fn for_rows_of(self, length: usize) -> Self {
        if length.is_multiple_of(self.block().0) {
            self
        } else {
            Self::F16
        }
    }

    /// Its values and its bytes.
    fn block(self) -> (usize, usize) {
        match self {
            Self::F32 => (1, 4),
            Self::F16 => (1, 2),
            Self::Q4_0 => (BLOCK, 18),
            Self::Q8_0 => (BLOCK, 34),
        }
    }

    pub fn bytes(self, values: usize) -> usize {
        values / self.block().0 * self.block().1
    }

    /// How far a value may move, as a share of the largest in its row.
    pub fn precision(self) -> f32 {
        match self {
            Self::F32 => 0.0,
            Self::F16 => 1e-3,
            Self::Q4_0 => 0.13,
            Self::Q8_0 => 5e-3,
        }
    }

    pub fn encode(self, values: &[f32]) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.bytes(values.len()));
        for block in values.chunks(self.block().0) {
            match self {
                Self::F32 => bytes.extend(block[0].to_le_bytes()),
                Self::F16 => bytes.extend(f16::from_f32(block[0]).to_le_bytes()),
                Self::Q4_0 => bytes.extend(q4_0_block(block)),
                Self::Q8_0 => {
                    let scale = block
                        .iter()
                        .fold(0.0, |largest, value| value.abs().max(largest))
                        / 127.0;
                    bytes.extend(f16::from_f32(scale).to_le_bytes());
                    bytes.extend(
                        block
                            .iter()
                            .map(|value| (value / scale).round() as i8 as u8),
                    );
                }
            }
        }
        bytes
    }

    pub fn decode(self, bytes: &[u8]) -> Vec<f32> {
        let mut values = Vec::new();
        for block in bytes.chunks_exact(self.block().1) {
            let half = f16::from_le_bytes([block[0], block[1]]).to_f32();
            match self {
                Self::F32 => values.push(bytemuck::pod_read_unaligned(block)),
                Self::F16 => values.push(half),
                Self::Q4_0 => values.extend(q4_0_values(block)),
                Self::Q8_0 => {
                    values.extend(block[2..].iter().map(|&code| half * f32::from(code as i8)))
                }
            }
        }
        values
    }
}
