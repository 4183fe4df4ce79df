//! A Hugging Face folder: its settings, its tokenizer and chat template, and PEFT's adapters.

mod chat;
#[cfg(feature = "pretrained")]
mod codec;
mod families;
mod folder;
#[cfg(feature = "pretrained")]
mod jinja;
#[cfg(not(feature = "pretrained"))]
mod left_out;
pub mod peft;
mod tokenizer;

#[cfg(not(feature = "pretrained"))]
use left_out::{codec, jinja};

pub use chat::{Chat, Message, Token};
pub use families::{built_in_family, fill_family};
pub use folder::{CONFIG, Folder};
pub use tokenizer::Tokenizer;
