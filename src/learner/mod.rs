//! Weights on an engine: the one way to load them, train a step, infer and save.

mod loss_scale;

use std::collections::VecDeque;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use crate::diagnostic::{Failure, Input};
use crate::engine::{Attempt, Batch, Engine, Fill, IndexOutOfRange, Inference, Readings, Training};
use crate::ir::{Knob, to_integer};
use crate::layers::Optimizer;
use crate::weights::{self, Format, LoadOptions, Loaded, Progress, Store, Values, WeightSpec};

pub use loss_scale::LossScale;

const NO_DEVICE: &str = "internal error: this engine cannot work ahead";

pub struct Learner {
    pub engine: Box<dyn Engine>,
    /// Empty until `initialize` or `load`. Compile first, which refuses a model that does not fit.
    /// A device may hold newer values.
    store: Store,
    pub seed: u64,
    /// Training steps so far.
    pub steps: u64,
    pub loss_scale: LossScale,
    /// For each step that a device has yet to finish, whether it scales the loss.
    started: VecDeque<bool>,
    /// Of the store: 2 with a device.
    copies: u64,
}

impl Learner {
    pub fn new(mut engine: Box<dyn Engine>) -> Self {
        Self {
            copies: 1 + u64::from(engine.device().is_some()),
            engine,
            store: Store::default(),
            seed: 0,
            steps: 0,
            loss_scale: LossScale::new(1.0),
            started: VecDeque::new(),
        }
    }

    pub fn store(&mut self) -> Result<&Store> {
        if let Some(device) = self.engine.device() {
            device.fetch(&mut self.store)?;
        }
        Ok(&self.store)
    }

    pub fn store_mut(&mut self) -> Result<&mut Store> {
        self.store()?;
        self.drop_copy();
        Ok(&mut self.store)
    }

    fn drop_copy(&mut self) {
        self.started.clear();
        if let Some(device) = self.engine.device() {
            device.forget();
        }
    }

    /// Training needs it. New state is zero, and a device takes it only when it first trains.
    pub fn allocate_state(&mut self, optimizer: &Optimizer) {
        self.store.allocate_state(optimizer.state_names().len());
    }

    /// With a device's copy.
    pub fn state_bytes(&self) -> u64 {
        let state = self.store.weights.iter().flat_map(|it| &it.state);
        state.map(|it| 4 * it.len() as u64).sum::<u64>() * self.copies
    }

    pub fn initialize(&mut self, specs: &[WeightSpec]) -> Result<()> {
        self.drop_copy();
        self.store = Store::initialize(specs, self.seed)?;
        Ok(())
    }

    /// Gives all that the file held besides the weights. A failure leaves no weights.
    pub fn load(
        &mut self,
        input: Input,
        specs: &[WeightSpec],
        options: LoadOptions,
    ) -> Result<Loaded> {
        // A run's plan has no room for two copies.
        self.drop_copy();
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
        loop {
            let attempt = self.with_batch(training, optimizer, fill, |engine, store, batch| {
                engine.train(&training.plan, store, batch)
            })?;
            let Attempt { loss, is_applied } = attempt;
            ensure!(
                loss.is_finite(),
                Failure::Diverged(format!("the loss is {loss} at step {}", self.steps + 1))
            );
            if is_applied {
                self.count_step(training.scales_loss);
                return Ok(loss);
            }
            ensure!(
                self.loss_scale.back_off(),
                "the gradients overflow FP16 even with a loss scale of 1; lower the learning rate, scale the inputs, or train in FP32"
            );
        }
    }

    /// Whether `start` can be used. Ranks wait for each other within a step in any case.
    pub fn works_ahead(&mut self, training: &Training) -> bool {
        self.engine.device().is_some() && !training.share.has_others()
    }

    /// Hands a training step to the device, as if all that it has yet to finish will succeed.
    pub fn start(&mut self, training: &Training, optimizer: &Optimizer, fill: Fill) -> Result<()> {
        self.with_batch(training, optimizer, fill, |engine, store, batch| {
            engine
                .device()
                .context(NO_DEVICE)?
                .start(&training.plan, store, batch)
        })?;
        self.started.push_back(training.scales_loss);
        Ok(())
    }

    /// The loss of the earliest step that was started. `None` if that step could not be taken: then no later
    /// one was either, and `train` on its batch will cure that or say why.
    pub fn finish(&mut self) -> Result<Option<f32>> {
        let attempt = self.engine.device().context(NO_DEVICE)?.finish();
        match (attempt, self.started.pop_front()) {
            (
                Ok(Attempt {
                    loss,
                    is_applied: true,
                }),
                Some(scales_loss),
            ) => {
                self.count_step(scales_loss);
                Ok(Some(loss))
            }
            (Err(error), _) if !error.is::<IndexOutOfRange>() => Err(error),
            _ => {
                self.started.clear();
                Ok(None)
            }
        }
    }

    fn count_step(&mut self, scales_loss: bool) {
        self.steps += 1;
        if scales_loss {
            self.loss_scale.count_good_step();
        }
    }

    /// The batch is that of the step after those started.
    fn with_batch<T>(
        &mut self,
        training: &Training,
        optimizer: &Optimizer,
        fill: Fill,
        work: impl FnOnce(&mut dyn Engine, &mut Store, &Batch) -> Result<T>,
    ) -> Result<T> {
        let (steps, mut loss_scale) = (self.steps + self.started.len() as u64, self.loss_scale);
        self.started
            .iter()
            .filter(|&&scales| scales)
            .for_each(|_| loss_scale.count_good_step());
        let batch = Batch {
            share: training.share,
            fill: &with_integers(fill, &training.integer_inputs),
            knobs: &|knob| match knob {
                Knob::LossScale => loss_scale.scale,
                _ => optimizer.knob(knob, steps),
            },
            seed: self.seed,
            steps,
        };
        work(&mut *self.engine, &mut self.store, &batch)
    }

    pub fn infer(&mut self, inference: &Inference, fill: Fill) -> Result<Readings<'_>> {
        self.engine.limit_threads(inference.demand.most_threads);
        let fill = &with_integers(fill, &inference.integer_inputs);
        self.engine
            .infer(&*inference.program, &self.store, inference.rows, fill)
    }

    /// Gradients may not be finite though the loss was.
    pub fn check_finite(&mut self) -> Result<()> {
        if self
            .engine
            .device()
            .is_some_and(|device| !device.has_ruined_weight())
        {
            return Ok(());
        }
        let steps = self.steps;
        // A fold, unlike `all`, is vectorized.
        let is_finite = |values: &[f32]| {
            values
                .iter()
                .fold(true, |all, value| all & value.is_finite())
        };
        for weight in &self.store()?.weights {
            if let Values::Float(values) = &weight.values
                && weight.spec.streams_from.is_none()
                && !(is_finite(values) && weight.state.iter().all(|it| is_finite(it)))
            {
                let name = &weight.spec.name;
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
        &mut self,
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
                self.store()?,
                Some(progress),
                optimizer.name() == "adam",
            ),
            Format::Safetensors => weights::save_checkpoint(path, self.store()?, state, metadata),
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
