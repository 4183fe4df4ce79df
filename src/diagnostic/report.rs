//! Errors laid out as rustc lays them out.
//!
//! The text has no leading `error: `, so that it prints like any other error.

use std::collections::HashSet;
use std::fmt;

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};

use super::{Span, did_you_mean};

/// Past this many, more errors only bury the first ones.
const MOST_ERRORS: usize = 50;

/// One mistake, where it is, and its likely fix.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Diagnostic {
    message: String,
    span: Span,
    related: Vec<(Span, String)>,
    help: Vec<String>,
}

impl Diagnostic {
    pub fn new(span: &Span, message: impl Into<String>) -> Self {
        Self {
            message: message.into(),
            span: span.clone(),
            related: Vec::new(),
            help: Vec::new(),
        }
    }

    pub fn help(mut self, text: impl Into<String>) -> Self {
        self.help.push(text.into());
        self
    }

    /// Shows another line that bears on the mistake.
    pub fn related(mut self, span: &Span, label: impl Into<String>) -> Self {
        self.related.push((span.clone(), label.into()));
        self
    }

    /// Adds "did you mean" if a candidate is close to `word`.
    pub fn suggest<'a>(self, word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Self {
        match did_you_mean(word, candidates) {
            Some(candidate) => self.help(format!("did you mean `{candidate}`?")),
            None => self,
        }
    }
}

fn snippet<'a>(
    span: &'a Span,
    kind: AnnotationKind,
    label: Option<&'a str>,
) -> Snippet<'a, annotate_snippets::Annotation<'a>> {
    let (line, bytes) = span.in_line();
    let place = match span.file() {
        Some(file) => file.display().to_string(),
        None => "command line".to_owned(),
    };
    Snippet::source(line)
        .line_start(span.line_number())
        .path(place)
        .annotation(kind.span(bytes).label(label))
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let related = self.related.iter();
        let group = Group::with_title(Level::ERROR.primary_title(&self.message))
            .element(snippet(&self.span, AnnotationKind::Primary, None))
            .elements(related.map(|(at, label)| snippet(at, AnnotationKind::Context, Some(label))))
            .elements(self.help.iter().map(|text| Level::HELP.message(text)));
        let text = Renderer::plain().render(&[group]);
        f.write_str(text.strip_prefix("error: ").unwrap_or(&text))
    }
}

impl std::error::Error for Diagnostic {}

/// All the mistakes found so far, each once.
#[derive(Debug, Default)]
pub struct Diagnostics {
    seen: HashSet<Diagnostic>,
    errors: Vec<Diagnostic>,
}

impl Diagnostics {
    pub fn push(&mut self, error: Diagnostic) {
        if !self.is_full() && self.seen.insert(error.clone()) {
            self.errors.push(error);
        }
    }

    /// The value, or `None` with the error recorded.
    pub fn check<T>(&mut self, result: Result<T, Diagnostic>) -> Option<T> {
        result.map_err(|error| self.push(error)).ok()
    }

    pub fn is_empty(&self) -> bool {
        self.errors.is_empty()
    }

    /// Whether further errors would be dropped, so that there is no point in wording them.
    pub fn is_full(&self) -> bool {
        self.errors.len() >= MOST_ERRORS
    }

    /// `Err` with everything recorded, in the order of the lines, if there is anything.
    pub fn finish(&mut self) -> Result<(), Diagnostics> {
        if self.is_empty() {
            return Ok(());
        }
        let place = |error: &Diagnostic| {
            let file = error.span.file().map(std::path::Path::to_owned);
            (file, error.span.line_number())
        };
        self.errors.sort_by_key(place);
        Err(std::mem::take(self))
    }
}

impl fmt::Display for Diagnostics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let texts: Vec<_> = self.errors.iter().map(Diagnostic::to_string).collect();
        f.write_str(&texts.join("\n\nerror: "))?;
        if self.is_full() {
            write!(f, "\n\nstopped after {MOST_ERRORS} errors")?;
        }
        Ok(())
    }
}

impl std::error::Error for Diagnostics {}
