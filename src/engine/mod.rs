//! What runs graphs, and the search for a plan that fits the memory.

mod cpu;
mod footprint;
mod inference;
mod interface;
mod machine;
mod options;
mod strategy;
mod target;
mod training;

pub use cpu::{Cpu, FloatMode};
pub use footprint::{Demand, Footprint, MemoryUse, held_bytes, within_memory};
pub use inference::{Inference, Lower};
pub use interface::{
    Attempt, Batch, Compiler, Engine, Fill, IndexOutOfRange, Readings, StepProfile,
};
pub use options::Options;
pub use training::{Planner, Training};
