//! A weight's numbers: in memory, or in a file whose pages come in as they are read.
#![allow(unsafe_code)]

use std::io::{self, Write};
use std::ops::{Deref, DerefMut};
use std::path::Path;
use std::sync::Arc;

use bytemuck::Pod;
use memmap2::Mmap;

#[derive(Clone, Debug)]
pub struct Held<T> {
    /// Empty while there is a file.
    in_memory: Vec<T>,
    file: Option<Arc<Mmap>>,
}

/// The same for any kind of number.
pub trait Streams {
    fn move_to(&mut self, folder: &Path) -> io::Result<()>;
    /// Lets go of the pages that have been read from a file.
    fn release(&self);
}

impl<T: Pod> Streams for Held<T> {
    fn move_to(&mut self, folder: &Path) -> io::Result<()> {
        let mut file = tempfile::tempfile_in(folder)?;
        file.write_all(bytemuck::cast_slice(self))?;
        // Safety: the file has no name, so nothing else can change it.
        self.file = Some(unsafe { Mmap::map(&file) }?.into());
        self.in_memory = Vec::new();
        Ok(())
    }

    fn release(&self) {
        #[cfg(unix)]
        if let Some(file) = &self.file {
            // Safety: the pages are never written, so they come back the same. Failing only keeps them.
            let _ = unsafe { file.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
        }
    }
}

impl<T> From<Vec<T>> for Held<T> {
    fn from(in_memory: Vec<T>) -> Self {
        Self {
            in_memory,
            file: None,
        }
    }
}

impl<T: Pod> Deref for Held<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        self.file
            .as_ref()
            .map_or(&self.in_memory, |file| bytemuck::cast_slice(file))
    }
}

impl<T: Pod> DerefMut for Held<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        if let Some(file) = self.file.take() {
            self.in_memory = bytemuck::cast_slice(&file).to_vec();
        }
        &mut self.in_memory
    }
}

impl<T: Pod + PartialEq> PartialEq for Held<T> {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}
