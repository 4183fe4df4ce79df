//! Moves a buffer to FP16 or to the swap file, and back.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::slice::from_raw_parts_mut;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::context::Context;
use super::offsets::{chunks, share};
use crate::program::Stash;

/// Safety: `context` is that of the run which this step belongs to.
pub unsafe fn transfer(
    step: &Stash,
    context: &Context,
    swap_file: Option<&File>,
) -> io::Result<()> {
    let size = step.floats.size();
    let Some(halves) = &step.halves else {
        let mut file = swap_file.ok_or(io::ErrorKind::NotFound)?;
        let bytes = unsafe { from_raw_parts_mut(context.at(&step.floats).cast::<u8>(), 4 * size) };
        file.seek(SeekFrom::Start(step.file_offset))?;
        return if step.restore {
            file.read_exact(bytes)
        } else {
            file.write_all(bytes)
        };
    };
    let tasks = context.tasks_for(8 * size as u64);
    context.threads.run(tasks, &|task, _| {
        for part in chunks(share(size, 64, tasks, task), 2048) {
            let floats =
                unsafe { from_raw_parts_mut(context.at(&step.floats).add(part.start), part.len()) };
            let halves = unsafe {
                from_raw_parts_mut(context.at(halves).cast::<f16>().add(part.start), part.len())
            };
            if step.restore {
                halves.convert_to_f32_slice(floats);
            } else {
                // An activation too large for FP16 saturates: no loss scale could cure its infinity.
                floats.iter_mut().for_each(|value| {
                    *value = value.clamp(f16::MIN.to_f32_const(), f16::MAX.to_f32_const())
                });
                halves.convert_from_f32_slice(floats);
            }
        }
    });
    Ok(())
}
