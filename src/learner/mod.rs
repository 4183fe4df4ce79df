//! Weights on an engine: the one way to load them, train a step, infer and save.

mod loss_scale;

use std::ops::Range;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use serde::Serialize;

use crate::diagnostic::{Failure, Input};
use crate::engine::{Attempt, Batch, Cpu, Engine, Fill, Inference, Readings, Training};
use crate::ir::{Knob, to_integer};
use crate::layers::Optimizer;
use crate::weights::{self, Format, LoadOptions, Loaded, Progress, Store, Values, WeightSpec};

pub use loss_scale::LossScale;

pub struct Learner {
    pub engine: Box<dyn Engine>,
    /// Empty until `initialize` or `load`. Compile first, which refuses a model that does not fit.
    pub store: Store,
    pub seed: u64,
    /// Training steps so far.
    pub steps: u64,
    pub loss_scale: LossScale,
}

impl Learner {
    pub fn new(threads: usize) -> Result<Self> {
        Ok(Self {
            engine: Box::new(Cpu::new(threads)?),
            store: Store::default(),
            seed: 0,
            steps: 0,
            loss_scale: LossScale::new(1.0),
        })
    }

    pub fn initialize(&mut self, specs: &[WeightSpec]) {
        self.store = Store::initialize(specs, self.seed);
    }

    /// Gives all that the file held besides the weights. A failure leaves no weights.
    pub fn load(
        &mut self,
        input: Input,
        specs: &[WeightSpec],
        options: LoadOptions,
    ) -> Result<Loaded> {
        // A run's plan has no room for two copies.
        self.store = Store::default();
        let mut loaded = weights::load(
            input,
            specs,
            &LoadOptions {
                seed: self.seed,
                ..options
            },
        )?;
        self.store = std::mem::take(&mut loaded.store);
        Ok(loaded)
    }

    /// One training step; returns its loss. If that is not finite, no weight has changed.
    pub fn train(&mut self, training: &Training, optimizer: &Optimizer, fill: Fill) -> Result<f32> {
        self.engine.limit_threads(training.demand.most_threads);
        let fill = &with_integers(fill, &training.integer_inputs);
        loop {
            let (steps, scale) = (self.steps, self.loss_scale.scale);
            let knobs = &|knob| match knob {
                Knob::LossScale => scale,
                _ => optimizer.knob(knob, steps),
            };
            let batch = Batch {
                share: training.share,
                fill,
                knobs,
                seed: self.seed,
                steps,
            };
            let Attempt { loss, is_applied } =
                self.engine.train(&training.plan, &mut self.store, &batch)?;
            ensure!(
                loss.is_finite(),
                Failure::Diverged(format!("the loss is {loss} at step {}", steps + 1))
            );
            if is_applied {
                self.steps += 1;
                if training.scales_loss {
                    self.loss_scale.count_good_step();
                }
                return Ok(loss);
            }
            ensure!(
                self.loss_scale.back_off(),
                "the gradients overflow FP16 even with a loss scale of 1; lower the learning rate, scale the inputs, or train in FP32"
            );
        }
    }

    pub fn infer(&mut self, inference: &Inference, fill: Fill) -> Result<Readings<'_>> {
        self.engine.limit_threads(inference.demand.most_threads);
        let fill = &with_integers(fill, &inference.integer_inputs);
        self.engine
            .infer(&*inference.program, &self.store, inference.rows, fill)
    }

    /// Gradients may not be finite though the loss was.
    pub fn check_finite(&self) -> Result<()> {
        // A fold, unlike `all`, is vectorized.
        let is_finite = |values: &Vec<f32>| {
            values
                .iter()
                .fold(true, |all, value| all & value.is_finite())
        };
        for weight in &self.store.weights {
            if let Values::Float(values) = &weight.values
                && !weight.state.iter().chain([values]).all(is_finite)
            {
                let (name, steps) = (&weight.spec.name, self.steps);
                bail!(Failure::Diverged(format!(
                    "`{name}` is not finite after step {steps}"
                )));
            }
        }
        Ok(())
    }

    /// Writes the format that the extension names. A `.bin` ends with the `progress`; a `.safetensors`
    /// holds the `metadata`, and the optimizer's state `with_state`.
    pub fn save(
        &self,
        path: &Path,
        optimizer: &Optimizer,
        with_state: bool,
        progress: Progress,
        metadata: &impl Serialize,
    ) -> Result<()> {
        let state = if with_state {
            optimizer.state_names()
        } else {
            &[]
        };
        match Format::of(path)? {
            Format::Bin => weights::save_bin(
                path,
                &self.store,
                Some(progress),
                optimizer.name() == "adam",
            ),
            Format::Safetensors => weights::save_checkpoint(path, &self.store, state, metadata),
        }
    }
}

/// Samples are floats wherever they are read and kept. Ids and classes become integers here.
fn with_integers(
    fill: Fill,
    slots: &[usize],
) -> impl Fn(Range<usize>, &mut [&mut [f32]]) -> Result<()> + Sync {
    move |rows, inputs| {
        fill(rows, inputs)?;
        for &slot in slots {
            inputs[slot]
                .iter_mut()
                .for_each(|value| *value = bytemuck::cast(to_integer(*value)));
        }
        Ok(())
    }
}
