//! Applies `--quantize`: calibrates int8, and refuses a file that no longer agrees with the model.

use std::collections::HashSet;

use anyhow::{Result, bail};

use super::compare::{Comparison, Judge, LayerLoss, Reference};
use super::layer_names::{as_option, matcher, written_name};
use super::options::{Quantization, TfliteOptions};
use super::runner::{Machine, Written};
use super::samples::Samples;
use crate::data::Split;
use crate::formats::tflite;
use crate::formats::tflite::quantize::{Calibration, Int8, Mode, Recipe};

/// Training samples that a quantized file is measured on when there is no other set.
const TRAINING_CHECK_SAMPLES: usize = 1000;
/// Rare large values may be real, so they are clipped only if that leaves half as many changed
/// answers, less this share.
const LEAST_GAIN: f64 = 0.0025;
/// Clipped with some room above the ordinary values, a spike can still be told from them.
const HEADROOMS: [f32; 2] = [4.0, 1.0];

/// What the report says of a quantized file.
pub struct Findings {
    pub losses: Vec<LayerLoss>,
    /// The layers with float ops, each with the reason.
    pub float_layers: Vec<(String, String)>,
    pub clips_spikes: bool,
}

/// The quantized file, and how it does.
pub struct Quantized {
    pub written: Written,
    pub comparison: Comparison,
    pub findings: Findings,
    /// The least score of an anomaly in this file.
    pub threshold: Option<f32>,
}

/// For a search: the int8 file with float ends and with int8 ones, and how the first does. Nothing is refused.
pub fn try_int8(
    float: &tflite::Model,
    judge: &Judge,
    options: &TfliteOptions,
    machine: &mut Machine,
) -> Result<([Written; 2], Comparison)> {
    let mut quantizer = Quantizer::new(Quantization::Int8, float, judge, options, machine)?;
    let (_, written, comparison) = quantizer.attempt(&[], machine)?;
    quantizer.has_int8_ends = true;
    Ok((
        [
            written,
            Written::new(quantizer.recipe(&[], machine)?.whole()?)?,
        ],
        comparison,
    ))
}

pub fn quantize(
    mode: Quantization,
    float: &tflite::Model,
    judge: &Judge,
    options: &TfliteOptions,
    machine: &mut Machine,
) -> Result<Quantized> {
    let kept = Vec::from_iter(options.keep_float.iter().map(String::as_str));
    let quantizer = Quantizer::new(mode, float, judge, options, machine)?;
    let (recipe, written, comparison) = quantizer.attempt(&kept, machine)?;
    let excess = quantizer.excess(&comparison);
    if excess.is_some() {
        tracing::info!(
            "Quantizing changes too many answers; looking for the layers to leave in float"
        );
    }
    let losses = judge.layer_losses(machine, &quantizer.reference, &recipe)?;
    if let Some((output, share)) = excess {
        bail!(
            "quantizing changes {:.1}% of the answers of `{}`, so nothing was written\n\
             help: {}\nhelp: --tolerance PERCENT accepts more than {}%, and `quantize_aware = true` in [Model] trains for int8",
            100.0 * share,
            judge.subject.interface.outputs[output].name,
            quantizer.advice(kept, &losses, machine)?,
            options.tolerance
        );
    }
    let mut seen = HashSet::new();
    let float_layers = recipe.float_layers().iter();
    let float_layers = float_layers
        .map(|(layer, reason)| (written_name(layer).to_owned(), reason.clone()))
        .filter(|(layer, _)| seen.insert(layer.clone()));
    let findings = Findings {
        losses,
        float_layers: float_layers.collect(),
        clips_spikes: matches!(recipe.mode, Mode::Int8(int8) if int8.headroom.is_some()),
    };
    let found = |it: &Comparison| it.scores.first().and_then(|[_, own]| own.found_threshold);
    let threshold = match judge.samples.set {
        Some((Split::Valid, _)) => found(&comparison),
        _ if found(&comparison).is_none() => None,
        _ => match judge.samples.for_thresholds()? {
            Some(valid) => found(&judge.compare(
                machine,
                &written.file,
                &valid,
                usize::MAX,
                Some(&quantizer.reference),
            )?),
            None => None,
        },
    };
    Ok(Quantized {
        written,
        comparison,
        findings,
        threshold,
    })
}

struct Quantizer<'a> {
    mode: Quantization,
    float: &'a tflite::Model,
    judge: &'a Judge<'a>,
    options: &'a TfliteOptions,
    calibrated: Option<(Calibration, Samples<'a>)>,
    reference: Reference,
    has_int8_ends: bool,
    wide_layers: Vec<String>,
}

impl<'q> Quantizer<'q> {
    fn new(
        mode: Quantization,
        float: &'q tflite::Model,
        judge: &'q Judge<'q>,
        options: &'q TfliteOptions,
        machine: &mut Machine,
    ) -> Result<Self> {
        let mut quantizer = Self {
            mode,
            float,
            judge,
            options,
            calibrated: None,
            reference: judge.reference(machine)?,
            has_int8_ends: options.int8_io,
            wide_layers: judge.subject.model.layers_of_wide_values(),
        };
        if mode == Quantization::Int8 {
            let samples = judge.samples.for_calibration()?;
            quantizer.calibrated = Some((quantizer.calibrate(float, &samples, machine)?, samples));
        }
        Ok(quantizer)
    }

    fn calibrate(
        &self,
        file: &tflite::Model,
        samples: &Samples,
        machine: &mut Machine,
    ) -> Result<Calibration> {
        let (subject, rows) = (self.judge.subject, machine.rows);
        let mut calibration = Calibration::new(file, subject.states);
        let program = machine.compile_file(file, &calibration.watched)?;
        samples.each(rows, self.options.calibration_samples.get(), |batch| {
            let mut include = |tensors: &[&[f32]]| {
                let used = tensors
                    .iter()
                    .map(|x| &x[..(x.len() * batch.count).div_ceil(rows)]);
                calibration.include(&Vec::from_iter(used));
            };
            machine
                .run_file(subject, &program, &batch.raw, &mut include)
                .map(drop)
        })?;
        Ok(calibration)
    }

    /// The file with these lists of layers left in float, and how it does on the checking set.
    fn attempt(
        &self,
        kept: &[&str],
        machine: &mut Machine,
    ) -> Result<(Recipe<'_>, Written, Comparison)> {
        let recipe = self.recipe(kept, machine)?;
        let written = Written::new(recipe.whole()?)?;
        let (judge, reference) = (self.judge, Some(&self.reference));
        let most = match judge.samples.set {
            Some((Split::Train, _)) => TRAINING_CHECK_SAMPLES,
            _ => usize::MAX,
        };
        let comparison = judge.compare(machine, &written.file, &judge.samples, most, reference)?;
        Ok((recipe, written, comparison))
    }

    fn recipe(&self, kept: &[&str], machine: &mut Machine) -> Result<Recipe<'_>> {
        let kept = matcher(kept, self.float)?;
        let recipe = |mode| Recipe::new(self.float, mode, self.options.per_channel_dense, &kept);
        let Some((calibration, samples)) = &self.calibrated else {
            return recipe(match self.mode {
                Quantization::Fp16 => Mode::Half,
                _ => Mode::Dynamic,
            });
        };
        let int8 = |headroom| {
            recipe(Mode::Int8(Int8 {
                calibration,
                headroom,
                ends: self.has_int8_ends,
                wide_layers: &self.wide_layers,
            }))
        };
        let mut best = int8(None)?;
        if !calibration.has_spikes() || self.judge.subject.model.settings.is_quantize_aware() {
            return Ok(best);
        }
        let changed = |recipe: &Recipe, machine: &mut Machine| -> Result<f64> {
            let (most, reference) = (self.options.calibration_samples.get(), &self.reference);
            let file = recipe.whole()?;
            let comparison = self
                .judge
                .compare(machine, &file, samples, most, Some(reference))?;
            Ok(comparison.most_changed().1)
        };
        let mut to_beat = changed(&best, machine)? / 2.0 - LEAST_GAIN;
        for headroom in HEADROOMS {
            if to_beat <= 0.0 {
                break;
            }
            let mut clipped = int8(Some(headroom))?;
            let later = self.calibrate(&clipped.with_clipped_inputs(), samples, machine)?;
            clipped.narrow_to(&later, headroom);
            let share = changed(&clipped, machine)?;
            if share < to_beat {
                (best, to_beat) = (clipped, share);
            }
        }
        Ok(best)
    }

    /// The output with more changed answers than are tolerated, and their share.
    fn excess(&self, comparison: &Comparison) -> Option<(usize, f64)> {
        Some(comparison.most_changed()).filter(|(_, share)| 100.0 * share > self.options.tolerance)
    }

    /// Leaves more and more of the layers that lose the most in float, until the file agrees.
    fn advice<'a>(
        &self,
        mut kept: Vec<&'a str>,
        mut losses: &'a [LayerLoss],
        machine: &mut Machine,
    ) -> Result<String> {
        let given = kept.len();
        while !losses.is_empty() {
            let more = ((kept.len() - given) / 3).clamp(1, losses.len());
            kept.extend(losses[..more].iter().map(|loss| &*loss.layer));
            losses = &losses[more..];
            if self.excess(&self.attempt(&kept, machine)?.2).is_none() {
                return Ok(format!("it agrees with {}", as_option(&kept)));
            }
        }
        Ok("the output does not fit one int8 scale; leave out --int8-io".to_owned())
    }
}
