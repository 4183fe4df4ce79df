//! Finds columns by the names that users write.

use unicode_normalization::UnicodeNormalization;
use wildmatch::WildMatch;

use super::names::{Lookup, Names};
use crate::data::quoted;
use crate::diagnostic::did_you_mean;

#[derive(Clone)]
pub struct Header {
    by_folded_name: Lookup,
    /// False if the file has no header, and its columns are numbered from 1.
    pub is_written: bool,
    /// The columns that the file has itself.
    own: usize,
}

/// `Body Mass`, `body_mass` and `bodyMass` are one name, in any Unicode form.
pub fn fold_name(name: &str) -> String {
    let letters = name
        .nfc()
        .filter(|&letter| !letter.is_whitespace() && !matches!(letter, '_' | '-'));
    letters.flat_map(char::to_lowercase).collect()
}

impl Header {
    pub fn named<'a>(mut cells: impl Iterator<Item = &'a str>) -> Self {
        // NumPy writes its header as a comment.
        let first = cells
            .next()
            .map(|cell| cell.strip_prefix("# ").unwrap_or(cell));
        Self::new(first.into_iter().chain(cells).collect(), true)
    }

    pub fn numbered(width: usize) -> Self {
        Self::numbered_around(width, &[])
    }

    /// Numbered as if the `absent` columns were still among them.
    pub fn numbered_around(width: usize, absent: &[&str]) -> Self {
        let numbers = (1_usize..).map(|number| number.to_string());
        let present = numbers.filter(|name| !absent.contains(&name.as_str()));
        Self::new(present.take(width).collect(), false)
    }

    fn new(names: Names, is_written: bool) -> Self {
        Self {
            own: names.len(),
            by_folded_name: Lookup::new(names, |name| fold_name(name).into()),
            is_written,
        }
    }

    /// With further columns, which are found only by their names.
    pub fn with(&self, names: &[&str]) -> Self {
        let all = self.names().iter().chain(names.iter().copied());
        Self {
            own: self.own,
            ..Self::new(all.collect(), self.is_written)
        }
    }

    pub fn names(&self) -> &Names {
        &self.by_folded_name.names
    }

    fn alike(&self, name: &str) -> Vec<usize> {
        let mut columns = Vec::from_iter(self.by_folded_name.all(&fold_name(name)));
        columns.sort_unstable();
        columns
    }

    pub fn len(&self) -> usize {
        self.names().len()
    }

    /// The columns that have a name; the others are row numbers or padding.
    pub fn named_columns(&self) -> impl Iterator<Item = usize> {
        (0..self.own).filter(|&column| !self.names()[column].is_empty())
    }

    /// The error continues a sentence that starts with the file's name.
    pub fn find(&self, name: &str) -> Result<usize, String> {
        let alike = self.alike(name);
        let exact: Vec<_> = alike
            .iter()
            .copied()
            .filter(|&column| &self.names()[column] == name)
            .collect();
        match (&exact[..], &alike[..]) {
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
        let alike = self.alike(pattern);
        if !alike.is_empty() {
            return Ok(self.find(pattern).map_or(alike, |column| vec![column]));
        }
        let lower = |name: &str| String::from_iter(name.nfc()).to_lowercase();
        let matcher = WildMatch::new(&lower(pattern));
        let matches = |&column: &usize| matcher.matches(&lower(&self.names()[column]));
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
        let meant = did_you_mean(name, self.names().iter());
        let meant = meant.map(|name| format!(" (did you mean {}?)", quoted(name)));
        format!(
            "{absent}{}; its columns are {}",
            meant.unwrap_or_default(),
            self.names().listed()
        )
    }
}
