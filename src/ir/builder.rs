//! Builds graphs. It folds constants, drops steps that change nothing, and reuses equal nodes.

use std::hash::BuildHasher;
use std::sync::Arc;

use anyhow::{Result, ensure};
use hashbrown::{DefaultHashBuilder, HashTable};

use super::op::{Element, Knob};
use super::shape::{element_count, infer};
use super::{
    Binary, Constant, Graph, Id, Node, Op, ParamRef, Pooling, Reduction, Resize, Scalar, Unary,
    Window, evaluate,
};

/// A folded constant may outgrow its operands up to this many elements.
const SMALL_CONSTANT: usize = 64;

#[derive(Default)]
pub struct Builder {
    graph: Graph,
    /// Every node, by the hash of its op, operands and shape.
    known: HashTable<Id>,
    hasher: DefaultHashBuilder,
    layer: usize,
    /// The last stream that was drawn from.
    pub random_streams: u32,
}

impl Builder {
    pub fn new() -> Self {
        let mut builder = Self::default();
        builder.set_layer("model");
        builder
    }

    /// An empty builder that knows the layers of `graph`, to copy its nodes into.
    pub fn like(graph: &Graph) -> Self {
        let mut builder = Self::default();
        builder.graph.layers = graph.layers.clone();
        builder
    }

    /// Goes on building `graph`, whose nodes keep their ids.
    pub fn continuing(graph: Graph) -> Self {
        let mut builder = Self {
            graph,
            ..Self::default()
        };
        (0..builder.graph.nodes.len()).for_each(|index| builder.remember(Id(index)));
        builder
    }

    /// Names the layer that the following nodes belong to.
    pub fn set_layer(&mut self, name: &str) {
        self.layer = self.graph.layers.len();
        self.graph.layers.push(name.to_owned());
    }

    /// Returns to a layer that is already named, by `Node::layer`.
    pub fn resume_layer(&mut self, layer: usize) {
        self.layer = layer;
    }

    /// The nodes so far.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    pub fn shape(&self, id: Id) -> &[usize] {
        &self.graph[id].shape
    }

    /// Adds any op, and converts the operands that it needs as integers or as floats. `shape` is read
    /// only by ops whose operands do not decide it.
    pub fn apply(&mut self, op: Op, inputs: &[Id], shape: &[usize]) -> Result<Id> {
        let mut inputs = inputs.to_vec();
        for (operand, input) in inputs.iter_mut().enumerate() {
            match op
                .takes(operand)
                .filter(|&wanted| wanted != self.graph[*input].element)
            {
                Some(_) if matches!(op, Op::Unary(Unary::ToInteger | Unary::ToFloat)) => {
                    return Ok(*input);
                }
                Some(Element::Integer) => *input = self.unary(Unary::ToInteger, *input)?,
                Some(Element::Float) => *input = self.unary(Unary::ToFloat, *input)?,
                None => {}
            }
        }
        let operands: Vec<_> = inputs.iter().map(|&id| self.shape(id)).collect();
        let shape = infer(&op, &operands, shape)?;
        element_count(&shape)?;
        let element = op.gives(
            inputs
                .first()
                .map_or(Element::Float, |&first| self.graph[first].element),
        );
        let node = Node {
            op,
            inputs,
            shape,
            element,
            layer: self.layer,
        };
        if let Some(simpler) = self.simplify(&node)? {
            return Ok(simpler);
        }
        let node = self.folded(node)?;
        Ok(self.intern(node))
    }

    /// Adds another graph's node, reading `inputs` in place of its own.
    pub fn copy(&mut self, node: &Node, inputs: &[Id]) -> Result<Id> {
        if node.element == Element::Integer && node.op.is_source() {
            return Ok(self.intern(Node {
                layer: self.layer,
                ..node.clone()
            }));
        }
        self.apply(node.op.clone(), inputs, &node.shape)
    }

    fn intern(&mut self, node: Node) -> Id {
        let hash = self.hasher.hash_one(identity(&node));
        if let Some(&id) = self
            .known
            .find(hash, |&id| identity(&self.graph[id]) == identity(&node))
        {
            return id;
        }
        let id = Id(self.graph.nodes.len());
        self.graph.nodes.push(node);
        self.remember(id);
        id
    }

    fn remember(&mut self, id: Id) {
        let hash = |&id: &Id| self.hasher.hash_one(identity(&self.graph[id]));
        self.known.insert_unique(hash(&id), id, hash);
    }

    fn folded(&self, node: Node) -> Result<Node> {
        let constant = |&id: &Id| Some((self.graph.constant(id)?, self.shape(id)));
        let Some(operands) = node.inputs.iter().map(constant).collect::<Option<Vec<_>>>() else {
            return Ok(node);
        };
        let stored: usize = operands.iter().map(|(values, _)| values.len()).sum();
        let stays = matches!(node.op, Op::SumOverRanks | Op::Loop(_) | Op::Attention(_));
        if operands.is_empty() || stays || node.size() > stored.max(SMALL_CONSTANT) {
            return Ok(node);
        }
        let values = match node.op {
            Op::Reshape => operands[0].0.into(),
            _ => evaluate::fold(&node, &operands)?,
        };
        Ok(Node {
            op: Op::Const(Constant(values)),
            inputs: Vec::new(),
            ..node
        })
    }

    /// A simpler node with the same value, if there is one.
    fn simplify(&mut self, node: &Node) -> Result<Option<Id>> {
        let Some(&first) = node.inputs.first() else {
            return Ok(None);
        };
        let source = &self.graph[first];
        let same_shape = source.shape == node.shape;
        let simpler = match (&node.op, &source.op) {
            (
                Op::Reshape | Op::Broadcast | Op::Slice { .. } | Op::Concat { .. } | Op::Pad { .. },
                _,
            ) if same_shape => first,
            (Op::Reduce { kind, .. }, _) if same_shape && *kind != Reduction::Variance => first,
            (Op::Reshape, Op::Reshape) | (Op::Broadcast, Op::Broadcast) => {
                let inner = source.inputs[0];
                self.copy(node, &[inner])?
            }
            (Op::Reshape, Op::Broadcast) if self.graph[source.inputs[0]].size() == 1 => {
                let value = self.reshape(source.inputs[0], &[])?;
                self.broadcast(value, &node.shape)?
            }
            (Op::Transpose(outer), Op::Transpose(inner)) => {
                let axes: Vec<_> = outer.iter().map(|&axis| inner[axis]).collect();
                self.transpose(source.inputs[0], &axes)?
            }
            (Op::Transpose(axes), _)
                if axes
                    .iter()
                    .filter(|&&axis| source.shape[axis] > 1)
                    .is_sorted() =>
            {
                self.reshape(first, &node.shape)?
            }
            (Op::Unary(Unary::Neg), Op::Unary(Unary::Neg)) => source.inputs[0],
            (&Op::Binary(kind), _) => {
                let second = node.inputs[1];
                let kept = match (kind, self.uniform(first), self.uniform(second)) {
                    (Binary::Add | Binary::Sub, _, Some(0.0))
                    | (Binary::Mul | Binary::Div | Binary::Pow, _, Some(1.0)) => first,
                    (Binary::Add, Some(0.0), _) | (Binary::Mul, Some(1.0), _) => second,
                    _ => return Ok(None),
                };
                self.broadcast(kept, &node.shape)?
            }
            _ => return Ok(None),
        };
        Ok(Some(simpler))
    }

    /// The value of a constant, broadcast or not, that has only one.
    pub fn uniform(&self, id: Id) -> Option<f32> {
        let node = &self.graph[id];
        self.graph.scalar(if node.op == Op::Broadcast {
            node.inputs[0]
        } else {
            id
        })
    }

    /// The graph of these results, without the nodes that they do not need. Inputs always stay.
    pub fn finish(self, outputs: Vec<Id>, updates: Vec<(ParamRef, Id)>) -> Graph {
        self.finish_as(Graph {
            outputs,
            updates,
            ..Graph::default()
        })
    }

    /// As `finish`, with the results that `results` lists. They all leave as floats.
    pub fn finish_as(mut self, results: Graph) -> Graph {
        let as_floats = |id| {
            self.unary(Unary::ToFloat, id)
                .expect("a conversion fits any shape")
        };
        let results = results.renumbered(as_floats);
        let Graph { nodes, layers, .. } = self.graph;
        Graph {
            nodes,
            layers,
            ..results
        }
        .pruned()
    }
}

/// One method per op.
impl Builder {
    pub fn input(&mut self, slot: usize, shape: &[usize]) -> Result<Id> {
        self.apply(Op::Input(slot), &[], shape)
    }

    /// An input of ids or classes.
    pub fn integer_input(&mut self, slot: usize, shape: &[usize]) -> Result<Id> {
        element_count(shape)?;
        Ok(self.leaf(Op::Input(slot), shape, Element::Integer))
    }

    pub fn knob(&mut self, knob: Knob) -> Id {
        self.leaf(Op::Knob(knob), &[], Element::Float)
    }

    fn leaf(&mut self, op: Op, shape: &[usize], element: Element) -> Id {
        self.intern(Node {
            op,
            inputs: Vec::new(),
            shape: shape.to_vec(),
            element,
            layer: self.layer,
        })
    }

    pub fn param(&mut self, weight: usize, shape: &[usize]) -> Result<Id> {
        self.apply(Op::Param(ParamRef::values_of(weight)), &[], shape)
    }

    pub fn constant(&mut self, values: impl Into<Arc<[f32]>>, shape: &[usize]) -> Result<Id> {
        self.apply(Op::Const(Constant(values.into())), &[], shape)
    }

    /// A constant of shape `[]`.
    pub fn scalar(&mut self, value: f32) -> Id {
        self.leaf(Op::Const(Constant([value].into())), &[], Element::Float)
    }

    /// `value` in every element, without storing them.
    pub fn filled(&mut self, value: f32, shape: &[usize]) -> Result<Id> {
        let value = self.scalar(value);
        self.broadcast(value, shape)
    }

    /// Uniform values that are independent of every other call's. The batch is the leading axis.
    pub fn random(&mut self, shape: &[usize]) -> Result<Id> {
        let stream = self.next_stream();
        self.apply(Op::Random(stream), &[], shape)
    }

    pub fn next_stream(&mut self) -> u32 {
        self.random_streams = self.random_streams.wrapping_add(1);
        self.random_streams
    }

    pub fn unary(&mut self, kind: Unary, x: Id) -> Result<Id> {
        self.apply(Op::Unary(kind), &[x], &[])
    }

    pub fn binary(&mut self, kind: Binary, a: Id, b: Id) -> Result<Id> {
        self.apply(Op::Binary(kind), &[a, b], &[])
    }

    pub fn add(&mut self, a: Id, b: Id) -> Result<Id> {
        self.binary(Binary::Add, a, b)
    }

    pub fn sub(&mut self, a: Id, b: Id) -> Result<Id> {
        self.binary(Binary::Sub, a, b)
    }

    pub fn mul(&mut self, a: Id, b: Id) -> Result<Id> {
        self.binary(Binary::Mul, a, b)
    }

    pub fn div(&mut self, a: Id, b: Id) -> Result<Id> {
        self.binary(Binary::Div, a, b)
    }

    /// `x · factor`.
    pub fn scale(&mut self, x: Id, factor: f32) -> Result<Id> {
        let factor = self.scalar(factor);
        self.mul(x, factor)
    }

    /// `x + amount`.
    pub fn offset(&mut self, x: Id, amount: f32) -> Result<Id> {
        let amount = self.scalar(amount);
        self.add(x, amount)
    }

    pub fn select(&mut self, condition: Id, a: Id, b: Id) -> Result<Id> {
        self.apply(Op::Select, &[condition, a, b], &[])
    }

    pub fn reshape(&mut self, x: Id, shape: &[usize]) -> Result<Id> {
        self.apply(Op::Reshape, &[x], shape)
    }

    pub fn transpose(&mut self, x: Id, axes: &[usize]) -> Result<Id> {
        self.apply(Op::Transpose(axes.to_vec()), &[x], &[])
    }

    /// Swaps the last two axes.
    pub fn transpose_matrix(&mut self, x: Id) -> Result<Id> {
        let rank = self.shape(x).len();
        ensure!(
            rank >= 2,
            "a matrix needs two axes, found {:?}",
            self.shape(x)
        );
        let mut axes: Vec<_> = (0..rank).collect();
        axes.swap(rank - 2, rank - 1);
        self.transpose(x, &axes)
    }

    pub fn broadcast(&mut self, x: Id, shape: &[usize]) -> Result<Id> {
        self.apply(Op::Broadcast, &[x], shape)
    }

    pub fn slice(&mut self, x: Id, axis: usize, start: usize, count: usize) -> Result<Id> {
        self.strided_slice(x, axis, start, 1, count)
    }

    pub fn strided_slice(
        &mut self,
        x: Id,
        axis: usize,
        start: usize,
        step: usize,
        count: usize,
    ) -> Result<Id> {
        let mut shape = self.shape(x).to_vec();
        ensure!(axis < shape.len(), "{shape:?} has no axis {axis}");
        shape[axis] = count;
        self.apply(Op::Slice { axis, start, step }, &[x], &shape)
    }

    pub fn concat(&mut self, parts: &[Id], axis: usize) -> Result<Id> {
        self.apply(Op::Concat { axis }, parts, &[])
    }

    pub fn pad(&mut self, x: Id, amounts: &[[usize; 2]], value: f32) -> Result<Id> {
        self.apply(
            Op::Pad {
                amounts: amounts.to_vec(),
                value: Scalar(value),
            },
            &[x],
            &[],
        )
    }

    pub fn gather(&mut self, data: Id, indices: Id, axis: usize, batch_axes: usize) -> Result<Id> {
        self.apply(Op::Gather { axis, batch_axes }, &[data, indices], &[])
    }

    /// `classes` ends in an axis of size 1, which becomes `count` values: 1 at the class, and else 0.
    /// A fused step computes them as it goes, so they take no memory.
    pub fn one_hot(&mut self, classes: Id, count: usize) -> Result<Id> {
        let all = self.constant(
            Vec::from_iter((0..count).map(|class| class as f32)),
            &[count],
        )?;
        self.binary(Binary::Equal, classes, all)
    }

    pub fn resize(&mut self, x: Id, resize: Resize, [height, width]: [usize; 2]) -> Result<Id> {
        let mut shape = self.shape(x).to_vec();
        ensure!(shape.len() == 4, "resizing needs an image, found {shape:?}");
        shape[1..3].copy_from_slice(&[height, width]);
        self.apply(Op::Resize(resize), &[x], &shape)
    }

    /// The reduced axes stay, with size 1.
    pub fn reduce(&mut self, kind: Reduction, x: Id, axes: &[usize]) -> Result<Id> {
        self.apply(
            Op::Reduce {
                kind,
                axes: sorted(axes),
            },
            &[x],
            &[],
        )
    }

    /// The sum of every element, with shape `[]`.
    pub fn sum_all(&mut self, x: Id) -> Result<Id> {
        let axes: Vec<_> = (0..self.shape(x).len()).collect();
        let sum = self.reduce(Reduction::Sum, x, &axes)?;
        self.reshape(sum, &[])
    }

    pub fn sum_over_ranks(&mut self, x: Id) -> Result<Id> {
        self.apply(Op::SumOverRanks, &[x], &[])
    }

    pub fn softmax(&mut self, x: Id) -> Result<Id> {
        self.apply(Op::Softmax, &[x], &[])
    }

    pub fn softmax_cross_entropy(&mut self, logits: Id, labels: Id) -> Result<Id> {
        self.apply(Op::SoftmaxCrossEntropy, &[logits, labels], &[])
    }

    pub fn matmul(&mut self, a: Id, b: Id) -> Result<Id> {
        self.apply(Op::MatMul, &[a, b], &[])
    }

    pub fn conv(&mut self, x: Id, filter: Id, window: Window, groups: usize) -> Result<Id> {
        self.apply(Op::Conv { window, groups }, &[x, filter], &[])
    }

    /// `shape` is the result's: an image that `conv` with this window would turn into the shape of `x`.
    pub fn conv_transpose(
        &mut self,
        x: Id,
        filter: Id,
        window: Window,
        groups: usize,
        shape: &[usize],
    ) -> Result<Id> {
        self.apply(Op::ConvTranspose { window, groups }, &[x, filter], shape)
    }

    pub fn pool(&mut self, kind: Pooling, x: Id, window: Window) -> Result<Id> {
        self.apply(Op::Pool { kind, window }, &[x], &[])
    }

    pub fn norm(&mut self, x: Id, gamma: Id, beta: Id, axes: &[usize], epsilon: f32) -> Result<Id> {
        self.apply(
            Op::Norm {
                axes: sorted(axes),
                epsilon: Scalar(epsilon),
            },
            &[x, gamma, beta],
            &[],
        )
    }
}

/// Nodes that agree in this have the same value.
fn identity(node: &Node) -> (&Op, &[Id], &[usize], Element) {
    (&node.op, &node.inputs, &node.shape, node.element)
}

fn sorted(axes: &[usize]) -> Vec<usize> {
    let mut axes = axes.to_vec();
    axes.sort_unstable();
    axes.dedup();
    axes
}
