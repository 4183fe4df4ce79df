//! Puts away what would only lie waiting across a check: activations until the backward pass, and
//! scaled gradients until the update. They go to 16 bits, or to a file.

use std::mem::take;

use super::steps::{Medium, Program, Stash, Step, Work};
use super::view::View;
use crate::graph::roots;
use crate::ir::{Binary, Element, Graph, Id, Op, Unary};

/// Smaller buffers, such as a normalization's statistics, are not worth a step or the lost precision.
const SMALLEST: usize = 2048;
/// Over a shorter wait, the buffer and its stash would mostly be alive together.
const SHORTEST_WAIT: usize = 6;

/// The floats in the arena that are alive at the first check.
pub fn waiting_floats(program: &mut Program<impl Work>) -> usize {
    let Some(check) = program.steps.iter().position(|it| it.kernel.is_check()) else {
        return 0;
    };
    let lifetimes = program.lifetimes().into_iter().enumerate();
    lifetimes
        .filter(|&(buffer, _)| program.in_arena(buffer))
        .filter(|(_, life)| life.is_some_and(|[first, last]| (first..last).contains(&check)))
        .map(|(buffer, _)| program.buffers[buffer].size)
        .sum()
}

pub fn stash<K: Work>(program: &mut Program<K>, medium: Medium) {
    let (count, rounds) = (program.buffers.len(), medium != Medium::Disk);
    let smallest = match medium {
        Medium::Brain(size) => size,
        Medium::Half | Medium::Disk => SMALLEST,
    };
    let mut exact = Vec::from_iter(program.buffers.iter().map(|it| rounds && it.is_exact));
    let given = program.ends.given().filter(|_| rounds);
    for view in given.chain(program.ends.readings()) {
        exact[view.buffer] = true;
    }

    let steps = take(&mut program.steps);
    // Each step with those that restore its operands and those that stash them.
    let mut bundles: Vec<Vec<Step<K>>> = Vec::with_capacity(steps.len());
    let mut last_use: Vec<Option<usize>> = vec![None; count];
    let mut current: Vec<_> = (0..count).collect();
    let (mut last_check, mut file_offset) = (0, 0);
    for (index, mut step) in steps.into_iter().enumerate() {
        let mut bundle = Vec::new();
        for (view, _) in step.kernel.views() {
            let (buffer, size) = (view.buffer, program.buffers[view.buffer].size);
            if let Some(previous) = last_use[buffer].replace(index)
                && previous < last_check
                && previous + SHORTEST_WAIT < index
                && size >= smallest
                && program.in_arena(buffer)
                && !exact[buffer]
            {
                let halves = rounds.then(|| program.allocate(&[size.div_ceil(2)]));
                let transfer = |floats, restore| Step {
                    kernel: K::of_stash(Stash {
                        floats,
                        halves: halves.clone(),
                        medium,
                        file_offset,
                        restore,
                    }),
                    layer: step.layer,
                };
                let restored = program.allocate(&[size]);
                bundles[previous].push(transfer(View::whole(current[buffer], &[size]), false));
                current[buffer] = restored.buffer;
                bundle.push(transfer(restored, true));
                file_offset += 4 * size as u64;
            }
            view.buffer = current[buffer];
        }
        if step.kernel.is_check() {
            last_check = index;
        }
        bundle.push(step);
        bundles.push(bundle);
    }
    program.steps = bundles.into_iter().flatten().collect();
}

/// Marks the integers, and every node that an index or a length is computed from, since the backward
/// pass may compute it again from any of them.
pub fn exact_nodes(graph: &Graph) -> Vec<bool> {
    let (mut exact, roots) = (vec![false; graph.nodes.len()], roots(graph));
    for (id, node) in graph.iter().rev() {
        exact[id.0] |= node.element == Element::Integer || node.op == Op::Unary(Unary::ToFloat);
        // A length is what a table of positions is compared with.
        let is_table = |id: Id| graph.constant(roots[id.0]).is_some_and(|it| it.len() > 1);
        if exact[id.0] || node.op == Op::Binary(Binary::Less) && is_table(node.inputs[0]) {
            node.inputs.iter().for_each(|input| exact[input.0] = true);
        }
    }
    exact
}
