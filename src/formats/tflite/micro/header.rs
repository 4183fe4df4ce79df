//! A model as a header for C11 and C++11.

use std::io::Write;
use std::path::Path;

use anyhow::Result;

use super::Needs;
use super::arena::ALIGNMENT;
use super::c_text::{filled, float_literal, identifier, items, string_literal};
use super::mel::Mel;
use crate::formats::tflite::format::{Model, Preparation, Type};

/// What a header holds that is not in the file.
#[derive(Clone, Default)]
pub struct Beside {
    pub front_end: Option<Mel>,
    /// The least score of an anomaly.
    pub threshold: Option<f32>,
}

/// A program in C++ that uses this header, if Micro runs the model, it has one input, and C can name the file.
pub fn example(model: &Model, header: &Path) -> Option<String> {
    let (file, stem) = (header.file_name()?.to_str()?, header.file_stem()?.to_str()?);
    let is_plain = !file.contains(|it: char| it.is_control() || "\"'\\?*".contains(it));
    let can_run = model.inputs.len() == 1 && Needs::of(model).arena_bytes.is_some();
    (is_plain && can_run).then(|| {
        filled(
            include_str!("example.cc.in"),
            &identifier(stem),
            &[("header", file.to_owned())],
        )
    })
}

/// `file` is `model` as bytes, and `stem` gives the names.
pub fn write_header(
    out: &mut dyn Write,
    model: &Model,
    file: &[u8],
    beside: &Beside,
    stem: &str,
) -> Result<()> {
    let name = identifier(stem);
    let prefix = name.to_uppercase();
    let names = Vec::from_iter(model.op_kinds().into_iter().map(|kind| kind.name()));
    writeln!(
        out,
        "/* A model, written by `trainer export`.\n   Ops: {} */\n\
         #ifndef {prefix}_TFLITE_H\n#define {prefix}_TFLITE_H\n\n\
         #include <stdint.h>\n#ifndef __cplusplus\n#include <stdalign.h>\n#endif\n",
        names.join(" "),
    )?;
    write_needs(out, model, &prefix)?;
    match beside.front_end.as_ref().and_then(|mel| {
        Some((
            mel,
            model.tensors[model.inputs[0].tensor]
                .quantization
                .as_ref()?,
        ))
    }) {
        Some((mel, grid)) => mel.write_c(out, &name, grid)?,
        None => (0..model.inputs.len())
            .try_for_each(|input| write_preparation(out, model, input, &name))?,
    }
    if let Some(threshold) = beside.threshold {
        writeln!(
            out,
            "/* The least score of an anomaly. */\n#define {prefix}_THRESHOLD {}\n",
            float_literal(threshold)
        )?;
    }

    if let Some(output) = model.metadata.outputs.iter().find(|x| !x.labels.is_empty()) {
        writeln!(out, "#define {prefix}_LABEL_COUNT {}", output.labels.len())?;
        writeln!(out, "static const char *const {name}_labels[] = {{")?;
        for label in &output.labels {
            writeln!(out, "  {},", string_literal(label))?;
        }
        writeln!(out, "}};\n")?;
    }

    writeln!(out, "#define {prefix}_TFLITE_SIZE {}", file.len())?;
    writeln!(
        out,
        "alignas({ALIGNMENT}) static const unsigned char {name}_tflite[] = {{"
    )?;
    for line in file.chunks(16) {
        write!(out, " ")?;
        line.iter()
            .try_for_each(|byte| write!(out, " {byte:#04x},"))?;
        writeln!(out)?;
    }
    Ok(writeln!(out, "}};\n\n#endif")?)
}

fn write_needs(out: &mut dyn Write, model: &Model, prefix: &str) -> Result<()> {
    let needs = Needs::of(model);
    if let Some(warning) = needs.warning() {
        writeln!(out, "/* {warning}. */\n")?;
    }
    let Some((all, plain)) = needs.arena_bytes.zip(needs.arena_bytes_without_esp_nn) else {
        return Ok(());
    };
    let kinds = model.op_kinds();
    writeln!(
        out,
        "/* Upper bounds. The interpreter's arena_used_bytes() gives your target's own figure. */\n\
         #define {prefix}_ARENA_SIZE {all}\n\
         #define {prefix}_ARENA_SIZE_WITHOUT_ESP_NN {plain}\n\n\
         /* For a tflite::MicroMutableOpResolver<{prefix}_OP_COUNT>. */\n\
         #define {prefix}_OP_COUNT {}\n#define {prefix}_REGISTER_OPS(resolver) \\\n  do {{ \\",
        kinds.len(),
    )?;
    for kind in kinds {
        // `Builtin`'s variants are spelt as the resolver's methods are.
        writeln!(out, "    (resolver).Add{kind:?}(); \\")?;
    }
    Ok(writeln!(out, "  }} while (0)\n")?)
}

/// For an int8 input: a function from real values to stored ones, which needs no `libm`.
fn write_preparation(out: &mut dyn Write, model: &Model, input: usize, name: &str) -> Result<()> {
    let tensor = &model.tensors[model.inputs[input].tensor];
    let (Type::INT8, Some(grid)) = (tensor.kind, &tensor.quantization) else {
        return Ok(());
    };
    let unchanged = Preparation {
        centres: vec![0.0],
        factors: vec![1.0],
        run: 1,
    };
    let Preparation {
        centres,
        factors,
        run,
    } = model
        .metadata
        .preparations
        .get(&input)
        .unwrap_or(&unchanged);
    let literals = |values: &[f32], divisor: f32| {
        items(values.iter().map(|value| float_literal(value / divisor)))
    };
    let (centres, steps) = (literals(centres, 1.0), literals(factors, grid.scales[0]));
    let (count, size, zero) = (factors.len(), tensor.size(), grid.zero_points[0]);
    let suffix = match input {
        0 => String::new(),
        _ => format!("_{input}"),
    };
    let length = format!("{}_INPUT{suffix}_SIZE", name.to_uppercase());
    Ok(writeln!(
        out,
        "#define {length} {size}
/* Fills input {input} from values in their own units, in the tensor's order.
   Returns how many of them were NaN or beyond the calibrated range, and so were clipped. */
static inline long {name}_prepare_input{suffix}(const float *values, int8_t *tensor) {{
  static const float centres[] = {{
    {centres}}};
  static const float steps_per_unit[] = {{
    {steps}}};
  long clipped = 0;
  for (long i = 0; i < {length}; i++) {{
    const long column = i / {run} % {count};
    /* Counted from half a step below -128, so that cutting off the fraction rounds. */
    const float level = (values[i] - centres[column]) * steps_per_unit[column] + {}.5f;
    const int fits = level >= 0.0f && level < 256.0f;
    tensor[i] = (int8_t)(fits ? (int)level - 128 : level > 0.0f ? 127 : -128);
    clipped += !fits;
  }}
  return clipped;
}}
",
        zero + 128
    )?)
}
