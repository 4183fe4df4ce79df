//! Everything that decides a run's weights, so that a resumed run can say what changed.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::data::{Set, Sets};
use crate::model::{Model, SpeltKey};

/// `[Model]` keys that decide how long a run lasts or what it costs, and not what it computes.
const FREE_MODEL_KEYS: &[&str] = &[
    "epochs",
    "early_stopping_patience",
    "save_every_steps",
    "continue_train",
    "cache_frozen_layers",
    "memory_limit",
    "memory_optimization",
    "fsu",
    "fsu_lookahead",
];
/// Layer keys that decide how weights start, train or are stored, and not what inference computes.
const TRAINING_LAYER_KEYS: &[&str] = &[
    "trainable",
    "train_only",
    "learning_rate_factor",
    "clip_grad_by_norm",
    "loss_scale",
    "weight_regularizer",
    "weight_regularizer_constant",
    "weight_decay",
    "bias_decay",
    "dropout_rate",
    "momentum",
    "label_smoothing",
    "flip_direction",
    "random_translate",
    "lora_rank",
    "lora_targets",
    "prefix",
    "weight_dtype",
    "weight_scales",
    "tensor_dtype",
    "packed",
    "inplace",
    "inplace_direction",
    "engine",
    "print",
];
const OTHER_THAN_LAYERS: &[&str] = &[
    "model",
    "optimizer",
    "learningratescheduler",
    "train_set",
    "valid_set",
];
const MOST_CHANGES_SHOWN: usize = 12;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Recipe {
    /// By section, then key.
    sections: BTreeMap<String, BTreeMap<String, String>>,
    /// The sections and keys left at a default that an earlier release may not have had.
    #[serde(skip)]
    defaults: BTreeSet<(String, String)>,
    /// Fingerprints, by set.
    data: BTreeMap<String, String>,
}

impl Recipe {
    pub fn new(model: &Model, sets: &Sets) -> Self {
        let sets = [
            ("training", Some(&sets.train)),
            ("validation", sets.valid.as_ref()),
        ];
        let print = |(name, set): (&str, Option<&Set>)| Some((name.to_owned(), set?.fingerprint()));
        let data = sets.into_iter().filter_map(print).collect();
        Self {
            data,
            ..Self::of_settings(model)
        }
    }

    /// The part that is known before any data is read.
    pub fn of_settings(model: &Model) -> Self {
        let mut sections = BTreeMap::<_, BTreeMap<_, _>>::new();
        let mut defaults = BTreeSet::new();
        for SpeltKey {
            section,
            key,
            value,
            is_added_default,
        } in model.spelt_out()
        {
            // Files may move: the data is known by its fingerprint.
            let is_free = key.ends_with("path")
                || key == "buffer_size"
                || section == "test_set"
                || (section == "model" && FREE_MODEL_KEYS.contains(&key.as_str()));
            if is_added_default {
                defaults.insert((section.clone(), key.clone()));
            }
            if !is_free {
                sections.entry(section).or_default().insert(key, value);
            }
        }
        Self {
            sections,
            defaults,
            ..Self::default()
        }
    }

    /// The part that decides what given weights compute.
    pub fn forward_pass(&self) -> Self {
        let mut sections = self.sections.clone();
        sections.retain(|name, _| !OTHER_THAN_LAYERS.contains(&name.as_str()));
        for keys in sections.values_mut() {
            keys.retain(|key, _| {
                !key.ends_with("_initializer") && !TRAINING_LAYER_KEYS.contains(&key.as_str())
            });
        }
        Self {
            sections,
            defaults: self.defaults.clone(),
            ..Self::default()
        }
    }

    /// One line for each difference in the model file.
    pub fn changed_settings(&self, saved: &Self) -> Vec<String> {
        let mut changes = Vec::new();
        for (section, before, now) in differences(&saved.sections, &self.sections) {
            let (Some(before), Some(now)) = (before, now) else {
                let change = if now.is_some() { "is new" } else { "is gone" };
                changes.push(format!("[{section}] {change}"));
                continue;
            };
            for (key, before, now) in differences(before, now) {
                if before.is_none() && self.defaults.contains(&(section.clone(), key.clone())) {
                    continue;
                }
                let [before, now] =
                    [before, now].map(|value| value.map_or("not set", String::as_str));
                changes.push(format!("[{section}] {key} was {before}, and is now {now}"));
            }
        }
        if changes.len() > MOST_CHANGES_SHOWN {
            let others = changes.split_off(MOST_CHANGES_SHOWN).len();
            changes.push(format!("and {others} more"));
        }
        changes
    }

    /// One line for each set whose samples differ.
    pub fn changed_data(&self, saved: &Self) -> Vec<String> {
        let describe = |(set, before, now): (&String, Option<&String>, Option<&String>)| {
            let [before, now] = [before, now].map(|print| print.map_or("none", String::as_str));
            format!("the {set} data was {before}, and is now {now}")
        };
        differences(&saved.data, &self.data).map(describe).collect()
    }
}

fn differences<'a, T: PartialEq>(
    before: &'a BTreeMap<String, T>,
    now: &'a BTreeMap<String, T>,
) -> impl Iterator<Item = (&'a String, Option<&'a T>, Option<&'a T>)> {
    let keys: BTreeSet<_> = before.keys().chain(now.keys()).collect();
    let pairs = keys
        .into_iter()
        .map(|key| (key, before.get(key), now.get(key)));
    pairs.filter(|(_, before, now)| before != now)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_newer_than_the_checkpoint_is_no_change_until_it_is_set() {
        let recipe = |keys: &[&str]| {
            let keys = keys.iter().map(|key| (key.to_string(), "0".to_owned()));
            Recipe {
                sections: [("fc".to_owned(), keys.collect())].into(),
                ..Recipe::default()
            }
        };
        let (saved, mut now) = (recipe(&["old"]), recipe(&["old", "new"]));
        assert_eq!(
            now.changed_settings(&saved),
            ["[fc] new was not set, and is now 0"]
        );
        now.defaults.insert(("fc".to_owned(), "new".to_owned()));
        assert!(now.changed_settings(&saved).is_empty());
    }
}
