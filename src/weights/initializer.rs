//! A weight's first values.

use std::f32::consts::TAU;
use std::sync::Arc;

use super::WeightSpec;

#[derive(Clone, Debug, PartialEq)]
pub enum Initializer {
    Zeros,
    Ones,
    LecunNormal,
    LecunUniform,
    XavierNormal,
    XavierUniform,
    HeNormal,
    HeUniform,
    /// Given values, in the order of the weight's `shape`.
    Values(Arc<[f32]>),
}

impl Initializer {
    /// The spellings in a model file. NNTrainer leaves `none` unset; here it is zeros.
    pub const NAMES: &[&str] = &[
        "zeros",
        "ones",
        "none",
        "lecun_normal",
        "lecun_uniform",
        "xavier_normal",
        "xavier_uniform",
        "he_normal",
        "he_uniform",
    ];

    pub fn from_name(name: &str) -> Option<Self> {
        Some(match name.to_ascii_lowercase().as_str() {
            "zeros" | "none" => Self::Zeros,
            "ones" => Self::Ones,
            "lecun_normal" => Self::LecunNormal,
            "lecun_uniform" => Self::LecunUniform,
            "xavier_normal" => Self::XavierNormal,
            "xavier_uniform" => Self::XavierUniform,
            "he_normal" => Self::HeNormal,
            "he_uniform" => Self::HeUniform,
            _ => return None,
        })
    }
}

/// Gives a weight's first values in order. They depend only on the seed and on its own spec, so
/// adding a layer leaves the others as they were.
pub(super) struct Sampler<'a> {
    spec: &'a WeightSpec,
    random: fastrand::Rng,
    position: usize,
}

impl<'a> Sampler<'a> {
    pub fn new(spec: &'a WeightSpec, seed: u64) -> Self {
        let stream = u64::from(crc32fast::hash(spec.name.as_bytes()));
        let mixed =
            fastrand::Rng::with_seed(seed).u64(..) ^ fastrand::Rng::with_seed(!stream).u64(..);
        Self {
            spec,
            random: fastrand::Rng::with_seed(mixed),
            position: 0,
        }
    }

    /// Every call but the last must ask for an even count, as normal values come in pairs.
    pub fn fill(&mut self, out: &mut [f32]) {
        let (fan_in, fan_out) = fans(&self.spec.file.shape);
        match &self.spec.initializer {
            Initializer::Zeros => out.fill(0.0),
            Initializer::Ones => out.fill(1.0),
            Initializer::LecunNormal => self.normal(1.0 / fan_in, out),
            Initializer::XavierNormal => self.normal(2.0 / (fan_in + fan_out), out),
            Initializer::HeNormal => self.normal(2.0 / fan_in, out),
            Initializer::LecunUniform => self.uniform(1.0 / fan_in, out),
            Initializer::XavierUniform => self.uniform(2.0 / (fan_in + fan_out), out),
            Initializer::HeUniform => self.uniform(2.0 / fan_in, out),
            Initializer::Values(values) => {
                out.copy_from_slice(&values[self.position..][..out.len()]);
            }
        }
        self.position += out.len();
    }

    fn uniform(&mut self, variance: f32, out: &mut [f32]) {
        let limit = (3.0 * variance).sqrt();
        out.fill_with(|| limit * (2.0 * self.random.f32() - 1.0));
    }

    /// The Box-Muller transform.
    fn normal(&mut self, variance: f32, out: &mut [f32]) {
        for pair in out.chunks_mut(2) {
            let above_zero = 1.0 - self.random.f32();
            let radius = (-2.0 * variance * above_zero.ln()).sqrt();
            let (sin, cos) = (TAU * self.random.f32()).sin_cos();
            pair.copy_from_slice(&[radius * sin, radius * cos][..pair.len()]);
        }
    }
}

/// NNTrainer's rule, on the shape right-aligned to four axes.
fn fans(file_shape: &[usize]) -> (f32, f32) {
    let from_end = |index: usize| {
        file_shape
            .iter()
            .rev()
            .nth(index)
            .map_or(1.0, |&size| size as f32)
    };
    let [width, height, channels, batch] = [0, 1, 2, 3].map(from_end);
    if batch * channels > 1.0 {
        (channels * height * width, batch * height * width)
    } else if height > 1.0 {
        (height, width)
    } else {
        (width, width)
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Role, Store};
    use super::*;

    fn sample(name: &str, initializer: Initializer, seed: u64) -> Vec<f32> {
        // 64 filters of 32 channels, 3 by 3: the fans are 288 and 576.
        let spec = WeightSpec::new(name, &[3, 3, 32, 64], Role::Kernel, initializer);
        let store = Store::initialize(&[spec.with_file_axes(&[3, 2, 0, 1])], seed).unwrap();
        store.weights[0].to_floats().into_owned()
    }

    #[test]
    fn random_initializers_have_their_variance() {
        for (family, variance) in [
            ("lecun", 1.0 / 288.0),
            ("xavier", 2.0 / 864.0),
            ("he", 2.0 / 288.0),
        ] {
            for (distribution, bounded) in [("normal", false), ("uniform", true)] {
                let name = format!("{family}_{distribution}");
                let values = sample("conv/filter", Initializer::from_name(&name).unwrap(), 1);
                let count = values.len() as f32;
                let mean = values.iter().sum::<f32>() / count;
                let measured = values.iter().map(|value| value * value).sum::<f32>() / count;
                assert!(mean.abs() < 0.03 * measured.sqrt(), "{name}: mean {mean}");
                assert!(
                    (measured / variance - 1.0).abs() < 0.04,
                    "{name}: {measured}"
                );
                let within = values.iter().all(|value| value * value <= 3.001 * variance);
                assert_eq!(within, bounded, "{name}");
            }
        }
    }

    #[test]
    fn values_follow_the_seed_and_the_name() {
        let first = sample("a/filter", Initializer::HeNormal, 1);
        assert_eq!(first, sample("a/filter", Initializer::HeNormal, 1));
        assert_ne!(first, sample("a/filter", Initializer::HeNormal, 2));
        assert_ne!(first, sample("b/filter", Initializer::HeNormal, 1));
    }
}
