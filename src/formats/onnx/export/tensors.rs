//! The tensors of a file that is being written. A transpose or a reshape writes nothing until a reader
//! needs the value in another order than it lies in, so a conv net stays channels-first throughout.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, ensure};
use ndarray::ArrayViewD;

use crate::formats::onnx::proto::{self, Attribute, Node, Tensor};
use crate::ir::{Element, Graph, Id, Op, inverse};

/// A size at the smaller batch and at the larger.
pub type Size = [usize; 2];

const NOT_FREE: &str = "it cannot have a free batch axis";

pub struct Emitter<'a> {
    pub graphs: &'a [Graph; 2],
    batches: Size,
    pub layer: &'a str,
    pub first_input: String,
    pub nodes: Vec<Node>,
    pub initializers: Vec<Tensor>,
    names: HashSet<String>,
    /// For each node that is written, its tensor, and which of the node's axes each of that one's is.
    pub held: HashMap<Id, (String, Vec<usize>)>,
    reordered: HashMap<(Id, Vec<usize>), String>,
    lists: HashMap<Vec<Size>, String>,
}

pub fn integer(name: &str, value: usize) -> Attribute {
    Attribute {
        name: name.to_owned(),
        i: Some(value as i64),
        kind: 2,
        ..Attribute::default()
    }
}

pub fn integers(name: &str, values: &[usize]) -> Attribute {
    Attribute {
        name: name.to_owned(),
        ints: values.iter().map(|&it| it as i64).collect(),
        kind: 7,
        ..Attribute::default()
    }
}

pub fn float(name: &str, value: f32) -> Attribute {
    Attribute {
        name: name.to_owned(),
        f: Some(value),
        kind: 1,
        ..Attribute::default()
    }
}

pub fn text(name: &str, value: &str) -> Attribute {
    Attribute {
        name: name.to_owned(),
        s: Some(value.into()),
        kind: 3,
        ..Attribute::default()
    }
}

impl<'a> Emitter<'a> {
    pub fn new(graphs: &'a [Graph; 2], batches: Size) -> Self {
        Self {
            graphs,
            batches,
            layer: "",
            first_input: String::new(),
            nodes: Vec::new(),
            initializers: Vec::new(),
            names: HashSet::new(),
            held: HashMap::new(),
            reordered: HashMap::new(),
            lists: HashMap::new(),
        }
    }

    pub fn unique(&mut self, wanted: &str) -> String {
        let mut name = wanted.to_owned();
        while !self.names.insert(name.clone()) {
            name += &format!("_{}", self.names.len());
        }
        name
    }

    pub fn op(&mut self, kind: &str, inputs: &[String], attribute: Vec<Attribute>) -> String {
        let name = self.unique(&format!("{}/{kind}", self.layer));
        self.nodes.push(Node {
            input: inputs.to_vec(),
            output: vec![name.clone()],
            name: name.clone(),
            op_type: kind.to_owned(),
            attribute,
            domain: String::new(),
        });
        name
    }

    pub fn cast(&mut self, x: String, kind: i32) -> String {
        self.op("Cast", &[x], vec![integer("to", kind as usize)])
    }

    fn stored(&mut self, data_type: i32, bytes: Vec<u8>, shape: &[usize]) -> String {
        let name = self.unique(&format!("{}/constant", self.layer));
        let dims = shape.iter().map(|&it| it as i64).collect();
        self.initializers.push(Tensor {
            name: name.clone(),
            dims,
            data_type,
            raw_data: bytes.into(),
            ..Tensor::default()
        });
        name
    }

    pub fn scalar(&mut self, value: f32) -> String {
        self.stored(proto::FLOAT, value.to_le_bytes().into(), &[])
    }

    pub fn list(&mut self, values: impl IntoIterator<Item = i64>) -> String {
        let bytes = Vec::from_iter(values.into_iter().flat_map(i64::to_le_bytes));
        let count = bytes.len() / 8;
        self.stored(proto::INT64, bytes, &[count])
    }

    /// A list of sizes as they are for the batch of the call.
    pub fn sizes(&mut self, sizes: &[Size]) -> Result<String> {
        if let Some(known) = self.lists.get(sizes) {
            return Ok(known.clone());
        }
        let [small, large] = self.batches.map(|it| it as i64);
        let growth = Vec::from_iter(
            sizes
                .iter()
                .map(|it| (it[1] as i64 - it[0] as i64) / (large - small)),
        );
        ensure!(
            sizes
                .iter()
                .zip(&growth)
                .all(|(it, growth)| it[0] as i64 + growth * (large - small) == it[1] as i64),
            NOT_FREE
        );
        let mut list = self.list(
            sizes
                .iter()
                .zip(&growth)
                .map(|(it, growth)| it[0] as i64 - growth * small),
        );
        if growth.iter().any(|&it| it != 0) {
            let input = [self.first_input.clone()];
            let operands = [
                self.op("Shape", &input, vec![integer("end", 1)]),
                self.list(growth),
            ];
            let grown = self.op("Mul", &operands, Vec::new());
            list = self.op("Add", &[grown, list], Vec::new());
        }
        self.lists.insert(sizes.to_vec(), list.clone());
        Ok(list)
    }

    /// The node's sizes along these of its axes. With more axes than it has, it gains leading ones.
    pub fn shape(&self, id: Id, order: &[usize]) -> Vec<Size> {
        let shapes = self.graphs.each_ref().map(|graph| &graph[id].shape);
        let added = order.len().saturating_sub(shapes[0].len());
        order
            .iter()
            .map(|axis| {
                axis.checked_sub(added)
                    .map_or([1; 2], |axis| shapes.map(|it| it[axis]))
            })
            .collect()
    }

    pub fn in_order(&self, id: Id) -> Vec<usize> {
        (0..self.graphs[0][id].shape.len()).collect()
    }

    /// The order in which the node's value costs nothing.
    pub fn order(&self, id: Id) -> Vec<usize> {
        self.held
            .get(&id)
            .map_or_else(|| self.in_order(id), |it| it.1.clone())
    }

    pub fn plain(&mut self, id: Id) -> Result<String> {
        self.get(id, &self.in_order(id))
    }

    /// The node's value with its axes in this order. With more axes than it has, it gains leading ones.
    pub fn get(&mut self, id: Id, order: &[usize]) -> Result<String> {
        let key = (id, order.to_vec());
        if let Some(known) = self.reordered.get(&key) {
            return Ok(known.clone());
        }
        let (wanted, all) = (self.shape(id, order), Vec::from_iter(0..order.len()));
        let name = match self.held.get(&id).cloned() {
            _ if self.graphs[0].constant(id).is_some() => self.constant(id, order)?,
            Some((name, own)) if own == order => name,
            Some((name, own)) if own.len() == order.len() => {
                let places = inverse(&own);
                self.op(
                    "Transpose",
                    &[name],
                    vec![integers(
                        "perm",
                        &Vec::from_iter(order.iter().map(|&axis| places[axis])),
                    )],
                )
            }
            _ if keeps_elements(order, &wanted) => self.reshaped(id, &wanted)?,
            _ => {
                let plain = self.get(id, &all)?;
                self.op("Transpose", &[plain], vec![integers("perm", order)])
            }
        };
        self.reordered.insert(key, name.clone());
        Ok(name)
    }

    /// The node's elements, in their order, in this shape.
    pub fn reshaped(&mut self, mut id: Id, shape: &[Size]) -> Result<String> {
        if self.graphs[0][id].op == Op::Reshape {
            id = self.graphs[0][id].inputs[0];
        }
        let order = Some(self.order(id)).filter(|it| keeps_elements(it, &self.shape(id, it)));
        let order = order.unwrap_or_else(|| self.in_order(id));
        let source = self.get(id, &order)?;
        if self.shape(id, &order) == shape {
            return Ok(source);
        }
        self.reshape(source, shape)
    }

    pub fn reshape(&mut self, x: String, shape: &[Size]) -> Result<String> {
        ensure!(
            shape.iter().filter(|it| it[0] != it[1]).count() <= 1,
            NOT_FREE
        );
        let target = self.list(
            shape
                .iter()
                .map(|it| if it[0] == it[1] { it[0] as i64 } else { -1 }),
        );
        Ok(self.op("Reshape", &[x, target], Vec::new()))
    }

    fn constant(&mut self, id: Id, order: &[usize]) -> Result<String> {
        let [values, other] = self.graphs.each_ref().map(|graph| graph.constant(id));
        let values = values
            .filter(|it| {
                Some(bytemuck::cast_slice::<_, u32>(it)) == other.map(bytemuck::cast_slice)
            })
            .context(NOT_FREE)?;
        let shape = Vec::from_iter(
            self.shape(id, &Vec::from_iter(0..order.len()))
                .iter()
                .map(|it| it[0]),
        );
        let values = ArrayViewD::from_shape(shape, values)?.permuted_axes(order);
        Ok(match self.graphs[0][id].element {
            Element::Float => self.stored(
                proto::FLOAT,
                values.iter().flat_map(|it| it.to_le_bytes()).collect(),
                values.shape(),
            ),
            Element::Integer => self.stored(
                proto::INT64,
                values
                    .iter()
                    .flat_map(|&it| (it as i64).to_le_bytes())
                    .collect(),
                values.shape(),
            ),
        })
    }
}

/// Whether only axes of size 1 have moved.
fn keeps_elements(order: &[usize], sizes: &[Size]) -> bool {
    order
        .iter()
        .zip(sizes)
        .filter(|(_, size)| **size != [1; 2])
        .map(|it| it.0)
        .is_sorted()
}
