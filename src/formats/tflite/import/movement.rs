//! Imports the ops that move values without changing them.

use anyhow::{Context, Result, bail, ensure};

use super::{Importer, axis_of};
use crate::formats::tflite::format::{Builtin, Field, Operator};
use crate::ir::{Id, element_count};

impl Importer<'_> {
    /// `None` if the operator is of another kind.
    pub fn movement(&mut self, operator: &Operator) -> Result<Option<Vec<Id>>> {
        let option = |field| i64::from(operator.options.get(field));
        let x = self.operand(operator, 0)?;
        let from = self.shape(x);
        let rank = from.len();
        let declared = &self.model.tensors[operator.outputs[0]].shape;
        let result = match operator.kind {
            Builtin::Dequantize => x,
            Builtin::Shape => {
                let sizes = Vec::from_iter(from.iter().map(|&size| size as f32));
                self.builder.constant(sizes, &[rank])?
            }
            Builtin::Reshape if operator.input(1).is_some() => {
                let shape = completed(&self.integers(operator, 1)?, &from)?;
                self.builder.reshape(x, &shape)?
            }
            Builtin::Reshape | Builtin::Squeeze => self.builder.reshape(x, declared)?,
            Builtin::ExpandDims => {
                let axis = self.axis(operator, 1, rank + 1)?;
                self.expanded(x, axis)?
            }
            Builtin::Transpose => {
                let axes = self.integers(operator, 1)?.into_iter();
                let axes = axes.map(|axis| axis_of(axis, rank));
                self.builder
                    .transpose(x, &axes.collect::<Result<Vec<_>>>()?)?
            }
            Builtin::BroadcastTo => {
                let shape = self.sizes(operator, 1)?;
                self.builder.broadcast(x, &shape)?
            }
            Builtin::Fill => {
                let (shape, value) = (self.sizes(operator, 0)?, self.operand(operator, 1)?);
                self.builder.broadcast(value, &shape)?
            }
            Builtin::Concatenation => {
                let parts = self.operands(operator)?;
                self.builder
                    .concat(&parts, axis_of(option(Field::Axis), rank)?)?
            }
            Builtin::Pack => {
                let axis = axis_of(option(Field::Axis), rank + 1)?;
                let mut parts = self.operands(operator)?;
                for part in &mut parts {
                    *part = self.expanded(*part, axis)?;
                }
                self.builder.concat(&parts, axis)?
            }
            Builtin::Split | Builtin::SplitV | Builtin::Unpack => {
                return self.split(operator).map(Some);
            }
            Builtin::Slice => self.slice(operator, x)?,
            Builtin::StridedSlice => self.strided_slice(operator, x)?,
            Builtin::Pad | Builtin::PadV2 => self.pad(operator, x)?,
            Builtin::Gather => {
                let indices = self.operand(operator, 1)?;
                let axis = axis_of(option(Field::Axis), rank)?;
                let batch_axes = match option(Field::BatchDims) {
                    count @ 0.. => count as usize,
                    from_end => axis_of(from_end, self.shape(indices).len())?,
                };
                self.gather(operator, 0, indices, axis, batch_axes)?
            }
            Builtin::Reverse => {
                let axis = self.axis(operator, 1, rank)?;
                let positions = Vec::from_iter((0..from[axis]).rev().map(|at| at as f32));
                let positions = self.builder.constant(positions, &from[axis..=axis])?;
                self.gather(operator, 0, positions, axis, 0)?
            }
            Builtin::EmbeddingLookup => self.gather(operator, 1, x, 0, 0)?,
            _ => return Ok(None),
        };
        Ok(Some(vec![result]))
    }

    fn axis(&mut self, operator: &Operator, position: usize, rank: usize) -> Result<usize> {
        match self.integers(operator, position)?[..] {
            [axis] => axis_of(axis, rank),
            _ => bail!("its input {position} is not one axis"),
        }
    }

    pub fn expanded(&mut self, x: Id, axis: usize) -> Result<Id> {
        let shape = self.shape(x);
        let parts = shape.split_at_checked(axis);
        let (before, after) = parts.context("its inputs differ in rank")?;
        self.builder.reshape(x, &[before, &[1], after].concat())
    }

    fn split(&mut self, operator: &Operator) -> Result<Vec<Id>> {
        let x = self.operand(operator, usize::from(operator.kind == Builtin::Split))?;
        let from = self.shape(x);
        let axis = match operator.kind {
            Builtin::Split => self.axis(operator, 0, from.len())?,
            Builtin::SplitV => self.axis(operator, 2, from.len())?,
            _ => axis_of(operator.options.get(Field::Axis).into(), from.len())?,
        };
        let (length, parts) = (from[axis] as i64, operator.outputs.len());
        let sizes = match operator.kind {
            Builtin::SplitV => self.integers(operator, 1)?,
            _ => vec![length / parts as i64; parts],
        };
        let rest = length - sizes.iter().filter(|&&size| size > 0).sum::<i64>();
        let mut start = 0;
        let mut results = Vec::new();
        for size in sizes {
            let count = usize::try_from(if size == -1 { rest } else { size })?;
            let mut part = self.builder.strided_slice(x, axis, start, 1, count)?;
            if operator.kind == Builtin::Unpack {
                part = self
                    .builder
                    .reshape(part, &[&from[..axis], &from[axis + 1..]].concat())?;
            }
            results.push(part);
            start += count;
        }
        Ok(results)
    }

    fn slice(&mut self, operator: &Operator, x: Id) -> Result<Id> {
        let from = self.shape(x);
        let (starts, sizes) = (self.sizes(operator, 1)?, self.integers(operator, 2)?);
        let axes = starts.into_iter().zip(sizes).zip(&from);
        let mut result = x;
        for (axis, ((start, size), length)) in axes.enumerate() {
            let count = usize::try_from(size).unwrap_or(length.saturating_sub(start));
            result = self.builder.strided_slice(result, axis, start, 1, count)?;
        }
        Ok(result)
    }

    fn strided_slice(&mut self, operator: &Operator, x: Id) -> Result<Id> {
        let (options, from) = (&operator.options, self.shape(x));
        ensure!(
            !options.flag(Field::RelativeEnd),
            "`offset` is not supported"
        );
        let begins = self.integers(operator, 1)?;
        let (ends, strides) = (self.integers(operator, 2)?, self.integers(operator, 3)?);
        let entries = begins.len();
        ensure!(
            entries < 32 && ends.len() == entries && strides.len() == entries,
            "its begin, end and strides do not fit together"
        );
        let has = |mask, entry: usize| options.get(mask) >> entry & 1 == 1;
        let (mut result, mut shape, mut axis) = (x, Vec::new(), 0);
        for entry in 0..entries {
            if has(Field::EllipsisMask, entry) {
                let later = (entry + 1..entries).filter(|&later| !has(Field::NewAxisMask, later));
                let skipped = (from.len() - axis).saturating_sub(later.count());
                shape.extend(&from[axis..][..skipped]);
                axis += skipped;
                continue;
            }
            if has(Field::NewAxisMask, entry) {
                shape.push(1);
                continue;
            }
            let length = *from.get(axis).context("it slices too many axes")? as i64;
            let stride = strides[entry];
            ensure!(stride > 0, "a stride of {stride} is not supported");
            let bound = |mask, index: i64, open| match has(mask, entry) {
                true => open,
                false => (if index < 0 { index + length } else { index }).clamp(0, length) as usize,
            };
            let start = bound(Field::BeginMask, begins[entry], 0);
            let end = bound(Field::EndMask, ends[entry], length as usize);
            let mut count = 1;
            if !has(Field::ShrinkMask, entry) {
                count = end.saturating_sub(start).div_ceil(stride as usize);
                shape.push(count);
            }
            result = self
                .builder
                .strided_slice(result, axis, start, stride as usize, count)?;
            axis += 1;
        }
        shape.extend(&from[axis..]);
        self.builder.reshape(result, &shape)
    }

    fn pad(&mut self, operator: &Operator, x: Id) -> Result<Id> {
        let amounts = self.sizes(operator, 1)?;
        let amounts: &[[usize; 2]] = amounts.as_chunks().0;
        let mut value = 0.0;
        if operator.input(2).is_some() {
            let filler = self.operand(operator, 2)?;
            let filler = self.builder.graph().scalar(filler);
            value = filler.context("its padding value is not one constant")?;
        }
        self.builder.pad(x, amounts, value)
    }

    fn gather(
        &mut self,
        operator: &Operator,
        data_position: usize,
        indices: Id,
        axis: usize,
        batch_axes: usize,
    ) -> Result<Id> {
        let mut data = self.operand(operator, data_position)?;
        if self.builder.graph().constant(indices).is_none() {
            data = self.learnable(data, operator.input(data_position).as_slice(), "table")?;
        }
        // A slice's gradient costs only its own size, which counts in a loop.
        let from = self.shape(data);
        if let (Some(index @ 0.0..), 0, true) = (
            self.builder.graph().scalar(indices),
            batch_axes,
            axis < from.len(),
        ) {
            let part = self.builder.slice(data, axis, index as usize, 1)?;
            return self.builder.reshape(
                part,
                &[&from[..axis], &self.shape(indices), &from[axis + 1..]].concat(),
            );
        }
        self.builder.gather(data, indices, axis, batch_axes)
    }
}

/// A RESHAPE's target, with its −1 worked out.
fn completed(target: &[i64], source: &[usize]) -> Result<Vec<usize>> {
    let known: Vec<_> = target.iter().flat_map(|&size| size.try_into()).collect();
    let missing = element_count(source)? / element_count(&known)?;
    let size = |&size: &i64| size.try_into().unwrap_or(missing);
    Ok(target.iter().map(size).collect())
}
