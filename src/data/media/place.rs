//! How a folder of data is laid out: in sets, and with its labels in folders, in a table or in masks.

use std::path::{Path, PathBuf};

use super::listing::{is_hidden, is_media, name_of, sorted_entries};
use crate::data::Split;
use crate::data::csv::is_log_file;

const PICTURE_FOLDERS: &[&str] = &[
    "images",
    "image",
    "imgs",
    "img",
    "jpegimages",
    "pictures",
    "photos",
    "frames",
    "inputs",
];
const MASK_FOLDERS: &[&str] = &[
    "masks",
    "mask",
    "segmentationclass",
    "segmentations",
    "trimaps",
    "annotations",
    "labels",
    "ann",
    "gt",
];
const SOUND_FOLDERS: &[&str] = &["audio", "clips", "wavs", "sounds"];
const SETS: [(Split, &[&str]); 3] = [
    (Split::Train, &["train", "training"]),
    (Split::Valid, &["valid", "val", "validation", "dev"]),
    (Split::Test, &["test", "testing"]),
];

/// One set's `path`, and its `mask_path`.
#[derive(Clone)]
pub struct Place {
    pub path: PathBuf,
    pub masks: Option<PathBuf>,
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> {
    sorted_entries(folder)
        .into_iter()
        .flatten()
        .filter(|it| !is_hidden(it))
}

/// The first of these names that a folder within has, in any letter case.
fn child(folder: &Path, names: &[&str]) -> Option<PathBuf> {
    let folders = Vec::from_iter(entries(folder).filter(|it| it.is_dir()));
    names
        .iter()
        .find_map(|name| {
            folders
                .iter()
                .find(|it| name_of(it).eq_ignore_ascii_case(name))
        })
        .cloned()
}

fn holds_media(folder: &Path, depth: usize) -> bool {
    entries(folder)
        .any(|it| is_media(&it) || depth > 0 && it.is_dir() && holds_media(&it, depth - 1))
}

impl Place {
    /// A folder of pictures beside one of masks stands for those two. One with a single table, and no classes, stands for that.
    pub fn of(path: &Path) -> Self {
        let masks = MASK_FOLDERS
            .iter()
            .filter_map(|name| child(path, &[name]))
            .find(|it| holds_media(it, 2));
        if let Some((path, masks)) = child(path, PICTURE_FOLDERS).zip(masks) {
            return Self {
                path,
                masks: Some(masks),
            };
        }
        let tables = Vec::from_iter(
            entries(path)
                .filter(|it| it.is_file() && is_log_file(it))
                .take(2),
        );
        let classes = entries(path).filter(|it| it.is_dir()).take(2).count();
        let lists_files = tables.len() == 1 && classes < 2 && holds_media(path, 1);
        Self {
            path: if lists_files {
                tables[0].clone()
            } else {
                path.to_owned()
            },
            masks: None,
        }
    }

    /// The training set, and any others that lie beside it.
    pub fn sets(root: &Path) -> Vec<(Split, Self)> {
        let whole = Self::of(root);
        let folder = if whole.masks.is_some() {
            &whole.path
        } else {
            root
        };
        let is_table = |path: &Path, names: &[&str]| {
            is_log_file(path)
                && names
                    .iter()
                    .any(|it| name_of(path).to_lowercase().split('.').next() == Some(it))
        };
        let place = |names: &[&str]| match (&whole.masks, child(folder, names)) {
            (Some(masks), own) => Some(Self {
                path: own?,
                masks: Some(child(masks, names)?),
            }),
            (None, own) => entries(folder)
                .find(|it| is_table(it, names))
                .or(own)
                .map(|it| Self::of(&it)),
        };
        let sets = Vec::from_iter(
            SETS.iter()
                .filter_map(|(split, names)| Some((*split, place(names)?))),
        );
        // Among cars and boats, `train` is a class.
        let is_alone = entries(folder)
            .filter(|it| it.is_dir() || is_log_file(it))
            .nth(1)
            .is_none();
        let has_list = sets.first().is_some_and(|it| it.1.path.is_file()) && holds_media(folder, 1);
        match sets.first() {
            Some((Split::Train, _)) if sets.len() > 1 || is_alone || has_list => sets,
            _ => vec![(Split::Train, whole)],
        }
    }
}

/// Where the files that a table lists are most likely to be, if not simply beside it.
pub fn folder_of_list(table: &Path) -> Option<PathBuf> {
    let name = name_of(table);
    let stem = name.split('.').next().unwrap_or_default();
    let own = ["", "_images", "_audio"].map(|ending| format!("{stem}{ending}"));
    child(
        &beside(table),
        &[
            &own.each_ref().map(String::as_str),
            PICTURE_FOLDERS,
            SOUND_FOLDERS,
        ]
        .concat(),
    )
}

pub fn beside(table: &Path) -> PathBuf {
    table
        .parent()
        .filter(|it| !it.as_os_str().is_empty())
        .unwrap_or(".".as_ref())
        .to_owned()
}
