//! One sample on which an export is compared with its model.

use std::fmt;

use anyhow::Result;
use serde::Serialize;

use super::Tuned;
use crate::engine::{Inference, Options};
use crate::formats::huggingface::Tokenizer;
use crate::ir::Graph;
use crate::layers::Mode;
use crate::learner::Learner;
use crate::run::measure::largest;
use crate::weights::WeightSpec;

const SENTENCE: &str = "The train to the coast leaves at half past nine, so we had better pack our bags tonight, \
    set the alarm clock, and ask the neighbours to water the plants while we are away for the week.";

pub struct Probe {
    graph: Graph,
    input: Vec<f32>,
    options: Options,
}

#[derive(Serialize)]
pub struct Difference {
    /// The largest, over the largest output.
    pub share: f32,
    /// Rows of outputs, and those whose largest value is in the same place.
    rows: usize,
    same_choice: usize,
}

impl fmt::Display for Difference {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            share,
            rows,
            same_choice,
        } = self;
        write!(
            formatter,
            "outputs differ by at most {share:.1e} of the largest, and {same_choice} of {rows} top choices are the same"
        )
    }
}

impl Probe {
    /// A sentence for a model of text, and noise for any other.
    pub fn new(Tuned { model, base, .. }: Tuned, options: Options) -> Result<Self> {
        let mut random = fastrand::Rng::with_seed(0);
        let (mut input, mut length) = (
            Vec::from_iter((0..model.inputs[0].size()).map(|_| random.f32() - 0.5)),
            None,
        );
        if let Some(tokens) = model.tokens {
            let ids = Tokenizer::open(&base.folder, tokens.vocabulary)?
                .codec
                .encode(SENTENCE, true, None)?;
            length = tokens
                .takes_any_length
                .then_some(ids.len().min(tokens.length));
            input = ids.iter().map(|&id| id as f32).collect();
            input.resize(length.unwrap_or(tokens.length), tokens.pad_id as f32);
        }
        Ok(Self {
            graph: model.lower_with_classes(Mode::Infer, 1, &[], length)?,
            input,
            options,
        })
    }

    /// `load` gives the learner weights of these specs, once they are known to fit.
    pub fn run(
        &self,
        learner: &mut Learner,
        specs: &[WeightSpec],
        load: impl FnOnce(&mut Learner) -> Result<()>,
    ) -> Result<Vec<f32>> {
        let inference = Inference::compile(&*learner.engine, &self.graph, specs, &self.options)?;
        inference.demand.check(&self.options)?;
        load(learner)?;
        let readings = learner.infer(&inference, &|_, slots| {
            slots.iter_mut().for_each(|slot| slot.fill(0.0));
            slots[0].copy_from_slice(&self.input);
            Ok(())
        })?;
        Ok(readings.outputs[0].to_vec())
    }

    pub fn compare(&self, expected: &[f32], found: &[f32]) -> Difference {
        // A NaN must come through.
        let most = |values: &mut dyn Iterator<Item = f32>| {
            values.map(f32::abs).max_by(f32::total_cmp).unwrap_or(0.0)
        };
        let range = most(&mut expected.iter().copied()).max(f32::MIN_POSITIVE);
        let width = self.graph[self.graph.outputs[0]].shape[3];
        let rows = expected.chunks(width).zip(found.chunks(width));
        Difference {
            share: most(&mut expected.iter().zip(found).map(|(a, b)| a - b)) / range,
            rows: rows.len(),
            same_choice: rows.filter(|(a, b)| largest(a) == largest(b)).count(),
        }
    }
}
