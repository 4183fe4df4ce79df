//! Which column of a table is to be predicted, and as what.

use anyhow::{Result, anyhow, bail, ensure};

use super::excerpt::Excerpt;
use super::roles::is_bookkeeping;
use super::{Task, describe_classes};
use crate::data::csv::{ColumnSurvey, Sheet};
use crate::data::quoted;

const LABEL_NAMES: &[&str] = &["label", "class", "target", "species", "category", "outcome"];
/// A label of whole numbers with more values than this is taken for a quantity.
const MOST_NUMBERED_CLASSES: usize = 30;

pub fn find_labels(sheet: &Sheet, excerpt: &Excerpt, names: &[String]) -> Result<Vec<usize>> {
    let (header, path) = (sheet.header(), sheet.path().display());
    if names.is_empty() {
        let usual = LABEL_NAMES.iter().find_map(|name| header.find(name).ok());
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
    labels: &[&ColumnSurvey],
    rows: u64,
    regression: bool,
) -> Result<(Task, String)> {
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
    let are_few = classes.len() <= MOST_NUMBERED_CLASSES && 3 * classes.len() as u64 <= rows;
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
    if all_numbers && (regression || label.has_too_many || !(are_whole && are_few || are_numbered))
    {
        return numbers;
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
