//! Numbers with something around them: `12.5%`, `($1,200)`, `3 kg`, `ax:0.5`.

use super::cell::{Decimal, is_number};

const CURRENCY_SIGNS: &str = "$€£¥￥₹₩₽₺₪₫₴₦฿¢";
const CURRENCY_CODES: &[&str] = &[
    "USD", "EUR", "GBP", "CHF", "JPY", "CNY", "INR", "CAD", "AUD", "BRL", "SEK", "NOK", "DKK",
    "PLN", "Rs", "Rs.", "Rp", "kr", "kr.", "Fr.", "zł", "Kč",
];
const MINUS: [char; 2] = ['-', '\u{2212}'];

#[derive(Clone, Copy)]
pub struct Amount<'a> {
    sign: f64,
    pub digits: &'a str,
    /// Empty if there is only a sign, as in `(12)`.
    pub unit: &'a str,
}

impl<'a> Amount<'a> {
    /// Whether the digits are a number depends on the decimal mark.
    pub fn split(cell: &'a str) -> Option<Self> {
        // Accountants put a loss in brackets.
        let bracketed = cell.strip_prefix('(').and_then(|it| it.strip_suffix(')'));
        let cell = bracketed.unwrap_or(cell);
        let name_end = cell.find([':', '=']).map_or(0, |mark| mark + 1);
        let start = name_end + cell[name_end..].find(|letter: char| letter.is_ascii_digit())?;
        let start = start - usize::from(cell[..start].ends_with('.'));
        let (before, rest) = cell.split_at(start);
        let (digits, after) = rest.split_at(digits_end(rest));
        let is_negative =
            bracketed.is_some() || before.starts_with(MINUS) || before.ends_with(MINUS);
        let before = before.trim_matches(|letter: char| {
            letter.is_whitespace() || letter == '+' || MINUS.contains(&letter)
        });
        let is_name = before.starts_with(char::is_alphabetic) && before.ends_with([':', '=']);
        let unit = match (before, after.trim_start()) {
            (unit, "") if unit.is_empty() || is_name || is_currency(unit) => unit,
            ("", unit) if is_currency(unit) || is_measure(unit) => unit,
            _ => return None,
        };
        let sign = if is_negative { -1.0 } else { 1.0 };
        Some(Self { sign, digits, unit })
    }

    pub fn value(self, decimal: Decimal) -> Option<f64> {
        Some(self.sign * decimal.parse(self.digits)?)
    }
}

/// Whether the cell is a number, with or without a unit.
pub fn is_amount(cell: &str) -> bool {
    is_number(cell) || Amount::split(cell).is_some_and(|amount| is_number(amount.digits))
}

pub fn is_currency(unit: &str) -> bool {
    // As in `R$` and `US$`.
    let sign = unit.trim_start_matches(|letter: char| letter.is_ascii_uppercase());
    CURRENCY_CODES.contains(&unit) || sign.chars().count() == 1 && CURRENCY_SIGNS.contains(sign)
}

fn is_measure(unit: &str) -> bool {
    let starts_well = |letter: char| letter.is_alphabetic() || "%‰°℃℉".contains(letter);
    unit.starts_with(starts_well) && unit.len() <= 12
}

fn digits_end(text: &str) -> usize {
    let (mut end, mut gap) = (0, 0);
    for (place, letter) in text.char_indices() {
        let between = &text[end..place];
        if letter.is_ascii_digit() {
            let joins = ["", ".", ",", "'", " ", "\u{a0}", "\u{202f}", "\u{2019}"];
            let exponents = ["e", "e-", "e+"];
            if !joins.contains(&between) && !exponents.contains(&&*between.to_lowercase()) {
                break;
            }
            (end, gap) = (place + 1, 0);
        } else if gap == 2 {
            break;
        } else {
            gap += 1;
        }
    }
    end
}

#[cfg(test)]
mod tests {
    use super::{Amount, Decimal};

    #[test]
    fn units_come_off_either_end() {
        for (cell, expected) in [
            ("12.5%", Some((12.5, "%"))),
            ("-$1,200.50", Some((-1200.5, "$"))),
            ("(R$ 7)", Some((-7.0, "R$"))),
            ("$-.5", Some((-0.5, "$"))),
            ("1 200 €", Some((1200.0, "€"))),
            ("-2e-1 m/s2", Some((-0.2, "m/s2"))),
            ("3eV", Some((3.0, "eV"))),
            ("a0: -4", Some((-4.0, "a0:"))),
            ("user_12", None),
            ("12:30", None),
            ("12.png", None),
            ("3-4", None),
        ] {
            let read = |amount: Amount<'static>| Some((amount.value(Decimal::Point)?, amount.unit));
            assert_eq!(Amount::split(cell).and_then(read), expected, "{cell}");
        }
    }
}
