//! A model in an app: opening it, its weights, and what it gives.

use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, bail, ensure};

use super::error::{Result, guarded};
use super::samples::Samples;
use crate::data::{Fitted, Length, Set, Source};
use crate::diagnostic::{Failure, Input, did_you_mean};
use crate::engine::{self, Footprint, Training};
use crate::learner::Learner;
use crate::model::{ClassWeights, Model};
use crate::run::{
    Conversion, ModelFile, Options, Pass, Report, State, TfliteOptions, WeightFiles, beside,
    check_destination, check_side_files, engine_options, files_of, predict_each, predicting_pass,
    require_loss,
};
use crate::weights::{Format, Initializer, Role, WeightSpec};

/// An export is built, written, read back and run, all in memory: so many copies of the float weights.
const EXPORT_COPIES: u64 = 10;

/// A model with its weights. Each has its own threads and memory, and shares nothing with another.
pub struct Trainer {
    pub(super) file: ModelFile,
    pub(super) model: Model,
    /// `None` until weights are loaded or needed.
    pub(super) state: Option<State>,
    /// Whether no weight is still random.
    pub(super) is_trained: bool,
    /// For `class_weights = balanced`, which each set replaces by numbers.
    pub(super) is_balanced: bool,
    /// For the last two kinds of batch, each with the labels that came as classes.
    pub(super) steps: Vec<(Vec<usize>, Training)>,
    /// Samples and optimizer state of this size have room. Asking the system takes longer than a small step.
    checked_bytes: u64,
    /// For so many samples of those lengths.
    prediction: Option<((usize, Vec<Length>), Pass)>,
}

/// What weights are loaded for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Purpose {
    /// To predict with, or to train further. They must be of exactly this model.
    Use,
    /// As `train --weights`: a head of another size or name starts afresh.
    FineTune,
    /// To go on from a saved checkpoint as if training had never stopped.
    Resume,
}

/// A fresh LoRA pair adds nothing, and a backbone brings its own values.
fn needs_training(spec: &WeightSpec) -> bool {
    spec.role != Role::Adapter && !matches!(spec.initializer, Initializer::Values(_))
}

impl Trainer {
    /// Opens an INI file, from a path or from memory. Its data files need not exist.
    pub fn open<'a>(model: impl Into<Input<'a>>, options: &Options) -> Result<Self> {
        Self::open_with(model, &[], options)
    }

    /// The same, with `.tflite` backbones in memory, each under the name that the model gives it.
    pub fn open_with<'a>(
        model: impl Into<Input<'a>>,
        backbones: &[Input],
        options: &Options,
    ) -> Result<Self> {
        let Input { path, bytes } = model.into();
        guarded(|| {
            options.for_engine()?;
            let mut file = ModelFile {
                text: bytes.map(Vec::from),
                ..ModelFile::new(path, options)
            };
            for backbone in backbones {
                file.backbones.get(Input {
                    path: &path.with_file_name("").join(backbone.path),
                    ..*backbone
                })?;
            }
            let model = file.load(&[])?;
            // Loading weights needs the text again, and by then the file may be gone.
            file.text = file.text.or_else(|| std::fs::read(path).ok());
            Ok(Self::of(model, file))
        })
    }

    fn of(model: Model, file: ModelFile) -> Self {
        Self {
            is_trained: !model.weights.iter().any(needs_training),
            is_balanced: model.settings.class_weights == ClassWeights::Balanced,
            file,
            model,
            state: None,
            checked_bytes: 0,
            steps: Vec::new(),
            prediction: None,
        }
    }

    /// Replaces the weights by those of a `.safetensors` or `.bin` file. A checkpoint also brings the
    /// scaling and the class names of its training. After an error, nothing has changed.
    pub fn load<'a>(&mut self, weights: impl Into<Input<'a>>, purpose: Purpose) -> Result<()> {
        let files = WeightFiles {
            base: weights.into(),
            adapter: None,
        };
        guarded(|| self.loaded(files, purpose).map(|loaded| *self = loaded))
    }

    fn loaded(&self, files: WeightFiles, purpose: Purpose) -> anyhow::Result<Self> {
        let (saved, file) = (files.metadata()?, self.file.clone());
        let mut new = Self::of(
            file.load_to_train(saved.as_ref(), purpose != Purpose::FineTune)?,
            file,
        );
        let (model, learner) = (&new.model, new.roomy_learner()?);
        new.is_trained = !saved.as_ref().is_some_and(|it| it.untrained);
        if purpose == Purpose::Resume {
            let mut state =
                State::of_checkpoint(learner, model, files.base, new.file.options.seed)?;
            state.restore(model, files.base)?;
            return Ok(Self {
                state: Some(state),
                ..new
            });
        }
        let awaits_scaling =
            purpose == Purpose::FineTune || saved.as_ref().is_none_or(|it| it.awaits_scaling);
        let (mut state, saved) = (
            State::new(learner, model, Some(files.base))?,
            saved.unwrap_or_default(),
        );
        let fresh = state
            .load(model, files, purpose == Purpose::FineTune)?
            .unwrap_or_default()
            .new;
        let changes = if purpose == Purpose::Use {
            saved.changed_inference(model)?
        } else {
            Vec::new()
        };
        ensure!(
            changes.is_empty(),
            "{} is not the model that {} was trained as:\n  {}\nhelp: undo that, or load the weights to fine-tune",
            model.path.display(),
            files.base.path.display(),
            changes.join("\n  ")
        );
        (state.metadata.fitted, state.metadata.awaits_scaling) = (saved.fitted, awaits_scaling);
        for spec in model
            .weights
            .iter()
            .filter(|spec| needs_training(spec) && fresh.contains(&spec.name))
        {
            (new.is_trained, state.metadata.untrained) = (false, true);
            if spec.pretrained.in_head {
                state.metadata.fitted.forget_outputs();
            }
        }
        Ok(Self {
            state: Some(state),
            ..new
        })
    }

    /// Refuses the weights and so many further bytes, which `what` names, before any is allocated.
    fn require_room(&self, bytes: u64, what: &str) -> anyhow::Result<()> {
        let options = self.inference_options(bytes)?;
        let demand = Footprint::new(&[], &self.model.weights, 0, 1, &options).demand(&options);
        let needed = demand.planned.total();
        ensure!(
            options.memory_limit.is_none_or(|limit| needed <= limit),
            Failure::Memory(format!(
                "the memory limit cannot be met; {what} already take {}MB",
                needed.div_ceil(1 << 20)
            ))
        );
        demand.check(&options)
    }

    fn roomy_learner(&self) -> anyhow::Result<Learner> {
        self.require_room(0, "the weights")?;
        self.file.options.learner(Some(&self.model))
    }

    /// If there are no weights yet, with the pretrained model's, or else with fresh ones.
    pub(super) fn parts(&mut self) -> anyhow::Result<(&Model, &mut State)> {
        if let Some(base) = self.model.base.clone().filter(|_| self.state.is_none()) {
            let files = WeightFiles {
                base: (&base.folder.path).into(),
                adapter: None,
            };
            *self = self.loaded(files, Purpose::FineTune)?;
        }
        if self.state.is_none() {
            let mut state = State::new(self.roomy_learner()?, &self.model, None)?;
            state.initialize(&self.model)?;
            state.metadata.awaits_scaling = true;
            self.state = Some(state);
        }
        Ok((&self.model, self.state.as_mut().expect("just made")))
    }

    pub(super) fn fitted(&self) -> &Fitted {
        static NOTHING: LazyLock<Fitted> = LazyLock::new(Fitted::default);
        self.state
            .as_ref()
            .map_or(&NOTHING, |it| &it.metadata.fitted)
    }

    /// For a program that runs beside so many bytes of samples.
    pub(super) fn engine_options(&self, sample_bytes: u64) -> anyhow::Result<engine::Options> {
        let options = engine_options(&self.model, self.fitted(), self.file.options.for_engine()?)?;
        Ok(beside(sample_bytes, &options))
    }

    /// The same, beside any state of the optimizer.
    pub(super) fn inference_options(&self, sample_bytes: u64) -> anyhow::Result<engine::Options> {
        self.engine_options(sample_bytes + self.optimizer_bytes())
    }

    fn optimizer_bytes(&self) -> u64 {
        self.state.as_ref().map_or(0, |it| it.learner.state_bytes())
    }

    /// The samples as the model sees them, and their bytes. Scaling is measured only on a whole `set`.
    pub(super) fn prepare(
        &mut self,
        samples: &Samples,
        labelled: bool,
        is_whole: bool,
    ) -> anyhow::Result<(Set, u64)> {
        labelled.then(|| require_loss(&self.model)).transpose()?;
        let bytes = samples.bytes(labelled);
        let held = bytes + self.optimizer_bytes();
        if held > self.checked_bytes {
            self.require_room(bytes, "the weights and the samples")?;
            self.checked_bytes = held;
        }
        let source = samples.copied(&self.model, labelled)?;
        let (model, State { metadata, .. }) = self.parts()?;
        let whole = is_whole.then_some(&*source as &dyn Source);
        let new = metadata
            .awaits_scaling
            .then(|| metadata.fitted.continued(model, whole))
            .transpose()?;
        let set = Set::of_source(
            model,
            source.clone(),
            labelled,
            new.as_ref().unwrap_or(&metadata.fitted),
        )?;
        // Samples that are refused must leave no scaling behind.
        if let Some(new) = new {
            self.settle(new)?;
        }
        Ok((set, bytes))
    }

    pub(super) fn require_trained(&mut self) -> anyhow::Result<()> {
        if self.model.base.is_some() {
            self.parts()?;
        }
        ensure!(
            self.is_trained,
            "the model has weights that are still random\nhelp: load trained weights, or train it first"
        );
        Ok(())
    }

    /// Writes each sample's outputs in turn, in the model's order and in the labels' own units.
    pub fn predict(&mut self, samples: &Samples, outputs: &mut [f32]) -> Result<()> {
        guarded(|| {
            self.require_trained()?;
            let (set, bytes) = self.prepare(samples, false, false)?;
            self.predict_set(&set, bytes, outputs)
        })
    }

    /// The set holds so many `bytes`.
    pub(super) fn predict_set(
        &mut self,
        set: &Set,
        bytes: u64,
        mut outputs: &mut [f32],
    ) -> anyhow::Result<()> {
        let (each, count): (usize, _) = (
            self.model.outputs.iter().map(|it| it.size()).sum(),
            set.len(),
        );
        ensure!(
            each.checked_mul(count) == Some(outputs.len()),
            "the model gives {each} value(s) for each of {count} sample(s), and there is room for {}",
            outputs.len()
        );
        let shape = (count, set.buckets(self.model.settings.batch_size));
        let kept = self.prediction.take().filter(|(sizes, _)| *sizes == shape);
        let options = kept
            .is_none()
            .then(|| self.inference_options(bytes))
            .transpose()?;
        let (
            model,
            State {
                learner, metadata, ..
            },
        ) = self.parts()?;
        let compile =
            || predicting_pass(&*learner.engine, model, set, &options.unwrap_or_default());
        let pass = kept.map_or_else(compile, |(_, pass)| Ok(pass))?;
        let sizes = Vec::from_iter(model.outputs.iter().map(|it| (&*it.name, it.size())));
        predict_each(
            &pass,
            learner,
            set,
            &sizes,
            &metadata.fitted,
            &mut |_| Ok(()),
            |_, sample| {
                for values in sample {
                    outputs
                        .split_off_mut(..values.len())
                        .expect("the room was checked")
                        .copy_from_slice(values);
                }
                Ok(())
            },
        )?;
        self.prediction = Some((shape, pass));
        Ok(())
    }

    /// Its place among the weights.
    fn weight(&self, name: &str, length: usize) -> anyhow::Result<usize> {
        let specs = &self.model.weights;
        let Some(index) = specs
            .iter()
            .position(|it| it.name.eq_ignore_ascii_case(name))
        else {
            let meant = did_you_mean(name, specs.iter().map(|it| &*it.name));
            bail!(
                "the model has no weight `{name}`{}",
                meant
                    .map(|it| format!("; did you mean `{it}`?"))
                    .unwrap_or_default()
            );
        };
        ensure!(
            specs[index].size() == length,
            "`{name}` has {} values, not {length}",
            specs[index].size()
        );
        Ok(index)
    }

    /// Copies out a weight such as `head/weight`, in the order of a checkpoint.
    pub fn get_weight(&mut self, name: &str, values: &mut [f32]) -> Result<()> {
        guarded(|| {
            let index = self.weight(name, values.len())?;
            self.parts()?.1.learner.store()?.weights[index].copy_out(values)
        })
    }

    /// Replaces a weight. The model then counts as trained.
    pub fn set_weight(&mut self, name: &str, values: &[f32]) -> Result<()> {
        guarded(|| {
            let index = self.weight(name, values.len())?;
            self.parts()?.1.learner.store_mut()?.weights[index]
                .copy_in(values)
                .with_context(|| format!("cannot set `{name}`"))?;
            (self.parts()?.1.metadata.untrained, self.is_trained) = (false, true);
            Ok(())
        })
    }

    /// Writes a `.safetensors` checkpoint, which can be resumed and which the command line reads, or a `.bin`.
    /// The old file stays whole until the new one is.
    pub fn save(&mut self, path: impl AsRef<Path>) -> Result<()> {
        guarded(|| {
            let (path, is_trained) = (path.as_ref(), self.is_trained);
            if is_trained {
                self.settle_without_samples()?;
            }
            let (model, state) = self.parts()?;
            check_destination(path, "the path", &files_of(model))?;
            let optimizer = model.optimizer.clone().unwrap_or_default();
            state.learner.check_finite()?;
            state.learner.allocate_state(&optimizer);
            state.metadata.untrained = !is_trained;
            state.save(path, &optimizer, true)
        })
    }

    /// Makes this the final scaling. It takes memory too, so the room is checked anew.
    pub(super) fn settle(&mut self, fitted: Fitted) -> anyhow::Result<()> {
        let metadata = &mut self.parts()?.1.metadata;
        (metadata.fitted, metadata.awaits_scaling) = (fitted, false);
        self.checked_bytes = 0;
        Ok(())
    }

    fn settle_without_samples(&mut self) -> anyhow::Result<()> {
        let (model, State { metadata, .. }) = self.parts()?;
        if !metadata.awaits_scaling {
            return Ok(());
        }
        let fitted = metadata.fitted.continued(model, None)?;
        self.settle(fitted)
    }

    /// Writes a `.tflite` that takes the same raw values, once it has been checked against the model on
    /// the labelled `samples`. Int8 is calibrated on them. With none, the model's own sets serve.
    /// Without those too, only int8 is refused, and the check is on random inputs.
    pub fn export<P: AsRef<Path>>(
        &mut self,
        path: P,
        options: &TfliteOptions,
        samples: Option<&Samples>,
    ) -> Result<impl Report + use<P>> {
        guarded(|| {
            self.require_trained()?;
            self.settle_without_samples()?;
            let set = samples
                .map(|it| self.prepare(it, true, false))
                .transpose()?;
            let (path, limits, sources) = (
                path.as_ref(),
                self.file.options.for_engine()?,
                files_of(&self.model),
            );
            check_destination(path, "the path", &sources)?;
            check_side_files(path, options, &sources)?;
            ensure!(
                Format::of(path).is_err(),
                "{} is the name of a weight file; end it in .tflite",
                path.display()
            );
            if self.model.settings.memory_limit.is_some() {
                let values: u64 = self.model.weights.iter().map(|it| it.size() as u64).sum();
                let bytes = 4 * values * EXPORT_COPIES + set.as_ref().map_or(0, |it| it.1);
                self.require_room(bytes, "the weights and their export")?;
            }
            let (
                model,
                State {
                    learner, metadata, ..
                },
            ) = self.parts()?;
            metadata.fitted.assume_sound(model);
            let conversion = Conversion {
                model,
                fitted: &metadata.fitted,
                samples: set.as_ref().map(|it| &it.0),
                options,
                limits,
            };
            conversion.write(path, learner, |_| Ok(()))
        })
    }
}
