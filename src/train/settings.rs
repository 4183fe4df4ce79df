//! The `[Model]` keys that only training reads.

use std::fs;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use tracing::warn;

use super::{Metric, Target};
use crate::config::{Kind, Property, Table};
use crate::model::Model;
use crate::weights::{self, Format};

pub const MODEL_KEYS: Table = &[
    Property::new(
        "best_metric",
        Kind::Choice(Metric::NAMES),
        "The validation figure that picks the best epoch; by default accuracy, f1 if a class is rare, else loss.",
    ),
    Property::new(
        "early_stopping_patience",
        Kind::Positive,
        "Stop after this many epochs without a new best.",
    ),
    Property::new(
        "save_every_steps",
        Kind::Positive,
        "Also save the last checkpoint every this many steps.",
    ),
    Property::new(
        "cache_frozen_layers",
        Kind::Bool,
        "Compute the outputs of frozen first layers once, and keep them in a temporary file.",
    )
    .default("true"),
];

const VALIDATION_KEYS: [&str; 2] = ["best_metric", "early_stopping_patience"];

pub struct Settings {
    pub best_metric: Option<Metric>,
    pub patience: Option<usize>,
    pub save_every_steps: Option<usize>,
}

impl Settings {
    /// `validated` holds what the validation set measures, if there is one.
    pub fn read(model: &Model, validated: Option<&[Target]>) -> Result<Self> {
        let keys = &model.settings.keys;
        if validated.is_none()
            && let Some(key) = VALIDATION_KEYS.into_iter().find(|key| keys.is_set(key))
        {
            let error = keys.error(key, format!("`{key}` needs a validation set"));
            bail!(
                error.help("add a [valid_set] section, or `validation_split = 0.2` to [train_set]")
            );
        }
        if validated.is_none() && keys.is_set("save_best_path") {
            warn!("without a validation set no epoch is best, so `save_best_path` is not written");
        }
        let fits = |metric: &Metric| metric.applies_to(validated.unwrap_or_default());
        let fitting: Vec<_> = Metric::ALL.into_iter().filter(fits).collect();
        let best_metric = match keys.get::<Option<&str>>("best_metric") {
            None => None,
            Some(name) => match fitting.iter().find(|metric| metric.name() == name) {
                Some(&metric) => Some(metric),
                None => {
                    let names: Vec<_> = fitting.iter().map(|metric| metric.name()).collect();
                    let error =
                        keys.error("best_metric", format!("this model's task has no {name}"));
                    bail!(error.help(format!("write one of {}", names.join(", "))));
                }
            },
        };
        Ok(Self {
            best_metric,
            patience: keys.get("early_stopping_patience"),
            save_every_steps: keys.get("save_every_steps"),
        })
    }
}

/// Refuses now the copies that could not be written at the end of an epoch, and makes their folders.
pub fn prepare_copies(model: &Model) -> Result<()> {
    let prepare = |path: &Path| {
        if Format::of(path)? == Format::Bin {
            weights::check_bin(&model.weights)?;
        }
        ensure!(!path.is_dir(), "it is a folder");
        path.parent().map(fs::create_dir_all).transpose()?;
        Ok(())
    };
    let settings = &model.settings;
    let copies = [
        ("save_path", &settings.save_path),
        ("save_best_path", &settings.save_best_path),
    ];
    for (key, path) in copies {
        if let Some(path) = path
            && let Err(error) = prepare(path)
        {
            bail!(
                settings
                    .keys
                    .error(key, format!("cannot write {}: {error:#}", path.display()))
            );
        }
    }
    Ok(())
}
