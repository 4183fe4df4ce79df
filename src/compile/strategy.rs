//! The user's wishes about memory, and the ways to meet them.

use std::path::PathBuf;

use super::fuse::is_product;
use super::recompute::Segments;
use crate::ir::{Graph, Op};

/// In floats. Smaller tensors stay in the L2 cache from one step to the next.
pub const LARGE_TENSOR: usize = 128 << 10;

#[derive(Clone, Debug)]
pub struct Options {
    /// For the whole process, in bytes.
    pub memory_limit: Option<u64>,
    /// What the data loader needs of that.
    pub reserved_bytes: u64,
    pub reuse_buffers: bool,
    /// Where activations wait for the backward pass, if not in memory.
    pub swap_folder: Option<PathBuf>,
    /// Activations and gradients wait as FP16, and the loss is scaled to suit.
    pub half_activations: bool,
    pub threads: usize,
    /// Steps over tensors of so many floats are joined into sweeps.
    pub smallest_swept: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            memory_limit: None,
            reserved_bytes: 0,
            reuse_buffers: true,
            swap_folder: None,
            half_activations: false,
            threads: 1,
            smallest_swept: LARGE_TENSOR,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Strategy {
    /// The samples in one part of the batch.
    pub rows: usize,
    /// The parts are dealt to this many lanes, each with its own sums, so that lanes can run at once.
    pub lanes: usize,
    pub recompute: Option<Segments>,
}

impl Strategy {
    /// Parts that each run from start to end on one core, where their data stays and no step waits
    /// for another thread. `None` unless the work outweighs what each part spends on the weights,
    /// and the lanes' sums and activations take little memory.
    pub fn side_by_side(forward: &Graph, batch: usize) -> Option<Strategy> {
        const MOST_LANES: usize = 4;
        // The operations that a part's forward pass needs.
        const PER_WEIGHT_IN_HALVES: u64 = 96;
        const PER_WEIGHT_IN_SMALLER_PARTS: u64 = 384;
        const PER_PRODUCT_IN_SMALLER_PARTS: u64 = 1 << 20;
        // The floats in the results of a part's products: those that stay in the cache, and the most.
        const CACHED_RESULTS: u64 = 1 << 18;
        const MOST_RESULTS: u64 = 1 << 21;
        let [mut flops, mut products, mut results, mut weights] = [0u64; 4];
        for (id, node) in forward.iter() {
            if is_product(&node.op) {
                flops = flops.saturating_add(forward.flops(id));
                products += 1;
                results += node.size() as u64;
            } else if matches!(node.op, Op::Param(_)) {
                weights += node.size() as u64;
            }
        }
        let pays = |&parts: &u64| match parts {
            _ if parts > batch as u64 || parts.min(MOST_LANES as u64) * weights > results => false,
            2 => flops / 2 >= PER_WEIGHT_IN_HALVES * weights,
            _ => {
                let fewest = (PER_WEIGHT_IN_SMALLER_PARTS * weights)
                    .max(PER_PRODUCT_IN_SMALLER_PARTS * products);
                flops / parts >= fewest && 2 * results / parts > CACHED_RESULTS
            }
        };
        let parts = (1..u64::BITS)
            .map(|power| 1 << power)
            .take_while(pays)
            .last()?;
        let rows = batch.div_ceil(parts as usize);
        let lanes = batch.div_ceil(rows).min(MOST_LANES);
        (results / parts <= MOST_RESULTS).then_some(Strategy {
            rows,
            lanes,
            recompute: None,
        })
    }

    /// The whole batch, then ever smaller parts of it.
    pub fn splits(batch: usize) -> impl Iterator<Item = Strategy> {
        let halves =
            std::iter::successors(Some(batch), |&rows| (rows > 1).then(|| rows.div_ceil(2)));
        halves.map(|rows| Strategy {
            rows,
            lanes: 1,
            recompute: None,
        })
    }

    /// The ways to recompute activations, the least repeated work first.
    pub fn recomputations(rows: usize) -> impl Iterator<Item = Strategy> {
        let thorough = [2, 3, 4, 6, 8, 12, 16, 32, 64].map(|count| Segments {
            count,
            keep_products: false,
        });
        let cheap = Segments {
            count: 16,
            keep_products: true,
        };
        [cheap]
            .into_iter()
            .chain(thorough)
            .map(move |segments| Strategy {
                rows,
                lanes: 1,
                recompute: Some(segments),
            })
    }
}
