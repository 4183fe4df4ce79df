//! A file's bytes as lines of UTF-8 that a CSV parser can take.

use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::asides::is_remark;
use super::cell::is_number;
use super::packed::{as_text, is_packed};
use super::time::Stamp;
use crate::data::storage::stream;

const LONGEST_ROW: usize = 16 << 20;

/// How a line is cut into cells.
#[derive(Clone, Default)]
pub struct Syntax {
    /// `None` is UTF-8. A byte-order mark overrides it.
    pub encoding: Option<&'static Encoding>,
    /// A space stands for any run of spaces and tabs.
    pub delimiter: u8,
    /// Whether a single space is then part of a cell.
    pub has_wide_gaps: bool,
    /// Whether a serial monitor has put the time before each line.
    pub has_stamps: bool,
    pub ends_in_semicolons: bool,
    /// Of a workbook.
    pub sheet: Option<Arc<str>>,
}

impl Syntax {
    fn tidy(&self, line: &str) -> String {
        let mut line = after_stamp(line)
            .filter(|_| self.has_stamps)
            .unwrap_or(line);
        if self.ends_in_semicolons {
            line = line.trim_end().trim_end_matches(';');
        }
        if self.delimiter != b' ' {
            return line.to_owned();
        }
        let line = line.trim();
        let mut tidied = String::with_capacity(line.len() + 1);
        let (mut gap, mut is_quoted) = (0, false);
        for letter in line.chars() {
            if matches!(letter, ' ' | '\t') && !is_quoted {
                gap += if letter == ' ' { 1 } else { 2 };
                continue;
            }
            let gap = std::mem::take(&mut gap);
            if gap > 0 {
                let follows_mark = tidied.len() <= 2 && is_remark(&format!("{tidied} "));
                let divides = gap > usize::from(self.has_wide_gaps) && !follows_mark;
                tidied.push(if divides { '\t' } else { ' ' });
            }
            if letter == '"' {
                is_quoted = !is_quoted && (tidied.is_empty() || tidied.ends_with(['\t', '"']));
            }
            tidied.push(letter);
        }
        tidied
    }
}

/// The line without the `12:00:01.5 -> `, `12:00:01 > ` or `[12:00:01] ` of a serial monitor.
pub fn after_stamp(line: &str) -> Option<&str> {
    let bracketed = line.strip_prefix('[').and_then(|rest| rest.split_once(']'));
    let (stamp, rest) = bracketed.or_else(|| line.split_once('>'))?;
    let stamp = stamp.trim_end_matches('-').trim();
    let is_time = Stamp::parse(stamp).is_some() || bracketed.is_some() && is_number(stamp);
    // Before a delimiter, it is a column.
    (is_time && !rest.starts_with([',', ';', '|'])).then(|| rest.trim_start())
}

/// The first lines that are not blank.
pub fn first_lines(path: &Path, syntax: &Syntax) -> Result<Vec<String>> {
    let lines = BufReader::new(Lines::open(path, syntax)?.take(256 << 10));
    let lines = lines.split(b'\n').map_while(Result::ok);
    let lines = lines.map(|line| String::from_utf8_lossy(&line).trim().to_owned());
    Ok(lines.filter(|line| !line.is_empty()).take(500).collect())
}

/// Lines as `Syntax::tidy` leaves them.
struct Tidied {
    lines: BufReader<Lines>,
    syntax: Syntax,
    line: Cursor<Vec<u8>>,
}

impl Read for Tidied {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.line.fill_buf()?.is_empty() {
            let mut line = Vec::new();
            self.lines.get_mut().row_bytes = 0;
            if self.lines.read_until(b'\n', &mut line)? > 0 {
                line.pop();
                if let Ok(text) = str::from_utf8(&line) {
                    line = self.syntax.tidy(text).into_bytes();
                }
                line.extend((!self.lines.get_ref().ended_abruptly).then_some(b'\n'));
            }
            self.line = Cursor::new(line);
        }
        self.line.read(buffer)
    }
}

/// Ends every line with one `\n`, which is what the parser counts, and bounds a row's size.
pub struct Lines {
    text: Box<dyn Read>,
    previous: u8,
    pub row_bytes: usize,
    pub exhausted: bool,
    /// Whether the last line, which has been read, had no line break.
    pub ended_abruptly: bool,
}

impl Lines {
    pub fn open(path: &Path, syntax: &Syntax) -> Result<Self> {
        if is_packed(path) {
            return Ok(Self::new(as_text(path, syntax.sheet.as_ref())?));
        }
        // Bad UTF-8 is passed on, for the parser to refuse with its line.
        let decoded = DecodeReaderBytesBuilder::new()
            .encoding(syntax.encoding)
            .bom_override(true)
            .utf8_passthru(syntax.encoding.is_none())
            .strip_bom(syntax.encoding.is_none())
            .build(stream(path)?);
        let lines = Self::new(decoded);
        if !(syntax.has_stamps || syntax.ends_in_semicolons || syntax.delimiter == b' ') {
            return Ok(lines);
        }
        Ok(Self::new(Tidied {
            lines: BufReader::new(lines),
            syntax: syntax.clone(),
            line: Cursor::default(),
        }))
    }

    fn new(text: impl Read + 'static) -> Self {
        Self {
            text: Box::new(text),
            previous: b'\n',
            row_bytes: 0,
            exhausted: false,
            ended_abruptly: false,
        }
    }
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
                self.ended_abruptly |= !self.exhausted;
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
