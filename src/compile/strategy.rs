//! The user's wishes about memory, and the ways to meet them.

use std::path::PathBuf;

use super::recompute::Segments;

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
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Strategy {
    /// The samples that run at once.
    pub rows: usize,
    pub recompute: Option<Segments>,
}

impl Strategy {
    /// The whole batch, then ever smaller parts of it.
    pub fn splits(batch: usize) -> impl Iterator<Item = Strategy> {
        let halves =
            std::iter::successors(Some(batch), |&rows| (rows > 1).then(|| rows.div_ceil(2)));
        halves.map(|rows| Strategy {
            rows,
            recompute: None,
        })
    }

    /// The ways to recompute activations, the least repeated work first.
    pub fn recomputations(rows: usize) -> impl Iterator<Item = Strategy> {
        let thorough = [2, 3, 4, 6, 8, 12, 16, 32, 64].map(|count| Segments {
            count,
            keep_products: false,
        });
        [Segments::CHEAP]
            .into_iter()
            .chain(thorough)
            .map(move |segments| Strategy {
                rows,
                recompute: Some(segments),
            })
    }
}
