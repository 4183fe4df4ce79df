//! Where the sets lie, and their sections in a model file.

use std::path::{self, Path};

use anyhow::{Context, Result};

use super::ini::Ini;
use crate::config::as_value;
use crate::data::{Place, READING_KEYS, Split};

pub struct Places<'a> {
    /// The training set first.
    pub sets: Vec<(Split, Place)>,
    /// Of the model file.
    pub folder: &'a Path,
}

impl<'a> Places<'a> {
    pub fn of(data: &Path, folder: &'a Path) -> Result<Self> {
        let sets = Place::sets(data);
        for (_, place) in &sets {
            [&place.path]
                .into_iter()
                .chain(&place.masks)
                .try_for_each(|it| data_path(it, folder).map(drop))?;
        }
        Ok(Self { sets, folder })
    }

    pub fn training(&self) -> &Place {
        &self.sets[0].1
    }

    /// Of the training set, the share to hold out.
    pub fn share(&self, usual: f64) -> f64 {
        if self.sets.iter().any(|it| it.0 == Split::Valid) {
            0.0
        } else {
            usual
        }
    }

    pub fn note(&self) -> Option<String> {
        let sets = Vec::from_iter(
            self.sets
                .iter()
                .map(|(split, place)| format!("{} is the {split} set", place.path.display())),
        );
        (sets.len() > 1).then(|| format!("The data is split already: {}.", sets.join(", ")))
    }

    /// `keys` are the training set's, with their reasons, and start with its type. `backgrounds` is a folder in it.
    pub fn write(
        &self,
        ini: &mut Ini,
        keys: &[(&str, String, &str)],
        backgrounds: Option<&str>,
        share: f64,
    ) {
        let spelt = |path: &Path| data_path(path, self.folder).unwrap_or_default();
        for (split, place) in &self.sets {
            ini.section(&format!("{split}_set"));
            let is_training = *split == Split::Train;
            ini.explained(
                keys[0].0,
                &keys[0].1,
                if is_training { keys[0].2 } else { "" },
            );
            ini.key("path", spelt(&place.path));
            place
                .masks
                .iter()
                .for_each(|masks| ini.key("mask_path", spelt(masks)));
            // The rest is fitted on the training set.
            let is_for_all = |key: &str| {
                READING_KEYS.iter().any(|it| it.name == key)
                    || key == "text"
                    || key == "label" && keys[0].1 == "text"
            };
            for (key, value, reason) in keys[1..]
                .iter()
                .filter(|it| is_training || is_for_all(it.0))
            {
                ini.explained(key, value, reason);
            }
            if let Some(folder) = backgrounds.filter(|_| is_training) {
                ini.explained(
                    "noise_path",
                    spelt(&place.path.join(folder)),
                    "gives half of the noise",
                );
            }
            if is_training && self.share(share) > 0.0 {
                ini.explained(
                    "validation_split",
                    share,
                    "held out, to measure the model on",
                );
            }
        }
    }
}

/// The data's path as a model file in `folder` spells it.
pub fn data_path(data: &Path, folder: &Path) -> Result<String> {
    let absolute = path::absolute(data)?;
    let relative = absolute.strip_prefix(folder).unwrap_or(&absolute);
    let text = relative
        .to_str()
        .filter(|text| !text.contains(['\n', '\r']));
    let text = text
        .with_context(|| format!("a model file cannot spell the path {relative:?}; rename it"))?;
    Ok(as_value(if text.is_empty() { "." } else { text }))
}
