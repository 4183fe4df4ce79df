//! A Parquet file as rows of text, a few hundred rows at a time.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use parquet::basic::{Compression, ConvertedType, LogicalType, TimeUnit, Type};
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl, get_column_reader};
use parquet::data_type::DataType;
use parquet::errors::{ParquetError, Result as Parsed};
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaDataReader};
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::schema::types::ColumnDescriptor;

use super::check_size;
use super::durations::counts_per_second;
use crate::data::calendar::{DAY, spell_time};
use crate::data::storage::Spool;
use crate::data::{listed, quoted};

const ROWS_AT_ONCE: usize = 256;
const MOST_PAGE_BYTES: u64 = 1 << 30;

pub fn convert(path: &Path, rows: &mut csv::Writer<Spool>) -> Result<()> {
    let file = Arc::new(File::open(path)?);
    let metadata = ParquetMetaDataReader::new()
        .parse_and_finish(&*file)
        .context("it is no Parquet file, or is cut short")?;
    let columns = metadata.file_metadata().schema_descr().columns();
    let (kept, others): (Vec<_>, Vec<_>) =
        (0..columns.len()).partition(|&it| holds_cells(&columns[it]));
    // What pandas calls an index with no name, which has none in a CSV file either.
    let name = |&column: &usize| {
        Some(columns[column].path().string())
            .filter(|it| !it.starts_with("__index_level_"))
            .unwrap_or_default()
    };
    ensure!(
        !kept.is_empty(),
        "it has no column of numbers, text or times"
    );
    if !others.is_empty() {
        tracing::warn!(
            "{}: lists and binary data are left out: {}",
            path.display(),
            listed(&Vec::from_iter(others.iter().map(name)))
        );
    }
    check_size(
        metadata
            .row_groups()
            .iter()
            .fold(0, |sum, it| u64::saturating_add(sum, it.num_rows() as u64)),
        kept.len() as u64,
    )?;
    let durations =
        counts_per_second(metadata.file_metadata()).context("its Arrow schema is damaged")?;
    rows.write_record(kept.iter().map(name))?;
    for group in metadata.row_groups() {
        let count = group.num_rows() as usize;
        let failure = |column: &usize| {
            format!(
                "the column {} is damaged, or of an unknown form",
                quoted(&name(column))
            )
        };
        let readers = kept.iter().map(|column| {
            reader(&file, group.column(*column), count).with_context(|| failure(column))
        });
        let mut readers = readers.collect::<Result<Vec<_>>>()?;
        for first in (0..count).step_by(ROWS_AT_ONCE) {
            let count = ROWS_AT_ONCE.min(count - first);
            let cells = readers.iter_mut().zip(&kept).map(|(reader, column)| {
                cells(
                    reader,
                    &columns[*column],
                    durations.get(&name(column)),
                    count,
                )
                .with_context(|| failure(column))
            });
            let cells = cells.collect::<Result<Vec<_>>>()?;
            (0..count)
                .try_for_each(|row| rows.write_record(cells.iter().map(|column| &column[row])))?;
        }
    }
    Ok(())
}

fn holds_cells(column: &ColumnDescriptor) -> bool {
    let is_bytes = matches!(
        column.physical_type(),
        Type::BYTE_ARRAY | Type::FIXED_LEN_BYTE_ARRAY
    );
    let is_typed =
        column.converted_type() != ConvertedType::NONE || column.logical_type_ref().is_some();
    column.max_rep_level() == 0 && (is_typed || !is_bytes)
}

fn reader(file: &Arc<File>, chunk: &ColumnChunkMetaData, rows: usize) -> Result<ColumnReader> {
    let places = [
        chunk.data_page_offset(),
        chunk.dictionary_page_offset().unwrap_or(0),
        chunk.compressed_size(),
    ];
    let length = file.metadata()?.len();
    ensure!(
        places.iter().all(|&it| it as u64 <= length),
        "it lies outside the file"
    );
    let pages: Box<dyn PageReader> = match chunk.compression() {
        Compression::BROTLI(_) | Compression::LZO => {
            bail!("it is packed with Brotli or LZO; save it with snappy, zstd, gzip or lz4")
        }
        Compression::ZSTD(_) => {
            let raw = chunk
                .clone()
                .into_builder()
                .set_compression(Compression::UNCOMPRESSED)
                .build()?;
            Box::new(Zstd(SerializedPageReader::new(
                file.clone(),
                &raw,
                rows,
                None,
            )?))
        }
        _ => Box::new(SerializedPageReader::new(file.clone(), chunk, rows, None)?),
    };
    Ok(get_column_reader(chunk.column_descr_ptr(), pages))
}

/// The next so many cells, as a CSV file would have them.
fn cells(
    reader: &mut ColumnReader,
    column: &ColumnDescriptor,
    duration_per_second: Option<&f64>,
    count: usize,
) -> Result<Vec<String>> {
    let date = |seconds: f64| {
        spell_time(seconds.clamp(-1e12, 1e12), true)
            .trim_end_matches(" 00:00:00")
            .to_owned()
    };
    let per_second = |unit: &TimeUnit| match unit {
        TimeUnit::MILLIS => 1e3,
        TimeUnit::MICROS => 1e6,
        TimeUnit::NANOS => 1e9,
    };
    let whole = |number: i128, bits: u32| match (column.logical_type_ref(), column.converted_type())
    {
        (Some(LogicalType::Timestamp(it)), _) => date(number as f64 / per_second(&it.unit)),
        (Some(LogicalType::Time(it)), _) => {
            spell_time(number as f64 / per_second(&it.unit) % DAY, false)
        }
        (_, ConvertedType::TIMESTAMP_MILLIS) => date(number as f64 / 1e3),
        (_, ConvertedType::TIMESTAMP_MICROS) => date(number as f64 / 1e6),
        (_, ConvertedType::DATE) => date(number as f64 * DAY),
        (_, ConvertedType::DECIMAL) => {
            (number as f64 / 10f64.powi(column.type_scale())).to_string()
        }
        (_, ConvertedType::UINT_32 | ConvertedType::UINT_64) => {
            number.rem_euclid(1 << bits).to_string()
        }
        _ => number.to_string(),
    };
    let bytes = |bytes: &[u8]| match (column.logical_type_ref(), bytes) {
        (Some(LogicalType::Float16), &[low, high]) => {
            number(half::f16::from_le_bytes([low, high]).to_f32())
        }
        (Some(LogicalType::Uuid), _) => bytes.iter().map(|byte| format!("{byte:02x}")).collect(),
        (_, [first, rest @ ..]) if column.converted_type() == ConvertedType::DECIMAL => whole(
            rest.iter().fold((*first as i8).into(), |number, &byte| {
                number << 8 | i128::from(byte)
            }),
            0,
        ),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    let level = column.max_def_level();
    match reader {
        ColumnReader::BoolColumnReader(it) => read(it, level, count, |&it| {
            if it { "True" } else { "False" }.to_owned()
        }),
        ColumnReader::Int32ColumnReader(it) => read(it, level, count, |&it| whole(it.into(), 32)),
        ColumnReader::Int64ColumnReader(it) => {
            read(it, level, count, |&it| match duration_per_second {
                Some(counts) => (it as f64 / counts).to_string(),
                None => whole(it.into(), 64),
            })
        }
        ColumnReader::Int96ColumnReader(it) => {
            read(it, level, count, |it| date(it.to_millis() as f64 / 1e3))
        }
        ColumnReader::FloatColumnReader(it) => read(it, level, count, |&it| number(it)),
        ColumnReader::DoubleColumnReader(it) => read(it, level, count, |&it| number(it)),
        ColumnReader::ByteArrayColumnReader(it) => read(it, level, count, |it| bytes(it.data())),
        ColumnReader::FixedLenByteArrayColumnReader(it) => {
            read(it, level, count, |it| bytes(it.data()))
        }
    }
}

fn number(value: impl Into<f64> + ToString + Copy) -> String {
    if value.into().is_nan() {
        String::new()
    } else {
        value.to_string()
    }
}

/// A cell whose definition level is below `level` is null.
fn read<T: DataType>(
    reader: &mut ColumnReaderImpl<T>,
    level: i16,
    count: usize,
    spell: impl Fn(&T::T) -> String,
) -> Result<Vec<String>> {
    let (mut levels, mut values) = (Vec::new(), Vec::new());
    let (found, ..) = reader.read_records(count, Some(&mut levels), None, &mut values)?;
    ensure!(found == count, "it ends early");
    let mut values = values.iter().map(spell);
    let cell = |row| {
        levels
            .get(row)
            .is_none_or(|&it| it == level)
            .then(|| values.next())
            .flatten()
            .unwrap_or_default()
    };
    Ok((0..count).map(cell).collect())
}

/// Unpacks pages. The `parquet` crate's own zstd needs a C compiler.
struct Zstd(SerializedPageReader<File>);

impl PageReader for Zstd {
    fn get_next_page(&mut self) -> Parsed<Option<Page>> {
        let mut page = self.0.get_next_page()?;
        let (buffer, plain) = match &mut page {
            Some(Page::DataPage { buf, .. } | Page::DictionaryPage { buf, .. }) => (buf, 0),
            Some(Page::DataPageV2 {
                buf,
                is_compressed: true,
                def_levels_byte_len,
                rep_levels_byte_len,
                ..
            }) => (
                buf,
                def_levels_byte_len.saturating_add(*rep_levels_byte_len),
            ),
            _ => return Ok(page),
        };
        let (levels, mut packed) = buffer.split_at((plain as usize).min(buffer.len()));
        let mut bytes = levels.to_vec();
        while !packed.is_empty() {
            let frame = ruzstd::decoding::StreamingDecoder::new(&mut packed)
                .map_err(|error| ParquetError::General(error.to_string()))?;
            frame
                .take(MOST_PAGE_BYTES.saturating_sub(bytes.len() as u64))
                .read_to_end(&mut bytes)?;
        }
        *buffer = bytes.into();
        Ok(page)
    }

    fn peek_next_page(&mut self) -> Parsed<Option<PageMetadata>> {
        self.0.peek_next_page()
    }

    fn skip_next_page(&mut self) -> Parsed<()> {
        self.0.skip_next_page()
    }
}

impl Iterator for Zstd {
    type Item = Parsed<Page>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}
