//! Each kind of step: how it is cut into tasks, and what a task does.

mod bytes;
mod context;
mod gather;
mod map;
mod narrow;
mod offsets;
mod pack;
mod panels;
mod patch_sums;
mod pool;
mod prepack;
mod product;
mod stash;
mod thin;
mod tile;
mod tiling;
mod winograd;

pub use context::{Context, Moment, Scratch, ThreadScratch};
pub use gather::{first_equal, gather};
pub use map::Map;
pub use offsets::{chunks, share};
pub use patch_sums::add_patches;
pub use pool::pool;
pub use prepack::Prepack;
pub use product::Product;
pub use stash::transfer;
pub use thin::Thin;
pub use winograd::Winograd;
