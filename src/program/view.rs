//! Where a tensor's elements lie. Slicing, transposing, broadcasting and most reshaping only change this.

use std::ops::Range;

#[derive(Clone, Debug, PartialEq)]
pub struct View {
    pub buffer: usize,
    pub offset: usize,
    pub shape: Vec<usize>,
    pub strides: Vec<isize>,
}

impl View {
    /// The whole of a row-major buffer.
    pub fn whole(buffer: usize, shape: &[usize]) -> Self {
        let mut strides = vec![1; shape.len()];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis] * shape[axis] as isize;
        }
        Self {
            buffer,
            offset: 0,
            shape: shape.to_vec(),
            strides,
        }
    }

    /// Other axes, as `(size, stride)`, from the same first element.
    pub fn with_axes(&self, axes: impl IntoIterator<Item = (usize, isize)>) -> Self {
        let (shape, strides) = axes.into_iter().unzip();
        Self {
            shape,
            strides,
            ..*self
        }
    }

    pub fn axis(&self, axis: usize) -> (usize, isize) {
        (self.shape[axis], self.strides[axis])
    }

    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> + Clone {
        (0..self.shape.len()).map(|axis| self.axis(axis))
    }

    /// The axes whose size is not 1: the only ones whose stride matters.
    fn real_axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> {
        self.axes().filter(|&(size, _)| size != 1)
    }

    pub fn size(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether the two pick the same elements of their buffers, in the same order.
    pub fn same_layout(&self, other: &View) -> bool {
        self.offset == other.offset && self.real_axes().eq(other.real_axes())
    }

    pub fn same_elements(&self, other: &View) -> bool {
        self.buffer == other.buffer && self.same_layout(other)
    }

    pub fn is_contiguous(&self) -> bool {
        self.real_axes().eq(View::whole(0, &self.shape).real_axes())
    }

    /// Whether it is one element, repeated.
    pub fn is_uniform(&self) -> bool {
        self.real_axes().all(|(_, stride)| stride == 0)
    }

    /// Whether neighbours on the last axis are neighbours in memory.
    pub fn has_dense_rows(&self) -> bool {
        self.axes()
            .next_back()
            .is_none_or(|(size, stride)| size == 1 || stride == 1)
    }

    /// From the lowest offset in the buffer to past the highest.
    pub fn span(&self) -> Range<isize> {
        let reach = |side: fn(isize, isize) -> isize| {
            self.offset as isize
                + self
                    .axes()
                    .map(|(size, stride)| side(0, (size as isize - 1) * stride))
                    .sum::<isize>()
        };
        reach(isize::min)..reach(isize::max) + 1
    }

    /// Whether every element lies in a buffer of that size.
    pub fn fits(&self, buffer_size: usize) -> bool {
        self.size() == 0 || self.span().start >= 0 && self.span().end <= buffer_size as isize
    }

    /// `count` indices of `axis`, from `start`; a negative step goes backwards.
    pub fn sliced(&self, axis: usize, start: usize, step: isize, count: usize) -> Self {
        let mut view = self.clone();
        view.offset = self
            .offset
            .wrapping_add_signed(start as isize * self.strides[axis]);
        view.shape[axis] = count;
        view.strides[axis] *= step;
        view
    }

    /// With a new leading axis.
    pub fn repeated(&self, count: usize, stride: isize) -> Self {
        self.with_axes([(count, stride)].into_iter().chain(self.axes()))
    }

    /// Index 0 of the leading axis, without that axis.
    pub fn first(&self) -> Self {
        self.with_axes(self.axes().skip(1))
    }

    /// With size 1 along the axes that it is broadcast over.
    pub fn without_repeats(&self) -> Self {
        self.with_axes(
            self.axes()
                .map(|(size, stride)| (if stride == 0 { 1 } else { size }, stride)),
        )
    }

    pub fn permuted(&self, axes: &[usize]) -> Self {
        self.with_axes(axes.iter().map(|&axis| self.axis(axis)))
    }

    pub fn broadcast(&self, shape: &[usize]) -> Self {
        let extra = shape.len() - self.shape.len();
        let stride = |axis: usize| match axis.checked_sub(extra).map(|own| self.axis(own)) {
            Some((size, stride)) if size > 1 => stride,
            _ => 0,
        };
        self.with_axes(
            shape
                .iter()
                .enumerate()
                .map(|(axis, &size)| (size, stride(axis))),
        )
    }

    pub fn squeezed(&self) -> Self {
        self.with_axes(self.real_axes())
    }

    /// `None` if the new shape joins axes that are not neighbours in memory.
    pub fn reshaped(&self, shape: &[usize]) -> Option<Self> {
        let mut old = self.real_axes().rev();
        // The elements of the current run of memory that no new axis covers yet, and their stride.
        let (mut left, mut stride) = (1, 1);
        let mut axes = Vec::with_capacity(shape.len());
        for &size in shape.iter().rev() {
            while left % size != 0 {
                let (next_size, next_stride) = old.next()?;
                if left == 1 {
                    stride = next_stride;
                } else if next_stride != stride * left as isize {
                    return None;
                }
                left *= next_size;
            }
            axes.push((size, stride));
            left /= size;
            stride *= size as isize;
        }
        Some(self.with_axes(axes.into_iter().rev()))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Access {
    pub writes: bool,
    /// The step handles this view in lockstep with its other aligned views, so an aligned write may
    /// land on an aligned read of the same layout.
    pub aligned: bool,
}

impl Access {
    pub const READ: Self = Self::new(false, false);
    pub const WRITE: Self = Self::new(true, false);
    pub const ALIGNED_READ: Self = Self::new(false, true);
    pub const ALIGNED_WRITE: Self = Self::new(true, true);

    pub(super) const fn new(writes: bool, aligned: bool) -> Self {
        Self { writes, aligned }
    }
}
