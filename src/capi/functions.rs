//! The functions. A pointer is valid if it leads to as many values as its type and length say.

use std::ffi::{c_char, c_void};
use std::ops::ControlFlow;
use std::ptr::{null, null_mut};

use anyhow::{Context, Result};

use super::arguments::{
    Choices, choice, file, open, required, room, slice, text, trainer, with_samples,
};
use super::status::{c_text, status_of};
use super::types::*;
use crate::{Event, GenerateOptions, Input, List, Purpose, Quantization, Stage, TfliteOptions};

const PURPOSES: Choices<Purpose> = &[
    (TRAINER_USE, Purpose::Use),
    (TRAINER_FINE_TUNE, Purpose::FineTune),
    (TRAINER_RESUME, Purpose::Resume),
];
const LISTS: Choices<List> = &[
    (TRAINER_INPUTS, List::Inputs),
    (TRAINER_LABELS, List::Labels),
    (TRAINER_OUTPUTS, List::Outputs),
    (TRAINER_WEIGHTS, List::Weights),
];
const QUANTIZATIONS: Choices<Option<Quantization>> = &[
    (TRAINER_FP32, None),
    (TRAINER_FP16, Some(Quantization::Fp16)),
    (TRAINER_DYNAMIC, Some(Quantization::Dynamic)),
    (TRAINER_INT8, Some(Quantization::Int8)),
];

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn trainer_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// # Safety
/// As for `open` and `room`.
unsafe fn open_into(
    input: Result<Input>,
    options: *const trainer_options,
    model: *mut *mut trainer_model,
) -> Result<()> {
    let model = unsafe { &mut room(model, 1, "model")?[0] };
    *model = null_mut();
    let trainer = unsafe { open(input?, options)? };
    *model = Box::into_raw(Box::new(trainer_model {
        trainer,
        texts: Vec::new(),
        classes: Vec::new(),
        shape: Vec::new(),
    }));
    Ok(())
}

/// Opens an INI file. Its data files need not exist. `options` may be NULL. On failure, `*model` is NULL.
///
/// # Safety
/// Each pointer is null or valid, and no other call is using the model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn trainer_open(
    path: *const c_char,
    options: *const trainer_options,
    model: *mut *mut trainer_model,
) -> trainer_status {
    status_of(|| unsafe { open_into(text(path, "path").map(Input::from), options, model) })
}

/// The same from the file's text. Paths in it start from the working directory.
///
/// # Safety
/// Each pointer is null or valid, and no other call is using the model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn trainer_open_text(
    ini: *const c_char,
    options: *const trainer_options,
    model: *mut *mut trainer_model,
) -> trainer_status {
    let input = |ini| Input::in_memory("model.ini", str::as_bytes(ini));
    status_of(|| unsafe { open_into(text(ini, "ini").map(input), options, model) })
}

/// Ends the model's threads, and frees its memory. NULL is allowed.
///
/// # Safety
/// Each pointer is null or valid, and no other call is using the model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn trainer_close(model: *mut trainer_model) {
    if !model.is_null() {
        drop(unsafe { Box::from_raw(model) });
    }
}

/// Replaces the weights by those of a .safetensors or .bin file. On failure, nothing has changed.
///
/// # Safety
/// Each pointer is null or valid, and no other call is using the model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn trainer_load(
    model: *mut trainer_model,
    path: *const c_char,
    purpose: trainer_purpose,
) -> trainer_status {
    status_of(|| unsafe {
        Ok(trainer(model)?.load(text(path, "path")?, choice(purpose, PURPOSES, "purpose")?)?)
    })
}

/// The same from memory, which is not needed afterwards. The extension of `name` gives the format.
///
/// # Safety
/// Each pointer is null or valid, and no other call is using the model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn trainer_load_memory(
    model: *mut trainer_model,
    name: *const c_char,
    data: *const c_void,
    size: usize,
    purpose: trainer_purpose,
) -> trainer_status {
    status_of(|| unsafe {
        Ok(trainer(model)?.load(
            file(name, data, size)?,
            choice(purpose, PURPOSES, "purpose")?,
        )?)
    })
}

/// Trains for so many more epochs or, with 0, up to the model's own count. With NULL for `samples`, it
/// reads the model's data sections. `callback` may be NULL. A cancelled call keeps its progress.
///
/// # Safety
/// Each pointer is null or valid, and no other call is using the model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn trainer_fit(
    model: *mut trainer_model,
    samples: *const trainer_samples,
    epochs: usize,
    callback: trainer_callback,
    user: *mut c_void,
) -> trainer_status {
    let mut progress = trainer_progress {
        epoch: 0,
        last_epoch: 0,
        done: 0,
        samples: 0,
        is_training: false,
        loss: f64::NAN,
        epoch_json: null(),
    };
    let mut listener = |event: Event| {
        let mut json = None;
        match event {
            Event::Pass {
                stage,
                done,
                samples,
            } => {
                (progress.done, progress.samples) = (done, samples);
                progress.is_training = matches!(stage, Stage::Training { .. });
                if let Stage::Training { epoch, last_epoch } = stage {
                    (progress.epoch, progress.last_epoch, progress.loss) =
                        (epoch, last_epoch, f64::NAN);
                }
            }
            Event::Progress { done, loss } => {
                (progress.done, progress.loss) = (done, loss.unwrap_or(progress.loss))
            }
            Event::Epoch { loss, report } => {
                (progress.loss, json) = (loss, Some(c_text(&report.to_json())))
            }
            _ => {}
        }
        progress.epoch_json = json.as_ref().map_or(null(), |it| it.as_ptr());
        match callback.is_none_or(|callback| unsafe { callback(&progress, user) }) {
            true => ControlFlow::Continue(()),
            false => ControlFlow::Break(()),
        }
    };
    let epochs = Some(epochs).filter(|&it| it > 0);
    status_of(|| unsafe {
        with_samples(samples, |it| {
            Ok(trainer(model)?.fit(it, epochs, &mut listener)?)
        })
    })
}

/// One training step with these samples as its batch, whatever their number. `loss` may be NULL.
///
/// # Safety
/// Each pointer is null or valid, and no other call is using the model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn trainer_step(
    model: *mut trainer_model,
    samples: *const trainer_samples,
    loss: *mut f32,
) -> trainer_status {
    status_of(|| unsafe {
        let value = with_samples(samples, |it| Ok(trainer(model)?.step(required(it)?)?))?;
        if !loss.is_null() {
            loss.write_unaligned(value);
        }
        Ok(())
    })
}

/// Measures the model on labelled samples.
///
/// # Safety
/// Each pointer is null or valid, and no other call is using the model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn trainer_evaluate(
    model: *mut trainer_model,
    samples: *const trainer_samples,
    scores: *mut trainer_scores,
) -> trainer_status {
    status_of(|| unsafe {
        let found = with_samples(samples, |it| Ok(trainer(model)?.evaluate(required(it)?)?))?;
        let [accuracy, mae] = [found.accuracy, found.mae].map(|it| it.unwrap_or(f64::NAN));
        room(scores, 1, "scores")?[0] = trainer_scores {
            loss: found.loss,
            accuracy,
            mae,
        };
        Ok(())
    })
}

/// Writes each sample's outputs in turn, in the labels' own units: `length` floats in all.
///
/// # Safety
/// Each pointer is null or valid, and no other call is using the model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn trainer_predict(
    model: *mut trainer_model,
    samples: *const trainer_samples,
    outputs: *mut f32,
    length: usize,
) -> trainer_status {
    status_of(|| unsafe {
        with_samples(samples, |it| {
            Ok(trainer(model)?.predict(required(it)?, room(outputs, length, "outputs")?)?)
        })
    })
}

/// As `trainer_predict`, for one text in UTF-8. The model needs a `pretrained` tokenizer.
///
/// # Safety
/// Each pointer is null or valid, and no other call is using the model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn trainer_predict_text(
    model: *mut trainer_model,
    sample: *const c_char,
    outputs: *mut f32,
    length: usize,
) -> trainer_status {
    status_of(|| unsafe {
        Ok(trainer(model)?.predict_text(
            &[text(sample, "sample")?],
            room(outputs, length, "outputs")?,
        )?)
    })
}

/// Has a language model answer the prompt or, if `raw`, go on with it. A `temperature` of 0 is greedy.
///
/// # Safety
/// Each pointer is null or valid, and no other call is using the model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn trainer_generate(
    model: *mut trainer_model,
    prompt: *const c_char,
    raw: bool,
    max_tokens: usize,
    temperature: f64,
    callback: trainer_text_callback,
    user: *mut c_void,
) -> trainer_status {
    let options = GenerateOptions {
        raw,
        max_tokens,
        temperature,
        ..GenerateOptions::default()
    };
    let mut listener = |event: Event| match (event, callback) {
        (Event::Text(new), Some(callback)) if !unsafe { callback(c_text(new).as_ptr(), user) } => {
            ControlFlow::Break(())
        }
        _ => ControlFlow::Continue(()),
    };
    status_of(|| unsafe {
        Ok(trainer(model)?
            .generate(text(prompt, "prompt")?, &options, &mut listener)
            .map(drop)?)
    })
}

/// The length of one of the model's lists.
///
/// # Safety
/// Each pointer is null or valid, and no other call is using the model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn trainer_count(
    model: *mut trainer_model,
    list: trainer_list,
    count: *mut usize,
) -> trainer_status {
    status_of(|| unsafe {
        room(count, 1, "count")?[0] = trainer(model)?.count(choice(list, LISTS, "list")?);
        Ok(())
    })
}

/// One entry of a list, counted from 0.
///
/// # Safety
/// Each pointer is null or valid, and no other call is using the model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn trainer_describe(
    model: *mut trainer_model,
    list: trainer_list,
    index: usize,
    tensor: *mut trainer_tensor,
) -> trainer_status {
    status_of(|| {
        let (model, list) = (
            unsafe { &mut room(model, 1, "model")?[0] },
            choice(list, LISTS, "list")?,
        );
        let found = model.trainer.describe(list, index);
        let found = found.with_context(|| {
            format!(
                "there are {} {list:?}, so `index` cannot be {index}",
                model.trainer.count(list)
            )
        })?;
        let texts = [&found.name, &found.description]
            .into_iter()
            .chain(&found.classes);
        (model.texts, model.shape) = (texts.map(|it| c_text(it)).collect(), found.shape);
        model.classes = model.texts[2..].iter().map(|it| it.as_ptr()).collect();
        (unsafe { room(tensor, 1, "tensor")? })[0] = trainer_tensor {
            name: model.texts[0].as_ptr(),
            shape: model.shape.as_ptr(),
            rank: model.shape.len(),
            length: model.shape.iter().product(),
            description: model.texts[1].as_ptr(),
            classes: model.classes.as_ptr(),
            class_count: model.classes.len(),
        };
        Ok(())
    })
}

/// Copies out a weight such as "head/weight", in the order of a checkpoint.
///
/// # Safety
/// Each pointer is null or valid, and no other call is using the model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn trainer_get_weight(
    model: *mut trainer_model,
    name: *const c_char,
    values: *mut f32,
    length: usize,
) -> trainer_status {
    status_of(|| unsafe {
        Ok(trainer(model)?.get_weight(text(name, "name")?, room(values, length, "values")?)?)
    })
}

/// Replaces a weight. The model then counts as trained.
///
/// # Safety
/// Each pointer is null or valid, and no other call is using the model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn trainer_set_weight(
    model: *mut trainer_model,
    name: *const c_char,
    values: *const f32,
    length: usize,
) -> trainer_status {
    status_of(|| unsafe {
        Ok(trainer(model)?.set_weight(text(name, "name")?, slice(values, length, "values")?)?)
    })
}

/// Writes a .safetensors checkpoint, which can be resumed, or a .bin. An old file stays whole until the new one is.
///
/// # Safety
/// Each pointer is null or valid, and no other call is using the model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn trainer_save(
    model: *mut trainer_model,
    path: *const c_char,
) -> trainer_status {
    status_of(|| unsafe { Ok(trainer(model)?.save(text(path, "path")?)?) })
}

/// Writes a .tflite, once it has been checked against the model on the labelled `samples`. int8 is
/// calibrated on them. With NULL, the model's own data serves. Without that too, only int8 is
/// refused, and the check is on random inputs.
///
/// # Safety
/// Each pointer is null or valid, and no other call is using the model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn trainer_export(
    model: *mut trainer_model,
    path: *const c_char,
    quantization: trainer_quantization,
    samples: *const trainer_samples,
) -> trainer_status {
    status_of(|| unsafe {
        let options = TfliteOptions {
            quantize: choice(quantization, QUANTIZATIONS, "quantization")?,
            ..TfliteOptions::default()
        };
        with_samples(samples, |it| {
            Ok(trainer(model)?
                .export(text(path, "path")?, &options, it)
                .map(drop)?)
        })
    })
}
