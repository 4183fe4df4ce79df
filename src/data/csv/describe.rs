//! What an app must do to a table's cells, in words.

use super::schema::{Column, Encoding, Layout, Samples, Schema};

impl Column {
    fn describe(&self) -> String {
        let (name, values) = (&self.name, self.values.to_vec().join(", "));
        match self.encoding {
            Encoding::Number => name.clone(),
            Encoding::OneHot | Encoding::Flag => format!("{name} one-hot ({values})"),
            Encoding::Ids { first } => format!("{name} as an id from {first} (unknown, {values})"),
        }
    }
}

impl Schema {
    pub fn describe_input(&self, input: usize) -> Option<String> {
        let Layout {
            first,
            width,
            time_last,
        } = *self.inputs.get(input)?;
        let mut columns = self.columns_by_value().get(first..first + width)?.to_vec();
        columns.dedup_by_key(|column| &column.name);
        let columns = Vec::from_iter(columns.into_iter().map(Column::describe)).join(", ");
        let (steps, axis) = (self.steps, if time_last { "last" } else { "first" });
        let rows = format!(
            "{steps} rows in time order, with time as the {axis} axis, each of: {columns}."
        );
        Some(match (self.samples, &self.padding) {
            (Samples::Rows, _) => format!("{columns}."),
            (Samples::Recordings { pad_after }, Some(padding)) => {
                let side = if pad_after { "after" } else { "before" };
                let padding = &padding[first..first + width];
                format!("{rows} A shorter recording has rows of {padding:?} {side} it.")
            }
            _ => rows,
        })
    }
}
