//! Writes routines: loops around a block of unrolled points, which may start from the sums of a product.

mod blocking;
mod math;
mod point;
mod prefetch;
mod unroll;

use std::collections::HashMap;

use super::routine::{Entry, Lanes, Primitive, Processor, Routine, Statement, Writer};
use crate::engine::cpu::dots::{Dot, Dots};
use crate::engine::cpu::simd::Isa;

pub use blocking::panel_width;
pub use point::{Number, Point, Term, Values};
pub use prefetch::Region;

/// Machine code has 32-bit displacements, in bytes.
const FARTHEST_NATIVE: usize = 1 << 28;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Axis {
    pub size: usize,
    /// One for each pointer.
    pub strides: Vec<isize>,
}

/// All that a routine depends on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Nest {
    pub terms: Vec<Term>,
    /// There are three at least, and the last is the columns.
    pub axes: Vec<Axis>,
    /// If there are any, `Term::Sum` runs over these, of what the first two pointers reach multiplied.
    /// The first stays put along the columns. The second moves by 1 there, is readable up to a
    /// whole vector, and stays put along the two axes before.
    pub depth: Vec<Axis>,
    pub dot: Dot,
    /// For each stream, its pointer and its offset from that.
    pub streams: Vec<(usize, isize)>,
    /// Whether what it touches may be outside the nearest caches.
    pub prefetches: bool,
    /// What to fetch meanwhile, each from a pointer of its own.
    pub regions: Vec<(usize, Region)>,
}

/// Writes each different nest once. The steps of a recurrence share a few.
pub struct Routines {
    pub writer: Writer,
    pub isa: Isa,
    pub dots: Dots,
    known: HashMap<Nest, Entry>,
}

impl Routines {
    pub fn new(isa: Isa, dots: Dots) -> Self {
        Self {
            writer: Writer::default(),
            isa,
            dots,
            known: HashMap::new(),
        }
    }

    pub fn entry(&mut self, nest: Nest) -> Entry {
        let entry = self.known.entry(nest).or_insert_with_key(|nest| {
            let processor = nest.processor(self.isa);
            let writing = Writing {
                nest,
                processor,
                block: blocking::block(nest, processor),
            };
            let (statements, _) = writing.loops(&[]);
            self.writer.add(
                Routine {
                    pointers: nest.pointers(),
                    statements,
                },
                processor,
            )
        });
        entry.clone()
    }
}

impl Axis {
    pub fn single(pointers: usize) -> Self {
        Self {
            size: 1,
            strides: vec![0; pointers],
        }
    }
}

impl Nest {
    pub fn of_points(
        terms: Vec<Term>,
        axes: Vec<Axis>,
        streams: Vec<(usize, isize)>,
        prefetches: bool,
    ) -> Self {
        Self {
            terms,
            axes,
            depth: Vec::new(),
            dot: Dot::Floats,
            streams,
            prefetches,
            regions: Vec::new(),
        }
    }

    fn pointers(&self) -> usize {
        self.axes[0].strides.len()
    }

    /// The axes that a block can unroll: layers, rows and columns.
    fn block_axes(&self) -> [&Axis; 3] {
        [3, 2, 1].map(|back| &self.axes[self.axes.len() - back])
    }

    /// A pointer's strides on those.
    fn steps(&self, pointer: usize) -> [isize; 3] {
        self.block_axes().map(|axis| axis.strides[pointer])
    }

    fn lanes(&self, (pointer, start): (usize, isize), spot: Spot) -> Lanes {
        let steps = self.steps(pointer);
        let offset: isize = (0..3)
            .map(|axis| spot.index[axis] as isize * steps[axis])
            .sum();
        Lanes {
            pointer,
            offset: start + offset,
            stride: steps[2],
            count: spot.count,
        }
    }

    /// Whether a row reads much of what the next one does through this pointer, as under a sliding window.
    fn slides(&self, pointer: usize) -> bool {
        let down = self.steps(pointer)[1];
        let is_followed = |&(own, offset): &(usize, isize)| {
            own == pointer && self.streams.contains(&(pointer, offset + down))
        };
        down != 0 && self.streams.iter().any(is_followed)
    }

    fn processor(&self, isa: Isa) -> Processor {
        let (columns, narrow) = (self.block_axes()[2], Processor::narrow(isa));
        let is_scattered = columns
            .strides
            .iter()
            .any(|stride| !matches!(stride, 0 | 1));
        if !self.can_be_native() {
            Processor::INTERPRETER
        } else if self.dot != Dot::Floats {
            Processor::widest(isa).for_dot(self.dot)
        } else if is_scattered || columns.size <= narrow.lanes {
            narrow
        } else {
            Processor::widest(isa)
        }
    }

    fn can_be_native(&self) -> bool {
        let reach = |pointer: usize| -> usize {
            self.axes
                .iter()
                .chain(&self.depth)
                .map(|axis| axis.strides[pointer].unsigned_abs() * axis.size)
                .sum()
        };
        let is_near = |&(_, offset): &(usize, isize)| offset.unsigned_abs() < FARTHEST_NATIVE / 2;
        let is_scalar = |term: &Term| matches!(term, Term::Apply(Primitive::Scalar(_), _));
        !self.terms.iter().any(is_scalar)
            && self.streams.iter().all(is_near)
            && (0..self.pointers()).all(|pointer| reach(pointer) < FARTHEST_NATIVE)
    }
}

/// One vector of a block.
#[derive(Clone, Copy)]
struct Spot {
    index: [usize; 3],
    count: usize,
}

struct Writing<'a> {
    nest: &'a Nest,
    processor: Processor,
    /// How much of each axis, and then of each in depth, one turn of its loop covers.
    block: Vec<usize>,
}

/// Statements, and how far they move each pointer.
type Code = (Vec<Statement>, Vec<isize>);

impl Writing<'_> {
    /// The code within loops that each cover these `extents` in a turn.
    fn loops(&self, extents: &[usize]) -> Code {
        let (nest, rank) = (self.nest, self.nest.axes.len());
        let still = vec![0; nest.pointers()];
        if extents.len() < rank {
            return self.along(&nest.axes[extents.len()], extents);
        }
        let spots = self.spots([3, 2, 1].map(|back| extents[rank - back]));
        if extents.len() > rank {
            return match nest.depth.get(extents.len() - rank) {
                Some(axis) => self.along(axis, extents),
                None => (
                    vec![self.multiply(&spots, extents[extents.len() - 1])],
                    still,
                ),
            };
        }
        let (mut statements, moved) = match nest.depth.first() {
            Some(axis) => self.sums(axis, extents, &spots),
            None => (prefetch::of_points(nest, &spots), still),
        };
        statements.push(unroll::unroll(nest, &spots, self.processor));
        (statements, moved)
    }

    /// One block's sums, over the depth that starts with `axis`.
    fn sums(&self, axis: &Axis, extents: &[usize], spots: &[Spot]) -> Code {
        let turns = self.nest.axes.iter().zip(&self.block);
        let blocks = turns.map(|(axis, &extent)| axis.size.div_ceil(extent));
        let (mut loops, mut moved) = self.along(axis, extents);
        // The point reads scales through the operands' pointers.
        if self.nest.dot.is_integer() {
            loops.push(Statement::Advance(
                moved.iter_mut().map(|it| -std::mem::take(it)).collect(),
            ));
        }
        let mut statements = prefetch::of_results(self.nest, spots);
        statements.push(Statement::ClearSums(spots.len()));
        statements.extend(prefetch::of_regions(self.nest, blocks.product()));
        statements.extend(loops);
        (statements, moved)
    }

    fn along(&self, axis: &Axis, outer: &[usize]) -> Code {
        let (mut statements, mut moved) = (Vec::new(), vec![0; axis.strides.len()]);
        let block = self.block[outer.len()];
        let rest = axis.size % block;
        for (count, extent) in [(axis.size / block, block), (1, rest)] {
            if count == 0 || extent == 0 {
                continue;
            }
            let (mut body, mut within) = self.loops(&[outer, &[extent]].concat());
            if count > 1 || extent > rest && rest > 0 {
                let steps: Vec<_> = axis
                    .strides
                    .iter()
                    .map(|stride| stride * extent as isize)
                    .collect();
                body.push(Statement::Advance(
                    steps
                        .iter()
                        .zip(&within)
                        .map(|(step, done)| step - done)
                        .collect(),
                ));
                within = steps;
            }
            for (moved, within) in moved.iter_mut().zip(within) {
                *moved += count as isize * within;
            }
            match count {
                1 => statements.extend(body),
                _ => statements.push(Statement::Repeat(count, body)),
            }
        }
        (statements, moved)
    }

    fn spots(&self, [layers, rows, columns]: [usize; 3]) -> Vec<Spot> {
        let lanes = self.processor.lanes;
        let vectors = |row: usize| {
            (0..columns).step_by(lanes).map(move |column| Spot {
                index: [row / rows, row % rows, column],
                count: lanes.min(columns - column),
            })
        };
        (0..layers * rows).flat_map(vectors).collect()
    }

    fn multiply(&self, spots: &[Spot], steps: usize) -> Statement {
        let innermost = &self.nest.depth[self.nest.depth.len() - 1];
        let starts_row = |spot: &&Spot| spot.index[2] == 0;
        let in_first_row = |spot: &&Spot| spot.index[..2] == [0, 0];
        Statement::Multiply {
            dot: self.nest.dot,
            scalars: spots
                .iter()
                .filter(starts_row)
                .map(|&spot| self.nest.lanes((0, 0), spot))
                .collect(),
            vectors: spots
                .iter()
                .filter(in_first_row)
                .map(|&spot| self.nest.lanes((1, 0), spot))
                .collect(),
            steps,
            strides: [innermost.strides[0], innermost.strides[1]],
        }
    }
}
