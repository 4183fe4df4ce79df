//! What a checkpoint keeps of its split, so that edited data is split where the trained data was.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Splitter;
use super::cuts::Cuts;
use super::ranks::{Order, Ranking, Ranks};
use crate::data::permutation::mix;

/// So many trained samples, picked by their hashes, show whether later data has any.
const LANDMARKS: usize = 64;
/// A window is known by its first rows, in any order, as an edit may move the places where windows start.
const ROWS_OF_A_LANDMARK: u64 = 4;
/// The `keys` of data that had no split.
pub const UNSPLIT: &str = "no split";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Holdout {
    /// As in format 1.
    ByPosition,
    ByRank(Record),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// The keys that say what a rank is taken from.
    pub(super) keys: String,
    /// `None` if the groups to hold out were named, or nothing was held out.
    pub(super) ranking: Option<Ranking>,
    pub(super) cuts: Cuts,
    pub(super) trained: Vec<Landmark>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Landmark {
    hash: u64,
    class: usize,
    /// Its first row in a table, or else its index.
    row: u64,
}

/// A landmark that later data has.
#[derive(Clone, Copy)]
pub struct Found {
    was: Landmark,
    pub row: u64,
    pub is_unique: bool,
}

/// Whether more of them have changed places within a class than chance likenesses explain.
pub fn are_reordered(found: &[Found]) -> bool {
    let pairs = found.iter().flat_map(|a| found.iter().map(move |b| (a, b)));
    let swapped =
        pairs.filter(|(a, b)| a.was.class == b.was.class && a.was.row < b.was.row && a.row > b.row);
    swapped.count() >= found.len().max(1)
}

/// Collects the landmarks of the samples that train.
#[derive(Default)]
pub struct Landmarks {
    lowest: BTreeMap<u64, Landmark>,
    /// In a log that is cut by rows, the last of each class says best where its cut has moved.
    last: BTreeMap<usize, Landmark>,
}

impl Landmarks {
    pub fn add(&mut self, landmark: Landmark, is_cut_by_rows: bool) {
        if self.lowest.len() < LANDMARKS
            || self
                .lowest
                .last_key_value()
                .is_some_and(|(&most, _)| landmark.hash < most)
        {
            self.lowest.insert(landmark.hash, landmark);
        }
        if self.lowest.len() > LANDMARKS {
            self.lowest.pop_last();
        }
        if is_cut_by_rows {
            self.last.insert(landmark.class, landmark);
        }
    }

    pub fn finish(mut self) -> Vec<Landmark> {
        self.lowest
            .extend(self.last.into_values().map(|it| (it.hash, it)));
        self.lowest.into_values().collect()
    }
}

impl Record {
    /// Raises fresh cuts to the recorded ones, below which samples were trained on.
    pub(super) fn raise(&self, cuts: &mut Cuts, found: &[Found]) {
        let is_cut_by_rows = self
            .ranking
            .is_some_and(|ranking| ranking.order == Order::Row);
        for (class, cut) in cuts {
            let Some(&recorded) = self.cuts.get(class) else {
                continue;
            };
            if !is_cut_by_rows {
                *cut = recorded.max(*cut);
                continue;
            }
            // It has moved as far as the nearest landmark has, and lies after all of its class.
            let nearest = found.iter().min_by_key(|it| it.was.row.abs_diff(recorded));
            let moved =
                nearest.map(|it| recorded.saturating_add(it.row).saturating_sub(it.was.row));
            let after = found
                .iter()
                .filter(|it| it.was.class == *class)
                .map(|it| it.row + 1);
            *cut = after.chain(moved).fold(*cut, u64::max);
        }
    }
}

impl Splitter<'_> {
    fn hash_of_rows(&self, first: u64) -> Result<Option<u64>> {
        let Some(table) = self.table.filter(|table| table.has_windows()) else {
            return Ok(None);
        };
        let mut rows = first..table.rows().min(first + ROWS_OF_A_LANDMARK);
        let add = |hash: u64, row| Ok(hash.wrapping_add(mix(&[table.row_identity(row)?])));
        rows.try_fold(0, add).map(Some)
    }

    pub(super) fn landmark(&self, index: usize, class: usize, identity: u64) -> Result<Landmark> {
        let row = self.span(index)?.start;
        let hash = self.hash_of_rows(row)?.unwrap_or(identity);
        Ok(Landmark { hash, class, row })
    }

    /// For data that is trained on whole, so that a split added later is known to leak.
    pub fn without_split(&self) -> Result<Holdout> {
        let (mut sample, mut scratch) = (vec![0.0; self.ports.sample_size()], Vec::new());
        let (mut landmarks, len) = (Landmarks::default(), self.source.len());
        for index in (0..len).rev().step_by(len.div_ceil(LANDMARKS).max(1)) {
            self.source.read(index, &mut sample, &mut scratch)?;
            let identity = self.identity(index, &sample[..self.ports.input_size()])?;
            landmarks.add(self.landmark(index, 0, identity)?, false);
        }
        Ok(Holdout::ByRank(Record {
            keys: UNSPLIT.to_owned(),
            ranking: None,
            cuts: Cuts::new(),
            trained: landmarks.finish(),
        }))
    }

    /// Those of the record's trained samples that this data has. In a log, one that recurs tells nothing.
    pub(super) fn find_trained(&self, record: &Record, identities: &Ranks) -> Result<Vec<Found>> {
        let mut places: HashMap<_, _> = record.trained.iter().map(|it| (it.hash, (0, 0))).collect();
        let mut visit = |hash, row| {
            places
                .entry(hash)
                .and_modify(|(count, at): &mut (u64, _)| (*count, *at) = (*count + 1, row));
        };
        match self.table.filter(|table| table.has_windows()) {
            Some(table) => {
                for row in 0..table.rows() {
                    visit(self.hash_of_rows(row)?.unwrap_or_default(), row);
                }
            }
            None => identities.for_each(|index, _, identity| {
                if record
                    .trained
                    .binary_search_by_key(&identity, |it| it.hash)
                    .is_ok()
                {
                    visit(identity, self.span(index)?.start);
                }
                Ok(())
            })?,
        }
        let is_log = self.table.is_some_and(|table| table.is_log());
        let found = record.trained.iter().filter_map(|&was| {
            let (count, row) = places[&was.hash];
            let is_unique = count == 1;
            (is_unique || count > 1 && !is_log).then_some(Found {
                was,
                row,
                is_unique,
            })
        });
        Ok(found.collect())
    }
}
