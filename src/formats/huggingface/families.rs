//! The family files that are built in, and any of the user's own.

use std::path::Path;

use anyhow::{Context, Result, bail};
use serde_json::{Map, Value};

use super::folder::{CONFIG, Folder, read_text};
use super::jinja;
use crate::diagnostic::Span;

macro_rules! family_files {
    ($($file:literal => $types:literal,)+) => {
        &[$(($file, $types, include_str!(concat!("../../../families/", $file)))),+]
    };
}

/// Each file's name, the values of `model_type` that it serves, and its text.
const BUILT_IN: &[(&str, &str, &str)] = family_files! {
    "llama.ini" => "llama mistral qwen2 qwen3",
    "gpt2.ini" => "gpt2",
    "bert.ini" => "bert distilbert roberta xlm-roberta",
    "vit.ini" => "vit dinov2",
    "resnet.ini" => "resnet timm",
    "common.ini" => "",
};

/// The name of the one that serves this folder.
pub fn built_in_family(folder: &Folder) -> Result<&'static str> {
    let serves = |types: &str| {
        types
            .split_whitespace()
            .any(|it| Some(it) == folder.model_type())
    };
    match BUILT_IN.iter().find(|(_, types, _)| serves(types)) {
        Some((file, ..)) => Ok(file.trim_end_matches(".ini")),
        None => bail!(
            "{} has the `model_type` `{}`, which is of no known family\n\
             help: the types are {}; for another, write a family file as docs/families.md says, and pass it to `init` as --family",
            folder.path.join(CONFIG).display(),
            folder.model_type().unwrap_or("none"),
            Vec::from_iter(
                BUILT_IN
                    .iter()
                    .flat_map(|(_, types, _)| types.split_whitespace())
            )
            .join(", ")
        ),
    }
}

/// The INI lines that `family` gives for this folder. It is a built-in name, or a file that starts from `beside`.
pub fn fill_family(
    family: &str,
    beside: &Path,
    folder: &Folder,
    given: Map<String, Value>,
) -> Result<Vec<Span>> {
    let mut files = Vec::from_iter(
        BUILT_IN
            .iter()
            .map(|&(name, _, text)| (name.to_owned(), text.to_owned())),
    );
    let first = if family.to_lowercase().ends_with(".ini") {
        let path = Path::new(".").join(beside).join(family);
        (
            path.display().to_string(),
            read_text(&path)?.with_context(|| format!("there is no file {}", path.display()))?,
        )
    } else {
        let served = built_in_family(folder)?;
        if !served.eq_ignore_ascii_case(family) {
            bail!(
                "{} is of the family `{served}`, not `{family}`",
                folder.name
            );
        }
        let is_served = |(name, _): &&(String, String)| name.trim_end_matches(".ini") == served;
        files.iter().find(is_served).cloned().unwrap_or_default()
    };
    files.insert(0, first);
    jinja::fill(&files, folder, given)
}
