//! Inputs that take pixels as bytes and ids as integers.

use crate::formats::Feeding;
use crate::formats::tflite::format::{Builtin, Model, Operator, Quantization, Tensor, Type};

impl Model {
    /// Puts a conversion before this float input.
    pub fn feed_as(&mut self, input: usize, feeding: Feeding) {
        let (kind, conversion) = match feeding {
            Feeding::Floats => return,
            // Micro's CAST takes no uint8.
            Feeding::Bytes => (Type::UINT8, Builtin::Dequantize),
            Feeding::Integers => (Type::INT32, Builtin::Cast),
        };
        let floats = self.inputs[input].tensor;
        let quantization = (kind == Type::UINT8).then(|| Quantization {
            scales: vec![1.0],
            zero_points: vec![0],
            axis: 0,
        });
        let given = self.add(Tensor {
            kind,
            quantization,
            ..self.tensors[floats].clone()
        });
        self.tensors[floats].name += "/floats";
        self.inputs[input].tensor = given;
        self.operators.insert(
            0,
            Operator::new(conversion, &[given], floats, &self.inputs[input].name),
        );
    }
}
