//! Steps over views of buffers, and where each buffer lies. It does not know how a step runs.

mod arena;
mod emit;
mod emitter;
mod in_place;
mod map;
mod placement;
mod print;
mod stash;
mod steps;
mod view;

pub use arena::{place, verify_bounds};
pub use emit::{Kernels, emit};
pub use emitter::Emitter;
pub use in_place::{overwrite_dead_operands, write_back};
pub use map::{Epilogue, Formula, Map, Operand};
pub use stash::{stash, waiting_floats};
pub use steps::{Buffer, Ends, Gather, Medium, Program, Stash, Step, Storage, Work};
pub use view::{Access, View};
