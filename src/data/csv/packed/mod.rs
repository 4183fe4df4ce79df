//! Workbooks and Parquet files. Each is written out once as CSV, so that every rule for tables holds for it.
#![cfg_attr(not(any(feature = "xlsx", feature = "parquet")), allow(unused))]

#[cfg(feature = "parquet")]
mod durations;
#[cfg(feature = "parquet")]
mod parquet;
#[cfg(feature = "xlsx")]
mod xlsx;

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, bail, ensure};

use crate::data::storage::{Spool, Storage};
use crate::data::watch::{Stamp, stamp};
use crate::diagnostic::{decoded, has_extension};

/// A small file can stand for any number of cells.
const MOST_CELLS: u64 = 1 << 31;

/// A file is opened many times over, so the text of the latest stays.
static LATEST: Mutex<Option<(Origin, Arc<Storage>)>> = Mutex::new(None);

type Origin = (PathBuf, Stamp, Option<Arc<str>>);

pub fn is_workbook(path: &Path) -> bool {
    has_extension(path, &["xlsx", "xlsm"])
}

pub fn is_packed(path: &Path) -> bool {
    is_workbook(path) || has_extension(path, &["parquet", "pq"])
}

/// With commas between cells and decimal points. A workbook's rows keep their numbers.
pub fn as_text(path: &Path, sheet: Option<&Arc<str>>) -> Result<impl Read + use<>> {
    let origin = (path.to_owned(), stamp(path), sheet.cloned());
    let mut latest = LATEST.lock().unwrap_or_else(PoisonError::into_inner);
    let text = match latest.take().filter(|(known, _)| *known == origin) {
        Some((_, text)) => text,
        None => decoded(|| convert(path, sheet.map(|it| &**it)))
            .with_context(|| format!("cannot read {}", path.display()))?
            .into(),
    };
    *latest = Some((origin, text.clone()));
    Ok(Text { text, position: 0 })
}

fn convert(path: &Path, sheet: Option<&str>) -> Result<Storage> {
    let mut rows = csv::WriterBuilder::new()
        .flexible(true)
        .from_writer(Spool::new());
    let is_workbook = is_workbook(path);
    ensure!(
        is_workbook || sheet.is_none(),
        "only a workbook has a `sheet`"
    );
    match is_workbook {
        #[cfg(feature = "xlsx")]
        true => xlsx::convert(path, sheet, &mut rows)?,
        #[cfg(feature = "parquet")]
        false => parquet::convert(path, &mut rows)?,
        #[allow(unreachable_patterns)]
        _ => bail!(
            "this build lacks the feature `{}`",
            if is_workbook { "xlsx" } else { "parquet" }
        ),
    }
    rows.into_inner()
        .map_err(|error| error.into_error())?
        .finish()
}

fn check_size(rows: u64, columns: u64) -> Result<()> {
    ensure!(
        rows.saturating_mul(columns) <= MOST_CELLS,
        "it has {rows} rows of {columns} cells, and the limit is 2^31 cells"
    );
    Ok(())
}

struct Text {
    text: Arc<Storage>,
    position: u64,
}

impl Read for Text {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = (self.text.len() - self.position).min(buffer.len() as u64) as usize;
        self.text
            .read(self.position, &mut buffer[..count])
            .map_err(io::Error::other)?;
        self.position += count as u64;
        Ok(count)
    }
}
