//! Finds the images and clips in folders, in an order that is the same on every machine.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::data::listed;

/// Deeper than this is a link that leads back into its own folder.
const MOST_DEPTH: usize = 16;

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    let found = path.extension().unwrap_or_default();
    extensions
        .iter()
        .any(|extension| found.eq_ignore_ascii_case(extension))
}

pub fn is_clip(path: &Path) -> bool {
    has_extension(path, &["wav", "wave"])
}

pub fn is_media(path: &Path) -> bool {
    is_clip(path) || has_extension(path, &["png", "jpg", "jpeg", "jfif", "bmp"])
}

fn name_of(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

/// What systems and archivers leave among users' files.
fn is_hidden(path: &Path) -> bool {
    let name = name_of(path);
    name.starts_with('.') || name == "__MACOSX"
}

fn sorted_entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries =
        fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<_> =
        entries.with_context(|| format!("cannot list the folder {}", folder.display()))?;
    // Numbered classes come in the order of their numbers.
    paths.sort_by_cached_key(|path| (name_of(path).parse::<u64>().ok(), path.clone()));
    Ok(paths)
}

#[derive(Default)]
pub struct Listing {
    /// At least one.
    pub files: Vec<PathBuf>,
    /// Each folder's name, and the index after its last file.
    pub classes: Vec<(String, usize)>,
    strays: Vec<String>,
}

impl Listing {
    pub fn of_classes(root: &Path) -> Result<Self> {
        let mut listing = Self::default();
        for path in sorted_entries(root)? {
            if !path.is_dir() || is_hidden(&path) {
                listing.strays.push(name_of(&path));
                continue;
            }
            let first = listing.files.len();
            listing.add_folder(&path, 0)?;
            match listing.files.len() {
                end if end > first => listing.classes.push((name_of(&path), end)),
                _ => tracing::warn!(
                    "{} holds no image or clip, so it is not a class",
                    path.display()
                ),
            }
        }
        ensure!(
            !listing.files.is_empty(),
            "{} has no class folders; it should hold a folder per class, with PNG, JPEG, \
             BMP or WAV files in each",
            root.display()
        );
        listing.report_strays(root);
        Ok(listing)
    }

    pub fn of_paths(paths: &[PathBuf]) -> Result<Self> {
        let mut listing = Self::default();
        for path in paths {
            if !path.is_dir() {
                listing.files.push(path.clone());
                continue;
            }
            let first = listing.files.len();
            listing.add_folder(path, 0)?;
            ensure!(
                listing.files.len() > first,
                "{} holds no PNG, JPEG, BMP or WAV file",
                path.display()
            );
            listing.report_strays(path);
        }
        Ok(listing)
    }

    fn add_folder(&mut self, folder: &Path, depth: usize) -> Result<()> {
        ensure!(
            depth < MOST_DEPTH,
            "{} is nested more than {MOST_DEPTH} folders deep",
            folder.display()
        );
        for path in sorted_entries(folder)? {
            match (is_hidden(&path), path.is_dir()) {
                (false, true) => self.add_folder(&path, depth + 1)?,
                (false, false) if is_media(&path) => self.files.push(path),
                _ => self.strays.push(name_of(&path)),
            }
        }
        Ok(())
    }

    fn report_strays(&mut self, root: &Path) {
        let strays = std::mem::take(&mut self.strays);
        if !strays.is_empty() {
            let files = if strays.len() == 1 { "file" } else { "files" };
            tracing::warn!(
                "skipped {} stray {files} in {}: {}",
                strays.len(),
                root.display(),
                listed(&strays)
            );
        }
    }
}
