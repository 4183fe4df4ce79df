//! Imports the ops that move values without changing them.

use anyhow::{Context, Result, bail, ensure};

use super::{Importer, Value, axis_of};
use crate::formats::tflite::format::{Builtin, Field, Operator};
use crate::ir::element_count;

impl Importer<'_> {
    /// `None` if the operator is of another kind.
    pub fn movement(&mut self, operator: &Operator) -> Result<Option<Vec<Value>>> {
        let option = |field| i64::from(operator.options.get(field));
        let x = &self.operand(operator, 0)?;
        let rank = x.shape.len();
        let declared = &self.model.tensors[operator.outputs[0]].shape;
        let result = match operator.kind {
            Builtin::Dequantize => x.clone(),
            Builtin::Shape => {
                let sizes = x.shape.iter().map(|&size| size as f32).collect();
                self.constant(sizes, &[rank])?
            }
            Builtin::Reshape if operator.input(1).is_some() => {
                let shape = completed(&self.integers(operator, 1)?, &x.shape)?;
                self.reshaped(x, &shape)?
            }
            Builtin::Reshape | Builtin::Squeeze => self.reshaped(x, declared)?,
            Builtin::ExpandDims => {
                let axis = self.axis(operator, 1, rank + 1)?;
                self.expanded(x, axis)?
            }
            Builtin::Transpose => {
                let axes = self.integers(operator, 1)?.into_iter();
                let axes = axes.map(|axis| axis_of(axis, rank));
                self.transposed(x, &axes.collect::<Result<Vec<_>>>()?)?
            }
            Builtin::BroadcastTo => {
                let shape = self.sizes(operator, 1)?;
                self.broadcast(x, &shape)?
            }
            Builtin::Fill => {
                let (shape, value) = (self.sizes(operator, 0)?, self.operand(operator, 1)?);
                self.broadcast(&value, &shape)?
            }
            Builtin::Concatenation => {
                let parts = self.operands(operator)?;
                self.joined(&parts, axis_of(option(Field::Axis), rank)?)?
            }
            Builtin::Pack => {
                let axis = axis_of(option(Field::Axis), rank + 1)?;
                let mut parts = self.operands(operator)?;
                for part in &mut parts {
                    *part = self.expanded(part, axis)?;
                }
                self.joined(&parts, axis)?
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
                    from_end => axis_of(from_end, indices.shape.len())?,
                };
                self.gather(operator, 0, &indices, axis, batch_axes)?
            }
            Builtin::Reverse => {
                let axis = self.axis(operator, 1, rank)?;
                let positions = (0..x.shape[axis]).rev().map(|at| at as f32).collect();
                let positions = self.constant(positions, &x.shape[axis..=axis])?;
                self.gather(operator, 0, &positions, axis, 0)?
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

    pub fn expanded(&mut self, x: &Value, axis: usize) -> Result<Value> {
        let parts = x.shape.split_at_checked(axis);
        let (before, after) = parts.context("its inputs differ in rank")?;
        self.reshaped(x, &[before, &[1], after].concat())
    }

    pub fn transposed(&mut self, x: &Value, axes: &[usize]) -> Result<Value> {
        self.per_call([x], axes.first() != Some(&0), |builder, [x], offset| {
            let axes = (0..offset).chain(axes.iter().map(|axis| axis + offset));
            builder.transpose(x, &axes.collect::<Vec<_>>())
        })
    }

    pub fn broadcast(&mut self, x: &Value, shape: &[usize]) -> Result<Value> {
        let x = self.with_rank(x, shape.len())?;
        if x.shape == shape {
            return Ok(x);
        }
        self.per_call([&x], true, |builder, [x], offset| {
            builder.broadcast(x, &[&builder.shape(x)[..offset], shape].concat())
        })
    }

    pub fn joined(&mut self, parts: &[Value], axis: usize) -> Result<Value> {
        let mixes_rows = axis == 0 || parts.iter().any(|part| !part.batched);
        let parts: Vec<_> = parts.iter().collect();
        self.per_call_of_all(&parts, mixes_rows, |builder, parts, offset| {
            builder.concat(parts, axis + offset)
        })
    }

    /// `count` indices along `axis`, from `start` and `step` apart.
    fn part(&mut self, x: &Value, axis: usize, [start, step, count]: [usize; 3]) -> Result<Value> {
        if (start, x.shape.get(axis)) == (0, Some(&count)) {
            return Ok(x.clone());
        }
        self.per_call([x], axis == 0, |builder, [x], offset| {
            builder.strided_slice(x, axis + offset, start, step, count)
        })
    }

    fn split(&mut self, operator: &Operator) -> Result<Vec<Value>> {
        let x = &self.operand(operator, usize::from(operator.kind == Builtin::Split))?;
        let axis = match operator.kind {
            Builtin::Split => self.axis(operator, 0, x.shape.len())?,
            Builtin::SplitV => self.axis(operator, 2, x.shape.len())?,
            _ => axis_of(operator.options.get(Field::Axis).into(), x.shape.len())?,
        };
        let (length, parts) = (x.shape[axis] as i64, operator.outputs.len());
        let sizes = match operator.kind {
            Builtin::SplitV => self.integers(operator, 1)?,
            _ => vec![length / parts as i64; parts],
        };
        let rest = length - sizes.iter().filter(|&&size| size > 0).sum::<i64>();
        let mut start = 0;
        let mut results = Vec::new();
        for size in sizes {
            let count = usize::try_from(if size == -1 { rest } else { size })?;
            let mut part = self.part(x, axis, [start, 1, count])?;
            if operator.kind == Builtin::Unpack {
                part = self.reshaped(&part, &[&x.shape[..axis], &x.shape[axis + 1..]].concat())?;
            }
            results.push(part);
            start += count;
        }
        Ok(results)
    }

    fn slice(&mut self, operator: &Operator, x: &Value) -> Result<Value> {
        let (starts, sizes) = (self.sizes(operator, 1)?, self.integers(operator, 2)?);
        let axes = starts.into_iter().zip(sizes).zip(&x.shape);
        let mut result = x.clone();
        for (axis, ((start, size), length)) in axes.enumerate() {
            let count = usize::try_from(size).unwrap_or(length.saturating_sub(start));
            result = self.part(&result, axis, [start, 1, count])?;
        }
        Ok(result)
    }

    fn strided_slice(&mut self, operator: &Operator, x: &Value) -> Result<Value> {
        let options = &operator.options;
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
        let (mut result, mut shape, mut axis) = (x.clone(), Vec::new(), 0);
        for entry in 0..entries {
            if has(Field::EllipsisMask, entry) {
                let later = (entry + 1..entries).filter(|&later| !has(Field::NewAxisMask, later));
                let skipped = (x.shape.len() - axis).saturating_sub(later.count());
                shape.extend(&x.shape[axis..][..skipped]);
                axis += skipped;
                continue;
            }
            if has(Field::NewAxisMask, entry) {
                shape.push(1);
                continue;
            }
            let length = *x.shape.get(axis).context("it slices too many axes")? as i64;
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
            result = self.part(&result, axis, [start, stride as usize, count])?;
            axis += 1;
        }
        shape.extend(&x.shape[axis..]);
        self.reshaped(&result, &shape)
    }

    fn pad(&mut self, operator: &Operator, x: &Value) -> Result<Value> {
        let amounts = self.sizes(operator, 1)?;
        let amounts: &[[usize; 2]] = amounts.as_chunks().0;
        let mut value = 0.0;
        if operator.input(2).is_some() {
            let filler = self.operand(operator, 2)?;
            let filler = self.builder.graph().scalar(filler.id);
            value = filler.context("its padding value is not one constant")?;
        }
        let mixes_rows = amounts.first() != Some(&[0, 0]);
        self.per_call([x], mixes_rows, |builder, [x], offset| {
            builder.pad(x, &[&vec![[0, 0]; offset], amounts].concat(), value)
        })
    }

    fn gather(
        &mut self,
        operator: &Operator,
        data_position: usize,
        indices: &Value,
        axis: usize,
        batch_axes: usize,
    ) -> Result<Value> {
        let mut data = self.operand(operator, data_position)?;
        if indices.batched {
            data.id = self.learnable(data.id, operator.input(data_position).as_slice(), "table")?;
        }
        // A slice's gradient costs only its own size, which counts in a loop.
        if let (Some(index @ 0.0..), 0, true) = (
            self.builder.graph().scalar(indices.id),
            batch_axes,
            axis < data.shape.len(),
        ) {
            let shape = [&data.shape[..axis], &indices.shape, &data.shape[axis + 1..]].concat();
            let part = self.part(&data, axis, [index as usize, 1, 1])?;
            return self.reshaped(&part, &shape);
        }
        let keeps_rows = match (data.batched, indices.batched) {
            (true, true) => batch_axes > 0,
            (true, false) => batch_axes == 0 && axis > 0,
            (false, _) => batch_axes == 0 && axis == 0,
        };
        self.per_call(
            [&data, indices],
            !keeps_rows,
            |builder, [data, at], offset| {
                builder.gather(data, at, axis + offset, batch_axes + offset)
            },
        )
    }
}

/// A RESHAPE's target, with its −1 worked out.
fn completed(target: &[i64], source: &[usize]) -> Result<Vec<usize>> {
    let known: Vec<_> = target.iter().flat_map(|&size| size.try_into()).collect();
    let missing = element_count(source)? / element_count(&known)?;
    let size = |&size: &i64| size.try_into().unwrap_or(missing);
    Ok(target.iter().map(size).collect())
}
