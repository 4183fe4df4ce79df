//! A column of dates as inputs.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::sheet::Sheet;
use super::time::{Stamp, puts_month_first};
use crate::data::calendar::{DAY, date_of, days_since_1970};
use crate::data::quoted;

pub const DATE_PARTS: [&str; 5] = [
    "days since 1970",
    "day of the year from 1",
    "day of the month",
    "weekday from Monday as 0",
    "hours since midnight",
];

/// One of the numbers that a date gives.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct DatePart {
    /// An index into `DATE_PARTS`.
    pub index: usize,
    /// How a date is read that could be either way.
    pub month_first: bool,
}

impl DatePart {
    /// Each part of a column, with its mean.
    pub fn fit(sheet: &Sheet, column: usize) -> Result<[(Self, f32); DATE_PARTS.len()]> {
        let month_first = puts_month_first(sheet, column)?.unwrap_or(false);
        let (mut sheet, mut sums, mut count) = (sheet.reopen()?, [0.0; DATE_PARTS.len()], 0.0_f64);
        while sheet.advance()? {
            if sheet.value(column).is_some() {
                let parts = parts(&sheet, column, month_first)?;
                sums.iter_mut()
                    .zip(parts)
                    .for_each(|(sum, part)| *sum += part);
                count += 1.0;
            }
        }
        Ok(std::array::from_fn(|index| {
            (
                Self { index, month_first },
                (sums[index] / count.max(1.0)) as f32,
            )
        }))
    }

    /// For a later file, whose own dates may show their order.
    pub fn in_file(self, sheet: &Sheet, column: usize) -> Result<Self> {
        let month_first = puts_month_first(sheet, column)?.unwrap_or(self.month_first);
        Ok(Self {
            month_first,
            ..self
        })
    }

    pub fn read(self, sheet: &Sheet, column: usize) -> Result<f32> {
        Ok(parts(sheet, column, self.month_first)?[self.index] as f32)
    }
}

fn parts(sheet: &Sheet, column: usize, month_first: bool) -> Result<[f64; DATE_PARTS.len()]> {
    let cell = sheet.cell(column);
    let Some(stamp) = Stamp::parse(cell) else {
        let message = format!(
            "{} is not a date; correct it, or name it in `missing_values`",
            quoted(cell)
        );
        return Err(sheet.error(column, message));
    };
    let seconds = stamp.seconds(month_first);
    let days = (seconds / DAY).floor() as i64;
    let [year, _, day] = date_of(days);
    // 1970 began on a Thursday.
    let [days, of_year, day, weekday] = [
        days,
        days - days_since_1970(year, 1, 0),
        day,
        (days + 3).rem_euclid(7),
    ]
    .map(|it| it as f64);
    Ok([
        days,
        of_year,
        day,
        weekday,
        seconds.rem_euclid(DAY) / 3600.0,
    ])
}
