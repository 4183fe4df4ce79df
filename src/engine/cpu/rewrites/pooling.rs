//! Pooling as steps. A small maximum that stays on the image is a fused step over shifted views.

use super::kernel::{Emitter, Kernel, Pool};
use crate::engine::cpu::tuning::MOST_FUSED_TAPS;
use crate::ir::{Binary, Id, Pooling, Window};
use crate::program::{Formula, Map, View};

pub fn is_simple_maximum(kind: Pooling, window: &Window) -> bool {
    kind == Pooling::Max
        && [window.pad_before, window.pad_after] == [[0; 2]; 2]
        && window.size[0] * window.size[1] <= MOST_FUSED_TAPS
}

impl Emitter<'_> {
    pub fn pool(&mut self, id: Id, kind: Pooling, window: Window) {
        let inputs = &self.graph[id].inputs;
        let image = self.view_that(inputs[0], View::has_dense_rows);
        let gradient = inputs
            .get(1)
            .map(|&gradient| self.view_that(gradient, View::has_dense_rows));
        let out = self.destination(id);
        let is_simple = is_simple_maximum(kind, &window);
        match gradient {
            None if is_simple => self.largest(&window, &image, &out),
            Some(gradient) if is_simple && window.stride == window.size => {
                self.route_gradient(&window, &image, &gradient, &out)
            }
            _ => self.push(Kernel::Pool(Pool {
                kind,
                window,
                image,
                gradient,
                out,
            })),
        }
    }

    fn largest(&mut self, window: &Window, image: &View, out: &View) {
        let mut map = Map::default();
        let values: Vec<_> = taps(window, image, out)
            .map(|tap| map.read(&tap, &out.shape))
            .collect();
        let largest = map.combine(Binary::Max, &values);
        map.stores.push((largest, out.squeezed()));
        self.push(Kernel::Map(map));
    }

    /// Windows do not overlap, so each pixel is written once.
    fn route_gradient(&mut self, window: &Window, image: &View, gradient: &View, out: &View) {
        let (mut map, shape, zeros) = (Map::default(), &gradient.shape, self.program.constant(0.0));
        let values: Vec<_> = taps(window, image, gradient)
            .map(|tap| map.read(&tap, shape))
            .collect();
        let largest = map.combine(Binary::Max, &values);
        let (mut unclaimed, zero) = (map.read(gradient, shape), map.read(&zeros, shape));
        for (value, place) in values.into_iter().zip(taps(window, out, gradient)) {
            let hit = map.compute(Formula::Binary(Binary::Equal), &[value, largest]);
            let part = map.compute(Formula::Select, &[hit, unclaimed, zero]);
            unclaimed = map.compute(Formula::Binary(Binary::Sub), &[unclaimed, part]);
            map.stores.push((part, place.squeezed()));
        }
        self.push(Kernel::Map(map));
        for axis in [1, 2] {
            let covered = shape[axis] * window.size[axis - 1];
            if covered < out.shape[axis] {
                self.copy(
                    &zeros,
                    &out.sliced(axis, covered, 1, out.shape[axis] - covered),
                );
            }
        }
    }
}

/// In row order, the pixels under each tap of all windows.
pub fn taps<'a>(
    window: &'a Window,
    image: &'a View,
    pooled: &'a View,
) -> impl Iterator<Item = View> {
    let along = move |view: &View, axis: usize, tap: usize| {
        view.sliced(
            axis + 1,
            tap,
            window.stride[axis] as isize,
            pooled.shape[axis + 1],
        )
    };
    (0..window.size[0] * window.size[1]).map(move |tap| {
        along(
            &along(image, 0, tap / window.size[1]),
            1,
            tap % window.size[1],
        )
    })
}
