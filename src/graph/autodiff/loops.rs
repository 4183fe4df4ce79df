//! The derivative of a loop is a loop that runs the other way.

use std::collections::BTreeMap;
use std::mem::{replace, take};

use anyhow::Result;

use super::{Backward, Pending};
use crate::ir::{Builder, Id, Loop, Op, OpenLoop, Turns};

impl Backward {
    /// Passes the gradients of a loop's `results` on to its operands.
    pub(super) fn through_loop(
        &mut self,
        b: &mut Builder,
        (handle, looped): (Id, &Loop),
        results: Vec<(Op, Id)>,
    ) -> Result<()> {
        let (operands, body) = (b.graph()[handle].inputs.clone(), &looped.body);
        let turns = Turns {
            backwards: !looped.turns.backwards,
            ..looped.turns
        };
        let first = Id(b.graph().nodes.len());
        let mut open = OpenLoop::new(b, turns);
        open.stream_step = Some(looped.stream_step);
        let turn = self.one_turn(b, &mut open, (handle, looped))?;

        let around = (
            take(&mut self.pending),
            replace(&mut self.turn_start, first),
        );
        let inputs = Vec::from_iter(body.inputs().into_iter().map(|id| turn[id.0]));
        for (index, next) in body.outputs.iter().enumerate() {
            let shape = &body[*next].shape;
            let of_last = results.iter().find(|(op, _)| *op == Op::Last(index));
            let of_last = of_last.map_or_else(|| b.filled(0.0, shape), |&(_, it)| Ok(it))?;
            let gradient = open.carry(b, of_last)?;
            self.pending_of(turn[next.0]).add(b, gradient)?;
        }
        for (op, gradients) in results {
            if let Op::Stacked(of) = op {
                let gradient = open.each(b, gradients)?;
                self.pending_of(turn[of.0]).add(b, gradient)?;
            }
        }
        let mut ends = BTreeMap::new();
        while let Some((id, own)) = self.pending.pop_last() {
            match inputs.contains(&id) {
                true => _ = ends.insert(id, own),
                false => self.visit(b, id, own)?,
            }
        }
        (self.pending, self.turn_start) = around;

        // What the turn gives, and the operands that these are for.
        let (mut next, mut next_for) = (Vec::new(), Vec::new());
        let (mut stacked, mut stacked_for) = (Vec::new(), Vec::new());
        let (mut factors, mut factors_for) = (Vec::new(), Vec::new());
        for (slot, (input, &operand)) in inputs.iter().zip(&operands).enumerate() {
            let (mut own, shape) = (
                ends.remove(input).unwrap_or_default(),
                b.shape(*input).to_vec(),
            );
            let is_fixed = *input == operand;
            // One product after the loop is faster than a thin one in each turn.
            if is_fixed && !turns.forgets {
                for (left, gradient) in take(&mut own.products) {
                    factors.extend([left, gradient]);
                    factors_for.push(operand);
                }
            }
            match own.total(b, &shape)? {
                total if slot < looped.carried() => {
                    next.push(total.map_or_else(|| b.filled(0.0, &shape), Ok)?);
                    next_for.push(operand);
                }
                Some(total) if is_fixed => {
                    let zeros = b.filled(0.0, &shape)?;
                    let so_far = open.carry(b, zeros)?;
                    next.push(b.add(so_far, total)?);
                    next_for.push(operand);
                }
                Some(total) => {
                    stacked.push(total);
                    stacked_for.push(operand);
                }
                None => {}
            }
        }
        let given = open.close(b, &next, &[&stacked[..], &factors].concat())?;
        let (of_sequences, factors) = given.stacked.split_at(stacked.len());
        let wholes = next_for.iter().zip(&given.last);
        for (&operand, &gradient) in wholes.chain(stacked_for.iter().zip(of_sequences)) {
            if self.varies[operand.0] {
                self.pending_of(operand).add(b, gradient)?;
            }
        }
        for (&operand, pair) in factors_for.iter().zip(factors.chunks(2)) {
            self.pending_of(operand).products.push((pair[0], pair[1]));
        }
        Ok(())
    }

    /// Writes a turn of the forward loop again, and gives the node for each of its body's. Unless the loop
    /// forgets, they stand for what it has kept.
    fn one_turn(
        &mut self,
        b: &mut Builder,
        open: &mut OpenLoop,
        (handle, looped): (Id, &Loop),
    ) -> Result<Vec<Id>> {
        let (operands, body) = (b.graph()[handle].inputs.clone(), &looped.body);
        let (mut turn, mut is_kept): (Vec<Id>, Vec<bool>) = (Vec::new(), Vec::new());
        for (id, node) in body.iter() {
            let inputs = Vec::from_iter(node.inputs.iter().map(|input| turn[input.0]));
            let (new, varies) = match node.op {
                Op::Input(slot) if slot < looped.carried() => {
                    let history = b.stacked(handle, id)?;
                    (open.each(b, history)?, true)
                }
                Op::Input(slot) if looped.is_sequence(slot) => {
                    (open.each(b, operands[slot])?, self.varies[operands[slot].0])
                }
                Op::Input(slot) => (operands[slot], self.varies[operands[slot].0]),
                _ => {
                    let new = b.copy(node, &inputs)?;
                    (new, self.follows_varying(&b.graph()[new]))
                }
            };
            self.varies.resize(b.graph().nodes.len(), false);
            self.varies[new.0] = varies;
            is_kept.push(match node.op {
                _ if looped.turns.forgets || !varies => false,
                // Of a sum that several gates share, only the part that is read again.
                Op::Slice { .. } => is_kept[node.inputs[0].0],
                // The state is kept anyway.
                Op::Unary(_) if body.outputs.contains(&node.inputs[0]) => false,
                Op::Input(_) | Op::Loop(_) => false,
                ref op => !op.is_view(),
            });
            if is_kept[id.0] {
                open.read_from(new, b.stacked(handle, id)?);
            }
            turn.push(new);
        }
        Ok(turn)
    }

    pub(super) fn pending_of(&mut self, id: Id) -> &mut Pending {
        self.pending.entry(id).or_default()
    }
}
