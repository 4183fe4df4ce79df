//! Other tools' model files, to and from ops.

mod backbones;
pub mod gguf;
pub mod huggingface;
mod simplify;
pub mod tflite;

pub use backbones::Backbones;
