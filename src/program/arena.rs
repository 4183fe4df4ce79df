//! Gives every buffer its place in the arena. Buffers whose lifetimes do not overlap share memory.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use anyhow::{Result, ensure};

use super::steps::{Program, Storage, Work};

/// Fitting tightly is quadratic, so only this many of the largest buffers get it.
const TIGHTLY_FITTED: usize = 2048;

struct Slot {
    buffer: usize,
    size: usize,
    first: usize,
    last: usize,
    offset: usize,
}

impl Slot {
    /// An arena that no address can reach must not wrap round to one that seems to fit.
    fn end(&self) -> usize {
        self.offset.saturating_add(self.size)
    }
}

/// Places the buffers from `first_buffer` on, each at a multiple of `line` floats.
pub fn place(program: &mut Program<impl Work>, first_buffer: usize, reuse: bool, line: usize) {
    let mut slots = Vec::new();
    for (buffer, lifetime) in program
        .lifetimes()
        .into_iter()
        .enumerate()
        .skip(first_buffer)
    {
        if let Some([first, last]) = lifetime.filter(|_| program.in_arena(buffer)) {
            // An odd number of lines keeps equal buffers from competing for the same cache sets.
            let size = (program.buffers[buffer].size.div_ceil(line) | 1) * line;
            let (first, last) = if reuse {
                (first, last)
            } else {
                (0, usize::MAX)
            };
            slots.push(Slot {
                buffer,
                size,
                first,
                last,
                offset: 0,
            });
        }
    }
    slots.sort_by_key(|slot| Reverse(slot.size));
    let split = slots.len().min(TIGHTLY_FITTED);
    let (large, small) = slots.split_at_mut(split);
    program.arena_size = recycle_by_size(small, fit_tightly(large));
    for slot in slots {
        program.buffers[slot.buffer].storage = Storage::Arena {
            offset: slot.offset,
        };
    }
}

/// The kernels check no index, so their safety rests on this.
pub fn verify_bounds(program: &mut Program<impl Work>, layers: &[String]) -> Result<()> {
    for step in &mut program.steps {
        if let Some(body) = step.kernel.body() {
            verify_bounds(body, layers)?;
        }
        for (view, access) in step.kernel.views() {
            let buffer = &program.buffers[view.buffer];
            let writable = !matches!(buffer.storage, Storage::Const(_) | Storage::Encoded(_));
            ensure!(
                view.fits(buffer.size) && (writable || !access.writes),
                "internal error: a step of `{}` would leave its buffer",
                layers[step.layer]
            );
        }
    }
    Ok(())
}

/// Puts each slot, in the given order, into the lowest gap that is free for its whole life. Returns the end.
fn fit_tightly(slots: &mut [Slot]) -> usize {
    let mut by_offset: Vec<usize> = Vec::new();
    for index in 0..slots.len() {
        let slot = &slots[index];
        let mut offset = 0usize;
        for other in by_offset
            .iter()
            .map(|&other| &slots[other])
            .filter(|other| other.first <= slot.last && slot.first <= other.last)
        {
            if offset.saturating_add(slot.size) <= other.offset {
                break;
            }
            offset = offset.max(other.end());
        }
        slots[index].offset = offset;
        by_offset.insert(
            by_offset.partition_point(|&other| slots[other].offset < offset),
            index,
        );
    }
    slots.iter().map(Slot::end).max().unwrap_or(0)
}

/// Places slots from `end` on, reusing only those of the same size, as the steps of a long
/// recurrence have. Returns the new end.
fn recycle_by_size(slots: &mut [Slot], mut end: usize) -> usize {
    slots.sort_by_key(|slot| slot.first);
    let mut taken: BTreeMap<usize, BinaryHeap<Reverse<(usize, usize)>>> = BTreeMap::new();
    for slot in slots {
        let same_size = taken.entry(slot.size).or_default();
        slot.offset = match same_size.peek() {
            Some(&Reverse((last, offset))) if last < slot.first => {
                same_size.pop();
                offset
            }
            _ => {
                end = end.saturating_add(slot.size);
                end - slot.size
            }
        };
        same_size.push(Reverse((slot.last, slot.offset)));
    }
    end
}
