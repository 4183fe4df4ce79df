//! An upper bound on the arena: Micro's memory plan, repeated, and what its kernels keep.

use super::scratch::scratch_bytes;
use crate::formats::tflite::format::{Builtin, Model, Operator};

/// Micro aligns the arena and every buffer in it to this.
pub const ALIGNMENT: usize = 16;
/// The interpreter's own structures. This and the next two are generous even for 64-bit targets.
const FIXED_BYTES: usize = 2048;
const BYTES_PER_OPERATOR: usize = 320;
const BYTES_PER_TENSOR: usize = 32;
/// While it plans, Micro keeps records of the tensors in the space that activations take later.
const PLANNING_BYTES_PER_TENSOR: usize = 128;

/// Enough for the reference kernels and CMSIS-NN's, and with `esp_nn` for ESP-NN's too.
pub fn bytes(model: &Model, esp_nn: bool) -> usize {
    let activations = planned_bytes(buffers(model, esp_nn));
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
        // Two more subgraphs.
        Builtin::While => FIXED_BYTES,
        // A look-up table.
        Builtin::Elu | Builtin::Logistic => 256,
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

fn buffers(model: &Model, esp_nn: bool) -> Vec<Buffer> {
    let mut tensors: Vec<Option<Buffer>> = vec![None; model.tensors.len()];
    let mut touch = |index: usize, time: usize| {
        if !model.tensors[index].is_constant() {
            let buffer = tensors[index].get_or_insert(Buffer {
                bytes: model.tensors[index].bytes(),
                first: time,
                last: time,
            });
            (buffer.first, buffer.last) = (buffer.first.min(time), buffer.last.max(time));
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
            bytes: scratch_bytes(model, operator, esp_nn),
            first: time,
            last: time,
        });
    }
    for range in model.loops() {
        let (first, last) = range.into_inner();
        let ends = [first, last].map(|at| &model.operators[at]);
        // All that a loop carries stays through it, and the condition has a copy of its own.
        let carried = ends
            .iter()
            .flat_map(|end| end.operands().chain(end.outputs.iter().copied()));
        carried.for_each(|x| [first, last].into_iter().for_each(|time| touch(x, time)));
        let bytes = ends[0].outputs.iter().map(|&x| model.tensors[x].bytes());
        scratch.extend(bytes.map(|bytes| Buffer { bytes, first, last }));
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
