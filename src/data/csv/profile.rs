//! One pass over a file that settles what its columns hold, its decimal mark, and its rows of totals.

use anyhow::Result;

use super::asides::LastCells;
use super::cell::{
    Decimal, MISSING_WORDS, Variety, is_missing, is_number, is_placeholder, missing_word,
};
use super::dialect::{Row, cells};
use super::hints::Hints;
use super::sheet::Sheet;
use super::totals::{Totals, names_a_total};
use super::unit::{Amount, is_currency};

#[derive(Clone)]
pub struct Profile {
    pub decimal: Decimal,
    pub columns: Vec<Content>,
    pub totals: TotalRows,
    /// The last line, if it ends in the middle of a cell.
    pub cut_line: Option<u64>,
}

#[derive(Clone)]
pub enum TotalRows {
    Lines(Vec<u64>),
    /// All that start with a word like `Total`.
    Named,
}

#[derive(Clone, Default)]
pub struct Content {
    pub is_numeric: bool,
    /// What its numbers have before or after them.
    pub unit: String,
    /// A bit for each of `MISSING_WORDS` that is a category here.
    pub real_words: u8,
    /// Those that are written like the other categories, or unlike the missing numbers.
    pub surely_real_words: u8,
}

impl Profile {
    /// One that lets every row through.
    pub fn blank(width: usize) -> Self {
        Self {
            decimal: Decimal::Either,
            columns: vec![Content::default(); width],
            totals: TotalRows::Lines(Vec::new()),
            cut_line: None,
        }
    }

    pub fn of_file(mut sheet: Sheet, hints: &Hints) -> Result<Self> {
        let width = sheet.header().len();
        let mut tallies = vec![Tally::default(); width];
        let (mut totals, mut last_cells) =
            (Totals::new(&hints.categories, width), LastCells::default());
        let last_column = sheet.header().named_columns().last().unwrap_or(0);
        let (mut rows, mut cut_line) = (0, None);
        while sheet.advance()? {
            if !totals.admits(&sheet, &tallies, rows) {
                continue;
            }
            let last_cell = sheet.cell(last_column);
            if sheet.may_end_in(last_column)
                && !hints.keeps_last_row
                && last_cells.is_cut(last_cell)
            {
                cut_line = Some(sheet.line());
                break;
            }
            last_cells.add(last_cell);
            rows += 1;
            for (column, tally) in tallies.iter_mut().enumerate() {
                let cell = sheet.cell(column);
                if !hints.markers.is_missing(cell, Decimal::Either) {
                    tally.add(cell);
                }
            }
        }
        let numeric = || tallies.iter().filter(|tally| tally.is_numeric());
        let number_gaps = |word: usize| numeric().any(|it| it.numbers > 0 && it.missing[word] > 0);
        let number_gaps = std::array::from_fn(number_gaps);
        let shown = numeric().fold([0; 2], |[points, commas], tally| {
            [points + tally.shown[0], commas + tally.shown[1]]
        });
        let shown = match shown {
            [0, 0] => None,
            [_, 0] => Some(Decimal::Point),
            [0, _] => Some(Decimal::Comma),
            [points, commas] if points > commas => Some(Decimal::Unknown),
            _ => Some(Decimal::Disputed),
        };
        let delimiter = sheet.form().delimiter;
        let is_in_dollars = numeric().any(|tally| matches!(tally.unit(), "$" | "£" | "¥"));
        let unshown = match numeric().any(|tally| tally.may_group_thousands(delimiter)) {
            _ if is_in_dollars && delimiter != b';' => Some(Decimal::Point),
            true => Some(Decimal::Disputed),
            false => None,
        };
        Ok(Self {
            decimal: settle_decimal(hints, delimiter, shown, unshown),
            columns: tallies
                .iter()
                .map(|it| it.content(rows, &number_gaps))
                .collect(),
            totals: TotalRows::Lines(totals.lines()),
            cut_line,
        })
    }

    /// Schemas of edition 0 were fitted on what the first rows showed, and must read as they did.
    pub fn of_first_rows(rows: &[Row], width: usize, delimiter: u8, hints: &Hints) -> Self {
        let is_numeric = |&column: &usize| {
            let numbers = cells(rows, column).filter(|cell| is_number(cell));
            2 * numbers.count() >= cells(rows, column).count()
        };
        let numbers = (0..width).filter(is_numeric).flat_map(|it| cells(rows, it));
        let agreed = |first, second| {
            if first == second {
                first
            } else {
                Decimal::Unknown
            }
        };
        let shown = numbers.filter_map(Decimal::shown_by).reduce(agreed);
        let mut profile = Self::blank(width);
        profile.decimal = settle_decimal(hints, delimiter, shown, None);
        if is_numeric(&0) || cells(rows, 0).filter(|it| names_a_total(it)).count() < 2 {
            profile.totals = TotalRows::Named;
        }
        profile
    }
}

/// `unshown` is what the file suggests, if it does not show its mark.
fn settle_decimal(
    hints: &Hints,
    delimiter: u8,
    shown: Option<Decimal>,
    unshown: Option<Decimal>,
) -> Decimal {
    let training = hints.training_form;
    let fallback = match training.filter(|it| matches!(it.decimal, Decimal::Point | Decimal::Comma))
    {
        Some(form) if form.delimiter == delimiter => form.decimal,
        Some(_) => unshown.unwrap_or(Decimal::Disputed),
        None if delimiter == b';' => unshown.unwrap_or(Decimal::Either),
        None => unshown.unwrap_or(Decimal::Unknown),
    };
    let told = hints.decimal.or(shown).or(hints.usual_decimal);
    told.unwrap_or(fallback)
}

/// Counts of the kinds of cell in one column.
#[derive(Clone, Default)]
pub struct Tally {
    /// With or without a unit.
    pub numbers: u64,
    pub sum: f64,
    variety: Variety,
    has_fractions: bool,
    /// The numbers that prove a decimal point, and a decimal comma, up to `ENOUGH_PROOF`.
    shown: [u32; 2],
    /// Whether any is like `1.234`, and like `1,234`.
    has_unclear: [bool; 2],
    /// The most digits of a number that has only digits.
    most_digits: usize,
    /// The numbers that have a unit, and the first one's.
    measured: u64,
    first_unit: String,
    units_vary: bool,
    /// Whether a number other than 0 has none.
    has_bare: bool,
    pub words: u64,
    word_variety: Variety,
    /// The words in lower case, in upper case, and with two letters.
    lower: u64,
    upper: u64,
    pairs: u64,
    placeholders: u64,
    /// By `MISSING_WORDS`, then all other missing cells.
    missing: [u32; MISSING_WORDS.len() + 1],
}

impl Tally {
    const ENOUGH_PROOF: u32 = 64;

    #[inline]
    fn add(&mut self, cell: &str) {
        if is_missing(cell) {
            let count = &mut self.missing[missing_word(cell).unwrap_or(MISSING_WORDS.len())];
            *count = count.saturating_add(1);
        } else if let Some(value) = Decimal::Either.parse(cell) {
            self.has_bare |= value != 0.0;
            self.add_number(cell, value);
        } else if is_placeholder(cell) {
            self.placeholders += 1;
        } else if let Some(amount) = Amount::split(cell)
            && let Some(value) = amount.value(Decimal::Either)
        {
            if !amount.unit.is_empty() {
                if self.measured == 0 {
                    amount.unit.clone_into(&mut self.first_unit);
                }
                self.measured += 1;
                self.units_vary |= amount.unit != self.first_unit;
            }
            self.add_number(amount.digits, value);
        } else {
            self.words += 1;
            self.word_variety
                .add(xxhash_rust::xxh3::xxh3_64(cell.as_bytes()));
            self.lower += u64::from(!cell.contains(char::is_uppercase));
            self.upper += u64::from(!cell.contains(char::is_lowercase));
            self.pairs += u64::from(cell.len() == 2 && !cell.eq_ignore_ascii_case("no"));
        }
    }

    #[inline]
    fn add_number(&mut self, digits: &str, value: f64) {
        self.numbers += 1;
        self.sum += value;
        self.variety.add(value.to_bits());
        self.has_fractions |= value.fract() != 0.0;
        if self.shown[0] + self.shown[1] == Self::ENOUGH_PROOF {
            return;
        }
        let Some(mark) = digits.bytes().find(|byte| matches!(byte, b'.' | b',')) else {
            self.most_digits = self
                .most_digits
                .max(digits.trim_start_matches(['-', '+']).len());
            return;
        };
        match Decimal::shown_by(digits) {
            Some(shown) => self.shown[usize::from(shown == Decimal::Comma)] += 1,
            None => self.has_unclear[usize::from(mark == b',')] = true,
        }
    }

    /// Whether `1.200` could as well be 1200: beside `950`, or where decimal commas are usual.
    fn may_group_thousands(&self, delimiter: u8) -> bool {
        let [points, commas] = self.has_unclear;
        self.most_digits == 3 && (points || commas)
            || self.most_digits < 3 && points && delimiter == b';'
    }

    /// The one that all numbers share. Beside `3 kg`, a bare `900` may be in grams.
    fn unit(&self) -> &str {
        let is_money = is_currency(&self.first_unit);
        let is_kind = self.has_few_numbers()
            && !is_money
            && self.first_unit != "%"
            && !self.first_unit.ends_with([':', '=']);
        match self.units_vary || self.has_bare && !is_money || is_kind {
            true => "",
            false => &self.first_unit,
        }
    }

    /// As categories have, such as 2, 3 and 4 doors, or `2WD` and `4WD`.
    fn has_few_numbers(&self) -> bool {
        let distinct = u64::from(self.variety.count());
        !self.has_fractions && distinct <= 16 && self.numbers >= 3 * distinct
    }

    /// A few words among measurements are mistakes, which reading then names.
    fn is_numeric(&self) -> bool {
        let odd_units = if self.unit().is_empty() {
            self.measured
        } else {
            0
        };
        let (numbers, words) = (self.numbers - odd_units, self.words + odd_units);
        let repeats_a_marker = odd_units == 0 && self.word_variety.count() == 1;
        if numbers == 0 {
            words + self.placeholders == 0
        } else if self.has_few_numbers() {
            words + self.placeholders < 3
        } else if repeats_a_marker && self.variety.count() > 16 {
            true
        } else {
            numbers >= words && (self.has_fractions || words < 3 || 20 * words < numbers)
        }
    }

    /// `number_gaps` tells how the file's columns of numbers spell their missing cells.
    fn content(&self, rows: u64, number_gaps: &[bool; MISSING_WORDS.len() + 1]) -> Content {
        let mut content = Content {
            is_numeric: self.is_numeric(),
            unit: self.unit().to_owned(),
            ..Content::default()
        };
        let most = |count: u64| 2 * count > self.words;
        for (index, word) in MISSING_WORDS.iter().enumerate() {
            let is_upper = word.starts_with(char::is_uppercase);
            let is_alike = most(if is_upper { self.upper } else { self.lower });
            // As Namibia and North America are.
            let is_code = word.len() == 2 && is_alike && most(self.pairs);
            let count = u64::from(self.missing[index]);
            let one_in = if is_alike { 20 } else { 10 };
            let is_common = count >= 3 && count * one_in >= rows && !number_gaps[index];
            let is_real = self.words > 0 && !content.is_numeric && (is_code || is_common);
            let is_sure = is_alike || *word == "null" || number_gaps.contains(&true);
            content.real_words |= u8::from(is_real) << index;
            content.surely_real_words |= u8::from(is_real && is_sure) << index;
        }
        content
    }
}
