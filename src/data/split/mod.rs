//! Holds a validation set out of the training set.
//!
//! Each sample gets a rank from its own content, group or time, and each class a cut, above which
//! the asked share of its ranks lies. A checkpoint keeps the cuts, and they never come down. So
//! adding, removing or reordering data moves no trained sample into validation.

mod by_position;
mod copies;
mod cuts;
mod ranks;
mod record;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use xxhash_rust::xxh3::xxh3_64;

use self::cuts::Cuts;
use self::ranks::{Order, Ranks};
use self::record::{Found, Landmarks, Record, UNSPLIT, are_reordered};
use super::csv::Table;
use super::keys::{CSV, TRAINING_SET};
use super::ports::{Ports, class_of};
use super::quoted;
use super::set::for_each_sample;
use super::source::Source;
use super::storage::{Spool, Storage};
use crate::config::{Properties, Property};

pub use self::record::Holdout;

/// With other values of these, the same sample has another rank.
const RANK_KEYS: [&Property; 7] = [
    &TRAINING_SET.folds.property,
    &TRAINING_SET.fold.property,
    &CSV.group.property,
    &CSV.validation_groups.property,
    &CSV.time.property,
    &CSV.ordered.property,
    &CSV.recording.property,
];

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

    fn tokens(&self, index: usize) -> Result<Option<usize>> {
        self.whole.tokens(self.indices.get(index)?)
    }

    fn is_padded(&self) -> bool {
        self.whole.is_padded()
    }

    fn drop_read_ahead(&self) {
        self.whole.drop_read_ahead();
    }
}

/// The samples that a model of anomalies trains on.
pub fn normal_part(whole: Arc<dyn Source>, ports: &Ports) -> Result<Arc<dyn Source>> {
    let mut indices = Spool::new();
    for_each_sample(&*whole, ports, |index, sample| {
        match class_of(&sample[ports.input_size()..]) {
            0 => indices.push(&[index]),
            _ => Ok(()),
        }
    })?;
    let normal = Subset {
        whole,
        indices: indices.finish()?,
    };
    ensure!(
        normal.len() > 0,
        "every training sample is an anomaly; `normal` names the value of `label` that is none"
    );
    if let known @ 1.. = normal.whole.len() - normal.len() {
        tracing::info!("Known anomalies left out of training: {known}");
    }
    Ok(Arc::new(normal))
}

/// The key that asks for a split, if one does.
pub fn split_key(keys: &Properties) -> Option<&'static Property> {
    if keys.is_set(TRAINING_SET.fold) {
        return Some(&TRAINING_SET.fold.property);
    }
    if keys.get(TRAINING_SET.validation_split) > Some(0.0) {
        return Some(&TRAINING_SET.validation_split.property);
    }
    keys.is_set(CSV.validation_groups)
        .then_some(&CSV.validation_groups.property)
}

pub struct Splitter<'a> {
    pub keys: &'a Properties,
    pub ports: &'a Ports,
    pub source: Arc<dyn Source>,
    /// The source again, if it is a table, which has groups and windows.
    pub table: Option<&'a Table>,
    /// For files that a table lists, a hash of each one's `group`.
    pub groups: Option<Storage>,
    /// Whether to balance the classes of the first label.
    pub stratified: bool,
}

/// The indices of the training part and of the validation part.
struct Sides<'a> {
    indices: [Spool; 2],
    windows: Option<&'a Table>,
    previous: Option<(usize, bool)>,
}

impl Sides<'_> {
    /// Takes the samples in order. A window that shares rows with one on the other side is dropped,
    /// which gives false.
    fn assign(&mut self, index: usize, held_out: bool) -> Result<bool> {
        if let Some((table, (other, side))) = self.windows.zip(self.previous)
            && side != held_out
            && table.overlap(other, index)?
        {
            return Ok(false);
        }
        self.previous = Some((index, held_out));
        self.indices[usize::from(held_out)].push(&[index])?;
        Ok(true)
    }
}

impl Splitter<'_> {
    /// The training part and the validation part. `holdout` says how the weights' own data was split,
    /// and then how this data is.
    pub fn split(
        &self,
        key: &Property,
        holdout: &mut Option<Holdout>,
    ) -> Result<[Arc<dyn Source>; 2]> {
        let mut sides = Sides {
            indices: [Spool::new(), Spool::new()],
            windows: self.table.filter(|table| table.has_windows()),
            previous: None,
        };
        match holdout {
            Some(Holdout::ByPosition) if key == &TRAINING_SET.validation_split.property => {
                self.by_position(&mut sides)?
            }
            Some(Holdout::ByRank(earlier)) => {
                *earlier = self.by_rank(key, Some(earlier), &mut sides)?
            }
            _ => *holdout = Some(Holdout::ByRank(self.by_rank(key, None, &mut sides)?)),
        }
        let [train, valid] = sides.indices.map(|indices| -> Result<Arc<dyn Source>> {
            let (whole, indices) = (self.source.clone(), indices.finish()?);
            Ok(Arc::new(Subset { whole, indices }))
        });
        let parts = [train?, valid?];
        for (part, purpose) in parts.iter().zip(["training", "validation"]) {
            if part.len() == 0 {
                let total = self.source.len();
                let message = format!("this leaves none of the {total} samples for {purpose}");
                let help = "each class keeps a sample to train on; copies, a group's rows, and what \
                            given weights were trained on are never parted";
                bail!(self.keys.error(key, message).help(help));
            }
        }
        Ok(parts)
    }

    fn by_rank(
        &self,
        key: &Property,
        earlier: Option<&Record>,
        sides: &mut Sides,
    ) -> Result<Record> {
        let identities = Ranks::collect(|push| {
            self.for_each_sample(|index, class, inputs| push(class, self.identity(index, inputs)?))
        })?;
        let found = earlier.map(|record| self.find_trained(record, &identities));
        let found = found.transpose()?.unwrap_or_default();
        let keys = self.keys.iter().filter(|(key, _)| RANK_KEYS.contains(key));
        let keys = Vec::from_iter(keys.map(|(key, value)| format!("{key} = {value}"))).join("; ");
        if earlier.is_some() && found.is_empty() {
            tracing::info!(
                "The weights were trained on none of these samples as they are, so the split is new"
            );
        }
        let earlier = earlier.filter(|_| !found.is_empty());
        let alike = earlier.filter(|it| it.keys == keys);

        let (ranking, ranks, cuts, ends) = match self
            .grouped()
            .filter(|_| key == &CSV.validation_groups.property)
        {
            Some(table) => (
                None,
                self.rank_named_groups(table)?,
                Cuts::from([(0, 1)]),
                Cuts::new(),
            ),
            None => {
                let kept = alike.and_then(|record| record.ranking);
                let ranking = kept.map_or_else(|| self.choose_ranking(&identities), Ok)?;
                let (ranks, mut cuts, ends) = self.rank(ranking, &identities)?;
                // A fold has trained samples above it too.
                alike
                    .filter(|_| ends.is_empty())
                    .inspect(|record| record.raise(&mut cuts, &found));
                (Some(ranking), ranks, cuts, ends)
            }
        };
        let order = ranking.map(|ranking| ranking.order);
        if order == Some(Order::Row) && alike.is_some() && are_reordered(&found) {
            let message = "the log's rows are in another order than the weights were trained on, \
                           so its end no longer is what was held out";
            let help = "restore the order, or train afresh; with `time`, the order does not matter";
            bail!(self.keys.error(key, message).help(help));
        }
        // Under the same keys, a sample may have equals on the other side, or have got another class.
        let telling =
            |it: &&Found| alike.is_none() || it.is_unique && order != Some(Order::Occurrence);
        let trained_rows = BTreeSet::from_iter(found.iter().filter(telling).map(|it| it.row));
        let tolerated = alike.map_or(0, |_| found.len() / 16);
        let (mut landmarks, mut leaked) = (Landmarks::default(), BTreeSet::<u64>::new());
        ranks.for_each(|index, class, rank| {
            let is_beyond = ends.get(&class).is_some_and(|&end| rank >= end);
            if is_beyond && self.table.is_some_and(Table::is_forecast) {
                return Ok(());
            }
            let held_out = rank >= cuts[&class] && !is_beyond;
            if !held_out {
                let landmark = self.landmark(index, class, identities.number(index)?)?;
                landmarks.add(landmark, order == Some(Order::Row));
            }
            let is_kept = sides.assign(index, held_out)?;
            if let Some(record) = earlier.filter(|_| held_out && is_kept) {
                leaked.extend(trained_rows.range(self.span(index)?));
                if leaked.len() > tolerated {
                    return self.refuse_leak(key, index, record);
                }
            }
            Ok(())
        })?;
        Ok(Record {
            keys,
            ranking,
            cuts,
            trained: landmarks.finish(),
        })
    }

    fn refuse_leak(&self, key: &Property, index: usize, earlier: &Record) -> Result<()> {
        let message = format!(
            "this would validate on samples that the weights were trained on, such as {}",
            self.source.name(index)?
        );
        let before = match &*earlier.keys {
            UNSPLIT => "they were trained on all of this data".to_owned(),
            "" => "their data was split by content".to_owned(),
            keys => format!("their data was split with {keys}"),
        };
        let help = format!("{before}; undo the change to the split or the data, or train afresh");
        bail!(self.keys.error(key, message).help(help))
    }

    fn identity(&self, index: usize, inputs: &[f32]) -> Result<u64> {
        let identity = self.source.identity(index)?;
        Ok(identity.unwrap_or_else(|| xxh3_64(bytemuck::cast_slice(inputs))))
    }

    /// Visits each sample's index, class and inputs. The class is 0 if classes do not matter.
    fn for_each_sample(
        &self,
        mut visit: impl FnMut(usize, usize, &[f32]) -> Result<()>,
    ) -> Result<()> {
        let label = self.ports.label_ports().next().filter(|_| self.stratified);
        for_each_sample(&*self.source, self.ports, |index, sample| {
            let (inputs, labels) = sample.split_at(self.ports.input_size());
            visit(
                index,
                label.map_or(0, |label| class_of(&labels[..label.size()])),
                inputs,
            )
        })
    }

    /// The sample's rows in a table; elsewhere its index.
    fn span(&self, index: usize) -> Result<Range<u64>> {
        let span = self.table.map(|table| table.span(index)).transpose()?;
        let [first, rows] = span.unwrap_or([index as u64, 1]);
        Ok(first..first + rows)
    }

    /// 1 for the samples of `validation_groups`, and 0 for the others.
    fn rank_named_groups(&self, table: &Table) -> Result<Ranks> {
        let mut named = BTreeSet::new();
        for name in self.keys.get(CSV.validation_groups) {
            let Some(group) = table.find_group(name) else {
                let message = format!("no row has the group {}", quoted(name));
                let error = self.keys.error(CSV.validation_groups, message);
                bail!(error.help(format!("the groups are {}", table.groups().listed())));
            };
            named.insert(group);
        }
        Ranks::collect(|push| {
            (0..self.source.len())
                .try_for_each(|index| push(0, named.contains(&table.group_of(index)?).into()))
        })
    }
}
