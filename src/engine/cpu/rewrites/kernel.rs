//! What a step of the CPU can be.

use crate::ir::{Pooling, Window};
use crate::program::{self, Access, Epilogue, Gather, Map, Stash, View, Work};

pub type Program = program::Program<Kernel>;
pub type Emitter<'a> = program::Emitter<'a, Kernel>;
pub type Step = program::Step<Kernel>;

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
    /// All three are contiguous. `seen` has room for a position at every index.
    FirstEqual {
        indices: View,
        seen: View,
        out: View,
    },
    /// All of an encoded weight, as floats.
    Expand {
        encoded: View,
        out: View,
    },
    Stash(Stash),
    Sweep(Box<Sweep>),
    /// Ends the run unless the value is finite.
    Check(View),
    Exchange(View),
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

    pub fn flops(&self) -> u64 {
        2 * self.gradient.size() as u64 * self.patch.size() as u64
    }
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

impl Pool {
    /// The smaller side.
    pub fn pooled(&self) -> &View {
        self.gradient.as_ref().unwrap_or(&self.out)
    }

    pub fn flops(&self) -> u64 {
        self.pooled().size() as u64 * self.window.size[0] as u64 * self.window.size[1] as u64
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    /// The pieces are independent.
    Any,
    Forwards,
    Backwards,
}

/// Steps that run once for each of `count` pieces of large tensors, or turns of a loop.
#[derive(Clone)]
pub struct Sweep {
    pub count: usize,
    pub order: Order,
    /// As in `ir::Loop`.
    pub stream_step: u32,
    pub ports: Vec<Port>,
    /// The steps of the first piece. Its first buffers are the ports'; each thread has its own of the others.
    pub body: Program,
}

/// A buffer that a sweep shares with the steps around it.
#[derive(Clone)]
pub struct Port {
    /// All that each piece touches, along its leading axis.
    pub pieces: View,
    pub writes: bool,
}

impl Work for Kernel {
    fn views(&mut self) -> Vec<(&mut View, Access)> {
        let mut views = Vec::new();
        match self {
            Kernel::Map(map) => return map.views(),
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
                views.extend([
                    (a, Access::READ),
                    (b, Access::READ),
                    (out, Access::ALIGNED_WRITE),
                ]);
                views.extend(epilogue.views());
            }
            Kernel::Pack {
                matrix: source,
                out,
            }
            | Kernel::Expand {
                encoded: source,
                out,
            } => views.extend([(source, Access::READ), (out, Access::WRITE)]),
            Kernel::PatchSums(PatchSums {
                image,
                patch,
                starts,
                gradient,
                out,
            }) => views.extend([
                (image, Access::READ),
                (patch, Access::READ),
                (starts, Access::READ),
                (gradient, Access::READ),
                (out, Access::WRITE),
            ]),
            Kernel::Pool(Pool {
                image,
                gradient,
                out,
                ..
            }) => {
                views.extend([(image, Access::READ), (out, Access::WRITE)]);
                views.extend(gradient.as_mut().map(|view| (view, Access::READ)));
            }
            Kernel::Gather(Gather {
                data,
                indices,
                updates: None,
                out,
                ..
            }) => views.extend([
                (data, Access::READ),
                (indices, Access::READ),
                (out, Access::WRITE),
            ]),
            Kernel::Gather(Gather {
                data,
                indices,
                updates: Some(updates),
                out,
                ..
            }) => {
                views.extend([
                    (data, Access::ALIGNED_READ),
                    (indices, Access::READ),
                    (updates, Access::READ),
                    (out, Access::ALIGNED_WRITE),
                ]);
            }
            Kernel::FirstEqual { indices, seen, out } => views.extend([
                (indices, Access::READ),
                (seen, Access::WRITE),
                (out, Access::WRITE),
            ]),
            Kernel::Stash(stash) => return stash.views(),
            Kernel::Sweep(sweep) => views.extend(sweep.ports.iter_mut().map(|port| {
                (
                    &mut port.pieces,
                    if port.writes {
                        Access::WRITE
                    } else {
                        Access::READ
                    },
                )
            })),
            Kernel::Check(value) => views.push((value, Access::READ)),
            Kernel::Exchange(values) => views.push((values, Access::WRITE)),
        }
        views
    }

    fn name(&self) -> &'static str {
        match self {
            Kernel::Map(map) if map.formulas.len() + map.reductions.len() > 0 => "pointwise",
            Kernel::Map(_) | Kernel::Pack { .. } | Kernel::Expand { .. } => "copy",
            Kernel::Product(_) => "product",
            Kernel::Winograd(_) => "winograd",
            Kernel::PatchSums(_) => "patch sums",
            Kernel::Pool(_) => "pool",
            Kernel::Gather(_) | Kernel::FirstEqual { .. } => "gather",
            Kernel::Stash(_) => "stash",
            Kernel::Sweep(sweep) if sweep.order == Order::Any => "sweep",
            Kernel::Sweep(_) => "loop",
            Kernel::Check(_) => "check",
            Kernel::Exchange(_) => "exchange",
        }
    }

    fn of_map(map: Map) -> Self {
        Kernel::Map(map)
    }

    fn of_stash(stash: Stash) -> Self {
        Kernel::Stash(stash)
    }

    fn of_expansion(encoded: View, out: View) -> Self {
        Kernel::Expand { encoded, out }
    }

    fn of_check(value: View) -> Self {
        Kernel::Check(value)
    }

    fn of_exchange(values: View) -> Self {
        Kernel::Exchange(values)
    }

    fn as_map(&self) -> Option<&Map> {
        match self {
            Kernel::Map(map) => Some(map),
            _ => None,
        }
    }

    fn is_check(&self) -> bool {
        matches!(self, Kernel::Check(_))
    }

    fn body(&mut self) -> Option<&mut Program> {
        match self {
            Kernel::Sweep(sweep) => Some(&mut sweep.body),
            _ => None,
        }
    }
}
