//! Where a log's recordings end, and which of its rows make each sample.

use std::collections::HashSet;

use anyhow::{Result, ensure};

use super::cell::category_key;
use super::schema::{Samples, Schema};
use super::sheet::Sheet;
use crate::data::listed;
use crate::data::storage::Spool;

/// Watches for a new file, a blank line, or a gap in time.
pub struct Breaks {
    at_blank_lines: bool,
    /// The steps in time within a recording.
    steps: Option<[f64; 2]>,
    /// The file, the line and the time of the row before.
    previous: Option<(usize, u64, f64)>,
    /// Whether a recording has started at an earlier time than the one before it ended.
    pub went_back: bool,
}

impl Breaks {
    pub fn new(schema: &Schema) -> Self {
        // A line may come a little late, but not in a forecast, where it would be of the future.
        let steps = |gap: f64| [if schema.horizon.is_some() { 0.0 } else { -gap }, gap];
        Self {
            at_blank_lines: schema.splits_at_blank_lines,
            steps: schema.timing.as_ref().map(|it| steps(it.max_gap)),
            previous: None,
            went_back: false,
        }
    }

    pub fn is_before(&mut self, sheet: &Sheet, time: f64) -> bool {
        let row = (sheet.file_number(), sheet.line(), time);
        self.previous
            .replace(row)
            .is_none_or(|(file, line, before)| {
                let is_gap = self
                    .steps
                    .is_some_and(|[least, most]| !(least..=most).contains(&(time - before)));
                self.went_back |= is_gap && time < before;
                is_gap || file != row.0 || self.at_blank_lines && row.1 > line + 1
            })
    }
}

/// Watches the columns that tell recordings apart.
pub struct Recordings {
    columns: Vec<usize>,
    current: Vec<String>,
    /// The first few; `None` once one of them has come back.
    seen: Option<HashSet<Vec<String>>>,
}

impl Recordings {
    pub fn new<'a>(columns: impl Iterator<Item = &'a usize>) -> Self {
        let columns: Vec<_> = columns.copied().collect();
        Self {
            current: vec![String::new(); columns.len()],
            columns,
            seen: Some(HashSet::new()),
        }
    }

    pub fn changed(&mut self, sheet: &Sheet) -> Result<bool> {
        const REMEMBERED: usize = 1000;
        let mut changed = false;
        for (&column, current) in self.columns.iter().zip(&mut self.current) {
            let cell = sheet.cell(column);
            ensure!(
                sheet.value(column).is_some(),
                sheet.error(
                    column,
                    "the cell is missing, and every row must name its recording"
                )
            );
            let key = category_key(cell, sheet.decimal());
            if key != *current {
                (*current, changed) = (key.into_owned(), true);
            }
        }
        if let Some(seen) = self
            .seen
            .as_mut()
            .filter(|seen| changed && seen.len() < REMEMBERED)
            && !seen.insert(self.current.clone())
        {
            let message = format!(
                "{} comes back after other rows, and starts a new recording",
                listed(&self.current)
            );
            tracing::warn!("{}", sheet.error(self.columns[0], message));
            self.seen = None;
        }
        Ok(changed)
    }
}

/// Notes the rows of each sample as they go by.
pub struct Cutter {
    samples: Samples,
    pub steps: u64,
    /// Each sample's first row, its number of rows, and the first row of its recording.
    pub spans: Spool,
    pub len: usize,
    pub rows: u64,
    /// The rows of the current recording.
    pub run: u64,
    pub longest: u64,
    pub too_short: u64,
    pub too_long: u64,
}

impl Cutter {
    pub fn new(schema: &Schema) -> Self {
        Self {
            samples: schema.samples,
            steps: (schema.steps + schema.rows_ahead()) as u64,
            spans: Spool::new(),
            len: 0,
            rows: 0,
            run: 0,
            longest: 0,
            too_short: 0,
            too_long: 0,
        }
    }

    fn add_sample(&mut self, first: u64, rows: u64) -> Result<()> {
        self.len += 1;
        self.spans.push(&[first, rows, self.rows - self.run])
    }

    pub fn add_row(&mut self) -> Result<()> {
        self.rows += 1;
        self.run += 1;
        match self.samples {
            Samples::Rows => self.len += 1,
            Samples::Windows { hop }
                if self.run >= self.steps && (self.run - self.steps).is_multiple_of(hop as u64) =>
            {
                self.add_sample(self.rows - self.steps, self.steps)?;
            }
            _ => {}
        }
        Ok(())
    }

    pub fn end_recording(&mut self) -> Result<()> {
        let run = self.run;
        self.longest = self.longest.max(run);
        match self.samples {
            Samples::Windows { .. } => self.too_short += u64::from((1..self.steps).contains(&run)),
            Samples::Recordings { .. } if run > 0 => {
                self.too_long += u64::from(run > self.steps);
                self.add_sample(self.rows - run, run.min(self.steps))?;
            }
            _ => {}
        }
        self.run = 0;
        Ok(())
    }
}
