//! Keeps a command from writing over a file that it reads.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::data::{is_log_file, is_media};
use crate::model::Model;

/// The model file, its data, its backbones and the files of its pretrained model.
pub fn files_of(model: &Model) -> Vec<PathBuf> {
    let keys = model.spelt_out().into_iter();
    let backbones = model
        .backbone_files()
        .flat_map(|(_, path)| model.backbones.get(path.into()));
    keys.filter(|it| {
        matches!(
            &*it.key,
            "path" | "label_path" | "mask_path" | "noise_path" | "model_path"
        )
    })
    .map(|it| model.path.with_file_name(it.value))
    .chain(backbones.flat_map(|it| it.file.external_files()))
    .chain(model.included.iter().chain([&model.path]).cloned())
    .chain(
        model
            .base
            .iter()
            .flat_map(|it| it.folder.path.read_dir())
            .flatten()
            .flatten()
            .map(|entry| entry.path()),
    )
    .collect()
}

/// Refuses `path`, which `option` names, if it is one of `sources`, or an image, clip or log in one.
pub fn check_destination(path: &Path, option: &str, sources: &[PathBuf]) -> Result<()> {
    let Ok(written) = path.canonicalize() else {
        return Ok(());
    };
    let is_lost = |source: PathBuf| {
        source == written
            || (is_media(&written) || is_log_file(&written)) && written.starts_with(source)
    };
    ensure!(
        !sources.iter().flat_map(|it| it.canonicalize()).any(is_lost),
        "{} is an input, or a file of the model (its data, weights or backbone), \
         and would be lost; name another file with {option}",
        path.display()
    );
    Ok(())
}
