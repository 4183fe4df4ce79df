//! Each folder under `src/` uses only those before it.

use std::fs;
use std::path::{Path, PathBuf};

use crate::repository;

const ORDER: [&str; 12] = [
    "diagnostic",
    "config",
    "ir",
    "weights",
    "tflite",
    "layers",
    "model",
    "compile",
    "cpu",
    "data",
    "train",
    "cli",
];

fn sources(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let files = entries.flat_map(|path| {
        if path.is_dir() {
            sources(&path)
        } else {
            vec![path]
        }
    });
    files
        .filter(|path| path.extension().is_some_and(|extension| extension == "rs"))
        .collect()
}

#[test]
fn a_folder_uses_only_those_before_it() {
    let root = PathBuf::from(repository("src"));
    for file in sources(&root)
        .iter()
        .filter(|file| **file != root.join("main.rs"))
    {
        let parts: Vec<_> = file.strip_prefix(&root).unwrap().iter().collect();
        let rank = ORDER.iter().position(|folder| parts[0] == *folder);
        let rank = rank.unwrap_or_else(|| panic!("{file:?} is in no listed folder"));
        let text = fs::read_to_string(file).unwrap();
        for path in text.split("crate::").skip(1) {
            let used: String = path.chars().take_while(char::is_ascii_alphabetic).collect();
            assert!(
                ORDER[..=rank].contains(&&*used),
                "{file:?} uses crate::{used}"
            );
        }
        for later in &ORDER[rank + 1..] {
            // A chain of `super` that reaches the root would hide such a use.
            let depth = parts.len() - usize::from(file.ends_with("mod.rs"));
            let path = format!("{}{later}::", "super::".repeat(depth));
            assert!(!text.contains(&path), "{file:?} uses {path}");
        }
    }
}
