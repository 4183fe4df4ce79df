//! `scale`, `mean`, `std` and `standardize`, all as one multiplication and one addition.

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::keys::{EVERY_SET, SCALING_KEYS};
use super::ports::describe;
use crate::config::Properties;
use crate::model::Port;

/// `value · scale + offset`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Affine {
    pub scale: Vec<f32>,
    pub offset: Vec<f32>,
    /// The shape of `scale` and `offset`, which broadcasts against the port's.
    pub shape: [usize; 3],
    /// How many neighbouring values share a scale.
    run: usize,
}

impl Affine {
    fn new(port: &Port, shape: [usize; 3], pairs: impl Iterator<Item = (f64, f64)>) -> Self {
        let (scale, offset): (Vec<f32>, _) = pairs
            .map(|(scale, offset)| (scale as f32, offset as f32))
            .unzip();
        let run = run_length(port, shape);
        Self {
            scale,
            offset,
            shape,
            run,
        }
    }

    /// What `scale`, `mean` and `std` say, if anything.
    pub(super) fn of_keys(keys: &Properties, port: &Port) -> Result<Option<Self>> {
        if !SCALING_KEYS.iter().any(|key| keys.is_set(key)) {
            return Ok(None);
        }
        let scale = keys.get(EVERY_SET.scale).unwrap_or(1.0);
        let [means, deviations] = [EVERY_SET.mean, EVERY_SET.std].map(|key| keys.get(key));
        let count = means.len().max(deviations.len()).max(1);
        let shape = if count == 1 {
            [1; 3]
        } else {
            channel_shape(port)
        };
        let channels: usize = channel_shape(port).iter().product();
        for (key, given) in [
            (EVERY_SET.mean, means.len()),
            (EVERY_SET.std, deviations.len()),
        ] {
            if given > 1 && given != channels {
                let port = describe(port);
                let message = format!("{given} values do not fit the input {port}");
                bail!(
                    keys.error(key, message)
                        .help(format!("write 1 or {channels}"))
                );
            }
        }
        let pair = |index: usize| {
            let pick = |values: &[f64]| values.get(index).or(values.first()).copied();
            let deviation = pick(&deviations).unwrap_or(1.0);
            (scale / deviation, -pick(&means).unwrap_or(0.0) / deviation)
        };
        Ok(Some(Self::new(port, shape, (0..count).map(pair))))
    }

    /// Makes every value for which `keep` is true, by its place in the port, pass unchanged.
    pub(super) fn except(
        self,
        port: &Port,
        shape: [usize; 3],
        keep: impl Fn(usize) -> bool,
    ) -> Self {
        let run = run_length(port, shape);
        let pair = |index: usize| {
            let own = index * run / self.run % self.scale.len();
            match keep(index * run) {
                true => (1.0, 0.0),
                false => (self.scale[own].into(), self.offset[own].into()),
            }
        };
        Self::new(port, shape, (0..shape.iter().product()).map(pair))
    }

    pub(super) fn inverse(&self) -> Self {
        let pairs = self.scale.iter().zip(&self.offset);
        let (scale, offset): (Vec<f32>, _) = pairs
            .map(|(scale, offset)| (1.0 / scale, -offset / scale))
            .unzip();
        Self {
            scale,
            offset,
            ..*self
        }
    }

    /// Whether this was made for a port of that shape.
    pub(super) fn fits(&self, port: &Port) -> bool {
        let count: usize = self.shape.iter().product();
        let mut sides = self.shape.iter().zip(port.shape);
        sides.all(|(&own, side)| own == 1 || own == side)
            && [self.scale.len(), self.offset.len()] == [count; 2]
            && (count == 1 || self.run == run_length(port, self.shape))
    }

    /// `values` holds whole samples.
    pub fn apply(&self, values: &mut [f32]) {
        let pairs = || self.scale.iter().zip(&self.offset);
        if self.run == 1 && self.scale.len() > 1 {
            for row in values.chunks_mut(self.scale.len()) {
                for (value, (scale, offset)) in row.iter_mut().zip(pairs()) {
                    *value = *value * scale + offset;
                }
            }
            return;
        }
        for (run, (scale, offset)) in values.chunks_mut(self.run.max(1)).zip(pairs().cycle()) {
            run.iter_mut()
                .for_each(|value| *value = *value * scale + offset);
        }
    }
}

/// The values of the axes after the last one along which `shape` varies.
fn run_length(port: &Port, shape: [usize; 3]) -> usize {
    let varying = shape.iter().rposition(|&side| side > 1);
    port.shape[varying.map_or(0, |axis| axis + 1)..]
        .iter()
        .product()
}

/// One value per channel or, where there is one channel, per column.
pub fn channel_shape(port: &Port) -> [usize; 3] {
    match port.shape {
        [1, _, columns] => [1, 1, columns],
        [channels, ..] => [channels, 1, 1],
    }
}

/// Running means and variances of one port's values, by Welford's method.
pub struct Moments {
    port: Port,
    shape: [usize; 3],
    /// The count, the mean and the sum of squared deviations.
    cells: Vec<[f64; 3]>,
}

impl Moments {
    pub fn new(port: &Port, shape: [usize; 3]) -> Self {
        let cells = vec![[0.0; 3]; shape.iter().product()];
        Self {
            port: port.clone(),
            shape,
            cells,
        }
    }

    /// Padding, which is NaN, does not count.
    pub fn add(&mut self, values: &[f32]) {
        let run = run_length(&self.port, self.shape);
        for cycle in values.chunks(run * self.cells.len()) {
            for (run, [count, mean, squares]) in cycle.chunks(run).zip(&mut self.cells) {
                for &value in run.iter().filter(|value| !value.is_nan()) {
                    let distance = f64::from(value) - *mean;
                    *count += 1.0;
                    *mean += distance / *count;
                    *squares += distance * (f64::from(value) - *mean);
                }
            }
        }
    }

    /// The map to mean 0 and deviation 1. A constant column is only moved.
    pub fn standardizer(&self) -> Affine {
        let pair = |&[count, mean, squares]: &[f64; 3]| {
            let deviation = (squares / count).sqrt();
            let deviation = if deviation > 1e-30 { deviation } else { 1.0 };
            (1.0 / deviation, -mean / deviation)
        };
        Affine::new(&self.port, self.shape, self.cells.iter().map(pair))
    }
}
