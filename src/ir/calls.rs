//! Many calls of a graph at once. A value of shape `[a, b, ..]` is held as `[calls · a, b, ..]`, which most
//! ops do not notice. Those that work along the first axis get the calls as one more axis in front.

use std::collections::HashMap;

use anyhow::{Result, bail};

use super::{Builder, Graph, Id, Loop, Node, Op, OpenLoop};

/// The shape that holds `calls` tensors of `shape`.
fn stacked(shape: &[usize], calls: usize) -> Vec<usize> {
    match shape {
        [] => vec![calls],
        [first, rest @ ..] => [&[first.saturating_mul(calls)], rest].concat(),
    }
}

/// Sees each node outside the loops, with its operands, and may give one to stand in for it.
pub type Substitute<'a> = &'a mut dyn FnMut(&mut Builder, Id, &[Id]) -> Result<Option<Id>>;

#[derive(Clone, Copy)]
struct Held {
    id: Id,
    /// If not, all calls share the value, which has its own shape.
    is_stacked: bool,
}

impl Builder {
    /// The outputs of `graph` for each call in turn. `inputs` hold its inputs likewise, in any shape.
    pub fn call(
        &mut self,
        graph: &Graph,
        calls: usize,
        inputs: &[Id],
        substitute: Substitute,
    ) -> Result<Vec<Id>> {
        let mut caller = Caller { b: self, calls };
        let given = graph.inputs().into_iter().zip(inputs);
        let given = given
            .map(|(own, &id)| caller.held(id, &graph[own].shape))
            .collect::<Result<Vec<_>>>()?;
        let values = caller.copy(graph, &given, substitute)?;
        graph
            .outputs
            .iter()
            .map(|&id| caller.joined(values[id.0], &graph[id].shape))
            .collect()
    }
}

impl Graph {
    /// So many calls at once. `feed` makes each input, given its slot and its shape for all calls.
    pub fn called(
        &self,
        calls: usize,
        feed: impl Fn(&mut Builder, usize, &[usize]) -> Result<Id>,
    ) -> Result<Graph> {
        let mut builder = Builder::like(self);
        let inputs = self.inputs().into_iter().enumerate();
        let inputs = inputs
            .map(|(slot, id)| feed(&mut builder, slot, &stacked(&self[id].shape, calls)))
            .collect::<Result<Vec<_>>>()?;
        let outputs = builder.call(self, calls, &inputs, &mut |builder, id, _| {
            builder.resume_layer(self[id].layer);
            Ok(None)
        })?;
        Ok(builder.finish(outputs, Vec::new()))
    }
}

struct Caller<'a> {
    b: &'a mut Builder,
    calls: usize,
}

impl Caller<'_> {
    fn held(&mut self, id: Id, shape: &[usize]) -> Result<Held> {
        let is_stacked = self.calls > 1;
        let shape = if is_stacked {
            &stacked(shape, self.calls)
        } else {
            shape
        };
        Ok(Held {
            id: self.b.reshape(id, shape)?,
            is_stacked,
        })
    }

    /// As `[calls, shape..]`.
    fn parted(&mut self, x: Held, shape: &[usize]) -> Result<Id> {
        let shape = [&[self.calls], shape].concat();
        match x.is_stacked {
            true => self.b.reshape(x.id, &shape),
            false => self.b.broadcast(x.id, &shape),
        }
    }

    fn joined(&mut self, x: Held, shape: &[usize]) -> Result<Id> {
        if x.is_stacked {
            return Ok(x.id);
        }
        let id = if self.calls == 1 {
            x.id
        } else {
            self.parted(x, shape)?
        };
        self.b.reshape(id, &stacked(shape, self.calls))
    }

    fn copy(&mut self, graph: &Graph, given: &[Held], substitute: Substitute) -> Result<Vec<Held>> {
        let (readers, mut of_loops) = (graph.readers(), HashMap::new());
        let mut values: Vec<Held> = Vec::new();
        for (id, node) in graph.iter() {
            let operands = Vec::from_iter(node.inputs.iter().map(|input| values[input.0]));
            let ids = Vec::from_iter(operands.iter().map(|it| it.id));
            let is_stacked = operands.iter().any(|it| it.is_stacked);
            values.push(match (substitute(self.b, id, &ids)?, &node.op) {
                (Some(id), _) => Held { id, is_stacked },
                (_, &Op::Input(slot)) => given[slot],
                (_, Op::Loop(looped)) => {
                    let shapes = Vec::from_iter(node.inputs.iter().map(|&it| &*graph[it].shape));
                    let wanted = Vec::from_iter(readers[id.0].iter().map(|&it| &graph[it]));
                    of_loops.extend(
                        readers[id.0]
                            .iter()
                            .zip(self.looped(looped, &operands, &shapes, &wanted)?),
                    );
                    operands[0]
                }
                (_, Op::Last(_) | Op::Stacked(_)) => of_loops[&id],
                _ if is_stacked => {
                    let id = self.for_each_call(graph, node, &operands)?;
                    self.held(id, &node.shape)?
                }
                _ => Held {
                    id: self.b.copy(node, &ids)?,
                    is_stacked,
                },
            });
        }
        Ok(values)
    }

    /// The node's values for each call in turn, in any shape.
    fn for_each_call(&mut self, graph: &Graph, node: &Node, operands: &[Held]) -> Result<Id> {
        let shapes = Vec::from_iter(node.inputs.iter().map(|&it| &*graph[it].shape));
        let ids = Vec::from_iter(operands.iter().map(|it| it.id));
        let (whole, parted) = (
            stacked(&node.shape, self.calls),
            [&[self.calls], &node.shape[..]].concat(),
        );
        let only_first = !operands[1..].iter().any(|it| it.is_stacked);
        let shifted = |axes: &[usize]| Vec::from_iter(axes.iter().map(|axis| axis + 1));
        // `None` where the op does not notice the stacking.
        let in_front = match &node.op {
            Op::Binary(_) | Op::Select | Op::Broadcast => {
                return self.broadcasting(node, operands, &shapes);
            }
            Op::Unary(_) | Op::Reshape => None,
            Op::Conv { .. } | Op::ConvTranspose { .. } | Op::Pool { .. } | Op::Resize(_)
                if only_first =>
            {
                None
            }
            Op::MatMul if only_first && shapes[1].len() == 2 => None,
            Op::MatMul | Op::Concat { axis: 1.. }
                if node.op != Op::MatMul || shapes[1].len() > 2 =>
            {
                let all = operands
                    .iter()
                    .zip(shapes)
                    .map(|(&x, shape)| self.joined(x, shape));
                let all = all.collect::<Result<Vec<_>>>()?;
                return self.b.apply(node.op.clone(), &all, &whole);
            }
            Op::MatMul => {
                let rows = [
                    self.calls,
                    graph[node.inputs[0]].size() / shapes[1][0],
                    shapes[1][0],
                ];
                let [a, b] = [
                    self.parted(operands[0], shapes[0])?,
                    self.parted(operands[1], shapes[1])?,
                ];
                let a = self.b.reshape(a, &rows)?;
                return self.b.matmul(a, b);
            }
            Op::Concat { .. } => Some(Op::Concat { axis: 1 }),
            Op::Transpose(axes) => {
                (axes[0] > 0).then(|| Op::Transpose([vec![0], shifted(axes)].concat()))
            }
            &Op::Slice { axis, start, step } => (axis == 0).then_some(Op::Slice {
                axis: 1,
                start,
                step,
            }),
            &Op::Pad { ref amounts, value } => (amounts[0] != [0; 2]).then(|| Op::Pad {
                amounts: [&[[0; 2]], &amounts[..]].concat(),
                value,
            }),
            &Op::Reduce { kind, ref axes } => axes.contains(&0).then(|| Op::Reduce {
                kind,
                axes: shifted(axes),
            }),
            Op::Softmax => (node.shape.len() == 1).then_some(Op::Softmax),
            Op::Norm { axes, .. }
                if only_first
                    && !axes.contains(&0)
                    && shapes[1..].iter().all(|it| it.len() < node.shape.len()) =>
            {
                None
            }
            Op::Gather {
                axis: 0,
                batch_axes: 0,
            } if !operands[0].is_stacked => None,
            Op::Gather {
                axis: 1..,
                batch_axes: 0,
            } if only_first => None,
            Op::Gather {
                batch_axes: 1.., ..
            } if operands.iter().all(|it| it.is_stacked) => None,
            &Op::Gather { axis, batch_axes } => Some(Op::Gather {
                axis: axis + 1,
                batch_axes: batch_axes + 1,
            }),
            op => bail!(
                "a {} whose weights depend on the input takes one call at a time",
                op.name()
            ),
        };
        let Some(op) = in_front else {
            return self.b.apply(node.op.clone(), &ids, &whole);
        };
        let all = operands
            .iter()
            .zip(shapes)
            .map(|(&x, shape)| self.parted(x, shape));
        let all = all.collect::<Result<Vec<_>>>()?;
        self.b.apply(op, &all, &parted)
    }

    fn broadcasting(&mut self, node: &Node, operands: &[Held], shapes: &[&[usize]]) -> Result<Id> {
        let aligned = |shape: &[usize]| [&vec![1; node.shape.len() - shape.len()], shape].concat();
        let lines_up = |(x, shape): (&Held, &&[usize])| {
            let rows = if x.is_stacked {
                node.shape.first()
            } else {
                Some(&1)
            };
            aligned(shape).first().is_some_and(|it| Some(it) == rows)
        };
        let lines_up = operands.iter().zip(shapes).all(lines_up);
        let for_all = |shape: &[usize]| match lines_up {
            true => stacked(shape, self.calls),
            false => [&[self.calls], shape].concat(),
        };
        let ids = operands
            .iter()
            .zip(shapes)
            .map(|(x, shape)| match x.is_stacked {
                true => self.b.reshape(x.id, &for_all(&aligned(shape))),
                false => Ok(x.id),
            });
        let ids = ids.collect::<Result<Vec<_>>>()?;
        self.b.apply(node.op.clone(), &ids, &for_all(&node.shape))
    }

    /// The values of the nodes that read a loop.
    fn looped(
        &mut self,
        looped: &Loop,
        operands: &[Held],
        shapes: &[&[usize]],
        wanted: &[&Node],
    ) -> Result<Vec<Held>> {
        let (calls, turns, body) = (self.calls, looped.turns.count, &looped.body);
        let mut outer = operands.to_vec();
        for (slot, (x, &shape)) in outer.iter_mut().zip(shapes).enumerate() {
            if slot < looped.carried() {
                let id = self.joined(*x, shape)?;
                *x = self.held(id, shape)?;
            } else if looped.is_sequence(slot) && x.is_stacked {
                x.id = self.swapped(
                    x.id,
                    [calls, turns],
                    &[&[turns], &stacked(&shape[1..], calls)[..]].concat(),
                )?;
            }
        }
        let mut open = OpenLoop::new(self.b, looped.turns);
        for (slot, x) in outer.iter_mut().enumerate() {
            if slot < looped.carried() {
                x.id = open.carry(self.b, x.id)?;
            } else if looped.is_sequence(slot) {
                x.id = open.each(self.b, x.id)?;
            }
        }
        let values = self.copy(body, &outer, &mut |_, _, _| Ok(None))?;
        let of_turns = wanted.iter().filter_map(|node| match node.op {
            Op::Stacked(of) => Some(of),
            _ => None,
        });
        let results = body.outputs.iter().copied().chain(of_turns);
        let results = results
            .map(|id| self.joined(values[id.0], &body[id].shape))
            .collect::<Result<Vec<_>>>()?;
        let (next, of_turns) = results.split_at(looped.carried());
        let given = open.close(self.b, next, of_turns)?;
        let mut of_turns = given.stacked.into_iter();
        let result = |node: &&Node| {
            let id = match node.op {
                Op::Last(index) => given.last[index],
                _ => self.swapped(
                    of_turns.next().expect("one for each"),
                    [turns, calls],
                    &stacked(&node.shape, calls),
                )?,
            };
            self.held(id, &node.shape)
        };
        wanted.iter().map(result).collect()
    }

    /// `x`, seen as so many rows of so many blocks, column by column.
    fn swapped(&mut self, x: Id, [rows, blocks]: [usize; 2], shape: &[usize]) -> Result<Id> {
        let block = self.b.graph()[x].size() / (rows * blocks);
        let x = self.b.reshape(x, &[rows, blocks, block])?;
        let x = self.b.transpose(x, &[1, 0, 2])?;
        self.b.reshape(x, shape)
    }
}
