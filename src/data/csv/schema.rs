//! How a table's cells become a model's values. It is fitted on the training file.

use serde::{Deserialize, Serialize};

use super::cell::Decimal;
use super::dates::{DATE_PARTS, DatePart};
use super::hints::Markers;
use super::names::Names;
use crate::data::scaling::Affine;
use crate::model::Port;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Schema {
    /// The rules that its files are read by, since a stored run must get the samples that it had.
    /// Edition 0 knew no comments, units or cut lines, and looked only at a file's first rows.
    #[serde(default)]
    pub(super) edition: u8,
    /// Their values fill the inputs in order.
    pub(super) features: Vec<Column>,
    pub(super) labels: Vec<Column>,
    pub(super) missing: Missing,
    /// The `decimal` key.
    pub(super) decimal: Option<Decimal>,
    #[serde(default)]
    pub(super) form: Option<Form>,
    /// The `encoding` key.
    #[serde(default)]
    pub(super) text_encoding: Option<String>,
    #[serde(default)]
    pub(super) markers: Markers,
    pub(super) recording: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) timing: Option<Timing>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) splits_at_blank_lines: bool,
    /// For a forecast, the rows after each window that its label is of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) horizon: Option<usize>,
    pub(super) samples: Samples,
    /// The rows in a sample.
    pub(super) steps: usize,
    pub(super) inputs: Vec<Layout>,
    /// A row of padding before scaling; `None` leaves padding to the loader.
    pub(super) padding: Option<Vec<f32>>,
}

pub const EDITION: u8 = 1;

/// The time columns of a log, and the longest step within a recording.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Timing {
    pub columns: Vec<String>,
    pub max_gap: f64,
}

/// How the training file was saved, which settles what a later file leaves open.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Form {
    pub delimiter: u8,
    pub decimal: Decimal,
    pub has_header: bool,
    pub width: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Missing {
    Error,
    Drop,
    Fill,
    /// Repeats the cell above.
    Hold,
}

impl Missing {
    pub fn named(name: &str) -> Self {
        match name {
            "drop" => Self::Drop,
            "fill" => Self::Fill,
            "hold" => Self::Hold,
            _ => Self::Error,
        }
    }
}

/// What one sample is.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Samples {
    Rows,
    Windows { hop: usize },
    Recordings { pad_after: bool },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub encoding: Encoding,
    /// The categories; a spooled row holds the index of one, or `UNKNOWN`.
    #[serde(default, skip_serializing_if = "Names::is_empty")]
    pub values: Names,
    /// Whether `Aa` is another category than `aa`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub matches_case: bool,
    /// What its numbers have before or after them, such as `%`.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub unit: String,
    /// What a missing cell is spooled as: the mean, or the commonest category.
    pub fill: f32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub date: Option<DatePart>,
}

pub const UNKNOWN: f32 = -1.0;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Encoding {
    Number,
    /// An unknown category is all zeros.
    OneHot,
    /// One of two categories, as 0 or 1.
    Flag,
    /// 0 for its only category, and 1 for all else.
    Abnormal,
    /// The id of an unknown category; the known ones follow it.
    Ids {
        first: usize,
    },
}

impl Column {
    pub fn of_numbers(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            encoding: Encoding::Number,
            values: Names::default(),
            matches_case: false,
            unit: String::new(),
            fill: 0.0,
            date: None,
        }
    }

    pub fn width(&self) -> usize {
        match self.encoding {
            Encoding::OneHot => self.values.len(),
            _ => 1,
        }
    }

    /// What each of its values stands for, as `sex=male` for a category.
    pub fn value_names(&self) -> Vec<String> {
        let named = |value| format!("{}={value}", self.name);
        match self.encoding {
            Encoding::Number | Encoding::Abnormal => vec![self.name.clone()],
            Encoding::Flag if self.values.iter().eq(["0", "1"]) => vec![self.name.clone()],
            Encoding::Flag => self.values.iter().skip(1).map(named).collect(),
            Encoding::OneHot | Encoding::Ids { .. } => self.values.iter().map(named).collect(),
        }
    }
}

pub fn total_width(columns: &[Column]) -> usize {
    columns.iter().map(Column::width).sum()
}

/// Turns a spooled row's cells into `total_width` values.
pub fn expand(columns: &[Column], cells: &[f32], values: &mut [f32]) {
    let mut next = 0;
    for (column, &cell) in columns.iter().zip(cells) {
        match column.encoding {
            Encoding::Number | Encoding::Flag | Encoding::Abnormal => values[next] = cell,
            Encoding::Ids { first } => values[next] = first as f32 + 1.0 + cell,
            Encoding::OneHot => {
                values[next..][..column.width()].fill(0.0);
                if cell != UNKNOWN {
                    values[next + cell as usize] = 1.0;
                }
            }
        }
        next += column.width();
    }
}

/// Where one input takes its share of each row.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    /// Its values of a row start here.
    pub first: usize,
    pub width: usize,
    /// Whether time is the last axis, as `conv1d` wants it, and not the one before.
    pub time_last: bool,
}

impl Layout {
    /// The place in the input of a step's value.
    pub fn place(self, step: usize, value: usize, steps: usize) -> usize {
        if self.time_last {
            value * steps + step
        } else {
            step * self.width + value
        }
    }
}

impl Schema {
    /// Whether its parts agree. One that comes from a file may be damaged.
    pub(super) fn is_sound(&self) -> bool {
        let width = total_width(&self.features);
        let follow = |end: usize, input: &Layout| {
            end.checked_add(input.width).filter(|_| input.first == end)
        };
        let can_fill = |column: &Column| {
            column.encoding == Encoding::Number
                || (0.0..column.values.len() as f32).contains(&column.fill)
        };
        self.inputs.iter().try_fold(0, follow) == Some(width)
            && width.checked_mul(self.steps) > Some(0)
            && (self.samples != Samples::Rows || self.steps == 1)
            && self.padding.as_ref().is_none_or(|row| row.len() == width)
            && self.features.iter().all(can_fill)
            && self
                .features
                .iter()
                .filter_map(|it| it.date)
                .all(|it| it.index < DATE_PARTS.len())
            && self
                .horizon
                .is_none_or(|rows| (1..=i32::MAX as usize).contains(&rows))
    }

    /// The rows after a sample's inputs that hold its label.
    pub(super) fn rows_ahead(&self) -> usize {
        self.horizon
            .filter(|_| !self.labels.is_empty())
            .unwrap_or(0)
    }

    /// For each value of a forecast, the place among a sample's inputs of its column's latest value.
    pub fn last_values(&self) -> Option<Vec<usize>> {
        let columns = self.columns_by_value();
        let place = |label: &Column| {
            let value = columns
                .iter()
                .position(|column| column.name == label.name)?;
            let layout = self.inputs.iter().rfind(|layout| layout.first <= value)?;
            Some(
                layout.first * self.steps
                    + layout.place(self.steps - 1, value - layout.first, self.steps),
            )
        };
        let places: Option<Vec<_>> = self.labels.iter().map(place).collect();
        Some(places?.repeat(self.horizon?))
    }

    /// For each value of a row, its column.
    pub(super) fn columns_by_value(&self) -> Vec<&Column> {
        self.features
            .iter()
            .flat_map(|column| std::iter::repeat_n(column, column.width()))
            .collect()
    }

    /// The least shape, broadcasting against the port's, that has a place for each feature.
    pub fn feature_shape(&self, input: usize, port: &Port) -> [usize; 3] {
        let (
            Layout {
                width, time_last, ..
            },
            [c, h, w],
        ) = (self.inputs[input], port.shape);
        match time_last {
            _ if self.steps == 1 => port.shape,
            _ if width == 1 => [1; 3],
            true if c == width => [c, 1, 1],
            true => [1, h, 1],
            false if w == width => [1, 1, w],
            false => port.shape,
        }
    }

    /// Keeps `affine` off this input's one-hot values and ids.
    pub fn spare_codes(&self, affine: Affine, input: usize, port: &Port) -> Affine {
        let Some(&Layout {
            first,
            width,
            time_last,
        }) = self.inputs.get(input)
        else {
            return affine;
        };
        let columns = self.columns_by_value();
        let is_code = |value: usize| columns[first + value].encoding != Encoding::Number;
        if !(0..width).any(is_code) {
            return affine;
        }
        let value_at = |place: usize| if time_last { place / self.steps } else { place } % width;
        affine.except(port, self.feature_shape(input, port), |place| {
            is_code(value_at(place))
        })
    }

    /// Makes the padding that which these scalings, by input, turn into 0.
    pub fn pad_for(&mut self, scaling: &[Option<Affine>]) {
        if !matches!(self.samples, Samples::Recordings { .. }) || self.padding.is_some() {
            return;
        }
        let mut padding = Vec::new();
        for (input, layout) in self.inputs.iter().enumerate() {
            let mut values = vec![0.0; layout.width * self.steps];
            if let Some(Some(affine)) = scaling.get(input) {
                affine.inverse().apply(&mut values);
            }
            padding
                .extend((0..layout.width).map(|value| values[layout.place(0, value, self.steps)]));
        }
        self.padding = Some(padding);
    }
}
