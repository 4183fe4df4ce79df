//! What TFLite Micro needs to run a model: its ops, an arena, and the model as a C array.

use std::io::Write;

use anyhow::Result;

use super::format::{Builtin, Model, Operator, Type};

/// Micro aligns the arena and every buffer in it to this.
const ALIGNMENT: usize = 16;
/// The interpreter's own structures. This and the next two are generous even for 64-bit targets.
const FIXED_BYTES: usize = 2048;
const BYTES_PER_OPERATOR: usize = 320;
const BYTES_PER_TENSOR: usize = 32;
/// While it plans, Micro keeps records of the tensors in the space that activations take later.
const PLANNING_BYTES_PER_TENSOR: usize = 128;

/// The reasons why Micro cannot run the model; none if it can.
pub fn obstacles(model: &Model) -> Vec<String> {
    let lacking = model.op_kinds().into_iter().filter(|&kind| lacks(kind));
    let lacking: Vec<_> = lacking.map(|kind| model.op_name(kind)).collect();
    let mut obstacles = Vec::new();
    if !lacking.is_empty() {
        obstacles.push(format!("it has no {}", lacking.join(" or ")));
    }
    if model.tensors.iter().any(|x| x.kind == Type::FLOAT16) {
        obstacles.push("it has no fp16 weights".to_owned());
    }
    let is_hybrid = |operator: &Operator| {
        let kind = |tensor: Option<usize>| tensor.map(|index| model.tensors[index].kind);
        let kinds = [operator.input(1), operator.outputs.first().copied()].map(kind);
        operator.kind.weighted().is_some() && kinds == [Some(Type::INT8), Some(Type::FLOAT32)]
    };
    if model.operators.iter().any(is_hybrid) {
        obstacles.push("it has no dynamic-range kernels".to_owned());
    }
    if model.op_kinds().contains(&Builtin::Shape) {
        obstacles.push("it needs fixed shapes".to_owned());
    }
    obstacles
}

fn lacks(kind: Builtin) -> bool {
    matches!(kind, Builtin::Gelu | Builtin::Pow | Builtin::Other(_))
}

/// An arena size that is enough, with room for the scratch of optimized kernels such as CMSIS-NN's.
pub fn arena_bytes(model: &Model) -> usize {
    let activations = planned_bytes(buffers(model));
    // Micro's planner may break ties between equal sizes in another way.
    let activations = activations + activations / 8;
    let kernels = model.operators.iter().map(|op| kernel_bytes(model, op));
    let endpoints = model.inputs.len() + model.outputs.len();
    let most_scales = model.tensors.iter().flat_map(|x| &x.quantization);
    let most_scales = most_scales.map(|q| q.scales.len()).max().unwrap_or(0);
    // While a kernel prepares, the zero points of its filter and bias are copied as int32.
    let planning = PLANNING_BYTES_PER_TENSOR * model.tensors.len() + 8 * most_scales + FIXED_BYTES;
    let total = FIXED_BYTES
        + BYTES_PER_OPERATOR * (model.operators.len() + endpoints)
        + BYTES_PER_TENSOR * model.tensors.len()
        + kernels.sum::<usize>()
        + activations.max(planning);
    total.next_multiple_of(1024)
}

/// What an operator keeps for the interpreter's whole life, beyond the fixed amount.
fn kernel_bytes(model: &Model, operator: &Operator) -> usize {
    let operands = || operator.operands().map(|index| &model.tensors[index]);
    match operator.kind {
        // A multiplier, a shift and a sum of weights per channel.
        kind if kind.weighted().is_some() => {
            let output = &model.tensors[operator.outputs[0]];
            12 * output.shape.last().unwrap_or(&1)
        }
        // Transposed copies of both operands.
        Builtin::BatchMatMul => operands().map(|x| x.bytes() + 256).sum(),
        // A look-up table.
        Builtin::Elu => 256,
        _ => 0,
    }
}

/// What an operator needs only while it runs.
fn scratch_bytes(model: &Model, operator: &Operator) -> usize {
    let output = &model.tensors[operator.outputs[0]];
    let int8 = output.kind == Type::INT8;
    let channels = output.shape.last().map_or(1, |&size| size.max(1));
    let filter = operator.input(1).map(|index| &model.tensors[index]);
    match (operator.kind, filter) {
        // Sums in int32.
        (Builtin::TransposeConv | Builtin::Mean | Builtin::Sum, _) if int8 => {
            4 * output.size() + 64
        }
        (Builtin::AveragePool2D, _) if int8 => 4 * channels,
        // Two patches, widened to 16 bits.
        (Builtin::Conv2D, Some(filter)) if int8 => 4 * filter.size() / channels + 64,
        (Builtin::DepthwiseConv2D, Some(filter)) if int8 => 4 * filter.size(),
        (Builtin::Mean | Builtin::Sum | Builtin::ReduceMax, _) => 128,
        _ => 0,
    }
}

#[derive(Clone, Copy)]
struct Buffer {
    bytes: usize,
    /// The first and last operator during which it is needed.
    first: usize,
    last: usize,
}

fn buffers(model: &Model) -> Vec<Buffer> {
    let mut tensors: Vec<Option<Buffer>> = vec![None; model.tensors.len()];
    let mut touch = |index: usize, time: usize| {
        if !model.tensors[index].is_constant() {
            let buffer = tensors[index].get_or_insert(Buffer {
                bytes: model.tensors[index].bytes(),
                first: time,
                last: time,
            });
            buffer.last = time;
        }
    };
    model.inputs.iter().for_each(|input| touch(input.tensor, 0));
    let mut scratch = Vec::new();
    for (time, operator) in model.operators.iter().enumerate() {
        let outputs = operator.outputs.iter().copied();
        operator
            .operands()
            .chain(outputs)
            .for_each(|x| touch(x, time));
        scratch.push(Buffer {
            bytes: scratch_bytes(model, operator),
            first: time,
            last: time,
        });
    }
    for output in &model.outputs {
        touch(output.tensor, model.operators.len());
    }
    let all = tensors.into_iter().flatten().chain(scratch);
    all.filter(|buffer| buffer.bytes > 0).collect()
}

/// Places buffers as Micro does: the largest first, each in the lowest gap that is free meanwhile.
fn planned_bytes(mut buffers: Vec<Buffer>) -> usize {
    for buffer in &mut buffers {
        buffer.bytes = buffer.bytes.next_multiple_of(ALIGNMENT);
    }
    buffers.sort_by_key(|buffer| buffer.bytes);
    let mut placed: Vec<(usize, Buffer)> = Vec::new();
    let mut end = 0;
    for buffer in buffers.into_iter().rev() {
        let overlaps = |other: &Buffer| other.first <= buffer.last && buffer.first <= other.last;
        let mut offset = 0;
        for (start, other) in placed.iter().filter(|(_, other)| overlaps(other)) {
            if offset + buffer.bytes <= *start {
                break;
            }
            offset = offset.max(start + other.bytes);
        }
        let position = placed.partition_point(|&(start, _)| start <= offset);
        placed.insert(position, (offset, buffer));
        end = end.max(offset + buffer.bytes);
    }
    end
}

/// A C identifier made of a file's stem.
fn identifier(stem: &str) -> String {
    let safe = |c: char| if c.is_ascii_alphanumeric() { c } else { '_' };
    let name: String = stem.chars().map(safe).collect();
    match name.starts_with(|c: char| c.is_ascii_alphabetic()) {
        true => name,
        false => format!("model_{name}"),
    }
}

/// A C string literal. Octal escapes have a fixed length, and `?` could begin a trigraph.
fn string_literal(text: &str) -> String {
    let escaped = text.bytes().map(|byte| match byte {
        b' '..=b'~' if !b"\"\\?".contains(&byte) => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    });
    format!("\"{}\"", escaped.collect::<String>())
}

/// Writes a header for C11 and C++11. `file` is `model` as bytes, and `stem` gives the names.
pub fn write_header(out: &mut dyn Write, model: &Model, file: &[u8], stem: &str) -> Result<()> {
    let name = identifier(stem).to_lowercase();
    let prefix = name.to_uppercase();
    let kinds = model.op_kinds();
    let names: Vec<_> = kinds.iter().map(|kind| kind.name()).collect();
    writeln!(
        out,
        "/* A model for TFLite Micro, written by `trainer export`.\n   Ops: {} */\n\
         #ifndef {prefix}_TFLITE_H\n#define {prefix}_TFLITE_H\n\n\
         #ifndef __cplusplus\n#include <stdalign.h>\n#endif\n\n\
         /* An upper bound. The interpreter's arena_used_bytes() gives your target's own figure. */\n\
         #define {prefix}_ARENA_SIZE {}\n\n\
         /* For a tflite::MicroMutableOpResolver<{prefix}_OP_COUNT>. */\n\
         #define {prefix}_OP_COUNT {}\n#define {prefix}_REGISTER_OPS(resolver) \\\n  do {{ \\",
        names.join(" "),
        arena_bytes(model),
        kinds.len(),
    )?;
    for kind in kinds {
        // `Builtin`'s variants are spelt as the resolver's methods are.
        writeln!(out, "    (resolver).Add{kind:?}(); \\")?;
    }
    writeln!(out, "  }} while (0)\n")?;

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
