//! Where a program's inputs come from: a data set, or what the frozen layers made of it.

use std::fs::File;
use std::io::{BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, anyhow};

use super::{Listener, Pass, Stage};
use crate::cpu::{Demand, Engine, IndexOutOfRange};
use crate::data::{Loader, Set};
use crate::weights::Store;

pub struct Feed {
    pub set: Set,
    /// The frozen layers, until they have run, and the folder for their outputs.
    front: Option<(Pass, PathBuf)>,
    /// Each sample's values for every input slot, back to back. In a file, they cost no memory.
    cache: Option<Mutex<File>>,
}

impl Feed {
    pub fn new(set: Set) -> Self {
        Self {
            set,
            front: None,
            cache: None,
        }
    }

    /// A feed of the outputs of `front` in place of the samples.
    pub(super) fn through(self, front: Pass, folder: PathBuf) -> Self {
        let front = Some((front, folder));
        Self { front, ..self }
    }

    pub(super) fn demands(&self) -> impl Iterator<Item = Demand> {
        self.front.iter().flat_map(|(front, _)| front.demands())
    }

    /// Runs the frozen layers over the set, if they have yet to. The order is fixed, so that a
    /// resumed run computes the same bits.
    pub(super) fn prepare(
        &mut self,
        engine: &mut Engine,
        store: &Store,
        listener: Listener,
    ) -> Result<()> {
        let Some((front, folder)) = self.front.take() else {
            return Ok(());
        };
        let failure = || {
            format!(
                "cannot keep the frozen layers' outputs in {} \
                 (`cache_frozen_layers = false` in [Model] does without)",
                folder.display()
            )
        };
        let mut file = BufWriter::new(tempfile::tempfile_in(&folder).with_context(failure)?);
        let stage = Stage::CachingFrozenLayers;
        front.run(engine, store, self, stage, listener, |samples, outputs| {
            for row in 0..samples.len() {
                for output in outputs {
                    let size = output.len() / samples.len();
                    let values = bytemuck::cast_slice(&output[row * size..][..size]);
                    file.write_all(values).with_context(failure)?;
                }
            }
            Ok(())
        })?;
        self.cache = Some(Mutex::new(file.into_inner().with_context(failure)?));
        Ok(())
    }

    /// Writes these rows of the loader's batch into `slots`, which hold exactly that many.
    pub(super) fn fill(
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
    pub(super) fn name_sample(&self, loader: &Loader, error: anyhow::Error) -> anyhow::Error {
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
