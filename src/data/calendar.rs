//! Between days since 1970 and the Gregorian calendar.

pub const DAY: f64 = 86_400.0;

pub fn days_since_1970(year: i64, month: i64, day: i64) -> i64 {
    // With years that start in March, the leap day is the last of its year.
    let (year, since_march) = (year - i64::from(month < 3), (month + 9) % 12);
    let before_year = 365 * year + year / 4 - year / 100 + year / 400;
    before_year + (153 * since_march + 2) / 5 + day - 719_469
}

/// The year, the month and the day.
pub fn date_of(days: i64) -> [i64; 3] {
    let near = 1970 + (days as f64 / 365.2425).floor() as i64;
    let year = (near - 1..=near + 1)
        .rfind(|&year| days_since_1970(year, 1, 1) <= days)
        .unwrap_or(near);
    let month = (1..=12)
        .rfind(|&month| days_since_1970(year, month, 1) <= days)
        .unwrap_or(1);
    [year, month, days - days_since_1970(year, month, 1) + 1]
}

/// Seconds since 1970 as in `2025-03-01 08:15:00.250`.
pub fn spell_time(seconds: f64, with_date: bool) -> String {
    let (milliseconds, per_day) = ((1e3 * seconds).round() as i64, 1000 * DAY as i64);
    let ([year, month, day], rest) = (
        date_of(milliseconds.div_euclid(per_day)),
        milliseconds.rem_euclid(per_day),
    );
    let clock = format!(
        "{:02}:{:02}:{:02}.{:03}",
        rest / 3_600_000,
        rest / 60_000 % 60,
        rest / 1000 % 60,
        rest % 1000
    );
    let clock = clock.trim_end_matches(".000");
    match with_date {
        true => format!("{year:04}-{month:02}-{day:02} {clock}"),
        false => clock.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_day_comes_back() {
        for days in -30_000..60_000 {
            let [year, month, day] = date_of(days);
            assert!((1..=31).contains(&day) && days_since_1970(year, month, day) == days);
        }
        assert_eq!(
            spell_time(1_709_210_096.25, true),
            "2024-02-29 12:34:56.250"
        );
    }
}
