//! Looks at a user's data, and says what task it is and how to read it.

mod excerpt;
mod folder;
mod label;
mod name;
mod roles;
mod table;

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::keys::CSV;
use super::listed;
use crate::config::{Properties, Property};

pub use folder::picture_classes;

/// The share of the samples that is held out for validation.
pub const VALIDATION_SHARE: f64 = 0.2;

/// The keys of a table that a user may have to give before it can be looked at.
pub const READING_KEYS: &[&Property] = &[
    &CSV.encoding.property,
    &CSV.delimiter.property,
    &CSV.decimal.property,
    &CSV.header.property,
    &CSV.missing_values.property,
    &CSV.not_missing.property,
    &CSV.match_case.property,
    &CSV.categories.property,
    &CSV.ignore.property,
];

pub struct Guess {
    pub samples: u64,
    pub input: Input,
    pub task: Task,
    /// The keys of `[train_set]` besides `path` and the split, each with its value and reason.
    pub keys: Vec<(&'static str, String, &'static str)>,
    /// What was found, as sentences.
    pub notes: Vec<String>,
}

#[derive(Clone, Copy)]
pub enum Input {
    Features(usize),
    Image([usize; 3]),
    Sound { length: usize, sample_rate: usize },
}

#[derive(Clone, Copy, PartialEq)]
pub enum Task {
    /// One of this many classes.
    Classes(usize),
    /// This many answers of yes or no.
    Flags(usize),
    Numbers(usize),
}

impl Guess {
    /// `labels` name columns of a table; with `regression`, they are numbers even if few differ.
    /// `given` holds those of `READING_KEYS` that the user has set.
    pub fn of(
        path: &Path,
        labels: &[String],
        regression: bool,
        given: &Properties,
    ) -> Result<Self> {
        let name = path.display();
        let found = path
            .metadata()
            .with_context(|| format!("cannot open {name}"))?;
        if !found.is_dir() {
            return table::guess(path, labels, regression, given);
        }
        ensure!(
            labels.is_empty() && !regression && !READING_KEYS.iter().any(|key| given.is_set(key)),
            "{name} is a folder, whose classes are the folders in it; \
             --label, --regression and the ways to read a table are for CSV files"
        );
        folder::guess(path)
    }
}

/// Classes with their counts, for a note.
pub fn describe_classes(classes: &[(String, u64)]) -> String {
    let names: Vec<_> = classes.iter().map(|(name, _)| name).collect();
    let counts = || classes.iter().map(|&(_, count)| count);
    let [least, most] = [counts().min(), counts().max()].map(Option::unwrap_or_default);
    let sizes = if least == most {
        most.to_string()
    } else {
        format!("{least} to {most}")
    };
    format!(
        "{} classes, of {sizes} samples: {}",
        names.len(),
        listed(&names)
    )
}
