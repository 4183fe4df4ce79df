//! Epochs, metrics and checkpoints. It emits events and prints nothing.

mod best;
mod checkpoint;
mod evaluate;
mod events;
mod feed;
mod fit;
mod memory;
mod metrics;
mod origin;
mod outcome;
mod pass;
mod programs;
mod recipe;
mod report;
mod run_directory;
mod settings;
mod start;

pub use best::Metric;
pub use checkpoint::Metadata;
pub use evaluate::{Evaluation, Evaluator, targets};
pub use events::{EpochRecord, Event, Interrupted, Listener, Stage};
pub use feed::Feed;
pub use fit::fit;
pub use memory::options;
pub use metrics::{OutputScores, Scorer, Target, Task, largest};
pub use origin::Origin;
pub use outcome::{Ending, Outcome};
pub use pass::Pass;
pub use programs::memory_use;
pub use recipe::shapes_the_network;
pub use run_directory::RunDirectory;
pub use settings::MODEL_KEYS;
pub use start::{Request, WeightFiles};

/// A loss or a score for people: four decimals, or an exponent where those would hide it.
pub fn format_figure(value: f64) -> String {
    if value == 0.0 || (1e-3..1e7).contains(&value.abs()) {
        format!("{value:.4}")
    } else {
        format!("{value:.2e}")
    }
}
