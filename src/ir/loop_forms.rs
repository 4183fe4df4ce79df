//! The same loop in other forms: with its turns written out, or with some of its work moved before it.

use std::collections::HashMap;

use anyhow::Result;

use super::{Binary, Builder, Graph, Id, Loop, Op, OpenLoop, Turns};

impl Graph {
    /// With a copy of the body for each turn of the loops that are `chosen`, and of all within those.
    pub fn unrolled(&self, chosen: impl Fn(&Loop) -> bool) -> Result<Graph> {
        let mut unroller = Unroller::default();
        self.rewrite(|b, id, inputs| match &self[id].op {
            Op::Loop(looped) if !chosen(looped) => b.copy(&self[id], inputs),
            _ => unroller.copy(b, self, id, inputs),
        })
    }

    /// With products of a sequence, of at least this depth, taken before its loop for all turns at once. With
    /// none, the loops keep as little as they can instead.
    pub fn with_loops_arranged(&self, hoisted_depth: Option<usize>) -> Result<Graph> {
        let (readers, mut results) = (self.readers(), HashMap::new());
        self.rewrite(|b, id, inputs| {
            let Op::Loop(looped) = &self[id].op else {
                return results
                    .remove(&id)
                    .map_or_else(|| b.copy(&self[id], inputs), Ok);
            };
            let sequences = for_all_turns(b, looped, inputs, hoisted_depth.unwrap_or(usize::MAX))?;
            let forgets = looped.turns.forgets || hoisted_depth.is_none();
            let (mut open, mut turn) = (
                OpenLoop::new(
                    b,
                    Turns {
                        forgets,
                        ..looped.turns
                    },
                ),
                Vec::new(),
            );
            open.stream_step = Some(looped.stream_step);
            for (own, node) in looped.body.iter() {
                let operands = Vec::from_iter(node.inputs.iter().map(|input| turn[input.0]));
                turn.push(match (&node.op, sequences.get(&own)) {
                    (_, Some(&sequence)) => open.each(b, sequence)?,
                    (&Op::Input(slot), _) if slot < looped.carried() => {
                        open.carry(b, inputs[slot])?
                    }
                    (&Op::Input(slot), _) => inputs[slot],
                    _ => b.copy(node, &operands)?,
                });
            }
            let stacked = readers[id.0]
                .iter()
                .filter_map(|&reader| match self[reader].op {
                    Op::Stacked(of) => Some((reader, turn[of.0])),
                    _ => None,
                });
            let (of_stacked, stacked): (Vec<_>, Vec<_>) = stacked.unzip();
            let next = Vec::from_iter(looped.body.outputs.iter().map(|next| turn[next.0]));
            let given = open.close(b, &next, &stacked)?;
            results.extend(of_stacked.into_iter().zip(given.stacked));
            for &reader in &readers[id.0] {
                if let Op::Last(index) = self[reader].op {
                    results.insert(reader, given.last[index]);
                }
            }
            Ok(b.scalar(0.0))
        })
    }
}

#[derive(Default)]
struct Unroller {
    /// What the loops around this graph add to its streams.
    streams: u32,
    /// For each loop, the last carried values, and the nodes of its body at each position.
    loops: HashMap<Id, (Vec<Id>, Vec<Vec<Id>>)>,
}

impl Unroller {
    fn copy(&mut self, b: &mut Builder, graph: &Graph, id: Id, inputs: &[Id]) -> Result<Id> {
        let node = &graph[id];
        let turns = node.inputs.first().and_then(|first| self.loops.get(first));
        match (&node.op, turns) {
            (Op::Loop(looped), _) => {
                let turns = self.turns(b, looped, inputs)?;
                self.loops.insert(id, turns);
                Ok(b.scalar(0.0))
            }
            (&Op::Last(index), Some((last, _))) => Ok(last[index]),
            (Op::Stacked(of), Some((_, turns))) => {
                let parts = Vec::from_iter(turns.iter().map(|nodes| nodes[of.0]));
                let joined = b.concat(&parts, 0)?;
                b.reshape(joined, &node.shape)
            }
            (Op::Random(stream), _) => {
                let op = Op::Random(stream.wrapping_add(self.streams));
                b.apply(op, &[], &node.shape)
            }
            _ => b.copy(node, inputs),
        }
    }

    fn turns(
        &self,
        b: &mut Builder,
        looped: &Loop,
        operands: &[Id],
    ) -> Result<(Vec<Id>, Vec<Vec<Id>>)> {
        let (body, mut operands) = (&looped.body, operands.to_vec());
        let mut turns = vec![Vec::new(); looped.turns.count];
        let sequences = for_all_turns(b, looped, &operands, 0)?;
        for position in looped.turns.positions() {
            let mut inner = Unroller {
                streams: self.streams.wrapping_add(looped.streams_at(position)),
                ..Unroller::default()
            };
            let new: &mut Vec<Id> = &mut turns[position];
            for (id, node) in body.iter() {
                let inputs = Vec::from_iter(node.inputs.iter().map(|input| new[input.0]));
                new.push(match (&node.op, sequences.get(&id)) {
                    (_, Some(&sequence)) => {
                        let element = b.slice(sequence, 0, position, 1)?;
                        b.reshape(element, &node.shape)?
                    }
                    (&Op::Input(slot), _) => operands[slot],
                    _ => inner.copy(b, body, id, &inputs)?,
                });
            }
            for (operand, next) in operands.iter_mut().zip(&body.outputs) {
                *operand = new[next.0];
            }
        }
        operands.truncate(looped.carried());
        Ok((operands, turns))
    }
}

/// The body's sequences; their products with fixed matrices of at least this depth; and fixed terms added to those.
fn for_all_turns(
    b: &mut Builder,
    looped: &Loop,
    operands: &[Id],
    depth: usize,
) -> Result<HashMap<Id, Id>> {
    let (body, mut sequences) = (&looped.body, HashMap::new());
    let fixed = |id: Id| match body[id].op {
        Op::Input(slot) if slot >= looped.carried() + looped.sequences => Some(operands[slot]),
        _ => None,
    };
    for (id, node) in body.iter() {
        let is_worth_it = match node.op {
            Op::Input(slot) if looped.is_sequence(slot) => {
                sequences.insert(id, operands[slot]);
                continue;
            }
            Op::MatMul => body[node.inputs[1]].shape[0] >= depth,
            Op::Binary(Binary::Add) => body[node.inputs[0]].op == Op::MatMul,
            _ => false,
        };
        if is_worth_it
            && node.shape.len() == 2
            && let (Some(&x), Some(other)) = (sequences.get(&node.inputs[0]), fixed(node.inputs[1]))
        {
            sequences.insert(id, b.apply(node.op.clone(), &[x, other], &[])?);
        }
    }
    Ok(sequences)
}
