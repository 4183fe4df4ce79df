//! The arguments of each command.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;

use clap::ArgGroup;
use clap::builder::PossibleValuesParser;
use trainer::commands::{Format, Split, Task, stages};
use trainer::{Layout, parse_size};

const TFLITE_OPTIONS: &str = "Options of --tflite";
const NOT_TFLITE: [&str; 7] = ["gguf", "bin", "ini", "adapter_only", "hf", "peft", "onnx"];

#[derive(clap::Args)]
pub struct SizeArgs {
    /// A size that an .onnx file leaves open; repeatable
    #[arg(long, value_name = "NAME=N", value_parser = parse_named::<usize>)]
    pub size: Vec<(String, usize)>,
}

#[derive(clap::Args, Default)]
pub struct WeightArgs {
    /// A .safetensors or .bin file, or a Hugging Face folder, to take the weights from
    #[arg(long, value_name = "FILE")]
    pub weights: Option<PathBuf>,
    /// An adapter, or a folder of PEFT's, to load over --weights or the pretrained model
    #[arg(long, value_name = "FILE")]
    pub adapter: Option<PathBuf>,
    /// The run directory [default: runs/<the model file's stem>]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  trainer init penguins.csv --label species
  trainer init houses.csv --label price
  trainer init air.csv --missing-values -200 --set train_set.decimal=comma
  trainer init photos/                        A folder per class, of images, clips or logs
  trainer init labels.csv                     A table that lists images or clips
  trainer init roads/ --task segment          The folders images/ and masks/
  trainer init gestures/                      A log per class
  trainer init pump.csv --task anomaly
  trainer init demand.csv --task forecast --horizon 12 --label demand
  trainer init chats.jsonl --from HuggingFaceTB/SmolLM2-135M-Instruct
  trainer init questions.csv --from sentence-transformers/all-MiniLM-L6-v2
  trainer init photos/ --from microsoft/resnet-50
  trainer init photos/ --from mobilenet.onnx")]
pub struct Init {
    /// A table (CSV, .xlsx, .parquet), or a folder: of logs, of classes, of images and masks, or of train, valid and test; with --from, also JSON Lines or plain text
    pub data: PathBuf,
    /// Fine-tune this model: a .tflite, an .onnx, a Hugging Face folder, or a name in your Hugging Face cache
    #[arg(long, value_name = "MODEL")]
    pub from: Option<String>,
    /// A family file, for a type of model that is not built in
    #[arg(long, value_name = "FILE", requires = "from")]
    pub family: Option<PathBuf>,
    /// The column that holds the text [default: one named like that, else the longest]
    #[arg(long, value_name = "COLUMN", requires = "from")]
    pub text: Option<String>,
    /// The column to predict; repeatable [default: one named like a label, else the last]
    #[arg(long, value_name = "COLUMN")]
    pub label: Vec<String>,
    /// Take a label of a few whole numbers as a quantity, not as classes
    #[arg(long)]
    pub regression: bool,
    /// What to learn [default: the data tells]
    #[arg(long, conflicts_with = "regression")]
    pub task: Option<Task>,
    /// For a forecast, how many rows to predict
    #[arg(long, value_name = "N")]
    pub horizon: Option<NonZeroUsize>,
    /// The rows of a log in each sample; 1 takes them one by one [default: as suits the log]
    #[arg(long, value_name = "N")]
    pub window: Option<NonZeroUsize>,
    /// How a table's text is encoded, such as windows-1252 [default: UTF-8]
    #[arg(long, value_name = "NAME")]
    pub encoding: Option<String>,
    /// Further values that stand for a missing cell, such as -200
    #[arg(long, value_name = "VALUES", allow_hyphen_values = true)]
    pub missing_values: Option<String>,
    /// The model file to write
    #[arg(short, long, value_name = "FILE", default_value = "model.ini")]
    pub output: PathBuf,
    /// Replace the model file if there is one
    #[arg(long)]
    pub force: bool,
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  trainer train                                  Train ./model.ini into runs/model/
  trainer train --resume --set Model.epochs=50   Go on from the last checkpoint, for longer
  trainer train net.ini --weights base.safetensors --memory-limit 200MB
  trainer train net.ini --max-steps 20 --profile
  trainer train --folds 5                        The mean and spread over five splits
  trainer train --engine gpu
  mpirun -n 4 trainer train                      Share each batch among four processes")]
pub struct Train {
    /// The model file
    #[arg(default_value = "model.ini")]
    pub model: PathBuf,
    #[command(flatten)]
    pub weights: WeightArgs,
    /// Go on from the run directory's last checkpoint
    #[arg(long)]
    pub resume: bool,
    /// Save and stop once the run has taken this many steps in all
    #[arg(long, value_name = "N")]
    pub max_steps: Option<u64>,
    /// Print the time of a step by layer and by kind of work
    #[arg(long)]
    pub profile: bool,
    /// Measure the model by K runs, each with another part of the data held out
    #[arg(long, value_name = "K", conflicts_with = "profile", value_parser = clap::value_parser!(u8).range(2..=100))]
    pub folds: Option<u8>,
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  trainer tune --max-flash 32KB --max-ram 16KB    Write tuned.ini, and train it
  trainer tune --trials 30 --try drop.dropout_rate=0,0.3 --try model.quantize_aware=false,true

The same command again goes on where it was stopped.")]
pub struct Tune {
    /// The model file
    #[arg(default_value = "model.ini")]
    pub model: PathBuf,
    /// The most that the int8 file may take, with any front end
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub max_flash: Option<u64>,
    /// The most that its arena may take, with any front end
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub max_ram: Option<u64>,
    /// How many models to try
    #[arg(long, value_name = "N", default_value = "12")]
    pub trials: NonZeroUsize,
    /// Also try these values of a key; repeatable. Put `|` between values that have commas
    #[arg(long = "try", value_name = "SECTION.KEY=A,B,C")]
    pub tries: Vec<String>,
    /// The model file to write
    #[arg(short, long, value_name = "FILE", default_value = "tuned.ini")]
    pub output: PathBuf,
    #[command(flatten)]
    pub weights: WeightArgs,
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  trainer compare runs/model/1 runs/model    An earlier run and the latest
  trainer compare model.ini tuned.ini -o compare.html")]
pub struct Compare {
    /// Run directories, or model files that stand for theirs
    #[arg(value_name = "RUN", required = true)]
    pub runs: Vec<PathBuf>,
    /// Also draw their curves together, in this .html file
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  trainer eval                                 The best weights of ./model.ini
  trainer eval net.ini --weights net.bin --split valid
  trainer eval --recall 0.95                   The threshold that finds so many cases
  trainer eval --set test_set.path=new.csv --json")]
pub struct Eval {
    /// The model file
    #[arg(default_value = "model.ini")]
    pub model: PathBuf,
    #[command(flatten)]
    pub weights: WeightArgs,
    /// The set to measure on [default: test, else valid]
    #[arg(long)]
    pub split: Option<Split>,
    /// Find the threshold at which this share of a class's alarms is right
    #[arg(long, value_name = "SHARE", group = "goal")]
    pub precision: Option<f64>,
    /// Find the threshold at which this share of a class is found
    #[arg(long, value_name = "SHARE", group = "goal")]
    pub recall: Option<f64>,
    /// The class that the threshold is for [default: of two, the second, unless the first is rare]
    #[arg(long, value_name = "NAME", requires = "goal")]
    pub class: Option<String>,
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  trainer predict model.ini new.csv              Print classes with probabilities
  trainer predict model.ini photo.jpg more/ --json
  trainer predict model.ini --text \"Where is my card?\"
  trainer predict model.ini day.csv --timeline   What happened from when to when
  trainer predict model.ini inputs.dat -o outputs.dat
  trainer predict model.tflite new.csv -o answers.csv")]
pub struct Predict {
    /// An INI file, a .tflite or an .onnx
    #[arg(default_value = "model.ini")]
    pub model: PathBuf,
    /// Tables, arrays, images, clips, or folders of images or clips
    #[arg(value_name = "INPUT", required_unless_present = "text")]
    pub inputs: Vec<PathBuf>,
    /// A text to classify; repeatable
    #[arg(long, allow_hyphen_values = true)]
    pub text: Vec<String>,
    #[command(flatten)]
    pub weights: WeightArgs,
    /// For an export that takes ids: the list that `export --ids` wrote
    #[arg(long, value_name = "FILE")]
    pub ids: Option<PathBuf>,
    /// How the tables' text is encoded, such as windows-1252 [default: as the training file's]
    #[arg(long, value_name = "NAME")]
    pub encoding: Option<String>,
    /// Join the neighbouring windows of a log or a clip that have one answer
    #[arg(long)]
    pub timeline: bool,
    #[command(flatten)]
    pub sizes: SizeArgs,
    /// Write to this .dat or .csv file, or masks into this folder, instead of printing
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  trainer generate --prompt \"What is LoRA?\"
  trainer generate --prompt \"Once upon a time\" --raw --temperature 0.8 --seed 3")]
pub struct Generate {
    /// The model file
    #[arg(default_value = "model.ini")]
    pub model: PathBuf,
    /// What to answer
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt: String,
    /// Go on with the prompt as it is, outside the chat template
    #[arg(long)]
    pub raw: bool,
    /// The system message [default: the template's own]
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    pub system: Option<String>,
    /// The most new tokens
    #[arg(long, value_name = "N", default_value = "256")]
    pub max_tokens: NonZeroUsize,
    /// Draw tokens at this temperature, by --seed [default: always the likeliest]
    #[arg(long, value_name = "T")]
    pub temperature: Option<f64>,
    /// Draw only among the likeliest tokens that together have this probability
    #[arg(long, value_name = "P", default_value = "1", requires = "temperature")]
    pub top_p: f64,
    #[command(flatten)]
    pub weights: WeightArgs,
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  trainer inspect                          Layers, shapes, parameters and planned memory
  trainer inspect --after recurrent        The layers once the cells are unrolled
  trainer inspect --after lower            The ops
  trainer inspect --after sweep            The steps of training, as the CPU runs them
  trainer inspect --format dot | dot -Tsvg > model.svg
  trainer inspect model.tflite")]
pub struct Inspect {
    /// An INI, .tflite or .onnx file
    #[arg(default_value = "model.ini")]
    pub model: PathBuf,
    #[command(flatten)]
    pub sizes: SizeArgs,
    /// Show the layers, ops or steps as they stand after this stage
    #[arg(long, value_name = "STAGE", value_parser = PossibleValuesParser::new(stages()))]
    pub after: Option<String>,
    /// The form of the output
    #[arg(long, value_enum, default_value_t = Format::Text)]
    pub format: Format,
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  trainer layers          List the layer types, sections, optimizers and schedules
  trainer layers conv2d   Show the keys of a layer type
  trainer layers model    Show the keys of [Model]")]
pub struct Layers {
    /// The type to show the keys of; left out, the types are listed
    #[arg(value_name = "TYPE")]
    pub name: Option<String>,
    /// Print the whole reference as Markdown
    #[arg(long, conflicts_with_all = ["name", "json"])]
    pub markdown: bool,
}

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  trainer export --tflite                          Write model.tflite from the best weights
  trainer export --tflite --quantize int8 --header model.h
  trainer export gru.ini --tflite --streaming      One time step per call
  trainer export --onnx                            Write model.onnx
  trainer export net.onnx --tflite                 Convert a file
  trainer export --gguf --quantize q8_0            A language model, for llama.cpp
  trainer export --bin -o weights.bin              For NNTrainer")]
#[command(group(ArgGroup::new("format").required(true)))]
pub struct Export {
    /// The model file, or a .tflite or an .onnx to convert
    #[arg(default_value = "model.ini")]
    pub model: PathBuf,
    /// Write a TensorFlow Lite model, <MODEL's stem>.tflite
    #[arg(long, group = "format")]
    pub tflite: bool,
    /// Write an ONNX model, <MODEL's stem>.onnx
    #[arg(long, group = "format")]
    pub onnx: bool,
    /// Write the weights in NNTrainer's layout, <MODEL's stem>.bin
    #[arg(long, group = "format")]
    pub bin: bool,
    /// Write the model with every default spelt out, <MODEL's stem>.full.ini
    #[arg(long, group = "format")]
    pub ini: bool,
    /// Write only the weights that training changes, <MODEL's stem>.adapter.safetensors
    #[arg(long, group = "format")]
    pub adapter_only: bool,
    /// Write a language model for llama.cpp, <MODEL's stem>.gguf
    #[arg(long, group = "format")]
    pub gguf: bool,
    /// Write a folder for transformers with LoRA merged in, <MODEL's stem>-hf
    #[arg(long, group = "format")]
    pub hf: bool,
    /// Write a LoRA adapter's folder for PEFT, <MODEL's stem>-peft
    #[arg(long, group = "format")]
    pub peft: bool,
    /// Make a .tflite or a .gguf smaller
    #[arg(long, value_name = "TYPE", ignore_case = true, conflicts_with_all = &NOT_TFLITE[1..])]
    pub quantize: Option<Quantize>,
    /// Write to this file or folder instead
    #[arg(short, long, value_name = "PATH")]
    pub output: Option<PathBuf>,
    #[command(flatten)]
    pub weights: WeightArgs,
    /// Take pictures as uint8 and ids as int32, in a .tflite or an .onnx
    #[arg(long, conflicts_with_all = &NOT_TFLITE[..6])]
    pub integer_inputs: bool,
    /// Also write the id of each value of the `ids` columns, as JSON
    #[arg(long, value_name = "FILE", conflicts_with_all = &NOT_TFLITE[..6])]
    pub ids: Option<PathBuf>,
    #[command(flatten)]
    pub sizes: SizeArgs,
    #[command(flatten)]
    pub options: TfliteArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = TFLITE_OPTIONS)]
#[group(conflicts_with_all = NOT_TFLITE)]
pub struct TfliteArgs {
    /// The element order of images at the inputs and outputs
    #[arg(long, default_value = "nhwc")]
    pub layout: Layout,
    /// Samples per call, or `free` to let the app choose
    #[arg(long, default_value = "1", value_name = "N|free")]
    pub batch: Batch,

    /// With --quantize int8: make the inputs and outputs int8 too
    #[arg(long, requires = "quantize")]
    pub int8_io: bool,
    /// Leave these layers unquantized; `*` and `?` are wildcards
    #[arg(
        long,
        value_name = "LAYERS",
        value_delimiter = ',',
        requires = "quantize"
    )]
    pub keep_float: Vec<String>,
    /// Give dense layers a scale per unit, which needs a runtime from September 2024 or later
    #[arg(long, requires = "quantize")]
    pub per_channel_dense: bool,
    /// Refuse a quantized file that changes more of the model's answers than this
    #[arg(
        long,
        default_value = "3",
        value_name = "PERCENT",
        requires = "quantize"
    )]
    pub tolerance: f64,
    /// How many training samples int8 is calibrated on
    #[arg(long, default_value = "1000", value_name = "N", requires = "quantize")]
    pub calibration_samples: NonZeroUsize,
    /// Export one time step, with the recurrent state as inputs and outputs
    #[arg(long)]
    pub streaming: bool,
    /// Add the output `decision`, which is 1 where this class has at least this probability
    #[arg(long, value_name = "CLASS=P", value_parser = parse_named::<f32>)]
    pub threshold: Option<(String, f32)>,
    /// Also write a C header for TFLite Micro, and an example program
    #[arg(long, value_name = "FILE")]
    pub header: Option<PathBuf>,
}

fn parse_named<T: FromStr>(text: &str) -> Result<(String, T), &'static str> {
    let parts = text
        .rsplit_once('=')
        .and_then(|(name, value)| Some((name.to_owned(), value.parse().ok()?)));
    parts.ok_or("expected a name, `=` and a number")
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Quantize {
    /// 16-bit weights: half the size, and a .gguf's default
    #[value(alias = "f16")]
    Fp16,
    /// For .tflite, int8 weights and float activations: a quarter of the size, and no data needed
    Dynamic,
    /// For .tflite, int8 throughout, calibrated on the training data
    Int8,
    /// For .gguf, 8-bit blocks
    #[value(name = "q8_0")]
    Q8_0,
    /// For .gguf, 4-bit blocks
    #[value(name = "q4_0")]
    Q4_0,
}

/// `None` is free.
#[derive(Clone, Copy)]
pub struct Batch(pub Option<NonZeroUsize>);

impl FromStr for Batch {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.parse() {
            Ok(size @ 1..=65536) => Ok(Self(NonZeroUsize::new(size))),
            _ if text.eq_ignore_ascii_case("free") => Ok(Self(None)),
            _ => Err("expected a number from 1 to 65536, or `free`"),
        }
    }
}
