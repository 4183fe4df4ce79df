//! Runs programs on the CPU: vector kernels, threads and the executor.
//!
//! Kernels read and write through raw pointers, because threads share output buffers and steps may
//! work in place. The compiler has checked that every view lies within its buffer, and has ordered
//! the steps; within a step, tasks write disjoint elements.

mod allocator;
mod cold;
mod context;
mod engine;
mod executable;
mod footprint;
mod gather;
mod inference;
mod machine;
mod map;
mod nest;
mod offsets;
mod pack;
mod patch_sums;
mod pool;
mod product;
mod routine;
mod simd;
mod stash;
mod step;
mod steps;
mod sweep;
#[cfg(test)]
mod tests;
mod threads;
mod tile;
mod tiling;
mod training;
mod winograd;
mod workspace;

pub use engine::Engine;
pub use footprint::{Demand, MemoryUse, check_peak, held_bytes};
pub use gather::IndexOutOfRange;
pub use inference::Inference;
pub use step::{LossScale, StepState};
pub use steps::StepProfile;
pub use training::Training;
