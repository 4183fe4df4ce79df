//! Optimizers, as formulas from a weight and its gradient to its next value.

use anyhow::Result;

use super::schedule::{DECAY_RATE, DECAY_STEPS, Schedule, WARMUP};
use super::variant::{self, Variant};
use crate::config::{Properties, Property, Section, Table, keys};
use crate::diagnostic::{Diagnostic, Diagnostics, Span};
use crate::ir::{Builder, Id, Knob, Unary};

keys! { RATE:
    /// The rate, unless there is a [LearningRateScheduler].
    learning_rate: Option<f64> = NonNegative;
}
keys! { EPSILON:
    /// Added to the root of the second moment.
    epsilon: f64 = AboveZero, default("1e-7");
}
keys! { LAZY:
    /// The rows of an embedding that have no gradient in a step keep their values and state, and cost no time.
    lazy: bool = Bool, default("false"), added;
}
const DECAY: Table = &[
    DECAY_RATE.decay_rate.property,
    DECAY_STEPS.decay_steps.property,
    WARMUP.warmup_steps.property,
];

keys! { SGD:
    use RATE.learning_rate.property.default("0.0001");
    /// The share of the velocity that each step keeps.
    momentum: f32 = Fraction, default("0"), added;
    /// Look ahead along the velocity.
    nesterov: bool = Bool, default("false"), added;
}

keys! { ADAM:
    use RATE.learning_rate.property.default("0.001");
    /// The share of the first moment that each step keeps.
    beta1: f64 = Fraction, default("0.9");
    /// The same for the second moment.
    beta2: f64 = Fraction, default("0.999");
    /// Add epsilon after the bias correction, as PyTorch does.
    torch_ref: bool = Bool, default("false");
}

keys! { ADAMW:
    use EPSILON.epsilon.property.default("1e-8");
    /// Each step shrinks every trained weight by this times the rate.
    weight_decay: f32 = NonNegative, default("0");
}

pub static OPTIMIZERS: &[Variant] = &[
    Variant {
        name: "adam",
        help: "Adam, the default.",
        keys: &[ADAM.table, EPSILON.table, LAZY.table, DECAY],
    },
    Variant {
        name: "adamw",
        help: "Adam with decoupled weight decay.",
        keys: &[ADAM.table, ADAMW.table, LAZY.table, DECAY],
    },
    Variant {
        name: "sgd",
        help: "Gradient descent.",
        keys: &[SGD.table, LAZY.table, DECAY],
    },
];

#[derive(Clone, Debug)]
pub struct Optimizer {
    name: &'static str,
    keys: Properties,
    schedule: Schedule,
    has_scheduler_section: bool,
}

/// Plain gradient descent, for a model that names no optimizer.
impl Default for Optimizer {
    fn default() -> Self {
        let mut section = Section::new("optimizer", Span::on_command_line(""));
        section.set_implied("type", "sgd", &section.span.clone());
        Self::parse(Some(&section), None, &mut Diagnostics::default())
            .expect("the defaults are valid")
    }
}

impl Optimizer {
    /// Checks both sections. There is no optimizer without the first.
    pub fn parse(
        section: Option<&Section>,
        scheduler: Option<&Section>,
        errors: &mut Diagnostics,
    ) -> Option<Self> {
        let schedule = scheduler.map(|section| Schedule::parse(section, errors));
        let (name, keys) = variant::parse(section?, OPTIMIZERS, Some("adam"), errors)?;
        if keys.try_get(SGD.nesterov) == Some(true) && keys.get(SGD.momentum) == 0.0 {
            errors.push(keys.error(SGD.nesterov, "`nesterov` needs a `momentum` above 0"));
        }
        let schedule = match schedule {
            Some(schedule) => errors.check(Self::defer_to(schedule?, &keys))?,
            None => errors.check(Schedule::of_optimizer(&keys))?,
        };
        Some(Self {
            name,
            keys,
            schedule,
            has_scheduler_section: scheduler.is_some(),
        })
    }

    /// Refuses the optimizer's own schedule beside a scheduler section.
    fn defer_to(mut schedule: Schedule, keys: &Properties) -> Result<Schedule, Diagnostic> {
        let clashes = |key: &&Property| {
            keys.is_set(key) && (**key != **WARMUP.warmup_steps || schedule.keys.is_set(key))
        };
        if let Some(key) = DECAY.iter().find(clashes) {
            let error = keys.error(
                key,
                format!("`{key}` cannot be used beside a scheduler section"),
            );
            return Err(error.related(&schedule.keys.span, "this sets the schedule"));
        }
        if keys.is_set(RATE.learning_rate) {
            tracing::warn!(
                "{}: [LearningRateScheduler] overrides this learning_rate",
                keys.span_of(RATE.learning_rate)
            );
        }
        schedule.keys.inherit(keys, &[WARMUP.warmup_steps]);
        Ok(schedule)
    }

    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The type and keys of `[Optimizer]`, then those of `[LearningRateScheduler]` if there is one.
    pub fn sections(&self) -> Vec<(&'static str, &Properties)> {
        let mut sections = vec![(self.name, &self.keys)];
        sections.extend(
            self.has_scheduler_section
                .then_some((self.schedule.name, &self.schedule.keys)),
        );
        sections
    }

    /// `step` counts from 0.
    pub fn rate(&self, step: u64) -> f64 {
        self.schedule.rate(step)
    }

    pub fn is_lazy(&self) -> bool {
        self.keys.get(LAZY.lazy)
    }

    /// The tensors kept beside each trained weight.
    pub fn state_names(&self) -> &'static [&'static str] {
        match self.name {
            "sgd" if self.keys.get(SGD.momentum) == 0.0 => &[],
            "sgd" => &["velocity"],
            _ => &["m", "v"],
        }
    }

    /// For the training step that follows so many.
    pub fn knob(&self, knob: Knob, steps: u64) -> f32 {
        let correction = |key| 1.0 - self.keys.get::<f64>(key).powf(steps as f64 + 1.0);
        let root = || correction(ADAM.beta2).sqrt();
        // Both forms of Adam are `rate · m / (√v + epsilon)`; they differ only in that epsilon.
        let value = match knob {
            Knob::Epsilon if self.keys.get(ADAM.torch_ref) => {
                self.keys.get(EPSILON.epsilon) * root()
            }
            Knob::Epsilon => self.keys.get(EPSILON.epsilon),
            Knob::CorrectedRate if self.name != "sgd" => {
                self.rate(steps) * root() / correction(ADAM.beta1)
            }
            _ => self.rate(steps),
        };
        value as f32
    }

    /// The next weight and state.
    pub fn update(
        &self,
        ops: &mut Builder,
        weight: Id,
        gradient: Id,
        state: &[Id],

        rate_factor: f32,
    ) -> Result<(Id, Vec<Id>)> {
        let (direction, state) = match *state {
            [velocity] => self.momentum(ops, gradient, velocity)?,
            [m, v] => self.adam(ops, gradient, [m, v])?,
            _ => (gradient, Vec::new()),
        };
        let mut kept = weight;
        if let Some(decay) = self
            .keys
            .try_get(ADAMW.weight_decay)
            .filter(|&decay| decay > 0.0)
        {
            let rate = ops.knob(Knob::Rate);
            let shrink = ops.scale(rate, -decay * rate_factor)?;
            let factor = ops.offset(shrink, 1.0)?;
            kept = ops.mul(weight, factor)?;
        }
        let rate = ops.knob(Knob::CorrectedRate);
        let size = ops.scale(rate, rate_factor)?;
        let change = ops.mul(size, direction)?;
        Ok((ops.sub(kept, change)?, state))
    }

    fn momentum(&self, ops: &mut Builder, gradient: Id, velocity: Id) -> Result<(Id, Vec<Id>)> {
        let mut push = |velocity| {
            let kept = ops.scale(velocity, self.keys.get(SGD.momentum))?;
            ops.add(kept, gradient)
        };
        let velocity = push(velocity)?;
        let direction = if self.keys.get(SGD.nesterov) {
            push(velocity)?
        } else {
            velocity
        };
        Ok((direction, vec![velocity]))
    }

    fn adam(&self, ops: &mut Builder, gradient: Id, [m, v]: [Id; 2]) -> Result<(Id, Vec<Id>)> {
        let square = ops.mul(gradient, gradient)?;
        let mut average = |old, new, key| {
            let beta: f64 = self.keys.get(key);
            let (kept, taken) = (
                ops.scale(old, beta as f32)?,
                ops.scale(new, (1.0 - beta) as f32)?,
            );
            ops.add(kept, taken)
        };
        let (m, v) = (
            average(m, gradient, ADAM.beta1)?,
            average(v, square, ADAM.beta2)?,
        );
        let (root, epsilon) = (ops.unary(Unary::Sqrt, v)?, ops.knob(Knob::Epsilon));
        let divisor = ops.add(root, epsilon)?;
        Ok((ops.div(m, divisor)?, vec![m, v]))
    }
}
