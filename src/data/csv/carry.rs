//! Gives a new table the columns, categories and classes that the starting weights know.

use std::collections::HashSet;

use super::header::fold_name;
use super::schema::{Column, Encoding, Layout, Missing, Schema, total_width};
use super::sheet::Sheet;
use super::survey::ColumnSurvey;
use crate::data::carry::{classes, places};

/// The sheet's `columns`, each in the place that its namesake had.
pub fn in_earlier_order(
    sheet: &Sheet,
    columns: Vec<usize>,
    earlier: Option<&[Column]>,
) -> Vec<usize> {
    let (header, earlier) = (sheet.header(), earlier.unwrap_or_default());
    let spelt_here = |name| {
        header
            .find(name)
            .map_or(name, |column| &header.names()[column])
    };
    let mut earlier = Vec::from_iter(earlier.iter().map(|column| spelt_here(&column.name)));
    // A date has several parts.
    earlier.dedup();
    let found = Vec::from_iter(columns.iter().map(|&column| &header.names()[column]));
    match places(&earlier, &found).filter(|_| earlier.len() == found.len()) {
        Some(places) => places
            .into_iter()
            .flatten()
            .map(|index| columns[index])
            .collect(),
        None => columns,
    }
}

impl Schema {
    /// The `fresh` features, with this schema's categories and fill values where they have its names.
    pub(super) fn known_features(&self, sheet: &Sheet, fresh: &[Column]) -> Option<Vec<Column>> {
        let find = |column: &Column| sheet.header().find(&column.name).ok();
        let column = |(known, fresh): (&Column, &Column)| {
            let values = HashSet::<_>::from_iter(known.values.iter());
            let is_related =
                fresh.values.is_empty() || fresh.values.iter().any(|it| values.contains(it));
            // A mean is taken only where it is filled in.
            let has_fill = known.encoding != Encoding::Number || self.missing == Missing::Fill;
            match find(known) == find(fresh) && is_related && has_fill {
                true => Column {
                    unit: fresh.unit.clone(),
                    name: fresh.name.clone(),
                    ..known.clone()
                },
                false => fresh.clone(),
            }
        };
        (self.features.len() == fresh.len())
            .then(|| self.features.iter().zip(fresh).map(column).collect())
    }

    /// Makes the surveys of label columns show this schema's classes, if the outputs still have their size.
    pub(super) fn impose_classes(&self, surveys: &mut [ColumnSurvey], label_size: usize) {
        if self.labels.len() != surveys.len() || total_width(&self.labels) != label_size {
            return;
        }
        for (known, survey) in self.labels.iter().zip(surveys) {
            let [known, found] =
                [&known.values, &survey.values].map(|it| Vec::from_iter(it.iter()));
            if let Some(names) = classes(&known, &found) {
                survey.values = names.into_iter().collect();
            }
        }
    }

    /// For each value that a row gives this input, whether it came from the same column in `earlier`.
    pub fn same_values(&self, earlier: &Self, input: usize) -> Vec<bool> {
        let (own, earlier) = (self.columns_by_value(), earlier.columns_by_value());
        let is_same = |value: usize| {
            earlier.get(value).is_some_and(|it| {
                fold_name(&it.name) == fold_name(&own[value].name)
                    && it.encoding == own[value].encoding
            })
        };
        let Layout { first, width, .. } = self.inputs[input];
        (first..first + width).map(is_same).collect()
    }
}
