//! `compare`: runs side by side, with what differs between them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};

use super::measure::Metric;
use super::record::{EpochRecord, Metadata, RunDirectory};
use super::wording::{Table, Worded, format_figure};

use crate::diagnostic::has_extension;

const MOST_DIFFERENCES_SHOWN: usize = 30;
const LONGEST_VALUE: usize = 40;

struct Run {
    /// Those of its best epoch, and of its length.
    figures: Map<String, Value>,
    /// By `section.key`.
    settings: BTreeMap<String, String>,
    epochs: Vec<EpochRecord>,
}

impl Run {
    /// `path` is a run directory, or a model file that stands for its own.
    fn read(path: &Path) -> Result<Self> {
        let directory = match has_extension(path, &["ini"]) {
            true => RunDirectory::new(None, path).latest_run_of(path)?,
            false => RunDirectory::new(Some(path), path),
        };
        let last = directory.last();
        ensure!(
            last.exists(),
            "{} holds no run: there is no last.safetensors in it",
            directory.path.display()
        );
        let metadata = Metadata::read((&last).into())?
            .with_context(|| format!("{} is not of a run", last.display()))?;
        let mut figures = Map::from_iter([
            ("epochs".to_owned(), metadata.epoch.into()),
            ("steps".to_owned(), metadata.steps.into()),
        ]);
        let best = metadata
            .resume
            .as_ref()
            .and_then(|it| it.best)
            .map(|it| it.epoch);
        figures.extend(best.map(|epoch| ("best_epoch".to_owned(), epoch.into())));
        let mut seconds = 0.0;
        let mut shown = metadata.resume.and_then(|it| it.last_epoch);
        directory.for_each_epoch(|record| {
            seconds += record.train_seconds.unwrap_or_default();
            if Some(record.epoch) == best && !record.partial {
                shown = Some(record);
            }
            Ok(())
        })?;
        figures.insert("train_seconds".to_owned(), seconds.into());
        if let Some(record) = shown {
            figures.insert("train_loss".to_owned(), record.train_loss.into());
            figures.extend(record.validation);
        }
        let mut settings = metadata.recipe.unwrap_or_default().facts();
        settings.insert("seed".to_owned(), metadata.seed.to_string());
        Ok(Self {
            figures,
            settings,
            epochs: directory.history()?.epochs,
        })
    }
}

/// With a `page`, it also draws their curves there.
pub fn compare(paths: &[PathBuf], page: Option<&Path>) -> Result<Worded> {
    let runs = paths
        .iter()
        .map(|path| Run::read(path))
        .collect::<Result<Vec<_>>>()?;
    let names = Vec::from_iter(paths.iter().map(|path| path.display().to_string()));
    let values = |key: &str| Vec::from_iter(runs.iter().map(|run| run.settings.get(key)));
    let keys = BTreeSet::from_iter(runs.iter().flat_map(|run| run.settings.keys()));
    let mut differing = Vec::from_iter(
        keys.into_iter()
            .filter(|key| values(key).windows(2).any(|it| it[0] != it[1])),
    );
    // A layer that a run lacks is one difference, which its type shows.
    differing.retain(|key| {
        key.rsplit_once('.').is_none_or(|(section, name)| {
            let kinds = values(&format!("{section}.type"));
            name == "type" || kinds.iter().flatten().count() != 1
        })
    });

    let mut table = Table::new(
        &Vec::from_iter([""].into_iter().chain(names.iter().map(String::as_str))),
        1,
    );
    let others = [
        "train_loss",
        "best_epoch",
        "epochs",
        "steps",
        "train_seconds",
    ]
    .map(str::to_owned);
    for key in Metric::ALL
        .iter()
        .map(|metric| format!("valid_{metric}"))
        .chain(others)
    {
        let cell = |run: &Run| match run.figures.get(&key) {
            Some(figure) if figure.is_f64() => format_figure(figure.as_f64().unwrap_or_default()),
            figure => figure.map_or("-".to_owned(), Value::to_string),
        };
        if runs.iter().any(|run| run.figures.contains_key(&key)) {
            table.row([key.clone()].into_iter().chain(runs.iter().map(cell)));
        }
    }
    table.row([]);
    for key in differing.iter().take(MOST_DIFFERENCES_SHOWN) {
        let cell = |value: Option<&String>| {
            value.map_or("-".to_owned(), |it| {
                it.chars().take(LONGEST_VALUE).collect()
            })
        };
        table.row(
            [key.to_string()]
                .into_iter()
                .chain(values(key).into_iter().map(cell)),
        );
    }
    let mut text = table.to_string();
    match differing.len() {
        0 => text += "\nTheir settings, data and seeds are the same.",
        count if count > MOST_DIFFERENCES_SHOWN => {
            text += &format!("\n{count} settings differ; --json has all.")
        }
        _ => {}
    }
    if differing.iter().any(|key| *key == "validation data") {
        text += "\n\nThey were measured on different samples, so their figures are not alike.";
    }
    if let Some(page) = page {
        draw(
            page,
            &Vec::from_iter(
                names
                    .iter()
                    .zip(&runs)
                    .map(|(name, run)| (&**name, &*run.epochs)),
            ),
            &table,
        )?;
        text += &format!("\n\nWrote {}", page.display());
    }
    let listed = runs.iter().zip(&names).map(|(run, name)| {
        let mut keys = Map::from_iter([("run".to_owned(), json!(name))]);
        keys.extend(run.figures.clone());
        keys
    });
    let differences = Map::from_iter(
        differing
            .iter()
            .map(|key| (key.to_string(), json!(values(key)))),
    );
    Ok(Worded {
        text,
        json: json!({"runs": Vec::from_iter(listed), "differences": differences}),
    })
}

#[cfg(feature = "reports")]
fn draw(page: &Path, runs: &[(&str, &[EpochRecord])], table: &Table) -> Result<()> {
    ensure!(
        has_extension(page, &["html"]),
        "-o names a page, so it ends in .html"
    );
    let html = super::train::render_comparison(runs, &table.rows)?;
    crate::diagnostic::write_atomically(page, |file| Ok(file.write_all(html.as_bytes())?))
}

#[cfg(not(feature = "reports"))]
fn draw(_: &Path, _: &[(&str, &[EpochRecord])], _: &Table) -> Result<()> {
    anyhow::bail!("this build draws no curves; it needs the feature `reports`")
}
