//! The ways to run a batch: whole or in parts, keeping activations or computing them again.

use super::target::Tracks;
use crate::graph::{Segments, is_product};
use crate::ir::{Graph, Op};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Strategy {
    /// The samples in one part of the batch.
    pub rows: usize,
    /// The parts are dealt to this many tracks, each with its own sums, so that tracks can run at once.
    pub tracks: usize,
    pub recompute: Option<Segments>,
}

impl Strategy {
    /// Parts that each run from start to end on one core, where their data stays and no step waits
    /// for another thread. `None` unless the work outweighs what each part spends on the weights,
    /// and the tracks' sums and activations take little memory.
    pub fn side_by_side(forward: &Graph, batch: usize, limits: &Tracks) -> Option<Strategy> {
        let [flops, products, results] = of_products(forward);
        let params = forward
            .nodes
            .iter()
            .filter(|node| matches!(node.op, Op::Param(_)));
        let weights: u64 = params.map(|node| node.size() as u64).sum();
        let fewest_rows = match largest_recurrent_matrix(forward) {
            0 => 1,
            size => limits.rows_per_turn[usize::from(size > limits.cached_matrix)],
        };
        let pays = |&parts: &u64| match parts {
            _ if parts > batch as u64 || parts.min(limits.most as u64) * weights > results => false,
            2 => flops / 2 >= limits.flops_per_weight_in_halves * weights,
            _ if fewest_rows > 1 => batch / parts as usize >= fewest_rows,
            _ => {
                let fewest =
                    (limits.flops_per_weight * weights).max(limits.flops_per_product * products);
                flops / parts >= fewest && 2 * results / parts > limits.cached_results
            }
        };
        let parts = (1..u64::BITS)
            .map(|power| 1 << power)
            .take_while(pays)
            .last()?;
        let rows = batch.div_ceil(parts as usize);
        let tracks = batch.div_ceil(rows).min(limits.most);
        // The steps of a recurrence are too short to share, so its parts run side by side however large.
        (results / parts <= limits.most_results || fewest_rows > 1).then_some(Strategy {
            rows,
            tracks,
            recompute: None,
        })
    }

    /// The whole batch, then ever smaller parts of it.
    pub fn splits(batch: usize) -> impl Iterator<Item = Strategy> {
        let halves =
            std::iter::successors(Some(batch), |&rows| (rows > 1).then(|| rows.div_ceil(2)));
        halves.map(|rows| Strategy {
            rows,
            tracks: 1,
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
                tracks: 1,
                recompute: Some(segments),
            })
    }
}

/// Of those that every turn of a loop reads again.
fn largest_recurrent_matrix(graph: &Graph) -> usize {
    let bodies = graph.nodes.iter().filter_map(|node| match &node.op {
        Op::Loop(looped) if looped.carried() > 0 => Some(&looped.body),
        _ => None,
    });
    let of_body = |body: &Graph| {
        let products = body.nodes.iter().filter(|node| node.op == Op::MatMul);
        products.map(|node| body[node.inputs[1]].size()).max()
    };
    bodies.filter_map(of_body).max().unwrap_or(0)
}

/// Their operations, their number, and the values that they give.
fn of_products(graph: &Graph) -> [u64; 3] {
    let mut totals = [0u64; 3];
    for (id, node) in graph.iter() {
        let size = node.size() as u64;
        let own = match &node.op {
            Op::Loop(looped) => {
                of_products(&looped.body).map(|turn| turn.saturating_mul(looped.turns.count as u64))
            }
            // Scores that are kept take about as much again.
            Op::Attention(_) => [graph.flops(id), 2, 3 * size],
            op if is_product(op) => [graph.flops(id), 1, size],
            _ => continue,
        };
        totals = std::array::from_fn(|index| totals[index].saturating_add(own[index]));
    }
    totals
}
