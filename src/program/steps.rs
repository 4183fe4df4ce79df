//! The result of compiling: steps over buffers.

use std::sync::Arc;

use super::map::Map;
use super::view::{Access, View};
use crate::ir::{Knob, ParamRef, Scoring};

#[derive(Clone)]
pub struct Program<K> {
    pub buffers: Vec<Buffer>,
    pub steps: Vec<Step<K>>,
    pub ends: Ends,
    /// In floats, as are all sizes and offsets here. An integer takes the room of one.
    pub arena_size: usize,
}

/// What a program is given and what it gives, as contiguous views into the arena.
#[derive(Clone, Default)]
pub struct Ends {
    pub inputs: Vec<View>,
    pub knobs: Vec<(Knob, View)>,
    pub scoring: Scoring<View>,
    pub outputs: Vec<View>,
}

impl Ends {
    pub fn given(&self) -> impl Iterator<Item = &View> {
        self.inputs
            .iter()
            .chain(self.knobs.iter().map(|(_, view)| view))
    }

    pub fn readings(&self) -> impl Iterator<Item = &View> {
        self.scoring.iter().chain(&self.outputs)
    }
}

#[derive(Clone)]
pub struct Buffer {
    pub storage: Storage,
    pub size: usize,
    /// It holds integers, what they are computed from, or packed words, none of which may be rounded.
    pub is_exact: bool,
}

impl Buffer {
    /// The one value of a view of it, if that is known already.
    pub fn literal(&self, view: &View) -> Option<f32> {
        match &self.storage {
            Storage::Const(values) if view.is_uniform() => Some(values[view.offset]),
            _ => None,
        }
    }
}

#[derive(Clone, PartialEq)]
pub enum Storage {
    Arena {
        offset: usize,
    },
    Param(ParamRef),
    /// A weight of a type other than FP32, which kernels expand as they go.
    Encoded(usize),
    Const(Arc<[f32]>),
    /// For the body of a loop, a buffer of the steps around it.
    Outside,
}

#[derive(Clone)]
pub struct Step<K> {
    pub kernel: K,
    pub layer: usize,
}

impl<K: Work> Step<K> {
    pub fn set_layer(&mut self, layer: usize) {
        self.layer = layer;
        let inner = self
            .kernel
            .body()
            .into_iter()
            .flat_map(|body| &mut body.steps);
        inner.for_each(|step| step.set_layer(layer));
    }
}

/// What the passes here must know of an engine's kernels.
pub trait Work: Sized {
    fn views(&mut self) -> Vec<(&mut View, Access)>;
    fn name(&self) -> &'static str;
    fn of_map(map: Map) -> Self;
    fn of_stash(stash: Stash) -> Self;
    /// Writes all of an encoded weight as floats.
    fn of_expansion(encoded: View, out: View) -> Self;
    /// Lets no weight change unless the value is finite.
    fn of_check(value: View) -> Self;
    /// Adds those of the other ranks to these contiguous values.
    fn of_exchange(values: View) -> Self;
    fn as_map(&self) -> Option<&Map>;
    /// Whether it may end the run, before any later step has changed a weight.
    fn is_check(&self) -> bool;
    /// The steps that it repeats, if it has any.
    fn body(&mut self) -> Option<&mut Program<Self>>;

    /// Sends every use of a buffer to the one that `target` gives for it.
    fn redirect(&mut self, target: &[usize]) {
        for (view, _) in self.views() {
            view.buffer = target[view.buffer];
        }
    }
}

/// Contiguous views: `data` is `[batch, outer, limit, inner]`, `indices` is `[batch, count]`, and the
/// picked rows are `[batch, outer, count, inner]`.
#[derive(Clone)]
pub struct Gather {
    pub data: View,
    pub indices: View,
    /// If given, `out` is `data` with these added to the picked rows; else it is those rows.
    pub updates: Option<View>,
    pub out: View,
    pub indices_per_sample: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Medium {
    Half,
    /// Bfloat16, for buffers of at least this size.
    Brain(usize),
    Disk,
}

/// Puts a buffer away until the backward pass needs it, or brings it back.
#[derive(Clone)]
pub struct Stash {
    pub floats: View,
    /// Where 16-bit values go. Without it, floats go to the swap file.
    pub halves: Option<View>,
    pub medium: Medium,
    pub file_offset: u64,
    pub restore: bool,
}

impl Stash {
    pub fn views(&mut self) -> Vec<(&mut View, Access)> {
        let mut views = vec![(&mut self.floats, Access::new(self.restore, false))];
        let of_halves = Access::new(!self.restore, false);
        views.extend(self.halves.as_mut().map(|view| (view, of_halves)));
        views
    }
}

impl<K: Work> Program<K> {
    pub fn new() -> Self {
        Self {
            buffers: Vec::new(),
            steps: Vec::new(),
            ends: Ends::default(),
            arena_size: 0,
        }
    }

    pub fn add_buffer(&mut self, storage: Storage, shape: &[usize]) -> View {
        self.buffers.push(Buffer {
            storage,
            size: shape.iter().product(),
            is_exact: false,
        });
        View::whole(self.buffers.len() - 1, shape)
    }

    pub fn constant(&mut self, value: f32) -> View {
        self.add_buffer(Storage::Const([value].into()), &[])
    }

    /// A buffer whose place `place` will choose.
    pub fn allocate(&mut self, shape: &[usize]) -> View {
        self.add_buffer(Storage::Arena { offset: 0 }, shape)
    }

    pub fn in_arena(&self, buffer: usize) -> bool {
        matches!(self.buffers[buffer].storage, Storage::Arena { .. })
    }

    /// For each buffer that is used, the first and last step that needs it.
    pub fn lifetimes(&mut self) -> Vec<Option<[usize; 2]>> {
        let mut lifetimes = vec![None; self.buffers.len()];
        let mut touch =
            |view: &View, step: usize| lifetimes[view.buffer].get_or_insert([step, step])[1] = step;
        self.ends.given().for_each(|view| touch(view, 0));
        for (index, step) in self.steps.iter_mut().enumerate() {
            step.kernel
                .views()
                .iter()
                .for_each(|(view, _)| touch(view, index));
        }
        self.ends
            .readings()
            .for_each(|view| touch(view, self.steps.len()));
        lifetimes
    }
}
