//! Guesses for a CSV file, or a folder of logs.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::excerpt::Excerpt;
use super::label::{find_labels, guess_task};
use super::log::{Cutting, Log};
use super::roles::{Found, Role, Roles, Structure, may_be_group};
use super::{Guess, Input, Key, Kind, Request, Task};
use crate::config::Properties;
use crate::data::augment::axes_of_sensors;
use crate::data::csv::{
    ColumnSurvey, DATE_PARTS, FILE_COLUMN, Hints, Sheet, file_column, normal_value, select, survey,
};
use crate::data::keys::CSV;
use crate::data::{listed, quoted};

/// A text column with more values than this is taken for names or free text.
const MOST_CATEGORIES: usize = 100;
const MOST_CLASSES: usize = 1000;

/// `given` holds the keys that the user has set.
pub fn guess(path: &Path, request: &Request, given: &Properties) -> Result<Guess> {
    let mut hints = Hints::of_keys(given)?;
    hints.expect(request.labels.iter().map(String::as_str));
    let mut sheet = Sheet::open(path, &hints)?;
    ensure!(
        sheet.header().len() > 1 || request.has_no_answers() && sheet.is_numeric(0),
        "{} has one column; cells must be separated by commas, semicolons, tabs, spaces or `|`",
        path.display()
    );
    if path.is_file()
        && let Some(file) = file_column(&sheet, None)?
        && !select(&sheet, given, CSV.ignore)?.contains(&file)
    {
        return super::list::guess(&sheet, file, request);
    }
    let excerpt = Excerpt::of(&sheet)?;
    let label_columns = find_labels(&sheet, &excerpt, request)?;
    let named = |key| select(&sheet, given, key).map(HashSet::<_>::from_iter);
    let (categories, unwanted, matching_case) = (
        named(CSV.categories)?,
        named(CSV.ignore)?,
        named(CSV.match_case)?,
    );
    let is_label = HashSet::<_>::from_iter(label_columns.iter().copied());
    let count = |sheet: &Sheet| -> Result<_> {
        let survey_of = |column| {
            let name = &sheet.header().names()[column];
            let is_rich = is_label.contains(&column)
                || categories.contains(&column)
                || may_be_group(name, &excerpt.series[column]);
            let most = match sheet.is_numeric(column) {
                _ if is_rich => MOST_CLASSES,
                true => 1,
                false => MOST_CATEGORIES,
            };
            let mut survey = ColumnSurvey::counting(column, most);
            survey.matches_case = matching_case.contains(&column);
            survey
        };
        let added = label_columns
            .iter()
            .copied()
            .filter(|&it| it >= sheet.form().width);
        let mut surveys: Vec<_> = sheet
            .header()
            .named_columns()
            .chain(added)
            .map(survey_of)
            .collect();
        Ok((survey(sheet, &mut surveys, &label_columns)?, surveys))
    };
    let ([rows, unlabelled], mut surveys) = count(&sheet)?;
    // As training will, once `missing` is set.
    let has_gaps = unlabelled > 0 || surveys.iter().any(|survey| survey.missing > 0);
    if has_gaps && sheet.expect_gaps() {
        (_, surveys) = count(&sheet)?;
    }
    let (labels, mut others): (Vec<_>, Vec<_>) =
        surveys.iter().partition(|it| is_label.contains(&it.column));
    others.retain(|survey| !unwanted.contains(&survey.column));
    let roles = Roles {
        sheet: &sheet,
        excerpt: &excerpt,
        labels: &label_columns,
        rows,
    };
    let mut draft = Draft {
        sheet: &sheet,
        excerpt: &excerpt,
        request,
        found: roles.find(&others, request.kind == Some(Kind::Forecast)),
        rows,
        keys: vec![("type", "csv".to_owned(), "")],
        notes: vec![format!(
            "{} has {} rows and {} columns.",
            path.display(),
            rows + unlabelled,
            sheet.header().named_columns().count()
        )],
    };
    let task = draft.task(&labels, &others)?;
    if unlabelled > 0 {
        draft.notes.push(format!("Rows with no label are skipped: {unlabelled}. `not_missing` makes a class of a word like NA."));
    }
    let cutting = draft.cutting(&label_columns, &others)?;
    let (used, arrangement) = draft.arrangement(cutting.as_ref());
    let mut inputs = draft.inputs(&others, &used, &categories, cutting.is_some());
    inputs.ignored.splice(
        ..0,
        surveys.iter().filter(|it| unwanted.contains(&it.column)),
    );
    if matches!(task, Task::Forecast { .. }) {
        inputs.numbers.splice(..0, labels.iter().copied());
    }
    let categories: usize = inputs.texts.iter().map(|it| it.values.len()).sum();
    let width = inputs.numbers.len() + DATE_PARTS.len() * inputs.dates.len() + categories;
    ensure!(
        width > 0,
        "{} has no column to predict from\n{}\n\
         help: to learn from sentences, name a pretrained model with --from",
        path.display(),
        draft.notes.join("\n")
    );
    draft.describe(&inputs, &labels, unlabelled > 0, cutting.is_some());
    if let Task::Numbers(_) | Task::Forecast { .. } = task {
        draft.key(
            "standardize_labels",
            true,
            "predictions are still in the label's own units",
        );
    }
    draft.keys.extend(arrangement);
    if let (Some(cutting), Task::Classes(_) | Task::Flags(_)) = (&cutting, task) {
        draft.augment(cutting, &inputs);
    }
    let input = match &cutting {
        Some(cutting) => Input::Series {
            width,
            steps: cutting.steps,
        },
        None => Input::Features {
            width,
            ramps: draft.ramps(&inputs) + categories,
        },
    };
    let (samples, Draft { keys, notes, .. }) =
        (cutting.map_or(rows, |it| it.samples as u64), draft);
    Ok(Guess {
        samples,
        input,
        task,
        keys,
        backgrounds: None,
        notes,
    })
}

/// A guess in the making.
struct Draft<'a> {
    sheet: &'a Sheet,
    excerpt: &'a Excerpt,
    request: &'a Request<'a>,
    found: Found,
    rows: u64,
    keys: Vec<Key>,
    notes: Vec<String>,
}

#[derive(Default)]
struct Inputs<'a> {
    numbers: Vec<&'a ColumnSurvey>,
    texts: Vec<&'a ColumnSurvey>,
    dates: Vec<&'a ColumnSurvey>,
    ignored: Vec<&'a ColumnSurvey>,
}

impl<'a> Draft<'a> {
    fn name(&self, column: usize) -> &'a str {
        &self.sheet.header().names()[column]
    }

    fn names(&self, surveys: &[&ColumnSurvey]) -> Vec<&'a str> {
        surveys.iter().map(|it| self.name(it.column)).collect()
    }

    fn key(&mut self, key: &'static str, value: impl ToString, reason: &'static str) {
        self.keys.push((key, value.to_string(), reason));
    }

    fn task(&mut self, labels: &[&ColumnSurvey], others: &[&ColumnSurvey]) -> Result<Task> {
        let names = self.names(labels);
        let advice = if self.request.labels.is_empty() {
            " That is a guess; --label picks another."
        } else {
            ""
        };
        let (task, description) = match (self.request.kind, labels) {
            (Some(Kind::Anomaly), []) => {
                self.notes.push("All rows are taken for normal.".to_owned());
                return Ok(Task::Anomaly);
            }
            (Some(Kind::Anomaly), [label]) => {
                let normal = normal_value(names[0], label);
                self.key(
                    "label",
                    patterns(&names),
                    "marks known anomalies, which are not trained on",
                );
                self.key(
                    "normal",
                    super::as_value(normal),
                    "any other value is an anomaly",
                );
                self.notes.push(format!(
                    "In {}, {} is normal, and all else an anomaly.{advice}",
                    quoted(names[0]),
                    quoted(normal)
                ));
                return Ok(Task::Anomaly);
            }
            (Some(Kind::Anomaly), _) => {
                anyhow::bail!("one column marks the anomalies; pick it with --label")
            }
            (Some(Kind::Forecast), _) => {
                let horizon = self
                    .request
                    .horizon
                    .context("--task forecast needs --horizon, the number of rows to predict")?;
                let is_steady = labels
                    .iter()
                    .all(|it| self.excerpt.series[it.column].is_steady());
                let text = labels
                    .iter()
                    .position(|it| !self.sheet.is_numeric(it.column));
                ensure!(
                    text.is_none(),
                    "only numbers are forecast, and {} is text; pick another with --label",
                    quoted(names[text.unwrap_or(0)])
                );
                (
                    Task::Forecast {
                        horizon,
                        columns: labels.len(),
                        is_steady,
                    },
                    format!("its next {horizon} rows are forecast"),
                )
            }
            (kind, _) => {
                let inputs = Vec::from_iter(others.iter().map(|it| it.column));
                guess_task(self.sheet, (self.excerpt, &inputs), labels, self.rows, kind)?
            }
        };
        self.key("label", patterns(&names), "what to predict");
        self.notes.push(format!(
            "The label is {}: {description}.{advice}",
            listed(&names)
        ));
        Ok(task)
    }

    /// `None` if each row is a sample.
    fn cutting(&mut self, labels: &[usize], others: &[&ColumnSurvey]) -> Result<Option<Cutting>> {
        let Request {
            kind,
            window,
            horizon,
            ..
        } = *self.request;
        let inputs = others
            .iter()
            .zip(&self.found.roles)
            .filter(|(_, role)| **role == Role::Input);
        let is_measured = |&column: &usize| {
            self.sheet.is_numeric(column) && !self.excerpt.series[column].is_sorted()
        };
        let measured = Vec::from_iter(inputs.map(|(it, _)| it.column).filter(is_measured));
        if window == Some(1) && horizon.is_none() {
            return Ok(None);
        }
        // A category that changes from row to row is of things that were counted, not of a signal.
        let lists_things = others.iter().zip(&self.found.roles).any(|(it, role)| {
            let series = &self.excerpt.series[it.column];
            *role == Role::Input
                && !series.is_numeric
                && !series.comes_in_runs()
                && series.filled > 0
        });
        if lists_things && window.or(horizon).is_none() {
            return Ok(None);
        }
        let (
            columns,
            Found {
                recordings, clock, ..
            },
        ) = (measured.len(), &self.found);
        let log = Log {
            sheet: self.sheet,
            labels: if horizon.is_some() { &[] } else { labels },
            measured,
            recordings,
            clock,
            rows: self.rows as usize,
            is_forecast: horizon.is_some(),
        };
        let Some(course) = log.course(window.or(horizon).is_some())? else {
            return Ok(None);
        };
        let cutting = match (horizon, window) {
            (Some(horizon), _) => {
                Some(course.for_forecast(&self.excerpt.series[labels[0]], horizon, window)?)
            }
            (_, Some(window)) => Some(course.given(window)),
            _ if kind == Some(Kind::Anomaly) => course.for_anomalies(columns),
            _ => course.for_labels().filter(|_| columns > 0),
        };
        if let Some(Cutting { steps, hop, .. }) = &cutting {
            let sample = hop.map_or(format!("a whole recording, at {steps} rows"), |_| {
                format!("a window of {steps} rows")
            });
            let count = course.recordings();
            let plural = if count == 1 { "" } else { "s" };
            self.notes.push(format!("This is a log of {count} recording{plural}, and a sample is {sample}. --window picks another length."));
        }
        Ok(cutting)
    }

    /// The keys that say how rows hang together, and the columns that they name.
    fn arrangement(&mut self, cutting: Option<&Cutting>) -> (Vec<usize>, Vec<Key>) {
        let (mut used, mut keys) = (Vec::new(), Vec::new());
        let (latest, header) = ("the latest rows are held out", self.sheet.header());
        let names =
            |columns: &[usize]| Vec::from_iter(columns.iter().map(|&it| &header.names()[it]));
        let mut naming = |key, columns: &[usize], reason| {
            used.extend(columns);
            (!columns.is_empty()).then(|| (key, patterns(&names(columns)), reason))
        };
        let (
            Found {
                structure,
                recordings,
                clock,
                ..
            },
            horizon,
        ) = (&self.found, self.request.horizon);
        match structure {
            &Structure::Groups(column) if horizon.is_none() => {
                let reason = "none is on both sides of the split";
                self.notes.push(format!(
                    "Rows of one {} belong together: {reason}.",
                    quoted(&header.names()[column])
                ));
                keys.extend(naming("group", &[column], reason));
            }
            _ if cutting.is_some() => {}
            Structure::Timed(columns) => {
                self.notes.push(format!(
                    "This is a log, timed by {}: {latest}.",
                    listed(&names(columns))
                ));
                keys.extend(naming("time", columns, latest));
            }
            Structure::Ordered => {
                self.notes.push(format!(
                    "This is a log, in which a row is much like the next: {latest}."
                ));
                keys.push(("ordered", "true".to_owned(), latest));
            }
            Structure::Independent | Structure::Groups(_) => {}
        }
        let Some(cutting) = cutting else {
            return (used, keys);
        };
        keys.extend(naming(
            "recording",
            recordings,
            "no sample crosses from one into the next",
        ));
        keys.extend(naming("time", clock, "a gap in it ends a recording"));
        if cutting.at_blank_lines {
            keys.push((
                "split_at_blank_lines",
                "true".to_owned(),
                "a blank line ends a recording",
            ));
        }
        if let Some(gap) = cutting.max_gap {
            let rounded = format!("{gap:.1e}").parse().unwrap_or(gap);
            keys.push((
                "max_gap",
                rounded.to_string(),
                "in seconds for dates, else in the column's own unit",
            ));
        }
        match cutting.hop {
            Some(hop) => keys.extend([
                ("window", cutting.steps.to_string(), "rows in a sample"),
                ("hop", hop.to_string(), "rows from one window to the next"),
            ]),
            None if recordings.is_empty() && self.sheet.file_name().is_some() => {
                keys.push(("recording", FILE_COLUMN.to_owned(), "each is one sample"))
            }
            None => {}
        }
        keys.extend(horizon.map(|rows| {
            (
                "horizon",
                rows.to_string(),
                "rows to predict after each window",
            )
        }));
        (used, keys)
    }

    /// Sorts the columns that are no labels. Other keys have named those that are `used`.
    fn inputs<'b>(
        &mut self,
        others: &[&'b ColumnSurvey],
        used: &[usize],
        categories: &HashSet<usize>,
        is_series: bool,
    ) -> Inputs<'b> {
        let mut inputs = Inputs::default();
        for (&survey, &role) in others.iter().zip(&self.found.roles) {
            let (column, series) = (survey.column, &self.excerpt.series[survey.column]);
            let is_text = !self.sheet.is_numeric(column) || categories.contains(&column);
            // The days of a short log would only tell its recordings apart.
            let is_calendar = series.has_only_dates
                && series.range() >= 14.0 * 86_400.0
                && !is_series
                && self.request.kind != Some(Kind::Anomaly);
            let drifts = self.request.horizon.is_some() && !is_text && series.is_sorted();
            let reason = reason_to_ignore(survey, role, is_text, self.rows)
                .or(drifts.then_some("it only counts on, to values that training never sees"));
            match reason.filter(|_| !categories.contains(&column)) {
                Some(_) if is_calendar => inputs.dates.push(survey),
                _ if used.contains(&column) => {}
                Some(reason) => {
                    self.notes.push(format!(
                        "{} is left out: {reason}.",
                        quoted(self.name(column))
                    ));
                    inputs.ignored.push(survey);
                }
                None if is_text => inputs.texts.push(survey),
                None => inputs.numbers.push(survey),
            }
        }
        inputs
    }

    fn describe(
        &mut self,
        inputs: &Inputs,
        labels: &[&ColumnSurvey],
        lacks_labels: bool,
        is_series: bool,
    ) {
        let Inputs {
            numbers,
            texts,
            dates,
            ignored,
        } = inputs;
        let gaps = Vec::from_iter(
            numbers
                .iter()
                .chain(texts)
                .chain(dates)
                .copied()
                .filter(|it| it.missing > 0),
        );
        for (columns, kind) in [
            (numbers, "Numbers"),
            (texts, "Text, one-hot"),
            (dates, "Dates"),
            (&gaps, "With missing cells"),
        ] {
            if !columns.is_empty() {
                self.notes
                    .push(format!("{kind}: {}.", listed(&self.names(columns))));
            }
        }
        let merges = texts
            .iter()
            .chain(labels)
            .filter_map(|it| it.note(self.sheet));
        self.notes.extend(merges.map(|note| note + "."));
        if !ignored.is_empty() {
            self.key(
                "ignore",
                patterns(&self.names(ignored)),
                "all other columns are inputs",
            );
        }
        if !dates.is_empty() {
            self.key(
                "dates",
                patterns(&self.names(dates)),
                "each gives its days, season, day of the month, weekday and hour",
            );
        }
        match is_series {
            _ if gaps.is_empty() && !lacks_labels => {}
            true => self.key("missing", "hold", "a missing cell repeats the one above"),
            false => self.key(
                "missing",
                "fill",
                "with the mean or the commonest value; `drop` skips such rows",
            ),
        }
        self.key(
            "standardize",
            true,
            "each column of numbers gets mean 0 and deviation 1",
        );
    }

    fn augment(&mut self, cutting: &Cutting, inputs: &Inputs) {
        if cutting.is_event && cutting.steps >= 20 {
            self.key(
                "shift",
                cutting.steps / 10,
                "move each sample by up to this many rows",
            );
        }
        if inputs.texts.is_empty() && !axes_of_sensors(&self.names(&inputs.numbers)).is_empty() {
            self.key(
                "gain",
                "-2, 2",
                "decibels: people move with more or less force",
            );
            // Gestures often differ in nothing but their direction.
            let tilt = if cutting.is_event { 20 } else { 60 };
            self.key(
                "tilt",
                tilt,
                "degrees at most: a sensor is never worn quite alike",
            );
        }
    }

    /// For the numbers and dates: more where there are more rows to place them by.
    fn ramps(&self, inputs: &Inputs) -> usize {
        const MOST: usize = 640;
        let columns = inputs.numbers.len() + DATE_PARTS.len() * inputs.dates.len();
        let each = ((1.6 * (self.rows as f64).cbrt()) as usize)
            .min(MOST / columns.max(1))
            .clamp(2, 48);
        let of_number = |it: &&ColumnSurvey| {
            self.excerpt.series[it.column]
                .distinct
                .saturating_sub(1)
                .clamp(1, each)
        };
        inputs.numbers.iter().map(of_number).sum::<usize>()
            + each * DATE_PARTS.len() * inputs.dates.len()
    }
}

fn reason_to_ignore(
    survey: &ColumnSurvey,
    role: Role,
    is_text: bool,
    rows: u64,
) -> Option<&'static str> {
    let distinct = survey.values.len();
    let is_free_text = distinct > MOST_CATEGORIES
        || survey.has_too_many
        || distinct > 10 && 4 * distinct as u64 > rows;
    match role {
        _ if distinct == 0 => Some("it is empty"),
        Role::Time | Role::Date => Some("it holds dates or times"),
        Role::RowNumber | Role::Id => Some("it numbers the rows, or is an id"),
        Role::Person | Role::Recording => {
            Some("it tells whose rows they are, or of which recording")
        }
        Role::Input => {
            (is_text && is_free_text).then_some("its text has too many different values")
        }
    }
}

/// A list of columns for an INI file, with `?` for each letter that means something there.
pub fn patterns(names: &[&str]) -> String {
    let is_special = |letter: char| letter.is_control() || ",;#|\"'\\".contains(letter);
    Vec::from_iter(names.iter().map(|name| name.replace(is_special, "?"))).join(", ")
}
