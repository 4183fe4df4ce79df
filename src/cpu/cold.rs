//! Finds the buffers that will have left the caches when a fused step needs them, so that the
//! product before that step can fetch them while it multiplies.

use std::collections::BTreeMap;

use crate::compile::{Kernel, Program, Storage, View};

/// A span has left the caches once so many other floats have gone through them.
const CACHED_FLOATS: usize = 4 << 20;
/// Smaller spans are not worth following.
const SMALLEST_SPAN: usize = 64 << 10;
/// A span is compared with this many that start before its middle.
const NEIGHBOURS: usize = 8;

/// For each step, the contiguous views that it should fetch, the most urgent first.
pub fn cold_buffers(program: &mut Program) -> Vec<Vec<View>> {
    let mut found: Vec<Vec<View>> = vec![Vec::new(); program.steps.len()];
    // By the start of a span in the arena: its end, and the traffic so far when it was last touched.
    let mut touched: BTreeMap<isize, (isize, usize)> = BTreeMap::new();
    // The products of the latest run of them share the work.
    let (mut traffic, mut products) = (0, 0..0);
    for (index, step) in program.steps.iter_mut().enumerate() {
        let is_fused = matches!(step.kernel, Kernel::Map(_));
        match step.kernel {
            Kernel::Product(_) if products.end == index => products.end += 1,
            Kernel::Product(_) => products = index..index + 1,
            Kernel::Winograd(_) => products = 0..0,
            _ => {}
        }
        for (view, _) in step.kernel.views() {
            let span = view.span();
            let Storage::Arena { offset } = program.buffers[view.buffer].storage else {
                continue;
            };
            if !(SMALLEST_SPAN..=2 * view.size()).contains(&span.len()) {
                continue;
            }
            let (start, end) = (offset as isize + span.start, offset as isize + span.end);
            let middle = start.midpoint(end);
            let covering = touched
                .range(..=middle)
                .rev()
                .take(NEIGHBOURS)
                .filter(|(_, (end, _))| *end > middle);
            let age = covering
                .map(|(_, (_, then))| traffic - then)
                .min()
                .unwrap_or(usize::MAX);
            touched.insert(start, (end, traffic));
            if age >= span.len() {
                traffic += span.len();
            }
            let product = products.clone().min_by_key(|&product| found[product].len());
            if let Some(product) = product.filter(|_| is_fused && age > CACHED_FLOATS) {
                found[product].push(View {
                    offset: span.start as usize,
                    ..View::whole(view.buffer, &[span.len()])
                });
            }
        }
    }
    found
}
