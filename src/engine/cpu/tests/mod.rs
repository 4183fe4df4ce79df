//! The compiler and the kernels against the reference evaluator, and gradients against finite differences.

mod harness;
mod large;
mod math;
mod ops;
mod random_graphs;
mod steps;
