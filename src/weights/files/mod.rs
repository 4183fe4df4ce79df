//! Reads and writes weight files. All of it streams, so that no large tensor exists twice.

mod archive;
mod bin;
mod checkpoint;
mod digest;
mod floats;
mod foreign;
mod load;
mod pytorch;
mod repack;
mod report;
mod shards;
#[cfg(test)]
mod tests;

pub use bin::{Progress, check_bin, save_bin};
pub use checkpoint::{read_metadata, save_adapter, save_checkpoint};
pub use digest::file_digest;
pub use foreign::{Foreign, is_export, note_of_export, save_tensors};
pub use load::{Format, LoadOptions, Loaded, load};
pub use pytorch::{PEFT_ROOT, PEFT_WEIGHTS, peft_folder};
pub use report::Report;
pub use shards::{Pretrained, WHOLE_MODEL, shard_paths, tensor_shapes};

const _: () = assert!(
    cfg!(target_endian = "little"),
    "files hold values as memory does"
);
