//! `report.html`: one page about a run, with no script and no outside file.

mod curves;
mod graph;
mod mistakes;
mod scores;

use std::fmt::{self, Display, Write};

use anyhow::Result;

use super::outcome::Outcome;
use super::start::State;
use crate::model::{LayerSummary, Model, SpeltKey};
use crate::run::measure::Metric;
use crate::run::record::{EpochRecord, History};
use crate::run::wording::format_figure;

/// An unrolled model can have tens of thousands of layers, which no one reads in a browser.
const MOST_LAYERS: usize = 400;

/// Users' text, which stays text inside HTML and SVG.
struct Text<'a>(&'a str);

impl Display for Text<'_> {
    fn fmt(&self, html: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|letter| match letter {
            '&' => html.write_str("&amp;"),
            '<' => html.write_str("&lt;"),
            '>' => html.write_str("&gt;"),
            '"' => html.write_str("&quot;"),
            _ => html.write_char(letter),
        })
    }
}

fn start_page(title: &str, heading: &str) -> String {
    let (title, heading, style) = (Text(title), Text(heading), include_str!("style.css"));
    format!(
        r#"<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
{style}</style></head><body>
<h1>{heading}</h1>
"#
    )
}

/// The curves of several runs together, over `compare`'s table, whose first row is its header.
pub fn render_comparison(runs: &[(&str, &[EpochRecord])], rows: &[Vec<String>]) -> Result<String> {
    let mut html = start_page("Runs compared", "Runs compared");
    writeln!(html, r#"<h2>Curves</h2><div class="row curves">"#)?;
    for metric in [None].into_iter().chain(Metric::ALL.map(Some)) {
        let curves = runs
            .iter()
            .map(|&(name, epochs)| (name, curves::points(epochs, metric)));
        if let Some(chart) = curves::chart(curves)? {
            let title = metric.map_or("training loss".to_owned(), |it| format!("validation {it}"));
            writeln!(html, "<div><h3>{title}</h3>{chart}</div>")?;
        }
    }
    writeln!(html, "</div><h2>Figures, and the settings that differ</h2>")?;
    write_table(
        &mut html,
        "runs",
        &Vec::from_iter(rows[0].iter().map(String::as_str)),
        rows[1..].iter().cloned(),
    )?;
    Ok(html + "</body></html>\n")
}

pub fn render(
    model: &Model,
    state: &State,
    history: &History,
    outcome: &Outcome,
) -> Result<String> {
    let (name, seed) = (
        model.path.file_name().unwrap_or_default().to_string_lossy(),
        state.learner.seed,
    );
    let mut html = start_page(&format!("Training of {name}"), &name);
    writeln!(html, "<p>{}. Seed {seed}.</p>", outcome.summary())?;
    write_headline(&mut html, model, history.train_seconds, outcome)?;
    write_curves(&mut html, &history.epochs)?;
    if let Some(measured) = &outcome.measured {
        let (set, epoch) = (measured.split, measured.epoch);
        writeln!(html, "<h2>Epoch {epoch} on the {set} set</h2>")?;
        for output in &measured.evaluation.outputs {
            scores::write_scores(&mut html, output)?;
        }
        let (set, worst) = &measured.mistakes;
        mistakes::write_mistakes(&mut html, model, &state.metadata.fitted, set, worst)?;
    }
    write_layers(&mut html, &model.layers)?;
    write_settings(&mut html, &model.spelt_out())?;
    html.push_str("</body></html>\n");
    Ok(html)
}

fn write_headline(
    html: &mut String,
    model: &Model,
    seconds: f64,
    outcome: &Outcome,
) -> fmt::Result {
    let mut figures = Vec::new();
    if let Some(measured) = &outcome.measured {
        for (metric, value) in measured.evaluation.metrics() {
            figures.push((format!("{} {metric}", measured.split), format_figure(value)));
        }
    }
    if let Some(best) = outcome.best_epoch {
        figures.push(("best epoch".into(), best.to_string()));
    }
    figures.push(("training time".into(), format!("{seconds:.1} s")));
    figures.push(("parameters".into(), model.parameters().to_string()));
    writeln!(html, r#"<dl class="figures">"#)?;
    for (name, value) in figures {
        writeln!(html, "<div><dt>{name}</dt><dd>{value}</dd></div>")?;
    }
    writeln!(html, "</dl>")
}

fn write_curves(html: &mut String, epochs: &[EpochRecord]) -> Result<()> {
    writeln!(html, r#"<h2>Curves</h2><div class="row curves">"#)?;
    for metric in [Metric::Loss, Metric::Accuracy, Metric::Iou, Metric::Mae] {
        let training = if metric == Metric::Loss {
            curves::points(epochs, None)
        } else {
            Vec::new()
        };
        if let Some(chart) = curves::chart([
            ("training", training),
            ("validation", curves::points(epochs, Some(metric))),
        ])? {
            writeln!(html, "<div><h3>{metric}</h3>{chart}</div>")?;
        }
    }
    Ok(writeln!(html, "</div>")?)
}

fn write_layers(html: &mut String, all: &[LayerSummary]) -> fmt::Result {
    let layers = &all[..all.len().min(MOST_LAYERS)];
    writeln!(html, "<h2>Model</h2>")?;
    if layers.len() < all.len() {
        let count = all.len();
        writeln!(
            html,
            "<p>The first {MOST_LAYERS} of {count} layers; <code>trainer inspect</code> lists all.</p>"
        )?;
    }
    let rows = layers.iter().map(|layer| {
        let shapes = layer.output_shapes.iter();
        let shapes: Vec<_> = shapes.map(|[c, h, w]| format!("{c}:{h}:{w}")).collect();
        [
            layer.name.clone(),
            layer.kind.to_owned(),
            shapes.join(", "),
            layer.parameters.to_string(),
        ]
    });
    writeln!(
        html,
        r#"<div class="row">{}<div>"#,
        graph::LayerGraph(layers)
    )?;
    write_table(
        html,
        "layers",
        &["layer", "type", "output", "parameters"],
        rows,
    )?;
    writeln!(html, "</div></div>")
}

fn write_settings(html: &mut String, settings: &[SpeltKey]) -> fmt::Result {
    writeln!(html, r#"<h2>Settings</h2><div class="settings">"#)?;
    for section in settings
        .chunk_by(|a, b| a.section == b.section)
        .take(MOST_LAYERS)
    {
        writeln!(
            html,
            r#"<section><h3>[{}]</h3><table class="text">"#,
            Text(&section[0].section)
        )?;
        for SpeltKey { key, value, .. } in section {
            writeln!(
                html,
                "<tr><th>{}</th><td>{}</td></tr>",
                Text(key),
                Text(value)
            )?;
        }
        writeln!(html, "</table></section>")?;
    }
    writeln!(html, "</div>")
}

fn write_table(
    html: &mut String,
    class: &str,
    header: &[&str],
    rows: impl Iterator<Item = impl IntoIterator<Item = String>>,
) -> fmt::Result {
    let header = Vec::from_iter(header.iter().map(|it| Text(it).to_string())).join("</th><th>");
    writeln!(
        html,
        r#"<table class="{class}"><thead><tr><th>{header}</th></tr></thead><tbody>"#
    )?;
    for row in rows {
        let cells = Vec::from_iter(row.into_iter().map(|cell| Text(&cell).to_string()));
        writeln!(html, "<tr><td>{}</td></tr>", cells.join("</td><td>"))?;
    }
    writeln!(html, "</tbody></table>")
}
