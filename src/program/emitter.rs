//! The program so far, and where in it each node's value is.

use super::map::{Epilogue, Map};
use super::placement::{homes, places};
use super::steps::{Program, Step, Storage, Work};
use super::view::View;
use crate::graph::Chain;
use crate::ir::{Element, Graph, Id, Op};
use crate::weights::WeightSpec;

pub struct Emitter<'a, K> {
    pub graph: &'a Graph,
    pub weights: &'a [WeightSpec],
    pub program: Program<K>,
    pub homes: Vec<Option<View>>,
    pub views: Vec<Option<View>>,
    pub layer: usize,
}

impl<'a, K: Work> Emitter<'a, K> {
    /// It goes on with `program`, and computes the `wanted` nodes in those places if it can.
    pub fn new(
        graph: &'a Graph,
        weights: &'a [WeightSpec],
        mut program: Program<K>,
        wanted: &[(Id, View)],
    ) -> Self {
        Self {
            graph,
            weights,
            homes: homes(graph, &mut program, wanted),
            program,
            views: vec![None; graph.nodes.len()],
            layer: 0,
        }
    }

    pub fn push(&mut self, kernel: K) {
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

    /// Where a value is, even if that is in an encoded weight.
    pub fn raw_view(&mut self, id: Id) -> View {
        let mut chain = vec![id];
        while let Some(&last) = chain
            .last()
            .filter(|&&last| self.views[last.0].is_none() && !self.graph[last].op.is_source())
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
                    self.copy(&view, &places(self.graph, node, &whole)[0]);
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
            Op::Param(param) if self.weights[param.weight].is_encoded() => {
                Storage::Encoded(param.weight)
            }
            &Op::Param(param) => Storage::Param(param),
            Op::Const(values) if node.element == Element::Integer => {
                let bits = values.0.iter().map(|&value| bytemuck::cast(value as i32));
                Storage::Const(bits.collect())
            }
            Op::Const(values) => Storage::Const(values.0.clone()),
            _ => Storage::Arena { offset: 0 },
        };
        let view = self.program.add_buffer(storage, &node.shape);
        self.views[id.0] = Some(view.clone());
        view
    }

    pub fn encoded_weight(&self, view: &View) -> Option<&WeightSpec> {
        match self.program.buffers[view.buffer].storage {
            Storage::Encoded(weight) => Some(&self.weights[weight]),
            _ => None,
        }
    }

    pub fn as_floats(&mut self, view: View) -> View {
        let Some(shape) = self.encoded_weight(&view).map(WeightSpec::matrix_shape) else {
            return view;
        };
        let out = self.program.allocate(&shape);
        let expanded = View {
            buffer: out.buffer,
            ..view
        };
        self.push(K::of_expansion(View::whole(view.buffer, &shape), out));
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

    pub fn epilogue(&mut self, chain: &Chain) -> Epilogue {
        let shape = &self.graph[chain.product].shape;
        Epilogue {
            factor: chain.factor.map(|factor| self.view(factor).squeezed()),
            negate: chain.negate,
            addend: chain.addend.map(|addend| {
                self.view_that(addend, View::has_dense_rows)
                    .broadcast(shape)
            }),
            relu: chain.relu,
        }
    }

    pub fn result_view(&mut self, id: Id) -> View {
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
            self.push(K::of_map(Map::copy(&from, to)));
        }
    }
}
