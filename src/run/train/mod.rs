//! `train`: from the checks before the first training step to the report after the last.

mod epochs;
mod outcome;
mod profile;
mod programs;
mod quantiles;
#[cfg(feature = "reports")]
mod report;
mod settings;
mod start;
mod steps;
mod together;

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use tracing::{info, warn};

use super::destination::{check_destination, files_of};
use super::events::{Event, Listener};
use super::job::Job;
use super::keys::RUN;
use super::measure::{Mistakes, engine_options, note_precision};
use super::record::{LockedRun, Metadata, Origin, WeightFiles};
use super::wording::{Worded, event_json};
use crate::data::{Basis, Set, Sets, Split};
use crate::diagnostic::{Failure, is_same_file};
use crate::model::{ClassWeights, Model};
use crate::ranks::Ranks;
use crate::weights::{PEFT_WEIGHTS, file_digest, peft_folder};
use outcome::{Ending, Measured, Outcome};
use settings::prepare_copies;
use start::refuse_changes;
use together::{fair_threads, require_row_for_each, require_same, stopping_together};

pub use epochs::Run;
pub use programs::{
    Programs, beside, memory_use, refuse_statistics_of_one_value, require_optimizer,
};
pub use quantiles::fit_bins;
#[cfg(feature = "reports")]
pub use report::render_comparison;
pub use settings::Settings;
pub use start::State;

const USUAL_MISTAKES: usize = 12;

/// How far a run goes.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TrainOptions {
    /// Go on from the run directory's last checkpoint.
    pub resume: bool,
    /// Save and stop once the run has taken this many training steps in all.
    pub max_steps: Option<u64>,
    /// End with an `Event::Profile`.
    pub profile: bool,
    /// The processes that train together, from `join_ranks`. Each makes the same call.
    pub ranks: Ranks,
}

/// Trains the model, and writes the run directory. Nothing there changes until every check has passed.
pub fn train(job: &Job, wishes: &TrainOptions, listener: Listener) -> Result<()> {
    let (ranks, mut job) = (wishes.ranks, job.clone());
    job.options.threads = job.options.threads.or(fair_threads(ranks));
    let mut model = open(&job, wishes.resume)?;
    require_optimizer(&model)?;
    require_row_for_each(ranks, &model)?;
    let writes = ranks.index() == 0;
    // A folder that exists is claimed before it is read; a new one is made only for a run that starts.
    let (lock, last) = (|| job.directory().lock(), job.directory().last());
    let claimed = (writes && job.directory().path.exists())
        .then(lock)
        .transpose()?;
    let resumes = wishes.resume && last.exists();
    if wishes.resume && !resumes {
        warn!(
            "there is no {} to resume from, so the run starts afresh",
            last.display()
        );
    }
    let base = model.base.clone();
    let (learner, files) = (
        job.options.learner_among(Some(&model), ranks)?,
        job.given(base.as_deref())?,
    );
    let (mut state, sets) = if resumes {
        let mut state = State::of_checkpoint(learner, &model, (&last).into(), job.options.seed)?;
        let sets = Sets::open_on(
            Basis::Same(std::mem::take(&mut state.metadata.fitted)),
            &model,
        );
        let sets = sets.with_context(|| format!("cannot resume from {}", last.display()))?;
        refuse_changes(&last, &state.recipe().changed_data(&sets))?;
        (state, sets)
    } else {
        let sets = Sets::open_on(basis(files, &model)?, &model)?;
        (State::new(learner, &model, files.map(|it| it.base))?, sets)
    };
    if model.settings.class_weights == ClassWeights::Balanced {
        model.settings.class_weights = ClassWeights::Given(balanced_weights(&sets.train)?);
    }
    let mut options = engine_options(&model, &sets.fitted, job.options.for_engine()?)?;
    options.ranks = ranks;
    note_precision(&*state.learner.engine, &model);
    let mut programs = Programs::compile(&*state.learner.engine, &model, &sets, &options)?;
    let settings = Settings::read(&model, programs.validation.as_ref().map(|it| &*it.targets))?;
    writes.then(|| prepare_copies(&model)).transpose()?;
    let directory = writes.then(|| claimed.map_or_else(lock, Ok)).transpose()?;
    match (resumes, files) {
        (true, _) => state.restore(&model, (&last).into())?,
        (false, None) => state.initialize(&model)?,
        (false, Some(files)) => load(&mut state, &model, files, listener)?,
    }
    state.recipe().record_data(&sets);
    if !ranks.is_alone() {
        let further_weights = if resumes {
            Some(&last)
        } else {
            job.adapter.as_ref()
        };
        require_same(ranks, &facts(&mut state, &model, wishes, further_weights)?)?;
    }
    if let Some(directory) = &directory {
        take_over(
            directory,
            &model,
            files,
            resumes.then_some(state.metadata.epoch),
        )?;
    }
    describe_sets(&sets, model.settings.batch_size, ranks);
    state.metadata.fitted = sets.fitted;
    if wishes.profile {
        state.learner.engine.start_profile();
    }
    let run = Run {
        model: &model,
        state: &mut state,
        programs: &mut programs,
        settings: Settings {
            max_steps: wishes.max_steps,
            threads: options.threads,
            ranks,
            ..settings
        },
        directory: directory.as_ref(),
        unsaved: !last.exists(),
        full_steps: 0,
    };
    complete(run, wishes.profile, listener)
}

fn open(job: &Job, resume: bool) -> Result<Model> {
    let last = Some(job.directory().last()).filter(|last| resume && last.exists());
    // A file that cannot be read is reported after the model's own mistakes.
    let start = last.as_ref().or(job.weights.as_ref());
    let metadata = start.and_then(|file| Metadata::read(file.into()).ok().flatten());
    let model = job
        .file()?
        .load_to_train(metadata.as_ref(), last.is_some())?;
    let mut sources = files_of(&model);
    sources.extend(job.adapter.clone());
    for (key, copy) in [
        ("`save_path`", &model.settings.save_path),
        ("`save_best_path`", &model.settings.save_best_path),
    ] {
        copy.as_ref()
            .map(|copy| check_destination(copy, key, &sources))
            .transpose()?;
    }
    Ok(model)
}

/// What the starting weights expect of the data.
fn basis(files: Option<WeightFiles>, model: &Model) -> Result<Basis> {
    let Some((files, mut saved)) =
        files.zip(files.map(WeightFiles::metadata).transpose()?.flatten())
    else {
        return Ok(Basis::Nothing);
    };
    saved.restore_ids(files.base, model)?;
    Ok(Basis::Earlier(saved.fitted))
}

fn load(state: &mut State, model: &Model, files: WeightFiles, listener: Listener) -> Result<()> {
    let Some(report) = state.load(model, files, true)? else {
        return Ok(());
    };
    let (text, json) = (report.to_string(), event_json("pretrained", &report));
    listener(Event::Pretrained(&Worded { text, json }))
}

/// All that ranks must have alike. `further_weights` is the checkpoint or the adapter that was loaded.
fn facts(
    state: &mut State,
    model: &Model,
    wishes: &TrainOptions,
    further_weights: Option<&PathBuf>,
) -> Result<Vec<(&'static str, String)>> {
    let (seed, recipe) = (state.learner.seed, state.recipe());
    let further = further_weights
        .map(|file| {
            file_digest(
                (&peft_folder(file).map_or(file.clone(), |it| it.join(PEFT_WEIGHTS))).into(),
            )
        })
        .transpose()?;
    let patience = model.settings.keys.get(RUN.early_stopping_patience);
    let [settings, data] = recipe.settings_and_data();
    Ok(vec![
        (
            "the version of trainer",
            env!("CARGO_PKG_VERSION").to_owned(),
        ),
        ("the model", settings),
        ("the data", data),
        (
            "the weights or the checkpoint to start from",
            format!(
                "{:?}",
                (&recipe.base, further, model.settings.continue_train)
            ),
        ),
        ("the seed", seed.to_string()),
        (
            "the length of the run",
            format!("{:?}", (model.settings.epochs, patience, wishes.max_steps)),
        ),
    ])
}

/// Makes the directory this run's. One that is resumed has so many epochs behind it.
fn take_over(
    directory: &LockedRun,
    model: &Model,
    files: Option<WeightFiles>,
    resumed_epochs: Option<usize>,
) -> Result<()> {
    let mut origin = Origin::new(model, files);
    if let Some(epochs) = resumed_epochs {
        origin.pretrained =
            Origin::read(&directory.path)?.map_or(origin.pretrained, |first| first.pretrained);
        directory.keep_epochs(epochs)?;
    } else if let Some(folder) = directory.set_aside_earlier_run()? {
        info!("Moved the earlier run to {}", folder.display());
        origin.follow(&folder);
    }
    let mut copies = [&model.settings.save_path, &model.settings.save_best_path]
        .into_iter()
        .flatten();
    if let Some(base) = origin.pretrained.first()
        && copies.any(|copy| is_same_file(copy, base))
    {
        directory.keep_base(base)?;
    }
    origin.write(&directory.path)
}

fn complete(mut run: Run, profile: bool, listener: Listener) -> Result<()> {
    let (ranks, first_step) = (run.settings.ranks, run.state.learner.steps);
    let trained = run.train(&mut stopping_together(ranks, listener));
    // The first rank alone measures the best weights, since only it is sure to see their file.
    let Some(directory) = run.directory else {
        return trained.map(drop);
    };
    let trained = trained.or_else(|error| match Failure::is_interruption(&error) {
        true => Ok(Ending::Interrupted),
        false => Err(error),
    });
    let ending = match trained.and_then(|ending| run.save_last().map(|()| ending)) {
        Ok(ending) => ending,
        Err(error) => {
            // Rewritten data is the cause of whatever went wrong in reading it.
            run.programs.feed.set.check_unchanged()?;
            let kept = match directory.last().exists() {
                true => format!("the last good checkpoint is {}", directory.last().display()),
                false => "nothing had been saved yet".to_owned(),
            };
            let cause = match error.downcast_ref() {
                Some(Failure::Diverged(cause)) => cause,
                Some(Failure::Device(_) | Failure::Memory(_)) => {
                    return Err(error.context(format!("training stopped, and {kept}")));
                }
                _ => return Err(error),
            };
            conclude(&mut run, directory, Ending::Diverged, listener)?;
            bail!(Failure::Diverged(format!(
                "training diverged: {cause}; {kept}\n\
                 help: lower the learning rate, scale the inputs, or set `clip_grad_by_norm` in [Model]"
            )));
        }
    };
    let steps = (profile && run.full_steps > 0).then(|| {
        let of_whole_batches = run
            .programs
            .training
            .iter()
            .take(run.programs.lengths.len());
        Vec::from_iter(of_whole_batches.flat_map(|it| run.state.learner.engine.profile(&it.plan)))
    });
    let totals = profile::totals(
        run.state.learner.engine.device().map(|it| it.traffic()),
        ranks,
    );
    let outcome = conclude(&mut run, directory, ending, listener)?;
    if let Some(steps) = steps {
        let taken = run.state.learner.steps - first_step;
        listener(Event::Profile(&profile::worded(
            &steps,
            run.full_steps,
            &totals,
            taken,
        )))?;
    }
    let (summary, folder) = (outcome.summary(), directory.path.display());
    if outcome.ending == Ending::Interrupted {
        info!("{summary}. Saved in {folder}; --resume goes on from there.");
        bail!(Failure::Interrupted);
    }
    listener(Event::Done(&outcome.worded()?))?;
    let report = if cfg!(feature = "reports") {
        " and report.html"
    } else {
        ""
    };
    info!("{summary}. The weights{report} are in {folder}.");
    Ok(())
}

fn conclude(
    run: &mut Run,
    directory: &LockedRun,
    ending: Ending,
    listener: Listener,
) -> Result<Outcome> {
    let (history, resume) = (directory.history()?, &run.state.resume);
    let mut outcome = Outcome {
        ending,
        epochs: run.state.metadata.epoch,
        steps: run.state.learner.steps,
        last_record: history
            .epochs
            .last()
            .or(resume.last_epoch.as_ref())
            .cloned(),
        best_epoch: resume.best.map(|best| best.epoch),
        measured: None,
    };
    if matches!(ending, Ending::Finished | Ending::EarlyStopping) {
        match measure(run, directory, listener) {
            Err(error) if Failure::is_interruption(&error) => outcome.ending = Ending::Interrupted,
            measured => outcome.measured = measured?,
        }
    }
    #[cfg(feature = "reports")]
    {
        let html = report::render(run.model, run.state, &history, &outcome)?;
        crate::diagnostic::write_atomically(&directory.report(), |file| {
            Ok(file.write_all(html.as_bytes())?)
        })?;
    }
    Ok(outcome)
}

/// Measures the best weights, which replace the run's own, on the test or validation set.
fn measure(run: &mut Run, directory: &LockedRun, listener: Listener) -> Result<Option<Measured>> {
    if run.programs.last.is_none() && run.programs.validation.is_some() {
        run.cache_fronts(listener)?;
    }
    let (split, evaluator) = match (&run.programs.last, &run.programs.validation) {
        (Some((split, last)), _) => (*split, last),
        (None, Some(validation)) => (Split::Valid, validation),
        (None, None) => return Ok(None),
    };
    let (
        State {
            learner,
            metadata,
            resume,
        },
        file,
    ) = (&mut *run.state, directory.best());
    let best = resume
        .best
        .filter(|best| best.epoch < metadata.epoch && file.exists());
    if best.is_some() {
        learner.load((&file).into(), &run.model.weights, run.model.load_options())?;
    }
    let epoch = best.map_or(metadata.epoch, |best| best.epoch);
    let mut mistakes = Mistakes::new(
        run.model
            .settings
            .keys
            .get(RUN.report_mistakes)
            .unwrap_or(USUAL_MISTAKES),
    );
    let evaluation = evaluator.run_noting(run.model, learner, &mut mistakes, listener)?;
    Ok(Some(Measured {
        epoch,
        split,
        evaluation,
        mistakes: (evaluator.feed.set.clone(), mistakes.worst),
    }))
}

/// Each class that occurs gets the same total weight, and the mean over samples is 1.
pub fn balanced_weights(set: &Set) -> Result<Vec<f32>> {
    let counts = set.class_counts(0)?;
    let present = counts.iter().filter(|&&count| count > 0).count();
    let even_share = counts.iter().sum::<u64>() as f64 / present as f64;
    let weight = |&count: &u64| (even_share / count.max(1) as f64) as f32;
    Ok(counts.iter().map(weight).collect())
}

fn describe_sets(sets: &Sets, batch: usize, ranks: Ranks) {
    let mut text = format!("Training on {} samples", sets.train.len());
    if !ranks.is_alone() {
        text += &format!(" with {} ranks", ranks.count());
    }
    let dropped = sets
        .train
        .len()
        .saturating_sub(sets.train.training_batches(batch) * batch);
    if dropped > 0 {
        text += &format!(" (each epoch leaves out the {dropped} that do not fill a batch)");
    }
    match &sets.valid {
        Some(valid) => info!("{text}, validating on {}", valid.len()),
        None => info!("{text}"),
    }
}
