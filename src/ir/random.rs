//! The values of `Op::Random`. They depend on no state, so recomputing or resuming repeats them.

#[derive(Clone, Copy)]
pub struct RandomStream(pub [u32; 2]);

impl RandomStream {
    pub fn new(seed: u64, step: u64, stream: u32) -> Self {
        let key = [seed, step, stream.into()]
            .into_iter()
            .fold(0, |key: u64, part| {
                let mixed = (key ^ part)
                    .wrapping_add(0x9e37_79b9_7f4a_7c15)
                    .wrapping_mul(0xbf58_476d_1ce4_e5b9);
                let mixed = (mixed ^ (mixed >> 29)).wrapping_mul(0x94d0_49bb_1331_11eb);
                mixed ^ (mixed >> 32)
            });
        Self([key as u32, (key >> 32) as u32])
    }

    /// Uses only 32-bit arithmetic, so that a loop over indices vectorizes.
    #[inline(always)]
    pub fn at(self, index: u32) -> f32 {
        let mut bits = index;
        for key in self.0 {
            bits ^= key;
            bits = (bits ^ (bits >> 16)).wrapping_mul(0x7feb_352d);
            bits = (bits ^ (bits >> 15)).wrapping_mul(0x846c_a68b);
        }
        (bits >> 8) as i32 as f32 / (1 << 24) as f32
    }
}
