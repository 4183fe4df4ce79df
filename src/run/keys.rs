//! The `[Model]` keys that only training reads.

use super::measure::Metric;
use crate::config::{Word, keys};

keys! { pub RUN:
    /// The validation figure that picks the best epoch; by default accuracy, f1 if a class is rare,
    /// else loss.
    best_metric: Option<Word> = Choice(Metric::NAMES);
    /// Stop after this many epochs without a new best.
    early_stopping_patience: Option<usize> = Positive;
    /// Also save the last checkpoint every this many steps.
    save_every_steps: Option<usize> = Positive;
    /// Within an epoch, also save it after this many seconds.
    save_every_seconds: usize = Positive, default("600");
    /// How many of the worst mistakes the report shows, each with its sample; by default 12.
    report_mistakes: Option<usize> = Between(0, 1000);
    /// Compute the outputs of frozen first layers once, and keep them in a temporary file.
    cache_frozen_layers: bool = Bool, default("true");
}
