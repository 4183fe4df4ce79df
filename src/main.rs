//! Each module uses only those declared before it; `tests/cli/folders.rs` holds that.

mod diagnostic;

mod config;

mod ir;

mod weights;

mod tflite;

mod layers;

mod model;

mod compile;

mod cpu;

mod data;

mod train;

mod cli;

fn main() -> std::process::ExitCode {
    cli::main()
}
