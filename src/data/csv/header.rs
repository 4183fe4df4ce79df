//! Finds columns by the names that users write.

use std::collections::HashMap;

use wildmatch::WildMatch;

use crate::data::{listed, quoted};
use crate::diagnostic::did_you_mean;

#[derive(Clone)]
pub struct Header {
    pub names: Vec<String>,
    /// False if the file has no header, and its columns are numbered from 1.
    pub is_written: bool,
    by_folded_name: HashMap<String, Vec<usize>>,
}

/// `Body Mass`, `body_mass` and `bodyMass` are one name.
pub fn fold_name(name: &str) -> String {
    let letters = name
        .chars()
        .filter(|&letter| !letter.is_whitespace() && !matches!(letter, '_' | '-'));
    letters.flat_map(char::to_lowercase).collect()
}

impl Header {
    pub fn named(cells: &[String]) -> Self {
        let mut names = cells.to_vec();
        // NumPy writes its header as a comment.
        if let Some(name) = names[0].strip_prefix("# ") {
            names[0] = name.to_owned();
        }
        Self::new(names, true)
    }

    pub fn numbered(width: usize) -> Self {
        Self::new(
            (1..=width).map(|number| number.to_string()).collect(),
            false,
        )
    }

    /// Numbered as if the `absent` columns were still among them.
    pub fn numbered_around(width: usize, absent: &[&str]) -> Self {
        let numbers = (1_usize..).map(|number| number.to_string());
        let present = numbers.filter(|name| !absent.contains(&name.as_str()));
        Self::new(present.take(width).collect(), false)
    }

    fn new(names: Vec<String>, is_written: bool) -> Self {
        let mut by_folded_name: HashMap<_, Vec<_>> = HashMap::new();
        for (column, name) in names.iter().enumerate() {
            by_folded_name
                .entry(fold_name(name))
                .or_default()
                .push(column);
        }
        Self {
            names,
            is_written,
            by_folded_name,
        }
    }

    pub fn len(&self) -> usize {
        self.names.len()
    }

    /// The columns that have a name; the others are row numbers or padding.
    pub fn named_columns(&self) -> impl Iterator<Item = usize> {
        (0..self.len()).filter(|&column| !self.names[column].is_empty())
    }

    /// The error continues a sentence that starts with the file's name.
    pub fn find(&self, name: &str) -> Result<usize, String> {
        let alike = self
            .by_folded_name
            .get(&fold_name(name))
            .map_or(&[][..], Vec::as_slice);
        let exact: Vec<_> = alike
            .iter()
            .copied()
            .filter(|&column| self.names[column] == name)
            .collect();
        match (&exact[..], alike) {
            (&[column], _) | (_, &[column]) => Ok(column),
            (_, []) => Err(self.explain_absence(name)),
            _ => Err(format!(
                "has {} columns named {}; rename them",
                alike.len(),
                quoted(name)
            )),
        }
    }

    /// The columns that a name, or a pattern with `*` and `?`, stands for.
    pub fn select(&self, pattern: &str) -> Result<Vec<usize>, String> {
        let same = self.by_folded_name.get(&fold_name(pattern));
        if let Some(columns) = same {
            return Ok(self
                .find(pattern)
                .map_or_else(|_| columns.clone(), |column| vec![column]));
        }
        let matcher = WildMatch::new(&pattern.to_lowercase());
        let matches = |&column: &usize| matcher.matches(&self.names[column].to_lowercase());
        let columns: Vec<_> = self.named_columns().filter(matches).collect();
        if columns.is_empty() {
            Err(self.explain_absence(pattern))
        } else {
            Ok(columns)
        }
    }

    fn explain_absence(&self, name: &str) -> String {
        let absent = format!("has no column {}", quoted(name));
        if !self.is_written {
            return format!(
                "{absent}: it has no header row, so its columns are numbered from 1 to {}",
                self.len()
            );
        }
        let meant = did_you_mean(name, self.names.iter().map(String::as_str));
        let meant = meant.map(|name| format!(" (did you mean {}?)", quoted(name)));
        format!(
            "{absent}{}; its columns are {}",
            meant.unwrap_or_default(),
            listed(&self.names)
        )
    }
}
