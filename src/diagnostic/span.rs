//! A stretch of one line of a file or of the command line.

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

#[derive(Debug, PartialEq, Eq, Hash)]
struct Line {
    /// `None` on the command line.
    file: Option<Arc<Path>>,
    number: usize,
    text: String,
}

/// Carries its line's text, so that an error can be shown without the file. Cheap to clone.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Span {
    line: Arc<Line>,
    bytes: Range<usize>,
}

impl Span {
    /// A whole line. Lines count from 1.
    pub fn in_file(file: Arc<Path>, number: usize, text: &str) -> Self {
        Self::whole(Some(file), number, text)
    }

    pub fn on_command_line(text: &str) -> Self {
        Self::whole(None, 1, text)
    }

    fn whole(file: Option<Arc<Path>>, number: usize, text: &str) -> Self {
        let bytes = 0..text.len();
        let text = text.to_owned();
        let line = Arc::new(Line { file, number, text });
        Self { line, bytes }
    }

    /// The first place in this span that spells `part`, in any letter case; else the whole span.
    pub fn find(&self, part: &str) -> Self {
        let text = self.text().to_ascii_lowercase();
        match text.find(&part.to_ascii_lowercase()) {
            Some(start) => self.slice(start..start + part.len()),
            None => self.clone(),
        }
    }

    /// A part of this span, given in bytes from its start.
    pub fn slice(&self, bytes: Range<usize>) -> Self {
        let start = self.bytes.start;
        Self {
            line: self.line.clone(),
            bytes: start + bytes.start..start + bytes.end,
        }
    }

    /// `None` on the command line.
    pub fn file(&self) -> Option<&Path> {
        self.line.file.as_deref()
    }

    /// Where a path that is written here starts from.
    pub fn folder(&self) -> &Path {
        self.file().and_then(Path::parent).unwrap_or(Path::new(""))
    }

    pub fn line_number(&self) -> usize {
        self.line.number
    }

    pub fn text(&self) -> &str {
        &self.line.text[self.bytes.clone()]
    }

    /// The whole line, and where this span lies in it.
    pub(super) fn in_line(&self) -> (&str, Range<usize>) {
        (&self.line.text, self.bytes.clone())
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.file() {
            Some(file) => write!(f, "{}:{}", file.display(), self.line.number),
            None => f.write_str(&self.line.text),
        }
    }
}
