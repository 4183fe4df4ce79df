//! Puts away what would only lie waiting across a check: activations until the backward pass, and
//! scaled gradients until the update. They go to FP16, or to a file.

use std::mem::take;

use super::program::{Access, Step};
use super::{Buffer, Formula, Kernel, Map, Medium, Operand, Program, Stash, Storage, View};
use crate::ir::Binary;

/// Smaller buffers, such as a normalization's statistics, are not worth a step or the lost precision.
const SMALLEST: usize = 2048;
/// Over a shorter wait, the buffer and its stash would mostly be alive together.
const SHORTEST_WAIT: usize = 6;

pub fn stash(program: &mut Program, medium: Medium) {
    let count = program.buffers.len();
    let mut exact = vec![false; count];
    if medium == Medium::Half {
        let constants = Vec::from_iter(program.buffers.iter().map(is_constant));
        find_index_sources(&mut program.steps, &constants, &mut exact);
        program
            .inputs
            .iter()
            .for_each(|view| exact[view.buffer] = true);
    }
    program
        .outputs
        .iter()
        .for_each(|view| exact[view.buffer] = true);

    let steps = take(&mut program.steps);
    // Each step with those that restore its operands and those that stash them.
    let mut bundles: Vec<Vec<Step>> = Vec::with_capacity(steps.len());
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
                && size >= SMALLEST
                && program.in_arena(buffer)
                && !exact[buffer]
            {
                let halves =
                    (medium == Medium::Half).then(|| program.allocate(&[size.div_ceil(2)]));
                let transfer = |floats, restore| Step {
                    kernel: Kernel::Stash(Stash {
                        floats,
                        halves: halves.clone(),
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
        if matches!(step.kernel, Kernel::Check(_)) {
            last_check = index;
        }
        bundle.push(step);
        bundles.push(bundle);
    }
    program.steps = bundles.into_iter().flatten().collect();
}

/// Marks every buffer that an index or a length is computed from, since the backward pass may
/// compute it again from any of them.
fn find_index_sources(steps: &mut [Step], constants: &[bool], sources: &mut [bool]) {
    for step in steps.iter_mut().rev() {
        if let Kernel::Sweep(sweep) = &mut step.kernel {
            let outer = || sweep.ports.iter().map(|port| port.pieces.buffer);
            let mut inner = Vec::from_iter(outer().map(|buffer| sources[buffer]));
            inner.resize(sweep.body.buffers.len(), false);
            let own = sweep.body.buffers[sweep.ports.len()..]
                .iter()
                .map(is_constant);
            let inner_constants =
                Vec::from_iter(outer().map(|buffer| constants[buffer]).chain(own));
            find_index_sources(&mut sweep.body.steps, &inner_constants, &mut inner);
            for (buffer, source) in outer().zip(inner) {
                sources[buffer] |= source;
            }
            continue;
        }
        let views = step.kernel.views();
        let feeds = |(view, access): &(&mut View, Access)| access.writes && sources[view.buffer];
        if views.iter().any(feeds) {
            let read = views.iter().filter(|(_, access)| !access.writes);
            read.for_each(|(view, _)| sources[view.buffer] = true);
        }
        match &step.kernel {
            Kernel::Gather(gather) => sources[gather.indices.buffer] = true,
            Kernel::Map(map) => mark_lengths(map, constants, sources),
            _ => {}
        }
    }
}

fn is_constant(buffer: &Buffer) -> bool {
    matches!(buffer.storage, Storage::Const(_))
}

/// A length is what a table of positions is compared with.
fn mark_lengths(map: &Map, constants: &[bool], sources: &mut [bool]) {
    let mut is_length = vec![false; map.formulas.len()];
    for (index, (formula, operands)) in map.formulas.iter().enumerate().rev() {
        let is_table = |view: &View| constants[view.buffer] && !view.is_uniform();
        let compares = *formula == Formula::Binary(Binary::Less)
            && matches!(operands[0], Operand::Read(view) if is_table(&map.operands[view]));
        if !compares && !is_length[index] {
            continue;
        }
        for operand in operands {
            match *operand {
                Operand::Read(view) => sources[map.operands[view].buffer] = true,
                Operand::Computed(formula) => is_length[formula] = true,
            }
        }
    }
}
