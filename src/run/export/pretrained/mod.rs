//! A fine-tuned model for other programs. Each export is read back and run before it gets its name.

mod gguf;
mod peft;
mod probe;
mod transformers;

use std::fs;
use std::path::{Path, absolute};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::Export;
use crate::data::Fitted;
use crate::diagnostic::{TEMPORARY_PREFIX, is_same_file, write_atomically};
use crate::layers::COMMON;
use crate::learner::Learner;
use crate::model::{Base, FACTS, FAMILY, Family, Model};
use crate::run::destination::check_destination;
use crate::run::job::Job;
use crate::run::trained::Trained;
use crate::run::wording::Worded;
use crate::weights::{
    Foreign, LoadOptions, PEFT_WEIGHTS, Role, TensorType, WHOLE_MODEL, WeightSpec, is_export,
};
use probe::Probe;

/// An export of floats may differ from the model by this share of its largest output.
const FLOAT_TOLERANCE: f32 = 1e-3;
const HALF_TOLERANCE: f32 = 2e-2;

/// What is exported.
#[derive(Clone, Copy)]
struct Tuned<'a> {
    model: &'a Model,
    base: &'a Base,
    family: &'a Family,
    fitted: &'a Fitted,
}

pub fn export(job: &Job, trained: Trained, form: &Export, path: &Path) -> Result<Worded> {
    let (trained, mut learner) = (trained.frozen(), job.options.learner(None)?);
    let (base, sources) = (trained.model.base.clone(), trained.sources());
    let no_family = "--hf, --peft and --gguf need a model with `pretrained` and a `family`, as `trainer init DATA --from MODEL` writes";
    let (base, family) = base
        .as_deref()
        .and_then(|it| Some((it, it.family.as_ref()?)))
        .context(no_family)?;
    let main_file = match form {
        Export::Hf => Some(WHOLE_MODEL),
        Export::Peft => Some(PEFT_WEIGHTS),
        _ => None,
    };
    if let Some(file) = main_file {
        check_destination(&path.join(file), "-o", &sources)?;
        check_folder(path, file, job)?;
    }
    let (model, chosen) = trained.choose()?;
    let tuned = Tuned {
        model: &model,
        base,
        family,
        fitted: &chosen.metadata.fitted,
    };
    let probe = Probe::new(tuned, job.options.for_engine()?)?;
    let expected = probe.run(&mut learner, &model.weights, |learner| {
        chosen.load(learner, &model)
    })?;

    let parent = absolute(path)?.with_file_name("");
    let staging = tempfile::Builder::new()
        .prefix(TEMPORARY_PREFIX)
        .tempdir_in(&parent);
    let staging = staging.with_context(|| format!("cannot write {}", path.display()))?;
    let staged = staging.path().join("export");
    let with_type = |dtype| {
        Vec::from_iter(model.weights.iter().map(|spec| WeightSpec {
            dtype,
            ..spec.clone()
        }))
    };
    let load = |learner: &mut Learner, specs, folder: &Path, adapter| {
        learner
            .load(
                folder.into(),
                specs,
                LoadOptions {
                    adapter,
                    ..model.load_options()
                },
            )
            .map(drop)
    };
    let mut notes = Vec::from_iter(family.facts.get(FACTS.caveat).map(str::to_owned));
    let (found, tolerance) = match *form {
        Export::Gguf(dtype) => {
            let specs = with_type(TensorType::Fp16);
            let read = Foreign::with(learner.store()?, &base.weights, |it| {
                gguf::write(&staged, tuned, it, dtype, &specs)
            })?;
            let found = probe.run(&mut learner, &specs, |learner| {
                learner.store_mut().map(|store| *store = read)
            })?;
            (
                found,
                (dtype == super::GgufType::F16).then_some(HALF_TOLERANCE),
            )
        }
        Export::Peft => {
            fs::create_dir(&staged)?;
            Foreign::with(learner.store()?, &base.weights, |it| {
                peft::write(&staged, tuned, it, &chosen.metadata)
            })?;
            if let Some(spec) = model
                .weights
                .iter()
                .find(|it| it.dtype.is_quantized() && it.role != Role::Adapter)
            {
                notes.push(format!("It was trained over a {} base. Over the float base it gives other outputs; --hf keeps these.", spec.dtype));
            }
            let found = probe.run(&mut learner, &model.weights, |it| {
                load(it, &model.weights, &base.folder.path, Some(&staged))
            })?;
            (found, Some(FLOAT_TOLERANCE))
        }
        _ => {
            fs::create_dir(&staged)?;
            Foreign::with(learner.store()?, &base.weights, |it| {
                transformers::write(&staged, tuned, it)
            })?;
            let specs = with_type(TensorType::Fp32);
            (
                probe.run(&mut learner, &specs, |it| load(it, &specs, &staged, None))?,
                Some(FLOAT_TOLERANCE),
            )
        }
    };
    if main_file.is_some() {
        notes.extend(unwritten_keys(tuned));
    }
    let difference = probe.compare(&expected, &found);
    ensure!(
        difference.share <= tolerance.unwrap_or(f32::MAX),
        "the export does not match the trained model, so nothing was written: {difference}"
    );
    let bytes =
        publish(&staged, path).with_context(|| format!("cannot write {}", path.display()))?;
    let lines = [
        format!("Wrote {} ({bytes} bytes)", path.display()),
        format!("Read back and run: {difference}."),
    ];
    Ok(Worded {
        text: [&lines[..], &notes].concat().join("\n"),
        json: json!({"file": path.to_string_lossy(), "bytes": bytes, "check": difference, "notes": notes}),
    })
}

/// A folder keeps the base's own way to prepare pictures and to pool.
fn unwritten_keys(Tuned { model, family, .. }: Tuned) -> Option<String> {
    let shape = family.keys.is_set(COMMON.input_shape) && model.tokens.is_none();
    let mut keys = Vec::from_iter(shape.then_some("input_shape"));
    keys.extend(family.keys.is_set(FAMILY.pooling).then_some("pooling"));
    if let Some((own, usual)) = model.data.first().zip(model.preparation.as_ref()) {
        let changed = own
            .iter()
            .zip(usual.iter())
            .filter(|(own, usual)| own.1 != usual.1)
            .map(|((key, _), _)| key.name);
        keys.extend(changed.filter(|&key| {
            key == "standardize"
                || family
                    .section("train_set")
                    .is_some_and(|it| it.get(key).is_some())
        }));
    }
    (!keys.is_empty()).then(|| format!("It does not hold your `{}`. Give the program that loads it the same, or its outputs will differ.", keys.join("`, `")))
}

/// Only an empty folder or an earlier export is written into.
fn check_folder(path: &Path, main_file: &str, job: &Job) -> Result<()> {
    let is_read = job
        .adapter
        .iter()
        .chain(&job.weights)
        .any(|it| is_same_file(it, path));
    let is_free = !path.exists() || path.read_dir().is_ok_and(|mut it| it.next().is_none());
    ensure!(
        is_free || is_export(&path.join(main_file)) && !is_read,
        "{} is neither an empty folder nor an earlier export that can be replaced; name another with -o",
        path.display()
    );
    Ok(())
}

/// Gives the bytes that it has moved.
fn publish(staged: &Path, path: &Path) -> Result<u64> {
    if staged.is_file() {
        let bytes = staged.metadata()?.len();
        // What is there may be a link or a device.
        match path.symlink_metadata() {
            Ok(_) => write_atomically(path, |out| {
                Ok(std::io::copy(&mut fs::File::open(staged)?, out).map(drop)?)
            })?,
            Err(_) => fs::rename(staged, path)?,
        }
        return Ok(bytes);
    }
    let files = fs::read_dir(staged)?.collect::<Result<Vec<_>, _>>()?;
    if path.exists() {
        // What an earlier export of another model left would change this one.
        let is_stale = |name: &&&str| {
            staged.join(WHOLE_MODEL).exists()
                && !staged.join(name).exists()
                && path.join(name).exists()
        };
        transformers::COPIED
            .iter()
            .filter(is_stale)
            .try_for_each(|name| fs::remove_file(path.join(name)))?;
        return files
            .iter()
            .map(|file| publish(&file.path(), &path.join(file.file_name())))
            .sum();
    }
    let bytes = files
        .iter()
        .flat_map(fs::DirEntry::metadata)
        .filter(fs::Metadata::is_file)
        .map(|it| it.len())
        .sum();
    fs::rename(staged, path)?;
    Ok(bytes)
}

fn write_text(path: &Path, text: &str) -> Result<()> {
    write_atomically(path, |out| Ok(out.write_all(text.as_bytes())?))
}

fn write_json(path: &Path, value: &Value) -> Result<()> {
    write_text(path, &format!("{value:#}\n"))
}
