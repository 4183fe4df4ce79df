//! How results are put: for people, and as JSON.

use std::fmt::{self, Display};

use serde::Serialize;
use serde_json::{Map, Value, json};

/// A result. As `Display` it is lines of text for people.
pub trait Report: Display {
    /// One line, as the command line's `--json` prints it.
    fn to_json(&self) -> String;
}

/// A report that is worded at once.
pub struct Worded {
    pub text: String,
    pub json: Value,
}

impl Display for Worded {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

impl Report for Worded {
    fn to_json(&self) -> String {
        self.json.to_string()
    }
}

/// An object that names its event, then has the fields of `keys`.
pub fn event_json(event: &str, keys: &impl Serialize) -> Value {
    let mut object = Map::from_iter([("event".to_owned(), event.into())]);
    if let Value::Object(keys) = json!(keys) {
        object.extend(keys);
    }
    object.into()
}

/// A loss or a score for people: four decimals, or an exponent where those would hide it.
pub fn format_figure(value: f64) -> String {
    if value == 0.0 || (1e-3..1e7).contains(&value.abs()) {
        format!("{value:.4}")
    } else {
        format!("{value:.2e}")
    }
}

/// Rows of text in aligned columns.
pub struct Table {
    text_columns: usize,
    /// The header first.
    pub rows: Vec<Vec<String>>,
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

/// The form of a listing.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum Format {
    /// For people
    Text,
    /// JSON Lines
    Json,
    /// A Graphviz graph
    Dot,
    /// The reference of all layers
    #[cfg_attr(feature = "cli", value(skip))]
    Markdown,
}

pub fn with_commas(count: u64) -> String {
    match count {
        ..1000 => count.to_string(),
        _ => format!("{},{:03}", with_commas(count / 1000), count % 1000),
    }
}
