//! Finds the buffers that will have left the caches when a step needs them, so that the product
//! before that step can fetch them while it multiplies.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::engine::cpu::rewrites::{Kernel, Program};
use crate::engine::cpu::tuning::{CACHED_FLOATS, NEAR_SPANS, NEIGHBOURS};
use crate::program::{Storage, View, Work};

/// What has gone through the caches so far.
#[derive(Default)]
struct Traffic {
    floats: usize,
    /// By the place where a span starts: its end, and `floats` when it was last touched. Places are
    /// in the arena, or else in a buffer.
    touched: BTreeMap<(Option<usize>, isize), (isize, usize)>,
}

impl Traffic {
    /// Returns how many floats have gone through since the span was last touched.
    fn touch(&mut self, buffer: Option<usize>, span: Range<isize>) -> usize {
        let middle = span.start.midpoint(span.end);
        let earlier = self
            .touched
            .range((buffer, isize::MIN)..=(buffer, middle))
            .rev()
            .take(NEIGHBOURS);
        let ages = earlier
            .filter(|(_, (end, _))| *end > middle)
            .map(|(_, (_, then))| self.floats - then);
        let age = ages.min().unwrap_or(usize::MAX);
        self.touched
            .insert((buffer, span.start), (span.end, self.floats));
        if age >= span.len() {
            self.floats += span.len();
        }
        age
    }
}

/// For each step, the contiguous views that it should fetch, the most urgent first.
pub fn cold_buffers(program: &mut Program) -> Vec<Vec<View>> {
    let mut found: Vec<Vec<View>> = vec![Vec::new(); program.steps.len()];
    // The latest run of products.
    let (mut traffic, mut products) = (Traffic::default(), 0..0);
    for (index, step) in program.steps.iter_mut().enumerate() {
        let is_fused = matches!(step.kernel, Kernel::Map(_));
        // A product's views start with its factors.
        let factors = 2 * usize::from(matches!(step.kernel, Kernel::Product(_)));
        for (position, (view, _)) in step.kernel.views().into_iter().enumerate() {
            let span = view.span();
            if !(NEAR_SPANS.start..=2 * view.size()).contains(&span.len()) {
                continue;
            }
            let (age, in_arena) = match program.buffers[view.buffer].storage {
                Storage::Arena { offset } => {
                    let [start, end] = [span.start, span.end].map(|at| offset as isize + at);
                    (traffic.touch(None, start..end), true)
                }
                Storage::Param(_) => (traffic.touch(Some(view.buffer), span.clone()), false),
                _ => continue,
            };
            let fetcher = if NEAR_SPANS.contains(&span.len()) {
                let is_cold = position < factors && age > CACHED_FLOATS[0];
                products.clone().last().filter(|_| is_cold)
            } else {
                let is_cold = is_fused && in_arena && age > CACHED_FLOATS[1];
                let least_busy = products.clone().min_by_key(|&product| found[product].len());
                least_busy.filter(|_| is_cold)
            };
            if let Some(product) = fetcher {
                found[product].push(View {
                    offset: span.start as usize,
                    ..View::whole(view.buffer, &[span.len()])
                });
            }
        }
        match step.kernel {
            Kernel::Product(_) if products.end == index => products.end += 1,
            Kernel::Product(_) => products = index..index + 1,
            Kernel::Winograd(_) | Kernel::Sweep(_) => products = 0..0,
            _ => {}
        }
    }
    found
}
