//! Applies `--quantize`, and calibrates int8.

use std::collections::HashSet;

use anyhow::{Result, bail};
use wildmatch::WildMatch;

use super::describe::Subject;
use super::runner::Machine;
use super::samples::Samples;
use super::{Quantization, TfliteArgs};
use crate::diagnostic::did_you_mean;
use crate::tflite;
use crate::tflite::quantize::{self, Int8Ends, Plan, Range};

pub struct Quantizer<'a> {
    mode: Quantization,
    float: &'a tflite::Model,
    plan: Plan,
    /// For each tensor, with int8.
    ranges: Vec<Range>,
    ends: Option<Int8Ends>,
}

impl<'a> Quantizer<'a> {
    pub fn new(
        mode: Quantization,
        float: &'a tflite::Model,
        subject: &Subject,
        options: &TfliteArgs,
        machine: &mut Machine,
    ) -> Result<Self> {
        let patterns = layer_patterns(&options.keep_float, float)?;
        let kept = |layer: &str| {
            patterns
                .iter()
                .any(|pattern| pattern.matches(written_name(layer)))
        };
        let mut ranges = Vec::new();
        let plan = if mode == Quantization::Int8 {
            ranges = calibrate(float, subject, options.calibration_samples.get(), machine)?;
            Plan::for_int8(float, &ranges, !options.int8_io, &kept)?
        } else {
            Plan::for_weights(float, mode == Quantization::Dynamic, &kept)
        };
        let states = subject.states;
        Ok(Self {
            mode,
            float,
            plan,
            ranges,
            ends: options.int8_io.then_some(Int8Ends { states }),
        })
    }

    pub fn whole(&self) -> Result<tflite::Model> {
        self.apply(&self.plan, self.ends)
    }

    /// The file with only these of `layers()` quantized.
    pub fn only(&self, layers: &[&str]) -> Result<tflite::Model> {
        let layers: HashSet<_> = layers.iter().copied().collect();
        let chosen = |layer: &str| layers.contains(written_name(layer));
        self.apply(&self.plan.only(self.float, chosen), None)
    }

    /// The layers with quantized ops, in run order.
    pub fn layers(&self) -> Vec<&str> {
        let mut seen = HashSet::new();
        let layers = self.plan.layers(self.float).map(written_name);
        layers.filter(|&layer| seen.insert(layer)).collect()
    }

    /// The layers with float ops, each with the reason.
    pub fn float_layers(&self) -> Vec<(String, String)> {
        let mut seen = HashSet::new();
        let layers = self.plan.float_layers.iter();
        let layers = layers.map(|(layer, reason)| (written_name(layer).to_owned(), reason.clone()));
        layers
            .filter(|(layer, _)| seen.insert(layer.clone()))
            .collect()
    }

    fn apply(&self, plan: &Plan, ends: Option<Int8Ends>) -> Result<tflite::Model> {
        match self.mode {
            Quantization::Fp16 => quantize::half(self.float, plan),
            Quantization::Dynamic => quantize::dynamic(self.float, plan),
            Quantization::Int8 => quantize::int8(self.float, plan, &self.ranges, ends),
        }
    }
}

/// A layer with an `activation` or `flatten` key is several layers by now, but one to the user.
pub fn written_name(layer: &str) -> &str {
    layer
        .trim_end_matches("/activation_realized")
        .trim_end_matches("/flatten_realized")
}

fn layer_patterns(names: &[String], float: &tflite::Model) -> Result<Vec<WildMatch>> {
    let layers = || {
        float
            .operators
            .iter()
            .map(|operator| written_name(&operator.layer))
    };
    let pattern = |name: &String| {
        let pattern = WildMatch::new_case_insensitive(name.trim());
        if layers().any(|layer| pattern.matches(layer)) {
            return Ok(pattern);
        }
        let advice = match did_you_mean(name, layers()) {
            Some(layer) => format!("did you mean `{layer}`?"),
            None => "a batch norm or a ReLU is part of the layer before it".to_owned(),
        };
        bail!("--keep-float: the export has no layer `{name}`\nhelp: {advice}")
    };
    names.iter().map(pattern).collect()
}

fn calibrate(
    float: &tflite::Model,
    subject: &Subject,
    most_samples: usize,
    machine: &mut Machine,
) -> Result<Vec<Range>> {
    let samples = Samples::for_calibration(subject.model, subject.fitted)?;
    let watched = quantize::activations(float);
    let program = machine.compile_file(float, &watched)?;
    let mut ranges = vec![Range::default(); float.tensors.len()];
    samples.each(machine.rows, most_samples, |batch| {
        let mut widen = |values: &[&[f32]]| {
            for (&tensor, values) in watched.iter().zip(values) {
                ranges[tensor].include(values);
            }
        };
        machine
            .run_file(subject, &program, &batch.raw, &mut widen)
            .map(drop)
    })?;
    Ok(ranges)
}
