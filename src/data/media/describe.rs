//! What an app must do to a picture or a clip, in words.

use super::{Framing, Media};
use crate::formats::Port;

impl Media {
    pub fn describe(self, port: &Port) -> String {
        match self {
            Media::Images(framing) => describe_picture(port, framing),
            Media::Clips { sample_rate } => format!(
                "Mono sound (the mean of the channels) at {sample_rate} Hz, with values from -1 to \
                 1: a 16-bit sample is divided by 32768. A shorter clip is followed by zeros."
            ),
        }
    }
}

fn describe_picture(
    port: &Port,
    Framing {
        crop,
        deep,
        crop_share,
        bicubic,
        ..
    }: Framing,
) -> String {
    let [channels, height, width] = port.shape;
    let colours = match channels {
        1 => "grey = 0.2126 R + 0.7152 G + 0.0722 B",
        _ => "the channels R, G, B in that order",
    };
    let depth = match deep {
        true => " A 16-bit value is divided by 257, and not rounded.",
        false => "",
    };
    let fit = match (crop, crop_share) {
        (_, Some(share)) => format!(
            "cropped at the centre to the input's proportions and to {share} of the shorter side, and resized"
        ),
        (true, _) => "cropped at the centre to the input's proportions, and resized".to_owned(),
        (false, _) => "stretched, whatever its proportions,".to_owned(),
    };
    let filter = match bicubic {
        Some(true) => "bicubic interpolation with antialiasing (as Pillow's BICUBIC)",
        _ => "bilinear interpolation with antialiasing (a triangle filter, as Pillow's BILINEAR)",
    };
    let size = match height {
        1 => format!("Its {width} pixels come row by row, and it is not resized."),
        _ => format!("It is {fit} to a width of {width} and a height of {height}, by {filter}."),
    };
    format!(
        "An image with values from 0 to 255 and {colours}, upright as its EXIF says and on white \
         where it is transparent.{depth} {size}{}",
        port.describe_axes(Port::AXES)
    )
}
