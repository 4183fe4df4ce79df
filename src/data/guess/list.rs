//! Guesses for a table that lists pictures or clips.

use anyhow::{Result, ensure};

use super::excerpt::Excerpt;
use super::folder::guess_input;
use super::label::{LABEL_NAMES, find_labels, guess_task};
use super::name::Name;
use super::roles::LEAST_GROUPS;
use super::table::patterns;
use super::{Guess, Kind, Request, Task};
use crate::data::csv::{ColumnSurvey, Sheet, survey, tags_of};
use crate::data::media::{Finder, Listing};
use crate::data::{listed, quoted};

const MOST_VALUES: usize = 100_000;

/// `file` is the column that names them.
pub fn guess(sheet: &Sheet, file: usize, request: &Request) -> Result<Guess> {
    let (path, header, excerpt) = (sheet.path().display(), sheet.header(), Excerpt::of(sheet)?);
    ensure!(
        !request.has_no_answers() && request.window.is_none(),
        "{path} lists files, from which only classes and quantities are learnt"
    );
    let name = |column: usize| &header.names()[column];
    let mut surveys = Vec::from_iter(
        header
            .named_columns()
            .filter(|&it| it != file)
            .map(|it| ColumnSurvey::counting(it, MOST_VALUES)),
    );
    ensure!(
        !surveys.is_empty(),
        "{path} lists files, and has no column of labels"
    );
    let [rows, _] = survey(sheet, &mut surveys, &[])?;
    let is_group = |it: &&ColumnSurvey| {
        Name::new(name(it.column)).is_a_person()
            && (LEAST_GROUPS..rows as usize).contains(&it.values.len())
    };
    let mut columns = find_labels(sheet, &excerpt, request)?;
    if request.labels.is_empty() && !LABEL_NAMES.iter().any(|it| header.find(it).is_ok()) {
        let others = Vec::from_iter(surveys.iter().filter(|it| !is_group(it)));
        // A column of yes or no for each thing that may be in a picture.
        let flags = Vec::from_iter(
            others
                .iter()
                .filter(|it| it.values.len() == 2 && sheet.is_numeric(it.column))
                .map(|it| it.column),
        );
        columns = if flags.len() > 1 {
            flags
        } else {
            Vec::from_iter(
                others
                    .last()
                    .map(|it| it.column)
                    .or(surveys.last().map(|it| it.column)),
            )
        };
    }
    let labels = Vec::from_iter(
        columns
            .iter()
            .filter_map(|&column| surveys.iter().find(|it| it.column == column)),
    );
    ensure!(
        labels.len() == columns.len(),
        "{} names the files, so it is no label",
        quoted(name(file))
    );
    let (task, description) = match &labels[..] {
        [only] if request.kind != Some(Kind::Classify) && !sheet.is_numeric(only.column) => {
            tags_of(name(only.column), only)
        }
        _ => None,
    }
    .map_or_else(
        || guess_task(sheet, (&excerpt, &[]), &labels, rows, request.kind),
        |(_, tags)| Ok((Task::Flags(tags.len()), format!("any of {}", listed(&tags)))),
    )?;
    let names = Vec::from_iter(columns.iter().map(|&it| name(it)));
    let advice = if request.labels.is_empty() {
        " That is a guess; --label picks another."
    } else {
        ""
    };
    let mut guess = Guess::of_files(rows, task, "the files that this table lists");
    guess.notes = vec![
        format!("{path} lists {rows} files in {}.", quoted(name(file))),
        format!("The label is {}: {description}.{advice}", listed(&names)),
    ];
    guess.keys.extend([
        ("file", patterns(&[name(file)]), "names each one"),
        ("label", patterns(&names), "what to predict"),
    ]);
    if let Task::Numbers(_) = task {
        guess.keys.push((
            "standardize_labels",
            "true".to_owned(),
            "predictions are still in the label's own units",
        ));
    }
    if let Some(group) = surveys
        .iter()
        .filter(|it| !columns.contains(&it.column))
        .find(is_group)
    {
        guess.keys.push((
            "group",
            patterns(&[name(group.column)]),
            "none is on both sides of the split",
        ));
        guess.notes.push(format!(
            "Files of one {} belong together: none is on both sides of the split.",
            quoted(name(group.column))
        ));
    }
    let (mut rows, mut finder) = (sheet.reopen()?, Finder::new(sheet.path(), None));
    let files = Listing::collect(|add| {
        while rows.advance()? {
            finder.find(rows.cell(file)).map_or(Ok(()), |it| add(&it))?;
        }
        Ok(())
    })?;
    guess_input(&files, &mut guess)?;
    Ok(guess)
}
