//! One picture as planes of 8 or 16 bits at the model's size.

use std::fs;
use std::io::Cursor;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use image::imageops::FilterType;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader};
use xxhash_rust::xxh3::Xxh3;

use super::{Framing, Picture, WIDENING, pillow, unread};
use crate::data::arrays::to_planes;
use crate::data::storage::first_bytes;

const MOST_PIXELS: u64 = 128_000_000;

fn has_16_bits(image: &DynamicImage) -> bool {
    image.color().bytes_per_pixel() > image.color().channel_count()
}

fn header(path: &Path) -> Result<impl ImageDecoder> {
    Ok(ImageReader::open(path)?
        .with_guessed_format()?
        .into_decoder()?)
}

/// Whether it has more than 8 bits a value.
pub fn is_deep(path: &Path) -> bool {
    let may_be = first_bytes(path, 1).is_ok_and(|it| matches!(it[..], [0x89 | b'I' | b'M']));
    may_be
        && header(path)
            .is_ok_and(|it| it.color_type().bytes_per_pixel() > it.color_type().channel_count())
}

/// Its height and width when it is upright.
pub fn sides(path: &Path) -> Result<[usize; 2]> {
    let mut decoder = header(path)?;
    let (width, height) = decoder.dimensions();
    let is_turned = decoder.orientation()?.to_exif() > 4;
    Ok(if is_turned {
        [width, height]
    } else {
        [height, width]
    }
    .map(|it| it as usize))
}

fn with_advice(error: ImageError) -> anyhow::Error {
    match error {
        ImageError::Unsupported(form) => {
            anyhow!("{form}; save it as grey or RGB, with 8 or 16 bits")
        }
        other => other.into(),
    }
}

/// Upright; of an animation, the first frame.
pub fn open_as_stored(path: &Path) -> Result<DynamicImage> {
    let bytes = fs::read(path)?;
    ensure!(!bytes.is_empty(), "it is empty");
    unread::check_content(&bytes)?;
    let format = image::guess_format(&bytes)?;
    // The JPEG decoder would fill in the missing part with grey.
    ensure!(
        format != ImageFormat::Jpeg || is_whole_jpeg(&bytes),
        "it is truncated"
    );
    let mut decoder = ImageReader::with_format(Cursor::new(&bytes), format)
        .into_decoder()
        .map_err(with_advice)?;
    let (width, height) = decoder.dimensions();
    ensure!(
        (1..=MOST_PIXELS).contains(&(u64::from(width) * u64::from(height))),
        "it is {width}x{height}, and an image may have 1 to {MOST_PIXELS} pixels"
    );
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder).map_err(with_advice)?;
    image.apply_orientation(orientation);
    Ok(match image {
        DynamicImage::ImageRgb32F(_) | DynamicImage::ImageRgba32F(_) => image.into_rgba16().into(),
        whole_numbers => whole_numbers,
    })
}

/// The image as a viewer shows it: upright, and on white where it is transparent. That leaves 8
/// bits, unless it is `deep`.
fn open(path: &Path, deep: bool) -> Result<DynamicImage> {
    let image = open_as_stored(path)?;
    if !image.has_alpha() {
        return Ok(image);
    }
    if deep && has_16_bits(&image) {
        let mut image = image.into_rgba16();
        for [colours @ .., alpha] in image.pixels_mut().map(|pixel| &mut pixel.0) {
            for colour in colours {
                *colour = 65535 - (u32::from(65535 - *colour) * u32::from(*alpha) / 65535) as u16;
            }
        }
        return Ok(image.into());
    }
    let mut image = image.into_rgba8();
    for [colours @ .., alpha] in image.pixels_mut().map(|pixel| &mut pixel.0) {
        for colour in colours {
            *colour = 255 - (u16::from(255 - *colour) * u16::from(*alpha) / 255) as u8;
        }
    }
    Ok(image.into())
}

/// Whether an end marker follows the first scan. Thumbnails, which have their own, come before it.
fn is_whole_jpeg(bytes: &[u8]) -> bool {
    let mut rest = &bytes[2..];
    loop {
        rest = match *rest {
            [0xff, 0xda, ..] => return rest.windows(2).rev().any(|pair| pair == [0xff, 0xd9]),
            [0xff, marker, high, low, ..] if marker != 0xff => {
                let length = usize::from(u16::from_be_bytes([high, low]));
                rest.get(2 + length..).unwrap_or_default()
            }
            [_, ref after @ ..] => after,
            [] => return false,
        };
    }
}

/// The most memory that `decode` takes to bring this file to `height` rows.
pub fn decoding_bytes(path: &Path, height: usize, limit: u64) -> Result<u64> {
    // The JPEG decoder keeps its own copy of the file.
    let file_bytes = 2 * path.metadata()?.len();
    if file_bytes > limit {
        return Ok(file_bytes);
    }
    let bytes = fs::read(path)?;
    let format = image::guess_format(&bytes)?;
    let decoder = ImageReader::with_format(Cursor::new(&bytes), format).into_decoder()?;
    let (own_width, own_height) = decoder.dimensions();
    let pixels = (u64::from(own_width) * u64::from(own_height)).min(MOST_PIXELS);
    // Turning, cropping and converting make a copy; a progressive JPEG has 16-bit coefficients.
    let is_progressive =
        format == ImageFormat::Jpeg && bytes.windows(2).any(|pair| pair == [0xff, 0xc2]);
    let copies = if is_progressive { 4 } else { 2 };
    let colour = decoder.color_type();
    let value_bytes = colour.bytes_per_pixel() / colour.channel_count();
    let pixel_bytes = u64::from(value_bytes * (3 + u8::from(colour.has_alpha())));
    // Resizing goes through rows of four floats a pixel.
    let resizing = 16 * u64::from(own_width.max(own_height)) * height as u64;
    Ok(file_bytes + copies * pixel_bytes * pixels + resizing)
}

/// `[C, H, W]` of the image as it is, with one channel if all its pixels are grey.
pub fn picture_shape(path: &Path) -> Result<[usize; 3]> {
    let image = open(path, true)?;
    let mut grey = true;
    for_each_row(&image, |row| {
        grey &= row
            .iter()
            .all(|&[red, green, blue]| [red, green] == [green, blue])
    });
    Ok([
        if grey { 1 } else { 3 },
        image.height() as usize,
        image.width() as usize,
    ])
}

/// Visits the pixels as RGB of 16 bits, a form that does not show how the file holds them.
fn for_each_row(image: &DynamicImage, mut visit: impl FnMut(&[[u16; 3]])) {
    let channels = usize::from(image.color().channel_count());
    let (bytes, wide) = (image.as_bytes(), has_16_bits(image));
    let (mut values, mut pixels) = (Vec::new(), Vec::new());
    for row in bytes.chunks(bytes.len() / image.height() as usize) {
        values.clear();
        match wide {
            true => values.extend_from_slice(bytemuck::cast_slice(row)),
            false => values.extend(row.iter().map(|&byte| WIDENING * u16::from(byte))),
        }
        pixels.clear();
        pixels.extend(values.chunks_exact(channels).map(|pixel| match *pixel {
            [red, green, blue, ..] => [red, green, blue],
            _ => [pixel[0]; 3],
        }));
        visit(&pixels);
    }
}

pub fn decode(path: &Path, shape: [usize; 3], framing: Framing) -> Result<Picture> {
    let ([channels, height, width], Framing { crop, deep, .. }) = (shape, framing);
    let image = open(path, deep)?;
    let mut hash = Xxh3::with_seed(image.width().into());
    for_each_row(&image, |row| hash.update(bytemuck::cast_slice(row)));
    let mut image: DynamicImage = match (channels, deep && has_16_bits(&image)) {
        (1, false) => image.into_luma8().into(),
        (1, true) => image.into_luma16().into(),
        (_, false) => image.into_rgb8().into(),
        (_, true) => image.into_rgb16().into(),
    };
    let (own_width, own_height) = (image.width() as usize, image.height() as usize);
    if height == 1 && own_height > 1 {
        ensure!(
            own_width * own_height == width,
            "it is {own_width}x{own_height}, and the model takes a flat row of {width} values; \
             with `input_shape = {channels}:HEIGHT:WIDTH`, images are resized"
        );
    } else if framing.bicubic.is_some() || framing.crop_share.is_some() || framing.rounds_to_even {
        // It is resized first, and cropped then, as pretrained models' own programs do.
        image = pillow::framed(image, [width, height], framing)?;
    } else if (own_width, own_height) != (width, height) {
        if crop {
            let kept_width = (own_height * width / height).clamp(1, own_width);
            let kept_height = (own_width * height / width).clamp(1, own_height);
            let (left, top) = ((own_width - kept_width) / 2, (own_height - kept_height) / 2);
            image = image.crop_imm(
                left as u32,
                top as u32,
                kept_width as u32,
                kept_height as u32,
            );
        }
        image = image.resize_exact(width as u32, height as u32, FilterType::Triangle);
    }
    let planes = match (deep, channels) {
        (false, _) => planes_of(image.as_bytes(), channels),
        (true, 1) => planes_of(&image.into_luma16(), channels),
        (true, _) => planes_of(&image.into_rgb16(), channels),
    };
    Ok(Picture {
        planes,
        identity: hash.digest(),
    })
}

fn planes_of<T: bytemuck::Pod>(pixels: &[T], channels: usize) -> Vec<u8> {
    let mut planes = pixels.to_vec();
    to_planes(pixels, channels, &mut planes);
    bytemuck::cast_slice(&planes).to_vec()
}
