//! Everything that decides a run's weights, so that a later command can say what has changed.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::config::Remembered;
use crate::data::{Set, Sets};
use crate::diagnostic::Input;
use crate::model::{Model, SpeltKey};
use crate::weights::file_digest;

/// `[Model]` keys that decide how long a run lasts or what it costs, and not what it computes.
const FREE_MODEL_KEYS: &[&str] = &[
    "epochs",
    "early_stopping_patience",
    "save_every_steps",
    "save_every_seconds",
    // The checkpoint knows that model by its digest.
    "pretrained",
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
    "inputs_first",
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
    "optimizer",
    "learningratescheduler",
    "train_set",
    "valid_set",
];
/// The `[Model]` key that decides which weights a checkpoint has.
const SHARE_BY_NAME: &str = "share_by_name";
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
    /// The digest of each `.tflite` file, by its layer.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    backbones: BTreeMap<String, String>,
    /// The digest of the file that training started from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base: Option<String>,
    /// Those that concern the network; `Origin` has those that concern files.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub overrides: Vec<Remembered>,
}

/// Whether the key can change without a run's becoming another.
pub fn is_free(section: &str, key: &str) -> bool {
    key == "engine"
        || section == "model" && (key.ends_with("path") || FREE_MODEL_KEYS.contains(&key))
}

/// Whether the key says where files are, or how they are read.
pub fn concerns_files(it: &Remembered) -> bool {
    is_path(&it.key) || it.section.ends_with("_set") || it.section == "dataset"
}

/// Whether the key decides which weights there are, or what they compute.
pub fn shapes_the_network(section: &str, key: &str) -> bool {
    match section {
        "model" => ["input_layers", SHARE_BY_NAME, "quantize_aware"].contains(&key),
        _ if OTHER_THAN_LAYERS.contains(&section) => false,
        _ => !key.ends_with("_initializer") && !TRAINING_LAYER_KEYS.contains(&key),
    }
}

pub fn is_path(key: &str) -> bool {
    key.ends_with("path") || ["backbone", "traindata", "validdata", "testdata"].contains(&key)
}

impl Recipe {
    /// The data is recorded once training has it.
    pub fn new(model: &Model, base: Option<Input>) -> Result<Self> {
        let mut backbones = BTreeMap::new();
        for (layer, file) in model.backbone_files() {
            backbones.insert(
                layer.to_owned(),
                model.backbones.get(file.into())?.digest.clone(),
            );
        }
        let mut overrides = model.overrides.clone();
        overrides.retain(|it| !is_free(&it.section, &it.key) && !concerns_files(it));
        Ok(Self {
            backbones,
            base: base.map(file_digest).transpose()?,
            overrides,
            ..Self::of_settings(model)
        })
    }

    /// Version 1 shared only weights of one name, so a head that names an embedding has its own matrix.
    pub fn assume_sharing_by_name(&mut self) {
        if self
            .sections
            .values()
            .any(|keys| keys.contains_key("shared_from"))
        {
            self.overrides
                .push(Remembered::added("model", SHARE_BY_NAME, "true"));
            if let Some(keys) = self.sections.get_mut("model") {
                keys.insert(SHARE_BY_NAME.to_owned(), "true".to_owned());
            }
        }
    }

    /// Each setting by `section.key`, and the data and the files that it was trained on.
    pub fn facts(&self) -> BTreeMap<String, String> {
        let keys = self.sections.iter().flat_map(|(section, keys)| {
            keys.iter()
                .map(move |(key, value)| (format!("{section}.{key}"), value))
        });
        let data = self
            .data
            .iter()
            .map(|(set, print)| (format!("{set} data"), print));
        let backbones = self
            .backbones
            .iter()
            .map(|(layer, digest)| (format!("{layer} file"), digest));
        let base = self
            .base
            .iter()
            .map(|digest| ("starting weights".to_owned(), digest));
        keys.chain(data)
            .chain(backbones)
            .chain(base)
            .map(|(name, value)| (name, value.clone()))
            .collect()
    }

    /// Each as a text that only the same one gives.
    pub fn settings_and_data(&self) -> [String; 2] {
        [
            format!("{:?}", (&self.sections, &self.backbones)),
            format!("{:?}", self.data),
        ]
    }

    pub fn record_data(&mut self, sets: &Sets) {
        self.data = Self::fingerprints(sets);
    }

    fn fingerprints(sets: &Sets) -> BTreeMap<String, String> {
        let sets = [
            ("training", Some(&sets.train)),
            ("validation", sets.valid.as_ref()),
        ];
        let print = |(name, set): (&str, Option<&Set>)| Some((name.to_owned(), set?.fingerprint()));
        sets.into_iter().filter_map(print).collect()
    }

    /// The part that is known before any data is read.
    fn of_settings(model: &Model) -> Self {
        let mut sections = BTreeMap::<_, BTreeMap<_, _>>::new();
        let mut defaults = BTreeSet::new();
        for SpeltKey {
            section,
            key,
            value,
            is_added_default,
        } in model.spelt_out()
        {
            // Files may move: they are known by their digests.
            let is_left_out = key.ends_with("path")
                || key == "buffer_size"
                || section == "test_set"
                || is_free(&section, &key);
            if is_added_default {
                defaults.insert((section.clone(), key.clone()));
            }
            if !is_left_out {
                sections.entry(section).or_default().insert(key, value);
            }
        }
        Self {
            sections,
            defaults,
            ..Self::default()
        }
    }

    /// One line for each edit since this was recorded that a resumed run cannot take.
    pub fn changed_run(&self, model: &Model) -> Result<Vec<String>> {
        let changes = Self::of_settings(model).changed_settings(self);
        Ok([changes, self.changed_backbones(model)?].concat())
    }

    /// One line for each edit since this was recorded that changes what the weights compute.
    pub fn changed_inference(&self, model: &Model) -> Result<Vec<String>> {
        let (mut saved, mut now) = (
            self.clone().forward_pass(),
            Self::of_settings(model).forward_pass(),
        );
        if model.tokens.is_some_and(|it| it.takes_any_length) {
            let sections = saved.sections.values_mut().chain(now.sections.values_mut());
            sections.for_each(|keys| drop(keys.remove("input_shape")));
        }
        // A best checkpoint of version 1 holds only its layers.
        now.sections
            .retain(|name, _| name != "model" || saved.sections.contains_key(name));
        for (name, keys) in &mut now.sections {
            // A new LoRA pair adds nothing, whatever its scale.
            let had = |key| {
                self.sections
                    .get(name)
                    .is_some_and(|keys| keys.contains_key(key))
            };
            if !had("lora_rank") && !had("lora_alpha") {
                keys.remove("lora_alpha");
            }
        }
        Ok([now.changed_settings(&saved), self.changed_backbones(model)?].concat())
    }

    fn changed_backbones(&self, model: &Model) -> Result<Vec<String>> {
        let mut changes = Vec::new();
        for (layer, file) in model.backbone_files() {
            if let Some(before) = self.backbones.get(layer)
                && let now = model.backbones.get(file.into())?.digest.clone()
                && now != *before
            {
                changes.push(format!(
                    "[{layer}] {} is another file: its SHA-256 was {before:.12}, and is now {now:.12}",
                    file.display()
                ));
            }
        }
        Ok(changes)
    }

    /// The part that decides what given weights compute.
    fn forward_pass(mut self) -> Self {
        self.sections
            .retain(|name, _| !OTHER_THAN_LAYERS.contains(&name.as_str()));
        for (name, keys) in &mut self.sections {
            // Loading the weights shows whether they are shared alike.
            keys.retain(|key, _| key != SHARE_BY_NAME && shapes_the_network(name, key));
        }
        self
    }

    /// One line for each difference in the model file.
    fn changed_settings(&self, saved: &Self) -> Vec<String> {
        let mut changes = Vec::new();
        for (section, before, now) in differences(&saved.sections, &self.sections) {
            let (Some(before), Some(now)) = (before, now) else {
                let change = if now.is_some() { "is new" } else { "is gone" };
                changes.push(format!("[{section}] {change}"));
                continue;
            };
            for (key, before, now) in differences(before, now) {
                let is_new =
                    before.is_none() && self.defaults.contains(&(section.clone(), key.clone()));
                // Version 1 recorded the engine.
                if is_new || is_free(section, key) {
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
    pub fn changed_data(&self, sets: &Sets) -> Vec<String> {
        let describe = |(set, before, now): (&String, Option<&String>, Option<&String>)| {
            let [before, now] = [before, now].map(|print| print.map_or("none", String::as_str));
            format!("the {set} data was {before}, and is now {now}")
        };
        differences(&self.data, &Self::fingerprints(sets))
            .map(describe)
            .collect()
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
