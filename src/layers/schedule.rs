//! The learning rate at each step.

use std::f64::consts::PI;

use super::variant::{self, Variant};
use crate::config::{Properties, Section, keys};
use crate::diagnostic::{Diagnostic, Diagnostics};

keys! { RATE:
    /// The rate at the start.
    learning_rate: f64 = NonNegative, required;
}

keys! { pub DECAY_RATE:
    /// The factor by which the rate falls over decay_steps.
    decay_rate: Option<f64> = AboveZero;
}
keys! { pub DECAY_STEPS:
    /// The length of the decay, in batches.
    decay_steps: Option<usize> = Positive;
}

keys! { pub WARMUP:
    /// Over this many first steps, the rate is scaled up evenly from near 0.
    warmup_steps: usize = Count, default("0"), added;
}

keys! { RANGE:
    /// The rate at the start.
    max_learning_rate: f64 = NonNegative, required;
    /// The rate at the end.
    min_learning_rate: f64 = NonNegative, required;
    use DECAY_STEPS.decay_steps.property.required();
}

keys! { STEPS:
    /// The rates in turn.
    learning_rate: Vec<f64> = List(&NonNegative), required;
    /// The last step, counted from 0, of each rate but the final one.
    iteration: Vec<u64> = List(&Count), required;
}

pub static SCHEDULES: &[Variant] = &[
    Variant {
        name: "constant",
        help: "One rate.",
        keys: &[&[RATE.learning_rate.property], WARMUP.table],
    },
    Variant {
        name: "exponential",
        help: "Falls smoothly by a constant factor.",
        keys: &[
            &[
                RATE.learning_rate.property,
                DECAY_RATE.decay_rate.property.required(),
                DECAY_STEPS.decay_steps.property.required(),
            ],
            WARMUP.table,
        ],
    },
    Variant {
        name: "step",
        help: "Changes at given steps.",
        keys: &[STEPS.table, WARMUP.table],
    },
    Variant {
        name: "cosine",
        help: "Falls along half a cosine, and starts again every decay_steps.",
        keys: &[RANGE.table, WARMUP.table],
    },
    Variant {
        name: "linear",
        help: "Falls in a straight line, then stays.",
        keys: &[RANGE.table, WARMUP.table],
    },
];

#[derive(Clone, Debug)]
pub struct Schedule {
    pub name: &'static str,
    pub keys: Properties,
}

impl Schedule {
    pub fn parse(section: &Section, errors: &mut Diagnostics) -> Option<Self> {
        let (name, keys) = variant::parse(section, SCHEDULES, None, errors)?;
        let schedule = Self { name, keys };
        errors.check(schedule.check())?;
        Some(schedule)
    }

    /// The schedule that an optimizer's own keys describe.
    pub fn of_optimizer(keys: &Properties) -> Result<Self, Diagnostic> {
        let name = match (
            keys.is_set(DECAY_RATE.decay_rate),
            keys.is_set(DECAY_STEPS.decay_steps),
        ) {
            (false, false) => "constant",
            (true, true) => "exponential",
            (true, false) => {
                return Err(keys.error(DECAY_RATE.decay_rate, "`decay_rate` needs `decay_steps`"));
            }
            (false, true) => {
                return Err(keys.error(DECAY_STEPS.decay_steps, "`decay_steps` needs `decay_rate`"));
            }
        };
        Ok(Self {
            name,
            keys: keys.clone(),
        })
    }

    fn check(&self) -> Result<(), Diagnostic> {
        let keys = &self.keys;
        if self.name == "step" {
            let (rates, ends): (Vec<f64>, Vec<u64>) =
                (keys.get(STEPS.learning_rate), keys.get(STEPS.iteration));
            if rates.len() != ends.len() + 1 {
                let message = format!(
                    "{} iterations need {} rates, but there are {}",
                    ends.len(),
                    ends.len() + 1,
                    rates.len()
                );
                return Err(keys.error(STEPS.learning_rate, message));
            }
            if !ends.is_sorted_by(|earlier, later| earlier < later) {
                return Err(keys.error(STEPS.iteration, "the iterations must rise"));
            }
        }
        if keys.try_get(RANGE.min_learning_rate) > keys.try_get(RANGE.max_learning_rate) {
            return Err(keys.error(RANGE.min_learning_rate, "this is above `max_learning_rate`"));
        }
        Ok(())
    }

    /// `step` counts from 0.
    pub fn rate(&self, step: u64) -> f64 {
        let number = |key| self.keys.get(key);
        let progress = || step as f64 / self.keys.get(DECAY_STEPS.decay_steps).unwrap_or(1) as f64;
        let between = |share: f64| {
            number(RANGE.min_learning_rate) * (1.0 - share)
                + number(RANGE.max_learning_rate) * share
        };
        let rate = match self.name {
            "exponential" => {
                number(RATE.learning_rate)
                    * self
                        .keys
                        .get(DECAY_RATE.decay_rate)
                        .unwrap_or(1.0)
                        .powf(progress())
            }
            "step" => {
                let ended = self
                    .keys
                    .get(STEPS.iteration)
                    .partition_point(|&end| end < step);
                self.keys.get(STEPS.learning_rate)[ended]
            }
            "cosine" => between((1.0 + (PI * progress().fract()).cos()) / 2.0),
            "linear" => between((1.0 - progress()).max(0.0)),
            _ => number(RATE.learning_rate),
        };
        let warmup = self.keys.get(WARMUP.warmup_steps).max(1);
        rate * ((step + 1) as f64 / warmup as f64).min(1.0)
    }
}
