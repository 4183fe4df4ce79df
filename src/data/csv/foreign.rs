//! Names the files that hold data, but not as a table of text.

use std::path::Path;

use anyhow::{Result, bail};
use serde::de::IgnoredAny;

use crate::data::storage::first_bytes;

const AS_CSV: &str = "save the table as CSV";
const UNPACK: &str = "unpack it, or pack it with gzip";
const AS_FOLDERS: &str = "images and clips go in a folder per class, with `type = dir`";

/// How a file starts, what it then is, and what to do.
const SIGNATURES: &[(&[u8], &str, &str)] = &[
    (b"PAR1\x15", "a Parquet file", "end its name in .parquet"),
    (b"ARROW1\0", "an Arrow or Feather file", AS_CSV),
    (b"\xff\xff\xff\xff", "an Arrow stream", AS_CSV),
    (b"FEA1\0", "a Feather file", AS_CSV),
    (b"Obj\x01", "an Avro file", AS_CSV),
    (b"SQLite format 3\0", "an SQLite database", AS_CSV),
    (b"\x89HDF", "an HDF5 file", AS_CSV),
    (b"MATLAB 5.0", "a MATLAB file", AS_CSV),
    (b"MATLAB 7.3", "a MATLAB file", AS_CSV),
    (b"\x80\x02", "a Python pickle", AS_CSV),
    (b"\x80\x03", "a Python pickle", AS_CSV),
    (b"\x80\x04", "a Python pickle", AS_CSV),
    (b"\x80\x05", "a Python pickle", AS_CSV),
    (b"%PDF-", "a PDF file", AS_CSV),
    (
        b"\xd0\xcf\x11\xe0",
        "an old Excel workbook (.xls)",
        "save it as .xlsx or CSV",
    ),
    (
        b"PK\x03\x04",
        "a workbook (.xlsx, .ods) or a zip archive (.zip, .npz)",
        "save it as .xlsx or CSV, or unpack it",
    ),
    (b"\x28\xb5\x2f\xfd", "packed with zstd", UNPACK),
    (b"\xfd7zXZ", "packed with xz", UNPACK),
    (b"BZh91AY", "packed with bzip2", UNPACK),
    (b"7z\xbc\xaf", "a 7z archive", UNPACK),
    (
        b"\x93NUMPY",
        "a NumPy array",
        "a model file reads it with `type = npy`",
    ),
    (b"\x89PNG", "a PNG image", AS_FOLDERS),
    (b"\xff\xd8\xff", "a JPEG image", AS_FOLDERS),
    (
        b"version https://git-lfs",
        "a Git LFS pointer",
        "fetch the data with `git lfs pull`",
    ),
];

pub fn refuse_other_formats(path: &Path) -> Result<()> {
    let start = first_bytes(path, 4096)?;
    let signed = SIGNATURES.iter().find(|(it, ..)| start.starts_with(it));
    let signed = signed.map(|&(_, format, fix)| (format, fix));
    let is_wav = start.get(8..12) == Some(b"WAVE") && start.starts_with(b"RIFF");
    let found = signed.or(is_wav.then_some(("a WAV clip", AS_FOLDERS)));
    let text = encoding_rs::UTF_8.decode(&start).0;
    match found.or_else(|| Some((text_format(text.trim_start())?, AS_CSV))) {
        Some((format, fix)) => bail!("{} is {format}, not a CSV file; {fix}", path.display()),
        None => Ok(()),
    }
}

fn text_format(start: &str) -> Option<&'static str> {
    let lower = start.to_lowercase();
    let tags = ["<?xml", "<!doctype", "<html", "<table"];
    if tags.iter().any(|tag| lower.starts_with(tag)) {
        return Some("XML or HTML");
    }
    if start.starts_with("{'") || start.starts_with("[{'") {
        return Some("Python's JSON-like text");
    }
    if !start.starts_with(['{', '[']) {
        return None;
    }
    let mut values = serde_json::Deserializer::from_str(start).into_iter::<IgnoredAny>();
    if let Err(error) = values.next()? {
        // Python writes NaN, which JSON lacks.
        return (error.is_eof() || start.starts_with("{\"") || start.starts_with("[{"))
            .then_some("JSON");
    }
    let rest = &start[values.byte_offset()..];
    let line_ends = rest.lines().next().unwrap_or("").trim_matches([' ', ',']);
    let is_alone = rest.trim().is_empty();
    line_ends
        .is_empty()
        .then_some(if is_alone { "JSON" } else { "JSON Lines" })
}
