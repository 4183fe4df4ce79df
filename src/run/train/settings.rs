//! When a run saves and stops, and where its copies go.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tracing::warn;

use crate::config::Property;
use crate::model::{MODEL, Model};
use crate::ranks::Ranks;
use crate::run::keys::RUN;
use crate::run::measure::{Metric, Target};
use crate::weights::{self, Format};

const VALIDATION_KEYS: [&Property; 2] = [
    &RUN.best_metric.property,
    &RUN.early_stopping_patience.property,
];

#[derive(Default)]
pub struct Settings {
    pub last_epoch: usize,
    /// Counted from the start of the run.
    pub max_steps: Option<u64>,
    pub threads: usize,
    pub ranks: Ranks,
    pub best_metric: Option<Metric>,
    pub patience: Option<usize>,
    pub save_every_steps: Option<usize>,
    pub save_every: Option<Duration>,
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
        if validated.is_none() && keys.is_set(MODEL.save_best_path) {
            warn!("without a validation set no epoch is best, so `save_best_path` is not written");
        }
        let fits = |metric: &Metric| metric.applies_to(validated.unwrap_or_default());
        let fitting: Vec<_> = Metric::ALL.into_iter().filter(fits).collect();
        let best_metric = match keys.get(RUN.best_metric) {
            None => None,
            Some(name) => match fitting.iter().find(|metric| metric.name() == name) {
                Some(&metric) => Some(metric),
                None => {
                    let names: Vec<_> = fitting.iter().map(|metric| metric.name()).collect();
                    let error =
                        keys.error(RUN.best_metric, format!("this model's task has no {name}"));
                    bail!(error.help(format!("write one of {}", names.join(", "))));
                }
            },
        };
        Ok(Self {
            best_metric,
            patience: keys.get(RUN.early_stopping_patience),
            save_every_steps: keys.get(RUN.save_every_steps),
            save_every: Some(Duration::from_secs(keys.get(RUN.save_every_seconds) as u64)),
            last_epoch: model.settings.epochs,
            ..Self::default()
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
        (MODEL.save_path, &settings.save_path),
        (MODEL.save_best_path, &settings.save_best_path),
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
