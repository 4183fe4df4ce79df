//! The split of runs that were stored in format 1, where a sample's side follows from its place.

use std::collections::BTreeMap;

use anyhow::Result;

use super::{Sides, Splitter};
use crate::config::Properties;
use crate::data::csv::Table;
use crate::data::keys::TRAINING_SET;
use crate::data::permutation::{Permutation, mix};

impl Splitter<'_> {
    pub(super) fn by_position(&self, sides: &mut Sides) -> Result<()> {
        if let Some(table) = self.grouped() {
            let held_out = self.groups_by_position(table)?;
            let assign = |index| {
                sides
                    .assign(index, held_out[table.group_of(index)?])
                    .map(drop)
            };
            return (0..self.source.len()).try_for_each(assign);
        }
        let mut counts = BTreeMap::new();
        self.for_each_sample(|_, class, _| {
            *counts.entry(class).or_default() += 1;
            Ok(())
        })?;
        let mut draw = Draw::new(
            self.keys,
            counts,
            !self.table.is_some_and(Table::has_windows),
        );
        self.for_each_sample(|index, class, _| sides.assign(index, draw.next(class)).map(drop))
    }

    fn groups_by_position(&self, table: &Table) -> Result<Vec<bool>> {
        let mut classes = vec![None; table.groups().len()];
        let mut one_class_each = true;
        self.for_each_sample(|index, class, _| {
            one_class_each &= *classes[table.group_of(index)?].get_or_insert(class) == class;
            Ok(())
        })?;
        if !one_class_each {
            classes.iter_mut().flatten().for_each(|class| *class = 0);
        }
        let mut counts = BTreeMap::new();
        for &class in classes.iter().flatten() {
            *counts.entry(class).or_default() += 1;
        }
        let mut draw = Draw::new(self.keys, counts, true);
        let held_out = |class: &Option<usize>| class.is_some_and(|class| draw.next(class));
        Ok(classes.iter().map(held_out).collect())
    }
}

/// Decides, for the members of each class in turn, which are held out.
struct Draw(BTreeMap<usize, Stratum>);

struct Stratum {
    /// `None` holds out the last members.
    order: Option<Permutation>,
    kept: usize,
    seen: usize,
}

impl Draw {
    fn new(keys: &Properties, counts: BTreeMap<usize, usize>, at_random: bool) -> Self {
        let kept = super::cuts::kept_counts(
            counts.values().copied(),
            keys.get(TRAINING_SET.validation_split).unwrap_or(0.0),
        );
        let stratum = |((&class, &count), kept): ((&usize, &usize), usize)| {
            let key = mix(&[keys.get(TRAINING_SET.split_seed), class as u64]);
            let order = at_random.then(|| Permutation::new(count, key));
            (
                class,
                Stratum {
                    order,
                    kept,
                    seen: 0,
                },
            )
        };
        Self(counts.iter().zip(kept).map(stratum).collect())
    }

    fn next(&mut self, class: usize) -> bool {
        self.0.get_mut(&class).is_some_and(|stratum| {
            let rank = stratum
                .order
                .map_or(stratum.seen, |order| order.at(stratum.seen));
            stratum.seen += 1;
            rank >= stratum.kept
        })
    }
}
