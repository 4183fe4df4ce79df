//! A file to read: on disk, or in a caller's memory.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Cursor, Read, Seek, SeekFrom};
use std::path::Path;

pub fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    let found = path.extension().unwrap_or_default();
    extensions
        .iter()
        .any(|extension| found.eq_ignore_ascii_case(extension))
}

/// A file to read. Any path converts into one.
#[derive(Clone, Copy, Debug)]
pub struct Input<'a> {
    /// With `bytes`, only a name: for messages, and for its extension.
    pub(crate) path: &'a Path,
    pub(crate) bytes: Option<&'a [u8]>,
}

impl<'a, P: AsRef<Path> + ?Sized> From<&'a P> for Input<'a> {
    fn from(path: &'a P) -> Self {
        Self {
            path: path.as_ref(),
            bytes: None,
        }
    }
}

impl<'a> Input<'a> {
    /// Bytes that stand for a file. Its `name` shows in messages, and its extension gives the format.
    pub fn in_memory(name: &'a (impl AsRef<Path> + ?Sized), bytes: &'a [u8]) -> Self {
        Self {
            path: name.as_ref(),
            bytes: Some(bytes),
        }
    }

    pub(crate) fn is_folder(self) -> bool {
        self.bytes.is_none() && self.path.is_dir()
    }

    pub(crate) fn open(self) -> io::Result<Opened<'a>> {
        Ok(match self.bytes {
            Some(bytes) => Opened::Memory(bytes, Cell::new(0)),
            None => Opened::Disk(File::open(self.path)?),
        })
    }
}

/// It is read through a shared reference, as a `File` is.
pub enum Opened<'a> {
    Disk(File),
    Memory(&'a [u8], Cell<u64>),
}

trait Stream: Read + Seek {}

impl<T: Read + Seek> Stream for T {}

impl Opened<'_> {
    pub fn size(&self) -> io::Result<u64> {
        match self {
            Self::Disk(file) => Ok(file.metadata()?.len()),
            Self::Memory(bytes, _) => Ok(bytes.len() as u64),
        }
    }

    fn with<T>(&self, act: impl FnOnce(&mut dyn Stream) -> T) -> T {
        match self {
            Self::Disk(file) => act(&mut &*file),
            Self::Memory(bytes, position) => {
                let mut cursor = Cursor::new(bytes);
                cursor.set_position(position.get());
                let result = act(&mut cursor);
                position.set(cursor.position());
                result
            }
        }
    }
}

impl Read for &Opened<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.with(|stream| stream.read(out))
    }
}

impl Seek for &Opened<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.with(|stream| stream.seek(to))
    }
}
