//! Other tools' model files, to and from ops.

mod backbones;
mod simplify;
pub mod tflite;

pub use backbones::Backbones;
