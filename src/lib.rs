//! Trains a neural network that an INI file describes, and exports it as `.tflite`.
//!
//! An app holds a [`Trainer`] and feeds it samples from its own memory. [`commands`] has the commands of the
//! command line as functions. `docs/library.md` is the manual, for C too.
//!
//! ```
//! use trainer::{Input, Options, Samples, Trainer, Values};
//!
//! let ini = "[Model]\nloss = mse\n[Optimizer]\ntype = sgd\nlearning_rate = 0.2\n\
//!            [line]\ntype = fully_connected\ninput_shape = 1\nunit = 1";
//! let mut model = Trainer::open(Input::in_memory("line.ini", ini.as_bytes()), &Options::default())?;
//! let (x, y) = ([Values::Floats(&[0.0, 1.0])], [Values::Floats(&[1.0, 3.0])]);
//! for _ in 0..300 {
//!     model.step(&Samples::new(2, &x, &y))?;
//! }
//! let mut answer = [0.0];
//! model.predict(&Samples::new(1, &[Values::Floats(&[2.0])], &[]), &mut answer)?;
//! assert!((answer[0] - 5.0).abs() < 0.01);
//! # Ok::<(), trainer::Error>(())
//! ```
#![warn(missing_docs)]

// Each module uses only those declared before it; `tests/cli/folders.rs` holds that.
mod diagnostic;

mod ranks;

mod config;

mod ir;

mod weights;

mod formats;

mod layers;

mod model;

mod graph;

mod program;

mod engine;

mod data;

mod learner;

mod run;

mod api;

mod capi;

pub use api::{
    Error, ErrorKind, List, Listener, Purpose, Result, Samples, Scores, Tensor, Trainer, Values,
    commands,
};
pub use config::{Override, parse_size};
pub use diagnostic::Input;
pub use run::{
    Engine, Event, GenerateOptions, Generated, Layout, Options, Quantization, Report, Stage,
    TfliteOptions,
};
