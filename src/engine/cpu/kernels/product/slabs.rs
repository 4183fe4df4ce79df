//! A large narrow product, a slab of rows at a time. The threads first narrow those rows together, and then share
//! the columns, so neither operand is narrowed twice.

use super::operands::Left;
use super::{Part, Product, Task};
use crate::engine::cpu::kernels::context::Context;
use crate::engine::cpu::kernels::offsets::{chunks, even_chunks, share};
use crate::engine::cpu::tuning::FEWEST_TASK_PANELS;

impl Product {
    pub(super) fn shared_left(&self) -> Option<&Left> {
        self.left.as_deref().filter(|left| left.is_shared)
    }

    /// Safety: as for `run`.
    pub(super) unsafe fn run_in_slabs(&self, context: &Context, left: &Left) {
        let (panels, parts) = (self.columns.div_ceil(self.width), self.out.items.count());
        let threads = context.threads.count();
        for slab in even_chunks(0..self.rows.count(), left.blocks) {
            let copy_of = |row: usize, block: usize| {
                let index = block * slab.len() + row - slab.start;
                context.scratch.wrapping_add(index * left.block_size)
            };
            context.threads.run(threads, &|task, _| {
                for index in share(slab.len() * self.depth.count(), 1, threads, task) {
                    let (row, block) = (
                        slab.start + index / self.depth.count(),
                        index % self.depth.count(),
                    );
                    let source = context.at(self
                        .a
                        .place
                        .plus(self.a.blocks.at(row) + self.a_depth.at(block)));
                    unsafe {
                        self.copy_left(context, left, [row, block], source, copy_of(row, block))
                    };
                }
            });

            let multiply = |task: Task| {
                let depth = self.depth_of(task.item);
                for panels in chunks(task.panels.clone(), self.block_panels) {
                    for block in depth.clone() {
                        let part = Part {
                            rows: task.rows.clone(),
                            columns: self.columns_of(panels.clone()),
                            block,
                            depth: depth.clone(),
                            copy: copy_of(task.rows.start, block),
                            is_copied: true,
                        };
                        unsafe { self.add_part(context, &task, &part) };
                    }
                }
            };
            let each =
                threads.div_ceil(parts) * (panels / (threads * FEWEST_TASK_PANELS)).clamp(1, 4);
            context.threads.run(parts * each, &|task, thread| {
                // Tasks are equal, so one may start and end within a panel.
                let mut own = share(panels * slab.len(), 1, each, task % each);
                while !own.is_empty() {
                    let (panel, row) = (own.start / slab.len(), own.start % slab.len());
                    let rows = own.len().min(slab.len() - row);
                    let count = if row == 0 { own.len() / rows } else { 1 };
                    multiply(Task {
                        item: task / each,
                        rows: slab.start + row..slab.start + row + rows,
                        panels: panel..panel + count,
                        scratch: context.thread_scratch(thread),
                    });
                    own.start += count * rows;
                }
            });
        }
    }
}
