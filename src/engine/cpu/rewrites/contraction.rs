//! A product of two views as a step.

use super::kernel::{Emitter, Kernel, Product, Program};
use crate::engine::cpu::tuning::LINE;
use crate::program::{Epilogue, View};

/// Whether any axes before the last two have size 1.
pub fn is_one_matrix(shape: &[usize]) -> bool {
    shape.len() >= 2 && shape[..shape.len() - 2].iter().all(|&size| size == 1)
}

/// The step that packs a matrix, and the view that products then take for it.
pub fn pack(program: &mut Program, matrix: View) -> (Kernel, View) {
    let (shape, axes) = (matrix.shape.clone(), matrix.axes());
    let matrix = matrix.with_axes(axes.skip(shape.len() - 2));
    // Rows are filled up to a whole vector, and none is longer than a line.
    let out = program.allocate(&[matrix.shape[0], matrix.shape[1].next_multiple_of(LINE)]);
    program.buffers[out.buffer].is_exact = true;
    let packed = out.sliced(1, 0, 1, matrix.shape[1]).broadcast(&shape);
    (Kernel::Pack { matrix, out }, packed)
}

/// The operands of a `Product`.
pub struct Factors {
    pub a: View,
    pub b: View,
    pub batch_axes: usize,
    pub prepacked: bool,
}

impl Emitter<'_> {
    pub fn contract(&mut self, factors: Factors, out: &View, epilogue: Epilogue) {
        let Factors {
            a,
            b,
            batch_axes,
            prepacked,
        } = factors;
        let row_axes = out.shape.len() - 1 - batch_axes;
        let (out, epilogue) = as_one_part(out, &epilogue);
        self.push(Kernel::Product(Product {
            a,
            b,
            out,
            batch_axes,
            row_axes,
            prepacked,
            epilogue,
        }));
    }
}

/// With the leading axis of partial sums.
pub fn as_one_part(out: &View, epilogue: &Epilogue) -> (View, Epilogue) {
    let part = |view: &View| view.broadcast(&[&[1], &out.shape[..]].concat());
    (part(out), epilogue.arranged(part))
}
