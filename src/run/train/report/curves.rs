//! Line charts of the figures of each epoch.

use anyhow::Result;
use plotters::prelude::*;

use crate::run::measure::Metric;
use crate::run::record::EpochRecord;

const SIZE: (u32, u32) = (520, 270);
const COLOURS: [[u8; 3]; 8] = [
    [37, 99, 235],
    [234, 88, 12],
    [22, 163, 74],
    [147, 51, 234],
    [219, 39, 119],
    [8, 145, 178],
    [161, 98, 7],
    [75, 85, 99],
];
const GRID: RGBColor = RGBColor(0xe5, 0xe7, 0xeb);
const FONT: (&str, u32) = ("sans-serif", 15);
/// Up to this many epochs, each is marked with a dot.
const MOST_DOTS: usize = 40;

struct Curve<'a> {
    name: &'a str,
    colour: RGBColor,
    points: Points,
}

/// Epochs, each with its figure.
type Points = Vec<(usize, f64)>;

/// Of a metric of the validation set, or else of the training loss.
pub fn points(epochs: &[EpochRecord], metric: Option<Metric>) -> Points {
    epochs
        .iter()
        .filter_map(|it| {
            Some((
                it.epoch,
                metric.map_or(Some(it.train_loss), |metric| it.valid(metric))?,
            ))
        })
        .collect()
}

/// An SVG chart, if any curve has points. Each gets the colour of its place among them.
pub fn chart<'a>(curves: impl IntoIterator<Item = (&'a str, Points)>) -> Result<Option<String>> {
    let coloured = curves
        .into_iter()
        .zip(COLOURS.into_iter().cycle())
        .filter(|((_, points), _)| !points.is_empty());
    let curves = Vec::from_iter(coloured.map(|((name, points), [red, green, blue])| Curve {
        name,
        colour: RGBColor(red, green, blue),
        points,
    }));
    let mut svg = String::new();
    (!curves.is_empty())
        .then(|| draw(&curves, &mut svg).map(|()| svg))
        .transpose()
}

fn draw(curves: &[Curve], svg: &mut String) -> Result<()> {
    let points = || curves.iter().flat_map(|curve| &curve.points);
    let last_epoch = points().map(|point| point.0).max().unwrap_or(1);
    let low = points().map(|point| point.1).fold(f64::MAX, f64::min);
    let high = points().map(|point| point.1).fold(f64::MIN, f64::max);
    // A flat curve still needs an axis of some length.
    let margin = (0.05 * (high - low)).max(1e-3 * high.abs()).max(1e-9);

    let area = SVGBackend::with_string(svg, SIZE).into_drawing_area();
    let mut chart = ChartBuilder::on(&area)
        .margin(10)
        .x_label_area_size(36)
        .y_label_area_size(52)
        .build_cartesian_2d(1..last_epoch.max(2), low - margin..high + margin)?;
    chart
        .configure_mesh()
        .max_light_lines(1)
        .light_line_style(TRANSPARENT)
        .bold_line_style(GRID)
        .label_style(FONT)
        .y_labels(7)
        .y_label_formatter(&|value| axis_label(*value))
        .x_desc("epoch")
        .draw()?;
    for curve in curves {
        let style = curve.colour.filled().stroke_width(2);
        let dot = if curve.points.len() <= MOST_DOTS {
            2
        } else {
            0
        };
        let line = LineSeries::new(curve.points.iter().copied(), style).point_size(dot);
        chart
            .draw_series(line)?
            .label(curve.name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 16, y)], style));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::MiddleRight)
        .label_font(FONT)
        .background_style(WHITE.mix(0.8))
        .draw()?;
    Ok(area.present()?)
}

/// Ticks are round numbers, but for the noise of their arithmetic, which an f32 drops.
fn axis_label(value: f64) -> String {
    match value.abs() {
        0.0..1e-12 => "0".to_owned(),
        1e-4..1e6 => (value as f32).to_string(),
        _ => format!("{value:.1e}"),
    }
}
