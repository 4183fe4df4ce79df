//! Tells time stamps, row numbers and recordings from measurements, and whether a table is a log.

use super::excerpt::{Excerpt, FEW, Series};
use super::name::Name;
use crate::data::csv::{ColumnSurvey, Sheet, Stamp};

/// With fewer, one group is too large a share to hold out.
pub const LEAST_GROUPS: usize = 5;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Input,
    /// A time stamp, which shows that the table is a log.
    Time,
    /// A date that does not, such as a birthday.
    Date,
    RowNumber,
    Id,
    Person,
    Recording,
}

/// How the samples of a table hang together.
pub enum Structure {
    Independent,
    Groups(usize),
    /// By these columns.
    Timed(Vec<usize>),
    Ordered,
}

/// Whether the column's values must be counted to tell its role.
pub fn may_be_group(name: &str, series: &Series) -> bool {
    let name = Name::new(name);
    name.is_an_id() || name.is_a_person() || name.is_a_recording() || series.counts_runs()
}

/// Whether the column keeps the books, and so is no label unless the user says so.
pub fn is_bookkeeping(name: &str, series: &Series) -> bool {
    let name = Name::new(name);
    let is_regular = series.ticks() || series.is_a_grid() || series.counts_rows();
    series.has_dates
        || name.is_a_stamp()
        || (name.may_be_time() || name.is_a_number() || name.is_an_id()) && is_regular
        || name.is_a_recording() && series.comes_in_runs()
}

pub struct Found {
    /// Of each column that was surveyed.
    pub roles: Vec<Role>,
    pub structure: Structure,
    /// The columns that stay the same through a recording, and those of its time.
    pub recordings: Vec<usize>,
    pub clock: Vec<usize>,
}

pub struct Roles<'a> {
    pub sheet: &'a Sheet,
    pub excerpt: &'a Excerpt,
    pub labels: &'a [usize],
    pub rows: u64,
}

impl Roles<'_> {
    /// A forecast needs no input but its label.
    pub fn find(&self, surveys: &[&ColumnSurvey], is_forecast: bool) -> Found {
        let mut roles = Vec::from_iter(surveys.iter().map(|survey| self.role(survey)));
        if !roles.contains(&Role::Input) && !is_forecast {
            // A curve is predicted from its x, however regular that is.
            let is_number = |index: &usize| self.sheet.is_numeric(surveys[*index].column);
            let is_regular = |index: &usize| matches!(roles[*index], Role::RowNumber | Role::Time);
            if let Some(index) = (0..roles.len()).filter(is_number).rfind(is_regular) {
                roles[index] = Role::Input;
            }
        }
        let with = |roles: &[Role], role| {
            let found = surveys.iter().zip(roles).filter(|(_, it)| **it == role);
            Vec::from_iter(found.map(|(survey, _)| *survey))
        };
        let columns = |role| Vec::from_iter(with(&roles, role).iter().map(|it| it.column));
        let (mut times, inputs) = (columns(Role::Time), columns(Role::Input));
        let series = |survey: &ColumnSurvey| &self.excerpt.series[survey.column];
        let mut groups = [Role::Person, Role::Recording]
            .map(|role| with(&roles, role))
            .concat();
        let is_log = self.sheet.has_stamps() || self.excerpt.has_near_copies(&inputs, self.labels);
        let is_ordered =
            is_log || !times.is_empty() || groups.iter().any(|it| series(it).comes_in_runs());
        if is_log {
            // Under any name, what numbers the stretches of a log tells its recordings.
            let is_calendar = |it: &ColumnSurvey| self.name(it).is_of_the_calendar();
            let ids = with(&roles, Role::Id)
                .into_iter()
                .filter(|it| series(it).comes_in_runs());
            let counters = with(&roles, Role::Input)
                .into_iter()
                .filter(|it| series(it).counts_runs() && !is_calendar(it));
            groups.extend(ids.chain(counters));
        }
        let is_named =
            |it: &&&ColumnSurvey| self.name(it).is_a_person() || self.name(it).is_a_recording();
        let recordings = surveys
            .iter()
            .filter(|it| is_named(it) || groups.iter().any(|group| group.column == it.column));
        let recordings = recordings
            .filter(|it| it.missing == 0 && series(it).comes_in_runs())
            .map(|it| it.column)
            .collect();
        let clock = if times.is_empty() {
            Vec::new()
        } else {
            self.time_columns(&times, surveys)
        };
        // The latest times of such a clock are the ends of all recordings.
        times.retain(|&column| !self.excerpt.series[column].starts_again());
        let structure = match groups.into_iter().find(|survey| self.can_split_by(survey)) {
            Some(group) => Structure::Groups(group.column),
            None if !times.is_empty() => Structure::Timed(self.time_columns(&times, surveys)),
            None if is_ordered => Structure::Ordered,
            None => Structure::Independent,
        };
        Found {
            roles,
            structure,
            recordings,
            clock,
        }
    }

    fn name(&self, survey: &ColumnSurvey) -> Name {
        Name::new(&self.sheet.header().names()[survey.column])
    }

    fn role(&self, survey: &ColumnSurvey) -> Role {
        let (name, series) = (self.name(survey), &self.excerpt.series[survey.column]);
        let is_named = self.sheet.header().is_written;
        if is_time(&name, series, is_named) {
            return Role::Time;
        }
        // A few times of day may be shifts, or ratios such as 16:10.
        if series.has_dates || series.has_clock && series.distinct > FEW {
            return Role::Date;
        }
        let distinct = survey.counts.len();
        let repeats =
            series.comes_in_runs() || !survey.has_too_many && 2 * distinct as u64 <= self.rows;
        // A few kinds of device or user are categories, and so are a dozen that come in any order.
        let is_group = repeats
            && (series.is_whole() && distinct > 2
                || !series.is_numeric && distinct >= LEAST_GROUPS)
            && (series.comes_in_runs() || name.is_an_id() || distinct > 2 * FEW);
        // Rows may have been copied, or files joined.
        let is_nearly_unique = series.distinct == series.filled && series.filled > 3
            || series.distinct > 5 * FEW
                && 4 * series.distinct >= series.filled
                && series.range() < 1.05 * series.distinct as f64;
        let numbers_rows =
            name.is_a_number() && !name.may_count() && series.is_whole() && is_nearly_unique
                || (name.is_a_number() || name.may_count()) && series.counts_on();
        if is_named && numbers_rows && !series.comes_in_runs() || series.counts_rows() {
            Role::RowNumber
        } else if is_group && name.is_a_person() {
            Role::Person
        } else if is_group && name.is_a_recording() {
            Role::Recording
        } else if series.is_numeric && name.is_an_id() {
            Role::Id
        } else {
            Role::Input
        }
    }

    /// Whether some groups can be held out, with every class left to train on.
    fn can_split_by(&self, group: &ColumnSurvey) -> bool {
        let series = &self.excerpt.series;
        let is_the_label = self.labels.first().is_some_and(|&label| {
            series[label].distinct == series[group.column].distinct
                && series[label].distinct == self.excerpt.distinct_pairs(group.column, label)
                && series[label].distinct >= group.counts.len()
        });
        group.missing == 0 && group.counts.len() >= LEAST_GROUPS && !is_the_label
    }

    /// The best of the `times`; a date takes the time of day beside it.
    fn time_columns(&self, times: &[usize], surveys: &[&ColumnSurvey]) -> Vec<usize> {
        let series = &self.excerpt.series;
        let Some(&date) = times.iter().find(|&&column| series[column].has_dates) else {
            return vec![times[0]];
        };
        let is_clock = |&column: &usize| series[column].has_clock && !series[column].has_dates;
        let is_dotted = |survey: &&&ColumnSurvey| {
            let mut clocks = survey.values.iter().map(|it| it.replace('.', ":"));
            survey.column == date + 1
                && !survey.values.is_empty()
                && !series[survey.column].is_numeric
                && clocks.all(|it| Stamp::parse(&it).is_some_and(|it| !it.has_date()))
        };
        let clock = surveys.iter().map(|it| it.column).find(is_clock);
        let clock = clock.or_else(|| Some(surveys.iter().find(is_dotted)?.column));
        let clock = clock.filter(|_| !series[date].has_clock);
        [date].into_iter().chain(clock).collect()
    }
}

/// The less a column's name says, the more its values must.
fn is_time(name: &Name, series: &Series, is_named: bool) -> bool {
    let is_in_order = series.is_sorted() || series.is_a_grid();
    if series.has_dates || series.has_clock {
        return series.distinct > 1 && (name.is_time() || is_in_order);
    }
    let is_regular = series.ticks() || series.is_a_grid();
    series.is_numeric
        && (name.is_a_stamp() && series.distinct > 1
            || name.is_time() && (is_in_order || series.starts_again())
            || name.may_be_time() && (is_regular || series.is_unix_time())
            || series.is_unix_time() && series.is_sorted()
            || !is_named && series.ticks() && !series.counts_rows())
}
