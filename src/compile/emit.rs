//! Turns fused nodes into steps over views.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};

use super::fuse::{self, Fusion, Unit, is_source};
use super::program::Step;
use super::{Formula, Gather, Kernel, Map, Operand, Program, Storage, View, in_place, placement};
use crate::ir::{Graph, Id, Op};
use crate::weights::WeightSpec;

/// With `checked`, the program stops at an output that is not finite.
pub fn emit(graph: &Graph, weights: &[WeightSpec], checked: bool) -> Result<Program> {
    let fusion = fuse::fuse(graph);
    let mut program = Program {
        layers: graph.layers.clone(),
        ..Program::default()
    };
    let homes = placement::homes(graph, &mut program);
    let views = vec![None; graph.nodes.len()];
    let mut emitter = Emitter {
        graph,
        fusion: &fusion,
        weights,
        program,
        homes,
        views,
        packs: HashMap::new(),
        layer: 0,
    };
    emitter.program.inputs = graph
        .inputs()
        .into_iter()
        .map(|id| emitter.raw_view(id))
        .collect();
    let mut outputs = Vec::new();
    let shared_matrices = super::contraction::shared_matrices(graph);
    for unit in &fusion.units {
        match *unit {
            Unit::Group(ref members) => emitter.group(members)?,
            Unit::Product(ref chain) => emitter.product(chain, &shared_matrices)?,
            Unit::Single(id) => emitter.single(id)?,
            Unit::Output(index) => {
                let view = emitter.result_view(graph.outputs[index]);
                if checked {
                    emitter.push(Kernel::Check(view.clone()));
                }
                outputs.push((index, view));
            }
        }
    }
    outputs.sort_by_key(|&(index, _)| index);
    let updates = graph
        .updates
        .iter()
        .map(|&(param, id)| (param, emitter.result_view(id)))
        .collect();
    let mut program = emitter.program;
    program.nodes = graph.nodes.len();
    program.outputs = outputs.into_iter().map(|(_, view)| view).collect();
    in_place::apply_updates(&mut program, updates);
    Ok(program)
}

pub struct Emitter<'a> {
    pub graph: &'a Graph,
    fusion: &'a Fusion,
    weights: &'a [WeightSpec],
    pub program: Program,
    homes: Vec<Option<View>>,
    views: Vec<Option<View>>,
    /// The packed copies of matrices that many products share.
    pub packs: HashMap<Id, View>,
    pub layer: usize,
}

impl Emitter<'_> {
    pub fn push(&mut self, kernel: Kernel) {
        self.program.steps.push(Step {
            kernel,
            layer: self.layer,
        });
    }

    /// Where the step that computes `id` is to write.
    pub fn destination(&mut self, id: Id) -> View {
        let view = self.homes[id.0]
            .take()
            .unwrap_or_else(|| self.program.allocate(&self.graph[id].shape));
        self.views[id.0] = Some(view.clone());
        view
    }

    /// Where a value is, even if that is in a packed weight.
    pub fn raw_view(&mut self, id: Id) -> View {
        let mut chain = vec![id];
        while let Some(&last) = chain
            .last()
            .filter(|&&last| self.views[last.0].is_none() && !is_source(&self.graph[last].op))
        {
            chain.push(self.graph[last].inputs[0]);
        }
        let first = chain.pop().unwrap_or(id);
        let mut view = self.views[first.0]
            .clone()
            .unwrap_or_else(|| self.source(first));
        for id in chain.into_iter().rev() {
            let node = &self.graph[id];
            view = match &node.op {
                Op::Transpose(axes) => view.permuted(axes),
                Op::Broadcast => view.broadcast(&node.shape),
                &Op::Slice { axis, start, step } => {
                    view.sliced(axis, start, step as isize, node.shape[axis])
                }
                _ => view.reshaped(&node.shape).unwrap_or_else(|| {
                    let whole = self.destination(id);
                    self.copy(&view, &placement::places(self.graph, node, &whole)[0]);
                    whole
                }),
            };
            self.views[id.0] = Some(view.clone());
        }
        view
    }

    fn source(&mut self, id: Id) -> View {
        let node = &self.graph[id];
        let storage = match &node.op {
            Op::Param(param) if self.weights[param.weight].is_packed() => {
                Storage::Packed(param.weight)
            }
            &Op::Param(param) => Storage::Param(param),
            Op::Const(values) => Storage::Const(values.0.clone()),
            _ => Storage::Arena { offset: 0 },
        };
        let view = self.program.add_buffer(storage, &node.shape);
        self.views[id.0] = Some(view.clone());
        view
    }

    pub fn packed_weight(&self, view: &View) -> Option<&WeightSpec> {
        match self.program.buffers[view.buffer].storage {
            Storage::Packed(weight) => Some(&self.weights[weight]),
            _ => None,
        }
    }

    pub fn as_floats(&mut self, view: View) -> View {
        let Some(shape) = self.packed_weight(&view).map(WeightSpec::matrix_shape) else {
            return view;
        };
        let out = self.program.allocate(&shape);
        let expanded = View {
            buffer: out.buffer,
            ..view
        };
        self.push(Kernel::Expand {
            packed: View::whole(view.buffer, &shape),
            out,
        });
        expanded
    }

    pub fn view(&mut self, id: Id) -> View {
        let view = self.raw_view(id);
        self.as_floats(view)
    }

    /// The value's view if that is `usable`, else a contiguous copy.
    pub fn view_that(&mut self, id: Id, usable: impl Fn(&View) -> bool) -> View {
        let view = self.view(id);
        if usable(&view) {
            return view;
        }
        let copy = self.program.allocate(&view.shape);
        self.copy(&view, &copy);
        copy
    }

    fn result_view(&mut self, id: Id) -> View {
        self.layer = self.graph[id].layer;
        self.owned_view(id)
    }

    /// Contiguous and in the arena, where no update can change it.
    pub fn owned_view(&mut self, id: Id) -> View {
        let buffer = self.raw_view(id).buffer;
        let in_arena = self.program.in_arena(buffer);
        self.view_that(id, |view| in_arena && view.is_contiguous())
    }

    pub fn copy(&mut self, from: &View, to: &View) {
        if !from.same_elements(to) {
            let from = self.as_floats(from.clone());
            self.push(Kernel::Map(Map::copy(&from, to)));
        }
    }

    fn group(&mut self, members: &[Id]) -> Result<()> {
        let graph = self.graph;
        let mut map = Map::default();
        let mut known = HashMap::new();
        self.layer = graph[members[0]].layer;
        for &id in members {
            let node = &graph[id];
            if let Op::Reduce { kind, .. } = node.op {
                let shape = &graph[node.inputs[0]].shape;
                let value = self.operand(&mut map, &mut known, node.inputs[0], shape)?;
                map.reductions.push((
                    value,
                    kind,
                    self.destination(id).broadcast(shape).squeezed(),
                ));
            } else {
                let value = self.formula(&mut map, &mut known, id)?;
                if self.fusion.stored[id.0] {
                    map.stores.push((value, self.destination(id).squeezed()));
                }
            }
        }
        self.push(Kernel::Map(map));
        Ok(())
    }

    fn operand(
        &mut self,
        map: &mut Map,
        known: &mut HashMap<Id, Operand>,
        id: Id,
        shape: &[usize],
    ) -> Result<Operand> {
        let alias = self.fusion.alias[id.0];
        match known.get(&alias) {
            Some(&value) => Ok(value),
            None if self.fusion.recomputed[alias.0] => self.formula(map, known, alias),
            None => Ok(map.read(&self.view(id), shape)),
        }
    }

    fn formula(
        &mut self,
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
            .map(|&input| self.operand(map, known, input, &node.shape))
            .collect::<Result<Vec<_>>>()?;
        let value = map.compute(formula, &operands);
        known.insert(id, value);
        Ok(value)
    }

    fn single(&mut self, id: Id) -> Result<()> {
        let node = &self.graph[id];
        self.layer = node.layer;
        match node.op {
            Op::Concat { axis } => self.concat(id, axis),
            Op::Pad { ref amounts, value } => self.pad(id, amounts, value.0),
            Op::Gather { axis, batch_axes } | Op::ScatterAdd { axis, batch_axes } => {
                self.gather(id, axis, batch_axes)?
            }
            Op::Pool { kind, window } | Op::PoolGrad { kind, window } => {
                self.pool(id, kind, window)
            }
            _ => bail!("there is no kernel for {}", node.op.name()),
        }
        Ok(())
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
        if placement::places(graph, node, &joined)
            .iter()
            .zip(&parts)
            .all(|(place, part)| place.same_elements(part))
        {
            self.views[id.0] = Some(joined);
            return;
        }
        let whole = self.destination(id);
        for (part, place) in parts.iter().zip(placement::places(graph, node, &whole)) {
            self.copy(part, &place);
        }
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

    fn gather(&mut self, id: Id, axis: usize, batch_axes: usize) -> Result<()> {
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
        if inputs.len() > 2 || !self.packed_weight(&data).is_some_and(by_rows) {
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
        self.push(Kernel::Gather(Gather {
            data: regrouped(&data, &[batch, outer, shape[axis], inner])?,
            indices: regrouped(&indices, &[batch, count])?,
            updates,
            out: regrouped(&out, &[batch, outer, out_rows, inner])?,
            indices_per_sample: indices.shape.iter().skip(1).product(),
        }));
        Ok(())
    }
}
