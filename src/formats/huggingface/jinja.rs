//! Jinja, for family files and for chat templates. Neither can reach anything but its model's folder.

use std::path::Path;

use anyhow::{Result, anyhow};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, OutputSpanKind, UndefinedBehavior};
use serde_json::{Map, Value};
use wildmatch::WildMatch;

use super::Folder;
use crate::diagnostic::Span;

/// Steps of a template. A family of 200 blocks takes a fiftieth of this.
const FUEL: u64 = 5_000_000;

fn refusal(message: String) -> Error {
    Error::new(ErrorKind::WriteFailure, message)
}

/// With the settings of `transformers`.
fn environment() -> Result<Environment<'static>> {
    let mut environment = Environment::new();
    environment.set_syntax(
        SyntaxConfig::builder()
            .trim_blocks(true)
            .lstrip_blocks(true)
            .build()?,
    );
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_fuel(Some(FUEL));
    environment.add_function("raise_exception", |message: String| {
        Err::<(), _>(refusal(message))
    });
    Ok(environment)
}

/// A template's own refusal needs no line.
fn worded(error: Error, files: &[(String, String)]) -> anyhow::Error {
    let mut cause = &error;
    while let Some(inner) = std::error::Error::source(cause).and_then(|it| it.downcast_ref()) {
        cause = inner;
    }
    match cause
        .detail()
        .filter(|_| cause.kind() == ErrorKind::WriteFailure)
    {
        Some(message) => anyhow!("{message}"),
        None => {
            let text = files
                .iter()
                .find(|(name, _)| cause.name() == Some(name))
                .map(|(_, text)| text);
            let line = text
                .zip(cause.line())
                .and_then(|(text, line)| text.lines().nth(line.checked_sub(1)?));
            anyhow!(
                "{cause}{}",
                line.map_or(String::new(), |it| format!(": {}", it.trim()))
            )
        }
    }
}

/// A setting's text must not start another line or key.
fn defused(mut settings: Value) -> minijinja::Value {
    let mut pending = vec![&mut settings];
    while let Some(value) = pending.pop() {
        match value {
            Value::String(text) => {
                *text = text.replace(|it: char| it.is_control() || it == '|', " ")
            }
            Value::Array(items) => pending.extend(items),
            Value::Object(fields) => pending.extend(fields.values_mut()),
            _ => {}
        }
    }
    Serde(settings).into()
}

/// Fills in the first of the `files`, which are names and texts. Each line knows where it was written.
pub fn fill(
    files: &[(String, String)],
    folder: &Folder,
    given: Map<String, Value>,
) -> Result<Vec<Span>> {
    let mut environment = environment()?;
    environment.set_undefined_behavior(UndefinedBehavior::SemiStrict);
    let texts = files.to_vec();
    environment.set_loader(move |name| {
        Ok(texts
            .iter()
            .find(|(other, _)| other == name)
            .map(|(_, text)| text.clone()))
    });
    let mut settings = folder.config.as_object().cloned().unwrap_or_default();
    settings.insert("model_type".to_owned(), folder.model_type().into());
    settings.extend(given);
    for (name, value) in settings.into_iter().filter(|(_, value)| !value.is_null()) {
        environment.add_global(name, defused(value));
    }
    let (folder, tensors) = (folder.clone(), folder.tensors.clone());
    environment.add_function("json", move |name: &str| {
        folder
            .json(name)
            .map(defused)
            .map_err(|error| refusal(format!("{error:#}")))
    });
    environment.add_function("shape", move |pattern: &str| {
        let pattern = WildMatch::new(pattern);
        tensors
            .iter()
            .find(|(name, _)| pattern.matches(name))
            .map(|(_, shape)| shape.clone())
    });
    environment.add_function("log", f64::ln);

    let filled = environment
        .get_template(&files[0].0)
        .and_then(|it| it.render_with_spans(()));
    let (text, origins) = filled.map_err(|error| worded(error, files))?;
    let (mut lines, mut start) = (Vec::new(), 0);
    for line in text.split_inclusive('\n') {
        let first = start + line.len() - line.trim_start().len();
        if let Some(origin) =
            origins.get(origins.partition_point(|it| it.output_range().end <= first))
        {
            let is_verbatim = origin.kind() != OutputSpanKind::Expression;
            let before = text
                .get(origin.output_range().start..first)
                .filter(|_| is_verbatim);
            let number = origin.line() + before.map_or(0, |it| it.matches('\n').count());
            lines.push(Span::in_file(
                Path::new(origin.name()).into(),
                number,
                line.trim(),
            ));
        }
        start += line.len();
    }
    Ok(lines)
}

pub struct Template(Environment<'static>);

impl Template {
    const NAME: &str = "the chat template";

    pub fn parse(text: &str) -> Result<Self> {
        // These tags of `transformers` only mark the answers.
        let mut text = text.to_owned();
        for (tag, plain) in [
            (" endgeneration ", " endif "),
            (" generation ", " if true "),
        ] {
            for open in ["{%", "{%-"] {
                text = text.replace(&format!("{open}{tag}"), &format!("{open}{plain}"));
            }
        }
        let mut environment = environment()?;
        // Today's date would keep a run from repeating. This is the one that Llama's templates fall back on.
        environment.add_function("strftime_now", |format: String| {
            let parts = [
                ("%d", "26"),
                ("%b", "Jul"),
                ("%B", "July"),
                ("%m", "07"),
                ("%Y", "2024"),
            ];
            parts
                .iter()
                .fold(format, |text, (code, part)| text.replace(code, part))
        });
        environment
            .add_template_owned(Self::NAME, text)
            .map_err(|error| worded(error, &[]))?;
        Ok(Self(environment))
    }

    pub fn render(&self, variables: &Value) -> Result<String> {
        self.0
            .get_template(Self::NAME)
            .and_then(|it| it.render(Serde(variables)))
            .map_err(|error| worded(error, &[]))
    }
}
