//! Holds a validation set out of the training set.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, bail};

use super::csv::Table;
use super::permutation::{Permutation, mix};
use super::ports::{Ports, class_of};
use super::quoted;
use super::set::for_each_sample;
use super::source::Source;
use super::storage::{Spool, Storage};
use crate::config::Properties;

/// Some of a source's samples. Their indices are spooled, like all that grows with the data.
struct Subset {
    whole: Arc<dyn Source>,
    indices: Storage,
}

impl Source for Subset {
    fn len(&self) -> usize {
        (self.indices.len() / size_of::<usize>() as u64) as usize
    }

    fn read(&self, index: usize, sample: &mut [f32], scratch: &mut Vec<f32>) -> Result<()> {
        self.whole.read(self.indices.get(index)?, sample, scratch)
    }

    fn name(&self, index: usize) -> Result<String> {
        self.whole.name(self.indices.get(index)?)
    }

    fn is_padded(&self) -> bool {
        self.whole.is_padded()
    }
}

/// The key that asks for a split, if one does.
pub fn split_key(keys: &Properties) -> Option<&'static str> {
    if keys.get::<Option<f64>>("validation_split") > Some(0.0) {
        return Some("validation_split");
    }
    keys.is_set("validation_groups")
        .then_some("validation_groups")
}

pub struct Splitter<'a> {
    pub keys: &'a Properties,
    pub ports: &'a Ports,
    pub source: Arc<dyn Source>,
    /// The source again, if it is a table, which has groups and windows.
    pub table: Option<&'a Table>,
    /// Whether to balance the classes of the first label.
    pub stratified: bool,
}

impl Splitter<'_> {
    /// The training part and the validation part.
    pub fn split(&self, key: &str) -> Result<[Arc<dyn Source>; 2]> {
        let mut sides = [Spool::new(), Spool::new()];
        let mut assign = |index: usize, held_out: bool| sides[usize::from(held_out)].push(&[index]);
        match self.table.filter(|table| !table.groups().is_empty()) {
            Some(table) => {
                let held_out = self.held_out_groups(table)?;
                for index in 0..self.source.len() {
                    assign(index, held_out[table.group_of(index)?])?;
                }
            }
            None => self.split_samples(assign)?,
        }
        let [train, valid] = sides.map(|indices| -> Result<Arc<dyn Source>> {
            let (whole, indices) = (self.source.clone(), indices.finish()?);
            Ok(Arc::new(Subset { whole, indices }))
        });
        let parts = [train?, valid?];
        for (part, purpose) in parts.iter().zip(["training", "validation"]) {
            if part.len() == 0 {
                let total = self.source.len();
                let message = format!("this leaves none of the {total} samples for {purpose}");
                bail!(self.keys.error(key, message));
            }
        }
        Ok(parts)
    }

    /// Visits each sample's index with its class, or with 0 if classes do not matter.
    fn for_each_class(&self, mut visit: impl FnMut(usize, usize) -> Result<()>) -> Result<()> {
        let Some((label, _)) = self.ports.labels.first().filter(|_| self.stratified) else {
            return (0..self.source.len()).try_for_each(|index| visit(index, 0));
        };
        let start = self.ports.input_size();
        for_each_sample(&*self.source, self.ports, |index, sample| {
            visit(index, class_of(&sample[start..][..label.size()]))
        })
    }

    fn split_samples(&self, mut assign: impl FnMut(usize, bool) -> Result<()>) -> Result<()> {
        let mut counts = BTreeMap::new();
        self.for_each_class(|_, class| {
            *counts.entry(class).or_default() += 1;
            Ok(())
        })?;
        // Neighbouring windows are near copies, so a random choice of them would flatter the model.
        let windows = self.table.filter(|table| table.has_windows());
        let mut draw = Draw::new(self.keys, &counts, windows.is_none());
        let mut previous = None;
        self.for_each_class(|index, class| {
            let held_out = draw.next(class);
            if let Some((table, (other, side))) = windows.zip(previous)
                && side != held_out
                && table.overlap(other, index)?
            {
                return Ok(());
            }
            previous = Some((index, held_out));
            assign(index, held_out)
        })
    }

    fn held_out_groups(&self, table: &Table) -> Result<Vec<bool>> {
        let names = table.groups();
        if self.keys.is_set("validation_groups") {
            let mut held_out = vec![false; names.len()];
            for name in self.keys.get::<Vec<&str>>("validation_groups") {
                let Some(group) = table.find_group(name) else {
                    let message = format!("no row has the group {}", quoted(name));
                    let error = self.keys.error("validation_groups", message);
                    bail!(error.help(format!("the groups are {}", names.listed())));
                };
                held_out[group] = true;
            }
            return Ok(held_out);
        }
        let mut classes = vec![None; names.len()];
        let mut one_class_each = true;
        self.for_each_class(|index, class| {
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
        let mut draw = Draw::new(self.keys, &counts, true);
        Ok(classes
            .iter()
            .map(|class| class.is_some_and(|class| draw.next(class)))
            .collect())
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
    fn new(keys: &Properties, counts: &BTreeMap<usize, usize>, at_random: bool) -> Self {
        let share: f64 = keys.get("validation_split");
        let (mut total, mut taken) = (0, 0);
        let stratum = |(&class, &count): (&usize, &usize)| {
            // Rounding the running total keeps many small classes from all rounding the same way.
            total += count;
            let due = ((total as f64 * share).round() as usize)
                .max(1)
                .saturating_sub(taken);
            let held_out = due.min(count - 1);
            taken += held_out;
            let key = mix(&[keys.get("split_seed"), class as u64]);
            let order = at_random.then(|| Permutation::new(count, key));
            (
                class,
                Stratum {
                    order,
                    kept: count - held_out,
                    seen: 0,
                },
            )
        };
        Self(counts.iter().map(stratum).collect())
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
