//! Guesses for a CSV file.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Result, ensure};

use super::excerpt::Excerpt;
use super::label::{find_labels, guess_task};
use super::roles::{Role, Roles, Structure, may_be_group};
use super::{Guess, Input, Task};
use crate::config::Properties;
use crate::data::csv::{ColumnSurvey, Hints, Sheet, select, survey};
use crate::data::keys::CSV;
use crate::data::{listed, quoted};

/// A text column with more values than this is taken for names or free text.
const MOST_CATEGORIES: usize = 100;
const MOST_CLASSES: usize = 1000;

/// `given` holds the keys that the user has set.
pub fn guess(
    path: &Path,
    label_names: &[String],
    regression: bool,
    given: &Properties,
) -> Result<Guess> {
    let mut hints = Hints::of_keys(given)?;
    hints.expect(label_names.iter().map(String::as_str));
    let mut sheet = Sheet::open(path, &hints)?;
    ensure!(
        sheet.header().len() > 1,
        "{} has one column; cells must be separated by commas, semicolons, tabs, spaces or `|`",
        path.display()
    );
    let excerpt = Excerpt::of(&sheet)?;
    let label_columns = find_labels(&sheet, &excerpt, label_names)?;
    let named = |key| select(&sheet, given, key).map(HashSet::<_>::from_iter);
    let (categories, unwanted, matching_case) = (
        named(CSV.categories)?,
        named(CSV.ignore)?,
        named(CSV.match_case)?,
    );
    let is_label = HashSet::<_>::from_iter(label_columns.iter().copied());
    let count = |sheet: &Sheet| -> Result<_> {
        let survey_of = |column| {
            let name = &sheet.header().names()[column];
            let is_rich = is_label.contains(&column)
                || categories.contains(&column)
                || may_be_group(name, &excerpt.series[column]);
            let most = match sheet.is_numeric(column) {
                _ if is_rich => MOST_CLASSES,
                true => 1,
                false => MOST_CATEGORIES,
            };
            let mut survey = ColumnSurvey::counting(column, most);
            survey.matches_case = matching_case.contains(&column);
            survey
        };
        let mut surveys: Vec<_> = sheet.header().named_columns().map(survey_of).collect();
        Ok((survey(sheet, &mut surveys, &label_columns)?, surveys))
    };
    let ([rows, unlabelled], mut surveys) = count(&sheet)?;
    // As training will, once `missing` is set.
    let has_gaps = unlabelled > 0 || surveys.iter().any(|survey| survey.missing > 0);
    if has_gaps && sheet.expect_gaps() {
        (_, surveys) = count(&sheet)?;
    }
    let is_text = |column| !sheet.is_numeric(column) || categories.contains(&column);
    let name = |column: usize| &sheet.header().names()[column];
    let names =
        |surveys: &[&ColumnSurvey]| Vec::from_iter(surveys.iter().map(|it| name(it.column)));
    let (labels, mut others): (Vec<_>, Vec<_>) =
        surveys.iter().partition(|it| is_label.contains(&it.column));
    others.retain(|survey| !unwanted.contains(&survey.column));
    let (task, description) = guess_task(&sheet, &labels, rows, regression)?;
    let advice = match label_names {
        [] => " That is a guess; --label picks another.",
        _ => "",
    };
    let mut notes = vec![
        format!(
            "{} has {} rows and {} columns.",
            path.display(),
            rows + unlabelled,
            surveys.len()
        ),
        format!(
            "The label is {}: {description}.{advice}",
            listed(&names(&labels))
        ),
    ];
    if unlabelled > 0 {
        notes.push(format!(
            "Rows with no label are skipped: {unlabelled}. `not_missing` makes a class of a word like NA."
        ));
    }

    let roles = Roles {
        sheet: &sheet,
        excerpt: &excerpt,
        labels: &label_columns,
        rows,
    };
    let (roles, structure) = roles.find(&others);
    let (split_columns, split) = split_key(&sheet, structure, &mut notes);
    let mut ignored = Vec::from_iter(surveys.iter().filter(|it| unwanted.contains(&it.column)));
    let (mut numbers, mut texts) = (Vec::new(), Vec::new());
    for (survey, role) in others.into_iter().zip(roles) {
        let column = survey.column;
        let reason = reason_to_ignore(survey, role, is_text(column), rows);
        match reason.filter(|_| !categories.contains(&column)) {
            _ if split_columns.contains(&column) => {}
            Some(reason) => {
                notes.push(format!("{} is left out: {reason}.", quoted(name(column))));
                ignored.push(survey);
            }
            None if is_text(column) => texts.push(survey),
            None => numbers.push(survey),
        }
    }
    let width = numbers.len() + texts.iter().map(|it| it.values.len()).sum::<usize>();
    ensure!(
        width > 0,
        "{} has no column to predict from\n{}\n\
         help: to learn from sentences, name a pretrained model with --from",
        path.display(),
        notes.join("\n")
    );
    let inputs = numbers.iter().chain(&texts).copied();
    let gaps = Vec::from_iter(inputs.filter(|survey| survey.missing > 0));
    for (columns, kind) in [
        (&numbers, "Numbers"),
        (&texts, "Text, one-hot"),
        (&gaps, "With missing cells"),
    ] {
        if !columns.is_empty() {
            notes.push(format!("{kind}: {}.", listed(&names(columns))));
        }
    }
    let merges = texts.iter().chain(&labels).filter_map(|it| it.note(&sheet));
    notes.extend(merges.map(|note| note + "."));

    let mut keys = vec![
        ("type", "csv".to_owned(), ""),
        ("label", patterns(&names(&labels)), "what to predict"),
    ];
    if !ignored.is_empty() {
        let reason = "all other columns are inputs";
        keys.push(("ignore", patterns(&names(&ignored)), reason));
    }
    if !gaps.is_empty() || unlabelled > 0 {
        let reason = "with the mean or the commonest value; `drop` skips such rows";
        keys.push(("missing", "fill".to_owned(), reason));
    }
    let reason = "each column of numbers gets mean 0 and deviation 1";
    keys.push(("standardize", "true".to_owned(), reason));
    if let Task::Numbers(_) = task {
        let reason = "predictions are still in the label's own units";
        keys.push(("standardize_labels", "true".to_owned(), reason));
    }
    keys.extend(split);
    Ok(Guess {
        samples: rows,
        input: Input::Features(width),
        task,
        keys,
        notes,
    })
}

/// The columns that steer the split, and the key that says so.
fn split_key(
    sheet: &Sheet,
    structure: Structure,
    notes: &mut Vec<String>,
) -> (Vec<usize>, Option<(&'static str, String, &'static str)>) {
    let latest = "the latest rows are held out";
    let (key, columns, reason) = match structure {
        Structure::Independent => return (Vec::new(), None),
        Structure::Groups(column) => ("group", vec![column], "none is on both sides of the split"),
        Structure::Timed(columns) => ("time", columns, latest),
        Structure::Ordered => ("ordered", Vec::new(), latest),
    };
    let names = Vec::from_iter(columns.iter().map(|&it| &sheet.header().names()[it]));
    notes.push(match key {
        "group" => format!("Rows of one {} belong together: {reason}.", listed(&names)),
        "time" => format!("This is a log, timed by {}: {reason}.", listed(&names)),
        _ => format!("This is a log, in which a row is much like the next: {reason}."),
    });
    let value = if names.is_empty() {
        "true".to_owned()
    } else {
        patterns(&names)
    };
    (columns, Some((key, value, reason)))
}

fn reason_to_ignore(
    survey: &ColumnSurvey,
    role: Role,
    is_text: bool,
    rows: u64,
) -> Option<&'static str> {
    let distinct = survey.values.len();
    let is_free_text = distinct > MOST_CATEGORIES
        || survey.has_too_many
        || distinct > 10 && 4 * distinct as u64 > rows;
    match role {
        _ if distinct == 0 => Some("it is empty"),
        Role::Time | Role::Date => Some("it holds dates or times"),
        Role::RowNumber | Role::Id => Some("it numbers the rows, or is an id"),
        Role::Person | Role::Recording => {
            Some("it tells whose rows they are, or of which recording")
        }
        Role::Input => {
            (is_text && is_free_text).then_some("its text has too many different values")
        }
    }
}

/// A list of columns for an INI file, with `?` for each letter that means something there.
fn patterns(names: &[&str]) -> String {
    let is_special = |letter: char| letter.is_control() || ",;#|\"'\\".contains(letter);
    Vec::from_iter(names.iter().map(|name| name.replace(is_special, "?"))).join(", ")
}
