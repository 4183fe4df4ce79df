//! What is asked of an export.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use serde::Serialize;

/// How a `.tflite` file is written. Each field is the option of `trainer export` with its name.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TfliteOptions {
    /// By default NHWC.
    pub layout: Layout,
    /// Samples per call, by default 1. `None` lets the app choose.
    pub batch: Option<NonZeroUsize>,
    /// By default, the file is all floats.
    pub quantize: Option<Quantization>,
    /// With int8, the inputs and outputs are int8 too.
    pub int8_io: bool,
    /// Layers to leave unquantized; `*` and `?` are wildcards.
    pub keep_float: Vec<String>,
    /// Dense layers get a scale per unit.
    pub per_channel_dense: bool,
    /// The percentage of answers that quantizing may change; by default 3.
    pub tolerance: f64,
    /// By default 1,000.
    pub calibration_samples: NonZeroUsize,
    /// One time step per call, with the recurrent state as inputs and outputs.
    pub streaming: bool,
    /// Where to write a C header for TFLite Micro.
    pub header: Option<PathBuf>,
    /// Where to write the id of each value of the `ids` columns.
    pub ids: Option<PathBuf>,
    /// A class and a probability, for a further output that is 1 from there on.
    pub threshold: Option<(String, f32)>,
    /// Pictures come as uint8, and ids as int32.
    pub integer_inputs: bool,
}

/// How an `.onnx` file is written. Each field is as in `TfliteOptions`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct OnnxOptions {
    /// Where to write the id of each value of the `ids` columns.
    pub ids: Option<PathBuf>,
    /// Pictures come as uint8, and ids as int32.
    pub integer_inputs: bool,
}

impl Default for TfliteOptions {
    fn default() -> Self {
        Self {
            layout: Layout::Nhwc,
            batch: NonZeroUsize::new(1),
            quantize: None,
            int8_io: false,
            keep_float: Vec::new(),
            per_channel_dense: false,
            tolerance: 3.0,
            calibration_samples: const { NonZeroUsize::new(1000).unwrap() },
            streaming: false,
            header: None,
            ids: None,
            threshold: None,
            integer_inputs: false,
        }
    }
}

/// The order of the elements of images, at the inputs and outputs.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub enum Layout {
    /// [N, H, W, C], as mobile apps expect
    Nhwc,
    /// [N, C, H, W], as the INI file has it
    Nchw,
}

/// How an export is made smaller.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
#[serde(rename_all = "lowercase")]
pub enum Quantization {
    /// 16-bit weights: half the size
    Fp16,
    /// int8 weights and float activations: a quarter of the size, and no data needed
    Dynamic,
    /// int8 throughout, calibrated on the training data
    Int8,
}

/// The type of a GGUF file's matrices.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum GgufType {
    /// 16-bit floats
    F16,
    /// Blocks of 8 bits a value
    Q8_0,
    /// Blocks of 4 bits a value. The vocabulary's matrices stay Q8_0.
    Q4_0,
}
