//! The text of a model file, with its comments.

use std::fmt::Display;

#[derive(Default)]
pub struct Ini(pub String);

impl Ini {
    pub fn with_findings(notes: &[String]) -> Self {
        let mut ini = Self::default();
        ini.comment("Written by `trainer init`, which found:");
        notes
            .iter()
            .for_each(|note| ini.comment(&format!("  {note}")));
        ini
    }

    pub fn comment(&mut self, text: &str) {
        self.0 += &format!("# {}\n", text.replace(char::is_control, " "));
    }

    pub fn section(&mut self, name: &str) {
        self.0 += &format!("\n[{name}]\n");
    }

    pub fn layer(&mut self, name: &str, kind: &str) {
        self.section(name);
        self.key("type", kind);
    }

    pub fn key(&mut self, key: &str, value: impl Display) {
        self.explained(key, value, "");
    }

    pub fn explained(&mut self, key: &str, value: impl Display, reason: &str) {
        let line = format!("{key} = {value}");
        self.0 += &match reason {
            "" => format!("{line}\n"),
            _ => format!("{line:<26} # {reason}\n"),
        };
    }
}
