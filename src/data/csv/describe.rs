//! What an app must do to a table's cells: in words, and as lists of ids.

use anyhow::{Context, Result};
use serde_json::{Map, Value};

use super::dates::DATE_PARTS;
use super::names::Names;
use super::schema::{Column, Encoding, Layout, Missing, Samples, Schema};
use crate::formats::Port;

impl Column {
    /// Names no id, not even the one that fills a gap.
    fn describe(&self, fills: bool) -> String {
        let (name, values, fill) = (&self.name, &self.values, self.fill);
        let part = self.date.and_then(|it| DATE_PARTS.get(it.index));
        let (what, fill) = match self.encoding {
            _ if part.is_some() => (
                format!("{name} as {}", part.unwrap_or(&"")),
                fill.to_string(),
            ),
            Encoding::Number if self.unit.is_empty() => (name.clone(), fill.to_string()),
            Encoding::Number => (format!("{name} in {}", self.unit), fill.to_string()),
            Encoding::OneHot | Encoding::Flag | Encoding::Abnormal => (
                format!(
                    "{name} one-hot ({}; any other is all zeros)",
                    values.to_vec().join(", ")
                ),
                values
                    .iter()
                    .nth(fill as usize)
                    .unwrap_or_default()
                    .to_owned(),
            ),
            Encoding::Ids { first } => (
                format!(
                    "{name} as an id ({} to {} as `trainer export --ids` lists them; any other \
                     is {first})",
                    first + 1,
                    first + values.len()
                ),
                (first + 1 + fill as usize).to_string(),
            ),
        };
        match fills {
            true => format!("{what} (if missing, fill in {fill})"),
            false => what,
        }
    }

    fn first_id(&self) -> Option<usize> {
        match self.encoding {
            Encoding::Ids { first } => Some(first + 1),
            _ => None,
        }
    }
}

impl Schema {
    /// The name and the cell of each column, from a row's values. Ids and dates are left out.
    pub fn cells_of_row(&self, mut values: &[f32]) -> Option<Vec<(String, String)>> {
        let mut cells = Vec::new();
        for column in &self.features {
            let own = values.split_off(..column.width())?;
            cells.extend(
                match column.encoding {
                    Encoding::Number if column.date.is_none() => Some(own[0].to_string()),
                    Encoding::OneHot => own
                        .iter()
                        .position(|&it| it == 1.0)
                        .map(|it| column.values[it].to_owned()),
                    _ => None,
                }
                .map(|cell| (column.name.clone(), cell)),
            );
        }
        (self.steps == 1).then_some(cells)
    }

    pub fn has_numbers_in(&self, input: usize) -> bool {
        let columns = self.columns_by_value();
        self.inputs.get(input).is_some_and(|it| {
            columns[it.first..][..it.width]
                .iter()
                .any(|it| it.encoding == Encoding::Number)
        })
    }

    pub fn describe_input(&self, input: usize, port: &Port) -> Option<String> {
        let layout @ Layout { first, width, .. } = *self.inputs.get(input)?;
        let mut columns = self.columns_by_value().get(first..first + width)?.to_vec();
        columns.dedup_by_key(|column| (&column.name, column.date));
        let describe = |column: &Column| column.describe(self.missing == Missing::Fill);
        let columns = Vec::from_iter(columns.into_iter().map(describe)).join(", ");
        let columns = match &*self.markers.missing.join(" or ") {
            "" => format!("{columns}."),
            markers => format!("{columns}. A reading of {markers} counts as missing."),
        };
        let holding = if self.missing == Missing::Hold {
            " A missing value repeats the one before."
        } else {
            ""
        };
        let (columns, steps) = (columns + holding, port.size() / width);
        if steps == 1 {
            return Some(columns + &describe_filling(port));
        }
        let mut text = format!(
            "{steps} time steps, the oldest first, each of: {columns}{}",
            describe_order(layout, steps, port)
        );
        if let (Samples::Recordings { pad_after }, Some(padding)) = (self.samples, &self.padding) {
            let side = if pad_after { "after" } else { "before" };
            let padding = &padding[first..first + width];
            text += &format!(
                " A shorter recording has steps of {padding:?} {side} it, and a longer one keeps \
                 its first {steps}."
            );
        }
        Some(text)
    }

    pub fn id_lists(&self) -> Map<String, Value> {
        let list = |column: &Column| {
            let ids = column.values.iter().zip(column.first_id()?..);
            Some((column.name.clone(), Value::from_iter(ids)))
        };
        self.features.iter().filter_map(list).collect()
    }

    pub fn forget_ids(&mut self) {
        self.id_columns()
            .for_each(|column| column.values = Names::default());
    }

    /// Takes back what `id_lists` gave, in the same order.
    pub fn restore_ids(&mut self, lists: Map<String, Value>) -> Result<()> {
        for column in self.id_columns() {
            let list = lists.get(&column.name).and_then(Value::as_object);
            column.values = list
                .context("a column is missing")?
                .keys()
                .cloned()
                .collect();
        }
        Ok(())
    }

    fn id_columns(&mut self) -> impl Iterator<Item = &mut Column> {
        self.features
            .iter_mut()
            .filter(|it| it.first_id().is_some())
    }
}

/// Where the file has time, and where the values of a step.
fn describe_order(layout: Layout, steps: usize, port: &Port) -> String {
    let (time, values) = (("time steps", steps), ("features", layout.width));
    let order = if layout.time_last {
        [values, time]
    } else {
        [time, values]
    };
    let order = order.into_iter().filter(|&(_, size)| size > 1);
    let axes = (0..3).filter(|&axis| port.shape[axis] > 1);
    let sizes = axes.clone().map(|axis| port.shape[axis]);
    if sizes.eq(order.clone().map(|(_, size)| size)) {
        let mut names = Port::AXES;
        axes.zip(order)
            .for_each(|(axis, (name, _))| names[axis] = name);
        return port.describe_axes(names);
    }
    let first = match layout.time_last {
        true => "steps of the first feature",
        false => "features of the first step",
    };
    format!(" All {first} come first.{}", describe_filling(port))
}

/// How a list of values fills an input that is no plain vector.
fn describe_filling(port: &Port) -> String {
    match &*port.describe_axes(Port::AXES) {
        "" => String::new(),
        axes => format!(" They fill one channel after another, row by row.{axes}"),
    }
}
