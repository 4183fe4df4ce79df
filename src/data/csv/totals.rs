//! Tells a spreadsheet's rows of totals from rows whose first cell happens to be `Total`.

use super::cell::Decimal;
use super::profile::Tally;
use super::sheet::Sheet;

/// Whether a row that starts with this cell may be the sum of the rows above it.
pub fn names_a_total(cell: &str) -> bool {
    is_among(cell, &["total", "totals", "grand total", "subtotal", "sum"])
}

/// Or their mean, or the total of a group, as in `North Total`.
pub fn names_a_summary(cell: &str) -> bool {
    let others = [
        "average", "mean", "summe", "gesamt", "somme", "totale", "totaal", "合計", "合计",
    ];
    let last_word = cell.rsplit(' ').next().unwrap_or_default();
    names_a_total(last_word.trim_end_matches(':')) || is_among(cell, &others)
}

fn is_among(cell: &str, names: &[&str]) -> bool {
    let cell = cell.trim_end_matches(':');
    names.iter().any(|name| name.eq_ignore_ascii_case(cell))
}

/// Watches the rows of a file go by.
pub struct Totals {
    lines: Vec<u64>,
    /// Such names that have turned out to be categories, in lower case.
    categories: Vec<String>,
    /// Rows with such names since the last ordinary one: totals, if the file ends with them.
    pending: Vec<(String, u64)>,
    /// The rows, and each column's sum, at the latest total.
    rows_before: u64,
    sums_before: Vec<f64>,
}

impl Totals {
    const MOST_CATEGORIES: usize = 100;
    const MOST_AT_THE_END: usize = 3;

    pub fn new(categories: &[String], width: usize) -> Self {
        Self {
            lines: Vec::new(),
            categories: categories.to_vec(),
            pending: Vec::new(),
            rows_before: 0,
            sums_before: vec![0.0; width],
        }
    }

    /// Whether the current row is surely data. The `tallies` hold the `rows` of which that was said.
    pub fn admits(&mut self, sheet: &Sheet, tallies: &[Tally], rows: u64) -> bool {
        let first = (0..tallies.len()).find(|&column| !sheet.cell(column).is_empty());
        let first = first.filter(|&column| names_a_summary(sheet.cell(column)));
        let Some(first) = first else {
            self.settle_pending();
            return true;
        };
        let name = sheet.cell(first).to_lowercase();
        if rows == 0 {
            self.categories.push(name.clone());
        }
        let is_repeated = self.pending.iter().any(|(other, _)| *other == name);
        if is_repeated || self.pending.len() == Self::MOST_AT_THE_END {
            self.settle_pending();
        }
        let is_category = self.categories.contains(&name);
        let lacks_words =
            |(column, tally): (usize, &Tally)| tally.words == rows && sheet.cell(column).is_empty();
        let is_total = if is_category {
            rows >= 20 && self.adds_up(sheet, tallies, rows)
        } else {
            tallies[first].numbers > 0 && tallies[first].words == 0
                || tallies.iter().enumerate().any(lacks_words)
                || self.adds_up(sheet, tallies, rows)
        };
        if is_total {
            self.lines.push(sheet.line());
            self.rows_before = rows;
            self.sums_before = tallies.iter().map(|tally| tally.sum).collect();
        } else if !is_category {
            self.pending.push((name, sheet.line()));
        }
        is_category && !is_total
    }

    fn settle_pending(&mut self) {
        let room = Self::MOST_CATEGORIES.saturating_sub(self.categories.len());
        let names = self.pending.drain(..).map(|(name, _)| name);
        self.categories.extend(names.take(room));
    }

    /// Whether most of the row's numbers are the sums of all rows, or of those since the last total.
    fn adds_up(&self, sheet: &Sheet, tallies: &[Tally], rows: u64) -> bool {
        let (mut numbers, mut sums) = (0, 0);
        for (column, (tally, before)) in tallies.iter().zip(&self.sums_before).enumerate() {
            let value = Decimal::Either.parse(sheet.cell(column));
            if let Some(value) = value.filter(|&value| value != 0.0) {
                let is = |sum: f64, rows| rows > 1 && (value - sum).abs() <= 1e-4 * value.abs();
                numbers += 1;
                sums += u32::from(
                    is(tally.sum, rows) || is(tally.sum - before, rows - self.rows_before),
                );
            }
        }
        2 * sums > numbers
    }

    /// In order.
    pub fn lines(mut self) -> Vec<u64> {
        self.lines
            .extend(self.pending.iter().map(|&(_, line)| line));
        self.lines.sort_unstable();
        self.lines
    }
}
