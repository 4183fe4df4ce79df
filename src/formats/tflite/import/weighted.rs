//! Imports convolutions, matrix products, pools and resizing.

use std::collections::hash_map::Entry;

use anyhow::{Context, Result, bail, ensure};

use super::{Importer, Value};
use crate::formats::tflite::format::{Builtin, Field, Operator, Options, Padding};
use crate::ir::{Id, Pooling, Resize, Window, element_count};

impl Importer<'_> {
    /// `None` if the operator is of another kind.
    pub fn weighted(&mut self, operator: &Operator) -> Result<Option<Value>> {
        let options = &operator.options;
        let layout = operator.kind.weighted();
        let x = &self.operand(operator, layout.map_or(0, |layout| layout.input))?;
        let result = match operator.kind {
            Builtin::Conv2D | Builtin::DepthwiseConv2D => self.conv(operator, x)?,
            Builtin::TransposeConv => self.conv_transpose(operator, x)?,
            Builtin::FullyConnected => self.dense(operator, x)?,
            Builtin::Lstm => self.lstm(operator)?,
            Builtin::BatchMatMul => self.batched_product(operator, x)?,
            Builtin::MaxPool2D | Builtin::AveragePool2D => {
                let kind = match operator.kind {
                    Builtin::MaxPool2D => Pooling::Max,
                    _ => Pooling::Average,
                };
                let size = pair(options, [Field::FilterHeight, Field::FilterWidth])?;
                let window = window(options, size, &x.shape)?;
                self.per_call([x], false, |builder, [x], _| builder.pool(kind, x, window))?
            }
            Builtin::ResizeBilinear | Builtin::ResizeNearestNeighbor => {
                let resize = Resize {
                    bilinear: operator.kind == Builtin::ResizeBilinear,
                    align_corners: options.flag(Field::AlignCorners),
                    half_pixel: options.flag(Field::HalfPixel),
                };
                let size = self.sizes(operator, 1)?.try_into().ok();
                let size = size.context("its size is not a height and a width")?;
                self.per_call([x], false, |builder, [x], _| {
                    builder.resize(x, resize, size)
                })?
            }
            _ => return Ok(None),
        };
        match layout {
            Some(layout) => self.with_bias(operator, layout.bias, result).map(Some),
            None => Ok(Some(result)),
        }
    }

    /// Operand 1, transposed by `axes` into our order.
    fn filter(&mut self, operator: &Operator, axes: &[usize]) -> Result<Id> {
        let filter = self.operand(operator, 1)?;
        ensure!(!filter.batched, "its weights depend on the model's input");
        let filter = match self.filters.entry((filter.id, axes.to_vec())) {
            Entry::Occupied(entry) => *entry.get(),
            Entry::Vacant(entry) => *entry.insert(self.builder.transpose(filter.id, axes)?),
        };
        self.learnable(filter, operator.input(1).as_slice(), "weight")
    }

    fn with_bias(&mut self, operator: &Operator, position: usize, x: Value) -> Result<Value> {
        let (Some(filter), Some(tensor)) = (operator.input(1), operator.input(position)) else {
            return Ok(x);
        };
        let mut bias = self.value(tensor)?;
        // Writers store equal constants once, so only a shared filter shows that a bias is shared.
        bias.id = self.learnable(bias.id, &[filter, tensor], "bias")?;
        self.broadcasting([&x, &bias], |builder, [x, bias]| builder.add(x, bias))
    }

    fn conv(&mut self, operator: &Operator, x: &Value) -> Result<Value> {
        let axes = match operator.kind {
            Builtin::DepthwiseConv2D => [1, 2, 0, 3],
            _ => [1, 2, 3, 0],
        };
        let filter = self.filter(operator, &axes)?;
        let shape = self.builder.shape(filter);
        let window = window(&operator.options, [shape[0], shape[1]], &x.shape)?;
        let groups = x.shape[3] / shape[2];
        self.per_call([x], false, |builder, [x], _| {
            builder.conv(x, filter, window, groups)
        })
    }

    fn conv_transpose(&mut self, operator: &Operator, x: &Value) -> Result<Value> {
        let mut output = self.sizes(operator, 0)?;
        let filter = self.filter(operator, &[1, 2, 0, 3])?;
        let shape = self.builder.shape(filter);
        element_count(&output)?;
        let window = window(&operator.options, [shape[0], shape[1]], &output)?;
        self.per_call([x], false, |builder, [x], _| {
            output[0] = builder.shape(x).first().copied().unwrap_or(1);
            builder.conv_transpose(x, filter, window, 1, &output)
        })
    }

    fn dense(&mut self, operator: &Operator, x: &Value) -> Result<Value> {
        ensure!(
            !operator.options.flag(Field::ShuffledWeights),
            "shuffled weights are not supported"
        );
        let matrix = self.filter(operator, &[1, 0])?;
        let shape = self.builder.shape(matrix);
        let (depth, units) = (shape[0], shape[1]);
        let rows = self.reshaped(x, &[element_count(&x.shape)? / depth, depth])?;
        let product = self.per_call([&rows], false, |builder, [x], _| builder.matmul(x, matrix))?;
        match (operator.options.flag(Field::KeepDims), &x.shape[..]) {
            (true, [leading @ .., _]) => self.reshaped(&product, &[leading, &[units]].concat()),
            _ => Ok(product),
        }
    }

    fn batched_product(&mut self, operator: &Operator, first: &Value) -> Result<Value> {
        let mut operands = [first.clone(), self.operand(operator, 1)?];
        let flags = [Field::TransposeFirst, Field::TransposeSecond];
        for (operand, flag) in operands.iter_mut().zip(flags) {
            let rank = operand.shape.len();
            ensure!(rank >= 2, "{:?} is not a matrix", operand.shape);
            if operator.options.flag(flag) {
                let axes: Vec<_> = (0..rank - 2).chain([rank - 1, rank - 2]).collect();
                *operand = self.transposed(operand, &axes)?;
            }
        }
        let [a, b] = &operands;
        if !b.batched && b.shape.len() == 2 {
            let matrix = self.learnable(b.id, &operator.outputs, "weight")?;
            return self.per_call([a], false, |builder, [a], _| builder.matmul(a, matrix));
        }
        let rank = a.shape.len().max(b.shape.len());
        let (a, b) = (self.with_rank(a, rank)?, self.with_rank(b, rank)?);
        let leading: Vec<_> = (0..rank - 2)
            .map(|axis| a.shape[axis].max(b.shape[axis]))
            .collect();
        let a = self.broadcast(&a, &[&leading, &a.shape[rank - 2..]].concat())?;
        let b = self.broadcast(&b, &[&leading, &b.shape[rank - 2..]].concat())?;
        let mixes_rows = rank == 2 || a.batched != b.batched;
        self.per_call([&a, &b], mixes_rows, |builder, [a, b], _| {
            builder.matmul(a, b)
        })
    }
}

/// Two options that count from 1.
fn pair(options: &Options, fields: [Field; 2]) -> Result<[usize; 2]> {
    match fields.map(|field| options.get(field)) {
        values if values.iter().all(|&value| value > 0) => Ok(values.map(|value| value as usize)),
        values => bail!("its {fields:?} are {values:?}"),
    }
}

fn window(options: &Options, size: [usize; 2], image: &[usize]) -> Result<Window> {
    ensure!(image.len() == 4, "{image:?} is not an image");
    let mut window = Window {
        size,
        stride: pair(options, [Field::StrideHeight, Field::StrideWidth])?,
        dilation: pair(options, [Field::DilationHeight, Field::DilationWidth])?,
        pad_before: [0; 2],
        pad_after: [0; 2],
    };
    if options.get(Field::Padding) == Padding::Same as i32 {
        for axis in 0..2 {
            [window.pad_before[axis], window.pad_after[axis]] =
                window.same_padding(axis, image[axis + 1]);
        }
    }
    Ok(window)
}
