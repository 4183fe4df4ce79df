//! Resizes and crops a picture to the very values that a pretrained model saw through Pillow.
//!
//! The `image` crate rounds only once. That moves a deep model's outputs.

use anyhow::{Context, Result};
use image::{DynamicImage, ImageBuffer, Pixel, Primitive};

use super::Framing;

/// Of a weight's fraction.
const BITS: u32 = 22;

/// The first source pixel of one result, and the weights from there on.
type Taps = (usize, Vec<i64>);

/// `image` is grey or RGB, and `size` is a width and a height.
pub fn framed(image: DynamicImage, size: [usize; 2], framing: Framing) -> Result<DynamicImage> {
    let own = [image.width(), image.height()].map(f64::from);
    // The nudge keeps a whole number from being rounded down.
    let whole = |pixels: f64| (pixels + 1e-6).floor();
    let [across, down] =
        [0, 1].map(|axis| whole(size[axis] as f64 / framing.crop_share.unwrap_or(1.0)) / own[axis]);
    let resized = [0, 1].map(|axis| {
        if framing.crop {
            whole(own[axis] * across.max(down))
        } else {
            size[axis] as f64
        }
    });
    // As Pillow 13 chooses. Values are rounded between the two passes.
    let rows_first = own[1] - resized[1] > (2.0 * (own[0] - resized[0])).max(0.0);
    let taps = [0, 1].map(|axis| {
        let margin = (resized[axis] - size[axis] as f64) / 2.0;
        let first = if framing.rounds_to_even {
            margin.round_ties_even()
        } else {
            margin.floor()
        };
        Vec::from_iter((0..size[axis]).map(|pixel| {
            taps_of(
                first + pixel as f64,
                own[axis],
                resized[axis],
                framing.bicubic == Some(true),
            )
        }))
    });
    Ok(match image {
        DynamicImage::ImageLuma8(image) => resampled(&image, &taps, rows_first)?.into(),
        DynamicImage::ImageLuma16(image) => resampled(&image, &taps, rows_first)?.into(),
        DynamicImage::ImageRgb16(image) => resampled(&image, &taps, rows_first)?.into(),
        other => resampled(&other.into_rgb8(), &taps, rows_first)?.into(),
    })
}

fn taps_of(pixel: f64, own: f64, resized: f64, bicubic: bool) -> Taps {
    let scale = own / resized;
    let (centre, spread) = ((pixel + 0.5) * scale, scale.max(1.0));
    let reach = spread * if bicubic { 2.0 } else { 1.0 };
    let sources = (centre - reach + 0.5) as usize..(centre + reach + 0.5).min(own) as usize;
    let weight = |source: usize| match ((source as f64 - centre + 0.5) / spread).abs() {
        distance if !bicubic => (1.0 - distance).max(0.0),
        near @ ..1.0 => (1.5 * near - 2.5) * near * near + 1.0,
        far @ ..2.0 => -0.5 * (((far - 5.0) * far + 8.0) * far - 4.0),
        _ => 0.0,
    };
    let total: f64 = sources.clone().map(weight).sum();
    (
        sources.start,
        sources
            .map(|source| (weight(source) / total * f64::from(1 << BITS)).round() as i64)
            .collect(),
    )
}

fn resampled<P: Pixel>(
    image: &ImageBuffer<P, Vec<P::Subpixel>>,
    [columns, rows]: &[Vec<Taps>; 2],
    rows_first: bool,
) -> Result<ImageBuffer<P, Vec<P::Subpixel>>>
where
    P::Subpixel: Into<i64> + TryFrom<i64>,
{
    let blend = |values: &[P::Subpixel], step: usize, (first, weights): &Taps| {
        let terms = values[first * step..].iter().step_by(step).zip(weights);
        let sum: i64 = terms.map(|(&value, weight)| value.into() * weight).sum();
        ((sum + (1 << (BITS - 1))) >> BITS)
            .max(0)
            .try_into()
            .unwrap_or(P::Subpixel::DEFAULT_MAX_VALUE)
    };
    let channels = usize::from(P::CHANNEL_COUNT);
    // Along an axis whose neighbours are `step` values apart, within runs of `run` values.
    let pass = |values: &[P::Subpixel], run: usize, step: usize, axis: &[Taps]| {
        let mut blended = Vec::new();
        for run in values.chunks(run) {
            for taps in axis {
                blended.extend((0..step).map(|place| blend(&run[place..], step, taps)));
            }
        }
        blended
    };
    let line = channels * image.width() as usize;
    let values = if rows_first {
        pass(
            &pass(image, image.len(), line, rows),
            line,
            channels,
            columns,
        )
    } else {
        let narrowed = pass(image, line, channels, columns);
        pass(&narrowed, narrowed.len(), channels * columns.len(), rows)
    };
    ImageBuffer::from_raw(columns.len() as u32, rows.len() as u32, values)
        .context("internal error: a picture has the wrong size")
}
