//! Lets a step write over what it reads, where nothing needs the old values afterwards.

use std::collections::HashMap;

use super::map::Map;
use super::steps::{Program, Step, Storage, Work};
use super::view::View;
use crate::ir::ParamRef;

/// Whether the step would still be right with `written` in the same memory as `read`.
fn can_share(kernel: &mut impl Work, read: usize, written: usize) -> bool {
    let views = kernel.views();
    let uses = |buffer: usize| views.iter().filter(move |(view, _)| view.buffer == buffer);
    uses(read).all(|(source, reading)| {
        !reading.writes
            && reading.aligned
            && uses(written).all(|(target, writing)| writing.aligned && source.same_layout(target))
    })
}

pub fn apply_updates<K: Work>(program: &mut Program<K>, updates: Vec<(ParamRef, View)>) {
    let mut readers: HashMap<ParamRef, Vec<usize>> = HashMap::new();
    for (index, buffer) in program.buffers.iter().enumerate() {
        if let Storage::Param(param) = buffer.storage {
            readers.entry(param).or_default().push(index);
        }
    }
    let with_old = |(param, value): (ParamRef, View)| {
        let stored = program.add_buffer(Storage::Param(param), &value.shape);
        (readers.remove(&param).unwrap_or_default(), stored, value)
    };
    let updates = updates.into_iter().map(with_old).collect();
    write_back(program, updates);
}

/// Each update has the buffers that show its old value, the whole buffer that stores it, and its new value.
/// That is stored where it is computed, if the old one has had its last reader and every check has passed
/// by then; else by a copy at the end.
pub fn write_back<K: Work>(program: &mut Program<K>, updates: Vec<(Vec<usize>, View, View)>) {
    let lifetimes = program.lifetimes();
    let last_check = program
        .steps
        .iter()
        .rposition(|step| step.kernel.is_check());
    let mut pinned = vec![false; program.buffers.len()];
    program
        .ends
        .given()
        .chain(program.ends.readings())
        .for_each(|view| pinned[view.buffer] = true);

    let mut target: Vec<_> = (0..program.buffers.len()).collect();
    for (old_values, stored, value) in updates {
        let born = lifetimes[value.buffer].map_or(0, |[first, _]| first);
        let direct = !pinned[value.buffer]
            && value.size() == program.buffers[value.buffer].size
            && last_check.is_none_or(|check| check < born)
            && old_values.iter().all(|&old| match lifetimes[old] {
                Some([_, last]) => {
                    last < born
                        || last == born
                            && can_share(&mut program.steps[born].kernel, old, value.buffer)
                }
                None => true,
            });
        if direct {
            pinned[value.buffer] = true;
            target[value.buffer] = stored.buffer;
            old_values
                .into_iter()
                .for_each(|old| target[old] = stored.buffer);
        } else {
            let layer = program.steps.get(born).map_or(0, |step| step.layer);
            program.steps.push(Step {
                kernel: K::of_map(Map::copy(&value, &stored)),
                layer,
            });
        }
    }
    program
        .steps
        .iter_mut()
        .for_each(|step| step.kernel.redirect(&target));
}

/// Gives a step's result the buffer of an operand that it is the last to read.
pub fn overwrite_dead_operands(program: &mut Program<impl Work>) {
    let mut lifetimes = program.lifetimes();
    // An input is there before the first step, so no step gives birth to it.
    let inputs: Vec<_> = program.ends.given().map(|view| view.buffer).collect();
    let mut target: Vec<_> = (0..program.buffers.len()).collect();
    for index in 0..program.steps.len() {
        program.steps[index].kernel.redirect(&target);
        let used: Vec<_> = program.steps[index]
            .kernel
            .views()
            .iter()
            .map(|(view, _)| view.buffer)
            .collect();
        for &written in &used {
            let Some([_, last]) = lifetimes[written]
                .filter(|&[first, _]| first == index && !inputs.contains(&written))
            else {
                continue;
            };
            let heir = used.iter().copied().find(|&read| {
                read != written
                    && program.in_arena(read)
                    && program.in_arena(written)
                    && program.buffers[read].size == program.buffers[written].size
                    && lifetimes[read].is_some_and(|[_, end]| end == index)
                    && can_share(&mut program.steps[index].kernel, read, written)
            });
            if let Some(read) = heir {
                target[written] = read;
                program.buffers[read].is_exact |= program.buffers[written].is_exact;
                lifetimes[written] = None;
                // Alive past this step in any case, so that no second result takes it.
                lifetimes[read] = Some([usize::MAX, last.max(index + 1)]);
            }
        }
        program.steps[index].kernel.redirect(&target);
    }
    program
        .steps
        .retain(|step| !step.kernel.as_map().is_some_and(Map::is_copy_onto_itself));
    let moved = |view: &View| View {
        buffer: target[view.buffer],
        ..view.clone()
    };
    program.ends.scoring = program.ends.scoring.map(moved);
    program.ends.outputs = program.ends.outputs.iter().map(moved).collect();
}
