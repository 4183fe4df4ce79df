//! The user's wishes about memory, threads and ranks.

use std::path::PathBuf;

use crate::ranks::Ranks;

#[derive(Clone, Debug)]
pub struct Options {
    /// In bytes.
    pub memory_limit: Option<u64>,
    /// What the data needs of that.
    pub reserved_bytes: u64,
    /// Given by a program that does nothing else, so that the limit holds for all that the process is
    /// measured to take. It returns the heap's free memory to the system.
    pub whole_process: Option<fn()>,
    pub reuse_buffers: bool,
    /// Where activations wait for the backward pass, if not in memory.
    pub swap_folder: Option<PathBuf>,
    /// Activations and gradients wait as FP16, and the loss is scaled to suit.
    pub half_activations: bool,
    /// Products may round their operands to bfloat16, or to bytes beside a quantized weight.
    pub narrow_products: bool,
    pub threads: usize,
    /// Those that share each batch of training.
    pub ranks: Ranks,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            memory_limit: None,
            reserved_bytes: 0,
            whole_process: None,
            reuse_buffers: true,
            swap_folder: None,
            half_activations: false,
            narrow_products: false,
            threads: 1,
            ranks: Ranks::default(),
        }
    }
}
