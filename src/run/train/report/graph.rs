//! The model's graph as SVG: one box per layer, top to bottom, and an arc for each skip connection.

use std::collections::HashMap;
use std::fmt::{self, Display};

use super::Text;
use crate::model::LayerSummary;

/// As a row of the table beside it; the first is that table's header.
const ROW: usize = 36;
const BOX_WIDTH: usize = 170;
const BOX_HEIGHT: usize = 22;
const ARC_ROOM: usize = 90;
const LONGEST_LABEL: usize = 24;

pub struct LayerGraph<'a>(pub &'a [LayerSummary]);

impl Display for LayerGraph<'_> {
    fn fmt(&self, svg: &mut fmt::Formatter<'_>) -> fmt::Result {
        let layers = self.0;
        let (width, height) = (ARC_ROOM + BOX_WIDTH + 1, (layers.len() + 1) * ROW);
        writeln!(
            svg,
            r##"<svg class="graph" width="{width}" height="{height}" role="img" aria-label="Graph of the layers">
<marker id="arrow" viewBox="0 0 6 6" refX="6" refY="3" markerWidth="6" markerHeight="6" orient="auto">
<polygon points="0,0 6,3 0,6" fill="#6b7280"/></marker>"##
        )?;
        let names = layers.iter().map(|layer| layer.name.as_str());
        let rows: HashMap<&str, usize> = names.zip(0..).collect();
        for (row, layer) in layers.iter().enumerate() {
            for input in &layer.inputs {
                let source = input
                    .split_once('(')
                    .map_or(input.as_str(), |(name, _)| name);
                if let Some(&from) = rows.get(source) {
                    let path = edge(from, row);
                    writeln!(svg, r#"<path d="{path}" marker-end="url(#arrow)"/>"#)?;
                }
            }
            write_box(svg, row, layer)?;
        }
        writeln!(svg, "</svg>")
    }
}

fn middle_of(row: usize) -> usize {
    (row + 1) * ROW + ROW / 2
}

fn edge(from: usize, to: usize) -> String {
    let (start, end) = (middle_of(from), middle_of(to));
    if to == from + 1 {
        let x = ARC_ROOM + BOX_WIDTH / 2;
        return format!("M{x},{} V{}", start + BOX_HEIGHT / 2, end - BOX_HEIGHT / 2);
    }
    // Longer arcs swing wider, so that they enclose the shorter ones.
    let x = ARC_ROOM.saturating_sub(16 + 8 * from.abs_diff(to));
    format!("M{ARC_ROOM},{start} C{x},{start} {x},{end} {ARC_ROOM},{end}")
}

fn write_box(svg: &mut fmt::Formatter<'_>, row: usize, layer: &LayerSummary) -> fmt::Result {
    let class = if layer.parameters > 0 {
        "weighted"
    } else {
        "plain"
    };
    let (x, y) = (ARC_ROOM + BOX_WIDTH / 2, middle_of(row));
    let top = y - BOX_HEIGHT / 2;
    let mut label: String = layer.name.chars().take(LONGEST_LABEL).collect();
    if label.len() < layer.name.len() {
        label.push('…');
    }
    writeln!(
        svg,
        r#"<g class="{class}"><rect x="{ARC_ROOM}" y="{top}" width="{BOX_WIDTH}" height="{BOX_HEIGHT}" rx="5"/><text x="{x}" y="{y}">{}</text></g>"#,
        Text(&label)
    )
}
