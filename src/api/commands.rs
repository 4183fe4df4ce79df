//! The commands of the command line, on files. `docs/cli.md` says what each does.

use std::path::{Path, PathBuf};

use super::error::{Listener, Result, guarded, stopping};
use crate::run::{self, GenerateOptions, Generated, Report};

pub use crate::data::{Kind as Task, Split};
pub use crate::diagnostic::stdout_holds_a_file;
pub use crate::ranks::Ranks;
pub use crate::run::{
    EvalOptions, Export, Format, GgufType, Goal, InitOptions, Job, OnnxOptions, PredictOptions,
    TrainOptions, TuneOptions, stages,
};

/// Looks at the data, and writes the job's model file to fit it.
pub fn init(job: &Job, options: &InitOptions) -> Result<impl Report + use<>> {
    guarded(|| run::init(job, options))
}

/// The processes that `mpirun` has started with this one, for `TrainOptions::ranks`. Without a launcher,
/// the process is alone and no library is loaded.
pub fn join_ranks() -> Result<Ranks> {
    guarded(Ranks::join)
}

/// Trains, and writes the run directory. A run that is stopped saves first.
pub fn train(job: &Job, options: &TrainOptions, listener: Listener) -> Result<()> {
    guarded(|| run::train(job, options, &mut stopping(listener)))
}

/// Trains once for each of so many parts of the data, with that part held out. Each is an `Event::Trial`.
pub fn cross_validate(
    job: &Job,
    options: &TrainOptions,
    folds: usize,
    listener: Listener,
) -> Result<()> {
    guarded(|| run::cross_validate(job, options, folds, &mut stopping(listener)))
}

/// Searches for the model that does best as int8 within the limits, and writes its file. Each trial is an `Event::Trial`.
pub fn tune(job: &Job, options: &TuneOptions, listener: Listener) -> Result<impl Report + use<>> {
    guarded(|| run::tune(job, options, &mut stopping(listener)))
}

/// Sets run directories side by side, and draws their curves together on any `page` of HTML.
pub fn compare(runs: &[PathBuf], page: Option<&Path>) -> Result<impl Report + use<>> {
    guarded(|| run::compare(runs, page))
}

/// Measures the weights: by default on the test set, else on the validation set.
pub fn evaluate(
    job: &Job,
    options: &EvalOptions,
    listener: Listener,
) -> Result<impl Report + use<>> {
    guarded(|| run::evaluate(job, options, &mut stopping(listener)))
}

/// Runs the model on new inputs. The report is of the file that was written, if one was.
pub fn predict(
    job: &Job,
    options: &PredictOptions,
    listener: Listener,
) -> Result<Option<impl Report + use<>>> {
    guarded(|| run::predict(job, options, &mut stopping(listener)))
}

/// Has a language model answer the prompt. Its text comes as it is written, in `Event::Text`.
pub fn generate(
    job: &Job,
    prompt: &str,
    options: &GenerateOptions,
    listener: Listener,
) -> Result<Generated> {
    guarded(|| run::generate(job, prompt, options, &mut stopping(listener)))
}

/// Writes `output`: by default a file in the working directory, named after the model file.
pub fn export(job: &Job, form: &Export, output: Option<&Path>) -> Result<impl Report + use<>> {
    guarded(|| run::export(job, form, output))
}

/// The model's layers and memory, or what one of the [`stages`] makes of it.
pub fn inspect(job: &Job, after: Option<&str>, format: Format) -> Result<String> {
    guarded(|| run::inspect(job, after, format))
}

/// The keys of one layer type or section or, with no `name`, a list of them all.
pub fn layers(name: Option<&str>, format: Format) -> Result<String> {
    guarded(|| run::reference(name, format))
}

/// The GPUs of this machine, the best first. It loads their drivers.
pub fn devices() -> Result<impl Report + use<>> {
    guarded(run::devices)
}
