//! A loop as a `WHILE`. It starts from its first values in every call, so it leaves no state behind.

use std::mem::take;

use anyhow::Result;

use super::emit::Emitter;
use super::simplify::turn;
use crate::formats::tflite::format::{Builtin, Field, Operator, Options, Tensor, Type};
use crate::ir::{Id, Loop, Op};

/// Shorter loops are written out, which every delegate runs and no runtime copies tensors for.
pub const MOST_UNROLLED_TURNS: usize = 16;

impl Emitter<'_> {
    /// Gives each node that reads the loop its tensor.
    pub fn looped(&mut self, handle: Id, looped: &Loop) -> Result<Vec<(Id, usize)>> {
        let (graph, turns) = (self.graph, looped.turns);
        let (operands, carried) = (&graph[handle].inputs, looped.carried());
        let readers = graph
            .iter()
            .filter(|(_, node)| node.inputs.first() == Some(&handle));
        let readers = Vec::from_iter(readers).into_iter();
        let stacked = Vec::from_iter(readers.clone().filter_map(|(id, node)| match node.op {
            Op::Stacked(of) => Some((id, of)),
            _ => None,
        }));
        let results = looped
            .body
            .outputs
            .iter()
            .chain(stacked.iter().map(|(_, of)| of));
        let body = turn(graph, handle, looped, results.copied().collect())?;

        // Each counter's start and step. The last is the position.
        let mut counters = vec![[0, 1]];
        counters.extend(turns.backwards.then_some([turns.count as i32 - 1, -1]));
        let mut first = Vec::from_iter(
            counters
                .iter()
                .map(|[start, _]| self.model.add_integers(&[*start], &[1])),
        );
        first.extend(operands[..carried].iter().map(|&id| self.exact(id)));
        for &(id, _) in &stacked {
            let shape = &graph[id].shape;
            let inputs = [self.floats("constant", &[0.0], &[1]), self.integers(shape)];
            first.push(self.plain_op(Builtin::BroadcastTo, &inputs, shape));
        }
        let others = Vec::from_iter((carried..operands.len()).map(|slot| {
            let is_given = looped.is_sequence(slot) || graph.constant(operands[slot]).is_none();
            is_given.then(|| self.exact(operands[slot]))
        }));
        let seen = self.end_of_loop(Builtin::Enter, &first, Options::default());
        let (positions, rest) = seen.split_at(counters.len());
        let (states, piles) = rest.split_at(carried);

        let mut inner = Emitter::new(&body, take(&mut self.model), self.layer);
        let given = states.iter().copied().map(Some).chain(others);
        for (slot, (id, mut tensor)) in body.inputs().into_iter().zip(given).enumerate() {
            if let (true, Some(sequence)) = (looped.is_sequence(slot), tensor) {
                let shape = [&[1], &body[id].shape[..]].concat();
                let inputs = [sequence, positions[positions.len() - 1]];
                tensor = Some(inner.plain_op(Builtin::Gather, &inputs, &shape));
            }
            inner.views[id.0] = tensor;
        }
        for (id, node) in body.iter().filter(|(_, node)| !node.op.is_source()) {
            inner.views[id.0] = Some(inner.node(node)?);
        }
        let mut next = Vec::new();
        for (&counter, [_, step]) in positions.iter().zip(counters) {
            let inputs = [counter, inner.model.add_integers(&[step], &[1])];
            next.push(inner.typed_op(Builtin::Add, &inputs, &[1], Type::INT32));
        }
        next.extend(body.outputs[..carried].iter().map(|&id| inner.exact(id)));
        for (&pile, &id) in piles.iter().zip(&body.outputs[carried..]) {
            next.push(inner.pushed_onto(pile, id, turns.backwards));
        }
        self.model = inner.model;

        let count = Options::default().with(Field::Count, turns.count as i32);
        let last = self
            .end_of_loop(Builtin::While, &next, count)
            .split_off(positions.len());
        let of_states = readers.filter_map(|(id, node)| match node.op {
            Op::Last(index) => Some((id, last[index])),
            _ => None,
        });
        let of_piles = stacked
            .iter()
            .map(|&(id, _)| id)
            .zip(last[carried..].iter().copied());
        Ok(of_states.chain(of_piles).collect())
    }

    /// It gives a tensor like each that it takes.
    fn end_of_loop(&mut self, kind: Builtin, inputs: &[usize], options: Options) -> Vec<usize> {
        let like = |&input: &usize| {
            let like = &self.model.tensors[input];
            self.model
                .add(Tensor::new(self.layer, like.kind, &like.shape))
        };
        let outputs = Vec::from_iter(inputs.iter().map(like));
        self.model.operators.push(Operator {
            outputs: outputs.clone(),
            options,
            ..Operator::new(kind, inputs, 0, self.layer)
        });
        outputs
    }

    /// The rows move up to make room, since older runtimes cannot write at a position that varies.
    fn pushed_onto(&mut self, pile: usize, row: Id, at_front: bool) -> usize {
        let mut shape = self.shape(pile);
        let row = self.shaped(row, &[&[1], &shape[1..]].concat());
        let mut begin = vec![0; shape.len()];
        (begin[0], shape[0]) = (usize::from(!at_front), shape[0] - 1);
        let kept = self.slice(pile, &begin, &shape);
        self.concat(
            if at_front {
                vec![row, kept]
            } else {
                vec![kept, row]
            },
            0,
        )
    }
}
