//! Tells from a file's first rows how its lines are cut into cells, and where its data starts.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, ensure};
use csv::StringRecord;

use super::asides::is_remark;
use super::cell::{is_missing, is_number, is_placeholder};
use super::foreign::refuse_other_formats;
use super::header::{Header, fold_name};
use super::heading::Heading;
use super::hints::{DELIMITERS, Hints};
use super::packed::is_packed;
use super::records::{Records, trim};
use super::text::{Syntax, after_stamp, first_lines};
use super::unit::is_amount;

#[derive(Clone)]
pub struct Dialect {
    pub syntax: Syntax,
    pub header: Header,
    /// The rows under the header that say more of the columns.
    pub units: Vec<Row>,
    /// The last line before the data.
    pub preamble: u64,
    /// The cells of a usual row, with the empty ones at its end.
    pub padded_width: usize,
    /// By column, whether most of its first cells are numbers.
    pub starts_numeric: Vec<bool>,
}

#[derive(Clone)]
pub struct Row {
    pub cells: StringRecord,
    pub line: u64,
}

impl Row {
    pub fn len(&self) -> usize {
        self.cells.len()
    }

    /// Up to the last cell that is not empty.
    pub fn filled_width(&self) -> usize {
        let empty = self.cells.iter().rev().take_while(|cell| cell.is_empty());
        self.len() - empty.count()
    }
}

impl Dialect {
    /// Also gives the first rows of data.
    pub fn detect(path: &Path, hints: &Hints) -> Result<(Self, Vec<Row>)> {
        let name = path.display();
        let syntax = if is_packed(path) {
            Syntax {
                delimiter: b',',
                sheet: hints.sheet.clone(),
                ..Syntax::default()
            }
        } else {
            refuse_other_formats(path)?;
            detect_syntax(path, hints)?
        };
        let Start {
            mut rows,
            remark,
            ended,
        } = Start::read(path, &syntax, hints)?;
        ended?;
        let has_zero = |row: &Row| row.cells.as_slice().contains('\0');
        ensure!(
            !rows.iter().take(3).any(has_zero),
            "{name} is not text, or is UTF-16 with no byte-order mark, which needs \
             `encoding = utf-16le`"
        );
        ensure!(!rows.is_empty(), "{name} has no rows");

        let Heading {
            header,
            units,
            first_data,
        } = Heading::find(path, &rows, remark, hints);
        let last = rows.drain(..first_data).next_back();
        let numeric = (0..header.len()).map(|column| is_numeric(&rows, column));
        let dialect = Self {
            syntax,
            starts_numeric: numeric.collect(),
            header,
            units,
            preamble: last.map_or(0, |row| row.line),
            padded_width: usual_width(&rows, Row::len).0,
        };
        Ok((dialect, rows))
    }
}

struct Start {
    /// Without comments.
    rows: Vec<Row>,
    /// The comment just above them.
    remark: Option<Row>,
    /// The error that cut them short, if one did.
    ended: Result<()>,
}

impl Start {
    fn read(path: &Path, syntax: &Syntax, hints: &Hints) -> Result<Self> {
        const ENOUGH_BYTES: u64 = 48 << 10;
        const LEAST_ROWS: usize = 8;
        const MOST_ROWS: usize = 500;
        let mut records = Records::open(path, syntax)?;
        let (mut rows, mut remark, mut skipped_bytes) = (Vec::new(), None, 0);
        let ended = loop {
            let has_room = records.bytes_read() - skipped_bytes < ENOUGH_BYTES;
            if rows.len() >= if has_room { MOST_ROWS } else { LEAST_ROWS } {
                break Ok(());
            }
            match records.advance() {
                Ok(true) => {}
                ended => break ended.map(drop),
            }
            let cells: StringRecord = records.record.iter().map(trim).collect();
            let is_comment = is_remark(&cells[0]) && !hints.is_first_edition;
            let line = records.line();
            if !is_comment {
                rows.push(Row { cells, line });
            } else if rows.is_empty() {
                (remark, skipped_bytes) = (Some(Row { cells, line }), records.bytes_read());
            }
        };
        Ok(Self {
            rows,
            remark,
            ended,
        })
    }
}

/// The one that cuts the most rows into the same number of cells.
fn detect_syntax(path: &Path, hints: &Hints) -> Result<Syntax> {
    let mut plain = Syntax {
        encoding: hints.decoder(),
        ..Syntax::default()
    };
    let mut delimiter = hints.delimiter;
    if !hints.is_first_edition {
        let lines = first_lines(path, &plain)?;
        let most = |has: fn(&&String) -> bool| 2 * lines.iter().filter(has).count() > lines.len();
        plain.has_stamps = most(|line| after_stamp(line).is_some());
        plain.ends_in_semicolons = most(|line| line.ends_with(';'));
        // Excel's way to name the delimiter.
        let named = lines.first().and_then(|line| line.strip_prefix("sep="));
        delimiter = delimiter.or(named
            .and_then(|rest| rest.bytes().next())
            .filter(u8::is_ascii));
    }
    let with = |delimiter, has_wide_gaps| Syntax {
        delimiter,
        has_wide_gaps,
        ends_in_semicolons: plain.ends_in_semicolons && delimiter != b';',
        ..plain.clone()
    };
    if let Some(delimiter) = delimiter.filter(|&delimiter| delimiter != b' ') {
        return Ok(with(delimiter, false));
    }
    let usual = DELIMITERS.map(|(_, delimiter)| with(delimiter, false));
    let candidates = usual.into_iter().chain([with(b' ', true)]);
    let mut best = ((false, 0), with(delimiter.unwrap_or(b','), false));
    for syntax in candidates.filter(|it| delimiter.is_none_or(|given| given == it.delimiter)) {
        let Start { rows, .. } = Start::read(path, &syntax, hints)?;
        let (width, count) = usual_width(&rows, Row::len);
        let divides = usual_width(&rows, Row::filled_width).0 > 1 || hints.is_first_edition;
        let (score, is_spaced) = ((divides, count), syntax.delimiter == b' ');
        // Commas between spaces are decimal commas too.
        let wins = score > best.0 || score == best.0 && is_spaced && best.1.delimiter == b',';
        if width > 1 && wins && (!is_spaced || delimiter.is_some() || are_aligned(&rows, hints)) {
            best = (score, syntax);
        }
    }
    Ok(best.1)
}

/// Whether rows that were cut at spaces look like a table, and not like text with spaces in it.
fn are_aligned(rows: &[Row], hints: &Hints) -> bool {
    let is_whole = |cell: &str| {
        !cell.contains([',', ';', '|'])
            || is_number(cell) && !cell.ends_with(',') && !cell.starts_with(',')
    };
    let (width, _) = usual_width(rows, Row::len);
    let fits = |row: &&Row| row.len() == width && row.cells.iter().all(is_whole);
    let is_one_name = |row: &Row| {
        let whole = fold_name(row.cells.as_slice());
        hints.names.iter().any(|name| fold_name(name) == whole)
    };
    let has_numbers = rows.iter().any(|row| row.cells.iter().any(is_number));
    let is_usual = hints.training_form.is_none_or(|it| it.delimiter == b' ');
    2 * rows.iter().filter(fits).count() > rows.len()
        && (has_numbers || is_usual)
        && !hints.is_first_edition
        && !is_one_name(&rows[0])
}

/// The commonest width, the larger at a tie, and how many rows have it.
pub fn usual_width(rows: &[Row], width: fn(&Row) -> usize) -> (usize, usize) {
    let mut counts = BTreeMap::new();
    for row in rows {
        *counts.entry(width(row)).or_default() += 1;
    }
    counts
        .into_iter()
        .max_by_key(|&(_, count)| count)
        .unwrap_or_default()
}

/// Those that are not missing.
pub fn cells(rows: &[Row], column: usize) -> impl Iterator<Item = &str> {
    let cells = rows.iter().filter_map(move |row| row.cells.get(column));
    cells.filter(|cell| !is_missing(cell))
}

/// Whether the column has cells, and most are numbers.
pub fn is_numeric(rows: &[Row], column: usize) -> bool {
    let filled = || cells(rows, column).filter(|cell| !is_placeholder(cell));
    let numbers = filled().filter(|cell| is_amount(cell)).count();
    numbers > 0 && 2 * numbers >= filled().count()
}
