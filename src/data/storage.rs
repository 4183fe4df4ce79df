//! Bytes that can be read at any offset without being held in memory.
//!
//! Reading is by system call, not by mapping: mapped pages would count as the process's memory.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use bytemuck::Pod;
use flate2::bufread::MultiGzDecoder;
use tempfile::{SpooledData, SpooledTempFile};

/// A spool stays in memory up to this size.
const SMALL_SPOOL: usize = 128 << 10;
/// Reads of up to this size, made in file order, share one system call for `READ_AHEAD` bytes.
const SMALL_READ: usize = 1 << 10;
const READ_AHEAD: u64 = 16 << 10;

pub struct Storage {
    /// For errors.
    name: String,
    len: u64,
    medium: Medium,
}

enum Medium {
    Memory(Vec<u8>),
    Disk(File, Mutex<ReadAhead>),
}

#[derive(Default)]
struct ReadAhead {
    start: u64,
    bytes: Vec<u8>,
    previous_offset: u64,
}

impl Storage {
    /// The file's bytes as they are.
    pub fn open(path: &Path) -> Result<Self> {
        let file = open_file(path)?;
        let len = file.metadata()?.len();
        Ok(Self {
            name: path.display().to_string(),
            len,
            medium: Medium::Disk(file, Mutex::default()),
        })
    }

    /// The file's bytes, unpacked into a spool if it is gzipped.
    pub fn unpacked(path: &Path) -> Result<Self> {
        if !is_gzip(&mut BufReader::new(open_file(path)?))? {
            return Self::open(path);
        }
        let mut spool = Spool::new();
        io::copy(&mut stream(path)?, &mut spool.0)
            .with_context(|| format!("cannot unpack {}", path.display()))?;
        spool.finish()
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn drop_read_ahead(&self) {
        if let Medium::Disk(_, ahead) = &self.medium {
            *ahead.lock().unwrap_or_else(PoisonError::into_inner) = ReadAhead::default();
        }
    }

    /// Fills `values` from the bytes at `offset`.
    pub fn read<T: Pod>(&self, offset: u64, values: &mut [T]) -> Result<()> {
        self.read_bytes(offset, bytemuck::cast_slice_mut(values))
            .with_context(|| format!("cannot read {}", self.name))
    }

    /// The `index`-th of the values that were pushed to a spool.
    pub fn get<T: Pod>(&self, index: usize) -> Result<T> {
        let mut value = [T::zeroed()];
        self.read(index as u64 * size_of::<T>() as u64, &mut value)?;
        Ok(value[0])
    }

    fn read_bytes(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        let end = offset + bytes.len() as u64;
        if end > self.len {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let (file, ahead) = match &self.medium {
            Medium::Memory(all) => {
                bytes.copy_from_slice(&all[offset as usize..end as usize]);
                return Ok(());
            }
            Medium::Disk(file, ahead) => (file, ahead),
        };
        if cfg!(unix) && bytes.len() > SMALL_READ {
            // With no lock, since such a read leaves the file's position alone.
            return read_at(file, offset, bytes);
        }
        let ahead = &mut *ahead.lock().unwrap_or_else(PoisonError::into_inner);
        let step = offset.wrapping_sub(std::mem::replace(&mut ahead.previous_offset, offset));
        if offset < ahead.start || end > ahead.start + ahead.bytes.len() as u64 {
            if bytes.len() > SMALL_READ || step > SMALL_READ as u64 {
                return read_at(file, offset, bytes);
            }
            ahead.start = offset;
            ahead
                .bytes
                .resize(READ_AHEAD.min(self.len - offset) as usize, 0);
            read_at(file, offset, &mut ahead.bytes).inspect_err(|_| ahead.bytes.clear())?;
        }
        bytes.copy_from_slice(&ahead.bytes[(offset - ahead.start) as usize..][..bytes.len()]);
        Ok(())
    }
}

#[cfg(unix)]
fn read_at(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, bytes, offset)
}

#[cfg(not(unix))]
fn read_at(mut file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    file.seek(SeekFrom::Start(offset))?;
    file.read_exact(bytes)
}

/// Collects decoded data in a temporary file that has no name, so that no kill leaves it behind.
pub struct Spool(BufWriter<SpooledTempFile>);

impl Spool {
    pub fn new() -> Self {
        Self(BufWriter::with_capacity(
            32 << 10,
            SpooledTempFile::new(SMALL_SPOOL),
        ))
    }

    pub fn push<T: Pod>(&mut self, values: &[T]) -> Result<()> {
        let bytes = bytemuck::cast_slice(values);
        self.0.write_all(bytes).with_context(spool_failure)
    }

    pub fn finish(self) -> Result<Storage> {
        let flushed = self.0.into_inner().map_err(|error| error.into_error());
        let mut spooled = flushed.with_context(spool_failure)?;
        let len = spooled.seek(SeekFrom::End(0))?;
        let medium = match spooled.into_inner() {
            SpooledData::InMemory(cursor) => Medium::Memory(cursor.into_inner()),
            SpooledData::OnDisk(file) => Medium::Disk(file, Mutex::default()),
        };
        let name = "the temporary copy of the data".to_owned();
        Ok(Storage { name, len, medium })
    }
}

impl Write for Spool {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

fn spool_failure() -> String {
    let folder = std::env::temp_dir();
    format!(
        "cannot keep the decoded data in {} (TMPDIR picks another folder)",
        folder.display()
    )
}

fn open_file(path: &Path) -> Result<File> {
    let failure = || format!("cannot open {}", path.display());
    let found = path.metadata().with_context(failure)?;
    let name = path.display();
    ensure!(
        !found.is_dir(),
        "{name} is a folder; class folders take `type = dir`"
    );
    ensure!(
        found.is_file(),
        "{name} is not a regular file, and data is read more than once"
    );
    ensure!(found.len() > 0, "{name} is empty");
    File::open(path).with_context(failure)
}

fn is_gzip(file: &mut impl BufRead) -> io::Result<bool> {
    Ok(file.fill_buf()?.starts_with(&[0x1f, 0x8b, 8]))
}

/// The file from its start, unpacked on the way if it is gzipped.
pub fn stream(path: &Path) -> Result<Box<dyn Read>> {
    let mut file = BufReader::new(open_file(path)?);
    Ok(match is_gzip(&mut file)? {
        true => Box::new(MultiGzDecoder::new(file)),
        false => Box::new(file),
    })
}

/// The first `most` bytes of `stream`, or all of a shorter file.
pub fn first_bytes(path: &Path, most: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = stream(path)?.take(most).read_to_end(&mut bytes);
    read.with_context(|| format!("cannot read {}", path.display()))?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::Spool;

    #[test]
    fn a_spool_on_disk_reads_back_in_any_order() {
        let count = 100_000;
        let mut spool = Spool::new();
        spool.push(&Vec::from_iter(0..count as u64)).unwrap();
        let storage = spool.finish().unwrap();
        let scattered = (0..count).map(|index| index * 7919 % count);
        for index in (0..count).chain((0..count).rev()).chain(scattered) {
            assert_eq!(storage.get::<u64>(index).unwrap(), index as u64);
        }
        assert!(storage.get::<u64>(count).is_err());
    }
}
