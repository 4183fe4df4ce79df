//! Products as steps: which kernel takes each, and how a long sum is cut into parts.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, bail};

use super::emit::Emitter;
use super::fuse::Chain;
use super::{Epilogue, Kernel, LINE, Map, Product, View, Winograd};
use crate::ir::{Binary, Graph, Id, Node, Op, Window};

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
pub struct Factors {
    pub a: View,
    pub b: View,
    pub batch_axes: usize,
    pub prepacked: bool,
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
                self.convolve(node, window, groups, &out, epilogue);
            }
            _ => bail!("{} is not a product", node.op.name()),
        }
        Ok(())
    }

    fn pack_once(&mut self, id: Id, matrix: View) -> View {
        if !self.packs.contains_key(&id) {
            // Rows are filled up to a whole vector, and none is longer than a line.
            let out = self
                .program
                .allocate(&[matrix.shape[0], matrix.shape[1].next_multiple_of(LINE)]);
            self.packs.insert(id, out.sliced(1, 0, 1, matrix.shape[1]));
            self.push(Kernel::Pack { matrix, out });
        }
        self.packs[&id].clone()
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

    pub fn contract(&mut self, factors: Factors, out: &View, epilogue: Epilogue) {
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
        let sums: Vec<_> = (0..parts)
            .map(|part| map.read(&partial.sliced(0, part, 1, 1), &shape_of_one))
            .collect();
        let sum = map.combine(Binary::Add, &sums);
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
