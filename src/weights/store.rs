//! The values of a model's weights, and their optimizer state.

use std::borrow::Cow;
use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::held::{Held, Streams};
use super::initializer::Sampler;
use super::{Encoded, Initializer, Role, WeightSpec};

/// Indexed by `ParamRef::weight`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Store {
    pub weights: Vec<Weight>,
    /// The digest of the pretrained model that some of them were read from.
    pub base: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Weight {
    pub spec: WeightSpec,
    pub values: Values,
    /// The optimizer's slots, or a statistic's youth, in the order of `spec.shape`.
    pub state: Vec<Vec<f32>>,
    /// Whether it is, and stays, as the pretrained model has it. A checkpoint then leaves it out.
    pub is_of_base: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Values {
    Float(Held<f32>),
    Encoded(Encoded),
}

impl Store {
    /// Fresh weights, without optimizer state.
    pub fn initialize(specs: &[WeightSpec], seed: u64) -> Result<Self> {
        let weights = specs
            .iter()
            .map(|spec| Weight::initialize(spec, seed).streamed());
        Ok(Self {
            weights: weights.collect::<Result<_>>()?,
            base: None,
        })
    }

    /// Gives each trainable weight that many slots of optimizer state. New ones are zero.
    pub fn allocate_state(&mut self, slots: usize) {
        for weight in self
            .weights
            .iter_mut()
            .filter(|weight| weight.spec.trainable)
        {
            let size = weight.spec.size();
            weight.state.resize_with(slots, || vec![0.0; size]);
        }
    }

    /// By name, how fast the statistics that started fresh still follow the batch: from 1 toward 0.
    pub fn youth(&self) -> BTreeMap<String, f32> {
        let youth = |weight: &Weight| {
            let youth = *weight.state.first()?.first()?;
            (weight.spec.role == Role::Statistic && youth > 0.0)
                .then(|| (weight.spec.name.clone(), youth))
        };
        self.weights.iter().filter_map(youth).collect()
    }

    /// Training needs it. A statistic that is left out has the youth 0.
    pub fn set_youth(&mut self, youth: &BTreeMap<String, f32>) {
        for Weight { spec, state, .. } in &mut self.weights {
            if spec.role == Role::Statistic {
                *state = vec![vec![
                    youth.get(&spec.name).copied().unwrap_or(0.0);
                    spec.size()
                ]];
            }
        }
    }
}

impl Values {
    /// Encodes the values if `spec` says so.
    pub(super) fn from_floats(spec: &WeightSpec, values: Vec<f32>) -> Self {
        if !spec.is_encoded() {
            return Self::Float(values.into());
        }
        let [_, columns] = spec.matrix_shape();
        Self::Encoded(Encoded::from_rows(spec, |rows, out| {
            out.copy_from_slice(&values[rows.start * columns..rows.end * columns]);
        }))
    }
}

impl Weight {
    pub(super) fn new(spec: &WeightSpec, values: Values) -> Self {
        Self {
            spec: spec.clone(),
            values,
            state: Vec::new(),
            is_of_base: false,
        }
    }

    pub(super) fn initialize(spec: &WeightSpec, seed: u64) -> Self {
        if !spec.is_encoded() {
            let mut values = vec![0.0; spec.size()];
            if spec.initializer != Initializer::Zeros {
                Sampler::new(spec, seed).fill(&mut values);
            }
            return Self::new(spec, Values::Float(values.into()));
        }
        let mut sampler = Sampler::new(spec, seed);
        let encoded = Encoded::from_rows(spec, |rows, out| {
            if rows.start == 0 {
                sampler = Sampler::new(spec, seed);
            }
            sampler.fill(out);
        });
        Self::new(spec, Values::Encoded(encoded))
    }

    /// Moves it to a file, if its spec says so.
    pub fn streamed(mut self) -> Result<Self> {
        if let Some(folder) = &self.spec.streams_from {
            let held: &mut dyn Streams = match &mut self.values {
                Values::Float(values) => values,
                Values::Encoded(encoded) => encoded.held_mut(),
            };
            held.move_to(folder).with_context(|| {
                format!(
                    "cannot write a swap file in {}, the fsu_path",
                    folder.display()
                )
            })?;
        }
        Ok(self)
    }

    /// Whatever reads a streamed weight calls this afterwards.
    pub fn release(&self) {
        match &self.values {
            Values::Float(values) => values.release(),
            Values::Encoded(encoded) => encoded.held().release(),
        }
    }

    /// All values in the order of `spec.shape`. It expands an encoded weight whole.
    pub fn to_floats(&self) -> Cow<'_, [f32]> {
        match &self.values {
            Values::Float(values) => Cow::Borrowed(values),
            Values::Encoded(encoded) => {
                let [rows, columns] = self.spec.matrix_shape();
                let mut values = vec![0.0; rows * columns];
                encoded.expand(0..rows, 0..columns, &mut values, columns);
                Cow::Owned(values)
            }
        }
    }
}
