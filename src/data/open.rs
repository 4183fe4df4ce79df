//! From a model's data sections, or the files given to `predict`, to sets.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::arrays::{Arrays, Format};
use super::augment::{Augmentation, Disturbance};
use super::csv::{Table, holds_logs, is_log_file};
use super::fitted::Fitted;
use super::keys::{
    ARRAYS, CSV, EVERY_SET, FILE, FITTED_KEYS, SCALING_KEYS, TRAINING_SET, has_recordings, is_on,
};
use super::loader::queue_depth;
use super::media;
use super::ports::{Ports, Target};
use super::random::Random;
use super::scaling::{Affine, Moments, channel_shape};
use super::set::{Set, for_each_sample};
use super::source::{Chain, Source};
use super::split::{Splitter, normal_part, split_key};
use super::text::Texts;
use super::watch::Watch;
use crate::config::{Properties, Property};
use crate::model::{Model, Port};

/// One of a model's data sets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub enum Split {
    /// What it learns from
    Train,
    /// What picks the best epoch
    Valid,
    /// What it is finally measured on
    Test,
}

impl fmt::Display for Split {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Split::Train => "train",
            Split::Valid => "valid",
            Split::Test => "test",
        })
    }
}

fn section(model: &Model, split: Split) -> Option<&Properties> {
    let name = format!("{split}_set");
    model.data.iter().find(|keys| keys.name == name)
}

/// All that training reads.
pub struct Sets {
    pub train: Set,
    pub valid: Option<Set>,
    pub test: Option<Set>,
    pub fitted: Fitted,
}

/// What has been fitted before a run reads its data.
pub enum Basis {
    Nothing,
    /// By the run that made its starting weights. What still applies is kept.
    Earlier(Fitted),
    /// By this run, before it was stopped.
    Same(Fitted),
}

impl Sets {
    pub fn open(model: &Model) -> Result<Self> {
        Self::open_on(Basis::Nothing, model)
    }

    pub fn open_on(basis: Basis, model: &Model) -> Result<Self> {
        let keys = section(model, Split::Train).context(
            "the model has no training data; add a [train_set] section with `type` and `path`",
        )?;
        check_sections(model, keys)?;
        let ports = Ports::of(model);
        let is_resumed = matches!(basis, Basis::Same(_));
        let (mut fitted, earlier) = match basis {
            Basis::Nothing => Default::default(),
            Basis::Earlier(earlier) => (Fitted::default(), earlier),
            Basis::Same(fitted) => (fitted, Fitted::default()),
        };
        fitted.holdout = fitted.holdout.or(earlier.holdout.clone());
        let watch = Watch::start(keys);
        let (train, held_out) = open_section(keys, &ports, &mut fitted, &earlier)?;
        if !is_resumed {
            fit_scaling(keys, &ports, Some(&*train), &mut fitted)?;
            fitted.keep_scaling(&earlier, &ports, is_on(keys, EVERY_SET.standardize));
        }
        let set = |source| {
            Set::checked(source, &ports, &fitted).map(|set| set.with_keys(keys, watch.clone()))
        };
        Ok(Self {
            train: Set {
                augmentation: Augmentation::new(keys, model, &fitted)?,
                disturbance: Disturbance::new(keys, &ports, &fitted)?,
                ..set(train)?
            },
            valid: match held_out {
                Some(source) => Some(set(source)?),
                None => Set::open(model, Split::Valid, &fitted)?,
            },
            test: Set::open(model, Split::Test, &fitted)?,
            fitted,
        })
    }
}

impl Fitted {
    /// What a pretrained model brings along: how its pictures are prepared, and its own classes.
    fn of_base(model: &Model) -> Result<Self> {
        let (mut fitted, ports) = (Self::default(), Ports::of(model));
        if let Some(keys) = &model.preparation {
            fitted.media = Some(media::Media::Images(media::Framing::of(keys)));
            fit_scaling(keys, &ports, None, &mut fitted)?;
        }
        let labels = model.base.as_ref().map(|it| it.folder.labels());
        if let Some((port, labels)) = ports
            .label_ports()
            .next()
            .zip(labels)
            .filter(|(port, it)| port.size() == it.len())
        {
            fitted.output_mut(&port.name).classes = Some(labels);
        }
        Ok(fitted)
    }

    /// For weights that bring none: what training on this model's data would fit.
    pub fn refit(model: &Model) -> Result<Self> {
        let mut fitted = Self::default();
        let splits = [Split::Train, Split::Valid, Split::Test];
        let Some(keys) = splits.into_iter().find_map(|split| section(model, split)) else {
            return Self::of_base(model);
        };
        let ports = Ports::of(model);
        let is_text =
            keys.get(EVERY_SET.r#type) == "text" && !model.tokens.is_some_and(|it| it.is_decoder);
        let needs_data = is_text
            || matches!(keys.get(EVERY_SET.r#type), "csv" | "dir")
            || is_on(keys, EVERY_SET.standardize)
            || is_on(keys, EVERY_SET.standardize_labels);
        let opened = needs_data
            .then(|| open_section(keys, &ports, &mut fitted, &Self::default()))
            .transpose();
        let source = opened.context(
            "these weights hold no class names or scaling, so they are taken from the data",
        )?;
        fit_scaling(
            keys,
            &ports,
            source.as_ref().map(|(train, _)| &**train),
            &mut fitted,
        )?;
        Ok(fitted)
    }
}

impl Set {
    /// `None` if the model has no such set.
    pub fn open(model: &Model, split: Split, fitted: &Fitted) -> Result<Option<Self>> {
        let training = section(model, Split::Train);
        let splitting = training.filter(|keys| split == Split::Valid && split_key(keys).is_some());
        let Some(keys) = splitting.or(section(model, split)) else {
            return Ok(None);
        };
        let ports = Ports::of(model);
        // A set of another form than the training set's may have to fit something for itself.
        let mut fitted = fitted.clone();
        let watch = Watch::start(keys);
        let (source, held_out) = open_section(keys, &ports, &mut fitted, &Fitted::default())?;
        let source = held_out.filter(|_| split == Split::Valid).unwrap_or(source);
        let differs = |key| training.is_some_and(|training| disagrees(keys, training, key));
        if SCALING_KEYS.into_iter().any(differs) {
            fitted.scaling = fixed_scaling(keys, &ports, &fitted)?;
        }
        Ok(Some(
            Self::checked(source, &ports, &fitted)?.with_keys(keys, watch),
        ))
    }

    /// The samples in these files and folders, each known by its extension. They have no labels.
    /// An image that cannot be decoded within the limit is refused.
    pub fn for_prediction(
        memory_limit: Option<u64>,
        inputs: &[Port],
        paths: &[PathBuf],
        fitted: &Fitted,
    ) -> Result<Self> {
        Self::of_files(
            Ports::without_labels(inputs, memory_limit),
            paths,
            &[],
            fitted,
        )
    }

    /// The same for a model, and after them these `texts`.
    pub fn for_model(
        model: &Model,
        paths: &[PathBuf],
        texts: &[String],
        fitted: &Fitted,
    ) -> Result<Self> {
        Self::of_files(
            Ports {
                labels: Vec::new(),
                sample_rates: Vec::new(),
                ..Ports::of(model)
            },
            paths,
            texts,
            fitted,
        )
    }

    fn of_files(
        ports: Ports,
        paths: &[PathBuf],
        texts: &[String],
        fitted: &Fitted,
    ) -> Result<Self> {
        let is_media = |path: &PathBuf| {
            path.is_dir() && !(fitted.table.is_some() && holds_logs(path)) || media::is_media(path)
        };
        let mut sources = Vec::new();
        for paths in paths.chunk_by(|first, second| is_media(first) && is_media(second)) {
            sources.push(match is_media(&paths[0]) {
                true => Box::new(media::open_files(paths, &ports, fitted)?),
                false => open_input(&paths[0], &ports, fitted)?,
            });
        }
        if !texts.is_empty() {
            sources.push(Box::new(Texts::of(texts, &ports, fitted)?));
        }
        ensure!(!sources.is_empty(), "there is no input to predict from");
        Self::checked(Arc::new(Chain::new(sources)), &ports, fitted)
    }
}

fn open_input(path: &Path, ports: &Ports, fitted: &Fitted) -> Result<Box<dyn Source>> {
    path.metadata().with_context(|| {
        let advice = fitted
            .text
            .as_ref()
            .map_or("", |_| " as a file (a text goes after --text)");
        format!("cannot open {}{advice}", path.display())
    })?;
    media::check_extension(path)?;
    if let Some(list) = fitted.list.as_ref().filter(|_| is_log_file(path)) {
        return Ok(Box::new(media::open_files(
            &list.files_in(path)?,
            ports,
            fitted,
        )?));
    }
    let name = path
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .to_lowercase();
    let name = name.trim_end_matches(".gz");
    Ok(
        match name.rsplit_once('.').map(|(_, extension)| extension) {
            Some("dat") => Box::new(Arrays::dat(path, ports, None)?),
            Some("csv" | "tsv" | "txt" | "jsonl" | "ndjson" | "json" | "xlsx" | "parquet")
                if ports.tokens.is_some() && fitted.table.is_none() =>
            {
                Box::new(Texts::for_prediction(path, ports, fitted)?)
            }
            Some("csv" | "tsv" | "txt" | "xlsx" | "parquet") => {
                Box::new(Table::for_prediction(path, ports, fitted)?)
            }
            Some("npy") => Box::new(Arrays::open(Format::Npy, path, None, ports)?),
            _ if name.contains("idx") || name.ends_with("ubyte") => {
                Box::new(Arrays::open(Format::Idx, path, None, ports)?)
            }
            _ if fitted.table.is_some() => Box::new(Table::for_prediction(path, ports, fitted)?),
            _ => bail!(
                "cannot tell what {} holds; inputs are folders, or end in .csv, .tsv, .xlsx, .parquet, .dat, \
             .npy or .idx, or are pictures or clips",
                path.display()
            ),
        },
    )
}

/// A section's samples, and those that it holds out for validation.
type Parts = (Arc<dyn Source>, Option<Arc<dyn Source>>);

/// Uses what `fitted` holds, and fits what it lacks, after the pattern of `earlier`.
fn open_section(
    keys: &Properties,
    ports: &Ports,
    fitted: &mut Fitted,
    earlier: &Fitted,
) -> Result<Parts> {
    // The optimizer then leaves every reader out of a library.
    ensure!(
        cfg!(feature = "files"),
        "this build reads no data files; it needs the feature `files`"
    );
    if let Some(path) = keys.try_get(FILE.path) {
        require_file(keys, FILE.path, path)?;
    }
    let (mut table, mut groups) = (None, None);
    let source: Arc<dyn Source> = match keys.get(EVERY_SET.r#type) {
        "file" => Arc::new(Arrays::dat(
            keys.get(FILE.path),
            ports,
            Some(keys.get(FILE.ignore_trailing_bytes)),
        )?),
        "idx" => Arc::new(open_arrays(Format::Idx, keys, ports)?),
        "npy" => Arc::new(open_arrays(Format::Npy, keys, ports)?),
        "csv" => table
            .insert(Arc::new(Table::open(keys, ports, fitted, earlier)?))
            .clone(),
        "dir" => media::open_section(keys, ports, fitted, earlier, &mut groups)?,
        "text" => Arc::new(Texts::open(keys, ports, fitted, earlier)?),
        _ => Arc::new(Random::new(keys, ports)),
    };
    let has_classes = |(port, target): &(Port, Target)| match target {
        Target::Class => port.size() == port.shape[2],
        Target::Flags | Target::Anomaly => port.size() == 1,
        Target::Values => fitted.classes(&port.name).is_some(),
    };
    let key = split_key(keys);
    let stratified = key.is_some()
        && keys.get(TRAINING_SET.stratify)
        && ports.labels.first().is_some_and(has_classes);
    let table = table.as_deref();
    let splitter = Splitter {
        keys,
        ports,
        source,
        table,
        groups,
        stratified,
    };
    let trained = |source| match ports.finds_anomalies() && keys.name == "train_set" {
        true => normal_part(source, ports),
        false => Ok(source),
    };
    let Some(key) = key else {
        if keys.name == "train_set" {
            fitted.holdout = Some(splitter.without_split()?);
        }
        return Ok((trained(splitter.source)?, None));
    };
    let [train, valid] = splitter.split(key, &mut fitted.holdout)?;
    Ok((trained(train)?, Some(valid)))
}

fn require_file(keys: &Properties, key: &Property, path: &Path) -> Result<()> {
    match path.metadata() {
        Ok(_) => Ok(()),
        Err(error) => bail!(keys.error(key, format!("cannot open {}: {error}", path.display()))),
    }
}

fn open_arrays(format: Format, keys: &Properties, ports: &Ports) -> Result<Arrays> {
    let labels = keys
        .get(ARRAYS.label_path)
        .filter(|_| !ports.labels.is_empty());
    match labels {
        Some(path) => require_file(keys, ARRAYS.label_path, path)?,
        None if ports.labels.is_empty() => {}
        None => {
            let message = format!("[{}] needs `label_path`, the file of labels", keys.name);
            bail!(keys.error(ARRAYS.label_path, message));
        }
    }
    let arrays = Arrays::open(format, keys.get(FILE.path), labels, ports)?;
    if keys.name == "train_set" {
        arrays.check_resolution()?;
    }
    Ok(arrays)
}

/// Whether `keys` sets this key to something else than `other` does.
fn disagrees(keys: &Properties, other: &Properties, key: &Property) -> bool {
    let [own, other] = [keys, other].map(|keys| keys.iter().find(|(name, _)| *name == key));
    keys.is_set(key) && own != other
}

fn check_sections(model: &Model, training: &Properties) -> Result<()> {
    if let Some((key, valid)) = split_key(training).zip(section(model, Split::Valid)) {
        let error = training.error(key, "the model has two validation sets");
        bail!(
            error
                .related(&valid.span, "this is the other")
                .help("keep one of them")
        );
    }
    let alike = |keys: &&Properties| keys.get(EVERY_SET.r#type) == training.get(EVERY_SET.r#type);
    for keys in model.data.iter().filter(alike) {
        if let Some(key) = FITTED_KEYS
            .iter()
            .find(|key| disagrees(keys, training, key))
        {
            let error = keys.error(key, format!("`{key}` differs from that of [train_set]"));
            bail!(error.help("every set is prepared as the training set is; write it only there"));
        }
    }
    Ok(())
}

/// What `scale`, `mean` and `std` say, for each input.
fn fixed_scaling(keys: &Properties, ports: &Ports, fitted: &Fitted) -> Result<Vec<Option<Affine>>> {
    let scaling = |(input, port)| {
        let affine = Affine::of_keys(keys, port)?;
        Ok(affine.map(|affine| spare_codes(affine, input, port, fitted)))
    };
    ports.inputs.iter().enumerate().map(scaling).collect()
}

/// One-hot values and ids are codes, not measurements, and are never scaled.
fn spare_codes(affine: Affine, input: usize, port: &Port, fitted: &Fitted) -> Affine {
    match &fitted.table {
        Some(table) => table.spare_codes(affine, input, port),
        None => affine,
    }
}

fn is_quantity((port, target): &(Port, Target), fitted: &Fitted) -> bool {
    *target == Target::Values && fitted.classes(&port.name).is_none()
}

/// `source` may be left out if nothing is standardized.
fn fit_scaling(
    keys: &Properties,
    ports: &Ports,
    source: Option<&dyn Source>,
    fitted: &mut Fitted,
) -> Result<()> {
    fitted.scaling = fixed_scaling(keys, ports, fitted)?;
    let input = |(input, port): (usize, &Port)| {
        let shape = match (&fitted.table, keys.get(EVERY_SET.r#type)) {
            (Some(table), _) => table.feature_shape(input, port),
            (None, "dir" | "idx") => [port.shape[0], 1, 1],
            (None, "csv") if !keys.is_set(CSV.window) && !has_recordings(keys) => port.shape,
            (None, _) => channel_shape(port),
        };
        is_on(keys, EVERY_SET.standardize).then(|| Moments::new(port, shape))
    };
    let label = |label @ (port, _): &(Port, Target)| {
        (is_quantity(label, fitted) && is_on(keys, EVERY_SET.standardize_labels))
            .then(|| Moments::new(port, channel_shape(port)))
    };
    let inputs = ports.inputs.iter().enumerate().map(input);
    let mut moments: Vec<_> = inputs.chain(ports.labels.iter().map(label)).collect();
    let first_label = ports.inputs.len();
    let unused = !ports.labels.is_empty() && moments[first_label..].iter().all(Option::is_none);
    if is_on(keys, EVERY_SET.standardize_labels) && unused {
        bail!(keys.error(
            EVERY_SET.standardize_labels,
            "the labels are classes, which are not standardized"
        ));
    }
    let Some(source) = source.filter(|_| moments.iter().any(Option::is_some)) else {
        return Ok(());
    };
    for_each_sample(source, ports, |_, sample| {
        for (moments, values) in moments.iter_mut().zip(ports.cut(sample)) {
            moments.iter_mut().for_each(|moments| moments.add(values));
        }
        Ok(())
    })?;
    for (slot, (port, moments)) in ports.all().zip(moments).enumerate() {
        match moments.map(|moments| moments.standardizer()) {
            Some(affine) if slot < first_label => {
                fitted.scaling[slot] = Some(spare_codes(affine, slot, port, fitted));
            }
            Some(affine) => fitted.output_mut(&port.name).units = Some(affine.inverse()),
            None => {}
        }
    }
    Ok(())
}

/// Whether every epoch trains on the same samples, if in another order.
pub fn repeats_exactly(model: &Model) -> bool {
    !section(model, Split::Train)
        .is_some_and(|keys| Augmentation::is_asked_for(keys) || Disturbance::is_asked_for(keys))
}

/// The memory that loading takes during training, from the sections alone.
pub fn memory_bytes(model: &Model) -> u64 {
    /// Small spools and read-ahead, for a set that is decoded or split.
    const BUFFERS: u64 = 256 << 10;
    let ports = Ports::of(model);
    let batch = model.settings.batch_size;
    let sample = 4 * ports.sample_size() as u64;
    let buffer_size =
        section(model, Split::Train).map_or(1, |keys| keys.get(EVERY_SET.buffer_size));
    let queued = (queue_depth(&ports, batch, buffer_size) * batch) as u64;
    let decoded =
        |keys: &&Properties| keys.get(EVERY_SET.r#type) != "file" || split_key(keys).is_some();
    let decoded = model.data.iter().filter(decoded).count() as u64;
    // A reader holds one sample and, if it decodes, as much scratch.
    sample
        .saturating_mul(queued + 1 + decoded.min(1))
        .saturating_add(decoded * BUFFERS)
}

/// The labels that are likely to come as classes, from the sections alone.
pub fn usual_class_labels(model: &Model) -> Vec<usize> {
    let holds_rows =
        section(model, Split::Train).is_some_and(|keys| keys.get(EVERY_SET.r#type) == "file");
    Ports::of(model)
        .class_labels()
        .filter(|_| !holds_rows)
        .collect()
}

/// Samples that a caller holds, in the units of the training data's files.
impl Set {
    /// With `labelled`, it is shuffled and augmented as `[train_set]` says.
    pub fn of_source(
        model: &Model,
        source: Arc<dyn Source>,
        labelled: bool,
        fitted: &Fitted,
    ) -> Result<Self> {
        let ports = Ports::of(model);
        let labels = if labelled { ports.labels } else { Vec::new() };
        let set = Self::checked(source, &Ports { labels, ..ports }, fitted)?;
        let set = match section(model, Split::Train).filter(|_| labelled) {
            Some(keys) => Self {
                augmentation: Augmentation::new(keys, model, fitted)?,
                disturbance: Disturbance::new(keys, &set.ports, fitted)?,
                ..set.with_keys(keys, Watch::default())
            },
            None => Self {
                shuffle: true,
                drop_last: true,
                ..set
            },
        };
        Ok(Self {
            buffer_size: 0,
            ..set
        })
    }
}

impl Fitted {
    /// For such samples: what `self` has fitted stays, and the rest is as the data sections say.
    /// `source` is the whole training set, if there is one.
    pub fn continued(&self, model: &Model, source: Option<&dyn Source>) -> Result<Self> {
        let (mut fitted, ports) = (self.clone(), Ports::of(model));
        let Some(keys) = model.data.first().or(model.preparation.as_ref()) else {
            return Ok(fitted);
        };
        let lacks_units = |label: &(Port, Target)| {
            is_quantity(label, self) && self.output_affine(&label.0.name).is_none()
        };
        for (key, is_lacking) in [
            (
                EVERY_SET.standardize,
                self.scaling.iter().all(Option::is_none),
            ),
            (
                EVERY_SET.standardize_labels,
                ports.labels.iter().any(lacks_units),
            ),
        ] {
            if is_on(keys, key) && is_lacking && source.is_none() {
                let message =
                    format!("`{key}` needs the training set, or weights that were trained on it");
                bail!(keys.error(key, message).help("train on a whole set first"));
            }
        }
        let is_measured = is_on(keys, EVERY_SET.standardize);
        fit_scaling(keys, &ports, source, &mut fitted)?;
        fitted.keep_scaling(self, &ports, is_measured);
        if is_measured && source.is_none() {
            fitted.scaling = self.scaling.clone();
        }
        fitted.is_from_memory = self.table.is_none() && self.media.is_none();
        Ok(fitted)
    }

    /// A new head has classes and units of its own.
    pub fn forget_outputs(&mut self) {
        self.outputs.clear();
    }
}
