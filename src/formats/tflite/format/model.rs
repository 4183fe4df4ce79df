//! A `.tflite` file's first subgraph, with the bodies of its loops.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use half::f16;

use super::{Builtin, Metadata, Options, PortMetadata};
use crate::formats::{End, Size};

#[derive(Clone, Debug, Default)]
pub struct Model {
    pub tensors: Vec<Tensor>,
    /// In run order.
    pub operators: Vec<Operator>,
    pub inputs: Vec<Endpoint>,
    pub outputs: Vec<Endpoint>,
    /// The names of the ops that `Builtin` lacks.
    pub other_ops: Vec<String>,
    pub metadata: Metadata,
}

/// An input or output, with its name in the signature.
#[derive(Clone, Debug)]
pub struct Endpoint {
    pub name: String,
    pub tensor: usize,
}

#[derive(Clone, Debug)]
pub struct Operator {
    pub kind: Builtin,
    /// `None` is an optional input that is left out.
    pub inputs: Vec<Option<usize>>,
    pub outputs: Vec<usize>,
    pub options: Options,
    /// The layer that an exported op came from. Files do not keep it.
    pub layer: String,
}

impl Operator {
    pub fn new(kind: Builtin, inputs: &[usize], output: usize, layer: &str) -> Self {
        Self {
            kind,
            inputs: inputs.iter().copied().map(Some).collect(),
            outputs: vec![output],
            options: Options::default(),
            layer: layer.to_owned(),
        }
    }

    pub fn input(&self, position: usize) -> Option<usize> {
        *self.inputs.get(position)?
    }

    pub fn operands(&self) -> impl Iterator<Item = usize> {
        self.inputs.iter().flatten().copied()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Type(pub u8);

impl Type {
    pub const FLOAT32: Self = Self(0);
    pub const FLOAT16: Self = Self(1);
    pub const INT32: Self = Self(2);
    pub const UINT8: Self = Self(3);
    pub const INT64: Self = Self(4);
    pub const BOOL: Self = Self(6);
    pub const INT16: Self = Self(7);
    pub const INT8: Self = Self(9);

    pub fn name(self) -> &'static str {
        const NAMES: &str = "float32 float16 int32 uint8 int64 string bool int16 complex64 int8 \
                             float64 complex128 uint64 resource variant uint32 uint16 int4";
        NAMES.split(' ').nth(self.0.into()).unwrap_or("unknown")
    }

    /// Bytes per element, for the types that we read.
    pub fn width(self) -> Option<usize> {
        match self {
            Self::INT8 | Self::UINT8 | Self::BOOL => Some(1),
            Self::FLOAT16 | Self::INT16 => Some(2),
            Self::FLOAT32 | Self::INT32 => Some(4),
            Self::INT64 => Some(8),
            _ => None,
        }
    }

    /// The lowest and highest value of a type that holds quantized activations.
    pub fn levels(self) -> Option<[f32; 2]> {
        match self {
            Self::INT8 => Some([-128.0, 127.0]),
            Self::UINT8 => Some([0.0, 255.0]),
            Self::INT16 => Some([-32768.0, 32767.0]),
            _ => None,
        }
    }
}

/// `real = scale · (stored − zero point)`, with one pair, or one per index along `axis`.
#[derive(Clone, Debug, PartialEq)]
pub struct Quantization {
    pub scales: Vec<f32>,
    pub zero_points: Vec<i64>,
    pub axis: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    pub name: String,
    pub kind: Type,
    pub shape: Vec<usize>,
    /// The axes that a caller may resize.
    pub free_axes: Vec<usize>,
    pub quantization: Option<Quantization>,
    /// A constant's little-endian values.
    pub data: Option<Arc<[u8]>>,
}

impl Tensor {
    /// TFLite counts a tensor's values in an int32.
    pub const MOST_VALUES: usize = i32::MAX as usize;

    pub fn new(name: &str, kind: Type, shape: &[usize]) -> Self {
        Self {
            name: name.to_owned(),
            kind,
            shape: shape.to_vec(),
            free_axes: Vec::new(),
            quantization: None,
            data: None,
        }
    }

    pub fn holding<T: bytemuck::Pod>(mut self, values: &[T]) -> Self {
        self.data = Some(bytemuck::cast_slice(values).into());
        self
    }

    pub fn size(&self) -> usize {
        let product = |size: usize, &axis| size.saturating_mul(axis);
        self.shape.iter().fold(1, product)
    }

    pub fn bytes(&self) -> usize {
        self.size().saturating_mul(self.kind.width().unwrap_or(0))
    }

    pub fn is_constant(&self) -> bool {
        self.data.is_some()
    }

    /// For each element in order, its index along `axis`.
    pub fn indices_along(&self, axis: usize) -> impl Iterator<Item = usize> + use<> {
        let run: usize = self.shape[axis + 1..].iter().product();
        let indices = (0..self.shape[axis]).flat_map(move |index| std::iter::repeat_n(index, run));
        indices.cycle().take(self.size())
    }

    /// A constant's real values.
    pub fn floats(&self) -> Result<Vec<f32>> {
        let mut values = self.stored()?;
        if let Some(quantization) = &self.quantization
            && !matches!(self.kind, Type::FLOAT32 | Type::FLOAT16)
        {
            self.dequantize(&mut values, quantization)?;
        }
        Ok(values)
    }

    fn stored(&self) -> Result<Vec<f32>> {
        fn decode<const N: usize>(data: &[u8], value: impl Fn([u8; N]) -> f32) -> Vec<f32> {
            data.as_chunks().0.iter().copied().map(value).collect()
        }
        let name = &self.name;
        let data = self.data.as_deref();
        let data = data.with_context(|| format!("the tensor `{name}` is not a constant"))?;
        let values = match self.kind {
            Type::FLOAT32 => decode(data, f32::from_le_bytes),
            Type::FLOAT16 => decode(data, |bytes| f16::from_le_bytes(bytes).into()),
            Type::INT8 => decode(data, |bytes| i8::from_le_bytes(bytes).into()),
            Type::UINT8 | Type::BOOL => decode(data, |[byte]| byte.into()),
            Type::INT16 => decode(data, |bytes| i16::from_le_bytes(bytes).into()),
            Type::INT32 => decode(data, |bytes| i32::from_le_bytes(bytes) as f32),
            Type::INT64 => decode(data, |bytes| i64::from_le_bytes(bytes) as f32),
            kind => bail!(
                "the tensor `{name}` has the unsupported type {}",
                kind.name()
            ),
        };
        ensure!(
            values.len() == self.size(),
            "the tensor `{name}` holds {} values, which do not fill its shape {:?}",
            values.len(),
            self.shape
        );
        Ok(values)
    }

    fn dequantize(&self, values: &mut [f32], quantization: &Quantization) -> Result<()> {
        let real = |value: &mut f32, channel: usize| {
            let zero = quantization.zero_points[channel] as f32;
            *value = (*value - zero) * quantization.scales[channel];
        };
        let count = quantization.scales.len();
        // Older converters give a depthwise bias the axis of its filter.
        let axis = match self.shape.len() {
            1 => 0,
            _ => quantization.axis,
        };
        if count == 1 {
            values.iter_mut().for_each(|value| real(value, 0));
        } else {
            ensure!(
                self.shape.get(axis) == Some(&count),
                "the tensor `{}` has {count} scales, which do not fit its shape {:?}",
                self.name,
                self.shape
            );
            for (value, channel) in values.iter_mut().zip(self.indices_along(axis)) {
                real(value, channel);
            }
        }
        Ok(())
    }
}

impl Model {
    pub fn ends(&self, endpoints: &[Endpoint], described: &[PortMetadata]) -> Vec<End> {
        let end = |(index, Endpoint { name, tensor }): (usize, &Endpoint)| {
            let (tensor, port) = (
                &self.tensors[*tensor],
                described.get(index).cloned().unwrap_or_default(),
            );
            End {
                name: name.clone(),
                kind: tensor.kind.name(),
                shape: tensor.shape.iter().copied().map(Size::Fixed).collect(),
                description: port.description,
                labels: port.labels,
            }
        };
        endpoints.iter().enumerate().map(end).collect()
    }

    /// The tensors that operators give, and the outputs. Google's converter joins names with `;`, so the first
    /// part of each follows as a name too.
    pub fn named_tensors(&self) -> impl Iterator<Item = (&str, usize)> {
        let computed = self.operators.iter().flat_map(|operator| &operator.outputs);
        let outputs = self.outputs.iter().map(|end| (&*end.name, end.tensor));
        let named = computed
            .map(|&index| (&*self.tensors[index].name, index))
            .chain(outputs);
        named
            .clone()
            .chain(named.filter_map(|(name, index)| Some((name.split_once(';')?.0, index))))
    }

    /// The means and deviations that turn pixels into what its first input takes, if it says.
    pub fn pixel_scaling(&self) -> Option<[Vec<f32>; 2]> {
        let stated = self
            .metadata
            .inputs
            .first()
            .and_then(|port| port.normalization.clone());
        // A quantized image input takes the pixels themselves as its stored values.
        let tensor = &self.tensors[self.inputs.first()?.tensor];
        let stored = tensor.quantization.as_ref().zip(tensor.kind.levels());
        stated.or(stored.map(|(q, [lowest, _])| {
            [
                vec![q.zero_points[0] as f32 - lowest],
                vec![q.scales[0].recip()],
            ]
        }))
    }

    pub fn add(&mut self, tensor: Tensor) -> usize {
        self.tensors.push(tensor);
        self.tensors.len() - 1
    }

    /// An int32 constant: a shape, axes or paddings.
    pub fn add_integers(&mut self, values: &[i32], shape: &[usize]) -> usize {
        self.add(Tensor::new("integers", Type::INT32, shape).holding(values))
    }

    pub fn op_name(&self, kind: Builtin) -> &str {
        match kind {
            Builtin::Other(index) => &self.other_ops[index],
            _ => kind.name(),
        }
    }

    /// The kinds of op in use, by name.
    pub fn op_kinds(&self) -> Vec<Builtin> {
        // The condition of a loop is a `Less`.
        let in_file = |kind| {
            if kind == Builtin::Enter {
                Builtin::Less
            } else {
                kind
            }
        };
        let mut kinds: Vec<_> = self.operators.iter().map(|op| in_file(op.kind)).collect();
        kinds.sort_by_key(|kind| kind.code());
        kinds.dedup();
        kinds.sort_by_key(|&kind| self.op_name(kind));
        kinds
    }

    /// The bytes of all constants, a shared buffer's once.
    pub fn constant_bytes(&self) -> usize {
        let buffers = self.tensors.iter().flat_map(|tensor| &tensor.data);
        let lengths: HashMap<_, _> = buffers.map(|data| (data.as_ptr(), data.len())).collect();
        lengths.values().sum()
    }

    /// How often each tensor is read. An output counts as a reading.
    pub fn uses(&self) -> Vec<usize> {
        let mut uses = vec![0; self.tensors.len()];
        let operands = self.operators.iter().flat_map(Operator::operands);
        for tensor in operands.chain(self.output_tensors()) {
            uses[tensor] += 1;
        }
        uses
    }

    pub fn output_tensors(&self) -> Vec<usize> {
        self.outputs.iter().map(|output| output.tensor).collect()
    }

    /// For each operator, whether one of `results` depends on it.
    pub fn operators_for(&self, results: &[usize]) -> Vec<bool> {
        let mut wanted = vec![false; self.tensors.len()];
        results.iter().for_each(|&tensor| wanted[tensor] = true);
        let mut needed = vec![false; self.operators.len()];
        for (operator, needed) in self.operators.iter().zip(&mut needed).rev() {
            *needed = operator.outputs.iter().any(|&tensor| wanted[tensor]);
            if *needed {
                operator.operands().for_each(|tensor| wanted[tensor] = true);
            }
        }
        needed
    }
}
