//! `generate`: a language model answers a prompt, or goes on with it.

mod decoder;
mod sampling;

use std::fmt;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde::Serialize;

use super::events::{Event, Listener};
use super::job::Job;
use super::measure::{engine_options, with_precision};
use super::wording::{Report, event_json};
use crate::data::{Fitted, TextKind};
use crate::engine::{Compiler, Options};
use crate::formats::huggingface::{Chat, Message};
use crate::learner::Learner;
use crate::model::Model;
use decoder::Decoder;

/// For a model that states no limit of its own.
const MOST_TOKENS: usize = 1 << 20;

/// How a prompt is answered.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// Go on with the prompt as it is, outside any chat.
    pub raw: bool,
    /// The system message. By default, the template's own.
    pub system: Option<String>,
    /// The most new tokens; by default 256.
    pub max_tokens: usize,
    /// By default 0, which always takes the likeliest token. Above that, tokens are drawn by the seed.
    pub temperature: f64,
    /// Draw only among the likeliest tokens that together have this probability; by default 1.
    pub top_p: f64,
}

impl Default for GenerateOptions {
    fn default() -> Self {
        Self {
            raw: false,
            system: None,
            max_tokens: 256,
            temperature: 0.0,
            top_p: 1.0,
        }
    }
}

/// What a model has written.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Generated {
    /// Without the prompt, and without special tokens.
    pub text: String,
    /// The new ids, with the one that stopped it.
    pub tokens: Vec<u32>,
    /// Once the prompt had been read.
    pub tokens_per_second: f64,
    /// As the model got it.
    pub prompt_tokens: Vec<u32>,
    /// Whether the model ended the text itself, before it ran out of room.
    pub is_complete: bool,
}

impl fmt::Display for Generated {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

impl Report for Generated {
    fn to_json(&self) -> String {
        event_json("done", self).to_string()
    }
}

pub fn generate(
    job: &Job,
    prompt: &str,
    wishes: &GenerateOptions,
    listener: Listener,
) -> Result<Generated> {
    let trained = job.open()?.frozen();
    trained.model.language_model()?;
    let (model, chosen) = trained.choose()?;
    let (mut learner, fitted) = (job.options.learner(Some(&model))?, &chosen.metadata.fitted);
    let limits = || engine_options(&model, fitted, job.options.for_engine()?);
    let writing = Writing::new(&*learner.engine, &model, fitted, (prompt, wishes), limits)?;
    chosen.load(&mut learner, &model)?;
    writing.run(&mut learner, job.options.seed.unwrap_or(0), listener)
}

/// A language model's chat, with the tokenizer that it was trained with.
pub(super) fn chat_of(model: &Model, fitted: &Fitted) -> Result<Chat> {
    let (base, tokens) = model.language_model()?;
    let chat = Chat::open(&base.folder, tokens.vocabulary)?;
    fitted
        .text
        .iter()
        .try_for_each(|form| form.check(&chat.tokenizer))?;
    Ok(chat)
}

/// Whether the model knows chats: from its makers, or from training.
pub(super) fn takes_chats(chat: &Chat, fitted: &Fitted) -> bool {
    chat.tokenizer.template.is_some()
        || fitted
            .text
            .as_ref()
            .is_some_and(|it| it.kind == TextKind::Chats)
}

/// A prompt that is ready to be answered.
pub struct Writing<'a> {
    chat: Chat,
    decoder: Decoder<'a>,
    wishes: &'a GenerateOptions,
    prompt: Vec<u32>,
    is_raw: bool,
    most_new: usize,
}

impl<'a> Writing<'a> {
    /// `limits` is asked once the tokenizer has taken its memory.
    pub fn new(
        engine: &dyn Compiler,
        model: &'a Model,
        fitted: &Fitted,
        (prompt, wishes): (&str, &'a GenerateOptions),
        limits: impl FnOnce() -> Result<Options>,
    ) -> Result<Self> {
        ensure!(
            (0.0..=100.0).contains(&wishes.temperature),
            "the temperature is from 0 to 100"
        );
        ensure!(
            wishes.top_p > 0.0 && wishes.top_p <= 1.0,
            "top-p is above 0, and at most 1"
        );
        let (chat, longest) = (chat_of(model, fitted)?, model.language_model()?.1.longest);
        let is_raw = wishes.raw || !takes_chats(&chat, fitted);
        ensure!(
            !is_raw || wishes.system.is_none(),
            "a system message needs a chat, and this prompt is taken raw"
        );
        let system = wishes.system.iter().map(|it| Message::new("system", it));
        let mut prompt = match is_raw {
            true => chat.tokenizer.codec.encode(prompt, true, None)?,
            false => chat.prompt(&Vec::from_iter(
                system.chain([Message::new("user", prompt)]),
            ))?,
        };
        if prompt.is_empty() {
            prompt.push(chat.tokenizer.mark("bos_token").unwrap_or(chat.end));
        }
        ensure!(
            prompt.len() < longest,
            "the prompt has {} tokens, and the model takes at most {longest} with its answer",
            prompt.len()
        );
        let most_new = wishes
            .max_tokens
            .min(longest - prompt.len())
            .min(MOST_TOKENS);
        // Over floats, the text is that of the model's exports.
        let options = match model.weights.iter().any(|it| it.dtype.has_few_bits()) {
            true => with_precision(model, &limits()?),
            false => limits()?,
        };
        let decoder = Decoder::new(
            engine,
            model,
            [prompt.len(), prompt.len() + most_new],
            options,
        )?;
        Ok(Self {
            chat,
            decoder,
            wishes,
            prompt,
            is_raw,
            most_new,
        })
    }

    pub fn run(
        mut self,
        learner: &mut Learner,
        seed: u64,
        listener: Listener,
    ) -> Result<Generated> {
        let (mut ids, mut random, mut text) = (
            self.prompt.clone(),
            fastrand::Rng::with_seed(seed),
            String::new(),
        );
        let mut logits = self.decoder.take(learner, &ids)?;
        // A token's text depends on those around it, so each is decoded behind the ones that were shown last.
        let mut shown = ids.len() - usize::from(self.is_raw)..ids.len();
        let (started, mut is_complete) = (Instant::now(), false);
        for left in (0..self.most_new).rev() {
            ensure!(
                logits.iter().all(|it| it.is_finite()),
                "the model's scores are not finite; its weights are damaged"
            );
            let id = sampling::pick(
                &logits,
                self.wishes.temperature,
                self.wishes.top_p,
                random.f64(),
            ) as u32;
            is_complete = self.chat.stops.contains(&id);
            let (codec, end) = (
                &self.chat.tokenizer.codec,
                ids.len() + usize::from(!is_complete),
            );
            ids.push(id);
            let (before, now) = (
                codec.decode(&ids[shown.clone()])?,
                codec.decode(&ids[shown.start..end])?,
            );
            let is_whole = !now.ends_with(char::REPLACEMENT_CHARACTER) || is_complete || left == 0;
            let new = now
                .get(before.len()..)
                .filter(|_| is_whole)
                .unwrap_or_default();
            if !new.is_empty() {
                shown = shown.end..end;
            }
            text += new;
            listener(Event::Text(new))?;
            if is_complete || left == 0 {
                break;
            }
            logits = self.decoder.take(learner, &[id])?;
        }
        let tokens = ids.split_off(self.prompt.len());
        // The first came of the prompt.
        let tokens_per_second = tokens.len().saturating_sub(1).max(1) as f64
            / started.elapsed().as_secs_f64().max(1e-9);
        Ok(Generated {
            text,
            tokens,
            tokens_per_second,
            prompt_tokens: ids,
            is_complete,
        })
    }
}
