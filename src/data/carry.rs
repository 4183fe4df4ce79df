//! Keeps what starting weights were fitted with, wherever the new data means the same.

use std::collections::HashMap;

use unicode_normalization::UnicodeNormalization;

use super::fitted::Fitted;
use super::ports::{Ports, Target};
use super::scaling::Affine;

/// For each of the `earlier` names, which of the `found` ones takes its place: the same name, else
/// a new one, else none. `None` if the new names need more places, or the lists have nothing in common.
pub fn places(earlier: &[&str], found: &[&str]) -> Option<Vec<Option<usize>>> {
    let (mut places, mut is_placed) = (vec![None; earlier.len()], vec![false; found.len()]);
    let keys: [fn(&str) -> String; 2] = [str::to_owned, |name| name.to_lowercase().nfc().collect()];
    for key in keys {
        let unplaced = (0..found.len()).filter(|&index| !is_placed[index]);
        let mut unplaced: HashMap<_, _> =
            unplaced.map(|index| (key(found[index]), index)).collect();
        for (place, name) in places
            .iter_mut()
            .zip(earlier)
            .filter(|(it, _)| it.is_none())
        {
            *place = unplaced
                .remove(&key(name))
                .inspect(|&index| is_placed[index] = true);
        }
    }
    let mut new = (0..found.len()).filter(|&index| !is_placed[index]);
    for place in places.iter_mut().filter(|place| place.is_none()) {
        *place = new.next();
    }
    (new.next().is_none() && is_placed.contains(&true)).then_some(places)
}

/// The `found` classes in the `earlier` ones' places. Those that this data lacks stay.
pub fn classes<'a>(earlier: &[&'a str], found: &[&'a str]) -> Option<Vec<&'a str>> {
    let name = |(place, kept): (Option<usize>, &&'a str)| place.map_or(*kept, |index| found[index]);
    Some(
        places(earlier, found)?
            .into_iter()
            .zip(earlier)
            .map(name)
            .collect(),
    )
}

/// Takes `earlier`'s numbers for the values that `is_same`, by their index in the map.
fn take_over(own: &mut Affine, earlier: &Affine, is_same: impl Fn(usize) -> bool) {
    let pairs = earlier.scale.iter().zip(&earlier.offset).enumerate();
    for (index, (&scale, &offset)) in pairs.filter(|&(index, _)| is_same(index)) {
        if own.shape == earlier.shape && index < own.scale.len() {
            (own.scale[index], own.offset[index]) = (scale, offset);
        }
    }
}

impl Fitted {
    /// Replaces what was just measured by what the weights expect. Numbers that the user wrote stand.
    pub(super) fn keep_scaling(&mut self, earlier: &Self, ports: &Ports, is_measured: bool) {
        let form = |it: &Self| (it.table.is_some(), it.media.is_some());
        if form(self) != form(earlier) && !earlier.is_from_memory {
            return;
        }
        for (input, (own, port)) in self.scaling.iter_mut().zip(&ports.inputs).enumerate() {
            let tables = self.table.as_ref().zip(earlier.table.as_ref());
            let same = tables.map_or(vec![true], |(own, earlier)| own.same_values(earlier, input));
            match (&mut *own, earlier.input_affine(input)) {
                (Some(own), Some(kept)) if is_measured => {
                    take_over(own, kept, |index| same[index % same.len()])
                }
                (None, Some(kept)) if kept.fits(port) && !same.contains(&false) => {
                    *own = Some(kept.clone())
                }
                _ => {}
            }
        }
        for (port, _) in ports
            .labels
            .iter()
            .filter(|(_, target)| *target == Target::Values)
        {
            let name = &port.name;
            let is_same = self.classes(name).is_none()
                && (earlier.is_from_memory || self.value_names(name) == earlier.value_names(name));
            if let Some(units) = earlier
                .output_affine(name)
                .filter(|it| is_same && it.fits(port))
            {
                self.output_mut(name).units = Some(units.clone());
            }
        }
    }
}
