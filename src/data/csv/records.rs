//! A text file as records of cells, each with its line number.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use csv::{ErrorKind, Reader, ReaderBuilder, StringRecord};
use encoding_rs_io::DecodeReaderBytes;

use crate::data::storage::stream;

const LONGEST_ROW: usize = 16 << 20;

pub struct Records {
    pub path: PathBuf,
    reader: Reader<Lines>,
    /// The latest record.
    pub record: StringRecord,
}

impl Records {
    pub fn open(path: &Path, delimiter: u8) -> Result<Self> {
        let lines = Lines {
            text: Box::new(DecodeReaderBytes::new(stream(path)?)),
            previous: b'\n',
            row_bytes: 0,
            exhausted: false,
        };
        let reader = ReaderBuilder::new()
            .delimiter(delimiter)
            .has_headers(false)
            .flexible(true)
            .from_reader(lines);
        Ok(Self {
            path: path.to_owned(),
            reader,
            record: StringRecord::new(),
        })
    }

    /// Moves to the next record that is not blank; false at the end.
    pub fn advance(&mut self) -> Result<bool> {
        loop {
            let start = self.reader.position().line();
            self.reader.get_mut().row_bytes = 0;
            let found = self.reader.read_record(&mut self.record);
            let name = self.path.display();
            if found
                .as_ref()
                .is_err_and(|error| matches!(error.kind(), ErrorKind::Utf8 { .. }))
            {
                bail!(
                    "{name}, line {start}: this is not UTF-8 text; save the file as \"CSV UTF-8\""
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

/// Ends every line with one `\n`, which is what the parser counts, and bounds a row's size.
struct Lines {
    text: Box<dyn Read>,
    previous: u8,
    row_bytes: usize,
    exhausted: bool,
}

impl Read for Lines {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = self.text.read(buffer)?;
            self.row_bytes += count;
            if self.row_bytes > LONGEST_ROW {
                let megabytes = LONGEST_ROW >> 20;
                let message =
                    format!("a row is longer than {megabytes} MB; is a quote never closed?");
                return Err(io::Error::other(message));
            }
            if count == 0 {
                self.exhausted = matches!(self.previous, b'\n' | b'\r');
                (self.previous, buffer[0]) = (b'\n', b'\n');
                return Ok(usize::from(!self.exhausted));
            }
            if self.previous != b'\r' && !buffer[..count].contains(&b'\r') {
                self.previous = buffer[count - 1];
                return Ok(count);
            }
            let mut kept = 0;
            for index in 0..count {
                let byte = buffer[index];
                buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                kept += usize::from((self.previous, byte) != (b'\r', b'\n'));
                self.previous = byte;
            }
            if kept > 0 {
                return Ok(kept);
            }
        }
    }
}
