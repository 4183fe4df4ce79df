//! Where a program's inputs come from: a data set, or what the frozen layers made of it.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, anyhow};

use crate::data::{Loader, Set};
use crate::engine::IndexOutOfRange;

pub struct Feed {
    pub set: Set,

    /// Each sample's values for every input slot, back to back. In a file, they cost no memory.
    pub cache: Option<Mutex<File>>,
}

impl Feed {
    pub fn new(set: &Set) -> Self {
        Self {
            set: set.with_class_numbers(),

            cache: None,
        }
    }

    /// Writes these rows of the loader's batch into `slots`, which hold exactly that many.
    pub fn fill(
        &self,
        loader: &Loader,
        rows: Range<usize>,
        slots: &mut [&mut [f32]],
    ) -> Result<()> {
        let Some(cache) = &self.cache else {
            return loader.fill(rows, slots);
        };
        let file = &mut *cache.lock().unwrap_or_else(PoisonError::into_inner);
        let count = rows.len();
        let sample_bytes: usize = slots.iter().map(|slot| size_of_val(*slot) / count).sum();
        for (place, row) in rows.enumerate() {
            file.seek(SeekFrom::Start(
                loader.sample_index(row) as u64 * sample_bytes as u64,
            ))?;
            for slot in slots.iter_mut() {
                let size = slot.len() / count;
                file.read_exact(bytemuck::cast_slice_mut(&mut slot[place * size..][..size]))
                    .context("cannot read the frozen layers' outputs back")?;
            }
        }
        Ok(())
    }

    /// The engine knows a bad index only by its row in the batch.
    pub fn name_sample(&self, loader: &Loader, error: anyhow::Error) -> anyhow::Error {
        let Some(IndexOutOfRange {
            layer,
            row,
            value,
            limit,
        }) = error.downcast_ref()
        else {
            return error;
        };
        match self.set.name(loader.sample_index(*row)) {
            Ok(sample) => anyhow!(
                "{sample}: layer `{layer}` got the index {value}, but takes whole numbers from 0 to {}",
                limit - 1
            ),
            Err(_) => error,
        }
    }
}
