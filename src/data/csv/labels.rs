//! Matches a table's label columns to the model's outputs.

use anyhow::{Error, Result, bail};

use super::fit::select;
use super::names::Names;
use super::schema::{Column, Encoding};
use super::sheet::Sheet;
use super::survey::{ColumnSurvey, survey};
use crate::config::Properties;
use crate::data::fitted::Fitted;
use crate::data::keys::CSV;
use crate::data::ports::{Ports, Target, describe};
use crate::data::quoted;
use crate::model::Port;

/// Each output takes as many columns as it has values, if there are enough, or else one column of
/// classes. Its class names or column names are recorded in `fitted`.
pub fn fit_labels(
    sheet: &Sheet,
    keys: &Properties,
    ports: &Ports,
    surveys: &[ColumnSurvey],
    fitted: &mut Fitted,
) -> Result<Vec<Column>> {
    let mut columns = Vec::new();
    for (index, (port, target)) in ports.labels.iter().enumerate() {
        let (rest, later_outputs) = (&surveys[columns.len()..], ports.labels.len() - index - 1);
        let available = rest.len().saturating_sub(later_outputs);
        let count = if available >= port.size() {
            port.size()
        } else {
            1
        };
        if available < count || later_outputs == 0 && available > count {
            let (given, outputs) = (surveys.len(), ports.describe_labels());
            let message = format!("{given} label columns do not fit the output {outputs}");
            let help = format!("for a value per column, give the last layer `unit = {given}`");
            bail!(keys.error(CSV.label, message).help(help));
        }
        let output = fitted.output_mut(&port.name);
        let fit = |survey: &ColumnSurvey| {
            let name = &sheet.header().names()[survey.column];
            let is_numeric = sheet.is_numeric(survey.column);
            let label = Label {
                sheet,
                keys,
                port,
                survey,
                name,
                is_numeric,
            };
            match count == port.size() {
                true => label.as_value(*target),
                false => label.as_classes(output.classes.as_deref()),
            }
        };
        let own: Vec<_> = rest[..count].iter().map(fit).collect::<Result<_>>()?;
        let names = own.iter().flat_map(Column::value_names).collect();
        match &own[..] {
            [only] if only.encoding != Encoding::Number => {
                output.classes = Some(only.values.to_vec())
            }
            _ if *target == Target::Class => output.classes = Some(names),
            _ => output.value_names = Some(names),
        }
        columns.extend(own);
    }
    Ok(columns)
}

/// The columns to forecast. The output has their values in each later row in turn.
pub fn forecast_labels(
    sheet: &Sheet,
    keys: &Properties,
    ports: &Ports,
    horizon: usize,
    surveys: &[ColumnSurvey],
    fitted: &mut Fitted,
) -> Result<Vec<Column>> {
    let names = Vec::from_iter(surveys.iter().map(|it| &sheet.header().names()[it.column]));
    if let Some(text) = surveys.iter().position(|it| !sheet.is_numeric(it.column)) {
        bail!(keys.error(
            CSV.label,
            format!(
                "only numbers are forecast, and {} is text",
                quoted(names[text])
            )
        ));
    }
    let size = horizon * names.len();
    let port = match &ports.labels[..] {
        [(port, Target::Values)] if port.size() == size => port,
        [] => return Ok(Vec::new()),
        _ => {
            let message = format!(
                "this forecast has {size} values, which do not fit the output {}",
                ports.describe_labels()
            );
            bail!(
                keys.error(CSV.horizon, message)
                    .help(format!("end with `unit = {size}`, and write `loss = mse`"))
            );
        }
    };
    let ahead =
        (1..=horizon).flat_map(|rows| names.iter().map(move |name| format!("{name}+{rows}")));
    fitted.output_mut(&port.name).value_names = Some(ahead.collect());
    let column = |(survey, name): (&ColumnSurvey, &&str)| Column {
        unit: sheet.unit(survey.column).to_owned(),
        ..Column::of_numbers(name)
    };
    Ok(surveys.iter().zip(&names).map(column).collect())
}

/// The column that marks this file's anomalies, if it has one. `known` is that of the training file.
pub fn anomaly_label(
    sheet: &Sheet,
    keys: &Properties,
    known: Option<&Column>,
) -> Result<Vec<Column>> {
    let column = match select(sheet, keys, CSV.label)?[..] {
        [] => known.and_then(|it| sheet.header().find(&it.name).ok()),
        [column] => Some(column),
        _ => bail!(keys.error(CSV.label, "one column marks the anomalies")),
    };
    let Some(column) = column else {
        return Ok(Vec::new());
    };
    let name = &sheet.header().names()[column];
    let normal = match keys.get(CSV.normal).or_else(|| known?.values.iter().next()) {
        Some(normal) => normal.to_owned(),
        None => {
            let mut surveys = [ColumnSurvey::counting(column, 1000)];
            survey(sheet, &mut surveys, &[column])?;
            let normal = normal_value(name, &surveys[0]);
            tracing::info!(
                "In {}, {} is taken for normal; `normal` names another value",
                quoted(name),
                quoted(normal)
            );
            normal.to_owned()
        }
    };
    Ok(vec![Column {
        encoding: Encoding::Abnormal,
        values: Names::from_iter([normal]),
        ..Column::of_numbers(name)
    }])
}

/// A value that usually stands for normal, else the commonest that does not stand for a fault.
pub fn normal_value<'a>(column: &str, survey: &'a ColumnSurvey) -> &'a str {
    const WORDS: [&str; 7] = [
        "normal", "ok", "good", "healthy", "nominal", "benign", "pass",
    ];
    const FAULTS: [&str; 10] = [
        "fault", "fail", "anomal", "abnormal", "broken", "defect", "error", "outlier", "attack",
        "bad",
    ];
    let column = column.to_lowercase();
    let marks_normal = column
        .split(['_', ' ', '-'])
        .any(|word| WORDS.contains(&word));
    let answers = if marks_normal {
        ["1", "true", "yes"]
    } else {
        ["0", "false", "no"]
    };
    let is_usual = |value: &&str| {
        WORDS
            .iter()
            .chain(&answers)
            .any(|word| word.eq_ignore_ascii_case(value))
    };
    let commonest = survey
        .values
        .iter()
        .zip(&survey.counts)
        .filter(|(value, _)| !FAULTS.iter().any(|it| value.to_lowercase().starts_with(it)))
        .max_by_key(|(_, count)| **count);
    survey
        .values
        .iter()
        .find(is_usual)
        .or(commonest.map(|it| it.0))
        .unwrap_or(WORDS[0])
}

/// One label column, and the output that it is for.
struct Label<'a> {
    sheet: &'a Sheet,
    keys: &'a Properties,
    port: &'a Port,
    survey: &'a ColumnSurvey,
    name: &'a str,
    is_numeric: bool,
}

impl Label<'_> {
    fn column(&self, encoding: Encoding, values: Names) -> Result<Column> {
        Ok(Column {
            encoding,
            values,
            matches_case: self.survey.matches_case,
            unit: self.sheet.unit(self.survey.column).to_owned(),
            ..Column::of_numbers(self.name)
        })
    }

    /// A number, or one of two classes.
    fn as_value(&self, target: Target) -> Result<Column> {
        let found = &self.survey.values;
        if target != Target::Values {
            self.refuse_unlabelled()?;
        }
        let is_bit = |value: &str| value == "0" || value == "1";
        let is_share = |value: &str| matches!(value.parse(), Ok(0.0..=1.0_f64));
        match target {
            Target::Class if self.port.size() == 1 => Err(self.misfit()),
            Target::Flags if found.iter().all(is_bit) => {
                self.column(Encoding::Flag, Names::from_iter(["0", "1"]))
            }
            Target::Values if self.is_numeric => self.column(Encoding::Number, Names::default()),
            _ if found.iter().all(is_share) => Ok(Column::of_numbers(self.name)),
            _ if found.len() == 2 => self.column(Encoding::Flag, found.clone()),
            _ => Err(self.misfit()),
        }
    }

    /// Class names or class numbers.
    fn as_classes(&self, known: Option<&[String]>) -> Result<Column> {
        let (found, size) = (&self.survey.values, self.port.size());
        if known.is_none() {
            self.refuse_unlabelled()?;
        }
        let is_index = |value: &str| value.parse().is_ok_and(|index: usize| index < size);
        let classes = match known {
            Some(classes) => classes.iter().collect(),
            None if found.iter().all(is_index) => {
                (0..size).map(|index| index.to_string()).collect()
            }
            None => found.clone(),
        };
        if self.survey.has_too_many || classes.len() != size {
            return Err(self.misfit());
        }
        self.column(Encoding::OneHot, classes)
    }

    /// Among class numbers, -100 is how PyTorch and others mark a row that has no label.
    fn refuse_unlabelled(&self) -> Result<()> {
        let found = &self.survey.values;
        let is_marker = |value: &&str| value.parse().is_ok_and(|number: i64| number <= -9);
        let is_class = |value: &str| {
            value
                .parse()
                .is_ok_and(|it: usize| it <= found.len().max(self.port.size()))
        };
        if let Some(marker) = found.iter().next().filter(is_marker)
            && found.iter().skip(1).all(is_class)
            && !self.sheet.markers().is_real(marker)
        {
            let message = format!(
                "the label {} has the value {marker}, which is no class number",
                quoted(self.name)
            );
            let error = self.keys.error(CSV.label, message).help(format!(
                "to skip such rows, write `missing_values = {marker}` and `missing = drop`"
            ));
            bail!(error.help(format!("if it is a class, write `not_missing = {marker}`")));
        }
        Ok(())
    }

    fn misfit(&self) -> Error {
        let (found, has_too_many) = (&self.survey.values, self.survey.has_too_many);
        let (name, count, port) = (quoted(self.name), found.len(), describe(self.port));
        let more = if has_too_many { "more than " } else { "" };
        let message = format!(
            "the label {name} has {more}{count} classes, which does not fit the output {port}"
        );
        let mut error = self.keys.error(CSV.label, message);
        error = error.help(format!("they are {}", found.listed()));
        if !has_too_many {
            let help = format!("give the last layer `unit = {count}` and `activation = softmax`");
            error = error.help(help);
        }
        if self.is_numeric {
            error = error
                .help("to predict a quantity, write `unit = 1`, no activation, and `loss = mse`");
        }
        error.into()
    }
}
