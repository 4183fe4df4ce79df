//! Cuts a box of indices into tiles of at most two shapes, so that two routines serve them all.

use super::offsets::Offsets;
use crate::program::View;

/// Tiles hold `chunk` indices of axis `split` and all of the later axes. Those that differ only in
/// their chunk form a line, whose last tile may be short.
pub struct Tiling {
    shape: Vec<usize>,
    split: usize,
    chunk: usize,
    per_line: usize,
    /// The elements of the later axes.
    inner: usize,
    lines: usize,
    /// The chunk of a line's last tile.
    last_chunk: usize,
}

impl Tiling {
    /// Tiles have at most `target` elements. A chunk of the last axis is a multiple of `units[0]` if
    /// it can be, and one of the axis before of `units[1]`.
    pub fn new(shape: Vec<usize>, target: usize, units: [usize; 2]) -> Self {
        let inner = |split: usize| shape[split + 1..].iter().product::<usize>();
        let split = (0..shape.len())
            .find(|&split| inner(split) <= target)
            .unwrap_or(0);
        let (size, inner) = (shape[split], inner(split));
        let most = target / inner;
        let unit = units
            .get(shape.len() - 1 - split)
            .copied()
            .filter(|&unit| unit <= most)
            .unwrap_or(1);
        // Two threads share an even number of tiles evenly.
        let chunk = match size <= most {
            true => size,
            false => size
                .div_ceil(size.div_ceil(most / unit * unit).next_multiple_of(2))
                .next_multiple_of(unit),
        };
        Self {
            lines: shape[..split].iter().product(),
            last_chunk: (size - 1) % chunk + 1,
            per_line: size.div_ceil(chunk),
            shape,
            split,
            chunk,
            inner,
        }
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.lines * self.per_line
    }

    /// The tiles that share an index of the outermost axis.
    pub fn per_outermost(&self) -> usize {
        if self.split == 0 {
            1
        } else {
            self.count() / self.shape[0]
        }
    }

    #[inline]
    fn line_size(&self) -> usize {
        ((self.per_line - 1) * self.chunk + self.last_chunk) * self.inner
    }

    #[inline]
    pub fn total(&self) -> usize {
        self.lines * self.line_size()
    }

    #[inline]
    pub fn is_short(&self, tile: usize) -> bool {
        self.last_chunk < self.chunk && (tile + 1).is_multiple_of(self.per_line)
    }

    /// The elements of a whole or a short tile.
    #[inline]
    pub fn size(&self, short: bool) -> usize {
        self.extent(short) * self.inner
    }

    #[inline]
    fn extent(&self, short: bool) -> usize {
        if short { self.last_chunk } else { self.chunk }
    }

    /// The number of a tile's first element.
    #[inline]
    pub fn first(&self, tile: usize) -> usize {
        tile / self.per_line * self.line_size() + tile % self.per_line * self.size(false)
    }

    /// Where each tile starts in a view.
    pub fn starts(&self, view: &View) -> Offsets {
        let chunks = (
            self.per_line,
            view.strides[self.split] * self.chunk as isize,
        );
        Offsets::new(view.axes().take(self.split).chain([chunks]))
    }

    /// The part of a view that its first tile covers, if that is whole or short.
    pub fn within(&self, view: &View, short: bool) -> View {
        let chunk = (self.extent(short), view.strides[self.split]);
        view.with_axes([chunk].into_iter().chain(view.axes().skip(self.split + 1)))
    }
}

/// Joins the axes that are neighbours in every view, and returns the shape that is left. It has an axis at least.
pub fn join_axes<'a>(views: impl IntoIterator<Item = &'a mut View>) -> Vec<usize> {
    let mut views: Vec<_> = views.into_iter().collect();
    views.iter_mut().for_each(|view| **view = view.squeezed());
    for axis in (1..views[0].shape.len()).rev() {
        if views
            .iter()
            .all(|view| view.strides[axis - 1] == view.strides[axis] * view.shape[axis] as isize)
        {
            for view in &mut views {
                view.shape[axis] *= view.shape[axis - 1];
                view.shape.remove(axis - 1);
                view.strides.remove(axis - 1);
            }
        }
    }
    for view in views.iter_mut().filter(|view| view.shape.is_empty()) {
        **view = view.broadcast(&[1]);
    }
    views[0].shape.clone()
}
