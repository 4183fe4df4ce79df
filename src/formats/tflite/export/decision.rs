//! A threshold as a further output of a finished model.

use crate::formats::tflite::format::{Builtin, Endpoint, Model, Operator, Tensor, Type};

impl Model {
    /// Adds the output `name`, `[N, 1]`. It is 1 where the first output, `[N, W]`, is in this `column` at least
    /// `threshold`, or with `is_upper` at most that; and else 0.
    pub fn add_decision(&mut self, name: &str, column: usize, threshold: f32, is_upper: bool) {
        let mut x = self.outputs[0].tensor;
        let Tensor {
            shape,
            free_axes,
            kind,
            ..
        } = self.tensors[x].clone();
        let apply = |model: &mut Self, op, inputs: &[usize], kind, width| {
            let free_axes = free_axes.clone();
            let result = model.add(Tensor {
                free_axes,
                ..Tensor::new(name, kind, &[shape[0], width])
            });
            model
                .operators
                .push(Operator::new(op, inputs, result, name));
            result
        };
        if kind != Type::FLOAT32 {
            x = apply(self, Builtin::Dequantize, &[x], Type::FLOAT32, shape[1]);
        }
        if shape[1] > 1 {
            let [start, size] =
                [[0, column as i32], [-1, 1]].map(|it| self.add_integers(&it, &[2]));
            x = apply(self, Builtin::Slice, &[x, start, size], Type::FLOAT32, 1);
        }
        let threshold = self.add(Tensor::new(name, Type::FLOAT32, &[]).holding(&[threshold]));
        let comparison = if is_upper {
            Builtin::LessEqual
        } else {
            Builtin::GreaterEqual
        };
        let truth = apply(self, comparison, &[x, threshold], Type::BOOL, 1);
        let tensor = apply(self, Builtin::Cast, &[truth], Type::FLOAT32, 1);
        self.outputs.push(Endpoint {
            name: name.to_owned(),
            tensor,
        });
    }
}
