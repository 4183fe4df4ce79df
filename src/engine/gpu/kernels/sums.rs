//! A fused step with reductions: each thread takes some terms, and then a workgroup's threads meet.

use super::map::{float, point};
use super::shader::{Shader, offset, put};
use crate::engine::gpu::rewrites::Sums;
use crate::ir::Reduction;
use crate::program::View;

pub fn write(shader: &mut Shader, sums: &Sums) {
    let &Sums {
        ref map,
        parts,
        count,
        terms,
        width,
        lanes,
        ..
    } = sums;
    shader.grid(parts * sums.groups(), width * lanes);
    shader.unravel("group", &[("part", parts), ("block", sums.groups())]);
    // `distance` lies between two threads of one result.
    let (threads, distance) = match sums.is_kept.last() {
        Some(false) => ([("slot", width), ("lane", lanes)], 1),
        _ => ([("lane", lanes), ("slot", width)], width),
    };
    shader.unravel("local", &threads);
    put!(shader.body, "let result = block * {width}u + slot;");
    for (index, (_, kind, _)) in map.reductions.iter().enumerate() {
        let start = shader.word(if *kind == Reduction::Max {
            f32::NEG_INFINITY.to_bits()
        } else {
            0
        });
        put!(shader.body, "var total{index} = bitcast<f32>({start});");
    }

    let length = terms.div_ceil(parts).next_multiple_of(lanes);
    put!(
        shader.body,
        "let end = select(0u, min({terms}u, (part + 1u) * {length}u), result < {count}u);"
    );
    put!(
        shader.body,
        "for (var term = part * {length}u + lane; term < end; term += {lanes}u) {{"
    );
    let of_result = |view: &View| offset("result", &sums.axes(view, true));
    let at = |view: &View| {
        format!(
            "{} + {}",
            of_result(view),
            offset("term", &sums.axes(view, false))
        )
    };
    let shape = &map.shape()[usize::from(parts > 1)..];
    point(shader, map, &View::whole(0, shape), 0, &at);
    for (index, (value, kind, _)) in map.reductions.iter().enumerate() {
        put!(
            shader.body,
            "total{index} = {};",
            joined(*kind, &format!("total{index}"), &float(*value))
        );
    }
    put!(shader.body, "}}");

    put!(
        shader.declarations,
        "var<workgroup> meeting: array<f32, {}>;",
        width * lanes
    );
    shader.uses_subgroups = shader.limits.has_subgroups && width == 1;
    for (index, (_, kind, view)) in map.reductions.iter().enumerate() {
        let total = format!("total{index}");
        match shader.uses_subgroups {
            true => meet_in_subgroups(&mut shader.body, *kind, &total),
            false if lanes > 1 => meet_in_pairs(shader, *kind, &total, lanes, distance),
            false => {}
        }
        let (writer, divisor) = (
            shader.writer(view),
            if *kind == Reduction::Mean { terms } else { 1 },
        );
        let step = if parts > 1 { view.strides[0] } else { 0 };
        put!(shader.body, "if ((lane == 0u) & (result < {count}u)) {{");
        put!(
            shader.body,
            "{writer}(part * {step}u + {}, bitcast<u32>({total} / {divisor}.0)); }}",
            of_result(view)
        );
    }
}

fn joined(kind: Reduction, a: &str, b: &str) -> String {
    match kind {
        Reduction::Max => format!("max({a}, {b})"),
        _ => format!("{a} + {b}"),
    }
}

/// Both of these leave the whole in lane 0's `total`, and `meeting` free again.
fn meet_in_pairs(shader: &mut Shader, kind: Reduction, total: &str, lanes: usize, distance: usize) {
    let other = format!("meeting[local + half * {distance}u]");
    let first = shader.bound(lanes / 2);
    put!(
        shader.body,
        "for (var half = {first}; half > 0u; half /= 2u) {{
        meeting[local] = {total}; workgroupBarrier();
        if (lane < half) {{ {total} = {}; }}
        workgroupBarrier(); }}",
        joined(kind, total, &other)
    );
}

fn meet_in_subgroups(body: &mut String, kind: Reduction, total: &str) {
    let within = if kind == Reduction::Max {
        "subgroupMax"
    } else {
        "subgroupAdd"
    };
    put!(
        body,
        "{total} = {within}({total});
        if (in_subgroup == 0u) {{ meeting[subgroup] = {total}; }}
        workgroupBarrier();
        {total} = meeting[0];
        for (var other = 1u; other < subgroups; other++) {{ {total} = {}; }}
        workgroupBarrier();",
        joined(kind, total, "meeting[other]")
    );
}
