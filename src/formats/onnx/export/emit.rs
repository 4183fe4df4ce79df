//! Writes each node of a simplified graph as ONNX nodes.

use std::f32::consts::SQRT_2;

use anyhow::{Result, bail};

use super::tensors::{Emitter, Size, float, integer};
use crate::formats::onnx::proto;
use crate::ir::{Binary, Id, Op, Reduction, Unary, inverse};

impl Emitter<'_> {
    pub fn input(&mut self, id: Id, name: &str, kind: i32) {
        let name = if kind == proto::FLOAT {
            name.to_owned()
        } else {
            self.cast(name.to_owned(), proto::FLOAT)
        };
        self.held.insert(id, (name, self.in_order(id)));
    }

    pub fn node(&mut self, id: Id) -> Result<()> {
        let [node, larger] = self.graphs.each_ref().map(|graph| &graph[id]);
        let plain = self.in_order(id);
        // Most ops work in any order, so they keep that of an operand.
        let mut orders = node.inputs.iter().map(|&it| self.order(it));
        let mut order = orders
            .find(|it| it.len() == plain.len() && *it != plain)
            .unwrap_or(plain.clone());
        let places = inverse(&order);
        let name = match (&node.op, &node.inputs[..]) {
            (Op::Input(_) | Op::Const(_) | Op::Reshape, _) => return Ok(()),
            (Op::Transpose(axes), &[x]) => {
                let (own, places) = (self.order(x), inverse(axes));
                order = own.iter().map(|&axis| places[axis]).collect();
                self.get(x, &own)?
            }
            (&Op::Unary(kind), &[x]) => {
                let x = self.get(x, &order)?;
                self.unary(kind, x)
            }
            (&Op::Binary(kind), operands) => {
                let operands = self.all(operands, &order)?;
                let y = self.op(&format!("{kind:?}"), &operands, Vec::new());
                if matches!(kind, Binary::Less | Binary::Equal) {
                    self.cast(y, proto::FLOAT)
                } else {
                    y
                }
            }
            (Op::Select, operands) => {
                let mut operands = self.all(operands, &order)?;
                operands[0] = self.cast(operands[0].clone(), proto::BOOL);
                self.op("Where", &operands, Vec::new())
            }
            (Op::Broadcast, &[x]) => {
                let operands = [self.get(x, &order)?, self.sizes(&self.shape(id, &order))?];
                self.op("Expand", &operands, Vec::new())
            }
            (&Op::Slice { axis, start, step }, &[x]) => {
                let Op::Slice { start: later, .. } = larger.op else {
                    unreachable!("the graphs have the same ops")
                };
                let ends = [
                    start + (node.shape[axis] - 1) * step + 1,
                    later + (larger.shape[axis] - 1) * step + 1,
                ];
                let mut operands = vec![self.get(x, &order)?];
                for sizes in [[start, later], ends, [places[axis]; 2], [step; 2]] {
                    operands.push(self.sizes(&[sizes])?);
                }
                self.op("Slice", &operands, Vec::new())
            }
            (&Op::Concat { axis }, parts) => {
                let parts = parts
                    .iter()
                    .map(|&it| self.get(it, &order))
                    .collect::<Result<Vec<_>>>()?;
                self.op("Concat", &parts, vec![integer("axis", places[axis])])
            }
            (Op::Pad { amounts, value }, &[x]) => {
                let Op::Pad { amounts: later, .. } = &larger.op else {
                    unreachable!("the graphs have the same ops")
                };
                let pads = [0, 1].map(|end| {
                    Vec::from_iter(
                        order
                            .iter()
                            .map(|&axis| [amounts[axis][end], later[axis][end]]),
                    )
                });
                let operands = [
                    self.get(x, &order)?,
                    self.sizes(&pads.concat())?,
                    self.scalar(value.0),
                ];
                self.op("Pad", &operands, Vec::new())
            }
            (&Op::Reduce { kind, ref axes }, &[x]) if kind != Reduction::Variance => {
                let operands = [
                    self.get(x, &order)?,
                    self.list(axes.iter().map(|&axis| places[axis] as i64)),
                ];
                self.op(&format!("Reduce{kind:?}"), &operands, Vec::new())
            }
            (Op::Softmax, &[x]) => {
                let x = self.get(x, &order)?;
                self.op(
                    "Softmax",
                    &[x],
                    vec![integer("axis", places[plain.len() - 1])],
                )
            }
            (Op::MatMul, &[a, b]) => {
                order = plain;
                let operands = [self.plain(a)?, self.plain(b)?];
                self.op("MatMul", &operands, Vec::new())
            }
            (&Op::Gather { axis, batch_axes }, &[data, indices]) => {
                order = plain;
                self.gather(id, [data, indices], axis, batch_axes)?
            }
            (Op::Conv { .. } | Op::ConvTranspose { .. } | Op::Pool { .. } | Op::Resize(_), _) => {
                order = vec![0, 3, 1, 2];
                let image = self.get(node.inputs[0], &order)?;
                self.windowed(node, image)?
            }
            (op, _) => bail!("ONNX has no {}", op.name()),
        };
        self.held.insert(id, (name, order));
        Ok(())
    }

    /// Operands that broadcast to a result in this order.
    fn all(&mut self, operands: &[Id], order: &[usize]) -> Result<Vec<String>> {
        let operand = |&id: &Id| match order.is_sorted() || self.graphs[0].scalar(id).is_some() {
            true => self.plain(id),
            false => self.get(id, order),
        };
        operands.iter().map(operand).collect()
    }

    fn unary(&mut self, kind: Unary, x: String) -> String {
        let mut with = |op: &str, x: String, constants: &[f32]| {
            let operands = Vec::from_iter(
                [x].into_iter()
                    .chain(constants.iter().map(|&it| self.scalar(it))),
            );
            self.op(op, &operands, Vec::new())
        };
        match kind {
            Unary::Rsqrt => {
                let root = with("Sqrt", x, &[]);
                with("Reciprocal", root, &[])
            }
            Unary::Relu6 => with("Clip", x, &[0.0, 6.0]),
            // In the order that runtimes know as a GELU.
            Unary::Gelu => {
                let scaled = with("Div", x.clone(), &[SQRT_2]);
                let erf = with("Erf", scaled, &[]);
                let (gate, half) = (with("Add", erf, &[1.0]), with("Mul", x, &[0.5]));
                self.op("Mul", &[half, gate], Vec::new())
            }
            Unary::LeakyRelu(slope) => self.op("LeakyRelu", &[x], vec![float("alpha", slope.0)]),
            Unary::ToInteger => self.cast(x, proto::INT64),
            Unary::ToFloat | Unary::RoundToHalf => self.cast(x, proto::FLOAT),
            // The others have ONNX's names.
            _ => with(&format!("{kind:?}"), x, &[]),
        }
    }

    fn gather(
        &mut self,
        id: Id,
        [data, indices]: [Id; 2],
        axis: usize,
        batch_axes: usize,
    ) -> Result<String> {
        if batch_axes == 0 {
            let operands = [self.plain(data)?, self.plain(indices)?];
            return Ok(self.op("Gather", &operands, vec![integer("axis", axis)]));
        }
        let [from, each, result] = [data, indices, id].map(|it| self.shape(it, &self.in_order(it)));
        let product =
            |sizes: &[Size]| [0, 1].map(|batch| sizes.iter().map(|it| it[batch]).product());
        let (matched, before, after, count) = (
            product(&from[..batch_axes]),
            product(&from[batch_axes..axis]),
            product(&from[axis + 1..]),
            product(&each[batch_axes..]),
        );
        let data = self.reshaped(data, &[matched, before, from[axis], after])?;
        let operands = [
            self.reshaped(indices, &[matched, [1; 2], count, [1; 2]])?,
            self.sizes(&[[1; 2], before, count, after])?,
        ];
        let indices = self.op("Expand", &operands, Vec::new());
        let picked = self.op("GatherElements", &[data, indices], vec![integer("axis", 2)]);
        self.reshape(picked, &result)
    }
}
