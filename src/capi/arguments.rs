//! C's arguments as Rust's. Each function checks all that can be checked of a pointer.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::slice::{from_raw_parts, from_raw_parts_mut};

use anyhow::{Context, Error, Result, bail, ensure};

use super::types::*;
use crate::{Engine, Input, Options, Samples, Trainer, Values};

fn check<T>(start: *const T, length: usize, name: &str) -> Result<()> {
    ensure!(!start.is_null(), "`{name}` is null");
    ensure!(start.is_aligned(), "`{name}` is not aligned for its type");
    ensure!(
        length <= isize::MAX as usize / size_of::<T>(),
        "`{name}` cannot be {length} long"
    );
    Ok(())
}

/// # Safety
/// Unless it is null, `start` points to `length` values that stay as they are for `'a`.
pub unsafe fn slice<'a, T>(start: *const T, length: usize, name: &str) -> Result<&'a [T]> {
    if length == 0 {
        return Ok(&[]);
    }
    check(start, length, name).map(|()| unsafe { from_raw_parts(start, length) })
}

/// # Safety
/// Unless it is null, `start` points to room for `length` values that nothing else uses for `'a`.
pub unsafe fn room<'a, T>(start: *mut T, length: usize, name: &str) -> Result<&'a mut [T]> {
    check(start, length, name).map(|()| unsafe { from_raw_parts_mut(start, length) })
}

/// # Safety
/// Unless it is null, `model` is open, and nothing else uses it for `'a`.
pub unsafe fn trainer<'a>(model: *mut trainer_model) -> Result<&'a mut Trainer> {
    Ok(unsafe { &mut room(model, 1, "model")?[0].trainer })
}

/// # Safety
/// Unless it is null, `start` points to a string that stays as it is for `'a`.
pub unsafe fn text<'a>(start: *const c_char, name: &str) -> Result<&'a str> {
    check(start, 1, name)?;
    unsafe { CStr::from_ptr(start) }
        .to_str()
        .ok()
        .with_context(|| format!("`{name}` is not UTF-8"))
}

pub type Choices<T> = &'static [(c_int, T)];

pub fn choice<T: Copy>(value: c_int, choices: Choices<T>, name: &str) -> Result<T> {
    let chosen = choices.iter().find(|it| it.0 == value).map(|it| it.1);
    chosen.with_context(|| format!("`{name}` cannot be {value}"))
}

/// # Safety
/// As for `text` and `slice`.
pub unsafe fn file<'a>(name: *const c_char, data: *const c_void, size: usize) -> Result<Input<'a>> {
    unsafe {
        Ok(Input::in_memory(
            text(name, "name")?,
            slice(data.cast(), size, "data")?,
        ))
    }
}

/// # Safety
/// `options` is null, or it and every pointer in it are as `text` and `slice` need.
pub unsafe fn open(model: Input, options: *const trainer_options) -> Result<Trainer> {
    let (mut own, mut backbones) = (Options::default(), Vec::new());
    if let [given] = unsafe { slice(options, (!options.is_null()).into(), "options")? } {
        own.threads = Some(given.threads).filter(|&it| it > 0);
        own.memory_limit = Some(given.memory_limit).filter(|&it| it > 0);
        own.seed = Some(given.seed).filter(|&it| it > 0);
        own.engine = match given.engine {
            TRAINER_AS_IN_FILE => None,
            TRAINER_CPU => Some(Engine::Cpu),
            TRAINER_GPU => Some(Engine::Gpu),
            other => bail!("there is no engine {other}"),
        };
        own.device = Some(given.device).filter(|&it| it > 0);
        for &change in unsafe { slice(given.overrides, given.override_count, "overrides")? } {
            let change = unsafe { text(change, "overrides")? };
            own.overrides.push(
                change
                    .parse()
                    .map_err(|cause| Error::msg(format!("`{change}`: {cause}")))?,
            );
        }
        for it in unsafe { slice(given.backbones, given.backbone_count, "backbones")? } {
            backbones.push(unsafe { file(it.name, it.data, it.size)? });
        }
    }
    Ok(Trainer::open_with(model, &backbones, &own)?)
}

/// # Safety
/// As for `slice`, and so for the values of each buffer.
unsafe fn values<'a>(
    buffers: *const trainer_buffer,
    count: usize,
    name: &str,
) -> Result<Vec<Values<'a>>> {
    let each = |&trainer_buffer {
                    r#type,
                    data,
                    length,
                }: &_| unsafe {
        Ok(match r#type {
            TRAINER_FLOATS => Values::Floats(slice(data.cast(), length, "data")?),
            TRAINER_INTEGERS => Values::Integers(slice(data.cast(), length, "data")?),
            TRAINER_BYTES => Values::Bytes(slice(data.cast(), length, "data")?),
            TRAINER_PIXELS => Values::Pixels(slice(data.cast(), length, "data")?),
            TRAINER_SOUND => Values::Sound(slice(data.cast(), length, "data")?),
            TRAINER_CLASSES => Values::Classes(slice(data.cast(), length, "data")?),
            other => bail!("`type` cannot be {other}"),
        })
    };
    unsafe { slice(buffers, count, name)? }
        .iter()
        .map(each)
        .collect()
}

/// # Safety
/// `samples` is null, or it and every pointer in it are as `slice` needs.
pub unsafe fn with_samples<T>(
    samples: *const trainer_samples,
    work: impl FnOnce(Option<&Samples>) -> Result<T>,
) -> Result<T> {
    let [given] = (unsafe { slice(samples, (!samples.is_null()).into(), "samples")? }) else {
        return work(None);
    };
    let inputs = unsafe { values(given.inputs, given.input_count, "inputs")? };
    let labels = unsafe { values(given.labels, given.label_count, "labels")? };
    work(Some(&Samples::new(given.count, &inputs, &labels)))
}

pub fn required<'a, 'b>(samples: Option<&'a Samples<'b>>) -> Result<&'a Samples<'b>> {
    samples.context("`samples` is null")
}
