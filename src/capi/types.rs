//! What crosses the boundary. Choices are plain integers, so that no value from C is undefined.

use std::ffi::{CString, c_char, c_int, c_void};

use crate::Trainer;

/// `TRAINER_OK`, or what went wrong; `trainer_last_error` has the message.
pub type trainer_status = c_int;
pub const TRAINER_OK: trainer_status = 0;
/// A model, a file, the data or an argument is wrong, or a file cannot be read or written.
pub const TRAINER_INVALID: trainer_status = 1;
/// The memory limit, or the machine, has no room for the model.
pub const TRAINER_NO_MEMORY: trainer_status = 2;
/// A loss or a weight is no longer a finite number.
pub const TRAINER_DIVERGED: trainer_status = 3;
/// The callback has stopped the call.
pub const TRAINER_CANCELLED: trainer_status = 4;
/// A bug in the library. The model is only fit to be closed.
pub const TRAINER_INTERNAL: trainer_status = 5;
/// There is no such GPU, or it has failed.
pub const TRAINER_NO_DEVICE: trainer_status = 6;

/// What a model runs on.
pub type trainer_engine = c_int;
/// What its file says, which by default is the CPU.
pub const TRAINER_AS_IN_FILE: trainer_engine = 0;
/// The processor's cores.
pub const TRAINER_CPU: trainer_engine = 1;
/// A device of Vulkan or Metal.
pub const TRAINER_GPU: trainer_engine = 2;

/// What the values of a `trainer_buffer` are.
pub type trainer_type = c_int;
/// `float`.
pub const TRAINER_FLOATS: trainer_type = 0;
/// `int32_t`: ids or counts, up to 2^24 in size.
pub const TRAINER_INTEGERS: trainer_type = 1;
/// `uint8_t`.
pub const TRAINER_BYTES: trainer_type = 2;
/// `uint8_t`, with each pixel's channels side by side.
pub const TRAINER_PIXELS: trainer_type = 3;
/// `int16_t` sound, which is divided by 32768.
pub const TRAINER_SOUND: trainer_type = 4;
/// `int32_t`: a class for each row of a label, from 0.
pub const TRAINER_CLASSES: trainer_type = 5;

/// What weights are loaded for.
pub type trainer_purpose = c_int;
/// To predict with, or to train further. They must be of exactly this model.
pub const TRAINER_USE: trainer_purpose = 0;
/// A head of another size or name starts afresh.
pub const TRAINER_FINE_TUNE: trainer_purpose = 1;
/// To go on from a saved checkpoint as if training had never stopped.
pub const TRAINER_RESUME: trainer_purpose = 2;

/// One of a model's lists of tensors.
pub type trainer_list = c_int;
/// In the order in which samples give them.
pub const TRAINER_INPUTS: trainer_list = 0;
/// In the same way.
pub const TRAINER_LABELS: trainer_list = 1;
/// In the order in which they are predicted.
pub const TRAINER_OUTPUTS: trainer_list = 2;
/// With the statistics of normalizations.
pub const TRAINER_WEIGHTS: trainer_list = 3;

/// How an export is made smaller.
pub type trainer_quantization = c_int;
/// No quantization.
pub const TRAINER_FP32: trainer_quantization = 0;
/// 16-bit weights.
pub const TRAINER_FP16: trainer_quantization = 1;
/// int8 weights, and float activations.
pub const TRAINER_DYNAMIC: trainer_quantization = 2;
/// int8 throughout, calibrated on samples.
pub const TRAINER_INT8: trainer_quantization = 3;

/// A model with its weights. One thread at a time may use it.
pub struct trainer_model {
    pub(super) trainer: Trainer,
    /// What the latest `trainer_tensor` points to.
    pub(super) texts: Vec<CString>,
    pub(super) classes: Vec<*const c_char>,
    pub(super) shape: Vec<usize>,
}

/// Bytes that stand for the file of that name.
#[repr(C)]
pub struct trainer_file {
    pub name: *const c_char,
    pub data: *const c_void,
    pub size: usize,
}

/// All zeros are the defaults.
#[repr(C)]
pub struct trainer_options {
    /// 0 is one per core. Results do not depend on it.
    pub threads: usize,
    /// In bytes, for this model. 0 leaves it to the model file.
    pub memory_limit: u64,
    /// Of first weights, shuffling, augmentation and dropout.
    pub seed: u64,
    /// Changes to the model file, such as "head.unit=3".
    pub overrides: *const *const c_char,
    pub override_count: usize,
    /// .tflite backbones, each under the name that the model file gives it.
    pub backbones: *const trainer_file,
    pub backbone_count: usize,
    /// It replaces the model file's `engine`.
    pub engine: trainer_engine,
    /// Which GPU; they are counted from the best.
    pub device: usize,
}

/// One input or label of every sample, back to back, in the units of the training data's files.
#[repr(C)]
pub struct trainer_buffer {
    pub r#type: trainer_type,
    pub data: *const c_void,
    /// In values, not bytes.
    pub length: usize,
}

/// A buffer for each input and each label, in the model's order. To predict, labels may be left out.
#[repr(C)]
pub struct trainer_samples {
    pub count: usize,
    pub inputs: *const trainer_buffer,
    pub input_count: usize,
    pub labels: *const trainer_buffer,
    pub label_count: usize,
}

/// Its pointers hold until the model's next `trainer_describe`, or until it is closed.
#[repr(C)]
pub struct trainer_tensor {
    pub name: *const c_char,
    /// Channels, rows and columns of one sample; for a weight, as a checkpoint has it.
    pub shape: *const usize,
    pub rank: usize,
    /// The product of the shape.
    pub length: usize,
    /// What an input's values must be, in words, or "".
    pub description: *const c_char,
    /// The names of an output's classes or columns, if training had any.
    pub classes: *const *const c_char,
    pub class_count: usize,
}

/// A figure that does not apply is NaN.
#[repr(C)]
pub struct trainer_scores {
    pub loss: f64,
    pub accuracy: f64,
    pub mae: f64,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct trainer_progress {
    /// From 1, over the model's whole training. It is 0 while frozen layers are run ahead.
    pub epoch: usize,
    pub last_epoch: usize,
    /// Samples of this pass over the data.
    pub done: usize,
    pub samples: usize,
    /// False for a pass that validates, or that runs frozen layers ahead.
    pub is_training: bool,
    /// The epoch's mean so far, or NaN before there is one.
    pub loss: f64,
    /// NULL but once at the end of each epoch: then the line that `trainer train --json` prints.
    pub epoch_json: *const c_char,
}

/// Called on the caller's thread before each pass and after each batch. Returning false cancels. It must
/// not use the model.
pub type trainer_callback =
    Option<unsafe extern "C" fn(progress: *const trainer_progress, user: *mut c_void) -> bool>;

/// Gets each new piece of text in UTF-8, which may be empty and lasts only for the call. False stops the writing.
pub type trainer_text_callback =
    Option<unsafe extern "C" fn(text: *const c_char, user: *mut c_void) -> bool>;
