//! What a block asks the caches for, ahead of its use. The processor's own guesses stop at each
//! page, and miss rows that lie far apart.

use super::{Nest, Spot};
use crate::engine::cpu::jit::routine::{Cache, Lanes, Statement};
use crate::engine::cpu::tuning::{
    LINE, MOST_LINES, SHORTEST_STREAM, STEPS_PER_FETCH, STREAM_DISTANCE,
};

fn is_repeated(nest: &Nest, stream: usize) -> bool {
    nest.streams[stream + 1..].contains(&nest.streams[stream])
}

fn is_streamed(nest: &Nest, pointer: usize) -> bool {
    let moving = nest.axes.iter().filter(|axis| axis.strides[pointer] != 0);
    nest.steps(pointer)[2] == 1
        && moving.map(|axis| axis.size).product::<usize>() >= SHORTEST_STREAM
}

/// The lines of a stream's spots, if they were `distance` further on.
fn fetch(nest: &Nest, stream: usize, distance: isize, spots: &[Spot]) -> Statement {
    let (pointer, offset) = nest.streams[stream];
    let starts_line = |spot: &&Spot| spot.index[2].is_multiple_of(LINE);
    let lines = spots
        .iter()
        .filter(starts_line)
        .map(|&spot| nest.lanes((pointer, offset + distance), spot));
    Statement::Prefetch(lines.collect(), Cache::First)
}

/// For a block of points. Under a sliding window, the foremost stream fetches for all.
pub fn of_points(nest: &Nest, spots: &[Spot]) -> Vec<Statement> {
    let leads = |&stream: &usize| {
        let (pointer, offset) = nest.streams[stream];
        let is_ahead = |&(other, further): &(usize, isize)| other == pointer && further > offset;
        nest.prefetches
            && is_streamed(nest, pointer)
            && !is_repeated(nest, stream)
            && !(nest.slides(pointer) && nest.streams.iter().any(is_ahead))
    };
    (0..nest.streams.len())
        .filter(leads)
        .map(|stream| fetch(nest, stream, STREAM_DISTANCE, spots))
        .collect()
}

/// For a block of sums: where they go and what is added to them, or a later block's if the sums are short.
pub fn of_results(nest: &Nest, spots: &[Spot]) -> Vec<Statement> {
    let depth: usize = nest.depth.iter().map(|axis| axis.size).product();
    let rows = spots[spots.len() - 1].index[1] + 1;
    let rows_ahead = (STEPS_PER_FETCH / depth * rows) as isize;
    let downs = nest
        .streams
        .iter()
        .map(|&(pointer, _)| nest.steps(pointer)[1])
        .enumerate();
    downs
        .filter(|&(stream, down)| {
            nest.prefetches && nest.streams[stream].0 > 1 && down != 0 && !is_repeated(nest, stream)
        })
        .map(|(stream, down)| fetch(nest, stream, rows_ahead * down, spots))
        .collect()
}

/// Memory that later work needs: `runs` of `length` floats from a pointer, `stride` apart.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Region {
    pub runs: usize,
    pub length: usize,
    pub stride: isize,
}

impl Region {
    pub fn contiguous(length: usize) -> Self {
        Self {
            runs: 1,
            length,
            stride: 0,
        }
    }
}

/// One block's share of the nest's regions. A core that multiplies has time to wait for memory.
pub fn of_regions(nest: &Nest, blocks: usize) -> [Statement; 2] {
    let (mut addresses, mut distances) = (Vec::new(), vec![0; nest.pointers()]);
    for &(
        pointer,
        Region {
            runs,
            length,
            stride,
        },
    ) in &nest.regions
    {
        let (runs, length, distance) = match runs {
            1 => (1, length.div_ceil(blocks), length.div_ceil(blocks) as isize),
            _ => (
                runs.div_ceil(blocks),
                length,
                runs.div_ceil(blocks) as isize * stride,
            ),
        };
        let lines = (0..runs as isize).flat_map(|run| {
            (0..length as isize)
                .step_by(LINE)
                .map(move |at| run * stride + at)
        });
        addresses.extend(lines.take(MOST_LINES).map(|offset| Lanes {
            pointer,
            offset,
            stride: 0,
            count: 1,
        }));
        distances[pointer] = distance;
    }
    [
        Statement::Prefetch(addresses, Cache::Second),
        Statement::Advance(distances),
    ]
}
