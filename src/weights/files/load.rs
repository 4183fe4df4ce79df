//! Matches a model's weights to a file's tensors, and decides what may be left out on either side.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::checkpoint::Checkpoint;
use super::floats::check_finite;
use super::pytorch::{self, Modules, PEFT_WEIGHTS, Source, peft_folder};
use super::report::abridged;
use super::shards::{Pretrained, open_all, shard_paths};
use super::{Progress, Report, bin, file_digest};
use crate::diagnostic::Input;
use crate::weights::{Initializer, Role, Store, Values, Weight, WeightSpec, changing_weights};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Safetensors,
    Bin,
}

impl Format {
    pub fn of(path: &Path) -> Result<Self> {
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        match extension.to_str() {
            Some("safetensors") => Ok(Self::Safetensors),
            Some("bin") => Ok(Self::Bin),
            _ => bail!("the name of a weight file ends in .safetensors or .bin"),
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct LoadOptions<'a> {
    /// For the weights that the file lacks.
    pub seed: u64,
    /// Whether training follows, so that weights which it will change may be missing.
    pub allow_new: bool,
    /// The optimizer state to read.
    pub state_names: &'a [&'a str],
    /// A file, or PEFT's folder, whose weights replace those of the first.
    pub adapter: Option<&'a Path>,
    /// For a checkpoint that stands on it. The first file may also be its folder.
    pub pretrained: Option<&'a Pretrained>,
    /// Only match names and shapes, and give no weights.
    pub is_trial: bool,
}

#[derive(Debug, Default)]
pub struct Loaded {
    pub store: Store,
    /// The trailer of a `.bin`.
    pub progress: Option<Progress>,
    /// Whether the file had the optimizer state that was asked for.
    pub has_state: bool,
    /// `None` if the file is of exactly this model.
    pub report: Option<Report>,
}

pub fn load(input: Input, specs: &[WeightSpec], options: &LoadOptions) -> Result<Loaded> {
    let path = input.path;
    let failure = |path: &Path| format!("cannot load {}", path.display());
    let peft = Vec::from_iter(
        options
            .adapter
            .and_then(peft_folder)
            .map(|it| it.join(PEFT_WEIGHTS)),
    );
    let adapter = options
        .adapter
        .filter(|_| peft.is_empty())
        .map(|path| open_adapter(path, specs).with_context(|| failure(path)))
        .transpose()?;
    let load = || {
        let mut loaded = if input.is_folder() || Format::of(path)? == Format::Safetensors {
            load_by_name(input, adapter.as_ref(), &peft, specs, options)?
        } else {
            ensure!(
                peft.is_empty(),
                "a PEFT adapter needs a base in PyTorch's names"
            );
            bin::load(input, specs, options.state_names)?
        };
        if let Some(adapter) = &adapter {
            if let Some(base) = adapter.base()? {
                base.check(input, &loaded.store, |name| adapter.shape(name).is_some())?;
            }
            apply_adapter(adapter, &mut loaded)?;
        }
        for weight in &loaded.store.weights {
            check_encoded(weight).with_context(|| {
                format!("`{}` does not fit {}", weight.spec.name, weight.spec.dtype)
            })?;
            weight.release();
        }
        anyhow::Ok(loaded)
    };
    load().with_context(|| failure(path))
}

fn open_adapter<'f>(path: &'f Path, specs: &[WeightSpec]) -> Result<Checkpoint<'f>> {
    let adapter = Checkpoint::open(path.into())?;
    ensure!(
        adapter.is_adapter(),
        "it is not an adapter; `trainer export --adapter-only` writes one"
    );
    for spec in specs {
        if let Some(found) = adapter.shape(&spec.name) {
            check_shape(spec, &spec.name, found, &spec.file.shape)?;
        }
    }
    let strangers = unused(
        adapter.archive.names(),
        &specs.iter().map(|spec| &*spec.name).collect(),
    );
    ensure!(
        strangers.is_empty(),
        "it is an adapter for another model: this one has no {}",
        abridged(&strangers, 6)
    );
    Ok(adapter)
}

fn apply_adapter(adapter: &Checkpoint, loaded: &mut Loaded) -> Result<()> {
    for weight in &mut loaded.store.weights {
        if adapter.shape(&weight.spec.name).is_some() {
            (weight.values, weight.is_of_base) = (adapter.read_values(&weight.spec)?, false);
        }
    }
    Ok(())
}

/// Where a weight comes from.
enum Origin {
    Adapter,
    Peft(Source),
    OwnName,
    PyTorch(Source),
    Initializer,
}

/// The folder that has what `file` lacks, if `file` stands on one or there is no file, and its digest.
fn base_folder<'a>(
    input: Input<'a>,
    file: Option<&Checkpoint>,
    options: &LoadOptions<'a>,
) -> Result<Option<(&'a Path, String)>> {
    let Some(file) = file else {
        let digest = if options.is_trial {
            String::new()
        } else {
            file_digest(input)?
        };
        return Ok(Some((input.path, digest)));
    };
    let Some(wanted) = file.stands_on() else {
        return Ok(None);
    };
    let folder = &options.pretrained.with_context(|| format!(
        "it holds only what was trained over a pretrained model, whose SHA-256 is {wanted}\n\
         help: name that model with `pretrained` in [Model]"
    ))?.folder;
    let found = file_digest(folder.into())?;
    ensure!(
        found == wanted,
        "it was trained over another base, whose SHA-256 is {wanted}; that of {} is {found}\n\
         help: let `pretrained` in [Model] name the model that training started from",
        folder.display()
    );
    Ok(Some((folder, found)))
}

fn load_by_name(
    input: Input,
    adapter: Option<&Checkpoint>,
    peft: &[PathBuf],
    specs: &[WeightSpec],
    options: &LoadOptions,
) -> Result<Loaded> {
    let file = (!input.is_folder())
        .then(|| Checkpoint::open(input))
        .transpose()?;
    let file = file.as_ref();
    ensure!(
        !file.is_some_and(Checkpoint::is_adapter),
        "it is an adapter; pass it as --adapter, with its base model as --weights"
    );
    let base = base_folder(input, file, options)?;
    let shards = base
        .as_ref()
        .map_or(Ok(Vec::new()), |(folder, _)| shard_paths(folder))?;
    let (shards, peft) = (open_all(&shards)?, open_all(peft)?);
    let root = options.pretrained.map_or("", |it| &it.root);
    let modules = Modules::new(
        shards
            .iter()
            .chain(file.filter(|_| base.is_none()).map(|it| &it.archive)),
        root,
    );
    let peft = Modules::new(&peft, root);

    // All names and shapes are settled before any value is read.
    let mut report = Report::default();
    let mut origins = Vec::new();
    for spec in specs {
        let origin = if adapter.is_some_and(|adapter| adapter.shape(&spec.name).is_some()) {
            Origin::Adapter
        } else if let Some(source) = peft.find(spec) {
            check_shape(spec, &source.tensor, &source.shape, &source.expected.shape)?;
            Origin::Peft(source)
        } else {
            locate(file, &modules, spec, options, &mut report.notes)?
        };
        let names = if matches!(origin, Origin::Initializer) {
            &mut report.new
        } else {
            &mut report.loaded
        };
        names.push(spec.name.clone());
        origins.push(origin);
    }
    let used = specs
        .iter()
        .zip(&origins)
        .flat_map(|(spec, origin)| match origin {
            Origin::OwnName | Origin::Adapter => [Some(&*spec.name), None],
            Origin::PyTorch(source) | Origin::Peft(source) => {
                [Some(&*source.tensor), source.addend.as_deref()]
            }
            Origin::Initializer => [None, None],
        });
    let (used, is_ours) = (
        used.flatten().collect(),
        file.is_some_and(|it| it.archive.is_ours()),
    );
    let strangers = unused(peft.names(), &used);
    ensure!(
        strangers.is_empty(),
        "the adapter is for another model: this one has no place for {}",
        abridged(&strangers, 4)
    );
    report.unused = unused(
        file.map_or_else(|| modules.names(), |it| it.archive.names()),
        &used,
    );
    check_coverage(is_ours, specs, &report, options)?;
    if let Some(stranger) = options
        .pretrained
        .filter(|_| file.is_none())
        .and_then(|it| it.first_needed(&report.unused))
    {
        bail!(
            "no layer takes its tensor `{stranger}`, so its config.json does not describe these weights"
        );
    }

    if options.is_trial {
        return Ok(Loaded::default());
    }
    let is_named = options
        .pretrained
        .zip(base.as_ref())
        .is_some_and(|(named, (folder, _))| named.folder == *folder);
    let changing = changing_weights(specs.iter());
    let mut loaded = Loaded {
        has_state: true,
        ..Loaded::default()
    };
    for (spec, origin) in specs.iter().zip(origins) {
        let values = match (&origin, file) {
            (Origin::OwnName, Some(file)) => file.read_values(spec),
            (Origin::PyTorch(source), _) => modules.read_values(spec, source),
            (Origin::Peft(source), _) => peft.read_values(spec, source),
            _ => Ok(Weight::initialize(spec, options.seed).values),
        };
        let mut weight = Weight::new(spec, values.with_context(|| format!("in `{}`", spec.name))?);
        weight.is_of_base =
            is_named && matches!(origin, Origin::PyTorch(_)) && !changing.contains(&*spec.name);
        if spec.trainable {
            let state = file.map_or(Ok(None), |it| it.read_state(spec, options.state_names))?;
            loaded.has_state &= state.is_some();
            weight.state = state.unwrap_or_default();
        }
        loaded.store.weights.push(weight.streamed()?);
    }
    let exact = is_ours && report.new.is_empty() && report.unused.is_empty();
    (loaded.report, loaded.store.base) =
        ((!exact).then_some(report), base.map(|(_, digest)| digest));
    Ok(loaded)
}

fn locate(
    file: Option<&Checkpoint>,
    modules: &Modules,
    spec: &WeightSpec,
    options: &LoadOptions,
    notes: &mut Vec<String>,
) -> Result<Origin> {
    let mut fits = |tensor: &str, found: &[usize], expected: &[usize]| {
        if spec.pretrained.in_head && has_other_outputs(spec, found, expected) {
            let difference =
                format!("`{tensor}` is {found:?} and the model's head needs {expected:?}");
            ensure!(
                options.allow_new,
                "{difference}; these are the weights of another model, so only `trainer train` can start from them"
            );
            notes.push(format!("{difference}, so it starts afresh"));
            return Ok(false);
        }
        check_shape(spec, tensor, found, expected).map(|()| true)
    };
    if let Some(found) = file.and_then(|it| it.shape(&spec.name)) {
        if fits(&spec.name, found, &spec.file.shape)? {
            return Ok(Origin::OwnName);
        }
    } else if let Some(source) = modules.find(spec)
        && fits(&source.tensor, &source.shape, &source.expected.shape)?
    {
        if let Some(rows) = source.cut_from {
            notes.push(format!(
                "`{}` takes the first {} of the {rows} rows of `{}`",
                spec.name, source.shape[0], source.tensor
            ));
        }
        return Ok(Origin::PyTorch(source));
    }
    Ok(Origin::Initializer)
}

fn without_ones(shape: &[usize]) -> Vec<usize> {
    shape.iter().copied().filter(|&size| size != 1).collect()
}

fn check_shape(spec: &WeightSpec, tensor: &str, found: &[usize], expected: &[usize]) -> Result<()> {
    ensure!(
        without_ones(found) == without_ones(expected),
        "`{tensor}` has the shape {found:?}, but layer `{}` needs {expected:?}; these are the weights of another model",
        spec.name_parts().0
    );
    Ok(())
}

/// Whether the shapes differ in the count of outputs, and in nothing else.
fn has_other_outputs(spec: &WeightSpec, found: &[usize], expected: &[usize]) -> bool {
    let [_, outputs] = spec.matrix_shape();
    let (found, mut per_output) = (without_ones(found), without_ones(expected));
    if found == per_output {
        return false;
    }
    if let Some(axis) = per_output.iter().position(|&size| size == outputs) {
        per_output.remove(axis);
    }
    let one_more_axis = found.len() == per_output.len() + 1;
    found == per_output
        || one_more_axis && (found.starts_with(&per_output) || found.ends_with(&per_output))
}

/// Leaves out optimizer state, scales, and the step counters of PyTorch's batch norms.
fn unused(mut names: Vec<String>, used: &HashSet<&str>) -> Vec<String> {
    names.retain(|name| {
        !used.contains(&**name) && !name.contains(':') && !name.ends_with("num_batches_tracked")
    });
    names
}

/// Refuses a match that would leave the model with meaningless weights.
fn check_coverage(
    ours: bool,
    specs: &[WeightSpec],
    report: &Report,
    options: &LoadOptions,
) -> Result<()> {
    let changing = changing_weights(specs.iter());
    let new: HashSet<_> = report.new.iter().collect();
    let is_needed = |spec: &&WeightSpec| {
        // A fresh LoRA pair adds nothing, and a backbone brings its own values.
        let harmless =
            spec.role == Role::Adapter || matches!(spec.initializer, Initializer::Values(_));
        let will_train =
            options.allow_new && !report.loaded.is_empty() && changing.contains(&*spec.name);
        new.contains(&spec.name) && !harmless && !will_train
    };
    let missing: Vec<_> = specs.iter().filter(is_needed).collect();
    let unused = abridged(&report.unused, 6);
    let Some(first) = missing.first() else {
        let must_use_all = report.loaded.is_empty() || ours && !options.allow_new;
        ensure!(
            report.unused.is_empty() || !must_use_all,
            "these are the weights of another model: this one has no {unused}"
        );
        return Ok(());
    };
    let names: Vec<_> = missing.iter().map(|spec| spec.name.clone()).collect();
    let names = abridged(&names, 4);
    let mut lines = Vec::new();
    if options.allow_new && !report.loaded.is_empty() {
        lines.push(format!(
            "it has nothing that fits {names}, which would stay untrained, being frozen"
        ));
        if first.dtype.is_quantized() {
            lines.push(format!(
                "help: {} weights cannot train; give a new layer `weight_dtype = FP32`",
                first.dtype
            ));
        }
    } else {
        lines.push(format!(
            "these are the weights of another model: the file lacks {names}"
        ));
    }
    if !unused.is_empty() {
        lines.push(format!("note: the model does not use {unused}"));
    }
    if let Some(tensor) = pytorch::usual_name(first).filter(|_| !ours && !first.pretrained.in_head)
    {
        let key = if first.role == Role::Bias {
            "`disable_bias = true` if it has none"
        } else {
            "`prefix` if its module has another name"
        };
        lines.push(format!(
            "help: `{}` would be `{tensor}`; give the layer {key}",
            first.name
        ));
    }
    bail!(lines.join("\n"))
}

/// Damaged scales, or values too large for a 16-bit one, show only when a weight is expanded.
fn check_encoded(weight: &Weight) -> Result<()> {
    let Values::Encoded(encoded) = &weight.values else {
        return Ok(());
    };
    let [rows, columns] = weight.spec.matrix_shape();
    let mut values = vec![0.0; columns];
    (0..rows).try_for_each(|row| {
        encoded.expand(row..row + 1, 0..columns, &mut values, columns);
        check_finite(&values)
    })
}
