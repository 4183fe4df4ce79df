//! The C functions, each a few lines over the public API. `include/trainer.h` is made from this folder.
#![allow(unsafe_code, non_camel_case_types)]

mod arguments;
mod functions;
mod status;
mod types;
