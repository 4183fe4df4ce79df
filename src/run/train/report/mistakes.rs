//! The worst mistakes, each with its picture, its clip or its row.

use std::fmt::Write;

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::Text;
use crate::data::{Fitted, Set};
use crate::model::Model;
use crate::run::measure::{Mistake, largest};
use crate::run::reading::{Meaning, output_form};
use crate::run::wording::format_figure;

const MOST_SIDE: usize = 256;
const MOST_CELLS: usize = 40;
const MOST_VALUES: usize = 6;
const MOST_SAMPLES_OF_SOUND: usize = 160_000;

/// They are mistakes in the model's first label.
pub fn write_mistakes(
    html: &mut String,
    model: &Model,
    fitted: &Fitted,
    set: &Set,
    mistakes: &[Mistake],
) -> Result<()> {
    let Some(label) = model.labels.first().filter(|_| !mistakes.is_empty()) else {
        return Ok(());
    };
    let (input, meaning) = (
        &model.inputs[0],
        output_form(model, &label.port, fitted).meaning,
    );
    writeln!(
        html,
        r#"<h2>Worst mistakes</h2><p>A wrong label often shows up here.</p><div class="mistakes">"#
    )?;
    for mistake in mistakes {
        let (ports, mut output) = (set.sample(mistake.sample)?, mistake.output.clone());
        let (values, labelled) = (&ports[0], &ports[model.inputs.len()]);
        fitted
            .output_affine(&label.port.name)
            .inspect(|units| units.apply(&mut output));
        write!(html, "<figure>")?;
        let [channels, height, width] = input.shape;
        if let Some(rate) = fitted.sample_rate() {
            write!(
                html,
                r#"<audio controls src="{}"></audio>"#,
                clip(&values[..values.len().min(MOST_SAMPLES_OF_SOUND)], rate)
            )?;
        } else if matches!(channels, 1 | 3) && height.min(width) > 1 && !fitted.takes_logs() {
            let range = if fitted.takes_pictures() {
                [0.0, 255.0]
            } else {
                [f32::min, f32::max].map(|pick| values.iter().copied().reduce(pick).unwrap_or(0.0))
            };
            let level = |value: f32| (255.0 * (value - range[0]) / (range[1] - range[0])) as u8;
            write_picture(html, "input", [height, width], |pixel| {
                [0, 1, 2].map(|it| level(values[it % channels * height * width + pixel]))
            })?;
        } else if let Some(cells) = fitted.cells_of_row(&ports[..model.inputs.len()].concat()) {
            write!(html, r#"<table class="text">"#)?;
            for (name, value) in cells.iter().take(MOST_CELLS) {
                write!(
                    html,
                    "<tr><th>{}</th><td>{}</td></tr>",
                    Text(name),
                    Text(value)
                )?;
            }
            write!(html, "</table>")?;
        }
        let verdict = match &meaning {
            Meaning::Mask { classes, sides } => {
                for (name, values) in [("label", labelled), ("answer", &output)] {
                    write_picture(html, name, *sides, |pixel| {
                        class_colour(&values[pixel * classes.len()..][..classes.len()])
                    })?;
                }
                format!(
                    "The picture, its mask and the model's: {:.1}% of the pixels are wrong",
                    100.0 * mistake.size
                )
            }
            _ => format!(
                "Label: {}. Model: {}",
                in_words(&meaning, labelled, false),
                in_words(&meaning, &output, true)
            ),
        };
        writeln!(
            html,
            "<figcaption><strong>{}</strong><br>{}</figcaption></figure>",
            Text(&verdict),
            Text(&set.name(mistake.sample)?)
        )?;
    }
    Ok(writeln!(html, "</div>")?)
}

fn in_words(meaning: &Meaning, values: &[f32], is_answer: bool) -> String {
    let figure = |value: &f32| {
        format_figure((*value).into())
            .trim_end_matches(".0000")
            .to_owned()
    };
    match (meaning, meaning.answer(values)) {
        (Meaning::OneClassOf(classes), Some(class)) if is_answer => {
            let probability = if let [second] = *values {
                second.max(1.0 - second)
            } else {
                values[class]
            };
            format!("{} ({probability:.2})", classes[class])
        }
        (Meaning::OneClassOf(classes), Some(class)) => classes[class].clone(),
        (Meaning::Named(names), _) => {
            let mut named = Vec::from_iter(names.iter().zip(values));
            if named.len() > MOST_VALUES {
                named.sort_by(|a, b| b.1.total_cmp(a.1));
            }
            Vec::from_iter(
                named
                    .iter()
                    .take(MOST_VALUES)
                    .map(|(name, value)| format!("{name} = {}", figure(value))),
            )
            .join(", ")
        }
        _ => Vec::from_iter(values.iter().take(MOST_VALUES).map(figure)).join(", "),
    }
}

/// Grey where the pixel is ignored.
fn class_colour(scores: &[f32]) -> [u8; 3] {
    let class = largest(scores);
    if scores[class] == 0.0 {
        [128; 3]
    } else {
        [237, 153, 67].map(|step: usize| (class * step) as u8)
    }
}

fn write_picture(
    html: &mut String,
    name: &str,
    [height, width]: [usize; 2],
    pixel: impl Fn(usize) -> [u8; 3],
) -> Result<()> {
    let step = height.max(width).div_ceil(MOST_SIDE);
    let places = (0..height).step_by(step).flat_map(|row| {
        (0..width)
            .step_by(step)
            .map(move |column| row * width + column)
    });
    let mut bytes = Vec::new();
    let mut encoder = png::Encoder::new(
        &mut bytes,
        width.div_ceil(step) as u32,
        height.div_ceil(step) as u32,
    );
    encoder.set_color(png::ColorType::Rgb);
    encoder
        .write_header()?
        .write_image_data(&Vec::from_iter(places.flat_map(pixel)))?;
    Ok(write!(
        html,
        r#"<img alt="{name}" src="data:image/png;base64,{}">"#,
        BASE64_STANDARD.encode(bytes)
    )?)
}

/// As a WAV file of 16 bits, in a data URL.
fn clip(samples: &[f32], rate: u32) -> String {
    let length = 2 * samples.len() as u32;
    // The two middle pairs are PCM with one channel, and frames of 2 bytes with 16 bits.
    let format = [16, 0x0001_0001, rate, 2 * rate, 0x0010_0002].map(u32::to_le_bytes);
    let mut bytes = [
        b"RIFF",
        &(36 + length).to_le_bytes()[..],
        b"WAVEfmt ",
        format.as_flattened(),
        b"data",
        &length.to_le_bytes(),
    ]
    .concat();
    bytes.extend(
        samples
            .iter()
            .flat_map(|sample| ((sample * 32768.0) as i16).to_le_bytes()),
    );
    format!("data:audio/wav;base64,{}", BASE64_STANDARD.encode(bytes))
}
