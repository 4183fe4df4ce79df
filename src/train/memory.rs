//! Holds a command's data and all of its programs, together, to the memory that there is.

use std::io::{self, Write};

use anyhow::Result;

use crate::compile::Options;
use crate::cpu::{Demand, held_bytes};
use crate::data::{self, Fitted};
use crate::model::Model;

/// Reading or writing a checkpoint holds its text of what was fitted about so many times.
const COPIES_OF_TEXT: u64 = 4;

/// How the model's settings ask for it to be compiled. Call it once the data has been read.
pub fn options(model: &Model, fitted: &Fitted, threads: usize) -> Result<Options> {
    let settings = &model.settings;
    let mut text = ByteCount(0);
    serde_json::to_writer(&mut text, fitted)?;
    Ok(Options {
        memory_limit: settings.memory_limit,
        reserved_bytes: data::memory_bytes(model)
            + held_bytes(settings.memory_limit)
            + COPIES_OF_TEXT * text.0,
        reuse_buffers: settings.memory_optimization,
        swap_folder: settings.swap_folder.clone(),
        half_activations: settings.half_activations,
        threads,
        ..Options::default()
    })
}

struct ByteCount(u64);

impl Write for ByteCount {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Compiles programs that take turns. If each fits only without the others, it compiles them again
/// with room set aside for those.
pub fn within_memory<T>(
    options: &Options,
    compile: impl Fn(&Options) -> Result<T>,
    demands: impl Fn(&T) -> Vec<Demand>,
) -> Result<T> {
    let mut set_aside = 0;
    loop {
        let narrowed = Options {
            reserved_bytes: options.reserved_bytes + set_aside,
            ..options.clone()
        };
        let programs = compile(&narrowed)?;
        let each = demands(&programs);
        let (together, waiting) = Demand::in_turn(&each, set_aside);
        let may_shrink = each.iter().any(|demand| demand.fits(&narrowed)) && waiting > set_aside;
        if together.fits(options) || !may_shrink {
            return together.check(options).map(|()| programs);
        }
        set_aside = waiting;
    }
}
