//! One mask as a file: read as it is stored, or written at its picture's size.

use std::fs::File;
use std::io::{BufReader, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use png::{BitDepth, ColorType, Decoder, Encoder};

use super::masks::{COLOUR, MaskFile, Masks, channels, colour, value_of};
use super::picture;
use crate::ir::Resize;

/// Tells a predicted mask from one that was drawn.
const SIGNATURE: (&str, &str) = ("Software", "trainer predict");

fn open_png(path: &Path) -> Result<png::Reader<BufReader<File>>> {
    Ok(Decoder::new(BufReader::new(File::open(path)?)).read_info()?)
}

/// A value of 16 bits is a class's number, or a grey of 8 bits that was widened.
fn level(value: u16) -> Result<u32> {
    let [high, low] = value.to_be_bytes();
    ensure!(
        high == 0 || high == low,
        "it holds the value {value}; number the classes from 0 to 255"
    );
    Ok(low.into())
}

impl MaskFile {
    pub fn open(path: &Path) -> Result<Self> {
        let image = picture::open_as_stored(path)?;
        let sides = [image.height(), image.width()].map(|it| it as usize);
        // `image` has replaced the indices with their colours.
        if let Some(mut png) = open_png(path)
            .ok()
            .filter(|it| it.info().color_type == ColorType::Indexed)
        {
            let mut bytes = vec![0; png.output_buffer_size().context("it is too large")?];
            let frame = png.next_frame(&mut bytes)?;
            let bits = frame.bit_depth as usize;
            let index = |row: &[u8], column: usize| {
                u32::from(row[column * bits / 8] << (column * bits % 8)) >> (8 - bits)
            };
            let rows = bytes.chunks(frame.line_size).take(frame.height as usize);
            let values = rows
                .flat_map(|row| (0..frame.width as usize).map(move |column| index(row, column)))
                .collect();
            let palette = Some(png.info().palette.as_deref().unwrap_or_default().to_vec());
            return Ok(Self {
                sides: [frame.height, frame.width].map(|it| it as usize),
                values,
                palette,
            });
        }
        let values = match image.as_luma16() {
            Some(numbers) => numbers.iter().map(|&it| level(it)).collect::<Result<_>>()?,
            // What is transparent has not been painted.
            None => image
                .into_rgba8()
                .pixels()
                .map(|&image::Rgba([rgb @ .., alpha])| if alpha == 0 { 0 } else { colour(rgb) })
                .collect(),
        };
        Ok(Self {
            sides,
            values,
            palette: None,
        })
    }
}

impl Masks {
    pub fn is_predicted(path: &Path) -> bool {
        open_png(path).is_ok_and(|it| {
            it.info()
                .uncompressed_latin1_text
                .iter()
                .any(|it| (&*it.keyword, &*it.text) == SIGNATURE)
        })
    }

    /// A PNG in the training masks' own form. `scores` has those of all classes for each pixel at these sides.
    pub fn write(
        &self,
        out: &mut dyn Write,
        picture: &Path,
        (classes, [rows, columns]): (&[String], [usize; 2]),
        scores: &[f32],
    ) -> Result<()> {
        let [height, width] = picture::sides(picture)
            .with_context(|| format!("cannot read {} as a picture", picture.display()))?;
        let values: Vec<_> = classes
            .iter()
            .map(|it| value_of(it))
            .collect::<Option<_>>()
            .context("the model's record of its masks is damaged")?;
        ensure!(!values.is_empty(), "the model has no classes");
        let (kind, depth) = match &self.palette {
            Some(_) => (ColorType::Indexed, 1),
            None if values.iter().any(|&it| it >= COLOUR) => (ColorType::Rgb, 3),
            None => (ColorType::Grayscale, 1),
        };
        let resize = Resize {
            bilinear: true,
            align_corners: false,
            half_pixel: true,
        };
        let across = Vec::from_iter((0..width).map(|column| resize.taps(column, columns, width)));
        let mut bytes = Vec::with_capacity(height * width * depth);
        for (above, below, down) in (0..height).map(|row| resize.taps(row, rows, height)) {
            let [above, below] = [above, below]
                .map(|row| &scores[row * columns * values.len()..][..columns * values.len()]);
            let line = Vec::from_iter(above.iter().zip(below).map(|(a, b)| a + down * (b - a)));
            for &(left, right, share) in &across {
                let score = |class: usize| {
                    (1.0 - share) * line[left * values.len() + class]
                        + share * line[right * values.len() + class]
                };
                let best = (0..values.len())
                    .max_by(|&a, &b| score(a).total_cmp(&score(b)))
                    .unwrap_or(0);
                bytes.extend(&channels(values[best])[..depth]);
            }
        }
        let mut encoder = Encoder::new(out, width as u32, height as u32);
        encoder.set_color(kind);
        encoder.set_depth(BitDepth::Eight);
        self.palette
            .iter()
            .for_each(|it| encoder.set_palette(it.as_flattened()));
        encoder.add_text_chunk(SIGNATURE.0.to_owned(), SIGNATURE.1.to_owned())?;
        let mut writer = encoder.write_header()?;
        writer.write_image_data(&bytes)?;
        Ok(writer.finish()?)
    }
}
