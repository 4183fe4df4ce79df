//! What one cell says: a number, a category, or nothing.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use unicode_normalization::UnicodeNormalization;

use crate::data::permutation::mix;

/// The markers of a missing cell that can also be a region, an element or a class.
pub const MISSING_WORDS: [&str; 6] = ["NA", "na", "nan", "NAN", "NULL", "null"];

pub fn missing_word(cell: &str) -> Option<usize> {
    MISSING_WORDS.iter().position(|&word| word == cell)
}

/// Whether the cell stands for a missing number. Among words, it is one of them.
#[inline]
pub fn is_placeholder(cell: &str) -> bool {
    const WORDS: [&str; 15] = [
        "none", "null", "nil", "missing", "n.a.", "-nan", "-", "--", "\u{2013}", "\u{2014}", ".",
        "#DIV/0!", "#VALUE!", "#NUM!", "#REF!",
    ];
    !cell.ends_with(|letter: char| letter.is_ascii_digit())
        && WORDS.iter().any(|word| word.eq_ignore_ascii_case(cell))
}

#[inline]
pub fn is_missing(cell: &str) -> bool {
    matches!(
        cell,
        "" | "?"
            | "NA"
            | "na"
            | "N/A"
            | "n/a"
            | "#N/A"
            | "<NA>"
            | "NaN"
            | "nan"
            | "NAN"
            | "NULL"
            | "null"
            | "\\N"
    )
}

/// A file's decimal mark.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Decimal {
    Point,
    Comma,
    /// Nothing has shown it. A point is one, and so is a comma that cannot be grouping thousands.
    Unknown,
    /// As `Unknown`, between semicolons, where every comma is one.
    Either,
    /// The file does not show it, and there is reason to doubt that `1.234` has one: it cannot be read.
    Disputed,
}

impl Decimal {
    /// The mark that this cell proves, if it reads as a number only one way.
    pub fn shown_by(cell: &str) -> Option<Self> {
        match [Self::Point, Self::Comma].map(|mark| mark.parse(cell).is_some()) {
            [true, false] => Some(Self::Point),
            [false, true] => Some(Self::Comma),
            _ => None,
        }
    }

    /// Also reads infinities and NaN.
    #[inline]
    pub fn parse(self, cell: &str) -> Option<f64> {
        if (!matches!(self, Self::Comma | Self::Disputed) || !cell.contains('.'))
            && let Ok(value) = cell.parse()
        {
            return Some(value);
        }
        match self {
            Self::Point => parse_with(cell, '.'),
            Self::Comma => parse_with(cell, ','),
            Self::Either => parse_with(cell, ',').or_else(|| parse_with(cell, '.')),
            Self::Unknown | Self::Disputed => {
                match (parse_with(cell, '.'), parse_with(cell, ',')) {
                    (Some(point), Some(comma)) => (point == comma).then_some(point),
                    (point, comma) => point.or(comma),
                }
            }
        }
    }
}

/// Whether the cell is a number with one decimal mark or the other.
pub fn is_number(cell: &str) -> bool {
    Decimal::Either.parse(cell).is_some()
}

/// Reads a number whose thousands may be grouped.
fn parse_with(cell: &str, mark: char) -> Option<f64> {
    let (sign, digits) = match cell.strip_prefix(['-', '\u{2212}']) {
        Some(rest) => (-1.0, rest),
        None => (1.0, cell.strip_prefix('+').unwrap_or(cell)),
    };
    if !digits.starts_with(|letter: char| letter.is_ascii_digit() || letter == mark) {
        return None;
    }
    let (whole, fraction) = digits.split_once(mark).unwrap_or((digits, ""));
    let separator = whole
        .chars()
        .find(|&letter| ".,' \u{a0}\u{202f}\u{2009}\u{2019}".contains(letter));
    let mut plain = String::with_capacity(cell.len() + 1);
    match separator {
        Some(separator) => {
            for (index, group) in whole.split(separator).enumerate() {
                let leads = index == 0 && (1..=3).contains(&group.len()) && !group.starts_with('0');
                if !(leads || index > 0 && group.len() == 3)
                    || !group.bytes().all(|byte| byte.is_ascii_digit())
                {
                    return None;
                }
                plain.push_str(group);
            }
        }
        None => plain.push_str(whole),
    }
    if digits.contains(mark) {
        plain.extend([".", fraction]);
    }
    plain.parse::<f64>().ok().map(|value| sign * value)
}

/// A category as it is stored: `1.0` as `1`, and `é` in one Unicode form.
#[inline]
pub fn spelling(cell: &str, decimal: Decimal) -> Cow<'_, str> {
    if cell.contains(['.', ','])
        && let Some(number) = decimal.parse(cell)
    {
        return number.to_string().into();
    }
    let plain_space = |letter| if letter == '\u{a0}' { ' ' } else { letter };
    match cell.is_ascii() {
        true => cell.into(),
        false => String::from_iter(cell.nfc().map(plain_space)).into(),
    }
}

/// Without what differs by a slip: letter case, full-width letters and a full stop at the end.
/// Single letters keep their case, since telling `A` from `a` is a task of its own.
pub fn fold_word(word: &str) -> Cow<'_, str> {
    let stem = word
        .strip_suffix('.')
        .filter(|it| it.ends_with(char::is_alphabetic));
    let word = match stem.unwrap_or(word) {
        word if word.is_ascii() => Cow::from(word),
        word => String::from_iter(word.nfkc()).into(),
    };
    match word.chars().nth(1).is_some() && word.chars().any(char::is_uppercase) {
        true => word.to_lowercase().into(),
        false => word,
    }
}

/// What is the same in cells that usually mean the same: `Male` is `male` and `1.0` is `1`.
pub fn category_key(cell: &str, decimal: Decimal) -> Cow<'_, str> {
    match spelling(cell, decimal) {
        Cow::Borrowed(word) => fold_word(word),
        Cow::Owned(word) => fold_word(&word).into_owned().into(),
    }
}

/// Counts distinct values in eight bytes: nearly right for a few, and never above 64.
#[derive(Clone, Copy, Default)]
pub struct Variety(u64);

impl Variety {
    #[inline]
    pub fn add(&mut self, value: u64) {
        if self.0 != u64::MAX {
            self.0 |= 1 << (mix(&[value]) % 64);
        }
    }

    pub fn count(self) -> u32 {
        self.0.count_ones()
    }
}

#[cfg(test)]
mod tests {
    use super::Decimal::{Comma, Either, Point, Unknown};

    #[test]
    fn numbers_are_read_by_the_decimal_mark() {
        for (mark, cell, value) in [
            (Point, "-1.5e3", Some(-1500.0)),
            (Point, "1,234.5", Some(1234.5)),
            (Point, "1,5", None),
            (Point, "\u{2212}2", Some(-2.0)),
            (Comma, "1.234,5", Some(1234.5)),
            (Comma, "1\u{a0}234", Some(1234.0)),
            (Comma, "1.234", Some(1234.0)),
            (Comma, "2,5E-1", Some(0.25)),
            (Comma, "1.5", None),
            (Comma, "01.02.2024", None),
            (Unknown, "1,234", None),
            (Unknown, "0,234", Some(0.234)),
            (Unknown, "1.234", Some(1.234)),
            (Either, "1,234", Some(1.234)),
            (Either, "12 kg", None),
        ] {
            assert_eq!(mark.parse(cell), value, "{cell} with {mark:?}");
        }
    }
}
