//! Checks that leave their verdict in the status, where every write to a weight looks first. The first
//! failure stands.

use super::shader::{Shader, put};
use crate::engine::gpu::heaps::status::{BAD_INDEX, CULPRIT, FIRST_ROW, NOT_FINITE, STOPPED};
use crate::engine::gpu::rewrites::Indices;
use crate::engine::gpu::tuning::THREADS;
use crate::program::View;

pub fn write_finite(shader: &mut Shader, value: &View) {
    shader.grid(1, 1);
    let (reader, stopped) = (shader.reader(value), shader.status(STOPPED));
    put!(
        shader.body,
        "if (({stopped} == 0u) & !is_finite({reader}(0u))) {{ {stopped} = {NOT_FINITE}u; }}"
    );
}

/// One workgroup finds the first index that is out of range.
pub fn write_indices(shader: &mut Shader, indices: &Indices, layer: usize) {
    let (
        &Indices {
            limit, per_sample, ..
        },
        count,
    ) = (indices, indices.values.size());
    shader.grid(1, THREADS);
    let (reader, layer) = (shader.reader(&indices.values), shader.word(layer as u32));
    let [stopped, first_row] = [STOPPED, FIRST_ROW].map(|word| shader.status(word));
    let [of_layer, of_row, of_value, of_limit] =
        [0, 1, 2, 3].map(|word| shader.status(CULPRIT + word));
    put!(
        shader.declarations,
        "var<workgroup> first_bad: atomic<u32>;"
    );
    put!(
        shader.body,
        "if (local == 0u) {{ atomicStore(&first_bad, {count}u); }}
        workgroupBarrier();
        for (var at = local; at < {count}u; at += {THREADS}u) {{
        if ({reader}(at) >= {limit}u) {{ atomicMin(&first_bad, at); break; }} }}
        workgroupBarrier();
        let bad = atomicLoad(&first_bad);
        if ((local == 0u) & (bad < {count}u) & ({stopped} == 0u)) {{
        {stopped} = {BAD_INDEX}u; {of_layer} = {layer}; {of_row} = {first_row} + bad / {per_sample}u;
        {of_value} = {reader}(bad); {of_limit} = {limit}u; }}"
    );
}
