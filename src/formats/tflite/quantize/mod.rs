//! Turns a float model into one with fp16 weights, int8 weights, or int8 throughout.

mod calibration;
mod ends;
mod int8;
mod plan;
mod trained;
mod values;
mod weights;

use anyhow::Result;

use super::format::{Model, Quantization, Type};
use ends::Front;
use plan::Plan;
use values::Range;

pub use calibration::Calibration;
pub use trained::TRAINED_RANGE;

#[derive(Clone, Copy)]
pub enum Mode<'a> {
    Half,
    Dynamic,
    Int8(Int8<'a>),
}

#[derive(Clone, Copy)]
pub struct Int8<'a> {
    pub calibration: &'a Calibration,
    /// The few values far beyond all others are clipped, at this multiple of the others' size.
    pub headroom: Option<f32>,
    /// Whether the file's inputs and outputs are int8 too.
    pub ends: bool,
    /// The layers whose values fit no int8 scale.
    pub wide_layers: &'a [String],
}

/// A float model, and how it is to be quantized.
pub struct Recipe<'a> {
    pub mode: Mode<'a>,
    dense_per_channel: bool,
    float: Model,
    plan: Plan,
    /// For each tensor, with int8.
    ranges: Vec<Range>,
}

impl<'a> Recipe<'a> {
    /// `kept` says which layers must stay float. With `dense_per_channel`, a dense layer has a scale
    /// for each unit, which older runtimes misread or refuse.
    pub fn new(
        float: &Model,
        mode: Mode<'a>,
        dense_per_channel: bool,
        kept: &dyn Fn(&str) -> bool,
    ) -> Result<Self> {
        let (mut float, mut ranges) = (float.clone(), Vec::new());
        let plan = match mode {
            Mode::Half => Plan::for_weights(&float, false, kept),
            Mode::Dynamic => Plan::for_weights(&float, true, kept),
            Mode::Int8(int8) => {
                ranges = int8.calibration.ranges(int8.headroom);
                trained::take_ranges(&mut float, &mut ranges)?;
                ends::arrange(&mut float, &mut ranges, int8, kept)?
            }
        };
        Ok(Self {
            mode,
            dense_per_channel,
            float,
            plan,
            ranges,
        })
    }

    /// The float model, but with inputs that are clipped as those of the int8 one are.
    pub fn with_clipped_inputs(&self) -> Model {
        let mut model = self.float.clone();
        for input in 0..model.inputs.len() {
            let scaled = Front::of(&model, input).scaled();
            let step = self.ranges[scaled].size() / f32::from(i16::MAX);
            if step.is_normal() {
                model.tensors[scaled].kind = Type::INT16;
                model.tensors[scaled].quantization = Some(Quantization {
                    scales: vec![step],
                    zero_points: vec![0],
                    axis: 0,
                });
            }
        }
        model
    }

    /// Takes the ranges of `with_clipped_inputs`. In later layers, what is left of a spike comes in
    /// all sizes, and could not be told from the rest.
    pub fn narrow_to(&mut self, calibration: &Calibration, headroom: f32) {
        let ranges = calibration.ranges(Some(headroom));
        for &tensor in &calibration.watched {
            self.ranges[tensor] = ranges[tensor];
        }
    }

    pub fn whole(&self) -> Result<Model> {
        self.apply(&self.plan)
    }

    /// The model with only the chosen layers quantized, and float at both ends.
    pub fn only(&self, chosen: impl Fn(&str) -> bool) -> Result<Model> {
        self.apply(&self.plan.only(&self.float, chosen))
    }

    /// The layer of each quantized operator, in run order.
    pub fn layers(&self) -> impl Iterator<Item = &str> {
        let operators = self.float.operators.iter().zip(&self.plan.quantized);
        operators.filter_map(|(operator, &quantized)| quantized.then_some(&*operator.layer))
    }

    /// The layers that keep float operators, each with the reason.
    pub fn float_layers(&self) -> &[(String, String)] {
        &self.plan.float_layers
    }

    fn apply(&self, plan: &Plan) -> Result<Model> {
        match self.mode {
            Mode::Half => weights::half(&self.float, plan),
            Mode::Dynamic => weights::dynamic(&self.float, plan, self.dense_per_channel),
            Mode::Int8(int8) => int8::int8(self, plan, int8.calibration.states),
        }
    }
}
