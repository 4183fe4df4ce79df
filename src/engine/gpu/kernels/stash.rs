//! Moves a buffer to FP16 and back, two values to a word.

use super::shader::{Shader, put};
use crate::program::Stash;

pub fn write(shader: &mut Shader, stash: &Stash) {
    let (floats, halves) = (
        &stash.floats,
        stash.halves.as_ref().expect("the GPU has no swap file"),
    );
    if stash.restore {
        shader.each(floats.size());
        let (from, to) = (shader.reader(halves), shader.writer(floats));
        put!(
            shader.body,
            "{to}(i, bitcast<u32>(from_half({from}(i / 2u) >> (i % 2u * 16u))));"
        );
    } else {
        shader.each(halves.size());
        let (from, to, last) = (
            shader.reader(floats),
            shader.writer(halves),
            floats.size() - 1,
        );
        let [low, high] = [0, 1]
            .map(|half| format!("to_half(bitcast<f32>({from}(min(2u * i + {half}u, {last}u))))"));
        put!(shader.body, "{to}(i, {low} | ({high} << 16u));");
    }
}
