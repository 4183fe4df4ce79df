//! What augmentation must know of a table's samples.

use super::schema::{Encoding, Schema};

impl Schema {
    /// Whether a sample is several rows in time order.
    pub fn is_series(&self) -> bool {
        self.steps > 1
    }

    /// For each column of the first input, its name and the places of its values in time order.
    pub fn series(&self) -> Vec<(&str, Vec<usize>)> {
        let (layout, columns) = (self.inputs[0], self.columns_by_value());
        let places = |value| {
            Vec::from_iter((0..self.steps).map(|step| layout.place(step, value, self.steps)))
        };
        (0..layout.width)
            .map(|value| (&*columns[value].name, places(value)))
            .collect()
    }

    /// Whether this input holds one-hot values or ids.
    pub fn has_codes(&self, input: usize) -> bool {
        self.inputs.get(input).is_some_and(|layout| {
            let columns = self.columns_by_value();
            let mut own = columns.iter().skip(layout.first).take(layout.width);
            own.any(|column| column.encoding != Encoding::Number)
        })
    }
}
