//! A free batch dimension. The model is exported at two batch sizes, and whatever differs between
//! the two depends on the batch.

use anyhow::{Context, Result, ensure};

use crate::formats::tflite::format::{Builtin, Field, Model, Operator, Tensor, Type};

/// Primes, so that no other axis is likely to match the batch in one export only.
const BATCHES: [usize; 2] = [29, 31];

const REFUSAL: &str = "this model cannot have a free batch dimension; give --batch a number";

/// A model of batch size 1 that callers can resize.
pub fn with_free_batch(export: impl Fn(usize) -> Result<Model>) -> Result<Model> {
    let (mut model, larger) = (export(BATCHES[0])?, export(BATCHES[1])?);
    let same_operators = model.operators.len() == larger.operators.len()
        && (model.operators.iter().zip(&larger.operators))
            .all(|(a, b)| a.kind == b.kind && a.inputs == b.inputs);
    ensure!(
        same_operators && model.tensors.len() == larger.tensors.len(),
        REFUSAL
    );

    let smaller = model.tensors.clone();
    for (tensor, other) in model.tensors.iter_mut().zip(&larger.tensors) {
        if !tensor.is_constant() {
            shrink_to_one_sample(tensor, other)?;
        }
    }
    let mut freer = Freer {
        model,
        batch: None,
        layer: String::new(),
    };
    for mut operator in std::mem::take(&mut freer.model.operators) {
        freer.layer.clone_from(&operator.layer);
        for (position, input) in operator.inputs.iter_mut().enumerate() {
            let Some(index) = input else { continue };
            let (small, large) = (&smaller[*index], &larger.tensors[*index]);
            if small.is_constant() && (small.shape != large.shape || small.data != large.data) {
                let takes_minus_one = matches!(
                    (operator.kind, position),
                    (Builtin::Reshape, 1) | (Builtin::Slice, 2)
                );
                *index = freer.free_constant(small, large, takes_minus_one)?;
            }
        }
        freer.model.operators.push(operator);
    }
    Ok(freer.model)
}

/// How much each size grows per sample: 0 if it is fixed, else its value at batch size 1.
fn growth(small: &[usize], large: &[usize]) -> Result<Vec<usize>> {
    let per_sample = |(&small, &large): (&usize, &usize)| {
        let growth = if small == large {
            0
        } else {
            small / BATCHES[0]
        };
        (small == large || [small, large] == BATCHES.map(|batch| batch * growth)).then_some(growth)
    };
    ensure!(small.len() == large.len(), REFUSAL);
    let growth = small.iter().zip(large).map(per_sample);
    growth.collect::<Option<_>>().context(REFUSAL)
}

fn shrink_to_one_sample(tensor: &mut Tensor, larger: &Tensor) -> Result<()> {
    for (axis, size) in growth(&tensor.shape, &larger.shape)?
        .into_iter()
        .enumerate()
    {
        if size > 0 {
            tensor.shape[axis] = size;
            tensor.free_axes.push(axis);
        }
    }
    Ok(())
}

struct Freer {
    model: Model,
    /// The batch size at run time, as one int32.
    batch: Option<usize>,
    layer: String,
}

impl Freer {
    /// Replaces a constant that depends on the batch: a list of sizes, or a row for each sample.
    fn free_constant(&mut self, small: &Tensor, large: &Tensor, minus_one: bool) -> Result<usize> {
        if small.kind == Type::INT32 && small.shape == large.shape {
            let sizes = |tensor: &Tensor| -> Result<Vec<usize>> {
                Ok(tensor.floats()?.iter().map(|&size| size as usize).collect())
            };
            return self.sizes(&sizes(small)?, &sizes(large)?, minus_one);
        }
        let mut result = small.clone();
        let data = result.data.take().context(REFUSAL)?;
        shrink_to_one_sample(&mut result, large)?;
        let row = &data[..data.len() / BATCHES[0]];
        let repeats = result.free_axes == [0] && data.chunks(row.len()).all(|other| other == row);
        ensure!(repeats && result.shape[0] == 1, REFUSAL);
        let row = Tensor::new(&small.name, small.kind, &result.shape).holding(row);
        let row = self.model.add(row);
        let shape = self.sizes(&small.shape, &large.shape, false)?;
        Ok(self.op(Builtin::BroadcastTo, &[row, shape], result))
    }

    /// The sizes at the batch size of the call. With `minus_one`, the reader works that out itself.
    fn sizes(&mut self, small: &[usize], large: &[usize], minus_one: bool) -> Result<usize> {
        let growth: Vec<_> = growth(small, large)?.iter().map(|&n| n as i32).collect();
        let free = if minus_one { -1 } else { 0 };
        let fixed = |(&size, &growth): (&usize, &i32)| if growth == 0 { size as i32 } else { free };
        let fixed: Vec<_> = small.iter().zip(&growth).map(fixed).collect();
        let fixed = self.model.add_integers(&fixed, &[small.len()]);
        if minus_one {
            return Ok(fixed);
        }
        let growth = self.model.add_integers(&growth, &[small.len()]);
        let batch = self.batch();
        let grown = self.integer_op(Builtin::Mul, &[growth, batch], small.len());
        Ok(self.integer_op(Builtin::Add, &[grown, fixed], small.len()))
    }

    fn batch(&mut self) -> usize {
        if let Some(batch) = self.batch {
            return batch;
        }
        let input = self.model.inputs[0].tensor;
        let rank = self.model.tensors[input].shape.len();
        let shape = self.integer_op(Builtin::Shape, &[input], rank);
        let operator = self.model.operators.last_mut().expect("just added");
        operator
            .options
            .set(Field::OutputType, Type::INT32.0.into());
        let [begin, count] = [0, 1].map(|value| self.model.add_integers(&[value], &[1]));
        let batch = self.integer_op(Builtin::Slice, &[shape, begin, count], 1);
        *self.batch.insert(batch)
    }

    fn integer_op(&mut self, kind: Builtin, inputs: &[usize], length: usize) -> usize {
        self.op(kind, inputs, Tensor::new("sizes", Type::INT32, &[length]))
    }

    fn op(&mut self, kind: Builtin, inputs: &[usize], result: Tensor) -> usize {
        let output = self.model.add(result);
        let operator = Operator::new(kind, inputs, output, &self.layer);
        self.model.operators.push(operator);
        output
    }
}
