//! Each command as a function: it emits events, gives a report, and prints nothing.

mod compare;
mod destination;
mod engines;
mod eval;
mod events;
mod export;
mod folds;
mod generate;
mod init;
mod inspect;
mod job;
mod keys;
mod measure;
mod network_file;
mod predict;
mod reading;
mod record;
mod reference;
mod train;
mod trained;
mod tune;
mod wording;

pub use compare::compare;
pub use destination::{check_destination, files_of};
pub use engines::devices;
pub use eval::{EvalOptions, Goal, evaluate};
pub use events::{Event, Stage};
pub use export::{
    Conversion, Export, GgufType, Layout, OnnxOptions, Quantization, TfliteOptions,
    check_side_files, export,
};
pub use folds::cross_validate;
pub use generate::{GenerateOptions, Generated, Writing, generate};
pub use init::{InitOptions, init};
pub use inspect::{inspect, stages};
pub use job::{Engine, Job, ModelFile, Options};
pub use measure::{Evaluator, Feed, Lowering, Metric, Pass, engine_options, require_loss};
pub use predict::{PredictOptions, predict, predict_each, predicting_pass};
pub use record::WeightFiles;
pub use reference::reference;
pub use train::{
    Programs, Run, Settings, State, TrainOptions, balanced_weights, beside,
    refuse_statistics_of_one_value, require_optimizer, train,
};
pub use tune::{TuneOptions, tune};
pub use wording::{Format, Report};
