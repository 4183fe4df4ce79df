//! Each command: its arguments go to the library, and what comes back is printed.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Once;

use anyhow::{Result, bail};
use trainer::commands::{
    self, EvalOptions, Export, Format, GgufType, Goal, InitOptions, Job, OnnxOptions,
    PredictOptions, Ranks, TrainOptions, TuneOptions,
};
use trainer::{Event, GenerateOptions, Listener, Options, Quantization, Report, TfliteOptions};

use crate::arguments::{self, Quantize, WeightArgs};
use crate::output::{print, write};
use crate::progress::Progress;
use crate::{code_pages, signals};

pub struct Commands {
    pub options: Options,
    pub json: bool,
    pub quiet: bool,
}

impl Commands {
    fn job(&self, model: PathBuf, weights: WeightArgs) -> Job {
        let mut job = Job::default();
        (job.model, job.options) = (model, self.options.clone());
        (job.weights, job.adapter, job.out) = (weights.weights, weights.adapter, weights.out);
        job
    }

    fn show(&self, report: &dyn Report) -> Result<()> {
        print(&if self.json {
            report.to_json()
        } else {
            report.to_string()
        })
    }

    /// For what `--quiet` leaves out.
    fn mention(&self, report: &dyn Report) -> Result<()> {
        if self.quiet && !self.json {
            Ok(())
        } else {
            self.show(report)
        }
    }

    pub fn init(&self, args: arguments::Init) -> Result<()> {
        let mut options = InitOptions::default();
        (options.data, options.label, options.regression) =
            (args.data, args.label, args.regression);
        (options.encoding, options.missing_values, options.force) =
            (args.encoding, args.missing_values, args.force);
        (options.task, options.horizon, options.window) = (args.task, args.horizon, args.window);
        (options.from, options.family, options.text) = (args.from, args.family, args.text);
        self.mention(&commands::init(
            &self.job(args.output, WeightArgs::default()),
            &options,
        )?)
    }

    pub fn train(&self, args: arguments::Train, ranks: Ranks) -> Result<()> {
        let mut options = TrainOptions::default();
        (options.resume, options.max_steps, options.profile) =
            (args.resume, args.max_steps, args.profile);
        options.ranks = ranks;
        let job = self.job(args.model, args.weights);
        self.training(|listener| match args.folds {
            Some(folds) => commands::cross_validate(&job, &options, folds.into(), listener),
            None => commands::train(&job, &options, listener),
        })
    }

    pub fn tune(&self, args: arguments::Tune) -> Result<()> {
        let mut options = TuneOptions::default();
        (options.max_flash, options.max_ram, options.trials) =
            (args.max_flash, args.max_ram, args.trials);
        (options.tries, options.output) = (args.tries, args.output);
        let job = self.job(args.model, args.weights);
        self.mention(&self.training(|listener| commands::tune(&job, &options, listener))?)
    }

    pub fn compare(&self, args: arguments::Compare) -> Result<()> {
        self.show(&commands::compare(&args.runs, args.output.as_deref())?)
    }

    /// Shows the events of work that a signal may stop.
    fn training<T>(&self, work: impl FnOnce(Listener) -> trainer::Result<T>) -> Result<T> {
        signals::listen()?;
        let compiled = Once::new();
        let (mut progress, mut printed) = (Progress::new(self.quiet), Ok(()));
        let outcome = work(&mut |event| {
            progress.update(&event);
            match event {
                Event::Pass { .. } => {
                    signals::defer();
                    compiled.call_once(code_pages::release);
                }
                Event::Progress { .. } if signals::exit_status().is_some() => {
                    return ControlFlow::Break(());
                }
                Event::Pretrained(report) if !self.json => tracing::info!("{report}"),
                // The run directory gets every line too, so losing stdout is no reason to lose the run.
                Event::Pretrained(report) | Event::Trial(report) | Event::Epoch { report, .. } => {
                    drop(self.mention(report))
                }
                Event::Profile(report) => printed = self.show(report),
                Event::Done(report) if printed.is_ok() => printed = self.mention(report),
                _ => {}
            }
            ControlFlow::Continue(())
        })?;
        printed.map(|()| outcome)
    }

    pub fn eval(&self, args: arguments::Eval) -> Result<()> {
        let (mut options, mut progress) = (EvalOptions::default(), Progress::new(self.quiet));
        (options.split, options.class) = (args.split, args.class);
        options.goal = args
            .precision
            .map(Goal::Precision)
            .or(args.recall.map(Goal::Recall));
        let report = commands::evaluate(
            &self.job(args.model, args.weights),
            &options,
            &mut move |event| {
                progress.update(&event);
                ControlFlow::Continue(())
            },
        )?;
        self.show(&report)
    }

    pub fn predict(&self, args: arguments::Predict) -> Result<()> {
        let mut options = PredictOptions::default();
        (
            options.inputs,
            options.ids,
            options.encoding,
            options.output,
        ) = (args.inputs, args.ids, args.encoding, args.output);
        (options.texts, options.timeline) = (args.text, args.timeline);
        let (mut progress, mut printed) = (Progress::new(self.quiet), Ok(()));
        let mut job = self.job(args.model, args.weights);
        job.sizes = args.sizes.size;
        let written = commands::predict(&job, &options, &mut |event| {
            progress.update(&event);
            if let Event::Prediction(report) = event {
                printed = self.show(report);
            }
            if printed.is_ok() {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        });
        printed?;
        written?.map_or(Ok(()), |report| self.show(&report))
    }

    pub fn generate(&self, args: arguments::Generate) -> Result<()> {
        let (mut options, mut printed) = (GenerateOptions::default(), Ok(()));
        (options.raw, options.system, options.max_tokens) =
            (args.raw, args.system, args.max_tokens.into());
        (options.temperature, options.top_p) = (args.temperature.unwrap_or(0.0), args.top_p);
        let written = commands::generate(
            &self.job(args.model, args.weights),
            &args.prompt,
            &options,
            &mut |event| {
                printed = match event {
                    Event::Text("") => Ok(()),
                    Event::Text(text) if self.json => {
                        print(&serde_json::json!({"event": "text", "text": text}).to_string())
                    }
                    Event::Text(text) => write(text),
                    _ => Ok(()),
                };
                if printed.is_ok() {
                    ControlFlow::Continue(())
                } else {
                    ControlFlow::Break(())
                }
            },
        );
        printed?;
        let written = written?;
        if self.json {
            self.show(&written)
        } else {
            write("\n")
        }?;
        let ending = if written.is_complete {
            ""
        } else {
            "; stopped by --max-tokens or the model's length"
        };
        tracing::info!(
            "{} tokens, {:.1} a second{ending}",
            written.tokens.len(),
            written.tokens_per_second
        );
        Ok(())
    }

    pub fn inspect(&self, args: arguments::Inspect) -> Result<()> {
        let format = if self.json { Format::Json } else { args.format };
        let mut job = self.job(args.model, WeightArgs::default());
        job.sizes = args.sizes.size;
        print(&commands::inspect(&job, args.after.as_deref(), format)?)
    }

    pub fn devices(&self) -> Result<()> {
        self.show(&commands::devices()?)
    }

    pub fn layers(&self, args: arguments::Layers) -> Result<()> {
        let format = match (args.markdown, self.json) {
            (true, _) => Format::Markdown,
            (_, true) => Format::Json,
            _ => Format::Text,
        };
        print(&commands::layers(args.name.as_deref(), format)?)
    }

    pub fn export(&self, args: arguments::Export) -> Result<()> {
        let (mut to, from) = (TfliteOptions::default(), args.options);
        (to.layout, to.batch, to.streaming) = (from.layout, from.batch.0, from.streaming);
        (to.int8_io, to.keep_float) = (from.int8_io, from.keep_float);
        (to.per_channel_dense, to.tolerance) = (from.per_channel_dense, from.tolerance);
        (to.calibration_samples, to.header, to.ids) =
            (from.calibration_samples, from.header, args.ids);
        (to.threshold, to.integer_inputs) = (from.threshold, args.integer_inputs);
        let form = match args.quantize {
            _ if args.onnx => {
                let mut options = OnnxOptions::default();
                (options.ids, options.integer_inputs) = (to.ids, to.integer_inputs);
                Export::Onnx(options)
            }
            _ if args.bin => Export::Bin,
            _ if args.ini => Export::Ini,
            _ if args.adapter_only => Export::Adapter,
            _ if args.hf => Export::Hf,
            _ if args.peft => Export::Peft,
            quantize if args.gguf => Export::Gguf(match quantize {
                None | Some(Quantize::Fp16) => GgufType::F16,
                Some(Quantize::Q8_0) => GgufType::Q8_0,
                Some(Quantize::Q4_0) => GgufType::Q4_0,
                Some(_) => bail!("--gguf takes --quantize fp16, q8_0 or q4_0"),
            }),
            quantize => {
                to.quantize = match quantize {
                    None => None,
                    Some(Quantize::Fp16) => Some(Quantization::Fp16),
                    Some(Quantize::Dynamic) => Some(Quantization::Dynamic),
                    Some(Quantize::Int8) => Some(Quantization::Int8),
                    Some(_) => bail!("--tflite takes --quantize fp16, dynamic or int8"),
                };
                Export::Tflite(to)
            }
        };
        let mut job = self.job(args.model, args.weights);
        job.sizes = args.sizes.size;
        self.mention(&commands::export(&job, &form, args.output.as_deref())?)
    }
}
