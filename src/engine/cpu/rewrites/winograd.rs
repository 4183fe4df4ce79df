//! Convolutions that are worth Winograd's method, as steps.

use super::contraction::as_one_part;
use super::kernel::{Emitter, Kernel, Winograd};
use crate::engine::cpu::tuning::{FEWEST_WINOGRAD_CHANNELS, LEAST_WINOGRAD_WORK};
use crate::ir::{Graph, Node, Op, Window};
use crate::program::{Epilogue, View};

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
        && input[3].min(output[3]) >= FEWEST_WINOGRAD_CHANNELS
        && tiles >= 4
        && tiles * 8 <= output[..3].iter().product()
        && tiles.saturating_mul(input[3]).saturating_mul(output[3]) >= LEAST_WINOGRAD_WORK
}

pub fn winograd_tiles(image: &[usize]) -> usize {
    image[0] * image[1].div_ceil(4) * image[2].div_ceil(4)
}

impl Emitter<'_> {
    pub fn winograd(&mut self, node: &Node, window: Window, out: &View, epilogue: &Epilogue) {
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
}
