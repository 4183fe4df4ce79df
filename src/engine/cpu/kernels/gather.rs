//! Picks rows by index, or adds to them.
#![allow(unsafe_code)]

use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::context::Context;
use super::offsets::share;
use crate::engine::interface::IndexOutOfRange;
use crate::program::{Gather, View};

/// Safety: `context` is that of the run which this step belongs to. The indices need no promise: they
/// are checked.
pub unsafe fn gather(step: &Gather, context: &Context, layer: &str) -> Result<(), IndexOutOfRange> {
    let [batch, outer, limit, inner] = [0, 1, 2, 3].map(|axis| step.data.shape[axis]);
    let count = step.indices.shape[1];
    let indices = unsafe { from_raw_parts(context.at(&step.indices).cast::<i32>(), batch * count) };
    if let Some(position) = indices
        .iter()
        .position(|&index| index < 0 || index as usize >= limit)
    {
        let row = context.moment.first_row + position / step.indices_per_sample;
        return Err(IndexOutOfRange {
            layer: layer.to_owned(),
            row,
            value: indices[position],
            limit,
        });
    }

    // The row of the data that picked row `picked` stands for.
    let source = |picked: usize| {
        picked / count * limit + indices[picked / (count * outer) * count + picked % count] as usize
    };
    // Rows of one table may be added to twice, so only picking splits a table among tasks.
    let (total, unit) = (
        batch * outer * count,
        if step.updates.is_some() { count } else { 1 },
    );
    let tasks = context
        .tasks_for(total as u64 * (8 * inner as u64 + 100))
        .min(total / unit);
    context.threads.run(tasks, &|task, _| {
        let (data, out, picked) = (
            context.at(&step.data),
            context.at(&step.out),
            share(total, unit, tasks, task),
        );
        let row = |start: *mut f32, index: usize| unsafe {
            from_raw_parts_mut(start.add(index * inner), inner)
        };
        if let Some(updates) = &step.updates {
            let [start, end] =
                [picked.start, picked.end].map(|picked| picked / count * limit * inner);
            if data != out {
                unsafe {
                    out.add(start)
                        .copy_from_nonoverlapping(data.add(start), end - start)
                };
            }
            for picked in picked {
                let update =
                    unsafe { from_raw_parts(context.at(updates).add(picked * inner), inner) };
                row(out, source(picked))
                    .iter_mut()
                    .zip(update)
                    .for_each(|(sum, update)| *sum += update);
            }
        } else if let Some((table, _)) = context.encoded(step.data.buffer) {
            picked.for_each(|picked| {
                table.expand(
                    source(picked)..source(picked) + 1,
                    0..inner,
                    row(out, picked),
                    inner,
                )
            });
        } else {
            picked.for_each(|picked| {
                row(out, picked).copy_from_slice(unsafe {
                    from_raw_parts(data.add(source(picked) * inner), inner)
                })
            });
        }
    });
    Ok(())
}

/// It touches `seen` only at the indices. One out of range stands alone, for a gather to refuse.
/// Safety: `context` is that of the run which this step belongs to.
pub unsafe fn first_equal(context: &Context, [indices, seen, out]: [&View; 3]) {
    let integers =
        |view: &View| unsafe { from_raw_parts_mut(context.at(view).cast::<u32>(), view.size()) };
    let (indices, seen) = (integers(indices), integers(seen));
    for (position, &index) in indices.iter().enumerate().rev() {
        if let Some(first) = seen.get_mut(index as usize) {
            *first = position as u32;
        }
    }
    for (position, (&index, out)) in (0..).zip(indices.iter().zip(integers(out))) {
        *out = seen.get(index as usize).copied().unwrap_or(position);
    }
}
