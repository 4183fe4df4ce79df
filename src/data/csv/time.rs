//! Dates and clock times as seconds, which put the rows of a log in order.

use std::collections::BTreeSet;

use anyhow::Result;

use super::cell::is_number;
use super::sheet::Sheet;
use crate::data::calendar::{self, DAY};
use crate::data::quoted;
use crate::data::stretch::Scale;

const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];

/// A date, a time of day, or both.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stamp {
    /// Days since 1970, if the day comes before the month and if it comes after. At least one is
    /// known if there is a date.
    days: [Option<i64>; 2],
    seconds: f64,
}

impl Stamp {
    pub fn parse(cell: &str) -> Option<Self> {
        let cell = cell.trim_matches(['[', ']']);
        let is_in_clock = |letter: char| letter.is_ascii_digit() || ":.,".contains(letter);
        let (date, seconds) = match cell.find(':') {
            Some(colon) => {
                let date = cell[..colon].trim_end_matches(|letter: char| letter.is_ascii_digit());
                let after = cell[colon..].trim_start_matches(is_in_clock);
                let clock = &cell[date.len()..cell.len() - after.len()];
                (date.trim_end_matches('T'), seconds_of(clock, after)?)
            }
            None => (cell, 0.0),
        };
        let days = match date.is_empty() && !cell.is_empty() {
            true => [None; 2],
            false => Some(days_of(date)?).filter(|days| *days != [None; 2])?,
        };
        Some(Self { days, seconds })
    }

    /// Since 1970, or since midnight. A date that reads only one way is read that way.
    pub fn seconds(self, month_first: bool) -> f64 {
        let [usual, other] = [month_first, !month_first].map(usize::from);
        self.days[usual].or(self.days[other]).unwrap_or(0) as f64 * DAY + self.seconds
    }

    pub fn has_date(self) -> bool {
        self.days != [None; 2]
    }
}

/// `after` may hold AM or PM, and a time zone.
fn seconds_of(clock: &str, after: &str) -> Option<f64> {
    let mut parts = clock.split(':').map(|part| {
        let is_short = part.split(['.', ',']).next()?.len() <= 3;
        part.replace(',', ".").parse().ok().filter(|_| is_short)
    });
    let (mut hours, minutes): (f64, f64) = (parts.next()??, parts.next()??);
    let seconds = parts.next().unwrap_or(Some(0.0))?;
    let milliseconds = parts.next().unwrap_or(Some(0.0))?;
    let mut after = after.trim().to_lowercase();
    if after.starts_with("am") || after.starts_with("pm") {
        hours = hours % 12.0 + if after.starts_with('p') { 12.0 } else { 0.0 };
        after.drain(..2);
    }
    let zone = after.trim_start_matches(|letter: char| letter.is_alphabetic() || letter == ' ');
    let ahead = match zone.replace(':', "").parse::<i32>() {
        _ if zone.is_empty() && after.len() <= 5 => 0,
        Ok(hours) if zone.len() <= 3 => 60 * hours,
        Ok(offset) => offset / 100 * 60 + offset % 100,
        Err(_) => return None,
    };
    let minutes = (minutes < 60.0).then_some(60.0 * hours + minutes - f64::from(ahead))?;
    Some(60.0 * minutes + seconds + milliseconds / 1000.0)
}

/// With the day before the month, and after it.
fn days_of(date: &str) -> Option<[Option<i64>; 2]> {
    const WEEKDAYS: [&str; 7] = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"];
    let (mut numbers, mut month) = (Vec::new(), None);
    // As pandas writes a quarter.
    let spaced = date
        .starts_with(|it: char| it.is_ascii_digit())
        .then(|| date.replace('Q', " Q"));
    let parts = spaced
        .as_deref()
        .unwrap_or(date)
        .split([' ', '-', '/', '.', ',', '_']);
    for part in parts.filter(|part| !part.is_empty()).map(str::to_lowercase) {
        let is_named = |name: &&str| part.len() >= 3 && name.starts_with(&part);
        if let Ok(number) = part.parse::<u16>() {
            numbers.push((i64::from(number), part.len()));
        } else if let Some(index) = MONTHS.iter().position(is_named) {
            month = Some(index as i64 + 1);
        } else if let Some(quarter @ 1..=4) =
            part.strip_prefix('q').and_then(|it| it.parse::<i64>().ok())
        {
            month = Some(3 * quarter - 2);
        } else if !WEEKDAYS.iter().any(|day| part.starts_with(day)) {
            return None;
        }
    }
    Some(match (&numbers[..], month) {
        (&[(year, 4), (month, _), (day, _)], None)
        | (&[(year, 4), (day, _)] | &[(day, _), (year, 2 | 4)], Some(month)) => {
            [days_since_1970(year, month, day); 2]
        }
        (&[(first, 1 | 2), (second, 1 | 2), (year, 2 | 4)], None) => [
            days_since_1970(year, second, first),
            days_since_1970(year, first, second),
        ],
        // A month stands for its first day. With a point, it would be a number.
        (&[(year, 4)], Some(month)) => [days_since_1970(year, month, 1); 2],
        (&[(year, 4), (month, 1 | 2)] | &[(month, 1 | 2), (year, 4)], None)
            if date.contains(['-', '/']) =>
        {
            [days_since_1970(year, month, 1); 2]
        }
        _ => return None,
    })
}

fn days_since_1970(year: i64, month: i64, day: i64) -> Option<i64> {
    let year = match year {
        0..70 => year + 2000,
        70..100 => year + 1900,
        _ => year,
    };
    let days = calendar::days_since_1970(year, month, day);
    ((1..=12).contains(&month) && (1..=31).contains(&day)).then_some(days)
}

/// `YYYYMMDD` or `YYYYMM`.
fn compact_date(cell: &str) -> Option<i64> {
    let number: i64 = cell.parse().ok()?;
    let number = if cell.len() == 6 {
        100 * number + 1
    } else {
        number
    };
    days_since_1970(number / 10_000, number / 100 % 100, number % 100)
        .filter(|_| (1800..2200).contains(&(number / 10_000)))
}

/// A counter may pass through such numbers, but does not keep to them.
fn holds_compact_dates(sheet: &Sheet, column: usize) -> Result<bool> {
    let mut sheet = sheet.reopen()?;
    while sheet.advance()? {
        if sheet
            .value(column)
            .is_some_and(|cell| compact_date(cell).is_none())
        {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Reads the time of each row of a sheet in turn.
pub struct Clock {
    /// A date and a time of day may have a column each.
    columns: Vec<usize>,
    month_first: bool,
    /// Whether the first column has dates such as 20240131.
    is_compact: bool,
    /// The midnights that a clock with no date has passed, in seconds.
    passed: f64,
    latest: f64,
    /// Of the times so far.
    pub scale: Scale,
}

impl Clock {
    pub fn new(sheet: &Sheet, columns: &[usize]) -> Result<Self> {
        Ok(Self {
            columns: columns.to_vec(),
            month_first: !columns.is_empty() && puts_month_first(sheet, columns[0])? == Some(true),
            is_compact: !columns.is_empty() && holds_compact_dates(sheet, columns[0])?,
            passed: 0.0,
            latest: 0.0,
            scale: Scale::Numbers,
        })
    }

    /// A row that has no time takes that of the row before it.
    pub fn read(&mut self, sheet: &Sheet) -> Result<f64> {
        let (mut time, mut wraps) = (0.0, true);
        for &column in &self.columns {
            let Some(cell) = sheet.value(column) else {
                return Ok(self.latest);
            };
            if let Some(days) = (self.is_compact && column == self.columns[0])
                .then(|| compact_date(cell))
                .flatten()
            {
                (time, wraps, self.scale) = (days as f64 * DAY, false, Scale::Dates);
                continue;
            }
            if let Some(number) = sheet.amount(column) {
                (time, wraps) = (time + number, false);
                continue;
            }
            // Beside a date, `18.00.00` is a time of day.
            let dotted = (column != self.columns[0]).then(|| cell.replace('.', ":"));
            let stamp = Stamp::parse(cell).filter(|stamp| dotted.is_none() || !stamp.has_date());
            let Some(stamp) = stamp.or_else(|| Stamp::parse(&dotted?)) else {
                if is_number(cell) {
                    return sheet.number(column);
                }
                let message = format!("{} is not a number, a date or a time", quoted(cell));
                return Err(sheet.error(column, message));
            };
            time += stamp.seconds(self.month_first);
            wraps &= !stamp.has_date();
            self.scale = if wraps { Scale::Clock } else { Scale::Dates };
        }
        if wraps && self.latest - (time + self.passed) > 0.9 * DAY {
            self.passed += DAY;
        }
        self.latest = time + self.passed;
        Ok(self.latest)
    }
}

/// How a log's time moves from row to row.
pub struct Pace {
    /// The median of the steps other than 0, whichever way they go.
    pub step: f64,
    /// A longer step is a gap.
    pub max_gap: f64,
    /// The same for a forecast, in which every missing row shifts the season. Only a common step is none, as a weekend.
    pub max_gap_in_forecast: f64,
    /// The shares of the steps that go back, and that are 0.
    pub backward: f64,
    pub still: f64,
    pub scale: Scale,
}

impl Pace {
    /// Of the first rows. `None` if the time never moves.
    pub fn of(sheet: &Sheet, columns: &[usize]) -> Result<Option<Self>> {
        if columns.is_empty() {
            return Ok(None);
        }
        let (mut clock, mut sheet, mut times) =
            (Clock::new(sheet, columns)?, sheet.reopen()?, Vec::new());
        while times.len() < 20_000 && sheet.advance()? {
            times.push(clock.read(&sheet)?);
        }
        let steps = || times.windows(2).map(|pair| pair[1] - pair[0]);
        let mut sizes = Vec::from_iter(steps().filter(|&step| step != 0.0).map(f64::abs));
        sizes.sort_by(f64::total_cmp);
        let share = |count: usize| count as f64 / steps().len() as f64;
        // Rows that come in bursts, or only on weekdays, have long steps that are no gaps.
        let max_gap = |step: f64| (5.0 * step).max(2.0 * sizes[sizes.len() * 9 / 10]);
        Ok(sizes.get(sizes.len() / 2).map(|&step| Self {
            step,
            max_gap: max_gap(step),
            max_gap_in_forecast: max_gap(step).min(sizes[(sizes.len() - 1) * 49 / 50] + step / 2.0),
            backward: share(steps().filter(|&step| step < 0.0).count()),
            still: 1.0 - share(sizes.len()),
            scale: clock.scale,
        }))
    }
}

/// As the first date that reads only one way has it, if one does. Else months come first if they would all have
/// one day, over several years.
pub fn puts_month_first(sheet: &Sheet, column: usize) -> Result<Option<bool>> {
    let (mut sheet, mut years, mut days) = (sheet.reopen()?, BTreeSet::new(), BTreeSet::new());
    while sheet.advance()? {
        let Some(cell) = sheet.value(column) else {
            continue;
        };
        match Stamp::parse(cell).map(|stamp| stamp.days) {
            Some([None, Some(_)]) => return Ok(Some(true)),
            Some([Some(_), None]) => return Ok(Some(false)),
            Some([Some(first), Some(second)])
                if first != second || cell.find(['/', '-', '.']) < Some(3) =>
            {
                let [year, _, day] = calendar::date_of(second);
                years.insert(year);
                days.insert(day);
            }
            _ => break,
        }
    }
    Ok((days.len() == 1 && years.len() > 1).then_some(true))
}

#[cfg(test)]
mod tests {
    use super::Stamp;

    #[test]
    fn spellings_of_one_moment_agree() {
        let seconds = |cell| Some(Stamp::parse(cell)?.seconds(false));
        for cell in [
            "2024-02-29T13:05:30Z",
            "2024-02-29 15:05:30.000+02:00",
            "2024/2/29 08:05:30 -0500",
            "29.02.2024 13:05:30,0",
            "2/29/24 1:05:30 PM",
            "29-Feb-2024 13:05:30",
            "Thu, February 29, 2024 13:05:30 GMT",
        ] {
            assert_eq!(seconds(cell), Some(1_709_211_930.0), "{cell}");
        }
        for cell in ["2024-04", "4/2024", "Apr 2024", "2024Q2", "Q2 2024"] {
            assert_eq!(seconds(cell), seconds("2024-04-01"), "{cell}");
        }
        assert_eq!(seconds("[00:01:02.5]"), Some(62.5));
        for cell in [
            "",
            "north",
            "12",
            "1.5",
            "2024.5",
            "1.2.3",
            "a:b",
            "3:75",
            "2024-13-01",
        ] {
            assert_eq!(seconds(cell), None, "{cell}");
        }
    }
}
