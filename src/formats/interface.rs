//! How a file shows the model's inputs and outputs: their names, layout and units.

use anyhow::{Result, ensure};

use crate::ir::{Binary, Builder, Graph, Id, Op};

/// Ends the name of the layer that converts a port's units.
pub const SCALING: &str = "/scaling";

/// The type in which an app supplies an input.
#[derive(Clone, Copy, PartialEq)]
pub enum Feeding {
    Floats,
    /// The pixels of a picture, as uint8.
    Bytes,
    /// Ids, as int32.
    Integers,
}

#[derive(Clone)]
pub struct Interface {
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
}

#[derive(Clone)]
pub struct Port {
    pub name: String,
    /// `[C, H, W]`.
    pub shape: [usize; 3],
    /// Whether the file orders the elements as `[H, W, C]`.
    pub channels_last: bool,
    /// For an input, from the caller's units to the model's; for an output, the other way.
    pub affine: Option<Affine>,
}

/// `(x − centre) · scale + offset`.
#[derive(Clone)]
pub struct Affine {
    /// The shape of each that has several values, which broadcasts to the port's.
    pub shape: [usize; 3],
    pub centre: Vec<f32>,
    pub scale: Vec<f32>,
    pub offset: Vec<f32>,
}

impl Port {
    pub const AXES: [&str; 3] = ["channels", "rows", "columns"];

    fn is_flat(&self) -> bool {
        self.shape.iter().filter(|&&size| size > 1).count() <= 1
    }

    /// `[N, C, H, W]` or `[N, H, W, C]`.
    fn ordered_shape(&self, rows: usize) -> [usize; 4] {
        let [channels, height, width] = self.shape;
        match self.channels_last {
            true => [rows, height, width, channels],
            false => [rows, channels, height, width],
        }
    }

    fn file_shape(&self, rows: usize) -> Vec<usize> {
        match self.is_flat() {
            true => vec![rows, self.size()],
            false => self.ordered_shape(rows).to_vec(),
        }
    }

    pub fn size(&self) -> usize {
        self.shape.iter().product()
    }

    /// A sentence to append, on the file's axes, given names for C, H and W. A plain vector has none.
    pub fn describe_axes(&self, names: [&str; 3]) -> String {
        if self.is_flat() {
            return String::new();
        }
        let order = if self.channels_last {
            [1, 2, 0]
        } else {
            [0, 1, 2]
        };
        let axes = order.map(|axis| match self.shape[axis] {
            1 => "1".to_owned(),
            size => format!("{size} {}", names[axis]),
        });
        format!(" The axes are [batch, {}].", axes.join(", "))
    }

    /// Samples in `[C, H, W]` order, as the file takes them.
    pub fn to_file_order(&self, values: &[f32]) -> Vec<f32> {
        self.transposed(values, self.shape[0])
    }

    /// Samples as the file gives them, in `[C, H, W]` order.
    pub fn to_model_order(&self, values: &[f32]) -> Vec<f32> {
        self.transposed(values, self.size() / self.shape[0])
    }

    /// Transposes each sample as a matrix of so many rows, if the two orders differ.
    fn transposed(&self, values: &[f32], rows: usize) -> Vec<f32> {
        if !self.channels_last {
            return values.to_vec();
        }
        let columns = self.size() / rows;
        let source = move |index| index % rows * columns + index / rows;
        let samples = values.chunks_exact(self.size());
        samples
            .flat_map(|sample| (0..sample.len()).map(move |index| sample[source(index)]))
            .collect()
    }

    /// From the file's shape to `[N, C, H, W]`.
    fn read_from_file(&self, builder: &mut Builder, x: Id) -> Result<Id> {
        let rows = builder.graph()[x].size() / self.size();
        let x = builder.reshape(x, &self.ordered_shape(rows))?;
        match self.channels_last {
            true => builder.transpose(x, &[0, 3, 1, 2]),
            false => Ok(x),
        }
    }

    /// From `[N, C, H, W]` to the file's order.
    pub fn write_to_file(&self, builder: &mut Builder, x: Id) -> Result<Id> {
        let rows = builder.shape(x)[0];
        let x = match self.channels_last {
            true => builder.transpose(x, &[0, 2, 3, 1])?,
            false => x,
        };
        builder.reshape(x, &self.file_shape(rows))
    }

    fn converted(&self, builder: &mut Builder, mut x: Id) -> Result<Id> {
        if let Some(affine) = &self.affine {
            builder.set_layer(&format!("{}{SCALING}", self.name));
            for (kind, values, neutral) in [
                (Binary::Sub, &affine.centre, 0.0),
                (Binary::Mul, &affine.scale, 1.0),
                (Binary::Add, &affine.offset, 0.0),
            ] {
                let constant = match values.iter().all(|&value| value == values[0]) {
                    true if values[0] == neutral => continue,
                    true => builder.scalar(values[0]),
                    false => builder.constant(&values[..], &affine.shape)?,
                };
                x = builder.binary(kind, x, constant)?;
            }
        }
        builder.set_layer(&self.name);
        Ok(x)
    }
}

impl Interface {
    /// `graph` between the conversions from and to the file's inputs and outputs.
    pub(super) fn wrap(&self, graph: &Graph) -> Result<Graph> {
        let inputs = graph.inputs();
        ensure!(
            inputs.len() == self.inputs.len() && graph.outputs.len() == self.outputs.len(),
            "the graph and its list of inputs and outputs disagree"
        );
        let mut builder = Builder::like(graph);
        let mut converted = Vec::new();
        for (slot, (port, input)) in self.inputs.iter().zip(inputs).enumerate() {
            builder.set_layer(&port.name);
            let x = builder.input(slot, &port.file_shape(graph[input].shape[0]))?;
            let x = port.read_from_file(&mut builder, x)?;
            converted.push(port.converted(&mut builder, x)?);
        }
        let mut copies: Vec<Id> = Vec::new();
        for node in &graph.nodes {
            builder.resume_layer(node.layer);
            let inputs: Vec<_> = node.inputs.iter().map(|input| copies[input.0]).collect();
            copies.push(match node.op {
                Op::Input(slot) => converted[slot],
                _ => builder.copy(node, &inputs)?,
            });
        }
        let mut outputs = Vec::new();
        for (port, result) in self.outputs.iter().zip(&graph.outputs) {
            let y = port.converted(&mut builder, copies[result.0])?;
            outputs.push(port.write_to_file(&mut builder, y)?);
        }
        Ok(builder.finish(outputs, Vec::new()))
    }
}

/// Whether a window slides over this input as it is, which shows that its shape was written as
/// `H:W:C`, for a TFLite backbone.
pub fn reads_channels_last(graph: &Graph, input: Id) -> bool {
    let mut unchanged = vec![false; graph.nodes.len()];
    unchanged[input.0] = true;
    for (id, node) in graph.iter() {
        if node.inputs.first().is_some_and(|first| unchanged[first.0]) {
            match node.op {
                Op::Conv { .. } | Op::Pool { .. } => return true,
                Op::Unary(_) | Op::Binary(_) | Op::Pad { .. } => unchanged[id.0] = true,
                _ => {}
            }
        }
    }
    false
}
