//! One block of each ggml type: where its bits lie, and how floats are fitted to it.
//!
//! A block is a few groups of values. In a group, `value = scale · (code − CENTER) − minimum`.

use half::f16;

use crate::weights::TensorType;

pub trait Format {
    const LENGTH: usize;
    const BYTES: usize;
    const GROUP: usize;
    const CENTER: i32;

    /// The byte and the shift of an element's low four bits. The elements of a run of 16 lie in
    /// consecutive bytes, with one shift.
    fn low_bits(element: usize) -> (usize, u32);

    /// The same for two more bits, if codes have them.
    #[inline(always)]
    fn high_bits(_element: usize) -> Option<(usize, u32)> {
        None
    }

    /// A group's scale and minimum, from the block whose bytes `byte` gives.
    fn scale_and_minimum(byte: impl Fn(usize) -> u8, group: usize) -> (f32, f32);

    /// `block` starts as zeros.
    fn encode(values: &[f32], block: &mut [u8]);
}

/// `f16 d; u8 codes[16]`
pub struct Q4_0;

impl Format for Q4_0 {
    const LENGTH: usize = 32;
    const BYTES: usize = TensorType::Q4_0.block_bytes();
    const GROUP: usize = 32;
    const CENTER: i32 = 8;

    #[inline(always)]
    fn low_bits(element: usize) -> (usize, u32) {
        (2 + element % 16, element as u32 / 16 * 4)
    }

    #[inline(always)]
    fn scale_and_minimum(byte: impl Fn(usize) -> u8, _group: usize) -> (f32, f32) {
        (half(byte(0), byte(1)), 0.0)
    }

    /// The same arithmetic as ggml, so the bytes are the same.
    fn encode(values: &[f32], block: &mut [u8]) {
        let scale = extreme(values) / -8.0;
        put_half(scale, &mut block[..2]);
        let inverse = inverse(scale);
        for (element, value) in values.iter().enumerate() {
            put_code::<Self>(block, element, ((value * inverse + 8.5) as u8).min(15));
        }
    }
}

pub fn q4_0_block(values: &[f32]) -> [u8; Q4_0::BYTES] {
    let mut block = [0; Q4_0::BYTES];
    Q4_0::encode(values, &mut block);
    block
}

pub fn q4_0_values(block: &[u8]) -> [f32; Q4_0::LENGTH] {
    let (scale, _) = Q4_0::scale_and_minimum(|byte| block[byte], 0);
    std::array::from_fn(|element| {
        let (byte, shift) = Q4_0::low_bits(element);
        scale * (i32::from(block[byte] >> shift & 15) - Q4_0::CENTER) as f32
    })
}

/// `f16 d; f16 dmin; u8 six_bit_pairs[12]; u8 codes[128]`
pub struct Q4K;

impl Format for Q4K {
    const LENGTH: usize = 256;
    const BYTES: usize = TensorType::Q4K.block_bytes();
    const GROUP: usize = 32;
    const CENTER: i32 = 0;

    #[inline(always)]
    fn low_bits(element: usize) -> (usize, u32) {
        (
            16 + element / 64 * 32 + element % 32,
            element as u32 / 32 % 2 * 4,
        )
    }

    #[inline(always)]
    fn scale_and_minimum(byte: impl Fn(usize) -> u8, group: usize) -> (f32, f32) {
        let (scale, minimum) = six_bit_pair(|index| byte(4 + index), group);
        (
            half(byte(0), byte(1)) * f32::from(scale),
            half(byte(2), byte(3)) * f32::from(minimum),
        )
    }

    fn encode(values: &[f32], block: &mut [u8]) {
        let fits: [_; 8] = std::array::from_fn(|group| fit_line(&values[32 * group..][..32]));
        let scale_unit = put_half(extreme(&fits.map(|fit| fit.0)) / 63.0, &mut block[..2]);
        let minimum_unit = put_half(extreme(&fits.map(|fit| fit.1)) / 63.0, &mut block[2..4]);
        let six_bits = |value: f32, unit: f32| nearest(value * inverse(unit), 63);
        let pairs = fits.map(|fit| (six_bits(fit.0, scale_unit), six_bits(fit.1, minimum_unit)));
        block[4..16].copy_from_slice(&pack_six_bit_pairs(pairs));
        put_nearest_codes::<Self>(values, block, 15);
    }
}

/// `u8 low[128]; u8 high[64]; i8 scales[16]; f16 d`
pub struct Q6K;

impl Format for Q6K {
    const LENGTH: usize = 256;
    const BYTES: usize = TensorType::Q6K.block_bytes();
    const GROUP: usize = 16;
    const CENTER: i32 = 32;

    #[inline(always)]
    fn low_bits(element: usize) -> (usize, u32) {
        (
            element / 128 * 64 + element % 64,
            element as u32 / 64 % 2 * 4,
        )
    }

    #[inline(always)]
    fn high_bits(element: usize) -> Option<(usize, u32)> {
        Some((
            128 + element / 128 * 32 + element % 32,
            element as u32 / 32 % 4 * 2,
        ))
    }

    #[inline(always)]
    fn scale_and_minimum(byte: impl Fn(usize) -> u8, group: usize) -> (f32, f32) {
        (
            half(byte(208), byte(209)) * f32::from(byte(192 + group) as i8),
            0.0,
        )
    }

    fn encode(values: &[f32], block: &mut [u8]) {
        let scales: [_; 16] =
            std::array::from_fn(|group| extreme(&values[16 * group..][..16]) / -32.0);
        let unit = put_half(extreme(&scales) / -128.0, &mut block[208..]);
        for (byte, scale) in block[192..].iter_mut().zip(scales) {
            *byte = (scale * inverse(unit)).round() as i8 as u8;
        }
        put_nearest_codes::<Self>(values, block, 63);
    }
}

/// One of the eight pairs of 6-bit numbers that Q4_K keeps in 12 bytes.
#[inline(always)]
pub fn six_bit_pair(byte: impl Fn(usize) -> u8, index: usize) -> (u8, u8) {
    if index < 4 {
        (byte(index) & 63, byte(index + 4) & 63)
    } else {
        let low = byte(index + 4);
        (
            (low & 15) | (byte(index - 4) >> 6 << 4),
            (low >> 4) | (byte(index) >> 6 << 4),
        )
    }
}

pub fn pack_six_bit_pairs(pairs: [(u8, u8); 8]) -> [u8; 12] {
    let mut bytes = [0; 12];
    for index in 0..4 {
        let (early, late) = (pairs[index], pairs[index + 4]);
        bytes[index] = early.0 | (late.0 >> 4 << 6);
        bytes[index + 4] = early.1 | (late.1 >> 4 << 6);
        bytes[index + 8] = (late.0 & 15) | (late.1 << 4);
    }
    bytes
}

#[inline(always)]
fn half(low: u8, high: u8) -> f32 {
    from_half(u16::from(low) | u16::from(high) << 8)
}

/// An f16's value, in a form that vectorizes.
#[inline(always)]
pub fn from_half(bits: u16) -> f32 {
    let bits = u32::from(bits);
    let magnitude = bits & 0x7fff;
    let value = match magnitude {
        // Subnormal as an f16, so a count of its smallest value.
        0..0x400 => magnitude as f32 / (1 << 24) as f32,
        0x400..0x7c00 => f32::from_bits((magnitude << 13) + ((127 - 15) << 23)),
        _ => f32::from_bits(magnitude << 13 | 0x7f80_0000),
    };
    f32::from_bits(value.to_bits() | (bits & 0x8000) << 16)
}

/// Returns the value as stored.
fn put_half(value: f32, bytes: &mut [u8]) -> f32 {
    let rounded = f16::from_f32(value);
    bytes.copy_from_slice(&rounded.to_le_bytes());
    rounded.to_f32()
}

fn put_code<F: Format>(block: &mut [u8], element: usize, code: u8) {
    let (byte, shift) = F::low_bits(element);
    block[byte] |= (code & 15) << shift;
    if let Some((byte, shift)) = F::high_bits(element) {
        block[byte] |= code >> 4 << shift;
    }
}

/// Chooses the codes for the scales that the block already holds.
fn put_nearest_codes<F: Format>(values: &[f32], block: &mut [u8], highest: u8) {
    for (group, values) in values.chunks(F::GROUP).enumerate() {
        let (scale, minimum) = F::scale_and_minimum(|index| block[index], group);
        let inverse = inverse(scale);
        for (offset, value) in values.iter().enumerate() {
            let code = nearest((value + minimum) * inverse + F::CENTER as f32, highest);
            put_code::<F>(block, group * F::GROUP + offset, code);
        }
    }
}

/// The scale and minimum for 4-bit codes: the values' range, then a least-squares fit to the codes
/// which that gives.
fn fit_line(values: &[f32]) -> (f32, f32) {
    let low = values.iter().copied().fold(0.0, f32::min);
    let step = (values.iter().copied().fold(low, f32::max) - low) / 15.0;
    let inverse = inverse(step);
    let [mut codes, mut squares, mut sum, mut products] = [0.0; 4];
    for value in values {
        let code = f32::from(nearest((value - low) * inverse, 15));
        codes += code;
        squares += code * code;
        sum += value;
        products += code * value;
    }
    let count = values.len() as f32;
    let scale = (count * products - codes * sum) / (count * squares - codes * codes);
    let minimum = (scale * codes - sum) / count;
    if scale.is_finite() && scale > 0.0 && minimum >= 0.0 {
        (scale, minimum)
    } else {
        (step, -low)
    }
}

/// The first value of the largest magnitude.
fn extreme(values: &[f32]) -> f32 {
    let larger = |best: f32, value: f32| {
        if value.abs() > best.abs() {
            value
        } else {
            best
        }
    };
    values.iter().copied().fold(0.0, larger)
}

fn inverse(value: f32) -> f32 {
    if value == 0.0 { 0.0 } else { 1.0 / value }
}

fn nearest(value: f32, highest: u8) -> u8 {
    ((value + 0.5) as u8).min(highest)
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_half_converts_exactly() {
        for bits in 0..=u16::MAX {
            let [low, high] = bits.to_le_bytes();
            let (ours, expected) = (super::half(low, high), half::f16::from_bits(bits).to_f32());
            assert!(ours.to_bits() == expected.to_bits() || ours.is_nan() && expected.is_nan());
        }
    }
}
