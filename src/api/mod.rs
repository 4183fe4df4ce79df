//! The public functions. Everything here is a promise.

pub mod commands;
mod describe;
mod error;
mod samples;
mod text;
mod trainer;
mod training;

pub use describe::{List, Tensor};
pub use error::{Error, ErrorKind, Listener, Result};
pub use samples::{Samples, Values};
pub use trainer::{Purpose, Trainer};
pub use training::Scores;
