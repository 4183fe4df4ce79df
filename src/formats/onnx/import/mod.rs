//! Turns one call of an `.onnx` model into ops.
//!
//! With the inputs' sizes known, every shape is a constant, so the builder folds the arithmetic on them.
//! Integers and truths are floats too. An attribute that no rule reads is refused.

mod call;
mod indexing;
mod movement;
mod pointwise;
mod products;
mod recurrent;
mod reductions;
mod resize;
mod windows;

use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::{Context, Result, bail, ensure};

use super::Model;
use super::proto::{self, Graph, Node, Tensor, type_name};
use crate::formats::formulas::axis_of;
use crate::formats::simplify::simplify;
use crate::formats::{Imported, Learnable, Operator};
use crate::ir::{Builder, Id};
use call::Call;

/// Gives a value for each output of a node; `None` is a tensor with no elements.
type Rule = fn(&mut Call) -> Result<Vec<Option<Id>>>;

/// The names of some ops, and their rule.
type Rules = &'static [(&'static str, Rule)];

const RULES: [Rules; 8] = [
    pointwise::RULES,
    reductions::RULES,
    movement::RULES,
    indexing::RULES,
    products::RULES,
    windows::RULES,
    resize::RULES,
    recurrent::RULES,
];

fn rule_for(node: &Node) -> Option<Rule> {
    let mut rules = RULES.into_iter().flatten();
    let found = rules.find(|(names, _)| names.split_whitespace().any(|it| it == node.op_type));
    found
        .map(|it| it.1)
        .filter(|_| matches!(&*node.domain, "" | "ai.onnx"))
}

#[derive(Clone, Copy)]
struct Value<'a> {
    id: Option<Id>,
    /// A `TensorProto.DataType`.
    kind: i32,
    /// The initializer that it is, or is made from.
    stored: Option<&'a str>,
    varies: bool,
}

struct Importer<'a> {
    b: Builder,
    opset: i64,
    values: HashMap<&'a str, Value<'a>>,
    initializers: HashMap<&'a str, &'a Tensor>,
    /// `None` leaves the weights constants.
    weights: Option<Vec<Learnable>>,
    learned: HashMap<(String, Id, Option<Id>), Id>,
    weight_names: HashSet<String>,
    /// The latest filter or matrix.
    matrix: Option<Id>,
    /// How many more values of constants may be made, so that a small file cannot fill the memory.
    constants_left: usize,
    counted: HashSet<&'a str>,
    operators: Vec<Operator>,
}

/// The tensors named `results`, or else the outputs, from inputs of these shapes. Each node is a layer, named as its first output.
pub fn import(
    model: &Model,
    shapes: &[Vec<usize>],
    results: &[&str],
    learns: bool,
) -> Result<(Imported, Vec<Operator>)> {
    let own = Vec::from_iter(model.outputs.iter().map(|it| &*it.name));
    let results = if results.is_empty() { &own } else { results };
    let mut wanted = HashSet::from_iter(results.iter().copied());
    let nodes = needed(&model.graph, &mut wanted);
    let mut unsupported = BTreeSet::new();
    nodes
        .iter()
        .for_each(|node| find_unsupported(node, &mut unsupported));
    ensure!(
        unsupported.is_empty(),
        "the file uses ops that are not supported: {}",
        Vec::from_iter(unsupported).join(", ")
    );

    let mut importer = Importer {
        b: Builder::new(),
        opset: model.opset,
        values: HashMap::new(),
        initializers: HashMap::new(),
        weights: learns.then(Vec::new),
        learned: HashMap::new(),
        weight_names: HashSet::new(),
        matrix: None,
        constants_left: model.bytes.saturating_mul(4).saturating_add(1 << 25),
        counted: HashSet::new(),
        operators: Vec::new(),
    };
    for (slot, (input, shape)) in model.graph.input.iter().zip(shapes).enumerate() {
        let id = checked_type(input.element()).and_then(|()| importer.b.input(slot, shape));
        let id = id.with_context(|| {
            let reader = nodes.iter().find(|node| node.input.contains(&input.name));
            format!(
                "in the input `{}` of {}",
                input.name,
                reader.map_or("the model", |it| &it.op_type)
            )
        })?;
        importer.values.insert(
            &input.name,
            Value {
                id: Some(id),
                kind: input.element(),
                stored: None,
                varies: true,
            },
        );
    }
    importer.run_all(&model.graph, &nodes)?;
    let mut outputs = Vec::new();
    for name in results {
        let giver = || {
            nodes
                .iter()
                .find(|node| node.output.iter().any(|it| it == name))
                .map_or("the model", |it| &it.op_type)
        };
        outputs.push(
            importer
                .value(name)?
                .id
                .with_context(|| format!("the output `{name}` of {} has no elements", giver()))?,
        );
    }
    let graph = simplify(&importer.b.finish(outputs, Vec::new()))?;
    Ok((
        Imported {
            graph,
            weights: importer.weights.unwrap_or_default(),
        },
        importer.operators,
    ))
}

fn checked_type(kind: i32) -> Result<()> {
    ensure!(
        kind != 0,
        "only tensors are supported, and no sequences or maps"
    );
    ensure!(
        matches!(kind, proto::FLOAT..=proto::INT64 | proto::BOOL..=proto::DOUBLE | proto::BFLOAT16),
        "tensors of {} are not supported",
        type_name(kind)
    );
    Ok(())
}

fn name_of(node: &Node) -> &str {
    node.output
        .iter()
        .find(|it| !it.is_empty())
        .map_or("", String::as_str)
}

fn branches(node: &Node) -> impl Iterator<Item = &Graph> {
    node.attribute.iter().filter_map(|it| it.g.as_deref())
}

/// The nodes that give the `wanted` tensors, to which it adds all that those read.
fn needed<'a>(graph: &'a Graph, wanted: &mut HashSet<&'a str>) -> Vec<&'a Node> {
    let mut nodes = Vec::new();
    for node in graph.node.iter().rev() {
        if node
            .output
            .iter()
            .any(|name| !name.is_empty() && wanted.contains(&**name))
        {
            wanted.extend(node.input.iter().map(String::as_str));
            for branch in branches(node) {
                wanted.extend(branch.output.iter().map(|it| &*it.name));
                needed(branch, wanted);
            }
            nodes.push(node);
        }
    }
    nodes.reverse();
    nodes
}

fn find_unsupported(node: &Node, names: &mut BTreeSet<String>) {
    if rule_for(node).is_none() && node.op_type != "If" {
        names.insert(match &*node.domain {
            "" => node.op_type.clone(),
            domain => format!("{domain}.{}", node.op_type),
        });
    }
    branches(node)
        .flat_map(|it| &it.node)
        .for_each(|inner| find_unsupported(inner, names));
}

impl<'a> Importer<'a> {
    fn run_all(&mut self, graph: &'a Graph, nodes: &[&'a Node]) -> Result<()> {
        self.initializers
            .extend(graph.initializer.iter().map(|it| (&*it.name, it)));
        for node in nodes {
            let name = name_of(node);
            self.b.set_layer(name);
            self.run(node).with_context(|| {
                format!("cannot import the {} that gives `{name}`", node.op_type)
            })?;
        }
        Ok(())
    }

    fn run(&mut self, node: &'a Node) -> Result<()> {
        let inputs = node
            .input
            .iter()
            .map(|name| (!name.is_empty()).then(|| self.value(name)).transpose());
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let first = self.b.graph().nodes.len();
        let mut call = Call::new(self, node, inputs.clone())?;
        let Some(rule) = rule_for(node) else {
            let (is_true, name) = (call.integer_input(0)? != 0, ["else_branch", "then_branch"]);
            let branch = call
                .attribute(name[usize::from(is_true)])
                .and_then(|it| it.g.as_deref());
            let branch = branch.context("it lacks a branch")?;
            self.run_all(branch, &Vec::from_iter(&branch.node))?;
            for (name, result) in node.output.iter().zip(&branch.output) {
                let value = self.value(&result.name)?;
                self.values.insert(name, value);
            }
            return Ok(());
        };
        let results = rule(&mut call)?;
        let kind = call.finish()?;
        if let Some(extra) = node
            .output
            .iter()
            .skip(results.len())
            .find(|it| !it.is_empty())
        {
            bail!("its further output `{extra}` is not supported");
        }
        let given = || {
            node.input
                .iter()
                .zip(&inputs)
                .filter_map(|(name, value)| Some((name, (*value)?)))
        };
        let is_known = |id: &Option<Id>| id.is_none_or(|id| self.b.graph().constant(id).is_some());
        let varies = given().any(|(_, it)| it.varies) && !results.iter().all(is_known);
        let mut output_shapes = Vec::new();
        for (name, id) in node
            .output
            .iter()
            .zip(results)
            .filter(|(name, _)| !name.is_empty())
        {
            // PyTorch stores equal weights once, and gives each of the others an `Identity`.
            let stored = given()
                .next()
                .and_then(|it| it.1.stored)
                .filter(|_| !varies);
            let stored = stored.map(|it| if node.op_type == "Identity" { name } else { it });
            self.values.insert(
                name,
                Value {
                    id,
                    kind,
                    stored,
                    varies,
                },
            );
            output_shapes.extend(id.map(|id| self.b.shape(id).to_vec()));
        }
        if varies && !output_shapes.is_empty() {
            let weights = given().filter(|(_, it)| {
                it.is_float() && it.stored.is_some_and(|name| self.counted.insert(name))
            });
            self.operators.push(Operator {
                name: name_of(node).to_owned(),
                kind: node.op_type.clone(),
                output_type: type_name(kind),
                flops: (first..self.b.graph().nodes.len())
                    .map(|it| self.b.graph().flops(Id(it)))
                    .fold(0, u64::saturating_add),
                parameters: weights
                    .filter_map(|(_, it)| Some(self.b.graph().constant(it.id?)?.len()))
                    .sum(),
                inputs: given()
                    .filter(|it| it.1.varies)
                    .map(|it| it.0.clone())
                    .collect(),
                output_shapes,
            });
        }
        Ok(())
    }

    fn value(&mut self, name: &str) -> Result<Value<'a>> {
        if let Some(&value) = self.values.get(name) {
            return Ok(value);
        }
        let tensor = *self
            .initializers
            .get(name)
            .with_context(|| format!("the tensor `{name}` is read before it is set"))?;
        let value = Value {
            id: self.tensor(tensor)?,
            kind: tensor.data_type,
            stored: Some(&tensor.name),
            varies: false,
        };
        self.values.insert(&tensor.name, value);
        Ok(value)
    }

    fn tensor(&mut self, tensor: &Tensor) -> Result<Option<Id>> {
        self.charge(tensor.raw_data.len() / 4)?;
        tensor
            .floats()?
            .map(|(values, shape)| self.b.constant(values, &shape))
            .transpose()
    }

    fn charge(&mut self, values: usize) -> Result<()> {
        self.constants_left = self
            .constants_left
            .checked_sub(values)
            .context("its constants are far larger than the file")?;
        Ok(())
    }
}

impl Value<'_> {
    fn is_float(&self) -> bool {
        is_float(self.kind)
    }
}

fn is_float(kind: i32) -> bool {
    matches!(
        kind,
        proto::FLOAT | proto::DOUBLE | proto::FLOAT16 | proto::BFLOAT16
    )
}

fn one(id: Id) -> Result<Vec<Option<Id>>> {
    Ok(vec![Some(id)])
}
