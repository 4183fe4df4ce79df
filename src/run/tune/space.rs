//! What a search may change, and what each of its trials does change.

use std::collections::BTreeMap;

use anyhow::{Context, Error, Result, ensure};

use crate::config::Override;
use crate::model::{Model, SpeltKey};
use crate::run::job::ModelFile;

const SIZE_KEYS: [&str; 4] = ["filters", "unit", "members", "hidden_unit"];
/// Each takes a few loads of the model to find.
const MOST_SIZES: usize = 64;
const RATE_FACTORS: [f64; 4] = [0.5, 1.0, 2.0, 3.0];

/// Values by `section.key`.
pub type Settings = BTreeMap<String, String>;

pub fn overrides(settings: &Settings) -> Result<Vec<Override>> {
    settings
        .iter()
        .map(|(key, value)| format!("{key}={value}").parse().map_err(Error::msg))
        .collect()
}

/// Keys that must have one value, such as the widths of layers that are added.
struct Size {
    keys: Vec<String>,
    written: usize,
    least: usize,
}

pub struct Space {
    sizes: Vec<Size>,
    rate: Option<(String, f64)>,
    /// The user's keys, each with its values.
    listed: Vec<(String, Vec<String>)>,
}

/// A trial, but for the common scale of its sizes.
pub struct Proposal<'a> {
    sizes: Vec<(&'a Size, f64)>,
    pub others: Settings,
}

impl Space {
    /// Each of `lists` is as `SECTION.KEY=A,B,C`.
    pub fn of(file: &ModelFile, model: &Model, lists: &[String]) -> Result<Self> {
        let listed: Vec<_> = lists
            .iter()
            .map(|list| parse_list(file, list))
            .collect::<Result<_>>()?;
        let name = |it: &SpeltKey| format!("{}.{}", it.section, it.key);
        let mut keys = model.spelt_out();
        keys.retain(|it| listed.iter().all(|(key, _)| *key != name(it)));
        let is_rate = |it: &&SpeltKey| matches!(&*it.key, "learning_rate" | "max_learning_rate");
        let rate = keys
            .iter()
            .rfind(is_rate)
            .and_then(|it| Some((name(it), it.value.parse().ok()?)));

        // A size is free if the model loads with another, and still gives the same outputs.
        let takes = |keys: &[String], size: usize| {
            let settings = keys
                .iter()
                .map(|key| (key.clone(), size.to_string()))
                .collect();
            overrides(&settings)
                .and_then(|it| file.load(&it))
                .is_ok_and(|it| it.outputs == model.outputs)
        };
        let free = |keys: Vec<String>, written: usize| {
            let mut smaller = [1, written / 8, written / 4, written / 2].into_iter();
            let least = smaller
                .find(|&size| size > 0 && takes(&keys, size))
                .unwrap_or(written);
            takes(&keys, 2 * written).then_some(Size {
                keys,
                written,
                least,
            })
        };
        let (mut sizes, mut bound) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for key in keys
            .iter()
            .filter(|it| SIZE_KEYS.contains(&&*it.key))
            .take(MOST_SIZES)
        {
            let written = key.value.parse()?;
            match free(vec![name(key)], written) {
                Some(size) => sizes.push(size),
                None => bound.entry(written).or_default().push(name(key)),
            }
        }
        sizes.extend(
            bound
                .into_iter()
                .filter_map(|(written, keys)| free(keys, written)),
        );
        Ok(Self {
            sizes,
            rate,
            listed,
        })
    }

    /// The first keeps the model's own proportions and rate. Each listed value has its turn before any has two.
    pub fn proposal(&self, trial: usize, seed: u64) -> Proposal<'_> {
        let mut random =
            fastrand::Rng::with_seed(seed.wrapping_mul(1 << 20).wrapping_add(trial as u64));
        let spread = if trial == 0 { 0.0 } else { 0.5 };
        let sizes = self
            .sizes
            .iter()
            .map(|size| (size, f64::exp2(spread * (2.0 * random.f64() - 1.0))))
            .collect();
        let mut others = Settings::new();
        if let Some((key, rate)) = self.rate.as_ref().filter(|_| trial > 0) {
            others.insert(
                key.clone(),
                ((rate * RATE_FACTORS[random.u8(..4) as usize]) as f32).to_string(),
            );
        }
        for (key, values) in &self.listed {
            let place = if trial < values.len() {
                trial
            } else {
                random.u64(..values.len() as u64) as usize
            };
            others.insert(key.clone(), values[place].clone());
        }
        Proposal { sizes, others }
    }
}

fn parse_list(file: &ModelFile, list: &str) -> Result<(String, Vec<String>)> {
    let (key, values) = list
        .split_once('=')
        .with_context(|| format!("--try takes SECTION.KEY=A,B,C, not `{list}`"))?;
    let key = key.trim().to_lowercase();
    ensure!(
        !key.starts_with("test_set."),
        "--try {key}: a search never reads the test set"
    );
    let values = Vec::from_iter(
        values
            .split(if values.contains('|') { '|' } else { ',' })
            .map(|it| it.trim().to_owned()),
    );
    for value in &values {
        file.load(&overrides(&Settings::from([(key.clone(), value.clone())]))?)
            .with_context(|| format!("--try {key} cannot be {value}"))?;
    }
    Ok((key, values))
}

impl Proposal<'_> {
    pub fn at(&self, scale: f64) -> Settings {
        let mut settings = self.others.clone();
        for (size, ratio) in &self.sizes {
            let wanted = size.written as f64 * ratio * scale;
            // A board's kernels work on a few channels at once.
            let step = if wanted < 12.0 {
                1
            } else if wanted < 32.0 {
                2
            } else {
                4
            };
            let value = ((wanted / step as f64).round() as usize * step).max(size.least);
            let value = if (wanted - size.written as f64).abs() < 0.5 {
                size.written
            } else {
                value
            };
            settings.extend(size.keys.iter().map(|key| (key.clone(), value.to_string())));
        }
        settings
    }
}
