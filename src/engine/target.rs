//! What the passes and the search know of an engine. Sizes are in floats unless they say otherwise.

use crate::graph::Looping;

#[derive(Clone, Copy, Debug)]
pub struct Target {
    /// A tensor of this size does not stay near the processor from one step to the next.
    pub large_tensor: usize,
    /// Products with fewer rows are too thin to be efficient one at a time.
    pub thin_rows: usize,
    pub looping: Looping,
    /// Storing a value in a file and fetching it takes as long as so many operations.
    pub flops_per_cached_value: u64,
    /// With no memory limit, a batch is split if its activations take more bytes than this, and more
    /// than the next for each of its steps.
    pub comfortable_bytes: u64,
    pub comfortable_bytes_per_step: u64,
    /// Without them, the parts of a batch always take turns.
    pub tracks: Option<Tracks>,
}

/// When the parts of a batch are worth running side by side. Work is that of one part's forward pass.
#[derive(Clone, Copy, Debug)]
pub struct Tracks {
    pub most: usize,
    pub flops_per_weight_in_halves: u64,
    pub flops_per_weight: u64,
    pub flops_per_product: u64,
    /// A part whose products give no more than this needs no further cut.
    pub cached_results: u64,
    pub most_results: u64,
    /// A part of a recurrence keeps so many rows to go by its matrix, and more if that is larger than the next.
    pub rows_per_turn: [usize; 2],
    pub cached_matrix: usize,
}
