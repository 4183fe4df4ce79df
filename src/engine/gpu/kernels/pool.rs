//! Pooling and its gradient, with a thread for each value of the result.

use super::shader::{Shader, offset_at, put};
use crate::engine::gpu::rewrites::{Pool, Spread};
use crate::ir::{Pooling, Window};
use crate::program::View;

fn each_pixel(shader: &mut Shader, out: &View, [row, column]: [&str; 2]) {
    shader.each(out.size());
    let axes = Vec::from_iter(
        ["sample", row, column, "channel"]
            .into_iter()
            .zip(out.shape.iter().copied()),
    );
    shader.unravel("i", &axes);
}

/// Declares `low` and `high`, between which the window of `row` and `column` lies on the image, and `taps`.
fn bounds(window: &Window, image: &View) -> String {
    let [stride, size, pad] =
        [window.stride, window.size, window.pad_before].map(|[y, x]| format!("vec2({y}u, {x}u)"));
    format!(
        "let corner = vec2(row, column) * {stride};
        let low = max(corner, {pad}) - {pad};
        let high = min(corner + {size} - {pad}, vec2({}u, {}u));
        let taps = f32((high[0] - low[0]) * (high[1] - low[1]));",
        image.shape[1], image.shape[2]
    )
}

pub fn write(shader: &mut Shader, pool: &Pool) {
    let Pool {
        window, image, out, ..
    } = pool;
    each_pixel(shader, out, ["row", "column"]);
    let (reader, writer) = (shader.reader(image), shader.writer(out));
    let (take, result) = match (pool.kind, pool.gives_winners) {
        (Pooling::Average, _) => ("so_far += value;", "bitcast<u32>(so_far / taps)"),
        (Pooling::Max, winners) => (
            "if (all(vec2(y, x) == low) | (value > so_far)) { so_far = value; winner = pixel; }",
            if winners {
                "winner"
            } else {
                "bitcast<u32>(so_far)"
            },
        ),
    };
    put!(
        shader.body,
        "{}
        var so_far = 0.0; var winner = 0u;
        for (var y = low[0]; y < high[0]; y++) {{ for (var x = low[1]; x < high[1]; x++) {{
        let value = bitcast<f32>({reader}({})); let pixel = y * {}u + x;
        {take} }} }}
        {writer}({}, {result});",
        bounds(window, image),
        offset_at(image, &["sample", "y", "x", "channel"]),
        image.shape[2],
        offset_at(out, &["sample", "row", "column", "channel"])
    );
}

/// Each pixel collects from the windows that cover it.
pub fn write_gradient(shader: &mut Shader, spread: &Spread) {
    let Spread {
        window,
        gradient,
        winners,
        out,
    } = spread;
    each_pixel(shader, out, ["y", "x"]);
    let at = |view: &View| offset_at(view, &["sample", "row", "column", "channel"]);
    let value = format!(
        "bitcast<f32>({}({}))",
        shader.reader(gradient),
        at(gradient)
    );
    let take = match winners {
        Some(winners) => format!(
            "if ({}({}) == y * {}u + x) {{ sum += {value}; }}",
            shader.reader(winners),
            at(winners),
            out.shape[2]
        ),
        None => format!("{} sum += {value} / taps;", bounds(window, out)),
    };
    put!(shader.body, "var sum = 0.0;");
    for (axis, (own, pixel)) in [("row", "y"), ("column", "x")].into_iter().enumerate() {
        let (size, stride, padded) = (
            window.size[axis],
            window.stride[axis],
            format!("({pixel} + {}u)", window.pad_before[axis]),
        );
        let first = format!("(max({padded} + {stride}u, {size}u) - {size}u) / {stride}u");
        let end = format!(
            "min({padded} / {stride}u + 1u, {}u)",
            gradient.shape[axis + 1]
        );
        put!(
            shader.body,
            "for (var {own} = {first}; {own} < {end}; {own}++) {{"
        );
    }
    let writer = shader.writer(out);
    put!(
        shader.body,
        "{take} }} }}\n{writer}({}, bitcast<u32>(sum));",
        offset_at(out, &["sample", "y", "x", "channel"])
    );
}
