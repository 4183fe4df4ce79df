//! The weight store, initializers, tensor types and weight files.

mod dtype;
mod encoded;
mod files;
mod held;
mod initializer;
mod spec;
mod store;

pub use dtype::TensorType;
pub use encoded::{Codes, Encoded, from_half, q4_0_block, q4_0_values};
pub use files::{
    Foreign, Format, LoadOptions, Loaded, PEFT_ROOT, PEFT_WEIGHTS, Pretrained, Progress, Report,
    WHOLE_MODEL, check_bin, file_digest, is_export, load, note_of_export, peft_folder,
    read_metadata, save_adapter, save_bin, save_checkpoint, save_tensors, shard_paths,
    tensor_shapes,
};
pub use initializer::Initializer;
pub use spec::{Role, WeightSpec, changing_weights};
pub use store::{Store, Values, Weight};
