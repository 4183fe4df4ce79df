//! Writes the routine for one tile of a fused step: loops around a block of unrolled points.

use std::collections::HashMap;

use super::point::Term;
use super::unroll::unroll;
use crate::cpu::routine::{Entry, Primitive, Routine, Statement, Target, Writer};

/// Machine code has 32-bit displacements, in bytes.
const FARTHEST_NATIVE: usize = 1 << 28;

/// All that a routine depends on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Nest {
    pub terms: Vec<Term>,
    /// It ends with rows and columns.
    pub shape: Vec<usize>,
    /// For each pointer, its stride on each axis.
    pub strides: Vec<Vec<isize>>,
    /// For each stream, its pointer and its offset from that.
    pub streams: Vec<(usize, isize)>,
}

/// Writes each different nest once. The steps of a recurrence share a few.
pub struct Routines {
    pub writer: Writer,
    target: Target,
    known: HashMap<Nest, Entry>,
}

impl Routines {
    pub fn new(target: Target) -> Self {
        Self {
            writer: Writer::default(),
            target,
            known: HashMap::new(),
        }
    }

    pub(super) fn entry(&mut self, nest: Nest) -> Entry {
        let entry = self.known.entry(nest).or_insert_with_key(|nest| {
            let target = if nest.can_be_native() {
                self.target
            } else {
                Target::INTERPRETER
            };
            let (statements, _) = nest.loops(&nest.block_shape(target), &[], target);
            self.writer.add(
                Routine {
                    pointers: nest.strides.len(),
                    statements,
                },
                target,
            )
        });
        entry.clone()
    }
}

impl Nest {
    /// The strides of a stream's rows and columns.
    pub fn steps(&self, stream: usize) -> [isize; 2] {
        let strides = &self.strides[self.streams[stream].0];
        [strides[strides.len() - 2], strides[strides.len() - 1]]
    }

    fn can_be_native(&self) -> bool {
        let reach = |strides: &Vec<isize>| -> usize {
            strides
                .iter()
                .zip(&self.shape)
                .map(|(stride, size)| stride.unsigned_abs() * size)
                .sum()
        };
        let is_scalar = |term: &Term| matches!(term, Term::Apply(Primitive::Scalar(_), _));
        !self.terms.iter().any(is_scalar)
            && self
                .strides
                .iter()
                .all(|strides| reach(strides) < FARTHEST_NATIVE)
    }

    /// Whether a row reads what the next one does, as under a sliding window.
    fn rows_overlap(&self) -> bool {
        self.streams
            .iter()
            .enumerate()
            .any(|(stream, &(pointer, offset))| {
                let [down, _] = self.steps(stream);
                down != 0 && self.streams.contains(&(pointer, offset + down))
            })
    }

    /// How much of each axis a block covers.
    fn block_shape(&self, target: Target) -> Vec<usize> {
        let rank = self.shape.len();
        let (rows, vectors) = (
            self.shape[rank - 2],
            self.shape[rank - 1].div_ceil(target.lanes),
        );
        let sums_rows = |term: &Term| matches!(*term, Term::Reduce { stream, .. } if self.steps(stream)[1] == 0);
        let points = match self.terms.len() {
            ..=16 => 8,
            17..=64 => 4,
            _ => 2,
        };
        let (down, across) = if !target.is_native() {
            (1, 1)
        } else if self.rows_overlap() {
            (rows.div_ceil(rows.div_ceil(6)), 1)
        } else {
            // Combining the lanes is dear, so a block takes more of a row that it sums.
            let most = if self.terms.iter().any(sums_rows) {
                4 * points
            } else {
                points
            };
            let across = if vectors <= most + most / 2 {
                vectors
            } else {
                most
            };
            ((points / across).clamp(1, rows), across)
        };
        [vec![1; rank - 2], vec![down, across * target.lanes]].concat()
    }

    /// The loops within a block whose outer axes have these `extents`, and how far they move each pointer.
    fn loops(
        &self,
        block: &[usize],
        extents: &[usize],
        target: Target,
    ) -> (Vec<Statement>, Vec<isize>) {
        let axis = extents.len();
        let mut moved = vec![0; self.strides.len()];
        if axis == self.shape.len() {
            return (
                vec![unroll(self, [extents[axis - 2], extents[axis - 1]], target)],
                moved,
            );
        }
        let mut statements = Vec::new();
        let (whole, rest) = (
            self.shape[axis] / block[axis],
            self.shape[axis] % block[axis],
        );
        for (count, extent) in [(whole, block[axis]), (1, rest)] {
            if count == 0 || extent == 0 {
                continue;
            }
            let (mut body, mut within) = self.loops(block, &[extents, &[extent]].concat(), target);
            if count > 1 || extent > rest && rest > 0 {
                let steps: Vec<_> = self
                    .strides
                    .iter()
                    .map(|strides| strides[axis] * extent as isize)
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
}
