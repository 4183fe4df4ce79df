//! The `.safetensors` container, with our version and checksum in its metadata.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use safetensors::tensor::{Dtype, Metadata, TensorInfo};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::floats::{Element, Floats, read_vec, seek};
use crate::diagnostic::{Input, Opened, write_atomically};

const VERSION: u32 = 2;
const VERSION_KEY: &str = "trainer.format_version";
/// The CRC-32 of the whole file, taken with `BLANK_CHECKSUM` in this value's place.
const CHECKSUM_KEY: &str = "trainer.checksum";
const BLANK_CHECKSUM: &str = "00000000";
/// The format's own limit.
const LONGEST_HEADER: u64 = 100_000_000;

/// A tensor to write.
pub struct Entry<'a> {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub write: Writer<'a>,
}

type Writer<'a> = Box<dyn Fn(&mut dyn Write) -> Result<()> + 'a>;

/// The same entries and metadata always give the same bytes.
pub fn write(path: &Path, mut entries: Vec<Entry>, metadata: &[(&str, String)]) -> Result<()> {
    // Wider elements first, so that every tensor is aligned.
    entries.sort_by_key(|entry| Reverse(entry.dtype.bitsize()));
    let write_with = |checksum: &str, out: &mut dyn Write| {
        let version = VERSION.to_string();
        let mut texts = BTreeMap::from([(CHECKSUM_KEY, checksum), (VERSION_KEY, &version)]);
        texts.extend(metadata.iter().map(|(key, text)| (*key, text.as_str())));
        write_plain(out, &entries, texts)
    };
    let mut checksum = Checksum::default();
    write_with(BLANK_CHECKSUM, &mut checksum)?;
    write_atomically(path, |out| write_with(&checksum.text(), out))
}

/// With no metadata but these `texts`.
pub fn write_plain(
    out: &mut dyn Write,
    entries: &[Entry],
    texts: BTreeMap<&str, &str>,
) -> Result<()> {
    let header = header(entries, texts)?;
    out.write_all(&(header.len() as u64).to_le_bytes())?;
    out.write_all(&header)?;
    entries.iter().try_for_each(|entry| (entry.write)(out))
}

fn header(entries: &[Entry], texts: BTreeMap<&str, &str>) -> Result<Vec<u8>> {
    #[derive(Serialize)]
    struct Header<'a> {
        #[serde(rename = "__metadata__")]
        texts: BTreeMap<&'a str, &'a str>,
        #[serde(flatten)]
        fields: Map<String, Value>,
    }
    let mut fields = Map::new();
    let mut offset = 0;
    for Entry {
        name, dtype, shape, ..
    } in entries
    {
        let end = offset + shape.iter().product::<usize>() * dtype.bitsize() / 8;
        let info = json!({ "dtype": dtype, "shape": shape, "data_offsets": [offset, end] });
        fields.insert(name.clone(), info);
        offset = end;
    }
    let mut text = serde_json::to_vec(&Header { texts, fields })?;
    text.resize(text.len().next_multiple_of(8), b' ');
    Ok(text)
}

#[derive(Default)]
struct Checksum(crc32fast::Hasher);

impl Checksum {
    fn text(&self) -> String {
        format!("{:08x}", self.0.clone().finalize())
    }
}

impl Write for Checksum {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// An open file whose header fits its size and, if it is ours, whose checksum is right.
pub struct Archive<'f> {
    pub file: Opened<'f>,
    header: Metadata,
    data_start: u64,
}

impl<'f> Archive<'f> {
    pub fn open(input: Input<'f>) -> Result<Self> {
        let file = input.open()?;
        let size = file.size()?;
        ensure!(size >= 8, "it is empty or truncated ({size} bytes)");
        let length = read_vec::<u64>(&file, 1)?[0];
        if length > LONGEST_HEADER.min(size - 8) {
            let hint = if length.to_le_bytes() == *b"version " {
                "it is a Git LFS pointer; fetch the real file with `git lfs pull`"
            } else {
                "it is truncated, damaged or not a safetensors file"
            };
            bail!("{hint}");
        }
        let text = read_vec::<u8>(&file, length as usize)?;
        let header: Metadata = serde_json::from_slice(&text).context("its header is damaged")?;
        let data_start = 8 + length;
        let expected = data_start.saturating_add(header.data_len() as u64);
        ensure!(
            size == expected,
            "it is truncated or damaged: it has {size} bytes, and its header describes {expected}"
        );
        let archive = Self {
            file,
            header,
            data_start,
        };
        if archive.is_ours() {
            archive.verify(text)?;
        }
        Ok(archive)
    }

    /// Either key will do, so that damage to one cannot switch the check off.
    pub fn is_ours(&self) -> bool {
        self.text(VERSION_KEY).or(self.text(CHECKSUM_KEY)).is_some()
    }

    fn verify(&self, mut header: Vec<u8>) -> Result<()> {
        let stored = self.text(CHECKSUM_KEY).unwrap_or_default();
        let field = format!("\"{CHECKSUM_KEY}\":\"");
        let mut places = header.windows(field.len() + BLANK_CHECKSUM.len());
        if let Some(start) = places.position(|text| text.starts_with(field.as_bytes())) {
            header[start + field.len()..][..BLANK_CHECKSUM.len()]
                .copy_from_slice(BLANK_CHECKSUM.as_bytes());
        }
        let mut checksum = Checksum::default();
        checksum.write_all(&(header.len() as u64).to_le_bytes())?;
        checksum.write_all(&header)?;
        io::copy(
            &mut io::BufReader::with_capacity(1 << 16, &self.file),
            &mut checksum,
        )?;
        ensure!(
            checksum.text() == stored,
            "it is damaged: its checksum does not match its content"
        );
        ensure!(
            self.version()
                .is_some_and(|version| (1..=VERSION).contains(&version)),
            "it has format version {}, and this trainer reads versions 1 to {VERSION}; update trainer",
            self.text(VERSION_KEY).unwrap_or_default()
        );
        Ok(())
    }

    pub fn version(&self) -> Option<u32> {
        self.text(VERSION_KEY)?.parse().ok()
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.header
            .metadata()
            .as_ref()?
            .get(key)
            .map(String::as_str)
    }

    pub fn names(&self) -> Vec<String> {
        let mut names = self.header.offset_keys();
        names.sort();
        names
    }

    pub fn info(&self, name: &str) -> Option<&TensorInfo> {
        self.header.info(name)
    }

    fn required(&self, name: &str) -> Result<&TensorInfo> {
        self.info(name)
            .with_context(|| format!("the file has no tensor `{name}`"))
    }

    /// The values of a float tensor from element `first` on.
    pub fn floats<'a>(&'a self, name: &str, first: usize, axes: &'a [usize]) -> Result<Floats<'a>> {
        let info = self.required(name)?;
        let element = match info.dtype {
            Dtype::F16 => Element::F16,
            Dtype::BF16 => Element::Bf16,
            Dtype::F32 => Element::F32,
            Dtype::F64 => Element::F64,
            other => {
                bail!("`{name}` is {other}, and only F32, F16, BF16 and F64 tensors can be read")
            }
        };
        let offset = self.data_start + (info.data_offsets.0 + first * element.bytes()) as u64;
        Ok(Floats {
            file: &self.file,
            offset,
            element,
            axes,
        })
    }

    /// Moves `file` to the start of a tensor, which must have that many bytes.
    pub fn seek_to(&self, name: &str, bytes: usize) -> Result<()> {
        let (start, end) = self.required(name)?.data_offsets;
        ensure!(
            end - start == bytes,
            "`{name}` has {} bytes in place of {bytes}",
            end - start
        );
        seek(&self.file, self.data_start + start as u64)
    }

    pub fn read_exact<T: bytemuck::Pod>(&self, name: &str, out: &mut [T]) -> Result<()> {
        self.seek_to(name, size_of_val(out))?;
        Ok((&self.file).read_exact(bytemuck::cast_slice_mut(out))?)
    }
}
