//! The weight store, initializers, tensor types and weight files.

mod dtype;
mod encoded;
mod files;
mod initializer;
mod spec;
mod store;

pub use dtype::TensorType;
pub use encoded::Encoded;
pub use files::{
    Format, LoadOptions, Loaded, Progress, Report, check_bin, file_digest, load, read_metadata,
    save_adapter, save_bin, save_checkpoint,
};
pub use initializer::Initializer;
pub use spec::{Role, WeightSpec, changing_weights};
pub use store::{Store, Values, Weight};
