//! Steps over views of buffers, and where each buffer lies. It does not know how a step runs.

mod arena;
mod in_place;
mod map;
mod placement;
mod print;
mod stash;
mod steps;
mod view;

pub use arena::{place, verify_bounds};
pub use in_place::{apply_updates, overwrite_dead_operands};
pub use map::{Epilogue, Formula, Map, Operand};
pub use placement::{homes, places};
pub use stash::{Medium, exact_nodes, stash};
pub use steps::{Access, Buffer, Ends, Program, Stash, Step, Storage, Work};
pub use view::View;
