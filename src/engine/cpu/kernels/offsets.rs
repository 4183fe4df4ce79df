//! Turns positions in a group of axes into offsets in memory.

use std::ops::Range;

/// Axes as `(size, stride)`, with neighbours in memory joined.
#[derive(Clone, Debug)]
pub struct Offsets {
    outermost: (usize, isize),
    others: Box<[(usize, isize)]>,
}

impl Offsets {
    pub fn new(axes: impl IntoIterator<Item = (usize, isize)>) -> Self {
        let mut joined: Vec<(usize, isize)> = Vec::new();
        for (size, stride) in axes.into_iter().filter(|&(size, _)| size != 1) {
            match joined.last_mut() {
                Some(outer) if outer.1 == stride * size as isize => {
                    *outer = (outer.0 * size, stride)
                }
                _ => joined.push((size, stride)),
            }
        }
        if joined.iter().any(|&(size, _)| size == 0) {
            joined = vec![(0, 0)];
        } else if joined.is_empty() {
            joined.push((1, 0));
        }
        Self {
            outermost: joined[0],
            others: joined[1..].into(),
        }
    }

    pub fn count(&self) -> usize {
        self.others
            .iter()
            .fold(self.outermost.0, |count, (size, _)| count * size)
    }

    /// The stride, if the offsets are evenly spaced.
    pub fn even_stride(&self) -> Option<isize> {
        self.others.is_empty().then_some(self.outermost.1)
    }

    #[inline]
    pub fn at(&self, mut index: usize) -> isize {
        let mut offset = 0;
        for &(size, stride) in self.others.iter().rev() {
            offset += (index % size) as isize * stride;
            index /= size;
        }
        offset + index as isize * self.outermost.1
    }
}

/// Part `index` of `0..total` cut into `parts` at multiples of `unit`. It may be empty.
pub fn share(total: usize, unit: usize, parts: usize, index: usize) -> Range<usize> {
    let bound = |index: usize| ((total.div_ceil(unit) * index).div_ceil(parts) * unit).min(total);
    bound(index)..bound(index + 1)
}

/// Consecutive chunks of at most `size`.
pub fn chunks(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range
        .clone()
        .step_by(size)
        .map(move |start| start..range.end.min(start + size))
}

/// As few chunks of at most `size`, but about equal.
pub fn even_chunks(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let count = range.len().div_ceil(size).max(1);
    chunks(range.clone(), range.len().div_ceil(count).max(1))
}
