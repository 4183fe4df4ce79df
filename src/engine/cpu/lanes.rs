//! Conversions and shuffles of vectors that `pulp` lacks. Each has its instructions on x86, and else a plain loop.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::mem::transmute_copy;

use pulp::Simd;

use super::simd::Vector;

/// Of any vector.
pub const MOST_LANES: usize = 16;

/// Repeats a block for each of `MOST_LANES` below a count, so that arrays of vectors stay in registers.
macro_rules! unrolled {
    ($index:ident < $count:expr, $body:block) => {
        unrolled!($index < $count, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
    ($index:ident < $count:expr, $body:block, $($value:literal)*) => {$({
        let $index: usize = $value;
        if $index < $count $body
    })*};
}
pub(super) use unrolled;

/// Returns the vector that the instructions of `$simd` give, if it is one of these.
macro_rules! on_x86 {
    ($simd:expr, $($level:ident => $vector:expr),*) => {$(
        #[cfg(target_arch = "x86_64")]
        if is::<S, pulp::x86::$level>() {
            #[allow(unused_unsafe, clippy::macro_metavars_in_unsafe)]
            return Vector($simd, unsafe { transmute_copy(&$vector) });
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn is<S: 'static, Level: 'static>() -> bool {
    std::any::TypeId::of::<S>() == std::any::TypeId::of::<Level>()
}

/// With it, the high half of a float's bits is the nearest bfloat16, with ties away from 0.
pub const HALF_OF_A_BRAIN: u32 = 0x8000;

impl<S: Simd> Vector<S> {
    #[inline(always)]
    fn of_lanes(simd: S, lane: impl Fn(usize) -> f32) -> Self {
        let mut floats = [0.0; MOST_LANES];
        unrolled!(index < S::F32_LANES, { floats[index] = lane(index) });
        Self(simd, unsafe { transmute_copy(&floats) })
    }

    #[inline(always)]
    fn lane(self, index: usize) -> f32 {
        bytemuck::cast_slice(&[self.1])[index]
    }

    #[inline(always)]
    fn rounded(self) -> S::u32s {
        let half = self.0.splat_u32s(HALF_OF_A_BRAIN);
        self.0.add_u32s(self.0.transmute_u32s_f32s(self.1), half)
    }

    /// Words of two bfloat16 values, from the same lane of each.
    #[inline(always)]
    pub fn paired_with(self, high: Self) -> Self {
        let simd = self.0;
        let low = simd.wrapping_dyn_shr_u32s(self.rounded(), simd.splat_u32s(16));
        let high = simd.and_u32s(high.rounded(), simd.splat_u32s(0xffff_0000));
        Self(simd, simd.transmute_f32s_u32s(simd.or_u32s(low, high)))
    }

    /// Up to two vectors of floats as bfloat16, in order, and then zeros.
    /// Safety: so many are readable there.
    #[inline(always)]
    pub unsafe fn load_as_pairs(simd: S, from: *const f32, count: usize) -> Self {
        let lanes = S::F32_LANES;
        let first = unsafe { Self::load_some(simd, from, count) };
        let second =
            unsafe { Self::load_some(simd, from.wrapping_add(lanes), count.saturating_sub(lanes)) };
        on_x86!(simd, V4 => {
            const ODD_HALVES: [u16; 32] = odd_numbers();
            let (first, second) = (first.rounded(), second.rounded());
            _mm512_permutex2var_epi16(transmute_copy(&first), transmute_copy(&ODD_HALVES), transmute_copy(&second))
        });
        let at = |index: usize| [first, second][index / lanes].lane(index % lanes);
        Self::of_lanes(simd, |lane| at(2 * lane))
            .paired_with(Self::of_lanes(simd, |lane| at(2 * lane + 1)))
    }

    /// Safety: a byte is writable there for each lane.
    #[inline(always)]
    pub unsafe fn store_low_bytes(self, to: *mut u8) {
        let bytes = self.low_bytes();
        unsafe { to.copy_from_nonoverlapping((&raw const bytes.1).cast(), S::F32_LANES) };
    }

    /// In its first lanes.
    #[inline(always)]
    fn low_bytes(self) -> Self {
        on_x86!(self.0,
            V3 => {
                let quads = _mm256_shuffle_epi8(transmute_copy(&self.1), _mm256_set1_epi32(0x0c08_0400));
                _mm256_permutevar8x32_epi32(quads, _mm256_set1_epi64x(4 << 32))
            },
            V4 => _mm512_castsi128_si512(_mm512_cvtepi32_epi8(transmute_copy(&self.1)))
        );
        let mut bytes = [0u8; 4 * MOST_LANES];
        unrolled!(lane < S::F32_LANES, {
            bytes[lane] = self.lane(lane).to_bits() as u8
        });
        Self(self.0, unsafe { transmute_copy(&bytes) })
    }

    /// Safety, of this and the next three: a value is readable there for each lane.
    #[inline(always)]
    pub unsafe fn of_signed_bytes(simd: S, from: *const i8) -> Self {
        on_x86!(simd,
            V3 => _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast()))),
            V4 => _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast())))
        );
        Self::of_lanes(simd, |lane| unsafe { *from.add(lane) }.into())
    }

    /// Each byte without its `shift` lowest bits.
    #[inline(always)]
    pub unsafe fn of_bytes(simd: S, from: *const u8, shift: u32) -> Self {
        let bytes = unsafe { Self::bits_of_bytes(simd, from) };
        let bits =
            simd.wrapping_dyn_shr_u32s(simd.transmute_u32s_f32s(bytes.1), simd.splat_u32s(shift));
        on_x86!(simd,
            V3 => _mm256_cvtepi32_ps(transmute_copy(&bits)),
            V4 => _mm512_cvtepi32_ps(transmute_copy(&bits))
        );
        let bits = Self(simd, simd.transmute_f32s_u32s(bits));
        Self::of_lanes(simd, |lane| bits.lane(lane).to_bits() as i32 as f32)
    }

    #[inline(always)]
    unsafe fn bits_of_bytes(simd: S, from: *const u8) -> Self {
        on_x86!(simd,
            V3 => _mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast())),
            V4 => _mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast()))
        );
        Self::of_lanes(simd, |lane| {
            f32::from_bits(unsafe { *from.add(lane) }.into())
        })
    }

    /// From the bits of FP16 values.
    #[inline(always)]
    pub unsafe fn of_halves(simd: S, from: *const u16) -> Self {
        on_x86!(simd,
            V3 => _mm256_cvtph_ps(_mm_loadu_si128(from.cast())),
            V4 => _mm512_cvtph_ps(_mm256_loadu_si256(from.cast()))
        );
        Self::of_lanes(simd, |lane| {
            crate::weights::from_half(unsafe { *from.add(lane) })
        })
    }

    /// The same, where the low and the high bytes lie apart.
    /// Safety: a byte is readable at both for each lane.
    #[inline(always)]
    pub unsafe fn of_split_halves(simd: S, low: *const u8, high: *const u8) -> Self {
        on_x86!(simd,
            V3 => _mm256_cvtph_ps(_mm_unpacklo_epi8(_mm_loadl_epi64(low.cast()), _mm_loadl_epi64(high.cast()))),
            V4 => {
                let (low, high) = (_mm_loadu_si128(low.cast()), _mm_loadu_si128(high.cast()));
                _mm512_cvtph_ps(_mm256_set_m128i(_mm_unpackhi_epi8(low, high), _mm_unpacklo_epi8(low, high)))
            }
        );
        let half = |lane| unsafe { u16::from_le_bytes([*low.add(lane), *high.add(lane)]) };
        Self::of_lanes(simd, |lane| crate::weights::from_half(half(lane)))
    }

    /// Lanes of this and of `other` in turn, from the first or the second half of each quad; with 16 lanes,
    /// of the whole.
    #[inline(always)]
    fn zipped(self, other: Self, half: usize) -> Self {
        on_x86!(self.0,
            V3 => match half {
                0 => _mm256_unpacklo_ps(transmute_copy(&self.1), transmute_copy(&other.1)),
                _ => _mm256_unpackhi_ps(transmute_copy(&self.1), transmute_copy(&other.1)),
            },
            V4 => {
                let order = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
                let order = _mm512_add_epi32(order, _mm512_set1_epi32(8 * half as i32));
                _mm512_permutex2var_ps(transmute_copy(&self.1), order, transmute_copy(&other.1))
            }
        );
        let first = half * S::F32_LANES / 2;
        Self::of_lanes(self.0, |lane| {
            [self, other][lane % 2].lane(first + lane / 2)
        })
    }

    /// Of the square that the first vectors form.
    #[inline(always)]
    pub fn transposed(mut rows: [Self; MOST_LANES]) -> [Self; MOST_LANES] {
        #[allow(unused_mut, reason = "only x86 changes it")]
        let mut side = S::F32_LANES;
        #[cfg(target_arch = "x86_64")]
        if is::<S, pulp::x86::V3>() {
            // The quads change places here, and are then transposed each on its own.
            side = 4;
            unrolled!(row < 4, {
                unsafe {
                    let (upper, lower) = (
                        transmute_copy(&rows[row].1),
                        transmute_copy(&rows[(row + 4) % 8].1),
                    );
                    rows[row].1 = transmute_copy(&_mm256_permute2f128_ps::<0x20>(upper, lower));
                    rows[(row + 4) % 8].1 =
                        transmute_copy(&_mm256_permute2f128_ps::<0x31>(upper, lower));
                }
            });
        }
        rows = Self::shuffled(Self::shuffled(rows, side), side);
        if side == MOST_LANES {
            rows = Self::shuffled(Self::shuffled(rows, side), side);
        }
        rows
    }

    /// A perfect shuffle of each `side` rows. A square is transposed by one for each bit of its indices.
    #[inline(always)]
    fn shuffled(rows: [Self; MOST_LANES], side: usize) -> [Self; MOST_LANES] {
        let mut new = rows;
        unrolled!(row < S::F32_LANES, {
            let upper = row / side * side + row % side / 2;
            new[row] = rows[upper].zipped(rows[upper + side / 2], row % 2);
        });
        new
    }
}

#[cfg(target_arch = "x86_64")]
const fn odd_numbers() -> [u16; 32] {
    let (mut indices, mut index) = ([0; 32], 0);
    while index < 32 {
        indices[index] = 2 * index as u16 + 1;
        index += 1;
    }
    indices
}

/// Asks the nearest cache for a line.
#[inline(always)]
pub fn fetch<T>(line: *const T) {
    #[cfg(target_arch = "x86_64")]
    unsafe {
        _mm_prefetch::<_MM_HINT_T0>(line.cast())
    };
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags))
    };
    let _ = line;
}
