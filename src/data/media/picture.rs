//! One PNG, JPEG or BMP file as planes of bytes at the model's size.

use std::fs;
use std::io::Cursor;
use std::path::Path;

use anyhow::{Result, ensure};
use image::imageops::FilterType;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader};

use crate::data::arrays::to_planes;

const MOST_PIXELS: u64 = 128_000_000;

/// The image as a viewer shows it: upright, and on white where it is transparent.
fn open(path: &Path) -> Result<DynamicImage> {
    let bytes = fs::read(path)?;
    ensure!(!bytes.is_empty(), "it is empty");
    let format = image::guess_format(&bytes)?;
    // The JPEG decoder would fill in the missing part with grey.
    ensure!(
        format != ImageFormat::Jpeg || is_whole_jpeg(&bytes),
        "it is truncated"
    );
    let mut decoder = ImageReader::with_format(Cursor::new(&bytes), format).into_decoder()?;
    let (width, height) = decoder.dimensions();
    ensure!(
        (1..=MOST_PIXELS).contains(&(u64::from(width) * u64::from(height))),
        "it is {width}x{height}, and an image may have 1 to {MOST_PIXELS} pixels"
    );
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    if !image.has_alpha() {
        return Ok(image);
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
    let pixel_bytes = u64::from(decoder.color_type().bytes_per_pixel().max(3));
    // Resizing goes through rows of four floats a pixel.
    let resizing = 16 * u64::from(own_width.max(own_height)) * height as u64;
    Ok(file_bytes + copies * pixel_bytes * pixels + resizing)
}

/// `[C, H, W]` of the image as it is, with one channel if all its pixels are grey.
pub fn picture_shape(path: &Path) -> Result<[usize; 3]> {
    let image = open(path)?.into_rgb8();
    let grey = image
        .pixels()
        .all(|&image::Rgb([red, green, blue])| red == green && green == blue);
    Ok([
        if grey { 1 } else { 3 },
        image.height() as usize,
        image.width() as usize,
    ])
}

pub fn decode(path: &Path, [channels, height, width]: [usize; 3], crop: bool) -> Result<Vec<u8>> {
    let image = open(path)?;
    let mut image: DynamicImage = match channels {
        1 => image.into_luma8().into(),
        _ => image.into_rgb8().into(),
    };
    let (own_width, own_height) = (image.width() as usize, image.height() as usize);
    if height == 1 && own_height > 1 {
        ensure!(
            own_width * own_height == width,
            "it is {own_width}x{own_height}, and the model takes a flat row of {width} values; \
             with `input_shape = {channels}:HEIGHT:WIDTH`, images are resized"
        );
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
    let mut planes = vec![0; channels * height * width];
    to_planes(image.as_bytes(), channels, &mut planes);
    Ok(planes)
}
