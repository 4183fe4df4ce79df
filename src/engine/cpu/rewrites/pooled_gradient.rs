//! The filter's gradient of a convolution that feeds a max pool. Only one pixel of each window has a
//! gradient, so only that pixel's patch is added up.

use super::kernel::{Emitter, Kernel, PatchSums};
use super::pooling::{is_simple_maximum, taps};
use crate::engine::cpu::tuning::{COSTED_LANES, LINE, LOADING_COST, PATCH_COST};
use crate::ir::{Binary, Graph, Id, Node, Op, Window};
use crate::program::{Epilogue, Formula, Map, Storage, View};

/// The pool's window and operands, if `node` is a filter's gradient that is cheaper this way.
pub fn pooled_source(
    graph: &Graph,
    node: &Node,
    [image, gradient]: [Id; 2],
) -> Option<(Window, [Id; 2])> {
    let source = &graph[gradient];
    let (Op::ConvFilterGrad { window, groups: 1 }, &Op::PoolGrad { kind, window: pool }) =
        (&node.op, &source.op)
    else {
        return None;
    };
    let (rows, run, filters) = (node.shape[0], node.shape[1] * node.shape[2], node.shape[3]);
    let sparse = graph[source.inputs[1]].size() as u64
        * (LOADING_COST * rows * run.div_ceil(COSTED_LANES) + PATCH_COST) as u64;
    // A product with one vector of columns loads for each multiply-add too.
    let dense = (source.size() / filters) as u64
        * (rows * run * filters.div_ceil(COSTED_LANES).max(LOADING_COST)) as u64;
    (is_simple_maximum(kind, &pool)
        && window.dilation[1] == 1
        && graph[image].size() <= PatchSums::ORIGIN as usize
        && 5 * sparse < 4 * dense)
        .then(|| (pool, [source.inputs[0], source.inputs[1]]))
}

impl Emitter<'_> {
    /// The image is already padded.
    pub fn pooled_filter_gradient(
        &mut self,
        node: &Node,
        [window, pool]: [Window; 2],
        out: &View,
        epilogue: &Epilogue,
    ) {
        // Reading a whole vector past the last patch is safe in the arena.
        let image = self.owned_view(node.inputs[0]);
        let convolved = self.view_that(node.inputs[1], View::has_dense_rows);
        let gradient = self.view_that(node.inputs[2], View::is_contiguous);
        let starts = self.winning_patches([&window, &pool], &image, &convolved, &gradient);

        let [rows, columns, channels, filters] = [0, 1, 2, 3].map(|axis| out.shape[axis]);
        let run = columns * channels;
        let sums = self
            .program
            .allocate(&[filters, rows, run.next_multiple_of(LINE)]);
        let patch = image.with_axes([
            (
                rows,
                (window.dilation[0] * image.shape[2] * channels) as isize,
            ),
            (run, 1),
        ]);
        let by_tap = sums.with_axes([
            sums.axis(1),
            (columns, channels as isize),
            (channels, 1),
            sums.axis(0),
        ]);
        self.push(Kernel::PatchSums(PatchSums {
            patch,
            image,
            starts,
            gradient,
            out: sums,
        }));

        let mut map = Map::default();
        let sum = map.read(&by_tap, &out.shape);
        map.finish_product(sum, epilogue, out);
        self.push(Kernel::Map(map));
    }

    /// For each window and filter, `PatchSums::ORIGIN` plus where the patch of its first largest value starts.
    fn winning_patches(
        &mut self,
        [window, pool]: [&Window; 2],
        image: &View,
        convolved: &View,
        gradient: &View,
    ) -> View {
        let (mut map, shape) = (Map::default(), &gradient.shape);
        let distance = |[down, across]: [usize; 2]| {
            (down * window.stride[0] * image.shape[2] + across * window.stride[1]) * image.shape[3]
        };
        let values: Vec<_> = taps(pool, convolved, gradient)
            .map(|tap| map.read(&tap, shape))
            .collect();
        let largest = map.combine(Binary::Max, &values);
        let mut shift = map.read(&self.program.constant(0.0), shape);
        for (tap, value) in values.into_iter().enumerate().rev() {
            let own = self
                .program
                .constant(distance([tap / pool.size[1], tap % pool.size[1]]) as f32);
            let operands = [
                map.compute(Formula::Binary(Binary::Equal), &[value, largest]),
                map.read(&own, shape),
                shift,
            ];
            shift = map.compute(Formula::Select, &operands);
        }
        let corner = |index: usize| {
            let (row, column) = (index / shape[2], index % shape[2]);
            let sample = row / shape[1] * image.size() / shape[0];
            PatchSums::ORIGIN
                + (sample + distance([row % shape[1] * pool.stride[0], column * pool.stride[1]]))
                    as f32
        };
        let corners = Storage::Const((0..gradient.size() / shape[3]).map(corner).collect());
        let corners = map.read(
            &self
                .program
                .add_buffer(corners, &[shape[0], shape[1], shape[2], 1]),
            shape,
        );
        let (start, starts) = (
            map.combine(Binary::Add, &[corners, shift]),
            self.program.allocate(shape),
        );
        map.stores.push((start, starts.squeezed()));
        self.push(Kernel::Map(map));
        starts
    }
}
