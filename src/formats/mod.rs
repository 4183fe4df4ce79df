//! Other tools' model files, to and from ops.

mod adapters;
mod backbones;
#[cfg(test)]
mod cases;
pub mod flatbuffer;
mod formulas;
pub mod gguf;
pub mod huggingface;
mod imported;
mod inference;
mod interface;
mod network;
pub mod onnx;
mod simplify;
pub mod tflite;

pub use backbones::Backbones;
pub use imported::{End, Imported, Learnable, Operator, Size};
pub use interface::{Affine, Feeding, Interface, Port, reads_channels_last};
pub use network::{Network, is_network_file};
