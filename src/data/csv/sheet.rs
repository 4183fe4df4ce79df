//! The data rows of a file, cell by cell.

use std::fmt::Display;
use std::path::Path;

use anyhow::{Error, Result, anyhow, ensure};

use super::cell::{Decimal, is_number};
use super::dialect::{Dialect, Hints, names_a_total};
use super::header::Header;
use super::records::{Records, trim};
use super::schema::Form;
use crate::data::quoted;

pub struct Sheet {
    dialect: Dialect,
    records: Records,
    /// A row may lack only the unnamed columns at the end.
    least_cells: usize,
    /// The rows of totals that have been skipped.
    pub totals: u64,
    /// The rows that have been skipped for being equal to the header.
    pub repeated_headers: u64,
}

impl Sheet {
    pub fn open(path: &Path, hints: &Hints) -> Result<Self> {
        Self::start(path, Dialect::detect(path, hints)?)
    }

    /// The same rows, from the first.
    pub fn reopen(&self) -> Result<Self> {
        Self::start(self.path(), self.dialect.clone())
    }

    fn start(path: &Path, dialect: Dialect) -> Result<Self> {
        let mut records = Records::open(path, dialect.delimiter)?;
        for _ in 0..dialect.preamble {
            records.advance()?;
        }
        let least_cells = dialect
            .header
            .named_columns()
            .last()
            .map_or(0, |last| last + 1);
        Ok(Self {
            dialect,
            records,
            least_cells,
            totals: 0,
            repeated_headers: 0,
        })
    }

    pub fn path(&self) -> &Path {
        &self.records.path
    }

    pub fn header(&self) -> &Header {
        &self.dialect.header
    }

    pub fn decimal(&self) -> Decimal {
        self.dialect.decimal
    }

    pub fn form(&self) -> Form {
        Form {
            delimiter: self.dialect.delimiter,
            decimal: self.decimal(),
            has_header: self.header().is_written,
            width: self.header().len(),
        }
    }

    /// Gives the columns of a file with no header the numbers that they had in training. It has
    /// all of that file's columns, or all but the `optional` ones.
    pub fn number_as(&mut self, training: Form, optional: &[&str]) -> Result<()> {
        let (path, width) = (self.path().display(), self.header().len());
        if width == training.width {
            return Ok(());
        }
        let shorter = match optional.len() {
            0 => String::new(),
            count => format!(
                ", or {} without the label",
                training.width.saturating_sub(count)
            ),
        };
        ensure!(
            width + optional.len() == training.width,
            "{path} has {width} columns and no header row to tell which they are; \
             it needs the {} of the training file{shorter}",
            training.width
        );
        let header = Header::numbered_around(width, optional);
        ensure!(
            self.dialect.padded_width != training.width || header.names == self.header().names,
            "the rows of {path} end in an empty cell, so it is unclear whether they have the \
             label column; remove the last delimiter, or fill in that cell"
        );
        self.dialect.header = header;
        Ok(())
    }

    /// Reads rows that start with a word like `Total` as data.
    pub fn keep_totals(&mut self) {
        self.dialect.totals_are_data = true;
    }

    /// Whether most of the column's first cells are numbers.
    pub fn is_numeric(&self, column: usize) -> bool {
        self.dialect.numeric[column]
    }

    pub fn line(&self) -> u64 {
        self.records.line()
    }

    /// Moves to the next row of data; false at the end.
    pub fn advance(&mut self) -> Result<bool> {
        while self.records.advance()? {
            if !self.dialect.totals_are_data && names_a_total(self.cell(0)) {
                self.totals += 1;
                continue;
            }
            let (record, header) = (&self.records.record, self.header());
            let mut spare = header.len()..record.len();
            ensure!(
                record.len() >= self.least_cells
                    && spare.all(|column| self.cell(column).is_empty()),
                "{}, line {}: this row has {} cells, but the table has {} columns; \
                 it starts with {}",
                self.path().display(),
                self.line(),
                record.len(),
                self.least_cells,
                quoted(self.cell(0))
            );
            // Files that were joined repeat their header.
            let is_name = |column: usize| self.cell(column) == header.names[column];
            if !(0..header.len()).all(is_name) || !header.is_written || is_number(self.cell(0)) {
                return Ok(true);
            }
            self.repeated_headers += 1;
        }
        Ok(false)
    }

    #[inline]
    pub fn cell(&self, column: usize) -> &str {
        self.records.record.get(column).map_or("", trim)
    }

    #[inline]
    pub fn number(&self, column: usize) -> Result<f64> {
        match self.decimal().parse(self.cell(column)) {
            Some(number) if (number as f32).is_finite() => Ok(number),
            _ => Err(self.number_error(column)),
        }
    }

    #[cold]
    pub fn number_error(&self, column: usize) -> Error {
        let cell = self.cell(column);
        let fault = match self.decimal().parse(cell) {
            Some(_) => "is not a finite number that float32 can hold",
            None if is_number(cell) && self.decimal() == Decimal::Disputed => {
                "may hold a decimal mark or a thousands separator, and this file has another \
                 delimiter than the training file; save it as that file was saved"
            }
            None if is_number(cell) => {
                "may hold a decimal mark or a thousands separator; \
                 write `decimal = point` or `decimal = comma`"
            }
            None => {
                "is not a number, as the rest of the column is; \
                 correct it, or name the column in `categories` or `ignore`"
            }
        };
        self.error(column, format!("{} {fault}", quoted(cell)))
    }

    /// An error at a cell of the current row.
    pub fn error(&self, column: usize, message: impl Display) -> Error {
        let name = quoted(&self.header().names[column]);
        anyhow!(
            "{}, line {}, column {name}: {message}",
            self.path().display(),
            self.line()
        )
    }
}
