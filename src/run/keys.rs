//! The `[Model]` keys that only training reads.

use super::measure::Metric;
use crate::config::{Kind, Property, Table};

pub const RUN_KEYS: Table = &[
    Property::new(
        "best_metric",
        Kind::Choice(Metric::NAMES),
        "The validation figure that picks the best epoch; by default accuracy, f1 if a class is rare, else loss.",
    ),
    Property::new(
        "early_stopping_patience",
        Kind::Positive,
        "Stop after this many epochs without a new best.",
    ),
    Property::new(
        "save_every_steps",
        Kind::Positive,
        "Also save the last checkpoint every this many steps.",
    ),
    Property::new(
        "cache_frozen_layers",
        Kind::Bool,
        "Compute the outputs of frozen first layers once, and keep them in a temporary file.",
    )
    .default("true"),
];
