//! What runs graphs, and the search for a plan that fits the memory.

mod cpu;
mod footprint;
#[cfg(feature = "gpu")]
pub mod gpu;
mod inference;
mod interface;
mod machine;
mod options;
mod strategy;
mod target;
#[cfg(test)]
mod tests;
mod training;

pub use cpu::{Cpu, FloatMode};
pub use footprint::{Demand, Footprint, MemoryUse, held_bytes, within_memory};
pub use inference::Inference;
pub use interface::{
    Attempt, Batch, Compiler, Engine, Fill, IndexOutOfRange, Readings, StepProfile, Traffic,
};
pub use options::Options;
pub use training::{Planner, Training};
