//! Finds the header among a file's first rows, below any titles and above any units.

use std::path::Path;

use super::asides::has_comment_mark;
use super::cell::{Decimal, is_missing, is_number, is_placeholder};
use super::dialect::{Row, cells, is_numeric, usual_width};
use super::header::{Header, fold_name};
use super::hints::Hints;
use super::unit::is_amount;

pub struct Heading {
    pub header: Header,
    pub units: Vec<Row>,
    /// An index into the rows.
    pub first_data: usize,
}

impl Heading {
    /// `remark` is the comment above the rows.
    pub fn find(path: &Path, rows: &[Row], remark: Option<Row>, hints: &Hints) -> Self {
        let (width, _) = usual_width(rows, Row::filled_width);
        let expected: Vec<_> = hints.names.iter().map(|name| fold_name(name)).collect();
        let is_named = |row: &Row| {
            let is_expected = |cell: &str| expected.contains(&fold_name(cell));
            row.cells.iter().any(is_expected)
        };
        let (first, was_named) = find_first_row(rows, width, is_named);
        let found = |header, first_data| Self {
            header,
            units: Vec::new(),
            first_data,
        };
        let is_header = |first| was_named || looks_like_header(path, &rows[first..]);
        if hints.header == Some(false) {
            return found(Header::numbered(width), first);
        }
        let above_row_names = (0..=first).find(|&row| lacks_row_names(&rows[row..], width));
        // NumPy writes its header as a comment.
        let remark = remark.filter(|row| {
            let is_name = |cell: &str| !is_number(cell) && !cell.contains(['=', ':']);
            let fits = row.filled_width() == width && first == 0 && !was_named;
            fits && (is_named(row) || row.cells.iter().all(is_name) && !is_header(first))
        });
        let heading = match (above_row_names, remark) {
            (Some(row), _) => {
                let names = [""].into_iter().chain(&rows[row].cells);
                found(Header::named(names), row + 1)
            }
            (_, Some(remark)) => found(Header::named(remark.cells.iter()), 0),
            _ if hints.header.is_some() || is_header(first) => {
                found(Header::named(rows[first].cells.iter()), first + 1)
            }
            _ => return found(Header::numbered(width), first),
        };
        match hints.is_first_edition {
            true => heading,
            false => heading.with_units(path, rows),
        }
    }

    fn with_units(mut self, path: &Path, rows: &[Row]) -> Self {
        const MOST_ROWS: usize = 2;
        while let [row, rest @ ..] = &rows[self.first_data..]
            && self.units.len() < MOST_ROWS
            // A ratio has the unit 1.
            && !row.cells.iter().any(|cell| is_amount(cell) && !matches!(cell, "1" | "(1)"))
            && (has_word_above_numbers(row, rest) || row.cells.iter().all(|cell| cell == "-"))
            && !(0..row.len()).any(|column| recurs(row, rest, column))
        {
            let (name, line) = (path.display(), row.line);
            tracing::info!("{name}: line {line} is skipped as a row of units");
            self.units.push(row.clone());
            self.first_data += 1;
        }
        self
    }
}

/// The first row of the table, below any title, and whether it has a name that was expected.
fn find_first_row(rows: &[Row], width: usize, is_named: impl Fn(&Row) -> bool) -> (usize, bool) {
    let is_full = |row: &Row| {
        // The index column that pandas and R write has no name.
        let filled = row.cells.iter().filter(|cell| !cell.is_empty()).count()
            + usize::from(row.cells[0].is_empty());
        row.len() >= width && 2 * filled > width
    };
    if let Some(named) = rows.iter().position(|row| is_full(row) && is_named(row)) {
        return (named, true);
    }
    // `#id,a,b` is a header, unless there is a better one.
    let is_comment = |index: usize| {
        let is_header = |[next, rest @ ..]: &[Row; 3]| has_word_above_numbers(next, rest);
        let below = (index + 1..rows.len()).find(|&it| !has_comment_mark(&rows[it].cells[0]));
        let below = below.and_then(|below| rows[below..].first_chunk());
        has_comment_mark(&rows[index].cells[0])
            && rows[index].cells[0].len() > 1
            && below.is_some_and(is_header)
    };
    let first = (0..rows.len()).find(|&index| is_full(&rows[index]) && !is_comment(index));
    let first = first.unwrap_or(0);
    // A header with too few names is still the header; the rows under it are then refused.
    let is_short_header = |row: &Row| is_named(row) && row.filled_width() > 1;
    match rows[..first].last().is_some_and(is_short_header) {
        true => (first - 1, true),
        false => (first, false),
    }
}

/// Whether the first row names all columns but the first, which numbers the rows, as R writes it.
fn lacks_row_names(rows: &[Row], width: usize) -> bool {
    let (first, rest) = (&rows[0], &rows[1..]);
    let number = |row: &Row| row.cells[0].parse::<u64>().ok();
    let counts_on = |pair: &[Row]| number(&pair[0]).is_some_and(|it| Some(it) < number(&pair[1]));
    first.len() + 1 == width
        && first.filled_width() == first.len()
        && !first.cells.iter().any(is_number)
        && width > 2
        && rest.len() > 2
        && number(&rest[0]) <= Some(1)
        && rest.windows(2).all(counts_on)
}

fn has_word_above_numbers(row: &Row, rest: &[Row]) -> bool {
    let is_word = |cell: &str| !is_missing(cell) && !is_placeholder(cell) && !is_amount(cell);
    row.cells.iter().enumerate().any(|(column, cell)| {
        let words = || cells(rest, column).filter(|cell| is_word(cell)).count();
        // A column may mix words and numbers, as tickets do.
        is_word(cell) && is_numeric(rest, column) && words() <= 2 + rest.len() / 20
    })
}

/// Whether the row's cell is found again in its column, and not in a repeat of the whole row.
fn recurs(row: &Row, rest: &[Row], column: usize) -> bool {
    let cell = &row.cells[column];
    let has_it = |other: &Row| other.cells.get(column) == Some(cell) && other.cells != row.cells;
    !is_missing(cell) && !is_placeholder(cell) && rest.iter().any(has_it)
}

/// Whether the first row is unlike those below it.
fn looks_like_header(path: &Path, rows: &[Row]) -> bool {
    let (first, rest) = (&rows[0], &rows[1..]);
    if has_word_above_numbers(first, rest) {
        return true;
    }
    let recurring = (0..first.len()).filter(|&column| recurs(first, rest, column));
    if !first.cells.iter().any(is_amount) {
        let is_repetitive = |&column: &usize| {
            (1..rest.len().min(8)).any(|row| {
                column < rest[row - 1].len() && recurs(&rest[row - 1], &rest[row..], column)
            })
        };
        return 2 * recurring.count() <= (0..first.len()).filter(is_repetitive).count();
    }
    let numbers = first
        .cells
        .iter()
        .filter_map(|it| Decimal::Either.parse(it));
    let numbers: Vec<_> = numbers.collect();
    if numbers.len() < 3 {
        return false;
    }
    // Pandas names columns 0, 1, 2; years and wavelengths also go up in equal steps.
    let step = numbers[1] - numbers[0];
    let is_regular = |pair: &[f64]| (pair[1] - pair[0] - step).abs() < 1e-6 * step;
    let is_new_word =
        |column: usize| !is_amount(&first.cells[column]) && !recurs(first, rest, column);
    let has_name = rest.len() > 10 && (0..first.len()).any(is_new_word);
    let is_scale = numbers.windows(2).all(is_regular) && (numbers[..2] == [0.0, 1.0] || has_name);
    if is_scale {
        tracing::warn!(
            "{}: the row {}, {}, {} is taken as the header; `header = false` makes it data",
            path.display(),
            numbers[0],
            numbers[1],
            numbers[2]
        );
    }
    is_scale
}
