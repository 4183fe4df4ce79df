//! The number types of array files, and their conversion to floats.

use half::f16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    U8,
    U16,
    U32,
    U64,
    I8,
    I16,
    I32,
    I64,
    F16,
    F32,
    F64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Element {
    pub number: Number,
    pub big_endian: bool,
}

impl Element {
    pub const LITTLE_F32: Self = Self {
        number: Number::F32,
        big_endian: false,
    };

    pub fn bytes(self) -> usize {
        match self.number {
            Number::U8 | Number::I8 => 1,
            Number::U16 | Number::I16 | Number::F16 => 2,
            Number::U32 | Number::I32 | Number::F32 => 4,
            Number::U64 | Number::I64 | Number::F64 => 8,
        }
    }

    pub fn is_f32(self) -> bool {
        self.number == Number::F32
    }

    pub fn is_native_f32(self) -> bool {
        self.is_f32() && self.big_endian == cfg!(target_endian = "big")
    }

    /// May reorder `bytes`.
    pub fn decode(self, bytes: &mut [u8], values: &mut [f32]) {
        if self.big_endian && self.bytes() > 1 {
            bytes
                .chunks_exact_mut(self.bytes())
                .for_each(<[u8]>::reverse);
        }
        match self.number {
            Number::U8 => convert(bytes, values, |b| u8::from_le_bytes(b).into()),
            Number::U16 => convert(bytes, values, |b| u16::from_le_bytes(b).into()),
            Number::U32 => convert(bytes, values, |b| u32::from_le_bytes(b) as f32),
            Number::U64 => convert(bytes, values, |b| u64::from_le_bytes(b) as f32),
            Number::I8 => convert(bytes, values, |b| i8::from_le_bytes(b).into()),
            Number::I16 => convert(bytes, values, |b| i16::from_le_bytes(b).into()),
            Number::I32 => convert(bytes, values, |b| i32::from_le_bytes(b) as f32),
            Number::I64 => convert(bytes, values, |b| i64::from_le_bytes(b) as f32),
            Number::F16 => convert(bytes, values, |b| f16::from_le_bytes(b).into()),
            Number::F32 => convert(bytes, values, f32::from_le_bytes),
            Number::F64 => convert(bytes, values, |b| f64::from_le_bytes(b) as f32),
        }
    }
}

fn convert<const N: usize>(bytes: &[u8], values: &mut [f32], to_float: impl Fn([u8; N]) -> f32) {
    for (value, &bytes) in values.iter_mut().zip(bytes.as_chunks().0) {
        *value = to_float(bytes);
    }
}
