//! Where the files of a run are. A checkpoint leaves that out, so that equal runs write equal bytes.

use std::fs;
use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::checkpoint::WeightFiles;
use super::recipe::{concerns_files, is_free, is_path};
use crate::config::Remembered;
use crate::diagnostic::{is_same_file, write_atomically};
use crate::model::Model;

/// In its file, relative paths start from the run directory, so that a project can be moved or copied.
#[derive(Clone, Serialize, Deserialize)]
pub struct Origin {
    pub model: PathBuf,
    /// The weights that training started from, then any adapter over them.
    pub pretrained: Vec<PathBuf>,
    /// Those that concern files; the checkpoint has the others.
    pub overrides: Vec<Remembered>,
}

impl Origin {
    pub const FILE: &str = "origin.json";

    pub fn new(model: &Model, weights: Option<WeightFiles>) -> Self {
        let mut overrides = model.overrides.clone();
        overrides.retain(|it| !is_free(&it.section, &it.key) && concerns_files(it));
        let pretrained = weights.map(|files| [Some(files.base.path), files.adapter]);
        Self {
            model: model.path.clone(),
            pretrained: pretrained
                .into_iter()
                .flatten()
                .flatten()
                .map(Path::to_owned)
                .collect(),
            overrides,
        }
    }

    /// `None` for a run that recorded none.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(Self::FILE);
        let read = || match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => anyhow::Ok(None),
            bytes => {
                let origin: Self = serde_json::from_slice(&bytes?)?;
                origin.moved(folder, Path::new(".")).map(Some)
            }
        };
        read().with_context(|| {
            format!(
                "cannot read {}; if it is damaged, delete it",
                path.display()
            )
        })
    }

    pub fn write(self, folder: &Path) -> Result<()> {
        let origin = self.moved(Path::new("."), folder)?;
        write_atomically(&folder.join(Self::FILE), |file| {
            serde_json::to_writer_pretty(&mut *file, &origin)?;
            Ok(writeln!(file)?)
        })
    }

    /// Whether the run was trained from a model file that is still there, and is not this one.
    pub fn is_of_another(&self, model_file: &Path) -> bool {
        self.model.exists() && !is_same_file(&self.model, model_file)
    }

    /// The files that `model_file` names, in whose place `--set` gave the run others.
    pub fn replaced_files(&self, model_file: &Path) -> impl Iterator<Item = PathBuf> {
        let paths = self.overrides.iter().filter(|it| is_path(&it.key));
        paths.filter_map(|it| {
            Some(model_file.with_file_name(it.written.as_ref().filter(|name| !name.is_empty())?))
        })
    }

    /// Follows pretrained files that were moved to `folder` with the run that made them.
    pub fn follow(&mut self, folder: &Path) {
        for path in self.pretrained.iter_mut().filter(|path| !path.exists()) {
            *path = folder.join(path.file_name().unwrap_or_default());
        }
    }

    /// The same files, seen from another folder.
    fn moved(mut self, from: &Path, to: &Path) -> Result<Self> {
        let (from, to) = (from.canonicalize()?, to.canonicalize()?);
        let moved = |path: &Path| seen_from(&to, &from, path).to_string_lossy().into_owned();
        for path in self.pretrained.iter_mut().chain([&mut self.model]) {
            *path = moved(path).into();
        }
        for Remembered { key, value, .. } in &mut self.overrides {
            if is_path(key) && !value.is_empty() {
                *value = moved(Path::new(value));
            }
        }
        Ok(self)
    }
}

/// The way from `to` to `path`, which starts at `from`. Neither folder has a link in it.
fn seen_from(to: &Path, from: &Path, path: &Path) -> PathBuf {
    if path.is_absolute() {
        return path.to_owned();
    }
    let (mut from, mut rest) = (from.to_owned(), path.components());
    while let Some(step @ (Component::ParentDir | Component::CurDir)) = rest.clone().next() {
        if step == Component::ParentDir {
            from.pop();
        }
        rest.next();
    }
    let full = from.join(rest);
    let way = to.ancestors().enumerate().find_map(|(ups, shared)| {
        let down = full.strip_prefix(shared).ok()?;
        Some(PathBuf::from_iter(
            std::iter::repeat_n(Component::ParentDir, ups).chain(down.components()),
        ))
    });
    match way {
        Some(way) if way.as_os_str().is_empty() => ".".into(),
        way => way.unwrap_or(full),
    }
}
