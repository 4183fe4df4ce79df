//! Runs a sweep: each task takes one piece through all the steps, alone.
#![allow(unsafe_code)]

use super::context::{Context, Scratch};
use super::nest::Routines;
use super::steps::{Steps, Surroundings};
use super::threads::Team;
use crate::compile::{self, LINE, Storage};

pub struct Sweep {
    count: usize,
    /// For each of the first buffers of its steps, the buffer outside and the distance between pieces.
    ports: Vec<(usize, isize)>,
    pub steps: Steps,
}

impl Sweep {
    pub fn new(sweep: compile::Sweep, routines: &mut Routines) -> Self {
        let cold = vec![Vec::new(); sweep.body.steps.len()];
        let ports: Vec<_> = sweep
            .ports
            .iter()
            .map(|port| (port.pieces.buffer, port.pieces.strides[0]))
            .collect();
        Self {
            count: sweep.count,
            steps: Steps::new(sweep.body, ports.len(), cold, routines),
            ports,
        }
    }

    /// In a thread's scratch memory, after its steps' own: where the scratch that they would share
    /// starts, then the table of buffers, then the arena, and the end.
    fn layout(&self) -> [usize; 4] {
        let Steps {
            scratch,
            ref storages,
            arena_size,
            ..
        } = self.steps;
        let table = scratch.per_thread + scratch.shared;
        let arena = table
            + (storages.len() * size_of::<*mut f32>())
                .div_ceil(4)
                .next_multiple_of(LINE);
        [scratch.per_thread, table, arena, arena + arena_size + LINE]
    }

    pub fn scratch(&self) -> Scratch {
        Scratch {
            per_thread: self.layout()[3],
            shared: 0,
        }
    }

    pub unsafe fn run(&self, context: &Context, surroundings: Surroundings) {
        let storages = &self.steps.storages;
        context.threads.run(self.count, &|piece, thread| {
            let [scratch, table, arena, _] = self
                .layout()
                .map(|at| context.thread_scratch(thread).wrapping_add(at));
            let starts = unsafe { std::slice::from_raw_parts_mut(table.cast(), storages.len()) };
            for (index, (start, storage)) in starts.iter_mut().zip(storages).enumerate() {
                *start = match (self.ports.get(index), storage) {
                    (Some(&(buffer, stride)), _) => {
                        context.starts[buffer].wrapping_offset(piece as isize * stride)
                    }
                    (None, Storage::Arena { offset }) => arena.wrapping_add(*offset),
                    (None, _) => unreachable!("a sweep's own buffers are in its arena"),
                };
            }
            let context = Context {
                threads: &Team::alone(thread),
                starts,
                storages,
                scratch,
                ..*context
            };
            unsafe { self.steps.run(&context, surroundings) }
                .expect("only steps that cannot fail are swept");
        });
    }
}
