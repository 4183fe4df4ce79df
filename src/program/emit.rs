//! Turns fused nodes into steps over views.

use std::collections::HashMap;

use anyhow::{Context, Result};

use super::emitter::Emitter;
use super::in_place::apply_updates;
use super::map::{Formula, Map, Operand};
use super::placement::places;
use super::stash::exact_nodes;
use super::steps::{Ends, Gather, Program, Work};
use super::view::View;
use crate::graph::{Chain, Fusion, Unit};
use crate::ir::{Graph, Id, Op};
use crate::weights::WeightSpec;

/// The steps that each engine makes in its own way.
pub trait Kernels<K> {
    fn product(&mut self, emitter: &mut Emitter<K>, chain: &Chain) -> Result<()>;
    /// A node that is no formula and no mere copy: a gather, pooling, or a loop.
    fn single(&mut self, emitter: &mut Emitter<K>, id: Id) -> Result<()>;
}

/// A program with updates stops, before the first, at a reading that is not finite.
pub fn emit<K: Work>(
    graph: &Graph,
    fusion: &Fusion,
    weights: &[WeightSpec],
    mut own: impl Kernels<K>,
) -> Result<Program<K>> {
    let mut emitter = Emitter::new(graph, weights, Program::new(), &[]);
    let inputs = graph
        .inputs()
        .into_iter()
        .map(|id| emitter.raw_view(id))
        .collect();
    let knobs = graph.iter().filter_map(|(id, node)| match node.op {
        Op::Knob(knob) => Some((knob, emitter.raw_view(id))),
        _ => None,
    });
    let (knobs, mut readings) = (knobs.collect(), HashMap::new());

    for unit in &fusion.units {
        emitter.unit(fusion, unit, &mut own)?;
        if let Unit::Reading(id) = *unit {
            let view = emitter.result_view(id);
            if !graph.updates.is_empty() {
                emitter.push(K::of_check(view.clone()));
            }
            readings.insert(id, view);
        }
    }
    let updates = graph
        .updates
        .iter()
        .map(|&(param, id)| (param, emitter.result_view(id)))
        .collect();
    let (mut program, reading) = (emitter.program, |id: &Id| readings[id].clone());
    program.ends = Ends {
        inputs,
        knobs,
        scoring: graph.scoring.map(reading),
        outputs: graph.outputs.iter().map(reading).collect(),
    };
    for (view, is_exact) in emitter.views.iter().zip(exact_nodes(graph)) {
        view.iter()
            .for_each(|view| program.buffers[view.buffer].is_exact |= is_exact);
    }
    apply_updates(&mut program, updates);
    Ok(program)
}

impl<K: Work> Emitter<'_, K> {
    /// A reading is left to the caller.
    pub fn unit(&mut self, fusion: &Fusion, unit: &Unit, own: &mut impl Kernels<K>) -> Result<()> {
        let graph = self.graph;
        match *unit {
            Unit::Group(ref members) => self.group(fusion, members)?,
            Unit::Product(ref chain) => {
                self.layer = graph[chain.product].layer;
                own.product(self, chain)?
            }
            Unit::Single(id) => {
                self.layer = graph[id].layer;
                match graph[id].op {
                    Op::Concat { axis } => self.concat(id, axis),
                    Op::Pad { ref amounts, value } => self.pad(id, amounts, value.0),
                    Op::SumOverRanks => self.exchange(id),
                    _ => own.single(self, id)?,
                }
            }
            Unit::Reading(_) => {}
        }
        Ok(())
    }

    fn group(&mut self, fusion: &Fusion, members: &[Id]) -> Result<()> {
        let graph = self.graph;
        let mut map = Map::default();
        let mut known = HashMap::new();
        self.layer = graph[members[0]].layer;
        for &id in members {
            let node = &graph[id];
            if let Op::Reduce { kind, .. } = node.op {
                let shape = &graph[node.inputs[0]].shape;
                let value = self.operand(fusion, &mut map, &mut known, node.inputs[0], shape)?;
                map.reductions.push((
                    value,
                    kind,
                    self.destination(id).broadcast(shape).squeezed(),
                ));
            } else {
                let value = self.formula(fusion, &mut map, &mut known, id)?;
                if fusion.stored[id.0] {
                    map.stores.push((value, self.destination(id).squeezed()));
                }
            }
        }
        self.push(K::of_map(map));
        Ok(())
    }

    fn operand(
        &mut self,
        fusion: &Fusion,
        map: &mut Map,
        known: &mut HashMap<Id, Operand>,
        id: Id,
        shape: &[usize],
    ) -> Result<Operand> {
        let alias = fusion.alias[id.0];
        match known.get(&alias) {
            Some(&value) => Ok(value),
            None if fusion.recomputed[alias.0] => self.formula(fusion, map, known, alias),
            None => Ok(map.read(&self.view(id), shape)),
        }
    }

    fn formula(
        &mut self,
        fusion: &Fusion,
        map: &mut Map,
        known: &mut HashMap<Id, Operand>,
        id: Id,
    ) -> Result<Operand> {
        let node = &self.graph[id];
        let formula = match node.op {
            Op::Unary(kind) => Formula::Unary(kind),
            Op::Binary(kind) => Formula::Binary(kind),
            Op::Random(stream) => Formula::Random {
                stream,
                per_sample: node.shape.iter().skip(1).product(),
            },
            _ => Formula::Select,
        };
        let operands = node
            .inputs
            .iter()
            .map(|&input| self.operand(fusion, map, known, input, &node.shape))
            .collect::<Result<Vec<_>>>()?;
        let value = map.compute(formula, &operands);
        known.insert(id, value);
        Ok(value)
    }

    fn concat(&mut self, id: Id, axis: usize) {
        let (graph, node) = (self.graph, &self.graph[id]);
        let parts: Vec<_> = node.inputs.iter().map(|&part| self.view(part)).collect();
        // The parts may already lie side by side, placed there for another Concat.
        let mut joined = parts[0].clone();
        if joined.shape[axis] == 1 {
            joined.strides[axis] = parts[1].offset as isize - joined.offset as isize;
        }
        joined.shape[axis] = node.shape[axis];
        if places(graph, node, &joined)
            .iter()
            .zip(&parts)
            .all(|(place, part)| place.same_elements(part))
        {
            self.views[id.0] = Some(joined);
            return;
        }
        let whole = self.destination(id);
        for (part, place) in parts.iter().zip(places(graph, node, &whole)) {
            self.copy(part, &place);
        }
    }

    fn exchange(&mut self, id: Id) {
        let own = self.view(self.graph[id].inputs[0]);
        let sums = self.program.allocate(&own.shape);
        self.copy(&own, &sums);
        self.views[id.0] = Some(sums.clone());
        self.push(K::of_exchange(sums));
    }

    fn pad(&mut self, id: Id, amounts: &[[usize; 2]], value: f32) {
        let part = self.view(self.graph[id].inputs[0]);
        let filler = self.program.constant(value);
        let mut inside = self.destination(id);
        for (axis, &[before, after]) in amounts.iter().enumerate() {
            let size = part.shape[axis];
            for (start, count) in [(0, before), (before + size, after)]
                .into_iter()
                .filter(|&(_, count)| count > 0)
            {
                self.copy(&filler, &inside.sliced(axis, start, 1, count));
            }
            inside = inside.sliced(axis, before, 1, size);
        }
        self.copy(&part, &inside);
    }

    /// The views of a `Gather` or a `ScatterAdd`.
    pub fn gather(&mut self, id: Id, axis: usize, batch_axes: usize) -> Result<Gather> {
        let inputs = &self.graph[id].inputs;
        let shape = &self.graph[inputs[0]].shape;
        let [batch, outer, inner] = [
            &shape[..batch_axes],
            &shape[batch_axes..axis],
            &shape[axis + 1..],
        ]
        .map(|axes| axes.iter().product());
        let mut data = self.raw_view(inputs[0]);
        let by_rows = |table: &WeightSpec| {
            table.matrix_shape() == [shape[axis], inner] && data.is_contiguous()
        };
        if inputs.len() > 2 || !self.encoded_weight(&data).is_some_and(by_rows) {
            data = self.view_that(inputs[0], View::is_contiguous);
        }
        let indices = self.view_that(inputs[1], View::is_contiguous);
        let updates = inputs
            .get(2)
            .map(|&updates| self.view_that(updates, View::is_contiguous));
        let (count, out) = (indices.size() / batch, self.destination(id));
        let out_rows = if updates.is_some() {
            shape[axis]
        } else {
            count
        };
        let regrouped = |view: &View, shape: &[usize]| {
            view.reshaped(shape)
                .context("a gather's operand is not contiguous")
        };
        Ok(Gather {
            data: regrouped(&data, &[batch, outer, shape[axis], inner])?,
            indices: regrouped(&indices, &[batch, count])?,
            updates,
            out: regrouped(&out, &[batch, outer, out_rows, inner])?,
            indices_per_sample: indices.shape.iter().skip(1).product(),
        })
    }
}
