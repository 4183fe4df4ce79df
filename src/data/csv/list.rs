//! A table that lists pictures or clips with their labels.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::cell::{category_key, fold_word};
use super::coder::Coder;
use super::fit::select;
use super::hints::Hints;
use super::labels::fit_labels;
use super::schema::{Column, expand, total_width};
use super::sheet::Sheet;
use super::survey::{ColumnSurvey, survey};
use crate::config::Properties;
use crate::data::fitted::Fitted;
use crate::data::keys::{CSV, DIR};
use crate::data::media::{Finder, Listing, folder_of_list, is_media};
use crate::data::ports::{Ports, Target, describe};
use crate::data::storage::{Spool, Storage};
use crate::data::{listed, quoted};

const MOST_VALUES: usize = 100_000;

/// What training has found of such a table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ListForm {
    file: String,
    labels: Vec<Column>,
    /// If set, the one column lists any of its values, with these letters between them.
    separators: Option<String>,
}

pub struct List {
    pub files: Listing,
    /// The label's floats for each.
    pub labels: Storage,
    /// A hash for each, if there is a `group`.
    pub groups: Option<Storage>,
}

/// The column whose first cells all name files that exist.
pub fn file_column(sheet: &Sheet, folder: Option<&Path>) -> Result<Option<usize>> {
    const ROWS: usize = 10;
    let (mut rows, mut finder) = (sheet.reopen()?, Finder::new(sheet.path(), folder));
    let (mut columns, has_folder) = (
        Vec::from_iter(sheet.header().named_columns()),
        folder.is_some() || folder_of_list(sheet.path()).is_some(),
    );
    let mut found = vec![0; sheet.header().len()];
    let mut count = 0;
    while count < ROWS && rows.advance()? {
        count += 1;
        // A name with no extension is an id, which comes early.
        columns.retain(|&column| is_media(rows.cell(column).as_ref()) || has_folder && column < 2);
        columns
            .iter()
            .filter(|&&column| finder.find(rows.cell(column)).is_ok())
            .for_each(|&column| found[column] += 1);
    }
    // One that is missing is reported with its line, when all are read.
    Ok(columns
        .into_iter()
        .find(|&column| 5 * found[column] > 4 * count.min(ROWS - 1)))
}

/// The letters between the tags in a column's cells, and the tags, if it holds such lists. Its `values` are surveyed.
pub fn tags_of(name: &str, survey: &ColumnSurvey) -> Option<(&'static str, Vec<String>)> {
    let name = name.to_lowercase();
    let is_plural = name.ends_with('s')
        && !["ss", "us", "is", "species"]
            .iter()
            .any(|it| name.ends_with(it));
    let is_marked = survey.values.iter().any(|it| it.contains([';', '|']));
    [";|,", " "].into_iter().find_map(|separators| {
        let mut counts = BTreeMap::<_, (&str, usize)>::new();
        for tag in survey.values.iter().flat_map(|cell| tags(cell, separators)) {
            counts.entry(fold_word(tag)).or_insert((tag, 0)).1 += 1;
        }
        // The words of a class's name do not come again in other cells.
        let recur = 2 * counts.values().filter(|it| it.1 > 1).count() >= counts.len();
        let is_list = survey
            .values
            .iter()
            .any(|cell| tags(cell, separators).nth(1).is_some());
        (is_list
            && (recur || is_marked || name.ends_with("tags"))
            && (separators != " " || is_plural))
            .then(|| {
                (
                    separators,
                    counts.into_values().map(|it| it.0.to_owned()).collect(),
                )
            })
    })
}

fn tags<'a>(cell: &'a str, separators: &'a str) -> impl Iterator<Item = &'a str> {
    let tags = cell
        .split(|it| separators.contains(it))
        .map(|it| it.trim_matches([' ', '[', ']', '\'', '"']));
    tags.filter(|it| !it.is_empty())
}

impl ListForm {
    /// The files that a table of this form lists, whatever its labels.
    pub fn files_in(&self, table: &Path) -> Result<Vec<PathBuf>> {
        let mut hints = Hints::default();
        hints.expect(std::iter::once(&*self.file));
        let (mut sheet, mut finder) = (Sheet::open(table, &hints)?, Finder::new(table, None));
        let (column, mut files) = (column_named(&sheet, &self.file)?, Vec::new());
        while sheet.advance()? {
            let found = finder.find(sheet.cell(column));
            files.push(found.map_err(|cause| sheet.error(column, cause))?);
        }
        ensure!(!files.is_empty(), "{} lists no file", table.display());
        Ok(files)
    }
}

fn column_named(sheet: &Sheet, name: &str) -> Result<usize> {
    let found = sheet.header().find(name);
    found.map_err(|cause| anyhow::anyhow!("{} {cause}", sheet.path().display()))
}

impl List {
    pub fn open(
        table: &Path,
        folder: Option<&Path>,
        keys: &Properties,
        ports: &Ports,
        fitted: &mut Fitted,
    ) -> Result<Self> {
        let mut hints = Hints::of_keys(keys)?;
        hints.expect(
            keys.get(DIR.file)
                .into_iter()
                .chain(fitted.list.iter().map(|it| &*it.file)),
        );
        let mut sheet = Sheet::open(table, &hints)?;
        let form = fitted
            .list
            .clone()
            .map_or_else(|| fit(&sheet, folder, keys, ports, fitted), Ok)?;
        let find = |name: &str| column_named(&sheet, name);
        let file = select(&sheet, keys, DIR.file)?
            .pop()
            .map_or_else(|| find(&form.file), Ok)?;
        let labels = if ports.labels.is_empty() {
            &[][..]
        } else {
            &form.labels
        };
        let coders = labels
            .iter()
            .map(|column| Coder::new(&sheet, column, find(&column.name)?, true));
        let mut coders = coders.collect::<Result<Vec<_>>>()?;
        ensure!(
            total_width(labels) == ports.label_size(),
            "the weights were trained on other labels than {}",
            ports.describe_labels()
        );
        let (group, mut finder) = (
            select(&sheet, keys, CSV.group)?.pop(),
            Finder::new(table, folder),
        );
        let (mut values, mut groups, mut label, mut unlabelled) =
            (Spool::new(), Spool::new(), vec![0.0; ports.label_size()], 0);
        let files = Listing::collect(|add| {
            while sheet.advance()? {
                label.fill(0.0);
                if let (Some(separators), [coder]) = (&form.separators, &mut coders[..]) {
                    for tag in tags(sheet.value(coder.position).unwrap_or_default(), separators) {
                        label[coder.code(&sheet, tag)? as usize] = 1.0;
                    }
                } else {
                    let cells = coders.iter_mut().map(|coder| {
                        sheet
                            .value(coder.position)
                            .map(|cell| coder.code(&sheet, cell))
                            .transpose()
                    });
                    let Some(cells) = cells.collect::<Result<Option<Vec<_>>>>()? else {
                        unlabelled += 1;
                        continue;
                    };
                    expand(labels, &cells, &mut label);
                }
                add(&finder
                    .find(sheet.cell(file))
                    .map_err(|cause| sheet.error(file, cause))?)?;
                values.push(&label)?;
                groups.push(
                    group
                        .map(|it| {
                            xxhash_rust::xxh3::xxh3_64(
                                category_key(sheet.cell(it), sheet.decimal()).as_bytes(),
                            )
                        })
                        .as_slice(),
                )?;
            }
            Ok(())
        })?;
        ensure!(
            files.len() > 0,
            "{} lists no file with a label",
            table.display()
        );
        sheet.report_skipped();
        if unlabelled > 0 {
            tracing::warn!(
                "{}: rows with no label are skipped: {unlabelled}",
                table.display()
            );
        }
        fitted.list = Some(form.clone());
        Ok(Self {
            files,
            labels: values.finish()?,
            groups: group.map(|_| groups.finish()).transpose()?,
        })
    }
}

fn fit(
    sheet: &Sheet,
    folder: Option<&Path>,
    keys: &Properties,
    ports: &Ports,
    fitted: &mut Fitted,
) -> Result<ListForm> {
    let (names, path) = (sheet.header().names(), sheet.path().display());
    let file = select(sheet, keys, DIR.file)?
        .pop()
        .map_or_else(|| file_column(sheet, folder), |it| Ok(Some(it)))?;
    let file = file.with_context(|| format!("no column of {path} names files that exist; name it with `file`, and their folder with `path`"))?;
    let (columns, mut form) = (
        select(sheet, keys, CSV.label)?,
        ListForm {
            file: names[file].to_owned(),
            labels: Vec::new(),
            separators: None,
        },
    );
    if ports.labels.is_empty() {
        return Ok(form);
    }
    if columns.is_empty() {
        bail!(
            keys.error(
                CSV.label,
                format!("[{}] needs `label`, the column to predict", keys.name)
            )
            .help(format!("the columns are {}", names.listed()))
        );
    }
    let mut surveys = Vec::from_iter(
        columns
            .iter()
            .map(|&it| ColumnSurvey::counting(it, MOST_VALUES)),
    );
    survey(sheet, &mut surveys, &[])?;
    if let ([(port, Target::Flags)], [only]) = (&ports.labels[..], &surveys[..])
        && port.size() > 1
    {
        let name = &names[only.column];
        let single = || {
            (
                ";|,",
                Vec::from_iter(BTreeSet::from_iter(
                    only.values
                        .iter()
                        .flat_map(|it| tags(it, ";|,"))
                        .map(str::to_owned),
                )),
            )
        };
        let found = tags_of(name, only)
            .or_else(|| tags_of("tags", only))
            .filter(|it| it.1.len() == port.size());
        let (separators, tags) = found.unwrap_or_else(single);
        ensure!(
            tags.len() == port.size(),
            "the label {} has {} tags ({}), which does not fit the output {}",
            quoted(name),
            tags.len(),
            listed(&tags),
            describe(port)
        );
        form.labels = vec![Column {
            encoding: super::schema::Encoding::OneHot,
            values: tags.iter().collect(),
            ..Column::of_numbers(name)
        }];
        (form.separators, fitted.output_mut(&port.name).value_names) =
            (Some(separators.to_owned()), Some(tags));
        return Ok(form);
    }
    form.labels = fit_labels(sheet, keys, ports, &surveys, fitted)?;
    Ok(form)
}
