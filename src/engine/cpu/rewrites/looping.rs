//! A loop as one step, whose body is a program of its own.

use std::collections::HashMap;

use anyhow::Result;

use super::contraction::{is_one_matrix, pack};
use super::emit::Choice;
use super::kernel::{Emitter, Kernel, Order, Port, Program, Sweep};
use super::{padding, partial_sums};
use crate::engine::cpu::tuning::{FUSION, LINE};
use crate::graph::{fuse, to_kernel_ops};
use crate::ir::{Graph, Id, Loop, Op};
use crate::program::{Storage, View, overwrite_dead_operands, place, write_back};

/// The buffers that a body shares with the steps around it. They are its first.
struct Ports {
    turns: usize,
    list: Vec<Port>,
    body: Program,
}

impl Ports {
    /// Gives what the body sees of a view whose leading axis is the position.
    fn moving(&mut self, outer: &Program, view: &View, writes: bool) -> View {
        let (first, size) = (view.first(), outer.buffers[view.buffer].size);
        let buffer = self.body.add_buffer(Storage::Outside, &[size]).buffer;
        let pieces = view.clone();
        self.list.push(Port { pieces, writes });
        View { buffer, ..first }
    }

    fn fixed(&mut self, outer: &Program, view: &View, writes: bool) -> View {
        self.moving(outer, &view.repeated(self.turns, 0), writes)
    }
}

/// What the body must do with its results.
#[derive(Default)]
struct Ends {
    /// By node of the loop's body, where it goes.
    places: Vec<(Id, View)>,
    /// The same for carried values that replace the ones before them.
    replacing: Vec<(Id, View)>,
}

impl Emitter<'_> {
    /// `readers` are the nodes that take its results.
    pub fn looped(&mut self, handle: Id, looped: &Loop, readers: &[Id]) -> Result<()> {
        let mut ports = Ports {
            turns: looped.turns.count,
            list: Vec::new(),
            body: Program::new(),
        };
        let (graph, mut ends) = (self.graph, Ends::default());
        let wanted = Vec::from_iter(readers.iter().map(|&id| &graph[id].op));
        let (mut inputs, mut results) = (Vec::new(), HashMap::new());
        for (slot, (&operand, input)) in graph[handle]
            .inputs
            .iter()
            .zip(looped.body.inputs())
            .enumerate()
        {
            let view = self.view(operand);
            if slot >= looped.carried() {
                inputs.push(match looped.is_sequence(slot) {
                    true => ports.moving(&self.program, &view, false),
                    false => ports.fixed(&self.program, &view, false),
                });
                continue;
            }
            let (next, count) = (looped.body.outputs[slot], ports.turns);
            if [input, next]
                .iter()
                .any(|&id| wanted.contains(&&Op::Stacked(id)))
            {
                // One row more than turns holds the values both before and after each.
                let history = self
                    .program
                    .allocate(&[&[count + 1], &view.shape[..]].concat());
                let back = usize::from(looped.turns.backwards);
                let [before, after] =
                    [back, 1 - back].map(|first| history.sliced(0, first, 1, count));
                let [first, last] =
                    [back, 1 - back].map(|end| history.sliced(0, end * count, 1, 1).first());
                self.copy(&view, &first);
                inputs.push(ports.moving(&self.program, &before, false));
                ends.places
                    .push((next, ports.moving(&self.program, &after, true)));
                results.extend([
                    (Op::Stacked(input), before),
                    (Op::Stacked(next), after),
                    (Op::Last(slot), last),
                ]);
            } else {
                let value = self.program.allocate(&view.shape);
                self.copy(&view, &value);
                inputs.push(ports.fixed(&self.program, &value, true));
                ends.replacing.push((next, inputs[slot].clone()));
                results.insert(Op::Last(slot), value);
            }
        }
        for &reader in readers {
            if let op @ &Op::Stacked(of) = &graph[reader].op
                && !results.contains_key(op)
            {
                let all = self.destination(reader);
                ends.places
                    .push((of, ports.moving(&self.program, &all, true)));
                results.insert(op.clone(), all);
            }
            self.views[reader.0] = Some(results[&graph[reader].op].clone());
        }

        let outputs = ends.places.iter().chain(&ends.replacing).map(|&(id, _)| id);
        let body = Graph {
            outputs: outputs.collect(),
            ..looped.body.clone()
        };
        let body = to_kernel_ops(body.pruned(), usize::MAX, padding::without_overhang)?;
        let mut choice = Choice::new(&body);
        let fixed = looped.carried() + looped.sequences..;
        for (&operand, input) in graph[handle].inputs[fixed.clone()]
            .iter()
            .zip(&body.inputs()[fixed])
        {
            let mut products = body.nodes.iter().filter(|node| node.op == Op::MatMul);
            if is_one_matrix(&body[*input].shape) && products.any(|node| node.inputs[1] == *input) {
                let matrix = self.view(operand);
                let (packing, packed) = pack(&mut self.program, matrix);
                self.push(packing);
                // Its panels lie in an order of their own, so it needs all of its buffer.
                let whole = View::whole(packed.buffer, &[self.program.buffers[packed.buffer].size]);
                let buffer = ports.fixed(&self.program, &whole, false).buffer;
                choice.has_packed(*input, View { buffer, ..packed });
            }
        }

        let mut program = self.turn(&body, ports.body, inputs, ends, choice)?;
        overwrite_dead_operands(&mut program);
        partial_sums::split_long_sums(&mut program);
        place(&mut program, ports.list.len(), true, LINE);
        let order = match looped.carried() {
            0 => Order::Any,
            _ if looped.turns.backwards => Order::Backwards,
            _ => Order::Forwards,
        };
        self.push(Kernel::Sweep(Box::new(Sweep {
            count: ports.turns,
            order,
            stream_step: looped.stream_step,
            ports: ports.list,
            body: program,
        })));
        Ok(())
    }

    /// The outputs of `body` are those of `ends`, in order.
    fn turn(
        &self,
        body: &Graph,
        program: Program,
        inputs: Vec<View>,
        ends: Ends,
        mut choice: Choice,
    ) -> Result<Program> {
        let (placed, replacing) = body.outputs.split_at(ends.places.len());
        let places = placed
            .iter()
            .zip(ends.places)
            .map(|(&id, (_, view))| (id, view));
        let places = Vec::from_iter(places);
        let mut emitter = Emitter::new(body, self.weights, program, &places);
        for (id, view) in body.inputs().into_iter().zip(inputs) {
            emitter.views[id.0] = Some(view);
        }
        let fusion = fuse(body, FUSION);
        for unit in &fusion.units {
            emitter.unit(&fusion, unit, &mut choice)?;
        }
        for (id, place) in &places {
            let value = emitter.view(*id);
            emitter.copy(&value, place);
        }
        let replaced = replacing.iter().zip(ends.replacing);
        let replaced =
            replaced.map(|(&id, (_, old))| (vec![old.buffer], old, emitter.owned_view(id)));
        let replaced = replaced.collect();
        let mut program = emitter.program;
        write_back(&mut program, replaced);
        program
            .steps
            .iter_mut()
            .for_each(|step| step.set_layer(self.layer));
        Ok(program)
    }
}
