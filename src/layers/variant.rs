//! Sections whose `type` picks one of a few variants, each with keys of its own.

use crate::config::{Properties, Section, Table};
use crate::diagnostic::{Diagnostic, Diagnostics};

pub struct Variant {
    pub name: &'static str,
    pub help: &'static str,
    pub keys: &'static [Table],
}

/// Checks a section against the variant that it names, or `default` if it names none.
pub fn parse(
    section: &Section,
    variants: &'static [Variant],
    default: Option<&str>,
    errors: &mut Diagnostics,
) -> Option<(&'static str, Properties)> {
    let mut section = section.clone();
    let entry = section.remove("type");
    let name = entry.as_ref().map(|entry| entry.value.as_str()).or(default);
    let Some(variant) = variants
        .iter()
        .find(|v| name.is_some_and(|name| v.name.eq_ignore_ascii_case(name)))
    else {
        let names: Vec<_> = variants.iter().map(|variant| variant.name).collect();
        let error = match &entry {
            Some(entry) => Diagnostic::new(
                &entry.value_span,
                format!("[{}] has no type `{}`", section.name, entry.value),
            )
            .suggest(&entry.value, names.iter().copied()),
            None => Diagnostic::new(
                &section.span,
                format!("[{}] needs the key `type`", section.name),
            ),
        };
        errors.push(error.help(format!("the types are {}", names.join(", "))));
        return None;
    };
    Some((
        variant.name,
        Properties::parse(&section, variant.keys, errors)?,
    ))
}
