//! Products as steps, and which kernel takes each.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, bail};

use super::emit::Emitter;
use super::fuse::Chain;
use super::{Epilogue, Kernel, LINE, Product, Program, View, Winograd};
use crate::ir::{Graph, Id, Node, Op, Window};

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

pub fn winograd_tiles(image: &[usize]) -> usize {
    image[0] * image[1].div_ceil(4) * image[2].div_ceil(4)
}

/// The step that packs a matrix, and the view that products then take for it.
pub fn pack(program: &mut Program, matrix: View) -> (Kernel, View) {
    // Rows are filled up to a whole vector, and none is longer than a line.
    let out = program.allocate(&[matrix.shape[0], matrix.shape[1].next_multiple_of(LINE)]);
    let packed = out.sliced(1, 0, 1, matrix.shape[1]);
    (Kernel::Pack { matrix, out }, packed)
}

/// The operands of a `Product`.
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
            Op::PooledFilterGrad { window, pool } => {
                self.pooled_filter_gradient(node, [window, pool], &out, &epilogue)
            }
            _ => bail!("{} is not a product", node.op.name()),
        }
        Ok(())
    }

    fn pack_once(&mut self, id: Id, matrix: View) -> View {
        if !self.packs.contains_key(&id) {
            let (packing, packed) = pack(&mut self.program, matrix);
            self.packs.insert(id, packed);
            self.push(packing);
        }
        self.packs[&id].clone()
    }

    fn winograd(&mut self, node: &Node, window: Window, out: &View, epilogue: &Epilogue) {
        let image = self.view_that(node.inputs[0], View::has_dense_rows);
        let filter_gradient = matches!(node.op, Op::ConvFilterGrad { .. });
        let mut pad_before = window.pad_before;
        let mut other = self.raw_view(node.inputs[1]);
        if filter_gradient {
            other = self.view_that(node.inputs[1], View::has_dense_rows);
        } else if matches!(node.op, Op::ConvTranspose { .. }) {
            other = other
                .sliced(0, 2, -1, 3)
                .sliced(1, 2, -1, 3)
                .permuted(&[0, 1, 3, 2]);
            pad_before = pad_before.map(|pad| 2 - pad);
        }
        let (out, epilogue) = as_one_part(out, epilogue);
        self.push(Kernel::Winograd(Winograd {
            image,
            other,
            out,
            pad_before,
            filter_gradient,
            epilogue,
        }));
    }

    pub fn contract(&mut self, factors: Factors, out: &View, epilogue: Epilogue) {
        let Factors {
            a,
            b,
            batch_axes,
            prepacked,
        } = factors;
        let row_axes = out.shape.len() - 1 - batch_axes;
        let (out, epilogue) = as_one_part(out, &epilogue);
        self.push(Kernel::Product(Product {
            a,
            b,
            out,
            batch_axes,
            row_axes,
            prepacked,
            epilogue,
        }));
    }
}

/// With the leading axis of partial sums.
fn as_one_part(out: &View, epilogue: &Epilogue) -> (View, Epilogue) {
    let part = |view: &View| view.broadcast(&[&[1], &out.shape[..]].concat());
    (part(out), epilogue.arranged(part))
}
