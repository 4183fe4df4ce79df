//! The weight store, initializers, tensor types and weight files.

mod dtype;
mod initializer;
mod packed;
mod spec;
mod store;

pub use dtype::TensorType;
pub use initializer::Initializer;
pub use packed::Packed;
pub use spec::{Role, WeightSpec};
pub use store::{Store, Values, Weight};
