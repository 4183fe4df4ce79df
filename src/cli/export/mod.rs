//! `trainer export`.

mod agreement;
mod compare;
mod convert;
mod describe;
mod layer_names;
mod quantizer;
mod report;
mod runner;
mod samples;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result};
use clap::{ArgGroup, ValueEnum};
use serde::Serialize;
use serde_json::json;

use super::load::{Trained, WeightArgs};
use super::output::{print_json, print_line};
use super::{Globals, destination};
use crate::diagnostic::{is_same_file, write_atomically};
use crate::weights;

pub use describe::Reading;

pub const EXAMPLES: &str = "\
Examples:
  trainer export --tflite                          Write model.tflite from the best weights
  trainer export --tflite --quantize int8 --header model.h
  trainer export gru.ini --tflite --streaming      One time step per call
  trainer export --bin -o weights.bin              For NNTrainer";

const TFLITE_OPTIONS: &str = "Options of --tflite";
const NOT_TFLITE: [&str; 3] = ["bin", "ini", "adapter_only"];

#[derive(clap::Args)]
#[command(group(ArgGroup::new("format").required(true)))]
pub struct Args {
    /// The model file
    #[arg(default_value = "model.ini")]
    model: PathBuf,
    /// Write a TensorFlow Lite model, <MODEL's stem>.tflite
    #[arg(long, group = "format")]
    tflite: bool,
    /// Write the weights in NNTrainer's layout, <MODEL's stem>.bin
    #[arg(long, group = "format")]
    bin: bool,
    /// Write the model with every default spelt out, <MODEL's stem>.full.ini
    #[arg(long, group = "format")]
    ini: bool,
    /// Write only the weights that training changes, <MODEL's stem>.adapter.safetensors
    #[arg(long, group = "format")]
    adapter_only: bool,
    /// Write to this file instead
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    weights: WeightArgs,
    #[command(flatten)]
    options: TfliteArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = TFLITE_OPTIONS)]
#[group(conflicts_with_all = NOT_TFLITE)]
struct TfliteArgs {
    /// The element order of images at the inputs and outputs
    #[arg(long, default_value = "nhwc")]
    layout: Layout,
    /// Samples per call, or `free` to let the app choose
    #[arg(long, default_value = "1", value_name = "N|free")]
    batch: Batch,
    /// Make the file smaller, and with int8 faster
    #[arg(long, value_name = "MODE")]
    quantize: Option<Quantization>,
    /// With --quantize int8: make the inputs and outputs int8 too
    #[arg(long, requires = "quantize")]
    int8_io: bool,
    /// Leave these layers unquantized; `*` and `?` are wildcards
    #[arg(
        long,
        value_name = "LAYERS",
        value_delimiter = ',',
        requires = "quantize"
    )]
    keep_float: Vec<String>,
    /// Give dense layers a scale per unit, which needs a runtime from September 2024 or later
    #[arg(long, requires = "quantize")]
    per_channel_dense: bool,
    /// Refuse a quantized file that changes more of the model's answers than this
    #[arg(
        long,
        default_value = "3",
        value_name = "PERCENT",
        requires = "quantize"
    )]
    tolerance: f64,
    /// How many training samples int8 is calibrated on
    #[arg(long, default_value = "1000", value_name = "N", requires = "quantize")]
    calibration_samples: NonZeroUsize,
    /// Export one time step, with the recurrent state as inputs and outputs
    #[arg(long)]
    streaming: bool,
    /// Also write a C header for TFLite Micro
    #[arg(long, value_name = "FILE")]
    header: Option<PathBuf>,
    /// Also write the id of each value of the `ids` columns, as JSON
    #[arg(long, value_name = "FILE")]
    ids: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Layout {
    /// [N, H, W, C], as mobile apps expect
    Nhwc,
    /// [N, C, H, W], as the INI file has it
    Nchw,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Quantization {
    /// 16-bit weights: half the size
    Fp16,
    /// int8 weights and float activations: a quarter of the size, and no data needed
    Dynamic,
    /// int8 throughout, calibrated on the training data
    Int8,
}

#[derive(Clone, Copy)]
enum Batch {
    Fixed(usize),
    Free,
}

impl FromStr for Batch {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.parse() {
            Ok(size @ 1..=65536) => Ok(Self::Fixed(size)),
            _ if text.eq_ignore_ascii_case("free") => Ok(Self::Free),
            _ => Err("expected a number from 1 to 65536, or `free`"),
        }
    }
}

impl Args {
    /// The file to write, which is never one that the command reads.
    fn destination(&self, extension: &str, sources: &[PathBuf]) -> Result<PathBuf> {
        let mut name = self.model.file_stem().unwrap_or_default().to_owned();
        name.extend([".".as_ref(), extension.as_ref()] as [&std::ffi::OsStr; 2]);
        let path = self.output.clone().unwrap_or(name.into());
        destination::check(&path, "-o", sources)?;
        Ok(path)
    }
}

pub fn run(args: Args, globals: &Globals) -> Result<()> {
    if args.tflite {
        return convert::run(&args, globals);
    }
    let trained = args.weights.open(&args.model, globals)?;
    let path = if args.ini {
        write_ini(&trained, &args)?
    } else {
        write_weights(trained, &args)?
    };
    let bytes = path.metadata()?.len();
    match globals.json {
        true => print_json(&json!({"file": path.to_string_lossy(), "bytes": bytes})),
        false if globals.quiet => Ok(()),
        false => print_line(format_args!("Wrote {} ({bytes} bytes)", path.display())),
    }
}

fn write_ini(trained: &Trained, args: &Args) -> Result<PathBuf> {
    let path = args.destination("full.ini", &trained.sources())?;
    let absolute = std::path::absolute(&path)?;
    let text = trained
        .model
        .to_ini(absolute.parent().context("-o names no file")?);
    write_atomically(&path, |file| Ok(file.write_all(text.as_bytes())?))?;
    Ok(path)
}

fn write_weights(mut trained: Trained, args: &Args) -> Result<PathBuf> {
    let (extension, format) = if args.bin {
        ("bin", weights::Format::Bin)
    } else {
        ("adapter.safetensors", weights::Format::Safetensors)
    };
    // NNTrainer's users keep one .bin, and write the tuned weights back to it. A copy is kept.
    let base = (args.bin && !trained.pretrained.is_empty()).then(|| trained.pretrained.remove(0));
    let path = args.destination(extension, &trained.sources())?;
    let directory = trained.directory.clone();
    anyhow::ensure!(
        weights::Format::of(&path)
            .ok()
            .is_none_or(|named| named == format),
        "{} would be read back as another format; end its name in .{extension}",
        path.display()
    );
    let (model, chosen) = trained.choose()?;
    let store = chosen.load(&model)?;
    if let Some(base) = base.filter(|base| is_same_file(base, &path)) {
        directory.keep_base(&base)?;
    }
    if args.bin {
        let adam = model
            .optimizer
            .as_ref()
            .is_some_and(|it| it.name() == "adam");
        weights::save_bin(&path, &store, Some(chosen.metadata.progress()), adam)?;
    } else {
        chosen.metadata.save_adapter(&path, &store)?;
    }
    Ok(path)
}
