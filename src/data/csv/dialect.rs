//! Tells from a file's first rows how it was saved: delimiter, header and decimal mark.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, ensure};

use super::cell::{Decimal, is_missing, is_number};
use super::header::{Header, fold_name};
use super::records::{Records, trim};
use super::schema::Form;
use crate::config::Properties;
use crate::data::storage::first_bytes;

/// At a tie the earlier wins: commas between semicolons are decimal commas.
const DELIMITERS: [(&str, u8); 4] = [
    ("tab", b'\t'),
    ("semicolon", b';'),
    ("pipe", b'|'),
    ("comma", b','),
];

/// What is known before looking.
#[derive(Default)]
pub struct Hints {
    pub delimiter: Option<u8>,
    pub decimal: Option<Decimal>,
    /// For a file that does not show its own.
    pub usual_decimal: Option<Decimal>,
    pub training_form: Option<Form>,
    pub header: Option<bool>,
    /// Columns that the header is expected to name.
    pub names: Vec<String>,
}

impl Hints {
    pub fn of_keys(keys: &Properties) -> Self {
        let named = |&(name, _): &(&str, u8)| keys.get::<Option<&str>>("delimiter") == Some(name);
        let mark = |name| {
            if name == "comma" {
                Decimal::Comma
            } else {
                Decimal::Point
            }
        };
        Self {
            delimiter: DELIMITERS.into_iter().find(named).map(|(_, byte)| byte),
            decimal: keys.get::<Option<&str>>("decimal").map(mark),
            usual_decimal: None,
            training_form: None,
            header: keys.get("header"),
            names: ["label", "columns"]
                .iter()
                .flat_map(|key| keys.get::<Vec<String>>(key))
                .collect(),
        }
    }
}

#[derive(Clone)]
pub struct Dialect {
    pub delimiter: u8,
    pub decimal: Decimal,
    pub header: Header,
    /// The records before the data: titles and the header.
    pub preamble: usize,
    /// The cells of a usual row, with the empty ones at its end.
    pub padded_width: usize,
    /// By column, whether most of its first cells are numbers.
    pub numeric: Vec<bool>,
    /// Whether a word like `Total` is an ordinary value of the first column.
    pub totals_are_data: bool,
}

type Row = Vec<String>;

impl Dialect {
    pub fn detect(path: &Path, hints: &Hints) -> Result<Self> {
        let name = path.display();
        let start = first_bytes(path, 512)?;
        let is_workbook =
            start.starts_with(b"PK\x03\x04") || start.starts_with(b"\xd0\xcf\x11\xe0");
        ensure!(
            !is_workbook,
            "{name} is a workbook or a zip archive; save it as CSV"
        );
        let delimiter = match hints.delimiter {
            Some(delimiter) => delimiter,
            None => detect_delimiter(path)?,
        };
        let (rows, ended) = first_rows(path, delimiter)?;
        ended?;
        let is_binary = rows
            .iter()
            .take(3)
            .flatten()
            .any(|cell| cell.contains('\0'));
        ensure!(
            !is_binary,
            "{name} is not text, or is UTF-16 with no byte-order mark; save it as \"CSV UTF-8\""
        );
        ensure!(!rows.is_empty(), "{name} has no rows");

        let (first, is_named) = find_first_row(&rows, hints);
        let has_header = hints
            .header
            .unwrap_or_else(|| is_named || looks_like_header(path, &rows[first..]));
        let header = match has_header {
            true => Header::named(&rows[first]),
            false => Header::numbered(usual_width(&rows, filled_width).0),
        };
        let preamble = first + usize::from(has_header);
        let data = &rows[preamble..];
        let numeric: Vec<_> = (0..header.len())
            .map(|column| is_numeric(data, column))
            .collect();
        let shows_mark = |form: &Form| matches!(form.decimal, Decimal::Point | Decimal::Comma);
        let fallback = match hints.training_form.filter(shows_mark) {
            Some(form) if form.delimiter == delimiter => form.decimal,
            Some(_) => Decimal::Disputed,
            None if delimiter == b';' => Decimal::Either,
            None => Decimal::Unknown,
        };
        let decimal = hints.decimal.or_else(|| detect_decimal(data, &numeric));
        let decimal = decimal.or(hints.usual_decimal).unwrap_or(fallback);
        Ok(Self {
            delimiter,
            decimal,
            header,
            preamble,
            padded_width: usual_width(data, Vec::len).0,
            totals_are_data: !numeric[0]
                && cells(data, 0).filter(|cell| names_a_total(cell)).count() > 1,
            numeric,
        })
    }
}

/// The rows, and the error that cut them short, if one did.
fn first_rows(path: &Path, delimiter: u8) -> Result<(Vec<Row>, Result<()>)> {
    const ENOUGH_BYTES: u64 = 48 << 10;
    const LEAST_ROWS: usize = 8;
    const MOST_ROWS: usize = 500;
    let mut records = Records::open(path, delimiter)?;
    let mut rows = Vec::new();
    while rows.len() < LEAST_ROWS || rows.len() < MOST_ROWS && records.bytes_read() < ENOUGH_BYTES {
        match records.advance() {
            Ok(true) => rows.push(
                records
                    .record
                    .iter()
                    .map(|cell| trim(cell).to_owned())
                    .collect(),
            ),
            ended => return Ok((rows, ended.map(drop))),
        }
    }
    Ok((rows, Ok(())))
}

/// The one that cuts the most rows into the same number of cells.
fn detect_delimiter(path: &Path) -> Result<u8> {
    let mut best = (0, b',');
    for (_, delimiter) in DELIMITERS {
        let (rows, _) = first_rows(path, delimiter)?;
        let (width, count) = usual_width(&rows, Vec::len);
        if width > 1 && count > best.0 {
            best = (count, delimiter);
        }
    }
    Ok(best.1)
}

/// Up to the last cell that is not empty.
fn filled_width(row: &Row) -> usize {
    row.iter()
        .rposition(|cell| !cell.is_empty())
        .map_or(0, |last| last + 1)
}

/// The commonest width, the larger at a tie, and how many rows have it.
fn usual_width(rows: &[Row], width: fn(&Row) -> usize) -> (usize, usize) {
    let mut counts = BTreeMap::new();
    for row in rows {
        *counts.entry(width(row)).or_default() += 1;
    }
    counts
        .into_iter()
        .max_by_key(|&(_, count)| count)
        .unwrap_or_default()
}

/// The first row of the table, below any title, and whether it has a name that was expected.
fn find_first_row(rows: &[Row], hints: &Hints) -> (usize, bool) {
    const ENOUGH_NAMES: usize = 16;
    let (width, _) = usual_width(rows, filled_width);
    let words = hints.names.iter().filter(|name| !is_number(name));
    let expected: Vec<_> = words
        .take(ENOUGH_NAMES)
        .map(|name| fold_name(name))
        .collect();
    let is_named = |row: &Row| row.iter().any(|cell| expected.contains(&fold_name(cell)));
    let is_full = |row: &Row| {
        // The index column that pandas and R write has no name.
        let filled =
            row.iter().filter(|cell| !cell.is_empty()).count() + usize::from(row[0].is_empty());
        row.len() >= width && 2 * filled > width
    };
    if let Some(named) = rows.iter().position(|row| is_full(row) && is_named(row)) {
        return (named, true);
    }
    let first = rows.iter().position(is_full).unwrap_or(0);
    // A header with too few names is still the header; the rows under it are then refused.
    let is_short_header = |row: &Row| is_named(row) && filled_width(row) > 1;
    match rows[..first].last().is_some_and(is_short_header) {
        true => (first - 1, true),
        false => (first, false),
    }
}

/// Whether the first row has words above columns of numbers, or nothing but words, or counts 0, 1,
/// 2 and so on, as pandas names columns that have no names.
fn looks_like_header(path: &Path, rows: &[Row]) -> bool {
    let (first, rest) = (&rows[0], &rows[1..]);
    let is_word_above_numbers = |(column, cell): (usize, &String)| {
        !is_missing(cell) && !is_number(cell) && !rest.is_empty() && is_numeric(rest, column)
    };
    let numbers: Vec<_> = first.iter().filter(|cell| is_number(cell)).collect();
    if numbers.is_empty() || first.iter().enumerate().any(is_word_above_numbers) {
        return true;
    }
    let is_place = |(place, cell): (usize, &&String)| **cell == place.to_string();
    let counts_columns = numbers.len() > 2 && numbers.iter().enumerate().all(is_place);
    if counts_columns {
        let name = path.display();
        tracing::warn!(
            "{name}: the row 0, 1, 2 is taken as the header; `header = false` makes it data"
        );
    }
    counts_columns
}

/// Whether a row that starts with this cell would be a spreadsheet's sum of the rows above it.
pub fn names_a_total(cell: &str) -> bool {
    let names = ["total", "totals", "grand total", "subtotal", "sum"];
    names
        .iter()
        .any(|name| name.eq_ignore_ascii_case(cell.trim_end_matches(':')))
}

fn cells(rows: &[Row], column: usize) -> impl Iterator<Item = &str> {
    let cells = rows.iter().filter_map(move |row| row.get(column));
    cells.map(String::as_str).filter(|cell| !is_missing(cell))
}

fn is_numeric(rows: &[Row], column: usize) -> bool {
    let numbers = cells(rows, column).filter(|cell| is_number(cell)).count();
    2 * numbers >= cells(rows, column).count()
}

fn detect_decimal(rows: &[Row], numeric: &[bool]) -> Option<Decimal> {
    let columns = (0..numeric.len()).filter(|&column| numeric[column]);
    let mut marks = columns
        .flat_map(|column| cells(rows, column))
        .filter_map(Decimal::shown_by);
    let first = marks.next()?;
    Some(if marks.all(|mark| mark == first) {
        first
    } else {
        Decimal::Unknown
    })
}
