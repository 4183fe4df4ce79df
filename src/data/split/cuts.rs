//! Finds, for each class, the rank above which a share of its members lies. Memory does not grow
//! with their number.

use std::collections::BTreeMap;

use anyhow::Result;

use super::ranks::Ranks;

/// By class. A member whose rank is at least its class's cut is held out.
pub type Cuts = BTreeMap<usize, u64>;

/// For all classes together.
const MOST_BINS: usize = 4096;

/// How many members of each class train: at least one.
pub fn kept_counts(counts: impl Iterator<Item = usize>, share: f64) -> impl Iterator<Item = usize> {
    let (mut total, mut taken) = (0, 0);
    counts.map(move |count| {
        // Rounding the running total keeps many small classes from all rounding the same way.
        total += count;
        let due = ((total as f64 * share).round() as usize).max(1);
        let held_out = due.saturating_sub(taken).min(count - 1);
        taken += held_out;
        count - held_out
    })
}

/// Some of a class's ranks.
#[derive(Clone, Copy)]
struct Bin {
    count: usize,
    least: u64,
    most: u64,
}

impl Bin {
    const EMPTY: Self = Self {
        count: 0,
        least: u64::MAX,
        most: 0,
    };

    fn add(&mut self, rank: u64) {
        self.count += 1;
        (self.least, self.most) = (self.least.min(rank), self.most.max(rank));
    }
}

/// Narrows down the last rank that trains.
struct Search {
    kept: usize,
    /// Of the whole class.
    count: usize,
    /// The members below `range`.
    below: usize,
    range: Bin,
    bins: Vec<Bin>,
}

impl Search {
    fn add(&mut self, rank: u64) {
        let Bin { least, most, .. } = self.range;
        if (least..=most).contains(&rank) {
            let width = (most - least) / self.bins.len() as u64 + 1;
            self.bins[((rank - least) / width) as usize].add(rank);
        }
    }

    fn narrow(&mut self) {
        for &bin in &self.bins {
            if self.below + bin.count >= self.kept {
                self.range = bin;
                break;
            }
            self.below += bin.count;
        }
        self.bins.fill(Bin::EMPTY);
    }

    /// Members of one rank stay together, on the side where most of them are due. But neither side
    /// is left empty for that.
    fn cut(&self) -> u64 {
        let are_last = self.below + self.range.count == self.count && self.kept < self.count;
        let trains =
            self.below == 0 || !are_last && 2 * (self.kept - self.below) > self.range.count;
        self.range.least + u64::from(trains)
    }
}

pub fn find(ranks: &Ranks, share: f64) -> Result<Cuts> {
    let mut whole = BTreeMap::new();
    ranks.for_each(|_, class, rank| {
        whole.entry(class).or_insert(Bin::EMPTY).add(rank);
        Ok(())
    })?;
    let kept = kept_counts(whole.values().map(|bin| bin.count), share);
    let bins = vec![Bin::EMPTY; (MOST_BINS / whole.len()).max(4)];
    let search = |((&class, &range), kept): ((_, &Bin), _)| {
        (
            class,
            Search {
                kept,
                count: range.count,
                below: 0,
                range,
                bins: bins.clone(),
            },
        )
    };
    let mut searches: BTreeMap<_, _> = whole.iter().zip(kept).map(search).collect();
    while searches.values().any(|it| it.range.least < it.range.most) {
        ranks.for_each(|_, class, rank| {
            searches.entry(class).and_modify(|search| search.add(rank));
            Ok(())
        })?;
        searches.values_mut().for_each(Search::narrow);
    }
    Ok(searches
        .iter()
        .map(|(&class, search)| (class, search.cut()))
        .collect())
}
