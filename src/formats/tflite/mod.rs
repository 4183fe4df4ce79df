//! Ops to and from `.tflite` files, quantization, and what TFLite Micro needs.

mod export;
mod format;
mod import;
pub mod micro;
pub mod quantize;
#[cfg(test)]
mod tests;

pub use export::{export, with_free_batch};
pub use format::{Builtin, Content, Endpoint, Metadata, Model, PortMetadata, Tensor};
pub use import::{differentiable, operators, runnable_graph};
