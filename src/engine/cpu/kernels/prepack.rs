//! Packs all of a `[depth, columns]` matrix for the products that share it.
#![allow(unsafe_code)]

use std::ptr::null;

use super::context::{Context, Place, Scratch};
use super::offsets::{chunks, share};
use super::pack::{evenly, pack_as, staging_size};
use super::panels::Block;
use crate::engine::cpu::dots::{Dot, Dots};
use crate::engine::cpu::jit::{Processor, panel_width};
use crate::engine::cpu::simd::Isa;
use crate::engine::cpu::tuning::{MAX_DEPTH, MAX_SIDE, MOVE_COST};
use crate::program::View;

pub struct Prepack {
    matrix: View,
    out: Place,
    dot: Dot,
    width: usize,
}

impl Prepack {
    pub fn new(matrix: View, out: &View, isa: Isa, dots: &Dots) -> Self {
        Self {
            dot: dots.for_packed(matrix.shape[0], matrix.shape[1]),
            width: panel_width(matrix.shape[1], Processor::widest(isa)),
            out: out.into(),
            matrix,
        }
    }

    pub fn scratch(&self) -> Scratch {
        Scratch {
            per_thread: staging_size(self.dot, [MAX_DEPTH, self.width], self.width, false),
            shared: 0,
        }
    }

    /// Safety: `context` is that of the run which this step belongs to.
    pub unsafe fn run(&self, context: &Context) {
        let Self {
            ref matrix, dot, ..
        } = *self;
        let [(depth, depth_stride), (columns, column_stride)] =
            [0, 1].map(|axis| matrix.axis(axis));
        let mut room = [0; MAX_SIDE];
        let offsets = evenly(&mut room, depth_stride, MAX_DEPTH);
        let tasks = context.tasks_for(MOVE_COST * (depth * columns) as u64);
        context.threads.run(tasks, &|task, thread| {
            for panel in chunks(share(columns, self.width, tasks, task), self.width) {
                let width = panel.len().next_multiple_of(context.isa.lanes());
                for part in chunks(0..depth, MAX_DEPTH) {
                    let corner =
                        part.start as isize * depth_stride + panel.start as isize * column_stride;
                    let before = panel.start * dot.words(depth) + dot.words(part.start) * width;
                    let block = Block {
                        source: null(),
                        depth: &offsets[..part.len()],
                        columns: panel.len(),
                        column_stride,
                        width,
                        out: context.at(self.out).wrapping_add(before),
                    };
                    let (corner, staging) = (
                        Place::from(matrix).plus(corner),
                        context.thread_scratch(thread),
                    );
                    unsafe { pack_as(dot, context, corner, block, staging) };
                }
            }
        });
    }
}
