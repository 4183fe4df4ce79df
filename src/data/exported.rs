//! What an exported model carries of that which was fitted.

use super::Fitted;

impl Fitted {
    /// What an app must feed this input, before any scaling.
    pub fn describe_input(&self, input: usize) -> Option<String> {
        match (&self.table, &self.media) {
            (Some(_), _) => self.without_scaling().table?.describe_input(input),
            (_, Some(media)) => Some(media.to_string()),
            _ => None,
        }
    }

    /// For an exported model, whose graph does the scaling.
    pub fn without_scaling(&self) -> Self {
        let mut fitted = self.clone();
        // Padding is 0 after scaling, so the table has to know what that is before it.
        if let Some(table) = &mut fitted.table {
            table.pad_for(&self.scaling);
        }
        fitted.scaling.clear();
        fitted
            .outputs
            .values_mut()
            .for_each(|output| output.units = None);
        fitted
    }
}
