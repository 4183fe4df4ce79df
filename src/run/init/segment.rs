//! A small U-Net, which gives each pixel its class.

use super::convolutions::convolution_block;
use super::ini::Ini;

/// From the full size down; each level has half the sides of the one before.
const FILTERS: [usize; 4] = [12, 24, 48, 64];

/// The sides are multiples of 8.
pub fn segment_layers(ini: &mut Ini, [channels, height, width]: [usize; 3], classes: usize) {
    ini.layer("image", "input");
    ini.explained(
        "input_shape",
        format!("{channels}:{height}:{width}"),
        "images and masks are resized to it; keep to multiples of 8",
    );
    let (mut block, mut skips) = (0, Vec::new());
    let mut convolve = |ini: &mut Ini, filters| {
        block += 1;
        convolution_block(ini, block, "conv2d", filters, 3, 1);
        format!("norm{block}")
    };
    let mut last = convolve(ini, FILTERS[0]);
    for (level, &filters) in FILTERS.iter().enumerate().skip(1) {
        skips.push(last);
        ini.layer(&format!("down{level}"), "pooling2d");
        ini.key("pooling", "max");
        ini.key("pool_size", 2);
        ini.key("stride", 2);
        convolve(ini, filters);
        last = convolve(ini, filters);
    }
    for (level, skip) in skips.iter().enumerate().rev() {
        ini.layer(&format!("up{level}"), "upsample2d");
        ini.key("upsample", "nearest");
        ini.key("kernel_size", 2);
        ini.layer(&format!("join{level}"), "concat");
        ini.explained(
            "input_layers",
            format!("up{level}, {skip}"),
            "what is there, and exactly where",
        );
        ini.key("axis", 1);
        convolve(ini, FILTERS[level]);
    }
    ini.layer("scores", "conv2d");
    ini.explained("filters", classes, "one per class");
    ini.key("kernel_size", 1);
    ini.layer("pixels", "permute");
    ini.explained("direction", "2, 3, 1", "height:width:classes");
    ini.layer("mask", "cross_softmax");
    ini.explained("average_rows", true, "the loss is a mean over the pixels");
}
