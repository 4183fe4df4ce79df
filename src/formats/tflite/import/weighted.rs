//! Imports convolutions, matrix products, pools and resizing.

use std::collections::hash_map::Entry;

use anyhow::{Context, Result, bail, ensure};

use super::Importer;
use crate::formats::formulas::broadcast_product;
use crate::formats::tflite::format::{Builtin, Field, Operator, Options, Padding};
use crate::ir::{Id, Pooling, Resize, Window, element_count};

impl Importer<'_> {
    /// `None` if the operator is of another kind.
    pub fn weighted(&mut self, operator: &Operator) -> Result<Option<Id>> {
        let options = &operator.options;
        let layout = operator.kind.weighted();
        let x = self.operand(operator, layout.map_or(0, |layout| layout.input))?;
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
                let window = window(options, size, &self.shape(x))?;
                self.builder.pool(kind, x, window)?
            }
            Builtin::ResizeBilinear | Builtin::ResizeNearestNeighbor => {
                let resize = Resize {
                    bilinear: operator.kind == Builtin::ResizeBilinear,
                    align_corners: options.flag(Field::AlignCorners),
                    half_pixel: options.flag(Field::HalfPixel),
                };
                let size = self.sizes(operator, 1)?.try_into().ok();
                let size = size.context("its size is not a height and a width")?;
                self.builder.resize(x, resize, size)?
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

        let filter = match self.filters.entry((filter, axes.to_vec())) {
            Entry::Occupied(entry) => *entry.get(),
            Entry::Vacant(entry) => *entry.insert(self.builder.transpose(filter, axes)?),
        };
        self.learnable(filter, operator.input(1).as_slice(), "weight")
    }

    fn with_bias(&mut self, operator: &Operator, position: usize, x: Id) -> Result<Id> {
        let (Some(filter), Some(tensor)) = (operator.input(1), operator.input(position)) else {
            return Ok(x);
        };
        let bias = self.value(tensor)?;
        // Writers store equal constants once, so only a shared filter shows that a bias is shared.
        let bias = self.learnable(bias, &[filter, tensor], "bias")?;
        self.builder.add(x, bias)
    }

    fn conv(&mut self, operator: &Operator, x: Id) -> Result<Id> {
        let axes = match operator.kind {
            Builtin::DepthwiseConv2D => [1, 2, 0, 3],
            _ => [1, 2, 3, 0],
        };
        let filter = self.filter(operator, &axes)?;
        let shape = self.builder.shape(filter);
        let window = window(&operator.options, [shape[0], shape[1]], &self.shape(x))?;
        let groups = self.shape(x)[3] / shape[2];
        self.builder.conv(x, filter, window, groups)
    }

    fn conv_transpose(&mut self, operator: &Operator, x: Id) -> Result<Id> {
        let mut output = self.sizes(operator, 0)?;
        let filter = self.filter(operator, &[1, 2, 0, 3])?;
        let shape = self.builder.shape(filter);
        element_count(&output)?;
        let window = window(&operator.options, [shape[0], shape[1]], &output)?;
        output[0] = self.shape(x).first().copied().unwrap_or(1);
        self.builder.conv_transpose(x, filter, window, 1, &output)
    }

    fn dense(&mut self, operator: &Operator, x: Id) -> Result<Id> {
        ensure!(
            !operator.options.flag(Field::ShuffledWeights),
            "shuffled weights are not supported"
        );
        let matrix = self.filter(operator, &[1, 0])?;
        let shape = self.builder.shape(matrix);
        let (depth, units) = (shape[0], shape[1]);
        let rows = self
            .builder
            .reshape(x, &[self.builder.graph()[x].size() / depth, depth])?;
        let product = self.builder.matmul(rows, matrix)?;
        match (operator.options.flag(Field::KeepDims), &self.shape(x)[..]) {
            (true, [leading @ .., _]) => {
                self.builder.reshape(product, &[leading, &[units]].concat())
            }
            _ => Ok(product),
        }
    }

    fn batched_product(&mut self, operator: &Operator, first: Id) -> Result<Id> {
        let mut operands = [first, self.operand(operator, 1)?];
        for (operand, flag) in operands
            .iter_mut()
            .zip([Field::TransposeFirst, Field::TransposeSecond])
        {
            let shape = self.shape(*operand);
            ensure!(shape.len() >= 2, "{shape:?} is not a matrix");
            if operator.options.flag(flag) {
                *operand = self.builder.transpose_matrix(*operand)?;
            }
        }
        let [a, mut b] = operands;
        if self.shape(b).len() == 2 {
            b = self.learnable(b, &operator.outputs, "weight")?;
        }
        broadcast_product(&mut self.builder, a, b)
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
