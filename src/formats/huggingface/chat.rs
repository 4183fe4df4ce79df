//! Chats as a decoder's tokens: through its template, with the answers marked.

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde_json::{Value, json};

use super::jinja::Template;
use super::{Folder, Tokenizer};

/// For a model that has no template: a question, a line break, and the answer with the end marker.
const PLAIN_TEMPLATE: &str = "{% for message in messages %}{{ message.content }}\
    {{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}";

#[derive(Clone, Serialize)]
pub struct Message {
    pub role: String,
    pub content: String,
}

impl Message {
    pub fn new(role: &str, content: impl Into<String>) -> Self {
        Self {
            role: role.to_owned(),
            content: content.into(),
        }
    }

    pub fn is_answer(&self) -> bool {
        self.role == "assistant"
    }
}

#[derive(Clone, Copy)]
pub struct Token {
    pub id: u32,
    /// Whether the loss asks for it.
    pub counts: bool,
}

pub struct Chat {
    pub tokenizer: Tokenizer,
    /// The model's own, or else a plain one.
    pub template_text: String,
    template: Template,
    /// The token that ends a text.
    pub end: u32,
    /// The one that ends an answer, which is often the same.
    pub end_of_turn: u32,
    /// Those two, and any more at which the model's settings stop it.
    pub stops: Vec<u32>,
}

fn ids_in(value: &Value) -> Vec<u32> {
    let all = value
        .as_array()
        .map_or(std::slice::from_ref(value), Vec::as_slice);
    all.iter()
        .filter_map(|id| id.as_u64()?.try_into().ok())
        .collect()
}

fn shared_start<T: PartialEq>(first: &[T], second: &[T]) -> usize {
    first.iter().zip(second).take_while(|(a, b)| a == b).count()
}

impl Chat {
    pub fn open(folder: &Folder, vocabulary: usize) -> Result<Self> {
        let mut tokenizer = Tokenizer::open(folder, vocabulary)?;
        let mut stops = Vec::from_iter(tokenizer.mark("eos_token"));
        for settings in [&folder.json("generation_config.json")?, &folder.config] {
            // A default that was never set can name an ordinary token.
            stops.extend(
                ids_in(&settings["eos_token_id"])
                    .into_iter()
                    .filter(|id| tokenizer.added.contains_key(id)),
            );
        }
        let end = *stops.first().with_context(|| {
            format!(
                "the tokenizer in {} has no end marker (`eos_token`), so it is of another model",
                folder.path.display()
            )
        })?;
        if !tokenizer.marks.contains_key("eos_token") {
            let marker = tokenizer
                .codec
                .tokens()
                .into_iter()
                .find(|(_, id)| *id == end)
                .map(|(text, _)| text);
            tokenizer
                .marks
                .insert("eos_token".to_owned(), marker.into());
        }
        let starts = tokenizer.mark("bos_token").is_some_and(|id| {
            tokenizer
                .codec
                .encode("", true, None)
                .is_ok_and(|it| it.first() == Some(&id))
        });
        let plain = || {
            format!(
                "{}{PLAIN_TEMPLATE}",
                if starts { "{{ bos_token }}" } else { "" }
            )
        };
        let template_text = tokenizer.template.clone().unwrap_or_else(plain);
        let template = Template::parse(&template_text)
            .with_context(|| format!("cannot read the chat template of {}", folder.name))?;
        let mut chat = Self {
            tokenizer,
            template_text,
            template,
            end,
            end_of_turn: end,
            stops,
        };

        let probe = chat.render(
            &[
                Message::new("user", "?"),
                Message::new("assistant", "The answer"),
            ],
            false,
        );
        let after = probe
            .as_ref()
            .ok()
            .and_then(|text| text.rsplit_once("The answer"))
            .map_or("", |(_, after)| after);
        chat.end_of_turn = chat
            .ids(after)?
            .into_iter()
            .find(|id| chat.tokenizer.added.contains_key(id))
            .unwrap_or(end);
        chat.stops.push(chat.end_of_turn);
        Ok(chat)
    }

    /// With `asks`, it ends where an answer would begin.
    fn render(&self, messages: &[Message], asks: bool) -> Result<String> {
        let mut variables = Value::from(self.tokenizer.marks.clone());
        (variables["messages"], variables["add_generation_prompt"]) =
            (json!(messages), asks.into());
        (variables["tools"], variables["documents"]) = (Value::Null, Value::Null);
        self.template
            .render(&variables)
            .context("the model's chat template refuses this")
    }

    /// A template writes its own marks.
    fn ids(&self, text: &str) -> Result<Vec<u32>> {
        self.tokenizer.codec.encode(text, false, None)
    }

    pub fn prompt(&self, messages: &[Message]) -> Result<Vec<u32>> {
        self.ids(&self.render(messages, true)?)
    }

    /// Mistral's template puts the system message before the last question, but only while that has no answer.
    fn with_system_folded(&self, messages: &[Message], text: &str) -> Option<Vec<Message>> {
        let (system, rest) = messages
            .split_first()
            .filter(|(it, _)| it.role == "system" && !text.contains(it.content.trim()))?;
        let (mut folded, last) = (
            rest.to_vec(),
            rest.iter().rposition(|it| it.role == "user")?,
        );
        folded[last]
            .content
            .insert_str(0, &format!("{}\n\n", system.content));
        (self.render(&folded[..=last], true).ok()?
            == self.render(&messages[..last + 2], true).ok()?)
        .then_some(folded)
    }

    /// Each answer counts, with its end marker. Those that start after `most` tokens are left unmarked, but for the first.
    pub fn tokens(&self, messages: &[Message], most: usize) -> Result<Vec<Token>> {
        let text = self.render(messages, false)?;
        if let Some(folded) = self.with_system_folded(messages, &text) {
            return self.tokens(&folded, most);
        }
        let ids = self.ids(&text)?;
        let mut tokens = Vec::from_iter(ids.iter().map(|&id| Token { id, counts: false }));
        let (mut searched, mut last_end) = (0, 0);
        for (turn, answer) in messages.iter().enumerate().filter(|(_, it)| it.is_answer()) {
            let asking = self.render(&messages[..turn], true)?;
            let shared = shared_start(asking.as_bytes(), text.as_bytes());
            // The question may have the same words, so the search starts where another answer would change the text.
            let mut other = messages.to_vec();
            other[turn].content = char::REPLACEMENT_CHARACTER.into();
            let unchanged = shared_start(self.render(&other, false)?.as_bytes(), text.as_bytes());
            let from = text.floor_char_boundary(unchanged).max(searched);
            // A template may drop the reasoning of an earlier answer, so its last line is what is sure to be there.
            let whole = answer.content.trim();
            let kept = [whole, whole.lines().last().unwrap_or_default()];
            let found = kept
                .into_iter()
                .find_map(|it| Some((from + text[from..].find(it)?, it.len())));
            let (at, length) = found.with_context(|| {
                format!(
                    "the model's chat template leaves out the answer in message {}",
                    turn + 1
                )
            })?;
            searched = at + length;
            let begins = if shared == asking.len() { shared } else { at };
            let first = shared_start(&self.ids(&text[..begins])?, &ids).max(1);
            let after = shared_start(&self.ids(&text[..searched])?, &ids)
                .max(first)
                .min(ids.len());
            if first >= most && last_end > 0 {
                break;
            }
            // Only spaces, or a token that they have merged into, come before the marker.
            let marker = ids[after..]
                .iter()
                .take(4)
                .position(|id| self.stops.contains(id));
            last_end = after + marker.map_or(0, |place| place + 1);
            tokens
                .iter_mut()
                .take(last_end)
                .skip(first)
                .for_each(|token| token.counts = true);
            if marker.is_none() && turn + 1 == messages.len() {
                tokens.truncate(last_end);
                tokens.push(Token {
                    id: self.end,
                    counts: true,
                });
            }
        }
        ensure!(
            tokens.iter().any(|token| token.counts),
            "this chat has no answer to learn from"
        );
        Ok(tokens)
    }
}
