//! Gives each random formula its keys, which the host works out for every run.

use std::collections::BTreeMap;

use super::kernel::{Kernel, Program};
use crate::ir::RandomStream;
use crate::program::{Formula, View};

/// The two keys, and the index of the first value.
const WORDS: usize = 3;

/// Each stream of a program, with its values for one sample.
#[derive(Default)]
pub struct Streams(Vec<(u32, usize)>);

impl Streams {
    /// If the program draws at all, it gets a last input that holds `words`, and the formulas get theirs
    /// as operands.
    pub fn feed(program: &mut Program) -> Self {
        let (mut streams, mut places) = (Vec::new(), BTreeMap::new());
        let buffer = program.allocate(&[]).buffer;
        for step in &mut program.steps {
            let Kernel::Map(map) = &mut step.kernel else {
                continue;
            };
            let shape = map.shape().to_vec();
            for index in 0..map.formulas.len() {
                let Formula::Random { stream, per_sample } = map.formulas[index].0 else {
                    continue;
                };
                let first = *places.entry(stream).or_insert_with(|| {
                    streams.push((stream, per_sample));
                    WORDS * (streams.len() - 1)
                });
                let word = |offset| View {
                    offset,
                    ..View::whole(buffer, &[])
                };
                map.formulas[index].1 = (first..first + WORDS)
                    .map(|at| map.read(&word(at), &shape))
                    .collect();
            }
        }
        if !streams.is_empty() {
            program.buffers[buffer].size = WORDS * streams.len();
            program
                .ends
                .inputs
                .push(View::whole(buffer, &[WORDS * streams.len()]));
        }
        Self(streams)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn words(&self, seed: u64, steps: u64, first_row: usize) -> Vec<u32> {
        let words = |&(stream, per_sample): &(u32, usize)| {
            let RandomStream([low, high]) = RandomStream::new(seed, steps, stream);
            [low, high, first_row.wrapping_mul(per_sample) as u32]
        };
        self.0.iter().flat_map(words).collect()
    }
}
