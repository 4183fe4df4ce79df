//! One output's scores for a terminal, in about a screen. `--json` and the report have all.

use std::cmp::Reverse;

use super::baseline::Baseline;
use crate::run::measure::OutputScores;
use crate::run::wording::{Table, format_figure};

const MOST_ROWS: usize = 12;
const MOST_MISTAKES: usize = 5;
const WIDEST: usize = 100;

pub fn tables(
    loss: Option<f64>,
    scores: &OutputScores,
    baseline: Option<&Baseline>,
) -> Vec<String> {
    let mut figures = Table::new(&["", "model", baseline.map_or("", |it| it.name)], 1);
    for (name, value) in [
        ("loss", loss),
        ("accuracy", scores.accuracy),
        ("exact_match", scores.exact_match),
        ("f1", scores.f1),
        ("iou", scores.iou),
        ("auc", scores.auc),
        ("threshold", scores.threshold.map(f64::from)),
        ("false_alarm_rate", scores.false_alarm_rate),
        ("mae", scores.mae),
        ("rmse", scores.rmse),
        ("perplexity", scores.perplexity),
    ] {
        if let Some(value) = value {
            let trivial = baseline.and_then(|it| it.figures.get(name)?.as_f64());
            figures.row([
                name.to_owned(),
                format_figure(value),
                trivial.map(format_figure).unwrap_or_default(),
            ]);
        }
    }
    let details = [classes(scores), confusion(scores), columns(scores)];
    [figures.to_string()]
        .into_iter()
        .chain(details.into_iter().flatten())
        .collect()
}

fn classes(scores: &OutputScores) -> Option<String> {
    let (mut table, mut shown) = (
        Table::new(scores.class_columns(), 1),
        Vec::from_iter(&scores.classes),
    );
    let mut rest = String::new();
    if shown.len() > MOST_ROWS {
        shown.sort_by(|a, b| a.recall.unwrap_or(2.0).total_cmp(&b.recall.unwrap_or(2.0)));
        rest = format!(
            "\nThese are the worst of {} classes; --json has all.",
            shown.len()
        );
    }
    for class in shown.iter().take(MOST_ROWS) {
        table.row(scores.class_cells(class));
    }
    (!shown.is_empty()).then(|| format!("{table}{rest}"))
}

/// The matrix if it fits, and else the commonest mistakes.
fn confusion(scores: &OutputScores) -> Option<String> {
    let names = Vec::from_iter(scores.classes.iter().map(|class| class.name.as_str()));
    let (mut matrix, mut mistakes) = (
        Table::new(&[&["true \\ predicted"], &names[..]].concat(), 1),
        Vec::new(),
    );
    for (row, (name, counts)) in names.iter().zip(&scores.confusion).enumerate() {
        matrix.row(
            [name.to_string()]
                .into_iter()
                .chain(counts.iter().map(u64::to_string)),
        );
        let wrong = counts
            .iter()
            .enumerate()
            .filter(|&(column, &count)| column != row && count > 0);
        mistakes.extend(wrong.map(|(column, &count)| (Reverse(count), name, names[column])));
    }
    let matrix = matrix.to_string();
    if (1..=MOST_ROWS).contains(&scores.confusion.len())
        && matrix.lines().all(|line| line.chars().count() <= WIDEST)
    {
        return Some(matrix);
    }
    mistakes.sort();
    let mut table = Table::new(&["true", "predicted", "samples"], 2);
    for (Reverse(count), labelled, predicted) in mistakes.iter().take(MOST_MISTAKES) {
        table.row([
            labelled.to_string(),
            predicted.to_string(),
            count.to_string(),
        ]);
    }
    (!mistakes.is_empty()).then(|| table.to_string())
}

/// Of many, some from the first to the last.
fn columns(scores: &OutputScores) -> Option<String> {
    let (mut table, count) = (
        Table::new(&["column", "mae", "rmse"], 1),
        scores.columns.len(),
    );
    let shown = count.min(MOST_ROWS);
    for row in 0..shown {
        let column = &scores.columns[row * (count - 1) / (shown - 1).max(1)];
        table.row([
            column.name.clone(),
            format_figure(column.mae),
            format_figure(column.rmse),
        ]);
    }
    let rest =
        (shown < count).then(|| format!("\nThese are {shown} of {count} columns; --json has all."));
    (count > 0).then(|| format!("{table}{}", rest.unwrap_or_default()))
}
