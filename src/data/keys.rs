//! The keys of `[train_set]`, `[valid_set]` and `[test_set]`.

use crate::config::{Kind, Properties, Property, Section, Table};
use crate::diagnostic::{Diagnostic, Diagnostics};

const TYPES: &[&str] = &["file", "csv", "dir", "idx", "npy", "random"];
const NAMES: Kind = Kind::List(&Kind::Text);
const PATH: Property = Property::new("path", Kind::DataPath, "Where the data is.").required();

const EVERY_SET: Table = &[
    Property::new("type", Kind::Choice(TYPES), "The form of the data.").required(),
    Property::new("shuffle", Kind::Bool, "Train in a new order each epoch.").default("true"),
    Property::new(
        "drop_last",
        Kind::Bool,
        "Skip an epoch's last, partial batch.",
    )
    .default("true"),
    Property::new("buffer_size", Kind::Positive, "Batches to read ahead.").default("1"),
    Property::new("scale", Kind::Number, "Multiplies the inputs."),
    Property::new(
        "mean",
        Kind::List(&Kind::Number),
        "Subtracted after `scale`; one, or one per channel.",
    ),
    Property::new(
        "std",
        Kind::List(&Kind::AboveZero),
        "Divides after `mean`; one, or one per channel.",
    ),
    Property::new(
        "standardize",
        Kind::Bool,
        "Give each column or channel mean 0 and deviation 1.",
    ),
    Property::new(
        "standardize_labels",
        Kind::Bool,
        "Do the same to the labels of a regression.",
    ),
];

const TRAINING_SET: Table = &[
    Property::new(
        "validation_split",
        Kind::Fraction,
        "The share of samples held out for validation.",
    ),
    Property::new(
        "stratify",
        Kind::Bool,
        "Hold out the same share of each class.",
    )
    .default("true"),
    Property::new(
        "split_seed",
        Kind::Count,
        "Picks the samples that are held out.",
    )
    .default("0"),
    Property::new(
        "flip",
        Kind::Choice(&["none", "horizontal", "vertical", "both"]),
        "Mirror half of the samples.",
    ),
    Property::new(
        "shift",
        Kind::List(&Kind::Count),
        "Move samples by up to this many rows, columns.",
    ),
    Property::new(
        "crop",
        Kind::AboveZero,
        "Zoom into a part, at least this share of each side.",
    ),
];

const FILE: Table = &[
    PATH,
    Property::new(
        "ignore_trailing_bytes",
        Kind::Bool,
        "Allow a last, incomplete sample.",
    )
    .default("false"),
];

const ARRAYS: Table = &[
    PATH,
    Property::new(
        "label_path",
        Kind::DataPath,
        "The labels: class numbers, or values.",
    ),
];

const CSV: Table = &[
    PATH,
    Property::new("label", NAMES, "The columns to predict."),
    Property::new(
        "columns",
        NAMES,
        "The input columns, in order; by default all others.",
    ),
    Property::new("ignore", NAMES, "Columns to leave out."),
    Property::new(
        "categories",
        NAMES,
        "Columns to encode one-hot even if they hold numbers.",
    ),
    Property::new(
        "ids",
        NAMES,
        "Columns to encode as ids for an embedding layer.",
    ),
    Property::new(
        "missing",
        Kind::Choice(&["error", "drop", "fill"]),
        "What to do about a missing cell.",
    ),
    Property::new(
        "missing_values",
        Kind::Text,
        "Further values that stand for a missing cell, such as -200.",
    ),
    Property::new(
        "not_missing",
        Kind::Text,
        "Values such as NA that never stand for a missing cell.",
    ),
    Property::new(
        "match_case",
        NAMES,
        "Columns in which letter case tells categories apart.",
    ),
    Property::new(
        "recording",
        NAMES,
        "Columns whose change starts a new recording.",
    ),
    Property::new("window", Kind::Positive, "Rows in each sample."),
    Property::new(
        "hop",
        Kind::Positive,
        "Rows from one window to the next; by default `window`.",
    ),
    Property::new(
        "pad",
        Kind::Choice(&["before", "after"]),
        "Where a short recording is padded.",
    ),
    Property::new(
        "group",
        Kind::Text,
        "A column whose values are never on both sides of the split.",
    ),
    Property::new(
        "time",
        NAMES,
        "The column that orders a log, or its date and its time of day.",
    ),
    Property::new(
        "ordered",
        Kind::Bool,
        "Whether the rows are a log, in the order of time.",
    ),
    Property::new(
        "validation_groups",
        NAMES,
        "The values of `group` to hold out.",
    ),
    Property::new(
        "encoding",
        Kind::Text,
        "How the text is encoded, such as windows-1252; by default UTF-8.",
    ),
    Property::new(
        "delimiter",
        Kind::Choice(&["comma", "semicolon", "tab", "pipe", "space"]),
        "What separates cells; by default detected.",
    ),
    Property::new(
        "decimal",
        Kind::Choice(&["point", "comma"]),
        "The decimal mark; by default detected.",
    ),
    Property::new(
        "header",
        Kind::Bool,
        "Whether a row names the columns; by default detected.",
    ),
];

const DIR: Table = &[
    PATH,
    Property::new(
        "resize",
        Kind::Choice(&["stretch", "crop"]),
        "How an image of other proportions is fitted.",
    ),
    Property::new(
        "sample_rate",
        Kind::Between(100, 384_000),
        "Clips are resampled to this many Hz.",
    ),
];

const RANDOM: Table = &[
    Property::new("min", Kind::Number, "The least input value.").default("0"),
    Property::new("max", Kind::Number, "Input values stay below this.").default("1"),
    Property::new("num_samples", Kind::Positive, "The size of the set.").default("512"),
];

/// What these keys say is fitted once, on the training set, and holds for the other sets too.
pub const FITTED_KEYS: &[&str] = &[
    "standardize",
    "standardize_labels",
    "columns",
    "ignore",
    "categories",
    "ids",
    "match_case",
    "recording",
    "window",
    "pad",
    "resize",
    "sample_rate",
];

/// Checks a data section against the keys that its `type` takes.
pub fn parse_section(section: &Section, errors: &mut Diagnostics) -> Option<Properties> {
    let mut section = section.clone();
    let kind = section.get("type").map(|entry| entry.value.to_lowercase());
    let mut tables = vec![EVERY_SET];
    match kind.as_deref() {
        Some("file") => tables.push(FILE),
        Some("idx" | "npy") => tables.push(ARRAYS),
        Some("csv") => tables.push(CSV),
        Some("random") => tables.push(RANDOM),
        Some("dir") => {
            tables.push(DIR);
            // NNTrainer's name for it.
            if section.get("path").is_none()
                && let Some(mut entry) = section.remove("dir_path")
            {
                entry.key = "path".to_owned();
                section.set(entry);
            }
        }
        // The other keys cannot be judged without the type.
        _ => section.entries.retain(|entry| entry.key == "type"),
    }
    if section.name == "train_set" {
        tables.push(TRAINING_SET);
    }
    let keys = Properties::parse(&section, &tables, errors)?;
    let conflicts = conflicts(&keys);
    let valid = conflicts.is_empty();
    conflicts.into_iter().for_each(|error| errors.push(error));
    valid.then_some(keys)
}

fn conflicts(keys: &Properties) -> Vec<Diagnostic> {
    let mut errors = Vec::new();
    let mut refuse = |key, condition: bool, message: &str| {
        if keys.is_set(key) && condition {
            errors.push(keys.error(key, format!("`{key}` {message}")));
        }
    };
    let number = |key| keys.get::<Option<f32>>(key);
    let splits = keys.is_set("validation_split") || keys.is_set("validation_groups");
    for key in ["mean", "std"] {
        refuse(
            key,
            is_on(keys, "standardize"),
            "has no effect beside `standardize`",
        );
    }
    for key in ["stratify", "split_seed"] {
        refuse(key, !splits, "needs `validation_split`");
    }
    refuse("scale", number("scale") == Some(0.0), "must not be 0");
    refuse(
        "crop",
        number("crop") > Some(1.0),
        "is a share, so at most 1",
    );
    let shifts = keys.get::<Vec<usize>>("shift").len();
    refuse(
        "shift",
        shifts > 2,
        "takes one number, or two for rows and columns",
    );
    refuse(
        "max",
        number("max") < number("min"),
        "must not be below `min`",
    );
    refuse(
        "min",
        number("max") < number("min"),
        "must not be above `max`",
    );
    refuse(
        "hop",
        keys.name == "train_set" && !keys.is_set("window"),
        "needs `window`",
    );
    let whole = keys.is_set("recording") && !keys.is_set("window");
    refuse(
        "pad",
        keys.name == "train_set" && !whole,
        "needs `recording`, without `window`",
    );
    let key = "validation_groups";
    refuse(key, keys.name != "train_set", "belongs in [train_set]");
    refuse(
        key,
        !keys.is_set("group"),
        "needs `group`, the column that holds these values",
    );
    refuse(
        key,
        keys.is_set("validation_split"),
        "replaces `validation_split`; keep one of them",
    );
    errors
}

/// Whether an optional switch is set to true.
pub fn is_on(keys: &Properties, key: &str) -> bool {
    keys.get::<Option<bool>>(key) == Some(true)
}
