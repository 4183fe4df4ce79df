//! Picks rows by index, or adds to them. An index out of range is reported elsewhere; here it is only kept harmless.

use super::shader::{Shader, put};
use crate::program::{Gather, View};

pub fn write(shader: &mut Shader, gather: &Gather) {
    if let Some(updates) = &gather.updates {
        return scatter(shader, gather, updates);
    }
    let [batch, outer, limit, inner] = [0, 1, 2, 3].map(|axis| gather.data.shape[axis]);
    let count = gather.indices.shape[1];
    shader.each(gather.out.size());
    shader.unravel(
        "i",
        &[
            ("matrix", batch * outer),
            ("picked", count),
            ("column", inner),
        ],
    );
    let (data, indices, out) = (
        shader.reader(&gather.data),
        shader.reader(&gather.indices),
        shader.writer(&gather.out),
    );
    put!(
        shader.body,
        "let row = min({indices}(matrix / {outer}u * {count}u + picked), {}u);",
        limit - 1
    );
    put!(
        shader.body,
        "{out}(i, {data}((matrix * {limit}u + row) * {inner}u + column));"
    );
}

/// A row may be picked twice, and its updates must be added in order. So each thread owns one column of
/// some rows, and goes through all the indices.
fn scatter(shader: &mut Shader, gather: &Gather, updates: &View) {
    let [batch, outer, limit, inner] = [0, 1, 2, 3].map(|axis| gather.out.shape[axis]);
    let count = gather.indices.shape[1];
    let owners = shader
        .limits
        .busy_threads
        .div_ceil(batch * outer * inner)
        .min(limit)
        .min(count);
    shader.each(batch * outer * owners * inner);
    shader.unravel(
        "i",
        &[
            ("matrix", batch * outer),
            ("owner", owners),
            ("column", inner),
        ],
    );
    let [so_far, indices, updates] =
        [&gather.out, &gather.indices, updates].map(|view| shader.reader(view));
    let out = shader.writer(&gather.out);
    put!(
        shader.body,
        "for (var picked = 0u; picked < {count}u; picked++) {{
        let row = {indices}(matrix / {outer}u * {count}u + picked);
        if ((row < {limit}u) & (row % {owners}u == owner)) {{
        let at = (matrix * {limit}u + row) * {inner}u + column;
        let update = bitcast<f32>({updates}((matrix * {count}u + picked) * {inner}u + column));
        {out}(at, bitcast<u32>(bitcast<f32>({so_far}(at)) + update)); }} }}"
    );
}
