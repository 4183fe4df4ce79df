//! Chooses how much of each axis a routine unrolls.

use super::Nest;
use super::point::Term;
use super::unroll::most_alive;
use crate::engine::cpu::jit::routine::{INTERPRETED_ROWS, Processor};
use crate::engine::cpu::tuning::{MOST_SUM_ROWS, SHORTEST_LOOPED_DEPTH};

/// An extent for each axis of the nest, and then for each in depth.
pub fn block(nest: &Nest, processor: Processor) -> Vec<usize> {
    let [layers, rows, columns] = nest.block_axes().map(|axis| axis.size);
    let vectors = columns.div_ceil(processor.lanes);
    let mut block = vec![1; nest.axes.len() - 3];
    let Some(innermost) = nest.depth.last() else {
        let [down, across] = of_points(nest, rows, vectors, processor);
        block.extend([1, down, across * processor.lanes]);
        return block;
    };
    let [deep, down] = of_sums([layers, rows], vectors, processor);
    block.extend([deep, down, columns]);
    block.resize(block.len() + nest.depth.len() - 1, 1);
    // About a hundred multiply-adds pay for a turn of the loop, and longer turns measure slower.
    block.push(match deep * down * vectors {
        _ if !processor.is_native() || innermost.size < SHORTEST_LOOPED_DEPTH => innermost.size,
        ..=12 => 8,
        _ => 4,
    });
    block
}

fn of_points(nest: &Nest, rows: usize, vectors: usize, processor: Processor) -> [usize; 2] {
    if !processor.is_native() {
        return [1, 1];
    } else if (0..nest.pointers()).any(|pointer| nest.slides(pointer)) {
        return [rows.div_ceil(rows.div_ceil(6)), 1];
    }
    let points = match nest.terms.len() {
        ..=16 => 8,
        17..=64 => 4,
        _ if most_alive(&nest.terms) < processor.registers => 2,
        _ => 1,
    };
    // Combining the lanes is dear, so a block takes more of a row that it sums.
    let sums_rows = |term: &Term| matches!(*term, Term::Reduce { stream, .. } if nest.steps(nest.streams[stream].0)[2] == 0);
    let most = if nest.terms.iter().any(sums_rows) {
        4 * points
    } else {
        points
    };
    let across = if vectors <= most + most / 2 {
        vectors
    } else {
        most
    };
    [(points / across).clamp(1, rows), across]
}

/// The sums of a row stay in registers, beside one row of the right operand.
fn most_rows(vectors: usize, processor: Processor) -> usize {
    if processor.is_native() {
        (processor.registers / vectors - 1).min(MOST_SUM_ROWS)
    } else {
        INTERPRETED_ROWS
    }
}

/// One step in depth, in sixths of a cycle: a core that two threads share starts three instructions
/// in a cycle, two of them loads and two multiply-adds, and a multiply-add takes four cycles.
fn step_cost(rows: usize, vectors: usize) -> usize {
    let (sums, loads) = (rows * vectors, rows + vectors);
    (2 * (sums + loads) + 1).max(3 * sums.max(loads)).max(24)
}

/// The chunks that `size` falls into, as counts and extents.
fn cut(size: usize, extent: usize) -> [(usize, usize); 2] {
    [
        (size / extent, extent),
        (usize::from(!size.is_multiple_of(extent)), size % extent),
    ]
}

fn of_sums(sizes: [usize; 2], vectors: usize, processor: Processor) -> [usize; 2] {
    let most = most_rows(vectors, processor);
    let cost = |&[layers, rows]: &[usize; 2]| -> usize {
        let of_layers = |(count, layers): (usize, usize)| {
            cut(sizes[1], rows)
                .map(|(times, rows)| count * times * step_cost(layers * rows, vectors))
        };
        cut(sizes[0], layers).into_iter().flat_map(of_layers).sum()
    };
    let shapes = (1..=most.min(sizes[0]))
        .flat_map(|layers| (1..=(most / layers).min(sizes[1])).map(move |rows| [layers, rows]));
    shapes.min_by_key(cost).unwrap_or([1, 1])
}

/// How many of these columns one routine should multiply.
pub fn panel_width(columns: usize, processor: Processor) -> usize {
    let vectors = columns.div_ceil(processor.lanes);
    let per_row = |vectors: usize| {
        let rows = most_rows(vectors.max(1), processor);
        1000 * step_cost(rows, vectors) / rows
    };
    let cost = |&width: &usize| -> usize {
        cut(vectors, width)
            .map(|(count, width)| count * per_row(width))
            .iter()
            .sum()
    };
    let widest = (processor.registers / 5).clamp(1, 4).min(vectors);
    (1..=widest).min_by_key(cost).unwrap_or(1) * processor.lanes
}
