//! Ops to and from `.onnx` files.

mod export;
mod import;
mod model;
mod proto;

pub use export::{Description, export};
pub use import::import;
pub use model::{Model, OWN_KEY, labels_key};

#[cfg(all(test, feature = "onnx"))]
mod tests;
