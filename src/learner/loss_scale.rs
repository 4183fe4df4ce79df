//! The factor that keeps FP16 gradients from underflowing.

use serde::{Deserialize, Serialize};

/// The loss scale doubles after this many training steps, as in NNTrainer.
const GROWTH_INTERVAL: u32 = 2001;

const MAX_LOSS_SCALE: f32 = (1 << 24) as f32;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LossScale {
    pub scale: f32,
    pub good_steps: u32,
}

impl LossScale {
    pub fn new(scale: f32) -> Self {
        Self {
            scale,
            good_steps: 0,
        }
    }

    /// Returns false if it can go no lower.
    pub fn back_off(&mut self) -> bool {
        let lowered = self.scale > 1.0;
        self.scale = if self.scale <= 1.5 {
            1.0
        } else {
            self.scale / 2.0
        };
        lowered
    }

    pub fn count_good_step(&mut self) {
        self.good_steps += 1;
        if self.good_steps >= GROWTH_INTERVAL {
            *self = Self::new((self.scale * 2.0).min(MAX_LOSS_SCALE));
        }
    }
}
