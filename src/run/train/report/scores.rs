//! The tables of one output's scores.

use std::fmt::{self, Write};

use super::{Text, write_table};
use crate::run::measure::OutputScores;
use crate::run::wording::format_figure;

const MOST_CLASS_ROWS: usize = 1000;

pub fn write_scores(html: &mut String, scores: &OutputScores) -> fmt::Result {
    writeln!(html, r#"<div class="row">"#)?;
    if !scores.confusion.is_empty() {
        writeln!(
            html,
            "<div><h3>Confusion matrix of {}</h3>",
            Text(&scores.output)
        )?;
        write_confusion(html, scores)?;
        writeln!(
            html,
            "<p>Rows are true classes; columns are predictions.</p></div>"
        )?;
    }
    if !scores.classes.is_empty() {
        let rows = scores
            .classes
            .iter()
            .take(MOST_CLASS_ROWS)
            .map(|class| scores.class_cells(class));
        writeln!(html, "<div><h3>Classes of {}</h3>", Text(&scores.output))?;
        write_table(html, "classes", scores.class_columns(), rows)?;
        if scores.classes.len() > MOST_CLASS_ROWS {
            writeln!(
                html,
                "<p>The first {MOST_CLASS_ROWS}; <code>trainer eval --json</code> lists all.</p>"
            )?;
        }
        writeln!(html, "</div>")?;
    }
    if let (Some(mae), Some(rmse)) = (scores.mae, scores.rmse) {
        let columns = scores
            .columns
            .iter()
            .map(|c| (c.name.as_str(), c.mae, c.rmse));
        let rows = columns.chain([("all", mae, rmse)]);
        let rows =
            rows.map(|(name, mae, rmse)| [name.into(), format_figure(mae), format_figure(rmse)]);
        writeln!(html, "<div><h3>Errors of {}</h3>", Text(&scores.output))?;
        write_table(html, "errors", &["column", "MAE", "RMSE"], rows)?;
        writeln!(html, "</div>")?;
    }
    writeln!(html, "</div>")
}

fn write_confusion(html: &mut String, scores: &OutputScores) -> fmt::Result {
    let names = || scores.classes.iter().map(|class| class.name.as_str());
    let is_wide = names().map(|name| name.chars().count()).sum::<usize>() > 48;
    let class = if is_wide {
        "confusion upright"
    } else {
        "confusion"
    };
    write!(html, r#"<table class="{class}"><thead><tr><td></td>"#)?;
    for name in names() {
        write!(html, "<th><span>{}</span></th>", Text(name))?;
    }
    writeln!(html, "</tr></thead><tbody>")?;
    for (labelled, (name, counts)) in names().zip(&scores.confusion).enumerate() {
        write!(html, "<tr><th>{}</th>", Text(name))?;
        let total = counts.iter().sum::<u64>().max(1);
        for (predicted, &count) in counts.iter().enumerate() {
            let colour = if predicted == labelled {
                "37,99,235"
            } else {
                "234,88,12"
            };
            // The root keeps a rare mistake visible.
            let opacity = 0.5 * (count as f64 / total as f64).sqrt();
            write!(
                html,
                r#"<td style="background:rgba({colour},{opacity:.2})">{count}</td>"#
            )?;
        }
        writeln!(html, "</tr>")?;
    }
    writeln!(html, "</tbody></table>")
}
