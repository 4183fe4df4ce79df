//! One pass over a file that counts what its columns hold.

use std::collections::HashMap;

use anyhow::{Result, ensure};

use super::cell::{category_key, is_missing};
use super::sheet::Sheet;

#[derive(Default)]
pub struct ColumnSurvey {
    pub column: usize,
    /// Past this many distinct values, they are no longer told apart.
    most_values: usize,
    averages: bool,
    /// Each value's first spelling and its count, by its key.
    values: HashMap<String, (String, u64)>,
    pub has_too_many: bool,
    pub missing: u64,
    numbers: u64,
    sum: f64,
}

impl ColumnSurvey {
    /// A column of categories.
    pub fn counting(column: usize, most_values: usize) -> Self {
        Self {
            column,
            most_values,
            ..Self::default()
        }
    }

    /// A column of numbers, which are read only if their mean is wanted.
    pub fn of_numbers(column: usize, averages: bool) -> Self {
        Self {
            column,
            averages,
            ..Self::default()
        }
    }

    fn add(&mut self, sheet: &Sheet) -> Result<()> {
        if !self.averages && self.most_values == 0 {
            return Ok(());
        }
        let cell = sheet.cell(self.column);
        if is_missing(cell) {
            self.missing += 1;
        } else if self.averages {
            self.sum += sheet.number(self.column)?;
            self.numbers += 1;
        } else if !self.has_too_many {
            let key = category_key(cell, sheet.decimal());
            if let Some((_, count)) = self.values.get_mut(&*key) {
                *count += 1;
            } else if self.values.len() < self.most_values {
                self.values.insert(key.into_owned(), (cell.to_owned(), 1));
            } else {
                self.has_too_many = true;
            }
        }
        Ok(())
    }

    pub fn mean(&self) -> f64 {
        self.sum / self.numbers.max(1) as f64
    }

    /// The distinct values: numbers in order, then words in order.
    pub fn values(&self) -> Vec<String> {
        self.counts().into_iter().map(|(value, _)| value).collect()
    }

    /// The `values`, each with its count.
    pub fn counts(&self) -> Vec<(String, u64)> {
        let mut values: Vec<_> = self
            .values
            .iter()
            .map(|(key, value)| (key.parse::<f64>().ok(), key, value))
            .collect();
        values.sort_by(|a, b| {
            let [first, second] = [a.0, b.0].map(|number| number.unwrap_or(f64::INFINITY));
            first.total_cmp(&second).then(a.1.cmp(b.1))
        });
        let spell = |(number, key, (spelling, count)): (Option<f64>, &String, &(String, u64))| {
            (number.map_or(spelling, |_| key).clone(), *count)
        };
        values.into_iter().map(spell).collect()
    }
}

/// Adds every row to the surveys, but for those that lack a cell in the `needed` columns.
/// Gives the number of rows added.
pub fn survey(sheet: &Sheet, surveys: &mut [ColumnSurvey], needed: &[usize]) -> Result<u64> {
    let mut sheet = sheet.reopen()?;
    let (mut rows, mut seen) = (0, false);
    while sheet.advance()? {
        seen = true;
        if !needed.iter().any(|&column| is_missing(sheet.cell(column))) {
            surveys
                .iter_mut()
                .try_for_each(|survey| survey.add(&sheet))?;
            rows += 1;
        }
    }
    let name = sheet.path().display();
    ensure!(seen, "{name} has no rows of data");
    ensure!(
        rows > 0,
        "every row of {name} has a missing cell; `ignore` the columns that are empty"
    );
    Ok(rows)
}
