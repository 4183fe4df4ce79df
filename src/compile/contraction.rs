//! Matrix products and convolutions as `Product` steps. A convolution's patches are a view of its
//! input, so they are read in place.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, bail};

use super::depthwise::MOST_DEPTHWISE_TAPS;
use super::emit::Emitter;
use super::fuse::Chain;
use super::{Epilogue, Formula, Kernel, Map, Product, View, Winograd};
use crate::ir::{Binary, Graph, Id, Node, Op, Window};

/// A packed matrix has room for its columns rounded up to this, the widest panel of any kernel.
const WIDEST_PANEL: usize = 64;
const MAX_DEPTH_PARTS: usize = 8;

/// The matrices that enough products read to be worth packing once.
pub fn shared_matrices(graph: &Graph) -> HashSet<Id> {
    let mut readers = HashMap::new();
    for node in graph
        .nodes
        .iter()
        .filter(|node| node.op == Op::MatMul && graph[node.inputs[1]].shape.len() == 2)
    {
        *readers.entry(node.inputs[1]).or_insert(0) += 1;
    }
    readers
        .into_iter()
        .filter(|&(_, count)| count > 2)
        .map(|(id, _)| id)
        .collect()
}

/// Winograd's method needs a quarter of the multiplications, but its transforms pay only with
/// enough channels and tiles, and its 4×4 tiles must not hang far over the image.
pub fn suits_winograd(graph: &Graph, node: &Node) -> bool {
    let operand = |index: usize| &graph[node.inputs[index]].shape;
    let (window, input, output) = match &node.op {
        Op::Conv { window, groups: 1 } | Op::ConvTranspose { window, groups: 1 } => {
            (window, operand(0), &node.shape)
        }
        Op::ConvFilterGrad { window, groups: 1 } => (window, operand(0), operand(1)),
        _ => return false,
    };
    let tiles = winograd_tiles(output);
    (window.size, window.stride, window.dilation) == ([3, 3], [1, 1], [1, 1])
        && window.pad_before.iter().all(|&pad| pad <= 2)
        && input[3].min(output[3]) >= 8
        && tiles >= 4
        && tiles * 8 <= output[..3].iter().product()
        && tiles.saturating_mul(input[3]).saturating_mul(output[3]) >= 1 << 15
}

fn winograd_tiles(image: &[usize]) -> usize {
    image[0] * image[1].div_ceil(4) * image[2].div_ceil(4)
}

/// The operands of a `Product`, before its depth is split.
struct Factors {
    a: View,
    b: View,
    batch_axes: usize,
    prepacked: bool,
}

impl Emitter<'_> {
    pub fn product(&mut self, chain: &Chain, shared_matrices: &HashSet<Id>) -> Result<()> {
        let node = &self.graph[chain.product];
        let (first, second) = (node.inputs[0], node.inputs[1]);
        self.layer = node.layer;
        let epilogue = Epilogue {
            factor: chain.factor.map(|factor| self.view(factor).squeezed()),
            negate: chain.negate,
            addend: chain.addend.map(|addend| {
                self.view_that(addend, View::has_dense_rows)
                    .broadcast(&node.shape)
            }),
            relu: chain.relu,
        };
        let out = self.destination(chain.result);
        match node.op {
            Op::MatMul => {
                let (a, mut b) = (self.view(first), self.raw_view(second));
                let prepacked =
                    shared_matrices.contains(&second) && self.packed_weight(&b).is_none();
                if prepacked {
                    b = self.pack_once(second, b);
                }
                let factors = Factors {
                    batch_axes: b.shape.len() - 2,
                    a,
                    b,
                    prepacked,
                };
                self.contract(factors, &out, epilogue);
            }
            Op::Conv { window, .. }
            | Op::ConvTranspose { window, .. }
            | Op::ConvFilterGrad { window, .. }
                if suits_winograd(self.graph, node) =>
            {
                self.winograd(node, window, &out, &epilogue);
            }
            Op::Conv { window, groups }
            | Op::ConvTranspose { window, groups }
            | Op::ConvFilterGrad { window, groups } => {
                self.convolve(node, window, groups, &out, &epilogue);
            }
            _ => bail!("{} is not a product", node.op.name()),
        }
        Ok(())
    }

    fn pack_once(&mut self, id: Id, matrix: View) -> View {
        if !self.packs.contains_key(&id) {
            let out = self.program.allocate(&[
                matrix.shape[0],
                matrix.shape[1].next_multiple_of(WIDEST_PANEL),
            ]);
            self.packs.insert(id, out.sliced(1, 0, 1, matrix.shape[1]));
            self.push(Kernel::Pack { matrix, out });
        }
        self.packs[&id].clone()
    }

    /// The input is already padded. Groups are the batch axis.
    fn convolve(
        &mut self,
        node: &Node,
        window: Window,
        groups: usize,
        out: &View,
        epilogue: &Epilogue,
    ) {
        let filter_gradient = matches!(node.op, Op::ConvFilterGrad { .. });
        let filter = if filter_gradient {
            node
        } else {
            &self.graph[node.inputs[1]]
        };
        let depthwise = groups > 1
            && filter.shape[2..] == [1, groups]
            && window.size[0] * window.size[1] <= MOST_DEPTHWISE_TAPS;
        let other = if depthwise {
            self.view(node.inputs[1])
        } else {
            self.raw_view(node.inputs[1])
        };
        let (image, other) = (
            grouped(&self.view(node.inputs[0]), groups),
            grouped(&other, groups),
        );
        let contract = |emitter: &mut Self, a: View, b: View, arrange: &dyn Fn(&View) -> View| {
            let (out, epilogue) = (
                arrange(out),
                Epilogue {
                    addend: epilogue.addend.as_ref().map(arrange),
                    ..epilogue.clone()
                },
            );
            match (depthwise, filter_gradient) {
                (true, false) => emitter.depthwise(&a, &b, &out, &epilogue),
                (true, true) => emitter.depthwise_filter_gradient(&a, &b, &out, &epilogue),
                _ => emitter.contract(
                    Factors {
                        a,
                        b,
                        batch_axes: 1,
                        prepacked: false,
                    },
                    &out,
                    epilogue,
                ),
            }
        };
        let in_groups = |view: &View| grouped(view, groups);
        let forward_axes = |axis: usize, outputs: usize| {
            [
                (outputs, window.stride[axis] as isize),
                (window.size[axis], window.dilation[axis] as isize),
            ]
        };
        match node.op {
            Op::Conv { .. } => {
                let a = patches(
                    &image,
                    [0, 1].map(|axis| forward_axes(axis, out.shape[axis + 1])),
                );
                contract(self, a, other, &in_groups);
            }
            Op::ConvFilterGrad { .. } => {
                let a = patches(
                    &image,
                    [0, 1].map(|axis| forward_axes(axis, other.shape[axis + 2])),
                );
                contract(self, a.permuted(&[0, 4, 5, 6, 1, 2, 3]), other, &in_groups);
            }
            _ => {
                let filter = other.permuted(&[0, 1, 2, 4, 3]);
                let [rows, columns] =
                    [0, 1].map(|axis| Phase::all(&window, axis, out.shape[axis + 1]));
                // Outputs that no tap reaches are an empty sum; one step gives that to all of them.
                if rows.len() * columns.len()
                    < (0..2)
                        .map(|axis| window.stride[axis].min(out.shape[axis + 1]))
                        .product()
                {
                    let nothing =
                        patches(&image, [1, 2].map(|axis| [(out.shape[axis], 0), (0, 0)]));
                    let no_taps = filter.sliced(1, 0, 1, 0);
                    contract(self, nothing, no_taps, &in_groups);
                }
                for phases in rows
                    .iter()
                    .flat_map(|row| columns.iter().map(move |column| [row, column]))
                {
                    let (mut origin, mut taps) = (image.clone(), filter.clone());
                    for (axis, phase) in phases.iter().enumerate() {
                        origin = origin.sliced(axis + 2, phase.first_input, 1, 1);
                        taps = taps.sliced(
                            axis + 1,
                            phase.first_tap,
                            phase.tap_step as isize,
                            phase.taps,
                        );
                    }
                    let a = patches(
                        &origin,
                        phases.map(|phase| {
                            [
                                (phase.outputs, 1),
                                (phase.taps, -(phase.input_step as isize)),
                            ]
                        }),
                    );
                    let outputs = |view: View, axis: usize| {
                        view.sliced(
                            axis + 2,
                            phases[axis].first_output,
                            window.stride[axis] as isize,
                            phases[axis].outputs,
                        )
                    };
                    contract(self, a, taps, &|view| (0..2).fold(in_groups(view), outputs));
                }
            }
        }
    }

    fn winograd(&mut self, node: &Node, window: Window, out: &View, epilogue: &Epilogue) {
        let image = self.view_that(node.inputs[0], View::has_dense_rows);
        let filter_gradient = matches!(node.op, Op::ConvFilterGrad { .. });
        let (mut pad_before, mut parts) = (window.pad_before, 1);
        let mut other = self.raw_view(node.inputs[1]);
        if filter_gradient {
            other = self.view_that(node.inputs[1], View::has_dense_rows);
            let blocks = out.shape[2].div_ceil(64) * out.shape[3].div_ceil(64);
            parts = (MAX_DEPTH_PARTS / blocks)
                .min(winograd_tiles(&other.shape) / 64)
                .max(1);
        } else if matches!(node.op, Op::ConvTranspose { .. }) {
            other = other
                .sliced(0, 2, -1, 3)
                .sliced(1, 2, -1, 3)
                .permuted(&[0, 1, 3, 2]);
            pad_before = pad_before.map(|pad| 2 - pad);
        }
        self.in_parts(parts, out, epilogue.clone(), |out, epilogue| {
            Kernel::Winograd(Winograd {
                image,
                other,
                out,
                pad_before,
                filter_gradient,
                epilogue,
            })
        });
    }

    fn contract(&mut self, factors: Factors, out: &View, epilogue: Epilogue) {
        let Factors {
            a,
            b,
            batch_axes,
            prepacked,
        } = factors;
        let row_axes = out.shape.len() - 1 - batch_axes;
        let parts = if prepacked {
            1
        } else {
            depth_parts(&b, out, batch_axes)
        };
        self.in_parts(parts, out, epilogue, |out, epilogue| {
            Kernel::Product(Product {
                a,
                b,
                out,
                batch_axes,
                row_axes,
                prepacked,
                epilogue,
            })
        });
    }

    /// Emits a kernel that writes `parts` partial sums, and whatever it takes to finish them in `out`.
    fn in_parts(
        &mut self,
        parts: usize,
        out: &View,
        mut epilogue: Epilogue,
        kernel: impl FnOnce(View, Epilogue) -> Kernel,
    ) {
        let shape = [&[parts], &out.shape[..]].concat();
        if parts == 1 {
            epilogue.addend = epilogue.addend.map(|addend| addend.broadcast(&shape));
            return self.push(kernel(out.broadcast(&shape), epilogue));
        }
        let partial = self.program.allocate(&shape);
        self.push(kernel(partial.clone(), Epilogue::default()));

        let (mut map, shape_of_one) = (Map::default(), [&[1], &out.shape[..]].concat());
        let mut sum = map.read(&partial.sliced(0, 0, 1, 1), &shape_of_one);
        for part in 1..parts {
            let next = map.read(&partial.sliced(0, part, 1, 1), &shape_of_one);
            sum = map.compute(Formula::Binary(Binary::Add), &[sum, next]);
        }
        map.finish_product(sum, &epilogue, out);
        self.push(Kernel::Map(map));
    }
}

/// Into how many partial sums a product's depth is cut. It depends on shapes alone, so that the bits
/// do not depend on the threads.
fn depth_parts(b: &View, out: &View, batch_axes: usize) -> usize {
    let depth: usize = b.shape[batch_axes..b.shape.len() - 1].iter().product();
    if out.size() <= 1 << 15 && depth >= 2048 {
        // A small result of a long sum leaves threads nothing else to share.
        return 1 << (depth / 1024).min(MAX_DEPTH_PARTS).ilog2();
    }
    // Each half of a large `b` then stays with the core that also updates it.
    let b_dominates = b.has_dense_rows() && b.size() >= (4 * out.size()).max(1 << 16);
    if b_dominates && out.size() <= 1 << 17 {
        2
    } else {
        1
    }
}

/// `[a, b, c, channels]` as `[groups, a, b, c, channels / groups]`.
fn grouped(view: &View, groups: usize) -> View {
    let (channels, stride) = view.axis(3);
    let each = channels / groups;
    view.with_axes([
        (groups, each as isize * stride),
        view.axis(0),
        view.axis(1),
        view.axis(2),
        (each, stride),
    ])
}

/// `[groups, N, H, W, C]` as `[groups, N, rows, columns, row taps, column taps, C]`. For height and
/// for width, `steps` has the count and the step of the outputs, then those of the taps.
fn patches(image: &View, steps: [[(usize, isize); 2]; 2]) -> View {
    let along = |axis: usize, which: usize| {
        (
            steps[axis][which].0,
            steps[axis][which].1 * image.strides[axis + 2],
        )
    };
    image.with_axes([
        image.axis(0),
        image.axis(1),
        along(0, 0),
        along(1, 0),
        along(0, 1),
        along(1, 1),
        image.axis(4),
    ])
}

/// Along one axis, the outputs of a transposed convolution that lie a whole number of strides
/// apart. They share their taps, so they are an ordinary convolution with no wasted zeros.
struct Phase {
    first_output: usize,
    outputs: usize,
    first_tap: usize,
    tap_step: usize,
    taps: usize,
    /// What the first tap of the first output reads; each further tap reads `input_step` earlier.
    first_input: usize,
    input_step: usize,
}

impl Phase {
    /// Those that have any tap.
    fn all(window: &Window, axis: usize, size: usize) -> Vec<Phase> {
        let (stride, dilation) = (window.stride[axis], window.dilation[axis]);
        let tap_step = (1..stride)
            .find(|step| (step * dilation).is_multiple_of(stride))
            .unwrap_or(stride);
        let phase = |first_output: usize| {
            let position = first_output + window.pad_before[axis];
            let first_tap =
                (0..window.size[axis]).find(|tap| tap * dilation % stride == position % stride)?;
            Some(Phase {
                first_output,
                outputs: (size - first_output).div_ceil(stride),
                first_tap,
                tap_step,
                taps: (window.size[axis] - first_tap).div_ceil(tap_step),
                first_input: (position - first_tap * dilation) / stride,
                input_step: tap_step * dilation / stride,
            })
        };
        (0..stride.min(size)).filter_map(phase).collect()
    }
}
