//! Gives each sample a number that no other sample changes. Those of the highest ranks are held out.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::Splitter;
use super::cuts::{self, Cuts};
use crate::data::csv::Table;
use crate::data::keys::TRAINING_SET;
use crate::data::permutation::mix;
use crate::data::storage::{Spool, Storage};

/// Windows are split by recording if there are this many recordings, and two of each class.
const FEWEST_RECORDINGS: usize = 5;

/// What a rank stands for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    /// A hash of the inputs, which copies share.
    Content,
    /// A hash of the inputs and of how often they came before.
    Occurrence,
    /// A hash of the group's name or, without groups, the recording's.
    Group,
    Time,
    /// The first row in the file.
    Row,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ranking {
    pub order: Order,
    seed: u64,
    /// Whether each class has a cut of its own.
    pub stratified: bool,
}

/// A class and a number for each sample, in a spool.
pub struct Ranks(Storage);

impl Ranks {
    pub fn collect(
        fill: impl FnOnce(&mut dyn FnMut(usize, u64) -> Result<()>) -> Result<()>,
    ) -> Result<Self> {
        let mut spool = Spool::new();
        fill(&mut |class, rank| spool.push(&[class as u64, rank]))?;
        Ok(Self(spool.finish()?))
    }

    pub fn number(&self, index: usize) -> Result<u64> {
        self.0.get(2 * index + 1)
    }

    /// Visits each sample's index, class and number.
    pub fn for_each(&self, mut visit: impl FnMut(usize, usize, u64) -> Result<()>) -> Result<()> {
        let (mut chunk, len) = ([[0_u64; 2]; 1024], (self.0.len() / 16) as usize);
        for first in (0..len).step_by(chunk.len()) {
            let chunk = &mut chunk[..(len - first).min(1024)];
            self.0.read(16 * first as u64, chunk)?;
            for (index, &mut [class, rank]) in (first..).zip(chunk) {
                visit(index, class as usize, rank)?;
            }
        }
        Ok(())
    }
}

/// Ranks stay below 2^63, so that a cut can lie above them all.
fn hashed(parts: &[u64]) -> u64 {
    mix(parts) >> 1
}

/// A spreadsheet saves `007` as `7`, and pandas as `7.0`.
fn hash_of_name(name: &str) -> u64 {
    let number = name.parse::<f64>().ok().filter(|it| it.abs() < 1e15);
    xxh3_64(number.map_or(name.into(), |it| it.to_string()).as_bytes())
}

/// In the order of the numbers.
fn rank_of_time(time: f64) -> u64 {
    let bits = time.to_bits();
    (if time.is_sign_negative() {
        !bits
    } else {
        bits | 1 << 63
    }) >> 1
}

impl Splitter<'_> {
    /// The ranking that suits this data. `identities` has each sample's class and identity.
    pub(super) fn choose_ranking(&self, identities: &Ranks) -> Result<Ranking> {
        let seed = self.keys.get(TRAINING_SET.split_seed);
        let ranking = |order| Ranking {
            order,
            seed,
            stratified: self.stratified,
        };
        let log = self.table.filter(|table| table.is_log());
        let is_timed = log.is_some_and(Table::is_timed);
        // A forecast is for later times, and a class for other recordings.
        let by_recording = log.is_some_and(|log| {
            log.has_recordings()
                && !log.is_forecast()
                && (!is_timed || self.stratified && log.has_windows())
        });
        let has_groups = self.grouped().is_some() || self.groups.is_some();
        if has_groups || by_recording {
            let (classes, one_class_each) = self.classes_of_groups(identities)?;
            let mut counts = BTreeMap::<_, usize>::new();
            for &class in classes.values() {
                *counts.entry(class).or_default() += 1;
            }
            let are_enough = classes.len() >= FEWEST_RECORDINGS
                && (!one_class_each || counts.values().all(|&count| count > 1));
            if has_groups || are_enough {
                let stratified = self.stratified && one_class_each;
                return Ok(Ranking {
                    stratified,
                    ..ranking(Order::Group)
                });
            }
        }
        Ok(ranking(match log {
            Some(_) if is_timed => Order::Time,
            Some(_) => Order::Row,
            None if self.recurs_by_nature(identities)? => Order::Occurrence,
            None => Order::Content,
        }))
    }

    fn group_of(&self, index: usize) -> Result<u64> {
        Ok(match (self.grouped(), self.table) {
            (Some(table), _) => hash_of_name(&table.groups()[table.group_of(index)?]),
            (None, Some(table)) => table.recording_of(index)?,
            (None, None) => self.groups.as_ref().map_or(Ok(0), |it| it.get(index))?,
        })
    }

    /// Each group's lowest class, and whether no group has another.
    fn classes_of_groups(&self, identities: &Ranks) -> Result<(HashMap<u64, usize>, bool)> {
        let (mut classes, mut one_class_each) = (HashMap::new(), true);
        identities.for_each(|index, class, _| {
            let lowest = classes.entry(self.group_of(index)?).or_insert(class);
            one_class_each &= *lowest == class;
            *lowest = class.min(*lowest);
            Ok(())
        })?;
        Ok((classes, one_class_each))
    }

    /// The samples' ranks, and the cuts from which on the share that was asked for is held out. A fold also
    /// has cuts at which it ends.
    pub(super) fn rank(&self, ranking: Ranking, identities: &Ranks) -> Result<(Ranks, Cuts, Cuts)> {
        let Ranking {
            order,
            seed,
            stratified,
        } = ranking;
        let stratum = |class| if stratified { class } else { 0 };
        let groups = (order == Order::Group).then(|| self.classes_of_groups(identities));
        let groups = groups.transpose()?.unwrap_or_default().0;
        let mut seen = HashMap::<_, u64>::new();
        let mut ranks = Ranks::collect(|push| {
            identities.for_each(|index, mut class, identity| {
                let rank = match order {
                    Order::Content => hashed(&[seed, identity]),
                    Order::Occurrence => {
                        let count = seen.entry((class, identity)).or_default();
                        *count += 1;
                        hashed(&[seed, identity, *count])
                    }
                    Order::Group => {
                        let group = self.group_of(index)?;
                        class = groups[&group];
                        hashed(&[seed, group])
                    }
                    Order::Time => {
                        rank_of_time(self.table.map_or(Ok(0.0), |table| table.time_of(index))?)
                    }
                    Order::Row => self.span(index)?.start,
                };
                push(stratum(class), rank)
            })
        })?;
        if matches!(order, Order::Time | Order::Row) {
            ranks = self.join_copies(ranks, identities)?;
        }
        // The share is one of the groups, whatever their sizes.
        let of_groups = (order == Order::Group).then(|| {
            Ranks::collect(|push| {
                let mut groups = groups.iter();
                groups.try_for_each(|(&group, &class)| push(stratum(class), hashed(&[seed, group])))
            })
        });
        let of_groups = of_groups.transpose()?;
        let above = |share: f64| {
            let mut cuts = cuts::find(of_groups.as_ref().unwrap_or(&ranks), share)?;
            cuts.values_mut()
                .filter(|_| share >= 1.0)
                .for_each(|cut| *cut = 0);
            anyhow::Ok(cuts)
        };
        let [share, beyond] = self.shares();
        let (cuts, ends) = (
            above(share)?,
            if beyond > 0.0 {
                above(beyond)?
            } else {
                Cuts::new()
            },
        );
        Ok((ranks, cuts, ends))
    }

    /// The shares of the ranks that lie above the start of what is held out, and above its end.
    fn shares(&self) -> [f64; 2] {
        let Some((fold, folds)) = self
            .keys
            .get(TRAINING_SET.fold)
            .zip(self.keys.get(TRAINING_SET.folds))
        else {
            return [
                self.keys.get(TRAINING_SET.validation_split).unwrap_or(0.0),
                0.0,
            ];
        };
        // A forecast's first fold needs a past to train on.
        let parts = folds + usize::from(self.table.is_some_and(Table::is_forecast));
        [folds - fold + 1, folds - fold].map(|above| above as f64 / parts as f64)
    }

    pub(super) fn grouped(&self) -> Option<&Table> {
        self.table.filter(|table| !table.groups().is_empty())
    }
}
