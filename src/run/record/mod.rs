//! What a run keeps: its checkpoints, its epochs, and the folder that holds them.

mod best;
mod checkpoint;
mod epoch;
mod origin;
mod recipe;
mod run_directory;
mod tensorboard;

pub use best::Best;
pub use checkpoint::{Metadata, Resume, WeightFiles};
pub use epoch::EpochRecord;
pub use origin::Origin;
pub use recipe::{Recipe, shapes_the_network};
#[cfg(feature = "reports")]
pub use run_directory::History;
pub use run_directory::{LockedRun, RunDirectory};
