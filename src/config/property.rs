//! A section whose values have been checked against its keys.

use super::key::{Key, Property, Table, Unset};
use super::{FromValue, Section, Value};
use crate::diagnostic::{Diagnostic, Diagnostics, Span};

#[derive(Clone, Debug)]
struct Setting {
    property: &'static Property,
    value: Value,
    /// `None` for a default.
    span: Option<Span>,
}

/// A section whose values have been checked against its tables, with the defaults filled in.
#[derive(Clone, Debug)]
pub struct Properties {
    /// The section's name, in lower case.
    pub name: String,
    /// The section's header.
    pub span: Span,
    settings: Vec<Setting>,
}

impl Properties {
    /// Reports every mistake in the section, and gives `None` if there was one.
    /// Where two tables declare a key, the first counts.
    pub fn parse(section: &Section, tables: &[Table], errors: &mut Diagnostics) -> Option<Self> {
        let declared = || tables.iter().flat_map(|table| table.iter());
        let mut valid = true;
        let mut misspelt = Vec::new();
        for entry in &section.entries {
            if declared().all(|property| property.name != entry.key) {
                let names = || declared().map(|property| property.name);
                let message = format!("[{}] takes no key `{}`", section.name, entry.key);
                let error = Diagnostic::new(&entry.key_span, message);
                let meant = crate::diagnostic::did_you_mean(&entry.key, names());
                misspelt.extend(meant);
                errors.push(match meant {
                    Some(_) => error.suggest(&entry.key, names()),
                    None => error.help(format!("it takes {}", Vec::from_iter(names()).join(", "))),
                });
                valid = false;
            }
        }
        let mut settings = Vec::new();
        let mut done = misspelt;
        done.retain(|&key| section.get(key).is_none());
        for property in declared() {
            if !done.contains(&property.name) {
                done.push(property.name);
                let setting = errors.check(read_setting(section, property));
                valid &= setting.is_some();
                settings.extend(setting.flatten());
            }
        }
        valid.then(|| Self {
            name: section.name.clone(),
            span: section.span.clone(),
            settings,
        })
    }

    /// Leaves out every key that `parse` would refuse, so that checking can go on past a mistake.
    pub fn parse_what_is_right(section: &Section, tables: &[Table]) -> Self {
        let bare = Section::new(&section.name, section.span.clone());
        let read =
            |property| read_setting(section, property).or_else(|_| read_setting(&bare, property));
        let declared = tables.iter().flat_map(|table| table.iter());
        let settings = declared
            .filter_map(|property| read(property).ok()?)
            .collect();
        Self {
            name: bare.name,
            span: bare.span,
            settings,
        }
    }

    fn find(&self, key: &Property) -> Option<&Setting> {
        self.settings
            .iter()
            .find(|setting| setting.property.name == key.name)
    }

    /// A key that this section's tables lack is unset. If its type has no room for that, use `try_get`.
    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &Key<T>) -> T {
        let value = self.try_get(key).or_else(T::when_unset);
        value.unwrap_or_else(|| panic!("[{}] does not take `{key}` as this type", self.name))
    }

    pub fn try_get<'a, T: FromValue<'a>>(&'a self, key: &Key<T>) -> Option<T> {
        T::from_value(&self.find(key)?.value)
    }

    /// Whether the user wrote this key.
    pub fn is_set(&self, key: &Property) -> bool {
        self.find(key).is_some_and(|setting| setting.span.is_some())
    }

    /// Where the key's value is written, else the section's header.
    pub fn span_of(&self, key: &Property) -> &Span {
        let written = self.find(key).and_then(|setting| setting.span.as_ref());
        written.unwrap_or(&self.span)
    }

    /// An error at the key's line.
    pub fn error(&self, key: &Property, message: impl Into<String>) -> Diagnostic {
        Diagnostic::new(self.span_of(key), message)
    }

    /// Every key that has a value, defaults included, in the order declared.
    pub fn iter(&self) -> impl Iterator<Item = (&'static Property, &Value)> {
        self.settings.iter().map(|s| (s.property, &s.value))
    }

    /// Whether this is the default of a key that NNTrainer lacks.
    pub fn is_added_default(&self, key: &Property) -> bool {
        self.find(key)
            .is_some_and(|s| s.property.added && s.span.is_none())
    }

    /// Gives a key a value as if it were written at `cause`.
    pub fn set(&mut self, property: &'static Property, value: Value, cause: &Span) {
        let span = Some(cause.clone());
        let setting = Setting {
            property,
            value,
            span,
        };
        let mut settings = self.settings.iter_mut();
        match settings.find(|old| old.property.name == property.name) {
            Some(old) => *old = setting,
            None => self.settings.push(setting),
        }
    }

    /// Takes on the values of those of `keys` that are written in `other`.
    pub fn inherit(&mut self, other: &Self, keys: &[&Property]) {
        for setting in keys.iter().filter_map(|key| other.find(key)) {
            if let Some(span) = &setting.span {
                self.set(setting.property, setting.value.clone(), span);
            }
        }
    }
}

fn read_setting(
    section: &Section,
    property: &'static Property,
) -> Result<Option<Setting>, Diagnostic> {
    let key = property.name;
    let (value, span) = match (section.get(key), property.unset) {
        (Some(entry), _) if entry.value.is_empty() => {
            let error = Diagnostic::new(&entry.key_span, format!("`{key}` has no value"));
            return Err(error.help(format!("write {}, or remove the line", property.kind)));
        }
        (Some(entry), _) => {
            let value = property.kind.parse(&entry.value, &entry.value_span)?;
            (value, Some(entry.value_span.clone()))
        }
        (None, Unset::Default(text)) => (property.kind.parse(text, &section.span)?, None),
        (None, Unset::Optional) => return Ok(None),
        (None, Unset::Required) => {
            let message = format!("[{}] needs the key `{key}`", section.name);
            return Err(Diagnostic::new(&section.span, message).help(property.help));
        }
    };
    Ok(Some(Setting {
        property,
        value,
        span,
    }))
}
