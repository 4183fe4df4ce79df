//! The result of compiling: steps over buffers.

use std::sync::Arc;

use super::{Map, View};
use crate::ir::{ParamRef, Pooling, Window};

#[derive(Clone, Default)]
pub struct Program {
    pub buffers: Vec<Buffer>,
    pub steps: Vec<Step>,
    /// Contiguous views into the arena.
    pub inputs: Vec<View>,
    pub outputs: Vec<View>,
    pub layers: Vec<String>,
    /// In floats, as are all sizes and offsets here.
    pub arena_size: usize,
    /// Of the graph that it was made from.
    pub nodes: usize,
}

#[derive(Clone)]
pub struct Buffer {
    pub storage: Storage,
    pub size: usize,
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
    Packed(usize),
    Const(Arc<[f32]>),
}

#[derive(Clone)]
pub struct Step {
    pub kernel: Kernel,
    pub layer: usize,
}

#[derive(Clone)]
pub enum Kernel {
    Map(Map),
    Product(Product),
    /// Copies a `[depth, columns]` matrix into the order in which `Product` reads it.
    Pack {
        matrix: View,
        out: View,
    },
    Winograd(Winograd),
    PatchSums(PatchSums),
    Pool(Pool),
    Gather(Gather),
    /// All of a packed weight, as floats.
    Expand {
        packed: View,
        out: View,
    },
    Stash(Stash),
    Sweep(Box<Sweep>),
    /// Ends the run unless the value is finite.
    Check(View),
}

/// `out[batch, row, column] = Σ a[batch, row, depth] · b[batch, depth, column]`, where batch, row and
/// depth each stand for any number of axes. Dense layers and all directions of a convolution are this.
#[derive(Clone)]
pub struct Product {
    pub a: View,
    pub b: View,
    /// Its rows are dense. It has one more leading axis, over which the depth is split.
    pub out: View,
    pub batch_axes: usize,
    pub row_axes: usize,
    /// Whether `b` comes from a `Pack`.
    pub prepacked: bool,
    pub epilogue: Epilogue,
}

/// `out = relu(±factor · sum + addend)`, with each part optional.
#[derive(Clone, Default)]
pub struct Epilogue {
    pub factor: Option<View>,
    pub negate: bool,
    /// It has the shape of `out`, and dense rows.
    pub addend: Option<View>,
    pub relu: bool,
}

impl Epilogue {
    /// For a result whose axes are changed in this way.
    pub fn arranged(&self, arrange: impl Fn(&View) -> View) -> Self {
        Self {
            addend: self.addend.as_ref().map(arrange),
            ..self.clone()
        }
    }
}

/// A 3×3 convolution of stride 1, or its filter's gradient.
#[derive(Clone)]
pub struct Winograd {
    pub image: View,
    /// The filter, or the gradient of the convolution's output.
    pub other: View,
    /// It has a leading axis as in `Product`.
    pub out: View,
    pub pad_before: [usize; 2],
    pub filter_gradient: bool,
    pub epilogue: Epilogue,
}

/// `out[filter] = Σ gradient[window, filter] · the patch at starts[window, filter]`.
#[derive(Clone)]
pub struct PatchSums {
    pub image: View,
    /// The image's first patch: `[rows, floats in a row]`.
    pub patch: View,
    /// Both are contiguous.
    pub starts: View,
    pub gradient: View,
    /// `[filters, rows, floats in a row]`, with rows filled up to a whole line.
    pub out: View,
}

impl PatchSums {
    /// It is added to the offsets in `starts`, which are then the low bits of those floats.
    pub const ORIGIN: f32 = (1 << 23) as f32;
}

/// All views have dense rows.
#[derive(Clone)]
pub struct Pool {
    pub kind: Pooling,
    pub window: Window,
    pub image: View,
    /// If given, `out` is the gradient of the image.
    pub gradient: Option<View>,
    pub out: View,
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

/// Puts a buffer away until the backward pass needs it, or brings it back.
#[derive(Clone)]
pub struct Stash {
    pub floats: View,
    /// Where FP16 values go. Without it, floats go to the swap file.
    pub halves: Option<View>,
    pub file_offset: u64,
    pub restore: bool,
}

/// Steps that run once for each of `count` independent pieces.
#[derive(Clone)]
pub struct Sweep {
    pub count: usize,
    pub ports: Vec<Port>,
    /// The steps of the first piece. Its first buffers are the ports'; each thread has its own of the others.
    pub body: Program,
}

/// A buffer that a sweep shares with the steps around it.
#[derive(Clone)]
pub struct Port {
    /// `[count, floats]`: all that each piece touches.
    pub pieces: View,
    pub writes: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Medium {
    Half,
    Disk,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Access {
    pub writes: bool,
    /// The step handles this view in lockstep with its other aligned views, so an aligned write may
    /// land on an aligned read of the same layout.
    pub aligned: bool,
}

const READ: Access = Access {
    writes: false,
    aligned: false,
};
const WRITE: Access = Access {
    writes: true,
    aligned: false,
};
const ALIGNED_READ: Access = Access {
    writes: false,
    aligned: true,
};
const ALIGNED_WRITE: Access = Access {
    writes: true,
    aligned: true,
};

impl Program {
    pub fn add_buffer(&mut self, storage: Storage, shape: &[usize]) -> View {
        self.buffers.push(Buffer {
            storage,
            size: shape.iter().product(),
        });
        View::whole(self.buffers.len() - 1, shape)
    }

    pub fn constant(&mut self, value: f32) -> View {
        self.add_buffer(Storage::Const([value].into()), &[])
    }

    /// A buffer whose place `memory::place` will choose.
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
        self.inputs.iter().for_each(|view| touch(view, 0));
        for (index, step) in self.steps.iter_mut().enumerate() {
            step.kernel
                .views()
                .iter()
                .for_each(|(view, _)| touch(view, index));
        }
        self.outputs
            .iter()
            .for_each(|view| touch(view, self.steps.len()));
        lifetimes
    }
}

impl Kernel {
    pub fn views(&mut self) -> Vec<(&mut View, Access)> {
        let mut views = Vec::new();
        match self {
            Kernel::Map(map) => {
                views.extend(map.operands.iter_mut().map(|view| (view, ALIGNED_READ)));
                views.extend(map.stores.iter_mut().map(|(_, view)| (view, ALIGNED_WRITE)));
                views.extend(map.reductions.iter_mut().map(|(_, _, view)| (view, WRITE)));
            }
            Kernel::Product(Product {
                a,
                b,
                out,
                epilogue,
                ..
            })
            | Kernel::Winograd(Winograd {
                image: a,
                other: b,
                out,
                epilogue,
                ..
            }) => {
                views.extend([(a, READ), (b, READ), (out, ALIGNED_WRITE)]);
                views.extend(epilogue.factor.as_mut().map(|view| (view, READ)));
                views.extend(epilogue.addend.as_mut().map(|view| (view, ALIGNED_READ)));
            }
            Kernel::Pack {
                matrix: source,
                out,
            }
            | Kernel::Expand {
                packed: source,
                out,
            } => views.extend([(source, READ), (out, WRITE)]),
            Kernel::PatchSums(PatchSums {
                image,
                patch,
                starts,
                gradient,
                out,
            }) => views.extend([
                (image, READ),
                (patch, READ),
                (starts, READ),
                (gradient, READ),
                (out, WRITE),
            ]),
            Kernel::Pool(Pool {
                image,
                gradient,
                out,
                ..
            }) => {
                views.extend([(image, READ), (out, WRITE)]);
                views.extend(gradient.as_mut().map(|view| (view, READ)));
            }
            Kernel::Gather(Gather {
                data,
                indices,
                updates: None,
                out,
                ..
            }) => views.extend([(data, READ), (indices, READ), (out, WRITE)]),
            Kernel::Gather(Gather {
                data,
                indices,
                updates: Some(updates),
                out,
                ..
            }) => {
                views.extend([
                    (data, ALIGNED_READ),
                    (indices, READ),
                    (updates, READ),
                    (out, ALIGNED_WRITE),
                ]);
            }
            Kernel::Stash(Stash {
                floats,
                halves,
                restore,
                ..
            }) => {
                let (float_access, half_access) = if *restore {
                    (WRITE, READ)
                } else {
                    (READ, WRITE)
                };
                views.push((floats, float_access));
                views.extend(halves.as_mut().map(|view| (view, half_access)));
            }
            Kernel::Sweep(sweep) => views.extend(
                sweep
                    .ports
                    .iter_mut()
                    .map(|port| (&mut port.pieces, if port.writes { WRITE } else { READ })),
            ),
            Kernel::Check(value) => views.push((value, READ)),
        }
        views
    }

    /// Sends every use of a buffer to the one that `target` gives for it.
    pub fn redirect(&mut self, target: &[usize]) {
        self.views()
            .into_iter()
            .for_each(|(view, _)| view.buffer = target[view.buffer]);
    }
}
