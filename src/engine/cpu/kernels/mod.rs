//! Each kind of step: how it is cut into tasks, and what a task does.

mod context;
mod gather;
mod map;
mod offsets;
mod pack;
mod patch_sums;
mod pool;
mod product;
mod stash;
mod tile;
mod tiling;
mod winograd;

pub use context::{Context, Moment, Scratch, ThreadScratch};
pub use gather::gather;
pub use map::Map;
pub use offsets::{chunks, share};
pub use patch_sums::add_patches;
pub use pool::pool;
pub use product::{Product, prepack};
pub use stash::transfer;
pub use winograd::Winograd;
