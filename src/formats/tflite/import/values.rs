//! The file's tensors as nodes that hold one value per call.

use anyhow::{Context, Result, ensure};

use super::Importer;
use crate::formats::tflite::format::Operator;
use crate::ir::{Builder, Id, element_count};

#[derive(Clone)]
pub struct Value {
    pub id: Id,
    /// The shape within one call.
    pub shape: Vec<usize>,
    /// Whether the node holds a value per call, stacked. If not, it has `shape` itself.
    pub batched: bool,
}

/// The shape that holds `calls` tensors of `shape`.
pub fn stacked(shape: &[usize], calls: usize) -> Vec<usize> {
    match shape {
        [] => vec![calls],
        [first, rest @ ..] => [&[first.saturating_mul(calls)], rest].concat(),
    }
}

impl Importer<'_> {
    pub fn batched(&mut self, id: Id, shape: &[usize]) -> Result<Value> {
        Ok(Value {
            id: self.builder.reshape(id, &stacked(shape, self.calls))?,
            shape: shape.to_vec(),
            batched: true,
        })
    }

    fn unbatched(&self, id: Id) -> Value {
        Value {
            id,
            shape: self.builder.shape(id).to_vec(),
            batched: false,
        }
    }

    pub fn constant(&mut self, values: Vec<f32>, shape: &[usize]) -> Result<Value> {
        let id = self.builder.constant(values, shape)?;
        Ok(self.unbatched(id))
    }

    pub fn value(&mut self, index: usize) -> Result<Value> {
        if let Some(value) = &self.values[index] {
            return Ok(value.clone());
        }
        let tensor = &self.model.tensors[index];
        let name = &tensor.name;
        ensure!(
            tensor.is_constant(),
            "the tensor `{name}` is read before it is set"
        );
        self.charge(tensor.size())?;
        let value = self.constant(tensor.floats()?, &tensor.shape)?;
        Ok(self.values[index].insert(value).clone())
    }

    fn charge(&mut self, values: usize) -> Result<()> {
        let left = self.constants_left.checked_sub(values);
        self.constants_left = left.context("its constants are far larger than the file")?;
        Ok(())
    }

    /// The builder computes an operator of constants at once, up to the size of its operands.
    pub fn charge_for_folding(&mut self, operator: &Operator) -> Result<()> {
        let mut size = 0usize;
        for tensor in operator.operands() {
            let id = self.value(tensor)?.id;
            let Some(values) = self.builder.graph().constant(id) else {
                return Ok(());
            };
            size = size.saturating_add(values.len());
        }
        self.charge(size)
    }

    pub fn operand(&mut self, operator: &Operator, position: usize) -> Result<Value> {
        let tensor = operator.input(position);
        self.value(tensor.with_context(|| format!("its input {position} is missing"))?)
    }

    pub fn operands(&mut self, operator: &Operator) -> Result<Vec<Value>> {
        (0..operator.inputs.len())
            .map(|position| self.operand(operator, position))
            .collect()
    }

    /// An operand that must be known before the model runs, such as a shape or an axis.
    pub fn integers(&mut self, operator: &Operator, position: usize) -> Result<Vec<i64>> {
        let operand = self.operand(operator, position)?;
        let values = self.builder.graph().constant(operand.id);
        let values = values.with_context(|| format!("its input {position} is not a constant"))?;
        Ok(values.iter().map(|&value| (value as i32).into()).collect())
    }

    pub fn sizes(&mut self, operator: &Operator, position: usize) -> Result<Vec<usize>> {
        let sizes = self.integers(operator, position)?.into_iter();
        let sizes = sizes.map(usize::try_from).collect::<Result<_, _>>();
        sizes.ok().context("a size is negative")
    }

    pub fn reshaped(&mut self, x: &Value, shape: &[usize]) -> Result<Value> {
        ensure!(
            element_count(shape)? == element_count(&x.shape)?,
            "{:?} cannot be reshaped to {shape:?}",
            x.shape
        );
        if x.batched {
            return self.batched(x.id, shape);
        }
        let id = self.builder.reshape(x.id, shape)?;
        Ok(self.unbatched(id))
    }

    /// `x` with axes of size 1 in front, up to `rank`.
    pub fn with_rank(&mut self, x: &Value, rank: usize) -> Result<Value> {
        let ones = vec![1; rank.saturating_sub(x.shape.len())];
        self.reshaped(x, &[&ones, &x.shape[..]].concat())
    }

    /// `x` as `[calls, shape..]`.
    pub fn with_call_axis(&mut self, x: &Value) -> Result<Id> {
        let shape = [&[self.calls], &x.shape[..]].concat();
        match x.batched {
            true => self.builder.reshape(x.id, &shape),
            false => self.builder.broadcast(x.id, &shape),
        }
    }

    /// Applies `op` to each call's operands. `op` gets the number of axes in front of the file's
    /// own: 0, or 1 if it `mixes_rows`, that is, works along the first axis.
    pub fn per_call<const N: usize>(
        &mut self,
        operands: [&Value; N],
        mixes_rows: bool,
        op: impl FnOnce(&mut Builder, [Id; N], usize) -> Result<Id>,
    ) -> Result<Value> {
        self.per_call_of_all(&operands, mixes_rows, |builder, ids, offset| {
            op(builder, ids.try_into()?, offset)
        })
    }

    pub fn per_call_of_all(
        &mut self,
        operands: &[&Value],
        mixes_rows: bool,
        op: impl FnOnce(&mut Builder, &[Id], usize) -> Result<Id>,
    ) -> Result<Value> {
        let batched = operands.iter().any(|operand| operand.batched);
        let has_scalar = operands.iter().any(|x| x.batched && x.shape.is_empty());
        if has_scalar || (batched && mixes_rows && self.calls > 1) {
            let ids = operands.iter().map(|operand| self.with_call_axis(operand));
            let ids = ids.collect::<Result<Vec<_>>>()?;
            let id = op(self.builder, &ids, 1)?;
            let shape = self.builder.shape(id)[1..].to_vec();
            return self.batched(id, &shape);
        }
        let ids: Vec<_> = operands.iter().map(|operand| operand.id).collect();
        let id = op(self.builder, &ids, 0)?;
        let mut value = self.unbatched(id);
        if !batched {
            return Ok(value);
        }
        if let Some(first) = value.shape.first_mut() {
            *first /= self.calls;
        }
        self.batched(id, &value.shape)
    }

    /// A function of each element.
    pub fn map(
        &mut self,
        x: &Value,
        op: impl FnOnce(&mut Builder, Id) -> Result<Id>,
    ) -> Result<Value> {
        let id = op(self.builder, x.id)?;
        Ok(Value { id, ..x.clone() })
    }
}
