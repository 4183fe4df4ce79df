//! Tells copies of a sample from samples that are equal because the inputs have few values.

use std::collections::{HashMap, HashSet};

use anyhow::Result;

use super::Splitter;
use super::ranks::Ranks;

/// With more distinct samples than this, holding copies together costs nothing.
const MOST_RECURRING: usize = 10_000;
/// What a log repeats more often than this is a state, such as a sensor at rest.
const MOST_COPIES_IN_A_LOG: u64 = 8;
/// So many of a log's samples show whether it has copies, before memory is spent on them all.
const SURVEYED: u64 = 4096;

impl Splitter<'_> {
    /// Whether new data would repeat these samples too, as a truth table's do. Equal samples are
    /// then not copies, and belong on both sides.
    pub(super) fn recurs_by_nature(&self, identities: &Ranks) -> Result<bool> {
        let (mut distinct, mut classes) = (HashSet::new(), HashSet::new());
        identities.for_each(|_, class, identity| {
            if distinct.len() <= MOST_RECURRING {
                distinct.insert((class, identity));
                classes.insert(class);
            }
            Ok(())
        })?;
        if distinct.len() > MOST_RECURRING || distinct.len() == self.source.len() {
            return Ok(false);
        }
        // A class needs two samples that differ to hold one out with its copies.
        Ok(distinct.len() < 2 * classes.len() || self.equals_by_chance()? >= 1.0)
    }

    /// How many equals a typical sample would have if its values were drawn independently. It is a
    /// median, since the empty rows of a sparse table say nothing of the others.
    fn equals_by_chance(&self) -> Result<f64> {
        const PROBES: usize = 15;
        const OTHERS: u16 = 250;
        let [mut probe, mut other] = [(); 2].map(|()| vec![0.0; self.ports.sample_size()]);
        let (mut random, mut scratch) = (fastrand::Rng::with_seed(0), Vec::new());
        let len = self.source.len();
        let mut draw = |sample: &mut [f32]| {
            let index = random.u64(..len as u64) as usize;
            self.source.read(index, sample, &mut scratch)
        };
        let mut equals = [0.0; PROBES];
        for equals in &mut equals {
            draw(&mut probe)?;
            let mut matches = vec![0_u16; self.ports.input_size()];
            for _ in 0..OTHERS {
                draw(&mut other)?;
                for (count, (a, b)) in matches.iter_mut().zip(probe.iter().zip(&other)) {
                    *count += u16::from(a.to_bits() == b.to_bits());
                }
            }
            let chance = |&count: &u16| f64::from(count.max(1)) / f64::from(OTHERS);
            *equals = len as f64 * matches.iter().map(chance).product::<f64>();
        }
        equals.sort_by(f64::total_cmp);
        Ok(equals[PROBES / 2])
    }

    /// Gives the copies in a log the rank of the earliest, so that they stay together.
    pub(super) fn join_copies(&self, ranks: Ranks, identities: &Ranks) -> Result<Ranks> {
        let len = self.source.len() as u64;
        let one_in = len.div_ceil(SURVEYED);
        let surveyed = earliest_copies(&ranks, identities, one_in)?.len() as u64;
        if 200 * surveyed * one_in < len || self.equals_by_chance()? >= 0.1 {
            return Ok(ranks);
        }
        let earliest = earliest_copies(&ranks, identities, 1)?;
        Ranks::collect(|push| {
            ranks.for_each(|index, class, rank| {
                let first = earliest.get(&identities.number(index)?);
                push(class, first.map_or(rank, |&(_, rank)| rank))
            })
        })
    }
}

/// The count and the lowest rank of each identity that has copies, among `one_in` so many identities.
fn earliest_copies(
    ranks: &Ranks,
    identities: &Ranks,
    one_in: u64,
) -> Result<HashMap<u64, (u64, u64)>> {
    let (mut seen, mut previous) = (HashMap::new(), None);
    identities.for_each(|index, _, identity| {
        // A reading that is held for some rows is one reading.
        if previous.replace(identity) != Some(identity) && identity % one_in == 0 {
            let (count, lowest) = seen.entry(identity).or_insert((0, u64::MAX));
            (*count, *lowest) = (*count + 1, ranks.number(index)?.min(*lowest));
        }
        Ok(())
    })?;
    seen.retain(|_, (count, _)| (2..=MOST_COPIES_IN_A_LOG).contains(count));
    Ok(seen)
}
