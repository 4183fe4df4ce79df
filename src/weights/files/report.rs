//! What a file gave a model, when it was not simply everything.

use std::fmt;

use serde::Serialize;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Report {
    /// The model's weights that were read.
    pub loaded: Vec<String>,
    /// The model's weights that keep their initializer's values.
    pub new: Vec<String>,
    /// The file's tensors that no weight took.
    pub unused: Vec<String>,
    pub notes: Vec<String>,
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        writeln!(formatter, "loaded {}", count_and_names(&self.loaded, 4))?;
        writeln!(formatter, "new    {}", count_and_names(&self.new, 12))?;
        write!(formatter, "unused {}", count_and_names(&self.unused, 12))?;
        self.notes
            .iter()
            .try_for_each(|note| write!(formatter, "\n{note}"))
    }
}

fn count_and_names(names: &[String], most: usize) -> String {
    match names.len() {
        0 => "0".to_owned(),
        count => format!("{count}: {}", abridged(names, most)),
    }
}

pub fn abridged(names: &[String], most: usize) -> String {
    match names.split_at_checked(most) {
        Some((first, rest @ [_, _, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}
