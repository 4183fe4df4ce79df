//! A section as written, before its values have types.

use crate::diagnostic::Span;

#[derive(Clone, Debug)]
pub struct Entry {
    /// In lower case.
    pub key: String,
    pub value: String,
    pub key_span: Span,
    pub value_span: Span,
}

#[derive(Clone, Debug)]
pub struct Section {
    /// In lower case.
    pub name: String,
    pub span: Span,
    pub entries: Vec<Entry>,
}

impl Section {
    pub fn new(name: &str, span: Span) -> Self {
        Self {
            name: name.to_lowercase(),
            span,
            entries: Vec::new(),
        }
    }

    pub fn get(&self, key: &str) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.key == key)
    }

    pub fn remove(&mut self, key: &str) -> Option<Entry> {
        let index = self.entries.iter().position(|entry| entry.key == key)?;
        Some(self.entries.remove(index))
    }

    /// Replaces the entry with the same key, or adds this one.
    pub fn set(&mut self, entry: Entry) {
        self.remove(&entry.key);
        self.entries.push(entry);
    }

    /// Sets a key that the user did not write; errors about it point at `cause`.
    pub fn set_implied(&mut self, key: &str, value: &str, cause: &Span) {
        self.set(Entry {
            key: key.to_owned(),
            value: value.to_owned(),
            key_span: cause.clone(),
            value_span: cause.clone(),
        });
    }
}
