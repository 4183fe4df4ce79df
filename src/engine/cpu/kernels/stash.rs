//! Moves a buffer to 16 bits or to the swap file, and back.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::slice::from_raw_parts_mut;

use half::f16;
use half::slice::HalfFloatSliceExt;
use pulp::Simd;

use super::context::Context;
use super::offsets::{chunks, share};
use crate::engine::cpu::lanes::HALF_OF_A_BRAIN;
use crate::engine::cpu::simd::runs_with_simd;
use crate::program::{Medium, Stash};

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
            if step.medium != Medium::Half {
                Brains {
                    floats: floats.as_mut_ptr(),
                    halves: halves.as_mut_ptr().cast(),
                    count: part.len(),
                    restore: step.restore,
                }
                .run_on(context.isa);
            } else if step.restore {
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

/// Converts to bfloat16, or back.
struct Brains {
    floats: *mut f32,
    halves: *mut u16,
    count: usize,
    restore: bool,
}

runs_with_simd!(Brains);

impl Brains {
    /// Safety: both have `count` values, and lie apart.
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, _: S) {
        let floats = unsafe { from_raw_parts_mut(self.floats, self.count) };
        let halves = unsafe { from_raw_parts_mut(self.halves, self.count) };
        if self.restore {
            for (float, &half) in floats.iter_mut().zip(&*halves) {
                *float = f32::from_bits(u32::from(half) << 16);
            }
        } else {
            for (half, &float) in halves.iter_mut().zip(&*floats) {
                *half = (float.to_bits().wrapping_add(HALF_OF_A_BRAIN) >> 16) as u16;
            }
        }
    }
}
