//! Turns positions in a group of axes into offsets in memory.

use std::ops::Range;

use super::prefetch::Side;

const MAX_AXES: usize = 10;

/// Axes as `(size, stride)`, with neighbours in memory joined. There is at least one.
#[derive(Clone, Debug)]
pub struct Offsets(Box<[(usize, isize)]>);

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
        Self(joined.into())
    }

    pub fn count(&self) -> usize {
        self.0.iter().map(|&(size, _)| size).product()
    }

    /// The size and stride of the innermost axis.
    pub fn run(&self) -> (usize, isize) {
        self.0[self.0.len() - 1]
    }

    /// The stride, if the offsets are evenly spaced.
    pub fn even_stride(&self) -> Option<isize> {
        (self.0.len() == 1).then_some(self.0[0].1)
    }

    #[inline]
    pub fn at(&self, mut index: usize) -> isize {
        let mut offset = 0;
        for &(size, stride) in self.0[1..].iter().rev() {
            offset += (index % size) as isize * stride;
            index /= size;
        }
        offset + index as isize * self.0[0].1
    }

    pub fn side(&self, positions: &Range<usize>) -> Side {
        Side {
            ends: [self.at(positions.start), self.at(positions.end.max(1) - 1)],
            count: positions.len(),
        }
    }

    /// The offsets of these positions, written to the front of `table`.
    pub fn list<'a>(&self, positions: Range<usize>, table: &'a mut [isize]) -> &'a mut [isize] {
        let table = &mut table[..positions.len()];
        if table.is_empty() {
            return table;
        }
        let (mut digits, mut rest) = ([0; MAX_AXES], positions.start);
        for (digit, &(size, _)) in digits.iter_mut().zip(self.0.iter().rev()) {
            (*digit, rest) = (rest % size, rest / size);
        }
        let (run, step) = self.run();
        let mut run_start = self.at(positions.start) - digits[0] as isize * step;
        let (mut skipped, mut left) = (digits[0], &mut *table);
        while !left.is_empty() {
            let (now, later) = left.split_at_mut((run - skipped).min(left.len()));
            let mut offset = run_start + skipped as isize * step;
            for entry in now {
                *entry = offset;
                offset += step;
            }
            (skipped, left) = (0, later);
            for (digit, &(size, stride)) in digits.iter_mut().zip(self.0.iter().rev()).skip(1) {
                *digit += 1;
                run_start += stride;
                if *digit < size {
                    break;
                }
                *digit = 0;
                run_start -= size as isize * stride;
            }
        }
        table
    }
}

/// `0, stride, 2·stride, …`
pub const fn evenly<const N: usize>(stride: usize) -> [isize; N] {
    let (mut offsets, mut index) = ([0; N], 0);
    while index < N {
        offsets[index] = (index * stride) as isize;
        index += 1;
    }
    offsets
}

/// Part `index` of `0..total` cut into `parts` at multiples of `unit`. It may be empty.
pub fn share(total: usize, unit: usize, parts: usize, index: usize) -> Range<usize> {
    let bound = |index: usize| ((total.div_ceil(unit) * index).div_ceil(parts) * unit).min(total);
    bound(index)..bound(index + 1)
}

/// Consecutive pieces of at most `size`.
pub fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range
        .clone()
        .step_by(size)
        .map(move |start| start..range.end.min(start + size))
}
