//! Which rows of a batch a rank takes.

use std::ops::Range;

use anyhow::Result;

use super::world::Ranks;

#[derive(Clone, Copy, Debug, Default)]
pub struct Share {
    ranks: Ranks,
    pub first_row: usize,
    pub rows: usize,
    /// A short last batch has no row for this rank. It must still take part in every sum, so it works on
    /// the first row, and adds nothing.
    is_idle: bool,
}

impl Share {
    pub fn new(ranks: Ranks, batch: usize) -> Self {
        let own = rows_of(ranks.index(), ranks.count(), batch);
        Self {
            ranks,
            first_row: if own.is_empty() { 0 } else { own.start },
            rows: own.len().max(1),
            is_idle: own.is_empty(),
        }
    }

    pub fn range(self) -> Range<usize> {
        self.first_row..self.first_row + self.rows
    }

    /// The same, but for an idle rank none.
    pub fn counted(self) -> Range<usize> {
        if self.is_idle { 0..0 } else { self.range() }
    }

    pub fn has_others(self) -> bool {
        !self.ranks.is_alone()
    }

    /// Turns what was summed over these rows into the sum over the whole batch.
    pub fn sum(self, values: &mut [f32]) -> Result<()> {
        if self.is_idle {
            values.fill(0.0);
        }
        self.ranks.sum_floats(values)
    }
}

/// The first ranks take one more.
fn rows_of(index: usize, count: usize, batch: usize) -> Range<usize> {
    let start = |index: usize| batch / count * index + index.min(batch % count);
    start(index)..start(index + 1)
}

#[cfg(test)]
mod tests {
    use super::rows_of;

    #[test]
    fn every_row_has_one_rank_and_shares_are_even() {
        for (count, batch) in [(1, 5), (3, 32), (4, 4), (5, 2)] {
            let shares = Vec::from_iter((0..count).map(|index| rows_of(index, count, batch)));
            assert!(shares.iter().cloned().flatten().eq(0..batch));
            assert!(shares.iter().all(|it| it.len() <= batch.div_ceil(count)));
        }
    }
}
