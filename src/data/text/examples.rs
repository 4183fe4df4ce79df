//! What a record means: a text with its class, a chat, or a document.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::records::{Fields, field};
use crate::data::{listed, quoted};
use crate::formats::huggingface::Message;

const TEXT_NAMES: &[&str] = &[
    "text",
    "sentence",
    "utterance",
    "review",
    "tweet",
    "message",
    "comment",
    "question",
    "query",
    "content",
    "body",
];
const LABEL_NAMES: &[&str] = &[
    "label",
    "class",
    "category",
    "intent",
    "target",
    "sentiment",
    "topic",
];
const SECOND_TEXT_NAMES: &[&str] = &["sentence2", "question2", "text2", "text_b", "hypothesis"];
const CHAT_NAMES: &[&str] = &["messages", "conversations"];
const QUESTION_NAMES: &[&str] = &["instruction", "prompt", "question", "input"];
const ANSWER_NAMES: &[&str] = &["output", "completion", "response", "answer"];

const OTHER_TEXT: &str = "`text` in the data's section, or --text of `init`, names another";
const OTHER_LABEL: &str = "`label` in the data's section, or --label of `init`, names another";

/// Those by which a table's header is known.
pub fn usual_names() -> impl Iterator<Item = &'static str> {
    [&TEXT_NAMES[..2], &LABEL_NAMES[..4], &QUESTION_NAMES[..3]]
        .into_iter()
        .flatten()
        .copied()
}

pub enum Example {
    /// The class is missing where it is to be predicted.
    Labelled(String, Option<String>),
    Chat(Vec<Message>),
    Document(String),
    /// Its text, its class or its answer is empty.
    Blank,
}

/// The fields of a text and of its class.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Columns {
    pub text: Option<String>,
    pub label: Option<String>,
}

fn first_of<'a>(fields: &'a Fields, names: &[&'static str]) -> Option<(&'static str, &'a Value)> {
    names
        .iter()
        .find_map(|&name| Some((name, field(fields, name)?)))
}

fn text_of(name: &str, value: &Value) -> Result<String> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Number(number) => Ok(number
            .as_f64()
            .filter(|_| number.is_f64())
            .map_or_else(|| number.to_string(), |it| it.to_string())),
        Value::Bool(flag) => Ok(flag.to_string()),
        _ => bail!(
            "`{name}` must be text, and is {}",
            quoted(&value.to_string())
        ),
    }
}

fn names_in(fields: &Fields) -> String {
    listed(&Vec::from_iter(fields.keys()))
}

impl Columns {
    /// Fills in what is open from a file's first records: by name, or else the longest field and the last with few values.
    fn guess(&mut self, records: &[Fields], is_labelled: bool) {
        let Some(first) = records.first() else { return };
        let values = |name: &str| {
            Vec::from_iter(
                records
                    .iter()
                    .filter_map(|it| it.get(name))
                    .map(Value::to_string),
            )
        };
        let named = |names: &[&'static str], taken: &Option<String>| {
            let mut found = names.iter().filter_map(|name| {
                first.iter().find(|(_, value)| {
                    field(first, name).is_some_and(|it| std::ptr::eq(it, *value))
                })
            });
            found
                .find(|(name, _)| Some(*name) != taken.as_ref())
                .map(|(name, _)| name.clone())
        };
        let others = |taken: Option<String>| {
            first
                .keys()
                .filter(move |name| Some(*name) != taken.as_ref())
        };
        let longest = || {
            others(self.label.clone())
                .max_by_key(|name| values(name).concat().len())
                .cloned()
        };
        self.text = self
            .text
            .take()
            .or_else(|| named(TEXT_NAMES, &self.label))
            .or_else(longest);
        let repeats = |name: &&String| HashSet::<_>::from_iter(values(name)).len() < records.len();
        let last = || {
            others(self.text.clone())
                .rfind(repeats)
                .or(others(self.text.clone()).next_back())
                .cloned()
        };
        self.label = self.label.take().or_else(|| {
            named(LABEL_NAMES, &self.text)
                .or_else(last)
                .filter(|_| is_labelled)
        });
    }

    fn read(name: &Option<String>, fix: &str, fields: &Fields) -> Result<String> {
        let name = name.as_deref().with_context(|| {
            format!(
                "a text needs a class beside it, and this has only {}",
                names_in(fields)
            )
        })?;
        match field(fields, name) {
            Some(value) => text_of(name, value),
            None if fields.contains_key(name) => Ok(String::new()),
            None => bail!(
                "there is no {} here, only {}; {fix}",
                quoted(name),
                names_in(fields)
            ),
        }
    }

    pub fn for_encoder(&self, fields: &Fields, is_labelled: bool) -> Result<Example> {
        ensure!(
            !field(fields, "messages").is_some_and(Value::is_array),
            "this is a chat, and the model is an encoder, which sorts texts into classes; start from a language model"
        );
        if !is_labelled {
            let only = fields.keys().next().filter(|_| fields.len() == 1).cloned();
            let text = Self::read(
                &only.or(self.text.clone()),
                "give the text the name that it had in training",
                fields,
            )?;
            return Ok(Example::Labelled(text, None));
        }
        let text = Self::read(&self.text, OTHER_TEXT, fields)?;
        let class = Self::read(&self.label, OTHER_LABEL, fields)?
            .trim()
            .to_owned();
        Ok(if text.trim().is_empty() || class.is_empty() {
            Example::Blank
        } else {
            Example::Labelled(text, Some(class))
        })
    }

    /// A text with a class is a question with its answer.
    pub fn for_decoder(&self, fields: &Fields) -> Result<Example> {
        refuse_tools(fields, "tools")?;
        let optional = |name: &str| field(fields, name).map(|it| text_of(name, it)).transpose();
        let own = |given: &Option<String>, fix, usual| match given {
            Some(name) => {
                Self::read(given, fix, fields).map(|text| Some((name.clone(), Value::from(text))))
            }
            None => {
                Ok(first_of(fields, usual).map(|(name, value)| (name.to_owned(), value.clone())))
            }
        };
        let mut messages = Vec::from_iter(
            optional("system")?
                .filter(|it| !it.is_empty())
                .map(|it| Message::new("system", it)),
        );
        let (question, answer) = (
            own(&self.text, OTHER_TEXT, QUESTION_NAMES)?,
            own(&self.label, OTHER_LABEL, ANSWER_NAMES)?,
        );
        match (first_of(fields, CHAT_NAMES), question, answer) {
            (Some((name, turns)), ..) => messages.extend(turns_of(name, turns)?),
            (_, Some((asking, question @ Value::Array(_))), Some((answering, answer))) => {
                messages.extend(turns_of(&asking, &question)?);
                messages.extend(turns_of(&answering, &answer)?);
            }
            (_, Some((asking, question)), Some((answering, answer))) => {
                let mut question = text_of(&asking, &question)?;
                for name in ["input", "context"].into_iter().filter(|it| {
                    ![&asking, &answering]
                        .iter()
                        .any(|taken| taken.eq_ignore_ascii_case(it))
                }) {
                    question.extend(
                        optional(name)?
                            .filter(|it| !it.trim().is_empty())
                            .map(|it| format!("\n\n{it}")),
                    );
                }
                if question.trim().is_empty() && self.label.is_some() {
                    return Ok(Example::Blank);
                }
                messages.extend([
                    Message::new("user", question),
                    Message::new("assistant", text_of(&answering, &answer)?),
                ]);
            }
            (_, Some((name, _)), None) if self.text.is_none() => {
                bail!(
                    "there is {} here, but no answer: none of {}",
                    quoted(&name),
                    listed(ANSWER_NAMES)
                )
            }
            (_, _, None)
                if self.label.is_none()
                    && field(fields, self.text.as_deref().unwrap_or("text")).is_some() =>
            {
                let text = Self::read(
                    &self.text.clone().or(Some("text".to_owned())),
                    OTHER_TEXT,
                    fields,
                )?;
                return Ok(if text.trim().is_empty() {
                    Example::Blank
                } else {
                    Example::Document(text)
                });
            }
            _ => bail!(
                "this has {}, and a language model takes `messages`; `prompt` and `completion`; `instruction`, `input` and `output`; or `text`. For other names, give `init` --text and --label",
                names_in(fields)
            ),
        }
        ensure!(
            messages.iter().any(Message::is_answer),
            "this chat has no message with the role `assistant`, so there is nothing to learn from it"
        );
        ensure!(
            !messages[0].is_answer(),
            "this chat starts with the assistant; put a `user` or `system` message first"
        );
        let is_blank = messages
            .iter()
            .any(|it| it.is_answer() && it.content.trim().is_empty());
        Ok(if is_blank {
            Example::Blank
        } else {
            Example::Chat(messages)
        })
    }

    /// A language model needs a guess only for a text with a class, which no usual pair of names stands for.
    pub fn guess_for_decoder(&mut self, records: &[Fields]) {
        let has = |names| {
            records
                .first()
                .is_some_and(|it| first_of(it, names).is_some())
        };
        let is_labelled = has(LABEL_NAMES) && !has(CHAT_NAMES) && !has(ANSWER_NAMES);
        if self.text.is_none()
            && if self.label.is_some() {
                !has(QUESTION_NAMES)
            } else {
                is_labelled
            }
        {
            self.guess(records, true);
        }
    }

    pub fn guess_for_encoder(&mut self, records: &[Fields], is_labelled: bool) -> Result<()> {
        let second = records
            .first()
            .and_then(|it| first_of(it, SECOND_TEXT_NAMES));
        if let Some((name, _)) = second.filter(|_| self.text.is_none()) {
            bail!(
                "`{name}` is the second of two texts, and a sample can have only one; join them, or pick one with --text"
            );
        }
        self.guess(records, is_labelled);
        Ok(())
    }
}

fn refuse_tools(fields: &Fields, name: &str) -> Result<()> {
    let is_empty = |it: &Value| it == "" || it.as_array().is_some_and(Vec::is_empty);
    ensure!(
        field(fields, name).is_none_or(is_empty),
        "`{name}` are not supported; write them into a message's `content`"
    );
    Ok(())
}

fn turns_of(name: &str, turns: &Value) -> Result<Vec<Message>> {
    let turns = turns.as_array().with_context(|| {
        format!("`{name}` must be a list of messages, each with a `role` and a `content`")
    })?;
    let numbered = turns
        .iter()
        .zip(1..)
        .map(|(turn, number)| message_of(turn).with_context(|| format!("in message {number}")));
    numbered.collect()
}

fn message_of(turn: &Value) -> Result<Message> {
    let fields = turn
        .as_object()
        .context("a message is an object with a `role` and a `content`")?;
    let (_, role) = first_of(fields, &["role", "from"]).context("there is no `role`")?;
    let role = match &*text_of("role", role)?.trim().to_lowercase() {
        "user" | "human" => "user",
        "assistant" | "gpt" | "model" => "assistant",
        "system" | "developer" => "system",
        other => bail!(
            "the role {} is none of `system`, `user` and `assistant`",
            quoted(other)
        ),
    };
    refuse_tools(fields, "tool_calls")?;
    ensure!(
        field(fields, "weight").is_none_or(|it| it.as_f64() == Some(1.0)),
        "a `weight` is not supported; every answer is learnt alike"
    );
    let content = match first_of(fields, &["content", "value"]).context("there is no `content`")? {
        (_, Value::Array(parts)) => {
            let texts = parts.iter().map(|part| {
                part["text"]
                    .as_str()
                    .context("a part of `content` is not text")
            });
            texts.collect::<Result<String>>()?
        }
        (name, content) => text_of(name, content)?,
    };
    Ok(Message::new(role, content))
}
