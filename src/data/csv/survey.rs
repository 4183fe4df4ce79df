//! One pass over a file that counts the values of its columns.

use anyhow::{Result, bail, ensure};

use super::cell::{fold_word, spelling};
use super::names::{Lookup, Names};
use super::sheet::Sheet;
use crate::data::quoted;

#[derive(Default)]
pub struct ColumnSurvey {
    pub column: usize,
    /// Past this many distinct values, they are no longer told apart.
    most_values: usize,
    averages: bool,
    /// While the pass lasts.
    spellings: Lookup,
    /// The distinct values: numbers in order, then words in order.
    pub values: Names,
    pub counts: Vec<u64>,
    /// Whether letter case tells values apart.
    pub matches_case: bool,
    /// Two spellings that were taken for one value, if any were.
    merged: Option<Names>,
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
        let Some(cell) = sheet.value(self.column) else {
            self.missing += 1;
            return Ok(());
        };
        if self.averages {
            self.sum += sheet.number(self.column)?;
            self.numbers += 1;
        } else if !self.has_too_many {
            let spelling = spelling(cell, sheet.decimal());
            if let Some(index) = self.spellings.find(&spelling) {
                self.counts[index] += 1;
            } else if self.counts.len() < self.most_values {
                self.spellings.add(&spelling);
                self.counts.push(1);
            } else {
                self.has_too_many = true;
            }
        }
        Ok(())
    }

    /// Sorts the spellings, and makes one value of those that mean the same.
    fn finish(&mut self) {
        let spellings = std::mem::take(&mut self.spellings).names;
        let counts = std::mem::take(&mut self.counts);
        let keys = match spellings.iter().all(|word| fold_word(word) == word) {
            true => spellings.clone(),
            false => spellings.iter().map(fold_word).collect(),
        };
        let number = |index: u32| {
            keys[index as usize]
                .parse()
                .unwrap_or(f64::NAN)
                .min(f64::INFINITY)
        };
        let key = |index: &u32| &keys[*index as usize];
        let mut order: Vec<_> = (0..spellings.len() as u32).collect();
        order.sort_by(|a, b| number(*a).total_cmp(&number(*b)).then(key(a).cmp(key(b))));
        let spelt = |&index: &u32| (&spellings[index as usize], counts[index as usize]);
        let mut groups = order.chunk_by(|a, b| key(a) == key(b));
        self.matches_case |=
            groups.any(|group| group.len() > 1 && case_means_something(group.iter().map(spelt)));
        for group in order.chunk_by_mut(|a, b| key(a) == key(b)) {
            if self.matches_case {
                group.sort_by_key(|index| spelt(index).0);
            }
            for same in group.chunks(if self.matches_case { 1 } else { group.len() }) {
                let commonest = same.iter().map(spelt).rev().max_by_key(|&(_, count)| count);
                self.values.push(commonest.unwrap_or_default().0);
                self.counts
                    .push(same.iter().map(|index| spelt(index).1).sum());
                if same.len() > 1 {
                    self.merged = Some(same.iter().map(|index| spelt(index).0).collect());
                }
            }
        }
    }

    pub fn mean(&self) -> f64 {
        self.sum / self.numbers.max(1) as f64
    }

    /// What a user should know of how the spellings were merged.
    pub fn note(&self, sheet: &Sheet) -> Option<String> {
        let name = quoted(&sheet.header().names()[self.column]);
        let merged = self.merged.as_ref()?.listed();
        Some(format!(
            "In {name}, {merged} are one value; `match_case` tells such spellings apart"
        ))
    }
}

/// Whether spellings that differ only in case are like `AA`, `Aa` and `aa`, or `mW` and `MW`, and
/// not like `Male` and `male`. Each comes with its count.
fn case_means_something<'a>(mut group: impl Iterator<Item = (&'a str, u64)> + Clone) -> bool {
    const SHORT_WORDS: [&str; 7] = ["no", "ok", "on", "up", "go", "in", "ja"];
    let total: u64 = group.clone().map(|(_, count)| count).sum();
    let is_common_code = |(word, count): (&str, u64)| {
        let is_word = SHORT_WORDS.iter().any(|it| it.eq_ignore_ascii_case(word));
        word.chars().count() == 2 && !is_word && 8 * count >= total
    };
    let is_irregular = |(word, _): (&str, u64)| {
        let mut pairs = word.chars().zip(word.chars().skip(1));
        let is_code = word.len() <= 4 || word.contains(|letter: char| letter.is_ascii_digit());
        is_code && !word.contains(' ') && pairs.any(|(a, b)| a.is_lowercase() && b.is_uppercase())
    };
    group.clone().all(is_common_code) || group.any(is_irregular)
}

/// Adds every row to the surveys, but for those that lack a cell in the `needed` columns.
/// Gives the number of rows that were added, and of those that were not.
pub fn survey(sheet: &Sheet, surveys: &mut [ColumnSurvey], needed: &[usize]) -> Result<[u64; 2]> {
    let mut sheet = sheet.reopen()?;
    let (mut rows, mut lacking) = (0, 0);
    while sheet.advance()? {
        if needed.iter().any(|&column| sheet.value(column).is_none()) {
            lacking += 1;
            continue;
        }
        surveys
            .iter_mut()
            .try_for_each(|survey| survey.add(&sheet))?;
        rows += 1;
    }
    let name = sheet.path().display();
    ensure!(rows + lacking > 0, "{name} has no rows of data");
    if let (0, &[column]) = (rows, needed) {
        let column = quoted(&sheet.header().names()[column]);
        bail!("the column {column} of {name} is empty");
    }
    ensure!(
        rows > 0,
        "every row of {name} has a missing cell; `ignore` the columns that are empty"
    );
    surveys.iter_mut().for_each(ColumnSurvey::finish);
    Ok([rows, lacking])
}
