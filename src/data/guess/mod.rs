//! Looks at a user's data, and says what task it is and how to read it.

mod excerpt;
mod folder;
mod label;
mod list;
mod log;
mod name;
mod roles;
mod table;

use anyhow::{Context, Result, ensure};

use super::csv::holds_logs;
use super::keys::CSV;
use super::listed;
use super::media::Place;
use crate::config::{Properties, Property, as_value};

/// The share of the samples that is held out for validation.
pub const VALIDATION_SHARE: f64 = 0.2;

/// The keys of a table that a user may have to give before it can be looked at.
pub const READING_KEYS: &[&Property] = &[
    &CSV.encoding.property,
    &CSV.delimiter.property,
    &CSV.decimal.property,
    &CSV.header.property,
    &CSV.sheet.property,
    &CSV.missing_values.property,
    &CSV.not_missing.property,
    &CSV.match_case.property,
    &CSV.categories.property,
    &CSV.ignore.property,
];

/// What a model is to learn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum Kind {
    /// The label's values are classes, however many they are
    Classify,
    /// The label is a quantity, however few values it has
    Regress,
    /// How unlike the normal samples each one is
    Anomaly,
    /// The label's later rows, from the earlier rows
    Forecast,
    /// The class of each pixel, from a folder of images and one of masks
    Segment,
}

/// What the user has said of a table.
pub struct Request<'a> {
    pub labels: &'a [String],
    pub kind: Option<Kind>,
    pub window: Option<usize>,
    /// Only with `Kind::Forecast`.
    pub horizon: Option<usize>,
}

impl Request<'_> {
    /// Whether the table needs no column of answers beside its inputs.
    fn has_no_answers(&self) -> bool {
        matches!(self.kind, Some(Kind::Anomaly | Kind::Forecast))
    }
}

/// A key of `[train_set]`, its value, and the reason for it.
type Key = (&'static str, String, &'static str);

pub struct Guess {
    pub samples: u64,
    pub input: Input,
    pub task: Task,
    /// The keys of `[train_set]` besides its paths and the split.
    pub keys: Vec<Key>,
    /// The class folder that holds recordings of backgrounds.
    pub backgrounds: Option<String>,
    /// What was found, as sentences.
    pub notes: Vec<String>,
}

#[derive(Clone, Copy)]
pub enum Input {
    /// A row's values, and the ramps of a `bins` layer that suit them.
    Features {
        width: usize,
        ramps: usize,
    },
    Series {
        width: usize,
        steps: usize,
    },
    Image([usize; 3]),
    Sound {
        length: usize,
        sample_rate: usize,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub enum Task {
    /// One of this many classes.
    Classes(usize),
    /// This many answers of yes or no.
    Flags(usize),
    Numbers(usize),
    Anomaly,
    /// One of this many classes for each pixel.
    Masks(usize),
    /// It is steady if its level does not drift.
    Forecast {
        horizon: usize,
        columns: usize,
        is_steady: bool,
    },
}

impl Guess {
    /// `given` holds those of `READING_KEYS` that the user has set.
    pub fn of(
        Place { path, masks }: &Place,
        request: &Request,
        given: &Properties,
    ) -> Result<Self> {
        let name = path.display();
        let found = path
            .metadata()
            .with_context(|| format!("cannot open {name}"))?;
        ensure!(
            masks.is_some() || request.kind != Some(Kind::Segment),
            "--task segment needs a folder with the folders `images` and `masks`, and {name} is none"
        );
        if !found.is_dir() || holds_logs(path) {
            return table::guess(path, request, given);
        }
        let is_plain = request.labels.is_empty()
            && request.window.is_none()
            && matches!(request.kind, None | Some(Kind::Classify | Kind::Segment));
        ensure!(
            is_plain && !READING_KEYS.iter().any(|key| given.is_set(key)),
            "{name} is a folder, whose classes are the folders in it; \
             --label, --regression, --task, --window and the ways to read a table are for CSV files"
        );
        match masks
            .as_ref()
            .filter(|_| request.kind != Some(Kind::Classify))
        {
            Some(masks) => folder::guess_masks(path, masks),
            None => folder::guess(path),
        }
    }

    /// Before their input is known.
    fn of_files(samples: u64, task: Task, what: &'static str) -> Self {
        Self {
            samples,
            input: Input::Image([0; 3]),
            task,
            keys: vec![("type", "dir".to_owned(), what)],
            backgrounds: None,
            notes: Vec::new(),
        }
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
