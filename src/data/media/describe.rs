//! What an app must do to a picture or a clip, in words.

use std::fmt;

use super::Media;

impl fmt::Display for Media {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Media::Images { crop, .. } => {
                let fit = if *crop {
                    "resized and cropped at the centre"
                } else {
                    "stretched"
                };
                write!(
                    formatter,
                    "An image {fit} to this size, grey or RGB, with values from 0 to 255."
                )
            }
            Media::Clips { sample_rate } => write!(
                formatter,
                "Mono sound at {sample_rate} Hz with values from -1 to 1, cut or padded \
                 with zeros at its end."
            ),
        }
    }
}
