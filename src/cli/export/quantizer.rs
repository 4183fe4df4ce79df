//! Applies `--quantize`: calibrates int8, and refuses a file that no longer agrees with the model.

use std::collections::HashSet;

use anyhow::{Result, bail};

use super::compare::{Comparison, Judge, LayerLoss, Reference};
use super::convert::Written;
use super::layer_names::{as_option, matcher, written_name};
use super::runner::Machine;
use super::samples::Samples;
use super::{Quantization, TfliteArgs};
use crate::data::Split;
use crate::tflite;
use crate::tflite::quantize::{Calibration, Int8, Mode, Recipe};

/// Training samples that a quantized file is measured on when there is no other set.
const TRAINING_CHECK_SAMPLES: usize = 1000;
/// Rare large values may be real, so they are clipped only if that leaves half as many changed
/// answers, less this share.
const LEAST_GAIN: f64 = 0.0025;

/// What the report says of a quantized file.
pub struct Findings {
    pub losses: Vec<LayerLoss>,
    /// The layers with float ops, each with the reason.
    pub float_layers: Vec<(String, String)>,
    pub clips_spikes: bool,
}

pub fn quantize(
    mode: Quantization,
    float: &tflite::Model,
    judge: &Judge,
    options: &TfliteArgs,
    machine: &mut Machine,
) -> Result<(Written, Comparison, Findings)> {
    let kept = Vec::from_iter(options.keep_float.iter().map(String::as_str));
    // A misspelt name is reported before the slow work.
    matcher(&kept, float).map(drop)?;
    let most_samples = options.calibration_samples.get();
    let calibrated =
        (mode == Quantization::Int8).then(|| calibrate(float, judge, most_samples, machine));
    let quantizer = Quantizer {
        mode,
        float,
        judge,
        options,
        calibrated: calibrated.transpose()?,
        reference: judge.reference(machine)?,
    };
    let (recipe, written, comparison) = quantizer.attempt(&kept, machine)?;
    let losses = judge.layer_losses(machine, &quantizer.reference, &recipe)?;
    if let Some((output, share)) = quantizer.excess(&comparison) {
        bail!(
            "quantizing changes {:.1}% of the answers of `{}`, so nothing was written\n\
             help: {}\nhelp: --tolerance PERCENT accepts more than {}%",
            100.0 * share,
            judge.subject.model.outputs[output].name,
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
        clips_spikes: matches!(recipe.mode, Mode::Int8(int8) if int8.clips_spikes),
    };
    Ok((written, comparison, findings))
}

fn calibrate<'a>(
    float: &tflite::Model,
    judge: &Judge<'a>,
    most_samples: usize,
    machine: &mut Machine,
) -> Result<(Calibration, Samples<'a>)> {
    let subject = judge.subject;
    let samples = Samples::for_calibration(subject.model, subject.fitted)?;
    let mut calibration = Calibration::new(float, subject.states);
    let (program, rows) = (
        machine.compile_file(float, &calibration.watched)?,
        machine.rows,
    );
    samples.each(rows, most_samples, |batch| {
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
    Ok((calibration, samples))
}

struct Quantizer<'a> {
    mode: Quantization,
    float: &'a tflite::Model,
    judge: &'a Judge<'a>,
    options: &'a TfliteArgs,
    calibrated: Option<(Calibration, Samples<'a>)>,
    reference: Reference,
}

impl Quantizer<'_> {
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
        let int8 = |clips_spikes| {
            recipe(Mode::Int8(Int8 {
                calibration,
                clips_spikes,
                ends: self.options.int8_io,
            }))
        };
        let plain = int8(false)?;
        if !calibration.has_spikes() {
            return Ok(plain);
        }
        let mut changed = |recipe: &Recipe| -> Result<f64> {
            let (most, reference) = (self.options.calibration_samples.get(), &self.reference);
            let file = recipe.whole()?;
            let comparison = self
                .judge
                .compare(machine, &file, samples, most, Some(reference))?;
            Ok(comparison.most_changed().1)
        };
        let (clipped, worthwhile) = (int8(true)?, changed(&plain)? / 2.0 - LEAST_GAIN);
        let is_better = worthwhile > 0.0 && changed(&clipped)? < worthwhile;
        Ok(if is_better { clipped } else { plain })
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
