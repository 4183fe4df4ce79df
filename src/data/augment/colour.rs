//! Random changes of a picture's brightness, contrast, saturation and tint.

/// The tint changes by this share of the others, since colours often tell classes apart.
const TINT: f32 = 0.25;

#[derive(Clone, Copy, Debug)]
pub struct Jitter {
    pub strength: f32,
    pub channels: usize,
    /// The largest value of a pixel, if that is known.
    pub white: Option<f32>,
}

impl Jitter {
    pub fn apply(self, seed: u64, planes: &mut [f32]) {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut factor = |share: f32| 1.0 + share * self.strength * (2.0 * random.f32() - 1.0);
        let ([brightness, contrast, saturation], tints) =
            ([1.0; 3].map(&mut factor), [TINT; 3].map(&mut factor));
        let (pixels, mean) = (
            planes.len() / self.channels,
            planes.iter().sum::<f32>() / planes.len() as f32,
        );
        for pixel in 0..pixels {
            let grey = planes[pixel..].iter().step_by(pixels).sum::<f32>() / self.channels as f32;
            for (value, tint) in planes[pixel..].iter_mut().step_by(pixels).zip(tints) {
                let changed = brightness
                    * tint
                    * (mean + contrast * (grey + saturation * (*value - grey) - mean));
                *value = self
                    .white
                    .map_or(changed, |white| changed.clamp(0.0, white));
            }
        }
    }
}
