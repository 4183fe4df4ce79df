//! Decoded files whose labels come from a table or from masks.

use anyhow::Result;

use super::decoded::Decoded;
use super::masks::IGNORED;
use crate::data::source::Source;
use crate::data::storage::Storage;

pub struct Labelled {
    pub files: Decoded,
    pub labels: Labels,
    /// The label's values in a sample.
    pub size: usize,
}

pub enum Labels {
    Floats(Storage),
    /// A byte for each pixel, among so many classes.
    Masks(Storage, usize),
}

impl Source for Labelled {
    fn len(&self) -> usize {
        self.files.len()
    }

    fn read(&self, index: usize, sample: &mut [f32], scratch: &mut Vec<f32>) -> Result<()> {
        let (input, label) = sample.split_at_mut(sample.len() - self.size);
        self.files.read(index, input, scratch)?;
        let (masks, classes) = match &self.labels {
            Labels::Floats(values) => {
                return values.read(4 * index as u64 * self.size as u64, label);
            }
            Labels::Masks(masks, classes) => (masks, *classes),
        };
        let pixels = self.size / classes;
        scratch.resize(pixels.div_ceil(4), 0.0);
        let mask: &mut [u8] = &mut bytemuck::cast_slice_mut(scratch)[..pixels];
        masks.read(index as u64 * pixels as u64, mask)?;
        label.fill(0.0);
        for (row, &class) in label
            .chunks_mut(classes)
            .zip(&*mask)
            .filter(|it| *it.1 != IGNORED)
        {
            row[usize::from(class)] = 1.0;
        }
        Ok(())
    }

    fn name(&self, index: usize) -> Result<String> {
        self.files.name(index)
    }

    fn identity(&self, index: usize) -> Result<Option<u64>> {
        self.files.identity(index)
    }
}
