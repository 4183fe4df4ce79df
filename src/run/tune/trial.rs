//! One trial: sized to the board, trained as far as it deserves, and judged as int8.

use std::path::Path;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::space::{Proposal, Settings, overrides};
use crate::data::Sets;
use crate::learner::Learner;
use crate::model::Model;
use crate::run::events::Listener;
use crate::run::export::{Conversion, OnBoard, Quantization, TfliteOptions};
use crate::run::folds::train_quietly;
use crate::run::job::Job;
use crate::run::measure::Metric;
use crate::run::train::{TrainOptions, fit_bins};
use crate::weights::{Initializer, Role};

/// The least and the most that sizes are scaled by.
const SCALES: [f64; 2] = [1.0 / 64.0, 1.5];
/// Of the largest scale that fits, in turn. The smaller ones show what size buys.
const SHARES: [f64; 6] = [1.0, 1.0, 0.7, 1.0, 1.0, 0.45];
/// A trained file may be a little larger than an untrained one.
const MARGIN: f64 = 1.01;
/// To this factor, the largest scale that fits is found.
const PRECISION: f64 = 1.03;
/// So many trials are never stopped, since there is nothing to hold them against.
const FIRST_TRIALS: usize = 3;

#[derive(Clone, Serialize, Deserialize)]
pub struct Trial {
    /// From 1.
    pub trial: usize,
    pub settings: Settings,
    pub flash_bytes: u64,
    pub ram_bytes: u64,
    /// Whether it is within the limits, and its int8 export would not be refused.
    pub fits: bool,
    pub changed_answers: f64,
    pub epochs: u64,
    pub stopped_early: bool,
    /// What trials are ranked by, and its best value in the first third of the epochs.
    pub metric: String,
    pub early_value: f64,
    /// Of the int8 file, but for the loss.
    #[serde(flatten)]
    pub figures: Map<String, Value>,
}

impl Trial {
    pub fn value(&self) -> f64 {
        self.figures
            .get(&format!("valid_{}", self.metric))
            .and_then(Value::as_f64)
            .unwrap_or(f64::NAN)
    }
}

pub struct Search<'a> {
    pub job: &'a Job,
    /// In bytes of flash and of RAM.
    pub limits: [Option<u64>; 2],
    pub metric: Metric,
    /// The model file that will be written, whose name an export holds.
    pub output: &'a Path,
}

impl Search<'_> {
    fn job_with(&self, settings: &Settings, folder: &Path) -> Result<Job> {
        let mut job = self.job.for_trial(folder.to_owned());
        job.options.overrides.extend(overrides(settings)?);
        Ok(job)
    }

    fn is_within(&self, needs: &OnBoard, margin: f64) -> bool {
        let needed = [needs.flash_bytes, needs.ram_bytes];
        self.limits
            .iter()
            .zip(needed)
            .all(|(limit, needed)| limit.is_none_or(|it| margin * needed as f64 <= it as f64))
    }

    /// With `untrained` sets, it measures only the size, on random weights.
    fn on_board(
        &self,
        mut model: Model,
        untrained: Option<&Sets>,
        fitted: &crate::data::Fitted,
        load: impl FnOnce(&mut Learner, &Model) -> Result<()>,
    ) -> Result<OnBoard> {
        self.output.clone_into(&mut model.path);
        let mut options = TfliteOptions {
            quantize: Some(Quantization::Int8),
            ..TfliteOptions::default()
        };
        if untrained.is_some() {
            options.calibration_samples = const { std::num::NonZero::new(32).unwrap() };
        }
        let conversion = Conversion {
            model: &model,
            fitted,
            samples: untrained.map(|it| &it.train),
            options: &options,
            limits: self.job.options.for_engine()?,
        };
        conversion.on_board(&mut self.job.options.learner(None)?, |learner| {
            load(learner, &model)
        })
    }

    /// The largest form of the proposal that fits the limits, or a share of that.
    fn sized(&self, proposal: &Proposal, index: usize, folder: &Path) -> Result<Settings> {
        let mut high = if index == 0 { 1.0 } else { SCALES[1] };
        let share = SHARES[index % SHARES.len()];
        if self.limits == [None; 2] {
            return Ok(proposal.at(high * share));
        }
        let load = |settings: &Settings| self.job_with(settings, folder)?.file()?.load(&[]);
        let sets = Sets::open(&load(&proposal.others)?)?;
        let needs = |scale: f64| {
            let mut model = load(&proposal.at(scale))?;
            // Equal biases would be stored once, and factors of 1 not at all.
            for spec in &mut model.weights {
                let is_even = match &spec.initializer {
                    Initializer::Values(values) => values.iter().all(|&it| it == 1.0),
                    other => matches!(other, Initializer::Zeros | Initializer::Ones),
                };
                if is_even && spec.role != Role::Statistic {
                    spec.initializer = Initializer::LecunUniform;
                }
            }
            self.on_board(model, Some(&sets), &sets.fitted, |learner, model| {
                learner.initialize(&model.weights)?;
                fit_bins(learner.store_mut()?, &sets.train, model.inputs[0].size())
            })
        };
        // A very narrow layer may need more RAM than a wider one, so the search comes from above.
        let (mut low, mut least) = (high, [u64::MAX; 2]);
        while let found = needs(low)?
            && !self.is_within(&found, MARGIN)
        {
            least = [
                least[0].min(found.flash_bytes),
                least[1].min(found.ram_bytes),
            ];
            (low, high) = (low / 2.0, low);
            ensure!(
                low >= SCALES[0],
                "even at its smallest the model needs {} bytes of flash and {} of RAM\n\
                 help: raise the limits, shorten the input, or take out a layer",
                least[0],
                least[1]
            );
        }
        while high > PRECISION * low {
            let middle = f64::sqrt(low * high);
            *(if self.is_within(&needs(middle)?, MARGIN) {
                &mut low
            } else {
                &mut high
            }) = middle;
        }
        Ok(proposal.at(low * share))
    }

    /// It goes on from whatever `folder` holds.
    pub fn run(
        &self,
        proposal: &Proposal,
        index: usize,
        folder: &Path,
        earlier: &[Trial],
        listener: Listener,
    ) -> Result<Trial> {
        let settings = self.sized(proposal, index, folder)?;
        let (job, wishes) = (
            self.job_with(&settings, folder)?,
            TrainOptions {
                resume: true,
                ..TrainOptions::default()
            },
        );
        let early_epochs = job.file()?.load(&[])?.settings.epochs.div_ceil(3);
        let mut early = job.clone();
        early.options.overrides.extend(overrides(&Settings::from([(
            "model.epochs".to_owned(),
            early_epochs.to_string(),
        )]))?);
        let mut done = train_quietly(&early, &wishes, listener)?;
        let mut values = Vec::new();
        job.directory().for_each_epoch(|record| {
            values.extend(
                record
                    .valid(self.metric)
                    .filter(|_| record.epoch <= early_epochs),
            );
            Ok(())
        })?;
        let cost = |value| self.metric.cost(value);
        let early_value = values
            .into_iter()
            .min_by(|a, b| cost(*a).total_cmp(&cost(*b)))
            .unwrap_or_default();
        let ahead = earlier
            .iter()
            .filter(|it| it.fits && cost(it.early_value) < cost(early_value))
            .count();
        let stopped_early = earlier.len() >= FIRST_TRIALS && 2 * ahead > earlier.len();
        if !stopped_early {
            done = train_quietly(&job, &wishes, listener)?;
        }

        let (model, mut chosen) = job.open()?.frozen().choose()?;
        chosen.metadata.fitted.assume_sound(&model);
        let needs = self.on_board(model, None, &chosen.metadata.fitted, |learner, model| {
            chosen.load(learner, model)
        })?;
        let mut figures = Map::from_iter(
            done.remove("best_valid_loss")
                .map(|loss| ("valid_loss".to_owned(), loss)),
        );
        for metric in Metric::ALL {
            let value = needs.scores.iter().find_map(|scores| metric.of(scores));
            figures.extend(value.map(|value| (format!("valid_{metric}"), value.into())));
        }
        Ok(Trial {
            trial: index + 1,
            settings,
            flash_bytes: needs.flash_bytes,
            ram_bytes: needs.ram_bytes,
            fits: self.is_within(&needs, 1.0)
                && 100.0 * needs.changed_answers <= TfliteOptions::default().tolerance,
            changed_answers: needs.changed_answers,
            epochs: done
                .get("epoch")
                .and_then(Value::as_u64)
                .unwrap_or_default(),
            stopped_early,
            metric: self.metric.to_string(),
            early_value,
            figures,
        })
    }
}
