//! Gives a compiled program its device and its memory, and submits it.

mod adapters;
mod connection;
mod dispatch;
mod memory;
mod pipelines;
mod recording;
mod runner;

pub use adapters::{Description, descriptions};
pub use connection::Connection;
pub use runner::Runner;
