//! A text file as records of cells, each with its line number.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use csv::{ErrorKind, Reader, ReaderBuilder, StringRecord};

use super::text::{Lines, Syntax};

pub struct Records {
    pub path: PathBuf,
    reader: Reader<Lines>,
    delimiter: u8,
    /// The latest record.
    pub record: StringRecord,
    /// The line after the record before it.
    start: u64,
}

impl Records {
    pub fn open(path: &Path, syntax: &Syntax) -> Result<Self> {
        let lines = Lines::open(path, syntax)?;
        // `Lines` has made a tab of each gap.
        let delimiter = match syntax.delimiter {
            b' ' => b'\t',
            other => other,
        };
        let reader = ReaderBuilder::new()
            .delimiter(delimiter)
            .has_headers(false)
            .flexible(true)
            .from_reader(lines);
        Ok(Self {
            path: path.to_owned(),
            reader,
            delimiter,
            record: StringRecord::new(),
            start: 0,
        })
    }

    /// Moves to the next record that is not blank; false at the end.
    pub fn advance(&mut self) -> Result<bool> {
        loop {
            let start = self.reader.position().line();
            self.start = start;
            self.reader.get_mut().row_bytes = 0;
            let found = self.reader.read_record(&mut self.record);
            let name = self.path.display();
            if found
                .as_ref()
                .is_err_and(|error| matches!(error.kind(), ErrorKind::Utf8 { .. }))
            {
                bail!(
                    "{name}, line {start}: this is not UTF-8 text; name its encoding, as with \
                     `encoding = windows-1252` in its section or `--encoding windows-1252` for \
                     `init` and `predict`, or save it as \"CSV UTF-8\""
                );
            }
            if !found.with_context(|| format!("cannot read {name} from line {start} on"))? {
                return Ok(false);
            }
            // Every line ends in a line break, so only an open quote reads on to the end.
            ensure!(
                !self.reader.get_ref().exhausted,
                "{name}, line {start}: a quote is never closed"
            );
            if self.record.iter().any(|cell| !trim(cell).is_empty()) {
                return Ok(true);
            }
        }
    }

    /// The line on which the latest record ends.
    pub fn line(&self) -> u64 {
        self.reader.position().line() - 1
    }

    /// False if the latest record is surely one line.
    pub fn may_span_lines(&self) -> bool {
        self.line() > self.start
    }

    /// Whether the latest record ends the file, with no line break after it.
    pub fn ends_abruptly(&self) -> bool {
        self.reader.get_ref().ended_abruptly
    }

    pub fn delimiter(&self) -> char {
        self.delimiter.into()
    }

    pub fn bytes_read(&self) -> u64 {
        self.reader.position().byte()
    }
}

/// A cell without the spaces around it, or the quotes that a space before them kept in.
#[inline]
pub fn trim(cell: &str) -> &str {
    if let [b'#'..=b'z', .., b'#'..=b'z'] | [b'#'..=b'z'] = cell.as_bytes() {
        return cell;
    }
    let is_space = |letter: char| {
        letter.is_whitespace() || matches!(letter, '\u{feff}' | '\u{200b}' | '\u{1a}' | '\0')
    };
    let trimmed = cell.trim_matches(is_space);
    let unquoted = trimmed
        .strip_prefix('"')
        .and_then(|rest| rest.strip_suffix('"'));
    unquoted
        .filter(|_| cell.starts_with(' '))
        .unwrap_or(trimmed)
}
