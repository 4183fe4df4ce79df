//! Guesses for a CSV file.

use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};

use super::{Guess, Input, Task, describe_classes};
use crate::data::csv::{ColumnSurvey, Hints, Sheet, survey};
use crate::data::{listed, quoted};

const LABEL_NAMES: &[&str] = &["label", "class", "target", "species", "category", "outcome"];
/// A text column with more values than this is taken for names or free text.
const MOST_CATEGORIES: usize = 100;
/// A label of whole numbers with more values than this is taken for a quantity.
const MOST_NUMBERED_CLASSES: usize = 30;
const MOST_CLASSES: usize = 1000;

pub fn guess(path: &Path, label_names: &[String], regression: bool) -> Result<Guess> {
    let hints = Hints {
        names: label_names.to_vec(),
        ..Hints::default()
    };
    let sheet = Sheet::open(path, &hints)?;
    ensure!(
        sheet.header().len() > 1,
        "{} has one column; cells must be separated by commas, semicolons, tabs or `|`",
        path.display()
    );
    let labels = find_labels(&sheet, label_names)?;
    let survey_of = |column| match (labels.contains(&column), sheet.is_numeric(column)) {
        (true, _) => ColumnSurvey::counting(column, MOST_CLASSES),
        (false, true) => ColumnSurvey::counting(column, 1),
        (false, false) => ColumnSurvey::counting(column, MOST_CATEGORIES),
    };
    let mut surveys: Vec<_> = sheet.header().named_columns().map(survey_of).collect();
    let rows = survey(&sheet, &mut surveys, &[])?;
    let has_gaps = |survey: &&ColumnSurvey| survey.missing > 0;
    let name = |survey: &ColumnSurvey| sheet.header().names[survey.column].as_str();
    let names =
        |surveys: &[&ColumnSurvey]| Vec::from_iter(surveys.iter().map(|survey| name(survey)));

    let mut notes = vec![format!(
        "{} has {rows} rows and {} columns.",
        path.display(),
        surveys.len()
    )];
    let (labels, others): (Vec<_>, Vec<_>) = surveys
        .iter()
        .partition(|survey| labels.contains(&survey.column));
    let (task, description) = guess_task(&sheet, &labels, rows, regression)?;
    let advice = if label_names.is_empty() {
        " That is a guess; --label picks another."
    } else {
        ""
    };
    notes.push(format!(
        "The label is {}: {description}.{advice}",
        listed(&names(&labels))
    ));

    let counters = find_counters(&sheet)?;
    let (mut ignored, mut numbers, mut texts) = (Vec::new(), Vec::new(), Vec::new());
    for survey in others {
        match reason_to_ignore(&sheet, survey, rows, counters[survey.column]) {
            Some(reason) => {
                notes.push(format!("{} is left out: {reason}.", quoted(name(survey))));
                ignored.push(survey);
            }
            None if sheet.is_numeric(survey.column) => numbers.push(survey),
            None => texts.push(survey),
        }
    }
    let width = numbers.len()
        + texts
            .iter()
            .map(|survey| survey.values().len())
            .sum::<usize>();
    ensure!(
        width > 0,
        "{} has no column to predict from\n{}",
        path.display(),
        notes.join("\n")
    );
    let gaps: Vec<_> = [&numbers[..], &texts, &labels]
        .concat()
        .into_iter()
        .filter(has_gaps)
        .collect();
    for (columns, kind) in [
        (&numbers, "Numbers"),
        (&texts, "Text, one-hot"),
        (&gaps, "With missing cells"),
    ] {
        if !columns.is_empty() {
            notes.push(format!("{kind}: {}.", listed(&names(columns))));
        }
    }

    let mut keys = vec![
        ("type", "csv".to_owned(), ""),
        ("label", patterns(&names(&labels)), "what to predict"),
    ];
    if !ignored.is_empty() {
        keys.push((
            "ignore",
            patterns(&names(&ignored)),
            "all other columns are inputs",
        ));
    }
    if !gaps.is_empty() {
        keys.push((
            "missing",
            "fill".to_owned(),
            "with the mean or the commonest value; `drop` skips such rows",
        ));
    }
    keys.push((
        "standardize",
        "true".to_owned(),
        "each column of numbers gets mean 0 and deviation 1",
    ));
    if let Task::Numbers(_) = task {
        keys.push((
            "standardize_labels",
            "true".to_owned(),
            "predictions are still in the label's own units",
        ));
    }
    Ok(Guess {
        samples: rows,
        input: Input::Features(width),
        task,
        keys,
        notes,
    })
}

fn find_labels(sheet: &Sheet, names: &[String]) -> Result<Vec<usize>> {
    let (header, path) = (sheet.header(), sheet.path().display());
    if names.is_empty() {
        let usual = LABEL_NAMES.iter().find_map(|name| header.find(name).ok());
        return Ok(Vec::from_iter(usual.or(header.named_columns().last())));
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

fn guess_task(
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
        if !regression && labels.iter().all(|label| label.values().len() == 2) {
            return Ok((Task::Flags(labels.len()), "each a yes or a no".to_owned()));
        }
        ensure!(
            all_numbers,
            "several labels must be all numbers, or all have two values; pick one with --label"
        );
        return numbers;
    };
    let (classes, name) = (label.counts(), quoted(&sheet.header().names[label.column]));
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

/// By column, whether it goes up by one from each of the first rows to the next.
fn find_counters(sheet: &Sheet) -> Result<Vec<bool>> {
    const LEAST_ROWS: usize = 10;
    const MOST_ROWS: usize = 500;
    let mut sheet = sheet.reopen()?;
    let mut starts = vec![None; sheet.header().len()];
    let mut rows = 0;
    while rows < MOST_ROWS && sheet.advance()? {
        for (column, start) in starts.iter_mut().enumerate() {
            let implied = || {
                sheet
                    .cell(column)
                    .parse::<i128>()
                    .ok()?
                    .checked_sub(rows as i128)
            };
            *start = if rows == 0 {
                implied()
            } else {
                start.filter(|&start| implied() == Some(start))
            };
        }
        rows += 1;
    }
    Ok(starts
        .iter()
        .map(|start| start.is_some() && rows >= LEAST_ROWS)
        .collect())
}

fn reason_to_ignore(
    sheet: &Sheet,
    survey: &ColumnSurvey,
    rows: u64,
    counts_rows: bool,
) -> Option<&'static str> {
    let name = &sheet.header().names[survey.column];
    let last_word = name.rsplit([' ', '_', '-', '.']).next().unwrap_or_default();
    let is_id = last_word.eq_ignore_ascii_case("id")
        || name.ends_with("Id")
        || name.starts_with("Unnamed: ");
    let (distinct, is_text) = (
        survey.values().len() as u64,
        !sheet.is_numeric(survey.column),
    );
    if distinct == 0 {
        Some("it is empty")
    } else if !is_text && (is_id || counts_rows && survey.column == 0 && sheet.header().len() > 2) {
        Some("it numbers the rows, or is an id")
    } else if is_text && (survey.has_too_many || distinct > 10 && 4 * distinct > rows) {
        Some("its text has too many different values")
    } else {
        None
    }
}

/// A list of columns for an INI file, with `?` for each letter that means something there.
fn patterns(names: &[&str]) -> String {
    let is_special = |letter: char| letter.is_control() || ",;#|\"'\\".contains(letter);
    Vec::from_iter(names.iter().map(|name| name.replace(is_special, "?"))).join(", ")
}
