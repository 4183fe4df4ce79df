//! Writes a `.tflite` file.

use std::collections::HashMap;

use anyhow::{Result, ensure};

use super::{Builtin, Endpoint, Field, Model, Operator, Tensor, Type};
use crate::formats::flatbuffer::{ALIGNMENT, Offset, Value, Writer};

/// The most that a FlatBuffer can hold, which also bounds every size and index in it.
const LARGEST_FILE: usize = i32::MAX as usize;

impl Model {
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let (entries, graphs) = (self.metadata.entries()?, self.subgraphs());
        let mut buffers = Buffers::default();
        let mut tensor_buffers = Vec::new();
        for graph in &graphs {
            let data = graph.tensors.iter().map(|tensor| tensor.data.as_deref());
            tensor_buffers.push(Vec::from_iter(
                data.map(|data| data.map_or(0, |data| buffers.index(data))),
            ));
        }
        let entry_buffers: Vec<_> = entries
            .iter()
            .map(|(_, data)| buffers.index(data))
            .collect();
        self.check_size(&buffers)?;

        let mut writer = Writer::default();
        let mut buffer_tables = vec![writer.table([])];
        for data in &buffers.contents {
            let data = writer.aligned_bytes(data);
            buffer_tables.push(writer.table([(0, data)]));
        }
        let mut codes = Vec::new();
        let mut graph_tables = Vec::new();
        for (index, (graph, buffers)) in graphs.iter().zip(&tensor_buffers).enumerate() {
            let name = if index == 0 {
                "main".to_owned()
            } else {
                format!("of_loop_{index}")
            };
            graph_tables.push(graph.write_graph(&mut writer, &name, buffers, &mut codes));
        }
        let codes: Vec<_> = codes
            .into_iter()
            .map(|(kind, version)| write_code(&mut writer, kind, version))
            .collect();
        let mut entry_tables = Vec::new();
        for ((name, _), buffer) in entries.iter().zip(entry_buffers) {
            let name = writer.text(name);
            entry_tables.push(writer.table([(0, name), (1, Value::Word(buffer))]));
        }
        let signature = [
            (0, write_names(&mut writer, &graphs[0].inputs)),
            (1, write_names(&mut writer, &graphs[0].outputs)),
            (2, writer.text("serving_default")),
        ];
        let signature = writer.table(signature);
        let fields = [
            (0, Value::Word(3)),
            (1, writer.vector(&codes)),
            (2, writer.vector(&graph_tables)),
            (
                3,
                writer.text(concat!("trainer ", env!("CARGO_PKG_VERSION"))),
            ),
            (4, writer.vector(&buffer_tables)),
            (6, writer.vector(&entry_tables)),
            (7, writer.vector(&[signature])),
        ];
        let root = writer.table(fields);
        self.metadata.append_files(writer.finish(root, "TFL3"))
    }

    fn check_size(&self, buffers: &Buffers) -> Result<()> {
        const TABLE_BYTES: usize = 256;
        let data = buffers.contents.iter().map(|data| data.len() + ALIGNMENT);
        let tables = self.tensors.iter().map(|tensor| {
            let channels = tensor.quantization.as_ref().map_or(0, |q| q.scales.len());
            TABLE_BYTES + tensor.name.len() + 12 * channels
        });
        let bytes: usize = data.chain(tables).sum();
        ensure!(
            bytes < LARGEST_FILE,
            "the model needs {} MB, and a .tflite file holds at most 2 GB; try --quantize",
            bytes / 1_000_000
        );
        for tensor in &self.tensors {
            ensure!(
                tensor.size() <= Tensor::MOST_VALUES,
                "`{}` has the shape {:?}, and a TFLite tensor holds less than 2^31 values",
                tensor.name,
                tensor.shape
            );
        }
        Ok(())
    }

    /// Fills `codes` with each kind of op and the version that its users need.
    fn write_graph(
        &self,
        writer: &mut Writer,
        name: &str,
        buffers: &[i32],
        codes: &mut Vec<(Builtin, i32)>,
    ) -> Offset {
        let tensors = self.tensors.iter().zip(buffers);
        let tensors: Vec<_> = tensors
            .map(|(tensor, &buffer)| write_tensor(writer, tensor, buffer))
            .collect();
        let mut operators = Vec::new();
        for operator in &self.operators {
            let known = codes.iter().position(|&(kind, _)| kind == operator.kind);
            let code = known.unwrap_or_else(|| {
                codes.push((operator.kind, 1));
                codes.len() - 1
            });
            codes[code].1 = codes[code].1.max(self.version(operator));
            operators.push(write_operator(writer, operator, code));
        }
        let indices = |endpoints: &[Endpoint]| -> Vec<i32> {
            endpoints.iter().map(|end| end.tensor as i32).collect()
        };
        let fields = [
            (0, writer.vector(&tensors)),
            (1, writer.vector(&indices(&self.inputs))),
            (2, writer.vector(&indices(&self.outputs))),
            (3, writer.vector(&operators)),
            (4, writer.text(name)),
        ];
        writer.table(fields)
    }

    /// The lowest version of the op that can run this operator; runtimes refuse newer ones.
    fn version(&self, operator: &Operator) -> i32 {
        use Builtin::*;
        let operand = |position| operator.input(position).map(|index| &self.tensors[index]);
        let Some(input) = operand(operator.kind.weighted().map_or(0, |op| op.input)) else {
            return 1;
        };
        let int8 = input.kind == Type::INT8;
        let dynamic = !int8 && operand(1).is_some_and(|filter| filter.kind == Type::INT8);
        let grouped = || operand(1).is_some_and(|filter| filter.shape[3] != input.shape[3]);
        let option = |field| operator.options.get(field);
        let dilated = option(Field::DilationHeight) > 1 || option(Field::DilationWidth) > 1;
        let output = &self.tensors[operator.outputs[0]];
        let scales = |x: &Tensor| x.quantization.clone().map_or(Vec::new(), |it| it.scales);
        let per_channel = || operand(1).is_some_and(|filter| scales(filter).len() > 1);
        let magnifies = || {
            let factors = operator.operands().flat_map(|x| scales(&self.tensors[x]));
            factors.product::<f32>() >= scales(output)[0]
        };
        let broadcasts_widely =
            output.shape.len() > 4 && operand(1).is_some_and(|x| x.shape != input.shape);
        match operator.kind {
            Conv2D if grouped() => 6,
            Conv2D if dynamic && per_channel() => 5,
            Conv2D if dynamic => 2,
            DepthwiseConv2D if dynamic && per_channel() => 6,
            DepthwiseConv2D if dynamic => 4,
            Conv2D | DepthwiseConv2D if int8 => 3,
            DepthwiseConv2D if dilated => 2,
            FullyConnected if dynamic && per_channel() => 12,
            FullyConnected if dynamic => 9,
            FullyConnected if int8 => 4,
            TransposeConv => 3,
            Dequantize if input.kind == Type::FLOAT16 => 3,
            ResizeBilinear | ResizeNearestNeighbor if option(Field::HalfPixel) != 0 => 3,
            ResizeNearestNeighbor if option(Field::AlignCorners) != 0 => 3,
            Mul if int8 && magnifies() => 3,
            Sub | Maximum | Minimum if broadcasts_widely => 3,
            Div if broadcasts_widely => 2,
            Transpose if input.shape.len() > 5 => 6,
            Gather if option(Field::BatchDims) != 0 => 5,
            BroadcastTo => 2 + i32::from(int8),
            Transpose | StridedSlice | Pad | PadV2 if input.shape.len() > 4 => 4,
            Slice if input.shape.len() > 4 => 5,
            Quantize | Reshape | LeakyRelu | HardSwish | Elu | Shape | While => 1,
            _ => 1 + i32::from(int8),
        }
    }
}

/// The file's data, each distinct content once. Buffer 0 is the empty one.
#[derive(Default)]
struct Buffers<'a> {
    contents: Vec<&'a [u8]>,
    known: HashMap<&'a [u8], i32>,
}

impl<'a> Buffers<'a> {
    fn index(&mut self, data: &'a [u8]) -> i32 {
        *self.known.entry(data).or_insert_with(|| {
            self.contents.push(data);
            self.contents.len() as i32
        })
    }
}

fn write_code(writer: &mut Writer, kind: Builtin, version: i32) -> Offset {
    writer.table([
        (2, Value::Word(version)),
        (3, Value::Word(kind.code())),
        (0, Value::Byte(kind.code().min(127) as u8)),
    ])
}

fn write_names(writer: &mut Writer, endpoints: &[Endpoint]) -> Value {
    let mut entries = Vec::new();
    for endpoint in endpoints {
        let name = writer.text(&endpoint.name);
        entries.push(writer.table([(0, name), (1, Value::Word(endpoint.tensor as i32))]));
    }
    writer.vector(&entries)
}

fn write_tensor(writer: &mut Writer, tensor: &Tensor, buffer: i32) -> Offset {
    let mut shape: Vec<_> = tensor.shape.iter().map(|&size| size as i32).collect();
    let mut fields = vec![
        (0, writer.vector(&shape)),
        (2, Value::Word(buffer)),
        (3, writer.text(&tensor.name)),
    ];
    if let Some(quantization) = &tensor.quantization {
        let parameters = [
            (2, writer.vector(&quantization.scales)),
            (3, writer.vector(&quantization.zero_points)),
            (6, Value::Word(quantization.axis as i32)),
        ];
        fields.push((4, Value::Offset(writer.table(parameters))));
    }
    if !tensor.free_axes.is_empty() {
        tensor.free_axes.iter().for_each(|&axis| shape[axis] = -1);
        fields.push((7, writer.vector(&shape)));
    }
    let has_rank = Value::Byte(1);
    fields.extend([(1, Value::Byte(tensor.kind.0)), (8, has_rank)]);
    writer.table(fields)
}

fn write_operator(writer: &mut Writer, operator: &Operator, code: usize) -> Offset {
    let input = |tensor: &Option<usize>| tensor.map_or(-1, |index| index as i32);
    let inputs: Vec<_> = operator.inputs.iter().map(input).collect();
    let outputs: Vec<_> = operator.outputs.iter().map(|&index| index as i32).collect();
    let mut fields = vec![
        (0, Value::Word(code as i32)),
        (1, writer.vector(&inputs)),
        (2, writer.vector(&outputs)),
    ];
    if let Some((union, layout)) = operator.kind.option_table() {
        let set = (0..).zip(layout).filter_map(|(id, &field)| {
            let value = operator.options.get(field);
            let stored = match field.is_byte() {
                true => Value::Byte(value as u8),
                false => Value::Word(value),
            };
            (value != field.default()).then_some((id, stored))
        });
        let options = Value::Offset(writer.table(set));
        fields.extend([(4, options), (3, Value::Byte(union))]);
    }
    writer.table(fields)
}
