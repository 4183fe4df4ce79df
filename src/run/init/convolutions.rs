//! The layers for pictures, sound and the windows of a log, up to the last.

use super::ini::Ini;

pub fn image_layers(ini: &mut Ini, [channels, mut height, mut width]: [usize; 3]) {
    ini.layer("image", "input");
    ini.explained(
        "input_shape",
        format!("{channels}:{height}:{width}"),
        "channels:height:width; images are resized to it",
    );
    for (block, filters) in (1..).zip([16, 32, 64, 64]) {
        convolution_block(ini, block, "conv2d", filters, 3, 1);
        if height.min(width) < 6 {
            break;
        }
        ini.layer(&format!("pool{block}"), "pooling2d");
        ini.key("pooling", "max");
        ini.key("pool_size", 2);
        ini.key("stride", 2);
        (height, width) = (height / 2, width / 2);
    }
    flatten_and_drop(ini);
}

pub fn sound_layers(ini: &mut Ini, length: usize, sample_rate: usize) {
    // A power of two has the quickest transform on a board.
    let window = (sample_rate / 40).next_power_of_two();
    let (hop, bands) = (window / 8 * 5, if sample_rate < 16_000 { 24 } else { 32 });
    ini.layer("sound", "input");
    ini.explained(
        "input_shape",
        format!("1:1:{length}"),
        "samples; clips are cut or padded to it",
    );
    ini.layer("spectrogram", "log_mel");
    ini.key("sample_rate", sample_rate);
    ini.explained(
        "window",
        window,
        &format!("{} ms", 1000 * window / sample_rate),
    );
    ini.explained("hop", hop, &format!("{} ms", 1000 * hop / sample_rate));
    ini.key("bands", bands);
    ini.explained("epsilon", "1e-6", "low enough for quiet sound");
    ini.key("bands_as_channels", true);
    ini.layer("levels", "batch_normalization");
    ini.key("momentum", 0.9);
    ini.layer("masks", "spectrogram_masks");
    ini.explained(
        "frames",
        length / hop / 8,
        "hidden in training, so that no part is relied on",
    );
    ini.key("bands", bands / 6);
    ini.key("bands_as_channels", true);
    for (block, (filters, stride)) in (1..).zip([(48, 1), (48, 2), (64, 2)]) {
        convolution_block(
            ini,
            block,
            "conv1d",
            filters,
            5 + 2 * usize::from(block > 2),
            stride,
        );
    }
    ini.layer("pool", "pooling2d");
    ini.explained("pooling", "global_max", "wherever in the clip the sound is");
    flatten_and_drop(ini);
}

pub fn sensor_layers(ini: &mut Ini, width: usize, steps: usize) {
    ini.layer("sensors", "input");
    ini.explained(
        "input_shape",
        format!("{width}:1:{steps}"),
        "columns:1:rows",
    );
    let stride = if steps < 128 { 2 } else { 4 };
    convolution_block(ini, 1, "conv1d", 32, 2 * stride + 1, stride);
    for (block, filters) in (2..).zip([48, 64]) {
        ini.layer(&format!("drop{block}"), "dropout");
        ini.key("dropout_rate", 0.1);
        convolution_block(ini, block, "conv1d", filters, 7, 2);
    }
    ini.layer("pool", "pooling2d");
    ini.key("pooling", "global_average");
    flatten_and_drop(ini);
}

pub fn convolution_block(
    ini: &mut Ini,
    block: usize,
    kind: &str,
    filters: usize,
    kernel: usize,
    stride: usize,
) {
    ini.layer(&format!("conv{block}"), kind);
    ini.key("filters", filters);
    ini.key("kernel_size", kernel);
    if stride > 1 {
        ini.key("stride", stride);
    }
    ini.key("padding", "same");
    ini.layer(&format!("norm{block}"), "batch_normalization");
    ini.key("momentum", 0.9);
    ini.key("activation", "relu");
}

fn flatten_and_drop(ini: &mut Ini) {
    ini.layer("flat", "flatten");
    ini.layer("drop", "dropout");
    ini.explained("dropout_rate", 0.3, "against learning the samples by heart");
}
