//! What changes in a file once it has been checked: a front end leaves it, and thresholds and integer inputs enter it.

use anyhow::{Context, Result, bail};
use tracing::info;

use super::describe::{Subject, output_metadata};
use super::layer_names::matcher;
use super::options::{Quantization, TfliteOptions};
use super::runner::Written;
use crate::formats::tflite::micro::{Beside, Mel};
use crate::formats::{Feeding, tflite};
use crate::run::reading::{Meaning, OutputForm, Reading};

const DECISION: &str = "decision";

#[derive(Clone, Default)]
pub struct Finishing {
    /// What the header is to hold beside the file.
    pub beside: Beside,
    decision: Option<Decision>,
    feeding: Vec<Feeding>,
}

#[derive(Clone)]
struct Decision {
    class: String,
    column: usize,
    threshold: f32,
    /// The one value of the output is the probability of the other class.
    is_complement: bool,
}

impl Finishing {
    /// `is_for_board` says that there will be a header.
    pub fn new(
        subject: &Subject,
        float: &tflite::Model,
        options: &TfliteOptions,
        is_for_board: bool,
    ) -> Result<Self> {
        let kept = matcher(
            &Vec::from_iter(options.keep_float.iter().map(String::as_str)),
            float,
        )?;
        let is_plain = options.quantize == Some(Quantization::Int8)
            && options.batch.map(usize::from) == Some(1)
            && !options.streaming
            && subject.fitted.input_affine(0).is_none();
        let front_end = subject
            .model
            .front_end()
            .filter(|(layer, _)| is_for_board && is_plain && !kept(layer));
        let mut finishing = Self {
            beside: Beside {
                front_end: front_end.map(|it| it.1),
                threshold: None,
            },
            decision: None,
            feeding: subject.feeding.clone(),
        };
        let form = &reading_of(float)?.outputs[0];
        if let Meaning::Score { threshold } = form.meaning {
            finishing.beside.threshold = threshold;
        }
        if let Some((class, threshold)) = &options.threshold {
            finishing.decision = Some(Decision::new(form, class, *threshold)?);
        }
        Ok(finishing)
    }

    /// A quantized file's scores differ a little, so it gets the threshold that its own give.
    pub fn apply(&mut self, written: Written, found_threshold: Option<f32>) -> Result<Written> {
        let (mut file, beside) = (written.file.clone(), &mut self.beside);
        beside.front_end.take_if(|mel| {
            let stays = !mel.cut_from(&mut file);
            if stays {
                info!("The spectrogram stays in the file, since a float layer reads it");
            }
            stays
        });
        for (input, &feeding) in self.feeding.iter().enumerate() {
            file.feed_as(input, feeding);
        }
        let is_fed_floats = self.feeding.iter().all(|&it| it == Feeding::Floats);
        if is_fed_floats
            && beside.front_end.is_none()
            && beside.threshold.is_none()
            && self.decision.is_none()
        {
            return Ok(written);
        }
        let mut reading = reading_of(&file)?;
        if let Some(mel) = &beside.front_end {
            reading.inputs[0] = ([1, mel.frames(), mel.bands], false);
            reading.front_end = Some(mel.clone());
            file.metadata.inputs[0].description = describe(mel);
        }
        if let Meaning::Score { threshold } = &mut reading.outputs[0].meaning {
            beside.threshold = self
                .decision
                .as_ref()
                .map(|it| it.threshold)
                .or(found_threshold)
                .or(*threshold);
            *threshold = beside.threshold;
            file.metadata.outputs[0] = output_metadata(&reading.outputs[0]);
        }
        if let Some(Decision {
            class,
            column,
            threshold,
            is_complement,
        }) = &self.decision
        {
            let bound = if *is_complement {
                1.0 - threshold
            } else {
                *threshold
            };
            file.add_decision(DECISION, *column, bound, *is_complement);
            let form = OutputForm {
                name: DECISION.to_owned(),
                size: 1,
                meaning: Meaning::Plain,
            };
            let description = format!("1 where `{class}` has at least {threshold}, and else 0.");
            file.metadata.outputs.push(tflite::PortMetadata {
                description,
                ..output_metadata(&form)
            });
            reading.outputs.push(form);
        }
        file.metadata.own = Some(serde_json::to_string(&reading)?);
        Written::new(file)
    }
}

fn reading_of(file: &tflite::Model) -> Result<Reading> {
    Ok(serde_json::from_str(
        file.metadata
            .own
            .as_deref()
            .context("the export has no description")?,
    )?)
}

fn describe(mel: &Mel) -> String {
    let (
        frames,
        Mel {
            bands, sample_rate, ..
        },
    ) = (mel.frames(), mel);
    format!(
        "{frames} frames, the oldest first, of {bands} log-mel bands of sound at {sample_rate} Hz, as the front end in the C header computes them."
    )
}

impl Decision {
    fn new(form: &OutputForm, class: &str, threshold: f32) -> Result<Self> {
        let names = match &form.meaning {
            Meaning::OneClassOf(names) | Meaning::Named(names) => names.clone(),
            Meaning::Score { .. } => vec!["anomaly".to_owned()],
            Meaning::Plain | Meaning::Mask { .. } => {
                bail!("--threshold needs a model that gives classes")
            }
        };
        let Some(place) = names.iter().position(|name| name == class) else {
            bail!(
                "--threshold: there is no class `{class}`; they are {}",
                names.join(", ")
            );
        };
        let is_probability = matches!(form.meaning, Meaning::OneClassOf(_));
        if !threshold.is_finite() || is_probability && !(0.0..=1.0).contains(&threshold) {
            bail!("--threshold takes a probability from 0 to 1, not {threshold}");
        }
        Ok(Self {
            class: class.to_owned(),
            column: place.min(form.size - 1),
            threshold,
            is_complement: names.len() > form.size && place == 0,
        })
    }
}
