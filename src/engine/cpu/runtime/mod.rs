//! Gives a program its memory and threads, and takes its steps in order.

mod batch;

mod executable;
mod resources;
mod steps;
mod workspace;

pub use batch::{infer, train};
pub use executable::Compiled;
pub use resources::Resources;
