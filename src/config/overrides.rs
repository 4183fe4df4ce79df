//! `--set SECTION.KEY=VALUE`.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Entry, Section};
use crate::diagnostic::Span;

/// One key of a model file, replaced or added. It is parsed from `SECTION.KEY=VALUE`.
#[derive(Clone, Debug)]
pub struct Override {
    /// In lower case.
    pub(crate) section: String,
    section_span: Span,
    entry: Entry,
}

impl FromStr for Override {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let malformed = || "expected SECTION.KEY=VALUE, such as model.epochs=5".to_owned();
        let (place, value) = text.split_once('=').ok_or_else(malformed)?;
        let (section, key) = place.rsplit_once('.').ok_or_else(malformed)?;
        if section.trim().is_empty() || key.trim().is_empty() {
            return Err(malformed());
        }
        const FLAG: &str = "--set ";
        let line = format!("{FLAG}{text}");
        let span = Span::on_command_line(&line).slice(FLAG.len()..line.len());
        Ok(Self {
            section: section.trim().to_lowercase(),
            section_span: span.slice(0..section.len()),
            entry: Entry {
                key: key.trim().to_lowercase(),
                value: value.trim().to_owned(),
                key_span: span.slice(section.len() + 1..place.len()),
                value_span: span.slice(place.len() + 1..text.len()),
            },
        })
    }
}

/// A `--set` of an earlier command, with what it replaced.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Remembered {
    pub section: String,
    pub key: String,
    pub value: String,
    /// The file's own value: empty without the key, and `None` without the section.
    pub written: Option<String>,
}

fn written(file: &[Section], section: &str, key: &str) -> Option<String> {
    let section = file.iter().find(|it| it.name == section)?;
    Some(section.get(key).map_or("", |entry| &entry.value).to_owned())
}

impl Remembered {
    /// Of a key that the file's section did not have.
    pub fn added(section: &str, key: &str, value: &str) -> Self {
        let [section, key, value] = [section, key, value].map(str::to_owned);
        Self {
            section,
            key,
            value,
            written: Some(String::new()),
        }
    }

    /// `None` if the key has been edited in `file` since, or is among the `newer` overrides.
    pub fn recall(&self, file: &[Section], newer: &[Override]) -> Option<Override> {
        // Another `type` takes other keys.
        let replaces = |new: &Override| {
            new.section == self.section && [&*self.key, "type"].contains(&&*new.entry.key)
        };
        let stands =
            written(file, &self.section, &self.key) == self.written && !newer.iter().any(replaces);
        self.repeated().filter(|_| stands)
    }

    pub fn repeated(&self) -> Option<Override> {
        let text = format!("{}.{}={}", self.section, self.key, self.value);
        text.parse().ok()
    }
}

impl fmt::Display for Override {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Entry { key, value, .. } = &self.entry;
        write!(formatter, "--set {}.{key}={value}", self.section)
    }
}

impl Override {
    /// `file` holds the sections as they are written.
    pub(crate) fn remember(&self, file: &[Section]) -> Remembered {
        Remembered {
            section: self.section.clone(),
            key: self.entry.key.clone(),
            value: self.entry.value.clone(),
            written: written(file, &self.section, &self.entry.key),
        }
    }

    /// Sets the key, adding the section at the end if it is missing. An empty value removes the key.
    pub(crate) fn apply(&self, sections: &mut Vec<Section>) {
        let found = sections.iter().position(|s| s.name == self.section);
        let index = found.unwrap_or_else(|| {
            sections.push(Section::new(&self.section, self.section_span.clone()));
            sections.len() - 1
        });
        let section = &mut sections[index];
        let removed = section.remove(&self.entry.key).is_some();
        if !(removed && self.entry.value.is_empty()) {
            section.set(self.entry.clone());
        }
    }
}
