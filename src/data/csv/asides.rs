//! Lines among the rows that are no rows, and rows that are not what they seem.

use std::collections::HashSet;

use csv::StringRecord;

use super::cell::{is_missing, is_number, is_placeholder};
use super::dialect::Dialect;
use super::records::trim;
use super::unit::is_amount;

const COMMENT_MARKS: [&str; 7] = ["#", "//", "%", ";", "--", "!", "```"];

/// Whether a line that starts with this cell may be a comment.
#[inline]
pub fn has_comment_mark(cell: &str) -> bool {
    cell.starts_with(['#', '/', '%', ';', '-', '!', '`'])
        && COMMENT_MARKS.iter().any(|mark| cell.starts_with(mark))
        && !is_missing(cell)
        && !is_placeholder(cell)
}

/// Whether it surely is one, unlike `#ff0000`.
pub fn is_remark(cell: &str) -> bool {
    let after = |mark| {
        cell.strip_prefix(mark)
            .is_some_and(|it| it.starts_with(' '))
    };
    COMMENT_MARKS.into_iter().any(after) || cell.starts_with("##")
}

#[derive(Clone, Copy)]
pub enum Aside {
    Comment,
    /// Words alone on a line, such as a footnote or a logger's message.
    Note,
}

impl Aside {
    #[inline]
    pub fn of(record: &StringRecord, dialect: &Dialect) -> Option<Self> {
        let cells = || record.iter().map(trim);
        let (first, numeric) = (trim(&record[0]), &dialect.starts_numeric);
        let is_alone = || numeric.len() > 1 && cells().skip(1).all(str::is_empty);
        let is_rule = |cell: &str| cell.bytes().all(|byte| b"-=+:_ ".contains(&byte));
        if is_rule(first) && cells().all(is_rule) && cells().any(|cell| cell.len() > 2) {
            return Some(Self::Comment);
        }
        if has_comment_mark(first) {
            let is_data = record.len() >= numeric.len()
                && cells().skip(numeric.len()).all(str::is_empty)
                && !is_alone()
                && fit_columns(cells(), numeric);
            return (is_remark(first) || !is_data).then_some(Self::Comment);
        }
        let is_note = is_alone()
            && !fits_numbers(first)
            && (numeric[0] || record.len() == 1 && first.contains(' '));
        is_note.then_some(Self::Note)
    }
}

fn fits_numbers(cell: &str) -> bool {
    is_missing(cell) || is_placeholder(cell) || is_amount(cell)
}

fn fit_columns<'a>(cells: impl Iterator<Item = &'a str>, numeric: &[bool]) -> bool {
    let mut pairs = cells.zip(numeric);
    pairs.all(|(cell, &is_numeric)| !is_numeric || fits_numbers(cell))
}

/// The column whose cell of several lines holds the rows between two stray quotes, if one does.
pub fn swallowing_column(
    record: &StringRecord,
    dialect: &Dialect,
    delimiter: char,
) -> Option<usize> {
    let numeric = &dialect.starts_numeric[..];
    let swallows = |&column: &usize| {
        let lines = record[column]
            .split('\n')
            .map(|line| line.split(delimiter).map(trim));
        let lines: Vec<Vec<_>> = lines.map(Iterator::collect).collect();
        let [first, whole @ .., last] = &lines[..] else {
            return false;
        };
        let is_row = |row: &&Vec<&str>| {
            row.len() >= numeric.len() && fit_columns(row.iter().copied(), numeric)
        };
        let has_numbers = numeric.contains(&true);
        let rows = whole.iter().filter(is_row).count();
        if rows > usize::from(!has_numbers) {
            return 2 * rows >= whole.len();
        }
        // Two neighbouring rows leave only their ends in the cell.
        let (after, before) = (&first[1..], &last[..last.len() - 1]);
        has_numbers
            && [after.len(), before.len()] == [numeric.len() - column - 1, column]
            && fit_columns(after.iter().copied(), &numeric[column + 1..])
            && fit_columns(before.iter().copied(), numeric)
    };
    (0..record.len().min(numeric.len())).find(swallows)
}

/// What the cells of the last column have looked like, to tell if the file ends in the middle of one.
#[derive(Default)]
pub struct LastCells {
    rows: usize,
    words: HashSet<String>,
    /// The first two shapes of numbers: their digits before and after the decimal mark.
    wholes: Vec<usize>,
    fractions: Vec<usize>,
}

impl LastCells {
    /// With fewer rows, nothing is usual yet.
    pub const LEAST_ROWS: usize = 10;
    const MOST_WORDS: usize = 1000;

    fn shape(cell: &str) -> [usize; 2] {
        let digits = cell.trim_start_matches(['-', '+']);
        let whole = digits.rfind(['.', ',']).unwrap_or(digits.len());
        [whole, digits.len() - whole]
    }

    pub fn add(&mut self, cell: &str) {
        self.rows += 1;
        if is_number(cell) {
            let shapes = [&mut self.wholes, &mut self.fractions];
            for (seen, digits) in shapes.into_iter().zip(Self::shape(cell)) {
                if seen.len() < 2 && !seen.contains(&digits) {
                    seen.push(digits);
                }
            }
        } else if self.words.len() < Self::MOST_WORDS && !self.words.contains(cell) {
            self.words.insert(cell.to_owned());
        }
    }

    /// Whether this is only the start of a usual cell.
    pub fn is_cut(&self, cell: &str) -> bool {
        let falls_short = |seen: &[usize], digits| matches!(seen, &[usual] if digits < usual);
        let [whole, fraction] = Self::shape(cell);
        let is_cut = if self.words.contains(cell) || self.words.len() == Self::MOST_WORDS {
            false
        } else if is_number(cell) {
            falls_short(&self.fractions, fraction)
                || fraction == 0 && falls_short(&self.wholes, whole)
        } else {
            matches!(cell, "" | "-") || self.words.iter().any(|word| word.starts_with(cell))
        };
        is_cut && self.rows >= Self::LEAST_ROWS
    }
}
