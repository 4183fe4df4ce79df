//! The part of the `.tflite` format that we use, as plain structs, and its reader and writer.
//!
//! Field ids and codes are those of TensorFlow Lite's `schema.fbs` and `metadata_schema.fbs`,
//! copyright The TensorFlow Authors, under the Apache License 2.0.

mod builtin;
mod loops;
mod metadata;
mod model;
mod preparation;
mod read;
mod tidy;
mod write;

pub use builtin::{Activation, Builtin, Field, Options, Padding};
pub use metadata::{Content, Metadata, PortMetadata};
pub use model::{Endpoint, Model, Operator, Quantization, Tensor, Type};
pub use preparation::Preparation;
