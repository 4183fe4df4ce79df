//! Matches a table's label columns to the model's outputs.

use anyhow::{Error, Result, bail};

use super::schema::{Column, Encoding};
use super::sheet::Sheet;
use super::survey::ColumnSurvey;
use crate::config::Properties;
use crate::data::fitted::Fitted;
use crate::data::ports::{Ports, Target, describe};
use crate::data::{listed, quoted};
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
            bail!(keys.error("label", message).help(help));
        }
        let output = fitted.output_mut(&port.name);
        let fit = |survey: &ColumnSurvey| {
            let name = &sheet.header().names[survey.column];
            let is_numeric = sheet.is_numeric(survey.column);
            let label = Label {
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
                output.classes = Some(only.values.clone())
            }
            _ if *target == Target::Class => output.classes = Some(names),
            _ => output.value_names = Some(names),
        }
        columns.extend(own);
    }
    Ok(columns)
}

/// One label column, and the output that it is for.
struct Label<'a> {
    keys: &'a Properties,
    port: &'a Port,
    survey: &'a ColumnSurvey,
    name: &'a str,
    is_numeric: bool,
}

impl Label<'_> {
    fn column(&self, encoding: Encoding, values: Vec<String>) -> Result<Column> {
        Ok(Column {
            encoding,
            values,
            ..Column::of_numbers(self.name)
        })
    }

    /// A number, or one of two classes.
    fn as_value(&self, target: Target) -> Result<Column> {
        let found = self.survey.values();
        let is_bit = |value: &String| value == "0" || value == "1";
        let is_share = |value: &String| matches!(value.parse(), Ok(0.0..=1.0_f64));
        match target {
            Target::Class if self.port.size() == 1 => Err(self.misfit()),
            Target::Flags if found.iter().all(is_bit) => {
                self.column(Encoding::Flag, vec!["0".into(), "1".into()])
            }
            Target::Values if self.is_numeric => Ok(Column::of_numbers(self.name)),
            _ if found.iter().all(is_share) => Ok(Column::of_numbers(self.name)),
            _ if found.len() == 2 => self.column(Encoding::Flag, found),
            _ => Err(self.misfit()),
        }
    }

    /// Class names or class numbers.
    fn as_classes(&self, known: Option<&[String]>) -> Result<Column> {
        let (found, size) = (self.survey.values(), self.port.size());
        let is_index = |value: &String| value.parse().is_ok_and(|index: usize| index < size);
        let classes = match known {
            Some(classes) => classes.to_vec(),
            None if found.iter().all(is_index) => {
                (0..size).map(|index| index.to_string()).collect()
            }
            None => found,
        };
        if self.survey.has_too_many || classes.len() != size {
            return Err(self.misfit());
        }
        self.column(Encoding::OneHot, classes)
    }

    fn misfit(&self) -> Error {
        let (found, has_too_many) = (self.survey.values(), self.survey.has_too_many);
        let (name, count, port) = (quoted(self.name), found.len(), describe(self.port));
        let more = if has_too_many { "more than " } else { "" };
        let message = format!(
            "the label {name} has {more}{count} classes, which does not fit the output {port}"
        );
        let mut error = self.keys.error("label", message);
        error = error.help(format!("they are {}", listed(&found)));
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
