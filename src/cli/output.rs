//! The two output streams: results on stdout; logs and progress on stderr.

use std::fmt::{self, Display};
use std::io::{self, Write};

use anyhow::{Context, Result};
use serde::Serialize;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

use crate::diagnostic::stdout_holds_a_file;

/// Prints a result and a line break. Unlike `println!`, it does not panic on a closed pipe.
pub fn print_line(text: impl Display) -> Result<()> {
    let out: &mut dyn Write = match stdout_holds_a_file() {
        true => &mut io::stderr().lock(),
        false => &mut io::stdout().lock(),
    };
    writeln!(out, "{text}")
        .and_then(|()| out.flush())
        .context("cannot write to stdout")
}

/// Prints one line of JSON Lines.
pub fn print_json(value: &impl Serialize) -> Result<()> {
    print_line(serde_json::to_string(value)?)
}

pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error
        .chain()
        .filter_map(|cause| cause.downcast_ref::<io::Error>())
        .any(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
}

/// Sends `tracing` events of `level` and above to stderr.
pub fn start_logging(level: Level) {
    tracing_subscriber::fmt()
        .with_max_level(level)
        .with_writer(io::stderr)
        .log_internal_errors(false)
        .event_format(PlainLog)
        .init();
}

struct PlainLog;

impl<S, N> FormatEvent<S, N> for PlainLog
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let label = match *event.metadata().level() {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            Level::INFO => "",
            _ => "debug: ",
        };
        writer.write_str(label)?;
        context.format_fields(writer.by_ref(), event)?;
        writeln!(writer)
    }
}

/// Rows of text in aligned columns.
pub struct Table {
    text_columns: usize,
    rows: Vec<Vec<String>>,
}

impl Table {
    /// The first `text_columns` columns are aligned left, and the others right, as numbers.
    pub fn new(header: &[&str], text_columns: usize) -> Self {
        let header = header.iter().map(|&title| title.to_owned()).collect();
        Self {
            text_columns,
            rows: vec![header],
        }
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = String>) {
        self.rows.push(cells.into_iter().collect());
    }
}

impl Display for Table {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut widths = vec![0; self.rows.iter().map(Vec::len).max().unwrap_or(0)];
        for row in &self.rows {
            for (width, cell) in widths.iter_mut().zip(row) {
                *width = cell.chars().count().max(*width);
            }
        }
        for (index, row) in self.rows.iter().enumerate() {
            let mut line = String::new();
            for (column, (cell, width)) in row.iter().zip(&widths).enumerate() {
                let padding = " ".repeat(width - cell.chars().count());
                if column < self.text_columns {
                    line.extend([cell, &padding, "  "]);
                } else {
                    line.extend([&padding, cell, "  "]);
                }
            }
            let separator = if index == 0 { "" } else { "\n" };
            write!(formatter, "{separator}{}", line.trim_end())?;
        }
        Ok(())
    }
}
