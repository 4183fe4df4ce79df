//! The types that a weight can be stored in.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TensorType {
    Fp32,
    Fp16,
    Qint4,
    Qint8,
    Qint16,
    Uint4,
    Uint8,
    Uint16,
    Uint32,
    Q4_0,
    Q4K,
    Q6K,
}

impl TensorType {
    pub const ALL: [Self; 12] = [
        Self::Fp32,
        Self::Fp16,
        Self::Qint4,
        Self::Qint8,
        Self::Qint16,
        Self::Uint4,
        Self::Uint8,
        Self::Uint16,
        Self::Uint32,
        Self::Q4_0,
        Self::Q4K,
        Self::Q6K,
    ];

    /// The spelling in a model file.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Fp32 => "FP32",
            Self::Fp16 => "FP16",
            Self::Qint4 => "QINT4",
            Self::Qint8 => "QINT8",
            Self::Qint16 => "QINT16",
            Self::Uint4 => "UINT4",
            Self::Uint8 => "UINT8",
            Self::Uint16 => "UINT16",
            Self::Uint32 => "UINT32",
            Self::Q4_0 => "Q4_0",
            Self::Q4K => "Q4_K",
            Self::Q6K => "Q6_K",
        }
    }

    pub fn from_name(name: &str) -> Option<Self> {
        let matches = |dtype: &Self| dtype.name().eq_ignore_ascii_case(name);
        Self::ALL.into_iter().find(matches)
    }

    pub fn is_quantized(self) -> bool {
        !matches!(self, Self::Fp32 | Self::Fp16)
    }

    /// Whether a value takes no more than a byte.
    pub fn has_few_bits(self) -> bool {
        self.block_length() > 1 || self.code_bits() <= 8
    }

    /// How many values are stored together: 1 for all but the ggml types.
    pub const fn block_length(self) -> usize {
        match self {
            Self::Q4_0 => 32,
            Self::Q4K | Self::Q6K => 256,
            _ => 1,
        }
    }

    /// Of a ggml type.
    pub const fn block_bytes(self) -> usize {
        match self {
            Self::Q4_0 => 18,
            Self::Q4K => 144,
            _ => 210,
        }
    }

    /// Of an integer type.
    #[inline(always)]
    pub const fn code_bits(self) -> usize {
        match self {
            Self::Qint4 | Self::Uint4 => 4,
            Self::Qint8 | Self::Uint8 => 8,
            Self::Qint16 | Self::Uint16 => 16,
            _ => 32,
        }
    }

    pub const fn is_signed(self) -> bool {
        matches!(self, Self::Qint4 | Self::Qint8 | Self::Qint16)
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.name())
    }
}
