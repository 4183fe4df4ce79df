//! The keys of `[train_set]`, `[valid_set]` and `[test_set]`.

use crate::config::{FilePath, Key, Properties, Property, Section, Word, keys};
use crate::diagnostic::{Diagnostic, Diagnostics};

const TYPES: &[&str] = &["file", "csv", "dir", "text", "idx", "npy", "random"];

keys! { pub EVERY_SET:
    /// The form of the data.
    r#type: Word = Choice(TYPES), required;
    /// Train in a new order each epoch.
    shuffle: bool = Bool, default("true");
    /// Skip an epoch's last, partial batch.
    drop_last: bool = Bool, default("true");
    /// Batches to read ahead.
    buffer_size: usize = Positive, default("1");
    /// Multiplies the inputs.
    scale: Option<f64> = Number;
    /// Subtracted after `scale`; one, or one per channel.
    mean: Vec<f64> = List(&Number);
    /// Divides after `mean`; one, or one per channel.
    std: Vec<f64> = List(&AboveZero);
    /// Give each column or channel mean 0 and deviation 1.
    standardize: Option<bool> = Bool;
    /// Do the same to the labels of a regression.
    standardize_labels: Option<bool> = Bool;
}

keys! { pub TRAINING_SET:
    /// The share of samples held out for validation.
    validation_split: Option<f64> = Fraction;
    /// Hold out the same share of each class.
    stratify: bool = Bool, default("true");
    /// Picks the samples that are held out.
    split_seed: u64 = Count, default("0");
    /// Mirror half of the samples.
    flip: Option<Word> = Choice(&["none", "horizontal", "vertical", "both"]);
    /// Move samples by up to this many rows, columns.
    shift: Vec<usize> = List(&Count);
    /// Turn pictures by up to this many degrees.
rotate: Option<f32> = AboveZero;
    /// Change the brightness, contrast and saturation of pictures by up to this share.
    jitter: Option<f32> = Fraction;
    /// Zoom into a part, at least this share of each side.
    crop: Option<f32> = AboveZero;
    /// Make sound, or each sensor, louder by between these two numbers of decibels.
    gain: Vec<f32> = List(&Number);
    /// Add noise that is between these two numbers of decibels below the sound.
    noise: Vec<f32> = List(&Number);
    /// Recordings of backgrounds, which give half of that noise.
    noise_path: Option<FilePath> = DataPath;
    /// The share of clips that are replaced by silence or noise, which is a class.
    silence: Option<f32> = Fraction;
    /// Turn sensors with the axes x, y and z by up to this many degrees.
    tilt: Option<f32> = AboveZero;
    /// Cut the samples into this many parts, of which `fold` is held out.
    folds: Option<usize> = Between(2, 100);
    /// Which of `folds` is held out, from 1. It overrides any other split.
    fold: Option<usize> = Positive;
}

keys! { pub FILE:
    /// Where the data is.
    path: FilePath = DataPath, required;
    /// Allow a last, incomplete sample.
    ignore_trailing_bytes: bool = Bool, default("false");
}

keys! { pub ARRAYS:
    use FILE.path.property;
    /// The labels: class numbers, or values.
    label_path: Option<FilePath> = DataPath;
}

keys! { pub CSV:
    use FILE.path.property;
    /// The columns to predict.
    label: Vec<Word> = List(&Text);
    /// The input columns, in order; by default all others.
    columns: Vec<Word> = List(&Text);
    /// Columns to leave out.
    ignore: Vec<Word> = List(&Text);
    /// Columns to encode one-hot even if they hold numbers.
    categories: Vec<Word> = List(&Text);
    /// Columns to encode as ids for an embedding layer.
    ids: Vec<Word> = List(&Text);
    /// Columns of dates, which give five numbers each.
    dates: Vec<Word> = List(&Text);
    /// For anomalies, the value of `label` that is none.
    normal: Option<Word> = Text;
    /// What to do about a missing cell.
    missing: Option<Word> = Choice(&["error", "drop", "fill", "hold"]);
    /// Further values that stand for a missing cell, such as -200.
    missing_values: Option<Word> = Text;
    /// Values such as NA that never stand for a missing cell.
    not_missing: Option<Word> = Text;
    /// Columns in which letter case tells categories apart.
    match_case: Vec<Word> = List(&Text);
    /// Columns whose change starts a new recording.
    recording: Vec<Word> = List(&Text);
    /// Rows in each sample.
    window: Option<usize> = Positive;
    /// Rows from one window to the next; by default `window`.
    hop: Option<usize> = Positive;
    /// Predict `label` in this many rows after each window.
    horizon: Option<usize> = Positive;
    /// A longer step in `time` ends a recording; by default five usual steps.
    max_gap: Option<f64> = AboveZero;
    /// Whether a blank line ends a recording.
    split_at_blank_lines: Option<bool> = Bool;
    /// Where a short recording is padded.
    pad: Option<Word> = Choice(&["before", "after"]);
    /// A column whose values are never on both sides of the split.
    group: Option<Word> = Text;
    /// The column that orders a log, or its date and its time of day.
    time: Vec<Word> = List(&Text);
    /// Whether the rows are a log, in the order of time.
    ordered: Option<bool> = Bool;
    /// The values of `group` to hold out.
    validation_groups: Vec<Word> = List(&Text);
    /// How the text is encoded, such as windows-1252; by default UTF-8.
    encoding: Option<Word> = Text;
    /// What separates cells; by default detected.
    delimiter: Option<Word> = Choice(&["comma", "semicolon", "tab", "pipe", "space"]);
    /// The decimal mark; by default detected.
    decimal: Option<Word> = Choice(&["point", "comma"]);
    /// Whether a row names the columns; by default detected.
    header: Option<bool> = Bool;
    /// The sheet of a workbook; by default the largest.
    sheet: Option<Word> = Text;
}

keys! { pub DIR:
    use FILE.path.property;
    /// How an image of other proportions is fitted.
    resize: Option<Word> = Choice(&["stretch", "crop"]);
    /// With resize = crop, the share of the shorter side that is kept.
    crop_share: Option<f64> = AboveZero;
    /// Where a crop starts that cannot be centred: down as in transformers, or even as in timm.
    crop_rounding: Option<Word> = Choice(&["down", "even"]);
    /// How an image is resized, exactly as Pillow does it.
    interpolation: Option<Word> = Choice(&["bilinear", "bicubic"]);
    /// Clips are resampled to this many Hz.
    sample_rate: Option<usize> = Between(100, 384_000);
    /// A table that lists the files with their labels. `path` may also name it, if the files lie beside it.
    label_path: Option<FilePath> = DataPath;
    /// That table's column of file names; by default detected.
    file: Option<Word> = Text;
    use CSV.label.property;
    use CSV.group.property;
    use CSV.missing_values.property;
    use CSV.not_missing.property;
    use CSV.encoding.property;
    use CSV.delimiter.property;
    use CSV.decimal.property;
    use CSV.header.property;
    use CSV.sheet.property;
    /// A folder with a mask for each picture, under the same name.
    mask_path: Option<FilePath> = DataPath;
    /// The value in a mask of the pixels that count for nothing, such as 255 or 0xe0e0c0.
    ignore_value: Option<Word> = Text;
}

keys! { pub TEXT:
    use FILE.path.property;
    /// The column or field that holds the text.
    text: Option<Word> = Text;
    use CSV.label.property;
    use CSV.encoding.property;
    use CSV.delimiter.property;
    use CSV.header.property;
    use CSV.sheet.property;
}

keys! { pub RANDOM:
    /// The least input value.
    min: f32 = Number, default("0");
    /// Input values stay below this.
    max: f32 = Number, default("1");
    /// The size of the set.
    num_samples: usize = Positive, default("512");
}

/// What these keys say is fitted once, on the training set, and holds for the other sets too.
pub const FITTED_KEYS: &[&Property] = &[
    &EVERY_SET.standardize.property,
    &EVERY_SET.standardize_labels.property,
    &CSV.columns.property,
    &CSV.ignore.property,
    &CSV.categories.property,
    &CSV.ids.property,
    &CSV.match_case.property,
    &CSV.recording.property,
    &CSV.window.property,
    &CSV.pad.property,
    &CSV.dates.property,
    &CSV.horizon.property,
    &CSV.max_gap.property,
    &CSV.split_at_blank_lines.property,
    &DIR.resize.property,
    &DIR.crop_share.property,
    &DIR.crop_rounding.property,
    &DIR.interpolation.property,
    &DIR.sample_rate.property,
    &DIR.ignore_value.property,
];

/// Checks a data section against the keys that its `type` takes.
pub fn parse_section(section: &Section, errors: &mut Diagnostics) -> Option<Properties> {
    let mut section = section.clone();
    let kind = section.get("type").map(|entry| entry.value.to_lowercase());
    let mut tables = vec![EVERY_SET.table];
    match kind.as_deref() {
        Some("file") => tables.push(FILE.table),
        Some("idx" | "npy") => tables.push(ARRAYS.table),
        Some("csv") => tables.push(CSV.table),
        Some("text") => tables.push(TEXT.table),
        Some("random") => tables.push(RANDOM.table),
        Some("dir") => {
            tables.push(DIR.table);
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
        tables.push(TRAINING_SET.table);
    }
    let keys = Properties::parse(&section, &tables, errors)?;
    let conflicts = conflicts(&keys);
    let valid = conflicts.is_empty();
    conflicts.into_iter().for_each(|error| errors.push(error));
    valid.then_some(keys)
}

fn conflicts(keys: &Properties) -> Vec<Diagnostic> {
    let mut errors = Vec::new();
    let mut refuse = |key: &Property, condition: bool, message: &str| {
        if keys.is_set(key) && condition {
            errors.push(keys.error(key, format!("`{key}` {message}")));
        }
    };
    let (has_share, trains) = (
        keys.is_set(TRAINING_SET.validation_split),
        keys.name == "train_set",
    );
    for key in [EVERY_SET.mean, EVERY_SET.std] {
        refuse(
            key,
            is_on(keys, EVERY_SET.standardize),
            "has no effect beside `standardize`",
        );
    }
    let (fold, folds) = (keys.get(TRAINING_SET.fold), keys.get(TRAINING_SET.folds));
    refuse(
        TRAINING_SET.fold,
        fold > folds,
        "needs `folds`, and is at most that",
    );
    refuse(
        TRAINING_SET.folds,
        fold.is_none(),
        "needs `fold`; `train --folds` trains on each",
    );
    for key in [TRAINING_SET.gain, TRAINING_SET.noise] {
        let is_range = matches!(keys.get(key)[..], [low, high] if -100.0 <= low && low <= high && high <= 100.0);
        refuse(
            key,
            !is_range,
            "takes two numbers of decibels from -100 to 100, the lower first",
        );
    }
    refuse(
        TRAINING_SET.noise_path,
        !keys.is_set(TRAINING_SET.noise),
        "needs `noise`",
    );
    refuse(
        CSV.horizon,
        trains && !keys.is_set(CSV.window),
        "needs `window`",
    );
    refuse(
        CSV.horizon,
        keys.get(CSV.missing) == Some("fill"),
        "cannot go with `missing = fill`, whose means are partly of the future; write `hold` or `drop`",
    );
    refuse(
        CSV.max_gap,
        trains && !keys.is_set(CSV.time),
        "needs `time`",
    );
    let splits = has_share || keys.is_set(CSV.validation_groups) || fold.is_some();
    refuse(TRAINING_SET.stratify, !splits, "needs `validation_split`");
    refuse(TRAINING_SET.split_seed, !splits, "needs `validation_split`");
    let is_zero = keys.get(EVERY_SET.scale).is_some_and(|it| it as f32 == 0.0);
    refuse(EVERY_SET.scale, is_zero, "must not be 0");
    let (crop, shifts) = (
        keys.get(TRAINING_SET.crop),
        keys.get(TRAINING_SET.shift).len(),
    );
    refuse(
        TRAINING_SET.crop,
        crop > Some(1.0),
        "is a share, so at most 1",
    );
    refuse(
        TRAINING_SET.shift,
        shifts > 2,
        "takes one number, or two for rows and columns",
    );
    refuse(
        DIR.crop_share,
        keys.get(DIR.crop_share)
            .is_some_and(|it| !(0.1..=1.0).contains(&it)),
        "is a share, from 0.1 to 1",
    );
    refuse(
        DIR.crop_share,
        keys.get(DIR.resize) != Some("crop"),
        "needs `resize = crop`",
    );
    refuse(
        TRAINING_SET.rotate,
        keys.get(TRAINING_SET.rotate) > Some(180.0),
        "is in degrees, so at most 180",
    );
    refuse(
        DIR.mask_path,
        keys.is_set(DIR.label_path),
        "cannot go with `label_path`; keep one of them",
    );
    let changes_values = [
        &EVERY_SET.standardize.property,
        TRAINING_SET.flip,
        TRAINING_SET.shift,
        TRAINING_SET.crop,
        TRAINING_SET.rotate,
        TRAINING_SET.jitter,
    ];
    for key in SCALING_KEYS.into_iter().chain(changes_values) {
        refuse(
            key,
            keys.get(EVERY_SET.r#type) == "text",
            "does not apply to text",
        );
    }
    let crossed = keys.try_get(RANDOM.max) < keys.try_get(RANDOM.min);
    refuse(RANDOM.max, crossed, "must not be below `min`");
    refuse(RANDOM.min, crossed, "must not be above `max`");
    refuse(
        CSV.hop,
        trains && !keys.is_set(CSV.window),
        "needs `window`",
    );
    let whole = has_recordings(keys) && !keys.is_set(CSV.window);
    refuse(
        CSV.pad,
        trains && !whole,
        "needs `recording`, without `window`",
    );
    let key = CSV.validation_groups;
    refuse(key, !trains, "belongs in [train_set]");
    refuse(
        key,
        !keys.is_set(CSV.group),
        "needs `group`, the column that holds these values",
    );
    refuse(
        key,
        has_share,
        "replaces `validation_split`; keep one of them",
    );
    errors
}

/// Whether a table's section says what ends a recording.
pub fn has_recordings(keys: &Properties) -> bool {
    keys.is_set(CSV.recording) || keys.is_set(CSV.max_gap) || is_on(keys, CSV.split_at_blank_lines)
}

/// Whether an optional switch is set to true.
pub fn is_on(keys: &Properties, key: &Key<Option<bool>>) -> bool {
    keys.get(key) == Some(true)
}

pub const SCALING_KEYS: [&Property; 3] = [
    &EVERY_SET.scale.property,
    &EVERY_SET.mean.property,
    &EVERY_SET.std.property,
];
