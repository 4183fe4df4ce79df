//! Each folder under `src/` uses only those before it, and no files of a new room hold each other.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use crate::repository;

const ORDER: [&str; 16] = [
    "diagnostic",
    "ranks",
    "config",
    "ir",
    "weights",
    "formats",
    "layers",
    "model",
    "graph",
    "program",
    "engine",
    "data",
    "learner",
    "run",
    "api",
    "capi",
];

/// Beside the order: what a folder must not know of those before it.
const STRANGERS: [(&str, &[&str]); 5] = [
    ("graph", &["formats", "model"]),
    ("program", &["layers", "model"]),
    ("engine", &["formats", "model"]),
    ("data", &["graph", "program", "engine"]),
    ("learner", &["data"]),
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

/// The name after each mention of `prefix`.
fn names_after(text: &str, prefix: &str) -> Vec<String> {
    let name = |rest: &str| {
        rest.chars()
            .take_while(|&it| it.is_alphanumeric() || it == '_')
            .collect()
    };
    text.split(prefix).skip(1).map(name).collect()
}

#[test]
fn a_folder_uses_only_those_before_it() {
    let root = PathBuf::from(repository("src"));
    for file in sources(&root) {
        let parts: Vec<_> = file.strip_prefix(&root).unwrap().iter().collect();
        // The binary is a crate of its own, so the compiler holds it to the public API.
        if parts[0] == "lib.rs" || parts[0] == "bin" {
            continue;
        }
        let rank = ORDER.iter().position(|folder| parts[0] == *folder);
        let rank = rank.unwrap_or_else(|| panic!("{file:?} is in no listed folder"));
        let strangers = STRANGERS.iter().find(|(folder, _)| *folder == ORDER[rank]);
        let text = fs::read_to_string(&file).unwrap();
        for used in names_after(&text, "crate::") {
            let is_room = ORDER.contains(&&*used);
            let is_allowed = match ORDER[rank] {
                "capi" => !is_room,
                _ => {
                    ORDER[..=rank].contains(&&*used)
                        && !strangers.is_some_and(|it| it.1.contains(&&*used))
                }
            };
            assert!(is_allowed, "{file:?} uses crate::{used}");
        }
        for later in &ORDER[rank + 1..] {
            // A chain of `super` that reaches the root would hide such a use.
            let depth = parts.len() - usize::from(file.ends_with("mod.rs"));
            let path = format!("{}{later}::", "super::".repeat(depth));
            assert!(!text.contains(&path), "{file:?} uses {path}");
        }
    }
}

#[test]
fn the_binary_includes_no_file_of_the_library() {
    for file in sources(Path::new(&repository("src/bin"))) {
        let text = fs::read_to_string(&file).unwrap();
        assert!(
            !text.contains("#[path") && !text.contains("include!"),
            "{file:?}"
        );
    }
}

#[test]
fn only_an_engine_knows_its_own_numbers() {
    let root = PathBuf::from(repository("src"));
    let [cpu, gpu] = ["engine/cpu", "engine/gpu"];
    let own_words: [(&[&str], &[&str]); 3] = [
        (&[cpu, gpu], &["tuning::"]),
        (
            &[cpu],
            &[
                "cpu::tuning",
                "Winograd",
                "AVX",
                "L1 cache",
                "L2 cache",
                "Isa",
            ],
        ),
        (&[gpu], &["gpu::tuning", "wgpu", "workgroup"]),
    ];
    for file in sources(&root) {
        let text = fs::read_to_string(&file).unwrap();
        for (owners, words) in own_words {
            let is_own = owners.iter().any(|it| file.starts_with(root.join(it)));
            for word in words {
                assert!(is_own || !text.contains(word), "{file:?} speaks of {word}");
            }
        }
    }
}

#[test]
fn files_do_not_hold_each_other() {
    for folder in [
        "graph",
        "program",
        "engine/cpu/rewrites",
        "engine/cpu/runtime",
        "engine/gpu/rewrites",
        "engine/gpu/runtime",
        "run/export",
        "run/measure",
        "run/record",
        "run/train",
    ] {
        let folder = PathBuf::from(repository(&format!("src/{folder}")));
        let mut uses = BTreeMap::new();
        for file in sources(&folder)
            .iter()
            .filter(|it| it.parent() == Some(&folder) && !it.ends_with("mod.rs"))
        {
            let text = fs::read_to_string(file).unwrap();
            let text = text.split("#[cfg(test)]\nmod tests").next().unwrap();
            let used = BTreeSet::from_iter(names_after(text, "super::"));
            // A name that `mod.rs` passes on would hide where it is from.
            assert!(
                used.iter()
                    .map(|it| folder.join(it))
                    .all(|it| it.is_dir() || it.with_extension("rs").exists()),
                "{file:?} uses {used:?}"
            );
            uses.insert(
                file.file_stem().unwrap().to_string_lossy().into_owned(),
                used,
            );
        }
        while let Some(free) = uses
            .iter()
            .find(|(_, used)| used.iter().all(|it| !uses.contains_key(it)))
        {
            uses.remove(&free.0.clone());
        }
        assert!(uses.is_empty(), "in {folder:?}: {uses:?}");
    }
}
