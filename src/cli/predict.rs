//! `trainer predict`.

use std::ops::Range;
use std::path::PathBuf;

use anyhow::Result;

use super::load::WeightArgs;
use super::predictions::{self, Meaning, OutputForm};
use super::progress::Progress;
use super::{Globals, destination, tflite_model, tflite_predict};
use crate::cpu::Engine;
use crate::data::{Fitted, Set};
use crate::layers::{Loss, Mode};
use crate::model::{Model, Port};
use crate::train::{self, Feed, Listener, Pass, Stage};

pub const EXAMPLES: &str = "\
Examples:
  trainer predict model.ini new.csv              Print classes with probabilities
  trainer predict model.ini photo.jpg more/ --json
  trainer predict model.ini inputs.dat -o outputs.dat
  trainer predict model.tflite new.csv -o answers.csv";

#[derive(clap::Args)]
pub struct Args {
    /// An INI file, or a .tflite
    model: PathBuf,
    /// Tables, arrays, images, clips, or folders of images or clips
    #[arg(value_name = "INPUT", required = true)]
    inputs: Vec<PathBuf>,
    #[command(flatten)]
    weights: WeightArgs,
    /// For a .tflite that takes ids: the list that `export --ids` wrote
    #[arg(long, value_name = "FILE")]
    ids: Option<PathBuf>,
    /// How the tables' text is encoded, such as windows-1252 [default: as the training file's]
    #[arg(long, value_name = "NAME")]
    encoding: Option<String>,
    /// Write to this .dat or .csv file instead of printing
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Args {
    fn check_output(&self, model_files: &[PathBuf]) -> Result<()> {
        let sources = [model_files, &self.inputs, self.ids.as_slice()].concat();
        let check = |path| destination::check(path, "-o", &sources);
        self.output.as_deref().map_or(Ok(()), check)
    }
}

pub fn run(args: Args, globals: &Globals) -> Result<()> {
    let encoding = args.encoding.as_deref();
    if tflite_model::is_tflite(&args.model) {
        let has_weights = args.weights.weights.is_some() || args.weights.out.is_some();
        anyhow::ensure!(
            !has_weights,
            "a .tflite file holds its own weights; leave out --weights and --out"
        );
        args.check_output(std::slice::from_ref(&args.model))?;
        let (ids, output) = (args.ids.as_deref(), args.output.as_deref());
        return tflite_predict::predict(&args.model, &args.inputs, ids, encoding, output, globals);
    }
    anyhow::ensure!(
        args.ids.is_none(),
        "the weights hold their own ids; --ids is for a .tflite file"
    );
    let trained = args.weights.open(&args.model, globals)?.frozen();
    args.check_output(&trained.sources())?;
    let (model, mut chosen) = trained.choose()?;
    chosen.metadata.fitted.assume_sound(&model);
    chosen.metadata.fitted.read_tables_in(encoding)?;
    let fitted = &chosen.metadata.fitted;
    let limit = model.settings.memory_limit;
    let set = Set::for_prediction(limit, &model.inputs, &args.inputs, fitted);
    let feed = Feed::new(set.map_err(|error| chosen.first_cause(&model, error))?);
    let options = train::options(&model, fitted, globals.threads())?;
    let lower = |rows| model.lower(Mode::Infer, rows);
    let (rows, samples) = (model.settings.batch_size, feed.set.len());
    let compile = |options: &_| Pass::compile(&lower, rows, samples, &model.weights, options);
    let pass = Pass::alone(compile, &options)?;
    let store = chosen.load(&model)?;
    let mut engine = Engine::new(globals.threads())?;

    let forms: Vec<_> = model
        .outputs
        .iter()
        .map(|port| form(&model, port, fitted))
        .collect();
    let mut sample: Vec<_> = forms.iter().map(|form| vec![0.0; form.size]).collect();
    predictions::deliver(&forms, args.output.as_deref(), globals.json, |emit| {
        // Lines on stdout show the progress themselves.
        let listener: Listener = match args.output {
            Some(_) => &mut Progress::listener(globals),
            None => &mut |_| Ok(()),
        };
        let emit_batch = |samples: Range<usize>, outputs: &[&[f32]]| {
            for (row, index) in samples.enumerate() {
                for ((values, batch), form) in sample.iter_mut().zip(outputs).zip(&forms) {
                    values.copy_from_slice(&batch[row * form.size..][..form.size]);
                    if let Some(units) = fitted.output_affine(&form.name) {
                        units.apply(values);
                    }
                }
                let outputs: Vec<_> = sample.iter().map(Vec::as_slice).collect();
                emit(&feed.set.name(index)?, &outputs)?;
            }
            Ok(())
        };
        let stage = Stage::Predicting;
        pass.run(&mut engine, &store, &feed, stage, listener, emit_batch)
    })
}

pub fn form(model: &Model, port: &Port, fitted: &Fitted) -> OutputForm {
    let (name, size) = (port.name.clone(), port.size());
    let label = model.labels.iter().find(|label| label.port.name == name);
    let is_choice = label.is_some_and(|label| matches!(label.loss, Loss::CrossSoftmax | Loss::Kld));
    let names = fitted
        .value_names(&name)
        .filter(|names| names.len() == size);
    let meaning = match (fitted.classes(&name), names) {
        // Several rows per sample, as in a sequence.
        _ if size != port.shape[2] => Meaning::Plain,
        (Some(classes), _) if classes.len() == size.max(2) => Meaning::OneClassOf(classes.to_vec()),
        (_, Some(names)) if is_choice => Meaning::OneClassOf(names.to_vec()),
        (_, Some(names)) => Meaning::Named(names.to_vec()),
        _ if is_choice => Meaning::OneClassOf((0..size).map(|class| class.to_string()).collect()),
        _ => Meaning::Plain,
    };
    OutputForm {
        name,
        size,
        meaning,
    }
}
