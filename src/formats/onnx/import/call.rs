//! One node as its rule sees it: operands, attributes, and the builder.

use std::ops::{Deref, DerefMut};

use anyhow::{Context, Result, bail, ensure};

use super::{Importer, Value, axis_of};
use crate::formats::Learnable;
use crate::formats::onnx::proto::{self, Attribute, Node, Tensor, type_name};
use crate::ir::{Binary, Builder, Id, element_count};
use crate::weights::Role;

pub struct Call<'a, 'b> {
    importer: &'b mut Importer<'a>,
    node: &'a Node,
    pub op: &'a str,
    pub opset: i64,
    pub inputs: Vec<Option<Value<'a>>>,
    unread: Vec<&'a Attribute>,
    /// The type of the results: by default, that of the first operand.
    pub kind: i32,
}

impl Deref for Call<'_, '_> {
    type Target = Builder;

    fn deref(&self) -> &Builder {
        &self.importer.b
    }
}

impl DerefMut for Call<'_, '_> {
    fn deref_mut(&mut self) -> &mut Builder {
        &mut self.importer.b
    }
}

impl<'a, 'b> Call<'a, 'b> {
    pub fn new(
        importer: &'b mut Importer<'a>,
        node: &'a Node,
        inputs: Vec<Option<Value<'a>>>,
    ) -> Result<Self> {
        let op = &*node.op_type;
        for value in inputs.iter().flatten() {
            // Their sums would wrap around, where ours do not.
            let is_narrow = (proto::UINT8..=proto::INT16).contains(&value.kind);
            let only_moves = matches!(
                op,
                "Cast" | "CastLike" | "Identity" | "Transpose" | "Reshape" | "Shape" | "Unsqueeze"
            );
            ensure!(
                !is_narrow || only_moves,
                "it computes in {}; cast to float first",
                type_name(value.kind)
            );
            let constant = value.id.and_then(|id| importer.b.graph().constant(id));
            let size = constant
                .filter(|_| !inputs.iter().flatten().any(|it| it.varies))
                .map_or(0, <[f32]>::len);
            importer.charge(size)?;
        }
        Ok(Self {
            opset: importer.opset,
            importer,
            node,
            op,
            kind: inputs
                .iter()
                .flatten()
                .next()
                .map_or(proto::FLOAT, |it| it.kind),
            inputs,
            unread: node.attribute.iter().collect(),
        })
    }

    pub fn finish(self) -> Result<i32> {
        match self.unread.first() {
            Some(attribute) => bail!("its attribute `{}` is not supported", attribute.name),
            None => Ok(self.kind),
        }
    }

    pub fn outputs(&self) -> usize {
        self.node.output.len()
    }

    pub fn attribute(&mut self, name: &str) -> Option<&'a Attribute> {
        self.unread.retain(|it| it.name != name);
        self.node.attribute.iter().find(|it| it.name == name)
    }

    pub fn integer(&mut self, name: &str, default: i64) -> i64 {
        self.attribute(name).map_or(default, Attribute::i)
    }

    pub fn flag(&mut self, name: &str, default: bool) -> bool {
        self.integer(name, default.into()) != 0
    }

    pub fn float(&mut self, name: &str, default: f32) -> f32 {
        self.attribute(name).map_or(default, Attribute::f)
    }

    /// One of `choices`, of which the first is the default.
    pub fn choice(&mut self, name: &str, choices: &[&'static str]) -> Result<&'static str> {
        let given = self
            .attribute(name)
            .map_or(choices[0].into(), |it| String::from_utf8_lossy(it.s()));
        let found = choices.iter().find(|it| **it == given);
        found
            .copied()
            .with_context(|| format!("`{name} = {given}` is not supported"))
    }

    /// Refuses any other value of this attribute.
    pub fn only(&mut self, name: &str, value: i64) -> Result<()> {
        let given = self.integer(name, value);
        ensure!(given == value, "`{name} = {given}` is not supported");
        Ok(())
    }

    pub fn axis(&mut self, default: i64, rank: usize) -> Result<usize> {
        axis_of(self.integer("axis", default), rank)
    }

    pub fn given(&self, position: usize) -> Option<Value<'a>> {
        *self.inputs.get(position)?
    }

    /// `None` if it is left out, or has no elements.
    pub fn optional(&self, position: usize) -> Option<Id> {
        self.given(position)?.id
    }

    pub fn input(&self, position: usize) -> Result<Id> {
        self.optional(position)
            .with_context(|| format!("its input {position} is missing, or has no elements"))
    }

    /// An operand and its shape.
    pub fn shaped(&self, position: usize) -> Result<(Id, Vec<usize>)> {
        let id = self.input(position)?;
        Ok((id, self.shape(id).to_vec()))
    }

    /// An operand that must be known before the model runs.
    pub fn known(&self, position: usize) -> Result<Option<Vec<f32>>> {
        let Some(value) = self.given(position) else {
            return Ok(None);
        };
        let values = value
            .id
            .map_or(Some(&[][..]), |id| self.graph().constant(id));
        let values = values.with_context(|| format!("its input {position} is not a constant"))?;
        Ok(Some(values.to_vec()))
    }

    pub fn number_input(&self, position: usize) -> Result<f32> {
        match self.known(position)?.as_deref() {
            Some(&[value]) => Ok(value),
            _ => bail!("its input {position} is not one number"),
        }
    }

    pub fn integer_input(&self, position: usize) -> Result<i64> {
        Ok(self.number_input(position)? as i32 as i64)
    }

    /// A list that is an attribute in older opsets and an operand in newer ones. It is clamped to 32 bits.
    pub fn list(&mut self, name: &str, position: usize) -> Result<Option<Vec<i64>>> {
        Ok(match self.attribute(name) {
            Some(list) => Some(
                list.ints
                    .iter()
                    .map(|&it| it.clamp(i32::MIN.into(), i32::MAX.into()))
                    .collect(),
            ),
            None => self
                .known(position)?
                .map(|it| it.into_iter().map(|it| (it as i32).into()).collect()),
        })
    }

    pub fn sizes(&mut self, name: &str, position: usize) -> Result<Option<Vec<usize>>> {
        let sizes = self
            .list(name, position)?
            .map(|it| it.into_iter().map(usize::try_from).collect());
        Option::transpose(sizes).ok().context("a size is negative")
    }

    pub fn axes(&mut self, position: usize, rank: usize) -> Result<Option<Vec<usize>>> {
        self.list("axes", position)?
            .map(|axes| axes.into_iter().map(|axis| axis_of(axis, rank)).collect())
            .transpose()
    }

    pub fn tensor(&mut self, tensor: &Tensor) -> Result<Option<Id>> {
        self.kind = tensor.data_type;
        self.importer.tensor(tensor)
    }

    /// Counts so many values against the limit of constants.
    pub fn charge(&mut self, values: usize) -> Result<()> {
        self.importer.charge(values)
    }

    /// A constant whose value at each place is a function of that place.
    pub fn table(&mut self, shape: &[usize], value: impl Fn(usize) -> f32) -> Result<Id> {
        let count = element_count(shape)?;
        self.charge(count)?;
        self.constant(Vec::from_iter((0..count).map(value)), shape)
    }

    pub fn with_scalar(&mut self, kind: Binary, x: Id, value: f32) -> Result<Id> {
        let value = self.scalar(value);
        self.binary(kind, x, value)
    }

    /// Applies `op` with this axis last.
    pub fn along(
        &mut self,
        x: Id,
        axis: usize,
        op: impl FnOnce(&mut Self, Id) -> Result<Id>,
    ) -> Result<Id> {
        let rank = self.shape(x).len();
        let order = Vec::from_iter((0..rank).filter(|&it| it != axis).chain([axis]));
        let x = self.transpose(x, &order)?;
        let y = op(self, x)?;
        self.transpose(y, &crate::ir::inverse(&order))
    }

    /// `id`, which is made of the operand at `position`, as a weight if it is a constant and weights are wanted.
    pub fn learnable(&mut self, id: Id, (position, part): (usize, &str), role: Role) -> Result<Id> {
        let source = self
            .given(position)
            .and_then(|it| it.stored)
            .unwrap_or(&self.node.input[position]);
        let Importer {
            b,
            weights: Some(weights),
            learned,
            weight_names,
            matrix,
            ..
        } = &mut *self.importer
        else {
            return Ok(id);
        };
        let Some(values) = b.graph().constant(id) else {
            return Ok(id);
        };
        // Writers store equal vectors once, so only a shared matrix shows that a bias is shared.
        let is_matrix = matches!(role, Role::Kernel | Role::Table);
        let key = (format!("{source}{part}"), id, matrix.filter(|_| !is_matrix));
        if !learned.contains_key(&key) {
            let mut name = key
                .0
                .replace(|it: char| !it.is_alphanumeric() && it != '.', "_");
            if !weight_names.insert(name.clone()) {
                name += &format!("#{}", weights.len());
            }
            let shape = b.shape(id).to_vec();
            weights.push(Learnable {
                name,
                role,
                shape: shape.clone(),
                values: values.into(),
            });
            learned.insert(key.clone(), b.param(weights.len() - 1, &shape)?);
        }
        if is_matrix {
            *matrix = Some(learned[&key]);
        }
        Ok(learned[&key])
    }

    /// The operand at `position` as a weight, in this shape.
    pub fn vector(&mut self, position: usize, shape: &[usize], role: Role) -> Result<Id> {
        let weight = self.learnable(self.input(position)?, (position, ""), role)?;
        self.reshape(weight, shape)
    }
}
