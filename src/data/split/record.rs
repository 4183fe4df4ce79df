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
/// A window is known by its first rows, as an edit may move the places where windows start.
const ROWS_OF_A_LANDMARK: u64 = 4;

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
    /// `None` if the groups to hold out were named.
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

/// A landmark, and the row where it is now.
pub type Found = (Landmark, u64);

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
            let nearest = found
                .iter()
                .min_by_key(|(was, _)| was.row.abs_diff(recorded));
            let moved =
                nearest.map(|(was, now)| recorded.saturating_add(*now).saturating_sub(was.row));
            let after = found
                .iter()
                .filter(|(was, _)| was.class == *class)
                .map(|(_, now)| now + 1);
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
        let add = |hash, row| Ok(mix(&[hash, table.row_identity(row)?]));
        rows.try_fold(0, add).map(Some)
    }

    pub(super) fn landmark(&self, index: usize, class: usize, identity: u64) -> Result<Landmark> {
        let row = self.span(index)?.start;
        let hash = self.hash_of_rows(row)?.unwrap_or(identity);
        Ok(Landmark { hash, class, row })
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
        let found = record.trained.iter().filter_map(|&landmark| {
            let (count, row) = places[&landmark.hash];
            (count == 1 || count > 1 && !is_log).then_some((landmark, row))
        });
        Ok(found.collect())
    }
}
