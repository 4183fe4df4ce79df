//! Takes a model over a set with no weight changed, and scores what it gives.

mod evaluate;
mod feed;
mod lowering;
mod memory;
mod metrics;
mod mistakes;
mod pass;
mod ranking;

pub use evaluate::{Evaluation, Evaluator, require_loss, targets};
pub use feed::Feed;
pub use lowering::{Front, Lowering};
pub use memory::{engine_options, note_precision, with_precision};
pub use metrics::{Metric, OutputScores, Scorer, Target, Task, largest};
pub use mistakes::{Mistake, Mistakes};
pub use pass::Pass;
pub use ranking::{Cut, Ranking};
