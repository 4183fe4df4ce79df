//! The ways to multiply. A narrow one takes a 32-bit word of each operand, which holds neighbours in depth.

use super::jit::Processor;
use super::simd::Isa;
use super::tuning::{FEWEST_NARROW_COLUMNS, FEWEST_NARROW_ROWS, SHORTEST_NARROW_DEPTH};
use crate::weights::WeightSpec;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dot {
    Floats,
    /// Two bfloat16 values, summed as floats.
    Pairs,
    /// Four bytes, summed as integers.
    Bytes,
    /// The same with no instruction of its own. Two products meet in 16 bits, so `b` gives up a bit.
    SevenBits,
}

impl Dot {
    pub fn per_word(self) -> usize {
        match self {
            Dot::Floats => 1,
            Dot::Pairs => 2,
            Dot::Bytes | Dot::SevenBits => 4,
        }
    }

    pub fn words(self, depth: usize) -> usize {
        depth.div_ceil(self.per_word())
    }

    /// With the row of scales that integers have.
    pub fn panel_rows(self, depth: usize) -> usize {
        self.words(depth) + usize::from(self.is_integer())
    }

    pub fn is_integer(self) -> bool {
        self.per_word() == 4
    }

    /// The largest magnitude of a byte of `b`, and what is added to it: x86 takes that side as unsigned.
    pub fn level_and_offset(self) -> [f32; 2] {
        match self {
            Dot::SevenBits => [63.0, 64.0],
            _ if cfg!(target_arch = "aarch64") => [127.0, 0.0],
            _ => [127.0, 128.0],
        }
    }
}

/// The narrow ways that a program may use.
#[derive(Clone, Copy, Default)]
pub struct Dots {
    pub has_pairs: bool,
    pub of_integers: Option<Dot>,
}

impl Dots {
    pub fn of(isa: Isa) -> Self {
        let (has_pairs, of_integers) = match isa {
            #[cfg(test)]
            Isa::PortableWide => (true, Some(Dot::Bytes)),
            _ if !Processor::widest(isa).is_native() => (false, None),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(_) => (
                is_x86_feature_detected!("avx512bf16"),
                Some(bytes_if(is_x86_feature_detected!("avx512vnni"))),
            ),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(_) => (false, Some(bytes_if(is_x86_feature_detected!("avxvnni")))),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon(_) => (
                std::arch::is_aarch64_feature_detected!("bf16"),
                std::arch::is_aarch64_feature_detected!("dotprod").then_some(Dot::Bytes),
            ),
            _ => (false, None),
        };
        Self {
            has_pairs,
            of_integers,
        }
    }

    /// For a matrix that is packed once, however many rows go by it.
    pub fn for_packed(&self, depth: usize, columns: usize) -> Dot {
        match self.has_pairs && depth >= SHORTEST_NARROW_DEPTH && columns >= FEWEST_NARROW_COLUMNS {
            true => Dot::Pairs,
            false => Dot::Floats,
        }
    }

    /// Each operand is narrowed once for all of the other's lines, which few would not repay.
    pub fn for_product(
        &self,
        [rows, depth, columns]: [usize; 3],
        encoded: Option<&WeightSpec>,
    ) -> Dot {
        match (encoded, self.of_integers) {
            _ if rows < FEWEST_NARROW_ROWS || depth < SHORTEST_NARROW_DEPTH => Dot::Floats,
            (Some(weight), Some(dot)) if weight.dtype.has_few_bits() => dot,
            _ => self.for_packed(depth, columns),
        }
    }
}

#[cfg(target_arch = "x86_64")]
fn bytes_if(has_vnni: bool) -> Dot {
    if has_vnni { Dot::Bytes } else { Dot::SevenBits }
}
