//! Turns one column's cells into numbers.

use std::cell::OnceCell;

use anyhow::{Result, bail, ensure};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::cell::{Decimal, Variety, category_key, spelling};
use super::dates::DatePart;
use super::header::fold_name;
use super::names::Lookup;
use super::schema::{Column, Encoding, UNKNOWN};
use super::sheet::Sheet;
use crate::data::quoted;

pub struct Coder<'a> {
    pub column: &'a Column,
    pub position: usize,
    pub is_label: bool,
    date: Option<DatePart>,
    /// The categories as they are spelt and, once a cell needs it, by their keys.
    spelt: Lookup,
    folded: OnceCell<Lookup>,
    has_warned: bool,
    /// A hash of the column's name.
    seed: u64,
    least: f64,
    most: f64,
    variety: Variety,
    /// The most that float32 has changed a number by.
    rounding: f64,
}

impl<'a> Coder<'a> {
    pub fn new(sheet: &Sheet, column: &'a Column, position: usize, is_label: bool) -> Result<Self> {
        Ok(Self {
            date: column
                .date
                .map(|it| it.in_file(sheet, position))
                .transpose()?,
            column,
            position,
            is_label,
            spelt: Lookup::exact(column.values.clone()),
            folded: OnceCell::new(),
            has_warned: false,
            seed: xxh3_64(fold_name(&column.name).as_bytes()),
            least: f64::INFINITY,
            most: f64::NEG_INFINITY,
            variety: Variety::default(),
            rounding: 0.0,
        })
    }

    /// Of a cell, which was coded as `value`. Stored runs' splits depend on it.
    #[inline]
    pub fn hash(&self, cell: Option<&str>, value: f32, decimal: Decimal) -> u64 {
        let hash = |bytes: &[u8]| xxh3_64_with_seed(bytes, self.seed);
        match (cell, self.column.encoding) {
            (None, _) => hash(&[]),
            (_, Encoding::Number) => hash(&(value + 0.0).to_le_bytes()),
            (Some(cell), _) => hash(category_key(cell, decimal).as_bytes()),
        }
    }

    #[inline]
    pub fn code(&mut self, sheet: &Sheet, cell: &str) -> Result<f32> {
        if let Some(part) = self.date {
            return part.read(sheet, self.position);
        }
        if self.column.encoding == Encoding::Number {
            let number = sheet.number(self.position)?;
            (self.least, self.most) = (self.least.min(number), self.most.max(number));
            self.variety.add(number.to_bits());
            self.rounding = self.rounding.max((f64::from(number as f32) - number).abs());
            return Ok(number as f32);
        }
        let found = self.find(cell, sheet.decimal());
        if self.column.encoding == Encoding::Abnormal {
            return Ok(found.is_none().into());
        }
        if let Some(index) = found {
            return Ok(index as f32);
        }
        let known = || self.column.values.listed();
        if self.is_label {
            let message = format!(
                "the label {} was not in the training data, whose classes are {}; \
                 correct it, name it in `missing_values`, or train with it",
                quoted(cell),
                known()
            );
            bail!(sheet.error(self.position, message));
        }
        if !std::mem::replace(&mut self.has_warned, true) {
            let message = format!(
                "{} was not in the training data, which has {}; it counts as none of them",
                quoted(cell),
                known()
            );
            tracing::warn!("{}", sheet.error(self.position, message));
        }
        Ok(UNKNOWN)
    }

    fn find(&self, cell: &str, decimal: Decimal) -> Option<usize> {
        // Edition 0 kept each Unicode form of a name as a category of its own.
        let unchanged = (!cell.is_ascii()).then(|| self.spelt.find(cell)).flatten();
        let spelt = unchanged.or_else(|| self.spelt.find(&spelling(cell, decimal)));
        spelt.or_else(|| {
            let values = Some(&self.column.values).filter(|_| !self.column.matches_case)?;
            let index = || Lookup::new(values.clone(), |it| category_key(it, Decimal::Point));
            let folded = self.folded.get_or_init(index);
            folded.find(&category_key(cell, decimal))
        })
    }

    /// Refuses numbers that float32 would blur into a few steps, once all have been coded.
    pub fn check_precision(&self, sheet: &Sheet) -> Result<()> {
        const LEAST_STEPS: f64 = 50.0;
        // Two or three values that close are one value, printed in several ways.
        let is_blurred =
            2.0 * self.rounding * LEAST_STEPS > self.most - self.least && self.variety.count() > 3;
        ensure!(
            !is_blurred,
            "{}, column {}: its numbers run from {least} to {}, and float32, which keeps 7 digits, \
             cannot tell them apart; subtract {least} from each, or name the column in `time`, \
             `ids` or `ignore`",
            sheet.path().display(),
            quoted(&self.column.name),
            self.most,
            least = self.least
        );
        Ok(())
    }
}
