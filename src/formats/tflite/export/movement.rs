//! Operators that only move values: transposes, slices, joins and padding.

use super::emit::Emitter;
use crate::formats::tflite::format::{Builtin, Field, Options};
use crate::formats::tflite::micro::MOST_JOINED;
use crate::ir::Id;

impl Emitter<'_> {
    pub fn transpose(&mut self, x: usize, axes: &[usize]) -> usize {
        let before = self.shape(x);
        let shape: Vec<_> = axes.iter().map(|&axis| before[axis]).collect();
        let axes = self.integers(axes);
        self.plain_op(Builtin::Transpose, &[x, axes], &shape)
    }

    pub fn slice_node(
        &mut self,
        x: Id,
        axis: usize,
        start: usize,
        step: usize,
        to: &[usize],
    ) -> usize {
        let on_last_axis = axis + 1 == to.len();
        let x = if on_last_axis {
            self.rows(x)
        } else {
            self.exact(x)
        };
        let mut shape = self.shape(x);
        let (count, axis) = (to[axis], if on_last_axis { shape.len() - 1 } else { axis });
        shape[axis] = count;
        let on_axis = |value, others| {
            let mut values = vec![others; shape.len()];
            values[axis] = value;
            values
        };
        if step == 1 {
            return self.slice(x, &on_axis(start, 0), &shape);
        }
        let end = start + (count - 1) * step + 1;
        let [begin, end, strides] = [on_axis(start, 0), on_axis(end, 0), on_axis(step, 1)]
            .map(|values| self.integers(&values));
        let other_axes = ((1 << shape.len()) - 1) ^ (1 << axis);
        let options = Options::default().with(Field::EndMask, other_axes);
        self.op(
            Builtin::StridedSlice,
            &[x, begin, end, strides],
            &shape,
            options,
        )
    }

    pub fn slice(&mut self, x: usize, begin: &[usize], shape: &[usize]) -> usize {
        if self.shape(x) == shape {
            return x;
        }
        let inputs = [x, self.integers(begin), self.integers(shape)];
        self.plain_op(Builtin::Slice, &inputs, shape)
    }

    pub fn concat(&mut self, mut parts: Vec<usize>, axis: usize) -> usize {
        while parts.len() > 1 {
            let join = |group: &[usize]| {
                let mut shape = self.shape(group[0]);
                shape[axis] = group.iter().map(|&part| self.shape(part)[axis]).sum();
                let options = Options::default().with(Field::Axis, axis as i32);
                match group {
                    &[only] => only,
                    _ => self.op(Builtin::Concatenation, group, &shape, options),
                }
            };
            parts = parts.chunks(MOST_JOINED).map(join).collect();
        }
        parts[0]
    }

    pub fn pad(&mut self, x: usize, amounts: &[[usize; 2]], value: f32) -> usize {
        let flat: Vec<_> = amounts.as_flattened().iter().map(|&n| n as i32).collect();
        if flat.iter().all(|&amount| amount == 0) {
            return x;
        }
        let sizes = self.shape(x).into_iter().zip(amounts);
        let shape: Vec<_> = sizes.map(|(size, [a, b])| size + a + b).collect();
        let paddings = self.model.add_integers(&flat, &[amounts.len(), 2]);
        if value == 0.0 {
            return self.plain_op(Builtin::Pad, &[x, paddings], &shape);
        }
        let value = self.floats("padding", &[value], &[]);
        self.plain_op(Builtin::PadV2, &[x, paddings, value], &shape)
    }
}
