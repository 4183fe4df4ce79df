//! The learning rate at each step.

use std::f64::consts::PI;

use super::variant::{self, Variant};
use crate::config::{Kind, Properties, Property, Section, Table};
use crate::diagnostic::{Diagnostic, Diagnostics};

const RATE: Property =
    Property::new("learning_rate", Kind::NonNegative, "The rate at the start.").required();

pub const DECAY_RATE: Property = Property::new(
    "decay_rate",
    Kind::AboveZero,
    "The factor by which the rate falls over decay_steps.",
);
pub const DECAY_STEPS: Property = Property::new(
    "decay_steps",
    Kind::Positive,
    "The length of the decay, in batches.",
);

pub const WARMUP: Table = &[Property::new(
    "warmup_steps",
    Kind::Count,
    "Over this many first steps, the rate is scaled up evenly from near 0.",
)
.default("0")
.added()];

const RANGE: Table = &[
    Property::new(
        "max_learning_rate",
        Kind::NonNegative,
        "The rate at the start.",
    )
    .required(),
    Property::new(
        "min_learning_rate",
        Kind::NonNegative,
        "The rate at the end.",
    )
    .required(),
    DECAY_STEPS.required(),
];

const STEPS: Table = &[
    Property::new(
        "learning_rate",
        Kind::List(&Kind::NonNegative),
        "The rates in turn.",
    )
    .required(),
    Property::new(
        "iteration",
        Kind::List(&Kind::Count),
        "The last step, counted from 0, of each rate but the final one.",
    )
    .required(),
];

pub static SCHEDULES: &[Variant] = &[
    Variant {
        name: "constant",
        help: "One rate.",
        keys: &[&[RATE], WARMUP],
    },
    Variant {
        name: "exponential",
        help: "Falls smoothly by a constant factor.",
        keys: &[
            &[RATE, DECAY_RATE.required(), DECAY_STEPS.required()],
            WARMUP,
        ],
    },
    Variant {
        name: "step",
        help: "Changes at given steps.",
        keys: &[STEPS, WARMUP],
    },
    Variant {
        name: "cosine",
        help: "Falls along half a cosine, and starts again every decay_steps.",
        keys: &[RANGE, WARMUP],
    },
    Variant {
        name: "linear",
        help: "Falls in a straight line, then stays.",
        keys: &[RANGE, WARMUP],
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
        let name = match (keys.is_set("decay_rate"), keys.is_set("decay_steps")) {
            (false, false) => "constant",
            (true, true) => "exponential",
            (true, false) => {
                return Err(keys.error("decay_rate", "`decay_rate` needs `decay_steps`"));
            }
            (false, true) => {
                return Err(keys.error("decay_steps", "`decay_steps` needs `decay_rate`"));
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
                (keys.get("learning_rate"), keys.get("iteration"));
            if rates.len() != ends.len() + 1 {
                let message = format!(
                    "{} iterations need {} rates, but there are {}",
                    ends.len(),
                    ends.len() + 1,
                    rates.len()
                );
                return Err(keys.error("learning_rate", message));
            }
            if !ends.is_sorted_by(|earlier, later| earlier < later) {
                return Err(keys.error("iteration", "the iterations must rise"));
            }
        }
        if keys.get::<Option<f64>>("min_learning_rate") > keys.get("max_learning_rate") {
            return Err(keys.error("min_learning_rate", "this is above `max_learning_rate`"));
        }
        Ok(())
    }

    /// `step` counts from 0.
    pub fn rate(&self, step: u64) -> f64 {
        let number = |key| self.keys.get::<f64>(key);
        let progress = || step as f64 / self.keys.get::<u64>("decay_steps") as f64;
        let between = |share: f64| {
            number("min_learning_rate") * (1.0 - share) + number("max_learning_rate") * share
        };
        let rate = match self.name {
            "exponential" => number("learning_rate") * number("decay_rate").powf(progress()),
            "step" => {
                let ended = self
                    .keys
                    .get::<Vec<u64>>("iteration")
                    .partition_point(|&end| end < step);
                self.keys.get::<Vec<f64>>("learning_rate")[ended]
            }
            "cosine" => between((1.0 + (PI * progress().fract()).cos()) / 2.0),
            "linear" => between((1.0 - progress()).max(0.0)),
            _ => number("learning_rate"),
        };
        let warmup = self.keys.get::<u64>("warmup_steps").max(1);
        rate * ((step + 1) as f64 / warmup as f64).min(1.0)
    }
}
