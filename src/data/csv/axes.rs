//! What augmentation must know of a table's samples.

use super::schema::{Encoding, Schema};

impl Schema {
    /// Whether a sample is several rows in time order.
    pub fn is_series(&self) -> bool {
        self.steps > 1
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
