//! Finds the images and clips in folders, in an order that is the same on every machine.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use unicode_normalization::UnicodeNormalization;

use super::unread::Unread;
use crate::data::listed;
use crate::data::storage::{Spool, Storage};
use crate::diagnostic::has_extension;

/// Deeper than this is a link that leads back into its own folder.
pub const MOST_DEPTH: usize = 16;
const MOST_STRAYS_NAMED: usize = 8;

/// First the formats that the others are converted to, and then those others.
const CLIPS: [&[&str]; 2] = [&["wav", "wave"], &["flac", "mp3", "ogg", "oga"]];
const PICTURES: [&[&str]; 2] = [
    &["png", "jpg", "jpeg", "jfif", "bmp"],
    &["webp", "tif", "tiff", "gif"],
];
const FORMATS: &str = "PNG, JPEG, BMP, WebP, TIFF, GIF, WAV, FLAC, MP3 or Ogg";

fn is_clip(path: &Path) -> bool {
    CLIPS.iter().any(|it| has_extension(path, it))
}

pub fn is_media(path: &Path) -> bool {
    is_clip(path) || PICTURES.iter().any(|it| has_extension(path, it))
}

/// Whether a file of this name and one of these extensions lies beside it.
fn has_copy(path: &Path, extensions: &[&str]) -> bool {
    extensions
        .iter()
        .any(|it| path.with_extension(it).exists() || path.with_added_extension(it).exists())
}

pub fn name_of(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

/// What systems and archivers leave among users' files.
pub fn is_hidden(path: &Path) -> bool {
    let name = name_of(path);
    name.starts_with('.') || name == "__MACOSX"
}

/// The opposite of `OsStr::as_encoded_bytes`.
fn path_of(bytes: &[u8]) -> PathBuf {
    #[cfg(unix)]
    let text = <OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(bytes);
    #[cfg(not(unix))]
    let text = OsStr::new(&*String::from_utf8_lossy(bytes)).to_owned();
    text.into()
}

/// The names are held back to back, since one folder may have 100,000.
pub fn sorted_entries(folder: &Path) -> Result<impl Iterator<Item = PathBuf>> {
    let failure = || format!("cannot list the folder {}", folder.display());
    let (mut names, mut spans) = (Vec::new(), Vec::new());
    for entry in fs::read_dir(folder).with_context(failure)? {
        let start = names.len() as u32;
        names.extend(entry.with_context(failure)?.file_name().as_encoded_bytes());
        spans.push(start..u32::try_from(names.len()).with_context(failure)?);
    }
    // Numbered classes come in the order of their numbers.
    spans.sort_unstable_by_key(|span| {
        let name = &names[span.start as usize..span.end as usize];
        let number = str::from_utf8(name).map(str::parse::<u64>);
        (number.ok().and_then(Result::ok), name)
    });
    Ok(spans
        .into_iter()
        .map(move |span| folder.join(path_of(&names[span.start as usize..span.end as usize]))))
}

/// At least one file. The paths are spooled, so that memory does not grow with their number.
pub struct Listing {
    /// Else they are all images.
    pub are_clips: bool,
    /// Each class folder's name, in Unicode's composed form, and the index after its last file.
    pub folders: Vec<(String, usize)>,
    len: usize,
    /// The paths back to back, and where each starts and ends.
    paths: Storage,
    bounds: Storage,
}

impl Listing {
    /// Without `refuses_unread`, files of formats such as WebP and HEIC are skipped as strays.
    pub fn of_classes(root: &Path, refuses_unread: bool) -> Result<Self> {
        let mut walk = Walk {
            reads_all_formats: refuses_unread,
            ..Walk::new()
        };
        let (mut folders, mut empty) = (Vec::new(), Vec::new());
        for path in sorted_entries(root)? {
            if !path.is_dir() || is_hidden(&path) {
                walk.add_stray(&path);
                continue;
            }
            let first = walk.len;
            walk.add_folder(&path, 0)?;
            match walk.len > first {
                true => folders.push((name_of(&path).nfc().collect(), walk.len)),
                false => empty.push(path),
            }
        }
        if refuses_unread {
            walk.check_unread(root)?;
        }
        for path in empty {
            let path = path.display();
            tracing::warn!("{path} holds no image or clip, so it is not a class");
        }
        ensure!(
            walk.len > 0,
            "{} has no class folders; it should hold a folder per class, with {FORMATS} files in each",
            root.display()
        );
        walk.report_strays(root);
        walk.finish(folders)
    }

    pub fn of_paths(paths: &[PathBuf]) -> Result<Self> {
        let mut walk = Walk::new();
        for path in paths {
            if !path.is_dir() {
                walk.add_file(path)?;
                continue;
            }
            let first = walk.len;
            walk.add_folder(path, 0)?;
            walk.check_unread(path)?;
            ensure!(
                walk.len > first,
                "{} holds no {FORMATS} file",
                path.display()
            );
            walk.report_strays(path);
        }
        walk.finish(Vec::new())
    }

    /// The files that `fill` adds, which may be none.
    pub fn collect(
        fill: impl FnOnce(&mut dyn FnMut(&Path) -> Result<()>) -> Result<()>,
    ) -> Result<Self> {
        let mut walk = Walk::new();
        fill(&mut |path| walk.add_file(path))?;
        walk.finish(Vec::new())
    }

    /// All images and clips in a folder, whatever else it holds.
    pub fn of_any(folder: &Path) -> Result<Self> {
        let mut walk = Walk {
            may_mix: true,
            ..Walk::new()
        };
        walk.add_folder(folder, 0)?;
        walk.finish(Vec::new())
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn path(&self, index: usize) -> Result<PathBuf> {
        let [start, end]: [u64; 2] = self.bounds.get(index)?;
        let mut bytes = vec![0; (end - start) as usize];
        self.paths.read(start, &mut bytes)?;
        Ok(path_of(&bytes))
    }

    pub fn paths(&self) -> impl Iterator<Item = Result<PathBuf>> {
        (0..self.len).map(|index| self.path(index))
    }

    /// Each class with its number of files. Folders of one name are one class.
    pub fn classes(&self) -> Vec<(String, u64)> {
        let (mut classes, mut places, mut start) = (Vec::new(), BTreeMap::new(), 0);
        for (name, end) in &self.folders {
            let place = *places.entry(name).or_insert_with(|| {
                classes.push((name.clone(), 0));
                classes.len() - 1
            });
            classes[place].1 += (end - std::mem::replace(&mut start, *end)) as u64;
        }
        classes
    }
}

struct Walk {
    reads_all_formats: bool,
    may_mix: bool,
    paths: Spool,
    bounds: Spool,
    bytes: u64,
    len: usize,
    first: Option<PathBuf>,
    strays: usize,
    first_strays: Vec<String>,
    /// Each format that is not read, with its first file and its number of files.
    unread: Vec<(Unread, PathBuf, usize)>,
}

impl Walk {
    fn new() -> Self {
        Self {
            reads_all_formats: true,
            may_mix: false,
            paths: Spool::new(),
            bounds: Spool::new(),
            bytes: 0,
            len: 0,
            first: None,
            strays: 0,
            first_strays: Vec::new(),
            unread: Vec::new(),
        }
    }

    fn add_folder(&mut self, folder: &Path, depth: usize) -> Result<()> {
        ensure!(
            depth < MOST_DEPTH,
            "{} is nested more than {MOST_DEPTH} folders deep",
            folder.display()
        );
        for path in sorted_entries(folder)? {
            if is_hidden(&path) {
                self.add_stray(&path);
            } else if path.is_dir() {
                self.add_folder(&path, depth + 1)?;
            } else if self.is_sample(&path) {
                self.add_file(&path)?;
            } else {
                self.add_stray(&path);
                self.count_if_unread(path);
            }
        }
        Ok(())
    }

    /// A file that lies beside its converted copy is one sample, and not two.
    fn is_sample(&self, path: &Path) -> bool {
        let [plain, others] = if is_clip(path) { CLIPS } else { PICTURES };
        has_extension(path, plain)
            || self.reads_all_formats && has_extension(path, others) && !has_copy(path, plain)
    }

    fn add_file(&mut self, path: &Path) -> Result<()> {
        let first = self.first.get_or_insert_with(|| path.to_owned());
        ensure!(
            self.may_mix || is_clip(first) == is_clip(path),
            "{} and {} are not both images or both clips",
            first.display(),
            path.display()
        );
        let bytes = path.as_os_str().as_encoded_bytes();
        let end = self.bytes + bytes.len() as u64;
        self.paths.push(bytes)?;
        self.bounds.push(&[self.bytes, end])?;
        (self.bytes, self.len) = (end, self.len + 1);
        Ok(())
    }

    fn add_stray(&mut self, path: &Path) {
        self.strays += 1;
        if self.first_strays.len() < MOST_STRAYS_NAMED {
            self.first_strays.push(name_of(path));
        }
    }

    /// A file that lies beside its converted copy is no loss.
    fn count_if_unread(&mut self, path: PathBuf) {
        let Some(format) = Unread::of(&path) else {
            return;
        };
        if has_copy(
            &path,
            &if format.is_sound { CLIPS } else { PICTURES }.concat(),
        ) {
            return;
        }
        match self.unread.iter_mut().find(|(seen, ..)| *seen == format) {
            Some((.., count)) => *count += 1,
            None => self.unread.push((format, path, 1)),
        }
    }

    /// Sound among images is no sample, nor is an image among clips.
    fn check_unread(&self, root: &Path) -> Result<()> {
        let are_clips = self.first.as_deref().map(is_clip);
        let lost = |format: &Unread| are_clips.is_none_or(|clips| clips == format.is_sound);
        let describe = |(format, first, count): &(Unread, PathBuf, usize)| {
            format!(
                "{} has {count} {} file(s), such as {}, and that format is not read; \
                 convert them to {}, or move them away",
                root.display(),
                format.name,
                first.display(),
                format.substitutes()
            )
        };
        let formats = self.unread.iter().filter(|(format, ..)| lost(format));
        match &Vec::from_iter(formats.map(describe))[..] {
            [] => Ok(()),
            lines => bail!(lines.join("\n")),
        }
    }

    fn report_strays(&mut self, root: &Path) {
        let count = std::mem::take(&mut self.strays);
        let names = std::mem::take(&mut self.first_strays);
        if count > 0 {
            let files = if count == 1 { "file" } else { "files" };
            let more = if count > names.len() { ", ..." } else { "" };
            let (root, names) = (root.display(), listed(&names));
            tracing::warn!("skipped {count} stray {files} in {root}: {names}{more}");
        }
    }

    fn finish(self, folders: Vec<(String, usize)>) -> Result<Listing> {
        Ok(Listing {
            are_clips: self.first.as_deref().is_some_and(is_clip),
            folders,
            len: self.len,
            paths: self.paths.finish()?,
            bounds: self.bounds.finish()?,
        })
    }
}
