//! Makes a schema from the training file, the section's keys and the model's shapes.

use std::collections::HashSet;

use anyhow::{Result, bail};

use super::carry::in_earlier_order;
use super::dates::DatePart;
use super::hints::{Hints, Markers};
use super::labels::{anomaly_label, fit_labels, forecast_labels};
use super::schema::{
    Column, EDITION, Encoding, Layout, Missing, Samples, Schema, Timing, total_width,
};
use super::sheet::Sheet;
use super::survey::{ColumnSurvey, survey};
use super::time::Pace;
use crate::config::{FromValue, Key, Properties, Word};
use crate::data::fitted::Fitted;
use crate::data::keys::{CSV, FILE, has_recordings, is_on};
use crate::data::ports::Ports;
use crate::data::{listed, quoted};
use crate::model::Port;

const MOST_CATEGORIES: usize = 10_000;
const MOST_IDS: usize = 1_000_000;

/// The columns that a key names, each once.
pub fn select<'a, T>(sheet: &Sheet, keys: &'a Properties, key: &Key<T>) -> Result<Vec<usize>>
where
    T: FromValue<'a> + IntoIterator<Item = &'a str>,
{
    let (mut columns, mut seen) = (Vec::new(), HashSet::new());
    for pattern in keys.get(key) {
        let found = sheet.header().select(pattern);
        let found = found
            .map_err(|cause| keys.error(key, format!("{} {cause}", sheet.path().display())))?;
        columns.extend(found.into_iter().filter(|&column| seen.insert(column)));
    }
    Ok(columns)
}

struct Fitter<'a> {
    sheet: &'a Sheet,
    keys: &'a Properties,
    ports: &'a Ports,
}

/// Also records the outputs' classes and column names in `fitted`. `earlier` is the schema of the
/// starting weights.
pub fn fit(
    sheet: &mut Sheet,
    keys: &Properties,
    ports: &Ports,
    fitted: &mut Fitted,
    earlier: Option<&Schema>,
) -> Result<Schema> {
    let labels = select(sheet, keys, CSV.label)?;
    let labels = in_earlier_order(sheet, labels, earlier.map(|it| &*it.labels));
    let missing = Missing::named(keys.get(CSV.missing).unwrap_or_default());
    if missing != Missing::Error {
        sheet.expect_gaps();
    }
    let sheet = &*sheet;
    let fitter = Fitter { sheet, keys, ports };
    if labels.is_empty() && !ports.labels.is_empty() && !ports.finds_anomalies() {
        let error = keys.error(
            CSV.label,
            format!("[{}] needs `label`, the column to predict", keys.name),
        );
        bail!(error.help(format!(
            "the columns are {}",
            sheet.header().names().listed()
        )));
    }
    let features = fitter.feature_columns(&labels)?;
    let features = in_earlier_order(sheet, features, earlier.map(|it| &*it.features));
    let [categories, ids, dates] =
        [CSV.categories, CSV.ids, CSV.dates].map(|key| fitter.some_of(&features, key));
    let (categories, ids, dates) = (categories?, ids?, dates?);
    let is_number = |column| {
        sheet.is_numeric(column) && !categories.contains(&column) && !ids.contains(&column)
    };
    let survey_feature = |&column: &usize| match ids.contains(&column) {
        _ if dates.contains(&column) => ColumnSurvey::of_numbers(column, false),
        true => ColumnSurvey::counting(column, MOST_IDS),
        false if is_number(column) => ColumnSurvey::of_numbers(column, missing == Missing::Fill),
        false => ColumnSurvey::counting(column, MOST_CATEGORIES),
    };
    let labels = if ports.labels.is_empty() {
        Vec::new()
    } else {
        labels
    };
    let survey_label =
        |&column: &usize| ColumnSurvey::counting(column, ports.label_size().max(1000));
    let mut surveys: Vec<_> = features
        .iter()
        .map(survey_feature)
        .chain(labels.iter().map(survey_label))
        .collect();
    let needed = match missing {
        Missing::Error => Vec::new(),
        Missing::Drop => [&features[..], &labels].concat(),
        Missing::Fill | Missing::Hold => labels,
    };
    let matching_case: HashSet<_> = select(sheet, keys, CSV.match_case)?.into_iter().collect();
    for survey in &mut surveys {
        survey.matches_case = matching_case.contains(&survey.column);
    }
    survey(sheet, &mut surveys, &needed)?;
    for note in surveys.iter().filter_map(|survey| survey.note(sheet)) {
        tracing::info!("{note}");
    }

    let (features, labels) = surveys.split_at_mut(features.len());
    earlier.inspect(|it| it.impose_classes(labels, ports.label_size()));
    let column = |survey: &ColumnSurvey| match ids.contains(&survey.column) {
        true => fitter.feature(survey, Encoding::Ids { first: 0 }),
        false if is_number(survey.column) => fitter.feature(survey, Encoding::Number),
        false => fitter.feature(survey, Encoding::OneHot),
    };
    let columns = |survey: &ColumnSurvey| match dates.contains(&survey.column) {
        true => fitter.date_parts(survey.column),
        false => Ok(vec![column(survey)?]),
    };
    let mut features = features
        .iter()
        .map(columns)
        .collect::<Result<Vec<_>>>()?
        .concat();
    if let Some(known) = earlier.and_then(|it| it.known_features(sheet, &features))
        && let (samples, steps) = fitter.samples(total_width(&known))
        && fitter.layouts(&known, samples, steps).is_ok()
    {
        features = known;
    }
    let (samples, steps) = fitter.samples(total_width(&features));
    let inputs = fitter.layouts(&features, samples, steps)?;
    number_ids(&mut features, &inputs).map_err(|cause| keys.error(CSV.ids, cause))?;
    let name = |column: usize| sheet.header().names()[column].to_owned();
    let horizon = keys.get(CSV.horizon);
    Ok(Schema {
        edition: EDITION,
        features,
        labels: match horizon {
            _ if ports.finds_anomalies() => {
                anomaly_label(sheet, keys, earlier.and_then(|it| it.labels.first()))?
            }
            Some(horizon) => forecast_labels(sheet, keys, ports, horizon, labels, fitted)?,
            None => fit_labels(sheet, keys, ports, labels, fitted)?,
        },
        horizon,
        timing: fitter.timing()?,
        splits_at_blank_lines: is_on(keys, CSV.split_at_blank_lines),
        missing,
        decimal: Hints::of_keys(keys)?.decimal,
        text_encoding: keys.get(CSV.encoding).map(str::to_owned),
        markers: sheet.markers().clone(),
        form: Some(sheet.form()),
        recording: select(sheet, keys, CSV.recording)?
            .into_iter()
            .map(name)
            .collect(),
        samples,
        steps,
        inputs,
        padding: None,
    })
}

/// For a model that was not trained on a table: every column, as a number.
pub fn plain_numbers(sheet: &Sheet, ports: &Ports) -> Result<Schema> {
    let header = sheet.header();
    let features: Vec<_> = header
        .named_columns()
        .map(|column| Column::of_numbers(&header.names()[column]))
        .collect();
    if features.len() != ports.input_size() {
        bail!(
            "{} has {} columns, but the model takes {} values: {}",
            sheet.path().display(),
            features.len(),
            ports.input_size(),
            ports.describe_inputs()
        );
    }
    Ok(Schema {
        edition: EDITION,
        features,
        labels: Vec::new(),
        text_encoding: None,
        markers: Markers::default(),
        missing: Missing::Error,
        decimal: None,
        form: None,
        recording: Vec::new(),
        timing: None,
        splits_at_blank_lines: false,
        horizon: None,
        samples: Samples::Rows,
        steps: 1,
        inputs: time_first_layouts(ports, 1),
        padding: None,
    })
}

/// Whether time is the last axis of an input that takes `steps` rows of `width` values; `None` if
/// the input has no such form.
fn is_time_last(port: &Port, steps: usize, width: usize) -> Option<bool> {
    match port.shape {
        _ if steps * width != port.size() => None,
        _ if steps == 1 || width == 1 => Some(false),
        [channels, 1, _] if channels == width => Some(true),
        [_, _, last] if last == width || last == port.size() => Some(false),
        [channels, height, _] => {
            (channels == width || [channels, height] == [1, width]).then_some(true)
        }
    }
}

fn time_first_layouts(ports: &Ports, steps: usize) -> Vec<Layout> {
    let mut next = 0;
    let layout = |port: &Port| {
        let (first, width) = (next, port.size() / steps);
        next += width;
        Layout {
            first,
            width,
            time_last: false,
        }
    };
    ports.inputs.iter().map(layout).collect()
}

/// The id columns of one input share its embedding table, so their ids follow on from each other.
fn number_ids(features: &mut [Column], inputs: &[Layout]) -> Result<(), String> {
    const MOST_EXACT: usize = 1 << f32::MANTISSA_DIGITS;
    let (mut value, mut next_id) = (0, 0);
    for column in features {
        if inputs.iter().any(|input| input.first == value) {
            next_id = 0;
        }
        if let Encoding::Ids { first } = &mut column.encoding {
            *first = next_id;
            next_id += column.values.len() + 1;
            if next_id > MOST_EXACT {
                return Err(format!(
                    "one input has more than {MOST_EXACT} ids, which float32 cannot tell apart"
                ));
            }
            tracing::info!(
                "{} takes the ids {first} to {}",
                quoted(&column.name),
                next_id - 1
            );
        }
        value += column.width();
    }
    Ok(())
}

impl Fitter<'_> {
    fn name(&self, column: usize) -> &str {
        &self.sheet.header().names()[column]
    }

    fn feature_columns(&self, labels: &[usize]) -> Result<Vec<usize>> {
        let (sheet, keys) = (self.sheet, self.keys);
        let mut left_out: HashSet<_> = labels.iter().copied().collect();
        left_out.extend(select(sheet, keys, CSV.ignore)?);
        let mut columns = select(sheet, keys, CSV.columns)?;
        // A pattern may cover the label, but to name it is a mistake.
        let named = keys.get(CSV.columns).into_iter();
        let mut named = named.filter_map(|name| sheet.header().find(name).ok());
        let is_label: HashSet<_> = labels.iter().collect();
        let is_forecast = keys.is_set(CSV.horizon);
        if let Some(label) = named.find(|column| is_label.contains(column) && !is_forecast) {
            let message = format!(
                "the label {} is also listed among `columns`",
                quoted(self.name(label))
            );
            let help = "a model that is given its answer learns nothing; remove it from `columns`";
            bail!(keys.error(CSV.columns, message).help(help));
        }
        if columns.is_empty() {
            left_out.extend(select(sheet, keys, CSV.recording)?);
            left_out.extend(select(sheet, keys, CSV.group)?);
            let dates = select(sheet, keys, CSV.dates)?;
            left_out.extend(
                select(sheet, keys, CSV.time)?
                    .into_iter()
                    .filter(|it| !dates.contains(it)),
            );
            columns.extend(sheet.header().named_columns());
        }
        columns.retain(|column| !left_out.contains(column));
        if is_forecast {
            columns.splice(..0, labels.iter().copied());
        }
        let path = sheet.path().display();
        if columns.is_empty() {
            bail!(keys.error(
                CSV.columns,
                format!("no column of {path} is left as an input")
            ));
        }
        // Later files are matched by name.
        for &column in columns.iter().chain(labels) {
            if let Err(cause) = sheet.header().find(self.name(column)) {
                bail!("{path} {cause}");
            }
        }
        Ok(columns)
    }

    /// The columns that `key` names, which must be among the `features`.
    fn some_of(&self, features: &[usize], key: &Key<Vec<Word>>) -> Result<HashSet<usize>> {
        let (columns, features) = (
            select(self.sheet, self.keys, key)?,
            HashSet::<_>::from_iter(features),
        );
        if let Some(&other) = columns.iter().find(|column| !features.contains(column)) {
            bail!(self.keys.error(
                key,
                format!("{} is not an input column", quoted(self.name(other)))
            ));
        }
        Ok(columns.into_iter().collect())
    }

    fn feature(&self, survey: &ColumnSurvey, encoding: Encoding) -> Result<Column> {
        let (name, counted) = (self.name(survey.column), &survey.counts);
        if survey.has_too_many {
            let message = format!(
                "the column {} has more than {} different values",
                quoted(name),
                counted.len()
            );
            let help =
                format!("name it in `ignore`; `ids` takes columns of up to {MOST_IDS} values");
            bail!(self.keys.error(FILE.path, message).help(help));
        }
        if counted.is_empty() && encoding != Encoding::Number {
            bail!(
                self.keys
                    .error(FILE.path, format!("the column {} is empty", quoted(name)))
                    .help("name it in `ignore`")
            );
        }
        let commonest = (0..counted.len()).rev().max_by_key(|&index| counted[index]);
        Ok(Column {
            name: name.to_owned(),
            encoding,
            fill: commonest.map_or(survey.mean() as f32, |index| index as f32),
            values: survey.values.clone(),
            matches_case: survey.matches_case,
            unit: self.sheet.unit(survey.column).to_owned(),
            date: None,
        })
    }

    fn date_parts(&self, column: usize) -> Result<Vec<Column>> {
        let of_part = |(part, fill)| Column {
            date: Some(part),
            fill,
            ..Column::of_numbers(self.name(column))
        };
        Ok(DatePart::fit(self.sheet, column)?.map(of_part).into())
    }

    /// `None` if no gap ends a recording.
    fn timing(&self) -> Result<Option<Timing>> {
        let (columns, keys) = (select(self.sheet, self.keys, CSV.time)?, self.keys);
        let max_gap = match keys.get(CSV.max_gap) {
            None if keys.is_set(CSV.window) && !columns.is_empty() => {
                Pace::of(self.sheet, &columns)?.map(|it| {
                    if keys.is_set(CSV.horizon) {
                        it.max_gap_in_forecast
                    } else {
                        it.max_gap
                    }
                })
            }
            given => given,
        };
        let columns = columns
            .into_iter()
            .map(|it| self.name(it).to_owned())
            .collect();
        Ok(max_gap.map(|max_gap| Timing { columns, max_gap }))
    }

    /// What a sample is, and its number of rows.
    fn samples(&self, width: usize) -> (Samples, usize) {
        let keys = self.keys;
        if let Some(window) = keys.get(CSV.window) {
            return (
                Samples::Windows {
                    hop: keys.get(CSV.hop).unwrap_or(window),
                },
                window,
            );
        }
        if !has_recordings(keys) {
            return (Samples::Rows, 1);
        }
        let pad_after = keys.get(CSV.pad) == Some("after");
        (
            Samples::Recordings { pad_after },
            (self.ports.input_size() / width.max(1)).max(1),
        )
    }

    fn layouts(&self, features: &[Column], samples: Samples, steps: usize) -> Result<Vec<Layout>> {
        let (ports, width) = (self.ports, total_width(features));
        let mut layouts = time_first_layouts(ports, steps);
        let mut fits = width * steps == ports.input_size();
        for (layout, port) in layouts.iter_mut().zip(&ports.inputs) {
            let time_last = is_time_last(port, steps, layout.width);
            layout.time_last = time_last == Some(true);
            fits &= time_last.is_some();
        }
        if fits {
            return Ok(layouts);
        }
        let spell = |column: &Column| match column.encoding {
            Encoding::OneHot => format!("{} (text: {} values)", column.name, column.width()),
            _ => column.name.clone(),
        };
        let (text, numbers): (Vec<_>, Vec<_>) = features
            .iter()
            .partition(|column| column.encoding == Encoding::OneHot);
        let names: Vec<_> = text.into_iter().chain(numbers).map(spell).collect();
        let (path, inputs) = (self.sheet.path().display(), ports.describe_inputs());
        let message = format!(
            "a row of {path} gives {width} features, which does not fit the input {inputs}"
        );
        let shape = match samples {
            Samples::Rows => format!("`input_shape = 1:1:{width}`"),
            Samples::Windows { .. } => {
                format!("`input_shape = 1:{steps}:{width}` (or `{width}:1:{steps}` for conv1d)")
            }
            Samples::Recordings { .. } => {
                format!("`input_shape = 1:ROWS:{width}` (or `{width}:1:ROWS` for conv1d)")
            }
        };
        let error = self
            .keys
            .error(FILE.path, message)
            .help(format!("they come from {}", listed(&names)));
        bail!(error.help(format!(
            "write {shape}, or choose columns with `columns` or `ignore`"
        )))
    }
}
