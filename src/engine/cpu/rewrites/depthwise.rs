//! Depthwise convolutions as fused steps: each tap is a shifted view, with the channels as its columns.
//!
//! The operands are those of a `Product` whose batch axis is the channels.

use super::kernel::{Emitter, Kernel};
use crate::ir::{Binary, Reduction};
use crate::program::{Epilogue, Formula, Map, Operand, View};

impl Emitter<'_> {
    /// `patches` is `[C, N, H, W, taps down, taps across, 1]`, `filter` is `[C, down, across, 1, 1]`,
    /// and `out` is `[C, N, H, W, 1]`.
    pub fn depthwise(&mut self, patches: &View, filter: &View, out: &View, epilogue: &Epilogue) {
        let out = channels_last(out);
        let mut map = Map::default();
        let mut terms = Vec::new();
        for tap in taps(filter) {
            let weights = channels_last(&at_tap(filter, 1, tap));
            let term = product(
                &mut map,
                &channels_last(&at_tap(patches, 4, tap)),
                &weights,
                &out.shape,
            );
            terms.push(term);
        }
        let sum = map.combine(Binary::Add, &terms);
        map.finish_product(sum, &epilogue.arranged(channels_last), &out);
        self.push(Kernel::Map(map));
    }

    /// `gradient` has the shape of the convolution's result, and `out` that of its filter.
    pub fn depthwise_filter_gradient(
        &mut self,
        patches: &View,
        gradient: &View,
        out: &View,
        epilogue: &Epilogue,
    ) {
        let gradient = channels_last(gradient);
        let sums = self.program.allocate(&channels_last(out).shape);
        let mut map = Map::default();
        for tap in taps(out) {
            let term = product(
                &mut map,
                &channels_last(&at_tap(patches, 4, tap)),
                &gradient,
                &gradient.shape,
            );
            map.reductions.push((
                term,
                Reduction::Sum,
                at_tap(&sums, 0, tap).broadcast(&gradient.shape).squeezed(),
            ));
        }
        self.push(Kernel::Map(map));

        let mut map = Map::default();
        let sum = map.read(&sums, &sums.shape);
        map.finish_product(sum, &epilogue.arranged(channels_last), &channels_last(out));
        self.push(Kernel::Map(map));
    }
}

fn taps(filter: &View) -> impl Iterator<Item = [usize; 2]> {
    (0..filter.shape[1]).flat_map(|down| (0..filter.shape[2]).map(move |across| [down, across]))
}

/// One index of `axis` and of the next.
fn at_tap(view: &View, axis: usize, [down, across]: [usize; 2]) -> View {
    view.sliced(axis, down, 1, 1).sliced(axis + 1, across, 1, 1)
}

/// Axes after the first four have size 1, and are dropped.
fn channels_last(view: &View) -> View {
    view.permuted(&[1, 2, 3, 0])
}

fn product(map: &mut Map, a: &View, b: &View, shape: &[usize]) -> Operand {
    let factors = [a, b].map(|view| map.read(view, shape));
    map.compute(Formula::Binary(Binary::Mul), &factors)
}
