//! A pretrained model in an app, on text.

use super::error::{Listener, Result, guarded, stopping};
use super::trainer::Trainer;
use crate::data::Set;
use crate::run::{GenerateOptions, Generated, Writing, beside, engine_options};

impl Trainer {
    /// As `predict`, for texts. Each call reads the tokenizer, so give many texts at once where there are many.
    pub fn predict_text(&mut self, texts: &[impl AsRef<str>], outputs: &mut [f32]) -> Result<()> {
        guarded(|| {
            self.require_trained()?;
            let texts = Vec::from_iter(texts.iter().map(|it| it.as_ref().to_owned()));
            let set = Set::for_model(&self.model, &[], &texts, self.fitted())?;
            self.predict_set(&set, 0, outputs)
        })
    }

    /// Has a language model answer the prompt. Its text comes as it is written, in `Event::Text`.
    pub fn generate(
        &mut self,
        prompt: &str,
        options: &GenerateOptions,
        listener: Listener,
    ) -> Result<Generated> {
        guarded(|| {
            self.model.language_model()?;
            self.require_trained()?;
            let (limits, seed) = (
                self.file.options.for_engine()?,
                self.file.options.seed.unwrap_or(0),
            );
            let (model, state) = self.parts()?;
            let (fitted, held) = (&state.metadata.fitted, state.learner.state_bytes());
            let limits = || Ok(beside(held, &engine_options(model, fitted, limits)?));
            let writing = Writing::new(
                &*state.learner.engine,
                model,
                fitted,
                (prompt, options),
                limits,
            )?;
            writing.run(&mut state.learner, seed, &mut stopping(listener))
        })
    }
}
