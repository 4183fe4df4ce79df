//! Shuffling that stores nothing: any position of the order can be computed alone.

/// Combines numbers into one seed, with SplitMix64's mixing.
pub fn mix(parts: &[u64]) -> u64 {
    parts.iter().fold(0, |state, &part| {
        let mut x = (state ^ part).wrapping_add(0x9e37_79b9_7f4a_7c15);
        x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ (x >> 31)
    })
}

/// A random order of `0..len`: a Feistel network over the next power of four, applied again until
/// the result is in range.
#[derive(Clone, Copy)]
pub struct Permutation {
    len: u64,
    half_bits: u32,
    key: u64,
}

impl Permutation {
    const ROUNDS: u64 = 6;
    /// Narrower halves give too few distinct orders.
    const LEAST_BITS: u32 = 6;

    pub fn new(len: usize, key: u64) -> Self {
        let bits = len.next_power_of_two().ilog2().max(Self::LEAST_BITS);
        Self {
            len: len as u64,
            half_bits: bits.div_ceil(2),
            key: mix(&[key]),
        }
    }

    /// `position` is below the length.
    pub fn at(&self, position: usize) -> usize {
        let mask = (1 << self.half_bits) - 1;
        let mut value = position as u64;
        loop {
            let (mut left, mut right) = (value >> self.half_bits, value & mask);
            for round in 0..Self::ROUNDS {
                (left, right) = (
                    right,
                    left ^ (mix(&[self.key ^ (round << 32 | right)]) & mask),
                );
            }
            value = left << self.half_bits | right;
            if value < self.len {
                return value as usize;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Permutation;

    #[test]
    fn visits_every_index_once() {
        for len in [1, 2, 3, 63, 64, 65, 1000, 4097] {
            let order = Permutation::new(len, 7);
            let mut seen: Vec<_> = (0..len).map(|position| order.at(position)).collect();
            seen.sort();
            assert_eq!(seen, Vec::from_iter(0..len));
        }
    }

    #[test]
    fn every_pair_is_as_likely_to_come_first() {
        let mut counts = [[0; 5]; 5];
        for key in 0..20_000 {
            let order = Permutation::new(5, key);
            counts[order.at(0)][order.at(1)] += 1;
        }
        for (first, second) in (0..25).map(|pair| (pair / 5, pair % 5)) {
            let expected = if first == second { 0..1 } else { 870..1130 };
            assert!(expected.contains(&counts[first][second]), "{counts:?}");
        }
    }
}
