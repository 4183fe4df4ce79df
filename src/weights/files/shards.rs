//! The `.safetensors` files of a Hugging Face folder, which together hold one model.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use wildmatch::WildMatch;

use super::archive::Archive;

pub const WHOLE_MODEL: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// The model that a checkpoint may stand on.
#[derive(Clone, Debug)]
pub struct Pretrained {
    pub folder: PathBuf,
    /// A first part of tensors' names, with its dot, which a file may have or lack.
    pub root: String,
    /// Patterns of the tensors that must all be used.
    pub needed: Vec<String>,
}

impl Pretrained {
    pub fn first_needed<'a>(&self, names: &'a [String]) -> Option<&'a String> {
        names.iter().find(|name| {
            self.needed
                .iter()
                .any(|it| WildMatch::new(it).matches(name))
        })
    }
}

/// Each of them exists.
pub fn shard_paths(folder: &Path) -> Result<Vec<PathBuf>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let (whole, index) = (folder.join(WHOLE_MODEL), folder.join(INDEX));
    if whole.exists() {
        return Ok(vec![whole]);
    }
    if !index.exists() {
        let is_pickle = |name: &String| {
            [".bin", ".pt", ".pth", ".ckpt"]
                .iter()
                .any(|end| name.ends_with(end))
        };
        let names = fs::read_dir(folder)?
            .flatten()
            .map(|it| it.file_name().to_string_lossy().into_owned());
        match names.filter(is_pickle).min() {
            Some(name) => bail!(
                "{} has only pickled weights ({name}), which can run code and are refused\n\
                 help: download the model's {WHOLE_MODEL}, or convert the file to one",
                folder.display()
            ),
            None => bail!(
                "{} has neither {WHOLE_MODEL} nor {INDEX}; download the model again",
                folder.display()
            ),
        }
    }
    let read = || anyhow::Ok(serde_json::from_slice::<Index>(&fs::read(&index)?)?);
    let listed = read().with_context(|| format!("cannot read {}", index.display()))?;
    let path_of = |name: String| {
        let path = folder.join(&name);
        ensure!(
            path.parent() == Some(folder),
            "{} names {name}, which is outside its folder",
            index.display()
        );
        ensure!(
            path.exists(),
            "the shard {} is missing, though {INDEX} names it; download the model again",
            path.display()
        );
        Ok(path)
    };
    BTreeSet::from_iter(listed.weight_map.into_values())
        .into_iter()
        .map(path_of)
        .collect()
}

pub fn open_all(paths: &[PathBuf]) -> Result<Vec<Archive<'_>>> {
    let opened = paths.iter().map(|path| {
        Archive::open(path.into()).with_context(|| format!("cannot read {}", path.display()))
    });
    opened.collect()
}

/// By name, from the headers alone.
pub fn tensor_shapes(paths: &[PathBuf]) -> Result<BTreeMap<String, Vec<usize>>> {
    let mut shapes = BTreeMap::new();
    for archive in open_all(paths)? {
        let entry = |name: String| Some((name.clone(), archive.info(&name)?.shape.clone()));
        shapes.extend(archive.names().into_iter().filter_map(entry));
    }
    Ok(shapes)
}
