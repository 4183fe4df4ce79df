//! Writes each node of a simplified graph as TFLite operators.
//!
//! A `Reshape` emits nothing. Its readers take the tensor in whatever shape it has if they can, so
//! a RESHAPE appears only where one is needed.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, bail};
use ndarray::{ArrayViewD, Axis, Slice};

use crate::formats::Interface;
use crate::formats::tflite::format::{
    Builtin, Endpoint, Field, Model, Operator, Options, Tensor, Type,
};
use crate::formats::tflite::micro::MOST_REDUCED_AXES;
use crate::ir::{Binary, Graph, Id, Node, Op, Reduction, Unary};

pub fn emit(graph: &Graph, interface: &Interface) -> Result<Model> {
    let mut emitter = Emitter::new(graph, Model::default(), "");
    for (id, node) in graph.iter() {
        emitter.layer = graph.layer_name(id);
        let tensors = match &node.op {
            Op::Const(_) | Op::Last(_) | Op::Stacked(_) => continue,
            Op::Loop(looped) => emitter.looped(id, looped),
            _ => emitter.node(node).map(|tensor| vec![(id, tensor)]),
        };
        let context = || format!("cannot export the layer `{}`", graph.layer_name(id));
        for (id, tensor) in tensors.with_context(context)? {
            emitter.views[id.0] = Some(tensor);
        }
    }

    let mut endpoints = HashSet::new();
    for (port, id) in interface.inputs.iter().zip(graph.inputs()) {
        let (name, tensor) = (port.name.clone(), emitter.view(id));
        endpoints.insert(tensor);
        emitter.model.inputs.push(Endpoint { name, tensor });
    }
    for (port, &id) in interface.outputs.iter().zip(&graph.outputs) {
        emitter.layer = graph.layer_name(id);
        let mut tensor = emitter.exact(id);
        // Each output is a computed tensor of its own.
        if emitter.model.tensors[tensor].is_constant() || !endpoints.insert(tensor) {
            tensor = emitter.reshape(tensor, &graph[id].shape);
        }
        let name = port.name.clone();
        emitter.model.outputs.push(Endpoint { name, tensor });
    }
    Ok(emitter.model)
}

pub struct Emitter<'a> {
    pub graph: &'a Graph,
    pub model: Model,
    pub layer: &'a str,
    /// For each node, a tensor with its elements in order, but perhaps another shape.
    pub views: Vec<Option<usize>>,
    reshaped: HashMap<(usize, Vec<usize>), usize>,
    /// Weights in the order that an op wants them, so that all their users share one tensor.
    filters: HashMap<(Id, Vec<usize>), usize>,
    /// The bool tensor behind each comparison's float one.
    conditions: HashMap<usize, usize>,
}

/// Tensors.
impl<'a> Emitter<'a> {
    pub fn new(graph: &'a Graph, model: Model, layer: &'a str) -> Self {
        Self {
            graph,
            model,
            layer,
            views: vec![None; graph.nodes.len()],
            reshaped: HashMap::new(),
            filters: HashMap::new(),
            conditions: HashMap::new(),
        }
    }

    pub fn shape(&self, tensor: usize) -> Vec<usize> {
        self.model.tensors[tensor].shape.clone()
    }

    pub fn floats(&mut self, role: &str, values: &[f32], shape: &[usize]) -> usize {
        let name = format!("{}/{role}", self.layer);
        let tensor = Tensor::new(&name, Type::FLOAT32, shape);
        self.model.add(tensor.holding(values))
    }

    pub fn integers(&mut self, values: &[usize]) -> usize {
        let values: Vec<_> = values.iter().map(|&value| value as i32).collect();
        self.model.add_integers(&values, &[values.len()])
    }

    pub fn typed_op(
        &mut self,
        kind: Builtin,
        inputs: &[usize],
        shape: &[usize],
        ty: Type,
    ) -> usize {
        let output = self.model.add(Tensor::new(self.layer, ty, shape));
        let operator = Operator::new(kind, inputs, output, self.layer);
        self.model.operators.push(operator);
        output
    }

    /// Adds an operator, and returns its float output.
    pub fn op(&mut self, kind: Builtin, inputs: &[usize], shape: &[usize], with: Options) -> usize {
        let output = self.typed_op(kind, inputs, shape, Type::FLOAT32);
        self.model.operators.last_mut().expect("just added").options = with;
        output
    }

    pub fn plain_op(&mut self, kind: Builtin, inputs: &[usize], shape: &[usize]) -> usize {
        self.op(kind, inputs, shape, Options::default())
    }

    fn view(&mut self, id: Id) -> usize {
        if let Some(tensor) = self.views[id.0] {
            return tensor;
        }
        let graph = self.graph;
        let values = graph
            .constant(id)
            .expect("only constants wait for a reader");
        let tensor = self.floats("constant", values, &graph[id].shape);
        *self.views[id.0].insert(tensor)
    }

    fn reshape(&mut self, tensor: usize, shape: &[usize]) -> usize {
        let target = self.integers(shape);
        self.plain_op(Builtin::Reshape, &[tensor, target], shape)
    }

    pub fn shaped(&mut self, id: Id, shape: &[usize]) -> usize {
        let view = self.view(id);
        if self.model.tensors[view].shape == shape {
            return view;
        }
        let key = (view, shape.to_vec());
        if let Some(&tensor) = self.reshaped.get(&key) {
            return tensor;
        }
        let tensor = match self.graph.constant(id) {
            Some(values) => self.floats("constant", values, shape),
            None => self.reshape(view, shape),
        };
        self.reshaped.insert(key, tensor);
        tensor
    }

    /// The node's value in its own shape.
    pub fn exact(&mut self, id: Id) -> usize {
        self.shaped(id, &self.graph[id].shape)
    }

    /// The node's value in any shape that keeps its last axis.
    pub fn rows(&mut self, id: Id) -> usize {
        let (node, view) = (&self.graph[id], self.view(id));
        match node.shape.last() {
            Some(&width) if self.model.tensors[view].shape.last() != Some(&width) => {
                self.shaped(id, &[node.size() / width, width])
            }
            _ => view,
        }
    }

    /// A weight seen in `shape` and then transposed by `axes`.
    pub fn filter(&mut self, id: Id, shape: &[usize], axes: &[usize]) -> Result<usize> {
        let key = (id, [shape, axes].concat());
        if let Some(&tensor) = self.filters.get(&key) {
            return Ok(tensor);
        }
        let tensor = match self.graph.constant(id) {
            Some(values) => {
                let moved = ArrayViewD::from_shape(shape, values)?.permuted_axes(axes);
                let values: Vec<_> = moved.iter().copied().collect();
                self.floats("weight", &values, moved.shape())
            }
            None => {
                let computed = self.shaped(id, shape);
                self.transpose(computed, axes)
            }
        };
        self.filters.insert(key, tensor);
        Ok(tensor)
    }

    /// Some runtimes insist on a bias. `fuse` adds the real one to it.
    pub fn zero_bias(&mut self, channels: usize) -> usize {
        self.floats("bias", &vec![0.0; channels], &[channels])
    }
}

/// Operators.
impl Emitter<'_> {
    pub fn node(&mut self, node: &Node) -> Result<usize> {
        let shape = &node.shape;
        Ok(match (&node.op, &*node.inputs) {
            (Op::Input(_), []) => self
                .model
                .add(Tensor::new(self.layer, Type::FLOAT32, shape)),
            // `indices` casts it.
            (Op::Unary(Unary::ToInteger), &[x]) => self.view(x),
            (&Op::Unary(kind), &[x]) => self.unary(kind, x)?,
            (&Op::Binary(kind), &[a, b]) => self.binary(kind, a, b, shape)?,
            (Op::Select, &[condition, a, b]) => {
                let inputs = [self.condition(condition), self.exact(a), self.exact(b)];
                self.plain_op(Builtin::SelectV2, &inputs, shape)
            }
            (Op::Reshape, &[x]) => self.view(x),
            (Op::Transpose(axes), &[x]) => {
                let x = self.exact(x);
                self.transpose(x, axes)
            }
            (Op::Broadcast, &[x]) => {
                let inputs = [self.exact(x), self.integers(shape)];
                self.plain_op(Builtin::BroadcastTo, &inputs, shape)
            }
            (&Op::Slice { axis, start, step }, &[x]) => {
                self.slice_node(x, axis, start, step, shape)
            }
            (&Op::Concat { axis }, parts) => {
                let parts = parts.iter().map(|&part| self.exact(part)).collect();
                self.concat(parts, axis)
            }
            (Op::Pad { amounts, value }, &[x]) => {
                let x = self.exact(x);
                self.pad(x, amounts, value.0)
            }
            (&Op::Gather { axis, batch_axes }, &[data, indices]) => {
                let inputs = [self.exact(data), self.indices(indices)];
                let options = Options::default()
                    .with(Field::Axis, axis as i32)
                    .with(Field::BatchDims, batch_axes as i32);
                self.op(Builtin::Gather, &inputs, shape, options)
            }
            (Op::Resize(resize), &[x]) => {
                let kind = match resize.bilinear {
                    true => Builtin::ResizeBilinear,
                    false => Builtin::ResizeNearestNeighbor,
                };
                let inputs = [self.exact(x), self.integers(&shape[1..3])];
                let options = Options::default()
                    .with(Field::AlignCorners, resize.align_corners.into())
                    .with(Field::HalfPixel, resize.half_pixel.into());
                self.op(kind, &inputs, shape, options)
            }
            (Op::Reduce { kind, axes }, &[x]) => {
                let kind = match kind {
                    Reduction::Sum => Builtin::Sum,
                    Reduction::Mean => Builtin::Mean,
                    Reduction::Max => Builtin::ReduceMax,
                    Reduction::Variance => bail!("TFLite has no variance"),
                };
                let x = self.exact(x);
                let parts = axes.chunks(MOST_REDUCED_AXES);
                parts.fold(x, |x, axes| self.reduce(kind, x, axes))
            }
            (Op::Softmax, &[x]) => {
                let x = self.rows(x);
                let options = Options::default().with_float(Field::Beta, 1.0);
                self.op(Builtin::Softmax, &[x], &self.shape(x), options)
            }
            (Op::MatMul, &[a, b]) => self.product(a, b, node)?,
            (Op::Conv { window, groups }, &[x, filter]) => {
                self.conv(x, filter, window, *groups, shape)?
            }
            (Op::ConvTranspose { window, groups }, &[x, filter]) => {
                self.conv_transpose(x, filter, window, *groups, shape)?
            }
            (Op::Pool { kind, window }, &[x]) => self.pool(*kind, x, window, shape),
            (op, _) => bail!("TFLite has no {}", op.name()),
        })
    }

    fn unary(&mut self, kind: Unary, x: Id) -> Result<usize> {
        let mut options = Options::default();
        let kind = match kind {
            Unary::Neg => Builtin::Neg,
            Unary::Abs => Builtin::Abs,
            Unary::Floor => Builtin::Floor,
            Unary::Exp => Builtin::Exp,
            Unary::Log => Builtin::Log,
            Unary::Sqrt => Builtin::Sqrt,
            Unary::Rsqrt => Builtin::Rsqrt,
            Unary::Sin => Builtin::Sin,
            Unary::Cos => Builtin::Cos,
            Unary::Tanh => Builtin::Tanh,
            Unary::Sigmoid => Builtin::Logistic,
            Unary::Relu => Builtin::Relu,
            Unary::Relu6 => Builtin::Relu6,
            Unary::Elu => Builtin::Elu,
            Unary::HardSwish => Builtin::HardSwish,
            Unary::Gelu => Builtin::Gelu,
            Unary::LeakyRelu(slope) => {
                options = options.with_float(Field::Alpha, slope.0);
                Builtin::LeakyRelu
            }
            Unary::Erf | Unary::RoundToHalf | Unary::ToInteger | Unary::ToFloat => {
                bail!("TFLite has no {kind:?}")
            }
        };
        let x = self.view(x);
        Ok(self.op(kind, &[x], &self.shape(x), options))
    }

    fn binary(&mut self, kind: Binary, a: Id, b: Id, shape: &[usize]) -> Result<usize> {
        let commutes = matches!(kind, Binary::Add | Binary::Mul | Binary::Max | Binary::Min);
        // `fuse` looks for constants in second place.
        let swap = commutes && self.graph.constant(a).is_some();
        let (inputs, shape) = self.pointwise_operands(if swap { [b, a] } else { [a, b] }, shape)?;
        let builtin = match kind {
            Binary::Add => Builtin::Add,
            Binary::Sub => Builtin::Sub,
            Binary::Mul => Builtin::Mul,
            Binary::Div => Builtin::Div,
            Binary::Max => Builtin::Maximum,
            Binary::Min => Builtin::Minimum,
            Binary::Pow => Builtin::Pow,
            Binary::Less => Builtin::Less,
            Binary::Equal => Builtin::Equal,
        };
        if !matches!(kind, Binary::Less | Binary::Equal) {
            return Ok(self.plain_op(builtin, &inputs, &shape));
        }
        let truth = self.typed_op(builtin, &inputs, &shape, Type::BOOL);
        let number = self.plain_op(Builtin::Cast, &[truth], &shape);
        self.conditions.insert(number, truth);
        Ok(number)
    }

    /// Two tensors that broadcast as the nodes do, and the shape of their result.
    fn pointwise_operands(
        &mut self,
        operands: [Id; 2],
        shape: &[usize],
    ) -> Result<([usize; 2], Vec<usize>)> {
        let graph = self.graph;
        let is_full = |id: Id| graph[id].shape == shape && graph.constant(id).is_none();
        let Some(leader) = operands.iter().position(|&id| is_full(id)) else {
            return Ok((operands.map(|id| self.exact(id)), shape.to_vec()));
        };
        let (full, other) = (operands[leader], operands[1 - leader]);
        let view = self.view(full);
        let view_shape = self.shape(view);
        let mut tensors = if let Some(values) = graph.constant(other) {
            let (values, compact) = without_repeats(values, &graph[other].shape)?;
            if values.len() == 1 {
                [view, self.floats("constant", &values, &[])]
            } else if shape.ends_with(&compact) && view_shape.last() == Some(&values.len()) {
                [view, self.floats("constant", &values, &[values.len()])]
            } else {
                [self.exact(full), self.floats("constant", &values, &compact)]
            }
        } else if is_full(other) {
            [view, self.shaped(other, &view_shape)]
        } else {
            [self.exact(full), self.exact(other)]
        };
        let shape = self.shape(tensors[0]);
        tensors.swap(0, leader);
        Ok((tensors, shape))
    }

    fn condition(&mut self, id: Id) -> usize {
        let number = self.exact(id);
        if let Some(&truth) = self.conditions.get(&number) {
            return truth;
        }
        let inputs = [number, self.floats("constant", &[0.0], &[])];
        self.typed_op(Builtin::NotEqual, &inputs, &self.shape(number), Type::BOOL)
    }

    fn indices(&mut self, id: Id) -> usize {
        let shape = &self.graph[id].shape;
        if let Some(values) = self.graph.constant(id) {
            let values: Vec<_> = values.iter().map(|&value| value as i32).collect();
            return self.model.add_integers(&values, shape);
        }
        let number = self.exact(id);
        self.typed_op(Builtin::Cast, &[number], shape, Type::INT32)
    }

    fn reduce(&mut self, kind: Builtin, x: usize, axes: &[usize]) -> usize {
        let mut shape = self.shape(x);
        axes.iter().for_each(|&axis| shape[axis] = 1);
        let inputs = [x, self.integers(axes)];
        self.op(
            kind,
            &inputs,
            &shape,
            Options::default().with(Field::KeepDims, 1),
        )
    }

    fn product(&mut self, a: Id, b: Id, node: &Node) -> Result<usize> {
        let graph = self.graph;
        let (Some(_), shape @ &[_, columns]) = (graph.constant(b), &*graph[b].shape) else {
            let inputs = [self.exact(a), self.exact(b)];
            return Ok(self.plain_op(Builtin::BatchMatMul, &inputs, &node.shape));
        };
        let weight = self.filter(b, shape, &[1, 0])?;
        let inputs = [self.rows(a), weight, self.zero_bias(columns)];
        let shape = [node.size() / columns, columns];
        Ok(self.plain_op(Builtin::FullyConnected, &inputs, &shape))
    }
}

/// The smallest constant that broadcasts to this one, without leading axes of size 1.
fn without_repeats(values: &[f32], shape: &[usize]) -> Result<(Vec<f32>, Vec<usize>)> {
    let mut view = ArrayViewD::from_shape(shape, values)?;
    for axis in (0..shape.len()).map(Axis) {
        let first = view.index_axis(axis, 0);
        if view.axis_iter(axis).skip(1).all(|other| other == first) {
            view.slice_axis_inplace(axis, Slice::from(..1));
        }
    }
    let shape = view.shape().iter().copied().skip_while(|&size| size == 1);
    Ok((view.iter().copied().collect(), shape.collect()))
}
