//! What a model's settings and data ask of the engine.

use std::io::{self, Write};

use anyhow::Result;
use tracing::info;

use crate::data::{self, Fitted};
use crate::engine::{Compiler, Options, held_bytes};
use crate::model::Model;

/// Reading or writing a checkpoint holds its text of what was fitted about so many times.
const COPIES_OF_TEXT: u64 = 4;

/// How the model's settings ask for it to be compiled. Call it once the data has been read.
pub fn engine_options(model: &Model, fitted: &Fitted, base: Options) -> Result<Options> {
    let settings = &model.settings;
    let mut text = ByteCount(0);
    serde_json::to_writer(&mut text, fitted)?;
    let options = Options {
        memory_limit: settings.memory_limit,
        reuse_buffers: settings.memory_optimization,
        swap_folder: settings.swap_folder.clone(),
        half_activations: settings.half_activations,
        ..base
    };
    let reserved_bytes = data::memory_bytes(model) + held_bytes(&options) + COPIES_OF_TEXT * text.0;
    Ok(Options {
        reserved_bytes,
        ..options
    })
}

/// For training, and for generating over quantized weights. Whatever measures a model or predicts stays in f32, as its export does.
pub fn with_precision(model: &Model, options: &Options) -> Options {
    Options {
        narrow_products: model.settings.narrow_products,
        ..options.clone()
    }
}

pub fn note_precision(engine: &dyn Compiler, model: &Model) {
    if model.settings.narrow_products && !engine.multiplies_bfloat16() {
        info!("`precision` is bf16, which this processor lacks, so floats are multiplied in f32");
    }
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
