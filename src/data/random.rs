//! `type = random`: uniform inputs and one-hot labels, for trying a model without data.

use anyhow::Result;

use super::keys::RANDOM;
use super::permutation::mix;
use super::ports::Ports;
use super::source::Source;
use crate::config::Properties;

pub struct Random {
    ports: Ports,
    min: f32,
    max: f32,
    len: usize,
    /// Differs between the training, validation and test sets.
    seed: u64,
}

impl Random {
    pub fn new(keys: &Properties, ports: &Ports) -> Self {
        Self {
            ports: ports.clone(),
            min: keys.get(RANDOM.min),
            max: keys.get(RANDOM.max),
            len: keys.get(RANDOM.num_samples),
            seed: crc32fast::hash(keys.name.as_bytes()).into(),
        }
    }
}

impl Source for Random {
    fn len(&self) -> usize {
        self.len
    }

    fn read(&self, index: usize, sample: &mut [f32], _: &mut Vec<f32>) -> Result<()> {
        let mut random = fastrand::Rng::with_seed(mix(&[self.seed, index as u64]));
        let (inputs, mut labels) = sample.split_at_mut(self.ports.input_size());
        // Rounding must not reach `max`, which as an embedding's index would be out of range.
        let highest = self.max.next_down().max(self.min);
        inputs.fill_with(|| (self.min + (self.max - self.min) * random.f32()).min(highest));
        labels.fill(0.0);
        for port in self.ports.label_ports() {
            let (label, rest) = labels.split_at_mut(port.size());
            for row in label.chunks_mut(port.shape[2]) {
                match row {
                    [flag] => *flag = random.bool().into(),
                    _ => row[random.u32(..row.len() as u32) as usize] = 1.0,
                }
            }
            labels = rest;
        }
        Ok(())
    }

    fn name(&self, index: usize) -> Result<String> {
        Ok(format!("random sample {}", index + 1))
    }
}
