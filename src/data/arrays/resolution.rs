//! Finds values that are too far from zero for float32 to tell apart, such as timestamps.

use anyhow::{Result, bail};

use super::Arrays;

/// Above this, float32 skips whole numbers.
const LAST_EXACT: f32 = (1 << f32::MANTISSA_DIGITS) as f32;
/// A value that varies needs about this many floats between its least and its greatest.
const FEWEST_LEVELS: f32 = 16.0;

struct Far {
    place: usize,
    least: f32,
    greatest: f32,
    /// In the file, before rounding.
    varies: bool,
}

impl Arrays {
    /// Refuses an input whose differences from sample to sample are lost in reading it.
    pub fn check_resolution(&self) -> Result<()> {
        let array = &self.inputs;
        let (size, width) = (array.record_size(), array.element.bytes());
        let mut values = vec![0.0; size];
        array.read(0, &mut values)?;
        let far = (0..size).filter(|&place| values[place].abs() >= LAST_EXACT);
        let mut far = Vec::from_iter(far.map(|place| Far {
            place,
            least: values[place],
            greatest: values[place],
            varies: false,
        }));
        if far.is_empty() || array.element.is_f32() {
            return Ok(());
        }
        let (mut first, mut bytes) = (vec![0_u8; size * width], vec![0_u8; size * width]);
        array.storage.read(array.start, &mut first)?;
        for index in 1..array.len as u64 {
            let offset = array.start + index * bytes.len() as u64;
            array.storage.read(offset, &mut bytes)?;
            for value in &mut far {
                let own = value.place * width..(value.place + 1) * width;
                value.varies |= bytes[own.clone()] != first[own];
            }
            array.element.decode(&mut bytes, &mut values);
            for value in &mut far {
                value.least = value.least.min(values[value.place]);
                value.greatest = value.greatest.max(values[value.place]);
            }
        }
        let is_lost = |value: &&Far| {
            let step = value.least.next_up() - value.least;
            value.varies && value.greatest - value.least < FEWEST_LEVELS * step
        };
        if let Some(value) = far.iter().find(is_lost) {
            bail!(
                "{}: value {} of the samples lies near {:e}, where float32 cannot tell them apart \
                 (it holds whole numbers exactly only up to {LAST_EXACT})\n\
                 subtract that offset before saving, or number ids from 0",
                array.path.display(),
                value.place + 1,
                value.least
            );
        }
        Ok(())
    }
}
