//! Splits an INI file into sections. `rust-ini` has no positions, so it is given one line at a time.

use std::collections::HashMap;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ini::{Ini, ParseOption};

use super::{Entry, Section};
use crate::diagnostic::{Diagnostic, Diagnostics, Input, Span};

const MOST_BYTES: usize = 16 << 20;
const MOST_KEYS: usize = 200;

/// Fails only if the file cannot be read as text. Mistakes in it go to `errors`.
pub fn read_sections(
    input @ Input { path, .. }: Input,
    errors: &mut Diagnostics,
) -> Result<Vec<Section>> {
    let text = read_text(input).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(sections_of_lines(joined_lines(path.into(), &text), errors))
}

/// The lines are trimmed.
pub fn sections_of_lines(lines: Vec<Span>, errors: &mut Diagnostics) -> Vec<Section> {
    let mut reader = Reader::default();
    for line in lines
        .iter()
        .filter(|it| !it.text().is_empty() && !it.text().starts_with(['#', ';']))
    {
        errors.check(reader.add_line(line));
    }
    reader.sections
}

fn read_text(input: Input) -> Result<String> {
    let (file, mut bytes) = (&input.open()?, Vec::new());
    // Its tables are a tenth of a library that reads no data files.
    #[cfg(feature = "files")]
    let file = encoding_rs_io::DecodeReaderBytes::new(file);
    file.take(MOST_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(!bytes.contains(&0), "it is not an INI text file");
    ensure!(
        bytes.len() <= MOST_BYTES,
        "an INI file may hold at most {} MB",
        MOST_BYTES >> 20
    );
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Trimmed lines, where one that ends in a backslash takes in the next.
fn joined_lines(file: Arc<Path>, text: &str) -> Vec<Span> {
    let text = text.replace("\r\n", "\n");
    let mut lines = text.split(['\n', '\r']).zip(1..);
    let mut joined = Vec::new();
    while let Some((first, number)) = lines.next() {
        let mut line = first.trim_start_matches('\u{feff}').trim().to_owned();
        while line.ends_with('\\') {
            line.pop();
            line.push_str(lines.next().map_or("", |(next, _)| next.trim()));
        }
        if !line.is_empty() {
            joined.push(Span::in_file(file.clone(), number, &line));
        }
    }
    joined
}

#[derive(Default)]
struct Reader {
    sections: Vec<Section>,
    index_of: HashMap<String, usize>,
    /// Where keys go; `None` under a header that was refused.
    current: Option<usize>,
    seen_header: bool,
}

impl Reader {
    fn add_line(&mut self, line: &Span) -> Result<(), Diagnostic> {
        if line.text().starts_with('[') {
            return self.open_section(&before_comment(line));
        }
        let entries = entries(line)?;
        if !self.seen_header {
            let error = Diagnostic::new(line, "this key is not in any section");
            return Err(error.help("put a header such as `[Model]` above it"));
        }
        let Some(section) = self.current.map(|index| &mut self.sections[index]) else {
            return Ok(());
        };
        for entry in entries {
            if let Some(first) = section.get(&entry.key) {
                let message = format!("`{}` is set twice in [{}]", entry.key, section.name);
                return Err(Diagnostic::new(&entry.key_span, message)
                    .related(&first.key_span, "first set here"));
            }
            if section.entries.len() == MOST_KEYS {
                let message = format!("a section may hold at most {MOST_KEYS} keys");
                return Err(Diagnostic::new(&section.span, message));
            }
            section.entries.push(entry);
        }
        Ok(())
    }

    fn open_section(&mut self, header: &Span) -> Result<(), Diagnostic> {
        self.seen_header = true;
        self.current = None;
        let name = parse_line(header.text())
            .filter(|ini| header.text().ends_with(']') && ini.sections().count() == 2)
            .and_then(|ini| ini.sections().flatten().next().map(str::to_lowercase))
            .filter(|name| !name.is_empty())
            .ok_or_else(|| Diagnostic::new(header, "expected a header such as `[name]`"))?;
        if let Some(&first) = self.index_of.get(&name) {
            return Err(Diagnostic::new(header, format!("[{name}] appears twice"))
                .related(&self.sections[first].span, "first here")
                .help("give each section its own name"));
        }
        self.current = Some(self.sections.len());
        self.sections.push(Section::new(&name, header.clone()));
        self.index_of.insert(name, self.sections.len() - 1);
        Ok(())
    }
}

fn parse_line(text: &str) -> Option<Ini> {
    let options = ParseOption {
        enabled_escape: false,
        ..ParseOption::default()
    };
    Ini::load_from_str_opt(text, options).ok()
}

fn before_comment(span: &Span) -> Span {
    let code = span.text().split(['#', ';']).next().unwrap_or_default();
    span.slice(0..code.trim_end().len())
}

fn after(span: &Span, byte: usize) -> Span {
    let text = span.text();
    span.slice(text.len() - text[byte..].trim_start().len()..text.len())
}

/// A line's keys. As in NNTrainer, `a = 1 | b = 2` holds two.
fn entries(line: &Span) -> Result<Vec<Entry>, Diagnostic> {
    let malformed = || {
        Diagnostic::new(line, "expected `key = value` or `[section]`")
            .help("a comment starts with `#` or `;`")
    };
    let mut entries = Vec::new();
    let mut rest = line.clone();
    while entries.len() <= MOST_KEYS {
        let equals = rest.text().find('=').ok_or_else(malformed)?;
        let key_span = rest.slice(0..rest.text()[..equals].trim_end().len());
        if key_span.text().contains([':', '#', ';', '[']) {
            return Err(malformed());
        }
        let (value_span, next) = split_value(&after(&rest, equals + 1))?;
        let ini = parse_line(&format!("{}={}", key_span.text(), value_span.text()));
        let ini = ini.ok_or_else(malformed)?;
        let (key, value) = ini.general_section().iter().next().ok_or_else(malformed)?;
        entries.push(Entry {
            key: key.to_lowercase(),
            value: value.to_owned(),
            key_span,
            value_span,
        });
        match next {
            Some(next) => rest = next,
            None => break,
        }
    }
    Ok(entries)
}

/// The value at the start of `text`, and what follows a `|` after it.
fn split_value(text: &Span) -> Result<(Span, Option<Span>), Diagnostic> {
    if let Some(quote @ ('"' | '\'')) = text.text().chars().next() {
        let length = text.text()[1..].find(quote);
        let end = length.ok_or_else(|| Diagnostic::new(text, "this quote is never closed"))? + 2;
        let rest = before_comment(&after(text, end));
        if !rest.text().is_empty() {
            let error = Diagnostic::new(&rest, "text after the closing quote");
            return Err(error.help("put the whole value inside one pair of quotes, or none"));
        }
        return Ok((text.slice(0..end), None));
    }
    let code = before_comment(text);
    Ok(match code.text().split_once('|') {
        Some((value, rest)) if rest.contains('=') => (
            code.slice(0..value.trim_end().len()),
            Some(after(&code, value.len() + 1)),
        ),
        _ => (code, None),
    })
}

/// The text as a value that reads back as it.
pub fn as_value(text: &str) -> String {
    match text {
        _ if text.contains('"') => format!("'{text}'"),
        _ if text.contains(['#', ';', '|', '\'', ' ']) => format!("\"{text}\""),
        _ => text.to_owned(),
    }
}
