//! Which column of a table is to be predicted, and as what.

use anyhow::{Result, anyhow, bail, ensure};

use super::excerpt::Excerpt;
use super::name::Name;
use super::roles::is_bookkeeping;
use super::{Kind, Request, Task, describe_classes};
use crate::data::csv::{CLASS_COLUMN, ColumnSurvey, Sheet};
use crate::data::quoted;

pub const LABEL_NAMES: &[&str] = &["label", "class", "target", "species", "category", "outcome"];
const ANOMALY_NAMES: &[&str] = &[
    "anomaly",
    "is_anomaly",
    "outlier",
    "is_outlier",
    "fault",
    "label",
    "class",
];
/// A label of whole numbers is taken for classes up to the first count of values, and for a quantity above the second.
const NUMBERED_CLASSES: [usize; 2] = [10, 100];

pub fn find_labels(sheet: &Sheet, excerpt: &Excerpt, request: &Request) -> Result<Vec<usize>> {
    let names = request.labels;
    let (header, path) = (sheet.header(), sheet.path().display());
    let first_of = |names: &[&str]| names.iter().find_map(|name| header.find(name).ok());
    if names.is_empty() && request.kind == Some(Kind::Anomaly) {
        // Folders are told apart only if one of them says that it holds the normal logs.
        let has_normal_folder = sheet
            .classes_of_files()
            .any(|class| class.eq_ignore_ascii_case("normal"));
        return Ok(Vec::from_iter(
            first_of(ANOMALY_NAMES).or(first_of(&[CLASS_COLUMN]).filter(|_| has_normal_folder)),
        ));
    }
    if names.is_empty() {
        let is_forecast = request.kind == Some(Kind::Forecast);
        let usual = first_of(LABEL_NAMES).or(first_of(&[CLASS_COLUMN]).filter(|_| !is_forecast));
        let may_be_label =
            |&column: &usize| !is_bookkeeping(&header.names()[column], &excerpt.series[column]);
        let last = header.named_columns().filter(may_be_label).last();
        return Ok(Vec::from_iter(
            usual.or(last).or(header.named_columns().last()),
        ));
    }
    let mut columns = Vec::new();
    for name in names {
        // A comma separates names, unless it is part of one.
        let parts = if header.select(name).is_ok() {
            vec![name.as_str()]
        } else {
            name.split(',').collect()
        };
        for part in parts {
            columns.extend(
                header
                    .select(part.trim())
                    .map_err(|cause| anyhow!("{path} {cause}"))?,
            );
        }
    }
    Ok(columns)
}

/// Also says what it is, in words.
pub fn guess_task(
    sheet: &Sheet,
    (excerpt, inputs): (&Excerpt, &[usize]),
    labels: &[&ColumnSurvey],
    rows: u64,
    kind: Option<Kind>,
) -> Result<(Task, String)> {
    let regression = kind == Some(Kind::Regress);
    let all_numbers = labels.iter().all(|label| sheet.is_numeric(label.column));
    ensure!(
        all_numbers || !regression,
        "--regression needs a label of numbers, and this one is text"
    );
    let numbers = Ok((
        Task::Numbers(labels.len()),
        "a quantity, so this is a regression".to_owned(),
    ));
    let [label] = labels else {
        if !regression && labels.iter().all(|label| label.values.len() == 2) {
            return Ok((Task::Flags(labels.len()), "each a yes or a no".to_owned()));
        }
        ensure!(
            all_numbers,
            "several labels must be all numbers, or all have two values; pick one with --label"
        );
        return numbers;
    };
    let classes = label.values.to_vec().into_iter().zip(label.counts.clone());
    let classes = Vec::from_iter(classes);
    let name = quoted(&sheet.header().names()[label.column]);
    ensure!(
        classes.len() > 1,
        "the label {name} has {} different values; pick another with --label",
        classes.len()
    );
    let (called, [surely, at_most]) = (Name::new(&name), NUMBERED_CLASSES);
    // A quantity has rare extremes, or rows that change with it by degrees.
    let is_even =
        label.counts.iter().max() <= label.counts.iter().min().map(|least| 4 * least).as_ref();
    let are_few = 3 * classes.len() as u64 <= rows
        && match classes.len() {
            ..=2 => true,
            _ if called.names_a_quantity() => false,
            count => {
                count <= surely
                    || count <= at_most
                        && (called.names_classes()
                            || is_even && !excerpt.is_graded(label.column, inputs))
            }
        };
    let are_whole = classes
        .iter()
        .all(|(value, _)| value.parse::<i64>().is_ok());
    // Under such a name, numbers that count up from 0 or 1 are classes however many they are.
    let counts_up = |first| {
        classes
            .iter()
            .zip(first..)
            .all(|((value, _), number): (_, u32)| *value == number.to_string())
    };
    let are_numbered =
        (counts_up(0) || counts_up(1)) && matches!(&*name.to_lowercase(), "`label`" | "`class`");
    let are_classes = kind == Some(Kind::Classify) || are_whole && are_few || are_numbered;
    if all_numbers && (regression || label.has_too_many && kind.is_none() || !are_classes) {
        let advice = if are_whole && kind.is_none() && !label.has_too_many {
            " (--task classify takes its values as classes)"
        } else {
            ""
        };
        return numbers.map(|(task, description)| (task, description + advice));
    }
    if label.has_too_many || 2 * classes.len() as u64 > rows.max(4) {
        bail!(
            "the label {name} has too many different values to be classes; \
             pick another with --label"
        );
    }
    let advice = if all_numbers && classes.len() > 2 {
        " (--regression takes them as a quantity)"
    } else {
        ""
    };
    Ok((
        Task::Classes(classes.len()),
        describe_classes(&classes) + advice,
    ))
}
