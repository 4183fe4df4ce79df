//! Tells time stamps, row numbers and recordings from measurements, and whether a table is a log.

use super::excerpt::{Excerpt, Series};
use crate::data::csv::{ColumnSurvey, Sheet, Stamp};

/// A word of a name that only a time stamp has.
const STAMP_WORDS: &str =
    "timestamp timestamps stamp datetime millis micros unix unixtime uptime utc zeitstempel";
/// Words that name a time stamp if they are all that there is of a name, but for a unit.
const TIME_WORDS: &str = "time date ts elapsed epoch tick ticks clock zeit datum temps tiempo fecha tempo tijd 时间 時間 時刻";
/// A duration or a temperature may have these too.
const UNIT_WORDS: &str =
    "t s sec secs second seconds ms msec milliseconds us µs microseconds ns min minutes";
const ROW_WORDS: &str = "row rows rowname rownames rownum rowid index idx ix i n no nr num number \
     serial sno srno slno seq sequence sample record entry obs observation line count counter \
     frame packet key pk case item instance x unnamed";
/// What may follow any of the other words.
const NUMBER_WORDS: &str = "id no nr num number name names index idx 0";
/// Whose rows they are.
const PERSON_WORDS: &str =
    "subject subj user person participant patient volunteer speaker wearer driver animal customer";
/// When they were made.
const RECORDING_WORDS: &str = "recording rec session trial take run experiment exp utterance file \
     filename sequence series segment clip episode trip capture device unit engine machine sample";
/// With fewer, one group is too large a share to hold out.
const LEAST_GROUPS: usize = 5;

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

/// A column's name as lower-case words: `userID (raw)` has `user`, `id` and `raw`.
struct Name(Vec<String>);

impl Name {
    fn new(name: &str) -> Self {
        let (mut spaced, mut previous) = (String::new(), ' ');
        for letter in name.chars() {
            if previous.is_lowercase() && letter.is_uppercase() {
                spaced.push(' ');
            }
            spaced.push(if letter.is_alphanumeric() {
                letter
            } else {
                ' '
            });
            previous = letter;
        }
        Self(spaced.split_whitespace().map(str::to_lowercase).collect())
    }

    fn has(&self, lists: &[&str]) -> bool {
        self.0.iter().any(|word| is_among(word, lists))
    }

    fn has_only(&self, lists: &[&str]) -> bool {
        self.0.iter().all(|word| is_among(word, lists))
    }

    /// Whether it is one of these words, as in `trial`, `trial_no` or `trialid`.
    fn is_a(&self, list: &str) -> bool {
        let is_joined = |word: &String| {
            word.strip_suffix("id")
                .is_some_and(|it| is_among(it, &[list]))
        };
        self.has(&[list]) && self.has_only(&[list, NUMBER_WORDS])
            || matches!(&self.0[..], [word] if is_joined(word))
    }

    fn is_an_id(&self) -> bool {
        self.0
            .last()
            .is_some_and(|word| is_among(word, &["id uid uuid guid"]))
    }
}

fn is_among(word: &str, lists: &[&str]) -> bool {
    lists
        .iter()
        .any(|list| list.split(' ').any(|it| it == word))
}

/// Whether the column's values must be counted to tell its role.
pub fn may_be_group(name: &str) -> bool {
    let name = Name::new(name);
    name.is_an_id() || name.is_a(PERSON_WORDS) || name.is_a(RECORDING_WORDS)
}

/// Whether the column is no label, unless the user says so.
pub fn is_stamp(name: &str, series: &Series) -> bool {
    series.has_dates || Name::new(name).has(&[STAMP_WORDS])
}

pub struct Roles<'a> {
    pub sheet: &'a Sheet,
    pub excerpt: &'a Excerpt,
    pub labels: &'a [usize],
    pub rows: u64,
}

impl Roles<'_> {
    /// The role of each of the columns that were surveyed, and what follows for the split.
    pub fn find(&self, surveys: &[&ColumnSurvey]) -> (Vec<Role>, Structure) {
        let mut roles = Vec::from_iter(surveys.iter().map(|survey| self.role(survey)));
        if !roles.contains(&Role::Input) {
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
        let (times, inputs) = (columns(Role::Time), columns(Role::Input));
        let is_log = self.sheet.has_stamps() || self.excerpt.has_near_copies(&inputs, self.labels);
        let mut groups = [Role::Person, Role::Recording]
            .map(|role| with(&roles, role))
            .concat();
        let has_recordings = groups
            .iter()
            .any(|it| self.excerpt.series[it.column].comes_in_runs());
        if is_log {
            let in_runs = |it: &&ColumnSurvey| self.excerpt.series[it.column].comes_in_runs();
            groups.extend(with(&roles, Role::Id).into_iter().filter(in_runs));
        }
        let structure = match groups.into_iter().find(|survey| self.can_split_by(survey)) {
            Some(group) => Structure::Groups(group.column),
            None if !times.is_empty() => Structure::Timed(self.time_columns(&times, surveys)),
            None if is_log || has_recordings => Structure::Ordered,
            None => Structure::Independent,
        };
        (roles, structure)
    }

    fn role(&self, survey: &ColumnSurvey) -> Role {
        let (header, series) = (self.sheet.header(), &self.excerpt.series[survey.column]);
        let name = Name::new(&header.names()[survey.column]);
        let is_time_name = name.has(&[STAMP_WORDS])
            || name.has(&[TIME_WORDS]) && name.has_only(&[TIME_WORDS, UNIT_WORDS]);
        if series.has_dates || series.has_clock {
            let is_time = is_time_name || series.is_sorted() || series.is_a_grid();
            return if is_time && series.distinct > 1 {
                Role::Time
            } else {
                Role::Date
            };
        }
        if series.is_numeric && is_time(&name, is_time_name, series, header.is_written) {
            return Role::Time;
        }
        let distinct = survey.counts.len() as u64;
        let repeats = survey.has_too_many && series.comes_in_runs()
            || !survey.has_too_many && 2 * distinct <= self.rows;
        // Two or three kinds of device or user are categories.
        let is_group = repeats
            && (series.is_whole() || !series.is_numeric)
            && (distinct >= LEAST_GROUPS as u64 || series.is_numeric && distinct > 2);
        if is_group
            && name.is_a(PERSON_WORDS)
            && (series.comes_in_runs() || name.is_an_id() || distinct > 20)
        {
            return Role::Person;
        }
        if is_group && name.is_a(RECORDING_WORDS) && series.comes_in_runs() {
            return Role::Recording;
        }
        let is_row_name = header.is_written && name.has_only(&[ROW_WORDS, NUMBER_WORDS]);
        // `x` and `count` are what R and loggers call row numbers, and measurements too.
        let is_unique = series.is_whole()
            && series.distinct == series.filled
            && series.filled > 3
            && !name.has(&["x n i count"]);
        if series.counts_rows() || is_row_name && (is_unique || series.counts_on()) {
            Role::RowNumber
        } else if series.is_numeric && (name.is_an_id() || name.has(&["unnamed"])) {
            Role::Id
        } else {
            Role::Input
        }
    }

    /// Whether some groups can be held out, with every class left to train on.
    fn can_split_by(&self, group: &ColumnSurvey) -> bool {
        let (label, series) = (self.labels[0], &self.excerpt.series);
        let is_the_label = series[label].distinct == series[group.column].distinct
            && series[label].distinct == self.excerpt.distinct_pairs(group.column, label)
            && series[label].distinct >= group.counts.len();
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

/// Of a column of numbers. The less its name says, the more its values must.
fn is_time(name: &Name, is_time_name: bool, series: &Series, is_named: bool) -> bool {
    let may_be = name.has(&[TIME_WORDS]) || !name.0.is_empty() && name.has_only(&[UNIT_WORDS]);
    series.distinct > 1 && name.has(&[STAMP_WORDS])
        || series.is_unix_time() && (may_be || series.is_sorted())
        || is_time_name && (series.is_sorted() || series.is_a_grid())
        || (may_be || !is_named && !series.counts_rows()) && series.ticks()
}
