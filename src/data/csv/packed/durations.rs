//! Parquet stores a duration as a bare count. Its unit is in the schema that Arrow's writers add.

use std::collections::HashMap;

use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use parquet::file::metadata::FileMetaData;

use crate::formats::flatbuffer::{Table, read_root};

/// In the `Type` union of Arrow's `Schema.fbs`.
const DURATION: u8 = 18;

/// For each column of durations, by its name, how many counts make a second.
pub fn counts_per_second(file: &FileMetaData) -> Result<HashMap<String, f64>> {
    let mut pairs = file.key_value_metadata().into_iter().flatten();
    let schema = pairs.find(|it| it.key == "ARROW:schema");
    let Some(text) = schema.and_then(|it| it.value.as_ref()) else {
        return Ok(HashMap::new());
    };
    let bytes = BASE64_STANDARD.decode(text)?;
    // A message comes after its length, and since Arrow 0.15 after a marker before that.
    let sized = bytes.strip_prefix(&[0xff; 4]).unwrap_or(&bytes);
    read_root(sized.get(4..).unwrap_or_default(), |message| {
        let schema = message.table(2)?.context("it is empty")?;
        Ok(schema.each(1, duration)?.into_iter().flatten().collect())
    })
}

fn duration(field: Table) -> Result<Option<(String, f64)>> {
    let (DURATION, Some(kind)) = (field.scalar(2)?, field.table(3)?) else {
        return Ok(None);
    };
    // Seconds, then by thousands. Left out, it is milliseconds.
    let unit: u16 = if kind.has(0) { kind.scalar(0)? } else { 1 };
    Ok(Some((field.text(0)?, 1e3f64.powi(unit.into()))))
}
